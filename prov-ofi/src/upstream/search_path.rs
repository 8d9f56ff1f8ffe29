//! Where the dynamic linker would have found `libfabric.so.1`, had rfabric not been there first.

use std::ffi::{CStr, CString, OsStr, c_char, c_uint};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::image;

const SONAME: &CStr = c"libfabric.so.1";

/// glibc's `Dl_serinfo`, which `count` directories and their names follow.
#[repr(C)]
#[derive(Default)]
struct SearchPath {
    size: usize,
    count: c_uint,
}

/// glibc's `Dl_serpath`.
#[repr(C)]
struct Directory {
    name: *const c_char,
    _flags: c_uint,
}

fn path_of(name: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(name.to_bytes()))
}

/// The files of that name, in the linker's order. Some may be rfabric.
pub fn candidates() -> Vec<PathBuf> {
    let (mut objects, mut clients) = (Vec::new(), Vec::new());
    image::for_each(&mut |image| {
        objects.push(image.name.clone());
        clients.extend(image.needs(SONAME).then(|| image.name.clone()));
    });
    let is_libfabric = |path: &&Path| path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"libfabric.so"));
    let mut files = Vec::from_iter(objects.iter().map(|name| path_of(name)).filter(is_libfabric).map(Path::to_owned));
    let mut last = Vec::new();
    // If nothing is linked against it, any object may be the one that opens it by name.
    for object in if clients.is_empty() { &objects } else { &clients } {
        let mut directories = directories_of(object);
        let system = directories.split_off(start_of_system(&directories));
        files.extend(in_each(directories));
        if last.is_empty() {
            last = system;
        }
    }
    files.extend(cached(&std::fs::read("/etc/ld.so.cache").unwrap_or_default()));
    files.extend(in_each(last));
    let mut seen = std::collections::HashSet::new();
    files.retain(|file| seen.insert(file.clone()) && is_for_this_machine(file));
    files
}

fn in_each(directories: Vec<PathBuf>) -> impl Iterator<Item = PathBuf> {
    // An `$ORIGIN` leaves a long way round in the name.
    directories
        .into_iter()
        .filter_map(|directory| directory.canonicalize().ok())
        .map(|directory| directory.join(path_of(SONAME)))
}

/// An object's `RPATH`, `LD_LIBRARY_PATH`, its `RUNPATH` and the system's directories.
fn directories_of(object: &CString) -> Vec<PathBuf> {
    // SAFETY: the handle keeps the object loaded. The first request says how much the second writes, and that one
    // takes a buffer which starts with this answer.
    unsafe {
        let handle = libc::dlopen(
            if object.is_empty() { std::ptr::null() } else { object.as_ptr() },
            libc::RTLD_LAZY | libc::RTLD_NOLOAD,
        );
        if handle.is_null() {
            return Vec::new();
        }
        let (mut head, mut found) = (SearchPath::default(), Vec::new());
        if libc::dlinfo(handle, libc::RTLD_DI_SERINFOSIZE, (&raw mut head).cast()) == 0 {
            let mut room = vec![0usize; head.size.max(size_of_val(&head)).div_ceil(size_of::<usize>())];
            let (start, count) = (room.as_mut_ptr().cast::<SearchPath>(), head.count as usize);
            start.write(head);
            if libc::dlinfo(handle, libc::RTLD_DI_SERINFO, start.cast()) == 0 {
                let directories = std::slice::from_raw_parts(start.add(1).cast::<Directory>(), count);
                found.extend(directories.iter().map(|it| path_of(CStr::from_ptr(it.name)).to_owned()));
            }
        }
        libc::dlclose(handle);
        found
    }
}

/// The linker looks in its cache before its built-in directories, but does not say where in the list those begin.
fn start_of_system(directories: &[PathBuf]) -> usize {
    let is_built_in = |directory: &Path| {
        let is_multiarch = directory.to_string_lossy().ends_with("-linux-gnu");
        let top = directory.parent().filter(|_| is_multiarch).unwrap_or(directory);
        ["/lib", "/usr/lib", "/lib64", "/usr/lib64"].iter().any(|known| top == Path::new(known))
    };
    let is_the_users = |&at: &usize| !is_built_in(&directories[at]) || directories[at + 1..].contains(&directories[at]);
    (0..directories.len()).rev().find(is_the_users).map_or(0, |at| at + 1)
}

/// The files that ldconfig's `cache` has under the name.
fn cached(cache: &[u8]) -> Vec<PathBuf> {
    const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
    const HEADER_LEN: usize = 48;
    const ENTRY_LEN: usize = 24;
    // Before glibc 2.32, a table of an older format comes first.
    let cache = cache.windows(MAGIC.len()).position(|it| it == MAGIC).map_or(&[][..], |start| &cache[start..]);
    let number = |at: usize| Some(u32::from_ne_bytes(*cache.get(at..)?.first_chunk()?) as usize);
    let string = |at: usize| CStr::from_bytes_until_nul(cache.get(number(at)?..)?).ok();
    let entries = (0..number(MAGIC.len()).unwrap_or(0)).map(|index| HEADER_LEN + index * ENTRY_LEN);
    let entries = entries.map_while(|at| Some((string(at + 4)?, string(at + 8)?)));
    entries.filter(|(name, _)| *name == SONAME).map(|(_, file)| path_of(file).to_owned()).collect()
}

/// The linker passes over a file that is absent, or for another class of ELF or another processor.
fn is_for_this_machine(file: &Path) -> bool {
    let kind = |file: &Path| {
        let mut header = [0; 20];
        std::fs::File::open(file).and_then(|mut file| file.read_exact(&mut header)).ok()?;
        Some([header[4], header[18], header[19]])
    };
    kind(file).is_some_and(|its| kind(Path::new("/proc/self/exe")).is_none_or(|ours| ours == its))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_directories_are_told_from_the_same_ones_in_a_variable() {
        let start = |list: &str| start_of_system(&Vec::from_iter(list.split(':').map(PathBuf::from)));
        assert_eq!(start("/lib/x86_64-linux-gnu:/usr/lib/x86_64-linux-gnu:/lib:/usr/lib"), 0);
        assert_eq!(start("/opt/mpi/lib:/usr/lib64/mpich/lib:/lib64:/usr/lib64"), 2);
        assert_eq!(start("/usr/lib64:/lib64:/usr/lib64"), 1);
    }

    #[test]
    fn a_damaged_cache_has_nothing() {
        for cache in [&b""[..], b"glibc-ld.so.cache1.1", b"glibc-ld.so.cache1.1\xff\xff\xff\xff and no entries"] {
            assert_eq!(cached(cache), [""; 0].map(PathBuf::from));
        }
    }
}
