//! The atomics and fences under the ring and the doorbell. The loom tests replace this module.

pub(crate) use std::sync::atomic::{AtomicU64, fence};
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

/// Makes this process's [`light_fence`]s pair with any process's [`heavy_fence`], if the system can.
pub(crate) fn enable_light_fences() -> bool {
    membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok()
}

/// A full fence as far as a [`heavy_fence`] is concerned, and no instruction at all.
#[inline(always)]
pub(crate) fn light_fence() {
    compiler_fence(SeqCst);
}

/// A full fence here and in every running thread that has enabled light fences.
pub(crate) fn heavy_fence() {
    fence(SeqCst);
    if membarrier(MembarrierCommand::GlobalExpedited).is_err() {
        // A seccomp filter came later. No processor holds back a store for anywhere near this long.
        std::thread::sleep(Duration::from_millis(1));
    }
    fence(SeqCst);
}
