//! What closing a connection gives back.

use fabric_engine::Carrier;
use fabric_engine::carrier::Token;

use crate::support::node::Kept;
use crate::support::pattern;
use crate::{FIRST, pair};

fn nth(number: usize) -> Kept {
    Kept::Frame(number.to_ne_bytes().into(), pattern(number, number * 37 % 3000))
}

#[test]
fn it_is_exactly_what_was_not_read_in_either_ring_and_after_any_lap() {
    for (read, unread) in [(0, 0), (0, 3), (2, 2), (0, 40), (3, 40), (40, 0), (150, 100), (700, 100)] {
        let [mut sender, mut receiver] = pair();
        for number in 0..read + unread {
            let Kept::Frame(header, payload) = nth(number) else { unreachable!() };
            sender.send(FIRST, &header, &payload);
            if number < read {
                receiver.receive();
            }
        }
        // The receiver's close must leave the memory as it is.
        receiver.close(FIRST);
        assert!(sender.close(FIRST).into_iter().eq((read..read + unread).map(nth)), "{read} and {unread}");
    }
}

#[test]
fn it_is_in_order_when_the_stream_has_left_the_large_ring_and_come_back() {
    let [mut sender, mut receiver] = pair();
    sender.send(FIRST, b"", &[0; 8000]);
    receiver.receive();
    for _ in 0..2 {
        std::thread::sleep(std::time::Duration::from_millis(220));
        sender.poll();
    }
    let frames = [(&b"small"[..], &[1; 8][..]), (b"large", &[2; 8000]), (b"last", &[])];
    for (header, payload) in frames {
        sender.send(FIRST, header, payload);
    }
    assert_eq!(sender.close(FIRST), frames.map(|(header, payload)| Kept::Frame(header.into(), payload.into())));
}

#[test]
fn an_unfinished_loan_comes_last_also_after_the_end() {
    let [mut sender, mut receiver] = pair();
    sender.send(FIRST, b"first", b"");
    sender.lend(FIRST, b"", pattern(0, 1 << 20), Token(1));
    receiver.close(FIRST);
    sender.until(|node| !node.log.ended.is_empty());
    assert_eq!(sender.close(FIRST), [Kept::Frame(b"first".into(), Vec::new()), Kept::Lent(Token(1))]);
}

#[test]
fn a_loan_is_given_as_a_frame_only_once_its_release_has_been_reported() {
    let [mut sender, _receiver] = pair();
    sender.lend(FIRST, b"reported", pattern(0, 20_000), Token(0));
    sender.poll();
    sender.lend(FIRST, b"", pattern(1, 20_000), Token(1));
    sender.lend(FIRST, b"", pattern(2, 100), Token(2));
    sender.send(FIRST, b"last", b"");
    let (reported, last) = (Kept::Frame(b"reported".into(), pattern(0, 20_000)), Kept::Frame(b"last".into(), vec![]));
    assert!(sender.close(FIRST) == [reported, Kept::Lent(Token(1)), Kept::Lent(Token(2)), last]);
    sender.poll();
    assert_eq!(sender.log.released, [Token(0)]);
}

#[test]
fn it_starts_in_the_middle_of_a_payload_that_was_partly_read() {
    const LEN: usize = 400_000;
    let [mut sender, mut receiver] = pair();
    sender.lend(FIRST, b"", pattern(0, LEN), Token(0));
    receiver.fall_asleep();
    sender.until(|node| !node.log.released.is_empty());
    assert_eq!(sender.carrier.undelivered(FIRST), 0);
    let read = receiver.log.begun[&FIRST].1;
    sender.lend(FIRST, b"", pattern(1, 100), Token(1));
    assert!(sender.close(FIRST) == [Kept::Tail(pattern(0, LEN)[read..].into()), Kept::Lent(Token(1))]);
}
