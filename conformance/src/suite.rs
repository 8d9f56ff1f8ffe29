//! Choosing the cases, and running each in a process of its own.

use std::ffi::OsString;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_core::provider::Provider;
use fabric_core::{Caps, ErrorKind, Fault, Info, Registry, Result};

use crate::case::Body;
use crate::partner::Partner;
use crate::process::{GLANCE, Process};
use crate::rig::Target;
use crate::{Case, Group, Outcome, Report, Role, Verdict, cases, worker};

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
        let is_foreign = !registry.has(name)
            || registry
                .providers()
                .iter()
                .any(|provider| provider.name().eq_ignore_ascii_case(name) && provider.negotiates());
        let target = Target {
            registry,
            provider: name.to_owned(),
            domain: None,
            patience: Duration::from_secs(20),
            uses_threads: false,
        };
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

    /// Runs both sides of a case in one process, for a provider over a mock that lives there.
    pub fn in_threads(mut self) -> Self {
        self.target.uses_threads = true;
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

    /// Runs the suite together with another host, with one endpoint of each case on either. Both get the same report.
    ///
    /// The other host has the same filters and the other role, and `socket` is a stream to it, on which the
    /// initiator speaks first. Started with `arguments`, this program must arrive at [`run`](Self::run) for the same
    /// provider. The case `hosts.reach` comes first, and if it fails the others are skipped.
    pub fn run_between(
        self,
        socket: BorrowedFd<'_>,
        role: Role,
        arguments: &[OsString],
        on_outcome: impl FnMut(&Outcome),
    ) -> Result<Report> {
        self.probe()?;
        let lost = |error| Fault::system("cannot go on with the other host", error);
        let partner = Partner::new(socket, role, self.limit()).map_err(lost)?;
        let (reach, mut is_cut_off) = (cases::reach(), false);
        let judge = |case: &Case| {
            let excuse = match case.body {
                Body::Bare(_) | Body::Solo(_) => Some("it has only one process; a run on one host has it"),
                _ if case.needs.caps.contains(Caps::SHARED_AV) => Some("it shares memory; a run on one host has it"),
                _ if is_cut_off => Some("the hosts do not reach each other"),
                _ => self.excuse(case),
            };
            let verdict = partner.judge(case, arguments, excuse).map_err(lost)?;
            is_cut_off |= case.name == reach.name && matches!(verdict, Verdict::Failed(_));
            Ok(verdict)
        };
        self.report([vec![reach.clone()], self.cases()].concat(), judge, on_outcome)
    }

    /// The provider's best reliable endpoint. It is an error if there is none, or the filters choose no case.
    pub fn probe(&self) -> Result<Info> {
        if self.cases().is_empty() {
            let fault = Fault::value(ErrorKind::Invalid, "filter", format!("{:?}", self.filters), "chooses no case");
            return Err(fault.accepted("a part of a case's name, such as \"tagged.\" or \"peek\"").into());
        }
        self.target.find(&self.target.hints()).map(|mut answers| answers.swap_remove(0))
    }

    /// Whether this process was started to run one case, and so must print nothing of its own.
    pub fn is_worker() -> bool {
        worker::assignment().is_some()
    }

    fn run_with(self, arguments: Vec<OsString>, on_outcome: impl FnMut(&Outcome)) -> Result<Report> {
        if let Some(name) = worker::assignment() {
            let case = self.cases().into_iter().chain([cases::reach()]).find(|case| case.name == name);
            worker::run(case.as_ref(), &self.target);
        }
        self.probe()?;
        let judge = |case: &Case| match self.excuse(case) {
            Some(reason) => Ok(Verdict::Skipped(reason.to_owned())),
            None => self.judge(case, &arguments).map_err(|error| Fault::system("cannot run a case", error).into()),
        };
        self.report(self.cases(), judge, on_outcome)
    }

    fn report(
        &self,
        cases: Vec<Case>,
        mut judge: impl FnMut(&Case) -> Result<Verdict>,
        mut on_outcome: impl FnMut(&Outcome),
    ) -> Result<Report> {
        let mut outcomes = Vec::new();
        for case in cases {
            let began = Instant::now();
            let verdict = judge(&case)?;
            let outcome = Outcome { case, verdict, time: began.elapsed() };
            on_outcome(&outcome);
            outcomes.push(outcome);
        }
        Ok(Report { provider: self.target.provider.clone(), outcomes })
    }

    fn excuse(&self, case: &Case) -> Option<&'static str> {
        (self.is_foreign && case.group == Group::Core)
            .then_some("rfabric's core would answer before the library is asked")
    }

    fn limit(&self) -> Duration {
        self.target.patience.saturating_mul(3)
    }

    fn judge(&self, case: &Case, arguments: &[OsString]) -> std::io::Result<Verdict> {
        let process = Process::start(case, arguments, self.limit(), None)?;
        while process.is_running()? {
            std::thread::sleep(GLANCE);
        }
        process.finish(false)
    }
}
