//! The rules that untagged and tagged messages share. Providers implement the two separately.

use fabric_core::{Caps, CompletionFlags as Flags, ErrorKind, OpFlags};

use crate::case::{Topic, needs};
use crate::rig::{Must, Side, pattern};

pub(super) fn add(topic: &mut Topic<'_>, tag: Option<u64>) {
    let page = topic.page;
    payloads(topic, tag);
    matching(topic, tag);
    topic.page = "fi_cq(3)";
    completions(topic, tag);
    truncation(topic, tag);
    topic.page = page;
}

fn plain(tag: Option<u64>) -> crate::case::Needs {
    needs(if tag.is_some() { Caps::TAGGED } else { Caps::MSG })
}

/// Receives one message of `len` bytes into a buffer with room to spare, and checks it.
#[track_caller]
fn expect(side: &Side, tag: Option<u64>, len: usize, seed: usize) -> fabric_core::Completion {
    let room = side.empty(len + 9);
    let completion = side.receive(room).tag(tag).run();
    assert_eq!(completion.len, len, "the length in the completion");
    room.holds(&pattern(len, seed));
    completion
}

fn payloads(topic: &mut Topic<'_>, tag: Option<u64>) {
    let plain = plain(tag);
    topic.pair(
        "sizes_expected",
        "A message of any size arrives whole in a receive that was waiting.",
        plain,
        move |side| {
            side.sizes().into_iter().for_each(|len| _ = (side.meet(), side.send(side.filled(len, len)).tag(tag).run()))
        },
        move |side| {
            for len in side.sizes() {
                let room = side.empty(len);
                let receiving = side.receive(room).tag(tag).post();
                side.meet();
                assert_eq!(side.done(receiving).len, len, "the length in the completion");
                room.holds_pattern(len);
            }
        },
    );
    topic.pair(
        "sizes_unexpected",
        "A message of any size that comes before its receive is kept for it.",
        plain,
        move |side| {
            for len in side.sizes() {
                let sending = side.send(side.filled(len, len)).tag(tag).post();
                side.meet();
                side.done(sending);
            }
        },
        move |side| {
            for len in side.sizes() {
                side.meet();
                (0..20).for_each(|_| side.progress());
                expect(side, tag, len, len);
            }
        },
    );
    topic.pair(
        "empty",
        "A message with no bytes and no segments is delivered.",
        plain,
        move |side| _ = side.send(Vec::new()).tag(tag).run(),
        move |side| _ = expect(side, tag, 0, 0),
    );
    let inject_sizes =
        |side: &Side| side.sizes().into_iter().filter(|&len| len <= side.info.tx.inject_size).collect::<Vec<_>>();
    topic.pair(
        "inject",
        "An injected buffer is free when the call returns, and gives no completion.",
        plain.ordered(),
        move |side| {
            for len in inject_sizes(side) {
                let source = side.filled(len, len);
                side.send(source).tag(tag).inject();
                source.set(&vec![0; len]);
            }
        },
        move |side| inject_sizes(side).into_iter().for_each(|len| _ = expect(side, tag, len, len)),
    );
    topic.pair(
        "inject_flag",
        "With FI_INJECT the buffer is free when the call returns, and a completion follows.",
        plain.hints(|hints| hints.tx.inject_size = 16),
        move |side| {
            let source = side.filled(16, 1);
            let sending = side.send(source).tag(tag).flags(OpFlags::INJECT).post();
            source.set(&[0; 16]);
            side.done(sending);
        },
        move |side| _ = expect(side, tag, 16, 1),
    );
    let lens = |side: &Side| [40, 5000, 70_000, side.large()];
    topic.pair(
        "gather",
        "The segments of a send arrive as one message.",
        plain.ordered().hints(|hints| hints.tx.iov_limit = 2),
        move |side| {
            lens(side)
                .into_iter()
                .for_each(|len| _ = side.send(side.filled(len, 1).split(side.info.tx.iov_limit.min(16))).tag(tag).run())
        },
        move |side| lens(side).into_iter().for_each(|len| _ = expect(side, tag, len, 1)),
    );
    topic.pair(
        "scatter",
        "A message fills the segments of a receive in order.",
        plain.ordered().hints(|hints| hints.rx.iov_limit = 2),
        move |side| lens(side).into_iter().for_each(|len| _ = side.send(side.filled(len, 2)).tag(tag).run()),
        move |side| {
            for len in lens(side) {
                let parts: Vec<_> = side
                    .empty(len)
                    .split(side.info.rx.iov_limit.min(16))
                    .iter()
                    .map(|part| side.empty(part.len()))
                    .collect();
                side.receive(parts.clone()).tag(tag).run();
                assert!(
                    parts.iter().flat_map(|part| part.bytes()).eq(pattern(len, 2)),
                    "the bytes of a message of {len}"
                );
            }
        },
    );
    topic.both("exchange", "Both sides can send a large message first, and at once.", plain, move |side| {
        let (room, seed) = (side.empty(side.large()), usize::from(side.is_initiator));
        side.all_done([side.receive(room).tag(tag).post(), side.send(side.filled(side.large(), seed)).tag(tag).post()]);
        room.holds_pattern(1 - seed);
    });
    topic.solo("to_self", "An endpoint can send to itself.", plain, move |side| {
        let own = side.own_addr();
        for len in lens(side) {
            let sending = side.send(side.filled(len, len)).tag(tag).peer(own).post();
            expect(side, tag, len, len);
            side.done(sending);
        }
    });
    topic.pair(
        "more",
        "What was posted with FI_MORE goes with the first call without it.",
        plain.ordered(),
        move |side| {
            let flags = |seed| if seed < 9 { OpFlags::MORE } else { OpFlags::empty() };
            side.all_done((0..10).map(|seed| side.send(side.filled(32, seed)).tag(tag).flags(flags(seed)).post()));
        },
        move |side| (0..10).for_each(|seed| _ = expect(side, tag, 32, seed)),
    );
}

fn matching(topic: &mut Topic<'_>, tag: Option<u64>) {
    let plain = plain(tag);
    topic.page = "fi_endpoint(3)";
    let mixed = |side: &Side| [8, side.large(), 0, 3000, 40_000, 1, 300_000, 64].repeat(4).into_iter().enumerate();
    let send_mixed = move |side: &Side| {
        mixed(side).map(|(seed, len)| side.send(side.filled(len, seed)).tag(tag).post()).collect::<Vec<_>>()
    };
    topic.pair(
        "order_expected",
        "Under FI_ORDER_SAS, messages of mixed sizes take the receives in order.",
        plain.ordered(),
        move |side| _ = (side.meet(), side.all_done(send_mixed(side))),
        move |side| {
            let posted: Vec<_> = mixed(side)
                .map(|_| side.empty(side.large()))
                .map(|room| (room, side.receive(room).tag(tag).post()))
                .collect();
            side.meet();
            for ((seed, len), (room, receiving)) in mixed(side).zip(posted) {
                assert_eq!(side.done(receiving).len, len, "the length of message {seed}");
                room.holds(&pattern(len, seed));
            }
        },
    );
    topic.pair(
        "order_unexpected",
        "Under FI_ORDER_SAS, messages that were kept are matched in order.",
        plain.ordered(),
        move |side| side.all_done(send_mixed(side)),
        move |side| {
            side.linger();
            mixed(side).for_each(|(seed, len)| _ = expect(side, tag, len, seed));
        },
    );
    topic.pair(
        "cancel",
        "A cancelled receive fails with FI_ECANCELED, and takes no message.",
        plain,
        move |side| _ = (side.meet(), side.send(side.filled(8, 1)).tag(tag).run()),
        move |side| {
            let room = side.empty(8);
            let receiving = side.receive(room).tag(tag).post();
            side.endpoint.cancel(receiving).must();
            assert_eq!(side.failed(receiving).error.kind(), ErrorKind::Canceled);
            side.meet();
            expect(side, tag, 8, 1);
            room.holds(&[]);
        },
    );
    topic.page = "fi_domain(3)";
    topic.pair(
        "back_pressure",
        "With resource management, a sender that outruns its receiver loses nothing.",
        plain.ordered(),
        move |side| {
            for batch in 0..50 {
                side.all_done((0..100).map(|index| side.send(side.filled(1000, batch * 100 + index)).tag(tag).post()));
            }
        },
        move |side| {
            side.linger();
            (0..5000).for_each(|seed| _ = expect(side, tag, 1000, seed));
        },
    );
    topic.page = "fi_getinfo(3)";
    topic.pair(
        "directed",
        "With FI_DIRECTED_RECV, a receive that names a source takes only its messages.",
        plain.and(Caps::DIRECTED_RECV),
        move |side| {
            let other = side.sibling();
            side.introduce(&other);
            side.meet();
            side.send(side.filled(8, 1)).tag(tag).run();
            side.meet();
            other.send(other.filled(8, 2)).tag(tag).delivered().run();
        },
        move |side| {
            let (other, room) = (side.introduce(side), side.empty(8));
            let receiving = side.receive(room).tag(tag).peer(other).post();
            side.meet();
            side.stays_quiet();
            side.meet();
            side.done(receiving);
            room.holds_pattern(2);
            side.receive(room).tag(tag).peer(side.peer).run();
            room.holds_pattern(1);
        },
    );
    topic.pair(
        "undirected",
        "Without FI_DIRECTED_RECV, the source of a receive is ignored.",
        plain,
        move |side| _ = side.send(side.filled(8, 1)).tag(tag).run(),
        move |side| assert_eq!(side.receive(side.empty(8)).tag(tag).peer(side.own_addr()).run().len, 8),
    );
}

fn completions(topic: &mut Topic<'_>, tag: Option<u64>) {
    let (plain, kind) = (plain(tag), if tag.is_some() { Flags::TAGGED } else { Flags::MSG });
    let told = Flags::SEND | Flags::RECV | Flags::MSG | Flags::TAGGED | Flags::REMOTE_CQ_DATA;
    topic.pair(
        "flags",
        "A completion's flags tell the kind of operation.",
        plain,
        move |side| {
            assert_eq!(
                side.send(side.filled(8, 0)).tag(tag).run().flags & (Flags::SEND | Flags::RECV | kind),
                Flags::SEND | kind
            )
        },
        move |side| assert_eq!(expect(side, tag, 8, 0).flags & (told - (Flags::MSG - kind)), Flags::RECV | kind),
    );
    let word = |len: usize| 0xc0de_0000 + len as u64 % 0x1_0000;
    let lens = |side: &Side| [0, 8, 20_000, side.large()];
    topic.pair(
        "data",
        "Remote CQ data arrives with a message of any size.",
        plain.ordered().cq_data(),
        move |side| {
            lens(side).into_iter().for_each(|len| _ = side.send(side.filled(len, 1)).tag(tag).data(word(len)).run())
        },
        move |side| {
            for len in lens(side) {
                let completion = expect(side, tag, len, 1);
                assert_eq!((completion.flags.contains(Flags::REMOTE_CQ_DATA), completion.data), (true, word(len)));
            }
        },
    );
    topic.pair(
        "data_injected",
        "Remote CQ data arrives with an injected message that had to be kept.",
        plain.cq_data(),
        move |side| _ = (side.send(side.filled(4, 1)).tag(tag).data(0xfeed).inject(), side.meet()),
        move |side| {
            side.meet();
            side.linger();
            assert_eq!(expect(side, tag, 4, 1).data, 0xfeed);
        },
    );
    topic.pair(
        "source",
        "With FI_SOURCE, a completion tells who sent the message.",
        plain.and(Caps::SOURCE),
        move |side| _ = (side.meet(), side.send(side.filled(8, 0)).tag(tag).run()),
        move |side| {
            side.meet();
            assert_eq!(side.entry(side.receive(side.empty(8)).tag(tag).post()).unwrap().1, side.peer);
        },
    );
    topic.pair(
        "inject_complete",
        "Once a send has completed, its buffer is not read again.",
        plain.ordered(),
        move |side| {
            for len in lens(side) {
                let source = side.filled(len, len);
                side.send(source).tag(tag).flags(OpFlags::INJECT_COMPLETE).run();
                source.set(&vec![0; len]);
            }
        },
        move |side| lens(side).into_iter().for_each(|len| _ = (side.linger(), expect(side, tag, len, len))),
    );
    topic.pair(
        "transmit_complete",
        "After FI_TRANSMIT_COMPLETE, a message no longer depends on its sender.",
        plain,
        move |side| {
            let sender = side.sibling();
            sender.send(sender.filled(5000, 1)).tag(tag).flags(OpFlags::TRANSMIT_COMPLETE).run();
            drop(sender);
        },
        move |side| _ = expect(side, tag, 5000, 1),
    );
    topic.pair(
        "delivery_complete",
        "After FI_DELIVERY_COMPLETE, the data is in the receive that was waiting.",
        plain.hints(|hints| hints.tx.op_flags = OpFlags::DELIVERY_COMPLETE),
        move |side| {
            lens(side).into_iter().for_each(|len| {
                _ = (side.meet(), side.send(side.filled(len, 1)).tag(tag).delivered().run(), side.tell(&[]))
            })
        },
        move |side| {
            for len in lens(side) {
                let room = side.empty(len);
                let receiving = side.receive(room).tag(tag).post();
                side.meet();
                side.hear();
                room.holds_pattern(1);
                side.done(receiving);
            }
        },
    );
    topic.pair(
        "selective",
        "With selective completion, only operations with FI_COMPLETION report success.",
        plain.ordered().selective(),
        move |side| {
            side.send(side.filled(8, 1)).tag(tag).post();
            side.send(side.filled(8, 2)).tag(tag).flags(OpFlags::COMPLETION).run();
        },
        move |side| {
            let room = side.empty(8);
            side.receive(room).tag(tag).post();
            side.receive(side.empty(8)).tag(tag).flags(OpFlags::COMPLETION).run();
            side.stays_quiet();
            room.holds_pattern(1);
        },
    );
}

fn truncation(topic: &mut Topic<'_>, tag: Option<u64>) {
    let plain = plain(tag);
    // The manual leaves open whether the sender learns of it.
    let send = move |side: &Side, len| _ = side.entry(side.send(side.filled(len, 1)).tag(tag).post());
    for (name, len, room_len) in
        [("truncated_small", 100, 60), ("truncated_large", 1 << 20, 300_001), ("truncated_wholly", 1 << 20, 0)]
    {
        topic.pair(
            name,
            &format!("A message of {len} bytes fills a receive of {room_len}, which fails with FI_ETRUNC."),
            plain,
            move |side| send(side, len),
            move |side| {
                let room = side.empty(room_len);
                assert_eq!(side.receive(room).tag(tag).fail().error.kind(), ErrorKind::Truncated);
                room.holds_pattern(1);
            },
        );
    }
    topic.pair(
        "truncated_lengths",
        "After truncation, len is what was placed and olen what was discarded.",
        plain,
        move |side| send(side, 100),
        move |side| {
            let failure = side.receive(side.empty(60)).tag(tag).fail();
            assert_eq!((failure.completion.len, failure.overflow), (60, 40), "len and olen");
        },
    );
    topic.pair(
        "truncated_then_whole",
        "The message after a truncated one is not affected.",
        plain.ordered(),
        move |side| _ = (send(side, 50_000), side.send(side.filled(50_000, 2)).tag(tag).run()),
        move |side| {
            side.linger();
            side.receive(side.empty(10)).tag(tag).fail();
            expect(side, tag, 50_000, 2);
        },
    );
}
