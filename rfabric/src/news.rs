//! Waiting for an event queue, by blocking or as a future.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use fabric_core::{self as raw, EqAttr, ErrorKind, Event, Result, WaitObject};

use crate::Refused;
use crate::blocking::block_on;
use crate::reactor::{Interest, Reacts, Waiter, Waiters};

/// The event queue of one listener or connection.
pub(crate) struct News {
    /// Before the queue, whose descriptor it watches.
    interest: Interest,
    waiters: Waiters,
    pub(crate) queue: raw::EventQueue,
}

impl News {
    pub(crate) fn open(fabric: &raw::Fabric) -> Result<Arc<Self>> {
        let queue = fabric.open_event_queue(&EqAttr { wait: WaitObject::FD, ..EqAttr::default() })?;
        let descriptor = queue.descriptor()?;
        Ok(Arc::new_cyclic(|this: &Weak<Self>| Self {
            interest: Interest::new(this.clone(), Some(descriptor)),
            waiters: Waiters::default(),
            queue,
        }))
    }

    /// The next event, which stays in the queue unless this `takes` it.
    pub(crate) fn wait(&self, takes: bool, timeout: Option<Duration>) -> Result<Event, Refused> {
        let mut waiter = self.waiters.join();
        let waited = block_on(timeout, |waker| self.poll(takes, &mut waiter, waker));
        waited.unwrap_or_else(|| Err(raw::Error::from(ErrorKind::TimedOut).into()))
    }

    /// As [`wait`](Self::wait).
    pub(crate) async fn next(&self, takes: bool) -> Result<Event, Refused> {
        let mut waiter = self.waiters.join();
        poll_fn(|context| self.poll(takes, &mut waiter, Some(context.waker()))).await
    }

    fn poll(&self, takes: bool, waiter: &mut Waiter<'_>, waker: Option<&Waker>) -> Poll<Result<Event, Refused>> {
        match self.queue.read_if(|_| Ok(takes)) {
            Err(error) if error.kind() == ErrorKind::FailureAvailable => {
                let failure = self.queue.read_failure(!takes)?;
                Poll::Ready(Err(Refused { error: failure.error, data: failure.data }))
            }
            Err(error) if error.kind() == ErrorKind::Again => {
                if let Some((waker, descriptor)) = waker.zip(self.interest.descriptor()) {
                    // The descriptor stays readable while there is an event, so none is missed.
                    waiter.listen(waker);
                    self.interest.watch(descriptor)?;
                }
                Poll::Pending
            }
            outcome => Poll::Ready(Ok(outcome?)),
        }
    }
}

impl Reacts for News {
    fn interest(&self) -> &Interest {
        &self.interest
    }

    fn react(&self) {
        self.waiters.wake();
    }
}
