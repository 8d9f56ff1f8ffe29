//! The wakers of those who wait for something that has no operation.

use std::os::fd::RawFd;
use std::sync::{Arc, Weak};
use std::task::Waker;

use fabric_core::Result;
use rustix_futex_sync::Mutex;
use slab::Slab;

use crate::reactor::{Interest, Reacts};

#[derive(Clone, Default)]
pub(crate) struct Waiters(Arc<Mutex<Slab<Option<Waker>>>>);

/// One of some [`Waiters`], always the same, who leaves no waker behind on giving up.
#[derive(Default)]
pub(crate) struct Waiter(Option<(Waiters, usize)>);

impl Waiters {
    pub(crate) fn is_anyone_asleep(&self) -> bool {
        self.0.lock().iter().any(|(_, waker)| waker.is_some())
    }

    pub(crate) fn wake(&self) {
        let wakers: Vec<_> = self.0.lock().iter_mut().filter_map(|(_, waker)| waker.take()).collect();
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Waiter {
    /// Has `waker` woken by the next [`Waiters::wake`].
    pub(crate) fn listen(&mut self, among: &Waiters, waker: &Waker) {
        let (waker, mut wakers) = (waker.clone(), among.0.lock());
        let (_, key) = self.0.get_or_insert_with(|| (among.clone(), wakers.insert(None)));
        let replaced = wakers[*key].replace(waker);
        // Dropping a waker can run any code.
        drop((wakers, replaced));
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let _waker = self.0.as_ref().map(|(among, key)| among.0.lock().remove(*key));
    }
}

/// Something whose waiters are woken when its descriptor is readable.
pub(crate) struct Watched<T> {
    /// Before the subject, whose descriptor it watches.
    interest: Interest,
    pub(crate) waiters: Waiters,
    pub(crate) subject: T,
}

impl<T: Send + Sync + 'static> Watched<T> {
    /// The subject keeps the descriptor open. Without one, the waiters look again after a tick.
    pub(crate) fn new(subject: T, descriptor: Option<RawFd>) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            interest: Interest::new(this.clone(), descriptor),
            waiters: Waiters::default(),
            subject,
        })
    }

    /// Has `waker` woken when the descriptor is readable, which it may be already.
    pub(crate) fn sleep(&self, waiter: &mut Waiter, waker: &Waker) -> Result<()> {
        waiter.listen(&self.waiters, waker);
        self.interest.descriptor().map_or_else(|| self.interest.tick(), |descriptor| self.interest.watch(descriptor))
    }
}

impl<T: Send + Sync> Reacts for Watched<T> {
    fn interest(&self) -> &Interest {
        &self.interest
    }

    fn react(&self) {
        self.waiters.wake();
    }
}
