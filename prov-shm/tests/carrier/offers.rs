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

/// Sends what the engine would send as an acknowledgement.
fn acknowledge(node: &mut Node, header: &[u8]) {
    // SAFETY: there is no payload.
    node.until(|node| unsafe { node.carrier.send_lazily(FIRST, header, payload(&[])) }.is_ok());
}

const BURST: [Token; 3] = [Token(1), Token(2), Token(3)];

/// Sends three loans, each with a bare frame behind it.
fn send_burst(sender: &mut Node, len: usize) {
    for token @ Token(number) in BURST {
        sender.lend(FIRST, &[number as u8; 40], pattern(number as usize, len), token);
        acknowledge(sender, &[number as u8]);
    }
}

#[track_caller]
fn expect_burst(receiver: &mut Node, len: usize) {
    for Token(number) in BURST {
        let (large, bare) = (receiver.receive(), receiver.receive());
        assert!(large.header == [number as u8; 40] && large.payload == pattern(number as usize, len));
        assert_eq!((bare.header, bare.payload), (vec![number as u8], vec![]));
    }
    receiver.poll();
    assert_eq!(receiver.log.frames.len(), 0);
}

fn bare(number: u8) -> Kept {
    Kept::Frame(vec![number], vec![])
}

#[test]
fn a_burst_arrives_with_no_poll_by_its_sender_and_one_payload_in_a_turn() {
    let [mut sender, mut receiver] = primed(LARGE);
    send_burst(&mut sender, LARGE);
    receiver.poll();
    // A poll at a tick of the clock takes two turns.
    assert!((1..=3).contains(&receiver.log.frames.len()));
    expect_burst(&mut receiver, LARGE);
    sender.until(|node| node.log.released == BURST);
    assert_eq!(sender.close(FIRST), []);
}

#[test]
fn a_burst_arrives_once_and_in_order_if_its_receiver_is_late_or_cannot_read() {
    for can_read in [true, false] {
        let scenario = move || {
            let [mut sender, mut receiver] = primed(SMALL);
            send_burst(&mut sender, SMALL);
            if !can_read {
                seccomp::refuse(&[libc::SYS_process_vm_readv]);
                receiver.poll();
            }
            sender.until(|node| node.log.released == BURST);
            expect_burst(&mut receiver, SMALL);
        };
        std::thread::spawn(scenario).join().unwrap();
    }
}

#[test]
fn a_loan_that_is_reclaimed_in_a_burst_arrives_in_its_place() {
    let [mut sender, mut receiver] = primed(SMALL);
    let (mut original, copy) = (pattern(9, SMALL), pattern(9, SMALL));
    sender.lend(FIRST, b"", pattern(8, SMALL), Token(6));
    // SAFETY: the original lasts until it is reclaimed, and the copy until the release.
    unsafe { sender.carrier.lend(FIRST, b"", payload(&[original[..].into()]), TOKEN) }.unwrap();
    acknowledge(&mut sender, b"last");
    receiver.poll();
    sender.carrier.reclaim(FIRST, TOKEN, payload(&[copy[..].into()]));
    original.fill(0);
    receiver.poll();
    sender.until(|node| node.log.released == [Token(6), TOKEN]);
    assert!(receiver.receive().payload == pattern(8, SMALL) && receiver.receive().payload == copy);
    assert_eq!(receiver.receive().header, b"last");
}

#[test]
fn a_burst_is_salvaged_once_whether_its_offers_are_open_or_void() {
    let lent = BURST.map(Kept::Lent).into_iter().zip([1, 2, 3].map(bare)).flat_map(<[_; 2]>::from);
    let lent: Vec<_> = lent.collect();
    for (len, is_withdrawn) in [(SMALL, false), (SMALL, true), (LARGE, true)] {
        let [mut sender, _receiver] = primed(len);
        send_burst(&mut sender, len);
        assert_eq!(sender.carrier.undelivered(FIRST), 3);
        if is_withdrawn {
            assert_eq!(sender.try_send(FIRST, &[4], b"").is_ok(), len == SMALL);
        }
        let kept = sender.close(FIRST);
        assert_eq!(kept[..lent.len()], lent);
        assert_eq!(kept[lent.len()..], Vec::from_iter((is_withdrawn && len == SMALL).then(|| bare(4))));
    }
}

/// Otherwise nothing would retry a frame that was refused meanwhile.
#[test]
fn a_flush_that_writes_the_last_void_frames_again_keeps_its_sender_awake() {
    let mut cases = 0;
    for len in (16 << 10..SMALL).step_by(1 << 10) {
        let [mut sender, mut receiver] = primed(SMALL);
        for len in [SMALL, SMALL, SMALL, len] {
            sender.lend(FIRST, b"", pattern(9, len), TOKEN);
        }
        (0..12).for_each(|_| acknowledge(&mut sender, &[0; 160]));
        let is_refused = sender.try_send(FIRST, b"", b"").is_err();
        sender.poll();
        // The payloads have just fitted, and the bare frames have not.
        if is_refused && sender.log.released == [TOKEN; 4] && sender.carrier.undelivered(FIRST) > 0 {
            assert_eq!([(); 4].map(|()| receiver.receive().payload.len()), [SMALL, SMALL, SMALL, len]);
            sender.carrier.flush();
            assert!(sender.carrier.undelivered(FIRST) == 0 && !sender.carrier.arm());
            cases += 1;
        }
    }
    assert!(cases > 0);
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
        for round in 0..400 {
            let (len, has_note) = ((16 << 10 << (round % 5)) + round, round % 3 == 0);
            // The first half has single loans.
            let has_bare = round >= 200 && round % 4 != 0;
            let burst = round..round + if round < 200 { 1 } else { [1, 2, 1, 4, 2, 1, 6][round % 7] };
            for sends in [leads, !leads] {
                if sends {
                    for number in burst.clone() {
                        node.lend(FIRST, b"", pattern(number, len), TOKEN);
                        if has_bare {
                            acknowledge(&mut node, b"bare");
                        }
                    }
                    if has_note {
                        node.send(FIRST, b"note", b"");
                    }
                    node.until(|node| node.log.released.len() == burst.len());
                    node.log.released.clear();
                } else {
                    for number in burst.clone() {
                        assert!(node.receive().payload == pattern(number, len), "round {round}");
                        assert!(!has_bare || node.receive().header == b"bare");
                    }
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
