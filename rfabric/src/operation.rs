//! Waiting for one operation, by blocking or as a future.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{self, Poll, Waker};
use std::time::Duration;

use crate::blocking::block_on;
use fabric_core::{Error, ErrorKind, Result};

use crate::buffer::Slot;
use crate::inflight::{self, Mailbox};
use crate::reactor::Waiter;
use crate::transfer::kind::Kind;
use crate::{Done, Endpoint, Failed, Request};

/// How long a wait that has timed out gives a receive to end: its cancellation may be behind other
/// entries, or in the hands of another thread.
const CANCELLATION: Duration = Duration::from_millis(100);

/// An operation under way. Wait for it or await it.
///
/// Dropping it cancels a receive that has not matched yet, and lets anything else run on. Its
/// buffer is freed when the provider has let go.
#[must_use = "dropping an operation cancels a receive, and hides any failure"]
pub struct Operation {
    endpoint: Endpoint,
    /// `None` once the outcome has been taken.
    slot: Option<Arc<Slot>>,
    pub(crate) receives: bool,
}

impl Operation {
    pub(crate) fn new(endpoint: &Endpoint, slot: Arc<Slot>) -> Self {
        endpoint.shared.started.fetch_add(1, SeqCst);
        Self { endpoint: endpoint.clone(), slot: Some(slot), receives: false }
    }

    /// Moves the endpoint along, and says whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        let failed = self.endpoint.shared.progress().is_err();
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
    pub fn wait(mut self, timeout: impl Into<Option<Duration>>) -> Result<Done, Failed> {
        if let Some(finished) = block_on(timeout.into(), |waker| self.poll_finished(waker)) {
            return self.outcome(finished);
        }
        self.cancel();
        if !self.finishes_within(if self.receives { CANCELLATION } else { Duration::ZERO }) {
            return Err(Failed {
                unfinished: Some(Box::new(self)),
                ..Failed::new(ErrorKind::TimedOut.into(), None, 0)
            });
        }
        self.outcome(Err(ErrorKind::TimedOut.into())).map_err(|failed| match failed.error.kind() {
            ErrorKind::Canceled => Failed { error: ErrorKind::TimedOut.into(), ..failed },
            _ => failed,
        })
    }

    /// Asks that it fail with [`ErrorKind::Canceled`], which also gives the buffer back. An
    /// operation that is too far along ends as it would have.
    pub fn cancel(&self) {
        // The buffer cannot be in another operation: only this handle can take it from the mailbox.
        if let Some(slot) = self.slot.as_ref().filter(|slot| matches!(*slot.flight.mailbox.lock(), Mailbox::Open(_))) {
            // A provider that cannot cancel lets the operation run, as when it is too late.
            let holder = if self.receives { &self.endpoint.receiver } else { &self.endpoint.raw };
            let _ = holder.cancel(inflight::context_of(slot));
        }
    }

    /// Ready when the mailbox is full, or the queue itself has failed.
    fn poll_finished(&mut self, waker: Option<&Waker>) -> Poll<Result<()>> {
        let shared = &self.endpoint.shared;
        let slot = self.slot.as_ref().expect("an operation is not polled after its outcome");
        let is_full = || matches!(*slot.flight.mailbox.lock(), Mailbox::Full(_));
        if is_full() {
            return Poll::Ready(Ok(()));
        }
        shared.progress()?;
        match (&mut *slot.flight.mailbox.lock(), waker) {
            (Mailbox::Open(known), Some(waker)) => {
                if known.replace(waker.clone()).is_none() {
                    shared.sleepers.fetch_add(1, SeqCst);
                }
            }
            (Mailbox::Open(_), None) => return Poll::Pending,
            _ => return Poll::Ready(Ok(())),
        }
        shared.arm()?;
        if is_full() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    /// What is in the mailbox; if nothing is, the error of `waited`.
    fn outcome(&mut self, waited: Result<()>) -> Result<Done, Failed> {
        let error = || waited.err().unwrap_or(Error::from(ErrorKind::BadState));
        self.close_mailbox().unwrap_or_else(|| Err(Failed::new(error(), None, 0)))
    }

    fn close_mailbox(&mut self) -> Option<Result<Done, Failed>> {
        let mailbox = std::mem::take(&mut *self.slot.take()?.flight.mailbox.lock());
        match mailbox {
            Mailbox::Full(outcome) => return Some(*outcome),
            Mailbox::Open(Some(_)) => _ = self.endpoint.shared.sleepers.fetch_sub(1, SeqCst),
            _ => {}
        }
        None
    }
}

impl Future for Operation {
    type Output = Result<Done, Failed>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        self.poll_finished(Some(context.waker())).map(|finished| self.outcome(finished))
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if self.receives {
            self.cancel();
        }
        self.close_mailbox();
        self.endpoint.shared.started.fetch_sub(1, SeqCst);
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("endpoint", &self.endpoint).finish_non_exhaustive()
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

/// The future of an awaited [`Request`]: it waits for room to start, and then for the outcome.
#[must_use = "futures do nothing unless awaited"]
pub struct Running<'a, K> {
    pub(crate) waiter: Waiter<'a>,
    pub(crate) request: Option<Request<'a, K>>,
    pub(crate) operation: Option<Operation>,
}

impl<K: Kind> Future for Running<'_, K> {
    type Output = Result<Done, Failed>;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        let Self { waiter, request, operation } = self.get_mut();
        if operation.is_none() {
            *operation = Some(task::ready!(Request::poll_start(request, waiter, Some(context.waker())))?);
        }
        operation.as_mut().map_or(Poll::Pending, |operation| Pin::new(operation).poll(context))
    }
}
