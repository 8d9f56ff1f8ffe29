//! Starting the thread, and its loop.

use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use fabric_core::sync::spawn_quietly;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use slab::Slab;

use super::alarm::Shared;

/// Marks the event of a watched descriptor, as against that of a timer.
const WATCHED: u64 = 1 << 63;

struct Attendant {
    /// A forked child inherits this value and not the thread.
    process: u32,
    epoll: OwnedFd,
    alarms: Mutex<Slab<Weak<Shared>>>,
}

/// An alarm's place in the attendant's list.
pub(super) struct Enrolment {
    attendant: Arc<Attendant>,
    key: usize,
}

impl Enrolment {
    pub(super) fn new(alarm: Weak<Shared>, timer: BorrowedFd<'_>) -> Option<Self> {
        let attendant = Attendant::of_this_process()?;
        let key = lock(&attendant.alarms).insert(alarm);
        let enrolment = Self { attendant, key };
        // Edge-triggered, so that the timer never has to be read.
        let flags = EventFlags::IN | EventFlags::ET;
        epoll::add(&enrolment.attendant.epoll, timer, EventData::new_u64(key as u64), flags).ok()?;
        Some(enrolment)
    }

    pub(super) fn watch_once(&self, descriptor: BorrowedFd<'_>) -> bool {
        let (data, flags) = (EventData::new_u64(self.key as u64 | WATCHED), EventFlags::IN | EventFlags::ONESHOT);
        let epoll = &self.attendant.epoll;
        epoll::modify(epoll, descriptor, data, flags).or_else(|_| epoll::add(epoll, descriptor, data, flags)).is_ok()
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        lock(&self.attendant.alarms).remove(self.key);
    }
}

impl Attendant {
    fn of_this_process() -> Option<Arc<Self>> {
        static CURRENT: Mutex<Option<Arc<Attendant>>> = Mutex::new(None);
        let mut current = lock(&CURRENT);
        if current.as_ref().is_none_or(|attendant| attendant.process != std::process::id()) {
            let epoll = epoll::create(CreateFlags::CLOEXEC).ok()?;
            let attendant = Arc::new(Self { process: std::process::id(), epoll, alarms: Mutex::default() });
            let serving = attendant.clone();
            spawn_quietly("rfabric", move || serving.serve()).ok()?;
            *current = Some(attendant);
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
                // A key may have passed to another alarm, which then wakes once for nothing.
                let Some(alarm) = lock(&self.alarms).get((data & !WATCHED) as usize).and_then(Weak::upgrade) else {
                    continue;
                };
                // One endpoint's panic has been printed, and must not end the service of the others.
                let _ =
                    catch_unwind(AssertUnwindSafe(
                        || if data & WATCHED == 0 { alarm.expire() } else { alarm.go_off() },
                    ));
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
