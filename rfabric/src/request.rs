//! A transfer that is described and not yet posted, and the three ways to run it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};
use std::time::Duration;

use fabric_core::sync::Deadline;
use fabric_core::{Counter, Error, ErrorKind, Fault, OpFlags, Threshold};

use crate::blocking::block_on;
use crate::inflight::{self, Mailbox, Ticket};
use crate::reactor::Waiter;
use crate::transfer::Parts;
use crate::transfer::kind::{Kind, Outbound};
use crate::{Buffer, Done, Endpoint, Failed, Operation, Running};

/// A transfer that is ready to run: [`post`](Self::post) it, [`start`](Self::start) it,
/// [`wait`](Self::wait) for it or await it.
#[must_use = "a request does nothing until it is posted, started, waited for or awaited"]
#[derive(Debug)]
pub struct Request<'a, K> {
    pub(crate) endpoint: &'a Endpoint,
    pub(crate) buffer: Buffer,
    pub(crate) kind: K,
    pub(crate) flags: OpFlags,
    pub(crate) data: u64,
    pub(crate) trigger: Option<Threshold<'a>>,
}

impl<'a, K: Kind> Request<'a, K> {
    #[inline]
    pub(crate) fn new(endpoint: &'a Endpoint, buffer: Buffer, kind: K) -> Self {
        Self { endpoint, buffer, kind, flags: OpFlags::empty(), data: 0, trigger: None }
    }

    /// Holds it back, once posted, until `counter` has reached `value`. The hints must have asked
    /// for [`triggers`](crate::Hints::triggers). Dropping the counter first may cancel it.
    pub fn after(mut self, counter: &'a Counter, value: u64) -> Self {
        self.trigger = Some(Threshold { counter, value });
        self
    }

    /// Posts it. [`Endpoint::poll`] will report its end under `id`.
    ///
    /// A refusal gives the buffer back. [`ErrorKind::Again`] means that there is no room yet: poll,
    /// and post again.
    #[inline(always)]
    pub fn post(self, id: u64) -> Result<(), Failed> {
        self.launch(id, false).map_err(|(error, buffer)| Failed::new(error, Some(buffer), id))
    }

    /// Posts it, and gives a handle to wait for. It is refused as by [`post`](Self::post).
    pub fn start(self) -> Result<Operation, Failed> {
        let (endpoint, slot) = (self.endpoint, self.buffer.0.clone());
        *slot.flight.mailbox.lock() = Mailbox::Open(None);
        // It exists first, so that whoever reads the completion knows that one may be awaited.
        let mut operation = Operation::new(endpoint, slot);
        self.launch(0, true).map_err(|(error, buffer)| Failed::new(error, Some(buffer), 0))?;
        operation.receives = K::RECEIVES;
        Ok(operation)
    }

    /// Waits for room to post it, and then for its outcome as [`Operation::wait`] does. The timeout
    /// is for both together; `None` waits for ever.
    pub fn wait(self, timeout: impl Into<Option<Duration>>) -> Result<Done, Failed> {
        let timeout = timeout.into();
        let (deadline, mut waiter) = (Deadline::after(timeout), self.endpoint.shared.waiters.join());
        let mut request = Some(self);
        match block_on(timeout, |waker| Self::poll_start(&mut request, &mut waiter, waker)) {
            Some(started) => started?.wait(deadline.remaining()),
            None => Err(Failed::new(ErrorKind::TimedOut.into(), request.map(|request| request.buffer), 0)),
        }
    }

    /// Starts the request in `place`, or leaves it there until there is room.
    pub(crate) fn poll_start(
        place: &mut Option<Self>,
        waiter: &mut Waiter<'_>,
        waker: Option<&Waker>,
    ) -> Poll<Result<Operation, Failed>> {
        let request = place.take().expect("a request is not polled after it has started");
        let Self { endpoint, kind, flags, data, trigger, .. } = request;
        let buffer = match request.start() {
            Err(Failed { error, buffer: Some(buffer), .. }) if error.kind() == ErrorKind::Again => buffer,
            other => return Poll::Ready(other),
        };
        let shared = &endpoint.shared;
        // No provider promises a wake-up for room alone, so a tick backs the descriptor up.
        let prepare_sleep = |waker| {
            waiter.listen(waker);
            shared.arm().and_then(|()| shared.interest.tick())
        };
        if let Err(error) = shared.progress().and_then(|_| waker.map_or(Ok(()), prepare_sleep)) {
            return Poll::Ready(Err(Failed::new(error, Some(buffer), 0)));
        }
        *place = Some(Self { endpoint, buffer, kind, flags, data, trigger });
        Poll::Pending
    }

    #[inline(always)]
    fn launch(self, id: u64, awaited: bool) -> Result<(), (Error, Buffer)> {
        #[cold]
        fn foreign() -> Error {
            let fault = Fault::new(ErrorKind::WrongDomain, "the buffer belongs to another domain");
            fault.remedy("make it with this endpoint or with its domain").into()
        }
        let Self { endpoint, buffer, kind, flags, data, trigger } = self;
        let (shared, slot) = (&*endpoint.shared, &*buffer.0);
        if !Arc::ptr_eq(&slot.pool, &shared.domain.pool) {
            return Err((foreign(), buffer));
        }
        let (memory, descriptor) = (kind.memory(&buffer), slot.descriptor);
        slot.flight.id.store(id, Relaxed);
        inflight::launch(
            buffer,
            Ticket::new(shared.serial, awaited, K::RECEIVES && !flags.contains(OpFlags::PEEK)),
            #[inline(always)]
            |context| {
                // SAFETY: the buffer is the operation's until it lands, which is at its completion or
                // after the endpoint has closed.
                unsafe { kind.post(endpoint, Parts { memory, descriptor, context, flags, data, trigger }) }
            },
        )
    }
}

impl<K: Outbound> Request<'_, K> {
    /// Completes only once the peer has processed it. Otherwise a send completes as soon as its
    /// buffer is free.
    #[inline]
    pub fn delivered(mut self) -> Self {
        self.flags |= OpFlags::DELIVERY_COMPLETE;
        self
    }

    /// Starts only when every earlier operation to the same peer has completed.
    #[inline]
    pub fn fenced(mut self) -> Self {
        self.flags |= OpFlags::FENCE;
        self
    }

    /// Attaches a word to a send, a write or an atomic operation. The peer finds it in
    /// [`Done::data`] or [`Event::Written`](crate::Event::Written).
    #[inline]
    pub fn data(mut self, data: u64) -> Self {
        (self.data, self.flags) = (data, self.flags | OpFlags::REMOTE_CQ_DATA);
        self
    }
}

impl<'a, K: Kind> IntoFuture for Request<'a, K> {
    type Output = Result<Done, Failed>;
    type IntoFuture = Running<'a, K>;

    fn into_future(self) -> Running<'a, K> {
        Running { waiter: self.endpoint.shared.waiters.join(), request: Some(self), operation: None }
    }
}
