//! How connections come and go, and how the engine is told.

use std::sync::atomic::Ordering::Relaxed;

use fabric_engine::carrier::{Cause, ConnectionId, End, Salvage, Sink};
use hashbrown::HashMap;

use super::{Sender, ShmCarrier};
use crate::event::Event;
use crate::greeting;
use crate::inbound::Inbound;
use crate::lane::Lane;
use crate::outbound::{Mark, Outbound};
use crate::ring::Corrupt;
use crate::socket::Note;

impl ShmCarrier {
    /// Acts on every event so far.
    pub(super) fn tell(&mut self, sink: &mut impl Sink) {
        while let Some((id, event)) = self.manager.events.pop_front() {
            match event {
                Event::Accepted => sink.accepted(id, None),
                Event::Opened => sink.opened(id),
                Event::Greeted(lane) => self.start(id, lane),
                Event::Woken => self.inbounds.rouse(id),
                Event::Noted(note, file) => match *note {
                    Note::Request(key) => self.grant(id, key, sink),
                    Note::Grant(grant) => self.take_grant(id, &grant, file),
                },
                Event::Released(token, _) => sink.released(id, token),
                Event::Ended(end) => self.finish(id, end, sink),
            }
        }
    }

    /// Takes frames for `lane` from now on, if it did not already.
    pub(super) fn start_sending(&mut self, id: ConnectionId, lane: Lane) {
        self.upkeep.excuses_receivers = false;
        self.senders.resize_with(self.senders.len().max(id.index() + 1), || None);
        self.senders[id.index()].get_or_insert_with(|| {
            lane.controls().sender.0.interrupt_number.store(self.manager.interrupt_number(), Relaxed);
            let (outbound, (exposed, windows)) = (Outbound::new(lane), Default::default());
            Box::new(Sender { outbound, exposed, attended: false, has_lost_peer: false, is_awaited: false, windows })
        });
    }

    fn start(&mut self, id: ConnectionId, lane: Lane) {
        let process = self.manager.process(id).filter(|_| self.reads_directly);
        self.inbounds.insert(Inbound::new(id, lane.opposite(), process));
        self.start_sending(id, lane);
    }

    /// Writes no more, and tells the peer that what it writes from now on may not be read.
    pub(super) fn stop(&mut self, id: ConnectionId) {
        self.revoke_windows(id, None);
        if let Some(sender) = self.sender(id) {
            sender.outbound.stop();
            sender.outbound.lane().opposite().controls().close();
        }
    }

    /// Ends a connection whose memory makes no sense.
    #[cold]
    pub(super) fn condemn(&mut self, id: ConnectionId, corrupt: Corrupt) {
        self.stop(id);
        self.manager.end(id, self.corruption(id, corrupt));
    }

    fn corruption(&self, id: ConnectionId, Corrupt(what): Corrupt) -> Box<End> {
        let what = format!("corrupted shared memory: {what}");
        End::new(Cause::Fatal, greeting::violation(self.manager.process(id), &what))
    }

    fn finish(&mut self, id: ConnectionId, mut end: Box<End>, sink: &mut impl Sink) {
        if let Some(sender) = self.sender(id) {
            sender.has_lost_peer = !sender.outbound.is_stopped();
        }
        self.stop(id);
        self.pulls.retain(|pull| pull.connection != id);
        if let Some(Err(corrupt)) = self.inbounds.remove(id).map(|mut inbound| inbound.receive_remains(sink)) {
            end = self.corruption(id, corrupt);
        }
        sink.ended(id, end);
    }

    /// The memory is freed with its last mapping. No ring is emptied here, because the peer may yet salvage its own.
    pub(super) fn remove(&mut self, id: ConnectionId, salvage: &mut dyn Salvage) {
        self.stop(id);
        if let Some(mut sender) = self.senders.get_mut(id.index()).and_then(Option::take) {
            let unreported = self.manager.events.iter().filter_map(|event| match *event {
                (owner, Event::Released(token, mark)) if owner == id => Some((mark, token)),
                _ => None,
            });
            let loans: HashMap<Mark, _> = unreported.collect();
            sender.outbound.salvage(salvage, |mark| loans.get(&mark).copied());
        }
        self.inbounds.remove(id);
        self.attended.retain(|&other| other != id);
        self.forget_stall(id);
        self.pulls.retain(|pull| pull.connection != id);
        self.manager.close(id);
    }
}
