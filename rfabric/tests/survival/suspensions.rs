//! Peers that are suspended.

use std::time::{Duration, Instant};

use rfabric::raw::suspension::control::Order;
use rfabric::{Controlled, ErrorKind};

use crate::connections::{accept, connect, domain};
use crate::process::{listen, program, say};
use crate::rig::*;

on!([shm, auto, tcp, encrypted, gni_sim]: connections_last_through_suspensions_also_once_the_listener_has_closed);
on!([shm, auto, tcp, gni_sim]: a_first_send_waits_for_an_absent_peer_while_the_job_is_pausing);
on!(hastily [shm, auto, tcp, gni_sim]: an_exit_waits_only_the_peer_timeout_for_a_suspended_peer_that_was_killed);

fn connections_last_through_suspensions_also_once_the_listener_has_closed(rig: Rig) {
    let part = program(|address| {
        let domain = domain(rig, "127.0.0.1", None);
        let mut listener = address.is_empty().then(|| domain.listen().unwrap());
        let connection = match &listener {
            Some(listener) => {
                say(listener.address().unwrap());
                accept(listener)
            }
            None => connect(&domain, address),
        };
        loop {
            say("ready");
            match &*idle_during(&connection, listen) {
                "suspend" => rfabric::suspend(Some(PATIENCE)).unwrap(),
                "resume" => rfabric::resume().unwrap(),
                "close" => drop(listener.take()),
                "converse" => converse(&connection, connection.peer()),
                _ => echo(&connection, connection.peer()),
            }
            assert!(!connection.ends_within(Duration::ZERO));
        }
    });
    let mut server = part.start("");
    let client = part.start(server.hear());
    let mut sides = [server, client];
    sides.iter_mut().for_each(|side| side.expect("ready"));
    for has_closed in [false, true] {
        if has_closed {
            sides[0].tell("close");
            sides[0].expect("ready");
        }
        for suspended in [&[0][..], &[1], &[0, 1], &[1, 0]] {
            println!("sides {suspended:?} are suspended; the listener has closed: {has_closed}");
            for order in ["suspend", "resume"] {
                for &side in suspended {
                    sides[side].tell(order);
                    sides[side].expect("ready");
                }
                if order == "suspend" && has_closed && suspended.len() == 1 {
                    // Longer than a peer that has merely lost its connection is waited for.
                    std::thread::sleep(Duration::from_millis(600));
                }
            }
            sides.iter_mut().zip(["converse", "echo"]).for_each(|(side, order)| side.tell(order));
            sides.iter_mut().for_each(|side| side.expect("ready"));
        }
    }
}

/// As between a dump and a restore, nobody has the address.
fn a_first_send_waits_for_an_absent_peer_while_the_job_is_pausing(rig: Rig) {
    // SAFETY: no other thread of this process uses the environment.
    unsafe { std::env::set_var("FI_RFABRIC_CONTROL", "1") };
    let (sender, own) = (rig.open(), Controlled(std::process::id()));
    let [address, nobody] = [7001, 7002].map(|port| rig.open_at(port).address().to_string());
    let send =
        |address| sender.send(meet(&sender, address), sender.buffer_from(numbered(7, 8)).unwrap()).start().unwrap();
    own.give(Order::Pause).unwrap().answer().unwrap();
    let (mut sending, mut in_vain) = (send(&address), send(&nobody));
    assert!(!sending.finishes_within(Duration::from_millis(300)) && !in_vain.finishes_within(Duration::ZERO));
    let receiver = rig.open_at(7001);
    idle_during(&sender, || expect_numbered(&receiver, 7, 8));
    idle_during(&receiver, || sending.wait(PATIENCE).unwrap());
    own.resume().unwrap();
    assert_ne!(in_vain.wait(PATIENCE).unwrap_err().error.kind(), ErrorKind::TimedOut);
}

fn an_exit_waits_only_the_peer_timeout_for_a_suspended_peer_that_was_killed(rig: Rig) {
    const COMPLAINTS: &str = "/dev/shm/complaints";
    let part = program(|address| {
        if address.is_empty() {
            let victim = rig.open();
            say(victim.address());
            answer(&victim);
            idle_during(&victim, listen);
            rfabric::suspend(Some(PATIENCE)).unwrap();
            say("suspended");
            listen();
        } else {
            let (survivor, peer) = caller(rig, address);
            say("called");
            idle_during(&survivor, listen);
            let injected = survivor.inject(peer, None, b"late").map_err(|error| error.kind());
            assert!(matches!(injected, Ok(()) | Err(ErrorKind::Again)), "{injected:?}");
            let mut send = survivor.send(peer, survivor.buffer(8).unwrap()).start().unwrap();
            let has_sent = send.finishes_within(Duration::from_millis(100)) || injected.is_ok();
            // First injects are accepted at once. On gni-sim a stranger takes a suspended peer for absent.
            let stranger = (rig.to_string() != "gni-sim").then(|| rig.open());
            if let Some(stranger) = &stranger {
                stranger.inject(meet(stranger, address), None, b"first").unwrap();
            }
            say(has_sent || stranger.is_some());
            listen();
            std::process::exit(0);
        }
    });
    let mut victim = part.start("");
    let mut survivor = part.start_under(&["sh", "-c", &format!("exec \"$@\" 2>{COMPLAINTS}"), "sh"], victim.hear());
    survivor.expect("called");
    victim.tell("");
    victim.expect("suspended");
    survivor.tell("");
    let was_reported_as_sent = survivor.hear() == "true";
    drop(victim);
    survivor.tell("");
    let start = Instant::now();
    while !has_ended(&survivor) {
        assert!(start.elapsed() < peer_timeout() + SLACK, "the exit blocks");
        std::thread::sleep(Duration::from_millis(10));
    }
    let complaints = std::fs::read_to_string(COMPLAINTS).unwrap();
    assert!(survivor.wait().success(), "{complaints}");
    assert_eq!(complaints.contains("had taken"), was_reported_as_sent, "{complaints}");
}
