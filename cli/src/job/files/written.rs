//! The user's files that a job was writing. A restore takes them back to the checkpoint, and keeps what it replaces.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::keep;
use crate::Result;
use crate::job::directory::Sum;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Written {
    pub(super) path: PathBuf,
    len: u64,
    /// One that the job can read back is part of its state, and is saved whole.
    copy: Option<String>,
}

/// What a file had from `start` on.
pub struct SetAside {
    path: PathBuf,
    start: u64,
    kept: PathBuf,
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NOFOLLOW).open(path)
}

/// Makes `source` the content of `file` from `start` on.
fn replace(mut file: File, start: u64, source: &Path) -> io::Result<()> {
    file.seek(SeekFrom::Start(start))?;
    let len = io::copy(&mut File::open(source)?, &mut file)?;
    file.set_len(start + len).and_then(|()| file.sync_all())
}

impl Written {
    /// None for what is no regular file.
    pub(super) fn save(path: PathBuf, copy: Option<String>, images: &Path) -> Result<Option<Self>> {
        let is_stored =
            |metadata: &fs::Metadata| metadata.is_file() && !path.starts_with("/proc") && !path.starts_with("/sys");
        let Some(metadata) = fs::metadata(&path).ok().filter(is_stored) else { return Ok(None) };
        if let Some(name) = &copy {
            keep(&path, &images.join(name))?;
        }
        Ok(Some(Self { path, len: metadata.len(), copy }))
    }

    pub(super) fn check(&self) -> Result<()> {
        let (name, len) = (self.path.display(), self.len);
        let remedy = "if the job has renamed it since, link it back";
        let now = fs::metadata(&self.path)
            .map_err(|error| format!("the job was writing {name}: {error}\n  remedy: {remedy}"))?
            .len();
        if now < len && self.copy.is_none() {
            return Err(format!("the job had written {len} bytes of {name}, which now has {now}").into());
        }
        Ok(())
    }

    pub(super) fn put_back(&self, images: &Path, set_aside: &mut Vec<SetAside>) -> io::Result<()> {
        let (mut file, copy) = (open(&self.path)?, self.copy.as_ref().map(|name| images.join(name)));
        let metadata = file.metadata()?;
        let start = match &copy {
            Some(copy) if Sum::of(&file)? != Sum::of(&File::open(copy)?)? => 0,
            None if metadata.len() > self.len => self.len,
            _ => return Ok(()),
        };
        let mut kept = self.path.as_os_str().to_owned();
        kept.push(format!(".cut-{}", humantime::format_rfc3339_micros(SystemTime::now())));
        let mut rest = File::options().write(true).create_new(true).mode(metadata.mode() & 0o777).open(&kept)?;
        _ = fchown(&rest, Some(metadata.uid()), Some(metadata.gid()));
        file.seek(SeekFrom::Start(start))?;
        io::copy(&mut file, &mut rest).and_then(|_| rest.sync_all()).inspect_err(|_| _ = fs::remove_file(&kept))?;
        set_aside.push(SetAside { path: self.path.clone(), start, kept: kept.into() });
        match copy {
            Some(copy) => replace(file, 0, &copy),
            None => file.set_len(self.len),
        }
    }
}

impl SetAside {
    /// For a restore that has failed.
    pub fn undo(self) {
        match open(&self.path).and_then(|file| replace(file, self.start, &self.kept)) {
            Ok(()) => _ = fs::remove_file(&self.kept),
            Err(_) => self.announce(),
        }
    }

    pub fn announce(&self) {
        let (name, kept) = (self.path.display(), self.kept.display());
        let line =
            format!("{name} has changed since the checkpoint; what it had from byte {} on is in {kept}", self.start);
        crate::output::remark(format_args!("rfabric: {}", crate::output::lines(&line, 0)));
    }
}
