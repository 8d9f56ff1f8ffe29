//! `rfabric agent`: the command's hands on one host. It takes orders on its standard input.

use std::io;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;

use clap::Args;
use serde::de::DeserializeOwned;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};

use super::messages::{self, GREETING, Report, Task};
use super::roster::{Origin, Root};
use super::{dump, load, namespaces, remote_shell};
use crate::Result;

#[derive(Args)]
pub struct Options {
    /// This is the child that has entered the job's namespaces, of the agent with this process id
    #[arg(long, value_name = "PID")]
    inside: Option<i32>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    // A scheduler signals every process. Only the command's end makes an agent give up, which it does in order.
    for signal in [SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    if options.inside.is_none() {
        println!("{GREETING}");
    }
    let command = Command::new(super::program()?);
    let outcome = match (next().ok_or("this is for `rfabric checkpoint` and `rfabric restore` to run")?, options.inside)
    {
        (Task::Start(line), _) => remote_shell::start_detached(&line).map(|root| report(&Report::Started(root))),
        (Task::Dump(task), Some(_)) => dump::serve(*task),
        (Task::Load(task), Some(outer)) => load::serve(*task, outer),
        (Task::Dump(mut task), None) => task.root.find().and_then(|(process, root)| {
            task.origin = Origin::of(&process)?;
            task.root = Root { streams: root.streams, ..namespaces::enter(&process)? };
            delegate(command, &Task::Dump(task))
        }),
        (Task::Load(task), None) => task
            .part
            .origin
            .check_ended()
            .and_then(|()| namespaces::unshare())
            .and_then(|()| delegate(command, &Task::Load(task))),
    };
    Ok(crate::status(outcome.inspect_err(|error| report(&Report::Failed(error.to_string()))).is_ok()))
}

/// Only a child is in the PID namespace that this process has chosen.
fn delegate(mut command: Command, task: &Task) -> Result<()> {
    command.args(["agent", "--inside", &std::process::id().to_string()]);
    let mut child = command.stdin(Stdio::piped()).spawn()?;
    let mut input = child.stdin.take().ok_or("the child has no input")?;
    messages::write(&mut input, task)?;
    // Nothing is buffered, since the command awaits the answer to the task.
    namespaces::relay_until_exit(io::stdin(), input, &child)?;
    Ok(child.wait().map(drop)?)
}

pub fn next<T: DeserializeOwned>() -> Option<T> {
    messages::read(io::stdin().lock())
}

/// A command that has gone is noticed when the next order is read.
pub fn report(report: &Report) {
    let unfit =
        serde_json::to_string(report).err().map(|error| Report::Failed(format!("cannot describe the job: {error}")));
    _ = messages::write(io::stdout().lock(), unfit.as_ref().unwrap_or(report));
}

pub fn out_of_turn() -> Result<Report> {
    Err("an agent has had an order out of turn".into())
}
