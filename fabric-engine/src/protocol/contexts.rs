//! The endpoints and contexts that share one engine.
//!
//! An ordinary endpoint is the home context and has its engine to itself. A scalable endpoint's engines have
//! its contexts, the receive contexts first, and a listener's have one for each connection.

use std::ops::{Index, IndexMut};

use fabric_core::{Caps, EndpointType, ErrorKind, Fault, Info};
use slab::Slab;

use super::connection::{Connection, Standing};
use super::detach::out_of_memory;
use super::inbound::{Purpose, Violation};
use super::operation::{Awaits, Operation};
use super::receive::Inbox;
use super::region::RegionSource;
use super::reports::Reports;
use super::target::Target;
use super::{Engine, State};
use crate::host;
use crate::offer::AFTER_MESSAGES;
use crate::peer::PeerId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ContextId(pub(crate) u32);

impl ContextId {
    pub(crate) const HOME: Self = Self(0);
}

pub(crate) struct EndpointContext {
    pub(super) inbox: Inbox,
    pub(super) reports: Reports,
    pub(super) target: Target,
    /// How many more operations it may initiate.
    pub(super) room: usize,
    /// How many operations one peer may have.
    pub(super) peer_limit: usize,
    pub(super) connection: Option<Connection>,
    pub(super) accesses_follow_messages: bool,
}

impl EndpointContext {
    pub(crate) fn new(info: &Info, regions: RegionSource) -> Self {
        let is_connected = info.endpoint.kind == EndpointType::MSG;
        let by_sender = Caps::DIRECTED_RECV | Caps::TAGGED_DIRECTED_RECV | Caps::SOURCE_ERR;
        let caps = info.caps.with_implied_directions() - if is_connected { by_sender } else { Caps::empty() };
        Self {
            inbox: Inbox::new(caps, info.rx.size),
            reports: Reports::default(),
            target: Target::new(caps, info.endpoint.kind != EndpointType::DGRAM, regions),
            room: info.tx.size,
            peer_limit: usize::MAX,
            accesses_follow_messages: info.tx.msg_order.intersects(AFTER_MESSAGES),
            connection: is_connected.then(Connection::default),
        }
    }
}

/// The home context lies apart, where the data path finds it with no lookup.
pub(super) struct Contexts {
    pub(super) home: EndpointContext,
    others: Slab<EndpointContext>,
    /// Those that have closed, and are kept for their orphans.
    closed: Vec<ContextId>,
}

impl Contexts {
    pub(super) fn new(home: EndpointContext) -> Self {
        Self { home, others: Slab::new(), closed: Vec::new() }
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, id: ContextId) -> Option<&mut EndpointContext> {
        if id == ContextId::HOME { Some(&mut self.home) } else { self.others.get_mut(id.0 as usize - 1) }
    }

    pub(super) fn ids(&self) -> Vec<ContextId> {
        [ContextId::HOME].into_iter().chain(self.others.iter().map(|(key, _)| ContextId(key as u32 + 1))).collect()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (ContextId, &mut EndpointContext)> {
        let others = self.others.iter_mut().map(|(key, ctx)| (ContextId(key as u32 + 1), ctx));
        [(ContextId::HOME, &mut self.home)].into_iter().chain(others)
    }
}

impl Index<ContextId> for Contexts {
    type Output = EndpointContext;

    #[inline(always)]
    fn index(&self, id: ContextId) -> &EndpointContext {
        id.0.checked_sub(1).map_or(&self.home, |key| &self.others[key as usize])
    }
}

impl IndexMut<ContextId> for Contexts {
    #[inline(always)]
    fn index_mut(&mut self, id: ContextId) -> &mut EndpointContext {
        id.0.checked_sub(1).map_or(&mut self.home, |key| &mut self.others[key as usize])
    }
}

impl State {
    /// The context that takes `peer`'s request for a receive context. A connection that has ended has none.
    #[inline(always)]
    pub(super) fn context_for(&self, peer: PeerId, context: u32) -> Result<Option<ContextId>, Violation> {
        match self.peers[peer].standing {
            Standing::Stranger if let Some(&Some(ctx)) = self.named_contexts.get(context as usize) => Ok(Some(ctx)),
            Standing::Stranger if self.receive_contexts > 0 => Err("named a receive context that does not exist"),
            Standing::Connected(ctx) if context == 0 => Ok(Some(ctx)),
            Standing::Parting => Ok(None),
            _ => Err("sent to a connected endpoint without a connection"),
        }
    }

    /// The peers with which something of `ctx`'s is under way.
    fn partners(&self, ctx: ContextId) -> Vec<PeerId> {
        let operations = self.operations.iter().filter(|(_, operation)| !operation.is_orphan && !operation.is_reported);
        let operations = operations.map(|(_, operation)| (operation.origin.ctx, operation.peer));
        let rndvs =
            self.rndvs.iter().filter(|(_, rndv)| !rndv.is_abandoned).map(|(_, rndv)| (rndv.label.ctx, rndv.label.peer));
        let loans = self.loans.iter().map(|(_, loan)| (loan.ctx, loan.peer));
        let inflows = self.peers.iter().zip(0..).filter_map(|(peer, id)| match &peer.inflow.as_ref()?.purpose {
            Purpose::Receive(label, _) | Purpose::Unexpected(label, _) => Some((label.ctx, PeerId(id))),
            Purpose::Write(write) if write.refusal.is_none() => Some((write.ctx, PeerId(id))),
            _ => None,
        });
        let striped = self.striping.iter().flat_map(|&id| self.peers[id].striped_targets().map(move |ctx| (ctx, id)));
        let all = operations.chain(rndvs).chain(loans).chain(inflows).chain(striped);
        let mut partners: Vec<_> = all.filter(|(of, _)| *of == ctx).map(|(_, peer)| peer).collect();
        partners.sort_by_key(|peer| peer.0);
        partners.dedup();
        partners
    }
}

impl Engine {
    pub(crate) fn add_context(&mut self, ctx: EndpointContext) -> ContextId {
        ContextId(self.state.contexts.others.insert(ctx) as u32 + 1)
    }

    /// Gives it a scalable endpoint's receive contexts with these numbers, before any other context. The first is the home
    /// context, which frames may also call 0.
    pub(crate) fn set_receive_contexts(
        &mut self,
        numbers: impl Iterator<Item = usize>,
        mut open: impl FnMut() -> EndpointContext,
    ) {
        let mut named = Vec::new();
        for number in numbers {
            let ctx = if named.is_empty() { ContextId::HOME } else { self.add_context(open()) };
            named.resize(number + 1, None);
            (named[0], named[number], self.state.receive_contexts) = (Some(ContextId::HOME), Some(ctx), ctx.0 + 1);
        }
        self.state.named_contexts = named;
    }

    /// The receive context of that number, if it is this worker's.
    pub(crate) fn receive_context(&self, number: usize) -> Option<ContextId> {
        *self.state.named_contexts.get(number)?
    }

    /// Cancels all of a context's that has not started, injects apart, and ends its connection.
    pub(crate) fn halt(&mut self, ctx: ContextId) {
        let unstarted = self.state.operations.iter().filter(|(_, operation)| {
            operation.origin.ctx == ctx && operation.awaits.contains(Awaits::START) && !operation.is_held_inject()
        });
        for id in unstarted.map(|(id, _)| id as u32).collect::<Vec<_>>() {
            self.state.cancel_operation(id);
        }
        self.state.cancel_receives(ctx);
        self.state.hang_up(ctx);
        self.answer();
    }

    /// Lets a closing context's operations that only wait for their peer go on without it. Their peer
    /// is also the other contexts', and need not be dropped for them.
    pub(crate) fn orphan(&mut self, ctx: ContextId) {
        let is_context = self.state.contexts[ctx].connection.is_none();
        let is_own = |it: &Operation| is_context && it.origin.ctx == ctx && !it.is_reported;
        let exposed = self.state.operations.iter().filter(|(_, it)| is_own(it) && it.awaits.contains(Awaits::CONCEAL));
        for peer in exposed.map(|(_, it)| it.peer).collect::<Vec<_>>() {
            // A cached registration would let the peer's device read the buffer after it has been given back.
            if self.transport.properties(self.state.peers[peer].path).is_some_and(|it| it.has_accesses) {
                self.state.sessions().reconnect(peer, host::now());
                self.do_chores();
            }
        }
        let (own, mut copied) = (self.state.operations.iter().filter(|(_, it)| is_own(it)), 0);
        for id in own.map(|(id, _)| id as u32).collect::<Vec<_>>() {
            let operation = &self.state.operations[id as usize];
            let can_detach = operation.awaits - Awaits::CONCEAL == Awaits::CTS || operation.is_first_inject;
            if operation.awaits == Awaits::ACK || can_detach && self.detach_operation(id, &mut copied) {
                let operation = &mut self.state.operations[id as usize];
                operation.is_orphan = true;
                // Its counter may be gone by the time that it ends.
                if let Some(number) = operation.origin.tally.take() {
                    self.state.tallies.remove(number.get() as usize - 1);
                }
            }
        }
    }

    /// Whether a peer or a carrier may still touch the context's memory.
    pub(crate) fn is_busy(&self, ctx: ContextId) -> bool {
        !self.state.partners(ctx).is_empty()
    }

    /// Makes a halted context not busy, with no help from its peers. What was reported as sent goes on.
    pub(crate) fn cut_off(&mut self, ctx: ContextId) {
        for peer in self.state.partners(ctx) {
            let is_pulling = |&number: &u32| self.state.rndvs[number as usize].is_pulling;
            let is_exposed =
                |&id: &u32| self.state.operations[id as usize].awaits.intersects(Awaits::CONCEAL | Awaits::DEVICE);
            if self.state.rndvs_from(peer).iter().any(is_pulling)
                || self.state.operations_of(peer).iter().any(is_exposed)
            {
                // Only that stops a device.
                self.state.sessions().reconnect(peer, host::now());
                self.do_chores();
                // Those that would be repeated now.
                let is_its = |it: &Operation| it.origin.ctx == ctx && !it.is_held_inject();
                self.state.fail_requests(peer, &ErrorKind::Canceled.into(), is_its);
            }
            if !self.detach_context(ctx, peer) {
                self.state.sessions().disconnect(peer, out_of_memory());
            }
        }
        // Even if a resumption has failed, so that nothing can be answered.
        self.do_chores();
        self.answer();
    }

    fn detach_context(&mut self, ctx: ContextId, peer: PeerId) -> bool {
        let error = Fault::new(ErrorKind::Canceled, "the endpoint was closed or shut down during the transfer").into();
        self.take_back_loans(|loan| (loan.ctx, loan.peer) == (ctx, peer));
        let (mut copied, mut is_detached) = (0, true);
        for id in self.state.operations_of(peer) {
            let operation = &self.state.operations[id as usize];
            if operation.origin.ctx == ctx && !operation.is_orphan && !operation.awaits.contains(Awaits::START) {
                is_detached &= self.abandon_operation(id, &error, &mut copied);
            }
        }
        for number in self.state.rndvs_from(peer) {
            if self.state.rndvs[number as usize].label.ctx == ctx {
                self.state.abandon_rndv(number, &error);
            }
        }
        for (write, room) in self.state.peers[peer].arriving_writes().filter(|(write, _)| write.ctx == ctx) {
            write.refuse();
            room.clear();
        }
        let is_its = |purpose: &Purpose| matches!(purpose, Purpose::Receive(it, _) | Purpose::Unexpected(it, _) if it.ctx == ctx);
        if let Some(inflow) = self.state.peers[peer].inflow.as_mut().filter(|inflow| is_its(&inflow.purpose)) {
            inflow.room.clear();
            match std::mem::replace(&mut inflow.purpose, Purpose::Nothing) {
                Purpose::Receive(label, claim) => {
                    self.state.report(&label, claim, Some(error));
                    self.state.peers[peer].credit.forgo(label.len);
                }
                Purpose::Unexpected(label, _) => self.state.peers[peer].credit.forgo(label.len),
                _ => {}
            }
        }
        is_detached
    }

    /// Forgets a context that is not busy. A receive context stays, to keep what comes for it.
    pub(crate) fn remove_context(&mut self, ctx: ContextId) {
        self.state.contexts[ctx].reports = Reports::default();
        if ctx.0 >= self.state.receive_contexts.max(1) {
            self.state.discard_arrivals(ctx);
            let (Contexts { others, closed, .. }, operations) = (&mut self.state.contexts, &self.state.operations);
            closed.push(ctx);
            let is_unused = |closed: &mut ContextId| operations.iter().all(|(_, it)| it.origin.ctx != *closed);
            for closed in closed.extract_if(.., is_unused) {
                others.remove(closed.0 as usize - 1);
            }
        }
    }
}
