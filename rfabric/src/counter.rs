//! Awaiting a counter.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use fabric_core::{Counter, ErrorKind, Fault, Result, fork};
use rustix_futex_sync::Mutex;

use crate::waiters::{Waiter, Watched};
use crate::wording::Called;
use crate::yielding::Turn;

/// Gives a [`Counter`] its future.
pub trait CounterExt {
    /// Ready once the successes have reached `value`, and moves the counter's endpoints along meanwhile. The error is
    /// [`ErrorKind::FailureAvailable`] if the failures change first.
    ///
    /// Any number of tasks can wait at once. A thread in [`Counter::wait`] would take their wake-ups.
    fn reaches(&self, value: u64) -> Reaching<'_>;
}

impl CounterExt for Counter {
    fn reaches(&self, value: u64) -> Reaching<'_> {
        let (watch, waiter, turn) = Default::default();
        Reaching { counter: self, value, failures: self.errors_so_far(), watch, waiter, turn }
    }
}

/// The future of [`CounterExt::reaches`].
#[must_use = "futures do nothing unless awaited"]
pub struct Reaching<'a> {
    counter: &'a Counter,
    value: u64,
    failures: u64,
    watch: Option<Arc<Watched<Watch>>>,
    waiter: Waiter,
    turn: Turn,
}

/// What a counter's tasks share. Preparing to sleep clears the descriptor for all, so whoever sees a change tells the others.
struct Watch {
    seen: Mutex<[u64; 2]>,
    /// A duplicate, so that a watch which is going cannot take its successor's place in the reactor.
    _descriptor: Option<OwnedFd>,
    /// It keeps the descriptor's number its own.
    _counter: Counter,
}

fn watch(counter: &Counter) -> Arc<Watched<Watch>> {
    static WATCHES: fork::Mutex<Vec<(RawFd, Weak<Watched<Watch>>)>> = fork::Mutex::new(Vec::new());
    let (number, mut watches) = (counter.descriptor().ok(), WATCHES.lock());
    watches.retain(|(_, watch)| watch.strong_count() > 0);
    if let Some(known) = watches.iter().filter(|(of, _)| Some(*of) == number).find_map(|(_, watch)| watch.upgrade()) {
        return known;
    }
    // SAFETY: the descriptor lasts as long as the counter.
    let duplicate = number.and_then(|number| unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned().ok());
    let descriptor = duplicate.as_ref().map(AsRawFd::as_raw_fd);
    let new =
        Watched::new(Watch { seen: Mutex::default(), _descriptor: duplicate, _counter: counter.clone() }, descriptor);
    watches.extend(number.map(|number| (number, Arc::downgrade(&new))));
    new
}

impl Reaching<'_> {
    fn check(&self) -> Poll<Result<()>> {
        let now = [self.counter.read(), self.counter.read_errors()];
        if let Some(watch) =
            self.watch.as_ref().filter(|it| std::mem::replace(&mut *it.subject.seen.lock(), now) != now)
        {
            watch.waiters.wake();
        }
        match now {
            [successes, _] if successes >= self.value => Poll::Ready(Ok(())),
            [_, failures] if failures == self.failures => Poll::Pending,
            [successes, _] => {
                let reason = format!("an operation has failed at a count of {successes} of {}", self.value);
                Poll::Ready(Err(Fault::new(ErrorKind::FailureAvailable, reason).into()))
            }
        }
    }

    fn poll_count(&mut self, waker: &Waker) -> Poll<Result<()>> {
        if let Poll::Ready(outcome) = self.check() {
            return Poll::Ready(outcome);
        }
        let watch = self.watch.get_or_insert_with(|| watch(self.counter));
        if self.counter.try_wait().is_err_and(|error| error.kind() == ErrorKind::Again) {
            waker.wake_by_ref();
        }
        watch.sleep(&mut self.waiter, waker)?;
        self.check()
    }
}

impl Future for Reaching<'_> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let mut turn = std::mem::take(&mut self.turn);
        let polled = turn.take(context, |waker| self.poll_count(waker));
        self.turn = turn;
        polled.map(|outcome| outcome.called("reaches"))
    }
}

impl Drop for Reaching<'_> {
    fn drop(&mut self) {
        // It may have been woken to arm the counter for all.
        if let Some(watch) = self.watch.take() {
            self.waiter = Waiter::default();
            watch.waiters.wake();
        }
    }
}
