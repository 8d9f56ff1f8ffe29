//! Whole jobs on seeded schedules: traffic of every kind, delays, resets, deaths, restarts and suspensions.
//!
//! `RFABRIC_SEEDS=FIRST..END` chooses other schedules than the usual few thousand.

mod model;

use std::sync::Arc;

use fabric_core::suspension::Member;
use fabric_core::{Addr, Context, ErrorKind, Fabric, Info, IoVec, Message, OpFlags, Receive, Region};
use fabric_engine::Thresholds;
use fabric_engine::checkpoint::endpoint_at;

use crate::node::{Node, open_fabric, pattern};
use crate::wire::{COPY_MAX, EAGER_MAX, Wire, address_of};
use crate::world::{Ending, Random};
use crate::{LEVELS, NONE};
use model::{Act, COUNTER_KEY, Entry, Model, SLOT_KEY, SLOTS, Tally, slot_address};

const SIZES: [usize; 12] = [0, 1, 8, 8, 8, 33, 100, 4096, COPY_MAX, COPY_MAX + 1, EAGER_MAX + 1, 30_000];
const MAX_NODES: usize = 4;

/// A window holds six messages, a receiver keeps two, and every peer that has gone is swept at once.
const SCARCE: Thresholds = Thresholds { overhead: 250 << 10, unexpected: 600 << 10, remembered: 0, sweep_interval: 1 };

/// A node's process, from its start to its end. The regions close first, and the memory goes last.
struct Process {
    regions: [Region; 2],
    node: Node,
    life: usize,
    suspension: Option<Arc<dyn Member>>,
    memory: Vec<u8>,
    counter: Box<u64>,
}

struct Job {
    wire: Wire,
    fabric: (Fabric, Info),
    random: Random,
    processes: Vec<Option<Process>>,
    model: Model,
}

impl Job {
    fn start(&mut self, at: usize) {
        let (fabric, info) = &self.fabric;
        let mut node = Node::open(fabric, &Info { source: Some(address_of(at)), ..info.clone() });
        node.is_contiguous = self.random.below(2) == 0;
        (0..self.processes.len()).for_each(|other| _ = node.vector.insert(&address_of(other)).unwrap());
        let (mut memory, mut counter) = (vec![0; slot_address(self.processes.len(), 0) + 64], Box::new(0));
        let (slots, word) = (memory.len() - 64, IoVec { base: (&raw mut *counter).cast(), len: 8 });
        let regions = [node.register(IoVec::from(&mut memory[..slots]), SLOT_KEY), node.register(word, COUNTER_KEY)];
        let life = self.model.begin_life(at);
        self.processes[at] = Some(Process { regions, node, life, suspension: None, memory, counter });
    }

    fn end(&mut self, at: usize, ending: Ending) {
        let Some(Process { regions, node, life, memory, counter, .. }) = self.processes[at].take() else { return };
        if ending == Ending::Killed {
            self.wire.world().remove(at, ending);
        }
        let Node { endpoint, buffers, outcomes, .. } = node;
        drop((endpoint, regions));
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
        let Some(Process { node, life, suspension: None, .. }) = &mut self.processes[from] else { return };
        let (random, number) = (&mut self.random, self.model.entries.len());
        let is_sound = self.wire.world().is_sound(from, to);
        let slot = random.below(SLOTS.len());
        let (place, len) = ((SLOT_KEY, slot_address(from, slot) as u64), SLOTS[slot]);
        let (act, operation) = match random.below(16) {
            0 | 1 => (Act::Write(slot), node.access_at(to, place, pattern(len, number), false, OpFlags::FENCE)),
            2 | 3 => (Act::Read(slot), node.access_at(to, place, vec![0; len], true, NONE)),
            4 => (Act::Increment, node.increment(to, COUNTER_KEY)),
            5 => {
                let beyond = (SLOT_KEY, (slot_address(self.model.nodes, 0) - len + 1) as u64);
                (Act::Trespass, node.access_at(to, random.pick(&[beyond, (99, 0)]), vec![9; len], slot == 0, NONE))
            }
            kind => {
                let is_inject = kind < 11;
                let len = random.pick(&SIZES[..if is_inject { 8 } else { SIZES.len() }]);
                let level = if is_inject { OpFlags::INJECT } else { random.pick(&LEVELS) };
                let (tag, flags) = (random.below(2) as u64, level | OpFlags::REMOTE_CQ_DATA);
                // SAFETY: the node keeps the buffer until after its endpoint has closed.
                let posted = node.try_post(pattern(len, number), |endpoint, buffers, context| unsafe {
                    let (peer, data) = (Addr(to as u64), number as u64);
                    endpoint.send(Message { buffers, peer, tag: Some(tag), data, context, flags })
                });
                let Ok(operation) = posted.map_err(|error| assert!(is_inject && error.kind() == ErrorKind::Again))
                else {
                    return;
                };
                is_inject.then(|| node.buffers[operation].fill(0xee));
                (Act::Send { tag, len, level }, operation)
            }
        };
        let is_hurt = !is_sound && from != to;
        self.model.entries.push(Entry { life: *life, operation, to, target: self.model.living[to], act, is_hurt });
    }

    fn receive(&mut self, at: usize, from: Option<usize>, tag: Option<u64>, room: usize) {
        let Some(Process { node, life, .. }) = &mut self.processes[at] else { return };
        // SAFETY: as for a send.
        let posted = node.try_post(vec![0; room], |endpoint, buffers, context| unsafe {
            let (peer, ignore) = (from.map_or(Addr::UNSPEC, |from| Addr(from as u64)), u64::from(tag.is_none()));
            endpoint.receive(Receive { buffers, peer, tag: tag.or(Some(0)), ignore, context, flags: NONE })
        });
        let (act, target) = (Act::Receive { from, tag }, Some(*life));
        self.model.entries.push(Entry { life: *life, operation: posted.unwrap(), to: at, target, act, is_hurt: false });
    }

    /// Takes the next step of a suspension, or ends it.
    fn suspend(&mut self, at: usize, resumes: bool) {
        let Some(process) = &mut self.processes[at] else { return };
        match process.suspension.take() {
            Some(member) if resumes => member.resume().unwrap(),
            None if resumes => {}
            member => {
                let member = member.unwrap_or_else(|| endpoint_at(&address_of(at)));
                member.suspend().unwrap();
                process.suspension = Some(member);
                self.model.tally.suspensions += 1;
            }
        }
    }

    fn run(&mut self, has_key: bool) {
        let count = self.processes.len();
        let (faults, receiving) = (self.random.pick(&[0, 1, 3]), self.random.pick(&[4, 20, 30]));
        // One node is slow for a while: it does not poll.
        let mut slow = 0;
        for _ in 0..40 + self.random.below(160) {
            let [at, other] = [(); 2].map(|()| self.random.below(count));
            match self.random.below(128) {
                roll if roll < faults => {
                    self.wire.world().reset(at, other, false);
                    self.model.hurt(at, other);
                }
                roll @ 3.. if roll < 3 + faults.min(2) => {
                    // A peer that has not proved itself would be waited for, by the clock.
                    let ending = self.random.pick(&[Ending::Killed, Ending::Drained][..if has_key { 1 } else { 2 }]);
                    self.end(at, ending);
                }
                5..12 if self.processes[at].is_none() => self.start(at),
                12..14 => self.suspend(at, false),
                14..22 => self.suspend(at, true),
                22..25 => slow = self.random.below(count + 1),
                roll @ 25.. if roll < 25 + receiving => {
                    let (from, tag) =
                        (self.random.pick(&[None, Some(other)]), self.random.pick(&[None, Some(0), Some(1)]));
                    let room = self.random.pick(&[0, 8, 9000, 30_000, 30_000]);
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

    /// Steps until nothing more happens. No clock is involved, so a bound on the steps finds a hang.
    fn settle(&mut self) {
        let ended =
            |job: &Self| job.processes.iter().flatten().map(|process| process.node.outcomes.len()).sum::<usize>();
        let mut quiet_rounds = 0;
        for _ in 0..10_000 {
            let before = ended(self);
            (0..self.processes.len()).for_each(|at| self.step(at));
            quiet_rounds = if ended(self) == before && self.wire.world().is_still() { quiet_rounds + 1 } else { 0 };
            // The wire refuses one frame in five at random, and so seldom that many in a row.
            if quiet_rounds == 24 {
                return;
            }
        }
        panic!("the job never comes to rest");
    }

    /// Asks for every message that has not been received, and cancels the receives that are left.
    fn finish(mut self) -> Tally {
        (0..self.processes.len()).for_each(|at| self.suspend(at, true));
        self.settle();
        for at in 0..self.processes.len() {
            let Some(process) = &self.processes[at] else { continue };
            let received = process.node.outcomes.values().filter(|outcome| model::is_receipt(outcome)).count();
            (received..self.model.sent_to(process.life)).for_each(|_| self.receive(at, None, None, 4096));
        }
        self.settle();
        for Process { node, life, .. } in self.processes.iter_mut().flatten() {
            for entry in self.model.entries.iter().filter(|entry| entry.life == *life) {
                if !node.outcomes.contains_key(&entry.operation) {
                    assert!(matches!(entry.act, Act::Receive { .. }), "{entry:?} hangs");
                    node.endpoint.cancel(Context(entry.operation + 1)).unwrap();
                }
            }
            (0..node.buffers.len() - node.outcomes.len() + 1).for_each(|_| node.step());
            assert_eq!(node.outcomes.len(), node.buffers.len(), "a receive can be neither filled nor cancelled");
        }
        assert_eq!(self.wire.world().exposures(), 0);
        self.model.is_over = true;
        (0..self.processes.len()).for_each(|at| self.end(at, Ending::Killed));
        self.model.check()
    }
}

fn simulate(seed: u64) -> Tally {
    let (wire, mut random) = (Wire::new(seed), Random(!seed));
    random.pick(&[Thresholds::USUAL, SCARCE, SCARCE]).set();
    let (count, key) = (2 + random.below(MAX_NODES - 1), random.pick(&[&b""[..], b"", b"", b"key"]));
    wire.world().is_present = vec![false; count];
    let (fabric, processes) = (open_fabric(wire.clone(), key), (0..count).map(|_| None).collect());
    let mut job = Job { wire, fabric, random, processes, model: Model::new(count) };
    // The last may start late.
    (0..count - usize::from(seed.is_multiple_of(4))).for_each(|at| job.start(at));
    job.run(!key.is_empty());
    job.finish()
}

#[test]
fn every_schedule_agrees_with_the_model() {
    let chosen = std::env::var("RFABRIC_SEEDS").unwrap_or_else(|_| "0..2000".to_owned());
    let bounds = chosen.split_once("..").and_then(|(first, end)| first.parse().ok().zip(end.parse().ok()));
    let (first, end): (u64, u64) = bounds.expect("RFABRIC_SEEDS is FIRST..END");
    let mut total = Tally::default();
    for seed in first..end {
        total += std::panic::catch_unwind(|| simulate(seed)).unwrap_or_else(|_| panic!("with seed {seed}"));
    }
    println!("{} schedules: {total:?}", end - first);
    assert!(end - first < 1000 || total.has_all_kinds(), "the schedules no longer reach every case: {total:?}");
}
