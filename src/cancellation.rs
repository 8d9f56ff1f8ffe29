//! Blocking calls as cancellation points.
//!
//! `pthread_cancel` unwinds the thread, which Rust allows only through frames that have nothing to drop. So a call
//! waits a slice at a time, and can be cancelled in between. `exports/uncancellable.c` sees to it that nothing else can.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use fabric_core::ErrorKind;

use crate::arguments;

/// The longest that a thread takes to notice its cancellation.
const SLICE: Duration = Duration::from_millis(250);

/// `PTHREAD_CANCEL_DISABLE`.
const DISABLE: c_int = 1;

unsafe extern "C-unwind" {
    fn pthread_testcancel();
    fn pthread_setcancelstate(state: c_int, former: *mut c_int) -> c_int;
}

/// Runs `work` with no cancellation point in it, not even in a driver.
#[inline(always)]
pub(crate) fn held_off<R>(work: impl FnOnce() -> R) -> R {
    let mut state = 0;
    // SAFETY: neither call acts on a deferred cancellation, and no call of libfabric's is safe for another kind.
    unsafe { pthread_setcancelstate(DISABLE, &raw mut state) };
    let outcome = work();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(state, &mut 0) };
    outcome
}

/// Repeats `wait` for `timeout` milliseconds, while it uses all of its time up and then returns the code of `late`.
///
/// # Safety
///
/// No frame between this and C has anything to drop, or catches an unwinding.
#[inline(always)]
pub(crate) unsafe fn in_slices(timeout: c_int, late: ErrorKind, wait: impl Fn(Duration) -> isize + Copy) -> isize {
    let (timeout, start) = (arguments::timeout(timeout), Instant::now());
    let mut now = start;
    loop {
        let left = timeout.map_or(Duration::MAX, |it| it.saturating_sub(now - start));
        // SAFETY: the caller vouches for its frames, and this one has only what can be copied.
        unsafe { pthread_testcancel() };
        let status = held_off(|| wait(left.min(SLICE)));
        if status != -(late.errno() as isize) || left <= SLICE || now.elapsed() < SLICE {
            return status;
        }
        now = Instant::now();
    }
}

/// An entry for a table of operations, from a function that a cancellation may unwind.
macro_rules! cancellable {
    ($entry:ident($($argument:tt)*)) => {
        // SAFETY: both conventions pass arguments alike, and only C calls the result.
        Some(unsafe {
            std::mem::transmute::<unsafe extern "C-unwind" fn($($argument)*) -> _, unsafe extern "C" fn($($argument)*) -> _>($entry)
        })
    };
}
