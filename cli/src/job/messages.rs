//! What the command and its agents say to each other, as lines of JSON.

use std::io::{BufRead, Read, Write};
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Duration;

use rfabric::raw::suspension::job::{Move, Renumbering};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::directory::{Part, Place};
use super::roster::{Origin, Root};
use crate::Result;

/// An agent's first line. A remote shell may print others before it.
pub const GREETING: &str = concat!("rfabric agent ", env!("CARGO_PKG_VERSION"));
pub const MAX_LINE_LEN: u64 = 64 << 20;

/// An agent's first order.
#[derive(Serialize, Deserialize)]
pub enum Task {
    Dump(Box<DumpTask>),
    Load(Box<LoadTask>),
    /// Run a launcher's command line, apart from the remote shell.
    Start(String),
}

#[derive(Serialize, Deserialize)]
pub struct DumpTask {
    pub root: Root,
    pub place: Place,
    /// The agent fills it in.
    pub origin: Origin,
    /// The generation that the manifest names so far, if that is known. Others are left from failures.
    pub previous: Option<String>,
    pub criu: Option<PathBuf>,
    pub leaves_running: bool,
}

#[derive(Serialize, Deserialize)]
pub struct LoadTask {
    pub part: Part,
    pub place: Place,
    pub criu: Option<PathBuf>,
    /// The descriptors for the job's input and output, where the agent is the command's child.
    pub streams: Option<[RawFd; 2]>,
}

/// The later orders. Each is answered, but for `Signal`.
#[derive(Clone, Serialize, Deserialize)]
pub enum Step {
    Pause,
    Suspend(Duration),
    /// Stop the processes that have a connection to another host, so that both of its ends are saved in one state.
    Stop,
    /// Have CRIU dump or restore, up to where it would let the processes go.
    Freeze,
    Thaw,
    /// Resume the ranks, after these moves. A dump that has not finished is called off.
    Rejoin(Vec<Move>),
    /// All ranks have, and these of their endpoints have new numbers.
    Settle(Vec<Renumbering>),
    /// Put the part on the disk for good, and describe it.
    Seal,
    /// The manifest may name the part from now on.
    Keep,
    /// It does, so the others can go.
    Prune,
    End,
    /// One of the terminal's is for the root's whole process group.
    Signal {
        number: i32,
        is_terminals: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Done,
    Ranks(usize),
    /// For how long CRIU has worked.
    Took(Duration),
    Moves(Vec<Move>),
    Rejoined(Vec<Renumbering>),
    Sealed(Box<Part>),
    Started(Root),
    /// The part's root has ended, with this status of `wait`.
    Exited(i32),
    Failed(String),
}

pub fn write(mut to: impl Write, message: &impl Serialize) -> Result<()> {
    to.write_all((serde_json::to_string(message)? + "\n").as_bytes())?;
    Ok(to.flush()?)
}

/// `None` once the other side has gone.
pub fn read<T: DeserializeOwned>(from: impl BufRead) -> Option<T> {
    let mut line = Vec::new();
    Read::take(from, MAX_LINE_LEN).read_until(b'\n', &mut line).ok()?;
    serde_json::from_slice(&line).ok()
}
