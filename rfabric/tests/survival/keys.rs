//! Endpoints that admit only the holders of a key.

use rfabric::{Endpoint, ErrorKind, Peer};

use crate::process::{listen, program, say};
use crate::rig::*;

on!([shm, auto, tcp, gni_sim]: only_the_holders_of_a_key_reach_each_other, a_key_is_taken_from_the_environment);

fn open(rig: Rig, key: &str) -> Endpoint {
    Endpoint::open(&rig.hints().with(|info| info.endpoint.auth_key = key.into())).unwrap()
}

/// Each attempt must be refused by itself: none may hang on the failure of the one before.
#[track_caller]
fn expect_refusals(endpoint: &Endpoint, peer: Peer) {
    let address = endpoint.address_of(peer).unwrap().to_string();
    for len in SIZES {
        let sent = endpoint.send(peer, endpoint.buffer(len).unwrap()).delivered().wait(PATIENCE);
        let error = sent.map(drop).unwrap_err().error;
        let (kind, text) = (error.kind(), error.to_string());
        assert!(
            kind == ErrorKind::AccessDenied && text.contains(&address) && text.contains("FI_RFABRIC_KEY"),
            "{text}"
        );
    }
}

fn only_the_holders_of_a_key_reach_each_other(rig: Rig) {
    let part = program(|argument| {
        let [role, key, address] = argument.split(' ').collect::<Vec<_>>()[..] else { panic!("{argument}") };
        let endpoint = open(rig, key);
        let peer = meet(&endpoint, address);
        if role == "friend" {
            call(&endpoint, peer);
            (0..3).for_each(|_| echo(&endpoint, peer));
        } else {
            // Whatever got through would take the place of a friend's message, at either end.
            endpoint.receive(endpoint.buffer(1 << 20).unwrap()).post(0).unwrap();
            expect_refusals(&endpoint, peer);
            say(endpoint.address());
            idle_during(&endpoint, listen);
        }
    });
    let ours = open(rig, "secret");
    let mut friend = part.start(format!("friend secret {}", ours.address()));
    let peer = answer(&ours);
    converse(&ours, peer);
    for key in ["other", ""] {
        println!("the stranger's key is {key:?}");
        let mut stranger = part.start(format!("stranger {key} {}", ours.address()));
        expect_refusals(&ours, meet(&ours, &idle_during(&ours, || stranger.hear())));
        converse(&ours, peer);
        stranger.tell("");
        assert!(idle_during(&ours, || stranger.wait()).success());
    }
    assert!(idle_during(&ours, || friend.wait()).success());
}

fn a_key_is_taken_from_the_environment(rig: Rig) {
    let part = program(|argument| match argument.split_once(' ').unwrap() {
        ("secret", address) => {
            let (endpoint, peer) = caller(rig, address);
            echo(&endpoint, peer);
        }
        (_, address) => {
            let endpoint = rig.open();
            expect_refusals(&endpoint, meet(&endpoint, address));
        }
    });
    let ours = open(rig, "secret");
    let start = |key| part.start_under(&[&format!("FI_RFABRIC_KEY={key}")], format!("{key} {}", ours.address()));
    let [mut stranger, mut friend] = ["other", "secret"].map(start);
    converse(&ours, answer(&ours));
    assert!(idle_during(&ours, || stranger.wait().success() && friend.wait().success()));
}
