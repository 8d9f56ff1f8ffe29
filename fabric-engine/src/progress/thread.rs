//! Starting the thread, and its loop.

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use fabric_core::fork::{self, Mutex};
use fabric_core::sync::detach_quietly;
use hashbrown::HashMap;
use rustix::event::epoll::{self, EventData, EventFlags};
use slab::Slab;

use super::timer::Shared;

/// These mark an endpoint's descriptor and a watcher's, as against a timer.
const READABLE: u64 = 1 << 63;
const EVENT: u64 = 1 << 62;

struct ProgressThread {
    /// A forked child inherits this value and not the thread.
    process: AtomicU32,
    epoll: OwnedFd,
    timers: Mutex<Slab<Weak<Shared>>>,
    /// What the watchers have put in the set.
    watched: Mutex<HashMap<RawFd, (u32, EventFlags)>>,
}

/// A timer's place in the thread's list.
pub(super) struct Enrolment {
    thread: Arc<ProgressThread>,
    key: u64,
}

impl Enrolment {
    pub(super) fn new(timer: Weak<Shared>) -> Option<Self> {
        let thread = ProgressThread::of_this_process()?;
        let key = thread.timers.lock().insert(timer) as u64;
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
        self.thread.watched.lock().insert(descriptor.as_raw_fd(), (self.key as u32, events));
        self.thread.watch(descriptor, self.key, events);
    }

    pub(super) fn unwatch(&self, descriptor: BorrowedFd<'_>) {
        self.thread.watched.lock().remove(&descriptor.as_raw_fd());
        // A forked child shares the set with its parent.
        if self.thread.is_running() {
            _ = epoll::delete(&self.thread.epoll, descriptor);
        }
    }

    /// In a forked child: starts the thread again, on a set and timers of its own.
    pub(super) fn move_in(&self) {
        let thread = &self.thread;
        let Some(epoll) = fabric_core::system::epoll().ok().filter(|_| !thread.is_running()) else { return };
        replace(&thread.epoll, &epoll);
        thread.process.store(std::process::id(), Ordering::SeqCst);
        for (&number, &(key, events)) in thread.watched.lock().iter() {
            // SAFETY: it is only named to the kernel. One that has been closed is refused, or at worst wakes for nothing.
            thread.watch(unsafe { BorrowedFd::borrow_raw(number) }, key.into(), events);
        }
        let timers: Vec<_> = thread.timers.lock().iter().filter_map(|(_, timer)| timer.upgrade()).collect();
        for timer in timers {
            if let (Some(enrolment), Some(descriptor)) = (timer.enrolment(), timer.renew()) {
                enrolment.watch_timer(descriptor);
            }
        }
        // Without the thread, the application's polls find what it would.
        _ = thread.start();
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        self.thread.timers.lock().remove(self.key as usize);
    }
}

impl ProgressThread {
    fn of_this_process() -> Option<Arc<Self>> {
        static CURRENT: Mutex<Option<Arc<ProgressThread>>> = Mutex::new(None);
        let mut current = CURRENT.lock();
        if current.as_ref().is_none_or(|thread| !thread.is_running()) {
            let (epoll, (timers, watched)) = (fabric_core::system::epoll().ok()?, Default::default());
            let thread = Arc::new(Self { process: std::process::id().into(), epoll, timers, watched });
            thread.start()?;
            *current = Some(thread);
        }
        current.clone()
    }

    fn start(self: &Arc<Self>) -> Option<()> {
        let serving = self.clone();
        detach_quietly(c"rfabric", move || serving.serve()).ok()
    }

    fn is_running(&self) -> bool {
        self.process.load(Ordering::SeqCst) == std::process::id()
    }

    fn watch(&self, descriptor: BorrowedFd<'_>, key: u64, events: EventFlags) {
        // Without memory for this, the application's polls find the event.
        _ = epoll::add(&self.epoll, descriptor, EventData::new_u64(key | EVENT), events | EventFlags::ET);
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
                let _no_fork = fork::defer();
                let data = event.data.u64();
                // A key may have passed to another timer, which then wakes once for nothing.
                let Some(timer) = self.timers.lock().get((data & !(READABLE | EVENT)) as usize).and_then(Weak::upgrade)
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

/// Makes `descriptor` stand for what `new` does.
pub(super) fn replace(descriptor: &OwnedFd, new: &OwnedFd) {
    // SAFETY: both are open, and the first stays so throughout.
    unsafe { libc::dup3(new.as_raw_fd(), descriptor.as_raw_fd(), libc::O_CLOEXEC) };
}
