//! A timer that is cheap to set again and again, because it is mostly not needed in the end.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::time::{ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use rustix_futex_sync::Mutex;

use super::BackgroundProgress;
use super::thread::{Enrolment, replace};
use super::watcher::Watcher;

const NEVER: u64 = u64::MAX;

/// How soon an endpoint that was in use is tried again. That doubles, so many times, while it stays so: on a
/// crowded CPU each try preempts the very thread that is using it.
const RETRY: Duration = Duration::from_micros(50);
const RETRY_DOUBLINGS: u32 = 7;

/// Has the progress thread call [`Carrier::flush`](crate::Carrier::flush). A default timer belongs to
/// no endpoint, and can never be set.
pub struct Timer {
    shared: Arc<Shared>,
    watcher: Watcher,
}

pub(super) struct Shared {
    /// When the endpoint must be progressed, in nanoseconds of the monotonic clock.
    due: AtomicU64,
    /// When the kernel's timer will fire. The thread sets it again if that proves early.
    programmed: AtomicU64,
    programming: Mutex<()>,
    retries: AtomicU32,
    is_watcher: bool,
    pub(super) is_roused: AtomicBool,
    enrolment: OnceLock<Enrolment>,
    descriptor: OnceLock<OwnedFd>,
    endpoint: Arc<OnceLock<Weak<dyn BackgroundProgress>>>,
}

impl Default for Timer {
    fn default() -> Self {
        let watcher = Watcher(Shared::new(Arc::default(), true));
        Self { shared: Shared::new(watcher.0.endpoint.clone(), false), watcher }
    }
}

impl Timer {
    /// Another timer for the same endpoint, set and cancelled on its own. Each takes a file descriptor once it is set.
    #[must_use]
    pub fn sibling(&self) -> Self {
        Self { shared: Shared::new(self.shared.endpoint.clone(), false), watcher: self.watcher() }
    }

    /// The endpoint's watcher.
    pub fn watcher(&self) -> Watcher {
        self.watcher.clone()
    }

    /// Expires no later than `delay` from now, once. Returns `false` if the system has no thread
    /// or timer to give: the caller must not hold anything back then.
    #[must_use]
    pub fn set(&self, delay: Duration) -> bool {
        self.shared.set(delay)
    }

    /// Makes it not expire, with no system call.
    #[inline]
    pub fn cancel(&self) {
        self.shared.due.store(NEVER, Relaxed);
    }

    /// Whether it is set and has not expired.
    #[inline]
    pub fn is_set(&self) -> bool {
        self.shared.due.load(Relaxed) != NEVER
    }

    /// Says whom this timer, its siblings and its watcher wake.
    pub(crate) fn assign(&self, endpoint: Weak<dyn BackgroundProgress>) {
        self.shared.endpoint.get_or_init(|| endpoint);
    }
}

impl Shared {
    fn new(endpoint: Arc<OnceLock<Weak<dyn BackgroundProgress>>>, is_watcher: bool) -> Arc<Self> {
        let (programming, retries, is_roused, enrolment, descriptor) = Default::default();
        let (due, programmed) = (NEVER.into(), NEVER.into());
        Arc::new(Self { due, programmed, programming, retries, is_watcher, is_roused, enrolment, descriptor, endpoint })
    }

    pub(super) fn enrolment(self: &Arc<Self>) -> Option<&Enrolment> {
        if let Some(enrolment) = self.enrolment.get() {
            return Some(enrolment);
        }
        let enrolment = Enrolment::new(Arc::downgrade(self))?;
        Some(self.enrolment.get_or_init(|| enrolment))
    }

    pub(super) fn descriptor(self: &Arc<Self>) -> Option<&OwnedFd> {
        if let Some(descriptor) = self.descriptor.get() {
            return Some(descriptor);
        }
        self.endpoint.get().filter(|_| !crate::host::is_simulated())?;
        let descriptor = open_timer()?;
        self.enrolment()?.watch_timer(descriptor.as_fd()).then(|| self.descriptor.get_or_init(|| descriptor))
    }

    pub(super) fn watch(self: &Arc<Self>, descriptor: BorrowedFd<'_>, events: EventFlags) {
        if let Some(enrolment) = self.enrolment() {
            enrolment.watch(descriptor, events);
        }
    }

    pub(super) fn unwatch(&self, descriptor: BorrowedFd<'_>) {
        if let Some(enrolment) = self.enrolment.get() {
            enrolment.unwatch(descriptor);
        }
    }

    pub(super) fn set(self: &Arc<Self>, delay: Duration) -> bool {
        let Some(timer) = self.descriptor() else { return false };
        let now = now();
        let wanted = now.saturating_add(u64::try_from(delay.as_nanos()).unwrap_or(NEVER)).min(NEVER - 1);
        let due = self.due.fetch_min(wanted, SeqCst).min(wanted);
        // A timer that is early does no harm until it fires, which costs far more than moving it.
        let too_soon = now + due.saturating_sub(now) / 4;
        (too_soon.min(due)..=due).contains(&self.programmed.load(SeqCst)) || self.program(timer)
    }

    fn program(&self, timer: &OwnedFd) -> bool {
        let _alone = self.programming.lock();
        // In this order: whoever brings `due` forward after it is read here sees no timer, and comes here too.
        self.programmed.store(NEVER, SeqCst);
        let due = self.due.load(SeqCst);
        if due == NEVER {
            return true;
        }
        self.programmed.store(due, SeqCst);
        let it_value = Timespec { tv_sec: (due / 1_000_000_000) as _, tv_nsec: (due % 1_000_000_000) as _ };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        rustix::time::timerfd_settime(timer, TimerfdTimerFlags::ABSTIME, &once).is_ok()
    }

    /// In a forked child: gives up the kernel's timer that it shares with its parent, and gives its own.
    pub(super) fn renew(&self) -> Option<BorrowedFd<'_>> {
        let timer = self.descriptor.get()?;
        replace(timer, &open_timer()?);
        self.program(timer);
        Some(timer.as_fd())
    }

    /// On the progress thread: the timer has fired.
    pub(super) fn expire(self: &Arc<Self>) {
        let Some(timer) = self.descriptor.get() else { return };
        self.programmed.store(NEVER, SeqCst);
        let now = now();
        match self.due.fetch_update(SeqCst, SeqCst, |due| (due <= now).then_some(NEVER)) {
            Ok(_) => self.wake_endpoint(),
            Err(_) => _ = self.program(timer),
        }
    }

    /// On the progress thread: wakes the endpoint.
    pub(super) fn wake_endpoint(self: &Arc<Self>) {
        let in_use = self
            .endpoint
            .get()
            .and_then(Weak::upgrade)
            .is_some_and(|endpoint| !endpoint.progress_in_background(self.is_watcher));
        let retries = self.retries.load(Relaxed);
        self.retries.store(if in_use { RETRY_DOUBLINGS.min(retries + 1) } else { 0 }, Relaxed);
        if in_use {
            self.set(RETRY * (1 << retries));
        }
    }
}

fn open_timer() -> Option<OwnedFd> {
    let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
    rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags).ok().map(fabric_core::system::above_stdio)
}

fn now() -> u64 {
    let now = rustix::time::clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
