//! Sending that takes more than one call: loans, and frames that were refused.

use fabric_engine::carrier::{ConnectionId, Token};

use super::{ShmCarrier, announce};
use crate::event::Event;
use crate::outbound::Mark;

impl ShmCarrier {
    pub(super) fn look_after_senders(&mut self) {
        let mut index = 0;
        while let Some(&id) = self.attended.get(index) {
            if self.look_after(id) {
                index += 1;
            } else {
                self.attended.swap_remove(index);
            }
        }
    }

    /// Returns whether the sender needs another look.
    fn look_after(&mut self, id: ConnectionId) -> bool {
        self.push_loan(id);
        let Some(sender) = self.sender(id) else { return false };
        if !sender.exposed.is_empty() {
            sender.outbound.beat();
        }
        sender.outbound.still_lacks_room();
        sender.attended = sender.outbound.is_timing() || sender.outbound.is_held_up() || !sender.exposed.is_empty();
        let attended = sender.attended;
        if !attended {
            sender.outbound.wake();
        }
        if let Some(corrupt) = sender.outbound.corrupt() {
            self.condemn(id, corrupt);
        }
        attended
    }

    /// A large frame has begun in the lane at `index`.
    #[inline(never)]
    pub(super) fn follow_large_frame(&mut self, index: usize) {
        let inbound = &mut self.inbounds[index];
        inbound.has_large_frame = false;
        if let Some(id) = std::mem::take(&mut inbound.needs_sender).then_some(inbound.connection) {
            self.interrupt(id);
        }
        for id in &self.attended {
            if let Some(sender) = &mut self.senders[id.index()] {
                sender.outbound.note_exchange();
            }
        }
    }

    #[inline(never)]
    pub(super) fn push_loans(&mut self) {
        for index in 0..self.attended.len() {
            self.push_loan(self.attended[index]);
        }
    }

    pub(super) fn push_loan(&mut self, id: ConnectionId) {
        while let Some(Some(sender)) = self.senders.get_mut(id.index())
            && sender.outbound.has_loan()
        {
            let was_grown = sender.outbound.is_grown();
            let released = sender.outbound.push(|lane| announce(lane, id, &self.manager));
            if sender.outbound.is_grown() && !was_grown {
                self.note_growth();
            }
            let Some((token, end)) = released else { return };
            if let Some(token) = token {
                self.release(id, token, end);
            }
        }
    }

    /// Has the next poll report a loan that has gone.
    pub(super) fn release(&mut self, id: ConnectionId, token: Token, end: Mark) {
        self.manager.events.push_back((id, Event::Released(token, end)));
        self.stir();
    }
}
