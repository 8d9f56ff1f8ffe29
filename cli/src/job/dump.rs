//! An agent's steps in a checkpoint.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use rfabric::raw::suspension::control::Order;
use rfabric::raw::suspension::job::Renumbering;
use rustix::process::Signal;

use super::addresses::{self, Used};
use super::agent::{next, out_of_turn, report};
use super::criu::{Criu, Frozen};
use super::directory::Part;
use super::files::Files;
use super::messages::{DumpTask, Report, Step};
use super::ranks::Ranks;
use super::streams::{self, Stream};
use super::{roster, sockets, tree};
use crate::Result;

/// Dropping it lets the part run on, and removes images that are not to be kept.
struct Dump {
    task: DumpTask,
    criu: Criu,
    ranks: Ranks,
    addresses: Vec<Used>,
    streams: Vec<Stream>,
    files: Files,
    last_pid: i32,
    is_paused: bool,
    stopped: Vec<i32>,
    /// From CRIU's start until it has finished well.
    may_be_in_repair: bool,
    frozen: Option<Frozen>,
    is_kept: bool,
}

pub fn serve(task: DumpTask) -> Result<()> {
    let (criu, tree) = (Criu::find(task.criu.as_deref())?, tree::of(task.root.pid)?);
    if tree.iter().any(|process| process.pid as u32 == std::process::id()) {
        return Err("this command is itself a part of that job".into());
    }
    let (_alone, environment) =
        (task.origin.reserve()?, tree.first().and_then(|root| root.environ().ok()).unwrap_or_default());
    roster::check_whole(|name| environment.get(std::ffi::OsStr::new(name)).cloned())?;
    if tree.first().is_some_and(|root| root.stat().is_ok_and(|stat| stat.session == 0)) {
        let remedy = "start the job with `setsid -w rfabric run`";
        return Err(format!("the job's session began outside its PID namespace\n  remedy: {remedy}").into());
    }
    let (addresses, streams, files, stopped, frozen) = Default::default();
    let mut dump = Dump {
        ranks: Ranks::among(&tree)?,
        task,
        criu,
        addresses,
        streams,
        files,
        stopped,
        frozen,
        last_pid: 0,
        is_paused: false,
        may_be_in_repair: false,
        is_kept: false,
    };
    dump.ranks.check_running()?;
    dump.task.place.create()?;
    if dump.task.previous.is_some() {
        dump.task.place.prune(dump.task.previous.as_deref());
    }
    dump.files.keep_libraries(&tree, &dump.task.place.path())?;
    report(&Report::Ranks(dump.ranks.pids().len()));
    while let Some(step) = next() {
        // After a failure the command still leads the way back.
        report(&dump.take(step).unwrap_or_else(|error| Report::Failed(error.to_string())));
    }
    Ok(())
}

impl Dump {
    fn take(&mut self, step: Step) -> Result<Report> {
        match step {
            Step::Pause => {
                self.is_paused = true;
                self.ranks.order(Order::Pause)?;
            }
            Step::Suspend(timeout) => {
                self.ranks.order(Order::Suspend(timeout))?;
                self.addresses = addresses::used(&self.ranks.order(Order::Status)?);
            }
            Step::Stop => self.stop()?,
            Step::Freeze => return self.freeze().map(Report::Took),
            Step::Thaw => {
                let start = Instant::now();
                return self.thaw().map(|()| Report::Took(start.elapsed()));
            }
            Step::Rejoin(_) => return Ok(Report::Rejoined(self.rejoin())),
            Step::Settle(numbers) => {
                self.is_paused = false;
                self.ranks.settle(&numbers).map_err(|error| format!("cannot resume {error}"))?;
            }
            Step::Seal => return Ok(Report::Sealed(Box::new(self.seal()?))),
            Step::Keep => self.is_kept = true,
            Step::Prune => self.task.place.prune(None),
            Step::End => {
                self.files.remove_temporary();
                // An agent in a restored job's namespace ends with the job.
                report(&Report::Exited(0));
                self.thaw()?;
                self.is_paused = false;
            }
            Step::Signal { .. } => return out_of_turn(),
        }
        Ok(Report::Done)
    }

    fn stop(&mut self) -> Result<()> {
        self.stopped = sockets::connected(&tree::of(self.task.root.pid)?);
        for &pid in &self.stopped {
            tree::signal(pid, Signal::STOP);
        }
        Ok(())
    }

    /// Gives the time that CRIU has taken.
    fn freeze(&mut self) -> Result<Duration> {
        let (root, images) = (self.task.root.pid, self.task.place.path());
        self.streams = streams::of(&tree::of(root)?, self.task.root.streams)?;
        let mut options = vec![format!("--tree={root}"), "--ghost-limit=1024G".to_owned()];
        options.extend(self.task.leaves_running.then(|| "--leave-running".to_owned()));
        let external = self.streams.iter().filter_map(Stream::external).chain(self.files.library_keys().cloned());
        options.extend(external.map(|key| format!("--external={key}")));
        self.may_be_in_repair = true;
        let start = Instant::now();
        self.frozen =
            Some(self.criu.freeze("dump", &images, &Vec::from_iter(options.into_iter().map(OsString::from)))?);

        let (took, tree) = (start.elapsed(), tree::of(root)?);
        if Ranks::among(&tree)?.sockets() != self.ranks.sockets() {
            return Err("a process of the job has opened a fabric, or has ended, meanwhile\n  remedy: try again".into());
        }
        self.last_pid = tree::last_pid(&tree);
        self.files.save(&tree, &Vec::from_iter(self.streams.iter().filter_map(Stream::path)), &images).map(|()| took)
    }

    fn thaw(&mut self) -> Result<()> {
        self.frozen.take().map_or(Ok(()), Frozen::thaw)?;
        self.may_be_in_repair = false;
        for pid in self.stopped.drain(..) {
            tree::signal(pid, Signal::CONT);
        }
        Ok(())
    }

    /// A rank that cannot resume is tried again, and named, when the job settles.
    fn rejoin(&mut self) -> Vec<Renumbering> {
        self.frozen = None;
        if self.may_be_in_repair {
            sockets::end_repair(&tree::of(self.task.root.pid).unwrap_or_default());
        }
        _ = self.thaw();
        self.ranks.rejoin(&[]).0
    }

    fn seal(&self) -> Result<Part> {
        Ok(Part {
            host: None,
            root: self.task.root.pid,
            last_pid: self.last_pid,
            origin: self.task.origin.clone(),
            ranks: self.ranks.pids(),
            control_sockets: self.ranks.sockets(),
            addresses: self.addresses.clone(),
            streams: self.streams.clone(),
            files: self.files.clone(),
            contents: self.task.place.seal()?,
        })
    }
}

impl Drop for Dump {
    fn drop(&mut self) {
        if self.is_paused {
            let numbers = self.rejoin();
            if let Err(error) = self.take(Step::Settle(numbers)) {
                crate::output::remark(format_args!("rfabric: {}", crate::output::lines(&error.to_string(), 0)));
            }
        }
        if !self.is_kept {
            self.task.place.remove();
        }
    }
}
