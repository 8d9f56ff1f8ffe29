//! The files that a part needs again: rfabric's library, its MPI's temporary files, and those that it was writing.

mod temporary;
mod written;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use procfs::process::{FDPermissions, FDTarget, MMPermissions, MMapPath, MemoryMap};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use self::temporary::Temporary;
pub use self::written::SetAside;
use self::written::Written;
use super::cannot;
use super::tree::{self, Process};
use crate::Result;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Files {
    /// CRIU's name for each library, by that of its copy.
    libraries: BTreeMap<String, String>,
    /// Parents first.
    temporary: Vec<Temporary>,
    written: Vec<Written>,
    /// Those that were removed while they were in use, which CRIU saves.
    removed: BTreeSet<PathBuf>,
}

/// CRIU's name for the file at `path`.
pub fn key(path: &Path) -> Result<String> {
    let file = locate(path)?;
    let mount = mount_of(&"self", file.as_raw_fd()).ok_or("the kernel gives no mount's id")?;
    Ok(key_of(mount, &file.metadata()?))
}

pub fn key_of(mount: u64, metadata: &fs::Metadata) -> String {
    format!("file[{mount:x}:{:x}]", metadata.ino())
}

/// The names under which CRIU takes a descriptor as it is, in place of the file of this `key`. Under the key alone,
/// version 4 opens it anew, and wants the size and the mode that it had.
pub fn as_it_is(key: &str) -> [&str; 2] {
    [key, key.get(1..).unwrap_or(key)]
}

pub fn mount_of(process: &dyn std::fmt::Display, descriptor: i32) -> Option<u64> {
    let info = fs::read_to_string(format!("/proc/{process}/fdinfo/{descriptor}")).ok()?;
    info.lines().find_map(|line| line.strip_prefix("mnt_id:"))?.trim().parse().ok()
}

/// A descriptor that only names the file.
pub fn locate(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_PATH).open(path)
}

fn mapped(process: &Process) -> impl Iterator<Item = (PathBuf, MemoryMap)> {
    let maps = process.maps().into_iter().flatten();
    maps.filter_map(|map| if let MMapPath::Path(path) = &map.pathname { Some((path.clone(), map)) } else { None })
}

/// Copies a file of the job's to `copy`.
fn keep(path: &Path, copy: &Path) -> Result<()> {
    let mut source =
        File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(path).map_err(cannot("read", path))?;
    File::create(copy).and_then(|mut file| io::copy(&mut source, &mut file)).map_err(cannot("write", copy))?;
    Ok(())
}

impl Files {
    /// Copies the library that the processes have mapped, which an upgrade may have replaced on the disk.
    pub fn keep_libraries(&mut self, tree: &[Process], images: &Path) -> Result<()> {
        let mut seen = BTreeSet::new();
        for process in tree {
            for (path, map) in mapped(process) {
                let is_ours = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libfabric.so"));
                if !is_ours || !seen.insert((path.clone(), map.inode)) {
                    continue;
                }
                // The first takes a privilege. Without either, CRIU saves a file that has been removed by itself.
                let exact = format!("/proc/{}/map_files/{:x}-{:x}", process.pid, map.address.0, map.address.1);
                let Some(source) = [exact.into(), path].into_iter().find(|it| File::open(it).is_ok()) else { continue };
                let name = format!("libfabric.so.1.{}", self.libraries.len());
                fs::copy(&source, images.join(&name)).map_err(cannot("write", &images.join(&name)))?;
                self.libraries.insert(name, key(&source)?);
            }
        }
        Ok(())
    }

    pub fn library_keys(&self) -> impl Iterator<Item = &String> {
        self.libraries.values()
    }

    /// Each library in memory, with its key. The directory may forbid mapping it, or be replaced under the job.
    pub fn load_libraries(&self, images: &Path) -> Result<Vec<(File, &str)>> {
        let load = |path: &Path| {
            let mut memory = File::from(memfd_create("libfabric.so.1", MemfdFlags::CLOEXEC)?);
            io::copy(&mut File::open(path)?, &mut memory)?;
            File::open(format!("/proc/self/fd/{}", memory.as_raw_fd()))
        };
        let paths = self.libraries.iter().map(|(name, key)| (images.join(name), &**key));
        paths.map(|(path, key)| Ok((load(&path).map_err(cannot("load", &path))?, key))).collect()
    }

    /// Saves the files of frozen processes. `streams` are those that their output goes to.
    pub fn save(&mut self, tree: &[Process], streams: &[&PathBuf], images: &Path) -> Result<()> {
        // With whether the job may change the file, and whether it may read that back.
        let mut used = BTreeMap::<PathBuf, (bool, bool)>::new();
        let mut note = |path, writes, reads| {
            let entry = used.entry(path).or_default();
            *entry = (entry.0 || writes, entry.1 || writes && reads);
        };
        for process in tree {
            for (path, map) in mapped(process) {
                note(path, map.perms.contains(MMPermissions::SHARED | MMPermissions::WRITE), true);
            }
            for descriptor in tree::descriptors(process) {
                let [writes, reads] =
                    [FDPermissions::WRITE, FDPermissions::READ].map(|it| descriptor.mode().contains(it));
                if let FDTarget::Path(path) = descriptor.target {
                    note(path, writes, reads);
                }
            }
        }
        self.removed = used.keys().filter_map(|path| Some(path.to_str()?.strip_suffix(" (deleted)")?.into())).collect();
        self.temporary = temporary::save(tree, used.keys(), images)?;
        used.retain(|path, (writes, _)| {
            *writes && !streams.contains(&path) && !self.temporary.iter().any(|it| it.path == *path)
        });
        for (path, (_, is_read_back)) in used {
            let copy = is_read_back.then(|| format!("written-{}", self.written.len()));
            self.written.extend(Written::save(path, copy, images)?);
        }
        Ok(())
    }

    /// Removes what the MPI would have, had the job ended by itself.
    pub fn remove_temporary(&self) {
        self.temporary.iter().rev().for_each(Temporary::remove);
    }

    /// Refuses if what the job had written is no longer there.
    pub fn check(&self) -> Result<()> {
        self.written.iter().try_for_each(Written::check)
    }

    /// What has been written since the checkpoint is added to `set_aside`.
    pub fn put_back(&self, images: &Path, set_aside: &mut Vec<SetAside>) -> Result<()> {
        self.remove_ghosts();
        for it in &self.temporary {
            it.put_back(images).map_err(cannot("put back", &it.path))?;
        }
        for it in &self.written {
            it.put_back(images, set_aside).map_err(cannot("put back", &it.path))?;
        }
        Ok(())
    }

    /// CRIU gives a removed file a name for a moment. One that is killed leaves that, and the next then fails.
    pub fn remove_ghosts(&self) {
        for (directory, name) in self.removed.iter().filter_map(|path| path.parent().zip(path.file_name()?.to_str())) {
            let is_ghost = |found: &str| {
                let number = found.strip_prefix(name).and_then(|it| it.strip_prefix(".cr.")?.strip_suffix(".ghost"));
                number.is_some_and(|number| u32::from_str_radix(number, 16).is_ok())
            };
            for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
                if entry.file_name().to_str().is_some_and(is_ghost) {
                    _ = fs::remove_file(entry.path());
                }
            }
        }
    }
}
