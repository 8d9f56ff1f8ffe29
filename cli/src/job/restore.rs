//! `rfabric restore`.

use std::io::{self, IsTerminal};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use clap::Args;
use rustix::io::dup;

use super::agents::{Agents, Event};
use super::directory::{Directory, Place};
use super::messages::{LoadTask, Report, Step, Task};
use super::roster::Roster;
use super::schedule::{self, Schedule};
use super::supervision::{self, Progress};
use super::{criu, relay, streams};
use crate::Result;

#[derive(Args)]
pub struct Options {
    /// That of `rfabric checkpoint`. It stays as it is, for later restores
    #[arg(value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    directory: PathBuf,
    /// Restore on host NEW what ran on host OLD
    #[arg(long, value_name = "OLD=NEW", value_parser = replacement)]
    host: Vec<(String, String)>,
    /// Reach other hosts through this command [default: that of the checkpoint]
    #[arg(long, value_name = "COMMAND")]
    remote_shell: Option<String>,
    /// Checkpoint the job this often, such as 30m, to DIR
    #[arg(long, value_name = "TIME", value_parser = schedule::period)]
    checkpoint_every: Option<Duration>,
    /// Checkpoint the job to DIR on this signal, such as USR1
    #[arg(long, value_name = "SIGNAL", value_parser = schedule::signal)]
    checkpoint_on: Option<i32>,
    /// Say nothing unless it fails
    #[arg(long, short)]
    quiet: bool,
    #[command(flatten)]
    criu: criu::Choice,
}

fn replacement(text: &str) -> Result<(String, String), &'static str> {
    let (old, new) = text.split_once('=').ok_or("give two hosts, such as node2=node7")?;
    Ok((old.trim().to_owned(), new.trim().to_owned()))
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let (progress, directory) = (Progress { is_quiet: options.quiet }, Directory::for_reading(&options.directory)?);
    let (mut job, _running) = (directory.read()?, directory.mark_running()?);
    if let Some((old, _)) =
        options.host.iter().find(|(old, _)| !job.parts.iter().any(|it| it.host.as_ref() == Some(old)))
    {
        let hosts = Vec::from_iter(job.parts.iter().filter_map(|part| part.host.as_deref()));
        return Err(format!("--host: the job had no part on {old:?}\n  accepted: {hosts:?}").into());
    }
    for host in job.parts.iter_mut().filter_map(|part| part.host.as_mut()) {
        *host = options.host.iter().find(|(old, _)| old == host).map_or(&*host, |(_, new)| new).clone();
    }
    let shell = options.remote_shell.as_deref().or(job.remote_shell.as_deref());
    let schedule =
        Schedule::of_restore(options.checkpoint_every, options.checkpoint_on, &directory.path, &options.criu)?;
    let (roster, mut agents) = (Roster::create(shell)?, Agents::new());
    agents.hear(supervision::signals(schedule.as_ref(), [])?);
    let timer = schedule.map(Schedule::start).transpose()?;

    progress.say(format_args!("checking the checkpoint of {}", job.taken));
    let (input, feed) = io::pipe()?;
    for (index, part) in job.parts.iter().enumerate() {
        let place = Place { directory: directory.path.clone(), generation: job.generation.clone(), index };
        // These are inherited.
        let given =
            part.host.is_none().then(|| dup(&input).and_then(|input| Ok([input, dup(io::stdout())?]))).transpose()?;
        let streams = given.as_ref().map(|given| given.each_ref().map(AsRawFd::as_raw_fd));
        let task = Task::Load(Box::new(LoadTask { part: part.clone(), place, criu: options.criu.path()?, streams }));
        agents.start(part.host.as_deref(), shell.unwrap_or("ssh"), &task)?;
    }
    let moves =
        agents.gather()?.into_iter().flat_map(|it| if let Report::Moves(moves) = it { moves } else { Vec::new() });
    let moves: Vec<_> =
        moves.inspect(|(old, new)| progress.say(format_args!("{new} takes the place of {old}"))).collect();
    let ranks = job.parts.iter().map(|part| part.ranks.len()).sum();
    progress.say(format_args!("restoring {}", supervision::extent(ranks, job.parts.len())));
    agents.step(&Step::Freeze)?;
    let roots = agents.step(&Step::Thaw)?;
    drop(directory);
    let numbers = agents.step(&Step::Rejoin(moves))?.into_iter();
    let numbers =
        numbers.flat_map(|it| if let Report::Rejoined(numbers) = it { numbers } else { Vec::new() }).collect();
    agents.step(&Step::Settle(numbers))?;
    for (report, part) in roots.into_iter().zip(&job.parts) {
        if let Report::Started(root) = report {
            roster.add(part.host.as_deref(), root)?;
        }
    }
    progress.say(format_args!("the job runs, as process {}", std::process::id()));
    if job.parts.iter().any(|part| part.host.is_none() && part.streams.iter().any(streams::Stream::is_input)) {
        std::thread::spawn(move || relay::copy(io::stdin(), feed, await_foreground));
    }

    while agents.exits.contains(&None) {
        if let Event::Signal(number, is_terminals) = agents.next()? {
            agents.tell(&Step::Signal { number, is_terminals });
        }
    }
    let status = agents.exits.iter().flatten().copied().find(|&status| status != 0).unwrap_or(0);
    drop((agents, timer));
    Ok(supervision::exit_like(ExitStatus::from_raw(status)))
}

/// Reading the terminal from the background would stop this process.
fn await_foreground() {
    while io::stdin().is_terminal() && supervision::is_in_background() {
        std::thread::sleep(Duration::from_millis(200));
    }
}
