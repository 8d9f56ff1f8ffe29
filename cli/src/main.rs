//! The `rfabric` command.

mod bench;
mod card;
mod conform;
mod control;
mod doctor;
mod endpoints;
mod info;
mod job;
mod key;
mod machine;
mod meeting;
mod output;
mod profile;
mod reference;
mod report;
mod run;
mod system;
mod upstream;
mod values;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use rfabric::raw::Registry;

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

const STATUSES: &str = "Exit status: 0 if all is well, 1 if the answer is no (nothing matches, a check or an order fails), \
    and 2 if the command could not be carried out. `run` and `restore` exit as their job does.";

/// libfabric, written anew in Rust: inspect, diagnose and time a fabric, and run programs on it
#[derive(Parser)]
#[command(name = "rfabric", version, after_long_help = STATUSES, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List providers, devices and ports, or show why hints do not match
    Info(Box<info::Options>),
    /// Check this host, or the way to another, for what breaks fabrics
    Doctor(doctor::Options),
    /// Run an unmodified program on rfabric's libfabric.so.1
    Run(run::Options),
    /// Time latency, message rate and bandwidth, on one host or between two
    Bench(bench::Options),
    /// Check a provider against libfabric's manual, on one host or between two
    Conform(conform::Options),
    /// Show where the key is that admits this user's clients to its servers, or install one
    Key(key::Options),
    /// Save a job that `rfabric run` has started
    Checkpoint(job::checkpoint::Options),
    /// Carry on with a job from its checkpoint
    Restore(job::restore::Options),
    #[command(hide = true)]
    Agent(job::agent::Options),
    /// Make running processes ready for a checkpoint by hand
    Suspend(control::SuspendOptions),
    /// Let suspended or restored processes carry on
    Resume(control::Processes),
    /// Show a running process's endpoints, peers, queues and cache
    Status(control::StatusOptions),
    /// Print a shell's completions for this command
    Completions(reference::Completions),
    /// Write this command's manual pages
    Manual(reference::Manual),
}

/// Whose providers a command works with.
#[derive(Args, Clone, Default)]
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

/// Refuses a name that is none of a provider's.
fn check_provider_names(registry: &Registry, names: &[String]) -> Result<()> {
    let Some(name) = names.iter().find(|name| !registry.knows(name)) else { return Ok(()) };
    let accepted = Vec::from_iter(registry.providers().iter().map(|provider| provider.name())).join(", ");
    let beyond = upstream::other_names(registry, name);
    Err(format!("\"{name}\" is no provider of this library\n  accepted: {accepted}{beyond}").into())
}

fn status(is_well: bool) -> ExitCode {
    if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn main() -> ExitCode {
    let outcome = job::play_helper().unwrap_or_else(|| match Cli::parse().command {
        Command::Info(options) => info::run(&options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Run(options) => run::run(&options),
        Command::Bench(options) => bench::run(&options),
        Command::Conform(options) => conform::run(&options),
        Command::Key(options) => key::run(&options),
        Command::Checkpoint(options) => job::checkpoint::run(&options),
        Command::Restore(options) => job::restore::run(&options),
        Command::Agent(options) => job::agent::run(&options),
        Command::Suspend(options) => Ok(control::suspend(&options)),
        Command::Resume(processes) => Ok(control::resume(&processes)),
        Command::Status(options) => control::status(&options),
        Command::Completions(options) => options.print(),
        Command::Manual(options) => options.write(),
    });
    outcome.unwrap_or_else(|error| {
        // Whoever closed the pipe has read enough.
        if error.downcast_ref::<std::io::Error>().is_none_or(|error| error.kind() != std::io::ErrorKind::BrokenPipe) {
            output::remark(format_args!("rfabric: {}", output::lines(&error.to_string(), 0)));
        }
        ExitCode::from(2)
    })
}
