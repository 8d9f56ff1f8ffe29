//! Choosing the cases, and running each in a process of its own.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_core::provider::Provider;
use fabric_core::{ErrorKind, Fault, Registry, Result};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use crate::rig::Target;
use crate::{Case, Group, Outcome, Report, Verdict, cases, worker};

/// How much of a case's output is kept.
const MAX_OUTPUT: usize = 64 << 10;

/// The suite, aimed at one provider.
#[must_use]
pub struct Suite {
    target: Target,
    is_foreign: bool,
    promises: bool,
    filters: Vec<String>,
}

impl Suite {
    /// The suite for a provider of your own.
    pub fn of(provider: impl Provider) -> Self {
        let name = provider.name().to_owned();
        Self::named([Arc::new(provider) as _].into_iter().collect(), &name)
    }

    /// The suite for the provider that `name` selects in `registry`.
    pub fn named(registry: Registry, name: &str) -> Self {
        let is_foreign = registry
            .providers()
            .iter()
            .any(|provider| provider.name().eq_ignore_ascii_case(name) && provider.negotiates());
        let target = Target { registry, provider: name.to_owned(), domain: None, patience: Duration::from_secs(20) };
        Self { target, is_foreign, promises: false, filters: Vec::new() }
    }

    /// Also checks what rfabric promises beyond the manual.
    pub fn with_promises(self, promises: bool) -> Self {
        Self { promises, ..self }
    }

    /// Runs the cases whose names contain `text`, and those of any other filter.
    pub fn filter(mut self, text: &str) -> Self {
        self.filters.push(text.trim().to_ascii_lowercase());
        self
    }

    /// Uses this interface or device, in place of the provider's best.
    pub fn domain(mut self, name: &str) -> Self {
        self.target.domain = Some(name.to_owned());
        self
    }

    /// How long a case waits for any one thing, 20 s unless set. A case is ended after three times that.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.target.patience = patience;
        self
    }

    /// The cases that the filters choose.
    pub fn cases(&self) -> Vec<Case> {
        let chosen = |case: &Case| self.filters.is_empty() || self.filters.iter().any(|text| case.name.contains(text));
        cases::all()
            .into_iter()
            .filter(|case| (self.promises || case.group != Group::Promise) && chosen(case))
            .collect()
    }

    /// Runs the suite from a `#[test]`, prints each outcome, and gives the report.
    ///
    /// # Panics
    ///
    /// If a case fails, or none passes.
    pub fn check(self) -> Report {
        let report = self.run_in_test().unwrap_or_else(|error| panic!("{error}"));
        let failures: Vec<_> = report.failures().map(Outcome::to_string).collect();
        assert!(failures.is_empty() && report.passed() > 0, "{}\n{report}", failures.join("\n"));
        report
    }

    /// As [`check`](Self::check), and leaves the judging to the caller.
    pub fn run_in_test(self) -> Result<Report> {
        let thread = std::thread::current();
        let arguments = [thread.name().unwrap_or_default(), "--exact", "--include-ignored", "--nocapture"];
        self.run_with(arguments.map(OsString::from).into(), |outcome| println!("{outcome}"))
    }

    /// Runs the suite from a program's `main`, which must do nothing with an effect before this.
    ///
    /// It is an error if the provider offers no reliable endpoint, or the filters choose no case.
    pub fn run(self, on_outcome: impl FnMut(&Outcome)) -> Result<Report> {
        self.run_with(std::env::args_os().skip(1).collect(), on_outcome)
    }

    /// Whether this process was started to run one case, and so must print nothing of its own.
    pub fn is_worker() -> bool {
        worker::assignment().is_some()
    }

    fn run_with(self, arguments: Vec<OsString>, mut on_outcome: impl FnMut(&Outcome)) -> Result<Report> {
        let cases = self.cases();
        if let Some(name) = worker::assignment() {
            worker::run(cases.iter().find(|case| case.name == name), &self.target);
        }
        if cases.is_empty() {
            let fault = Fault::value(ErrorKind::Invalid, "filter", format!("{:?}", self.filters), "chooses no case");
            return Err(fault.accepted("a part of a case's name, such as \"tagged.\" or \"peek\"").into());
        }
        self.target.find(&self.target.hints())?;
        let mut outcomes = Vec::new();
        for case in cases {
            let began = Instant::now();
            let verdict = match self.is_foreign && case.group == Group::Core {
                true => Verdict::Skipped("rfabric's core would answer before the library is asked".to_owned()),
                false => self.judge(&case, &arguments).map_err(|error| Fault::system("cannot run a case", error))?,
            };
            let outcome = Outcome { case, verdict, time: began.elapsed() };
            on_outcome(&outcome);
            outcomes.push(outcome);
        }
        Ok(Report { provider: self.target.provider, outcomes })
    }

    fn judge(&self, case: &Case, arguments: &[OsString]) -> std::io::Result<Verdict> {
        let (mut output, writer) = std::io::pipe()?;
        let mut child = Command::new(std::env::current_exe()?)
            .args(arguments)
            .env(worker::VARIABLE, &case.name)
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .process_group(0)
            .spawn()?;
        let reader = std::thread::spawn(move || {
            // The verdict comes last, so it is the end that is kept.
            let mut bytes = Vec::new();
            while (&mut output).take(MAX_OUTPUT as u64).read_to_end(&mut bytes).is_ok_and(|len| len > 0) {
                bytes.drain(..bytes.len().saturating_sub(MAX_OUTPUT));
            }
            String::from_utf8_lossy(&bytes).into_owned()
        });

        let (group, limit, began) = (Pid::from_child(&child), self.target.patience.saturating_mul(3), Instant::now());
        // The child is not reaped until its group has been ended, so that its number stays ours.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        while rustix::process::waitid(WaitId::Pid(group), options)?.is_none() && began.elapsed() < limit {
            std::thread::sleep(Duration::from_millis(2));
        }
        let hung = began.elapsed() >= limit;
        let _ = rustix::process::kill_process_group(group, Signal::KILL);
        let status = child.wait()?;
        let output = reader.join().unwrap_or_default();
        Ok(match (worker::verdict_in(&output), status.signal()) {
            (Some(verdict), _) => verdict,
            _ if hung => Verdict::Failed(format!("it hung, and was ended after {limit:?}\n{output}")),
            (_, Some(signal)) => Verdict::Failed(format!("it crashed with signal {signal}\n{output}")),
            (_, None) => Verdict::Failed(format!("it ended with {status} and no verdict\n{output}")),
        })
    }
}
