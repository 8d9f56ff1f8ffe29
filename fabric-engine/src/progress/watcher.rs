//! How rare events reach an endpoint whose application makes no call.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::event::epoll::EventFlags;

use super::timer::Shared;

/// Has the progress thread poll an endpoint: when someone calls, and when a connection ends. Each event
/// counts once. If the system has no thread to give, the application's own polls must find it.
#[derive(Clone)]
pub struct Watcher(pub(super) Arc<Shared>);

impl Watcher {
    /// Polls each time that `descriptor`, such as a listener, gets new input.
    pub fn watch_input(&self, descriptor: BorrowedFd<'_>) {
        self.0.watch(descriptor, EventFlags::IN);
    }

    /// Polls when the other end of `socket` closes, or it fails. Traffic wakes nobody.
    pub fn watch_hang_up(&self, socket: BorrowedFd<'_>) {
        self.0.watch(socket, EventFlags::RDHUP);
    }

    /// Stops watching a descriptor that is about to be closed. A forked child may keep it open.
    pub fn forget(&self, descriptor: BorrowedFd<'_>) {
        self.0.unwatch(descriptor);
    }

    /// Polls soon. Any thread may ask.
    pub fn wake(&self) {
        self.0.is_roused.store(true, SeqCst);
        self.0.set(Duration::ZERO);
    }

    /// Whether there is a progress thread to watch anything.
    pub(crate) fn has_thread(&self) -> bool {
        self.0.enrolment().is_some()
    }

    /// Gets the timer while the process has file descriptors, and polls if someone has called already.
    pub(crate) fn start(&self) {
        if self.0.descriptor().is_some() && self.0.is_roused.load(SeqCst) {
            self.wake();
        }
    }

    /// In a forked child that takes the endpoint over: gets the thread and the timers that it needs.
    pub(crate) fn move_in(&self) {
        if let Some(enrolment) = self.0.enrolment() {
            enrolment.move_in();
        }
        self.wake();
    }

    /// Whether there has been an event since the last call.
    pub(crate) fn take_event(&self) -> bool {
        self.0.is_roused.swap(false, SeqCst)
    }

    /// Has the endpoint progressed no later than `delay` from now. Returns `false` if that cannot be had.
    #[doc(hidden)]
    pub fn set(&self, delay: Duration) -> bool {
        self.0.set(delay)
    }

    /// Has it progressed once, when `descriptor` is readable.
    pub(crate) fn set_on_readable(&self, descriptor: BorrowedFd<'_>) -> bool {
        self.0.enrolment().is_some_and(|enrolment| enrolment.watch_once(descriptor))
    }
}
