//! Which library is the site's, and whether it may be used.

use std::cell::Cell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use fabric_core::settings::{KEY, Kind, Setting, parse_boolean};
use fabric_core::{Error, ErrorKind, Fault, Protection, Result, fork};

use super::search_path;
use crate::Library;
use crate::api::Api;

/// Names the library.
pub static SETTING: Setting = Setting::new(
    "FI_RFABRIC_UPSTREAM",
    Kind::Text,
    "The libfabric.so.1, or its directory, whose providers are passed through, or none (default: the one that the program would load without rfabric).",
);

static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();

thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });

/// Whether the user wants no provider passed through.
pub fn is_off() -> bool {
    SETTING.text().is_some_and(|text| text.eq_ignore_ascii_case("none") || parse_boolean(&text) == Some(false))
}

/// The library, if an earlier call has needed it.
pub fn loaded() -> Option<&'static Library> {
    LIBRARY.get()?.as_ref().ok()
}

/// The library, which is loaded on the first call. It is refused to those who ask for protection.
pub fn library(protection: Protection) -> Result<&'static Library> {
    if is_off() {
        let fault = SETTING.refuse(&SETTING.text().unwrap_or_default(), "lets no provider be passed through");
        return Err(of_kind(ErrorKind::NoData, fault).into());
    }
    if protection.with_settings()?.encrypts {
        return Err(unprotected("FI_RFABRIC_ENCRYPT").into());
    }
    if KEY.bytes().is_some() {
        return Err(unprotected(KEY.name).into());
    }
    if IS_INSIDE.get() {
        let fault =
            Fault::new(ErrorKind::NoData, "the other libfabric has called rfabric back, and is not asked again");
        return Err(fault.remedy(format!("set {} to the library that it wraps", SETTING.name)).into());
    }
    let _no_fork = fork::defer();
    LIBRARY.get_or_init(|| inside(load)).as_ref().map_err(Error::clone)
}

/// The fault of asking another libfabric for what only rfabric gives.
pub(super) fn unprotected(wish: &str) -> Fault {
    Fault::new(
        ErrorKind::NoData,
        format!("{wish} asks for protection, which another libfabric's providers do not have"),
    )
    .remedy("use one of rfabric's providers, or do without the protection")
}

/// Runs calls into the library. If it only wraps a `libfabric.so.1`, they come back to rfabric, and must end there.
pub fn inside<T>(work: impl FnOnce() -> T) -> T {
    let was_inside = IS_INSIDE.replace(true);
    let outcome = work();
    IS_INSIDE.set(was_inside);
    outcome
}

pub(super) fn of_kind(kind: ErrorKind, mut fault: Fault) -> Fault {
    fault.kind = kind;
    fault
}

fn load() -> Result<Library> {
    let blame_setting = |mut fault: Fault| {
        let reason = if fault.field.is_some() { fault.reason.clone() } else { format!("fails: {}", fault.reason) };
        let named = SETTING.refuse(&SETTING.text().unwrap_or_default(), &reason);
        (fault.field, fault.rejected, fault.reason) = (named.field, named.rejected, named.reason);
        fault
    };
    let outcome = match SETTING.bytes() {
        Some(path) => load_named(Path::new(OsStr::from_bytes(&path))).map_err(|it| blame_setting(it.into_fault())),
        None => load_found().map_err(Error::into_fault),
    };
    outcome.map_err(|fault| of_kind(ErrorKind::NoData, fault).into())
}

fn load_named(path: &Path) -> Result<Library> {
    let refuse = |reason| SETTING.refuse("", reason).accepted("the path of another libfabric.so.1, or none");
    // SAFETY: it takes any number.
    if unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
        return Err(refuse("would let the caller of a privileged program choose its code").into());
    }
    // The linker would take a bare name for whichever library has it already.
    let path = std::path::absolute(path).map_err(|error| refuse("cannot be found").cause(error))?;
    let file: PathBuf = match path.metadata().map_err(|error| refuse("cannot be found").cause(error))?.is_dir() {
        true => ["", "lib", "lib64"]
            .map(|below| path.join(below).join("libfabric.so.1"))
            .into_iter()
            .find(|file| file.exists())
            .ok_or_else(|| refuse("is a directory with no libfabric.so.1"))?,
        false => path,
    };
    let api = Api::open(&file)?;
    if !api.is_rfabric() {
        return Library::start(api);
    }
    // A symbol is also found in what a library is linked against.
    let identity = |file: &Path| file.metadata().ok().map(|it| (it.dev(), it.ino()));
    let is_client = identity(&file).zip(identity(&api.module.path)).is_some_and(|(named, found)| named != found);
    Err(refuse(if is_client { "is no libfabric, but is linked against one" } else { "is rfabric itself" }).into())
}

fn load_found() -> Result<Library> {
    for file in search_path::candidates() {
        let api = Api::open(&file)?;
        if !api.is_rfabric() {
            return Library::start(api);
        }
    }
    let fault = Fault::new(ErrorKind::NoData, "no other libfabric.so.1 is on the program's search path");
    Err(fault.remedy(format!("set {} to the path of one", SETTING.name)).into())
}
