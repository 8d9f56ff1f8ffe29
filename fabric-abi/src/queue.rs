//! Completion queues, event queues, counters, and ways to wait for them.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::{fi_addr_t, fi_info, fid};

c_items! {
    /// A value of `fi_cq_attr::format`.
    const c_uint {
        FI_CQ_FORMAT_UNSPEC = 0,
        FI_CQ_FORMAT_CONTEXT = 1,
        FI_CQ_FORMAT_MSG = 2,
        FI_CQ_FORMAT_DATA = 3,
        FI_CQ_FORMAT_TAGGED = 4,
    }

    /// The kind of an event that `fi_eq_read` returns.
    const c_uint {
        FI_NOTIFY = 0,
        FI_CONNREQ = 1,
        FI_CONNECTED = 2,
        FI_SHUTDOWN = 3,
        FI_MR_COMPLETE = 4,
        FI_AV_COMPLETE = 5,
        FI_JOIN_COMPLETE = 6,
    }

    /// A completion queue: `fi_cq(3)`.
    struct fid_cq {
        fid: fid,
        ops: *mut fi_ops_cq,
    }

    /// The argument of `fi_cq_open`.
    struct fi_cq_attr {
        size: usize,
        flags: u64,
        format: c_uint,
        wait_obj: c_uint,
        signaling_vector: c_int,
        wait_cond: c_uint,
        wait_set: *mut fid_wait,
    }

    /// A completion in `FI_CQ_FORMAT_CONTEXT`.
    struct fi_cq_entry {
        op_context: *mut c_void,
    }

    /// A completion in `FI_CQ_FORMAT_MSG`.
    struct fi_cq_msg_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
    }

    /// A completion in `FI_CQ_FORMAT_DATA`.
    struct fi_cq_data_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
        buf: *mut c_void,
        data: u64,
    }

    /// A completion in `FI_CQ_FORMAT_TAGGED`.
    struct fi_cq_tagged_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
        buf: *mut c_void,
        data: u64,
        tag: u64,
    }

    /// A failed operation. An older caller's is shorter: see [`crate::cq_err_entry_size`].
    struct fi_cq_err_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
        buf: *mut c_void,
        data: u64,
        tag: u64,
        olen: usize,
        err: c_int,
        prov_errno: c_int,
        err_data: *mut c_void,
        err_data_size: usize,
        src_addr: fi_addr_t,
    }

    /// The calls of a completion queue.
    struct fi_ops_cq {
        size: usize,
        read: Option<unsafe extern "C" fn(
            cq: *mut fid_cq, buf: *mut c_void, count: usize,
        ) -> isize>,
        readfrom: Option<unsafe extern "C" fn(
            cq: *mut fid_cq, buf: *mut c_void, count: usize, sources: *mut fi_addr_t,
        ) -> isize>,
        readerr: Option<unsafe extern "C" fn(
            cq: *mut fid_cq, entry: *mut fi_cq_err_entry, flags: u64,
        ) -> isize>,
        sread: Option<unsafe extern "C" fn(
            cq: *mut fid_cq, buf: *mut c_void, count: usize, cond: *const c_void, timeout: c_int,
        ) -> isize>,
        sreadfrom: Option<unsafe extern "C" fn(
            cq: *mut fid_cq, buf: *mut c_void, count: usize, sources: *mut fi_addr_t,
            cond: *const c_void, timeout: c_int,
        ) -> isize>,
        signal: Option<unsafe extern "C" fn(cq: *mut fid_cq) -> c_int>,
        strerror: Option<unsafe extern "C" fn(
            cq: *mut fid_cq, prov_errno: c_int, err_data: *const c_void, buf: *mut c_char,
            len: usize,
        ) -> *const c_char>,
        export_xpu: Option<unsafe extern "C" fn(cq: *mut fid_cq, flags: u64, out: *mut crate::fid_xpu_cq) -> c_int>,
    }

    /// An event queue: `fi_eq(3)`.
    struct fid_eq {
        fid: fid,
        ops: *mut fi_ops_eq,
    }

    /// The argument of `fi_eq_open`.
    struct fi_eq_attr {
        size: usize,
        flags: u64,
        wait_obj: c_uint,
        signaling_vector: c_int,
        wait_set: *mut fid_wait,
    }

    /// An event that does not concern a connection.
    struct fi_eq_entry {
        fid: *mut fid,
        context: *mut c_void,
        data: u64,
    }

    /// An event of a connection. The peer's private data follows it.
    struct fi_eq_cm_entry {
        fid: *mut fid,
        info: *mut fi_info,
        data: [u8; 0],
    }

    /// A failure reported on an event queue.
    struct fi_eq_err_entry {
        fid: *mut fid,
        context: *mut c_void,
        data: u64,
        err: c_int,
        prov_errno: c_int,
        err_data: *mut c_void,
        err_data_size: usize,
    }

    /// The calls of an event queue.
    struct fi_ops_eq {
        size: usize,
        read: Option<unsafe extern "C" fn(
            eq: *mut fid_eq, event: *mut u32, buf: *mut c_void, len: usize, flags: u64,
        ) -> isize>,
        readerr: Option<unsafe extern "C" fn(
            eq: *mut fid_eq, entry: *mut fi_eq_err_entry, flags: u64,
        ) -> isize>,
        write: Option<unsafe extern "C" fn(
            eq: *mut fid_eq, event: u32, buf: *const c_void, len: usize, flags: u64,
        ) -> isize>,
        sread: Option<unsafe extern "C" fn(
            eq: *mut fid_eq, event: *mut u32, buf: *mut c_void, len: usize, timeout: c_int,
            flags: u64,
        ) -> isize>,
        strerror: Option<unsafe extern "C" fn(
            eq: *mut fid_eq, prov_errno: c_int, err_data: *const c_void, buf: *mut c_char,
            len: usize,
        ) -> *const c_char>,
    }

    /// A counter: `fi_cntr(3)`.
    struct fid_cntr {
        fid: fid,
        ops: *mut fi_ops_cntr,
    }

    /// The argument of `fi_cntr_open`.
    struct fi_cntr_attr {
        events: c_uint,
        wait_obj: c_uint,
        wait_set: *mut fid_wait,
        flags: u64,
    }

    /// The calls of a counter.
    struct fi_ops_cntr {
        size: usize,
        read: Option<unsafe extern "C" fn(cntr: *mut fid_cntr) -> u64>,
        readerr: Option<unsafe extern "C" fn(cntr: *mut fid_cntr) -> u64>,
        add: Option<unsafe extern "C" fn(cntr: *mut fid_cntr, value: u64) -> c_int>,
        set: Option<unsafe extern "C" fn(cntr: *mut fid_cntr, value: u64) -> c_int>,
        wait: Option<unsafe extern "C" fn(
            cntr: *mut fid_cntr, threshold: u64, timeout: c_int,
        ) -> c_int>,
        adderr: Option<unsafe extern "C" fn(cntr: *mut fid_cntr, value: u64) -> c_int>,
        seterr: Option<unsafe extern "C" fn(cntr: *mut fid_cntr, value: u64) -> c_int>,
        export_xpu: Option<unsafe extern "C" fn(cntr: *mut fid_cntr, flags: u64, out: *mut crate::fid_xpu_cntr) -> c_int>,
    }

    /// A wait set: `fi_poll(3)`.
    struct fid_wait {
        fid: fid,
        ops: *mut fi_ops_wait,
    }

    /// The argument of `fi_wait_open`.
    struct fi_wait_attr {
        wait_obj: c_uint,
        flags: u64,
    }

    /// The call of a wait set.
    struct fi_ops_wait {
        size: usize,
        wait: Option<unsafe extern "C" fn(set: *mut fid_wait, timeout: c_int) -> c_int>,
    }

    /// What `FI_GETWAIT` yields for `FI_WAIT_MUTEX_COND`.
    struct fi_mutex_cond {
        mutex: *mut libc::pthread_mutex_t,
        cond: *mut libc::pthread_cond_t,
    }

    /// What `FI_GETWAIT` yields for `FI_WAIT_POLLFD`.
    struct fi_wait_pollfd {
        change_index: u64,
        nfds: usize,
        fd: *mut libc::pollfd,
    }

    /// A poll set: `fi_poll(3)`.
    struct fid_poll {
        fid: fid,
        ops: *mut fi_ops_poll,
    }

    /// The argument of `fi_poll_open`.
    struct fi_poll_attr {
        flags: u64,
    }

    /// The calls of a poll set.
    struct fi_ops_poll {
        size: usize,
        poll: Option<unsafe extern "C" fn(
            set: *mut fid_poll, contexts: *mut *mut c_void, count: c_int,
        ) -> c_int>,
        poll_add: Option<unsafe extern "C" fn(
            set: *mut fid_poll, member: *mut fid, flags: u64,
        ) -> c_int>,
        poll_del: Option<unsafe extern "C" fn(
            set: *mut fid_poll, member: *mut fid, flags: u64,
        ) -> c_int>,
    }
}
