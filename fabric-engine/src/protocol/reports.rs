//! Counting finished operations, and finding the CQ buffer for their completions.

use std::num::NonZeroU32;
use std::sync::Arc;

use fabric_core::log::Throttle;
use fabric_core::{BindFlags, Caps, Completion, CompletionFlags, Error};

use super::cq_buffer::{CqBuffer, CqBufferId, Detail, Share};
use super::{ContextId, Engine, State};

use crate::peer::PeerId;

/// The kinds of operation that have a counter each, by the flag of their completions.
const COUNTED: CompletionFlags =
    CompletionFlags::from_bits_retain(Caps::ONE_SIDED_DIRECTIONS.union(Caps::MESSAGE_DIRECTIONS).bits());

const OUTBOUND: CompletionFlags = CompletionFlags::SEND.union(CompletionFlags::READ).union(CompletionFlags::WRITE);

/// No CQ buffer has this number, so looking it up is the only test.
const NO_LANE: CqBufferId = CqBufferId::MAX;

/// A counter, as the protocol sees it.
pub(crate) trait Count: Send + Sync {
    /// Counts a success of `len` bytes.
    fn count(&self, len: usize);
    fn count_failure(&self);
}

/// Where a context reports.
pub(crate) struct Reports {
    outbound: CqBufferId,
    inbound: CqBufferId,
    counters: Vec<(Arc<dyn Count>, BindFlags)>,
    /// The kinds that any of them counts.
    counted: CompletionFlags,
    /// Otherwise the context has yet to be enabled, or has closed.
    is_open: bool,
}

/// Whose an operation is.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub(super) ctx: ContextId,
    /// One more than its place among the tallies, if it is deferred work.
    pub(super) tally: Option<NonZeroU32>,
}

/// How deferred work is counted.
#[derive(Clone)]
pub(crate) struct Tally {
    pub(crate) counter: Option<Arc<dyn Count>>,
    /// Whether the context's counters count it too.
    pub(crate) is_shared: bool,
}

impl From<ContextId> for Origin {
    #[inline(always)]
    fn from(ctx: ContextId) -> Self {
        Self { ctx, tally: None }
    }
}

impl Default for Reports {
    fn default() -> Self {
        let counted = CompletionFlags::empty();
        Self { outbound: NO_LANE, inbound: NO_LANE, counters: Vec::new(), counted, is_open: false }
    }
}

impl Reports {
    pub(crate) fn new(
        outbound: Option<CqBufferId>,
        inbound: Option<CqBufferId>,
        counters: Vec<(Arc<dyn Count>, BindFlags)>,
    ) -> Self {
        let counted =
            CompletionFlags::from_bits_retain(counters.iter().fold(0, |all, (_, kinds)| all | kinds.bits())) & COUNTED;
        Self {
            outbound: outbound.unwrap_or(NO_LANE),
            inbound: inbound.unwrap_or(NO_LANE),
            counters,
            counted,
            is_open: true,
        }
    }

    #[inline(always)]
    pub(super) fn counts(&self, kind: CompletionFlags) -> bool {
        self.counted.intersects(kind)
    }

    /// Where receives are reported, unless a counter must hear of them too.
    #[inline(always)]
    pub(super) fn only_queue_of_receives<'a>(&self, cq_buffers: &'a mut [CqBuffer]) -> Option<&'a mut CqBuffer> {
        cq_buffers.get_mut(self.inbound as usize).filter(|_| !self.counts(CompletionFlags::RECV))
    }

    pub(super) fn counts_remote_accesses(&self) -> bool {
        self.counts(CompletionFlags::REMOTE_READ | CompletionFlags::REMOTE_WRITE)
    }

    fn counters_of(&self, flags: CompletionFlags) -> impl Iterator<Item = &Arc<dyn Count>> {
        let kind = BindFlags::from_bits_retain((flags & COUNTED).bits());
        self.counters.iter().filter(move |(_, counted)| counted.intersects(kind)).map(|(counter, _)| counter)
    }
}

impl State {
    /// What an [`Origin`] calls it.
    pub(super) fn add_tally(&mut self, tally: Tally) -> Option<NonZeroU32> {
        NonZeroU32::new(self.tallies.insert(tally) as u32 + 1)
    }

    /// Counts a success of `len` bytes, and with `wanted` queues its completion.
    #[inline(always)]
    pub(super) fn succeed(
        &mut self,
        origin: Origin,
        completion: Completion,
        source: Option<PeerId>,
        wanted: bool,
        len: usize,
    ) {
        if wanted {
            self.queue(origin.ctx, completion, source);
        }
        if self.contexts[origin.ctx].reports.counts(completion.flags) | origin.tally.is_some() {
            self.count(origin, completion.flags, Some(len));
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, origin: Origin, completion: Completion, source: Option<PeerId>, detail: Detail) {
        self.queue_failure(origin.ctx, completion, source, detail);
        self.count(origin, completion.flags, None);
    }

    /// Counts the end of an operation: with the bytes that it moved, or as a failure.
    #[inline(never)]
    pub(super) fn count(&mut self, origin: Origin, flags: CompletionFlags, len: Option<usize>) {
        let tally = origin.tally.map(|number| self.tallies.remove(number.get() as usize - 1));
        let Tally { counter: own, is_shared } = tally.unwrap_or(Tally { counter: None, is_shared: true });
        let is_other =
            |counter: &&Arc<dyn Count>| is_shared && !own.as_ref().is_some_and(|own| Arc::ptr_eq(own, counter));
        for counter in self.contexts[origin.ctx].reports.counters_of(flags).filter(is_other).chain(&own) {
            len.map_or_else(|| counter.count_failure(), |len| counter.count(len));
        }
    }

    /// Queues a completion that is not an operation's success, and so is not counted.
    #[inline(always)]
    pub(super) fn queue(&mut self, ctx: ContextId, completion: Completion, source: Option<PeerId>) {
        if let Some(cq_buffer) = self.cq_buffer_of(ctx, completion.flags) {
            cq_buffer.push(completion, source.unwrap_or(PeerId::NOBODY));
        }
    }

    pub(super) fn queue_failure(
        &mut self,
        ctx: ContextId,
        completion: Completion,
        source: Option<PeerId>,
        detail: Detail,
    ) {
        if let Some(cq_buffer) = self.cq_buffer_of(ctx, completion.flags) {
            cq_buffer.push_failure(completion, source.unwrap_or(PeerId::NOBODY), detail);
        } else if self.contexts[ctx].reports.is_open && !detail.error.is_bare() {
            static LINES: Throttle = Throttle::new();
            LINES.announce(format_args!("a transfer has failed, and has no completion queue: {}", detail.error));
        }
    }

    /// How far the context's inbound CQ buffer has been filled.
    pub(super) fn inbound_mark(&mut self, ctx: ContextId) -> usize {
        self.cq_buffer_of(ctx, CompletionFlags::RECV).map_or(0, |cq_buffer| cq_buffer.len())
    }

    /// Gives `share` to the entry that has been queued since `mark`, if there is one.
    pub(super) fn share_entry(&mut self, ctx: ContextId, mark: usize, share: Option<Share>) {
        if let Some((cq_buffer, share)) =
            self.cq_buffer_of(ctx, CompletionFlags::RECV).filter(|cq_buffer| cq_buffer.len() > mark).zip(share)
        {
            cq_buffer.share_last(share);
        }
    }

    #[inline(always)]
    fn cq_buffer_of(&mut self, ctx: ContextId, flags: CompletionFlags) -> Option<&mut CqBuffer> {
        let reports = &self.contexts[ctx].reports;
        self.cq_buffers.get_mut(if flags.intersects(OUTBOUND) { reports.outbound } else { reports.inbound } as usize)
    }
}

impl Engine {
    /// The origin of one operation, which must end or be [abandoned](Self::abandon).
    pub(crate) fn originate(&mut self, ctx: ContextId, tally: Option<Tally>) -> Origin {
        Origin { ctx, tally: tally.and_then(|tally| self.state.add_tally(tally)) }
    }

    /// Gives up an operation that was refused, and with an error reports that as its failure.
    pub(crate) fn abandon(&mut self, origin: Origin, failure: Option<(Completion, Error)>) {
        match (failure, origin.tally) {
            (Some((completion, error)), _) => self.state.fail(origin, completion, None, error.into()),
            (None, Some(number)) => _ = self.state.tallies.remove(number.get() as usize - 1),
            (None, None) => {}
        }
    }
}
