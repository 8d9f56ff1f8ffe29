//! Collective operations and the sets of peers that take part.

use std::ffi::{c_int, c_uint, c_void};

use crate::{fi_addr_t, fi_atomic_attr, fi_ioc, fid, fid_ep};

c_items! {
    /// A set of an address vector's peers: `fi_av_set(3)`.
    struct fid_av_set {
        fid: fid,
        ops: *mut fi_ops_av_set,
    }

    /// The argument of `fi_av_set`.
    struct fi_av_set_attr {
        count: usize,
        start_addr: fi_addr_t,
        end_addr: fi_addr_t,
        stride: u64,
        comm_key_size: usize,
        comm_key: *mut u8,
        flags: u64,
    }

    /// The calls of a set of peers.
    struct fi_ops_av_set {
        size: usize,
        set_union: Option<unsafe extern "C" fn(
            set: *mut fid_av_set, other: *const fid_av_set,
        ) -> c_int>,
        intersect: Option<unsafe extern "C" fn(
            set: *mut fid_av_set, other: *const fid_av_set,
        ) -> c_int>,
        diff: Option<unsafe extern "C" fn(set: *mut fid_av_set, other: *const fid_av_set) -> c_int>,
        insert: Option<unsafe extern "C" fn(set: *mut fid_av_set, peer: fi_addr_t) -> c_int>,
        remove: Option<unsafe extern "C" fn(set: *mut fid_av_set, peer: fi_addr_t) -> c_int>,
        addr: Option<unsafe extern "C" fn(set: *mut fid_av_set, out: *mut fi_addr_t) -> c_int>,
    }

    /// The question and answer of `fi_query_collective`.
    struct fi_collective_attr {
        op: c_uint,
        datatype: c_uint,
        datatype_attr: fi_atomic_attr,
        max_members: usize,
        mode: u64,
    }

    /// The address that `fi_join_collective` passes to `join`.
    struct fi_collective_addr {
        set: *const fid_av_set,
        coll_addr: fi_addr_t,
    }

    /// Any collective operation, as one argument.
    struct fi_msg_collective {
        msg_iov: *const fi_ioc,
        desc: *mut *mut c_void,
        iov_count: usize,
        coll_addr: fi_addr_t,
        root_addr: fi_addr_t,
        coll: c_uint,
        datatype: c_uint,
        op: c_uint,
        context: *mut c_void,
    }

    /// Collective operations: `fi_collective(3)`.
    struct fi_ops_collective {
        size: usize,
        barrier: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, group: fi_addr_t, context: *mut c_void,
        ) -> isize>,
        broadcast: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *mut c_void, count: usize, desc: *mut c_void, group: fi_addr_t,
            root: fi_addr_t, datatype: c_uint, flags: u64, context: *mut c_void,
        ) -> isize>,
        alltoall: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t, datatype: c_uint,
            flags: u64, context: *mut c_void,
        ) -> isize>,
        allreduce: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t, datatype: c_uint,
            op: c_uint, flags: u64, context: *mut c_void,
        ) -> isize>,
        allgather: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t, datatype: c_uint,
            flags: u64, context: *mut c_void,
        ) -> isize>,
        reduce_scatter: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t, datatype: c_uint,
            op: c_uint, flags: u64, context: *mut c_void,
        ) -> isize>,
        reduce: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t, root: fi_addr_t,
            datatype: c_uint, op: c_uint, flags: u64, context: *mut c_void,
        ) -> isize>,
        scatter: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t, root: fi_addr_t,
            datatype: c_uint, flags: u64, context: *mut c_void,
        ) -> isize>,
        gather: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t, root: fi_addr_t,
            datatype: c_uint, flags: u64, context: *mut c_void,
        ) -> isize>,
        msg: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, msg: *const fi_msg_collective, results: *mut fi_ioc,
            result_desc: *mut *mut c_void, result_count: usize, flags: u64,
        ) -> isize>,
        barrier2: Option<unsafe extern "C" fn(
            ep: *mut fid_ep, group: fi_addr_t, flags: u64, context: *mut c_void,
        ) -> isize>,
    }
}
