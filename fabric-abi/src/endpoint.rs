//! Endpoints and their connections.

use std::ffi::{c_int, c_void};

use crate::{
    fi_addr_t, fi_ops_atomic, fi_ops_collective, fi_ops_msg, fi_ops_rma, fi_ops_tagged, fi_rx_attr, fi_tx_attr, fid,
};

c_items! {
    /// The one level of `fi_getopt` and `fi_setopt`.
    const c_int {
        FI_OPT_ENDPOINT = 0,
    }

    /// An active or scalable endpoint, or one of its contexts: `fi_endpoint(3)`.
    struct fid_ep {
        fid: fid,
        ops: *mut fi_ops_ep,
        cm: *mut fi_ops_cm,
        msg: *mut fi_ops_msg,
        rma: *mut fi_ops_rma,
        tagged: *mut fi_ops_tagged,
        atomic: *mut fi_ops_atomic,
        collective: *mut fi_ops_collective,
    }

    /// A passive endpoint: `fi_endpoint(3)`.
    struct fid_pep {
        fid: fid,
        ops: *mut fi_ops_ep,
        cm: *mut fi_ops_cm,
    }

    /// A shared transmit context: `fi_endpoint(3)`.
    struct fid_stx {
        fid: fid,
        ops: *mut fi_ops_ep,
    }

    /// Membership of a multicast or collective group: `fi_cm(3)`.
    struct fid_mc {
        fid: fid,
        fi_addr: fi_addr_t,
    }

    /// The calls of an endpoint that move no data.
    struct fi_ops_ep {
        size: usize,
        cancel: Option<unsafe extern "C" fn(fid: *mut fid, context: *mut c_void) -> isize>,
        getopt: Option<unsafe extern "C" fn(
            fid: *mut fid, level: c_int, name: c_int, value: *mut c_void, len: *mut usize,
        ) -> c_int>,
        setopt: Option<unsafe extern "C" fn(
            fid: *mut fid, level: c_int, name: c_int, value: *const c_void, len: usize,
        ) -> c_int>,
        tx_ctx: Option<unsafe extern "C" fn(
            sep: *mut fid_ep, index: c_int, attr: *mut fi_tx_attr, out: *mut *mut fid_ep,
            context: *mut c_void,
        ) -> c_int>,
        rx_ctx: Option<unsafe extern "C" fn(
            sep: *mut fid_ep, index: c_int, attr: *mut fi_rx_attr, out: *mut *mut fid_ep,
            context: *mut c_void,
        ) -> c_int>,
        rx_size_left: Option<unsafe extern "C" fn(ep: *mut fid_ep) -> isize>,
        tx_size_left: Option<unsafe extern "C" fn(ep: *mut fid_ep) -> isize>,
        export_xpu: Option<unsafe extern "C" fn(ep: *mut fid_ep, flags: u64, out: *mut crate::fid_xpu_ep) -> c_int>,
    }

    /// Connection management: `fi_cm(3)`.
    struct fi_ops_cm {
        size: usize,
        setname: Option<unsafe extern "C" fn(
            fid: *mut fid, addr: *mut c_void, len: usize,
        ) -> c_int>,
        getname: Option<unsafe extern "C" fn(
            fid: *mut fid, addr: *mut c_void, len: *mut usize,
        ) -> c_int>,
        getpeer: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, addr: *mut c_void, len: *mut usize,
        ) -> c_int>,
        connect: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, addr: *const c_void, data: *const c_void, len: usize,
        ) -> c_int>,
        listen: Option<unsafe extern "C" fn(pep: *mut fid_pep) -> c_int>,
        accept: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, data: *const c_void, len: usize,
        ) -> c_int>,
        reject: Option<unsafe extern "C" fn(
            pep: *mut fid_pep, request: *mut fid, data: *const c_void, len: usize,
        ) -> c_int>,
        shutdown: Option<unsafe extern "C" fn(ep: *mut fid_ep, flags: u64) -> c_int>,
        join: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, addr: *const c_void, flags: u64, out: *mut *mut fid_mc,
            context: *mut c_void,
        ) -> c_int>,
    }
}
