//! Handing each completion to whoever wants it: an operation's handle, a batch, or the endpoint's events.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;

use fabric_core::sync::BiasedGuard;
use fabric_core::{Addr, Completion, CompletionFlags, Context, ErrorKind, Failure, Result};
use rustix_futex_sync::MutexGuard;

use crate::batch::{self, Batches};
use crate::endpoint::Shared;
use crate::inflight::{self, Held, Mailbox, Ticket};
use crate::peers::PeerTable;
use crate::polling::{BATCH, Completions};
use crate::wording::Called;
use crate::{Buffer, Done, Envelope, Event, Failed, Peer, View};

/// One read's worth of deliveries, under the endpoint's locks.
pub(crate) struct Delivery<'a> {
    shared: &'a Shared,
    table: BiasedGuard<'a, PeerTable>,
    batches: MutexGuard<'a, Batches>,
    /// Last, so that it runs once the locks are free.
    later: Later<'a>,
}

/// What can run the program's code, or takes long, and so is put off until this is dropped.
pub(crate) struct Later<'a> {
    pub(crate) shared: &'a Shared,
    pub(crate) wakers: Vec<Waker>,
    pub(crate) views: Vec<View>,
    pub(crate) buffers: Vec<Buffer>,
    has_stashed: bool,
}

impl<'a> Later<'a> {
    pub(crate) fn new(shared: &'a Shared) -> Self {
        Self { shared, wakers: Vec::new(), views: Vec::new(), buffers: Vec::new(), has_stashed: false }
    }

    /// Takes the waker of one of the endpoint's sleepers.
    pub(crate) fn wake(&mut self, waker: Option<Waker>) {
        if let Some(waker) = waker {
            self.shared.sleepers.fetch_sub(1, SeqCst);
            self.wakers.push(waker);
        }
    }
}

impl Drop for Later<'_> {
    fn drop(&mut self) {
        // First, so that whoever is woken can take the memory back.
        self.views.clear();
        self.wakers.drain(..).for_each(Waker::wake);
        if self.has_stashed {
            self.shared.waiters.wake();
        }
    }
}

impl<'a> Delivery<'a> {
    /// Delivers what has been `read` under `table`, and says whether there was anything.
    #[inline(never)]
    pub(crate) fn run(
        shared: &'a Shared,
        table: BiasedGuard<'a, PeerTable>,
        read: Result<Completions<'_>>,
    ) -> Result<bool> {
        let mut this = Self { shared, table, batches: shared.batches.lock(), later: Later::new(shared) };
        let has_moved = match read {
            Ok(completions) => {
                for (completion, sender) in completions {
                    // SAFETY: it is from this endpoint's queue, and is taken once.
                    unsafe { this.succeeded(completion, Origin::known(shared, sender)) };
                }
                true
            }
            Err(error) if error.kind() == ErrorKind::FailureAvailable => this.read_failures().map(|()| true)?,
            Err(error) if error.kind() == ErrorKind::Again => false,
            Err(error) => return Err(error),
        };
        this.batches.advance(&mut this.table, &mut this.later);
        Ok(has_moved)
    }

    /// # Safety
    ///
    /// The completion is from this endpoint's queue, and comes here once.
    unsafe fn succeeded(&mut self, completion: &Completion, origin: Origin) {
        if !is_ours(completion) {
            if let Some(data) = data_of(completion) {
                self.stash(Event::Written { data, sender: origin.sender });
            }
        } else if batch::owns(completion.context) {
            self.batches.page_ended(completion.context, Ok(()));
        } else {
            // SAFETY: every other context that this endpoint posts is a launched buffer's.
            let (buffer, ticket) = unsafe { inflight::land(completion.context) };
            self.conclude(ticket, Ok(done(buffer, ticket, completion, origin)));
        }
    }

    fn read_failures(&mut self) -> Result<()> {
        for _ in 0..BATCH {
            match self.shared.queue.read_failure() {
                // SAFETY: a failure is taken from the queue once.
                Ok(failure) => unsafe { self.failed(failure) },
                Err(error) if error.kind() == ErrorKind::Again => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for a success.
    unsafe fn failed(&mut self, Failure { completion, overflow, source, stranger, error }: Failure) {
        let (shared, is_stranger) = (self.shared, stranger.is_some());
        let origin = match stranger {
            None => Origin::known(shared, self.table.sender(source).filter(|_| shared.tells_senders)),
            Some(_) => {
                // A completion does not say which of several members was called.
                let is_named = shared.is_service && shared.addresses.len() == 1 && source != Addr::UNSPEC;
                Origin { sender: None, stranger, reply_to: is_named.then(|| self.table.caller(source, 0)) }
            }
        };
        if is_stranger && overflow == 0 && error.kind() == ErrorKind::AddressUnavailable {
            // SAFETY: the caller's promise is the one that is needed.
            return unsafe { self.succeeded(&completion, origin) };
        }
        if is_ours(&completion) && batch::owns(completion.context) {
            return self.batches.page_ended(completion.context, Err(error));
        }
        let error = error.called(method_of(completion.flags));
        if !is_ours(&completion) {
            return self.stash(Event::Failed(Failed::new(error, None, 0)));
        }
        // SAFETY: as for a success.
        let (mut buffer, ticket) = unsafe { inflight::land(completion.context) };
        let is_truncated = error.kind() == ErrorKind::Truncated;
        if is_truncated {
            buffer.set_len(completion.len.min(buffer.capacity()));
        }
        let message = (is_truncated || overflow > 0).then(|| {
            let (Origin { sender, stranger, reply_to }, len) = (origin, completion.len.saturating_add(overflow));
            Box::new(Envelope { len, tag: completion.tag, data: data_of(&completion), sender, stranger, reply_to })
        });
        let id = buffer.0.flight.id.load(Relaxed);
        self.conclude(ticket, Err(Failed { message, ..Failed::new(error, Some(buffer), id) }));
    }

    /// Passes on the outcome of a buffer's operation.
    fn conclude(&mut self, ticket: Ticket, outcome: Result<Done, Failed>) {
        let buffer = outcome.as_ref().map_or_else(|failed| failed.buffer.as_ref(), |done| Some(&done.buffer));
        let Some(slot) = buffer.filter(|_| ticket.is_tracked()).map(|buffer| buffer.0.clone()) else {
            return self.stash(event_of(outcome));
        };
        self.shared.end_tracking(ticket.is_awaited());
        if ticket.holds() {
            let Held { view, peer } = std::mem::take(&mut *slot.flight.held.lock());
            self.later.views.extend(view);
            if let Some(peer) = peer {
                self.table.release(peer);
            }
        }
        if !ticket.is_awaited() {
            return self.stash(event_of(outcome));
        }
        let mut mailbox = slot.flight.mailbox.lock();
        match &mut *mailbox {
            Mailbox::Open(waker) => {
                self.later.wake(waker.take());
                *mailbox = Mailbox::Full(Box::new(outcome));
            }
            Mailbox::Forwarded if has_message(&outcome) => self.stash(event_of(outcome)),
            _ => self.later.buffers.extend(outcome.map_or_else(|failed| failed.buffer, |done| Some(done.buffer))),
        }
    }

    fn stash(&mut self, event: Event) {
        self.shared.stash(event);
        self.later.has_stashed = true;
    }
}

/// Who has sent a message, as [`Done`] tells it.
struct Origin {
    sender: Option<Peer>,
    stranger: Option<Box<fabric_core::Address>>,
    reply_to: Option<Peer>,
}

impl Origin {
    #[inline(always)]
    fn known(shared: &Shared, sender: Option<Peer>) -> Self {
        Self { sender, stranger: None, reply_to: sender.or(shared.linked_peer()) }
    }
}

impl Shared {
    /// The peer of a connection.
    #[inline(always)]
    pub(crate) fn linked_peer(&self) -> Option<Peer> {
        self.link.as_ref().map(|link| link.peer)
    }

    /// The short way of a success. Each kind of event has its own call of `on_event`, so that none is built in memory.
    ///
    /// # Safety
    ///
    /// The completion is from this endpoint's queue, is not a batch's or a tracked operation's, and comes here once.
    #[inline(always)]
    pub(crate) unsafe fn report_untracked(
        &self,
        completion: &Completion,
        (sender, reply_to): (Option<Peer>, Option<Peer>),
        mut on_event: impl FnMut(Event),
    ) {
        if is_ours(completion) {
            // SAFETY: every other context that this endpoint posts is a launched buffer's.
            let (buffer, ticket) = unsafe { inflight::land(completion.context) };
            on_event(Event::Done(done(buffer, ticket, completion, Origin { sender, stranger: None, reply_to })));
        } else if let Some(data) = data_of(completion) {
            on_event(Event::Written { data, sender });
        }
    }

    /// Makes an event of the outcome of a receive that was dropped, and could not give its message back.
    pub(crate) fn forward(&self, outcome: Result<Done, Failed>) {
        if has_message(&outcome) {
            self.stash(event_of(outcome));
            self.waiters.wake();
        }
    }
}

#[inline(always)]
fn done(mut buffer: Buffer, ticket: Ticket, completion: &Completion, origin: Origin) -> Done {
    if ticket.takes_length() {
        buffer.set_len(completion.len.min(buffer.capacity()));
    }
    let (id, Origin { sender, stranger, reply_to }) = (buffer.0.flight.id.load(Relaxed), origin);
    Done { buffer, id, len: completion.len, tag: completion.tag, data: data_of(completion), sender, stranger, reply_to }
}

fn event_of(outcome: Result<Done, Failed>) -> Event {
    outcome.map_or_else(Event::Failed, Event::Done)
}

fn has_message(outcome: &Result<Done, Failed>) -> bool {
    !outcome.as_ref().is_err_and(|failed| failed.error.kind() == ErrorKind::Canceled)
}

#[inline(always)]
fn data_of(completion: &Completion) -> Option<u64> {
    completion.flags.contains(CompletionFlags::REMOTE_CQ_DATA).then_some(completion.data)
}

/// Whether a completion is of an operation that was posted here, and not of an inject or a peer's.
#[inline(always)]
fn is_ours(completion: &Completion) -> bool {
    completion.context != Context::default()
        && !completion.flags.intersects(CompletionFlags::REMOTE_WRITE | CompletionFlags::REMOTE_READ)
}

fn method_of(flags: CompletionFlags) -> &'static str {
    let kinds = [
        (CompletionFlags::ATOMIC, "atomic"),
        (CompletionFlags::RECV, "receive"),
        (CompletionFlags::SEND, "send"),
        (CompletionFlags::READ, "read"),
        (CompletionFlags::WRITE, "write"),
    ];
    kinds.into_iter().find(|&(kind, _)| flags.contains(kind)).map_or("transfer", |(_, method)| method)
}
