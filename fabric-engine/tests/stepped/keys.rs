//! The challenge and response, on a transport that itself lets anyone in.

use fabric_core::{ErrorKind, IoVec};

use crate::NONE;
use crate::node::{Node, all_ended, open_fabric, pattern, settle};
use crate::wire::{Wire, address_of};
use crate::world::Body;

const KEY: &[u8] = b"the key of the job";

fn nodes_with<const N: usize>(wire: &Wire, keys: [&[u8]; N]) -> [Node; N] {
    keys.map(|key| {
        let (fabric, info) = open_fabric(wire.clone(), key);
        let node = Node::open(&fabric, &info);
        (0..N).for_each(|other| _ = node.vector.insert(&address_of(other)).unwrap());
        node
    })
}

/// The headers and payloads that are on their way from one node to another.
fn on_the_way(wire: &Wire, from: usize, to: usize) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut world = wire.world();
    let frames = world.find(from, to).into_iter().flat_map(|connection| {
        let [_, other] = connection.ends(from);
        &other.inbound
    });
    frames
        .filter(|frame| matches!(frame.body, Body::Copied(_)))
        .map(|it| (it.header.clone(), it.bytes(0, it.len)))
        .collect()
}

#[test]
fn a_peer_with_another_key_or_none_neither_gets_nor_gives_anything() {
    for (seed, stranger) in (0..40).zip([&b"another key"[..], b""].into_iter().cycle()) {
        let (wire, mut memory) = (Wire::new(seed), vec![7; 100]);
        let mut nodes = nodes_with(&wire, [KEY, KEY, stranger]);
        let _region = nodes[0].register(IoVec::from(&mut memory[..]), 1);
        let from_stranger = nodes[0].receive(2, 1, 8);
        let to_stranger = nodes[2].receive(0, 1, 8);
        let received = nodes[0].receive(1, 1, 30_000);
        nodes[1].send(0, 1, pattern(30_000, 1), NONE);

        nodes[2].send(0, 1, pattern(8, 2), NONE);
        let accesses = [false, true].map(|reads| nodes[2].access(0, 1, vec![0; 100], reads, NONE));
        settle(&mut nodes, |nodes| accesses.iter().all(|access| nodes[2].outcomes.contains_key(access)));
        let send = nodes[0].send(2, 1, pattern(8, 3), NONE);
        settle(&mut nodes, |nodes| [send, received].iter().all(|it| nodes[0].outcomes.contains_key(it)));
        (0..50).for_each(|step| nodes[step % 3].step());

        assert!(accesses.iter().all(|access| nodes[2].outcomes[access].is_err()) && nodes[0].outcomes[&send].is_err());
        assert!(!nodes[0].outcomes.contains_key(&from_stranger) && !nodes[2].outcomes.contains_key(&to_stranger));
        assert!(memory == [7; 100] && nodes[2].buffers[accesses[1]] == [0; 100]);
        assert!(nodes[0].buffers[received] == pattern(30_000, 1));
    }
}

#[test]
fn two_that_call_each_other_with_different_keys_say_why_they_fail() {
    let wire = Wire::new(1);
    let mut nodes = nodes_with(&wire, [KEY, b"another key"]);
    (0..2).for_each(|from| _ = nodes[from].send(1 - from, 1, vec![1], NONE));
    settle(&mut nodes, all_ended);
    let errors = nodes.each_ref().map(|node| &node.outcomes[&0].as_ref().unwrap_err().error);
    assert!(errors.iter().all(|error| error.to_string().contains("the same key")), "{errors:?}");
    assert!(errors.iter().any(|error| error.kind() == ErrorKind::AccessDenied));
}

#[test]
fn what_was_overheard_holds_no_key_and_opens_no_second_connection() {
    let wire = Wire::new(2);
    let mut nodes = nodes_with(&wire, [KEY, KEY, b""]);
    nodes[1].receive(0, 1, 8);
    nodes[0].send(1, 1, pattern(8, 1), NONE);
    let mut overheard = Vec::new();
    while !all_ended(&nodes) {
        nodes[0].step();
        overheard
            .extend(on_the_way(&wire, 0, 1).into_iter().filter(|frame| !overheard.contains(frame)).collect::<Vec<_>>());
        nodes[1].step();
    }
    assert_eq!(overheard.len(), 3, "a challenge, a proof and the message");
    assert!(
        overheard.iter().all(|(header, payload)| ![&header[..], payload].concat().windows(8).any(|it| it == &KEY[..8]))
    );

    let replayed = nodes[1].receive(2, 1, 8);
    for (header, payload) in overheard {
        wire.forge(2, 1, header, payload);
        (0..20).for_each(|_| nodes[1].step());
        // Until a caller has proved itself it gets a challenge, and no proof to pass on.
        assert!(on_the_way(&wire, 1, 2).iter().all(|(_, payload)| payload.is_empty()));
    }
    assert!(!nodes[1].outcomes.contains_key(&replayed));
}

#[test]
fn a_challenge_that_is_sent_back_gets_no_proof() {
    let wire = Wire::new(3);
    let mut nodes = nodes_with(&wire, [KEY, b""]);
    nodes[0].send(1, 1, vec![1], NONE);
    let (header, payload) = on_the_way(&wire, 0, 1).remove(0);
    wire.forge(1, 0, header, payload);
    settle(&mut nodes[..1], all_ended);
    assert_eq!(nodes[0].outcomes[&0].as_ref().unwrap_err().error.kind(), ErrorKind::AccessDenied);
}
