//! Peers that close, exit, die and come back.

use std::os::unix::process::ExitStatusExt;

use fabric_core::ErrorKind;
use fabric_engine::Transport;
use fabric_engine::transport::Token;
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions};

use crate::support::pattern;
use crate::support::process::{alone, listen, program, say, status};
use crate::{Node, PEER, caller, node, node_at, pair};

fn send_batch(address: &str) -> Node {
    let (mut sender, _) = caller(address);
    (0..100).for_each(|number| sender.try_send(PEER, b"", &pattern(number, number * 20)).unwrap());
    sender
}

fn expect_batch_and_then_failure(receiver: &mut Node) {
    let (_, fault, frames) = receiver.failure();
    assert_eq!((fault.kind, frames), (ErrorKind::ConnectionReset, 100));
    assert!((0..100).all(|number| receiver.receive().payload == pattern(number, number * 20)));
}

#[test]
fn frames_outlive_a_sender_that_closes_before_the_receiver_first_polls() {
    let mut receiver = node();
    drop(send_batch(&receiver.address().to_string()));
    expect_batch_and_then_failure(&mut receiver);
}

#[test]
fn frames_outlive_a_sender_that_is_killed_before_the_receiver_first_polls() {
    let sender = program(|address| {
        let _sender = send_batch(address);
        say("sent");
        listen();
    });
    let mut receiver = node();
    sender.start(receiver.address()).expect("sent");
    expect_batch_and_then_failure(&mut receiver);
}

#[test]
fn frames_come_before_the_failure_of_a_send_to_their_departed_sender() {
    let mut receiver = node();
    let address = send_batch(&receiver.address().to_string()).address();
    assert!(!receiver.route_to(&address).1.connected);
    expect_batch_and_then_failure(&mut receiver);
}

#[test]
fn a_killed_process_leaves_nothing_behind_and_its_sleeping_peer_is_told_at_once() {
    let victim = program(|address| {
        let (mut node, _) = caller(address);
        node.lend(PEER, b"", pattern(0, 100_000), Token(0));
        node.receive();
        say(node.address());
        listen();
    });
    let mut survivor = node();
    let mut victim = victim.start(survivor.address());
    survivor.receive();
    let address = survivor.log.addresses[0].clone();
    survivor.meet(&address);
    survivor.send(PEER, b"", b"");
    victim.expect(&address.to_string());
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", victim.id())).unwrap();
    let shared: Vec<_> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
    assert!(!shared.is_empty() && shared.iter().all(|line| line.ends_with("/memfd:rfabric-shm (deleted)")), "{maps}");

    survivor.fall_asleep();
    drop(victim);
    assert!(survivor.is_readable());
    survivor.poll();
    assert_eq!(survivor.log.failed.len(), 1);
    assert_eq!(node_at(&address).address(), address);
}

#[test]
fn a_sender_that_dies_half_way_through_a_write_blocks_nobody() {
    let doomed = program(|address| {
        let (mut node, _) = caller(address);
        node.send(PEER, b"whole", b"");
        rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        let page = rustix::param::page_size();
        // SAFETY: not at all: the second half of the payload cannot be read, which is to be fatal.
        unsafe {
            let pages = rustix::mm::mmap_anonymous(std::ptr::null_mut(), 2 * page, ProtFlags::READ, MapFlags::PRIVATE);
            let edge = pages.unwrap().add(page);
            rustix::mm::mprotect(edge, page, MprotectFlags::empty()).unwrap();
            node.send(PEER, b"torn", std::slice::from_raw_parts(edge.sub(1024).cast(), 2048));
        }
    });
    let mut receiver = node();
    let (mut other, _) = caller(receiver.address());
    assert_eq!(doomed.start(receiver.address()).wait().signal(), Some(libc::SIGSEGV));
    other.send(PEER, b"other", b"");
    let (dead, ..) = receiver.failure();
    receiver.until(|node| node.log.frames.len() == 2);
    for frame in &receiver.log.frames {
        assert_eq!(frame.header, if frame.peer == dead { b"whole" } else { b"other" });
    }
}

#[test]
fn a_peer_that_only_polls_notices_a_receiver_that_never_accepted() {
    let receiver = node();
    let (mut sender, _) = caller(receiver.address());
    sender.lend(PEER, b"", pattern(0, 1 << 20), Token(0));
    drop(receiver);
    (0..1000).for_each(|_| sender.poll());
    assert_eq!((sender.log.failed.len(), sender.log.released.len()), (1, 0));
}

#[test]
fn a_send_to_nobody_fails_and_works_once_somebody_is_there() {
    // A process that another test is starting would hold on to the name for a moment.
    alone(|| {
        let address = node().address();
        let (mut sender, _) = caller(&address);
        sender.send(PEER, b"lost", b"");
        let (_, fault, _) = sender.failure();
        assert_eq!(fault.kind, ErrorKind::ConnectionRefused);
        assert!(fault.reason.contains(&address.to_string()), "{fault:?}");

        let mut receiver = node_at(&address);
        assert!(sender.route_to(&address).1.connected);
        sender.send(PEER, b"found", b"");
        assert_eq!(receiver.receive().header, b"found");
    });
}

#[test]
fn a_successor_at_the_same_address_comes_after_its_predecessors_end() {
    // A process that another test is starting would hold on to the name for a moment.
    alone(|| {
        for receiver_polls_between in [false, true] {
            let mut receiver = node();
            let (mut first, _) = caller(receiver.address());
            first.send(PEER, b"first", b"");
            receiver.until(|node| !receiver_polls_between || node.log.frames.len() == 1);
            let address = first.address();
            drop(first);
            let mut second = node_at(&address);
            second.meet(&receiver.address());
            second.send(PEER, b"second", b"");

            receiver.until(|node| node.log.frames.len() == 2);
            assert_eq!((receiver.failure().2, receiver.log.failed.len()), (1, 0));
            assert_eq!([receiver.receive().header, receiver.receive().header], [&b"first"[..], b"second"]);
            receiver.meet(&address);
            receiver.send(PEER, b"reply", b"");
            assert_eq!(second.receive().header, b"reply");
        }
    });
}

#[test]
fn what_was_meant_for_a_predecessor_never_disturbs_its_successor() {
    alone(|| {
        let mut receiver = node();
        let (mut first, _) = caller(receiver.address());
        first.send(PEER, b"first", b"");
        receiver.until(|node| node.log.frames.len() == 1);
        let address = first.address();
        drop(first);
        let mut second = node_at(&address);
        second.meet(&receiver.address());

        receiver.meet(&address);
        receiver.send(PEER, b"early", b"");
        receiver.failure();
        receiver.meet(&address);
        receiver.send(PEER, b"reply", b"");
        assert_eq!(second.receive().header, b"reply");
        assert!(second.log.failed.is_empty());
    });
}

#[test]
fn a_disconnected_peer_is_told_and_both_can_start_again() {
    let [mut first, mut second] = pair();
    first.transport.disconnect(PEER);
    first.meet(&second.address());
    first.send(PEER, b"again", b"");
    assert_eq!(second.receive().header, b"again");
    assert_eq!((first.log.failed.len(), second.log.failed.len()), (0, 1));
}

#[test]
fn a_forked_child_that_closes_its_copy_ends_nothing() {
    alone(|| {
        let [mut first, mut second] = pair();
        // SAFETY: the harness's other thread only waits for this one.
        match unsafe { libc::fork() } {
            0 => {
                drop(first);
                // SAFETY: it takes no pointer.
                unsafe { libc::_exit(0) }
            }
            child => drop(rustix::process::waitpid(Pid::from_raw(child), WaitOptions::empty())),
        }
        second.fall_asleep();
        first.send(PEER, b"still here", b"");
        assert_eq!(second.receive().header, b"still here");
        assert!(second.log.failed.is_empty());
    });
}

#[test]
fn no_signal_is_handled_or_raised() {
    alone(|| {
        // SAFETY: it restores the default, which Rust's runtime changed.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let handling = || ["SigCgt", "SigIgn"].map(status);
        let before = handling();
        let [mut sender, mut receiver] = pair();
        receiver.fall_asleep();
        assert_eq!(handling(), before);
        drop(receiver);
        sender.send(PEER, b"", b"to a closed socket");
        sender.failure();
        assert_eq!(handling(), before);
    });
}
