//! Other users, and peers whose shared memory makes no sense.

use fabric_core::ErrorKind;
use fabric_engine::Carrier;
use fabric_engine::carrier::{Cause, End, Salvage, Token};

use crate::mock::{GREETING, greet, is_hung_up, lane};
use crate::support::process::{alone, become_user, can_run_under, is_root, listen, program, say};
use crate::{FIRST, Node, caller, node, pair};

fn still_serves(receiver: &mut Node) {
    caller(receiver.address()).0.send(FIRST, b"honest", b"");
    assert_eq!(receiver.receive().header, b"honest");
}

#[test]
fn the_mock_peer_is_understood_when_it_is_honest() {
    let mut receiver = node();
    let _socket = greet(&receiver.address(), GREETING, Some(&lane(&[(1, 0, 8, 42)])));
    assert_eq!(receiver.receive().payload, 42u64.to_ne_bytes());
    assert_eq!(receiver.log.accepted, [FIRST]);
}

#[test]
fn malformed_records_fail_their_sender_after_what_came_before() {
    let (frame, begin, chunk, switch, offer) = (1, 2, 3, 4, 5);
    let long_frame = (begin, 0, 8, 10_000);
    let cases: [&[_]; 15] = [
        &[(9, 0, 0, 0)],
        &[(frame, 161, 0, 0)],
        &[(frame, 0, 2000, 0)],
        &[(frame, 0, 0xf_ffff, 0)],
        &[(chunk, 0, 8, 0)],
        &[(begin, 0, 8, 0)],
        &[(begin, 0, 4, 10_000)],
        &[(begin, 0, 40, 10_000)],
        &[(offer, 0, 8, 10_000)],
        &[(offer, 0, 40, 10_000)],
        &[(switch, 0, 8, 0)],
        &[long_frame, (frame, 0, 0, 0)],
        &[long_frame, (frame, 24, 8, 0)],
        &[long_frame, long_frame],
        &[long_frame, (chunk, 0, 0, 0)],
    ];
    let mut receiver = node();
    for records in cases {
        let socket = greet(&receiver.address(), GREETING, Some(&lane(&[&[(frame, 0, 8, 42)], records].concat())));
        let (_, end, frames) = receiver.end();
        assert_eq!((end.cause, end.fault.kind, frames), (Cause::Fatal, ErrorKind::Protocol, 1), "{records:?}");
        assert_eq!(receiver.receive().payload, 42u64.to_ne_bytes());
        assert!(is_hung_up(&socket));
    }
    still_serves(&mut receiver);
}

/// The words of every lane in this process.
fn shared_words() -> Vec<(*mut u64, usize)> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let range = |line: &str| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|edge| usize::from_str_radix(edge, 16).unwrap());
        (start as *mut u64, (end - start) / 8)
    };
    maps.lines().filter(|line| line.contains("memfd:rfabric-shm")).map(range).collect()
}

#[test]
fn an_acknowledgement_of_what_was_never_sent_fails_the_receiver() {
    alone(|| {
        let [mut sender, _receiver] = pair();
        // SAFETY: the mappings are alive, and are meant to hold anything.
        shared_words().into_iter().for_each(|(start, words)| unsafe { start.write_bytes(0x55, words) });
        while sender.try_send(FIRST, b"", b"").is_ok() {}
        assert_eq!(sender.end().1.fault.kind, ErrorKind::Protocol);
    });
}

struct Discard;

impl Salvage for Discard {
    fn begin(&mut self, _: &[u8], _: usize) {}
    fn absorb(&mut self, bytes: &[u8]) {
        std::hint::black_box(bytes.to_vec());
    }
    fn lent(&mut self, _: Token) {}
}

#[test]
fn random_damage_to_shared_memory_crashes_nobody() {
    alone(|| {
        let mut state = 1u64;
        let mut random = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            state >> 32
        };
        let mut failures = 0;
        for _ in 0..300 {
            let mut nodes = pair();
            let regions = shared_words();
            for number in 0..40 {
                let _ = nodes[number % 2].try_send(FIRST, b"header", &vec![0; random() as usize % 400]);
            }
            for _ in 0..30 {
                let (start, words) = regions[random() as usize % regions.len()];
                // SAFETY: the mappings are alive, and are meant to hold anything.
                unsafe { *start.add(random() as usize % words.min(600) / 8 * 8) ^= 1 << (random() % 36) };
            }
            for node in &mut nodes {
                (0..3).for_each(|_| node.poll());
                node.carrier.arm();
                failures += node.log.ended.iter().filter(|end| end.1.cause == Cause::Fatal).count();
                node.carrier.close(FIRST, &mut Discard);
            }
        }
        assert!(failures > 30, "only {failures} were noticed");
    });
}

#[test]
fn another_user_is_neither_admitted_nor_called() {
    let stranger = program(|address| {
        become_user(54_321);
        let socket = greet(&address.parse().unwrap(), GREETING, Some(&lane(&[(1, 0, 8, 42)])));
        let mut node = node();
        assert_eq!(node.carrier.dial(&address.parse().unwrap(), None).unwrap_err().fault.kind, ErrorKind::AccessDenied);
        say(node.address());
        listen();
        say(is_hung_up(&socket));
    });
    if !is_root() {
        return;
    }
    let mut ours = node();
    let mut stranger = stranger.start(ours.address());
    let theirs = stranger.hear().parse().unwrap();
    ours.fall_asleep();
    assert!(ours.log.accepted.is_empty());
    let End { cause, fault } = *ours.carrier.dial(&theirs, None).unwrap_err();
    assert_eq!(cause, Cause::Refused);
    assert_eq!((fault.kind, fault.field.as_deref()), (ErrorKind::AccessDenied, Some("the peer's user")));
    stranger.tell("");
    stranger.expect("true");
}

#[test]
fn users_that_a_namespace_does_not_map_are_still_told_apart() {
    let part = program(|address| {
        if address.is_empty() {
            become_user(54_321);
            let stranger = node();
            say(stranger.address());
            listen();
        } else {
            pair();
            say(node().carrier.dial(&address.parse().unwrap(), None).unwrap_err().fault.kind);
        }
    });
    let nobody_mapped = ["unshare", "--user"];
    if is_root() && can_run_under(&nobody_mapped) {
        let mut stranger = part.start("");
        part.start_under(&nobody_mapped, stranger.hear()).expect("FI_EACCES");
    }
}
