//! Walking and copying the application's memory.

use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use fabric_core::IoVec;
use smallvec::SmallVec;

/// The most that [`copy_short`] takes.
pub(crate) const SHORT_LEN: usize = 32;

/// A list of stretches that the engine keeps beyond a call.
pub(crate) type Segments = SmallVec<[IoVec; 2]>;

/// Copies `len` bytes, with no call for the sizes where the call would cost more than the copy.
///
/// # Safety
///
/// `from` can be read and `to` written for `len` bytes. They may overlap, and be null if `len` is 0.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise is the one that is needed.
    unsafe { if len <= SHORT_LEN { copy_short(from, to, len) } else { to.copy_from(from, len) } }
}

/// As [`copy`], into a region. Its owner may watch the last word and clear it, so that is stored last, and only once.
///
/// # Safety
///
/// As for [`copy`].
#[inline(always)]
pub(crate) unsafe fn publish(from: *const u8, to: *mut u8, len: usize) {
    #[inline(always)]
    unsafe fn ending_in<T>(from: *const u8, to: *mut u8, len: usize) {
        let body = len - size_of::<T>();
        // SAFETY: the two parts cover exactly `len` bytes.
        unsafe {
            let last = from.add(body).cast::<T>().read_unaligned();
            copy(from, to, body);
            fence(Release);
            to.add(body).cast::<T>().write_unaligned(last);
        }
    }
    // SAFETY: each length has room for its word.
    unsafe {
        match len {
            8.. => ending_in::<u64>(from, to, len),
            4.. => ending_in::<u32>(from, to, len),
            2.. => ending_in::<u16>(from, to, len),
            1 => ending_in::<u8>(from, to, len),
            0 => {}
        }
    }
}

/// Copies with no call.
///
/// # Safety
///
/// As for [`copy`], and `len` is at most [`SHORT_LEN`].
#[inline(always)]
pub(crate) unsafe fn copy_short(from: *const u8, to: *mut u8, len: usize) {
    #[inline(always)]
    unsafe fn ends<T>(from: *const u8, to: *mut u8, len: usize) {
        let last = len - size_of::<T>();
        // SAFETY: two pieces that overlap in the middle cover exactly `len` bytes.
        unsafe {
            let (head, tail) = (from.cast::<T>().read_unaligned(), from.add(last).cast::<T>().read_unaligned());
            to.cast::<T>().write_unaligned(head);
            to.add(last).cast::<T>().write_unaligned(tail);
        }
    }
    // SAFETY: each length is from one to two times its piece.
    unsafe {
        if (8..=16).contains(&len) {
            return ends::<u64>(from, to, len);
        }
        match len {
            17.. => ends::<u128>(from, to, len),
            4.. => ends::<u32>(from, to, len),
            2.. => ends::<u16>(from, to, len),
            1 => ends::<u8>(from, to, len),
            0 => {}
        }
    }
}

/// Keeps a list beyond the call, with no call for the usual single segment.
#[inline(always)]
pub(crate) fn keep(segments: &[IoVec]) -> Segments {
    match segments {
        [only] => Segments::from_buf_and_len([*only; 2], 1),
        _ => Segments::from_slice(segments),
    }
}

/// The first `len` bytes of `segments`, without empty stretches.
pub(crate) fn prefix(segments: &[IoVec], mut len: usize) -> Segments {
    let cut = |segment: &IoVec| {
        let taken = segment.len.min(len);
        len -= taken;
        (taken > 0).then_some(IoVec { base: segment.base, len: taken })
    };
    segments.iter().filter_map(cut).collect()
}

/// What is left of `segments` after their first `len` bytes.
pub(crate) fn suffix(segments: &[IoVec], mut len: usize) -> Segments {
    let cut = |segment: &IoVec| {
        let skipped = segment.len.min(len);
        len -= skipped;
        (skipped < segment.len).then(|| IoVec { base: segment.base.wrapping_add(skipped), len: segment.len - skipped })
    };
    segments.iter().filter_map(cut).collect()
}

/// What `segments` have of these bytes.
pub(crate) fn stretch(segments: &[IoVec], range: &std::ops::Range<usize>) -> Segments {
    prefix(&suffix(segments, range.start), range.len())
}

/// The stretch that starts `offset` bytes into `segments`, if they are that long.
pub(crate) fn from_offset(segments: &[IoVec], mut offset: usize) -> Option<IoVec> {
    for segment in segments {
        if offset < segment.len {
            return Some(IoVec { base: segment.base.wrapping_add(offset), len: segment.len - offset });
        }
        offset -= segment.len;
    }
    None
}

/// Spreads `bytes` over `segments`, as far as they go.
///
/// # Safety
///
/// The segments can be written.
#[inline(always)]
pub(crate) unsafe fn scatter(mut bytes: &[u8], segments: &[IoVec]) {
    for segment in segments {
        let len = segment.len.min(bytes.len());
        // SAFETY: `len` is within both, and the caller vouches for the segment.
        unsafe { copy(bytes.as_ptr(), segment.base, len) };
        bytes = &bytes[len..];
    }
}

/// Appends the bytes of `segments` to `bytes`.
///
/// # Safety
///
/// The segments can be read.
pub(crate) unsafe fn gather(segments: &[IoVec], bytes: &mut Vec<u8>) {
    for segment in segments {
        bytes.reserve(segment.len);
        // SAFETY: the room was just reserved and is filled before it is counted.
        unsafe {
            copy(segment.base, bytes.as_mut_ptr().add(bytes.len()), segment.len);
            bytes.set_len(bytes.len() + segment.len);
        }
    }
}
