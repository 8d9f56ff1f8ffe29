//! Reading C's arguments and writing its results.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fmt::Display;
use std::ptr::NonNull;
use std::time::Duration;

use fabric_abi::iovec;
use fabric_core::{Buffers, Error, ErrorKind, Fault, FlagSet, IoVec, OpFlags, Result, tolerance};

/// No list in a call is read beyond this length, which is far above any provider's limit.
const MAX_LIST_LEN: usize = 1024;

#[cold]
fn null(name: &str) -> Error {
    Fault::value(ErrorKind::Invalid, name, "NULL", "is not valid here").accepted("a valid pointer").into()
}

/// A pointer that must not be null.
#[inline(always)]
pub(crate) fn present<T>(name: &str, pointer: *const T) -> Result<*const T> {
    if pointer.is_null() { Err(null(name)) } else { Ok(pointer) }
}

/// A place for a result, which must not be null.
#[inline(always)]
pub(crate) fn output<T>(name: &str, pointer: *mut T) -> Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(|| null(name))
}

/// # Safety
///
/// `pointer` is null or can be read for `'a`.
#[inline(always)]
pub(crate) unsafe fn required<'a, T>(name: &str, pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller vouches for it.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(name))
}

/// # Safety
///
/// `first` is null or can be read for `count` items for `'a`.
#[inline(always)]
pub(crate) unsafe fn array<'a, T>(name: &str, first: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller vouches for it.
    Ok(unsafe { std::slice::from_raw_parts(present(name, first)?, count) })
}

/// As [`array`], for a list of segments or the like.
#[inline(always)]
pub(crate) unsafe fn list<'a, T>(name: &str, first: *const T, count: usize) -> Result<&'a [T]> {
    #[cold]
    fn too_long(name: &str, count: usize) -> Error {
        let fault = Fault::value(ErrorKind::Invalid, format!("{name} count"), count, "is too large");
        fault.accepted("at most the limit in the endpoint's attributes").into()
    }
    // SAFETY: the caller vouches for it.
    if count > MAX_LIST_LEN { Err(too_long(name, count)) } else { unsafe { array(name, first, count) } }
}

/// # Safety
///
/// For `'a`, `iov` can be read for `count` items, and so can `desc` unless it is null.
#[inline(always)]
pub(crate) unsafe fn buffers<'a>(iov: *const iovec, desc: *mut *mut c_void, count: usize) -> Result<Buffers<'a>> {
    // SAFETY: the caller vouches for both, and `IoVec` is laid out as `iovec`.
    unsafe { described(list("iov", iov.cast::<IoVec>(), count)?, desc) }
}

/// # Safety
///
/// `desc` is null or can be read for as many items as there are segments.
#[inline(always)]
pub(crate) unsafe fn described(segments: &[IoVec], desc: *mut *mut c_void) -> Result<Buffers<'_>> {
    // SAFETY: the caller vouches for it, and a descriptor is laid out as a pointer.
    let descriptors = unsafe { array("desc", desc.cast(), if desc.is_null() { 0 } else { segments.len() }) }?;
    Ok(Buffers::registered(segments, descriptors))
}

/// One buffer as a list of one.
#[inline(always)]
pub(crate) fn single(buf: *const c_void, len: usize) -> iovec {
    iovec { iov_base: buf.cast_mut(), iov_len: len }
}

/// Refuses any of `given` that is not `accepted`.
pub(crate) fn flags<F: FlagSet>(given: u64, accepted: F) -> Result<F> {
    Fault::stray_flags("flag", F::from_raw(given), accepted).map_or(Ok(F::from_raw(given)), |fault| Err(fault.into()))
}

/// The `accepted` ones among `given`. Others are tolerated, unless they are `essential`.
pub(crate) fn known_flags<F: FlagSet>(call: &str, given: u64, accepted: F, essential: F) -> Result<F> {
    let fault = tolerance::stray_flags(call, "flag", F::from_raw(given), accepted, essential);
    fault.map_or(Ok(F::from_raw(given & accepted.raw())), |fault| Err(fault.into()))
}

/// For a call whose flags are reserved, and that upstream does not look at.
pub(crate) fn unused_flags(call: &str, given: u64) -> Result<()> {
    known_flags(call, given, OpFlags::empty(), OpFlags::empty()).map(drop)
}

pub(crate) fn no_flags(given: u64) -> Result<()> {
    flags(given, OpFlags::empty()).map(drop)
}

/// A negative number of milliseconds is for ever.
pub(crate) fn timeout(milliseconds: c_int) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

/// # Safety
///
/// `text` is null or a string.
pub(crate) unsafe fn lossy(text: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches for it.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

pub(crate) fn c_string(text: impl Display) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).unwrap_or_default()
}

/// Writes as much of `text` as fits, and a zero byte.
///
/// # Safety
///
/// `buf` is null or can be written for `len` bytes.
pub(crate) unsafe fn write_text(text: &[u8], buf: *mut c_char, len: usize) {
    if let Some(room) = len.checked_sub(1).filter(|_| !buf.is_null()) {
        let len = text.len().min(room);
        // SAFETY: that is at most the room that the caller vouches for.
        unsafe {
            buf.cast::<u8>().copy_from(text.as_ptr(), len);
            buf.add(len).write(0);
        }
    }
}

/// Writes as much of `bytes` as fits in `*len`, and sets `*len` to the whole length. Returns the
/// room that there was.
///
/// # Safety
///
/// `len` is null or valid, and `buf` is null or can be written for `*len` bytes.
pub(crate) unsafe fn write_sized(bytes: &[u8], buf: *mut c_void, len: *mut usize) -> Result<usize> {
    // SAFETY: the caller vouches for both.
    unsafe {
        let room = output("the length", len)?.replace(bytes.len());
        if buf.is_null() {
            return Ok(0);
        }
        buf.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len().min(room));
        Ok(room)
    }
}

/// Refuses a buffer of `room` bytes for a result of `needed`.
pub(crate) fn check_room(name: &str, room: usize, needed: usize) -> Result<usize> {
    let fault = || Fault::value(ErrorKind::TooSmall, name, room, "is too small").accepted(format!("at least {needed}"));
    if room < needed { Err(fault().into()) } else { Ok(0) }
}

/// Refuses the flag that `FABRIC_1.10` adds. Ignored, it would give an object that no accelerator can use.
pub(crate) fn no_xpu(flags: u64) -> Result<()> {
    let fault = || Fault::value(ErrorKind::NotImplemented, "flag", "FI_XPU", "asks for an object for an accelerator");
    if flags & fabric_abi::FI_XPU == 0 {
        Ok(())
    } else {
        Err(fault().remedy("leave it out, or use a provider that has FI_XPU").into())
    }
}
