//! Whole jobs on seeded schedules: traffic of every kind, delays, resets, outages, deaths, restarts and
//! suspensions, between nodes that have several addresses, share one, take no calls, or have rails that fail.
//!
//! `RFABRIC_SEEDS=FIRST..END` chooses other schedules than the usual few thousand.

mod model;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fabric_core::log::{self, Level, Subsystem};
use fabric_core::suspension::Member;
use fabric_core::{Addr, Context, Fabric, Info, IoVec, Message, OpFlags, Receive, Region};
use fabric_engine::Thresholds;

use crate::node::{Node, open_fabric, pattern};
use crate::wire::{COPY_MAX, EAGER_MAX, Wire};
use crate::world::{PEER_TIMEOUT, Place, Random, address_of};
use crate::{LEVELS, NONE};
use model::{Act, COUNTER_KEY, Ending, Entry, Model, SLOT_KEY, SLOTS, Tally, slot_address};

const SIZES: [usize; 13] = [0, 1, 8, 8, 8, 33, 100, 4096, COPY_MAX, COPY_MAX + 1, EAGER_MAX + 1, 30_000, HUGE];
/// A receive of this much fails when its sender is out of reach.
const HUGE: usize = 270_000;
const MAX_NODES: usize = 4;
const SUSPEND_LIMIT: Duration = Duration::from_secs(3600);

/// A window holds six messages, a receiver keeps two, and every peer that has gone is swept at once.
const SCARCE: Thresholds = Thresholds {
    overhead: 250 << 10,
    unexpected: 600 << 10,
    remembered: 0,
    sweep_interval: 1,
    first_injects: 5000,
    ..Thresholds::USUAL
};

/// A node's process, from its start to its end. The regions close first, and the memory goes last.
struct Process {
    regions: [Region; 2],
    node: Node,
    life: usize,
    addrs: Vec<Addr>,
    member: Arc<dyn Member>,
    is_suspended: bool,
    suspended_at: Instant,
    memory: Vec<u8>,
    counter: Box<u64>,
}

struct Job {
    wire: Wire,
    fabric: (Fabric, Info),
    random: Random,
    processes: Vec<Option<Process>>,
    model: Model,
    secrets: Secrets,
}

/// What the nodes know of the secrets in each other's addresses.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Secrets {
    /// There are none, and no key file.
    Absent,
    Withheld,
    /// A node gets those of the nodes that run when it starts, for the addresses that are their names.
    Stale,
    /// All get a node's when it starts.
    Current,
}

impl Job {
    fn start(&mut self, at: usize) {
        log_step(format_args!("start {at}"));
        let (fabric, info) = &self.fabric;
        let mut node = Node::open(fabric, &Info { source: Some(address_of(at)), ..info.clone() });
        node.is_contiguous = self.random.below(2) == 0;
        let member = fabric_engine::endpoint_at(&node.endpoint.address().unwrap());
        // The first address of each node, and then the second.
        let mut addrs = Vec::new();
        for (which, other) in (0..2).flat_map(|which| (0..self.processes.len()).map(move |other| (which, other))) {
            addrs.push(node.vector.insert(&self.wire.world().addresses(other)[which]).unwrap());
        }
        let tell = |listener: &Node, speaker: &Node, place: usize| {
            let own = speaker.endpoint.address().unwrap();
            for address in self.wire.world().addresses(place) {
                if self.secrets == Secrets::Current || self.secrets == Secrets::Stale && address == own {
                    listener.vector.insert(&address.with_secret(own.secret())).unwrap();
                }
            }
        };
        for (place, other) in self.processes.iter().enumerate().filter_map(|(place, it)| Some((place, it.as_ref()?))) {
            tell(&node, &other.node, place);
            if self.secrets == Secrets::Current {
                tell(&other.node, &node, at);
            }
        }
        let (mut memory, mut counter) = (vec![0; slot_address(self.processes.len(), 0) + 64], Box::new(0));
        let (slots, word) = (memory.len() - 64, IoVec { base: (&raw mut *counter).cast(), len: 8 });
        let regions = [node.register(IoVec::from(&mut memory[..slots]), SLOT_KEY), node.register(word, COUNTER_KEY)];
        let life = self.model.begin_life(at);
        self.processes[at] = Some(Process {
            regions,
            node,
            life,
            addrs,
            member,
            is_suspended: false,
            suspended_at: self.wire.world().now,
            memory,
            counter,
        });
    }

    fn end(&mut self, at: usize, mut ending: Ending) {
        if ending == Ending::Closed {
            // Closing would wait for them, up to the limit.
            (0..self.processes.len()).for_each(|other| self.suspend(other, true));
        }
        let Some(Process { regions, node, life, memory, counter, .. }) = self.processes[at].take() else { return };
        log_step(format_args!("{at} is {ending:?}"));
        let Node { endpoint, buffers, outcomes, .. } = node;
        if ending == Ending::Killed {
            self.wire.kill(at, || drop((endpoint, regions)));
        } else {
            let start = self.wire.world().now;
            drop((endpoint, regions));
            if self.wire.world().now >= start + PEER_TIMEOUT {
                ending = Ending::GaveUp;
            }
            self.wire.pass(Duration::ZERO);
        }
        assert!(memory[memory.len() - 64..] == [0; 64], "an access has left its region");
        self.model.end_life(life, ending, buffers, outcomes, *counter);
    }

    fn step(&mut self, at: usize) {
        if let Some(process) = &mut self.processes[at] {
            process.node.step();
        }
    }

    /// Has `from` start an operation towards `to`, unless it is suspended.
    fn initiate(&mut self, from: usize, to: usize) {
        let count = self.processes.len();
        let Some(Process { node, life, addrs, is_suspended: false, .. }) = &mut self.processes[from] else { return };
        let (random, number) = (&mut self.random, self.model.entries.len());
        let (first, mut via) = (addrs[to].0 as usize, to);
        let slot = random.below(SLOTS.len());
        let (place, len) = ((SLOT_KEY, slot_address(from, slot) as u64), SLOTS[slot]);
        let (act, operation) = match random.below(16) {
            0 | 1 => (Act::Write(slot), node.access_at(first, place, pattern(len, number), false, OpFlags::FENCE)),
            2 | 3 => (Act::Read(slot), node.access_at(first, place, vec![0; len], true, NONE)),
            4 => (Act::Increment, node.increment(first, COUNTER_KEY)),
            5 => {
                let beyond = (SLOT_KEY, (slot_address(self.model.nodes, 0) - len + 1) as u64);
                (Act::Trespass, node.access_at(first, random.pick(&[beyond, (99, 0)]), vec![9; len], slot == 0, NONE))
            }
            kind => {
                let is_inject = kind < 11;
                let lengths = if is_inject { 8 } else { SIZES.len() - usize::from(random.below(4) > 0) };
                let len = random.pick(&SIZES[..lengths]);
                via += count * usize::from(self.model.uses_aliases && random.below(3) == 0);
                let level = if is_inject { OpFlags::INJECT } else { random.pick(&LEVELS) };
                let (tag, flags) = (random.below(2) as u64, level | OpFlags::REMOTE_CQ_DATA);
                // SAFETY: the node keeps the buffer until after its endpoint has closed.
                let posted = node.try_post(pattern(len, number), |endpoint, buffers, context| unsafe {
                    let (peer, data) = (addrs[via], number as u64);
                    endpoint.send(Message { buffers, peer, tag: Some(tag), data, context, flags })
                });
                let operation = match posted {
                    Ok(operation) => operation,
                    Err(error) => return self.model.note_refusal(*life, to, is_inject, &error),
                };
                if is_inject {
                    node.buffers[operation].fill(0xee);
                }
                (Act::Send { tag, len, level }, operation)
            }
        };
        log_step(format_args!("{from} starts {operation} to {via}: {act:?}"));
        self.model.entries.push(Entry { life: *life, operation, to, via, target: self.model.living[to], act });
    }

    /// `from` is a place in the address vector.
    fn receive(&mut self, at: usize, from: Option<usize>, tag: Option<u64>, room: usize) {
        let count = self.processes.len();
        let Some(Process { node, life, addrs, .. }) = &mut self.processes[at] else { return };
        // SAFETY: as for a send.
        let posted = node.try_post(vec![0; room], |endpoint, buffers, context| unsafe {
            let (peer, ignore) = (from.map_or(Addr::UNSPEC, |from| addrs[from]), u64::from(tag.is_none()));
            endpoint.receive(Receive { buffers, peer, tag: tag.or(Some(0)), ignore, context, flags: NONE })
        });
        log_step(format_args!("{at} posts a receive from {from:?} for {tag:?}"));
        let (act, target) = (Act::Receive { from: from.map(|from| from % count), tag }, Some(*life));
        self.model.entries.push(Entry {
            life: *life,
            operation: posted.unwrap(),
            to: at,
            via: from.unwrap_or(at),
            target,
            act,
        });
    }

    /// Takes the next step of a suspension, or ends it.
    fn suspend(&mut self, at: usize, resumes: bool) {
        let Some(process) = &mut self.processes[at] else { return };
        let now = self.wire.world().now;
        if !process.is_suspended {
            process.suspended_at = now;
        }
        if !resumes {
            process.member.suspend().unwrap();
            // Handshakes get a moment to finish, which half of them miss.
            if self.random.below(2) == 0 {
                self.wire.pass(Duration::from_millis(100));
                process.member.suspend().unwrap();
            }
            self.model.tally.suspensions += 1;
        } else if process.is_suspended {
            process.member.resume().unwrap();
        }
        if std::mem::replace(&mut process.is_suspended, !resumes) == resumes {
            log_step(format_args!("{at} is suspended: {}", !resumes));
        }
    }

    /// Lets time pass in growing strides. Every node polls meanwhile, as its progress thread would.
    fn wait(&mut self, time: Duration) {
        log_step(format_args!("wait {time:?}"));
        let (end, mut stride) = (self.wire.world().now + time, Duration::from_millis(20));
        while self.wire.world().now < end {
            self.settle();
            self.wire.pass(stride);
            stride = (2 * stride).min(Duration::from_secs(8));
            for (at, process) in self.processes.iter().enumerate() {
                let is_long_absent =
                    |it: &Process| it.is_suspended && self.wire.world().now >= it.suspended_at + PEER_TIMEOUT / 2;
                self.model.absentees.extend(process.as_ref().is_some_and(is_long_absent).then_some(at));
            }
        }
        self.settle();
    }

    /// No operation may fail for this, if both nodes know of another rail.
    fn cut_rail(&mut self, at: usize, other: usize) {
        let rails = self.wire.world().rails;
        let (rail, duration) =
            (self.random.below(rails), Duration::from_millis(self.random.pick(&[300, 2000, 10_000, 100_000])));
        let knows_another = |from: usize, to: usize| {
            let Some(status) = self.processes[from].as_ref().map(|process| process.node.status()) else { return false };
            let pairs = status["peers"].as_array().unwrap().iter().flat_map(|peer| peer["rails"].as_array().unwrap());
            let is_another = |pair: &&serde_json::Value| pair["name"] != format!("rail{rail}") && pair["state"] == "up";
            pairs.filter(is_another).any(|pair| pair["to"].as_str().unwrap().contains(&format!(".0.{to}:")))
        };
        let is_survived = knows_another(at, other) && knows_another(other, at);
        if self.wire.world().cut_rail([at, other], rail, duration) {
            log_step(format_args!("cut rail {rail} of {at} and {other} for {duration:?}"));
            self.model.note_cut(at, other, rail, is_survived);
        }
    }

    fn run(&mut self) {
        let count = self.processes.len();
        let (faults, receiving) = (self.random.pick(&[0, 1, 3]), self.random.pick(&[4, 20, 30]));
        let has_outages = self.random.below(3) == 0;
        // One node is slow for a while: it does not poll.
        let mut slow = 0;
        for _ in 0..40 + self.random.below(160) {
            let [at, other] = [(); 2].map(|()| self.random.below(count));
            match self.random.below(128) {
                roll if roll < faults => {
                    log_step(format_args!("reset {at} and {other}"));
                    self.wire.world().reset(at, other);
                    self.model.note_reset(at, other);
                }
                roll @ 3.. if roll < 3 + faults.min(2) => {
                    let ending = self.random.pick(&[Ending::Killed, Ending::Closed]);
                    self.end(at, ending);
                }
                90 | 91 if has_outages && at != other => {
                    let duration = Duration::from_secs(self.random.pick(&[1, 10, 70, 200]));
                    self.wire.world().begin_outage([at, other], duration);
                    log_step(format_args!("part {at} and {other} for {duration:?}"));
                    self.model.note_outage(at, other);
                }
                94..100 if self.model.has_rails && at != other => self.cut_rail(at, other),
                100..103 if self.model.has_rails => {
                    let time = Duration::from_millis(self.random.pick(&[100, 700, 3000]));
                    self.wait(time);
                }
                92 | 93 if has_outages => {
                    let time = Duration::from_secs(self.random.pick(&[1, 70]));
                    self.wait(time);
                }
                5..12 if self.processes[at].is_none() => self.start(at),
                12..14 => self.suspend(at, false),
                14..22 => self.suspend(at, true),
                22..25 => slow = self.random.below(count + 1),
                roll @ 25.. if roll < 25 + receiving => {
                    let second = other + count * usize::from(self.model.uses_aliases);
                    let (from, tag) = (
                        self.random.pick(&[None, None, Some(other), Some(second)]),
                        self.random.pick(&[None, Some(0), Some(1)]),
                    );
                    let room = self.random.pick(&[0, 8, 9000, 30_000, 30_000, HUGE]);
                    self.receive(at, from, tag, room);
                }
                55..90 => self.initiate(
                    at,
                    if other == at && !self.model.entries.len().is_multiple_of(4) { (at + 1) % count } else { other },
                ),
                _ if at != slow => self.step(at),
                _ => {}
            }
        }
    }

    /// Steps until nothing more happens, without waiting for any timer. A bound on the steps finds a livelock.
    fn settle(&mut self) {
        let events = |job: &Self| {
            job.processes.iter().flatten().map(|process| process.node.outcomes.len()).sum::<usize>()
                + job.wire.world().pieces_moved
        };
        let mut quiet_rounds = 0;
        for _ in 0..10_000 {
            let before = events(self);
            for at in 0..self.processes.len() {
                self.step(at);
                // A suspension takes its steps until it is complete.
                if let Some(process) = self.processes[at].as_ref().filter(|process| process.is_suspended) {
                    process.member.suspend().unwrap();
                }
            }
            quiet_rounds = if events(self) == before { quiet_rounds + 1 } else { 0 };
            // The wire refuses one frame in five at random, and so seldom that many in a row.
            if quiet_rounds == 12 {
                return;
            }
        }
        panic!("the job never comes to rest");
    }

    /// Asks for one waiting message of each living sender by one of its addresses, which must find it.
    fn receive_by_name(&mut self, patience: Duration) {
        let (count, mut asked) = (self.processes.len(), Vec::new());
        for (at, from) in (0..count).flat_map(|at| (0..count).map(move |from| (at, from))) {
            let (Some(receiver), Some(sender)) = (&self.processes[at], &self.processes[from]) else { continue };
            if self.model.has_waiting((sender.life, &sender.node.outcomes), (receiver.life, &receiver.node.outcomes)) {
                let via = from + count * usize::from(self.model.uses_aliases) * self.random.below(2);
                asked.push((
                    at,
                    from,
                    receiver.node.outcomes.values().filter(|outcome| model::is_receipt(outcome)).count(),
                ));
                self.receive(at, Some(via), None, 4096);
            }
        }
        self.wait(patience / 8);
        for (at, from, before) in asked {
            let (receiver, sender) = (self.processes[at].as_ref().unwrap(), self.processes[from].as_ref().unwrap());
            let has_ended =
                receiver.node.outcomes.values().filter(|outcome| model::is_receipt(outcome)).count() > before;
            let is_waiting =
                self.model.has_waiting((sender.life, &sender.node.outcomes), (receiver.life, &receiver.node.outcomes));
            let is_asking = self.model.is_asking(receiver.life, from, &receiver.node.outcomes);
            assert!(
                has_ended && !(is_waiting && is_asking),
                "no receive of {at} matches {from}: {}",
                receiver.node.status()
            );
            self.model.tally.matched_by_name += 1;
        }
    }

    /// Asks for every message that has not been received, and cancels the receives that are left.
    fn finish(mut self) -> Tally {
        (0..self.processes.len()).for_each(|at| self.suspend(at, true));
        let (end, now) = {
            let world = self.wire.world();
            (world.outages_end(), world.now)
        };
        // Long enough for the slowest call to be made again, and for what waits in vain to fail.
        let patience = if self.model.is_calm() { Duration::from_secs(4) } else { 2 * PEER_TIMEOUT };
        self.wait(end - now + patience);
        if self.model.has_vanished() {
            self.wire.pass(SUSPEND_LIMIT);
            self.wait(patience);
        }
        self.receive_by_name(patience);
        for at in 0..self.processes.len() {
            let Some(process) = &self.processes[at] else { continue };
            // A receive that failed may have left its message for another.
            let received = process.node.outcomes.values().filter(|it| model::is_receipt(it) && it.is_ok()).count();
            (received..self.model.sent_to(at)).for_each(|_| self.receive(at, None, None, 4096));
        }
        // A receive that meets the RTS of a peer which has vanished takes the peer timeout to fail.
        self.wait(patience);
        for Process { node, life, .. } in self.processes.iter_mut().flatten() {
            log_step(format_args!("at the end: {}", node.status()));
            let mut kept = 0;
            for entry in self.model.entries.iter().filter(|entry| entry.life == *life) {
                if !node.outcomes.contains_key(&entry.operation) {
                    // A first inject is kept for as long as its peer may yet call.
                    if model::is_inject(entry) && !self.model.places[entry.to].takes_calls() {
                        kept += 1;
                        continue;
                    }
                    assert!(matches!(entry.act, Act::Receive { .. }), "{entry:?} hangs: {}", node.status());
                    node.endpoint.cancel(Context(entry.operation + 1)).unwrap();
                }
            }
            (0..node.buffers.len() - node.outcomes.len() + 1).for_each(|_| node.step());
            assert_eq!(node.outcomes.len() + kept, node.buffers.len(), "a receive can be neither filled nor cancelled");
        }
        assert_eq!(self.wire.world().exposures(), 0);
        self.model.is_over = true;
        (0..self.processes.len()).for_each(|at| self.end(at, Ending::Killed));
        let arrived = std::mem::take(&mut self.wire.world().arrived);
        self.model.check(&arrived)
    }
}

/// `FI_LOG_LEVEL=debug` shows a schedule, between what the engines make of it.
fn log_step(step: std::fmt::Arguments<'_>) {
    log::write("stepped", Level::Debug, Subsystem::Core, step);
}

fn simulate(seed: u64, secrets: Secrets, rails: usize) -> Tally {
    let (wire, mut random) = (Wire::with_keys(seed, secrets != Secrets::Absent), Random(!seed));
    // With rails, the larger slot and all messages that wait for a receive are striped.
    Thresholds { striped: COPY_MAX, ..random.pick(&[Thresholds::USUAL, SCARCE, SCARCE]) }.set();
    wire.world().rails = rails;
    let (count, key) = (2 + random.below(MAX_NODES - 1), random.pick(&[&b""[..], b"", b"", b"key"]));
    let is_translated = rails == 1 && (key.is_empty() || secrets != Secrets::Absent) && random.below(2) == 0;
    let kinds =
        [Place::Open, Place::Forwarded, Place::Forwarded, Place::Masqueraded, Place::Dropping, Place::Rejecting];
    let places: Vec<_> = (0..count).map(|_| if is_translated { random.pick(&kinds) } else { Place::Open }).collect();
    (0..count).for_each(|at| wire.world().host(at).place = places[at]);
    log_step(format_args!("{places:?}"));
    let mut model = Model::new(places, is_translated || random.below(2) == 0, wire.retains);
    model.has_rails = rails > 1;
    let (fabric, processes) = (open_fabric(wire.clone(), key), (0..count).map(|_| None).collect());
    let mut job = Job { wire, fabric, random, processes, model, secrets };
    // The last may start late.
    (0..count - usize::from(seed.is_multiple_of(4))).for_each(|at| job.start(at));
    job.run();
    job.finish()
}

/// Each of these has found a race around a restart or a suspension, which few schedules have.
#[test]
fn rare_schedules_agree_with_the_model() {
    for seed in [344_733, 359_232, 394_781, 508_833, 562_433, 637_753, 694_679, 699_356, 761_958, 997_650] {
        simulate(seed, Secrets::Absent, 1);
    }
}

#[test]
fn every_schedule_agrees_with_the_model() {
    let chosen = std::env::var("RFABRIC_SEEDS").unwrap_or_else(|_| "0..2000".to_owned());
    let bounds = chosen.split_once("..").and_then(|(first, end)| first.parse().ok().zip(end.parse().ok()));
    let (first, end): (u64, u64) = bounds.expect("RFABRIC_SEEDS is FIRST..END");
    let (seeds, results) = (Mutex::new(first..end), Mutex::new((Tally::default(), Vec::new())));
    let work = || {
        while let Some(seed) = { seeds.lock().unwrap().next() } {
            let secrets = [Secrets::Absent, Secrets::Withheld, Secrets::Stale, Secrets::Current][seed as usize / 4 % 4];
            let rails = [1, 1, 1, 1, 1, 2, 3][seed as usize % 7];
            let outcome = std::panic::catch_unwind(|| simulate(seed, secrets, rails));
            let (total, failed) = &mut *results.lock().unwrap();
            match outcome {
                Ok(tally) => *total += tally,
                Err(_) => {
                    eprintln!("with seed {seed}");
                    failed.push(seed);
                }
            }
            if failed.len() >= 10 {
                break;
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(work);
        }
    });
    let (total, failed) = results.into_inner().unwrap();
    assert!(failed.is_empty(), "the seeds {failed:?} fail");
    println!("{} schedules: {total:?}", end - first);
    assert!(end - first < 1000 || total.has_all_kinds(), "the schedules no longer reach every case: {total:?}");
}
