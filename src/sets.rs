//! `fid_wait` and `fid_poll`.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

use fabric_abi::{
    FI_CLASS_POLL, FI_CLASS_WAIT, fi_ops_poll, fi_ops_wait, fi_poll_attr, fi_wait_attr, fid, fid_domain, fid_fabric,
    fid_poll, fid_wait,
};
use fabric_core::{Context, Counter, Domain, Fabric, PollMember, PollSet, Result, WaitObject, WaitSet};

use crate::boundary::{call, opening, transfer};
use crate::completion_queue::Queue;
use crate::handle::{Handle, Object, wait_control, wrong_class};
use crate::{arguments, cancellation};

impl Object for WaitSet {
    type Public = fid_wait;
    const CLASS: usize = FI_CLASS_WAIT;
    const NAME: &'static str = "a wait set";

    fn check_close(&self) -> Result<()> {
        self.check_close()
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Option<c_int> {
        // SAFETY: the caller vouches for the argument.
        unsafe { wait_control(command, argument, self.wait_object(), || self.descriptor()) }
    }
}

impl Object for PollSet {
    type Public = fid_poll;
    const CLASS: usize = FI_CLASS_POLL;
    const NAME: &'static str = "a poll set";

    fn check_close(&self) -> Result<()> {
        self.check_close()
    }
}

static WAIT_OPS: fi_ops_wait = fi_ops_wait { size: size_of::<fi_ops_wait>(), wait: cancellable!(wait(_, _)) };

static POLL_OPS: fi_ops_poll =
    fi_ops_poll { size: size_of::<fi_ops_poll>(), poll: Some(poll), poll_add: Some(add), poll_del: Some(remove) };

/// The set that an object's attributes name. Programs that ask for none leave the pointer unset.
///
/// # Safety
///
/// Under `FI_WAIT_SET`, `set` is null or an open object.
pub(crate) unsafe fn named_wait_set(wait: c_uint, set: *mut fid_wait) -> Result<Option<WaitSet>> {
    // SAFETY: the caller vouches for it.
    let read = || unsafe { Handle::<WaitSet>::checked("wait_set", set.cast()) }.cloned();
    (WaitObject(wait) == WaitObject::SET && !set.is_null()).then(read).transpose()
}

pub(crate) unsafe extern "C" fn open_wait(
    fabric: *mut fid_fabric,
    attr: *mut fi_wait_attr,
    out: *mut *mut fid_wait,
) -> c_int {
    // SAFETY: the pointers are as fi_poll(3) describes them.
    opening("fi_wait_open", || unsafe {
        let (given, out) = (arguments::required("attr", attr)?, arguments::output("waitset", out)?);
        arguments::unused_flags("fi_wait_open", given.flags)?;
        let set = Handle::<Fabric>::get(fabric).open_wait_set(WaitObject(given.wait_obj))?;
        out.write(Handle::publish(set, null_mut(), |fid| fid_wait { fid, ops: (&raw const WAIT_OPS).cast_mut() }));
        Ok(0)
    })
}

unsafe extern "C-unwind" fn wait(this: *mut fid_wait, timeout: c_int) -> c_int {
    // SAFETY: the call came through this type's table, and this frame has nothing to drop.
    unsafe {
        let set = Handle::<WaitSet>::get(this);
        let wait = |slice| transfer("fi_wait", || set.wait(Some(slice)).map(|()| 0));
        cancellation::in_slices(timeout, fabric_core::ErrorKind::TimedOut, wait) as c_int
    }
}

pub(crate) unsafe extern "C" fn open_poll(
    domain: *mut fid_domain,
    attr: *mut fi_poll_attr,
    out: *mut *mut fid_poll,
) -> c_int {
    // SAFETY: the pointers are as fi_poll(3) describes them.
    opening("fi_poll_open", || unsafe {
        arguments::unused_flags("fi_poll_open", attr.as_ref().map_or(0, |attr| attr.flags))?;
        let (out, set) = (arguments::output("pollset", out)?, Handle::<Domain>::get(domain).open_poll_set());
        out.write(Handle::publish(set, null_mut(), |fid| fid_poll { fid, ops: (&raw const POLL_OPS).cast_mut() }));
        Ok(0)
    })
}

/// # Safety
///
/// `object` is null or stays open for `'a`.
unsafe fn member<'a>(object: *mut fid, flags: u64) -> Result<PollMember<'a>> {
    arguments::unused_flags("fi_poll_add", flags)?;
    let object = arguments::present("event_fid", object)?;
    // SAFETY: the caller vouches for it.
    unsafe {
        (Handle::<Queue>::downcast(object).map(|queue| PollMember::Queue(&queue.inner)))
            .or_else(|| Handle::<Counter>::downcast(object).map(PollMember::Counter))
            .ok_or_else(|| wrong_class("event_fid", object, "a completion queue or a counter"))
    }
}

unsafe extern "C" fn add(this: *mut fid_poll, object: *mut fid, flags: u64) -> c_int {
    call("fi_poll_add", || {
        // SAFETY: the pointers are as fi_poll(3) describes them.
        unsafe { Handle::<PollSet>::get(this).add(member(object, flags)?, (*object).context.into()) }.map(|()| 0)
    })
}

unsafe extern "C" fn remove(this: *mut fid_poll, object: *mut fid, flags: u64) -> c_int {
    // SAFETY: the pointers are as fi_poll(3) describes them.
    call("fi_poll_del", || unsafe { Handle::<PollSet>::get(this).remove(member(object, flags)?) }.map(|()| 0))
}

unsafe extern "C" fn poll(this: *mut fid_poll, contexts: *mut *mut c_void, count: c_int) -> c_int {
    // SAFETY: the array has room for that many pointers, which are cleared before they are borrowed.
    transfer("fi_poll", || unsafe {
        let (first, count) = (arguments::output("context", contexts)?.cast::<Context>(), count.max(0) as usize);
        first.write_bytes(0, count);
        Ok(Handle::<PollSet>::get(this).poll(std::slice::from_raw_parts_mut(first.as_ptr(), count)))
    })
}
