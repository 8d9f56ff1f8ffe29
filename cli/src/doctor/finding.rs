//! What a check has found, and the report of them all.

use std::fmt::Display;
use std::io::Write;

use rfabric::Fault;
use rfabric::raw::Printable;
use serde::{Deserialize, Serialize};

use crate::output::{BAD, DOUBTFUL, GOOD, HEADING, QUIET, lines};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// Worth knowing, and harmless.
    Note,
    /// Some jobs will fail, or be slow.
    Warning,
    /// Something does not work.
    Problem,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    pub check: String,
    pub text: String,
    pub remedy: Option<String>,
}

impl Level {
    pub fn finding(self, check: &str, text: impl Display) -> Finding {
        Finding { level: self, check: check.to_owned(), text: text.to_string(), remedy: None }
    }

    /// The library's own words for a fault, with its remedy or else with `remedy`.
    pub fn of_fault(self, check: &str, fault: &Fault, remedy: &str) -> Finding {
        let mut fault = fault.clone();
        let remedy = fault.remedy.take().unwrap_or_else(|| remedy.to_owned());
        self.finding(check, crate::output::sentence(&fault)).remedy(remedy)
    }
}

impl Finding {
    pub fn remedy(self, remedy: impl Display) -> Self {
        Self { remedy: Some(remedy.to_string()), ..self }
    }
}

pub fn count(findings: &[Finding], level: Level) -> usize {
    findings.iter().filter(|finding| finding.level == level).count()
}

pub fn write(out: &mut impl Write, findings: &[Finding]) -> std::io::Result<()> {
    let width =
        findings.iter().map(|finding| finding.check.chars().count()).max().unwrap_or(0).min(crate::output::MAX_WIDTH);
    let indent = "problem".len() + 2 + width + 2;
    for Finding { level, check, text, remedy } in findings {
        let (style, word) = match level {
            Level::Ok => (GOOD, "ok"),
            Level::Note => (QUIET, "note"),
            Level::Warning => (DOUBTFUL, "warning"),
            Level::Problem => (BAD, "problem"),
        };
        writeln!(out, "{style}{word:7}{style:#}  {:width$}  {}", Printable(check).to_string(), lines(text, indent))?;
        if let Some(remedy) = remedy {
            writeln!(out, "{:indent$}{HEADING}remedy:{HEADING:#} {}", "", lines(remedy, indent))?;
        }
    }
    let [problems, warnings] =
        [(Level::Problem, "problem"), (Level::Warning, "warning")].map(|(level, word)| match count(findings, level) {
            0 => format!("no {word}s"),
            1 => format!("1 {word}"),
            many => format!("{many} {word}s"),
        });
    writeln!(out, "\n{problems}, {warnings}")
}
