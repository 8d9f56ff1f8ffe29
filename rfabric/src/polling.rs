//! Reading an endpoint's queue, and handing each outcome to whoever wants it.

use crate::Endpoint;
use crate::endpoint::Shared;
use crate::inflight::{self, Mailbox};
use crate::reactor::{Interest, Reacts, Waiter};
use crate::{Done, Event, Failed};
use fabric_core::{Addr, Address, Completion, CompletionFlags, Context, Entries, ErrorKind, Failure, Result};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{self, Poll};
use std::time::Duration;

/// The most completions that one poll reads.
const BATCH: usize = 64;
/// How many batches one busy endpoint may read before others have their turn.
const BATCHES_PER_TURN: usize = 16;

impl Endpoint {
    /// Moves the endpoint along, and calls `on_event` for what has happened. It does not wait.
    ///
    /// Operations that were [started](crate::Request::start) or awaited report to their own handles
    /// instead. `on_event` may use the endpoint and wait for those, but not for another event.
    #[inline]
    pub fn poll(&self, mut on_event: impl FnMut(Event)) -> Result<()> {
        let shared = &*self.shared;
        if !shared.has_stash.load(Relaxed) {
            shared.read_queue(&mut on_event)?;
        } else {
            shared.progress()?;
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
        let mut waiter = self.shared.waiters.join();
        let waited = crate::blocking::block_on(timeout.into(), |waker| poll_event(&self.shared, &mut waiter, waker));
        waited.unwrap_or(Err(ErrorKind::TimedOut.into()))
    }

    /// The next event that [`poll`](Self::poll) would report, as a future. Dropping it loses nothing.
    pub fn next_event(&self) -> NextEvent<'_> {
        NextEvent(&self.shared, self.shared.waiters.join())
    }
}

/// The future of [`Endpoint::next_event`].
#[must_use = "futures do nothing unless awaited"]
pub struct NextEvent<'a>(&'a Shared, Waiter<'a>);

impl Future for NextEvent<'_> {
    type Output = Result<Event>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        poll_event(self.0, &mut self.1, Some(context.waker()))
    }
}

/// Completions that were read and not yet handed on. Dropping it keeps them for later.
struct Unhandled<'a> {
    endpoint: &'a Shared,
    completions: std::slice::Iter<'a, MaybeUninit<Completion>>,
    sources: std::slice::Iter<'a, MaybeUninit<Addr>>,
}

impl Unhandled<'_> {
    #[inline(always)]
    fn hand_to(&mut self, mut on_event: impl FnMut(Event)) {
        for completion in self.completions.by_ref() {
            // SAFETY: the queue has written these entries, and each is taken once.
            unsafe {
                let source = self.sources.next().map_or(Addr::UNSPEC, |source| source.assume_init());
                self.endpoint.succeeded(completion.assume_init_ref(), source, None, &mut on_event);
            }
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
        }
        if self.completions.len() > 0 {
            keep(self);
        }
    }
}

impl Shared {
    /// Reads one batch, and says whether there was anything.
    #[inline(always)]
    fn read_queue(&self, mut on_event: impl FnMut(Event)) -> Result<bool> {
        let mut completions = [MaybeUninit::<Completion>::uninit(); BATCH];
        let mut sources = [MaybeUninit::<Addr>::uninit(); BATCH];
        let wanted = if self.tells_senders { sources.as_mut_ptr().cast() } else { std::ptr::null_mut() };
        // SAFETY: both arrays have room for a batch of whole entries.
        let mut entries =
            unsafe { Entries::from_raw(completions.as_mut_ptr().cast(), size_of::<Completion>(), BATCH, wanted) };
        match self.queue.read(&mut entries) {
            Ok(()) => {
                let sources = sources[..if self.tells_senders { entries.len() } else { 0 }].iter();
                let mut unhandled =
                    Unhandled { endpoint: self, completions: completions[..entries.len()].iter(), sources };
                // A handler may wait for an operation later in the batch. So where there can be one,
                // the drop mails those and stashes the events.
                if self.started.load(Relaxed) == 0 {
                    unhandled.hand_to(on_event);
                }
            }
            Err(error) if error.kind() == ErrorKind::Again => return Ok(false),
            Err(error) if error.kind() == ErrorKind::FailureAvailable => {
                self.read_failure()?.into_iter().for_each(&mut on_event)
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// Moves the endpoint along for someone who is not asking for its events.
    pub(crate) fn progress(&self) -> Result<bool> {
        self.read_queue(|event| self.stash(event))
    }

    /// Each kind of event has its own call of `on_event`, so that none is built in memory.
    ///
    /// # Safety
    ///
    /// The completion is from this endpoint's queue, and comes here once.
    #[inline(always)]
    unsafe fn succeeded(
        &self,
        completion: &Completion,
        source: Addr,
        stranger: Option<Box<Address>>,
        mut on_event: impl FnMut(Event),
    ) {
        let sender = self.peer_at(source);
        let data = completion.flags.contains(CompletionFlags::REMOTE_CQ_DATA).then_some(completion.data);
        if !has_buffer(completion) {
            return data.into_iter().for_each(|data| on_event(Event::Written { data, sender }));
        }
        // SAFETY: every context that this endpoint posts is a launched buffer's.
        let (mut buffer, ticket) = unsafe { inflight::land(completion.context) };
        if ticket.takes_length() {
            buffer.set_len(completion.len.min(buffer.capacity()));
        }
        let id = buffer.0.flight.id.load(Relaxed);
        let done = |buffer| Done { buffer, id, len: completion.len, tag: completion.tag, data, sender, stranger };
        if ticket.is_awaited() {
            self.mail(Ok(done(buffer)));
        } else {
            on_event(Event::Done(done(buffer)));
        }
    }

    #[cold]
    fn read_failure(&self) -> Result<Option<Event>> {
        let Failure { completion, error, stranger, .. } = match self.queue.read_failure() {
            // Another thread has taken it.
            Err(error) if error.kind() == ErrorKind::Again => return Ok(None),
            other => other?,
        };
        if let Some(stranger) = stranger {
            let mut event = None;
            // SAFETY: a failure is taken from the queue once.
            unsafe { self.succeeded(&completion, Addr::UNSPEC, Some(stranger), |only| event = Some(only)) };
            return Ok(event);
        }
        if !has_buffer(&completion) {
            return Ok(Some(Event::Failed(Failed::new(error, None, 0))));
        }
        // SAFETY: as for a success.
        let (mut buffer, ticket) = unsafe { inflight::land(completion.context) };
        if error.kind() == ErrorKind::Truncated {
            buffer.set_len(completion.len.min(buffer.capacity()));
        }
        let id = buffer.0.flight.id.load(Relaxed);
        let failed = Failed::new(error, Some(buffer), id);
        Ok(if ticket.is_awaited() { self.mail(Err(failed)) } else { Some(Event::Failed(failed)) })
    }

    /// Gives an outcome to its operation's handle, or drops it if that is gone.
    #[inline(never)]
    fn mail(&self, outcome: Result<Done, Failed>) -> Option<Event> {
        let slot = outcome.as_ref().map_or_else(|failed| failed.buffer.as_ref(), |done| Some(&done.buffer))?.0.clone();
        let mut mailbox = slot.flight.mailbox.lock();
        let Mailbox::Open(waker) = &mut *mailbox else { return None };
        let waker = waker.take();
        *mailbox = Mailbox::Full(Box::new(outcome));
        drop(mailbox);
        if let Some(waker) = waker {
            self.sleepers.fetch_sub(1, SeqCst);
            waker.wake();
        }
        None
    }

    fn stash(&self, event: Event) {
        let mut stash = self.stash.lock();
        stash.push_back(event);
        self.has_stash.store(true, Relaxed);
        drop(stash);
        self.waiters.wake();
    }

    /// Reads the queue until it is empty, and leaves the reactor watching it.
    pub(crate) fn arm(&self) -> Result<()> {
        let Some(descriptor) = self.interest.descriptor() else { return self.interest.tick() };
        for _ in 0..BATCHES_PER_TURN {
            match self.queue.try_wait() {
                Ok(()) => return self.interest.watch(descriptor),
                Err(error) if error.kind() == ErrorKind::Again => _ = self.progress()?,
                Err(error) => return Err(error),
            }
        }
        self.interest.tick()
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
        let moved = (0..BATCHES_PER_TURN).map(|_| self.progress()).find(|moved| *moved != Ok(true));
        self.waiters.wake();
        if self.sleepers.load(SeqCst) > 0 && (moved.is_some_and(|moved| moved.is_err()) || self.arm().is_err()) {
            // The queue itself has failed. Each waiter finds that out by reading it.
            self.domain.pool.slots().iter().for_each(|slot| crate::operation::nudge(slot));
        }
    }
}

/// The next event; or with a `waker`, a promise to wake it when there may be one.
fn poll_event(endpoint: &Shared, waiter: &mut Waiter<'_>, waker: Option<&task::Waker>) -> Poll<Result<Event>> {
    if !endpoint.has_stash.load(Relaxed) {
        endpoint.progress()?;
    }
    if let Some(event) = endpoint.unstash() {
        return Poll::Ready(Ok(event));
    }
    let Some(waker) = waker else { return Poll::Pending };
    waiter.listen(waker);
    endpoint.arm()?;
    endpoint.unstash().map_or(Poll::Pending, |event| Poll::Ready(Ok(event)))
}

/// Whether a completion is of an operation that was posted here, and not of an inject or a peer's.
#[inline(always)]
fn has_buffer(completion: &Completion) -> bool {
    completion.context != Context::default()
        && !completion.flags.intersects(CompletionFlags::REMOTE_WRITE | CompletionFlags::REMOTE_READ)
}
