//! The processes of a part.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::ops::Deref;

use procfs::process::{FDInfo, FDTarget, all_processes};
use rustix::process::{Pid, Signal, kill_process};

use crate::Result;

/// A process whose descriptors are listed only once, because the job waits meanwhile.
pub struct Process {
    process: procfs::process::Process,
    descriptors: OnceCell<Vec<FDInfo>>,
}

impl Deref for Process {
    type Target = procfs::process::Process;

    fn deref(&self) -> &Self::Target {
        &self.process
    }
}

/// The process `root` and its descendants, parents first.
pub fn of(root: i32) -> Result<Vec<Process>> {
    let mut children = HashMap::<_, Vec<_>>::new();
    for stat in all_processes()?.flatten().filter_map(|process| process.stat().ok()) {
        children.entry(stat.ppid).or_default().push(stat.pid);
    }
    let (mut pids, mut next) = (vec![root], 0);
    while let Some(pid) = pids.get(next) {
        pids.extend(children.remove(pid).unwrap_or_default());
        next += 1;
    }
    let living = pids.into_iter().filter_map(|pid| procfs::process::Process::new(pid).ok());
    Ok(living.map(|process| Process { process, descriptors: OnceCell::new() }).collect())
}

/// The id that a process has in its own namespace.
pub fn innermost_pid(process: &procfs::process::Process) -> Result<i32> {
    Ok(process.status()?.nspid.and_then(|ids| ids.last().copied()).unwrap_or(process.pid))
}

/// None of a process that has ended meanwhile.
pub fn descriptors(process: &Process) -> impl Iterator<Item = FDInfo> {
    process.descriptors.get_or_init(|| process.fd().into_iter().flatten().flatten().collect()).iter().cloned()
}

/// Their inodes.
pub fn sockets(process: &Process) -> HashSet<u64> {
    descriptors(process)
        .filter_map(|it| if let FDTarget::Socket(inode) = it.target { Some(inode) } else { None })
        .collect()
}

/// The highest id of a process or a thread.
pub fn last_pid(tree: &[Process]) -> i32 {
    tree.iter()
        .flat_map(|process| process.tasks().into_iter().flatten().flatten())
        .map(|task| task.tid)
        .max()
        .unwrap_or(0)
}

pub fn signal(pid: i32, signal: Signal) {
    _ = Pid::from_raw(pid).map(|pid| kill_process(pid, signal));
}
