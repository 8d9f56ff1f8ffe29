//! The files behind private mappings. Truncating one discards even the pages that the program has
//! written, with no event; so a hit checks that the file has not changed.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, SystemTime};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, StatxFlags};

use super::obstacle::Obstacle;

/// The most files that are held open, since the descriptors count against the program's limit.
const MAX_FILES: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Version {
    device: (u32, u32),
    inode: u64,
    size: u64,
    /// Its ctime, which no program can set back.
    changed: Duration,
}

impl Version {
    fn of(file: &OwnedFd) -> Option<Self> {
        // Pages go only once this host knows of a change, so no file server is asked.
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::SIZE | StatxFlags::CTIME;
        let status = fs::statx(file, c"", flags, wanted).ok()?;
        FileType::from_raw_mode(status.stx_mode.into()).is_file().then_some(Self {
            device: (status.stx_dev_major, status.stx_dev_minor),
            inode: status.stx_ino,
            size: status.stx_size,
            changed: Duration::new(status.stx_ctime.tv_sec.try_into().ok()?, status.stx_ctime.tv_nsec),
        })
    }

    /// Whether another change could still get the same time, which is kept in ticks or in whole seconds.
    fn is_recent(&self) -> bool {
        let grain = Duration::from_millis(if self.changed.subsec_nanos() == 0 { 2000 } else { 20 });
        SystemTime::UNIX_EPOCH.elapsed().is_ok_and(|now| now.abs_diff(self.changed) < grain)
    }
}

pub(super) struct MappedFile {
    descriptor: OwnedFd,
    version: Version,
}

impl MappedFile {
    pub(super) fn is_unchanged(&self) -> bool {
        Version::of(&self.descriptor) == Some(self.version)
    }
}

/// The files that entries depend on. All of one file's entries share a descriptor.
#[derive(Default)]
pub(super) struct Files(Mutex<BTreeMap<Version, Weak<MappedFile>>>);

impl Files {
    pub(super) fn open(&self, path: &Path, inode: u64) -> Result<Arc<MappedFile>, Obstacle> {
        // Closing any other kind of descriptor would release the program's locks on the file.
        let descriptor = fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).or(Err(Obstacle::File))?;
        let version = Version::of(&descriptor).filter(|version| version.inode == inode).ok_or(Obstacle::File)?;
        if version.is_recent() {
            return Err(Obstacle::Passing);
        }
        let mut files = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        files.retain(|_, file| file.strong_count() > 0);
        if let Some(file) = files.get(&version).and_then(Weak::upgrade) {
            return Ok(file);
        }
        if files.len() >= MAX_FILES {
            return Err(Obstacle::File);
        }
        let file = Arc::new(MappedFile { descriptor: crate::system::above_stdio(descriptor), version });
        files.insert(version, Arc::downgrade(&file));
        Ok(file)
    }
}
