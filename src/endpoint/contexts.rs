//! Opening scalable endpoints, their contexts, and shared contexts.

use std::ffi::{c_int, c_void};

use fabric_abi::{Abi, fi_info, fi_rx_attr, fi_tx_attr, fid_domain, fid_ep, fid_stx, info};
use fabric_core::{Domain, Endpoint, ErrorKind, Fault, Info, Result};

use super::Portal;
use crate::arguments;
use crate::boundary::opening;
use crate::handle::Handle;

/// Gives C what `open` opens.
///
/// # Safety
///
/// `out` is null or can be written.
unsafe fn give<P>(
    name: &'static str,
    out: *mut *mut P,
    context: *mut c_void,
    open: impl FnOnce() -> Result<Endpoint>,
) -> c_int {
    opening(name, || {
        let out = arguments::output("ep", out)?;
        // SAFETY: the caller vouches for it. A `fid_stx` is the start of a `fid_ep`.
        unsafe { out.write(Portal::new(open()?).publish(context).cast()) };
        Ok(0)
    })
}

/// Reads a context's attributes as those of an otherwise empty `fi_info`.
///
/// # Safety
///
/// Each is null, or has the fields of the API version that the program asked for.
unsafe fn read(domain: &Domain, tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr) -> Result<Option<Info>> {
    let (given, abi) =
        (fi_info { tx_attr, rx_attr, ..fi_info::default() }, Abi::of_release(domain.fabric().attr().api_version.0));
    // SAFETY: the caller vouches for them.
    (!(tx_attr.is_null() && rx_attr.is_null())).then(|| unsafe { info::read(&given, abi) }).transpose()
}

fn index_of(index: c_int) -> Result<usize> {
    usize::try_from(index).map_err(|_| Fault::value(ErrorKind::Invalid, "index", index, "is negative").into())
}

pub(crate) unsafe extern "C" fn open_scalable(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) describes them.
    unsafe {
        let domain = Handle::<Domain>::get(domain);
        give("fi_scalable_ep", out, context, || {
            domain.open_scalable_endpoint(&crate::fabric::read_info(domain.fabric(), info)?)
        })
    }
}

pub(super) unsafe extern "C" fn open_transmit(
    this: *mut fid_ep,
    index: c_int,
    attr: *mut fi_tx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) describes them.
    unsafe {
        let endpoint = &Handle::<Portal>::get(this).inner;
        give("fi_tx_context", out, context, || {
            let given = read(endpoint.domain(), attr, std::ptr::null_mut())?;
            endpoint.open_transmit_context(index_of(index)?, given.as_ref().map(|given| &given.tx))
        })
    }
}

pub(super) unsafe extern "C" fn open_receive(
    this: *mut fid_ep,
    index: c_int,
    attr: *mut fi_rx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) describes them.
    unsafe {
        let endpoint = &Handle::<Portal>::get(this).inner;
        give("fi_rx_context", out, context, || {
            let given = read(endpoint.domain(), std::ptr::null_mut(), attr)?;
            endpoint.open_receive_context(index_of(index)?, given.as_ref().map(|given| &given.rx))
        })
    }
}

pub(crate) unsafe extern "C" fn open_shared_transmit(
    domain: *mut fid_domain,
    attr: *mut fi_tx_attr,
    out: *mut *mut fid_stx,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) describes them.
    unsafe {
        let domain = Handle::<Domain>::get(domain);
        give("fi_stx_context", out, context, || {
            domain
                .open_shared_transmit_context(read(domain, attr, std::ptr::null_mut())?.as_ref().map(|given| &given.tx))
        })
    }
}

pub(crate) unsafe extern "C" fn open_shared_receive(
    domain: *mut fid_domain,
    attr: *mut fi_rx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) describes them.
    unsafe {
        let domain = Handle::<Domain>::get(domain);
        give("fi_srx_context", out, context, || {
            domain
                .open_shared_receive_context(read(domain, std::ptr::null_mut(), attr)?.as_ref().map(|given| &given.rx))
        })
    }
}
