//! Keeping a fork out of the stretches in which a thread has something that the whole process shares.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use crate::sync::Deadline;

/// How long a fork waits for other threads. One that takes longer is waiting for a name server or a peer.
const PATIENCE: Duration = Duration::from_secs(2);

/// How long a thread waits for a fork that is ready. A handler of the program's may be waiting for that thread.
const MAX_DELAY: Duration = Duration::from_millis(500);
const POLL_PERIOD: Duration = Duration::from_micros(20);

/// How many threads defer a fork.
static INSIDE: AtomicU32 = AtomicU32::new(0);
static IS_CLOSED: AtomicBool = AtomicBool::new(false);
/// The fork waits for nothing of the library's any more.
static IS_READY: AtomicBool = AtomicBool::new(false);
/// A thread has stopped waiting for it.
static IS_BREACHED: AtomicBool = AtomicBool::new(false);
static FORKING: rustix_futex_sync::Mutex<()> = rustix_futex_sync::Mutex::new(());

thread_local!(static DEPTH: Cell<u32> = const { Cell::new(0) });

/// While it lasts, another thread's `fork` waits. A thread may hold several.
#[must_use]
pub struct Deferral(PhantomData<*mut ()>);

/// Waits for a fork that is under way, and defers the next.
pub fn defer() -> Deferral {
    if DEPTH.replace(DEPTH.get() + 1) == 0 {
        INSIDE.fetch_add(1, SeqCst);
        while is_barred() {
            INSIDE.fetch_sub(1, SeqCst);
            wait_for_fork();
            INSIDE.fetch_add(1, SeqCst);
        }
    }
    Deferral(PhantomData)
}

fn is_barred() -> bool {
    IS_CLOSED.load(SeqCst) && !IS_BREACHED.load(SeqCst)
}

#[cold]
fn wait_for_fork() {
    let mut deadline = None;
    while is_barred() {
        if !IS_READY.load(SeqCst) {
            deadline = None;
        } else if deadline.get_or_insert_with(|| Deadline::after(Some(MAX_DELAY))).has_passed() {
            IS_BREACHED.store(true, SeqCst);
        }
        std::thread::sleep(POLL_PERIOD);
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        if DEPTH.replace(DEPTH.get() - 1) == 1 {
            INSIDE.fetch_sub(1, SeqCst);
        }
    }
}

/// While it lasts, only this thread gets a [`Deferral`].
pub(super) struct Closed {
    _forking: rustix_futex_sync::MutexGuard<'static, ()>,
    _own: Deferral,
}

pub(super) fn close() -> Closed {
    let (_forking, _own, deadline) = (FORKING.lock(), defer(), Deadline::after(Some(PATIENCE)));
    IS_BREACHED.store(false, SeqCst);
    IS_CLOSED.store(true, SeqCst);
    while INSIDE.load(SeqCst) > 1 && !deadline.has_passed() {
        std::thread::sleep(POLL_PERIOD);
    }
    Closed { _forking, _own }
}

impl Closed {
    pub(super) fn note_ready(&self) {
        IS_READY.store(true, SeqCst);
    }

    /// Whether another thread has gone on all the same.
    pub(super) fn is_breached(&self) -> bool {
        IS_BREACHED.load(SeqCst)
    }

    pub(super) fn forget_other_threads(&self) {
        INSIDE.store(1, SeqCst);
    }
}

impl Drop for Closed {
    fn drop(&mut self) {
        IS_READY.store(false, SeqCst);
        IS_CLOSED.store(false, SeqCst);
    }
}

/// A mutex that a forked child finds unlocked.
#[derive(Debug, Default)]
pub struct Mutex<T>(rustix_futex_sync::Mutex<T>);

/// Access to what a [`Mutex`] guards.
#[must_use]
pub struct MutexGuard<'a, T> {
    guard: rustix_futex_sync::MutexGuard<'a, T>,
    _deferral: Deferral,
}

impl<T> Mutex<T> {
    /// A mutex around `value`.
    pub const fn new(value: T) -> Self {
        Self(rustix_futex_sync::Mutex::new(value))
    }

    /// Locks it.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        let _deferral = defer();
        MutexGuard { guard: self.0.lock(), _deferral }
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}
