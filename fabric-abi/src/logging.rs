//! Logging, settings, and the provider record that both refer to.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::{fi_context, fi_fabric_attr, fi_info, fid, fid_fabric};

c_items! {
    /// The severity of a log line.
    const c_uint {
        FI_LOG_WARN = 0,
        FI_LOG_TRACE = 1,
        FI_LOG_INFO = 2,
        FI_LOG_DEBUG = 3,
    }

    /// The subsystem that a log line comes from.
    const c_uint {
        FI_LOG_CORE = 0,
        FI_LOG_FABRIC = 1,
        FI_LOG_DOMAIN = 2,
        FI_LOG_EP_CTRL = 3,
        FI_LOG_EP_DATA = 4,
        FI_LOG_AV = 5,
        FI_LOG_CQ = 6,
        FI_LOG_EQ = 7,
        FI_LOG_MR = 8,
        FI_LOG_CNTR = 9,
    }

    /// Tells an imported logger that `FI_LOG_PROV` excludes this provider.
    const u64 {
        FI_LOG_PROV_FILTERED = 1,
    }

    /// The type of a setting.
    const c_uint {
        FI_PARAM_STRING = 0,
        FI_PARAM_INT = 1,
        FI_PARAM_BOOL = 2,
        FI_PARAM_SIZE_T = 3,
    }

    /// A provider's name, version and entry points: `fi_provider(3)`.
    struct fi_provider {
        version: u32,
        fi_version: u32,
        context: fi_context,
        name: *const c_char,
        getinfo: Option<unsafe extern "C" fn(
            version: u32, node: *const c_char, service: *const c_char, flags: u64,
            hints: *const fi_info, out: *mut *mut fi_info,
        ) -> c_int>,
        fabric: Option<unsafe extern "C" fn(
            attr: *mut fi_fabric_attr, out: *mut *mut fid_fabric, context: *mut c_void,
        ) -> c_int>,
        cleanup: Option<unsafe extern "C" fn()>,
    }

    /// A setting, as `fi_getparams` lists it.
    struct fi_param {
        name: *const c_char,
        type_: c_uint,
        help_string: *const c_char,
        value: *const c_char,
    }

    /// An application's logger, which `fi_import_log` installs.
    struct fid_logging {
        fid: fid,
        ops: *mut fi_ops_log,
    }

    /// The calls of an application's logger.
    struct fi_ops_log {
        size: usize,
        enabled: Option<unsafe extern "C" fn(
            provider: *const fi_provider, level: c_uint, subsystem: c_uint, flags: u64,
        ) -> c_int>,
        ready: Option<unsafe extern "C" fn(
            provider: *const fi_provider, level: c_uint, subsystem: c_uint, flags: u64,
            showtime: *mut u64,
        ) -> c_int>,
        log: Option<unsafe extern "C" fn(
            provider: *const fi_provider, level: c_uint, subsystem: c_uint, function: *const c_char,
            line: c_int, text: *const c_char,
        )>,
    }
}
