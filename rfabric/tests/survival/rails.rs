//! Two hosts with two links between them.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rfabric::{AtomicOp, Domain, Endpoint, Hints, Peer, RemoteKey, Rights};
use serde_json::Value;

use crate::connections::{accept, connect};
use crate::hosts::{Host, shell};
use crate::process::{Complaints, Process, Program, listen, program, say};
use crate::rig::*;

on!([auto, encrypted]: each_rail_in_turn_fails_in_silence_and_returns);
on!([tcp]:
    each_rail_in_turn_loses_its_link_and_returns,
    a_connection_outlasts_its_listener_and_the_rail_that_it_was_made_on,
    a_rail_that_drops_large_packets_is_left_to_rest,
    a_rail_that_a_firewall_resets_is_down,
    stripes_follow_the_speeds_and_messages_take_the_faster_rail,
    a_striped_message_that_loses_its_receive_arrives_whole_in_the_next,
    pairs_that_lead_nowhere_are_done_without,
    a_suspension_outlasts_the_loss_of_a_rails_address,
    a_peer_that_dies_is_told_from_a_rail_that_fails,
    names_are_checked_and_the_providers_choice_still_confines,
);

const LEN: usize = 1 << 20;
/// Its links, by their names here.
const RAILS: [&str; 2] = ["link1", "spare"];

fn host() -> Option<Host> {
    let host = Host::new(1)?;
    host.add_link("spare", "10.79.0");
    Some(host)
}

fn hints(rig: Rig, ip: &str) -> Hints {
    rig.hints().bind(ip, None).rails(["all"])
}

/// Serves rounds until it is sent an empty message. A round's message follows its write, which must have landed.
fn target(rig: Rig) -> Program {
    program(|argument| {
        let (ip, address) = argument.split_once(' ').unwrap();
        let endpoint = Endpoint::open(&hints(rig, ip)).unwrap();
        let (peer, regions) =
            (meet(&endpoint, address), [LEN, 8].map(|len| endpoint.expose(len, Rights::ReadWrite).unwrap()));
        call(&endpoint, peer);
        regions.iter().for_each(|region| send_key(&endpoint, peer, region.key()));
        for round in 0.. {
            let message = endpoint.receive(endpoint.buffer(LEN).unwrap()).wait(PATIENCE).unwrap().buffer;
            if message.is_empty() {
                return say(round);
            }
            assert!(message[..] == numbered(round, SIZES[round % 4]) && regions[0].to_vec() == numbered(round, LEN));
            endpoint.send(peer, message).wait(PATIENCE).unwrap();
        }
    })
}

struct Job {
    endpoint: Endpoint,
    peer: Peer,
    keys: [RemoteKey; 2],
    rounds: AtomicUsize,
}

impl Job {
    fn start(rig: Rig, host: &Host, target: &Program) -> (Self, Process) {
        let endpoint = Endpoint::open(&hints(rig, &host.near)).unwrap();
        let process = host.start(target, format!("{} {}", host.far, endpoint.address()));
        let peer = answer(&endpoint);
        let keys = [(); 2].map(|()| receive_key(&endpoint));
        (Self { endpoint, peer, keys, rounds: 0.into() }, process)
    }

    fn round(&self) {
        let (Self { endpoint, peer, keys: [memory, counter], .. }, round) = (self, self.rounds.load(SeqCst));
        let writing =
            endpoint.write(*peer, *memory, endpoint.buffer_from(numbered(round, LEN)).unwrap()).start().unwrap();
        send_numbered(endpoint, *peer, round, SIZES[round % 4]);
        expect_numbered(endpoint, round, SIZES[round % 4]);
        writing.wait(PATIENCE).unwrap();
        let fetched = endpoint.fetch(*peer, *counter, AtomicOp::SUM, &[1u64]).unwrap().wait(PATIENCE).unwrap();
        assert_eq!(fetched.buffer[..], (round as u64).to_ne_bytes());
        let read = endpoint.read(*peer, *memory, endpoint.buffer(LEN).unwrap()).wait(PATIENCE).unwrap();
        assert!(read.buffer[..] == numbered(round, LEN));
        self.rounds.store(round + 1, SeqCst);
    }

    /// Runs rounds for as long as `meddle` takes.
    fn run_during(&self, meddle: impl FnOnce() + Send) {
        std::thread::scope(|scope| {
            let meddler = scope.spawn(meddle);
            while !meddler.is_finished() {
                self.round();
            }
        });
    }

    #[track_caller]
    fn advances(&self, rounds: usize) {
        let wanted = self.rounds.load(SeqCst) + rounds;
        wait_until(|| self.rounds.load(SeqCst) >= wanted);
    }

    fn finish(self, mut target: Process) {
        self.endpoint.send(self.peer, self.endpoint.buffer(0).unwrap()).wait(PATIENCE).unwrap();
        idle_during(&self.endpoint, || target.expect(&self.rounds.load(SeqCst).to_string()));
        assert!(target.wait().success());
    }
}

#[track_caller]
fn wait_until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "{:#}", rfabric::status());
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn named(list: &Value, name: &str) -> Value {
    list.as_array().unwrap().iter().find(|it| it["name"] == name).cloned().unwrap_or_default()
}

/// What the status says of one of this process's rails.
fn rail(name: &str) -> Value {
    named(&rfabric::status()["endpoints"][0]["rails"], name)
}

/// The same of its pair with the only peer.
fn pair(name: &str) -> Value {
    named(&rfabric::status()["endpoints"][0]["peers"][0]["rails"], name)
}

fn bytes(name: &str) -> [u64; 2] {
    ["sent", "received"].map(|way| rail(name)[way].as_u64().unwrap())
}

fn is_used(name: &str) {
    let before = bytes(name);
    wait_until(|| {
        pair(name)["state"] == "up" && bytes(name).iter().zip(before).all(|(now, then)| now - then > LEN as u64)
    });
}

fn fail_in_turn(rig: Rig, set_broken: impl Fn(&Host, &str, bool) + Sync) {
    let target = target(rig);
    let Some(host) = host() else { return };
    let ((job, process), mut complaints) = (Job::start(rig, &host, &target), Complaints::capture());
    job.run_during(|| {
        for name in RAILS {
            RAILS.into_iter().for_each(is_used);
            set_broken(&host, name, true);
            wait_until(|| rail(name)["state"] == "down");
            job.advances(4);
            set_broken(&host, name, false);
            is_used(name);
            let lines = complaints.take();
            let count = |news| {
                lines.iter().filter(|it| it.contains(&format!("the rail {name} to ")) && it.contains(news)).count()
            };
            assert_eq!(["is down", "is back"].map(count), [1, 1], "{lines:?}");
        }
    });
    job.finish(process);
}

fn each_rail_in_turn_fails_in_silence_and_returns(rig: Rig) {
    fail_in_turn(rig, Host::set_silent);
}

fn each_rail_in_turn_loses_its_link_and_returns(rig: Rig) {
    fail_in_turn(rig, |_, name, is_down| {
        _ = shell(&format!("ip link set {name} {}", if is_down { "down" } else { "up" }))
    });
}

/// Only the server sends, and it cannot call its client.
fn a_connection_outlasts_its_listener_and_the_rail_that_it_was_made_on(rig: Rig) {
    let domain = |ip: &str| Domain::open(&rig.plain_hints().connected().bind(ip, None).rails(["all"])).unwrap();
    let client = program(|argument| {
        let (ip, address) = argument.split_once(' ').unwrap();
        let connection = connect(&domain(ip), address);
        (0..8).for_each(|number| expect_numbered(&connection, number, SIZES[number % 4]));
        say("all have come");
    });
    let Some(host) = host() else { return };
    let listener = domain(&host.near).listen().unwrap();
    let mut client = host.start(&client, format!("{} {}", host.far, listener.address().unwrap()));
    let connection = accept(&listener);
    drop(listener);
    wait_until(|| pair("spare")["state"] == "up");
    host.set_silent(RAILS[0], true);
    (0..8).for_each(|number| send_numbered(&connection, connection.peer(), number, SIZES[number % 4]));
    client.expect("all have come");
}

/// As with an MTU that is too large for a switch. Handshakes pass, so the rail seems to be back at once.
fn a_rail_that_drops_large_packets_is_left_to_rest(rig: Rig) {
    let target = target(rig);
    let Some(host) = host() else { return };
    host.filter("spare", "meta length gt 1000 drop");
    let (job, process) = Job::start(rig, &host, &target);
    job.run_during(|| {
        // Each failure holds a round up, so without rests there would be several for each round.
        wait_until(|| {
            rail("spare")["failures"].as_u64().is_some_and(|n| (1..job.rounds.load(SeqCst) as u64).contains(&n))
        });
        host.filter("spare", "accept");
        is_used("spare");
    });
    job.finish(process);
}

fn a_rail_that_a_firewall_resets_is_down(rig: Rig) {
    let target = target(rig);
    let Some(host) = host() else { return };
    let (job, process) = Job::start(rig, &host, &target);
    job.run_during(|| {
        RAILS.into_iter().for_each(is_used);
        let name = RAILS.into_iter().find(|name| pair(name)["carries_messages"] != true).unwrap();
        host.filter(name, "tcp flags & rst == 0 reject with tcp reset");
        wait_until(|| rail(name)["state"] == "down");
        host.filter(name, "accept");
        is_used(name);
    });
    job.finish(process);
}

fn stripes_follow_the_speeds_and_messages_take_the_faster_rail(rig: Rig) {
    let target = target(rig);
    let Some(host) = host() else { return };
    host.throttle("40mbit");
    host.throttle_link("spare", "160mbit");
    let (job, process) = Job::start(rig, &host, &target);
    job.run_during(|| wait_until(|| pair("spare")["carries_messages"] == true));
    let before = RAILS.map(bytes);
    (0..4).for_each(|_| job.round());
    let [slow, fast] = [0, 1].map(|it| bytes(RAILS[it]).iter().sum::<u64>() - before[it].iter().sum::<u64>());
    assert!((2 * slow..8 * slow).contains(&fast), "{slow} and {fast}");
    job.finish(process);
}

fn a_striped_message_that_loses_its_receive_arrives_whole_in_the_next(rig: Rig) {
    let message = || Vec::from_iter((0..2 * LEN).map(|index| (index % 251) as u8 + 1));
    let part = program(|argument| {
        let (ip, address) = argument.split_once(' ').unwrap();
        let endpoint = Endpoint::open(&hints(rig, ip)).unwrap();
        let peer = meet(&endpoint, address);
        call(&endpoint, peer);
        idle_during(&endpoint, listen);
        endpoint.send(peer, endpoint.buffer_from(message()).unwrap()).delivered().wait(PATIENCE).unwrap();
    });
    let Some(host) = host() else { return };
    RAILS.into_iter().for_each(|name| host.throttle_link(name, "40mbit"));
    let ours = Endpoint::open(&hints(rig, &host.near)).unwrap();
    let mut sender = host.start(&part, format!("{} {}", host.far, ours.address()));
    answer(&ours);
    idle_during(&ours, || wait_until(|| pair("spare")["state"] == "up"));
    let region = ours.expose(2 * LEN, Rights::Read).unwrap();
    ours.receive_into(&region.view(..)).post(0).unwrap();
    sender.tell("send");
    while RAILS.iter().any(|name| bytes(name)[1] < 10_000) {
        idle(&ours, Duration::from_millis(1));
    }
    freeze(&sender);

    let other = Endpoint::open(&hints(rig, &host.near)).unwrap();
    let to_us = other.add_peer(ours.address()).unwrap();
    let _urgent = other.send(to_us, other.buffer_from("urgent").unwrap()).start().unwrap();
    assert_eq!(outcome(&ours).unwrap().len, 6);
    thaw(&sender);
    assert!(ours.receive(ours.buffer(2 * LEN).unwrap()).wait(PATIENCE).unwrap().buffer[..] == message());
    assert!(idle_during(&ours, || sender.wait()).success());
}

fn pairs_that_lead_nowhere_are_done_without(rig: Rig) {
    let target = target(rig);
    let Some(host) = host() else { return };
    let bridge = |name, ip| {
        format!(
            "ip link add {name} type veth peer name {name}p; ip address add {ip}/16 dev {name}; ip link set {name} up; ip link set {name}p up"
        )
    };
    shell(&[bridge("docker0", "172.17.0.1"), bridge("virbr0", "172.18.0.1")].join(";"));
    host.shell(&[bridge("docker0", "172.17.0.1"), bridge("virbr0", "172.18.0.2")].join(";"));
    let ((job, process), mut complaints) = (Job::start(rig, &host, &target), Complaints::capture());
    job.run_during(|| RAILS.into_iter().for_each(is_used));
    assert!(pair("docker0").is_null() && pair("virbr0")["state"] != "up");
    assert_eq!([bytes("docker0"), bytes("virbr0")], [[0; 2]; 2]);
    job.finish(process);
    complaints.expect(&[]);
}

fn a_suspension_outlasts_the_loss_of_a_rails_address(rig: Rig) {
    let target = target(rig);
    let Some(host) = host() else { return };
    let (job, process) = Job::start(rig, &host, &target);
    job.run_during(|| RAILS.into_iter().for_each(is_used));
    rfabric::suspend(Some(PATIENCE)).unwrap();
    assert_eq!(rfabric::status()["blockers"], serde_json::json!([]));
    rfabric::resume().unwrap();
    job.run_during(|| RAILS.into_iter().for_each(is_used));

    // As in a job's checkpoint, the listeners give their addresses up.
    let own = rfabric::Controlled(std::process::id());
    // SAFETY: no other thread of this process uses the environment.
    unsafe { std::env::set_var("FI_RFABRIC_CONTROL", "1") };
    rfabric::raw::suspension::control::start_if_asked().unwrap();
    own.give(rfabric::raw::suspension::control::Order::Pause).unwrap().answer().unwrap();
    own.suspend(PATIENCE).unwrap();
    shell("ip address del 10.79.0.1/24 dev spare");
    own.resume().unwrap();
    job.round();
    assert_eq!(rail("spare")["state"], "down");
    shell("ip address add 10.79.0.1/24 dev spare");
    job.run_during(|| RAILS.into_iter().for_each(is_used));
    job.finish(process);
}

fn a_peer_that_dies_is_told_from_a_rail_that_fails(rig: Rig) {
    let target = target(rig);
    let Some(host) = host() else { return };
    let (job, mut process) = Job::start(rig, &host, &target);
    job.run_during(|| RAILS.into_iter().for_each(is_used));
    host.set_silent(RAILS[0], true);
    process.kill();
    let buffer = job.endpoint.buffer(LEN).unwrap();
    let failed = job.endpoint.write(job.peer, job.keys[0], buffer).wait(PATIENCE / 2);
    assert_eq!(failed.unwrap_err().error.kind(), rfabric::ErrorKind::ConnectionRefused);
}

fn names_are_checked_and_the_providers_choice_still_confines(rig: Rig) {
    let Some(host) = host() else { return };
    let hints = Hints::new().provider(&rig.to_string());
    let error = hints.clone().rails(["link1", "eth7"]).offers().unwrap_err().to_string();
    assert!(error.contains("\"eth7\"") && error.contains("link1, spare"), "{error}");
    let rails_of = |hints: Hints| {
        let _endpoint = Endpoint::open(&hints).unwrap();
        let rails = rfabric::status()["endpoints"][0]["rails"].as_array().unwrap().clone();
        Vec::from_iter(rails.iter().map(|rail| rail["name"].as_str().unwrap().to_owned()))
    };
    assert_eq!(rails_of(hints.clone().rails([" Spare"])), ["spare"]);
    assert_eq!(rails_of(hints.clone().rails(["all"]).bind(&host.near, None)), RAILS);
    assert_eq!(rails_of(hints.clone().rails(["all"]).bind("127.0.0.1", None)), [""; 0]);
    // SAFETY: no other thread of this process uses the environment.
    unsafe { std::env::set_var("FI_TCP_IFACE", "link1") };
    assert_eq!(rails_of(hints.clone().rails(RAILS)), ["link1"]);
    assert!(hints.rails(["spare"]).offers().unwrap_err().to_string().contains("leaves no interface"));
}
