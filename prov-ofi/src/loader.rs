//! Opening a libfabric in a process that may hold another.
//!
//! Upstream calls its own `fi_getinfo`, `fi_freeinfo` and `fi_log` through the dynamic linker, which
//! prefers a library that is linked or preloaded. `RTLD_DEEPBIND` turns that around, `RTLD_NOW`
//! settles it before any other library can arrive, and `RTLD_LOCAL` keeps this one from capturing
//! anybody else's calls.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

use fabric_core::{ErrorKind, Fault, Result};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// A shared object that is never unloaded: libfabric leaves threads and signal handlers behind.
pub struct Module {
    handle: *mut c_void,
    pub path: PathBuf,
}

pub fn open(path: &Path) -> Result<Module> {
    let refuse = |kind, reason| Fault::value(kind, "library", format!("\"{}\"", path.display()), reason);
    // `dlopen` takes an empty name for the program itself.
    if path.as_os_str().is_empty() {
        return Err(refuse(ErrorKind::Invalid, "is empty").accepted("the path of a libfabric.so.1").into());
    }
    if let Ok(module) = Module::open(path, libc::RTLD_NOLOAD) {
        return Ok(module);
    }
    let rival = global_definer(c"fi_getinfo");
    if let (Some(rival), Some(allocator)) = (&rival, replaced_allocator()) {
        // The library would give to libc's `free` what `strdup` had from the replacement.
        let reason =
            format!("cannot be kept apart from {} while {} replaces malloc", rival.display(), allocator.display());
        return Err(refuse(ErrorKind::Unsupported, &reason).remedy("run without one of the two").into());
    }
    Module::open(path, if rival.is_some() { libc::RTLD_DEEPBIND } else { 0 })
        .map_err(|error| refuse(ErrorKind::NotFound, "cannot be loaded").cause(error).into())
}

impl Module {
    fn open(path: &Path, flags: c_int) -> Result<Self, libloading::Error> {
        // SAFETY: whoever names a library trusts its initialisers, and it is never unloaded.
        let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | flags) }?;
        let mut module = Self { handle: library.into_raw(), path: path.to_owned() };
        if let Some(file) = module.symbol(c"fi_version").and_then(definer) {
            module.path = file;
        }
        Ok(module)
    }

    /// The default version of a symbol.
    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle stays open, and the name ends in a zero byte.
        NonNull::new(unsafe { libc::dlsym(self.handle, name.as_ptr()) })
    }

    pub fn versioned_symbol(&self, name: &CStr, version: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle stays open, and both names end in a zero byte.
        NonNull::new(unsafe { libc::dlvsym(self.handle, name.as_ptr(), version.as_ptr()) })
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

/// The file whose `name` a newly loaded library would bind to.
fn global_definer(name: &CStr) -> Option<PathBuf> {
    // SAFETY: the name ends in a zero byte.
    definer(NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) })?)
}

fn replaced_allocator() -> Option<PathBuf> {
    let libc = global_definer(c"gnu_get_libc_version")?;
    global_definer(c"malloc").filter(|allocator| *allocator != libc)
}
