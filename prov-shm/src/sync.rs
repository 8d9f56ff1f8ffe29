//! The atomics and fences under the ring and the doorbell. The loom tests replace this module.

pub(crate) use std::sync::atomic::{AtomicU64, fence};
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

/// No instruction at all. What was stored before it is seen by others only once it has left the store buffer.
#[inline(always)]
pub(crate) fn light_fence() {
    compiler_fence(SeqCst);
}
