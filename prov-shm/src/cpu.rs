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

/// Starts to fetch a cache line that another core has written. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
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

/// Whether [`stream_to_ring`] differs from [`copy_to_ring`].
pub(crate) const CAN_STREAM: bool = cfg!(target_arch = "x86_64");

/// Copies whole lines to memory, past every cache, and orders that before any later store.
///
/// # Safety
///
/// As for [`copy_to_ring`].
pub(crate) unsafe fn stream_to_ring(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the three parts cover `len` bytes of both, and the streamed one is aligned to lines. Every x86-64
    // has these instructions. Nothing touches the streamed lines before the fence.
    unsafe {
        use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

        use crate::record::LINE;

        let start = (to.addr().wrapping_neg() % LINE).min(len);
        let end = len - (len - start) % LINE;
        to.copy_from_nonoverlapping(from, start);
        to.add(end).copy_from_nonoverlapping(from.add(end), len - end);
        for line in (start..end).step_by(LINE) {
            let parts = [0, 1, 2, 3].map(|part| _mm_loadu_si128(from.add(line).cast::<__m128i>().add(part)));
            for (index, part) in parts.into_iter().enumerate() {
                _mm_stream_si128(to.add(line).cast::<__m128i>().add(index), part);
            }
        }
        _mm_sfence();
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the caller vouches for both.
    unsafe {
        copy_to_ring(from, to, len);
    }
}
