//! `fid_fabric`.

use std::ffi::{c_int, c_void};

use fabric_abi::{Abi, FI_CLASS_FABRIC, fi_info, fi_ops_fabric, fid, fid_domain, fid_fabric, info};
use fabric_core::{Counter, Fabric, Info, Result, WaitSet};

use crate::arguments::{self, no_flags};
use crate::boundary::{opening, transfer};
use crate::completion_queue::Queue;
use crate::event_queue::Events;
use crate::handle::{Handle, Object, wrong_class};

impl Object for Fabric {
    type Public = fid_fabric;
    const CLASS: usize = FI_CLASS_FABRIC;
    const NAME: &'static str = "a fabric";

    fn check_close(&self) -> Result<()> {
        self.check_close()
    }
}

static OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: Some(domain),
    passive_ep: Some(crate::listener::open),
    eq_open: Some(crate::event_queue::open),
    wait_open: Some(crate::sets::open_wait),
    trywait: Some(trywait),
    domain2: Some(domain2),
};

pub(crate) fn wrap(fabric: Fabric, context: *mut c_void) -> *mut fid_fabric {
    let api_version = fabric.attr().api_version.0;
    Handle::publish(fabric, context, |fid| fid_fabric { fid, ops: (&raw const OPS).cast_mut(), api_version })
}

/// Reads an `fi_info` that is given to an object of `fabric`.
///
/// # Safety
///
/// `given` is null, or has at least the fields of the API version that the program asked for.
pub(crate) unsafe fn read_info(fabric: &Fabric, given: *const fi_info) -> Result<Info> {
    let version = fabric.attr().api_version;
    // SAFETY: the caller vouches for it.
    let mut info = unsafe { info::read(arguments::present("info", given)?, Abi::of_release(version.0)) }?;
    info.fabric.api_version = version;
    Ok(info)
}

unsafe extern "C" fn domain(
    this: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the arguments are the same.
    unsafe { domain2(this, info, out, 0, context) }
}

unsafe extern "C" fn domain2(
    this: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_domain(3) describes them.
    opening("fi_domain", || unsafe {
        no_flags(flags)?;
        let (fabric, out) = (Handle::<Fabric>::get(this), arguments::output("domain", out)?);
        out.write(crate::domain::wrap(fabric.open_domain(&read_info(fabric, info)?)?, context));
        Ok(0)
    })
}

unsafe extern "C" fn trywait(_this: *mut fid_fabric, fids: *mut *mut fid, count: c_int) -> c_int {
    // SAFETY: the array holds that many open objects.
    transfer("fi_trywait", || unsafe {
        for &object in arguments::array("fids", fids, count.max(0) as usize)? {
            let object = arguments::present("fid", object)?;
            let tried = (Handle::<Queue>::downcast(object).map(|queue| queue.inner.try_wait()))
                .or_else(|| Handle::<Counter>::downcast(object).map(Counter::try_wait))
                .or_else(|| Handle::<Events>::downcast(object).map(|queue| queue.inner.try_wait()))
                .or_else(|| Handle::<WaitSet>::downcast(object).map(WaitSet::try_wait));
            tried.ok_or_else(|| {
                wrong_class("fid", object, "a completion queue, a counter, an event queue or a wait set")
            })??;
        }
        Ok(0)
    })
}
