//! Messages, plain and tagged.

use std::ffi::c_void;

use crate::{fi_addr_t, fid_ep, iovec};

c_items! {
    /// The argument of `fi_sendmsg` and `fi_recvmsg`.
    struct fi_msg {
        msg_iov: *const iovec,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: fi_addr_t,
        context: *mut c_void,
        data: u64,
    }

    /// Plain messages: `fi_msg(3)`.
    struct fi_ops_msg {
        size: usize,
        recv: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *mut c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
            context: *mut c_void,
        ) -> isize>,
        recvv: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, context: *mut c_void,
        ) -> isize>,
        recvmsg: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, msg: *const fi_msg, flags: u64,
        ) -> isize>,
        send: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
            context: *mut c_void,
        ) -> isize>,
        sendv: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, context: *mut c_void,
        ) -> isize>,
        sendmsg: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, msg: *const fi_msg, flags: u64,
        ) -> isize>,
        inject: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, len: usize, peer: fi_addr_t,
        ) -> isize>,
        senddata: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, data: u64,
            peer: fi_addr_t, context: *mut c_void,
        ) -> isize>,
        injectdata: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, len: usize, data: u64, peer: fi_addr_t,
        ) -> isize>,
    }

    /// The argument of `fi_tsendmsg` and `fi_trecvmsg`.
    struct fi_msg_tagged {
        msg_iov: *const iovec,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: fi_addr_t,
        tag: u64,
        ignore: u64,
        context: *mut c_void,
        data: u64,
    }

    /// Tagged messages: `fi_tagged(3)`.
    struct fi_ops_tagged {
        size: usize,
        recv: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *mut c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
            tag: u64, ignore: u64, context: *mut c_void,
        ) -> isize>,
        recvv: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, tag: u64, ignore: u64, context: *mut c_void,
        ) -> isize>,
        recvmsg: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: u64,
        ) -> isize>,
        send: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
            tag: u64, context: *mut c_void,
        ) -> isize>,
        sendv: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, tag: u64, context: *mut c_void,
        ) -> isize>,
        sendmsg: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: u64,
        ) -> isize>,
        inject: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, len: usize, peer: fi_addr_t, tag: u64,
        ) -> isize>,
        senddata: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, data: u64,
            peer: fi_addr_t, tag: u64, context: *mut c_void,
        ) -> isize>,
        injectdata: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, len: usize, data: u64, peer: fi_addr_t, tag: u64,
        ) -> isize>,
    }
}
