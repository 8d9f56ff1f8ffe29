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
use fabric_core::{ErrorKind, Fault, Result};
use parking_lot::Mutex;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use slab::Slab;

use crate::endpoint::Shared;

/// How soon an endpoint is looked at again when no descriptor will tell.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

/// How many batches one busy endpoint may read before others have their turn.
const BATCHES_PER_TURN: usize = 16;

const BELL: u64 = u64::MAX;

struct Reactor {
    process: u32,
    epoll: OwnedFd,
    bell: Bell,
    endpoints: Mutex<Slab<Weak<Shared>>>,
    ticking: Mutex<Vec<usize>>,
}

/// An endpoint's place in the reactor.
pub(crate) struct Interest {
    endpoint: Weak<Shared>,
    descriptor: Option<RawFd>,
    enrolment: OnceLock<(Arc<Reactor>, usize)>,
    watching: AtomicBool,
    ticking: AtomicBool,
}

impl Interest {
    pub(crate) fn new(endpoint: Weak<Shared>, descriptor: Option<RawFd>) -> Self {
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
    fn watch(&self, descriptor: BorrowedFd<'_>) -> Result<()> {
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

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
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

/// One who waits for an event or for room, and leaves no waker behind on giving up.
pub(crate) struct Listener<'a> {
    pub(crate) endpoint: &'a Shared,
    key: Option<usize>,
}

impl<'a> Listener<'a> {
    pub(crate) fn new(endpoint: &'a Shared) -> Self {
        Self { endpoint, key: None }
    }

    /// Wakes `waker` when there is an event, or the reactor has moved the endpoint along.
    pub(crate) fn listen(&mut self, waker: &Waker) {
        let mut listeners = self.endpoint.listeners.lock();
        let key = *self.key.get_or_insert_with(|| listeners.insert(None));
        let replaced = listeners[key].replace(waker.clone());
        // Dropping a waker can run any code.
        drop((listeners, replaced));
    }
}

impl Drop for Listener<'_> {
    fn drop(&mut self) {
        let _waker = self.key.map(|key| self.endpoint.listeners.lock().remove(key));
    }
}

impl Shared {
    /// Reads the queue until it is empty, and leaves the reactor watching it.
    pub(crate) fn arm(&self) -> Result<()> {
        let Some(descriptor) = self.interest.descriptor() else { return self.interest.tick() };
        for _ in 0..BATCHES_PER_TURN {
            match self.queue.try_wait() {
                Ok(()) => return self.interest.watch(descriptor),
                Err(error) if error.kind() == ErrorKind::Again => _ = self.progress()?,
                Err(error) => return Err(error),
            }
        }
        self.interest.tick()
    }

    pub(crate) fn wake_listeners(&self) {
        let wakers: Vec<_> = self.listeners.lock().iter_mut().filter_map(|(_, waker)| waker.take()).collect();
        wakers.into_iter().for_each(Waker::wake);
    }

    fn react(&self) {
        let moved = (0..BATCHES_PER_TURN).map(|_| self.progress()).find(|moved| *moved != Ok(true));
        self.wake_listeners();
        if self.sleepers.load(SeqCst) > 0 && (moved.is_some_and(|moved| moved.is_err()) || self.arm().is_err()) {
            // The queue itself has failed. Each waiter finds that out by reading it.
            self.domain.pool.slots().iter().for_each(|slot| crate::operation::nudge(slot));
        }
    }
}

impl Reactor {
    fn of_this_process() -> Result<Arc<Self>> {
        static CURRENT: std::sync::Mutex<Option<Arc<Reactor>>> = std::sync::Mutex::new(None);
        let mut current = CURRENT.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        // A forked child inherits the value and not the thread.
        if let Some(reactor) = current.as_ref().filter(|reactor| reactor.process == std::process::id()) {
            return Ok(reactor.clone());
        }
        let refused = |error: std::io::Error| Fault::system("cannot start the thread that wakes waiters", error);
        let (epoll, bell) = (epoll::create(CreateFlags::CLOEXEC).map_err(|error| refused(error.into()))?, Bell::new()?);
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
        fabric_core::sync::spawn_quietly("rfabric-reactor", move || running.run()).map_err(refused)?;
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
                reason(&endpoint.interest).store(false, SeqCst);
                endpoint.react();
            }
        }));
    }
}
