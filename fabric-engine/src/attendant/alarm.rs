//! A timer that is cheap to set again and again, because it is mostly not needed in the end.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::time::{ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::Attended;
use super::thread::Enrolment;

const NEVER: u64 = u64::MAX;

/// How soon an endpoint that was in use is tried again.
const RETRY: Duration = Duration::from_micros(50);

/// Asks the background thread to flush a transport. A default alarm belongs to no endpoint, and
/// can never be set.
#[derive(Default)]
pub struct Alarm(Arc<Shared>);

pub(super) struct Shared {
    /// When the endpoint must be attended, in nanoseconds of the monotonic clock.
    due: AtomicU64,
    /// When the timer will fire. The attendant sets it again if that proves early.
    programmed: AtomicU64,
    programming: Mutex<()>,
    timer: OnceLock<Timer>,
    endpoint: Arc<OnceLock<Weak<dyn Attended>>>,
}

struct Timer {
    enrolment: Enrolment,
    descriptor: OwnedFd,
}

impl Default for Shared {
    fn default() -> Self {
        let (due, programmed) = (NEVER.into(), NEVER.into());
        Self { due, programmed, programming: Mutex::new(()), timer: OnceLock::new(), endpoint: Arc::default() }
    }
}

impl Alarm {
    /// Another alarm for the same endpoint, set and cancelled on its own.
    #[must_use]
    pub fn sibling(&self) -> Self {
        Self(Arc::new(Shared { endpoint: self.0.endpoint.clone(), ..Shared::default() }))
    }

    /// Goes off no later than `delay` from now, once. Returns `false` if the system has no thread
    /// or timer to give: the caller must not hold anything back then.
    #[must_use]
    pub fn set(&self, delay: Duration) -> bool {
        self.0.endpoint.get().is_some() && self.timer().is_some_and(|timer| self.0.set(timer, delay))
    }

    /// Makes it not go off, with no system call.
    #[inline]
    pub fn cancel(&self) {
        self.0.due.store(NEVER, Relaxed);
    }

    /// Whether it is set and has not gone off.
    #[inline]
    pub fn is_set(&self) -> bool {
        self.0.due.load(Relaxed) != NEVER
    }

    /// Goes off once, when `descriptor` is readable. The descriptor must outlive the alarm.
    pub(crate) fn set_on_readable(&self, descriptor: BorrowedFd<'_>) -> bool {
        self.timer().is_some_and(|timer| timer.enrolment.watch_once(descriptor))
    }

    /// Says whom this alarm and its siblings wake.
    pub(crate) fn assign(&self, endpoint: Weak<dyn Attended>) {
        self.0.endpoint.get_or_init(|| endpoint);
    }

    fn timer(&self) -> Option<&Timer> {
        if let Some(timer) = self.0.timer.get() {
            return Some(timer);
        }
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let descriptor = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags).ok()?;
        let enrolment = Enrolment::new(Arc::downgrade(&self.0), descriptor.as_fd())?;
        Some(self.0.timer.get_or_init(|| Timer { enrolment, descriptor }))
    }
}

impl Shared {
    fn set(&self, timer: &Timer, delay: Duration) -> bool {
        let now = now();
        let wanted = now.saturating_add(u64::try_from(delay.as_nanos()).unwrap_or(NEVER)).min(NEVER - 1);
        let due = self.due.fetch_min(wanted, SeqCst).min(wanted);
        // A timer that is early does no harm until it fires, which costs far more than moving it.
        let too_soon = now + due.saturating_sub(now) / 4;
        (too_soon.min(due)..=due).contains(&self.programmed.load(SeqCst)) || self.program(timer)
    }

    fn program(&self, timer: &Timer) -> bool {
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
        rustix::time::timerfd_settime(&timer.descriptor, TimerfdTimerFlags::ABSTIME, &once).is_ok()
    }

    /// On the attendant: the timer has fired.
    pub(super) fn expire(&self) {
        let Some(timer) = self.timer.get() else { return };
        self.programmed.store(NEVER, SeqCst);
        let now = now();
        match self.due.fetch_update(SeqCst, SeqCst, |due| (due <= now).then_some(NEVER)) {
            Ok(_) => self.go_off(),
            Err(_) => _ = self.program(timer),
        }
    }

    /// On the attendant: wakes the endpoint.
    pub(super) fn go_off(&self) {
        let in_use = self.endpoint.get().and_then(Weak::upgrade).is_some_and(|endpoint| !endpoint.attend());
        if let Some(timer) = self.timer.get().filter(|_| in_use) {
            self.set(timer, RETRY);
        }
    }
}

fn now() -> u64 {
    let now = rustix::time::clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
