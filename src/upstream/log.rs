//! Giving the site's libfabric the log functions that the program has imported into rfabric.

use std::ptr::null_mut;

use fabric_abi::{FI_CLASS_LOG, fi_ops_log, fid, fid_logging};
use fabric_core::fork::Mutex;
use rfabric::upstream::{Library, loaded};

struct Import {
    functions: fi_ops_log,
    /// What the library has been given, and its call that ends the import.
    object: fid_logging,
}

// SAFETY: the pointers are to functions, to the library's static table and into the box itself.
unsafe impl Send for Import {}

static IMPORT: Mutex<Option<Box<Import>>> = Mutex::new(None);

/// Starts an import, or with `None` ends it.
pub(crate) fn import(functions: Option<fi_ops_log>) {
    let fid = fid { fclass: FI_CLASS_LOG, ..fid::default() };
    let new = functions.map(|functions| Box::new(Import { functions, object: fid_logging { fid, ops: null_mut() } }));
    if let Some(mut former) = std::mem::replace(&mut *IMPORT.lock(), new) {
        // SAFETY: the table is null, or the one that the library has put there.
        unsafe { close(&raw mut former.object.fid) };
    }
    if let Some(library) = loaded() {
        share(library);
    }
}

/// Gives the library the import, unless it has it already.
pub(super) fn share(library: &Library) {
    let (mut import, api) = (IMPORT.lock(), library.api());
    let (Some(import), Some(open)) = (import.as_mut().filter(|it| it.object.ops.is_null()), api.open) else { return };
    let mut log = null_mut();
    import.object.ops = &raw mut import.functions;
    // SAFETY: these are the calls of `fi_import_log`, and the box lasts until the import is closed.
    unsafe {
        if open(api.version.0, c"logging".as_ptr(), null_mut(), 0, 0, &mut log, null_mut()) == 0 {
            if let Some(bind) = (*(*log).ops).bind {
                bind(log, &raw mut import.object.fid, 0);
            }
            close(log);
        }
    }
}

/// # Safety
///
/// `object` is open, or has no table.
unsafe fn close(object: *mut fid) {
    // SAFETY: the caller vouches for it.
    unsafe {
        if let Some(close) = (*object).ops.as_ref().and_then(|ops| ops.close) {
            close(object);
        }
    }
}
