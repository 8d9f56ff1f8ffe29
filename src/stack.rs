//! A roomy stack for the calls that open, close or look something up.
//!
//! Their callers may have 16 KiB, as in Argobots. The resolver, the dynamic linker and drivers each need more.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::NonNull;

use fabric_core::fork::Mutex;

const LEN: usize = 256 << 10;
/// What a thread has by default, and so what another libfabric and its drivers may count on.
const THREAD_LEN: usize = 8 << 20;
/// A multiple of every page size.
const GUARD_LEN: usize = 64 << 10;

struct Stack(NonNull<u8>);

// SAFETY: it only owns the mapping.
unsafe impl Send for Stack {}

/// As many as threads have ever been in such calls at once.
static SPARE: Mutex<Vec<Stack>> = Mutex::new(Vec::new());

impl Stack {
    fn map(len: usize) -> Option<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK | libc::MAP_NORESERVE;
        // SAFETY: the kernel picks an unused address, and the guard is the start of that mapping.
        unsafe {
            let start =
                libc::mmap(std::ptr::null_mut(), GUARD_LEN + len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
            let start = NonNull::new(start).filter(|start| start.as_ptr() != libc::MAP_FAILED)?;
            libc::mprotect(start.as_ptr(), GUARD_LEN, libc::PROT_NONE);
            Some(Self(start.cast().add(GUARD_LEN)))
        }
    }
}

/// Runs `work` on such a stack, or without memory for one on the caller's.
///
/// # Safety
///
/// `work` does not unwind.
pub(crate) unsafe fn with_room(work: &mut dyn FnMut()) {
    let spare = SPARE.lock().pop();
    let Some(stack) = spare.or_else(|| Stack::map(LEN)) else { return work() };
    // SAFETY: the stack is aligned and this thread's alone, and the caller vouches for `work`.
    unsafe { psm::on_stack(stack.0.as_ptr(), LEN, work) };
    SPARE.lock().push(stack);
}

/// Runs calls into another libfabric on a stack of a thread's size, which is then given back.
pub(crate) fn with_a_threads_room<T>(work: impl FnOnce() -> T) -> T {
    let Some(stack) = Stack::map(THREAD_LEN) else { return work() };
    // SAFETY: the stack is aligned and this thread's alone, nothing unwinds out of it, and it is then unused.
    let outcome = unsafe {
        let outcome = psm::on_stack(stack.0.as_ptr(), THREAD_LEN, || catch_unwind(AssertUnwindSafe(work)));
        libc::munmap(stack.0.as_ptr().sub(GUARD_LEN).cast(), GUARD_LEN + THREAD_LEN);
        outcome
    };
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}
