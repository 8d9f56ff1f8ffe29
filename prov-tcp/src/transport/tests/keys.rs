use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use fabric_engine::Key;

use super::*;
use crate::wire::{Hello, Role, SEALED_HELLO_LEN};

const SECRET: &[u8] = b"a secret that is long enough to be found";

#[test]
fn holders_of_one_key_connect_and_connect_again() {
    let (mut a, mut b) = connected(Node::with_key(SECRET), Node::with_key(SECRET));
    a.send(b.name(), 1 << 20);
    a.reset();
    b.send(a.name(), 100);
    exchange(&mut a, &mut b);
}

#[test]
fn a_caller_with_another_key_or_none_is_told_and_never_known() {
    for (ours, theirs) in [(SECRET, &b"another"[..]), (SECRET, b""), (b"", SECRET)] {
        let (mut node, mut caller) = (Node::with_key(ours), Node::with_key(theirs));
        caller.send(node.name(), 1 << 20);
        both_until(&mut node, &mut caller, |_, caller| !caller.sink.failures.is_empty());
        let reason = format!("the peer at {} does not have the same key as this endpoint", node.name());
        assert_eq!(caller.failure(), (ErrorKind::AccessDenied, reason));
        assert!(node.sink.addresses.is_empty() && node.transport.links.is_empty());
    }
}

#[test]
fn a_stranger_cannot_take_the_place_of_a_peer_and_gets_no_seal() {
    let (a, mut b) = connected(Node::with_key(SECRET), Node::with_key(SECRET));
    let hello = super::strangers::call(a.name(), b.name());
    for key in [None, Some(&Key::new(b"a guess"))] {
        let reply = super::strangers::visit(&mut b, &hello.encode(key));
        assert_eq!(reply.len(), Hello::refusal(Role::Unwelcome, a.name(), b.name()).encode(None).len());
    }
    connected(a, b);
}

#[test]
fn a_call_does_not_hold_the_key_and_an_answer_without_it_is_refused() {
    let (mut node, server) = (Node::with_key(SECRET), TcpListener::bind("127.0.0.1:0").unwrap());
    node.send(server.local_addr().unwrap(), 8);
    let (mut stream, mut bytes): (TcpStream, _) = (server.accept().unwrap().0, [0; SEALED_HELLO_LEN]);
    node.until(|node| !node.sink.connected.is_empty());
    stream.read_exact(&mut bytes).unwrap();
    assert!(!SECRET.chunks(8).any(|part| bytes.windows(part.len()).any(|window| window == part)));
    let call = Hello::decode(&bytes, Some(&Key::new(SECRET))).unwrap().unwrap();
    let answer = Hello { role: Role::Answer, from_nonce: 5, to_nonce: call.from_nonce, ..call };
    stream.write_all(&answer.encode(None)).unwrap();
    assert_eq!(node.failure().0, ErrorKind::AccessDenied);
}

#[test]
fn a_sealed_call_is_worthless_at_another_address() {
    let (a, mut b) = connected(Node::with_key(SECRET), Node::with_key(SECRET));
    let overheard = super::strangers::call(a.name(), SocketAddr::from(([127, 0, 0, 1], 9)));
    assert_eq!(super::strangers::visit(&mut b, &overheard.encode(Some(&Key::new(SECRET)))), [0u8; 0]);
    connected(a, b);
}
