//! Address vectors.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::{fi_av_set_attr, fid, fid_av_set};

/// A peer, as an address vector names it.
pub type fi_addr_t = u64;

c_items! {
    /// An address vector: `fi_av(3)`.
    struct fid_av {
        fid: fid,
        ops: *mut fi_ops_av,
    }

    /// The argument of `fi_av_open`.
    struct fi_av_attr {
        type_: c_uint,
        rx_ctx_bits: c_int,
        count: usize,
        ep_per_node: usize,
        name: *const c_char,
        map_addr: *mut c_void,
        flags: u64,
    }

    /// The calls of an address vector.
    struct fi_ops_av {
        size: usize,
        insert: Option<unsafe extern "C" fn(
            av: *mut fid_av, addr: *const c_void, count: usize, out: *mut fi_addr_t, flags: u64,
            context: *mut c_void,
        ) -> c_int>,
        insertsvc: Option<unsafe extern "C" fn(
            av: *mut fid_av, node: *const c_char, service: *const c_char, out: *mut fi_addr_t,
            flags: u64, context: *mut c_void,
        ) -> c_int>,
        insertsym: Option<unsafe extern "C" fn(
            av: *mut fid_av, node: *const c_char, nodes: usize, service: *const c_char,
            services: usize, out: *mut fi_addr_t, flags: u64, context: *mut c_void,
        ) -> c_int>,
        remove: Option<unsafe extern "C" fn(
            av: *mut fid_av, peers: *mut fi_addr_t, count: usize, flags: u64,
        ) -> c_int>,
        lookup: Option<unsafe extern "C" fn(
            av: *mut fid_av, peer: fi_addr_t, addr: *mut c_void, len: *mut usize,
        ) -> c_int>,
        straddr: Option<unsafe extern "C" fn(
            av: *mut fid_av, addr: *const c_void, buf: *mut c_char, len: *mut usize,
        ) -> *const c_char>,
        av_set: Option<unsafe extern "C" fn(
            av: *mut fid_av, attr: *mut fi_av_set_attr, out: *mut *mut fid_av_set,
            context: *mut c_void,
        ) -> c_int>,
        insert_auth_key: Option<unsafe extern "C" fn(
            av: *mut fid_av, key: *const c_void, len: usize, out: *mut fi_addr_t, flags: u64,
        ) -> c_int>,
        lookup_auth_key: Option<unsafe extern "C" fn(
            av: *mut fid_av, peer: fi_addr_t, key: *mut c_void, len: *mut usize,
        ) -> c_int>,
        set_user_id: Option<unsafe extern "C" fn(
            av: *mut fid_av, peer: fi_addr_t, user_id: fi_addr_t, flags: u64,
        ) -> c_int>,
        lookup2: Option<unsafe extern "C" fn(
            av: *mut fid_av, fi_addr: fi_addr_t, buf: *mut c_void, len: *mut usize, flags: u64,
            xpu: *mut crate::fid_xpu_ctx,
        ) -> c_int>,
    }
}
