//! Where completions wait to be read.
//!
//! They stay with their worker, under its lock, and a queue only collects them. So the data path
//! touches nothing that another endpoint's thread touches.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::Arc;

use fabric_core::{Addr, Address, Completion, CompletionFlags, Entries, Error, Failure};

use super::Engine;
use crate::peer::PeerId;

/// A CQ buffer's place among its engine's.
pub(crate) type CqBufferId = u32;

/// What a failed entry has beyond its completion.
pub(super) struct Detail {
    pub(super) error: Error,
    pub(super) overflow: usize,
    pub(super) stranger: Option<Box<Address>>,
    /// What a service calls the stranger.
    pub(super) caller: Option<Addr>,
}

impl From<Error> for Detail {
    fn from(error: Error) -> Self {
        Self { error, overflow: 0, stranger: None, caller: None }
    }
}

/// Counts the unread entries of a multi-receive buffer that several CQ buffers report. They can be read
/// in any order, so `FI_MULTI_RECV` goes to whichever is read last. This counts as one of them
/// until the buffer is out of use.
#[derive(Default)]
pub(super) struct Unread(Arc<()>);

/// One entry's part in an [`Unread`].
pub(super) struct Share(Arc<()>);

impl Unread {
    pub(super) fn share(&self) -> Share {
        Share(self.0.clone())
    }

    pub(super) fn into_last(self) -> Share {
        Share(self.0)
    }
}

/// The completions that one engine has for one queue, in order. One with no sender has [`PeerId::NOBODY`].
pub(crate) struct CqBuffer<S = PeerId> {
    /// Those from `taken` on are unread. A deque's push would copy each through the stack.
    entries: Vec<Queued<S>>,
    taken: usize,
    /// The rest of each entry that has failed.
    failures: VecDeque<Detail>,
    shares: VecDeque<Share>,
}

#[derive(Clone, Copy)]
pub(super) struct Queued<S> {
    completion: Completion,
    source: S,
    /// `FAILED` and `SHARED`.
    marks: u8,
}

impl<S> Queued<S> {
    #[inline(always)]
    pub(super) fn new(completion: Completion, source: S) -> Self {
        Self { completion, source, marks: 0 }
    }
}

const FAILED: u8 = 1;
const SHARED: u8 = 2;

/// What is at the front of a CQ buffer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CqBufferState {
    Empty,
    Completion,
    Failure,
}

impl<S> Default for CqBuffer<S> {
    fn default() -> Self {
        Self { entries: Vec::new(), taken: 0, failures: VecDeque::new(), shares: VecDeque::new() }
    }
}

impl<S: Copy> CqBuffer<S> {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, completion: Completion, source: S) {
        // Not `Vec::push`, which the compiler may leave out of line.
        if self.entries.len() == self.entries.capacity() {
            self.grow();
        }
        self.places()[0].write(Queued::new(completion, source));
        // SAFETY: that place has just been written.
        unsafe { self.commit(1) };
    }

    /// Where the next entries can go with no allocation.
    #[inline(always)]
    pub(super) fn places(&mut self) -> &mut [MaybeUninit<Queued<S>>] {
        self.entries.spare_capacity_mut()
    }

    /// # Safety
    ///
    /// The first `count` of the [`places`](Self::places) have been written.
    #[inline(always)]
    pub(super) unsafe fn commit(&mut self, count: usize) {
        // SAFETY: the caller vouches for them.
        unsafe { self.entries.set_len(self.entries.len() + count) };
    }

    pub(super) fn push_failure(&mut self, completion: Completion, source: S, detail: Detail) {
        self.entries.push(Queued { completion, source, marks: FAILED });
        self.failures.push_back(detail);
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn unread(&self) -> usize {
        self.entries.len() - self.taken
    }

    /// The source of each unread entry.
    pub(super) fn sources(&self) -> impl Iterator<Item = S> {
        self.entries[self.taken..].iter().map(|entry| entry.source)
    }

    pub(super) fn share_last(&mut self, share: Share) {
        self.entries.last_mut().into_iter().for_each(|entry| entry.marks |= SHARED);
        self.shares.push_back(share);
    }

    /// Decides whether the entry at the front releases its buffer, and drops one that then says nothing.
    #[cold]
    fn settle_share(&mut self) {
        let (entry, share) = (&mut self.entries[self.taken], self.shares.pop_front());
        entry.marks &= !SHARED;
        entry
            .completion
            .flags
            .set(CompletionFlags::MULTI_RECV, share.and_then(|share| Arc::into_inner(share.0)).is_some());
        if entry.completion.flags.is_empty() {
            self.take_until(self.taken + 1);
        }
    }

    /// A [`read`](Self::read) that may come to a marked entry, or that asks for senders.
    #[inline(never)]
    fn read_each(&mut self, room: &mut Entries<'_>, mut addr_of: impl FnMut(S) -> Addr) -> CqBufferState {
        while let Some(&Queued { completion, source, marks }) = self.entries.get(self.taken) {
            match marks {
                FAILED => return CqBufferState::Failure,
                0 | SHARED if room.room() == 0 => return CqBufferState::Completion,
                0 => {
                    room.push(&completion, if room.wants_sources() { addr_of(source) } else { Addr::UNSPEC });
                    self.take_until(self.taken + 1);
                }
                _ => self.settle_share(),
            }
        }
        CqBufferState::Empty
    }

    /// Moves completions into `room`, and says what is left.
    #[inline(always)]
    pub(crate) fn read(&mut self, room: &mut Entries<'_>, addr_of: impl FnMut(S) -> Addr) -> CqBufferState {
        if room.wants_sources() || !(self.failures.is_empty() & self.shares.is_empty()) {
            return self.read_each(room, addr_of);
        }
        let count = room.extend(self.entries[self.taken..].iter().map(|entry| &entry.completion));
        self.take_until(self.taken + count);
        if self.is_empty() { CqBufferState::Empty } else { CqBufferState::Completion }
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
        if self.entries.get(self.taken)?.marks == FAILED | SHARED {
            self.settle_share();
        }
        let &Queued { completion, source, .. } = self.entries.get(self.taken).filter(|entry| entry.marks == FAILED)?;
        let Detail { error, overflow, stranger, caller } = self.failures.pop_front()?;
        self.take_until(self.taken + 1);
        Some(Failure { completion, overflow, source: caller.unwrap_or_else(|| addr_of(source)), stranger, error })
    }

    /// Moves everything to the end of `heir`.
    fn bequeath(&mut self, heir: &mut CqBuffer<Addr>, mut addr_of: impl FnMut(S) -> Addr) {
        let resolve = |Queued { completion, source, marks }| Queued { completion, source: addr_of(source), marks };
        heir.entries.extend(self.entries.drain(..).skip(std::mem::take(&mut self.taken)).map(resolve));
        heir.failures.append(&mut self.failures);
        heir.shares.append(&mut self.shares);
    }
}

impl Engine {
    pub(crate) fn open_cq_buffer(&mut self) -> CqBufferId {
        self.state.free_cq_buffers.pop().unwrap_or_else(|| {
            self.state.cq_buffers.push(CqBuffer::default());
            self.state.cq_buffers.len() as CqBufferId - 1
        })
    }

    #[inline(always)]
    pub(crate) fn has_entries(&self, cq_buffer: CqBufferId) -> bool {
        !self.state.cq_buffers[cq_buffer as usize].is_empty()
    }

    #[inline(always)]
    pub(crate) fn read_cq_buffer(&mut self, cq_buffer: CqBufferId, room: &mut Entries<'_>) -> CqBufferState {
        if !self.has_entries(cq_buffer) {
            return CqBufferState::Empty;
        }
        let (cq_buffer, addr_of) = self.cq_buffer(cq_buffer);
        cq_buffer.read(room, addr_of)
    }

    pub(crate) fn read_failure(&mut self, cq_buffer: CqBufferId) -> Option<Failure> {
        let (cq_buffer, addr_of) = self.cq_buffer(cq_buffer);
        cq_buffer.read_failure(addr_of)
    }

    /// Hands the unread completions to their queue, because the CQ buffer's last context is closing.
    pub(crate) fn close_cq_buffer(&mut self, cq_buffer: CqBufferId, heir: &mut CqBuffer<Addr>) {
        self.state.free_cq_buffers.push(cq_buffer);
        let (cq_buffer, addr_of) = self.cq_buffer(cq_buffer);
        cq_buffer.bequeath(heir, addr_of);
    }

    #[inline(always)]
    fn cq_buffer(&mut self, cq_buffer: CqBufferId) -> (&mut CqBuffer, impl FnMut(PeerId) -> Addr) {
        let peers = &mut self.state.peers;
        let addr_of = move |source| if source == PeerId::NOBODY { Addr::UNSPEC } else { peers.addr_of(source) };
        (&mut self.state.cq_buffers[cq_buffer as usize], addr_of)
    }
}
