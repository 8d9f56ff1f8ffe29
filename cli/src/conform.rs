//! `rfabric conform`.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use rfabric_conformance::{Suite, Verdict};

use crate::output::{Destination, progress_bar};
use crate::{Result, Source};

#[derive(Args)]
pub(crate) struct Options {
    /// The provider to judge, such as tcp or shm
    #[arg(long, short)]
    provider: String,
    #[command(flatten)]
    source: Source,
    /// Use this interface or device
    #[arg(long, short, value_name = "NAME")]
    domain: Option<String>,
    /// Run only the cases whose names contain this; can be repeated
    #[arg(long, short, value_name = "TEXT")]
    filter: Vec<String>,
    /// Also write the results to this file, as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// How long a case waits for any one thing; it is ended after three times that
    #[arg(long, value_name = "SECONDS", default_value_t = 20, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    patience: u64,
    /// Print the cases that pass, too
    #[arg(long, short)]
    verbose: bool,
    /// List the cases with their rules, and run none
    #[arg(long)]
    list: bool,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let (registry, ours) = options.source.load()?;
    let mut suite = Suite::named(registry, options.provider.trim())
        .with_promises(ours)
        .patience(Duration::from_secs(options.patience));
    suite = options.filter.iter().fold(suite, |suite, text| suite.filter(text));
    suite = options.domain.iter().fold(suite, |suite, name| suite.domain(name));
    if options.list {
        suite
            .cases()
            .iter()
            .try_for_each(|case| writeln!(stdout(), "{:32}{:16}{}", case.name, case.page, case.rule))?;
        return Ok(ExitCode::SUCCESS);
    }

    let junit = options.junit.as_ref().filter(|_| !Suite::is_worker());
    let junit = junit.map(|path| Destination::open("--junit", path)).transpose()?;

    let progress = progress_bar(suite.cases().len())?;
    let report = suite.run(|outcome| {
        if options.verbose || outcome.verdict != Verdict::Passed {
            // If nobody is reading, the last line fails too and ends the command.
            let _ = progress.suspend(|| writeln!(stdout(), "{outcome}"));
        }
        progress.set_message(outcome.case.name.clone());
        progress.inc(1);
    });
    progress.finish_and_clear();
    let report = report?;
    if let Some(file) = junit {
        let mut xml = Vec::new();
        report.write_junit(&mut xml)?;
        file.replace(&xml)?;
    }
    writeln!(stdout(), "{report}")?;
    Ok(crate::status(report.failures().next().is_none()))
}
