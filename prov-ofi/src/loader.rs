//! Opening a libfabric. `RTLD_LOCAL` keeps it from capturing anybody else's calls, and [`crate::binding`] sees to its own.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

use fabric_core::{ErrorKind, Fault, Result};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// A shared object that is never unloaded: libfabric leaves threads and signal handlers behind.
pub struct Module {
    handle: NonNull<c_void>,
    pub path: PathBuf,
}

// SAFETY: any thread may give the dynamic linker a handle.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    pub fn open(path: &Path) -> Result<Self> {
        let refuse = |kind, reason| Fault::value(kind, "library", format!("\"{}\"", path.display()), reason);
        // `dlopen` takes an empty name for the program itself.
        if path.as_os_str().is_empty() {
            return Err(refuse(ErrorKind::Invalid, "is empty").accepted("the path of a libfabric.so.1").into());
        }
        // SAFETY: whoever names a library trusts its initialisers, and it is never unloaded.
        let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }.map_err(|error| {
            let fault = refuse(ErrorKind::NotFound, "cannot be loaded").cause(&error);
            // Two libraries share what they need by name, and the first to come has chosen the version.
            match error.to_string().contains("version `") {
                true => fault.remedy(
                    "put its directory first in LD_LIBRARY_PATH, so that it gets the libraries that it was built for",
                ),
                false => fault,
            }
        })?;
        let handle = NonNull::new(library.into_raw()).expect("dlopen has succeeded");
        let mut module = Self { handle, path: path.to_owned() };
        if let Some(file) = module.symbol(c"fi_version").and_then(definer) {
            module.path = file;
        }
        Ok(module)
    }

    pub fn handle(&self) -> NonNull<c_void> {
        self.handle
    }

    /// The default version of a symbol.
    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle stays open, and the name ends in a zero byte.
        NonNull::new(unsafe { libc::dlsym(self.handle.as_ptr(), name.as_ptr()) })
    }

    pub fn versioned_symbol(&self, name: &CStr, version: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle stays open, and both names end in a zero byte.
        NonNull::new(unsafe { libc::dlvsym(self.handle.as_ptr(), name.as_ptr(), version.as_ptr()) })
    }
}

/// The file that holds `address`.
fn definer(address: NonNull<c_void>) -> Option<PathBuf> {
    // SAFETY: `dladdr` takes any address, and on success names a file that is still loaded.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let known = libc::dladdr(address.as_ptr(), &mut found) != 0 && !found.dli_fname.is_null();
        known.then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}
