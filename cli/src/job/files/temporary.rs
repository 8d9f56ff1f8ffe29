//! An MPI's temporary files, which end with the job and come back with it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown, lchown};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{cannot, keep};
use crate::Result;
use crate::job::tree::Process;

/// How the names of the MPIs' shared memory begin, in `/dev/shm`.
const SHARED: [&str; 6] = ["mpich_shm_", "mpich_vci_", "Intel_MPI_", "sm_segment.", "osc_rdma.", "osc_sm."];
/// The same for the topology that Hydra gives its ranks.
const TOPOLOGY: &str = "hydra_hwloc_xmlfile_";
/// Open MPI's launcher tells its ranks of its directory in this variable, and names it so.
const SESSION: (&str, [&str; 3]) = ("PMIX_SERVER_TMPDIR", ["ompi.", "prte.", "prterun."]);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Temporary {
    pub(super) path: PathBuf,
    mode: u32,
    owner: (u32, u32),
    /// None for a directory.
    copy: Option<String>,
}

fn is_named(path: &Path, prefixes: &[&str]) -> bool {
    path.file_name().and_then(OsStr::to_str).is_some_and(|name| prefixes.iter().any(|it| name.starts_with(it)))
}

/// `used` are the files that the processes have opened or mapped. A user's file must never be taken for one of these.
pub(super) fn save<'a>(
    tree: &[Process],
    used: impl Iterator<Item = &'a PathBuf>,
    images: &Path,
) -> Result<Vec<Temporary>> {
    let is_shared = |path: &Path| path.parent() == Some("/dev/shm".as_ref()) && is_named(path, &SHARED);
    let mut paths: BTreeSet<_> =
        used.filter(|it| (is_shared(it) || is_named(it, &[TOPOLOGY])) && it.is_file()).cloned().collect();
    for environment in tree.iter().filter_map(|process| process.environ().ok()) {
        paths.extend(environment.get(OsStr::new(SESSION.0)).map(PathBuf::from).filter(|it| is_named(it, &SESSION.1)));
    }
    let mut saved = Vec::new();
    paths.iter().try_for_each(|path| save_tree(path, images, &mut saved)).map(|()| saved)
}

fn save_tree(path: &Path, images: &Path, saved: &mut Vec<Temporary>) -> Result<()> {
    // CRIU sees to sockets.
    let Some(metadata) = fs::symlink_metadata(path).ok().filter(|it| it.is_file() || it.is_dir()) else {
        return Ok(());
    };
    let copy = metadata.is_file().then(|| format!("temporary-{}", saved.len()));
    let (mode, owner) = (metadata.mode() & 0o7777, (metadata.uid(), metadata.gid()));
    saved.push(Temporary { path: path.to_owned(), mode, owner, copy: copy.clone() });
    match copy {
        Some(name) => keep(path, &images.join(name)),
        None => {
            fs::read_dir(path).map_err(cannot("read", path))?.try_for_each(|it| save_tree(&it?.path(), images, saved))
        }
    }
}

impl Temporary {
    /// A directory that has more in it stays.
    pub(super) fn remove(&self) {
        _ = if self.copy.is_some() { fs::remove_file(&self.path) } else { fs::remove_dir(&self.path) };
    }

    /// Other users can write where these lie, so no link of theirs is followed.
    pub(super) fn put_back(&self, images: &Path) -> io::Result<()> {
        let (path, (user, group), permissions) = (&self.path, self.owner, Permissions::from_mode(self.mode));
        let parent = path.parent().unwrap_or(path);
        fs::create_dir_all(parent)?;
        let Some(copy) = &self.copy else {
            return match fs::symlink_metadata(path) {
                Ok(found) if found.is_dir() && found.uid() == user => Ok(()),
                Ok(_) => Err(io::Error::other("something else has that name")),
                Err(_) => {
                    DirBuilder::new().mode(self.mode).create(path).and_then(|()| lchown(path, Some(user), Some(group)))
                }
            };
        };
        let mut file = tempfile::NamedTempFile::new_in(parent)?;
        io::copy(&mut File::open(images.join(copy))?, file.as_file_mut())?;
        fchown(file.as_file(), Some(user), Some(group))?;
        file.as_file().set_permissions(permissions)?;
        Ok(file.persist(path).map(drop)?)
    }
}
