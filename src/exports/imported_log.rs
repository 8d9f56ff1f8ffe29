//! `fi_open("logging")`: a program's own functions take the library's log.

use std::ffi::{c_int, c_uint, c_void};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use fabric_abi::{FI_CLASS_LOG, FI_LOG_PROV_FILTERED, fi_ops, fi_ops_log, fi_provider, fid, fid_logging};
use fabric_core::log::{self, Level, Logger, Subsystem};
use fabric_core::{ErrorKind, Fault, Result, Version};

use crate::arguments::{self, c_string, no_flags};
use crate::boundary::call;
use crate::handle::{Handle, Object, wrong_class};

static IS_IMPORTED: AtomicBool = AtomicBool::new(false);

/// What `fi_open` gives, for the program to bind its functions to.
struct Logging;

impl fmt::Display for Logging {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("core logging")
    }
}

impl Object for Logging {
    type Public = fid;
    const CLASS: usize = FI_CLASS_LOG;
    const NAME: &'static str = "the log";

    fn check_close(&self) -> Result<()> {
        Ok(())
    }

    unsafe fn bind(&self, other: *mut fid, flags: u64) -> Result<()> {
        no_flags(flags)?;
        // SAFETY: an object of this class is a program's `fid_logging`, which it lets the library close.
        unsafe {
            if (*other).fclass != FI_CLASS_LOG || std::ptr::eq(other, Handle::fid_of(self)) {
                return Err(wrong_class("fid", other, "the program's struct fid_logging"));
            }
            let functions = arguments::present("ops", (*other.cast::<fid_logging>()).ops)?;
            arguments::check_room("ops.size", (*functions).size, size_of::<fi_ops_log>())?;
            check_is_free(IS_IMPORTED.swap(true, SeqCst))?;
            (*other).ops = (&raw const IMPORT_OPS).cast_mut();
            log::set_logger(Some(Arc::new(Import(*functions))));
            crate::upstream::import_log(Some(*functions));
        }
        Ok(())
    }
}

pub(super) fn open(context: *mut c_void) -> Result<*mut fid> {
    check_is_free(IS_IMPORTED.load(SeqCst)).map(|()| Handle::publish(Logging, context, |fid| fid))
}

fn check_is_free(is_imported: bool) -> Result<()> {
    let fault = || Fault::new(ErrorKind::Already, "the log has been imported").remedy("close that import first");
    if is_imported { Err(fault().into()) } else { Ok(()) }
}

static IMPORT_OPS: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close: Some(close_import),
    bind: absent!(call, "fi_bind", "way to bind anything to an imported log", A B C),
    control: absent!(probe, "fi_control", "commands for an imported log", A B C),
    ops_open: absent!(probe, "fi_open_ops", "interfaces for an imported log", A B C D E),
    tostr: absent!(probe, "fi_tostr", "text for an imported log", A B C),
    ops_set: absent!(probe, "fi_set_ops", "operations that can be replaced", A B C D E),
};

extern "C" fn close_import(_this: *mut fid) -> c_int {
    call("fi_close", || {
        log::set_logger(None);
        crate::upstream::import_log(None);
        IS_IMPORTED.store(false, SeqCst);
        Ok(0)
    })
}

struct Import(fi_ops_log);

/// Runs `call` with the record of the provider that has this name.
fn with_provider<R>(name: &str, call: impl FnOnce(&fi_provider) -> R) -> R {
    let (name, version) = (c_string(name), Version::CURRENT.0);
    call(&fi_provider { version, fi_version: version, name: name.as_ptr(), ..fi_provider::default() })
}

// SAFETY: it only calls the application's log functions, which may not call libfabric either.
unsafe impl Logger for Import {
    fn enabled(&self, provider: &str, level: Level, subsystem: Subsystem) -> Option<bool> {
        let (enabled, flags) = (self.0.enabled?, if log::admits_provider(provider) { 0 } else { FI_LOG_PROV_FILTERED });
        // SAFETY: the program's functions last until it closes the import.
        Some(
            with_provider(provider, |provider| unsafe {
                enabled(provider, level as c_uint, subsystem as c_uint, flags)
            }) != 0,
        )
    }

    fn write(&self, provider: &str, level: Level, subsystem: Subsystem, line: &str) -> bool {
        let (Some(write), line) = (self.0.log, c_string(format_args!("{line}\n"))) else { return false };
        // SAFETY: as above, and the strings last for the call.
        with_provider(provider, |provider| unsafe {
            write(provider, level as c_uint, subsystem as c_uint, c"rfabric".as_ptr(), 0, line.as_ptr());
        });
        true
    }
}
