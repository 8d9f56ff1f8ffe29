//! Moving a connection to another of its listener's workers, as it is accepted.
//!
//! The first worker answers the call with a *referral*: a worker's number and a ticket. The caller opens a new session
//! with that worker, under the ticket as its identity, and is welcomed there. It keeps the old session until then, so
//! the end of that tells the listener that waiting is over.

use fabric_core::{Address, ErrorKind, Fault};

use super::connection::{Phase, Standing};
use super::inbound::Violation;
use super::transmit::Answer;
use super::{Chore, ContextId, EndpointContext, Engine, State};
use crate::carrier::{MAX_WORKERS, Mail};
use crate::host;
use crate::peer::PeerId;
use crate::wire::{Header, kind};

/// What `a` of a call says.
pub(super) const REFERRED: u64 = 1;

/// What the first worker knows of a call that another is going to accept.
pub(crate) struct Referral {
    ticket: u64,
    phase: Phase,
    address: Option<Address>,
}

impl State {
    /// The listener that `ctx` has called by way of `former` wants a call to another worker.
    pub(super) fn follow_referral(&mut self, ctx: ContextId, former: PeerId, header: &Header) -> Result<(), Violation> {
        let worker = u8::try_from(header.a.get()).ok().filter(|&worker| worker < MAX_WORKERS);
        let (ticket, connection) = (header.b.get(), self.connection(ctx));
        let (Some(worker), 1.., Phase::Calling(_), None) = (worker, ticket, &connection.phase, connection.referrer)
        else {
            return Err("sent a malformed referral");
        };
        connection.referrer = Some((former, connection.epoch));
        let peer = self.sessions().open_referred(former, worker, ticket);
        self.peers.catch_up();
        let epoch = self.peers[peer].epoch;
        let connection = self.connection(ctx);
        (connection.peer, connection.epoch) = (connection.peer.take().map(|(_, address)| (peer, address)), epoch);
        self.stand(former, Standing::Parting);
        self.stand(peer, Standing::Pending(ctx));
        self.greet(peer, kind::CALL, REFERRED, &[]);
        self.sessions().want(peer, host::now());
        Ok(())
    }

    /// Ends the session by which a context was referred, if there is one.
    pub(super) fn dismiss_referrer(&mut self, ctx: ContextId) {
        if let Some((former, epoch)) = self.connection(ctx).referrer.take()
            && self.peers.get(former).is_some_and(|peer| peer.epoch == epoch)
        {
            self.chores.push(Chore::Disconnect(former, Box::new(Fault::new(ErrorKind::Shutdown, "it has moved"))));
        }
    }

    /// A session has got a connection. If its caller was referred, that completes the accept.
    pub(super) fn welcome_referred(&mut self, peer: PeerId) {
        let Standing::Pending(ctx) = self.peers[peer].standing else { return };
        if let Phase::Accepting(data) = &mut self.connection(ctx).phase {
            let data = std::mem::take(data);
            self.welcome(ctx, peer, &data);
        }
    }

    pub(super) fn lapse(&mut self, ticket: u64) {
        if let Some(peer) = self.peers.sessions.directory.with_identity(ticket)
            && let Standing::Pending(_) = self.peers[peer].standing
        {
            let reason = format!("{} has given up its call", self.peers.address(peer));
            self.chores.push(Chore::Disconnect(peer, Box::new(Fault::new(ErrorKind::ConnectionAborted, reason))));
        }
    }
}

impl Engine {
    /// Swaps a context's receives and options with `other`'s, before either has a connection.
    pub(crate) fn swap_inbox(&mut self, ctx: ContextId, other: &mut EndpointContext) {
        std::mem::swap(&mut self.state.contexts[ctx].inbox, &mut other.inbox);
    }

    /// What another worker needs to [expect](Self::expect) a context's caller.
    pub(crate) fn begin_referral(&mut self, ctx: ContextId) -> Referral {
        let connection = self.state.connection(ctx);
        let phase = match &connection.phase {
            Phase::Called => Phase::Called,
            Phase::Abandoned(fault) => Phase::Abandoned(fault.clone()),
            _ => Phase::Unused,
        };
        Referral { ticket: host::nonce(), phase, address: connection.peer.as_ref().map(|(_, address)| address.clone()) }
    }

    /// Accepts a call that the first worker has. Gives what that must tell the caller, if there still is one.
    pub(crate) fn expect(
        &mut self,
        ctx: ContextId,
        Referral { ticket, phase, address }: Referral,
        data: &[u8],
    ) -> fabric_core::Result<Option<(u8, u64)>> {
        let worker = self.dispatcher().map_or(0, |dispatcher| dispatcher.worker());
        let (state, is_called) = (&mut self.state, matches!(phase, Phase::Called));
        let Some(address) = address.filter(|_| matches!(state.connection(ctx).phase, Phase::Unused)) else {
            return self.accept(ctx, data).map(|()| None);
        };
        if !is_called {
            let connection = state.connection(ctx);
            (connection.phase, connection.peer) = (phase, Some((PeerId::NOBODY, address)));
            return self.accept(ctx, data).map(|()| None);
        }
        let peer = state.peers.sessions.expect(address.clone(), ticket);
        state.peers.catch_up();
        state.stand(peer, Standing::Pending(ctx));
        let epoch = state.peers[peer].epoch;
        let connection = state.connection(ctx);
        (connection.phase, connection.peer, connection.epoch) =
            (Phase::Accepting(data.to_vec()), Some((peer, address)), epoch);
        Ok(Some((worker, ticket)))
    }

    /// Sends a context's caller to the worker that expects it.
    pub(crate) fn refer(&mut self, ctx: ContextId, (worker, ticket): (u8, u64)) {
        let connection = self.state.connection(ctx);
        let (&Some((peer, _)), Phase::Called) = (&connection.peer, &connection.phase) else {
            return self.report_lapse(worker, ticket);
        };
        // From now on the context has nothing to do with the caller.
        *connection = Default::default();
        self.state.stand(peer, Standing::Parting);
        self.state.reception.referrals.insert(peer, (worker, ticket));
        self.state.answer(peer, Answer::Greeting(Header::new(kind::REFERRAL, 0, 0, worker.into(), ticket), [].into()));
        self.answer();
    }

    pub(super) fn report_lapse(&self, worker: u8, ticket: u64) {
        if let Some(dispatcher) = self.dispatcher() {
            dispatcher.post(worker, Mail::Lapse(ticket));
        }
    }

    /// The first worker has turned the context's caller away.
    pub(crate) fn forgo(&mut self, ctx: ContextId, caller: Address) {
        let connection = self.state.connection(ctx);
        if let Phase::Unused = connection.phase {
            connection.peer = Some((PeerId::NOBODY, caller));
            connection.end_here();
            self.state.end_receiving(ctx);
        }
    }

    /// Whether injects wait for the context's connection.
    pub(crate) fn holds_injects(&mut self, ctx: ContextId) -> bool {
        self.state.connection(ctx).destination().is_ok_and(|peer| self.state.held_injects(peer) > 0)
    }

    /// Whether the context has accepted a caller that has yet to follow its referral.
    pub(crate) fn is_accepting(&self, ctx: ContextId) -> bool {
        self.state.contexts[ctx].connection.as_ref().is_some_and(|it| matches!(it.phase, Phase::Accepting(_)))
    }
}
