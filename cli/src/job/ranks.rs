//! The processes of a part that have opened a fabric, and orders to all of them.

use std::collections::BTreeSet;

use procfs::process::Process;
use rfabric::Controlled;
use rfabric::raw::suspension::control::{self, Order, Pending};
use rfabric::raw::suspension::job::{Move, Renumbering};
use rustix::process::{Gid, Uid, getegid, geteuid};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};
use serde_json::Value;

use super::tree;
use crate::Result;

/// All that an order needs, since looking it up would take long among ranks that spin.
struct Rank {
    pid: i32,
    socket: String,
    owner: (Uid, Gid),
}

impl Rank {
    /// A rank obeys only its own user, whom root becomes for a moment. If that fails, the rank's refusal says so.
    fn give(&self, order: Order<'_>) -> rfabric::Result<Pending> {
        let (own, (user, group)) = ((geteuid(), getegid()), self.owner);
        let give = || Controlled(self.pid as u32).give_at(std::slice::from_ref(&self.socket), order);
        if !own.0.is_root() || user.is_root() {
            return give();
        }
        _ = set_thread_res_gid(None, group, None).and_then(|()| set_thread_res_uid(None, user, None));
        let given = give();
        _ = set_thread_res_uid(None, own.0, None).and_then(|()| set_thread_res_gid(None, own.1, None));
        given
    }
}

#[derive(Default)]
pub struct Ranks(Vec<Rank>);

impl Ranks {
    pub fn among(tree: &[tree::Process]) -> Result<Self> {
        let (mut ranks, mut sockets) = (Vec::new(), control::sockets("self")?);
        // A forked child also holds its parent's socket, and comes later.
        for process in tree {
            if let Some(socket) = tree::sockets(process).iter().filter_map(|inode| sockets.remove(inode)).max()
                && let Some(owner) = owner_of(process.pid)
            {
                ranks.push(Rank { pid: process.pid, socket, owner });
            }
        }
        Ok(Self(ranks))
    }

    /// CRIU gives ranks their user only as it lets them run.
    pub fn review_owners(&mut self) {
        for rank in &mut self.0 {
            rank.owner = owner_of(rank.pid).unwrap_or(rank.owner);
        }
    }

    pub fn pids(&self) -> Vec<i32> {
        self.0.iter().map(|rank| rank.pid).collect()
    }

    /// The names of their control sockets.
    pub fn sockets(&self) -> BTreeSet<String> {
        self.0.iter().map(|rank| rank.socket.clone()).collect()
    }

    /// One that is stopped would keep the others waiting for its answer.
    pub fn check_running(&self) -> Result<()> {
        let mut stats = self.0.iter().filter_map(|rank| Process::new(rank.pid).and_then(|it| it.stat()).ok());
        let Some(stopped) = stats.find(|stat| matches!(stat.state, 'T' | 't')) else { return Ok(()) };
        Err(format!("process {} ({}) is stopped, by a signal or a debugger", stopped.pid, stopped.comm).into())
    }

    /// Fails with the first that does.
    pub fn order(&self, order: Order<'_>) -> Result<Vec<Value>> {
        self.answers(order).map(|(pid, answer)| answer.map_err(|error| refusal(pid, &error).into())).collect()
    }

    /// Resumes those that still exist. One that fails keeps none of the others from it.
    pub fn rejoin(&self, moves: &[Move]) -> (Vec<Renumbering>, Result<()>) {
        let (answers, outcome) = self.order_survivors(Order::Rejoin(moves));
        match serde_json::from_value::<Vec<Vec<_>>>(answers.into()) {
            Ok(numbers) => (numbers.concat(), outcome),
            Err(error) => (Vec::new(), Err(format!("a rank gave a malformed answer: {error}").into())),
        }
    }

    pub fn settle(&self, numbers: &[Renumbering]) -> Result<()> {
        self.order_survivors(Order::Resume(numbers)).1
    }

    /// Ranks that run may end at any time.
    fn order_survivors(&self, order: Order<'_>) -> (Vec<Value>, Result<()>) {
        const PF_EXITING: u32 = 4;
        let is_alive = |pid| Process::new(pid).and_then(|it| it.stat()).is_ok_and(|stat| stat.flags & PF_EXITING == 0);
        let (mut answers, mut outcome) = (Vec::new(), Ok(()));
        for (pid, answer) in self.answers(order) {
            match answer {
                Ok(answer) => answers.push(answer),
                Err(error) if outcome.is_ok() && is_alive(pid) => outcome = Err(refusal(pid, &error).into()),
                Err(_) => {}
            }
        }
        (answers, outcome)
    }

    fn answers(&self, order: Order<'_>) -> impl Iterator<Item = (i32, rfabric::Result<Value>)> {
        self.pids().into_iter().zip(crate::control::answers(self.0.iter().map(|rank| rank.give(order))))
    }
}

fn owner_of(pid: i32) -> Option<(Uid, Gid)> {
    let status = Process::new(pid).and_then(|process| process.status()).ok()?;
    Some((Uid::from_raw(status.euid), Gid::from_raw(status.egid)))
}

fn refusal(pid: i32, error: &rfabric::Error) -> String {
    let name = Process::new(pid).and_then(|process| process.stat()).map(|stat| format!(" ({})", stat.comm));
    format!("process {pid}{}: {error}", name.unwrap_or_default())
}
