//! Waiting for an event queue, by blocking or as a future.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use fabric_core::{self as raw, EqAttr, ErrorKind, Event, Result, WaitObject};

use crate::Refused;
use crate::blocking::block_on;
use crate::waiters::{Waiter, Watched};
use crate::yielding::Turn;

/// The event queue of one listener or connection.
pub(crate) type News = Watched<raw::EventQueue>;

impl News {
    pub(crate) fn open(fabric: &raw::Fabric) -> Result<Arc<Self>> {
        let queue = fabric.open_event_queue(&EqAttr { wait: WaitObject::FD, ..EqAttr::default() })?;
        queue.descriptor().map(|descriptor| Self::new(queue, Some(descriptor)))
    }

    /// The next event, which stays in the queue unless this `takes` it. `None` is the timeout.
    pub(crate) fn wait(&self, takes: bool, timeout: Option<Duration>) -> Option<Result<Event, Refused>> {
        let mut waiter = Waiter::default();
        block_on(timeout, |waker| self.poll(takes, &mut waiter, waker))
    }

    /// As [`wait`](Self::wait).
    pub(crate) async fn next(&self, takes: bool) -> Result<Event, Refused> {
        let (mut waiter, mut turn) = (Waiter::default(), Turn::default());
        poll_fn(|context| turn.take(context, |waker| self.poll(takes, &mut waiter, Some(waker)))).await
    }

    pub(crate) fn poll(&self, takes: bool, waiter: &mut Waiter, waker: Option<&Waker>) -> Poll<Result<Event, Refused>> {
        match self.subject.read_if(|_| Ok(takes)) {
            Err(error) if error.kind() == ErrorKind::FailureAvailable => {
                let failure = self.subject.read_failure(!takes)?;
                Poll::Ready(Err(Refused { error: failure.error, data: failure.data }))
            }
            Err(error) if error.kind() == ErrorKind::Again => {
                // The descriptor stays readable while there is an event, so none is missed.
                waker.map_or(Ok(()), |waker| self.sleep(waiter, waker))?;
                Poll::Pending
            }
            outcome => Poll::Ready(Ok(outcome?)),
        }
    }
}
