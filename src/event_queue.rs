//! `fid_eq`.

use std::ffi::{c_char, c_int, c_void};

use fabric_abi::{FI_CLASS_EQ, fi_eq_attr, fi_eq_err_entry, fi_ops_eq, fid_eq, fid_fabric};
use fabric_core::{EqAttr, ErrorKind, Event, EventQueue, Fabric, FlagSet, OpFlags, QueueFlags, Result, WaitObject};

use crate::arguments::{self, no_flags};
use crate::boundary::{call, opening};
use crate::handle::{Handle, Object, wait_control};

impl Object for EventQueue {
    type Public = fid_eq;
    const CLASS: usize = FI_CLASS_EQ;
    const NAME: &'static str = "an event queue";

    fn check_close(&self) -> Result<()> {
        self.check_close()
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Option<c_int> {
        // SAFETY: the caller vouches for the argument.
        unsafe { wait_control(command, argument, self.wait_object(), || self.descriptor()) }
    }
}

static OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: Some(read),
    readerr: Some(readerr),
    write: Some(write),
    sread: Some(sread),
    strerror: Some(strerror),
};

pub(crate) unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_eq(3) describes them.
    opening("fi_eq_open", || unsafe {
        let (given, out) = (arguments::required("attr", attr)?, arguments::output("eq", out)?);
        let attr = EqAttr { flags: QueueFlags::from_raw(given.flags), wait: WaitObject(given.wait_obj) };
        let queue = Handle::<Fabric>::get(fabric).open_event_queue(&attr)?;
        out.write(Handle::publish(queue, context, |fid| fid_eq { fid, ops: (&raw const OPS).cast_mut() }));
        Ok(0)
    })
}

/// Hands C the event that `take` gives for this much room, with or without peeking.
///
/// # Safety
///
/// `code` is null or can be written, and so is `buf` for `len` bytes.
unsafe fn give(
    code: *mut u32,
    buf: *mut c_void,
    len: usize,
    flags: u64,
    take: impl FnOnce(usize, bool) -> Result<Event>,
) -> Result<usize> {
    let peek = !arguments::flags(flags, OpFlags::PEEK)?.is_empty();
    let event = take(if buf.is_null() { 0 } else { len }, peek)?;
    // SAFETY: the caller vouches for both, and the event fits.
    unsafe {
        code.as_mut().into_iter().for_each(|code| *code = event.code);
        arguments::write_sized(&event.bytes, buf, &mut { len })?;
    }
    Ok(event.bytes.len())
}

unsafe extern "C" fn read(this: *mut fid_eq, code: *mut u32, buf: *mut c_void, len: usize, flags: u64) -> isize {
    // SAFETY: the pointers are as fi_eq(3) describes them.
    call("fi_eq_read", || unsafe {
        give(code, buf, len, flags, |room, peek| Handle::<EventQueue>::get(this).read(room, peek))
    })
}

unsafe extern "C" fn sread(
    this: *mut fid_eq,
    code: *mut u32,
    buf: *mut c_void,
    len: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    // SAFETY: the pointers are as fi_eq(3) describes them.
    call("fi_eq_sread", || unsafe {
        let queue = Handle::<EventQueue>::get(this);
        give(code, buf, len, flags, |room, peek| queue.read_blocking(room, peek, arguments::timeout(timeout)))
    })
}

/// Only the application adds events, and it cannot add errors.
extern "C" fn readerr(_this: *mut fid_eq, _out: *mut fi_eq_err_entry, flags: u64) -> isize {
    call("fi_eq_readerr", || arguments::flags(flags, OpFlags::PEEK).and(Err(ErrorKind::Again.into())))
}

unsafe extern "C" fn write(this: *mut fid_eq, code: u32, buf: *const c_void, len: usize, flags: u64) -> isize {
    // SAFETY: the pointers are as fi_eq(3) describes them.
    call("fi_eq_write", || unsafe {
        no_flags(flags)?;
        Handle::<EventQueue>::get(this).write(code, arguments::array("buf", buf.cast(), len)?).map(|()| len)
    })
}

unsafe extern "C" fn strerror(
    _this: *mut fid_eq,
    prov_errno: c_int,
    _data: *const c_void,
    buf: *mut c_char,
    len: usize,
) -> *const c_char {
    // SAFETY: the buffer is null or has that length.
    unsafe { crate::completion_queue::give_text(crate::exports::strerror(prov_errno), buf, len) }
}
