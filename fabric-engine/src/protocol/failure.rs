//! The end of a peer: everything under way with it fails, once, and the next contact starts afresh.

use fabric_core::log::{self, Level, Subsystem, Throttle};
use fabric_core::{Error, ErrorKind, Fault};

use super::credit::Credit;
use super::inbound::Purpose;
use super::operation::Awaits;
use super::{Chore, State};
use crate::transport::PeerId;

impl State {
    /// Gives up a peer that broke the protocol, once the transport is not calling.
    #[cold]
    pub(super) fn violation(&mut self, peer: PeerId, what: &str) {
        static LINES: Throttle = Throttle::new();
        if self.chores.iter().any(|chore| matches!(chore, Chore::Disconnect(known, _) if *known == peer)) {
            return;
        }
        let fault = Fault::new(ErrorKind::Protocol, format!("{} {what}, and was dropped", self.peers[peer].address));
        LINES.announce(Error::from(fault.clone()));
        self.chores.push(Chore::Disconnect(peer, Box::new(fault)));
    }

    /// The unfinished operations to `peer`.
    pub(super) fn operations_of(&self, id: PeerId) -> Vec<u32> {
        let count = self.peers[id].under_way + self.peers[id].requests.len();
        let of_peer = self.operations.iter().filter(|(_, operation)| operation.peer == id);
        of_peer.take(count).map(|(id, _)| id as u32).collect()
    }

    #[cold]
    pub(super) fn fail_peer(&mut self, id: PeerId, fault: Fault) {
        let fault = self.outdated.as_deref().cloned().unwrap_or(fault);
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
            if failing.awaits != Awaits::CONCEAL {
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
            self.report(&fetch.label, fetch.claim, Some(error.clone()));
        }
        self.native.forget(id);
        self.loans.retain(|_, loan| loan.peer != id);
        self.chores.retain(|(Chore::Conceal(peer, _) | Chore::Disconnect(peer, _))| *peer != id);

        let peer = &mut self.peers[id];
        (peer.requests, peer.answers, peer.credit) = (Default::default(), Default::default(), Credit::default());
        (peer.route, peer.direct_below, peer.under_way) = (None, 0, 0);
        peer.epoch = peer.epoch.wrapping_add(1);
        peer.last_fault = Some(Box::new(fault.clone()));
        self.lose_connection(id, &fault);
    }
}
