//! The processes of a part that have opened a fabric, and orders to all of them.

use std::collections::{BTreeSet, HashMap};

use procfs::process::Process;
use rfabric::raw::suspension::control::NAME_PREFIX;
use rfabric::raw::suspension::job::{Move, Renumbering};
use rfabric::{Controlled, ErrorKind};
use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

use super::tree;
use crate::Result;

/// The names of this network namespace's control sockets, by inode.
pub fn control_sockets() -> Result<HashMap<u64, String>> {
    // The names of other sockets need not be text.
    let table = std::fs::read("/proc/self/net/unix")?;
    let entry = |line: &str| {
        let [inode, name] = line.split_whitespace().skip(6).collect::<Vec<_>>()[..] else { return None };
        let name = name.strip_prefix('@').filter(|name| name.starts_with(NAME_PREFIX))?;
        Some((inode.parse().ok()?, name.to_owned()))
    };
    Ok(String::from_utf8_lossy(&table).lines().filter_map(entry).collect())
}

#[derive(Default)]
pub struct Ranks {
    pub pids: Vec<i32>,
    /// The names of their control sockets.
    pub names: BTreeSet<String>,
}

impl Ranks {
    pub fn among(tree: &[Process]) -> Result<Self> {
        let (mut ranks, mut sockets) = (Self::default(), control_sockets()?);
        // A forked child also holds its parent's socket, and comes later.
        for process in tree {
            if let Some(name) = tree::sockets(process).iter().filter_map(|inode| sockets.remove(inode)).max() {
                ranks.pids.push(process.pid);
                ranks.names.insert(name);
            }
        }
        Ok(ranks)
    }

    /// One that is stopped would keep the others waiting for its answer.
    pub fn check_running(&self) -> Result<()> {
        let mut stats = self.pids.iter().filter_map(|&pid| Process::new(pid).and_then(|it| it.stat()).ok());
        let Some(stopped) = stats.find(|stat| matches!(stat.state, 'T' | 't')) else { return Ok(()) };
        Err(format!("process {} ({}) is stopped, by a signal or a debugger", stopped.pid, stopped.comm).into())
    }

    /// Gives all of them the order at once, because one may wait for another. Fails with the first that does.
    pub fn order<T: Send>(&self, order: impl Fn(Controlled) -> rfabric::Result<T> + Sync) -> Result<Vec<T>> {
        Ok(self
            .try_each(order)
            .into_iter()
            .map(|(pid, it)| it.map_err(|error| refusal(pid, &error)))
            .collect::<Result<_, _>>()?)
    }

    /// Resumes those that still exist. One that fails keeps none of the others from it.
    pub fn rejoin(&self, moves: &[Move]) -> (Vec<Renumbering>, Result<()>) {
        let (answers, outcome) = self.order_survivors(|rank| rank.rejoin(moves));
        (answers.concat(), outcome)
    }

    pub fn settle(&self, numbers: &[Renumbering]) -> Result<()> {
        self.order_survivors(|rank| rank.settle(numbers)).1
    }

    /// Ranks that run may end at any time.
    fn order_survivors<T: Send>(
        &self,
        order: impl Fn(Controlled) -> rfabric::Result<T> + Sync,
    ) -> (Vec<T>, Result<()>) {
        const PF_EXITING: u32 = 4;
        let is_alive = |pid| Process::new(pid).and_then(|it| it.stat()).is_ok_and(|stat| stat.flags & PF_EXITING == 0);
        let (mut answers, mut outcome) = (Vec::new(), Ok(()));
        for (pid, answer) in self.try_each(order) {
            match answer {
                Ok(answer) => answers.push(answer),
                Err(error) if outcome.is_ok() && is_alive(pid) => outcome = Err(refusal(pid, &error).into()),
                Err(_) => {}
            }
        }
        (answers, outcome)
    }

    fn try_each<T: Send>(
        &self,
        order: impl Fn(Controlled) -> rfabric::Result<T> + Sync,
    ) -> Vec<(i32, rfabric::Result<T>)> {
        let give = |pid| {
            act_as_owner(pid);
            order(Controlled(pid as u32))
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = self.pids.iter().map(|&pid| (pid, scope.spawn(move || give(pid)))).collect();
            threads
                .into_iter()
                .map(|(pid, it)| (pid, it.join().unwrap_or_else(|_| Err(ErrorKind::Io.into()))))
                .collect()
        })
    }
}

fn refusal(pid: i32, error: &rfabric::Error) -> String {
    let name = Process::new(pid).and_then(|process| process.stat()).map(|stat| format!(" ({})", stat.comm));
    format!("process {pid}{}: {error}", name.unwrap_or_default())
}

/// A rank obeys only its own user, whom root becomes on this thread. If that fails, the rank's refusal says so.
fn act_as_owner(pid: i32) {
    if let Some(status) = Process::new(pid).and_then(|it| it.status()).ok().filter(|_| geteuid().is_root()) {
        _ = set_thread_res_gid(None, Gid::from_raw(status.egid), None);
        _ = set_thread_res_uid(None, Uid::from_raw(status.euid), None);
    }
}
