//! One run of the suite, on this host or together with another.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::time::Duration;

use rfabric_conformance::{Outcome, Report, Role, Suite};
use serde::{Deserialize, Serialize};

use crate::meeting::Channel;
use crate::output::progress_bar;
use crate::{Result, Source};

/// In seconds.
pub const USUAL_PATIENCE: u64 = 20;
pub const MOST_PATIENCE: u64 = 86_400;

/// All that the calling host chooses. The library and the device are each host's own choice.
#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub provider: String,
    pub filters: Vec<String>,
    /// In seconds.
    pub patience: u64,
}

impl Plan {
    /// The suite, and whether the library is rfabric.
    pub fn suite(&self, source: &Source, domain: Option<&str>) -> Result<(Suite, bool)> {
        let (registry, ours) = source.load()?;
        let mut suite = Suite::named(registry, &self.provider).with_promises(ours);
        suite = suite.patience(Duration::from_secs(self.patience()));
        suite = self.filters.iter().fold(suite, |suite, text| suite.filter(text));
        Ok((domain.into_iter().fold(suite, Suite::domain), ours))
    }

    fn patience(&self) -> u64 {
        self.patience.clamp(1, MOST_PATIENCE)
    }

    /// Both hosts run this at once, and get the same results, which are added to `report`.
    pub fn run_between(
        &self,
        channel: &mut Channel,
        role: Role,
        (source, domain): (&Source, Option<&str>),
        report: &mut crate::report::Report,
        print: impl FnMut(&Outcome),
    ) -> Result<Report> {
        let ready = self.suite(source, domain).and_then(|(suite, ours)| Ok((place_of(&suite, source)?, ours, suite)));
        let told = ready.as_ref().map(|(place, ours, _)| (place.clone(), *ours)).map_err(ToString::to_string);
        // The suite's first note is the initiator's, and must not come before the target has read this line.
        let theirs = match role {
            Role::Initiator => channel.swap(&told)?,
            Role::Target => channel.hear().and_then(|theirs| channel.tell(&told).map(|()| theirs))?,
        };
        let (here, ours, suite) = ready?;
        let (there, theirs): (String, bool) =
            theirs.map_err(|why: String| format!("the other host cannot run the suite: {why}"))?;
        let suite = suite.with_promises(ours && theirs);

        // Each value is joined to its option, so that none can be taken for another.
        let mut arguments: Vec<OsString> = vec![
            "conform".into(),
            format!("--provider={}", self.provider).into(),
            format!("--patience={}", self.patience()).into(),
        ];
        arguments.extend(domain.map(|name| format!("--domain={name}").into()));
        arguments
            .extend(source.library.as_ref().map(|path| OsString::from_iter(["--library=".as_ref(), path.as_os_str()])));
        // One more case first tries whether the hosts reach each other.
        let count = suite.cases().len() + 1;
        let results = with_progress(count, report, print, |on_outcome| {
            suite.run_between(channel.as_fd(), role, &arguments, on_outcome)
        })?;
        let [from, to] = if role == Role::Initiator { [here, there] } else { [there, here] };
        report.conformance(&format!("from {from} to {to}"), &results).map(|()| results)
    }
}

/// The interface or device that the suite will use, and the library if that is another.
pub fn place_of(suite: &Suite, source: &Source) -> Result<String> {
    let library = source.library.as_ref().map(|path| format!(" ({})", path.display()));
    Ok(suite.probe()?.domain.name.unwrap_or_default() + &library.unwrap_or_default())
}

/// Shows a bar while `run` reports `count` cases.
pub fn with_progress(
    count: usize,
    report: &mut crate::report::Report,
    mut print: impl FnMut(&Outcome),
    run: impl FnOnce(&mut dyn FnMut(&Outcome)) -> rfabric::Result<Report>,
) -> Result<Report> {
    let progress = progress_bar(count)?;
    let results = run(&mut |outcome| {
        progress.suspend(|| print(outcome));
        report.case(outcome);
        progress.set_message(outcome.case.name.clone());
        progress.inc(1);
    });
    progress.finish_and_clear();
    Ok(results?)
}
