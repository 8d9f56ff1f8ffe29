//! A buffer's way to the provider and back.
//!
//! The buffer itself is the operation's context: posting gives up the handle and passes its address,
//! and the completion makes the handle again. So there is no table of operations, and no lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::task::Waker;

use fabric_core::{Context, Error, Result};
use parking_lot::Mutex;

use crate::buffer::{Pool, Slot};
use crate::{Buffer, Done, Failed};

/// The state of a buffer's operation. The provider's queue orders its writes before its reads.
#[derive(Default)]
pub(crate) struct Flight {
    /// The serial number of the endpoint that has the buffer, or zero.
    endpoint: AtomicU64,
    pub(crate) id: AtomicU64,
    /// The buffer's length after a success, or [`AS_RECEIVED`].
    pub(crate) final_len: AtomicUsize,
    /// Whether the outcome goes to the mailbox, and not to the endpoint's events.
    pub(crate) awaited: AtomicBool,
    pub(crate) mailbox: Mutex<Mailbox>,
}

pub(crate) const AS_RECEIVED: usize = usize::MAX;

#[derive(Default)]
pub(crate) enum Mailbox {
    /// Nobody wants the outcome.
    #[default]
    Closed,
    Open(Option<Waker>),
    /// This refers to its own slot, until the operation's handle takes it or is dropped.
    Full(Box<Result<Done, Failed>>),
}

/// Hands `buffer` to the provider through `post`, or gives it back with the refusal.
#[inline(always)]
pub(crate) fn launch(
    buffer: Buffer,
    endpoint: u64,
    post: impl FnOnce(Context) -> Result<()>,
) -> Result<(), (Error, Buffer)> {
    buffer.0.flight.endpoint.store(endpoint, Relaxed);
    // Given up first: another thread may complete the operation before `post` returns.
    let context = Context(Arc::into_raw(buffer.0).expose_provenance());
    // SAFETY: a refused call has no effect, so the provider does not have the buffer.
    post(context).map_err(|error| (error, unsafe { land(context) }))
}

/// The buffer of a finished operation.
///
/// # Safety
///
/// `context` is from [`launch`], lands only once, and the provider has let go of the buffer.
#[inline(always)]
pub(crate) unsafe fn land(context: Context) -> Buffer {
    // SAFETY: it is the reference that `launch` gave up.
    let slot = unsafe { Arc::<Slot>::from_raw(std::ptr::with_exposed_provenance(context.0)) };
    slot.flight.endpoint.store(0, Relaxed);
    Buffer(slot)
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
    for slot in pool.slots().iter().filter(|slot| slot.flight.endpoint.load(Relaxed) == endpoint) {
        // SAFETY: the mark says that it was launched and has not landed, and the caller vouches for the rest.
        drop(unsafe { land(context_of(slot)) });
    }
}
