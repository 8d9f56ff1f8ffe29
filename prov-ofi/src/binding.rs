//! Making a libfabric and its plug-ins call each other, in a process that holds another.
//!
//! They call `fi_getinfo`, `fi_fabric`, `fi_log` and the rest through the dynamic linker, which prefers a library that
//! is linked or preloaded. So their imports of those functions are bound again. `RTLD_DEEPBIND` would not reach the
//! plug-ins, and would also bypass a replaced `malloc`.

use std::ffi::{CStr, CString, c_char, c_void};
use std::io;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

use fabric_abi::{Abi, fi_info, info};
use fabric_core::settings::PROVIDER;
use fabric_core::{Fault, Result};

use crate::api::Api;
use crate::image::{Image, Import};
use crate::upstream::without_prefix;

/// The library that is starting, or that started last.
static STARTING: AtomicPtr<Api> = AtomicPtr::new(null_mut());

/// Binds the library, and each plug-in that it loads during `start`, its first call.
///
/// # Safety
///
/// No other thread is in this function.
pub unsafe fn bind<T>(api: &'static Api, start: impl FnOnce() -> Result<T>) -> Result<T> {
    let failed = |error| Fault::system(format!("cannot make {api} call its own functions"), error);
    // SAFETY: the library is never unloaded.
    let Some(image) = (unsafe { Image::of(api.module.handle()) }) else { return start() };
    STARTING.store(std::ptr::from_ref(api).cast_mut(), SeqCst);
    let mut watched = Vec::new();
    for import in image.imports() {
        // SAFETY: each is bound to the library's own definition, or to a function that does the same.
        unsafe {
            match (import.name.to_bytes(), import.own) {
                (b"dlsym", None) => watched.push((import.bind(dlsym as *const () as usize).map_err(failed)?, import)),
                (b"getenv", None) => watched.push((import.bind(getenv as *const () as usize).map_err(failed)?, import)),
                (name, Some(own)) if name.starts_with(b"fi_") => {
                    import.bind(widened(api, &import, own).unwrap_or(own)).map_err(failed)?;
                }
                _ => {}
            }
        }
    }
    let outcome = start();
    for (former, import) in watched {
        // SAFETY: it gets back what it had.
        unsafe { import.bind(former) }.map_err(failed)?;
    }
    outcome
}

/// Binds a plug-in to its library. It fails if the plug-in needs a symbol version that the library lacks.
///
/// # Safety
///
/// The plug-in has just been opened, by the thread that is in [`bind`].
unsafe fn bind_plug_in(api: &Api, handle: NonNull<c_void>) -> io::Result<()> {
    // SAFETY: the caller vouches for the handle.
    let image = unsafe { Image::of(handle) }.ok_or(io::ErrorKind::NotFound)?;
    for import in image.imports().filter(|import| import.own.is_none() && import.name.to_bytes().starts_with(b"fi_")) {
        let function = match import.version() {
            Some(version) if !version.to_bytes().starts_with(b"FABRIC_") => None,
            Some(version) => Some(api.module.versioned_symbol(import.name, version).ok_or(io::ErrorKind::Unsupported)?),
            None => api.module.symbol(import.name),
        };
        if let Some(function) = function.map(|function| function.as_ptr().expose_provenance()) {
            // SAFETY: it is the function that the plug-in would get with no other libfabric in the process.
            unsafe { import.bind(widened(api, &import, function).unwrap_or(function)) }?;
        }
    }
    Ok(())
}

/// What stands in for the library's `fi_dupinfo`, from which all of its `fi_info` come.
///
/// A program gets one in each `FI_CONNREQ` event, where no call of rfabric's is there to widen it. So all have the
/// full size from the start.
fn widened(api: &Api, import: &Import<'_>, function: usize) -> Option<usize> {
    unsafe extern "C" fn duplicate<const MINOR: u8>(original: *const fi_info) -> *mut fi_info {
        // SAFETY: its callers were built for this ABI.
        unsafe { info::duplicate(original, Abi::of_symbol_version(MINOR)) }
    }
    if import.name != c"fi_dupinfo" {
        return None;
    }
    // A plug-in may be older than its library.
    let version = import.version().or((function == api.dupinfo as usize).then_some(api.symbol_version))?;
    let stand_in = match version.to_bytes() {
        b"FABRIC_1.3" => duplicate::<3>,
        b"FABRIC_1.7" => duplicate::<7>,
        b"FABRIC_1.8" => duplicate::<8>,
        b"FABRIC_1.9" => duplicate::<9>,
        _ => return None,
    };
    Some(stand_in as usize)
}

/// The library looks up a plug-in's entry point before any of its code has run.
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: `bind` has stored a library, which lasts. The arguments are those of `dlsym`.
    unsafe {
        let api = &*STARTING.load(SeqCst);
        // These two depend on who calls.
        let among_its_own = || libc::dlsym(api.module.handle().as_ptr(), name);
        match NonNull::new(handle) {
            None => NonNull::new(libc::dlsym(libc::RTLD_DEFAULT, name)).map_or_else(among_its_own, NonNull::as_ptr),
            Some(_) if handle == libc::RTLD_NEXT => among_its_own(),
            Some(plug_in) if CStr::from_ptr(name) == c"fi_prov_ini" && bind_plug_in(api, plug_in).is_err() => {
                null_mut()
            }
            Some(_) => libc::dlsym(handle, name),
        }
    }
}

/// The library reads `FI_PROVIDER` once, and knows neither rfabric's prefix nor spaces around a name.
unsafe extern "C" fn getenv(name: *const c_char) -> *mut c_char {
    // SAFETY: the argument is that of `getenv`.
    if unsafe { CStr::from_ptr(name) }.to_bytes() != PROVIDER.name.as_bytes() {
        // SAFETY: as above.
        return unsafe { libc::getenv(name) };
    }
    let Some(filter) = PROVIDER.filter() else { return null_mut() };
    let names = Vec::from_iter(filter.names().iter().map(|name| without_prefix(name))).join(",");
    // The library may keep the pointer.
    CString::new(if filter.excludes() { format!("^{names}") } else { names }).map_or(null_mut(), CString::into_raw)
}
