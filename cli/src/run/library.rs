//! Finding our library, and naming it so that the dynamic linker takes it.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::Result;

/// Where it lies from the command's directory: in a build, and once installed.
const PLACES: [&str; 2] = ["libfabric.so", "../lib/rfabric/libfabric.so.1"];

/// The value of `LD_PRELOAD` that adds the library, which is `given` or else ours, to what is there.
pub fn preload(given: Option<&Path>) -> Result<OsString> {
    let library = match given {
        Some(path) => path.canonicalize().map_err(|error| format!("--library {}: {error}", path.display()))?,
        None => find()?,
    };
    // The linker would only warn, and run the program on another libfabric.
    let mut magic = [0; 4];
    let read = std::fs::File::open(&library).and_then(|mut file| file.read_exact(&mut magic));
    if read.is_err() || magic != *b"\x7fELF" {
        return Err(format!("{} is no shared library that can be read", library.display()).into());
    }
    let library = if has_separator(&library) { link_to(&library)? } else { library };
    // A sanitizer's runtime must stay first.
    let mut kept = preloaded();
    kept.retain(|path| !is_libfabric(path));
    Ok(Vec::from_iter(kept.iter().chain([&library]).map(|path| path.as_os_str())).join(":".as_ref()))
}

/// Another libfabric that [`preload`] leaves out, and so the one that the program would have had.
pub fn displaced() -> Option<PathBuf> {
    preloaded().into_iter().find(|path| is_libfabric(path) && path.is_absolute() && path.exists() && !is_rfabric(path))
}

pub fn is_rfabric(library: &Path) -> bool {
    contains(library, "rfabric_last_error")
}

pub fn contains(file: &Path, text: &str) -> bool {
    std::fs::read(file).is_ok_and(|bytes| bytes.windows(text.len()).any(|window| window == text.as_bytes()))
}

fn preloaded() -> Vec<PathBuf> {
    let preload = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let names = preload.as_bytes().split(|byte| b" :".contains(byte)).filter(|name| !name.is_empty());
    names.map(|name| std::ffi::OsStr::from_bytes(name).into()).collect()
}

fn is_libfabric(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"libfabric.so"))
}

pub fn find() -> Result<PathBuf> {
    let command = std::env::current_exe()?;
    let places = PLACES.map(|place| command.with_file_name(place));
    Ok(places.iter().find_map(|place| place.canonicalize().ok()).ok_or_else(|| {
        format!(
            "the library is neither at {} nor at {}\n  remedy: build it with `make`, install it with `make install`, or \
             name it with --library; `cargo install` installs only the command",
            places[0].display(),
            places[1].display()
        )
    })?)
}

/// `LD_PRELOAD` has no way to quote these.
fn has_separator(path: &Path) -> bool {
    path.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte))
}

/// Another name for `library`, in the user's cache.
fn link_to(library: &Path) -> Result<PathBuf> {
    let refusal = |why: String| {
        format!(
            "LD_PRELOAD cannot hold the space, colon or dollar in {}, and {why}\n  remedy: move it, or set XDG_CACHE_HOME",
            library.display()
        )
    };
    let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache"))).filter(|path| !has_separator(path));
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    let cache = cache.ok_or_else(|| refusal("there is no cache directory without one".to_owned()))?;
    let directory = cache.join(format!("rfabric/{:016x}", hasher.finish()));
    let link = directory.join("libfabric.so.1");
    let made = std::fs::create_dir_all(&directory).and_then(|()| std::os::unix::fs::symlink(library, &link));
    match made {
        Err(error) if link.read_link().ok().as_deref() != Some(library) => {
            Err(refusal(format!("{} cannot be made: {error}", link.display())).into())
        }
        _ => Ok(link),
    }
}
