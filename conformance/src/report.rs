//! The results of a run.

use std::fmt;
use std::time::Duration;

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use crate::Case;

/// How a case ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The rule held.
    Passed,
    /// It did not, or the case crashed or hung, as this says.
    Failed(String),
    /// The case does not apply, for this reason.
    Skipped(String),
}

/// One case that was run. It displays as one line, with the rule and the reason after a failure.
#[derive(Clone)]
#[non_exhaustive]
pub struct Outcome {
    /// The case.
    pub case: Case,
    /// How it ended.
    pub verdict: Verdict,
    /// How long it took.
    pub time: Duration,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Case { name, page, rule, .. } = &self.case;
        match &self.verdict {
            Verdict::Passed => write!(f, "pass  {name}"),
            Verdict::Skipped(reason) => {
                write!(f, "skip  {name}: {}", fabric_core::Printable(reason.lines().next().unwrap_or_default()))
            }
            Verdict::Failed(reason) => {
                write!(f, "FAIL  {name}\n      {page}: {rule}")?;
                reason.lines().try_for_each(|line| write!(f, "\n      {}", fabric_core::Printable(line)))
            }
        }
    }
}

/// Every case of a run. It displays as "N passed, N failed, N skipped".
#[derive(Clone)]
#[non_exhaustive]
pub struct Report {
    /// The provider that was judged.
    pub provider: String,
    /// The cases, in the order in which they ran.
    pub outcomes: Vec<Outcome>,
}

impl Report {
    /// The cases that failed.
    pub fn failures(&self) -> impl Iterator<Item = &Outcome> {
        self.outcomes.iter().filter(|outcome| matches!(outcome.verdict, Verdict::Failed(_)))
    }

    /// The number of cases that passed.
    pub fn passed(&self) -> usize {
        self.outcomes.iter().filter(|outcome| outcome.verdict == Verdict::Passed).count()
    }

    /// Writes it as JUnit XML.
    pub fn write_junit(&self, writer: impl std::io::Write) -> std::io::Result<()> {
        let mut suite = TestSuite::new(&self.provider);
        for Outcome { case, verdict, time } in &self.outcomes {
            let (mut status, reason) = match verdict {
                Verdict::Passed => (TestCaseStatus::success(), ""),
                Verdict::Failed(reason) => (TestCaseStatus::non_success(NonSuccessKind::Failure), &**reason),
                Verdict::Skipped(reason) => (TestCaseStatus::skipped(), &**reason),
            };
            status.set_message(reason.lines().next().unwrap_or_default());
            status.set_description(format!("{}: {}\n{reason}", case.page, case.rule));
            let mut entry = TestCase::new(&case.name, status);
            entry.set_classname(case.page).set_time(*time);
            suite.add_test_case(entry);
        }
        let mut report = quick_junit::Report::new("rfabric conform");
        report.add_test_suite(suite);
        report.serialize(writer).map_err(std::io::Error::other)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (passed, failed) = (self.passed(), self.failures().count());
        write!(f, "{passed} passed, {failed} failed, {} skipped", self.outcomes.len() - passed - failed)
    }
}
