//! A buffer's way to the provider and back.
//!
//! The buffer itself is the operation's context: posting gives up the handle and passes its address,
//! and the completion makes the handle again. So there is no table of operations, and no lock.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use fabric_core::{Addr, Context, Error, Result};
use rustix_futex_sync::Mutex;

use crate::buffer::{Pool, Slot};
use crate::{Buffer, Done, Failed, View};

/// The state of a buffer's operation. The provider's queue orders its writes before its reads.
#[derive(Default)]
pub(crate) struct Flight {
    /// The [`Ticket`] of the operation, or zero.
    ticket: AtomicU64,
    pub(crate) id: AtomicU64,
    pub(crate) mailbox: Mutex<Mailbox>,
    pub(crate) held: Mutex<Held>,
}

/// What an operation keeps from being freed or reused, beside its buffer.
#[derive(Default)]
pub(crate) struct Held {
    pub(crate) view: Option<View>,
    pub(crate) peer: Option<Addr>,
}

/// The endpoint that has a buffer and what to do at its return, in one word for one store.
#[derive(Clone, Copy)]
pub(crate) struct Ticket(u64);

impl Ticket {
    #[inline(always)]
    pub(crate) fn new(endpoint: u64, holds: bool, awaited: bool, takes_length: bool) -> Self {
        Self(endpoint << 3 | u64::from(holds) << 2 | u64::from(awaited) << 1 | u64::from(takes_length))
    }

    /// Whether the flight has something [`Held`].
    #[inline(always)]
    pub(crate) fn holds(self) -> bool {
        self.0 & 4 != 0
    }

    /// Whether it counts among its endpoint's tracked operations.
    #[inline(always)]
    pub(crate) fn is_tracked(self) -> bool {
        self.holds() || self.is_awaited()
    }

    /// Whether the outcome goes to the mailbox, and not to the endpoint's events.
    #[inline(always)]
    pub(crate) fn is_awaited(self) -> bool {
        self.0 & 2 != 0
    }

    /// Whether the buffer's length becomes that of the completion.
    #[inline(always)]
    pub(crate) fn takes_length(self) -> bool {
        self.0 & 1 != 0
    }
}

#[derive(Default)]
pub(crate) enum Mailbox {
    /// Nobody wants the outcome.
    #[default]
    Closed,
    /// Nobody has the handle, and a message must not be lost with it: the outcome becomes an event.
    Forwarded,
    Open(Option<Waker>),
    /// This refers to its own slot, until the operation's handle takes it or is dropped.
    Full(Box<Result<Done, Failed>>),
}

/// Hands `buffer` to the provider through `post`, or gives it back with the refusal.
#[inline(always)]
pub(crate) fn launch(
    buffer: Buffer,
    ticket: Ticket,
    post: impl FnOnce(Context) -> Result<()>,
) -> Result<(), (Error, Buffer)> {
    buffer.0.flight.ticket.store(ticket.0, Relaxed);
    // Given up first: another thread may complete the operation before `post` returns.
    let context = Context(Arc::into_raw(buffer.0).expose_provenance());
    // SAFETY: a refused call has no effect, so the provider does not have the buffer.
    post(context).map_err(|error| (error, unsafe { land(context) }.0))
}

/// The buffer of a finished operation.
///
/// # Safety
///
/// `context` is from [`launch`], lands only once, and the provider has let go of the buffer.
#[inline(always)]
pub(crate) unsafe fn land(context: Context) -> (Buffer, Ticket) {
    // SAFETY: it is the reference that `launch` gave up.
    let slot = unsafe { Arc::<Slot>::from_raw(std::ptr::with_exposed_provenance(context.0)) };
    let ticket = Ticket(slot.flight.ticket.load(Relaxed));
    slot.flight.ticket.store(0, Relaxed);
    (Buffer(slot), ticket)
}

/// The context of the operation that has `slot`.
pub(crate) fn context_of(slot: &Arc<Slot>) -> Context {
    Context(Arc::as_ptr(slot).expose_provenance())
}

/// Frees the buffers that a closed endpoint never gave back.
///
/// # Safety
///
/// The endpoint has closed, and nothing will read its queue again.
pub(crate) unsafe fn free_stranded(pool: &Pool, endpoint: u64) {
    for slot in pool.slots().iter().filter(|slot| slot.flight.ticket.load(Relaxed) >> 3 == endpoint) {
        // SAFETY: the mark says that it was launched and has not landed, and the caller vouches for the rest.
        drop(unsafe { land(context_of(slot)) });
    }
}
