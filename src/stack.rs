//! A roomy stack for the calls that open, close or look something up.
//!
//! Their callers may have 16 KiB, as in Argobots. The resolver, the dynamic linker and drivers each need more.

use std::ptr::NonNull;

use fabric_core::fork::Mutex;

const LEN: usize = 256 << 10;
/// A multiple of every page size.
const GUARD_LEN: usize = 64 << 10;

struct Stack(NonNull<u8>);

// SAFETY: it only owns the mapping.
unsafe impl Send for Stack {}

/// As many as threads have ever been in such calls at once.
static SPARE: Mutex<Vec<Stack>> = Mutex::new(Vec::new());

impl Stack {
    fn map() -> Option<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK | libc::MAP_NORESERVE;
        // SAFETY: the kernel picks an unused address, and the guard is the start of that mapping.
        unsafe {
            let start =
                libc::mmap(std::ptr::null_mut(), GUARD_LEN + LEN, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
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
    let Some(stack) = spare.or_else(Stack::map) else { return work() };
    // SAFETY: the stack is aligned and this thread's alone, and the caller vouches for `work`.
    unsafe { psm::on_stack(stack.0.as_ptr(), LEN, work) };
    SPARE.lock().push(stack);
}
