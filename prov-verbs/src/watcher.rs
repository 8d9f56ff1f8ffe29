//! The thread that sleeps on the descriptors of rare events, so that no poll needs a system call.

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak};

use fabric_core::sync::spawn_quietly;
use fabric_core::{Fault, Result};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use slab::Slab;

use crate::lock;

/// Hears that a descriptor has become readable. It hears again only of later news.
pub(crate) trait Listener: Send + Sync {
    fn wake(&self);
}

struct Watcher {
    /// A forked child inherits this value and not the thread.
    process: u32,
    epoll: OwnedFd,
    listeners: Mutex<Slab<Weak<dyn Listener>>>,
    /// Held while the thread keeps a listener alive.
    waking: Mutex<()>,
}

static CURRENT: Mutex<Option<Arc<Watcher>>> = Mutex::new(None);

/// Waits for the thread to let go of the listener that it is waking, whose last owner it may have become.
pub(crate) fn await_listeners() {
    let watcher = lock(&CURRENT).clone().filter(|watcher| watcher.process == std::process::id());
    watcher.inspect(|watcher| drop(lock(&watcher.waking)));
}

/// A descriptor's place with the watcher.
pub(crate) struct Watch {
    watcher: Arc<Watcher>,
    descriptor: RawFd,
    key: usize,
}

impl Watch {
    /// # Safety
    ///
    /// The descriptor stays open until the watch has been dropped.
    pub unsafe fn new(descriptor: BorrowedFd<'_>, listener: Weak<dyn Listener>) -> Result<Self> {
        let explain = |error| Fault::system("cannot watch for the device's events", error);
        let watcher = Watcher::of_this_process().map_err(explain)?;
        let key = lock(&watcher.listeners).insert(listener);
        let watch = Self { watcher, descriptor: descriptor.as_raw_fd(), key };
        epoll::add(&watch.watcher.epoll, descriptor, EventData::new_u64(key as u64), EventFlags::IN | EventFlags::ET)
            .map_err(|errno| explain(errno.into()))?;
        Ok(watch)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // A forked child shares the set with its parent.
        if self.watcher.process == std::process::id() {
            // SAFETY: the descriptor outlives the watch.
            let _ = epoll::delete(&self.watcher.epoll, unsafe { BorrowedFd::borrow_raw(self.descriptor) });
            lock(&self.watcher.listeners).remove(self.key);
        }
    }
}

impl Watcher {
    fn of_this_process() -> std::io::Result<Arc<Self>> {
        let (mut current, process) = (lock(&CURRENT), std::process::id());
        if let Some(watcher) = current.as_ref().filter(|watcher| watcher.process == process) {
            return Ok(watcher.clone());
        }
        let watcher = Arc::new(Self {
            process,
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            listeners: Mutex::default(),
            waking: Mutex::default(),
        });
        let serving = watcher.clone();
        spawn_quietly("rfabric-verbs", move || serving.serve())?;
        Ok(current.insert(watcher).clone())
    }

    fn serve(&self) {
        let mut events = [MaybeUninit::uninit(); 16];
        loop {
            let ready = match epoll::wait(&self.epoll, &mut events, None) {
                Ok((ready, _)) => ready,
                Err(rustix::io::Errno::INTR) => continue,
                // The application has closed the descriptor; waiting again would spin.
                Err(_) => return,
            };
            for event in ready {
                let _waking = lock(&self.waking);
                // A key may have passed to another listener, which then wakes once for nothing.
                let listener = lock(&self.listeners).get(event.data.u64() as usize).and_then(Weak::upgrade);
                // A panic has been printed, and must not end the service of the others.
                let _ = catch_unwind(AssertUnwindSafe(|| listener.map(|listener| listener.wake())));
            }
        }
    }
}
