//! `rfabric doctor`: what breaks fabrics, each with its remedy.

mod between;
mod conformance;
pub mod finding;
mod interfaces;
mod kernel;
mod loader;
mod rails;
mod rdma;
mod trial;
mod upstream;
mod variables;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use finding::{Finding, Level};
use serde_json::json;

use crate::job::criu::Criu;
use crate::meeting::Place;
use crate::output::print_json;
use crate::report::{Report, Wish};
use crate::{Result, status, values};

const EXAMPLES: &str = "Examples:
  rfabric doctor
  rfabric doctor ./my_mpi_program
  rfabric doctor --listen            on one host, and then on another:
  rfabric doctor --peer node1
  rfabric doctor --peer node1 --conform --report report.txt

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
    /// Then run the conformance suite between the hosts, on each provider that connects them
    #[arg(long, requires = "peer")]
    conform: bool,
    #[command(flatten)]
    report: Wish,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let program = options.program.as_deref().map(loader::find).transpose()?;
    let plan = between::Plan::new(&options.provider, options.timeout, options.conform)?;
    let mut report = options.report.open("doctor")?;
    let findings = examine(&plan, program).and_then(|findings| widen(options, &plan, findings, &mut report));
    let findings = report.close(findings)?;
    let [problems, warnings] = [Level::Problem, Level::Warning].map(|level| finding::count(&findings, level));
    match options.json {
        true => print_json(&json!({"findings": findings, "problems": problems, "warnings": warnings}))?,
        false => finding::write(&mut anstream::stdout().lock(), &findings)?,
    }
    Ok(status(problems == 0))
}

fn examine(plan: &between::Plan, program: Option<PathBuf>) -> Result<Vec<Finding>> {
    // The library would print each bad setting that it meets, which the report does better.
    rfabric::raw::log::hold_announcements();
    let (passed_through, upstream) = upstream::examine();
    let (has_rdma, mut ports) = rdma::examine();
    if !passed_through.is_empty() && !rfabric::upstream::Device::survey().is_empty() {
        // The other libfabric has the device, and what verbs makes of it does not stop a job.
        ports.retain(|_| has_rdma);
        ports.iter_mut().for_each(|finding| finding.level = finding.level.min(Level::Note));
    }
    let kernel = kernel::examine(has_rdma);
    let (interfaces, providers) = (interfaces::examine(), between::examine_alone(plan, &passed_through)?);
    let program = program.as_deref().map(loader::examine).into_iter().collect();
    Ok([kernel, vec![checkpoints()], interfaces, ports, upstream, variables::examine(), providers, program].concat())
}

fn checkpoints() -> Finding {
    match Criu::find(None) {
        Ok(criu) => Level::Ok.finding("checkpoints", format!("{criu} can dump and restore this user's jobs")),
        Err(lack) => Level::Note.finding("checkpoints", lack.reason).remedy(lack.remedy),
    }
}

/// The findings on both hosts, if there is another, and otherwise those of this one.
fn widen(options: &Options, plan: &between::Plan, findings: Vec<Finding>, report: &mut Report) -> Result<Vec<Finding>> {
    match options.place.meet("doctor")? {
        Some(channel) => between::examine(channel, options.place.peer.is_some().then_some(plan), findings, report),
        None => {
            report.this_host()?;
            report.findings("Findings", &findings).map(|()| findings)
        }
    }
}
