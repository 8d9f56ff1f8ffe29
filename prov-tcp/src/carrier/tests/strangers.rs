use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use super::*;
use crate::wire::{Kind, PREAMBLE, Prefix};

/// Says `bytes` to `node`, and returns what it has against the visitor, and its reply.
fn visit(node: &mut Node, bytes: &[u8]) -> (String, Vec<u8>) {
    let mut stream = TcpStream::connect(node.name()).unwrap();
    stream.write_all(bytes).unwrap();
    let (cause, kind, reason) = node.end();
    assert_eq!((cause, kind), (Cause::Fatal, ErrorKind::Protocol));
    let mut reply = Vec::new();
    stream.read_to_end(&mut reply).unwrap();
    node.close(node.sink.accepted.last().unwrap().0);
    let opening = format!("dropped a connection from {}, which ", stream.local_addr().unwrap());
    (reason.strip_prefix(&opening).expect(&reason).to_owned(), reply)
}

#[test]
fn strangers_are_named_and_dropped_and_disturb_nothing() {
    let (mut a, mut b) = pair();
    let mut long_header = Prefix { kind: Kind::Copied, header_len: 0, payload_len: 0, ack: 0 }.encode();
    long_header[1] = 255;
    let false_ack = Prefix { kind: Kind::Ack, header_len: 0, payload_len: 0, ack: 1 << 40 }.encode();
    let framed = |prefix: &[u8]| [&PREAMBLE, prefix].concat();
    for (bytes, behaviour) in [
        (&b"GET / HTTP/1.1\r\n\r\n"[..], "does not speak rfabric's tcp protocol"),
        (&[0xff; 4000], "does not speak rfabric's tcp protocol"),
        (&[3, 0, 0, 4, 0, 0, 0, 0], "speaks libfabric's tcp protocol, and both ends must use rfabric"),
        (&framed(&[0; 16]), "sent a frame of an unknown kind"),
        (&framed(&long_header), "sent a frame that is too long"),
        (&framed(&false_ack), "sent an acknowledgement of bytes that were never written"),
    ] {
        assert_eq!(visit(&mut b, bytes), (behaviour.to_owned(), vec![]));
    }
    ping_pong(&mut a, &mut b);
}

#[test]
fn another_version_is_told_ours() {
    let (behaviour, reply) = visit(&mut Node::new(), b"rfabric\0\x01\0");
    assert!(behaviour.starts_with("speaks version 1 ") && reply == PREAMBLE, "{behaviour}");
}

#[test]
fn calling_another_kind_of_server_is_fatal_and_says_why() {
    for (reply, explanation) in [
        (&b"SSH-2.0\r\n"[..], "does not speak rfabric's tcp protocol"),
        (&[3, 6, 0, 0], "speaks libfabric's tcp protocol"),
        (b"rfabric\0\x07\0", "speaks version 7"),
    ] {
        let (mut node, server) = (Node::new(), TcpListener::bind("127.0.0.1:0").unwrap());
        let address = server.local_addr().unwrap();
        node.dial(address);
        node.send(8);
        server.accept().unwrap().0.write_all(reply).unwrap();
        let (cause, _, reason) = node.end();
        assert!(
            cause == Cause::Fatal && reason.starts_with(&format!("the peer at {address} {explanation}")),
            "{reason}"
        );
    }
}
