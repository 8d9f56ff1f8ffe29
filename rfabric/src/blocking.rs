//! Waiting in a thread for what is written as a future.

use fabric_core::sync::Deadline;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// How long a blocking call polls before it sleeps: a few round trips, and about what a sleep costs.
const SPIN: Duration = Duration::from_micros(50);

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Calls `poll` until it is ready or the time is up: at first with no waker, and then between sleeps.
pub(crate) fn block_on<T>(timeout: Option<Duration>, mut poll: impl FnMut(Option<&Waker>) -> Poll<T>) -> Option<T> {
    if let Poll::Ready(value) = poll(None) {
        return Some(value);
    }
    let (deadline, began) = (Deadline::after(timeout), Instant::now());
    while began.elapsed() < timeout.map_or(SPIN, |timeout| timeout.min(SPIN)) {
        if let Poll::Ready(value) = poll(None) {
            return Some(value);
        }
    }
    let waker = Waker::from(Arc::new(Unparker(thread::current())));
    while !deadline.has_passed() {
        match (poll(Some(&waker)), deadline.remaining()) {
            (Poll::Ready(value), _) => return Some(value),
            (Poll::Pending, Some(left)) => thread::park_timeout(left),
            (Poll::Pending, None) => thread::park(),
        }
    }
    None
}
