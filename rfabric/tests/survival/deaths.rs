//! Peers that are killed, start late or start again.

use std::time::Duration;

use rfabric::{AtomicOp, Rights};

use crate::process::{listen, program, say};
use crate::rig::*;

on!([shm, auto, tcp, gni_sim]:
    a_killed_peer_fails_each_operation_once,
    a_killed_peer_fails_although_its_forked_child_lives,
    a_peer_that_starts_late_or_again_is_reached,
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
    ours.receive(buffer(LARGE)).tag(1).post(9).unwrap();
    pending.push(Some("a receive of its large message"));
    let address = ours.address_of(peer).unwrap().to_string();
    while pending.iter().any(Option::is_some) {
        let failed = outcome(&ours).map(|done| done.id).unwrap_err();
        let name = pending[failed.id as usize].take().expect("an operation ends once");
        assert!(failed.error.to_string().contains(&address), "{name} does not name {address}: {failed}");
    }
    converse(&ours, third);
    idle(&ours, Duration::from_millis(20));
    assert!(idle_during(&ours, || bystander.wait()).success());
}

fn a_peer_that_starts_late_or_again_is_reached(rig: Rig) {
    const PORT: u16 = 7471;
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
