//! A checkpoint as it is stored. `docs/checkpoint.md` gives the format.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::process::geteuid;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::addresses::Used;
use super::cannot;
use super::files::Files;
use super::roster::{Origin, still_running};
use super::streams::Stream;
use crate::Result;

const FORMAT: &str = "rfabric checkpoint";
const VERSION: u64 = 1;
const MANIFEST: &str = "manifest.json";
const NEW_MANIFEST: &str = "manifest.new";
const LOCK: &str = "lock";
/// A random number follows.
const GENERATION: &str = "images-";

#[derive(Serialize, Deserialize)]
pub struct Job {
    /// The directory that has the parts.
    pub generation: String,
    pub taken: String,
    pub remote_shell: Option<String>,
    pub parts: Vec<Part>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    /// None for the host on which the command ran.
    pub host: Option<String>,
    /// Process ids, as the job knows them.
    pub root: i32,
    pub last_pid: i32,
    pub origin: Origin,
    pub ranks: Vec<i32>,
    pub control_sockets: BTreeSet<String>,
    pub addresses: Vec<Used>,
    pub streams: Vec<Stream>,
    pub files: Files,
    /// By name.
    pub contents: BTreeMap<String, Sum>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sum {
    pub len: u64,
    crc32: u32,
}

impl Sum {
    pub fn of(file: &File) -> io::Result<Self> {
        let (mut reader, mut hasher, mut len) = (BufReader::with_capacity(1 << 20, file), crc32fast::Hasher::new(), 0);
        while let bytes @ [_, ..] = reader.fill_buf()? {
            hasher.update(bytes);
            let taken = bytes.len();
            reader.consume(taken);
            len += taken as u64;
        }
        Ok(Self { len, crc32: hasher.finalize() })
    }
}

fn checksum(job: &Value) -> u32 {
    crc32fast::hash(job.to_string().as_bytes())
}

fn is_generation(name: &str) -> bool {
    name.strip_prefix(GENERATION).is_some_and(|it| it.len() == 16 && it.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn names(directory: &Path) -> Result<Vec<String>> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    let names: io::Result<_> = fs::read_dir(directory).and_then(|entries| entries.map(name).collect());
    Ok(names.map_err(cannot("read", directory))?)
}

/// Whoever can write a checkpoint can run any code as the user who restores it.
fn check_owner(directory: &Path) -> Result<fs::Metadata> {
    let metadata = fs::metadata(directory).map_err(cannot("read", directory))?;
    if metadata.uid() != geteuid().as_raw() {
        let (name, owner) = (directory.display(), metadata.uid());
        return Err(format!(
            "{name} belongs to user {owner}\n  remedy: use a directory of user {}",
            geteuid().as_raw()
        )
        .into());
    }
    Ok(metadata)
}

/// Makes `directory` one for checkpoints, which only this user can enter.
fn claim(directory: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory).map_err(cannot("make", directory))?;
    let names = names(directory)?;
    let is_ours = |name: &str| [NEW_MANIFEST, LOCK, "lost+found"].contains(&name) || is_generation(name);
    // Other files may have been put beside an earlier checkpoint.
    let is_checkpoint = names.iter().any(|name| name == MANIFEST) && names.iter().any(|name| is_generation(name));
    if let Some(name) = names.iter().find(|name| !is_checkpoint && !is_ours(name)) {
        let remedy = "name a new or an empty directory, or that of an earlier checkpoint";
        return Err(format!(
            "{} holds {name:?}, which is no part of a checkpoint\n  remedy: {remedy}",
            directory.display()
        )
        .into());
    }
    check_owner(directory)?;
    Ok(fs::set_permissions(directory, Permissions::from_mode(0o700)).map_err(cannot("write", directory))?)
}

fn sync(path: &Path) -> Result<()> {
    Ok(File::open(path).and_then(|file| file.sync_all()).map_err(cannot("write", path))?)
}

/// The directory, for as long as no other command may change it.
pub struct Directory {
    pub path: PathBuf,
    _lock: Option<File>,
}

impl Directory {
    pub fn for_writing(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        claim(&path)?;
        let lock = File::create(path.join(LOCK)).map_err(cannot("write", &path))?;
        Self::locked(path, lock.try_lock(), Some(lock))
    }

    pub fn for_reading(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        if check_owner(&path)?.mode() & 0o022 != 0 {
            return Err(format!(
                "other users can write to {0}\n  remedy: if you trust it, run `chmod 700 {0}`",
                path.display()
            )
            .into());
        }
        let lock = File::options().write(true).open(path.join(LOCK)).ok();
        Self::locked(path, lock.as_ref().map_or(Ok(()), File::try_lock), lock)
    }

    /// Keeps other restores away for as long as it is open, and lets checkpoints in.
    pub fn mark_running(&self) -> Result<File> {
        let directory = File::open(&self.path).map_err(cannot("read", &self.path))?;
        if matches!(directory.try_lock(), Err(TryLockError::WouldBlock)) { Err(still_running()) } else { Ok(directory) }
    }

    fn locked(path: PathBuf, outcome: Result<(), TryLockError>, lock: Option<File>) -> Result<Self> {
        match outcome {
            Err(TryLockError::WouldBlock) => {
                Err(format!("another checkpoint or restore is using {}", path.display()).into())
            }
            // Some parallel file systems have no locks.
            _ => Ok(Self { path, _lock: lock }),
        }
    }

    pub fn read(&self) -> Result<Job> {
        let path = self.path.join(MANIFEST);
        let text = fs::read(&path)
            .map_err(|error| format!("{} holds no checkpoint: {MANIFEST}: {error}", self.path.display()))?;
        let damaged = |why: &dyn std::fmt::Display| format!("{} is damaged: {why}", path.display());
        let mut manifest: Value = serde_json::from_slice(&text).map_err(|error| damaged(&error))?;
        match manifest["version"].as_u64().filter(|_| manifest["format"] == FORMAT) {
            Some(VERSION) if manifest["crc32"] == checksum(&manifest["job"]) => {
                Ok(serde_json::from_value(manifest["job"].take()).map_err(|error| damaged(&error))?)
            }
            Some(VERSION) => Err(damaged(&"its checksum is wrong").into()),
            Some(version) if version > VERSION => Err(format!(
                "{} has version {version} of the format, and this rfabric knows only up to {VERSION}\n  remedy: upgrade rfabric",
                path.display()
            )
            .into()),
            _ => Err(damaged(&"it has no format or version").into()),
        }
    }

    /// Replaces the previous checkpoint in one step.
    pub fn commit(&self, job: &Job) -> Result<()> {
        let (job, new) = (serde_json::to_value(job)?, self.path.join(NEW_MANIFEST));
        let manifest = json!({"format": FORMAT, "version": VERSION, "crc32": checksum(&job), "job": job});
        File::create(&new)
            .and_then(|mut file| file.write_all(format!("{manifest:#}\n").as_bytes()).and_then(|()| file.sync_all()))
            .and_then(|()| fs::rename(&new, self.path.join(MANIFEST)))
            .map_err(cannot("write", &new))?;
        sync(&self.path)
    }
}

pub fn new_generation() -> String {
    format!("{GENERATION}{:016x}", rfabric::raw::system::nonce())
}

/// Where a part is, on its own host.
#[derive(Clone, Serialize, Deserialize)]
pub struct Place {
    pub directory: PathBuf,
    pub generation: String,
    pub index: usize,
}

impl Place {
    pub fn path(&self) -> PathBuf {
        self.directory.join(&self.generation).join(self.index.to_string())
    }

    pub fn create(&self) -> Result<()> {
        claim(&self.directory)?;
        Ok(DirBuilder::new().recursive(true).mode(0o700).create(self.path()).map_err(cannot("make", &self.path()))?)
    }

    pub fn remove(&self) {
        _ = fs::remove_dir_all(self.path());
        _ = fs::remove_dir(self.directory.join(&self.generation));
    }

    /// Removes the generations other than its own and `kept`. Another host's agent may be doing the same.
    pub fn prune(&self, kept: Option<&str>) {
        for name in names(&self.directory).unwrap_or_default() {
            if is_generation(&name) && name != self.generation && Some(&*name) != kept {
                _ = fs::remove_dir_all(self.directory.join(name));
            }
        }
    }

    /// Waits until the files are on the disk, and lists them.
    pub fn seal(&self) -> Result<BTreeMap<String, Sum>> {
        let mut contents = BTreeMap::new();
        for name in names(&self.path())? {
            let path = self.path().join(&name);
            let sum = File::open(&path).and_then(|file| file.sync_all().and_then(|()| Sum::of(&file)));
            contents.insert(name, sum.map_err(cannot("write", &path))?);
        }
        self.path().ancestors().take(3).try_for_each(sync).map(|()| contents)
    }

    pub fn verify(&self, contents: &BTreeMap<String, Sum>) -> Result<()> {
        check_owner(&self.directory)?;
        for (name, expected) in contents {
            let path = self.path().join(name);
            let why = match File::open(&path).and_then(|file| Sum::of(&file)) {
                Ok(sum) if sum == *expected => continue,
                Ok(sum) if sum.len == expected.len => "its checksum is wrong".to_owned(),
                Ok(sum) => format!("it has {} bytes, and had {}", sum.len, expected.len),
                Err(error) => error.to_string(),
            };
            return Err(format!("{} is damaged: {why}", path.display()).into());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sample has every kind of entry, and must never change.
    #[test]
    fn version_1_is_read_whole() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/checkpoint-1");
        let stored: Value = serde_json::from_slice(&fs::read(path.join(MANIFEST)).unwrap()).unwrap();
        let job = Directory { path: path.clone(), _lock: None }.read().unwrap();
        assert_eq!(serde_json::to_value(&job).unwrap(), stored["job"]);
        let place = Place { directory: path, generation: job.generation, index: 0 };
        let sum = Sum::of(&File::open(place.path().join("written-1")).unwrap()).unwrap();
        assert!(sum == job.parts[0].contents["written-1"]);
    }
}
