//! The conformance suite between two hosts, as one finding.

use rfabric_conformance::Role;

use super::finding::{Finding, Level};
use crate::conform::plan::{Plan, USUAL_PATIENCE};
use crate::meeting::Channel;
use crate::report::Report;
use crate::{Result, Source};

/// How many of the cases that fail a finding names. The report has them all.
const MOST_NAMES: usize = 5;

/// Both hosts run this at once.
pub fn examine(channel: &mut Channel, role: Role, provider: &str, report: &mut Report) -> Result<Finding> {
    let plan = Plan { provider: provider.to_owned(), filters: Vec::new(), patience: USUAL_PATIENCE };
    let results = plan.run_between(channel, role, (&Source::default(), None), report, |_| {})?;
    let failed: Vec<_> = results.failures().take(MOST_NAMES).map(|outcome| &*outcome.case.name).collect();
    Ok(match failed[..] {
        [] => Level::Ok.finding(provider, format!("conformance: {results}")),
        _ => Level::Problem
            .finding(provider, format!("conformance: {results}; the failures include {}", failed.join(", ")))
            .remedy("send rfabric's developers the file that --report writes"),
    })
}
