//! Giving orders to another process.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};

use crate::system::Credentials;
use serde_json::{Value, json};

use super::{ENABLED, NAME_PREFIX};
use crate::suspension::job::{Move, Renumbering};
use crate::{Error, ErrorKind, Fault, Rejected, Result};

/// How long an answer may take, beyond the time that its order allows.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_ANSWER_LEN: u64 = 1 << 30;

/// A process, by its id, that runs with `FI_RFABRIC_CONTROL=1` as the same user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Controlled(pub u32);

impl Controlled {
    /// As [`suspend`](crate::suspension::suspend) there. Returns whether the process was running.
    pub fn suspend(self, timeout: Duration) -> Result<bool> {
        Ok(self.give(Order::Suspend(timeout))?.answer()? == true)
    }

    /// As [`resume`](crate::suspension::resume) there.
    pub fn resume(self) -> Result<()> {
        self.give(Order::Resume(&[]))?.answer().map(drop)
    }

    /// As [`status`](crate::suspension::status) there.
    pub fn status(self) -> Result<Value> {
        self.give(Order::Status)?.answer()
    }

    /// Does not wait for the answer, because one process may wait for another.
    #[doc(hidden)]
    pub fn give(self, order: Order<'_>) -> Result<Pending> {
        let names = self.socket_names().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Fault::new(ErrorKind::NotFound, "does not exist"),
            _ => Fault::system("cannot be looked into", error).remedy("run this as the user that it belongs to"),
        })?;
        self.give_at(&names, order)
    }

    /// As [`give`](Self::give), for a caller that knows the names of the control sockets which the process holds.
    #[doc(hidden)]
    pub fn give_at(self, names: &[String], order: Order<'_>) -> Result<Pending> {
        let (line, allowed) = match order {
            Order::Pause => ("pause\n".to_owned(), Duration::ZERO),
            Order::Suspend(timeout) => {
                (format!("suspend {}\n", u64::try_from(timeout.as_millis()).unwrap_or(u64::MAX)), timeout)
            }
            Order::Rejoin(moves) => (format!("rejoin {}\n", json!(moves)), Duration::ZERO),
            Order::Resume(numbers) => (format!("resume {}\n", json!(numbers)), Duration::ZERO),
            Order::Status => ("status\n".to_owned(), Duration::ZERO),
        };
        let (socket, patience) = (self.connect(names)?, allowed.saturating_add(PATIENCE));
        // A process that refuses this user hangs up without reading, and its answer still counts.
        _ = socket.set_write_timeout(Some(patience)).and_then(|()| super::send_all(&socket, line.as_bytes()));
        Ok(Pending { socket, patience, given: Instant::now() })
    }

    fn connect(self, names: &[String]) -> Result<UnixStream> {
        let mut unreachable = None;
        for name in names {
            match SocketAddr::from_abstract_name(name).and_then(|address| UnixStream::connect_addr(&address)) {
                // A forked child also holds its parent's socket.
                Ok(socket) if Credentials::of(socket.as_fd())?.process == Some(self.0 as libc::pid_t) => {
                    return Ok(socket);
                }
                Ok(_) => {}
                Err(error) => unreachable = Some(error),
            }
        }
        Err(match unreachable {
            Some(error) => Fault::system("cannot be reached", error)
                .remedy(format!("run this in its network namespace, with nsenter -n -t {}", self.0)),
            None => Fault::new(ErrorKind::ConnectionRefused, "takes no orders")
                .remedy(format!("start it on rfabric with {}=1, and wait until it has opened a fabric", ENABLED.name)),
        }
        .into())
    }

    /// The names of the control sockets that the process holds.
    fn socket_names(self) -> io::Result<Vec<String>> {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", self.0))?;
        let held: HashSet<_> = descriptors.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok()).collect();
        let is_held = |inode| held.contains(std::path::Path::new(&format!("socket:[{inode}]")));
        Ok(sockets(self.0)?.into_iter().filter_map(|(inode, name)| is_held(inode).then_some(name)).collect())
    }
}

/// The names of the control sockets in the network namespace of a process, or of `"self"`, by inode.
#[doc(hidden)]
pub fn sockets(process: impl Display) -> io::Result<HashMap<u64, String>> {
    // The names of other sockets need not be text.
    let table = std::fs::read(format!("/proc/{process}/net/unix"))?;
    let entry = |line: &str| {
        let [inode, name] = line.split_whitespace().skip(6).collect::<Vec<_>>()[..] else { return None };
        let name = name.strip_prefix('@').filter(|name| name.starts_with(NAME_PREFIX))?;
        Some((inode.parse().ok()?, name.to_owned()))
    };
    Ok(String::from_utf8_lossy(&table).lines().filter_map(entry).collect())
}

#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub enum Order<'a> {
    /// The whole job is about to be suspended. That holds until `Resume`.
    Pause,
    Suspend(Duration),
    /// Resume, while the rest of the job may not have, and after its hosts have made these moves.
    Rejoin(&'a [Move]),
    /// With all that the job has answered to `Rejoin`.
    Resume(&'a [Renumbering]),
    Status,
}

/// An order that has been given.
#[derive(Debug)]
#[doc(hidden)]
pub struct Pending {
    socket: UnixStream,
    patience: Duration,
    given: Instant,
}

impl Pending {
    /// The process has hung up when this returns, so the connection cannot block a dump.
    pub fn answer(self) -> Result<Value> {
        let (Self { socket, patience, given }, mut answer) = (self, Vec::new());
        let left = patience.saturating_sub(given.elapsed()).max(Duration::from_millis(1));
        let read =
            socket.set_read_timeout(Some(left)).and_then(|()| socket.take(MAX_ANSWER_LEN).read_to_end(&mut answer));
        let mut answer: Value = serde_json::from_slice(&answer).map_err(|_| match read {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Fault::new(ErrorKind::TimedOut, format!("gave no answer in {} s", patience.as_secs()))
                    .remedy("check that it is not stopped, by a signal or a debugger")
            }
            _ => Fault::new(ErrorKind::ConnectionReset, "hung up without an answer, and may have ended"),
        })?;
        let Some(errno) = answer["errno"].as_i64() else { return Ok(answer["result"].take()) };
        let kind =
            ErrorKind::ALL.iter().copied().find(|kind| i64::from(kind.errno()) == errno).unwrap_or(ErrorKind::Io);
        let read_fault = |fault: &Value| {
            let [field, value, reason, accepted, remedy, cause] =
                ["field", "value", "reason", "accepted", "remedy", "cause"]
                    .map(|part| fault[part].as_str().map(str::to_owned));
            Fault {
                field,
                rejected: value.map(Rejected::Value),
                accepted,
                remedy,
                cause,
                ..Fault::new(kind, reason.unwrap_or_default())
            }
        };
        Err(Error::with_faults(kind, answer["faults"].as_array().into_iter().flatten().map(read_fault).collect()))
    }
}
