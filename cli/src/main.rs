//! The `rfabric` command.

mod bench;
mod conform;
mod control;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use rfabric::raw::Registry;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// libfabric, written anew in Rust.
#[derive(Parser)]
#[command(name = "rfabric", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Time latency, message rate and bandwidth between two processes on this host
    Bench(bench::Options),
    /// Check a provider against libfabric's manual
    Conform(conform::Options),
    /// Make running processes ready for a checkpoint
    Suspend(control::SuspendOptions),
    /// Let suspended or restored processes carry on
    Resume(control::Processes),
    /// Show a running process's endpoints, peers, queues and cache
    Status(control::StatusOptions),
}

/// Whose providers a command works with.
#[derive(Args, Clone)]
struct Source {
    /// Use the providers of this libfabric.so.1 in place of the built-in ones
    #[arg(long, value_name = "PATH")]
    library: Option<PathBuf>,
}

impl Source {
    /// The providers, and whether they are rfabric's.
    fn load(&self) -> Result<(Registry, bool)> {
        let Some(path) = &self.library else { return Ok((rfabric::registry(), true)) };
        let library = prov_ofi::Library::load(path)?;
        Ok((library.providers().into_iter().collect(), library.is_rfabric()))
    }
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Bench(options) => bench::run(&options),
        Command::Conform(options) => conform::run(&options),
        Command::Suspend(options) => Ok(control::suspend(&options)),
        Command::Resume(processes) => Ok(control::resume(&processes)),
        Command::Status(options) => control::status(&options),
    };
    outcome.unwrap_or_else(|error| {
        // Whoever closed the pipe has read enough.
        if error.downcast_ref::<std::io::Error>().is_none_or(|error| error.kind() != std::io::ErrorKind::BrokenPipe) {
            eprintln!("rfabric: {error}");
        }
        ExitCode::from(2)
    })
}
