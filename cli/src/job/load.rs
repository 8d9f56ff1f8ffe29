//! An agent's steps in a restore. It stays as the part's parent, and the part ends with it.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use procfs::process::Process;
use rfabric::raw::suspension::control;
use rustix::process::{Signal, WaitOptions, wait};

use super::agent::{next, out_of_turn, report};
use super::criu::{Criu, Frozen};
use super::files::{self, SetAside};
use super::messages::{LoadTask, Report, Step};
use super::ranks::Ranks;
use super::relay::{self, Outside};
use super::roster::{Root, still_running};
use super::streams::{self, Standard};
use super::{addresses, namespaces, tree};
use crate::Result;

enum Event {
    /// `None` says that the command has gone.
    Order(Option<Step>),
    Exited(i32),
}

struct Load {
    task: LoadTask,
    criu: Criu,
    outside: Outside,
    /// The process id by which this host knows the agent.
    outer: i32,
    ranks: Ranks,
    frozen: Option<Frozen>,
    /// What to undo, from when the files are put back until the job runs.
    set_aside: Option<Vec<SetAside>>,
    standard: Standard,
    relays: Vec<JoinHandle<()>>,
    events: Sender<Event>,
}

pub fn serve(task: LoadTask, outer: i32) -> Result<()> {
    namespaces::adopt(task.part.last_pid)?;
    let outside = outside(&task)?;
    task.place.verify(&task.part.contents)?;
    if control::sockets("self")?.values().any(|name| task.part.control_sockets.contains(name)) {
        return Err(still_running());
    }
    task.part.files.check()?;
    let (criu, moves) = (Criu::find(task.criu.as_deref())?, addresses::moves(&task.part.addresses)?);
    let ((events, received), (ranks, frozen, set_aside, standard, relays)) = (channel(), Default::default());
    let mut load =
        Load { task, criu, outside, outer, ranks, frozen, set_aside, standard, relays, events: events.clone() };
    std::thread::spawn(move || {
        while let Some(step) = next() {
            _ = events.send(Event::Order(Some(step)));
        }
        // CRIU may hang, and this ends the wait for it.
        signal_descendants(Signal::KILL);
        events.send(Event::Order(None))
    });
    report(&Report::Moves(moves));
    loop {
        match received.recv()? {
            Event::Order(None) => return Ok(()),
            Event::Order(Some(Step::Signal { number, is_terminals })) => {
                _ = Signal::from_named_raw(number).map(|signal| load.signal(signal, is_terminals));
            }
            Event::Order(Some(step)) => report(&load.take(step)?),
            Event::Exited(status) => {
                // The relays end once nobody has the streams.
                drop(load);
                report(&Report::Exited(status));
                return Ok(());
            }
        }
    }
}

fn outside(task: &LoadTask) -> Result<Outside> {
    let errors = || io::stderr().as_fd().try_clone_to_owned().map(File::from);
    // SAFETY: the command has left these open for this process, which takes them once.
    let given = task.streams.map(|numbers| numbers.map(|number| unsafe { File::from_raw_fd(number) }));
    Ok(match given {
        Some([input, output]) => Outside { input: Some(input), outputs: [output, errors()?] },
        None => Outside { input: None, outputs: [errors()?, errors()?] },
    })
}

impl Load {
    fn take(&mut self, step: Step) -> Result<Report> {
        match step {
            Step::Freeze => self.freeze()?,
            Step::Thaw => return self.thaw(),
            Step::Rejoin(moves) => {
                // The other hosts are ready for those that were stopped.
                signal_descendants(Signal::CONT);
                let (numbers, outcome) = self.ranks.rejoin(&moves);
                return outcome.map(|()| Report::Rejoined(numbers));
            }
            Step::Settle(numbers) => self.ranks.settle(&numbers)?,
            _ => return out_of_turn(),
        }
        Ok(Report::Done)
    }

    fn freeze(&mut self) -> Result<()> {
        let (part, images) = (&self.task.part, self.task.place.path());
        part.files.put_back(&images, self.set_aside.insert(Vec::new()))?;
        let libraries = part.files.load_libraries(&images)?.into_iter();
        let mut given: Vec<(OwnedFd, Vec<_>)> =
            libraries.map(|(file, key)| (file.into(), files::as_it_is(key).into())).collect();
        for stream in &part.streams {
            let (theirs, relay) = self.outside.connect(stream)?;
            self.relays.extend(relay);
            for &number in &stream.standard {
                self.standard[number as usize] = streams::identity(format!("/proc/self/fd/{}", theirs.as_raw_fd()));
            }
            given.push((theirs, stream.inherited()));
        }
        // CRIU's statistics would go among the images, which may be read-only.
        let work = tempfile::tempdir()?;
        let mut options: Vec<OsString> = vec!["--restore-detached".into(), "--restore-sibling".into()];
        options.extend(["--work-dir".into(), work.path().into()]);
        let mut inherited = Vec::new();
        for (descriptor, key) in
            given.iter().flat_map(|(descriptor, keys)| keys.iter().map(move |key| (descriptor, key)))
        {
            let copy = rustix::io::dup(descriptor)?;
            options.push(format!("--inherit-fd=fd[{}]:{key}", copy.as_raw_fd()).into());
            inherited.push(copy);
        }
        self.frozen = Some(self.criu.freeze("restore", &images, &options)?);
        inherited.iter().for_each(relay::make_transparent);
        self.ranks = Ranks::among(&tree::of(std::process::id() as i32)?)?;
        Ok(())
    }

    fn thaw(&mut self) -> Result<Report> {
        self.frozen.take().map_or(Ok(()), Frozen::thaw)?;
        self.ranks.review_owners();
        self.set_aside.take().iter().flatten().for_each(SetAside::announce);
        let (root, events) = (self.task.part.root, self.events.clone());
        // What the root leaves behind would end with this process, and so is waited for.
        std::thread::spawn(move || {
            let ends = std::iter::from_fn(|| rustix::io::retry_on_intr(|| wait(WaitOptions::empty())).ok()?);
            let status =
                ends.fold(0, |status, (pid, its)| if pid.as_raw_pid() == root { its.as_raw() } else { status });
            events.send(Event::Exited(status))
        });
        Ok(Report::Started(Root { restored: Some(root), streams: Some(self.standard), ..Root::exactly(self.outer) }))
    }

    fn signal(&self, signal: Signal, is_for_group: bool) {
        let (root, group) = (self.task.part.root, |process: &Process| process.stat().ok().map(|stat| stat.pgrp));
        let Some(roots) = Process::new(root).ok().as_ref().and_then(group) else { return signal_descendants(signal) };
        for process in tree::of(root).unwrap_or_default() {
            if process.pid == root || is_for_group && group(&process) == Some(roots) {
                tree::signal(process.pid, signal);
            }
        }
    }
}

fn signal_descendants(signal: Signal) {
    for process in tree::of(std::process::id() as i32).unwrap_or_default().iter().skip(1) {
        tree::signal(process.pid, signal);
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.frozen = None;
        signal_descendants(Signal::KILL);
        if let Some(set_aside) = self.set_aside.take() {
            set_aside.into_iter().for_each(SetAside::undo);
            self.task.part.files.remove_ghosts();
            self.task.part.files.remove_temporary();
        }
        for relay in self.relays.drain(..) {
            _ = relay.join();
        }
    }
}
