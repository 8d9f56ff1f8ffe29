//! Moving batches along. Whoever reads an endpoint's queue posts their next pages, so they need no task.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use fabric_core::{
    self as raw, Addr, Buffers, Context, Descriptor, Error, ErrorKind, Fault, IoVec, Message, OpFlags, RemoteSpan,
    Result, Rma,
};
use slab::Slab;

use crate::delivery::Later;
use crate::endpoint::Shared;
use crate::peers::PeerTable;
use crate::{Buffer, Endpoint, Peer, RemoteKey, View};

pub(super) const MAX_PAGES: usize = 1 << 24;

/// The most pages of one batch that the provider has. The rest do not stand ahead of other transfers to the peer.
const WINDOW: usize = 512;

/// A context has the batch, the page or else one more than the last for the notification, and a set bit, which no
/// buffer's address has.
const BATCH_SHIFT: u32 = MAX_PAGES.ilog2() + 2;

/// What a batch is to do.
pub(super) struct Plan {
    pub(super) peer: Peer,
    pub(super) writes: bool,
    pub(super) pages: Vec<Page>,
    /// They keep the pages' memory.
    pub(super) views: Vec<View>,
    pub(super) notification: Option<Notification>,
}

pub(super) struct Page {
    local: IoVec,
    descriptor: Descriptor,
    remote: RemoteSpan,
    has_landed: bool,
}

pub(super) struct Notification {
    pub(super) tag: Option<u64>,
    pub(super) buffer: Buffer,
}

#[derive(Default)]
pub(crate) struct Batches {
    all: Slab<Running>,
    /// Those that may have something to post, or may have ended.
    due: Vec<usize>,
}

struct Running {
    plan: Plan,
    /// `None` once it has ended, or its endpoint is closing.
    raw: Option<raw::Endpoint>,
    member: usize,
    /// The peer's number, which it keeps through a removal.
    addr: Addr,
    /// Its hold on that number, and the evictions that were before it.
    hold: Option<(Addr, u64)>,
    /// The next page to post, and then the notification.
    next: usize,
    under_way: usize,
    landed: usize,
    error: Option<Error>,
    is_stopped: bool,
    is_due: bool,
    has_ended: bool,
    has_handle: bool,
    waker: Option<Waker>,
}

pub(crate) fn owns(context: Context) -> bool {
    context.0 & 1 == 1
}

fn context(key: usize, index: usize) -> Context {
    Context(key << BATCH_SHIFT | index << 1 | 1)
}

impl Plan {
    pub(super) fn new(peer: Peer, writes: bool) -> Self {
        Self { peer, writes, pages: Vec::new(), views: Vec::new(), notification: None }
    }
}

impl Page {
    /// `None` unless it lies within both.
    #[inline]
    pub(super) fn new(view: &View, range: Range<usize>, remote: RemoteKey, offset: u64) -> Option<Self> {
        let local = view.part(range.start, range.end)?;
        let remote = remote.slice(offset..).span(local.len).ok()?;
        Some(Self { local, descriptor: view.memory.descriptor, remote, has_landed: false })
    }
}

impl Default for Page {
    fn default() -> Self {
        let (local, remote) = (IoVec::from(&[][..]), RemoteSpan { address: 0, len: 0, key: 0 });
        Self { local, descriptor: Descriptor::default(), remote, has_landed: false }
    }
}

impl Running {
    fn fail(&mut self, error: Error) {
        // Any other failure is the peer's, and each further page would wait for it again.
        self.is_stopped |= !matches!(error.kind(), ErrorKind::AccessDenied | ErrorKind::KeyRejected);
        self.error.get_or_insert(error);
    }

    /// Whether there is something to post now.
    fn has_next(&self) -> bool {
        let count = self.plan.pages.len();
        let notifies = self.next == count && self.landed == count && self.plan.notification.is_some();
        !self.is_stopped && (self.next < count && self.under_way < WINDOW || notifies)
    }

    /// Posts what it can. Returns `false` if that was not all, for want of room.
    fn post(&mut self, key: usize, table: &PeerTable) -> bool {
        // An eviction fails only what the provider has, and a further page would call the peer again.
        if self.has_next() && self.hold.is_some_and(|(held, before)| table.evictions(held) != before) {
            self.fail(Fault::new(ErrorKind::Canceled, "the peer was evicted").into());
        }
        while self.has_next() {
            match self.post_next(key, self.addr) {
                Ok(()) => self.under_way += 1,
                Err(error) if error.kind() == ErrorKind::Again => return false,
                Err(error) => self.fail(error),
            }
            self.next += 1;
        }
        true
    }

    fn post_next(&self, key: usize, peer: Addr) -> Result<()> {
        let (raw, context) = (self.raw.as_ref().ok_or(ErrorKind::Shutdown)?, context(key, self.next));
        match (self.plan.pages.get(self.next), &self.plan.notification) {
            (Some(Page { local, descriptor, remote, .. }), _) => {
                let buffers = Buffers::registered(std::slice::from_ref(local), std::slice::from_ref(descriptor));
                let flags = if self.plan.writes { OpFlags::DELIVERY_COMPLETE } else { OpFlags::empty() };
                let rma = Rma { buffers, peer, remote: std::slice::from_ref(remote), data: 0, context, flags };
                // SAFETY: the views are kept until no page is under way or the endpoint has closed, and those of a
                // read are writable.
                unsafe { if self.plan.writes { raw.write(rma) } else { raw.read(rma) } }
            }
            (None, Some(Notification { tag, buffer })) => {
                let (memory, descriptor) = ([buffer.used()], [buffer.0.descriptor]);
                let buffers = Buffers::registered(&memory, &descriptor);
                // SAFETY: the buffer is kept as the views are.
                unsafe { raw.send(Message { buffers, peer, tag: *tag, data: 0, context, flags: OpFlags::empty() }) }
            }
            (None, None) => Err(ErrorKind::BadState.into()),
        }
    }

    /// It will post nothing more.
    fn let_go(&mut self, table: &mut PeerTable) {
        (self.raw, self.is_stopped) = (None, true);
        if let Some((held, _)) = self.hold.take() {
            table.release(held);
        }
    }

    fn end(&mut self, table: &mut PeerTable, later: &mut Later<'_>) {
        self.has_ended = true;
        self.let_go(table);
        later.shared.end_tracking(true);
        later.views.append(&mut self.plan.views);
        later.buffers.extend(self.plan.notification.take().map(|notification| notification.buffer));
        later.wake(self.waker.take());
    }
}

impl Batches {
    pub(crate) fn page_ended(&mut self, context: Context, outcome: Result<()>) {
        let (key, index) = (context.0 >> BATCH_SHIFT, (context.0 & ((1 << BATCH_SHIFT) - 1)) >> 1);
        let batch = &mut self.all[key];
        batch.under_way -= 1;
        match (outcome, batch.plan.pages.get_mut(index)) {
            (Ok(()), Some(page)) => (page.has_landed, batch.landed) = (true, batch.landed + 1),
            (Ok(()), None) => {}
            (Err(error), _) => batch.fail(error),
        }
        self.mark_due(key);
    }

    fn mark_due(&mut self, key: usize) {
        if !std::mem::replace(&mut self.all[key].is_due, true) {
            self.due.push(key);
        }
    }

    /// Posts what can follow, and ends the batches that have nothing left.
    #[inline]
    pub(crate) fn advance(&mut self, table: &mut PeerTable, later: &mut Later<'_>) {
        let Self { all, due } = self;
        due.retain(|&key| {
            let batch = &mut all[key];
            if !batch.post(key, table) {
                // No provider promises a wake-up for room alone.
                later.shared.keep_moving();
                return true;
            }
            batch.is_due = false;
            if batch.under_way == 0 {
                batch.end(table, later);
                if !batch.has_handle {
                    all.remove(key);
                }
            }
            false
        });
    }

    pub(crate) fn wakers(&self) -> Vec<Waker> {
        self.all.iter().filter_map(|(_, batch)| batch.waker.clone()).collect()
    }

    pub(super) fn landed(&self, key: usize) -> usize {
        self.all[key].landed
    }

    /// The first error, the pages that have not landed, and the number of all.
    pub(super) fn failure(&self, key: usize) -> Option<(Error, Vec<usize>, usize)> {
        let Running { error, plan: Plan { pages, .. }, .. } = &self.all[key];
        Some((error.clone()?, (0..pages.len()).filter(|&index| !pages[index].has_landed).collect(), pages.len()))
    }
}

impl Endpoint {
    /// Gives the batch's key, which is its own until it is disowned.
    pub(super) fn start_batch(&self, plan: Plan) -> usize {
        let (shared, raw, member) = (&*self.0.shared, Some(self.0.raw.clone()), self.0.member);
        let (next, under_way, landed, error, is_stopped, is_due, has_ended, waker) = Default::default();
        let (addr, hold, has_handle) = (Addr::UNSPEC, None, true);
        let mut batch = Running {
            plan,
            raw,
            member,
            addr,
            hold,
            next,
            under_way,
            landed,
            error,
            is_stopped,
            is_due,
            has_ended,
            has_handle,
            waker,
        };
        shared.begin_tracking(true);
        shared.change_batches(|batches, table| {
            match table.addr_of(batch.plan.peer, member) {
                Ok(addr) => {
                    (batch.addr, batch.hold) = (addr, table.hold(batch.plan.peer).map(|it| (it, table.evictions(it))));
                }
                Err(error) => batch.fail(error),
            }
            let key = batches.all.insert(batch);
            batches.mark_due(key);
            key
        })
    }

    pub(super) fn cancel_batch(&self, key: usize, error: Error) {
        self.0.shared.change_batches(|batches, _| {
            let batch = &mut batches.all[key];
            if batch.has_ended {
                return;
            }
            batch.fail(error);
            batch.is_stopped = true;
            // Those that wait in the provider are the newest.
            for index in (0..batch.next).rev().take(WINDOW) {
                if batch.plan.pages.get(index).is_none_or(|page| !page.has_landed) {
                    // One that cannot be cancelled ends as it would have.
                    _ = self.0.raw.cancel(context(key, index));
                }
            }
            batches.mark_due(key);
        });
    }
}

impl Shared {
    fn change_batches<T>(&self, change: impl FnOnce(&mut Batches, &mut PeerTable) -> T) -> T {
        // It is dropped after the locks.
        let mut later = Later::new(self);
        let (mut table, mut batches) = (self.peers.lock(), self.batches.lock());
        let changed = change(&mut batches, &mut table);
        batches.advance(&mut table, &mut later);
        changed
    }

    /// If it has not, `waker` is woken when it does.
    pub(super) fn has_batch_ended(&self, key: usize, waker: Option<&Waker>) -> bool {
        // The former waker is dropped after the lock.
        let mut waker = waker.cloned();
        let batch = &mut self.batches.lock().all[key];
        if !batch.has_ended && waker.is_some() {
            self.sleepers.fetch_add(batch.waker.is_none().into(), SeqCst);
            std::mem::swap(&mut batch.waker, &mut waker);
        }
        batch.has_ended
    }

    pub(super) fn disown_batch(&self, key: usize) {
        let mut batches = self.batches.lock();
        if batches.all[key].has_ended {
            return drop(batches.all.remove(key));
        }
        let batch = &mut batches.all[key];
        batch.has_handle = false;
        let waker = batch.waker.take();
        drop(batches);
        self.sleepers.fetch_sub(waker.is_some().into(), SeqCst);
        self.keep_moving();
    }

    /// Lets go of a member that is closing. Its batches keep their memory until the last member has closed.
    pub(crate) fn abandon_batches(&self, member: usize) {
        if self.tracked.load(SeqCst) > 0 {
            let mut table = self.peers.lock();
            for (_, batch) in self.batches.lock().all.iter_mut().filter(|(_, batch)| batch.member == member) {
                batch.let_go(&mut table);
            }
        }
    }
}
