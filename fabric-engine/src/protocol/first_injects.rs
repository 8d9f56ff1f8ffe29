//! Injects to a peer that has not been met. They are accepted at once and wait in the process, so copies go
//! ahead of the handshake where a carrier takes them. The peer's resume says how many of those it took.

use fabric_core::{ErrorKind, OpFlags, Result};
use zerocopy::IntoBytes;

use super::operation::Operation;
use super::peers::Refusal;
use super::{Engine, State, Thresholds};
use crate::carrier::{Full, Payload};
use crate::host;
use crate::peer::{Connection, Control, HEADER_UNITS, PeerId};
use crate::wire::Header;

#[derive(Default)]
pub(super) struct FirstInjects {
    cost: usize,
    /// The call that takes copies, their nonce, and how many it has had.
    early: Option<(Connection, u64, u32)>,
}

impl Engine {
    /// Lets an inject wait for a peer that has no connection, or refuses it.
    #[cold]
    pub(super) fn hold_inject(&mut self, operation: &mut Operation) -> Result<()> {
        let (id, cost) = (operation.peer, operation.source_len + HEADER_UNITS as usize);
        let is_new = !self.state.peers.sessions.directory.is_met(id) && self.state.peers[id].last_fault.is_none();
        let epoch = self.state.peers[id].epoch;
        self.state.sessions().want(id, host::now());
        self.drive();
        let peer = &mut self.state.peers[id];
        if let Some(fault) = peer.last_fault.as_deref().filter(|_| peer.epoch != epoch) {
            peer.refusal.take_if(|refusal| !refusal.is_loss);
            return Err(fault.clone().into());
        }
        // The address has turned out to be another peer's.
        if !self.state.peers.sessions.directory.has_session(id) {
            return Err(ErrorKind::Again.into());
        }
        let peer = &mut self.state.peers[id];
        let held = peer.first_injects.as_ref().map_or(0, |first| first.cost);
        if !is_new || held + cost > Thresholds::get().first_injects {
            peer.has_refused_inject = true;
            return Err(ErrorKind::Again.into());
        }
        peer.first_injects.get_or_insert_default().cost += cost;
        operation.flags -= OpFlags::INJECT;
        operation.is_first_inject = true;
        // SAFETY: the caller of the inject vouches for its source during the call.
        unsafe { operation.take_copy() };
        Ok(())
    }

    /// Sends copies of the injects at the head of the peer's queue, while its call is unanswered.
    pub(super) fn send_early(&mut self, id: PeerId) -> Result<(), Full> {
        let takes_early =
            |&(connection, ..): &(Connection, u64, u32)| self.state.peers.sessions.takes_early(id, connection);
        let early = self.state.peers[id].first_injects.as_ref().and_then(|first| first.early);
        let Some((connection, nonce, mut count)) = early.filter(takes_early) else { return Ok(()) };
        while let Some(&request) = self.state.peers[id].requests.get(count as usize)
            && let operation = &mut self.state.operations[request as usize]
            && operation.is_first_inject
            && Header::is_unanswered_message(operation.header.as_bytes())
            && operation.early.is_none_or(|early| early == (nonce, count))
        {
            let (is_next, outlet) = (!self.transport.has_unsent(connection), self.transport.routes.outlet(connection));
            let seal = self.state.peers.sessions.seal_early(
                connection,
                count,
                operation.header.as_bytes(),
                &operation.gathered,
            );
            let header = [&Control::EARLY, &seal[..], operation.header.as_bytes()].concat();
            let payload = Payload { segments: &operation.source, len: operation.source_len };
            // SAFETY: the source is the operation's own copy.
            if !is_next || unsafe { outlet.carrier.send(outlet.id, &header, payload) }.is_err() {
                return Err(Full);
            }
            (operation.early, count) = (Some((nonce, count)), count + 1);
            self.state.peers[id].first_injects.get_or_insert_default().early = Some((connection, nonce, count));
        }
        Ok(())
    }
}

impl State {
    pub(super) fn start_early(&mut self, id: PeerId, connection: Connection, nonce: u64) {
        self.peers[id].first_injects.get_or_insert_default().early = Some((connection, nonce, 0));
        self.list(id);
    }

    pub(super) fn deliver_early(&mut self, id: PeerId, header: &[u8], payload: &[u8]) {
        if Header::is_unanswered_message(header) {
            self.deliver_in_general(id, header, payload);
        }
    }

    /// How many injects that were reported as sent wait for `id`.
    pub(super) fn held_injects(&self, id: PeerId) -> usize {
        let peer = &self.peers[id];
        let is_held = |&&request: &&u32| {
            let operation = &self.operations[request as usize];
            operation.is_first_inject && !peer.has_taken(operation.early)
        };
        if peer.first_injects.is_some() { peer.requests.iter().filter(is_held).count() } else { 0 }
    }

    /// Why the next operation to `id` fails, if it does.
    #[cold]
    pub(super) fn take_refusal(&mut self, id: PeerId, is_inject: bool) -> Option<Box<Refusal>> {
        let refusal = self.peers[id].refusal.take().filter(|refusal| refusal.is_loss || is_inject);
        if refusal.is_some() && !self.peers.sessions.directory.has_session(id) {
            self.sessions().directory.drop_aliases(id);
            self.peers.catch_up();
        }
        // That opens its short path again.
        self.list(id);
        refusal
    }
}
