//! The command's side of its agents.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};

use signal_hook::low_level::signal_name;

use super::messages::{self, GREETING, MAX_LINE_LEN, Report, Step, Task};
use crate::Result;

pub enum Event {
    /// From the agent of this number. `None` says that it has gone.
    Report(usize, Option<Report>),
    /// With whether the terminal has sent it.
    Signal(i32, bool),
}

struct Agent {
    host: Option<String>,
    process: Child,
    is_gone: bool,
}

/// Dropping them waits until each has undone what is unfinished.
pub struct Agents {
    all: Vec<Agent>,
    events: Receiver<Event>,
    sender: Sender<Event>,
    /// The status of each part that has ended.
    pub exits: Vec<Option<i32>>,
}

impl Agents {
    pub fn new() -> Self {
        let (sender, events) = channel();
        Self { all: Vec::new(), events, sender, exits: Vec::new() }
    }

    /// Makes events of these signals. Before the job runs, they interrupt.
    pub fn hear(&self, mut signals: super::supervision::Signals) {
        let sender = self.sender.clone();
        std::thread::spawn(move || {
            signals.forever().try_for_each(|origin| sender.send(Event::Signal(origin.signal, origin.process.is_none())))
        });
    }

    /// Starts one on `host` through `shell`, or here.
    pub fn start(&mut self, host: Option<&str>, shell: &str, task: &Task) -> Result<()> {
        serde_json::to_string(task).map_err(|error| format!("cannot use that name: {error}"))?;
        let program = super::program()?;
        let mut command = Command::new(&program);
        command.arg("agent");
        if let Some(host) = host {
            if host.is_empty() || host.starts_with('-') {
                return Err(format!("{host:?} is no host's name").into());
            }
            let words = shlex::split(shell).filter(|words| !words.is_empty());
            let words = words.ok_or_else(|| format!("--remote-shell {shell:?} is no command"))?;
            let program = shlex::try_quote(program.to_str().ok_or("this command's path is not UTF-8")?)?;
            command = Command::new(&words[0]);
            command.args(&words[1..]).args([host, &format!("{program} agent")]);
        }
        // The terminal's interrupt is for the command alone.
        super::supervision::detach(&mut command);
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = started.map_err(super::cannot("run", command.get_program().as_ref()))?;
        let (index, sender, output) = (self.all.len(), self.sender.clone(), process.stdout.take());
        std::thread::spawn(move || output.map(|output| listen(index, output, &sender)));
        self.all.push(Agent { host: host.map(str::to_owned), process, is_gone: false });
        self.exits.push(None);
        // One that has gone is reported by its listener.
        _ = self.all[index].process.stdin.as_mut().map(|input| messages::write(input, task));
        Ok(())
    }

    pub fn tell(&mut self, step: &Step) {
        for input in self.all.iter_mut().filter_map(|agent| agent.process.stdin.as_mut()) {
            _ = messages::write(input, step);
        }
    }

    /// Has all of them take a step.
    pub fn step(&mut self, step: &Step) -> Result<Vec<Report>> {
        self.tell(step);
        self.gather()
    }

    /// The next report of each, or the first failure.
    pub fn gather(&mut self) -> Result<Vec<Report>> {
        let mut reports: Vec<_> = self.exits.iter().map(|exit| exit.map(|_| Report::Done)).collect();
        while reports.iter().any(Option::is_none) {
            match self.next()? {
                Event::Signal(signal, _) => {
                    return Err(format!("interrupted by {}", signal_name(signal).unwrap_or("a signal")).into());
                }
                Event::Report(index, report) => _ = reports[index].get_or_insert(report.unwrap_or(Report::Done)),
            }
        }
        Ok(reports.into_iter().flatten().collect())
    }

    /// Resumes the ranks of a dump, however far that has come. No failure or signal keeps the other parts from it.
    pub fn let_run(&mut self) -> Result<()> {
        self.tell(&Step::Rejoin(Vec::new()));
        let (mut numbers, mut is_due) = (Vec::new(), vec![true; self.all.len()]);
        while self.all.iter().zip(&is_due).any(|(agent, &is_due)| is_due && !agent.is_gone) {
            if let Ok(Event::Report(index, Some(Report::Rejoined(more)))) = self.next() {
                numbers.extend(more);
                is_due[index] = false;
            }
        }
        self.tell(&Step::Settle(numbers));
        if self.all.iter().any(|agent| agent.is_gone) {
            return Err("an agent has gone, and its ranks may need `rfabric resume`".into());
        }
        self.gather().map(drop)
    }

    /// The next event that is no failure.
    pub fn next(&mut self) -> Result<Event> {
        let event = self.events.recv()?;
        let Event::Report(index, report) = &event else { return Ok(event) };
        self.all[*index].is_gone |= report.is_none();
        let there = self.all[*index].host.as_ref().map(|host| format!("on {host}: ")).unwrap_or_default();
        match report {
            Some(Report::Failed(reason)) => return Err(format!("{there}{reason}").into()),
            Some(Report::Exited(status)) => self.exits[*index] = Some(*status),
            None if self.exits[*index].is_none() => {
                let remedy = "\n  remedy: check the remote shell, and that this rfabric is at the same path there";
                let remedy = if there.is_empty() { "" } else { remedy };
                return Err(format!("{there}`rfabric agent` has ended without an answer{remedy}").into());
            }
            _ => {}
        }
        Ok(event)
    }
}

fn listen(index: usize, output: ChildStdout, sender: &Sender<Event>) {
    let mut output = BufReader::new(output);
    let mut lines = output.by_ref().take(MAX_LINE_LEN).split(b'\n').map_while(|line| line.ok());
    if lines.any(|line| line.ends_with(GREETING.as_bytes())) {
        while let Some(report) = messages::read(&mut output) {
            _ = sender.send(Event::Report(index, Some(report)));
        }
    }
    _ = sender.send(Event::Report(index, None));
}

impl Drop for Agents {
    fn drop(&mut self) {
        for agent in &mut self.all {
            agent.process.stdin = None;
        }
        for agent in &mut self.all {
            _ = agent.process.wait();
        }
    }
}
