//! A network that drops every packet for a while, and peers that only seem to be gone.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rfabric::{Endpoint, ErrorKind, Event, Peer};

use crate::departures::die;
use crate::hosts::Host;
use crate::process::{Complaints, Process, Program, listen, program, say};
use crate::rig::*;

on!(hastily [auto, tcp, encrypted]:
    an_outage_leaves_no_gap,
    an_outage_fails_only_what_had_not_completed,
    closing_in_an_outage_that_lasts_says_what_is_lost,
    closing_after_an_outage_says_what_has_arrived,
    a_reset_does_not_make_closing_wait_anew,
    closing_waits_for_as_long_as_bytes_move,
    peers_need_not_share_a_timeout,
);
on!([auto, tcp, encrypted]:
    closing_in_a_brief_outage_loses_nothing_that_completed,
    closing_tells_of_a_loss_that_no_operation_has_reported,
    an_abrupt_death_on_a_slow_link_loses_nothing_that_completed,
);
on!(slowly [auto, tcp]: an_outage_of_70_s_leaves_no_gap);

const LEN: usize = 4096;

/// Starts `program` on `host`, where it is to begin with [`join`].
fn invite(rig: Rig, host: &Host, program: &Program) -> (Endpoint, Peer, Process) {
    let ours = rig.open_on(&host.near, None);
    let mut process = host.start(program, format!("{} {}", host.far, ours.address()));
    let peer = answer(&ours);
    idle_during(&ours, || process.expect("joined"));
    (ours, peer, process)
}

fn join(rig: Rig, argument: &str) -> (Endpoint, Peer) {
    let (ip, address) = argument.split_once(' ').unwrap();
    let endpoint = rig.open_on(ip, None);
    let peer = meet(&endpoint, address);
    call(&endpoint, peer);
    say("joined");
    (endpoint, peer)
}

fn an_outage_leaves_no_gap(rig: Rig) {
    send_through_outage(rig, 2 * peer_timeout());
}

fn an_outage_of_70_s_leaves_no_gap(rig: Rig) {
    send_through_outage(rig, Duration::from_secs(70));
}

fn send_through_outage(rig: Rig, outage: Duration) {
    let receiver = program(|argument| {
        let (endpoint, _) = join(rig, argument);
        for number in 1..=3 {
            let done = endpoint.receive(endpoint.buffer(8).unwrap()).wait(outage + PATIENCE).unwrap();
            assert_eq!(number_of(&done.buffer), number);
            say(number);
        }
    });
    let Some(host) = Host::new(1) else { return };
    let (ours, peer, mut receiver) = invite(rig, &host, &receiver);
    send_numbered(&ours, peer, 1, 8);
    receiver.expect("1");
    host.cut();
    send_numbered(&ours, peer, 2, 8);
    idle(&ours, outage);
    host.heal();
    send_numbered(&ours, peer, 3, 8);
    idle_during(&ours, || ["2", "3"].map(|number| receiver.expect(number)));
}

/// Both sides send, since only one of them made the connection.
fn an_outage_fails_only_what_had_not_completed(rig: Rig) {
    const COUNT: usize = 600;
    let len_of = |number: usize| if number % 100 == 5 { 1 << 20 } else { [8, 5000, 60_000][number % 3] };
    let send_all = |endpoint: &Endpoint, peer| {
        for number in 0..COUNT {
            let send = endpoint.send(peer, endpoint.buffer_from(numbered(number, len_of(number))).unwrap());
            if number % 100 == 3 { send.delivered() } else { send }.post(number as u64).unwrap();
        }
        let mut completed = BTreeSet::new();
        for _ in 0..COUNT {
            match outcome(endpoint) {
                Ok(done) => assert!(completed.insert(done.id as usize)),
                Err(failed) => assert_eq!(failed.error.kind(), ErrorKind::TimedOut, "{failed}"),
            }
        }
        let bytes: usize = completed.iter().map(|&number| len_of(number)).sum();
        assert!(completed.contains(&0) && !completed.contains(&3) && bytes < 8 << 20, "{completed:?}");
        serde_json::to_string(&completed).unwrap()
    };
    let receive_all = |endpoint: &Endpoint, peer, completed: &str| {
        let mut owed: BTreeSet<usize> = serde_json::from_str(completed).unwrap();
        let mut last = None;
        while last != Some(COUNT) {
            // The receive of a large message fails if its send has.
            let received = endpoint.receive(endpoint.buffer(1 << 20).unwrap()).wait(PATIENCE);
            let Ok(done) = received.inspect_err(|failed| assert!(failed.to_string().contains("10.78."), "{failed}"))
            else {
                continue;
            };
            let number = number_of(&done.buffer);
            assert!(last.replace(number) < Some(number), "message {number} is late or repeated");
            assert!(done.buffer[..] == numbered(number, len_of(number)), "message {number} has other bytes");
            assert!(owed.first().is_none_or(|&first| first >= number), "message {number} passed {:?}", owed.first());
            // What had completed comes without the help of a later send.
            if owed.remove(&number) && owed.is_empty() {
                send_numbered(endpoint, peer, COUNT, len_of(COUNT));
            }
        }
    };
    let other = program(|argument| {
        let (endpoint, peer) = join(rig, argument);
        idle_during(&endpoint, listen);
        say(send_all(&endpoint, peer));
        receive_all(&endpoint, peer, &idle_during(&endpoint, listen));
    });
    let Some(host) = Host::new(1) else { return };
    let (ours, peer, mut other) = invite(rig, &host, &other);
    host.cut();
    other.tell("");
    let (completed, theirs) = (send_all(&ours, peer), idle_during(&ours, || other.hear()));
    host.heal();
    other.tell(completed);
    receive_all(&ours, peer, &theirs);
    assert!(idle_during(&ours, || other.wait()).success());
}

/// Polls until it is told how many messages to expect.
fn receive_as_told(rig: Rig, argument: &str) {
    let (endpoint, _) = join(rig, argument);
    for number in 0..idle_during(&endpoint, listen).parse().unwrap() {
        expect_numbered(&endpoint, number, LEN);
    }
}

/// Posts `count` sends, and returns how many complete without a long wait.
fn send_what_completes(endpoint: &Endpoint, peer: Peer, count: usize) -> usize {
    for number in 0..count {
        endpoint.send(peer, endpoint.buffer_from(numbered(number, LEN)).unwrap()).post(number as u64).unwrap();
    }
    let mut completed = 0;
    while let Ok(event) = endpoint.wait_event(Duration::from_millis(100)) {
        assert!(matches!(&event, Event::Done(done) if done.id == completed as u64), "{event:?}");
        completed += 1;
    }
    println!("{completed} of {count} have completed");
    assert!(completed > 0);
    completed
}

fn closing_in_a_brief_outage_loses_nothing_that_completed(rig: Rig) {
    let receiver = program(|argument| receive_as_told(rig, argument));
    let Some(host) = Host::new(1) else { return };
    let (ours, peer, mut receiver) = invite(rig, &host, &receiver);
    let mut complaints = Complaints::capture();
    host.cut();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            sleep(Duration::from_secs(3));
            host.heal();
        });
        receiver.tell(send_what_completes(&ours, peer, 200));
        drop(ours);
    });
    assert!(receiver.wait().success());
    complaints.expect(&[]);
}

fn closing_in_an_outage_that_lasts_says_what_is_lost(rig: Rig) {
    let receiver = program(|argument| receive_as_told(rig, argument));
    let Some(host) = Host::new(1) else { return };
    let (ours, peer, _receiver) = invite(rig, &host, &receiver);
    let mut complaints = Complaints::capture();
    host.cut();
    let start = Instant::now();
    send_numbered(&ours, peer, 0, LEN);
    drop(ours);
    assert!((peer_timeout() / 2..peer_timeout() + SLACK).contains(&start.elapsed()), "{:?}", start.elapsed());
    complaints.expect(&["had taken"]);
}

/// The message gets through, and its acknowledgement does not.
fn closing_after_an_outage_says_what_has_arrived(rig: Rig) {
    let receiver = program(|argument| {
        let (endpoint, _) = join(rig, argument);
        expect_numbered(&endpoint, 0, 8);
        say("received");
        idle_during(&endpoint, listen);
    });
    let Some(host) = Host::new(1) else { return };
    let (ours, peer, mut receiver) = invite(rig, &host, &receiver);
    let mut complaints = Complaints::capture();
    host.mute();
    send_numbered(&ours, peer, 0, 8);
    idle_during(&ours, || receiver.expect("received"));
    host.cut();
    idle(&ours, 2 * peer_timeout());
    // So the sender cannot find out by a call of its own.
    host.refuse_connections("drop");
    host.heal();
    receiver.tell("");
    assert!(idle_during(&ours, || receiver.wait()).success());
    drop(ours);
    complaints.expect(&[]);
}

/// The receiver closes in an outage. Afterwards either its goodbye gets through, or a call is refused.
fn closing_tells_of_a_loss_that_no_operation_has_reported(rig: Rig) {
    const LOSS: &str = "messages were unacknowledged";
    let sender = program(|argument| {
        let (endpoint, peer) = join(rig, argument);
        let mut complaints = Complaints::capture();
        idle_during(&endpoint, listen);
        (0..2).for_each(|number| send_numbered(&endpoint, peer, number, 8));
        say("sent");
        let sends_again = idle_during(&endpoint, listen).parse().unwrap();
        idle(&endpoint, SLACK);
        if sends_again {
            let failed = endpoint.send(peer, endpoint.buffer(8).unwrap()).wait(PATIENCE).unwrap_err();
            assert!(failed.to_string().contains(LOSS), "{failed}");
        }
        drop(endpoint);
        complaints.expect(if sends_again { &[] } else { &[LOSS] });
    });
    let Some(host) = Host::new(1) else { return };
    for sends_again in [false, true] {
        let (ours, _, mut sender) = invite(rig, &host, &sender);
        host.cut();
        sender.tell("");
        sender.expect("sent");
        drop(ours);
        host.heal();
        sender.tell(sends_again);
        assert!(sender.wait().success());
    }
}

fn a_reset_does_not_make_closing_wait_anew(rig: Rig) {
    let sender = program(|argument| {
        let (endpoint, peer) = join(rig, argument);
        idle_during(&endpoint, listen);
        send_numbered(&endpoint, peer, 0, LEN);
        let (mut complaints, start) = (Complaints::capture(), Instant::now());
        say("closing");
        drop(endpoint);
        assert!((peer_timeout() / 2..peer_timeout() + SLACK).contains(&start.elapsed()), "{:?}", start.elapsed());
        complaints.expect(&["had taken"]);
    });
    let Some(host) = Host::new(1) else { return };
    let ours = rig.open_on(&host.near, None);
    let argument = format!("{} {}", host.far, ours.address());
    // Long enough for a second wait to exceed the slack.
    let mut sender = host.start_with(&["FI_RFABRIC_PEER_TIMEOUT=12"], &sender, argument);
    answer(&ours);
    idle_during(&ours, || sender.expect("joined"));
    host.cut();
    sender.tell("");
    sender.expect("closing");
    sleep(SLACK + Duration::from_secs(1));
    host.reset();
    assert!(sender.wait().success());
}

fn closing_waits_for_as_long_as_bytes_move(rig: Rig) {
    let receiver = program(|argument| {
        let (endpoint, peer) = join(rig, argument);
        (0..4).for_each(|_| echo(&endpoint, peer));
        for number in 0..idle_during(&endpoint, listen).parse().unwrap() {
            expect_numbered(&endpoint, number, LEN);
        }
    });
    let Some(host) = Host::new(1) else { return };
    let (ours, peer, mut receiver) = invite(rig, &host, &receiver);
    // That makes the socket's buffer grow, until it holds what takes longer than the peer timeout to leave.
    (0..4).for_each(|_| converse(&ours, peer));
    let mut complaints = Complaints::capture();
    host.throttle("800kbit");
    receiver.tell(send_what_completes(&ours, peer, 90));
    drop(ours);
    assert!(receiver.wait().success());
    complaints.expect(&[]);
}

/// Much is still in the sender's host when it dies, and any word from the receiver would make that drop it.
fn an_abrupt_death_on_a_slow_link_loses_nothing_that_completed(rig: Rig) {
    const COUNT: usize = 350;
    let sender = program(|argument| {
        let (endpoint, peer) = join(rig, argument);
        listen();
        (0..COUNT).for_each(|number| send_numbered(&endpoint, peer, number, LEN));
        die("_exit");
    });
    let Some(host) = Host::new(1) else { return };
    let (ours, _, mut sender) = invite(rig, &host, &sender);
    host.throttle("100mbit");
    sender.tell("");
    (0..COUNT).for_each(|number| expect_numbered(&ours, number, LEN));
    assert!(sender.wait().success());
}

/// The patient side makes no call and sends no keepalive while the hasty one's socket is full.
fn peers_need_not_share_a_timeout(rig: Rig) {
    const COUNT: usize = 200;
    const LEN: usize = 60_000;
    let patient = program(|argument| {
        let (role, argument) = argument.split_once(' ').unwrap();
        let (endpoint, peer) = join(rig, argument);
        listen();
        if role == "flooded" {
            (0..COUNT).for_each(|number| expect_numbered(&endpoint, number, LEN));
        }
        echo(&endpoint, peer);
    });
    let Some(host) = Host::new(1) else { return };
    let ours = rig.open_on(&host.near, None);
    let mut others = ["flooded", "quiet"].map(|role| {
        let argument = format!("{role} {} {}", host.far, ours.address());
        let mut process = host.start_with(&["FI_RFABRIC_PEER_TIMEOUT=600"], &patient, argument);
        let peer = answer(&ours);
        idle_during(&ours, || process.expect("joined"));
        (peer, process)
    });
    for number in 0..COUNT {
        ours.send(others[0].0, ours.buffer_from(numbered(number, LEN)).unwrap()).post(0).unwrap();
    }
    ours.send(others[1].0, ours.buffer(8).unwrap()).tag(1).delivered().post(0).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            sleep(5 * peer_timeout() / 2);
            others.iter_mut().for_each(|(_, process)| process.tell(""));
        });
        (0..=COUNT).for_each(|_| _ = outcome(&ours).unwrap());
    });
    for (peer, mut process) in others {
        converse(&ours, peer);
        assert!(idle_during(&ours, || process.wait()).success());
    }
}
