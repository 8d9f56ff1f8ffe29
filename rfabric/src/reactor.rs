//! One thread that sleeps on the queues of all endpoints with waiters, and moves them along.
//!
//! It needs nothing from an executor but wakers, and starts when something first has to sleep.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;

use fabric_core::sync::Bell;
use fabric_core::{Fault, Result};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix_futex_sync::Mutex;
use slab::Slab;

/// How soon an endpoint is looked at again when no descriptor will tell.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

const BELL: u64 = u64::MAX;

/// An endpoint or an event queue, as the reactor sees it.
pub(crate) trait Reacts: Send + Sync {
    fn interest(&self) -> &Interest;

    /// Its descriptor is readable, or its tick has come.
    fn react(&self);
}

struct Reactor {
    process: u32,
    epoll: OwnedFd,
    bell: Bell,
    endpoints: Mutex<Slab<Weak<dyn Reacts>>>,
    ticking: Mutex<Vec<usize>>,
}

/// An endpoint's place in the reactor.
pub(crate) struct Interest {
    endpoint: Weak<dyn Reacts>,
    descriptor: Option<RawFd>,
    enrolment: OnceLock<(Arc<Reactor>, usize)>,
    watching: AtomicBool,
    ticking: AtomicBool,
}

impl Interest {
    pub(crate) fn new(endpoint: Weak<dyn Reacts>, descriptor: Option<RawFd>) -> Self {
        Self { endpoint, descriptor, enrolment: OnceLock::new(), watching: false.into(), ticking: false.into() }
    }

    /// Has the endpoint moved along a tick from now.
    pub(crate) fn tick(&self) -> Result<()> {
        let (reactor, key) = self.enrol()?;
        if !self.ticking.swap(true, SeqCst) {
            reactor.ticking.lock().push(*key);
            reactor.bell.ring();
        }
        Ok(())
    }

    /// Has the endpoint moved along when its descriptor is next readable.
    pub(crate) fn watch(&self, descriptor: BorrowedFd<'_>) -> Result<()> {
        let (reactor, key) = self.enrol()?;
        if self.watching.swap(true, SeqCst) {
            return Ok(());
        }
        let (data, flags) = (EventData::new_u64(*key as u64), EventFlags::IN | EventFlags::ONESHOT);
        let watched = epoll::modify(&reactor.epoll, descriptor, data, flags)
            .or_else(|_| epoll::add(&reactor.epoll, descriptor, data, flags));
        watched.or_else(|_| {
            self.watching.store(false, SeqCst);
            self.tick()
        })
    }

    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it lasts as long as the queue, which the endpoint drops after this struct.
        self.descriptor.map(|descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    fn enrol(&self) -> Result<&(Arc<Reactor>, usize)> {
        if let Some(enrolment) = self.enrolment.get() {
            return Ok(enrolment);
        }
        let reactor = Reactor::of_this_process()?;
        Ok(self.enrolment.get_or_init(|| (reactor.clone(), reactor.endpoints.lock().insert(self.endpoint.clone()))))
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        if let Some((reactor, key)) = self.enrolment.get().filter(|(reactor, _)| reactor.process == std::process::id())
        {
            self.descriptor().into_iter().for_each(|descriptor| _ = epoll::delete(&reactor.epoll, descriptor));
            reactor.endpoints.lock().remove(*key);
        }
    }
}

/// The wakers of those who wait for something that has no operation.
#[derive(Default)]
pub(crate) struct Waiters(Mutex<Slab<Option<Waker>>>);

/// One of the [`Waiters`], who leaves no waker behind on giving up.
pub(crate) struct Waiter<'a> {
    among: &'a Waiters,
    key: Option<usize>,
}

impl Waiters {
    pub(crate) fn join(&self) -> Waiter<'_> {
        Waiter { among: self, key: None }
    }

    pub(crate) fn wake(&self) {
        let wakers: Vec<_> = self.0.lock().iter_mut().filter_map(|(_, waker)| waker.take()).collect();
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Waiter<'_> {
    /// Has `waker` woken by the next [`Waiters::wake`].
    pub(crate) fn listen(&mut self, waker: &Waker) {
        let mut wakers = self.among.0.lock();
        let key = *self.key.get_or_insert_with(|| wakers.insert(None));
        let replaced = wakers[key].replace(waker.clone());
        // Dropping a waker can run any code.
        drop((wakers, replaced));
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let _waker = self.key.map(|key| self.among.0.lock().remove(key));
    }
}

impl Reactor {
    fn of_this_process() -> Result<Arc<Self>> {
        static CURRENT: fabric_core::fork::Mutex<Option<Arc<Reactor>>> = fabric_core::fork::Mutex::new(None);
        let mut current = CURRENT.lock();
        // A forked child inherits the value and not the thread.
        if let Some(reactor) = current.as_ref().filter(|reactor| reactor.process == std::process::id()) {
            return Ok(reactor.clone());
        }
        let refused = |error: std::io::Error| Fault::system("cannot start the thread that wakes waiters", error);
        let (epoll, bell) = (fabric_core::system::epoll().map_err(|error| refused(error.into()))?, Bell::new()?);
        epoll::add(&epoll, bell.as_fd(), EventData::new_u64(BELL), EventFlags::IN)
            .map_err(|error| refused(error.into()))?;
        let reactor = Arc::new(Self {
            process: std::process::id(),
            epoll,
            bell,
            endpoints: Mutex::default(),
            ticking: Mutex::default(),
        });
        let running = reactor.clone();
        fabric_core::sync::detach_quietly(c"rfabric-reactor", move || running.run()).map_err(refused)?;
        Ok(current.insert(reactor).clone())
    }

    fn run(&self) {
        let mut events = [MaybeUninit::uninit(); 64];
        loop {
            let due = std::mem::take(&mut *self.ticking.lock());
            let timeout = (!due.is_empty()).then_some(&TICK);
            let ready = match epoll::wait(&self.epoll, &mut events, timeout) {
                Ok((ready, _)) => &*ready,
                Err(rustix::io::Errno::INTR) => &[],
                Err(_) => return,
            };
            let mut only_the_bell = !ready.is_empty();
            for key in ready.iter().map(|event| event.data.u64()) {
                match key {
                    BELL => self.bell.clear(),
                    key => {
                        only_the_bell = false;
                        self.serve(key as usize, |interest| &interest.watching);
                    }
                }
            }
            // An endpoint that asks for its next tick rings the bell, which must not hasten it.
            if only_the_bell && !due.is_empty() {
                self.ticking.lock().extend(due);
            } else {
                due.into_iter().for_each(|key| self.serve(key, |interest| &interest.ticking));
            }
        }
    }

    fn serve(&self, key: usize, reason: fn(&Interest) -> &AtomicBool) {
        let endpoint = self.endpoints.lock().get(key).and_then(Weak::upgrade);
        // A waker's panic has been printed, and must not stop the others from being woken.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            if let Some(endpoint) = endpoint {
                reason(endpoint.interest()).store(false, SeqCst);
                endpoint.react();
            }
        }));
    }
}
