//! What takes other processes: a crowd of peers, one that echoes, and one that is killed.

use std::time::{Duration, Instant};

use rfabric::raw::Addr;
use rfabric::{Address, Domain};

use crate::Cost;
use crate::bare::Bare;
use crate::process::{Process, Program, listen, say};
use crate::rig::{PATIENCE, Rig, answer, caller, idle, idle_during, meet, outcome};

/// How many endpoints one process of a crowd has at most.
const GROUP: usize = 100;

const ROUNDS: usize = 21;
const ROUND: Duration = Duration::from_millis(50);

const SENT: usize = 0;
const RECEIVED: usize = 1;

fn start(role: impl std::fmt::Display, rig: Rig, address: &Address) -> Process {
    Program::current().start(format!("{role} {rig} {address}"))
}

/// The other side of each measurement. A role that is a number is a part of a crowd.
pub fn play(role: &str, rig: Rig, address: &str) {
    match role {
        "victim" => {
            let _kept = caller(rig, address);
            say("ready");
            listen();
        }
        "echo" => {
            let ours = Bare::open(&rig.plain_hints(), 0);
            let hub = ours.meet(address);
            say(ours.address());
            while listen() == "go" {
                while spin_for_message(&ours) != [0; 8] {
                    ours.send(hub, None, &[1; 8], SENT).unwrap();
                }
            }
        }
        count => {
            let domain = Domain::open(&rig.plain_hints()).unwrap();
            let open = |_| domain.endpoint().unwrap().enable().unwrap();
            let spokes: Vec<_> = (0..count.parse().unwrap()).map(open).collect();
            say("open");
            listen();
            for spoke in &spokes {
                let own = spoke.buffer_from(spoke.address().to_string()).unwrap();
                spoke.send(meet(spoke, address), own).wait(PATIENCE).unwrap();
                spoke.receive(spoke.buffer(0).unwrap()).wait(PATIENCE).unwrap();
            }
            listen();
        }
    }
}

fn spin_for_message(ours: &Bare) -> [u8; 8] {
    let mut room = [0; 8];
    // SAFETY: the room is left alone until the receive has completed.
    unsafe { ours.receive(&mut room, None, RECEIVED) };
    while ours.completion(Duration::ZERO) != Some(RECEIVED) {}
    room
}

/// Has `count` endpoints call `hub`, one at a time, and answers them. They stay, and do nothing more.
fn gather(rig: Rig, hub: &Bare, count: usize) -> (Cost, Vec<Process>) {
    let sizes: Vec<_> = (0..count).step_by(GROUP).map(|first| GROUP.min(count - first)).collect();
    let mut groups: Vec<_> = sizes.iter().map(|size| start(size, rig, &hub.address())).collect();
    groups.iter_mut().for_each(|group| group.expect("open"));
    let cost = Cost::of(|| {
        for (group, &size) in groups.iter_mut().zip(&sizes) {
            group.tell("");
            for _ in 0..size {
                let mut room = [0; 128];
                // SAFETY: the room is left alone until the receive has completed.
                unsafe { hub.receive(&mut room, None, RECEIVED) };
                assert_eq!(hub.completion(PATIENCE), Some(RECEIVED));
                let caller = hub.meet(str::from_utf8(&room).unwrap().trim_end_matches('\0'));
                hub.send(caller, None, &[], SENT).unwrap();
                assert_eq!(hub.completion(PATIENCE), Some(SENT));
            }
        }
    });
    (cost, groups)
}

pub fn connect(rig: Rig, count: usize) -> Cost {
    gather(rig, &Bare::open(&rig.plain_hints(), 0), count).0
}

/// From the signal until a sleeping endpoint has the failure of an operation.
pub fn notice_a_kill(rig: Rig) -> Duration {
    let ours = rig.open();
    let mut victim = start("victim", rig, ours.address());
    let peer = answer(&ours);
    idle_during(&ours, || victim.expect("ready"));
    ours.send(peer, ours.buffer(8).unwrap()).matched().post(0).unwrap();
    idle(&ours, Duration::from_millis(10));
    let start = Instant::now();
    victim.kill();
    assert!(outcome(&ours).is_err());
    start.elapsed()
}

/// An endpoint, and a process that echoes it on request.
struct Court {
    hub: Bare,
    echo: Process,
    peer: Addr,
}

impl Court {
    fn new(rig: Rig, hub: Bare) -> Self {
        let mut echo = start("echo", rig, &hub.address());
        Self { peer: hub.meet(&echo.hear()), hub, echo }
    }

    /// Half of the median round trip of 8 bytes, in µs.
    fn rally(&mut self, time: Duration) -> f64 {
        const BATCH: u32 = 100;
        self.echo.tell("go");
        let (start, mut batches) = (Instant::now(), Vec::new());
        while start.elapsed() < time {
            let start = Instant::now();
            for _ in 0..BATCH {
                self.hub.send(self.peer, None, &[1; 8], SENT).unwrap();
                spin_for_message(&self.hub);
            }
            batches.push((start.elapsed() / BATCH).as_secs_f64() * 1e6 / 2.0);
        }
        self.hub.send(self.peer, None, &[0; 8], SENT).unwrap();
        while self.hub.completion(Duration::from_millis(2)).is_some() {}
        crate::median(batches)
    }
}

/// For each round, the latency of a pair that is alone and of one whose first has `idle` more peers.
pub fn latencies(rig: Rig, idle: usize) -> Vec<[f64; 2]> {
    let hubs = [(); 2].map(|()| Bare::open(&rig.plain_hints(), 0));
    let _crowd = gather(rig, &hubs[1], idle);
    let mut courts = hubs.map(|hub| Court::new(rig, hub));
    // A provider may take a moment to tell that a peer is idle.
    courts.iter_mut().for_each(|court| _ = court.rally(Duration::from_millis(600)));
    (0..ROUNDS).map(|_| courts.each_mut().map(|court| court.rally(ROUND))).collect()
}
