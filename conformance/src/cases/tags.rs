//! What only tagged messages have: matching by tag, and peeking.

use fabric_core::{Caps, Completion, Context, ErrorKind, OpFlags};

use crate::case::{Topic, needs};
use crate::rig::{Must, Side};

/// Sends a message for each tag, with the tag as its seed.
fn send_tags(side: &Side, len: usize, tags: impl IntoIterator<Item = u64>) {
    side.all_done(tags.into_iter().map(|tag| side.send(side.filled(len, tag as usize)).tag(tag).post()));
}

#[track_caller]
fn expect(side: &Side, len: usize, (tag, ignore): (u64, u64), sent: u64) {
    let room = side.empty(len);
    assert_eq!(side.receive(room).tag(tag).ignore(ignore).run().tag, sent, "the tag in the completion");
    room.holds_pattern(sent as usize);
}

/// Peeks until the message has arrived.
#[track_caller]
fn peek_until_found(side: &Side, tag: u64, flags: OpFlags) -> (Context, Completion) {
    side.until("a peek to find the message", || {
        let peeking = side.peek(tag, flags).post();
        match side.entry(peeking) {
            Ok((completion, _)) => Some((peeking, completion)),
            Err(failure) => (assert_eq!(failure.error.kind(), ErrorKind::NoMessage), None).1,
        }
    })
}

#[track_caller]
fn assert_none_waits(side: &Side, tag: u64) {
    assert_eq!(side.peek(tag, OpFlags::empty()).fail().error.kind(), ErrorKind::NoMessage);
}

pub(super) fn add(topic: &mut Topic<'_>) {
    matching(topic);
    peeking(topic);
}

fn matching(topic: &mut Topic<'_>) {
    let tagged = needs(Caps::TAGGED).ordered();
    topic.pair(
        "by_tag_expected",
        "A message takes the receive with its tag, wherever that is in the queue.",
        tagged,
        |side| _ = (side.meet(), send_tags(side, 16, (0..200).rev())),
        |side| {
            let posted: Vec<_> = (0..200)
                .map(|tag| (side.empty(16), tag))
                .map(|(room, tag)| (room, side.receive(room).tag(tag).post()))
                .collect();
            side.meet();
            posted
                .into_iter()
                .enumerate()
                .for_each(|(tag, (room, receiving))| _ = (side.done(receiving), room.holds_pattern(tag)));
        },
    );
    topic.pair(
        "by_tag_unexpected",
        "A receive takes the kept message with its tag, wherever that is in the queue.",
        tagged,
        |side| send_tags(side, 16, 0..50),
        |side| (0..50).rev().for_each(|tag| expect(side, 16, (tag, 0), tag)),
    );
    topic.pair(
        "past_large",
        "A large message that nobody has asked for does not hold up a later one.",
        tagged,
        |side| send_tags(side, side.large(), [1, 2]),
        |side| [2, 1].into_iter().for_each(|tag| expect(side, side.large(), (tag, 0), tag)),
    );
    topic.pair(
        "ignore",
        "Ignored bits need not match, the others must, and the completion has the sender's tag.",
        tagged,
        |side| send_tags(side, 8, [0x25, 0x1a]),
        |side| _ = (expect(side, 8, (0x13, 0x0f), 0x1a), expect(side, 8, (0, 0xff), 0x25)),
    );
    topic.pair(
        "wildcard_oldest",
        "A wildcard takes kept messages in the order of their sending.",
        tagged,
        |side| send_tags(side, 8, [9, 3, 7, 1]),
        |side| _ = (side.linger(), [9, 3, 7, 1].map(|sent| expect(side, 8, (0, u64::MAX), sent))),
    );
    topic.pair(
        "receive_oldest",
        "Of the receives that match, the oldest is taken, wildcard or not.",
        tagged,
        |side| _ = (side.meet(), side.all_done((0..3).map(|seed| side.send(side.filled(8, seed)).tag(5).post()))),
        |side| {
            let decoys: Vec<_> = (100..130).map(|tag| side.receive(side.empty(8)).tag(tag).post()).collect();
            let posted = [(5, 0), (4, 1), (5, 0)].map(|(tag, ignore)| {
                let room = side.empty(8);
                (room, side.receive(room).tag(tag).ignore(ignore).post())
            });
            side.meet();
            posted
                .into_iter()
                .enumerate()
                .for_each(|(seed, (room, receiving))| _ = (side.done(receiving), room.holds_pattern(seed)));
            decoys.into_iter().for_each(|decoy| _ = (side.endpoint.cancel(decoy).must(), side.failed(decoy)));
        },
    );
    let bits = |side: &Side| (0..64 - side.info.endpoint.mem_tag_format.leading_zeros()).map(|bit| 1u64 << bit);
    topic.pair(
        "every_bit",
        "Every bit of the tag format is compared.",
        tagged,
        move |side| send_tags(side, 8, bits(side).chain([0])),
        move |side| [0].into_iter().chain(bits(side).rev()).for_each(|tag| expect(side, 8, (tag, 0), tag)),
    );
    topic.pair(
        "apart_from_untagged",
        "Tagged and untagged messages never take each other's receives.",
        tagged.and(Caps::MSG),
        |side| {
            _ = (
                side.meet(),
                side.all_done([side.send(side.filled(8, 1)).post(), side.send(side.filled(8, 0)).tag(0).post()]),
            )
        },
        |side| {
            let (wild, plain) = (side.empty(8), side.empty(8));
            let posted = [side.receive(wild).tag(0).ignore(u64::MAX).post(), side.receive(plain).post()];
            side.meet();
            side.all_done(posted);
            wild.holds_pattern(0);
            plain.holds_pattern(1);
        },
    );
}

fn peeking(topic: &mut Topic<'_>) {
    let tagged = needs(Caps::TAGGED).ordered();
    topic.solo(
        "peek_miss",
        "A peek that finds nothing fails with FI_ENOMSG, and does not stay queued.",
        tagged,
        |side| {
            assert_none_waits(side, 1);
            let sending = side.send(side.filled(8, 1)).tag(1).peer(side.own_addr()).post();
            expect(side, 8, (1, 0), 1);
            side.done(sending);
        },
    );
    for (size, len) in [("small", 100), ("large", 1 << 20)] {
        topic.pair(
            &format!("peek_{size}"),
            &format!("A peek tells the length and tag of a {size} message, and leaves it."),
            tagged,
            move |side| send_tags(side, len, [4]),
            move |side| {
                let (_, found) = peek_until_found(side, 4, OpFlags::empty());
                assert_eq!((found.len, found.tag), (len, 4));
                expect(side, len, (4, 0), 4);
            },
        );
        topic.pair(
            &format!("claim_{size}"),
            &format!("A claimed {size} message is kept from other receives, for its claim."),
            tagged,
            move |side| side.all_done([1, 2].map(|seed| side.send(side.filled(len, seed)).tag(2).post())),
            move |side| {
                let (claim, room) = (peek_until_found(side, 2, OpFlags::CLAIM).0, side.empty(len));
                expect(side, len, (2, 0), 2);
                assert_eq!(side.receive(room).tag(2).flags(OpFlags::CLAIM).context(claim).run().len, len);
                room.holds_pattern(1);
            },
        );
        topic.pair(
            &format!("discard_{size}"),
            &format!("A peek with FI_DISCARD drops a {size} message, and its send completes."),
            tagged,
            move |side| send_tags(side, len, [3, 4]),
            move |side| {
                peek_until_found(side, 3, OpFlags::DISCARD);
                expect(side, len, (0, u64::MAX), 4);
            },
        );
    }
    topic.pair(
        "claim_discard",
        "FI_CLAIM with FI_DISCARD drops a claimed message.",
        tagged,
        |side| send_tags(side, 5000, [6]),
        |side| {
            let (claim, _) = peek_until_found(side, 6, OpFlags::CLAIM);
            side.receive(Vec::new()).tag(6).flags(OpFlags::CLAIM | OpFlags::DISCARD).context(claim).run();
            assert_none_waits(side, 6);
        },
    );
    topic.pair(
        "peek_data",
        "A peek tells a message's remote CQ data.",
        tagged.cq_data(),
        |side| _ = side.send(side.filled(8, 8)).tag(8).data(0xabcd).run(),
        |side| _ = (assert_eq!(peek_until_found(side, 8, OpFlags::empty()).1.data, 0xabcd), expect(side, 8, (8, 0), 8)),
    );
}
