//! Checkpointing and restoring whole jobs.
//!
//! A job has a *part*, which is a tree of processes, on each of its hosts. The command starts an *agent* for each
//! part, and leads them through the steps together. An agent that loses the command undoes what it has done.

mod addresses;
pub mod agent;
mod agents;
pub mod checkpoint;
pub mod criu;
mod directory;
mod dump;
mod files;
mod load;
mod messages;
mod namespaces;
mod ranks;
mod relay;
pub mod remote_shell;
pub mod restore;
pub mod roster;
pub mod schedule;
mod sockets;
pub mod streams;
pub mod supervision;
mod tree;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use crate::Result;

/// CRIU and launchers run this program with arguments of their own.
pub fn play_helper() -> Option<Result<ExitCode>> {
    criu::play_hook().or_else(remote_shell::play)
}

/// This command's file, or the one that an upgrade has put in its place.
fn program() -> Result<PathBuf> {
    let path = std::env::current_exe()?;
    Ok(path.to_str().and_then(|it| it.strip_suffix(" (deleted)")).map_or(path.clone(), PathBuf::from))
}

/// For `map_err`: says what could not be done to `path`.
fn cannot<E: Display>(verb: &str, path: &Path) -> impl Fn(E) -> String {
    move |error| format!("cannot {verb} {}: {error}", path.display())
}
