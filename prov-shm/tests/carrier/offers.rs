//! Loans that their receiver may read with a single copy.

use fabric_engine::Carrier;
use fabric_engine::carrier::Token;

use crate::support::node::{Kept, payload};
use crate::support::{pattern, seccomp};
use crate::{FIRST, Node, pair};

/// The ring has room for two of the first, and not for the second.
const SMALL: usize = 64 << 10;
const LARGE: usize = 1 << 20;
const TOKEN: Token = Token(7);

/// Sends loans of `len` bytes until the next three are a trial of offers.
fn prime(sender: &mut Node, receiver: &mut Node, len: usize) {
    for number in 0..8 {
        sender.lend(FIRST, b"", pattern(number, len), Token(0));
        sender.spin_until(|sender| {
            receiver.poll();
            !sender.log.released.is_empty() && !receiver.log.frames.is_empty()
        });
        sender.log.released.clear();
        assert!(receiver.receive().payload == pattern(number, len));
    }
}

fn primed(len: usize) -> [Node; 2] {
    let [mut sender, mut receiver] = pair();
    prime(&mut sender, &mut receiver, len);
    [sender, receiver]
}

#[test]
fn one_that_the_ring_cannot_hold_arrives_with_no_poll_by_its_sender() {
    let [mut sender, mut receiver] = primed(LARGE);
    sender.lend(FIRST, b"offered", pattern(9, LARGE), TOKEN);
    let frame = receiver.receive();
    assert!(frame.header == b"offered" && frame.payload == pattern(9, LARGE));
    sender.until(|node| node.log.released == [TOKEN]);
    assert_eq!(sender.close(FIRST), []);
}

#[test]
fn a_late_receiver_delays_no_release_and_cannot_take_a_later_offer_for_it() {
    let [mut sender, mut receiver] = primed(SMALL);
    prime(&mut sender, &mut receiver, LARGE);
    sender.lend(FIRST, b"", pattern(9, SMALL), TOKEN);
    sender.until(|node| node.log.released == [TOKEN]);
    sender.lend(FIRST, b"", pattern(10, LARGE), Token(8));
    assert!(receiver.receive().payload == pattern(9, SMALL));
    receiver.spin_until(|receiver| {
        sender.poll();
        !receiver.log.frames.is_empty()
    });
    assert!(receiver.receive().payload == pattern(10, LARGE));
}

#[test]
fn a_frame_that_follows_needs_no_further_call() {
    let [mut sender, mut receiver] = primed(SMALL);
    sender.lend(FIRST, b"", pattern(9, SMALL), TOKEN);
    sender.try_send(FIRST, b"", b"next").unwrap();
    assert!(receiver.receive().payload == pattern(9, SMALL));
    assert_eq!(receiver.receive().payload, b"next");
}

#[test]
fn memory_that_was_reclaimed_is_not_read() {
    let [mut sender, mut receiver] = primed(SMALL);
    let (mut original, copy) = (pattern(9, SMALL), pattern(9, SMALL));
    // SAFETY: the original lasts until it is reclaimed, and the copy until the release.
    unsafe { sender.carrier.lend(FIRST, b"", payload(&[original[..].into()]), TOKEN) }.unwrap();
    sender.carrier.reclaim(FIRST, TOKEN, payload(&[copy[..].into()]));
    original.fill(0);
    receiver.poll();
    sender.until(|node| node.log.released == [TOKEN]);
    assert!(receiver.receive().payload == copy);
}

#[test]
fn one_that_is_open_at_the_close_is_salvaged_and_not_delivered() {
    let [mut sender, mut receiver] = primed(SMALL);
    sender.lend(FIRST, b"", pattern(9, SMALL), TOKEN);
    assert_eq!(sender.close(FIRST), [Kept::Lent(TOKEN)]);
    assert_eq!(receiver.end().2, 0);
}

#[test]
fn a_receiver_that_cannot_read_interrupts_the_sender_which_copies_and_offers_no_more() {
    std::thread::spawn(|| {
        let [mut sender, mut receiver] = primed(SMALL);
        seccomp::refuse(&[libc::SYS_process_vm_readv]);
        sender.lend(FIRST, b"", pattern(9, SMALL), TOKEN);
        receiver.poll();
        assert!(receiver.log.frames.is_empty());
        sender.until(|node| node.log.released == [TOKEN] && node.log.interrupts == 1);
        assert!(receiver.receive().payload == pattern(9, SMALL));
        for number in 10..100 {
            sender.lend(FIRST, b"", pattern(number, SMALL), TOKEN);
            assert!(receiver.receive().payload == pattern(number, SMALL));
        }
    })
    .join()
    .unwrap();
}

/// Each new size starts its trials afresh, and the notes race with the receiver for each offer.
#[test]
fn two_threads_that_race_for_offers_lose_and_reorder_nothing() {
    let converse = |mut node: Node, leads: bool| {
        for round in 0..200 {
            let (len, has_note) = ((16 << 10 << (round % 5)) + round, round % 3 == 0);
            for sends in [leads, !leads] {
                if sends {
                    node.lend(FIRST, b"", pattern(round, len), TOKEN);
                    if has_note {
                        node.send(FIRST, b"note", b"");
                    }
                    node.until(|node| node.log.released.pop().is_some());
                } else {
                    assert!(node.receive().payload == pattern(round, len), "round {round}");
                    assert!(!has_note || node.receive().header == b"note");
                }
            }
        }
        node
    };
    let [first, second] = pair();
    let other = std::thread::spawn(move || converse(second, false));
    let _first = converse(first, true);
    other.join().unwrap();
}
