//! Memory registration.

use std::ffi::{c_int, c_uint, c_void};

use crate::{fi_addr_t, fid, fid_av, iovec};

c_items! {
    /// The value of `fi_mr_attr::iface` for host memory.
    const c_uint {
        FI_HMEM_SYSTEM = 0,
    }

    /// A registered region: `fi_mr(3)`.
    struct fid_mr {
        fid: fid,
        mem_desc: *mut c_void,
        key: u64,
    }

    /// The argument of `fi_mr_regattr`. `mr_iov` is also `dmabuf`.
    struct fi_mr_attr {
        mr_iov: *const iovec,
        iov_count: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        context: *mut c_void,
        auth_key_size: usize,
        auth_key: *mut u8,
        iface: c_uint,
        device: u64,
        hmem_data: *mut c_void,
        page_size: usize,
        base_mr: *const fid_mr,
        sub_mr_cnt: usize,
    }

    /// A range of a DMA buffer, registered with `FI_MR_DMABUF`.
    struct fi_mr_dmabuf {
        fd: c_int,
        offset: u64,
        len: usize,
        base_addr: *mut c_void,
    }

    /// An authorization key that an address vector holds.
    struct fi_mr_auth_key {
        av: *mut fid_av,
        src_addr: fi_addr_t,
    }

    /// The argument of `FI_REFRESH`.
    struct fi_mr_modify {
        flags: u64,
        attr: fi_mr_attr,
    }

    /// The argument of `FI_GET_RAW_MR`.
    struct fi_mr_raw_attr {
        flags: u64,
        base_addr: *mut u64,
        raw_key: *mut u8,
        key_size: *mut usize,
    }

    /// The argument of `FI_MAP_RAW_MR`.
    struct fi_mr_map_raw {
        flags: u64,
        base_addr: u64,
        raw_key: *mut u8,
        key_size: usize,
        key: *mut u64,
    }

    /// A domain's calls that register memory.
    struct fi_ops_mr {
        size: usize,
        reg: Option<unsafe extern "C" fn(
            domain: *mut fid, buf: *const c_void, len: usize, access: u64, offset: u64,
            requested_key: u64, flags: u64, out: *mut *mut fid_mr, context: *mut c_void,
        ) -> c_int>,
        regv: Option<unsafe extern "C" fn(
            domain: *mut fid, iov: *const iovec, count: usize, access: u64, offset: u64,
            requested_key: u64, flags: u64, out: *mut *mut fid_mr, context: *mut c_void,
        ) -> c_int>,
        regattr: Option<unsafe extern "C" fn(
            domain: *mut fid, attr: *const fi_mr_attr, flags: u64, out: *mut *mut fid_mr,
        ) -> c_int>,
    }

    /// An application's own copies to and from device memory: `fi_domain(3)`.
    struct fi_hmem_override_ops {
        size: usize,
        copy_from_hmem_iov: Option<unsafe extern "C" fn(
            dest: *mut c_void, len: usize, iface: c_uint, device: u64, iov: *const iovec,
            count: usize, offset: u64,
        ) -> isize>,
        copy_to_hmem_iov: Option<unsafe extern "C" fn(
            iface: c_uint, device: u64, iov: *const iovec, count: usize, offset: u64,
            src: *const c_void, len: usize,
        ) -> isize>,
    }

    /// An application's watch over its own mappings, lent to the registration cache: `fi_mr(3)`.
    struct fid_mem_monitor {
        fid: fid,
        export_ops: *mut fi_ops_mem_monitor,
        import_ops: *mut fi_ops_mem_notify,
    }

    /// What the cache asks of an application's monitor.
    struct fi_ops_mem_monitor {
        size: usize,
        start: Option<unsafe extern "C" fn(monitor: *mut fid_mem_monitor) -> c_int>,
        stop: Option<unsafe extern "C" fn(monitor: *mut fid_mem_monitor)>,
        subscribe: Option<unsafe extern "C" fn(
            monitor: *mut fid_mem_monitor, addr: *const c_void, len: usize,
        ) -> c_int>,
        unsubscribe: Option<unsafe extern "C" fn(
            monitor: *mut fid_mem_monitor, addr: *const c_void, len: usize,
        )>,
        valid: Option<unsafe extern "C" fn(
            monitor: *mut fid_mem_monitor, addr: *const c_void, len: usize,
        ) -> bool>,
    }

    /// How an application's monitor tells the cache that a mapping has changed.
    struct fi_ops_mem_notify {
        size: usize,
        notify: Option<unsafe extern "C" fn(
            monitor: *mut fid_mem_monitor, addr: *const c_void, len: usize,
        )>,
    }
}
