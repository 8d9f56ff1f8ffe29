//! Loading the library on first use.

use std::ffi::c_void;

use fabric_core::{ErrorKind, Fault, Result};
use once_cell::sync::OnceCell;

use super::VerbsTable;

impl VerbsTable {
    /// The system's libibverbs, or why it cannot be had.
    pub fn system() -> Result<&'static Self> {
        static TABLE: OnceCell<VerbsTable> = OnceCell::new();
        // SAFETY: `load` finds functions by name, in a library that it never unloads.
        TABLE.get_or_try_init(|| load("libibverbs.so.1", "libibverbs1", |find| unsafe { Self::resolve(find) }))
    }
}

fn load<T>(
    file: &str,
    package: &str,
    resolve: impl FnOnce(&dyn Fn(&str) -> Option<*mut c_void>) -> Result<T, &'static str>,
) -> Result<T> {
    // SAFETY: rdma-core's initialisers have no precondition.
    let library = unsafe { libloading::Library::new(file) }.map_err(|error| {
        let fault = Fault::new(ErrorKind::NoData, format!("{file} cannot be loaded")).cause(error);
        fault.remedy(format!("install rdma-core (on Debian, {package})"))
    })?;
    let library = std::mem::ManuallyDrop::new(library);
    // SAFETY: the symbol is only taken as an address.
    let find = |name: &str| unsafe { library.get::<*mut c_void>(name.as_bytes()) }.ok().map(|symbol| *symbol);
    resolve(&find).map_err(|missing| {
        Fault::new(ErrorKind::NoData, format!("{file} lacks {missing}")).remedy("install rdma-core 32 or later").into()
    })
}
