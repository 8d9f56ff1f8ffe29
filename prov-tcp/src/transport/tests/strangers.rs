use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use super::*;
use crate::wire::{HELLO_LEN, Hello, Kind, Prefix, Role};

/// Says `bytes` to `node`, and returns the reply once the node has hung up.
pub(super) fn visit(node: &mut Node, bytes: &[u8]) -> Vec<u8> {
    let mut stream = TcpStream::connect(node.name()).unwrap();
    stream.write_all(bytes).unwrap();
    stream.set_nonblocking(true).unwrap();
    let (mut reply, start) = (Vec::new(), Instant::now());
    while stream.read_to_end(&mut reply).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock) {
        assert!(start.elapsed() < PATIENCE, "the visitor is never dropped");
        node.poll();
    }
    reply
}

pub(super) fn call(from: SocketAddr, to: SocketAddr) -> Hello {
    Hello {
        role: Role::Call,
        generation: 1,
        from,
        to,
        from_nonce: 5,
        to_nonce: 0,
        start: 0,
        received: 0,
        lineage: Default::default(),
    }
}

#[test]
fn strangers_are_dropped_and_disturb_nothing() {
    let (a, mut b) = connected(Node::new(), Node::new());
    let hello = call(a.name(), b.name());
    for bytes in [
        &b"GET / HTTP/1.1\r\n\r\n"[..],
        &[3, 0, 0, 4, 0, 0, 0, 0],
        &[0xff; 4000],
        &Hello { role: Role::Answer, ..hello }.encode(None),
        &Hello { start: 16, ..hello }.encode(None),
        &Hello { from_nonce: 0, ..hello }.encode(None),
    ] {
        assert_eq!(visit(&mut b, bytes), b"");
    }
    for hello in [Hello { to_nonce: 6, ..hello }, Hello { from: b.name(), ..hello }] {
        assert_eq!(Hello::decode(&visit(&mut b, &hello.encode(None)), None).unwrap().unwrap().role, Role::Refusal);
    }
    drop(TcpStream::connect(b.name()).unwrap());
    let (_, b) = connected(a, b);
    assert_eq!(b.sink.addresses.len(), 1);
}

#[test]
fn a_stranger_gets_one_line_and_a_flood_of_them_few() {
    test_support::run_isolated(20, || {
        let (mut lines, writer) = std::io::pipe().unwrap();
        let stderr = rustix::io::dup(std::io::stderr()).unwrap();
        rustix::stdio::dup2_stderr(writer).unwrap();
        let mut node = Node::new();
        visit(&mut node, &[3, 0, 0, 4]);
        (0..200).for_each(|_| _ = visit(&mut node, b"GET /"));
        rustix::stdio::dup2_stderr(stderr).unwrap();
        let mut text = String::new();
        lines.read_to_string(&mut text).unwrap();
        assert_eq!(text.matches("which speaks libfabric's tcp protocol").count(), 1, "{text}");
        assert!((9..40).contains(&text.matches("which does not speak rfabric's tcp protocol").count()), "{text}");
    });
}

#[test]
fn another_version_is_told_ours() {
    let mut node = Node::new();
    assert_eq!(visit(&mut node, b"rfabric\0\x02\0")[..10], *b"rfabric\0\x01\0");
}

#[test]
fn a_silent_caller_is_dropped_even_while_the_endpoint_sleeps() {
    let mut node = Node::new();
    let mut stream = TcpStream::connect(node.name()).unwrap();
    stream.write_all(b"rfab").unwrap();
    node.until(|node| node.transport.links.len() == 1);
    node.until(|node| node.transport.links.is_empty());
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    assert!(node.is_quiet());
}

#[test]
fn a_peer_that_breaks_the_framing_fails_alone() {
    let (a, mut b) = connected(Node::new(), Node::new());
    let elsewhere = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut long_header = Prefix { kind: Kind::Copied, header_len: 0, payload_len: 0, ack: 0 }.encode();
    long_header[1] = 255;
    let false_ack = Prefix { kind: Kind::Ack, header_len: 0, payload_len: 0, ack: 1 << 40 }.encode();
    for (from_nonce, prefix) in (1..).zip([[0; 16], long_header, false_ack]) {
        let hello = Hello { from_nonce, ..call(elsewhere.local_addr().unwrap(), b.name()) };
        assert_eq!(visit(&mut b, &[&hello.encode(None)[..], &prefix].concat()).len(), HELLO_LEN);
        assert_eq!(b.failure().0, ErrorKind::Protocol);
    }
    connected(a, b);
}

#[test]
fn calling_another_kind_of_server_fails_the_peer_and_says_why() {
    for (reply, explanation) in [
        (&b"SSH-2.0\r\n"[..], "does not speak rfabric's tcp protocol"),
        (&[3, 6, 0, 0], "speaks libfabric's tcp protocol"),
        (b"rfabric\0\x07\0", "speaks version 7"),
    ] {
        let (mut node, server) = (Node::new(), TcpListener::bind("127.0.0.1:0").unwrap());
        node.send(server.local_addr().unwrap(), 8);
        let (mut stream, _) = server.accept().unwrap();
        stream.write_all(reply).unwrap();
        let (kind, reason) = node.failure();
        assert!(kind == ErrorKind::Protocol && reason.contains(explanation), "{reason}");
    }
}

#[test]
fn a_server_that_keeps_hanging_up_is_given_up() {
    let (mut node, server) = (Node::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    node.send(server.local_addr().unwrap(), 8);
    let rude = std::thread::spawn(move || {
        server.incoming().take(10).for_each(drop);
        server
    });
    assert!(node.failure().1.contains("dropped 10 connections without a word"));
    rude.join().unwrap();
}

#[test]
fn a_crowd_of_silent_callers_leaves_descriptors_for_peers() {
    test_support::run_isolated(20, || {
        // SAFETY: the limit is a whole structure, and this process runs no other test.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: 200, rlim_max: 200 }) }, 0);
        let node = Node::new();
        // The callers hold 120 of the descriptors, so the node could not keep them all.
        let _crowd = [(); 120].map(|()| TcpStream::connect(node.name()).unwrap());
        let (_, node) = connected(Node::new(), node);
        assert!(node.transport.newcomers.len() <= 50 && node.transport.listen_again_at.is_none());
    });
}
