//! Other users, and peers whose greetings or shared memory make no sense.

use std::fs::File;

use fabric_core::{Address, ErrorKind};
use fabric_engine::Transport;
use rustix::fs::SealFlags;

use crate::mock::{BLOCK_LEN, NAME, dial, greet, greeting, is_hung_up, lane, memory};
use crate::support::process::{alone, become_user, can_run_under, is_root, listen, program, say};
use crate::{Node, PEER, caller, node, pair};

fn still_serves(receiver: &mut Node) {
    caller(receiver.address()).0.send(PEER, b"honest", b"");
    assert_eq!(receiver.receive().header, b"honest");
}

#[test]
fn the_mock_peer_is_understood_when_it_is_honest() {
    let mut receiver = node();
    let _socket = greet(&receiver.address(), &greeting(0, NAME), Some(&lane(&[(1, 0, 8, 42)])));
    assert_eq!(receiver.receive().payload, 42u64.to_ne_bytes());
    assert_eq!(receiver.log.addresses, [Address::from_text("fi_shm://mock")]);
}

#[test]
fn bad_greetings_and_memory_that_could_raise_a_signal_are_turned_away() {
    let good = greeting(0, NAME);
    let sound = || Some(lane(&[(1, 0, 8, 42)]));
    let cases = [
        ("no memory", good.clone(), None),
        ("memory that can shrink", good.clone(), Some(memory(BLOCK_LEN, SealFlags::GROW))),
        ("too little memory", good.clone(), Some(memory(4096, SealFlags::SHRINK))),
        ("memory that cannot be written", good.clone(), Some(memory(BLOCK_LEN, SealFlags::SHRINK | SealFlags::WRITE))),
        ("no memfd", good.clone(), Some(File::open("/dev/null").unwrap())),
        ("a lane beyond the block", greeting(u32::MAX, NAME), sound()),
        ("a bad address", greeting(0, b"fi_shm://\n\0"), sound()),
        ("an endless address", greeting(0, &NAME.repeat(100)), sound()),
        ("another version", [b"rfabshm\x02", &good[8..]].concat(), sound()),
        ("half a greeting", good[..10].to_vec(), sound()),
    ];
    let mut receiver = node();
    let _silent = dial(&receiver.address());
    for (case, greeting, file) in cases {
        let socket = greet(&receiver.address(), &greeting, file.as_ref());
        receiver.until(|_| is_hung_up(&socket));
        assert!(receiver.log.addresses.is_empty(), "{case}");
    }
    still_serves(&mut receiver);
}

#[test]
fn malformed_records_fail_their_sender_after_what_came_before() {
    let (frame, begin, chunk, switch) = (1, 2, 3, 4);
    let long_frame = (begin, 0, 8, 10_000);
    let cases: [&[_]; 12] = [
        &[(9, 0, 0, 0)],
        &[(frame, 161, 0, 0)],
        &[(frame, 0, 1000, 0)],
        &[(frame, 0, 0xf_ffff, 0)],
        &[(chunk, 0, 8, 0)],
        &[(begin, 0, 8, 0)],
        &[(begin, 0, 4, 10_000)],
        &[(switch, 0, 8, 0)],
        &[long_frame, (frame, 0, 0, 0)],
        &[long_frame, (frame, 24, 8, 0)],
        &[long_frame, long_frame],
        &[long_frame, (chunk, 0, 0, 0)],
    ];
    let mut receiver = node();
    for records in cases {
        let socket =
            greet(&receiver.address(), &greeting(0, NAME), Some(&lane(&[&[(frame, 0, 8, 42)], records].concat())));
        let (_, fault, frames) = receiver.failure();
        assert_eq!((fault.kind, frames), (ErrorKind::Protocol, 1), "{records:?}");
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
        while sender.try_send(PEER, b"", b"").is_ok() {}
        assert_eq!(sender.failure().1.kind, ErrorKind::Protocol);
    });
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
                let _ = nodes[number % 2].try_send(PEER, b"header", &vec![0; random() as usize % 400]);
            }
            for _ in 0..30 {
                let (start, words) = regions[random() as usize % regions.len()];
                // SAFETY: the mappings are alive, and are meant to hold anything.
                unsafe { *start.add(random() as usize % words.min(600) / 8 * 8) ^= 1 << (random() % 36) };
            }
            for node in &mut nodes {
                (0..3).for_each(|_| node.poll());
                node.transport.arm();
                failures += node.log.failed.iter().filter(|failure| failure.1.kind == ErrorKind::Protocol).count();
            }
        }
        assert!(failures > 30, "only {failures} were noticed");
    });
}

#[test]
fn another_user_is_neither_admitted_nor_called() {
    let stranger = program(|address| {
        become_user(54_321);
        let socket = greet(&address.parse().unwrap(), &greeting(0, NAME), Some(&lane(&[(1, 0, 8, 42)])));
        let (mut node, _) = caller(address);
        assert_eq!(node.failure().1.kind, ErrorKind::AccessDenied);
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
    assert!(ours.log.addresses.is_empty());
    ours.meet(&theirs);
    let (_, fault, _) = ours.failure();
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
            say(caller(address).0.failure().1.kind);
        }
    });
    let nobody_mapped = ["unshare", "--user"];
    if is_root() && can_run_under(&nobody_mapped) {
        let mut stranger = part.start("");
        part.start_under(&nobody_mapped, stranger.hear()).expect("FI_EACCES");
    }
}
