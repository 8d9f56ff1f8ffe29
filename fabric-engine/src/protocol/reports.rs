//! Where finished operations are counted, and wait to be read.
//!
//! Completions stay with their endpoint, under its gate, and a queue only collects them. So the
//! data path touches nothing that another endpoint's thread touches.

use std::collections::VecDeque;
use std::sync::Arc;

use fabric_core::{Addr, BindFlags, Caps, Completion, CompletionFlags, Entries, Error, Failure};

use super::Engine;
use crate::objects::Counter;
use crate::transport::{PeerId, Transport};

/// The completions that one endpoint has for one queue, in order.
pub(crate) struct Lane<S = Option<PeerId>> {
    /// Those from `taken` on are unread. A deque's push would copy each through the stack.
    entries: Vec<Entry<S>>,
    taken: usize,
    /// The rest of each entry that has failed.
    failures: VecDeque<(Error, usize)>,
}

#[derive(Clone, Copy)]
struct Entry<S> {
    completion: Completion,
    source: S,
    failed: bool,
}

/// What is at the front of a lane.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LaneState {
    Empty,
    Completion,
    Failure,
}

impl<S> Default for Lane<S> {
    fn default() -> Self {
        Self { entries: Vec::new(), taken: 0, failures: VecDeque::new() }
    }
}

impl<S: Copy> Lane<S> {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Moves completions into `room`, and says what is left.
    #[inline(always)]
    pub(crate) fn read(&mut self, room: &mut Entries<'_>, mut addr_of: impl FnMut(S) -> Addr) -> LaneState {
        let mut front = LaneState::Empty;
        let mut taken = self.taken;
        // A local copy stays in registers, although the entries are written through a raw pointer.
        let mut filling = std::mem::replace(room, Entries::new(&mut []));
        while let Some(entry) = self.entries.get(taken) {
            if entry.failed || filling.room() == 0 {
                front = if entry.failed { LaneState::Failure } else { LaneState::Completion };
                break;
            }
            let source = if filling.wants_sources() { addr_of(entry.source) } else { Addr::UNSPEC };
            filling.push(&entry.completion, source);
            taken += 1;
        }
        *room = filling;
        self.take_until(taken);
        front
    }

    /// Leaves the list empty if all was read, and otherwise at least half unread.
    #[inline(always)]
    fn take_until(&mut self, taken: usize) {
        self.taken = 0;
        if taken == self.entries.len() {
            self.entries.clear();
        } else if taken > self.entries.len() / 2 {
            self.drop_front(taken);
        } else {
            self.taken = taken;
        }
    }

    #[cold]
    fn grow(&mut self) {
        self.entries.reserve(1);
    }

    #[inline(never)]
    fn drop_front(&mut self, count: usize) {
        self.entries.drain(..count);
    }

    pub(crate) fn read_failure(&mut self, addr_of: impl FnOnce(S) -> Addr) -> Option<Failure> {
        let &Entry { completion, source, .. } = self.entries.get(self.taken).filter(|entry| entry.failed)?;
        let (error, overflow) = self.failures.pop_front()?;
        self.take_until(self.taken + 1);
        Some(Failure { completion, overflow, source: addr_of(source), error })
    }

    /// Moves everything to the end of `heir`.
    fn bequeath(&mut self, heir: &mut Lane<Addr>, mut addr_of: impl FnMut(S) -> Addr) {
        let resolve = |Entry { completion, source, failed }| Entry { completion, source: addr_of(source), failed };
        heir.entries.extend(self.entries.drain(..).skip(std::mem::take(&mut self.taken)).map(resolve));
        heir.failures.append(&mut self.failures);
    }
}

/// The kinds of operation that have a counter each, by the flag of their completions.
const COUNTED: CompletionFlags =
    CompletionFlags::from_bits_retain(Caps::ONE_SIDED_DIRECTIONS.union(Caps::MESSAGE_DIRECTIONS).bits());

const OUTBOUND: CompletionFlags = CompletionFlags::SEND.union(CompletionFlags::READ).union(CompletionFlags::WRITE);

#[derive(Default)]
pub(crate) struct Reports {
    lanes: [Lane; 2],
    /// The lanes of outbound and of inbound operations. They are one where the queue is the same.
    outbound: Option<u8>,
    inbound: Option<u8>,
    counters: Vec<(Arc<Counter>, BindFlags)>,
}

impl Reports {
    pub(crate) fn new(outbound: Option<u8>, inbound: Option<u8>, counters: Vec<(Arc<Counter>, BindFlags)>) -> Self {
        Self { lanes: Default::default(), outbound, inbound, counters }
    }

    /// Counts a success of `len` bytes, and with `wanted` queues its completion.
    #[inline(always)]
    pub(super) fn succeed(&mut self, completion: Completion, source: Option<PeerId>, wanted: bool, len: usize) {
        if wanted {
            self.queue(completion, source);
        }
        if !self.counters.is_empty() {
            self.count(completion.flags, len);
        }
    }

    #[inline(always)]
    pub(super) fn has_counters(&self) -> bool {
        !self.counters.is_empty()
    }

    #[inline(never)]
    fn count(&self, flags: CompletionFlags, len: usize) {
        self.counters_of(flags).for_each(|counter| counter.count(len));
    }

    /// Queues a completion that is not an operation's success, and so is not counted.
    #[inline(always)]
    pub(super) fn queue(&mut self, completion: Completion, source: Option<PeerId>) {
        if let Some(lane) = self.lane_of(completion.flags) {
            // Not `push`, which the compiler may leave out of line.
            if lane.entries.len() == lane.entries.capacity() {
                lane.grow();
            }
            lane.entries.spare_capacity_mut()[0].write(Entry { completion, source, failed: false });
            // SAFETY: that element has just been written.
            unsafe { lane.entries.set_len(lane.entries.len() + 1) };
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, completion: Completion, source: Option<PeerId>, error: Error, overflow: usize) {
        self.counters_of(completion.flags).for_each(|counter| counter.count_failure());
        self.queue_failure(completion, source, error, overflow);
    }

    pub(super) fn queue_failure(
        &mut self,
        completion: Completion,
        source: Option<PeerId>,
        error: Error,
        overflow: usize,
    ) {
        if let Some(lane) = self.lane_of(completion.flags) {
            lane.entries.push(Entry { completion, source, failed: true });
            lane.failures.push_back((error, overflow));
        }
    }

    #[inline(always)]
    fn lane_of(&mut self, flags: CompletionFlags) -> Option<&mut Lane> {
        let lane = if flags.intersects(OUTBOUND) { self.outbound } else { self.inbound };
        Some(&mut self.lanes[usize::from(lane? & 1)])
    }

    pub(super) fn counts_remote_accesses(&self) -> bool {
        self.counters_of(CompletionFlags::REMOTE_READ | CompletionFlags::REMOTE_WRITE).next().is_some()
    }

    fn counters_of(&self, flags: CompletionFlags) -> impl Iterator<Item = &Counter> {
        let kind = BindFlags::from_bits_retain((flags & COUNTED).bits());
        self.counters.iter().filter(move |(_, counted)| counted.intersects(kind)).map(|(counter, _)| &**counter)
    }
}

impl<T: Transport> Engine<T> {
    #[inline(always)]
    pub(crate) fn has_entries(&self, lane: u8) -> bool {
        !self.state.reports.lanes[usize::from(lane & 1)].is_empty()
    }

    #[inline(always)]
    pub(crate) fn read_lane(&mut self, lane: u8, room: &mut Entries<'_>) -> LaneState {
        if !self.has_entries(lane) {
            return LaneState::Empty;
        }
        let (lane, addr_of) = self.lane(lane);
        lane.read(room, addr_of)
    }

    pub(crate) fn read_failure(&mut self, lane: u8) -> Option<Failure> {
        let (lane, addr_of) = self.lane(lane);
        lane.read_failure(addr_of)
    }

    /// Hands the unread completions to their queue, because the endpoint is closing.
    pub(crate) fn bequeath(&mut self, lane: u8, heir: &mut Lane<Addr>) {
        let (lane, addr_of) = self.lane(lane);
        lane.bequeath(heir, addr_of);
    }

    #[inline(always)]
    fn lane(&mut self, lane: u8) -> (&mut Lane, impl FnMut(Option<PeerId>) -> Addr) {
        let peers = &mut self.state.peers;
        let addr_of = move |source: Option<PeerId>| source.map_or(Addr::UNSPEC, |peer| peers.addr_of(peer));
        (&mut self.state.reports.lanes[usize::from(lane & 1)], addr_of)
    }
}
