//! `rfabric conform`.

pub mod plan;

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use plan::{MOST_PATIENCE, Plan, USUAL_PATIENCE, place_of, with_progress};
use rfabric_conformance::{Outcome, Role, Suite, Verdict};

use crate::meeting::Place;
use crate::output::Destination;
use crate::profile::{self, Profile};
use crate::report::{Report, Wish};
use crate::{Result, Source};

const EXAMPLES: &str = "Examples:
  rfabric conform --provider tcp
  rfabric conform --listen           on one host, and then on another:
  rfabric conform --peer node1 --provider verbs --report report.txt";

#[derive(Args)]
#[command(after_long_help = EXAMPLES)]
pub(crate) struct Options {
    /// The provider to judge, such as tcp or shm
    #[arg(long, short, required_unless_present = "listen", conflicts_with = "listen")]
    provider: Option<String>,
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    source: Source,
    /// Use this interface or device
    #[arg(long, short, value_name = "NAME")]
    domain: Option<String>,
    /// Run only the cases whose names contain this; can be repeated
    #[arg(long, short, value_name = "TEXT", conflicts_with = "listen")]
    filter: Vec<String>,
    /// Also write the results to this file, as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    #[command(flatten)]
    report: Wish,
    /// How long a case waits for any one thing; it is ended after three times that
    #[arg(long, value_name = "SECONDS", default_value_t = USUAL_PATIENCE, conflicts_with = "listen")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=MOST_PATIENCE))]
    patience: u64,
    /// Print the cases that pass, too
    #[arg(long, short)]
    verbose: bool,
    /// List the cases with their rules, and run none
    #[arg(long, conflicts_with_all = ["listen", "peer", "report"])]
    list: bool,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let provider = options.provider.as_deref().unwrap_or_default().trim().to_owned();
    let plan = Plan { provider, filters: options.filter.clone(), patience: options.patience };
    let (suite, _) = plan.suite(&options.source, options.domain.as_deref())?;
    if options.list {
        suite
            .cases()
            .iter()
            .try_for_each(|case| writeln!(stdout(), "{:32}{:16}{}", case.name, case.page, case.rule))?;
        return Ok(ExitCode::SUCCESS);
    }
    if Suite::is_worker() {
        // It ends the process with its case's verdict.
        return Ok(suite.run(|_| {}).map(|_| ExitCode::SUCCESS)?);
    }
    if options.provider.is_some() {
        suite.probe()?;
    }

    let junit = options.junit.as_ref().map(|path| Destination::open("--junit", path)).transpose()?;
    let mut report = options.report.open("conform")?;
    let results = judge(options, plan, suite, &mut report);
    let results = report.close(results)?;
    if let Some(file) = junit {
        let mut xml = Vec::new();
        results.write_junit(&mut xml)?;
        file.replace(&xml)?;
    }
    writeln!(stdout(), "{results}")?;
    Ok(crate::status(results.failures().next().is_none()))
}

fn judge(options: &Options, plan: Plan, suite: Suite, report: &mut Report) -> Result<rfabric_conformance::Report> {
    let print = |outcome: &Outcome| {
        if options.verbose || outcome.verdict != Verdict::Passed {
            // If nobody is reading, the last line fails too and ends the command.
            _ = writeln!(stdout(), "{outcome}");
        }
    };
    let Some(mut channel) = options.place.meet("conform")? else {
        report.this_host()?;
        let place = place_of(&suite, &options.source)?;
        let results = with_progress(suite.cases().len(), report, print, |on_outcome| suite.run(on_outcome))?;
        return report.conformance(&format!("on {place}"), &results).map(|()| results);
    };
    let this = Profile::of_this_host(channel.local);
    let that = channel.swap(&this)?;
    let (role, plan, mut hosts) = match options.place.peer {
        Some(_) => (Role::Initiator, channel.tell(&plan).map(|()| plan)?, [this, that]),
        None => (Role::Target, channel.hear()?, [that, this]),
    };
    profile::tell_apart(hosts.each_mut());
    hosts.iter().try_for_each(|host| report.host(host))?;
    if profile::is_out_of_reach(&plan.provider.to_ascii_lowercase(), hosts.each_ref()) {
        return Err(format!("{} reaches only one host and network namespace", plan.provider).into());
    }
    plan.run_between(&mut channel, role, (&options.source, options.domain.as_deref()), report, print)
}
