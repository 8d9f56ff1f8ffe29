//! `rfabric suspend`, `resume` and `status`: orders to running processes.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use rfabric::Controlled;
use rfabric::raw::Printable;
use rfabric::raw::suspension::control::{Order, Pending};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::Value;

use crate::Result;
use crate::output::Table;
use crate::values::seconds;

#[derive(Args)]
pub struct Processes {
    /// Processes of yours that run with FI_RFABRIC_CONTROL=1
    #[arg(required = true, value_name = "PID")]
    pids: Vec<u32>,
}

#[derive(Args)]
pub struct SuspendOptions {
    #[command(flatten)]
    processes: Processes,
    /// Give up after this long, and leave every process running
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    timeout: Duration,
}

#[derive(Args)]
pub struct StatusOptions {
    /// A process of yours that runs with FI_RFABRIC_CONTROL=1
    pid: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Gives every order before it waits for an answer, because one process may wait for another.
pub fn answers(given: impl Iterator<Item = rfabric::Result<Pending>>) -> Vec<rfabric::Result<Value>> {
    // Each takes a file descriptor until it is answered.
    let limit = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let given = Vec::from_iter(given);
    _ = setrlimit(Resource::Nofile, limit);
    given.into_iter().map(|pending| pending?.answer()).collect()
}

/// Names those that fail.
fn order_all(pids: &[u32], order: Order<'_>) -> Vec<(u32, Option<Value>)> {
    let pids = BTreeSet::from_iter(pids.iter().copied());
    let answers = answers(pids.iter().map(|&pid| Controlled(pid).give(order)));
    let tell = |pid, error: &_| crate::output::remark(format_args!("rfabric: process {pid}: {error}"));
    pids.into_iter().zip(answers).map(|(pid, it)| (pid, it.inspect_err(|error| tell(pid, error)).ok())).collect()
}

pub fn suspend(SuspendOptions { processes, timeout }: &SuspendOptions) -> ExitCode {
    let outcomes = order_all(&processes.pids, Order::Suspend(*timeout));
    if outcomes.iter().all(|(_, outcome)| outcome.is_some()) {
        return ExitCode::SUCCESS;
    }
    let were_running: Vec<_> =
        outcomes.iter().filter(|(_, outcome)| *outcome == Some(true.into())).map(|(pid, _)| *pid).collect();
    if !were_running.is_empty() && resume(&Processes { pids: were_running }) == ExitCode::SUCCESS {
        crate::output::remark(format_args!("rfabric: the other processes have been resumed"));
    }
    ExitCode::FAILURE
}

pub fn resume(processes: &Processes) -> ExitCode {
    let outcomes = order_all(&processes.pids, Order::Resume(&[]));
    crate::status(outcomes.iter().all(|(_, outcome)| outcome.is_some()))
}

pub fn status(options: &StatusOptions) -> Result<ExitCode> {
    let Some((_, Some(status))) = order_all(&[options.pid], Order::Status).pop() else {
        return Ok(ExitCode::FAILURE);
    };
    let mut out = anstream::stdout().lock();
    if options.json { writeln!(out, "{status:#}") } else { print_status(&mut out, options.pid, &status) }?;
    Ok(ExitCode::SUCCESS)
}

/// What another process said, with nothing in it that a terminal would act on.
fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => Printable(text).to_string(),
        other => other.to_string(),
    }
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn print_status(out: &mut impl Write, pid: u32, status: &Value) -> std::io::Result<()> {
    let counts = |of: &Value, names: &[&str]| {
        names
            .iter()
            .map(|name| format!("{} {}", name.replace('_', " "), text(&of[name])))
            .collect::<Vec<_>>()
            .join(", ")
    };
    writeln!(out, "process {pid} is {}", if status["suspended"] == true { "suspended" } else { "running" })?;
    for endpoint in items(&status["endpoints"]) {
        let outdated = if endpoint["outdated"] == true { ", outdated by a restore" } else { "" };
        writeln!(out, "\n{} endpoint {}{outdated}", text(&endpoint["provider"]), text(&endpoint["address"]))?;
        writeln!(
            out,
            "  {}",
            counts(endpoint, &["posted_receives", "unexpected_messages", "operations", "unread_completions"])
        )?;
        print_peers(out, items(&endpoint["peers"]))?;
        print_rails(out, endpoint)?;
    }
    let cache = ["registrations", "pinned_bytes", "hits", "misses", "evictions", "invalidations"];
    writeln!(out, "\ncache: {}", counts(&status["cache"], &cache))?;
    match items(&status["blockers"]) {
        [] => writeln!(out, "nothing of rfabric's would block a dump"),
        blockers => {
            writeln!(out, "what would block a dump:")?;
            blockers.iter().try_for_each(|blocker| writeln!(out, "  {}", text(blocker)))
        }
    }
}

fn print_peers(out: &mut impl Write, peers: &[Value]) -> std::io::Result<()> {
    const COLUMNS: [&str; 7] = ["address", "fi_addr", "state", "route", "under_way", "queued", "last_fault"];
    if peers.is_empty() {
        return writeln!(out, "  no peers yet");
    }
    let mut table = Table::new(["peer", "fi_addr", "state", "route", "under way", "queued", "last fault"]).indented();
    peers.iter().for_each(|peer| table.row(COLUMNS.map(|column| text(&peer[column]))));
    table.write(out)
}

fn print_rails(out: &mut impl Write, endpoint: &Value) -> std::io::Result<()> {
    let size = |value: &Value| value.as_u64().map_or_else(|| "-".to_owned(), crate::output::bytes);
    let mut rails = Table::new(["rail", "route", "address", "state", "failures", "sent", "received"]).indented();
    for rail in items(&endpoint["rails"]) {
        let [name, route, address, state, failures] =
            ["name", "route", "address", "state", "failures"].map(|it| text(&rail[it]));
        rails.row([name, route, address, state, failures, size(&rail["sent"]), size(&rail["received"])]);
    }
    if !items(&endpoint["rails"]).is_empty() {
        writeln!(out).and_then(|()| rails.write(out))?;
    }
    let (mut pairs, mut has_pairs) =
        (Table::new(["peer", "rail", "to", "state", "carries", "a second"]).indented(), false);
    for (peer, pair) in
        items(&endpoint["peers"]).iter().flat_map(|it| items(&it["rails"]).iter().map(move |pair| (it, pair)))
    {
        let [name, to, state] = ["name", "to", "state"].map(|it| text(&pair[it]));
        let carries = if pair["carries_messages"] == true { "messages" } else { "-" }.to_owned();
        pairs.row([text(&peer["address"]), name, to, state, carries, size(&pair["bytes_per_second"])]);
        has_pairs = true;
    }
    if has_pairs { writeln!(out).and_then(|()| pairs.write(out)) } else { Ok(()) }
}
