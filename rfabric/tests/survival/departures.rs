//! Senders that leave as soon as their sends have been reported.

use std::time::{Duration, Instant};

use rfabric::{Endpoint, ErrorKind, Peer};

use crate::process::{Program, argument, listen, program, say};
use crate::rig::*;

on!([shm, auto, tcp, gni_sim]:
    what_was_sent_reaches_a_receiver_that_polls,
    what_was_sent_reaches_a_receiver_that_polls_only_afterwards,
    injects_behind_a_flood_outlive_their_sender,
    closing_returns_although_the_peer_never_polls,
);

/// Has a process `send` and leave in each way, while this one is in `receive`. That gets a wait for the sender's end.
fn leave_in_each_way(rig: Rig, send: impl Fn(&Endpoint, Peer), receive: impl Fn(&Endpoint, &mut (dyn FnMut() + Send))) {
    if let Some(argument) = argument() {
        let (way, address) = argument.split_once(' ').unwrap();
        let (endpoint, peer) = caller(rig, address);
        send(&endpoint, peer);
        return match way {
            "close" => drop(endpoint),
            "exit" => std::process::exit(0),
            _ => std::mem::forget(endpoint),
        };
    }
    for way in ["close", "exit", "return"] {
        println!("the sender leaves by {way}");
        let ours = rig.open();
        let mut sender = Program::current().start(format!("{way} {}", ours.address()));
        answer(&ours);
        receive(&ours, &mut || assert!(sender.wait().success()));
    }
}

fn what_was_sent_reaches_a_receiver_that_polls(rig: Rig) {
    // A burst of short ones comes last, since those are what a transport gathers.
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

fn injects_behind_a_flood_outlive_their_sender(rig: Rig) {
    const LEN: usize = 4096;
    // More than a receiver keeps before it withholds credit.
    const COUNT: usize = (36 << 20) / LEN;
    let inject = |endpoint: &Endpoint, peer, number| {
        while let Err(error) = endpoint.inject(peer, None, &numbered(number, LEN)) {
            assert_eq!(error.kind(), ErrorKind::Again, "{error}");
            idle(endpoint, Duration::from_micros(100));
        }
    };
    leave_in_each_way(
        rig,
        |endpoint, peer| {
            for number in 0..COUNT {
                inject(endpoint, peer, number);
                // Keeps pace with the receiver, so that closing has little left to do.
                if number % 512 == 0 && number * LEN < 31 << 20 {
                    endpoint.send(peer, endpoint.buffer(0).unwrap()).tag(1).delivered().wait(PATIENCE).unwrap();
                }
            }
        },
        |ours, await_end| {
            idle_during(ours, await_end);
            (0..COUNT).for_each(|number| expect_numbered(ours, number, LEN));
        },
    );
}

fn closing_returns_although_the_peer_never_polls(rig: Rig) {
    let deaf = program(|address| {
        let _kept = caller(rig, address);
        say("deaf");
        listen();
    });
    let ours = rig.open();
    let mut deaf = deaf.start(ours.address());
    let peer = answer(&ours);
    idle_during(&ours, || deaf.expect("deaf"));
    freeze(&deaf);
    for len in SIZES.into_iter().cycle().take(400) {
        ours.send(peer, ours.buffer(len).unwrap()).post(0).unwrap();
    }
    let start = Instant::now();
    drop(ours);
    assert!(start.elapsed() < Duration::from_secs(20), "it is to take 2 s at most");
}
