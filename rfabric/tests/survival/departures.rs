//! Senders that leave as soon as their sends have been reported.

use std::ops::Range;
use std::time::{Duration, Instant};

use rfabric::{Endpoint, ErrorKind, Event, Peer};

use crate::process::{Complaints, Process, Program, argument, listen, program, say};
use crate::rig::*;

on!([shm, auto, tcp, encrypted, gni_sim]:
    what_was_sent_reaches_a_receiver_that_polls,
    what_was_sent_reaches_a_receiver_that_polls_only_afterwards,
    injects_are_refused_without_credit_and_the_rest_outlive_their_sender,
    first_injects_outlive_their_sender_although_the_receiver_computes,
    an_abrupt_death_loses_no_short_burst_and_nothing_that_completed,
    an_abrupt_death_leaves_no_hole_in_first_injects,
        a_flood_of_injects_outlives_an_abrupt_death,
    what_waits_in_the_host_of_a_dead_sender_still_arrives,
);
on!([shm, auto, gni_sim]: forty_senders_reach_forty_receivers_that_compute_under_a_limit_of_descriptors);
on!(hastily [shm, auto, tcp, gni_sim]: closing_waits_only_the_peer_timeout_for_a_peer_that_never_polls);

const WAYS: [&str; 3] = ["close", "exit", "return"];

fn leave(endpoint: Endpoint, way: &str) {
    match way {
        "close" => drop(endpoint),
        "exit" => std::process::exit(0),
        _ => std::mem::forget(endpoint),
    }
}

/// Has a process `send` and leave in each way, while this one is in `receive`. That gets a wait for the sender's end.
fn leave_in_each_way(rig: Rig, send: impl Fn(&Endpoint, Peer), receive: impl Fn(&Endpoint, &mut (dyn FnMut() + Send))) {
    if let Some(argument) = argument() {
        let (way, address) = argument.split_once(' ').unwrap();
        let (endpoint, peer) = caller(rig, address);
        send(&endpoint, peer);
        return leave(endpoint, way);
    }
    for way in WAYS {
        println!("the sender leaves by {way}");
        let ours = rig.open();
        let mut sender = Program::current().start(format!("{way} {}", ours.address()));
        answer(&ours);
        receive(&ours, &mut || assert!(sender.wait().success()));
    }
}

fn what_was_sent_reaches_a_receiver_that_polls(rig: Rig) {
    // A burst of short ones comes last, since those are what a carrier gathers.
    let messages = || SIZES.into_iter().cycle().take(20).chain([8; 500]).enumerate();
    leave_in_each_way(
        rig,
        |endpoint, peer| messages().for_each(|(number, len)| send_numbered(endpoint, peer, number, len)),
        |ours, await_end| {
            messages().for_each(|(number, len)| expect_numbered(ours, number, len));
            idle_during(ours, await_end);
        },
    );
}

fn what_was_sent_reaches_a_receiver_that_polls_only_afterwards(rig: Rig) {
    // Few enough for any provider to complete them with no help from the receiver.
    let messages = || [8, 1000, 40, 3000].into_iter().cycle().take(40).enumerate();
    leave_in_each_way(
        rig,
        |endpoint, peer| messages().for_each(|(number, len)| send_numbered(endpoint, peer, number, len)),
        |ours, await_end| {
            await_end();
            messages().for_each(|(number, len)| expect_numbered(ours, number, len));
        },
    );
}

const INJECT: usize = 4096;

/// Injects a numbered message, unless the endpoint refuses it for as long as `patience`.
fn inject(endpoint: &Endpoint, peer: Peer, number: usize, patience: Duration) -> bool {
    let (message, start) = (numbered(number, INJECT), Instant::now());
    while let Err(error) = endpoint.inject(peer, None, &message) {
        assert_eq!(error.kind(), ErrorKind::Again, "{error}");
        if start.elapsed() > patience {
            return false;
        }
        idle(endpoint, Duration::from_micros(100));
    }
    true
}

/// Injects until the receiver, which polls and posts nothing, withholds credit. Returns how many were accepted.
fn use_up_credit(endpoint: &Endpoint, peer: Peer) -> usize {
    // A receiver keeps 32 MiB, and 2 MiB more for each peer. Its credit counts more than the bytes of a message.
    let (least, most) = ((28 << 20) / INJECT, (34 << 20) / INJECT);
    let patience = |number| if number < least { PATIENCE } else { Duration::from_millis(200) };
    let refused = (0..=most).find(|&number| !inject(endpoint, peer, number, patience(number)));
    refused.expect("injects that lack credit are accepted")
}

fn injects_are_refused_without_credit_and_the_rest_outlive_their_sender(rig: Rig) {
    const COUNT: &str = "/dev/shm/count";
    leave_in_each_way(
        rig,
        |endpoint, peer| std::fs::write(COUNT, use_up_credit(endpoint, peer).to_string()).unwrap(),
        |ours, await_end| {
            idle_during(ours, await_end);
            let count = std::fs::read_to_string(COUNT).unwrap().parse().unwrap();
            (0..count).for_each(|number| expect_numbered(ours, number, INJECT));
        },
    );
}

fn first_injects_outlive_their_sender_although_the_receiver_computes(rig: Rig) {
    let open = |key: &str| Endpoint::open(&rig.hints().auth_key(key)).unwrap();
    let sender = program(|argument| {
        let [way, key, count, len, address] = argument.split(',').collect::<Vec<_>>()[..] else { panic!("{argument}") };
        let endpoint = open(key);
        let peer = meet(&endpoint, address);
        for number in 0..count.parse().unwrap() {
            endpoint.inject(peer, None, &numbered(number, len.parse().unwrap())).unwrap();
        }
        leave(endpoint, way);
    });
    for (way, key) in WAYS.into_iter().flat_map(|way| [(way, "secret"), (way, "")]) {
        for (count, len) in [(10, 8), (60, INJECT)] {
            println!("{count} injects with the key {key:?}, and the sender leaves by {way}");
            let ours = open(key);
            assert!(sender.start(format!("{way},{key},{count},{len},{}", ours.address())).wait().success());
            (0..count).for_each(|number| expect_numbered(&ours, number, len));
        }
    }
}

/// There are more first messages than the kernel lets one user have descriptors on their way.
fn forty_senders_reach_forty_receivers_that_compute_under_a_limit_of_descriptors(rig: Rig) {
    const EACH: usize = 40;
    let part = program(|argument| {
        become_ordinary_user(Some(1024));
        let endpoint = rig.open();
        if let Some((number, addresses)) = argument.split_once(' ') {
            for address in addresses.split(' ') {
                endpoint.inject(meet(&endpoint, address), None, &numbered(number.parse().unwrap(), 8)).unwrap();
            }
            std::process::exit(0);
        }
        say(endpoint.address());
        listen();
        let receive = |()| number_of(&endpoint.receive(endpoint.buffer(8).unwrap()).wait(PATIENCE).unwrap().buffer);
        let mut numbers = [(); EACH].map(receive);
        numbers.sort_unstable();
        assert!(numbers.into_iter().eq(0..EACH), "{numbers:?}");
    });
    let mut receivers = [(); EACH].map(|()| part.start(""));
    let addresses = receivers.each_mut().map(Process::hear).join(" ");
    let senders: Vec<_> = (0..EACH).map(|number| part.start(format!("{number} {addresses}"))).collect();
    senders.into_iter().for_each(|mut sender| assert!(sender.wait().success()));
    receivers.iter_mut().for_each(|receiver| receiver.tell(""));
    receivers.iter_mut().for_each(|receiver| assert!(receiver.wait().success()));
}

pub fn die(way: &str) {
    // SAFETY: neither takes a pointer.
    unsafe {
        if way == "_exit" {
            libc::_exit(0);
        }
        libc::raise(libc::SIGKILL);
    }
}

fn an_abrupt_death_loses_no_short_burst_and_nothing_that_completed(rig: Rig) {
    let sender = program(|argument| {
        let [way, kind, count, address] = argument.split(' ').collect::<Vec<_>>()[..] else { panic!("{argument}") };
        let (endpoint, peer) = caller(rig, address);
        for number in 0..count.parse().unwrap() {
            match kind {
                "injects" => endpoint.inject(peer, None, &numbered(number, 8)).unwrap(),
                _ => endpoint.send(peer, endpoint.buffer_from(numbered(number, 8)).unwrap()).post(0).unwrap(),
            }
        }
        if kind == "sends" {
            (0..count.parse().unwrap()).for_each(|_| _ = outcome(&endpoint).unwrap());
        }
        die(way);
    });
    for way in ["_exit", "SIGKILL"] {
        for (kind, count) in [("injects", 10), ("injects", 16), ("sends", 500)] {
            println!("{count} {kind}, then {way}");
            let ours = rig.open();
            let mut sender = sender.start(format!("{way} {kind} {count} {}", ours.address()));
            answer(&ours);
            idle_during(&ours, || sender.wait());
            (0..count).for_each(|number| expect_numbered(&ours, number, 8));
        }
    }
}

/// Receives what a sender that dies still sends. Its messages may stop short, but not skip a number.
fn expect_no_hole(endpoint: &Endpoint, mut sender: Process, numbers: Range<usize>, len: usize) {
    let receive = |number| (number, endpoint.receive(endpoint.buffer(len).unwrap()).start().unwrap());
    let receives: Vec<_> = numbers.map(receive).collect();
    assert!(idle_during(endpoint, || sender.wait()).success());
    for (number, receive) in receives {
        let Ok(done) = receive.wait(Duration::from_millis(200)) else {
            return println!("message {number} and those after it were cut off");
        };
        assert!(done.buffer[..] == numbered(number, len), "message {number}");
    }
}

fn an_abrupt_death_leaves_no_hole_in_first_injects(rig: Rig) {
    let sender = program(|address| {
        let endpoint = rig.open();
        let peer = meet(&endpoint, address);
        (0..10).for_each(|number| endpoint.inject(peer, None, &numbered(number, 8)).unwrap());
        die("_exit");
    });
    let ours = rig.open();
    expect_no_hole(&ours, sender.start(ours.address()), 0..10, 8);
}

fn a_flood_of_injects_outlives_an_abrupt_death(rig: Rig) {
    const COUNT: usize = 20_000;
    let sender = program(|address| {
        let (endpoint, peer) = caller(rig, address);
        let accepted = use_up_credit(&endpoint, peer);
        say("refused");
        (accepted..COUNT).for_each(|number| assert!(inject(&endpoint, peer, number, PATIENCE)));
        die("_exit");
    });
    let ours = rig.open();
    let mut sender = sender.start(ours.address());
    answer(&ours);
    idle_during(&ours, || sender.expect("refused"));
    // tcp gathers up to 256 KiB of so long a burst.
    let certain = if ["tcp", "encrypted"].contains(&&*rig.to_string()) { COUNT - (256 << 10) / INJECT } else { COUNT };
    (0..certain).for_each(|number| expect_numbered(&ours, number, INJECT));
    expect_no_hole(&ours, sender, certain..COUNT, INJECT);
}

fn what_waits_in_the_host_of_a_dead_sender_still_arrives(rig: Rig) {
    let sender = program(|address| {
        let (endpoint, peer) = caller(rig, address);
        say("met");
        listen();
        say((0..).find(|&number| !inject(&endpoint, peer, number, Duration::from_millis(200))).unwrap());
        die("_exit");
    });
    let ours = rig.open();
    let mut sender = sender.start(ours.address());
    answer(&ours);
    idle_during(&ours, || sender.expect("met"));
    sender.tell("");
    let count = sender.hear().parse().unwrap();
    assert!(sender.wait().success() && count > 0);
    (0..count).for_each(|number| expect_numbered(&ours, number, INJECT));
}

fn closing_waits_only_the_peer_timeout_for_a_peer_that_never_polls(rig: Rig) {
    const LEN: usize = 5000;
    let deaf = program(|address| {
        let (endpoint, _) = caller(rig, address);
        say("deaf");
        (0..listen().parse().unwrap()).for_each(|number| expect_numbered(&endpoint, number, LEN));
    });
    let ours = rig.open();
    let mut deaf = deaf.start(ours.address());
    let peer = answer(&ours);
    idle_during(&ours, || deaf.expect("deaf"));
    freeze(&deaf);
    for len in SIZES.into_iter().cycle().take(40) {
        ours.send(peer, ours.buffer(len).unwrap()).tag(1).post(0).unwrap();
    }
    for number in 0..2000 {
        ours.send(peer, ours.buffer_from(numbered(number, LEN)).unwrap()).post(1).unwrap();
    }
    let mut completed = 0;
    while let Ok(event) = ours.wait_event(Duration::from_millis(50)) {
        let Event::Done(done) = event else { panic!("{event:?}") };
        completed += done.id;
    }
    let (mut complaints, start) = (Complaints::capture(), Instant::now());
    drop(ours);
    let (waited, complaints) = (start.elapsed(), complaints.take());
    assert!(waited < peer_timeout() + SLACK, "it took {waited:?}");
    // It has either waited in vain and said so, or left nothing behind.
    if let [line] = &complaints[..] {
        assert!(line.contains("had taken") && waited > peer_timeout() / 2, "after {waited:?}: {line}");
    } else {
        assert_eq!(complaints, [""; 0]);
        thaw(&deaf);
        deaf.tell(completed);
        assert!(deaf.wait().success());
    }
}
