//! A restored job has a PID namespace of its own, in which its process ids are free.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::process::Child;

use procfs::process::Process;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open, set_child_subreaper};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use super::roster::Root;
use super::tree;
use crate::Result;

/// Has the next child be the first process of a new namespace, if this one may.
pub fn unshare() -> Result<()> {
    // SAFETY: the table of file descriptors stays as it is.
    match unsafe { unshare_unsafe(UnshareFlags::NEWPID) } {
        Ok(()) | Err(Errno::PERM) => Ok(()),
        Err(errno) => Err(format!("cannot make a PID namespace: {errno}").into()),
    }
}

/// Makes this process the parent of a job whose highest process id is `last_pid`. Call it before any thread starts.
pub fn adopt(last_pid: i32) -> Result<()> {
    rustix::process::setsid()?;
    if !getpid().is_init() {
        return Ok(set_child_subreaper(Some(getpid()))?);
    }
    // SAFETY: the table of file descriptors stays as it is.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }
        .and_then(|()| mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC))
        .and_then(|()| {
            mount("proc", "/proc", "proc", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, None)
        })
        .map_err(|errno| format!("cannot mount /proc for the job: {errno}"))?;
    // This process's threads and CRIU must not take the job's ids. If that is not allowed, they take the lowest.
    _ = std::fs::write("/proc/sys/kernel/ns_last_pid", last_pid.to_string());
    Ok(())
}

/// Joins the namespaces of `process`, so that CRIU does not save those too. Gives what it is called there.
pub fn enter(process: &Process) -> Result<Root> {
    let (root, pid) = (Root::exactly(tree::innermost_pid(process)?), process.pid);
    let refusal = |error: io::Error| {
        format!(
            "cannot join the namespaces of process {pid}: {error}\n  remedy: run this as the job's user, or as root"
        )
    };
    let mut others = Vec::new();
    for kind in ["net", "ipc", "uts", "pid", "mnt"] {
        let [ours, theirs] = ["self".to_owned(), pid.to_string()].map(|who| format!("/proc/{who}/ns/{kind}"));
        if std::fs::read_link(ours)? != std::fs::read_link(&theirs).map_err(refusal)? {
            others.push(File::open(theirs).map_err(refusal)?);
        }
    }
    for namespace in others {
        move_into_link_name_space(namespace.as_fd(), None).map_err(|errno| refusal(errno.into()))?;
    }
    Ok(root)
}

/// Copies until the input or `child` ends. A process whose children get another PID namespace can start no thread.
pub fn relay_until_exit(from: impl AsFd, mut to: impl Write, child: &Child) -> Result<()> {
    let (exit, mut bytes) = (pidfd_open(Pid::from_child(child), PidfdFlags::empty())?, [0; 4096]);
    loop {
        let mut ready = [PollFd::new(&from, PollFlags::IN), PollFd::new(&exit, PollFlags::IN)];
        retry_on_intr(|| poll(&mut ready, None))?;
        if !ready[1].revents().is_empty() {
            return Ok(());
        }
        let len = retry_on_intr(|| rustix::io::read(&from, &mut bytes)).unwrap_or(0);
        if len == 0 || to.write_all(&bytes[..len]).is_err() {
            return Ok(());
        }
    }
}
