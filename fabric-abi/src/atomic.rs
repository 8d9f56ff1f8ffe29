//! Atomic operations on a peer's memory.

use std::ffi::{c_int, c_uint, c_void};

use crate::{fi_addr_t, fid_ep};

c_items! {
    /// A local array, counted in elements.
    struct fi_ioc {
        addr: *mut c_void,
        count: usize,
    }

    /// An array in a peer's region, counted in elements.
    struct fi_rma_ioc {
        addr: u64,
        count: usize,
        key: u64,
    }

    /// The answer of `fi_query_atomic`.
    struct fi_atomic_attr {
        count: usize,
        size: usize,
    }

    /// The argument of `fi_atomicmsg` and its fetching kin.
    struct fi_msg_atomic {
        msg_iov: *const fi_ioc,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: fi_addr_t,
        rma_iov: *const fi_rma_ioc,
        rma_iov_count: usize,
        datatype: c_uint,
        op: c_uint,
        context: *mut c_void,
        data: u64,
    }

    /// Where a deferred atomic operation puts the old values.
    struct fi_msg_fetch {
        msg_iov: *mut fi_ioc,
        desc: *mut *mut c_void,
        iov_count: usize,
    }

    /// What a deferred atomic operation compares with.
    struct fi_msg_compare {
        msg_iov: *const fi_ioc,
        desc: *mut *mut c_void,
        iov_count: usize,
    }

    /// Atomic operations: `fi_atomic(3)`.
    struct fi_ops_atomic {
        size: usize,
        write: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void, peer: fi_addr_t,
            addr: u64, key: u64, datatype: c_uint, op: c_uint, context: *mut c_void,
        ) -> isize>,
        writev: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, iov: *const fi_ioc, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, addr: u64, key: u64, datatype: c_uint, op: c_uint,
            context: *mut c_void,
        ) -> isize>,
        writemsg: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, msg: *const fi_msg_atomic, flags: u64,
        ) -> isize>,
        inject: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, count: usize, peer: fi_addr_t, addr: u64, key: u64,
            datatype: c_uint, op: c_uint,
        ) -> isize>,
        readwrite: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, peer: fi_addr_t, addr: u64, key: u64,
            datatype: c_uint, op: c_uint, context: *mut c_void,
        ) -> isize>,
        readwritev: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, iov: *const fi_ioc, desc: *mut *mut c_void, count: usize,
            results: *mut fi_ioc, result_desc: *mut *mut c_void, result_count: usize,
            peer: fi_addr_t, addr: u64, key: u64, datatype: c_uint, op: c_uint,
            context: *mut c_void,
        ) -> isize>,
        readwritemsg: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, msg: *const fi_msg_atomic, results: *mut fi_ioc,
            result_desc: *mut *mut c_void, result_count: usize, flags: u64,
        ) -> isize>,
        compwrite: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            compare: *const c_void, compare_desc: *mut c_void, result: *mut c_void,
            result_desc: *mut c_void, peer: fi_addr_t, addr: u64, key: u64, datatype: c_uint,
            op: c_uint, context: *mut c_void,
        ) -> isize>,
        compwritev: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, iov: *const fi_ioc, desc: *mut *mut c_void, count: usize,
            compare: *const fi_ioc, compare_desc: *mut *mut c_void, compare_count: usize,
            results: *mut fi_ioc, result_desc: *mut *mut c_void, result_count: usize,
            peer: fi_addr_t, addr: u64, key: u64, datatype: c_uint, op: c_uint,
            context: *mut c_void,
        ) -> isize>,
        compwritemsg: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, msg: *const fi_msg_atomic, compare: *const fi_ioc,
            compare_desc: *mut *mut c_void, compare_count: usize, results: *mut fi_ioc,
            result_desc: *mut *mut c_void, result_count: usize, flags: u64,
        ) -> isize>,
        writevalid: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, datatype: c_uint, op: c_uint, count: *mut usize,
        ) -> c_int>,
        readwritevalid: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, datatype: c_uint, op: c_uint, count: *mut usize,
        ) -> c_int>,
        compwritevalid: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, datatype: c_uint, op: c_uint, count: *mut usize,
        ) -> c_int>,
    }
}
