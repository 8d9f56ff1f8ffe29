//! The message that opens a connection. It carries the memory, and says which protocol that follows.
//! A further byte names the worker that it is for, unless that is the first.

use std::os::fd::BorrowedFd;

use fabric_core::{ErrorKind, Fault, Result};
use fabric_engine::carrier::MAX_WORKERS;

use crate::lane::Lane;

/// The version of everything that two processes share.
const VERSION: u8 = 3;

pub(crate) const GREETING: [u8; 8] = [b'r', b'f', b'a', b'b', b's', b'h', b'm', VERSION];

pub(crate) fn for_worker(worker: u8) -> Vec<u8> {
    GREETING.into_iter().chain((worker > 0).then_some(worker)).collect()
}

/// The worker that a greeting names, and the rest of it.
pub(crate) fn split_worker(bytes: &[u8]) -> (Option<u8>, &[u8]) {
    match bytes.split_last() {
        Some((&worker, rest)) if rest == GREETING && (1..MAX_WORKERS).contains(&worker) => (Some(worker), rest),
        _ => (None, bytes),
    }
}

/// Checks a greeting from `process`, and returns the lane that this side writes to.
pub(crate) fn read(bytes: &[u8], file: Option<BorrowedFd<'_>>, process: Option<libc::pid_t>) -> Result<Lane> {
    let refuse = |what: &str| violation(process, what);
    match bytes.strip_prefix(&GREETING[..GREETING.len() - 1]) {
        Some([VERSION]) => {}
        Some([] | [VERSION, ..]) => return Err(refuse("sent a greeting of a wrong length").into()),
        Some([other, ..]) => {
            let fault = refuse(&format!("speaks version {other} of rfabric's shm protocol")).accepted(VERSION);
            return Err(fault.remedy("use the same version of rfabric in both processes").into());
        }
        None => return Err(stray(process).into()),
    }
    let file = file.ok_or_else(|| refuse("sent no shared memory"))?;
    Lane::adopt(file, |flaw| refuse(&format!("sent shared memory that {flaw}")))
}

/// The fault of bytes that no version sends.
pub(crate) fn stray(process: Option<libc::pid_t>) -> Fault {
    violation(process, "does not speak rfabric's shm protocol")
}

/// The fault of a peer that did `what`.
pub(crate) fn violation(process: Option<libc::pid_t>, what: &str) -> Fault {
    Fault::new(ErrorKind::Protocol, format!("{} {what}", name(process)))
}

/// A peer's process is unknown if that is outside this PID namespace.
pub(crate) fn name(process: Option<libc::pid_t>) -> String {
    process.map_or_else(|| "a process in another PID namespace".to_owned(), |id| format!("process {id}"))
}
