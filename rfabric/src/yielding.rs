//! Giving an executor its thread back, also in a loop whose futures are all ready at once.

use std::cell::Cell;
use std::task::{Context, Poll, Waker};

/// How many futures may be ready on a thread before the next yields.
const BUDGET: u32 = 32;
/// How many yield in a row before the budget is renewed all the same, for a caller that polls each future only once.
const MAX_YIELDS: u32 = 16;

thread_local! {
    static SPENT: Cell<u32> = const { Cell::new(0) };
    static IS_EXECUTOR: Cell<bool> = const { Cell::new(false) };
}

/// A future's part in its thread's budget.
#[derive(Default)]
pub(crate) struct Turn {
    has_yielded: bool,
}

impl Turn {
    /// Calls `poll` unless it is time to yield. All futures then do, so that a `select!` yields too, until one
    /// is polled again.
    pub(crate) fn take<T>(&mut self, context: &mut Context<'_>, poll: impl FnOnce(&Waker) -> Poll<T>) -> Poll<T> {
        mark_executor();
        if std::mem::take(&mut self.has_yielded) || SPENT.get() >= BUDGET + MAX_YIELDS {
            SPENT.set(0);
        }
        if SPENT.get() >= BUDGET {
            SPENT.set(SPENT.get() + 1);
            self.has_yielded = true;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let polled = poll(context.waker());
        SPENT.set(SPENT.get() + u32::from(polled.is_ready()));
        polled
    }
}

/// Says that others depend on this thread, so that it must not wait for a peer.
pub(crate) fn mark_executor() {
    IS_EXECUTOR.set(true);
}

pub(crate) fn is_executor() -> bool {
    IS_EXECUTOR.get()
}
