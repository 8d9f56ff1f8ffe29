//! What connects a part to the world outside: its standard streams, and sockets that it has inherited.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use procfs::process::{FDInfo, FDPermissions, FDTarget};
use serde::{Deserialize, Serialize};

use super::tree::{self, Process};
use super::{files, sockets};
use crate::Result;

/// Where `rfabric run` notes a job's [`Standard`]. A script may have other files in their place for a while.
pub const VARIABLE: &str = "RFABRIC_STREAMS";

/// The device and the inode of a job's input, output and errors.
pub type Standard = [Option<(u64, u64)>; 3];

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Terminal,
    Pipe,
    Socket,
    /// Output that was redirected.
    File(PathBuf),
    /// A file that was opened in another mount namespace, where CRIU does not find it.
    Foreign(PathBuf),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Stream {
    /// CRIU's name for it.
    key: String,
    pub kind: Kind,
    /// Which of the job's descriptors 0, 1 and 2 it was at the start.
    pub standard: Vec<i32>,
}

impl Stream {
    /// What a dump is told to leave out.
    pub fn external(&self) -> Option<String> {
        match self.kind {
            Kind::Pipe => None,
            Kind::Socket => Some(self.key.replace("socket:", "unix")),
            _ => Some(self.key.clone()),
        }
    }

    /// What a restore is told to replace.
    pub fn inherited(&self) -> Vec<&str> {
        if let Kind::File(_) = self.kind { files::as_it_is(&self.key).into() } else { vec![&self.key] }
    }

    pub fn is_input(&self) -> bool {
        self.standard.contains(&0)
    }

    pub fn path(&self) -> Option<&PathBuf> {
        if let Kind::File(path) = &self.kind { Some(path) } else { None }
    }
}

pub fn identity(link: String) -> Option<(u64, u64)> {
    fs::metadata(link).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Those that `process` has now.
pub fn present(process: impl std::fmt::Display) -> Standard {
    [0, 1, 2].map(|number| identity(format!("/proc/{process}/fd/{number}")))
}

pub fn of(tree: &[Process], standard: Option<Standard>) -> Result<Vec<Stream>> {
    let root = tree.first().ok_or("the job has ended")?;
    let noted = || serde_json::from_str(root.environ().ok()?.get(std::ffi::OsStr::new(VARIABLE))?.to_str()?).ok();
    let standard = standard.or_else(noted).unwrap_or_else(|| present(root.pid));
    let outward = sockets::leading_out(tree)?;
    let socket = |inode: &u64| Stream { key: format!("socket:[{inode}]"), kind: Kind::Socket, standard: Vec::new() };
    let mut streams: Vec<_> = outward.iter().map(socket).collect();
    let may_be_standard = |it: &FDInfo| match it.target {
        FDTarget::Socket(inode) | FDTarget::Pipe(inode) => standard.iter().flatten().any(|&(_, its)| its == inode),
        _ => matches!(it.target, FDTarget::Path(_)),
    };
    let held = tree.iter().flat_map(|it| {
        tree::descriptors(it)
            .filter(may_be_standard)
            .map(|descriptor| (format!("/proc/{}/fd/{}", it.pid, descriptor.fd), descriptor))
    });
    let held: Vec<_> =
        held.filter_map(|(link, descriptor)| Some((fs::metadata(&link).ok()?, link, descriptor))).collect();
    for (number, wanted) in (0..).zip(standard) {
        let mut holders = held.iter().filter(|(metadata, ..)| wanted == Some((metadata.dev(), metadata.ino())));
        let Some((metadata, link, descriptor)) = holders.clone().next() else { continue };
        let opposite = if number == 0 { FDPermissions::WRITE } else { FDPermissions::READ };
        let (key, kind) = match &descriptor.target {
            FDTarget::Pipe(_) if holders.any(|(.., it)| it.mode().contains(opposite)) => continue,
            FDTarget::Pipe(_) if number == 0 && has_input(link) => {
                let reason =
                    "the job's input is a pipe with bytes that it has not read, which a restore could not give it";
                return Err(format!("{reason}\n  remedy: give the job its input from a file, with <").into());
            }
            FDTarget::Pipe(inode) => (format!("pipe:[{inode}]"), Kind::Pipe),
            FDTarget::Socket(inode) if outward.contains(inode) => (socket(inode).key, Kind::Socket),
            _ if is_terminal(metadata) => (format!("tty[{:x}:{:x}]", metadata.rdev(), metadata.dev()), Kind::Terminal),
            FDTarget::Path(path) if metadata.is_file() && number > 0 => {
                (files::key(link.as_ref())?, Kind::File(path.clone()))
            }
            _ => continue,
        };
        match streams.iter_mut().find(|stream| stream.key == key) {
            Some(stream) => stream.standard.push(number),
            None => streams.push(Stream { key, kind, standard: vec![number] }),
        }
    }
    for stream in foreign(tree)? {
        if streams.iter().all(|known| known.key != stream.key) {
            streams.push(stream);
        }
    }
    Ok(streams)
}

fn has_input(pipe: &str) -> bool {
    let pipe = fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(pipe);
    pipe.is_ok_and(|pipe| rustix::io::ioctl_fionread(pipe).is_ok_and(|len| len > 0))
}

/// Consoles, and pseudo-terminals.
fn is_terminal(metadata: &Metadata) -> bool {
    metadata.file_type().is_char_device() && matches!(libc::major(metadata.rdev()), 4 | 136..=143)
}

fn foreign(tree: &[Process]) -> Result<Vec<Stream>> {
    let mounts: Vec<_> =
        procfs::process::Process::myself()?.mountinfo()?.into_iter().map(|mount| mount.mnt_id as u64).collect();
    let describe = |pid: i32, descriptor: FDInfo| {
        let FDTarget::Path(path) = descriptor.target else { return None };
        let mount = files::mount_of(&pid, descriptor.fd).filter(|mount| !mounts.contains(mount))?;
        let metadata = fs::metadata(format!("/proc/{pid}/fd/{}", descriptor.fd)).ok()?;
        let (key, kind) = (files::key_of(mount, &metadata), Kind::Foreign(path));
        (!is_terminal(&metadata)).then_some(Stream { key, kind, standard: Vec::new() })
    };
    Ok(tree.iter().flat_map(|it| tree::descriptors(it).filter_map(|descriptor| describe(it.pid, descriptor))).collect())
}
