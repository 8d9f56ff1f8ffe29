//! Moving a caller to another of its listener's workers, before it is accepted.
//!
//! The first worker sends the caller a *referral*: a worker's number and a ticket. The caller opens a second session with
//! that worker, under the ticket as its identity, and keeps whichever its answer comes by. So a referral that cannot be
//! followed costs only time.

use fabric_core::{Address, ErrorKind, Fault, Result};

use super::connection::{Caller, Phase, Standing};
use super::inbound::Violation;
use super::transmit::Answer;
use super::{Chore, ContextId, EndpointContext, Engine, State};
use crate::carrier::MAX_WORKERS;
use crate::host;
use crate::peer::PeerId;
use crate::wire::{Header, kind};

/// What `a` of a call says.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum CallKind {
    #[default]
    Plain,
    Referred,
    /// The caller has chosen its source port, which a second connection could not have.
    Pinned,
}

impl CallKind {
    pub(super) fn of(call: &Header) -> Self {
        [Self::Referred, Self::Pinned].into_iter().find(|&kind| kind as u64 == call.a.get()).unwrap_or_default()
    }
}

/// The worker that expects a caller, and the identity under which.
pub(crate) struct Referral(u8, u64);

/// What it takes to move a connected endpoint to another worker.
pub(crate) enum Mobility {
    /// It has no caller.
    Free,
    /// The caller at this address has to be referred.
    Called(Address),
    Fixed,
}

impl State {
    /// The listener that `ctx` has called by way of `first` wants a call to another worker.
    pub(super) fn follow_referral(&mut self, ctx: ContextId, first: PeerId, header: &Header) -> Result<(), Violation> {
        let worker = u8::try_from(header.a.get()).ok().filter(|&worker| worker < MAX_WORKERS);
        let (ticket, connection) = (header.b.get(), self.connection(ctx));
        let (Some(worker), 1.., Phase::Calling(_), None) = (worker, ticket, &connection.phase, connection.alternative)
        else {
            return Err("sent a malformed referral");
        };
        let peer = self.sessions().open_referred(first, worker, ticket);
        self.peers.catch_up();
        self.connection(ctx).alternative = Some(peer);
        self.stand(peer, Standing::Pending(ctx));
        self.greet(peer, kind::CALL, CallKind::Referred as u64, &[]);
        self.sessions().want(peer, host::now());
        Ok(())
    }

    /// Leaves a context that has two sessions with `kept` alone.
    fn keep_session(&mut self, ctx: ContextId, kept: PeerId) {
        let epoch = self.peers[kept].epoch;
        let connection = self.connection(ctx);
        (connection.alternative, connection.epoch) = (None, epoch);
        connection.peer = connection.peer.take().map(|(_, address)| (kept, address));
    }

    /// The context's session besides that with `peer`, if it has followed a referral.
    fn other_session(&mut self, ctx: ContextId, peer: PeerId) -> Option<PeerId> {
        let connection = self.connection(ctx);
        let (alternative, (first, _)) = connection.alternative.zip(connection.peer.as_ref())?;
        Some(if peer == alternative { *first } else { alternative })
    }

    /// Ends a context's other session, if it has one.
    pub(super) fn settle_on(&mut self, ctx: ContextId, peer: PeerId) {
        if let Some(other) = self.other_session(ctx, peer) {
            self.keep_session(ctx, peer);
            self.dismiss(other);
        }
    }

    /// Has a context go on without `lost`. Returns `false` if that was its only session.
    pub(super) fn fall_back(&mut self, ctx: ContextId, lost: PeerId) -> bool {
        self.other_session(ctx, lost).map(|other| self.keep_session(ctx, other)).is_some()
    }

    pub(super) fn dismiss(&mut self, peer: PeerId) {
        self.stand(peer, Standing::Parting);
        let fault = Fault::new(ErrorKind::Shutdown, "the call has gone to another worker");
        self.chores.push(Chore::Disconnect(peer, Box::new(fault)));
    }
}

impl Engine {
    /// Swaps a context's receives and options with `other`'s, before either has a connection.
    pub(crate) fn swap_inbox(&mut self, ctx: ContextId, other: &mut EndpointContext) {
        std::mem::swap(&mut self.state.contexts[ctx].inbox, &mut other.inbox);
    }

    pub(crate) fn mobility(&mut self, ctx: ContextId) -> Mobility {
        let is_listening = self.state.reception.is_open();
        let connection = self.state.connection(ctx);
        match (&connection.phase, &connection.peer) {
            (Phase::Unused, _) => Mobility::Free,
            (Phase::Called, Some((_, address))) if is_listening && connection.call == CallKind::Plain => {
                Mobility::Called(address.clone())
            }
            _ => Mobility::Fixed,
        }
    }

    /// Prepares for the caller at `address`, which the first worker has.
    pub(crate) fn expect(&mut self, address: Address) -> (Caller, Referral) {
        let (worker, ticket) = (self.dispatcher().map_or(0, |dispatcher| dispatcher.worker()), host::nonce());
        let peer = self.state.peers.sessions.expect(address.clone(), ticket);
        self.state.peers.catch_up();
        self.state.stand(peer, Standing::Calling);
        (
            Caller { peer, epoch: self.state.peers[peer].epoch, call: CallKind::Referred, address },
            Referral(worker, ticket),
        )
    }

    /// Sends a context's caller to the worker that expects it.
    pub(crate) fn refer(&mut self, ctx: ContextId, Referral(worker, ticket): Referral) {
        let connection = self.state.connection(ctx);
        if let (&Some((peer, _)), Phase::Called) = (&connection.peer, &connection.phase) {
            let header = Header::new(kind::REFERRAL, 0, 0, worker.into(), ticket);
            self.state.answer(peer, Answer::Greeting(header, [].into()));
            self.answer();
        }
    }

    pub(crate) fn has_come(&self, caller: &Caller) -> bool {
        self.state.standing_of(caller).is_some() && self.state.peers[caller.peer].path.connection().is_some()
    }

    /// If the caller still comes, it is a stranger.
    pub(crate) fn stop_expecting(&mut self, caller: &Caller) {
        if self.state.standing_of(caller).is_some() {
            self.state.dismiss(caller.peer);
            self.do_chores();
        }
    }

    /// Lets go of a caller that another worker is about to accept. Fails as an accept does, if it has been rejected.
    pub(crate) fn release(&mut self, ctx: ContextId) -> Result<()> {
        let connection = self.state.connection(ctx);
        match (&connection.phase, &connection.peer) {
            (Phase::Ended(_), _) => return self.accept(ctx, &[]),
            (Phase::Called, &Some((peer, _))) => _ = self.state.stand(peer, Standing::Parting),
            _ => {}
        }
        *self.state.connection(ctx) = Default::default();
        Ok(())
    }
}
