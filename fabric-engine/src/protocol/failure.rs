//! The end of a peer: everything under way with it fails, once, and the next contact starts afresh.

use fabric_core::log::{self, Level, Subsystem, Throttle};
use fabric_core::{Error, ErrorKind, Fault};

use super::inbound::Purpose;
use super::operation::Awaits;
use super::{Chore, State};
use crate::transport::PeerId;

impl State {
    /// Gives up a peer that broke the protocol, once the transport is not calling.
    #[cold]
    pub(super) fn violation(&mut self, peer: PeerId, what: &str) {
        let reason = format!("{} {what}, and was dropped", self.peers[peer].address);
        self.expel(peer, Fault::new(ErrorKind::Protocol, reason));
    }

    /// Gives up a peer and says why, once the transport is not calling. Its further frames are dropped.
    #[cold]
    pub(super) fn expel(&mut self, peer: PeerId, fault: Fault) {
        static LINES: Throttle = Throttle::new();
        if !self.is_expelled(peer) {
            LINES.announce(Error::from(fault.clone()));
            self.peers[peer].is_trusted = false;
            self.chores.push(Chore::Disconnect(peer, Box::new(fault)));
        }
    }

    pub(super) fn is_expelled(&self, peer: PeerId) -> bool {
        self.chores.iter().any(|chore| matches!(chore, Chore::Disconnect(known, _) if *known == peer))
    }

    /// The unfinished operations to `peer`.
    pub(super) fn operations_of(&self, id: PeerId) -> Vec<u32> {
        let count = self.peers[id].under_way + self.peers[id].requests.len();
        let of_peer = self.operations.iter().filter(|(_, operation)| operation.peer == id);
        of_peer.take(count).map(|(id, _)| id as u32).collect()
    }

    #[cold]
    pub(super) fn fail_peer(&mut self, id: PeerId, fault: Fault) {
        // The transport may report the end of a peer that was about to be dropped, and knows less of why.
        let verdict = self.chores.iter().find_map(|chore| match chore {
            Chore::Disconnect(peer, verdict) if *peer == id && !self.peers[id].is_trusted => Some(&**verdict),
            _ => None,
        });
        let mut fault = self.outdated.as_deref().or(verdict).cloned().unwrap_or(fault);
        if let Some(trial) = &self.peers[id].trial {
            fault = trial.explain(fault);
        }
        let error = Error::from(fault.clone());
        log::write(
            "core",
            Level::Info,
            Subsystem::EndpointControl,
            format_args!("lost {}: {error}", self.peers[id].address),
        );
        for operation in self.operations_of(id) {
            let failing = &mut self.operations[operation as usize];
            // A receiver may pull a message, say so and close before the exposure has been ended.
            // And it needs the sender no more for an offer whose bytes it was left.
            if failing.awaits != Awaits::CONCEAL && !(failing.is_bequeathed && failing.awaits == Awaits::ACCEPT) {
                failing.error.get_or_insert_with(|| error.clone());
            }
            self.finish(operation);
        }
        if let Some(Purpose::Receive(label, claim)) = self.peers[id].inflow.take().map(|inflow| inflow.purpose) {
            self.report(&label, claim, Some(error.clone()));
        }
        let fetches = self.fetches.iter().filter(|(_, fetch)| fetch.label.peer == id);
        for number in fetches.map(|(number, _)| number).collect::<Vec<_>>() {
            let fetch = self.fetches.remove(number);
            match self.take_legacy(&fetch.label, self.peers[id].epoch) {
                Some(bytes) => self.fill(&fetch.label, fetch.claim, &bytes),
                None => self.report(&fetch.label, fetch.claim, Some(error.clone())),
            }
        }
        self.native.forget(id);
        self.loans.retain(|_, loan| loan.peer != id);
        self.chores.retain(|chore| chore.peer() != Some(id));
        self.peers.end_life(id, fault.clone());
        self.lose_connection(id, &fault);
        self.consider_sweep();
    }
}
