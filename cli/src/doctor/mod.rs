//! `rfabric doctor`: what breaks fabrics, each with its remedy.

mod between;
mod finding;
mod interfaces;
mod kernel;
mod loader;
mod rdma;
mod trial;
mod variables;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use finding::{Finding, Level};
use serde_json::json;

use crate::meeting::Place;
use crate::output::print_json;
use crate::{Result, status, values};

const EXAMPLES: &str = "Examples:
  rfabric doctor
  rfabric doctor ./my_mpi_program
  rfabric doctor --listen            on one host, and then on another:
  rfabric doctor --peer node1

Run it as the job would run: as its user, with its limits and variables, in its container.";

#[derive(Args)]
#[command(after_long_help = EXAMPLES)]
pub struct Options {
    /// Also say which libfabric this program will load
    #[arg(value_hint = clap::ValueHint::CommandName)]
    program: Option<PathBuf>,
    #[command(flatten)]
    place: Place,
    /// The providers to connect on [default: auto,verbs,tcp,shm, and between hosts also udp]
    #[arg(long, short, value_name = "NAMES", value_delimiter = ',', value_parser = values::name, conflicts_with = "listen")]
    provider: Vec<String>,
    /// How long a message may take
    #[arg(long, value_name = "SECONDS", default_value = "4", value_parser = between::patience, conflicts_with = "listen")]
    timeout: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let program = options.program.as_deref().map(loader::find).transpose()?;
    let plan = between::Plan::new(&options.provider, options.timeout)?;
    let mut findings = examine(&plan, program)?;
    if let Some(channel) = options.place.meet("doctor")? {
        findings = between::examine(channel, options.place.peer.is_some().then_some(&plan), findings)?;
    }
    let [problems, warnings] = [Level::Problem, Level::Warning].map(|level| finding::count(&findings, level));
    match options.json {
        true => print_json(&json!({"findings": findings, "problems": problems, "warnings": warnings}))?,
        false => finding::print(&findings)?,
    }
    Ok(status(problems == 0))
}

fn examine(plan: &between::Plan, program: Option<PathBuf>) -> Result<Vec<Finding>> {
    // The library would print each bad setting that it meets, which the report does better.
    rfabric::raw::log::hold_announcements();
    let (has_rdma, ports) = rdma::examine();
    let kernel = kernel::examine(has_rdma);
    let (interfaces, providers) = (interfaces::examine(), between::examine_alone(plan)?);
    let program = program.as_deref().map(loader::examine).into_iter().collect();
    Ok([kernel, interfaces, ports, variables::examine(), providers, program].concat())
}
