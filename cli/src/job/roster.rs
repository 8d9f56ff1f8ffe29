//! Where a job's parts are. A command that stays as the job's parent keeps the list in a file that has no name.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufReader, Seek};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};

use procfs::process::{FDTarget, Process};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::streams::Standard;
use super::{messages, tree};
use crate::Result;

const NAME: &str = "rfabric-job";

/// The first process of a part.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Root {
    pub pid: i32,
    /// When it started, which tells it from a successor with its id.
    pub started: Option<u64>,
    /// If `pid` is the agent that restored the part: the root's id in its own namespace.
    pub restored: Option<i32>,
    /// What a restore has given it.
    pub streams: Option<Standard>,
}

impl Root {
    pub fn exactly(pid: i32) -> Self {
        Self { pid, started: None, restored: None, streams: None }
    }

    pub fn of(pid: i32) -> Result<Self> {
        Ok(Self { started: Some(Process::new(pid)?.stat()?.starttime), ..Self::exactly(pid) })
    }

    /// The process, and the entry that has led to it.
    pub fn find(self) -> Result<(Process, Self)> {
        let gone = || format!("process {} does not exist", self.pid);
        let is_it =
            |stat: procfs::process::Stat| stat.state != 'Z' && self.started.is_none_or(|at| at == stat.starttime);
        let process = Process::new(self.pid).ok().filter(|it| it.stat().is_ok_and(is_it)).ok_or_else(gone)?;
        if let Some(inner) = self.restored {
            let mut descendants = tree::of(self.pid)?.into_iter().skip(2);
            let root = descendants.find(|it| tree::innermost_pid(it).is_ok_and(|pid| pid == inner));
            return Ok((root.and_then(|root| Process::new(root.pid).ok()).ok_or_else(gone)?, self));
        }
        match Parts::of(self.pid)?.and_then(|parts| parts.roots.into_iter().find(|(host, _)| host.is_none())) {
            Some((_, root)) => root.find(),
            None => Ok((process, self)),
        }
    }
}

/// The root from which a checkpoint was taken, as the command saw it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Origin {
    boot: String,
    pid: i32,
    started: u64,
}

impl Origin {
    pub fn of(process: &Process) -> Result<Self> {
        Ok(Self { boot: procfs::sys::kernel::random::boot_id()?, pid: process.pid, started: process.stat()?.starttime })
    }

    /// Two copies of a job would write the same files.
    pub fn check_ended(&self) -> Result<()> {
        let process = Process::new(self.pid).ok().filter(|it| it.stat().is_ok_and(|stat| stat.state != 'Z'));
        match process.and_then(|process| Self::of(&process).ok()) {
            Some(now) if (&now.boot, now.started) == (&self.boot, self.started) => Err(still_running()),
            _ => Ok(()),
        }
    }

    /// Keeps other checkpoints of the job away for as long as it lives.
    pub fn reserve(&self) -> Result<UnixDatagram> {
        let name = SocketAddr::from_abstract_name(format!("rfabric-checkpoint/{}/{}", self.pid, self.started))?;
        Ok(UnixDatagram::bind_addr(&name)
            .map_err(|error| format!("another checkpoint of this job is under way: {error}"))?)
    }
}

pub fn still_running() -> Box<dyn std::error::Error> {
    "the job of this checkpoint is running\n  remedy: end it first".into()
}

/// Refuses one rank of several, by its `variable`s.
pub fn check_whole(variable: impl Fn(&str) -> Option<OsString>) -> Result<()> {
    let mut sizes = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"]
        .into_iter()
        .filter_map(|name| variable(name)?.to_str()?.parse::<u32>().ok());
    let Some(size) = sizes.find(|&size| size > 1) else { return Ok(()) };
    Err(format!(
        "that is one rank of {size}, and not the whole job\n  remedy: checkpoint the launcher, such as mpiexec"
    )
    .into())
}

#[derive(Serialize, Deserialize)]
enum Line {
    Shell(String),
    Part(Option<String>, Root),
}

pub struct Roster(File);

impl Roster {
    pub fn create(shell: Option<&str>) -> Result<Self> {
        let file = File::from(memfd_create(NAME, MemfdFlags::CLOEXEC)?);
        rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::APPEND)?;
        if let Some(shell) = shell {
            messages::write(&file, &Line::Shell(shell.to_owned()))?;
        }
        Ok(Self(file))
    }

    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self(File::options().read(true).append(true).open(path).map_err(super::cannot("open", path))?))
    }

    /// By which other processes open it.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd()).into()
    }

    pub fn add(&self, host: Option<&str>, root: Root) -> Result<()> {
        messages::write(&self.0, &Line::Part(host.map(str::to_owned), root))
    }

    pub fn read(&self) -> Result<Parts> {
        let (mut parts, mut lines) = (Parts::default(), BufReader::new(&self.0));
        lines.rewind()?;
        while let Some(line) = messages::read(&mut lines) {
            match line {
                Line::Shell(shell) => parts.shell = Some(shell),
                Line::Part(host, root) => parts.roots.push((host, root)),
            }
        }
        parts.roots.sort_by_key(|(host, _)| host.is_some());
        Ok(parts)
    }
}

#[derive(Default)]
pub struct Parts {
    pub shell: Option<String>,
    /// Each with its host, which is none for this one. That comes first.
    pub roots: Vec<(Option<String>, Root)>,
}

impl Parts {
    /// Those in the roster of process `pid`, if it keeps one.
    pub fn of(pid: i32) -> Result<Option<Self>> {
        let is_roster = |target: &FDTarget| matches!(target, FDTarget::MemFD(name) if name.starts_with(NAME));
        let mut descriptors = Process::new(pid).and_then(|process| process.fd()).into_iter().flatten().flatten();
        let Some(found) = descriptors.find(|it| is_roster(&it.target)) else { return Ok(None) };
        let parts = Roster::open(format!("/proc/{pid}/fd/{}", found.fd).as_ref())?.read()?;
        if parts.roots.is_empty() { Err("the job has not started yet".into()) } else { Ok(Some(parts)) }
    }
}
