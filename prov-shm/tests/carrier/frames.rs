use std::thread;

use fabric_engine::Carrier;
use fabric_engine::carrier::{Full, INLINE_HEADER_LEN, MAX_HEADER_LEN, SMALL_PAYLOAD_LEN, Token};

use crate::support::node::payload;
use crate::support::pattern;
use crate::{FIRST, Node, caller, node, pair};

const FRAMES: usize = 24_000;

/// The header and the payload of the frame with this number. Runs of small ones alternate with a mix.
fn nth(number: usize) -> (Vec<u8>, Vec<u8>) {
    let scatter = number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24;
    let len = match number % 8000 {
        ..7000 => return (pattern(number, INLINE_HEADER_LEN), pattern(number + 1, scatter % 33)),
        7000..7200 => scatter % 40,
        _ if number.is_multiple_of(50) => scatter % (1 << 20),
        _ if number.is_multiple_of(7) => SMALL_PAYLOAD_LEN - 1 + scatter % 3,
        _ => scatter % SMALL_PAYLOAD_LEN,
    };
    (pattern(number, number % (MAX_HEADER_LEN + 1)), pattern(number + 1, len))
}

fn exchange(mut node: Node) {
    let mut tokens = Vec::new();
    for number in 0..FRAMES {
        let (header, bytes) = nth(number);
        if bytes.len() > SMALL_PAYLOAD_LEN || number.is_multiple_of(11) {
            tokens.push(Token(number as u64));
            node.lend(FIRST, &header, bytes, Token(number as u64));
        } else {
            node.send(FIRST, &header, &bytes);
        }
    }
    node.until(|node| node.log.frames.len() == FRAMES && node.log.released.len() == tokens.len());
    assert_eq!(node.log.released, tokens);
    for (number, frame) in node.log.frames.into_iter().enumerate() {
        assert!((frame.header, frame.payload) == nth(number), "frame {number} differs");
    }
}

#[test]
fn frames_of_every_size_arrive_in_order_both_ways() {
    thread::scope(|scope| pair().map(|node| scope.spawn(|| exchange(node))).map(|side| side.join().unwrap()));
}

#[test]
fn a_payload_that_looks_like_records_is_never_taken_for_them() {
    let [mut sender, mut receiver] = pair();
    // Each word is the stamp that an empty frame would have on that line in the ring's next lap.
    let stamp = |word: u64| (4096 + 1 + word / 8) << 32 | 1;
    let decoy: Vec<u8> = (0..1024).flat_map(|word| stamp(word).to_ne_bytes()).collect();
    sender.send(FIRST, b"", &decoy);
    assert_eq!(receiver.receive().payload, decoy);
    for number in 0..5000u32 {
        sender.send(FIRST, &[1; INLINE_HEADER_LEN], &number.to_ne_bytes());
        assert_eq!(receiver.receive().payload, number.to_ne_bytes());
    }
}

#[test]
fn a_full_lane_refuses_without_effect_and_wakes_its_sender() {
    let [mut sender, mut receiver] = pair();
    let accepted = (0..).take_while(|&number| sender.try_send(FIRST, b"", &pattern(number, 100)).is_ok()).count();
    sender.fall_asleep();
    receiver.until(|node| node.log.frames.len() == accepted);
    assert!(sender.is_readable());
    sender.send(FIRST, b"", &pattern(accepted, 100));
    receiver.until(|node| node.log.frames.len() > accepted);
    assert!(receiver.log.frames.iter().enumerate().all(|(number, frame)| frame.payload == pattern(number, 100)));
}

#[test]
fn two_that_call_each_other_before_either_polls_both_get_through() {
    let mut second = node();
    let (mut first, _) = caller(second.address());
    second.dial(&first.address());
    first.send(FIRST, b"", b"from the first");
    second.send(FIRST, b"", b"from the second");
    assert_eq!(first.receive().payload, b"from the second");
    assert_eq!(second.receive().payload, b"from the first");
    for log in [first.log, second.log] {
        assert!(log.opened == [FIRST] && log.accepted.len() == 1 && log.ended.is_empty());
    }
}

#[test]
fn a_reclaimed_loan_goes_on_from_the_copy_and_is_released() {
    let [mut sender, mut receiver] = pair();
    let (mut bytes, copy) = (pattern(1, 2 << 20), pattern(1, 2 << 20));
    // SAFETY: the bytes are left alone until they have been reclaimed, and the copy until it is released.
    unsafe { sender.carrier.lend(FIRST, b"", payload(&[bytes[..].into()]), Token(1)) }.unwrap();
    assert_eq!(sender.try_send(FIRST, b"", b"overtaking"), Err(Full));
    let parts = [&copy[..100], &copy[100..1 << 20], &copy[1 << 20..]].map(Into::into);
    sender.carrier.reclaim(FIRST, Token(1), payload(&parts));
    bytes.fill(0);
    receiver.spin_until(|node| {
        sender.poll();
        !node.log.frames.is_empty()
    });
    assert!(receiver.receive().payload == copy);
    assert_eq!(sender.log.released, [Token(1)]);
}

#[test]
fn a_flood_from_some_peers_starves_no_other() {
    let mut receiver = node();
    let mut senders: Vec<_> = (0..30).map(|_| caller(receiver.address()).0).collect();
    senders.iter_mut().for_each(|sender| sender.send(FIRST, b"", b""));
    receiver.until(|node| node.log.frames.len() == 30);
    let (flooding, quiet) = senders.split_at_mut(10);
    for sender in quiet {
        sender.send(FIRST, b"quiet", b"");
        receiver.log.frames.clear();
        // On a slow host the lane has dozed off. Busy polls find its wake-up within 16 of the clock's next tick.
        let is_dozing = receiver.is_readable();
        if is_dozing {
            thread::sleep(std::time::Duration::from_millis(20));
        }
        for _ in 0..if is_dozing { 16 } else { 8 } {
            flooding.iter_mut().for_each(|sender| (0..100).for_each(|_| _ = sender.try_send(FIRST, b"", b"")));
            receiver.poll();
        }
        assert!(receiver.log.frames.iter().any(|frame| frame.header == b"quiet"));
    }
}
