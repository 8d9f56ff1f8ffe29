//! The logging calls, for programs that log through the library.

use std::ffi::{c_char, c_int, c_uint};
use std::time::{SystemTime, UNIX_EPOCH};

use fabric_abi::fi_provider;
use fabric_core::Printable;
use fabric_core::log::{self, Level, Subsystem};

use crate::arguments::lossy;
use crate::boundary::probe;

/// The least time between two lines from one place that logs sparsely.
const SPARSE_INTERVAL_MS: u64 = 2000;

/// # Safety
///
/// `provider` is null or valid.
pub(super) unsafe fn name_of(provider: *const fi_provider) -> Option<String> {
    // SAFETY: the caller vouches for it.
    unsafe { lossy(provider.as_ref()?.name) }
}

/// The line's provider, level and subsystem, if it would be printed.
unsafe fn admitted(
    provider: *const fi_provider,
    level: c_uint,
    subsystem: c_uint,
) -> Option<(String, Level, Subsystem)> {
    // SAFETY: the callers get it from C as null or valid.
    let name = unsafe { name_of(provider) }.unwrap_or_else(|| "core".to_owned());
    let (level, subsystem) = (Level::NAMED.get(level as usize)?.1, Subsystem::NAMED.get(subsystem as usize)?.1);
    log::enabled(&name, level, subsystem).then_some((name, level, subsystem))
}

pub(super) unsafe extern "C" fn enabled(provider: *const fi_provider, level: c_uint, subsystem: c_uint) -> c_int {
    // SAFETY: the provider is null or valid.
    probe("fi_log_enabled", || Ok(unsafe { admitted(provider, level, subsystem) }.is_some().into()))
}

pub(super) unsafe extern "C" fn ready(
    provider: *const fi_provider,
    level: c_uint,
    subsystem: c_uint,
    next: *mut u64,
) -> c_int {
    // SAFETY: each pointer is null or valid.
    probe("fi_log_ready", || unsafe {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
        let due = next.as_mut().filter(|next| now >= **next && admitted(provider, level, subsystem).is_some());
        Ok(due.map(|next| *next = now + SPARSE_INTERVAL_MS).is_some().into())
    })
}

pub(super) unsafe extern "C" fn log(
    provider: *const fi_provider,
    level: c_uint,
    subsystem: c_uint,
    function: *const c_char,
    line: c_int,
    text: *const c_char,
) {
    // SAFETY: each pointer is null or valid.
    let _: c_int = probe("fi_log", || unsafe {
        if let Some((provider, level, subsystem)) = admitted(provider, level, subsystem) {
            let line = format!("{}():{line}: {}", lossy(function).unwrap_or_default(), lossy(text).unwrap_or_default());
            log::write(&Printable(&provider).to_string(), level, subsystem, Printable(line.trim_end()));
        }
        Ok(0)
    });
}
