//! Giving orders to another process.

use std::collections::HashSet;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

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
        let milliseconds = u64::try_from(timeout.as_millis()).unwrap_or(u64::MAX);
        Ok(self.order(&format!("suspend {milliseconds}\n"), timeout)? == true)
    }

    /// As [`resume`](crate::suspension::resume) there.
    pub fn resume(self) -> Result<()> {
        self.order("resume\n", Duration::ZERO).map(drop)
    }

    /// Says that the whole job is about to be suspended. That holds until [`settle`](Self::settle).
    #[doc(hidden)]
    pub fn pause(self) -> Result<()> {
        self.order("pause\n", Duration::ZERO).map(drop)
    }

    /// Resumes, while the rest of the job may not have, and after its hosts have made these `moves`.
    #[doc(hidden)]
    pub fn rejoin(self, moves: &[Move]) -> Result<Vec<Renumbering>> {
        let numbers = self.order(&format!("rejoin {}\n", json!(moves)), Duration::ZERO)?;
        Ok(serde_json::from_value(numbers).map_err(|_| Fault::new(ErrorKind::Protocol, "gave a malformed answer"))?)
    }

    /// As [`resume`](Self::resume), with all that [`rejoin`](Self::rejoin) has given.
    #[doc(hidden)]
    pub fn settle(self, numbers: &[Renumbering]) -> Result<()> {
        self.order(&format!("resume {}\n", json!(numbers)), Duration::ZERO).map(drop)
    }

    /// As [`status`](crate::suspension::status) there.
    pub fn status(self) -> Result<Value> {
        self.order("status\n", Duration::ZERO)
    }

    /// The process has hung up when this returns, so the connection cannot block a dump.
    fn order(self, order: &str, allowed: Duration) -> Result<Value> {
        let (socket, patience, mut answer) = (self.connect()?, allowed.saturating_add(PATIENCE), Vec::new());
        // A process that refuses this user hangs up without reading, and its answer still counts.
        _ = socket.set_write_timeout(Some(patience)).and_then(|()| super::send_all(&socket, order.as_bytes()));
        let read =
            socket.set_read_timeout(Some(patience)).and_then(|()| socket.take(MAX_ANSWER_LEN).read_to_end(&mut answer));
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

    fn connect(self) -> Result<UnixStream> {
        let names = self.socket_names().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Fault::new(ErrorKind::NotFound, "does not exist"),
            _ => Fault::system("cannot be looked into", error).remedy("run this as the user that it belongs to"),
        })?;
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
        let table = std::fs::read(format!("/proc/{}/net/unix", self.0))?;
        let name_in = |line: &str| {
            let [inode, name] = line.split_whitespace().skip(6).collect::<Vec<_>>()[..] else { return None };
            let name = name.strip_prefix('@').filter(|name| name.starts_with(NAME_PREFIX))?;
            held.contains(std::path::Path::new(&format!("socket:[{inode}]"))).then(|| name.to_owned())
        };
        Ok(String::from_utf8_lossy(&table).lines().filter_map(name_in).collect())
    }
}
