//! Fabrics and domains, which open every other object.

use std::ffi::{c_int, c_uint, c_void};

use crate::{
    fi_atomic_attr, fi_av_attr, fi_cntr_attr, fi_collective_attr, fi_cq_attr, fi_eq_attr, fi_info, fi_ops_mr,
    fi_poll_attr, fi_rx_attr, fi_tx_attr, fi_wait_attr, fid, fid_av, fid_cntr, fid_cq, fid_ep, fid_eq, fid_pep,
    fid_poll, fid_stx, fid_wait,
};

c_items! {
    /// A fabric: `fi_fabric(3)`.
    struct fid_fabric {
        fid: fid,
        ops: *mut fi_ops_fabric,
        api_version: u32,
    }

    /// The calls of a fabric.
    struct fi_ops_fabric {
        size: usize,
        domain: Option<unsafe extern "C" fn(
            fabric: *mut fid_fabric, info: *mut fi_info, out: *mut *mut fid_domain,
            context: *mut c_void,
        ) -> c_int>,
        passive_ep: Option<unsafe extern "C" fn(
            fabric: *mut fid_fabric, info: *mut fi_info, out: *mut *mut fid_pep,
            context: *mut c_void,
        ) -> c_int>,
        eq_open: Option<unsafe extern "C" fn(
            fabric: *mut fid_fabric, attr: *mut fi_eq_attr, out: *mut *mut fid_eq,
            context: *mut c_void,
        ) -> c_int>,
        wait_open: Option<unsafe extern "C" fn(
            fabric: *mut fid_fabric, attr: *mut fi_wait_attr, out: *mut *mut fid_wait,
        ) -> c_int>,
        trywait: Option<unsafe extern "C" fn(
            fabric: *mut fid_fabric, fids: *mut *mut fid, count: c_int,
        ) -> c_int>,
        domain2: Option<unsafe extern "C" fn(
            fabric: *mut fid_fabric, info: *mut fi_info, out: *mut *mut fid_domain, flags: u64,
            context: *mut c_void,
        ) -> c_int>,
    }

    /// A domain: `fi_domain(3)`.
    struct fid_domain {
        fid: fid,
        ops: *mut fi_ops_domain,
        mr: *mut fi_ops_mr,
    }

    /// The calls of a domain, apart from memory registration.
    struct fi_ops_domain {
        size: usize,
        av_open: Option<unsafe extern "C" fn(
            domain: *mut fid_domain, attr: *mut fi_av_attr, out: *mut *mut fid_av,
            context: *mut c_void,
        ) -> c_int>,
        cq_open: Option<unsafe extern "C" fn(
            domain: *mut fid_domain, attr: *mut fi_cq_attr, out: *mut *mut fid_cq,
            context: *mut c_void,
        ) -> c_int>,
        endpoint: Option<unsafe extern "C" fn(
            domain: *mut fid_domain, info: *mut fi_info, out: *mut *mut fid_ep,
            context: *mut c_void,
        ) -> c_int>,
        scalable_ep: Option<unsafe extern "C" fn(
            domain: *mut fid_domain, info: *mut fi_info, out: *mut *mut fid_ep,
            context: *mut c_void,
        ) -> c_int>,
        cntr_open: Option<unsafe extern "C" fn(
            domain: *mut fid_domain, attr: *mut fi_cntr_attr, out: *mut *mut fid_cntr,
            context: *mut c_void,
        ) -> c_int>,
        poll_open: Option<unsafe extern "C" fn(
            domain: *mut fid_domain, attr: *mut fi_poll_attr, out: *mut *mut fid_poll,
        ) -> c_int>,
        stx_ctx: Option<unsafe extern "C" fn(
            domain: *mut fid_domain, attr: *mut fi_tx_attr, out: *mut *mut fid_stx,
            context: *mut c_void,
        ) -> c_int>,
        srx_ctx: Option<unsafe extern "C" fn(
            domain: *mut fid_domain, attr: *mut fi_rx_attr, out: *mut *mut fid_ep,
            context: *mut c_void,
        ) -> c_int>,
        query_atomic: Option<unsafe extern "C" fn(
            domain: *mut fid_domain, datatype: c_uint, op: c_uint, attr: *mut fi_atomic_attr,
            flags: u64,
        ) -> c_int>,
        query_collective: Option<unsafe extern "C" fn(
            domain: *mut fid_domain, coll: c_uint, attr: *mut fi_collective_attr, flags: u64,
        ) -> c_int>,
        endpoint2: Option<unsafe extern "C" fn(
            domain: *mut fid_domain, info: *mut fi_info, out: *mut *mut fid_ep, flags: u64,
            context: *mut c_void,
        ) -> c_int>,
        xpu_ctx: Option<unsafe extern "C" fn(
            domain: *mut fid_domain, attr: *mut crate::fi_xpu_attr, out: *mut *mut crate::fid_xpu_ctx,
            context: *mut c_void,
        ) -> c_int>,
    }
}
