//! Eight processes, each on a host of its own, trade checked traffic through kills, resets, loss and partitions.
//!
//! Each round has one kind of fault, and ends with everyone at rest and saying what went wrong.

mod hosts;
mod worker;

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use hosts::{HOSTS, Hosts};
use serde_json::Value;

const PEER_TIMEOUT: Duration = Duration::from_secs(5);

/// Only a test that hangs waits this long.
const PATIENCE: Duration = Duration::from_secs(90);

/// These are never killed, so that a leak has the whole run to show.
const VETERANS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    Loss,
    Resets,
    BriefPartition,
    Kill,
    Partition,
}

const FAULTS: [Fault; 5] = [Fault::Loss, Fault::Kill, Fault::Resets, Fault::Partition, Fault::BriefPartition];

struct Worker {
    child: Child,
    lines: Receiver<Value>,
    /// The peers with which something has failed or been lost in this round.
    troubles: BTreeSet<usize>,
}

impl Worker {
    fn start(hosts: &Hosts, host: usize, key: &str) -> Self {
        let mut command = hosts.command(host, std::env::current_exe().unwrap());
        command.args([std::thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
        command.env(worker::HOST, host.to_string()).env("FI_RFABRIC_KEY", key);
        command.env("FI_RFABRIC_PEER_TIMEOUT", PEER_TIMEOUT.as_secs().to_string());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), channel());
        let mut said = output.lines().map_while(Result::ok).filter_map(|line| serde_json::from_str(&line).ok());
        std::thread::spawn(move || said.try_for_each(|line| sender.send(line)));
        Self { child, lines, troubles: BTreeSet::new() }
    }

    fn order(&mut self, order: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{order}").unwrap();
    }

    fn hear(&mut self) -> Value {
        let line = self.lines.recv_timeout(PATIENCE).expect("a worker hangs or has failed a check");
        if let Some(peer) = line["trouble"].as_u64() {
            println!("{line}");
            self.troubles.insert(peer as usize);
        }
        line
    }

    fn await_trouble_with(&mut self, peer: usize) {
        while !self.troubles.contains(&peer) {
            self.hear();
        }
    }

    fn report(&mut self) -> Value {
        std::iter::repeat_with(|| self.hear()).find(|line| line["trouble"].is_null()).unwrap()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

struct Job {
    workers: Vec<Worker>,
    hosts: Hosts,
    key: &'static str,
}

impl Job {
    fn ask_all(&mut self, order: &str) -> Vec<Value> {
        self.workers.iter_mut().for_each(|worker| worker.order(order));
        self.workers.iter_mut().map(Worker::report).collect()
    }

    fn await_trouble_with(&mut self, victim: usize) {
        let others = self.workers.iter_mut().enumerate().filter(|(host, _)| *host != victim);
        others.for_each(|(_, worker)| worker.await_trouble_with(victim));
    }

    /// Gives the packets that the fault has met.
    fn inflict(&mut self, fault: Fault, victim: usize) -> u64 {
        // The kernel ends a brief one, however slow this process is.
        let cut = hosts::address_of(victim) + if fault == Fault::BriefPartition { " timeout 500ms" } else { "" };
        let rules = match fault {
            Fault::Loss => vec!["numgen random mod 100 == 0 counter drop".to_owned()],
            // A call that is reset would say that nobody listens.
            Fault::Resets => {
                vec!["tcp flags & (syn | rst) == 0 numgen random mod 100 == 0 counter reject with tcp reset".into()]
            }
            Fault::BriefPartition | Fault::Partition => {
                ["saddr", "daddr"].map(|side| format!("ip {side} @cut counter drop")).into()
            }
            Fault::Kill => Vec::new(),
        };
        self.hosts.filter(&cut, &rules);
        match fault {
            Fault::Loss | Fault::Resets => std::thread::sleep(Duration::from_secs(2)),
            Fault::BriefPartition => std::thread::sleep(Duration::from_millis(600)),
            Fault::Partition => self.await_trouble_with(victim),
            Fault::Kill => {
                self.workers[victim].child.kill().unwrap();
                self.await_trouble_with(victim);
                self.workers[victim].child.wait().unwrap();
                self.workers[victim] = Worker::start(&self.hosts, victim, self.key);
                self.workers[victim].report();
            }
        }
        self.hosts.filter(&cut, &[])
    }

    /// Gives what each worker holds afterwards.
    fn round(&mut self, number: usize, fault: Fault, victim: usize) -> (Vec<Value>, u64) {
        println!("round {number}: {fault:?}, host {victim}");
        self.ask_all("go");
        std::thread::sleep(Duration::from_millis(300));
        let packets = self.inflict(fault, victim);
        self.ask_all(&format!("rest {number}"));
        let is_fatal = matches!(fault, Fault::Kill | Fault::Partition);
        for (host, worker) in self.workers.iter_mut().enumerate() {
            let troubles = std::mem::take(&mut worker.troubles);
            let is_excused = |&peer: &usize| is_fatal && (host == victim || peer == victim);
            assert!(troubles.iter().all(is_excused), "host {host} had trouble with {troubles:?}");
        }
        (self.ask_all("count"), packets)
    }
}

fn soak(cycles: usize, key: &'static str) {
    if let Ok(host) = std::env::var(worker::HOST) {
        return worker::run(host.parse().unwrap());
    }
    test_support::run_isolated(120 * cycles as u32 + 120, || {
        let Some(hosts) = Hosts::new() else { return };
        let workers = (0..HOSTS).map(|host| Worker::start(&hosts, host, key)).collect();
        let mut job = Job { workers, hosts, key };
        job.workers.iter_mut().for_each(|worker| drop(worker.report()));
        let (mut holdings, mut packets) = (Vec::new(), [0; FAULTS.len()]);
        for round in 0..cycles * FAULTS.len() {
            let victim = VETERANS + (round + round / FAULTS.len()) % (HOSTS - VETERANS);
            let (held, met) = job.round(round + 1, FAULTS[round % FAULTS.len()], victim);
            packets[round % FAULTS.len()] += met;
            holdings.push(held);
        }
        assert!(FAULTS.iter().zip(packets).all(|(fault, met)| met > 0 || *fault == Fault::Kill), "{packets:?}");
        for (first, last) in holdings[0].iter().zip(holdings.last().unwrap()).take(VETERANS) {
            println!("first {first}, last {last}, packets that met a fault {packets:?}");
            let growth = |of: &str| last[of].as_i64().unwrap() - first[of].as_i64().unwrap();
            assert!(growth("checked") > 0);
            // Timers are made on first need, and up to 64 buffers of 4 MiB in all are kept for busy peers.
            assert!(growth("descriptors") <= 3 && growth("blocks") <= 64 && growth("heap") <= 5 << 20);
        }
    });
}

#[test]
fn one_of_each_fault() {
    soak(1, "");
}

#[test]
#[ignore = "takes two minutes"]
fn many_of_each_fault_with_a_key() {
    soak(std::env::var("RFABRIC_SOAK_CYCLES").map_or(6, |cycles| cycles.parse().unwrap()), "the key of the job");
}
