//! `rfabric checkpoint`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};

use clap::Args;

use super::agents::Agents;
use super::criu;
use super::directory::{self, Directory, Job, Place};
use super::messages::{DumpTask, Report, Step, Task};
use super::roster::{Origin, Parts, Root};
use super::supervision::{self, Progress};
use crate::{Result, values};

const EXAMPLES: &str = "Examples:
  rfabric run -- mpiexec -n 4 ./program &
  rfabric checkpoint $! saved
  rfabric restore saved

If it fails, the job runs on and the previous checkpoint in DIR stays whole.";

#[derive(Args)]
#[command(after_long_help = EXAMPLES)]
pub struct Options {
    /// That of `rfabric run` or `rfabric restore`
    #[arg(value_parser = clap::value_parser!(i32).range(1..))]
    pid: i32,
    /// A new or an empty directory, or that of an earlier checkpoint
    #[arg(value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    directory: PathBuf,
    /// Let the job carry on. Otherwise it ends
    #[arg(long)]
    leave_running: bool,
    /// A part of the job that was started by itself, on another host
    #[arg(long, value_name = "HOST:PID", value_parser = remote_part)]
    with: Vec<(String, i32)>,
    /// Reach other hosts through this command [default: that of `rfabric run`, or else ssh]
    #[arg(long, value_name = "COMMAND")]
    remote_shell: Option<String>,
    /// Give up if the ranks are not suspended after this long
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = values::seconds)]
    timeout: Duration,
    /// Say nothing unless it fails
    #[arg(long, short)]
    quiet: bool,
    #[command(flatten)]
    criu: criu::Choice,
}

fn remote_part(text: &str) -> Result<(String, i32), &'static str> {
    let (host, pid) = text.trim().rsplit_once(':').unwrap_or_default();
    let pid = pid.parse().ok().filter(|&pid| pid > 0 && !host.is_empty());
    Ok((host.to_owned(), pid.ok_or("give a host and a process id, such as node2:4711")?))
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let outcome = take(options).inspect_err(|error| {
        crate::output::remark(format_args!(
            "rfabric: the checkpoint has failed: {}",
            crate::output::lines(&error.to_string(), 0)
        ));
    });
    Ok(crate::status(outcome.is_ok()))
}

fn take(options: &Options) -> Result<()> {
    let Options { pid, leave_running, .. } = *options;
    let progress = Progress { is_quiet: options.quiet };
    Root::exactly(pid).find()?;
    let mut parts = Parts::of(pid)?.unwrap_or_else(|| Parts { shell: None, roots: vec![(None, Root::exactly(pid))] });
    parts.roots.extend(options.with.iter().map(|(host, pid)| (Some(host.clone()), Root::exactly(*pid))));
    let remote_shell = options.remote_shell.clone().or(parts.shell);
    let (directory, generation) = (Directory::for_writing(&options.directory)?, directory::new_generation());
    let previous = directory.read().ok().map(|job| job.generation);

    let mut agents = Agents::new();
    agents.hear(supervision::interrupts()?);
    for (index, (host, root)) in parts.roots.iter().enumerate() {
        let place = Place { directory: directory.path.clone(), generation: generation.clone(), index };
        let (previous, criu) = (previous.clone(), options.criu.path()?);
        let task = Task::Dump(Box::new(DumpTask {
            root: *root,
            place,
            origin: Origin::default(),
            previous,
            criu,
            leaves_running: leave_running,
        }));
        agents.start(host.as_deref(), remote_shell.as_deref().unwrap_or("ssh"), &task)?;
    }
    let ranks: usize = agents.gather()?.iter().map(|it| if let Report::Ranks(count) = it { *count } else { 0 }).sum();
    if ranks == 0 {
        let remedy = "start the job with `rfabric run`, and wait until it has begun to communicate";
        return Err(
            format!("neither process {pid} nor its descendants have opened a fabric\n  remedy: {remedy}").into()
        );
    }

    progress.say(format_args!("suspending {}", supervision::extent(ranks, parts.roots.len())));
    let job = Job {
        generation,
        taken: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        remote_shell,
        parts: Vec::new(),
    };
    let hosts = Vec::from_iter(parts.roots.into_iter().map(|(host, _)| host));
    let start = Instant::now();
    let dumped = dump(&mut agents, options, hosts.len(), &progress);
    if dumped.is_err() {
        progress.say(format_args!("letting the job run on"));
    }
    let (job, pause) = if leave_running {
        let resumed = agents.let_run();
        let [dump, whole] = [dumped?, resumed.map(|()| start.elapsed())?].map(|time| time.as_millis());
        let pause = format!("runs on, after a pause of {whole} ms, of which CRIU took {dump}");
        (store(&mut agents, &directory, job, hosts, &progress)?, pause)
    } else {
        let stored = dumped.and_then(|_| store(&mut agents, &directory, job, hosts, &progress));
        let job = stored.inspect_err(|_| _ = agents.let_run())?;
        agents.tell(&Step::End);
        (job, "has ended".to_owned())
    };
    drop(agents);
    let size = crate::output::bytes(job.parts.iter().flat_map(|part| part.contents.values()).map(|sum| sum.len).sum());
    progress.say(format_args!("saved {size} in {}; the job {pause}", options.directory.display()));
    Ok(())
}

/// Gives the time that CRIU has taken. A job that is to end stays frozen.
fn dump(agents: &mut Agents, options: &Options, parts: usize, progress: &Progress) -> Result<Duration> {
    agents.step(&Step::Pause)?;
    agents.step(&Step::Suspend(options.timeout))?;
    if parts > 1 {
        agents.step(&Step::Stop)?;
    }
    progress.say(format_args!("writing the images"));
    let longest = |reports: Vec<_>| {
        reports
            .iter()
            .filter_map(|it| if let Report::Took(time) = it { Some(*time) } else { None })
            .max()
            .unwrap_or_default()
    };
    let dumping = longest(agents.step(&Step::Freeze)?);
    Ok(dumping + if options.leave_running { longest(agents.step(&Step::Thaw)?) } else { Duration::ZERO })
}

fn store(
    agents: &mut Agents,
    directory: &Directory,
    mut job: Job,
    hosts: Vec<Option<String>>,
    progress: &Progress,
) -> Result<Job> {
    progress.say(format_args!("waiting for the disk"));
    for (report, host) in agents.step(&Step::Seal)?.into_iter().zip(hosts) {
        let Report::Sealed(part) = report else { return Err("an agent has not described its images".into()) };
        job.parts.push(directory::Part { host, ..*part });
    }
    agents.step(&Step::Keep)?;
    directory.commit(&job)?;
    // The checkpoint stands, so nothing may call it off.
    agents.tell(&Step::Prune);
    Ok(job)
}
