//! Peers that are killed, start late or start again.

use std::time::{Duration, Instant};

use rfabric::{AtomicOp, Endpoint, Peer, Rights};

use crate::bare::Bare;
use crate::process::{Process, Program, listen, program, say};
use crate::rig::*;

on!([shm, auto, tcp, encrypted, gni_sim]:
    a_killed_peer_fails_each_operation_once,
    a_killed_peer_fails_although_its_forked_child_lives,
    a_peer_that_starts_late_or_again_is_reached,
    a_client_that_computes_through_a_restart_reaches_the_successor,
    the_next_operation_tells_how_many_messages_a_dead_peer_lacked,
);

const LARGE: usize = 32 << 20;

fn a_killed_peer_fails_each_operation_once(rig: Rig) {
    kill(rig, || {});
}

fn a_killed_peer_fails_although_its_forked_child_lives(rig: Rig) {
    kill(rig, fork_sleeper);
}

fn kill(rig: Rig, last_act: fn()) {
    let part = program(|argument| {
        let (role, address) = argument.split_once(' ').unwrap();
        let (endpoint, peer) = caller(rig, address);
        if role == "bystander" {
            (0..2).for_each(|_| echo(&endpoint, peer));
        } else {
            let region = endpoint.expose(4096, Rights::ReadWrite).unwrap();
            send_key(&endpoint, peer, region.key());
            endpoint.send(peer, endpoint.buffer(LARGE).unwrap()).tag(1).post(0).unwrap();
            endpoint.send(peer, endpoint.buffer(0).unwrap()).tag(2).delivered().wait(PATIENCE).unwrap();
            last_act();
            say("ready");
            listen();
        }
    });
    let ours = rig.open();
    let mut bystander = part.start(format!("bystander {}", ours.address()));
    let third = answer(&ours);
    let mut victim = part.start(format!("victim {}", ours.address()));
    let (peer, buffer) = (answer(&ours), |len| ours.buffer(len).unwrap());
    let key = receive_key(&ours);
    idle_during(&ours, || victim.expect("ready"));
    freeze(&victim);

    let posted = [
        ("a large send", ours.send(peer, buffer(LARGE)).post(0)),
        ("a delivered send", ours.send(peer, buffer(8)).delivered().post(1)),
        ("a matched send", ours.send(peer, buffer(8)).tag(3).matched().post(2)),
        ("a read", ours.read(peer, key, buffer(4096)).post(3)),
        ("a write", ours.write(peer, key, buffer(4096)).post(4)),
        ("an update", ours.update(peer, key, AtomicOp::SUM, &[1u64]).unwrap().post(5)),
        ("a fetch", ours.fetch(peer, key, AtomicOp::SUM, &[1u64]).unwrap().post(6)),
        ("a comparison", ours.compare(peer, key, AtomicOp::CSWAP, &[1u64], &[2]).unwrap().post(7)),
        ("a fenced send", ours.send(peer, buffer(8)).fenced().post(8)),
    ];
    let mut pending: Vec<_> = posted.into_iter().map(|(name, posted)| posted.map(|()| name).ok()).collect();
    assert!(pending.iter().all(Option::is_some), "{pending:?}");
    converse(&ours, third);
    idle(&ours, Duration::from_millis(20));

    drop(victim);
    let death = Instant::now();
    ours.receive(buffer(LARGE)).tag(1).post(9).unwrap();
    pending.push(Some("a receive of its large message"));
    let address = ours.address_of(peer).unwrap().to_string();
    while pending.iter().any(Option::is_some) {
        let failed = outcome(&ours).map(|done| done.id).unwrap_err();
        let name = pending[failed.id as usize].take().expect("an operation ends once");
        assert!(failed.error.to_string().contains(&address), "{name} does not name {address}: {failed}");
    }
    assert!(death.elapsed() < SLACK);
    converse(&ours, third);
    idle(&ours, Duration::from_millis(20));
    assert!(idle_during(&ours, || bystander.wait()).success());
}

fn a_peer_that_starts_late_or_again_is_reached(rig: Rig) {
    const LIVES: usize = 4;
    let part = program(|address| {
        if address.is_empty() {
            let server = rig.open_at(PORT);
            say("listening");
            echo(&server, answer(&server));
            idle_during(&server, listen);
        } else {
            let (endpoint, peer) = caller(rig, address);
            (0..LIVES).for_each(|_| echo(&endpoint, peer));
        }
    });
    let address = rig.open_at(PORT).address().to_string();
    let ours = rig.open();
    let mut bystander = part.start(ours.address());
    let (third, peer) = (answer(&ours), meet(&ours, &address));
    let probe = || ours.send(peer, ours.buffer(8).unwrap()).tag(1).delivered().wait(PATIENCE).map(drop);

    let failed = probe().unwrap_err();
    assert!(failed.error.to_string().contains(&address), "{failed}");
    for life in 0..LIVES {
        let mut server = part.start("");
        server.expect("listening");
        // This side has made no call since the last one ended, so one operation may still be bound for that.
        probe().or_else(|failed| if life > 0 { probe() } else { Err(failed) }).unwrap();
        call(&ours, peer);
        converse(&ours, peer);
        converse(&ours, third);
        if life % 2 == 1 {
            server.tell("close");
            assert!(server.wait().success());
        }
    }
    assert!(idle_during(&ours, || bystander.wait()).success());
}

/// Listens at a port. The first there answers a call, and its successor expects one message.
fn live(rig: Rig, argument: &str) {
    let (life, port) = argument.split_once(' ').unwrap();
    let server = rig.open_at(port.parse().unwrap());
    say(server.address());
    if life == "first" {
        answer(&server);
        say("answered");
        idle_during(&server, listen);
    } else {
        expect_numbered(&server, 100, 8);
    }
}

fn call_first(ours: &Endpoint, server: &Program, port: u16) -> (Peer, Process) {
    let mut first = server.start(format!("first {port}"));
    let peer = meet(ours, &first.hear());
    call(ours, peer);
    idle_during(ours, || first.expect("answered"));
    (peer, first)
}

fn restart(first: Process, server: &Program, port: u16) -> Process {
    drop(first);
    let mut successor = server.start(format!("successor {port}"));
    successor.hear();
    successor
}

fn a_client_that_computes_through_a_restart_reaches_the_successor(rig: Rig) {
    let server = program(|argument| live(rig, argument));
    // The safe API has a thread that might read the queue meanwhile.
    let ours = Bare::open(&rig.plain_hints(), 0);
    let mut first = server.start(format!("first {PORT}"));
    let peer = ours.meet(&first.hear());
    // SAFETY: there is no room to leave alone.
    unsafe { ours.receive(&mut [], Some(ANSWER), 0) };
    ours.send(peer, Some(CALL), ours.address().to_string().leak().as_bytes(), 0).unwrap();
    (0..2).for_each(|_| _ = ours.completion(PATIENCE).unwrap());
    let mut successor = restart(first, &server, PORT);
    std::thread::sleep(Duration::from_secs(1));
    ours.send(peer, None, numbered(100, 8).leak(), 1).unwrap();
    assert_eq!(ours.completion(PATIENCE), Some(1));
    assert!(successor.wait().success());
}

fn the_next_operation_tells_how_many_messages_a_dead_peer_lacked(rig: Rig) {
    let server = program(|argument| live(rig, argument));
    let ours = rig.open();
    let send = |peer| ours.send(peer, ours.buffer(8).unwrap()).wait(PATIENCE).map(drop).map_err(|failed| failed.error);
    let inject = |peer| ours.inject(peer, None, &[0; 8]);
    let cases: [(_, &dyn Fn(Peer) -> rfabric::Result<()>, _); 2] =
        [(1, &send, "1 message was unacknowledged"), (3, &inject, "3 messages were unacknowledged")];
    let cases = cases.map(|(count, operation, words)| {
        let (peer, first) = call_first(&ours, &server, PORT + count);
        freeze(&first);
        (0..count).for_each(|_| operation(peer).unwrap());
        (peer, restart(first, &server, PORT + count), operation, words)
    });
    std::thread::sleep(Duration::from_secs(1));
    for (peer, mut successor, operation, words) in cases {
        let error = operation(peer).expect_err("the loss is not reported").to_string();
        let address = ours.address_of(peer).unwrap();
        let name = address.as_socket().map_or(address.to_string(), |socket| socket.to_string());
        assert!(error.contains(words) && error.contains(&name), "{error}");
        send_numbered(&ours, peer, 100, 8);
        assert!(idle_during(&ours, || successor.wait()).success());
    }
}
