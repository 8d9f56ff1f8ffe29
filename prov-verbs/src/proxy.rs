//! A thread that talks to the kernel for a process that CRIU has restored.
//!
//! rdma_cm and Soft-RoCE take a `write` only with the very credentials that opened the file, and CRIU gives each thread
//! a copy of its own. So one thread opens those files, and writes to them.

use std::io;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Sender, channel, sync_channel};

use fabric_core::sync::detach_quietly;

use crate::lock;

type Work = Box<dyn FnOnce() + Send>;

/// A process that has opened a file, and when it started. A restore keeps the first and changes the second.
static SEEN: Mutex<Option<(u32, String)>> = Mutex::new(None);
/// The process that has the thread, or 0.
static SERVED: AtomicU32 = AtomicU32::new(0);
static THREAD: Mutex<Option<Sender<Work>>> = Mutex::new(None);

pub(crate) fn is_needed() -> bool {
    let served = SERVED.load(SeqCst);
    served != 0 && served == std::process::id()
}

/// Runs what opens such a file. None is open when a process is restored, so this is where that is noticed.
pub(crate) fn open<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let stat = std::fs::read("/proc/self/stat").unwrap_or_default();
    let stat = String::from_utf8_lossy(&stat);
    let start = stat.rsplit(')').next().and_then(|fields| fields.split_whitespace().nth(19));
    if let Some(start) = start.filter(|_| !is_needed()) {
        let (mut seen, process) = (lock(&SEEN), std::process::id());
        if seen.as_ref().is_some_and(|(id, first)| *id == process && first != start) && !is_needed() {
            let (sender, queue) = channel::<Work>();
            detach_quietly(c"rfabric-verbs", move || queue.into_iter().for_each(|work| work()))?;
            *lock(&THREAD) = Some(sender);
            SERVED.store(process, SeqCst);
        }
        *seen = Some((process, start.to_owned()));
    }
    run(work)
}

/// Runs what writes to one. `work` must not depend on its thread, but for `errno`.
pub(crate) fn run<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    struct Lent<'a>(*mut (dyn FnMut() + 'a));
    // SAFETY: its owner waits while the other thread has it, and uses nothing that is bound to a thread.
    unsafe impl Send for Lent<'_> {}

    let Some(thread) = is_needed().then(|| lock(&THREAD).clone()).flatten() else { return work() };
    let (mut work, mut outcome, (done, is_done)) = (Some(work), None, sync_channel::<()>(0));
    let mut call = || outcome = work.take().map(|work| work());
    // SAFETY: only the lifetime changes, and the pointer's use below says why that holds.
    let lent = unsafe { std::mem::transmute::<Lent<'_>, Lent<'static>>(Lent(&mut call)) };
    _ = thread.send(Box::new(move || {
        let (_done, lent) = (done, lent);
        // SAFETY: the owner waits until `done` has been dropped, which is after this.
        unsafe { (*lent.0)() };
    }));
    _ = is_done.recv();
    outcome.unwrap_or_else(|| Err(io::Error::other("the thread that talks to the device has ended")))
}
