//! What the engine does for a [service](fabric_core::provider::Service): fair queues, eviction and news of peers.

use std::collections::VecDeque;

use fabric_core::provider::{PeerChange, PeerReporter};
use fabric_core::{Addr, Address, Error, ErrorKind, Fault, Result};

use super::callers::{as_caller, life_of};
use super::{ContextId, Engine, State};
use crate::host;
use crate::peer::PeerId;
use crate::wire::OPERATION_BITS;

/// A datagram's sender has no session to end, so the latest that have been heard are remembered, if the
/// application may answer them or follows them.
const DATAGRAM_SENDERS: usize = 4096;

#[derive(Default)]
pub(super) struct Followers {
    reporters: Vec<PeerReporter>,
    datagram_senders: VecDeque<PeerId>,
}

impl State {
    /// A session has got a connection.
    pub(super) fn note_reached(&mut self, id: PeerId) {
        if self.peers[id].principal.is_some() {
            // A service's callers and news are about principals.
            if self.peers.names_callers {
                self.sessions().meet_principal(id, host::now());
            }
        } else if !std::mem::replace(&mut self.peers[id].is_reached, true) {
            self.tell_followers(id, None);
        }
    }

    /// A session has stalled, or is about to end.
    pub(super) fn note_lost(&mut self, id: PeerId, why: &Error) {
        if std::mem::take(&mut self.peers[id].is_reached) {
            self.tell_followers(id, Some(why));
        }
        // Receives that name a caller would wait for ever, or for its successor at that address.
        let principal = self.peers.principal(id);
        let is_connected = |other: PeerId| other != id && self.peers[other].path.connection().is_some();
        if self.peers.names_callers
            && self.peers.number_of(id).is_none()
            && !self.peers.sessions.directory.family(principal).any(is_connected)
        {
            self.cancel_receives_from(principal);
        }
    }

    #[inline]
    pub(super) fn note_datagram(&mut self, id: PeerId) {
        let is_of_interest = || self.contexts.home.inbox.reports_strangers || !self.followers.reporters.is_empty();
        if self.peers.names_callers && !self.peers[id].is_reached && is_of_interest() {
            self.note_reached(id);
            let senders = &mut self.followers.datagram_senders;
            senders.push_back(id);
            if senders.len() > DATAGRAM_SENDERS
                && let Some(oldest) = senders.pop_front()
            {
                let reason = format!("{DATAGRAM_SENDERS} other senders have come since {}", self.peers.address(oldest));
                self.note_lost(oldest, &Fault::new(ErrorKind::NoSpace, reason).into());
            }
        }
    }

    fn tell_followers(&mut self, id: PeerId, loss: Option<&Error>) {
        self.followers.reporters.retain(|reporter| !reporter.is_unread());
        for reporter in &self.followers.reporters {
            reporter.report(self.change_of(id, loss));
        }
    }

    fn change_of(&self, id: PeerId, loss: Option<&Error>) -> PeerChange {
        let known_as = self.peers.number_of(id).and_then(|addr| Some((addr, self.peers.table().get(addr).ok()?)));
        PeerChange {
            known_as,
            generation: None,
            caller: as_caller(id, self.peers[id].epoch),
            address: self.peers.address(id).clone(),
            identity: self.peers.sessions.directory.identity(id),
            loss: loss.cloned(),
        }
    }
}

/// Each method is its namesake's in [`Service`](fabric_core::provider::Service).
impl Engine {
    pub(crate) fn start_service(&mut self, ctx: ContextId) {
        self.allow_tentative_receives(ctx);
        self.state.peers.names_callers = true;
        let ctx = &mut self.state.contexts[ctx];
        if ctx.peer_limit == usize::MAX {
            (ctx.peer_limit, ctx.room) = (ctx.room, 1 << OPERATION_BITS);
        }
    }

    pub(crate) fn evict(&mut self, ctx: ContextId, addr: Addr) -> Result<()> {
        let state = &mut self.state;
        let id = match state.destination(ctx, addr) {
            Err(error) if error.kind() == ErrorKind::NotConnected => {
                life_of(addr).into_iter().for_each(|life| state.discard_arrivals_of_life(life));
                return Ok(());
            }
            destination => destination?.0,
        };
        let id = state.peers.principal(id);
        let fault = Fault::new(ErrorKind::Canceled, format!("the peer at {} was evicted", state.peers.address(id)));
        state.cancel_receives_from(id);
        // Its goodbye tells the peer how many of its messages are lost.
        state.discard_arrivals_from(id);
        state.followers.datagram_senders.retain(|&sender| sender != id);
        let family: Vec<_> = state.peers.sessions.directory.family(id).collect();
        for worker in family.into_iter().filter(|&it| it == id || it != PeerId::SELF) {
            state.sessions().disconnect(worker, fault.clone());
        }
        self.do_chores();
        self.answer();
        Ok(())
    }

    /// Whether both name one peer.
    pub(crate) fn is_same_peer(&mut self, one: Addr, other: Addr) -> bool {
        let [one, other] = [one, other].map(|addr| self.state.peers.sender(addr).ok());
        one.is_some() && one == other
    }

    pub(crate) fn caller_address(&mut self, caller: Addr) -> Result<Address> {
        let (id, _) = self.state.peers.resolve(caller)?;
        Ok(self.state.peers.address(id).clone())
    }

    pub(crate) fn follow(&mut self, reporter: PeerReporter) {
        let state = &mut self.state;
        for id in state.peers.sessions.directory.ids().into_iter().filter(|&id| state.peers[id].is_reached) {
            reporter.report(state.change_of(id, None));
        }
        state.followers.reporters.retain(|reporter| !reporter.is_unread());
        state.followers.reporters.push(reporter);
    }

    pub(crate) fn closes_at_once(&mut self, ctx: ContextId) -> bool {
        // The end of a connection has to reach the other host.
        let is_connected = self.state.contexts[ctx].connection.as_ref().is_some_and(|it| it.destination().is_ok());
        !is_connected && !self.state.is_suspended && !self.is_busy(ctx) && self.owes_nothing()
    }
}
