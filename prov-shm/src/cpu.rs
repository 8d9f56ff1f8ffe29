//! Hints and copies that depend on the processor.

/// From this size, the processor's own copy beats vector stores into another core's cache lines.
#[cfg(target_arch = "x86_64")]
const WHOLE_LINES_MIN: usize = 1024;

/// Starts to take a cache line away from other cores. Any address will do.
#[inline(always)]
pub(crate) fn prefetch_to_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and processors that lack this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Copies into memory that another core read last. `rep movsb` overwrites whole lines without
/// fetching them first, and the C library uses it only for some sizes on some processors.
///
/// # Safety
///
/// `from` can be read and `to` written for `len` bytes, and they do not overlap.
#[inline(always)]
pub(crate) unsafe fn copy_to_ring(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= WHOLE_LINES_MIN {
        // SAFETY: the caller vouches for both, and the direction flag is clear in Rust code.
        return unsafe {
            std::arch::asm!(
                "rep movsb",
                inout("rsi") from => _, inout("rdi") to => _, inout("rcx") len => _,
                options(nostack, preserves_flags),
            );
        };
    }
    // SAFETY: the caller vouches for both.
    unsafe { to.copy_from_nonoverlapping(from, len) }
}
