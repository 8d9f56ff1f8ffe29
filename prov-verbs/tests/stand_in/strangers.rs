//! What is not a peer's gets one line, and disturbs nothing.

use stderr::Stderr;

use super::*;

/// A server on the far card, with a large message from a peer waiting for its receive throughout `visit`.
fn undisturbed(key: &str, visit: impl FnOnce(&Hosts, &Side, &mut Side, &Stderr)) {
    let short_patience = |command: &mut std::process::Command| _ = command.env("FI_RFABRIC_PEER_TIMEOUT", "3");
    test_support::run_isolated_with(120, short_patience, || {
        let (hosts, message, mut room) = (Hosts::usual(), pattern(50_000), vec![0; 50_000]);
        let (mut peer, mut server) = linked(&hosts.near.with_key(key), &hosts.far.with_key(key));
        let pairs = hosts.cards[1].holdings()[0];
        peer.send(&message);
        visit(&hosts, &peer, &mut server, &Stderr::capture());
        until(|| (hosts.cards[1].holdings()[0] == pairs).then_some(()));
        server.receive(&mut room);
        server.finish(&mut peer).and(peer.finish(&mut server)).unwrap();
        assert!(room == message);
    });
}

/// The datagram that asks for a connection.
fn request(protocol: &[u8; 4], from: &Address, to: &Address) -> Vec<u8> {
    let envelope = [&[1][..], protocol, &[7; 4], from.as_bytes(), &to.as_bytes()[24..]].concat();
    let numbers = [0xabcdu32, 0].map(u32::to_le_bytes);
    [&envelope[..], protocol, &[IBV_LINK_LAYER_INFINIBAND, 5, 16, 0], numbers.as_flattened(), &[4]].concat()
}

/// An address on the same port that no endpoint has.
fn beside(side: &Side) -> Address {
    let mut bytes = side.address().as_bytes().to_vec();
    bytes[18] ^= 0x80;
    Address::new(AddressFormat::IB_UD, &bytes)
}

#[test]
fn stray_datagrams_and_other_protocols() {
    undisturbed("", |hosts, peer, server, stderr| {
        let claim = |protocol| request(protocol, &peer.address(), &server.address());
        let visits = [
            (b"GET / HTTP/1.1".to_vec(), "drops 14 bytes on far port 1 that are not rfabric's"),
            (vec![1; 4096], "drops 4096 bytes"),
            (claim(b"rfv3")[..64].to_vec(), "drops 64 bytes"),
            (claim(b"rfv4"), "has another version of rfabric's protocol"),
            (claim(b"rxm1"), "is not an rfabric endpoint"),
        ];
        for (number, (bytes, line)) in (1..).zip(visits) {
            hosts.cards[1].deliver_stray(None, &bytes);
            assert_says(stderr.line(number), &[line]);
        }
    });
}

#[test]
fn a_flood_of_them_gets_few_lines() {
    undisturbed("", |hosts, _, server, stderr| {
        let start = std::time::Instant::now();
        for _ in 0..2000 {
            hosts.cards[1].deliver_stray(None, b"stray");
            server.poll();
        }
        // Its call comes after them all.
        let mut client = Side::at(&hosts.near);
        client.meet(&server.address());
        client.send(b"hello");
        client.finish(server).unwrap();
        let lines = stderr.text().matches("drops 5 bytes").count();
        assert!((10..=11 + start.elapsed().as_secs() as usize).contains(&lines), "{lines} lines");
    });
}

#[test]
fn a_caller_that_falls_silent() {
    undisturbed("", |hosts, peer, server, stderr| {
        hosts.cards[1].deliver_stray(None, &request(b"rfv3", &beside(peer), &server.address()));
        assert_says(stderr.line(1), &["dropped a caller", "sent no hello in 5 s"]);
    });
}

#[test]
fn a_caller_without_the_key_keeps_no_queue_pair_reaches_no_memory_and_cannot_displace_a_peer() {
    undisturbed("secret", |hosts, _, server, stderr| {
        for (number, key) in (1..).zip(["", "another"]) {
            hosts.cards[1].take_record();
            let mut outsider = Side::at(&hosts.near.with_key(key));
            outsider.meet(&server.address());
            assert_eq!(outsider.failure_of_a_send().kind(), ErrorKind::AccessDenied);
            assert_says(stderr.line(number), &["dropped a caller", "does not have the same key"]);
            let transitions = hosts.cards[1].take_record().transitions;
            assert!(!transitions.is_empty() && transitions.iter().all(|attr| attr.qp_access_flags == 0));
        }
    });
}

#[test]
fn a_peer_whose_lengths_are_wrong() {
    undisturbed("", |hosts, _, server, stderr| {
        let stamp = |kind: u32, header_len: u32| Some(header_len << 3 | kind);
        let begin = |total: u64, part: usize| [&total.to_le_bytes()[..], &vec![0; part]].concat();
        let sends = [
            (stamp(0, 24), vec![0; 23]),
            (stamp(0, 200), vec![0; 200]),
            (stamp(1, 0), begin(100, 10)),
            (stamp(1, 0), begin(8193, 8200)),
            (stamp(2, 0), vec![0; 1]),
            (stamp(4, 20), vec![1; 20]),
            (stamp(5, 0), vec![0; 1]),
            (stamp(7, 0), vec![]),
        ];
        for (number, (immediate, bytes)) in (1..).zip(sends) {
            let liar = Side::at(&hosts.near);
            server.meet(&liar.address());
            server.send(b"hello");
            server.finish_alone().unwrap();
            server.try_send(b"never read", OpFlags::DELIVERY_COMPLETE).unwrap();
            hosts.cards[1].deliver_stray(immediate, &bytes);
            assert_says(server.finish_alone().unwrap_err(), &["sent a malformed message", "FI_EPROTO"]);
            assert_says(stderr.line(number), &["the peer at GID", "sent a malformed message, and was dropped"]);
        }
    });
}
