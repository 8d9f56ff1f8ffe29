//! Waiting, as queues and counters share it.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::time::Duration;

use fabric_abi::{FI_GETWAIT, FI_GETWAITOBJ};
use fabric_core::sync::Deadline;
use fabric_core::{ErrorKind, Fault, Result, WaitObject};

use crate::domain::Scope;
use crate::object::Object;

/// How long a wait keeps other threads out of a domain that is not thread-safe.
const TURN: Duration = Duration::from_millis(2);

/// The timeout of one blocking call in milliseconds, and whether it reaches the deadline.
pub fn next_turn(scope: &Scope, deadline: Deadline) -> (c_int, bool) {
    let longest = if scope.is_thread_safe() { Duration::from_millis(c_int::MAX as u64) } else { TURN };
    match deadline.remaining() {
        None if scope.is_thread_safe() => (-1, true),
        Some(left) if left <= longest => (left.as_nanos().div_ceil(1_000_000) as c_int, true),
        _ => (longest.as_millis() as c_int, false),
    }
}

/// The descriptor of a queue or counter that was opened with `wait`.
pub fn descriptor<T>(object: &Object<T>, mut wait: WaitObject) -> Result<RawFd> {
    if wait != WaitObject::FD {
        // SAFETY: this command writes one `enum fi_wait_obj`.
        unsafe { object.control("fi_control(FI_GETWAITOBJ)", FI_GETWAITOBJ, &raw mut wait.0) }?;
    }
    if wait != WaitObject::FD {
        let fault = Fault::value(ErrorKind::NoData, "wait_obj", wait, "is the library's choice, and has no descriptor");
        return Err(fault.remedy("open the object with FI_WAIT_FD").into());
    }
    let mut descriptor: RawFd = -1;
    // SAFETY: for `FI_WAIT_FD`, this command writes one `int`.
    unsafe { object.control("fi_control(FI_GETWAIT)", FI_GETWAIT, &raw mut descriptor) }?;
    Ok(descriptor)
}

pub fn try_wait<T>(object: &Object<T>) -> Result<()> {
    let (fabric, mut fid) = (object.scope.fabric(), object.as_fid());
    // SAFETY: the object and its fabric are open, and the list has one member.
    object.call("fi_trywait", |_| unsafe { call!((*fabric).ops, trywait(fabric, &mut fid, 1)) }).map(drop)
}
