//! Reading an endpoint's queue: by the program, and by the reactor while the program does not.

use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{self, Poll};
use std::time::Duration;

use fabric_core::{Addr, Completion, Entries, ErrorKind, Result};

use crate::delivery::Delivery;
use crate::endpoint::Shared;
use crate::peers::PeerTable;
use crate::reactor::{Interest, Reacts};
use crate::waiters::Waiter;
use crate::wording::{Called, timed_out};
use crate::yielding::Turn;
use crate::{Endpoint, Event, Peer};

/// The most completions that one poll reads.
pub(crate) const BATCH: usize = 64;
/// How many batches one busy endpoint may read before others have their turn.
const BATCHES_PER_TURN: usize = 16;

impl Endpoint {
    /// Moves the endpoint along, and calls `on_event` for what has happened. It does not wait.
    ///
    /// Operations that were [started](crate::Request::start) or awaited report to their own handles
    /// instead. `on_event` may use the endpoint and wait for those, but not for another event.
    #[inline]
    pub fn poll(&self, mut on_event: impl FnMut(Event)) -> Result<()> {
        let (shared, mut room) = (&*self.0.shared, Room::new());
        shared.was_polled.store(true, Relaxed);
        let table = shared.peers.lock();
        let read = shared.read_queue(&table, &mut room);
        // A handler may wait for an operation later in the batch, so where there can be one, all go by the stash.
        match (read, shared.tracked.load(Relaxed) == 0 && !shared.has_stash.load(Relaxed)) {
            (Ok(completions), true) => {
                drop(table);
                Unhandled { endpoint: shared, completions }.hand_to(&mut on_event);
            }
            (Err(error), true) if error.kind() == ErrorKind::Again => drop(table),
            (read, _) => _ = Delivery::run(shared, table, read).called("poll")?,
        }
        // A handler that keeps adding events must not keep this call from returning.
        if shared.has_stash.load(Relaxed) {
            let waiting = shared.stash.lock().len();
            (0..waiting).map_while(|_| shared.unstash()).for_each(on_event);
        }
        Ok(())
    }

    /// Waits for the next event that [`poll`](Self::poll) would report, serving peers meanwhile.
    /// The error is [`ErrorKind::TimedOut`] if there is none in time; `None` waits for ever.
    pub fn wait_event(&self, timeout: impl Into<Option<Duration>>) -> Result<Event> {
        let (mut waiter, timeout) = (Waiter::default(), timeout.into());
        match crate::blocking::block_on(timeout, |waker| poll_event(&self.0.shared, &mut waiter, waker)) {
            Some(event) => event.called("wait_event"),
            None => Err(timed_out("wait_event", format_args!("{self:?}"), timeout.unwrap_or_default())),
        }
    }

    /// The next event that [`poll`](Self::poll) would report, as a future. Dropping it loses nothing.
    pub fn next_event(&self) -> NextEvent<'_> {
        NextEvent(&self.0.shared, Waiter::default(), Turn::default())
    }
}

/// The future of [`Endpoint::next_event`].
#[must_use = "futures do nothing unless awaited"]
pub struct NextEvent<'a>(&'a Shared, Waiter, Turn);

impl Future for NextEvent<'_> {
    type Output = Result<Event>;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        let Self(shared, waiter, turn) = self.get_mut();
        shared.was_awaited.store(true, Relaxed);
        turn.take(context, |waker| poll_event(shared, waiter, Some(waker))).map(|event| event.called("next_event"))
    }
}

struct Room {
    completions: [MaybeUninit<Completion>; BATCH],
    senders: [MaybeUninit<Option<Peer>>; BATCH],
}

impl Room {
    #[inline(always)]
    fn new() -> Self {
        Self {
            completions: [const { MaybeUninit::uninit() }; BATCH],
            senders: [const { MaybeUninit::uninit() }; BATCH],
        }
    }
}

/// What one read has taken from the queue, each with its sender. Each must be handed on once.
pub(crate) struct Completions<'a> {
    completions: std::slice::Iter<'a, MaybeUninit<Completion>>,
    senders: std::slice::Iter<'a, MaybeUninit<Option<Peer>>>,
}

impl<'a> Iterator for Completions<'a> {
    type Item = (&'a Completion, Option<Peer>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        // SAFETY: both lists have only the entries that the read has written.
        unsafe {
            Some((self.completions.next()?.assume_init_ref(), self.senders.next().and_then(|it| it.assume_init())))
        }
    }
}

/// Completions of untracked operations that were read and not yet handed on. Dropping it keeps them for later.
struct Unhandled<'a> {
    endpoint: &'a Shared,
    completions: Completions<'a>,
}

impl Unhandled<'_> {
    #[inline(always)]
    fn hand_to(&mut self, mut on_event: impl FnMut(Event)) {
        // Two loops, because choosing a peer for each event would build it in memory, and stall on reading it back.
        let linked = self.endpoint.linked_peer();
        while self.completions.senders.len() == 0
            && let Some(completion) = self.completions.completions.next()
        {
            // SAFETY: the read has written it. The rest is as below.
            unsafe { self.endpoint.report_untracked(completion.assume_init_ref(), (None, linked), &mut on_event) };
        }
        for (completion, sender) in self.completions.by_ref() {
            // SAFETY: it is from this endpoint's queue, is taken once, and is no batch's since none is under way.
            unsafe { self.endpoint.report_untracked(completion, (sender, sender.or(linked)), &mut on_event) };
        }
    }
}

impl Drop for Unhandled<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn keep(rest: &mut Unhandled<'_>) {
            let endpoint = rest.endpoint;
            rest.hand_to(|event| endpoint.stash(event));
            endpoint.waiters.wake();
        }
        if self.completions.completions.len() > 0 {
            keep(self);
        }
    }
}

impl Shared {
    #[inline(always)]
    fn read_queue<'a>(&self, table: &PeerTable, room: &'a mut Room) -> Result<Completions<'a>> {
        let mut sources = [MaybeUninit::<Addr>::uninit(); BATCH];
        let wanted = if self.tells_senders { sources.as_mut_ptr().cast() } else { std::ptr::null_mut() };
        // SAFETY: both arrays have room for a batch of whole entries.
        let mut entries =
            unsafe { Entries::from_raw(room.completions.as_mut_ptr().cast(), size_of::<Completion>(), BATCH, wanted) };
        self.queue.read(&mut entries)?;
        let senders = &mut room.senders[..if self.tells_senders { entries.len() } else { 0 }];
        for (sender, source) in senders.iter_mut().zip(&sources) {
            // SAFETY: the queue has written a source for each entry.
            sender.write(table.sender(unsafe { source.assume_init() }));
        }
        Ok(Completions { completions: room.completions[..entries.len()].iter(), senders: senders.iter() })
    }

    /// Moves the endpoint along for someone who is not asking for its events, and says whether there was anything.
    pub(crate) fn progress(&self) -> Result<bool> {
        self.was_polled.store(true, Relaxed);
        self.deliver()
    }

    fn deliver(&self) -> Result<bool> {
        let (table, mut room) = (self.peers.lock(), Room::new());
        let read = self.read_queue(&table, &mut room);
        Delivery::run(self, table, read)
    }

    /// Has the reactor move the endpoint along from now on, unless the program does.
    pub(crate) fn keep_moving(&self) {
        // Without the reactor's thread, the program's own calls do it.
        _ = self.interest.tick();
    }

    /// The caller wakes the waiters.
    pub(crate) fn stash(&self, event: Event) {
        let mut stash = self.stash.lock();
        stash.push_back(event);
        self.has_stash.store(true, Relaxed);
    }

    /// Reads the queue until it is empty, and leaves the reactor watching it.
    pub(crate) fn arm(&self) -> Result<()> {
        let Some(descriptor) = self.interest.descriptor() else { return self.interest.tick() };
        let mut is_busy = false;
        for _ in 0..BATCHES_PER_TURN {
            match self.queue.try_wait() {
                Ok(()) => return self.interest.watch(descriptor),
                Err(error) if error.kind() == ErrorKind::Again => is_busy = self.deliver()?,
                Err(error) => return Err(error),
            }
        }
        // Another libfabric may refuse to sleep although it has nothing.
        if is_busy { self.interest.hurry() } else { self.interest.tick() }
    }

    fn unstash(&self) -> Option<Event> {
        let mut stash = self.stash.lock();
        self.has_stash.store(stash.len() > 1, Relaxed);
        stash.pop_front()
    }
}

impl Reacts for Shared {
    fn interest(&self) -> &Interest {
        &self.interest
    }

    fn react(&self) {
        let is_under_way = || self.started.load(SeqCst) > 0;
        if self.sleepers.load(SeqCst) == 0 && !self.waiters.is_anyone_asleep() {
            if !is_under_way() {
                return;
            }
            // A program that polls needs no help, and taking its locks would slow it down.
            if self.was_polled.swap(false, Relaxed) {
                return self.keep_moving();
            }
        }
        let moved = (0..BATCHES_PER_TURN).map(|_| self.deliver()).find(|moved| *moved != Ok(true));
        self.waiters.wake();
        let goes_on = self.sleepers.load(SeqCst) > 0 || is_under_way();
        if goes_on && (moved.is_some_and(|moved| moved.is_err()) || self.arm().is_err()) {
            // The queue itself has failed. Each waiter finds that out by reading it.
            self.domain.pool.slots().iter().for_each(|slot| crate::operation::nudge(slot));
            let wakers = self.batches.lock().wakers();
            wakers.into_iter().for_each(task::Waker::wake);
        }
    }
}

/// The next event; or with a `waker`, a promise to wake it when there may be one.
fn poll_event(endpoint: &Shared, waiter: &mut Waiter, waker: Option<&task::Waker>) -> Poll<Result<Event>> {
    if !endpoint.has_stash.load(Relaxed) {
        endpoint.progress()?;
    }
    if let Some(event) = endpoint.unstash() {
        return Poll::Ready(Ok(event));
    }
    let Some(waker) = waker else { return Poll::Pending };
    waiter.listen(&endpoint.waiters, waker);
    endpoint.arm()?;
    endpoint.unstash().map_or(Poll::Pending, |event| Poll::Ready(Ok(event)))
}
