//! `--report`: one plain text that says what was tried, on what, and how it went.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use rfabric::raw::Printable;
use rfabric_conformance::{Outcome, Verdict};

use crate::Result;
use crate::doctor::finding::{self, Finding};
use crate::output::{Destination, lines, remark};
use crate::profile::Profile;

#[derive(Args)]
pub struct Wish {
    /// Also write a report to send to rfabric's developers, with each host's cards, drivers, firmware and settings
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

impl Wish {
    pub fn open(&self, subcommand: &str) -> Result<Report> {
        let open = |path: &PathBuf| Destination::open("--report", path).map(|file| (path.clone(), file));
        let text = format!("Report of rfabric {subcommand}\n").into_bytes();
        Ok(Report { file: self.report.as_ref().map(open).transpose()?, text, ..Report::default() })
    }
}

/// Text from the other host is escaped, and never starts a line.
#[derive(Default)]
pub struct Report {
    file: Option<(PathBuf, Destination)>,
    text: Vec<u8>,
    has_host: bool,
    /// The failed cases of a suite that is running.
    failures: String,
}

impl Report {
    fn heading(&mut self, text: &str) -> Result<()> {
        Ok(writeln!(self.text, "\n== {}", Printable(text))?)
    }

    /// Keeps the file current, because a run that hangs is ended by a signal. `close` tells if it cannot be written.
    fn save(&self, last_case: Option<&str>) {
        let Some((_, file)) = self.file.as_ref().filter(|(_, file)| file.is_replaceable()) else { return };
        let last = last_case.map(|name| format!("  The last case that ended was {name}.\n")).unwrap_or_default();
        _ = file.replace(&[&self.text, format!("\n== The run broke off\n{}{last}", self.failures).as_bytes()].concat());
    }

    /// One more case of a suite has ended.
    pub fn case(&mut self, outcome: &Outcome) {
        if matches!(outcome.verdict, Verdict::Failed(_)) {
            self.failures += &format!("{outcome}\n");
        }
        self.save(Some(&outcome.case.name));
    }

    /// The cards are asked only if there is a file to write.
    pub fn this_host(&mut self) -> Result<()> {
        if self.file.is_some() { self.host(&Profile::of_this_host(None)) } else { Ok(()) }
    }

    pub fn host(&mut self, host: &Profile) -> Result<()> {
        self.heading(&format!("Host {}", host.name))?;
        for (heading, text) in &host.facts {
            writeln!(self.text, "  {:10} {}", Printable(heading).to_string(), Printable(text))?;
        }
        self.has_host = true;
        self.save(None);
        Ok(())
    }

    pub fn findings(&mut self, heading: &str, findings: &[Finding]) -> Result<()> {
        self.heading(heading)?;
        finding::write(&mut anstream::StripStream::new(&mut self.text), findings)?;
        self.save(None);
        Ok(())
    }

    /// The cases that did not pass, and the counts.
    pub fn conformance(&mut self, place: &str, results: &rfabric_conformance::Report) -> Result<()> {
        self.heading(&format!("Conformance of {} {place}: {results}", results.provider))?;
        let skipped = results.outcomes.iter().filter(|outcome| matches!(outcome.verdict, Verdict::Skipped(_)));
        results.failures().chain(skipped).try_for_each(|outcome| writeln!(self.text, "{outcome}"))?;
        self.failures.clear();
        self.save(None);
        Ok(())
    }

    /// Writes it, and passes `outcome` on. A run that broke off is worth a report too.
    pub fn close<T>(mut self, outcome: Result<T>) -> Result<T> {
        if let Err(error) = &outcome {
            if !self.has_host {
                self.this_host()?;
            }
            self.heading("The run broke off")?;
            writeln!(self.text, "{}  {}", self.failures, lines(&error.to_string(), 2))?;
        }
        if let Some((path, file)) = self.file {
            file.replace(&self.text).map_err(|error| format!("--report {}: {error}", path.display()))?;
            remark(format_args!("The report is in {}", path.display()));
        }
        outcome
    }
}
