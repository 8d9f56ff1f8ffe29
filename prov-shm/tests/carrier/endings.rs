//! Peers that close, exit, die and come back.

use std::os::unix::process::ExitStatusExt;

use fabric_core::ErrorKind;
use fabric_engine::Carrier;
use fabric_engine::carrier::{Cause, Full, Token};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags};
use rustix::process::{Resource, Rlimit};

use crate::support::pattern;
use crate::support::process::{alone, listen, program, say, status};
use crate::{FIRST, Node, caller, new_address, node, pair};

fn send_batch(address: &str) -> Node {
    let (mut sender, _) = caller(address);
    (0..100).for_each(|number| sender.try_send(FIRST, b"", &pattern(number, number * 20)).unwrap());
    sender
}

fn expect_batch_and_then_end(receiver: &mut Node) {
    let (_, end, frames) = receiver.end();
    assert_eq!((end.cause, end.fault.kind, frames), (Cause::Closed, ErrorKind::ConnectionReset, 100));
    assert!((0..100).all(|number| receiver.receive().payload == pattern(number, number * 20)));
}

#[test]
fn frames_outlive_a_sender_that_closes_before_the_receiver_first_polls() {
    let mut receiver = node();
    drop(send_batch(&receiver.address().to_string()));
    expect_batch_and_then_end(&mut receiver);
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
    expect_batch_and_then_end(&mut receiver);
}

#[test]
fn a_killed_process_leaves_nothing_behind_and_its_sleeping_peer_is_told_at_once() {
    let victim = program(|address| {
        let (mut node, _) = caller(address);
        node.lend(FIRST, b"", pattern(0, 100_000), Token(0));
        node.receive();
        say(node.address());
        listen();
    });
    let mut survivor = node();
    let mut victim = victim.start(survivor.address());
    survivor.receive();
    survivor.send(FIRST, b"", b"");
    let address: fabric_core::Address = victim.hear().parse().unwrap();
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", victim.id())).unwrap();
    let shared: Vec<_> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
    assert!(!shared.is_empty() && shared.iter().all(|line| line.ends_with("/memfd:rfabric-shm (deleted)")), "{maps}");

    survivor.fall_asleep();
    drop(victim);
    assert!(survivor.is_readable());
    survivor.poll();
    assert_eq!(survivor.log.ended.len(), 1);
    assert_eq!(survivor.try_send(FIRST, &[0; 24], b""), Err(Full));
    assert_eq!(Node::open(address.clone()).address(), address);
}

#[test]
fn a_sender_that_dies_half_way_through_a_write_blocks_nobody() {
    let doomed = program(|address| {
        let (mut node, _) = caller(address);
        node.send(FIRST, b"whole", b"");
        rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        let page = rustix::param::page_size();
        // SAFETY: not at all: the second half of the payload cannot be read, which is to be fatal.
        unsafe {
            let pages = rustix::mm::mmap_anonymous(std::ptr::null_mut(), 2 * page, ProtFlags::READ, MapFlags::PRIVATE);
            let edge = pages.unwrap().add(page);
            rustix::mm::mprotect(edge, page, MprotectFlags::empty()).unwrap();
            node.send(FIRST, b"torn", std::slice::from_raw_parts(edge.sub(1024).cast(), 2048));
        }
    });
    let mut receiver = node();
    let (mut other, _) = caller(receiver.address());
    assert_eq!(doomed.start(receiver.address()).wait().signal(), Some(libc::SIGSEGV));
    other.send(FIRST, b"other", b"");
    let (dead, ..) = receiver.end();
    receiver.until(|node| node.log.frames.len() == 2);
    for frame in &receiver.log.frames {
        assert_eq!(frame.header, if frame.connection == dead { b"whole" } else { b"other" });
    }
}

#[test]
fn a_peer_that_only_polls_notices_a_receiver_that_never_accepted() {
    let receiver = node();
    let (mut sender, _) = caller(receiver.address());
    sender.lend(FIRST, b"", pattern(0, 1 << 20), Token(0));
    drop(receiver);
    (0..1000).for_each(|_| sender.poll());
    assert_eq!((sender.log.ended.len(), sender.log.released.len()), (1, 0));
}

#[test]
fn a_call_to_nobody_is_refused_and_works_once_somebody_is_there() {
    let (address, mut sender) = (new_address(), node());
    let end = sender.carrier.dial(&address, None).unwrap_err();
    assert_eq!((end.cause, end.fault.kind), (Cause::Refused, ErrorKind::ConnectionRefused));
    assert!(end.fault.reason.contains(&address.to_string()), "{end:?}");

    let mut receiver = Node::open(address.clone());
    assert_eq!(sender.dial(&address), FIRST);
    sender.send(FIRST, b"found", b"");
    assert_eq!(receiver.receive().header, b"found");
}

#[test]
fn a_shutdown_delivers_all_that_the_peer_counts_as_delivered_with_no_help_from_it() {
    let [mut sender, mut receiver] = pair();
    let sent = (0..).take_while(|_| sender.try_send(FIRST, &[0; 24], b"").is_ok()).count();
    assert_eq!(sender.carrier.undelivered(FIRST), 0);
    receiver.carrier.shutdown(FIRST);
    assert_eq!(receiver.try_send(FIRST, b"", b""), Err(Full));
    assert!(sender.carrier.undelivered(FIRST) >= sent);
    receiver.poll();
    assert_eq!((receiver.log.frames.len(), receiver.log.ended.len()), (sent, 1));
    assert_eq!(sender.carrier.undelivered(FIRST), 0);

    assert_eq!(sender.try_send(FIRST, b"late", b""), Err(Full));
    assert_eq!(sender.end().1.cause, Cause::Closed);
}

#[test]
fn a_shutdown_that_races_with_a_sender_loses_nothing_that_was_called_delivered() {
    for _ in 0..200 {
        let [mut sender, mut receiver] = pair();
        let sending = std::thread::spawn(move || {
            let is_safe = |_: &_| sender.try_send(FIRST, b"", b"").is_ok() && sender.carrier.undelivered(FIRST) == 0;
            (0..).take_while(is_safe).count()
        });
        receiver.spin_until(|node| !node.log.frames.is_empty());
        receiver.carrier.shutdown(FIRST);
        assert!(receiver.end().2 >= sending.join().unwrap());
    }
}

#[test]
fn what_a_dead_peer_had_not_read_is_undelivered() {
    let [mut sender, receiver] = pair();
    sender.send(FIRST, b"", b"");
    drop(receiver);
    sender.until(|node| !node.log.ended.is_empty());
    assert!(sender.carrier.undelivered(FIRST) > 0);
}

#[test]
fn a_closed_connection_ends_for_the_peer_and_another_can_follow() {
    let [mut first, mut second] = pair();
    first.close(FIRST);
    first.dial(&second.address());
    first.send(FIRST, b"again", b"");
    assert_eq!(second.receive().header, b"again");
    assert_eq!((second.end().0, first.log.ended.len()), (FIRST, 0));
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
        sender.send(FIRST, b"", b"to a closed socket");
        sender.end();
        assert_eq!(handling(), before);
    });
}
