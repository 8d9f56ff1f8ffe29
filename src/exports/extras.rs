//! What `include/rfabric.h` declares. It has each function's contract.

use std::ffi::{c_char, c_int};

use fabric_core::suspension;

use crate::arguments;
use crate::boundary::call;

/// The text of this thread's last refusal.
#[unsafe(no_mangle)]
pub extern "C" fn rfabric_last_error() -> *const c_char {
    crate::boundary::last_error()
}

/// Suspends the process. A negative timeout waits without limit.
#[unsafe(no_mangle)]
pub extern "C" fn rfabric_suspend(timeout_ms: c_int) -> c_int {
    call("rfabric_suspend", || suspension::suspend(crate::arguments::timeout(timeout_ms)).map(|()| 0))
}

/// Resumes the process.
#[unsafe(no_mangle)]
pub extern "C" fn rfabric_resume() -> c_int {
    call("rfabric_resume", || suspension::resume().map(|()| 0))
}

/// Writes the first `size` bytes of `struct rfabric_cache_statistics`.
///
/// # Safety
///
/// `out` is null or can be written for `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rfabric_cache_statistics(out: *mut u8, size: usize) -> c_int {
    call("rfabric_cache_statistics", || {
        let (out, now) = (arguments::output("statistics", out)?.as_ptr(), fabric_core::cache::statistics());
        let fields = [now.hits, now.misses, now.evictions, now.invalidations, now.registrations, now.pinned_bytes];
        // SAFETY: the caller vouches for the room.
        unsafe {
            out.write_bytes(0, size);
            out.copy_from(fields.as_ptr().cast(), size.min(size_of_val(&fields)));
        }
        Ok(0)
    })
}
