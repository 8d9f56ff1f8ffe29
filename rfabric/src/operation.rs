//! Waiting for one operation, by blocking or as a future.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{self, Poll, Waker};
use std::time::Duration;

use fabric_core::sync::Deadline;
use fabric_core::{Error, ErrorKind, Result};

use crate::blocking::block_on;
use crate::buffer::Slot;
use crate::inflight::{self, Mailbox};
use crate::transfer::Summary;
use crate::transfer::kind::Kind;
use crate::waiters::Waiter;
use crate::wording::Called;
use crate::yielding::Turn;
use crate::{Done, Endpoint, Failed, Request, View};

/// How long a wait that has timed out gives a receive to end: its cancellation may be behind other
/// entries, or in the hands of another thread.
const CANCELLATION: Duration = Duration::from_millis(100);

/// An operation under way. Wait for it or await it. It goes on meanwhile, whatever the program does.
///
/// Dropping a receive undoes it: a message that it has taken, or begun to, goes to the next receive, and a
/// [`View`] that it had is free at once. Anything else runs on. The buffer is freed when the provider has let go.
#[must_use = "dropping an operation cancels a receive, and hides any failure"]
pub struct Operation {
    endpoint: Endpoint,
    /// `None` once the outcome has been taken.
    slot: Option<Arc<Slot>>,
    summary: Summary,
    /// Whether it is a receive, and no peek.
    takes_message: bool,
    /// Where that message is, until it has been kept or given back.
    view: Option<View>,
    turn: Turn,
}

impl Operation {
    pub(crate) fn new(
        endpoint: &Endpoint,
        slot: Arc<Slot>,
        summary: Summary,
        takes_message: bool,
        view: Option<&View>,
    ) -> Self {
        let view = view.filter(|_| takes_message).cloned();
        Self { endpoint: endpoint.clone(), slot: Some(slot), summary, takes_message, view, turn: Turn::default() }
    }

    /// Moves the endpoint along, and says whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        let failed = self.endpoint.0.shared.progress().is_err();
        failed || self.slot.as_ref().is_none_or(|slot| matches!(*slot.flight.mailbox.lock(), Mailbox::Full(_)))
    }

    /// Waits for at most `timeout`, and says whether the operation has finished. It stays under
    /// way if not.
    pub fn finishes_within(&mut self, timeout: Duration) -> bool {
        block_on(Some(timeout), |waker| self.poll_finished(waker)).is_some()
    }

    /// Waits for the outcome; `None` waits for ever.
    ///
    /// When the time is up the operation is cancelled if it still can be, and the error is
    /// [`ErrorKind::TimedOut`]. A message that arrives just then is returned; one that is still on
    /// its way leaves the operation in [`Failed::unfinished`].
    pub fn wait(self, timeout: impl Into<Option<Duration>>) -> Result<Done, Failed> {
        let timeout = timeout.into();
        self.wait_until(Deadline::after(timeout), timeout.unwrap_or_default())
    }

    /// The `deadline` is the end of `timeout`.
    pub(crate) fn wait_until(mut self, deadline: Deadline, timeout: Duration) -> Result<Done, Failed> {
        if let Some(finished) = block_on(deadline.remaining(), |waker| self.poll_finished(waker)) {
            return self.outcome(finished);
        }
        self.cancel();
        let late = self.summary.timed_out(&self.endpoint, timeout);
        if !self.finishes_within(if self.summary.receives { CANCELLATION } else { Duration::ZERO }) {
            self.endpoint.0.shared.keep_moving();
            return Err(Failed { unfinished: Some(Box::new(self)), ..Failed::new(late, None, 0) });
        }
        self.outcome(Err(late.clone())).map_err(|failed| match failed.error.kind() {
            ErrorKind::Canceled if failed.message.is_none() => Failed { error: late, ..failed },
            _ => failed,
        })
    }

    /// Asks that it fail with [`ErrorKind::Canceled`], which also gives the buffer back. An operation that is too
    /// far along ends as it would have, or when its peer is [evicted](Endpoint::evict).
    pub fn cancel(&self) {
        // The buffer cannot be in another operation: only this handle can take it from the mailbox.
        if let Some(slot) = self.slot.as_ref().filter(|slot| matches!(*slot.flight.mailbox.lock(), Mailbox::Open(_))) {
            // A provider that cannot cancel lets the operation run, as when it is too late.
            let holder = if self.summary.receives { &self.endpoint.0.receiver } else { &self.endpoint.0.raw };
            let _ = holder.cancel(inflight::context_of(slot));
        }
    }

    /// Ready when the mailbox is full, or the queue itself has failed.
    fn poll_finished(&self, waker: Option<&Waker>) -> Poll<Result<()>> {
        let shared = &self.endpoint.0.shared;
        let slot = self.slot.as_ref().expect("an operation is not polled after its outcome");
        let is_full = || matches!(*slot.flight.mailbox.lock(), Mailbox::Full(_));
        if is_full() {
            return Poll::Ready(Ok(()));
        }
        shared.progress()?;
        let mut waker = waker.cloned();
        match &mut *slot.flight.mailbox.lock() {
            Mailbox::Open(_) if waker.is_none() => return Poll::Pending,
            Mailbox::Open(known) => {
                shared.sleepers.fetch_add(known.is_none().into(), SeqCst);
                // The former is dropped once the mailbox is unlocked.
                std::mem::swap(known, &mut waker);
            }
            _ => return Poll::Ready(Ok(())),
        }
        shared.arm()?;
        if is_full() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn poll_outcome(&mut self, waker: &Waker) -> Poll<Result<Done, Failed>> {
        self.endpoint.0.shared.was_awaited.store(true, Relaxed);
        self.poll_finished(Some(waker)).map(|finished| self.outcome(finished))
    }

    /// What is in the mailbox; if nothing is, the error of `waited`.
    fn outcome(&mut self, waited: Result<()>) -> Result<Done, Failed> {
        let slot = self.slot.take_if(|slot| matches!(*slot.flight.mailbox.lock(), Mailbox::Full(_)));
        let mailbox = slot.as_ref().map(|slot| std::mem::take(&mut *slot.flight.mailbox.lock()));
        let (Some(slot), Some(Mailbox::Full(outcome))) = (slot, mailbox) else {
            self.abandon();
            let error = waited.err().unwrap_or(Error::from(ErrorKind::BadState));
            return Err(Failed::new(error.called(self.summary.method), None, 0));
        };
        if let Some(service) = self.endpoint.0.receiver.service().filter(|_| self.takes_message) {
            service.commit(inflight::context_of(&slot));
        }
        self.view = None;
        *outcome
    }

    /// Undoes a receive, and says whether it could.
    fn withdraw(&self, slot: &Arc<Slot>) -> bool {
        let Some(service) = self.endpoint.0.receiver.service() else { return false };
        loop {
            // SAFETY: this handle keeps the buffer or the view, and only it could have passed the buffer on.
            match unsafe { service.withdraw(inflight::context_of(slot)) } {
                // Nobody else has a buffer, but the program may use a view's memory next.
                Err(error) if error.kind() == ErrorKind::Again => {
                    if self.view.is_none() || self.endpoint.0.shared.progress().is_err() {
                        return true;
                    }
                }
                outcome => return outcome.is_ok(),
            }
        }
    }

    /// Lets go of an outcome that has not been taken.
    fn abandon(&mut self) {
        let Some(slot) = self.slot.clone() else { return };
        let (shared, forwards) = (&self.endpoint.0.shared, self.takes_message && !self.withdraw(&slot));
        if forwards {
            self.cancel();
        }
        let closed = if forwards { Mailbox::Forwarded } else { Mailbox::Closed };
        let mailbox = std::mem::replace(&mut *slot.flight.mailbox.lock(), closed);
        match mailbox {
            Mailbox::Full(outcome) if forwards => shared.forward(*outcome),
            Mailbox::Open(waker) => {
                shared.sleepers.fetch_sub(waker.is_some().into(), SeqCst);
                shared.keep_moving();
            }
            _ => {}
        }
        (self.slot, self.view) = (None, None);
    }
}

impl Future for Operation {
    type Output = Result<Done, Failed>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        let mut turn = std::mem::take(&mut self.turn);
        let polled = turn.take(context, |waker| self.poll_outcome(waker));
        self.turn = turn;
        polled
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.abandon();
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut operation = f.debug_struct("Operation");
        operation.field("method", &self.summary.method).field("endpoint", &self.endpoint).finish_non_exhaustive()
    }
}

/// Wakes whoever waits for the operation that has `slot`, with no outcome.
pub(crate) fn nudge(slot: &Slot) {
    let waker = match &*slot.flight.mailbox.lock() {
        Mailbox::Open(waker) => waker.clone(),
        _ => None,
    };
    waker.into_iter().for_each(Waker::wake);
}

/// The future of an awaited [`Request`]: it waits for room to start, and then for the outcome. Dropping it is as
/// dropping an [`Operation`], so a receive can be a branch of `select!`.
#[must_use = "futures do nothing unless awaited"]
pub struct Running<'a, K> {
    request: Option<Request<'a, K>>,
    waiter: Waiter,
    operation: Option<Operation>,
    turn: Turn,
}

impl<'a, K: Kind> IntoFuture for Request<'a, K> {
    type Output = Result<Done, Failed>;
    type IntoFuture = Running<'a, K>;

    fn into_future(self) -> Running<'a, K> {
        Running { request: Some(self), waiter: Waiter::default(), operation: None, turn: Turn::default() }
    }
}

impl<K: Kind> Future for Running<'_, K> {
    type Output = Result<Done, Failed>;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        let Self { request, waiter, operation, turn } = self.get_mut();
        turn.take(context, |waker| {
            if operation.is_none() {
                *operation = Some(task::ready!(Request::poll_start(request, waiter, Some(waker)))?);
                *waiter = Waiter::default();
            }
            let outcome = task::ready!(operation.as_mut().map_or(Poll::Pending, |it| it.poll_outcome(waker)));
            // A future that is kept must not keep the endpoint open.
            *operation = None;
            Poll::Ready(outcome)
        })
    }
}
