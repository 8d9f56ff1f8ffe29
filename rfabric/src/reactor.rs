//! One thread that sleeps on the queues of all endpoints with waiters, and moves them along.
//!
//! It needs nothing from an executor but wakers, and starts when something first has to sleep.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use fabric_core::sync::{Bell, Deadline};
use fabric_core::{Fault, Result};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix_futex_sync::Mutex;
use slab::Slab;

/// How soon an endpoint is looked at again when no descriptor will tell.
const TICK: Duration = Duration::from_millis(1);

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
    hurrying: Mutex<Vec<usize>>,
}

/// An endpoint's place in the reactor.
pub(crate) struct Interest {
    endpoint: Weak<dyn Reacts>,
    descriptor: Option<RawFd>,
    enrolment: OnceLock<(Arc<Reactor>, usize)>,
    watching: AtomicBool,
    ticking: AtomicBool,
    hurrying: AtomicBool,
}

impl Interest {
    pub(crate) fn new(endpoint: Weak<dyn Reacts>, descriptor: Option<RawFd>) -> Self {
        let (watching, ticking, hurrying) = Default::default();
        Self { endpoint, descriptor, enrolment: OnceLock::new(), watching, ticking, hurrying }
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

    /// Has the endpoint moved along as soon as the others have had their turn.
    pub(crate) fn hurry(&self) -> Result<()> {
        let (reactor, key) = self.enrol()?;
        if !self.hurrying.swap(true, SeqCst) {
            reactor.hurrying.lock().push(*key);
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
            hurrying: Mutex::default(),
        });
        let running = reactor.clone();
        fabric_core::sync::detach_quietly(c"rfabric-reactor", move || running.run()).map_err(refused)?;
        Ok(current.insert(reactor).clone())
    }

    fn run(&self) {
        crate::yielding::mark_executor();
        let (mut events, mut next_tick) = ([MaybeUninit::uninit(); 64], None);
        loop {
            if next_tick.is_none() && !self.ticking.lock().is_empty() {
                next_tick = Some(Deadline::after(Some(TICK)));
            }
            let timeout = next_tick.and_then(Deadline::remaining).and_then(|left| Timespec::try_from(left).ok());
            let ready = match epoll::wait(&self.epoll, &mut events, timeout.as_ref()) {
                Ok((ready, _)) => &*ready,
                Err(rustix::io::Errno::INTR) => &[],
                Err(_) => return,
            };
            for key in ready.iter().map(|event| event.data.u64()) {
                match key {
                    BELL => self.bell.clear(),
                    key => self.serve(key as usize, |interest| &interest.watching),
                }
            }
            self.serve_all(&self.hurrying, |interest| &interest.hurrying);
            if next_tick.take_if(|tick| tick.has_passed()).is_some() {
                self.serve_all(&self.ticking, |interest| &interest.ticking);
            }
        }
    }

    fn serve_all(&self, list: &Mutex<Vec<usize>>, reason: fn(&Interest) -> &AtomicBool) {
        let keys = std::mem::take(&mut *list.lock());
        for key in keys {
            self.serve(key, reason);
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
