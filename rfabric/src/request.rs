//! A transfer that is described and not yet posted, and the three ways to run it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};
use std::time::Duration;

use fabric_core::sync::Deadline;
use fabric_core::{Addr, Counter, Error, ErrorKind, Fault, OpFlags, Role, Threshold};

use crate::blocking::block_on;
use crate::inflight::{self, Held, Mailbox, Ticket};
use crate::transfer::Parts;
use crate::transfer::kind::{Kind, Outbound};
use crate::waiters::Waiter;
use crate::wording::Called;
use crate::{Buffer, Done, Endpoint, Failed, Operation, View};

/// A transfer that is ready to run: [`post`](Self::post) it, [`start`](Self::start) it,
/// [`wait`](Self::wait) for it or await it.
#[must_use = "a request does nothing until it is posted, started, waited for or awaited"]
#[derive(Debug)]
pub struct Request<'a, K> {
    pub(crate) endpoint: &'a Endpoint,
    pub(crate) buffer: Buffer,
    /// The memory, in place of the buffer's.
    view: Option<&'a View>,
    pub(crate) kind: K,
    pub(crate) flags: OpFlags,
    pub(crate) data: u64,
    pub(crate) trigger: Option<Threshold<'a>>,
}

impl<'a, K: Kind> Request<'a, K> {
    #[inline]
    pub(crate) fn new(endpoint: &'a Endpoint, buffer: Buffer, kind: K) -> Self {
        Self { endpoint, buffer, view: None, kind, flags: OpFlags::empty(), data: 0, trigger: None }
    }

    pub(crate) fn on_view(endpoint: &'a Endpoint, view: &'a View, kind: K) -> Self {
        Self { view: Some(view), ..Self::new(endpoint, Buffer::empty(&endpoint.domain().pool), kind) }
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
        self.launch(id, false)
    }

    /// Posts it, and gives a handle to wait for. It is refused as by [`post`](Self::post).
    pub fn start(self) -> Result<Operation, Failed> {
        let shared = &self.endpoint.0.shared;
        self.start_unattended().inspect(|_| shared.keep_moving())
    }

    /// As [`start`](Self::start), for a caller that is about to wait.
    fn start_unattended(mut self) -> Result<Operation, Failed> {
        let (endpoint, view, summary, slot) = (self.endpoint, self.view, self.kind.summary(), self.buffer.0.clone());
        let takes_message = summary.receives && !self.flags.contains(OpFlags::PEEK);
        self.flags.set(OpFlags::TENTATIVE, takes_message && endpoint.0.shared.is_service);
        *slot.flight.mailbox.lock() = Mailbox::Open(None);
        self.launch(0, true).map(|()| Operation::new(endpoint, slot, summary, takes_message, view))
    }

    /// Waits for room to post it, and then for its outcome as [`Operation::wait`] does. The timeout
    /// is for both together; `None` waits for ever.
    pub fn wait(self, timeout: impl Into<Option<Duration>>) -> Result<Done, Failed> {
        let (timeout, endpoint, summary) = (timeout.into(), self.endpoint, self.kind.summary());
        let (deadline, mut request, mut waiter) = (Deadline::after(timeout), Some(self), Waiter::default());
        let started = block_on(timeout, |waker| Self::poll_start(&mut request, &mut waiter, waker));
        let timeout = timeout.unwrap_or_default();
        drop(waiter);
        match started {
            Some(started) => started?.wait_until(deadline, timeout),
            None => Err(Failed::new(summary.timed_out(endpoint, timeout), request.map(|request| request.buffer), 0)),
        }
    }

    /// Starts the request in `place`, or leaves it there until there is room.
    pub(crate) fn poll_start(
        place: &mut Option<Self>,
        waiter: &mut Waiter,
        waker: Option<&Waker>,
    ) -> Poll<Result<Operation, Failed>> {
        let request = place.take().expect("a request is not polled after it has started");
        let Self { endpoint, view, kind, flags, data, trigger, .. } = request;
        let buffer = match request.start_unattended() {
            Err(Failed { error, buffer: Some(buffer), .. }) if error.kind() == ErrorKind::Again => buffer,
            other => return Poll::Ready(other),
        };
        let shared = &endpoint.0.shared;
        // No provider promises a wake-up for room alone, so a tick backs the descriptor up.
        let prepare_sleep = |waker| {
            waiter.listen(&shared.waiters, waker);
            shared.arm().and_then(|()| shared.interest.tick())
        };
        if let Err(error) = shared.progress().and_then(|_| waker.map_or(Ok(()), prepare_sleep)) {
            return Poll::Ready(Err(Failed::new(error.called(kind.summary().method), Some(buffer), 0)));
        }
        *place = Some(Self { endpoint, buffer, view, kind, flags, data, trigger });
        Poll::Pending
    }

    #[inline(always)]
    fn launch(self, id: u64, awaited: bool) -> Result<(), Failed> {
        let method = self.kind.summary().method;
        self.buffer.0.flight.id.store(id, Relaxed);
        self.hand_over(awaited).map_err(|(error, buffer)| Failed::new(error.called(method), Some(buffer), id))
    }

    #[inline(always)]
    fn hand_over(self, awaited: bool) -> Result<(), (Error, Buffer)> {
        #[cold]
        fn foreign() -> Error {
            let fault = Fault::new(ErrorKind::WrongDomain, "the buffer belongs to another domain");
            fault.remedy("make it with this endpoint or with its domain").into()
        }
        let Self { endpoint, buffer, view, kind, flags, data, trigger } = self;
        let (shared, slot, summary) = (&*endpoint.0.shared, &*buffer.0, kind.summary());
        if !Arc::ptr_eq(&slot.pool, &shared.domain.pool) {
            return Err((foreign(), buffer));
        }
        let (memory, descriptor) = match view.map(|view| (view, view.check(&shared.domain, summary.fills))) {
            None => (kind.memory(&buffer), slot.descriptor),
            Some((view, Ok(()))) => (view.bytes, view.memory.descriptor),
            Some((_, Err(error))) => return Err((error, buffer)),
        };
        // The table stays locked until the provider has looked the peer's number up, or else it is held.
        let mut table = summary.peer.map(|peer| (peer, shared.peers.lock()));
        let peer =
            match table.as_ref().map_or(Ok(Addr::UNSPEC), |(peer, table)| table.addr_of(*peer, endpoint.0.member)) {
                Ok(peer) => peer,
                Err(error) => return Err((error, buffer)),
            };
        let is_looked_up_later = table.is_some()
            && (trigger.is_some() || summary.receives && endpoint.0.receiver.role() == Role::SharedReceive);
        let holds = is_looked_up_later || view.is_some();
        if holds {
            let peer = table.as_mut().filter(|_| is_looked_up_later).and_then(|(peer, table)| table.hold(*peer));
            *slot.flight.held.lock() = Held { view: view.cloned(), peer };
        }
        let ticket = Ticket::new(shared.serial, holds, awaited, summary.receives && !flags.contains(OpFlags::PEEK));
        if ticket.is_tracked() {
            shared.begin_tracking(awaited);
        }
        let launched = inflight::launch(
            buffer,
            ticket,
            #[inline(always)]
            |context| {
                // SAFETY: the buffer, and the view that its flight holds, are the operation's until it lands, which
                // is at its completion or after the endpoint has closed. A view that is filled is writable.
                unsafe { kind.post(endpoint, Parts { memory, descriptor, peer, context, flags, data, trigger }) }
            },
        );
        if let (Err((_, buffer)), true) = (&launched, ticket.is_tracked()) {
            shared.end_tracking(awaited);
            // The caller still has the view, so nothing is freed under the lock.
            if let (Some(held), Some((_, table))) = (std::mem::take(&mut *buffer.0.flight.held.lock()).peer, &mut table)
            {
                table.release(held);
            }
        }
        launched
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
