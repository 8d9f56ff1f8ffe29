//! Getting everything that was reported as sent out of an endpoint that closes.

use super::inbound::Purpose;
use super::transmit::Answer;
use super::{Engine, State};
use crate::LINGER;
use crate::checkpoint::Condition;
use crate::transport::{PeerId, Transport};
use fabric_core::log;
use fabric_core::sync::{Deadline, wait_readable};
use std::time::Duration;

/// The longest that a closing endpoint sleeps between two looks at its peers.
const NAP: Duration = Duration::from_millis(10);

impl State {
    /// From now on no frame touches the application's memory, which a process that exits may have freed.
    fn stop_receiving(&mut self) {
        self.is_closing = true;
        self.stations.home.inbox.forget_receives();
        for inflow in self.peers.iter_mut().filter_map(|peer| peer.inflow.as_mut()) {
            inflow.room.clear();
            inflow.purpose = Purpose::Nothing;
        }
        for (_, fetch) in &mut self.fetches {
            fetch.claim.room.clear();
            fetch.ticket.clear();
        }
    }

    /// How many of the answers that wait for `peer` carry an inject.
    fn bequests(&self, peer: PeerId) -> usize {
        let is_bequest = |answer: &&Answer| match answer {
            Answer::Inject(_) | Answer::Legacy(..) => true,
            Answer::Data { op, .. } => {
                let operation = &self.operations[*op as usize];
                operation.is_held_inject && !operation.is_bequeathed
            }
            _ => false,
        };
        self.peers[peer].answers.iter().filter(is_bequest).count()
    }
}

impl<T: Transport> Engine<T> {
    /// Gets everything that was reported as sent out of the process.
    pub(crate) fn drain(&mut self, deadline: Deadline) {
        if self.state.is_suspended && self.resume().is_err() {
            return;
        }
        self.pump();
        let deadline = self.execute_will(deadline);
        let owes_answers = |state: &State| state.ready.iter().any(|&peer| !state.peers[peer].answers.is_empty());
        while owes_answers(&self.state) && self.link.transport.await_room(deadline) {
            self.pump();
        }
        self.link.transport.drain(deadline);
    }

    /// Gives the transport every waiting inject, for as long as their peers take them. Returns the
    /// deadline for the rest of the closing.
    fn execute_will(&mut self, mut deadline: Deadline) -> Deadline {
        self.state.bequeath(None);
        let mut heirs: Vec<_> = self.state.peers.ids().collect();
        let mut owed = usize::MAX;
        loop {
            self.pump();
            self.link.transport.flush();
            heirs.retain(|&peer| self.state.peers.has(peer) && self.state.bequests(peer) > 0);
            let left = heirs.iter().map(|&peer| self.state.peers[peer].answers.len()).sum();
            if owed != usize::MAX && (left < owed || self.is_any_suspended(&heirs)) {
                deadline = Deadline::after(Some(LINGER));
            }
            if heirs.is_empty() || deadline.has_passed() {
                break;
            }
            if std::mem::replace(&mut owed, left) == usize::MAX {
                self.state.stop_receiving();
                self.link.transport.abandon_pulls();
            }
            if self.link.transport.arm() {
                let nap = deadline.remaining().map_or(NAP, |left| left.min(NAP));
                wait_readable(self.link.transport.descriptor(), Deadline::after(Some(nap)));
            }
            self.link.transport.poll(&mut self.state);
        }
        for peer in heirs {
            let (own, heir, count) = (self.address(), &self.state.peers[peer].address, self.state.bequests(peer));
            log::announce(format_args!("{own} closed before {heir} had taken {count} of its injects"));
        }
        deadline
    }

    fn is_any_suspended(&self, peers: &[PeerId]) -> bool {
        let mut condition = Condition::default();
        self.link.transport.describe(&mut condition);
        peers.iter().any(|peer| condition.absent.contains(peer))
    }
}
