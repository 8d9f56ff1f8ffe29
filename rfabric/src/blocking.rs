//! Waiting in a thread for what is written as a future.

use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use fabric_core::sync::{Deadline, spin_for};

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Calls `poll` until it is ready or the time is up: at first with no waker, and then between sleeps.
pub(crate) fn block_on<T>(timeout: Option<Duration>, mut poll: impl FnMut(Option<&Waker>) -> Poll<T>) -> Option<T> {
    let mut check = || match poll(None) {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    };
    // What is ready needs no clock.
    if let Some(value) = check() {
        return Some(value);
    }
    let deadline = Deadline::after(timeout);
    if let Some(value) = spin_for(deadline, check) {
        return Some(value);
    }
    if deadline.has_passed() {
        return None;
    }
    sleep_on(deadline, |waker| poll(Some(waker)))
}

/// As [`block_on`], for what is too rare to be polled for.
pub(crate) fn sleep_on<T>(deadline: Deadline, mut poll: impl FnMut(&Waker) -> Poll<T>) -> Option<T> {
    let waker = Waker::from(Arc::new(Unparker(thread::current())));
    loop {
        match (poll(&waker), deadline.remaining()) {
            (Poll::Ready(value), _) => return Some(value),
            (Poll::Pending, Some(Duration::ZERO)) => return None,
            (Poll::Pending, Some(left)) => thread::park_timeout(left),
            (Poll::Pending, None) => thread::park(),
        }
    }
}
