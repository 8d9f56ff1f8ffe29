//! Reads and writes of a peer's memory.

use std::ffi::c_void;

use crate::{fi_addr_t, fid_ep, iovec};

c_items! {
    /// A range of bytes in a peer's region.
    struct fi_rma_iov {
        addr: u64,
        len: usize,
        key: u64,
    }

    /// The argument of `fi_readmsg` and `fi_writemsg`.
    struct fi_msg_rma {
        msg_iov: *const iovec,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: fi_addr_t,
        rma_iov: *const fi_rma_iov,
        rma_iov_count: usize,
        context: *mut c_void,
        data: u64,
    }

    /// Remote memory access: `fi_rma(3)`.
    struct fi_ops_rma {
        size: usize,
        read: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *mut c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
            addr: u64, key: u64, context: *mut c_void,
        ) -> isize>,
        readv: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, addr: u64, key: u64, context: *mut c_void,
        ) -> isize>,
        readmsg: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64,
        ) -> isize>,
        write: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
            addr: u64, key: u64, context: *mut c_void,
        ) -> isize>,
        writev: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, addr: u64, key: u64, context: *mut c_void,
        ) -> isize>,
        writemsg: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64,
        ) -> isize>,
        inject: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, len: usize, peer: fi_addr_t, addr: u64, key: u64,
        ) -> isize>,
        writedata: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, data: u64,
            peer: fi_addr_t, addr: u64, key: u64, context: *mut c_void,
        ) -> isize>,
        injectdata: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, len: usize, data: u64, peer: fi_addr_t, addr: u64,
            key: u64,
        ) -> isize>,
    }
}
