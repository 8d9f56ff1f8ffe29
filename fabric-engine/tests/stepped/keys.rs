//! Sealed hellos, on a carrier that itself lets anyone in.

use std::time::Duration;

use fabric_core::{ErrorKind, IoVec};

use crate::NONE;
use crate::node::{Node, all_ended, open_fabric, pattern, settle};
use crate::wire::Wire;
use crate::world::{Body, Frame, Piece, address_of};

const ANYONE: usize = usize::MAX;
const KEY: &[u8] = b"the key of the job";

fn nodes_with<const N: usize>(wire: &Wire, keys: [&[u8]; N]) -> [Node; N] {
    keys.map(|key| {
        let (fabric, info) = open_fabric(wire.clone(), key);
        let node = Node::open(&fabric, &info);
        (0..N).for_each(|other| _ = node.vector.insert(&address_of(other)).unwrap());
        node
    })
}

type Recording = Vec<(Vec<u8>, Vec<u8>)>;

/// The headers and payloads that one side of a connection has sent.
fn overhear(wire: &Wire, connection: usize, side: usize) -> Recording {
    let mut world = wire.world();
    let frames = world.connections[connection].iter_mut().flat_map(|connection| &connection.ends[side].frames);
    frames.map(|frame| (frame.header.clone(), frame.bytes(0, frame.len))).collect()
}

/// Changes the last byte of a frame that the first connection's caller has sent, and nobody has read.
fn spoil(wire: &Wire, index: usize) {
    let mut world = wire.world();
    let [caller, called] = &mut world.get(0).ends;
    let bytes = match (called.inbound.get_mut(index), &mut caller.frames[index].body) {
        (Some(Piece::Whole(_, bytes)), _) | (None, Body::Copied(bytes)) => bytes,
        _ => unreachable!("it is short"),
    };
    *bytes.last_mut().unwrap() ^= 1;
}

/// Plays a recording from a third host to the second node, and gives what that says in return.
fn replay(wire: &Wire, recording: Recording, nodes: &mut [Node]) -> Recording {
    let connection = wire.world().dial((2, 0), &address_of(1));
    let frames =
        recording.into_iter().map(|(header, bytes)| Frame { header, len: bytes.len(), body: Body::Copied(bytes) });
    wire.world().get(connection).ends[0].frames.extend(frames);
    (0..100).for_each(|_| nodes[1].step());
    overhear(wire, connection, 1)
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
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::AccessDenied));
}

#[test]
fn what_was_overheard_holds_no_key_and_opens_no_second_connection() {
    let wire = Wire::new(2);
    let mut nodes = nodes_with(&wire, [KEY, KEY]);
    nodes[1].receive(0, 1, 8);
    nodes[0].send(1, 1, pattern(8, 1), NONE);
    settle(&mut nodes, all_ended);
    let overheard = overhear(&wire, 0, 0);
    assert_eq!(overheard.len(), 3, "a call, a resume and the message");
    assert!(
        overheard.iter().all(|(header, payload)| ![&header[..], payload].concat().windows(8).any(|it| it == &KEY[..8]))
    );

    // The listener starts afresh, and so does not merely know the recording for a repetition.
    let [_, listener] = &mut nodes;
    let (fabric, info) = open_fabric(wire.clone(), KEY);
    wire.world().kill(1);
    let successor = Node::open(&fabric, &fabric_core::Info { source: Some(address_of(1)), ..info });
    successor.vector.insert(&address_of(0)).unwrap();
    let _killed = std::mem::replace(listener, successor);
    let replayed = nodes[1].receive(0, 1, 8);
    replay(&wire, overheard, &mut nodes);
    assert!(
        !nodes[1].outcomes.contains_key(&replayed)
            && nodes[1].status()["peers"].as_array().unwrap().iter().all(|peer| peer["state"] != "connected")
    );
}

#[test]
fn a_stranger_gets_no_seal_to_guess_the_key_by() {
    let wire = Wire::new(4);
    let mut nodes = nodes_with(&wire, [b"", KEY]);
    nodes[0].send(1, 1, vec![1], NONE);
    (0..20).for_each(|_| nodes[0].step());
    let call = overhear(&wire, 0, 0);
    let said = replay(&wire, call.clone(), &mut nodes);
    // A call has an address of 16 bytes and a seal of 32.
    assert!(said.len() == 1 && said[0].1.len() + 16 + 32 == call[0].1.len(), "{said:?}");
}

#[test]
fn a_call_that_is_sent_back_opens_nothing() {
    let wire = Wire::new(3);
    let mut nodes = nodes_with(&wire, [KEY, b""]);
    nodes[0].send(1, 1, vec![1], NONE);
    (0..20).for_each(|_| nodes[0].step());
    let (header, payload) = overhear(&wire, 0, 0).remove(0);
    assert!(wire.forge(1, 0, header, payload));
    settle(&mut nodes[..1], all_ended);
    assert_eq!(nodes[0].outcomes[&0].as_ref().unwrap_err().error.kind(), ErrorKind::Protocol);
}

#[test]
fn knowing_an_identity_displaces_nobody() {
    let wire = Wire::new(6);
    let mut nodes = nodes_with(&wire, [b"", b""]);
    nodes[0].send(1, 1, vec![1], crate::LEVELS[2]);
    settle(&mut nodes, all_ended);
    // An impostor can learn all of a resume but the names of the streams, which follow three other numbers.
    let mut forged = overhear(&wire, 0, 0)[..2].to_vec();
    forged[1].1[17..33].fill(0x55);
    replay(&wire, forged, &mut nodes);
    assert_eq!(wire.world().between(0, 1), [(0, 0)]);
    let sent = nodes[0].send(1, 1, vec![2], crate::LEVELS[2]);
    settle(&mut nodes, all_ended);
    assert!(nodes[0].outcomes[&sent].is_ok());
}

/// The first has the second's address with its secret, and has injected a message that it has not heard back about.
fn injecting(wire: &Wire) -> ([Node; 2], Recording) {
    let mut nodes = nodes_with(wire, [b"", b""]);
    nodes[0].vector.insert(&nodes[1].endpoint.address().unwrap()).unwrap();
    nodes[0].send(1, 1, pattern(8, 1), fabric_core::OpFlags::INJECT);
    (0..20).for_each(|_| nodes[0].step());
    let overheard = overhear(wire, 0, 0);
    assert_eq!(overheard.len(), 2, "a call and the inject");
    (nodes, overheard)
}

#[test]
fn a_recorded_first_inject_is_taken_once_and_a_changed_one_never() {
    let wire = Wire::new(8);
    let (mut nodes, overheard) = injecting(&wire);
    spoil(&wire, 1);
    let receives = [(); 2].map(|()| nodes[1].receive(ANYONE, 1, 8));
    let mut changed = overheard.clone();
    changed[1].1[0] ^= 1;
    replay(&wire, changed, &mut nodes);
    assert!(nodes[1].outcomes.is_empty());

    let twice = [&overheard[..], &overheard[1..]].concat();
    for _ in 0..2 {
        replay(&wire, twice.clone(), &mut nodes);
    }
    assert!(nodes[1].outcomes.len() == 1 && nodes[1].buffers[receives[0]] == pattern(8, 1));
}

#[test]
fn no_secret_of_an_address_is_overheard() {
    let wire = Wire::new(10);
    let (mut nodes, _) = injecting(&wire);
    nodes[1].receive(0, 1, 8);
    settle(&mut nodes, all_ended);
    let said = Vec::from_iter([0, 1].into_iter().flat_map(|side| overhear(&wire, 0, side)).flat_map(|it| [it.0, it.1]));
    assert!(said.len() >= 2 * 5, "both hellos of each side, and the inject");
    for node in &nodes {
        let secret = node.endpoint.address().unwrap().secret().unwrap().to_bytes();
        assert!(said.iter().all(|bytes| !bytes.windows(4).any(|it| it == &secret[..4])));
    }
}

#[test]
fn a_first_inject_under_the_shared_key_is_good_for_no_successor_and_no_other_endpoint() {
    let wire = Wire::new(12);
    let mut nodes = nodes_with(&wire, [b"", b"", b""]);
    wire.pass(Duration::from_secs(1));
    for (connection, to) in [1, 2].into_iter().enumerate() {
        nodes[0].send(to, 1, pattern(8, 1), fabric_core::OpFlags::INJECT);
        (0..20).for_each(|_| nodes[0].step());
        assert_eq!(overhear(&wire, connection, 0).len(), 2, "a call and the inject");
    }
    let [for_predecessor, for_another] = [0, 1].map(|connection| overhear(&wire, connection, 0));
    spoil(&wire, 1);
    nodes[1].receive(ANYONE, 1, 8);
    replay(&wire, for_another, &mut nodes);
    assert!(nodes[1].outcomes.is_empty());
    replay(&wire, for_predecessor.clone(), &mut nodes);
    assert_eq!(nodes[1].outcomes.len(), 1);

    wire.world().kill(1);
    wire.pass(Duration::from_secs(1));
    let (fabric, info) = open_fabric(wire.clone(), b"");
    let successor = Node::open(&fabric, &fabric_core::Info { source: Some(address_of(1)), ..info });
    successor.vector.insert(&address_of(0)).unwrap();
    let _killed = std::mem::replace(&mut nodes[1], successor);
    nodes[1].receive(ANYONE, 1, 8);
    replay(&wire, for_predecessor, &mut nodes);
    assert!(nodes[1].outcomes.is_empty());
}

#[test]
fn a_service_that_proves_nothing_is_not_told_its_clients_secret() {
    let wire = Wire::new(14);
    let [client] = nodes_with(&wire, [b""]);
    client.vector.insert(&address_of(1)).unwrap();
    // The call's seal is spoilt, as if it were another user's.
    let (fabric, mut info) = open_fabric(wire.clone(), b"");
    info.protection.is_public = true;
    let mut nodes = [client, Node::open(&fabric, &info)];
    let sent = nodes[0].send(1, 1, vec![1], crate::LEVELS[2]);
    (0..20).for_each(|_| nodes[0].step());
    spoil(&wire, 0);
    settle(&mut nodes, all_ended);
    let secret = nodes[0].endpoint.address().unwrap().secret().unwrap().to_bytes();
    let is_told = overhear(&wire, 0, 0).iter().any(|(_, bytes)| bytes.windows(4).any(|it| it == &secret[..4]));
    assert!(nodes[0].outcomes[&sent].is_ok() && !is_told);
}
