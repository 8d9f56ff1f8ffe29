//! Starting the thread, and its loop.

use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use fabric_core::sync::spawn_quietly;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use slab::Slab;

use super::timer::Shared;

/// These mark an endpoint's descriptor and a watcher's, as against a timer.
const READABLE: u64 = 1 << 63;
const EVENT: u64 = 1 << 62;

struct ProgressThread {
    /// A forked child inherits this value and not the thread.
    process: u32,
    epoll: OwnedFd,
    timers: Mutex<Slab<Weak<Shared>>>,
}

/// A timer's place in the thread's list.
pub(super) struct Enrolment {
    thread: Arc<ProgressThread>,
    key: u64,
}

impl Enrolment {
    pub(super) fn new(timer: Weak<Shared>) -> Option<Self> {
        let thread = ProgressThread::of_this_process()?;
        let key = lock(&thread.timers).insert(timer) as u64;
        Some(Self { thread, key })
    }

    /// Edge-triggered, so that the timer never has to be read.
    pub(super) fn watch_timer(&self, timer: BorrowedFd<'_>) -> bool {
        epoll::add(&self.thread.epoll, timer, EventData::new_u64(self.key), EventFlags::IN | EventFlags::ET).is_ok()
    }

    pub(super) fn watch_once(&self, descriptor: BorrowedFd<'_>) -> bool {
        let (data, flags) = (EventData::new_u64(self.key | READABLE), EventFlags::IN | EventFlags::ONESHOT);
        let epoll = &self.thread.epoll;
        epoll::modify(epoll, descriptor, data, flags).or_else(|_| epoll::add(epoll, descriptor, data, flags)).is_ok()
    }

    pub(super) fn watch(&self, descriptor: BorrowedFd<'_>, events: EventFlags) {
        // Without memory for this, the application's polls find the event.
        _ = epoll::add(&self.thread.epoll, descriptor, EventData::new_u64(self.key | EVENT), events | EventFlags::ET);
    }

    pub(super) fn unwatch(&self, descriptor: BorrowedFd<'_>) {
        // A forked child shares the set with its parent.
        if self.thread.process == std::process::id() {
            _ = epoll::delete(&self.thread.epoll, descriptor);
        }
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        lock(&self.thread.timers).remove(self.key as usize);
    }
}

impl ProgressThread {
    fn of_this_process() -> Option<Arc<Self>> {
        static CURRENT: Mutex<Option<Arc<ProgressThread>>> = Mutex::new(None);
        let mut current = lock(&CURRENT);
        if current.as_ref().is_none_or(|thread| thread.process != std::process::id()) {
            let epoll = epoll::create(CreateFlags::CLOEXEC).ok()?;
            let thread = Arc::new(Self { process: std::process::id(), epoll, timers: Mutex::default() });
            let serving = thread.clone();
            spawn_quietly("rfabric", move || serving.serve()).ok()?;
            *current = Some(thread);
        }
        current.clone()
    }

    fn serve(&self) {
        ask_for_short_slices();
        let mut events = [MaybeUninit::uninit(); 16];
        loop {
            let ready = match epoll::wait(&self.epoll, &mut events, None) {
                Ok((ready, _)) => ready,
                Err(rustix::io::Errno::INTR) => continue,
                // The application has closed the descriptor; waiting again would spin.
                Err(_) => return,
            };
            for event in ready {
                let data = event.data.u64();
                // A key may have passed to another timer, which then wakes once for nothing.
                let Some(timer) = lock(&self.timers).get((data & !(READABLE | EVENT)) as usize).and_then(Weak::upgrade)
                else {
                    continue;
                };
                // One endpoint's panic has been printed, and must not end the service of the others.
                let _ = catch_unwind(AssertUnwindSafe(|| {
                    timer.is_roused.fetch_or(data & EVENT != 0, Ordering::SeqCst);
                    if data & (READABLE | EVENT) == 0 { timer.expire() } else { timer.wake_endpoint() }
                }));
            }
        }
    }
}

/// The thread often shares its processor with an application that computes. Since Linux 6.12 a
/// thread with a shorter slice runs as soon as it wakes; older kernels ignore the request.
fn ask_for_short_slices() {
    const SHORTEST_SLICE_NS: u64 = 100_000;
    // SAFETY: zeros are valid attributes, and the kernel touches no more than the stated size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size_of_val(&attributes), 0) == 0;
        if known && attributes.sched_policy == libc::SCHED_OTHER as u32 {
            attributes.sched_runtime = SHORTEST_SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
