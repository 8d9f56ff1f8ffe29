use fabric_core::{Access, Caps, CompletionFlags as Flags, Context, MrMode, OpFlags, Order, RemoteSpan};

use crate::case::{Topic, needs};
use crate::rig::{Must, Side, UNTOUCHED, pattern};

pub(super) const BOTH: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

const MOST: usize = (1 << 21) + 1;

pub(super) fn add(topic: &mut Topic<'_>) {
    transfers(topic);
    topic.page = "fi_mr(3)";
    protection(topic);
    topic.page = "fi_endpoint(3)";
    ordering(topic);
}

/// A target that offers `len` bytes of the pattern with this seed, and only serves.
pub(super) fn serve(len: usize, seed: usize) -> impl Fn(&Side) {
    move |side| _ = side.share(side.filled(len, seed), BOTH)
}

/// A target that offers `len` untouched bytes, and at the meeting expects `expected` in them.
fn expect(len: usize, expected: impl Fn() -> Vec<u8>) -> impl Fn(&Side) {
    move |side| {
        let memory = side.share(side.empty(len), BOTH);
        side.meet();
        let expected = expected();
        side.until("the written bytes", || memory.bytes().starts_with(&expected).then_some(()));
        memory.holds(&expected);
    }
}

fn transfers(topic: &mut Topic<'_>) {
    let rma = needs(Caps::RMA);
    topic.pair(
        "write_sizes",
        "A write of any size changes exactly its bytes.",
        rma,
        |side| {
            let remote = side.remote();
            side.sizes().into_iter().for_each(|len| {
                _ = (side.write(side.filled(len, len), remote).delivered().run(), side.meet(), side.meet())
            });
        },
        |side| {
            let memory = side.share(side.empty(MOST), BOTH);
            side.sizes().into_iter().for_each(|len| {
                _ = (side.meet(), memory.part(0..MOST.min(len + 99)).holds(&pattern(len, len)), side.meet())
            });
        },
    );
    topic.pair(
        "read_sizes",
        "A read of any size fetches exactly its bytes.",
        rma,
        |side| {
            let remote = side.remote();
            side.sizes()
                .into_iter()
                .map(|len| side.empty(len))
                .for_each(|room| _ = (side.read(room, remote).run(), room.holds_pattern(1)));
        },
        serve(MOST, 1),
    );
    topic.pair(
        "read_unaligned",
        "A read needs no alignment at either end.",
        rma,
        |side| {
            let (remote, whole) = (side.remote(), pattern(20_000, 1));
            for (offset, len) in (1..8).flat_map(|offset| [1, 2, 5, 59, 61, 4099, 17_001].map(|len| (offset, len))) {
                let room = side.empty(len + 8);
                side.read(room.part(8 - offset..8 - offset + len), remote).at(offset).run();
                room.holds(&[&[UNTOUCHED; 8][offset..], &whole[offset..][..len]].concat());
            }
        },
        serve(20_000, 1),
    );
    topic.pair(
        "write_offset",
        "A write can end at a region's last byte.",
        rma,
        |side| _ = (side.write(side.filled(33, 1), side.remote()).at(967).delivered().run(), side.meet()),
        expect(1000, || [vec![UNTOUCHED; 967], pattern(33, 1)].concat()),
    );
    topic.pair(
        "empty",
        "A read and a write of no bytes complete.",
        rma,
        |side| {
            let remote = side.remote();
            side.all_done([side.write(side.empty(0), remote).post(), side.read(side.empty(0), remote).post()]);
            side.meet();
        },
        expect(64, Vec::new),
    );
    topic.pair(
        "inject",
        "An injected write's buffer is free when the call returns, and it gives no completion.",
        rma.hints(|hints| hints.tx.inject_size = 16),
        |side| {
            let source = side.filled(16, 1);
            side.write(source, side.remote()).inject();
            source.set(&[0; 16]);
            side.meet();
        },
        expect(64, || pattern(16, 1)),
    );
    topic.pair(
        "gather",
        "The local segments of a write land end to end.",
        rma.hints(|hints| hints.tx.iov_limit = 2),
        |side| {
            _ = (
                side.write(side.filled(90_000, 1).split(side.info.tx.iov_limit.min(16)), side.remote()).run(),
                side.meet(),
            )
        },
        expect(90_001, || pattern(90_000, 1)),
    );
    topic.pair(
        "scatter",
        "A read fills its local segments in order.",
        rma.hints(|hints| hints.tx.iov_limit = 2),
        |side| {
            let parts = vec![side.empty(70_000), side.empty(33)];
            side.read(parts.clone(), side.remote()).run();
            assert!(parts.iter().flat_map(|part| part.bytes()).eq(pattern(70_033, 1)));
        },
        serve(70_033, 1),
    );
    let swapped = |remote: RemoteSpan| {
        vec![RemoteSpan { address: remote.address + 30_000, len: 100, ..remote }, RemoteSpan { len: 30_000, ..remote }]
    };
    topic.pair(
        "remote_spans",
        "A write and a read use their remote spans in order.",
        rma.hints(|hints| hints.tx.rma_iov_limit = 2),
        move |side| {
            let (remote, room) = (side.remote(), side.empty(30_100));
            side.write(side.filled(30_100, 1), remote).spans(swapped(remote)).delivered().run();
            side.read(room, remote).spans(swapped(remote)).run();
            room.holds_pattern(1);
            side.meet();
        },
        expect(30_100, || [&pattern(30_100, 1)[100..], &pattern(100, 1)].concat()),
    );
    topic.pair(
        "many",
        "Many reads and writes can be outstanding at once.",
        rma,
        |side| {
            let (remote, source, room) = (side.remote(), side.filled(500 * 100, 1), side.empty(500 * 100));
            let parts = || (0..500).map(|index| index * 100..index * 100 + 100);
            side.all_done(
                parts().map(|part| side.write(source.part(part.clone()), remote).at(part.start).delivered().post()),
            );
            side.all_done(parts().map(|part| side.read(room.part(part.clone()), remote).at(part.start).post()));
            room.holds_pattern(1);
        },
        serve(500 * 100, 0),
    );
    topic.solo("to_self", "An endpoint can read and write its own regions.", rma, |side| {
        let (memory, room, own) = (side.empty(100_000), side.empty(100_000), side.own_addr());
        let region = side.register(&[memory], BOTH).must();
        let remote = RemoteSpan { address: region.base(), len: 0, key: region.key() };
        side.write(side.filled(100_000, 1), remote).peer(own).delivered().run();
        side.read(room, remote).peer(own).run();
        room.holds_pattern(1);
    });
    topic.pair(
        "offsets",
        "Without FI_MR_VIRT_ADDR, a region is addressed from zero.",
        rma.hints(|hints| hints.domain.mr_mode -= MrMode::VIRT_ADDR),
        |side| _ = (side.write(side.filled(8, 1), RemoteSpan { address: 0, ..side.remote() }).run(), side.meet()),
        expect(64, || pattern(8, 1)),
    );

    topic.page = "fi_cq(3)";
    topic.pair(
        "flags",
        "The completions of a read and a write tell which they are.",
        rma,
        |side| {
            let (remote, told) = (side.remote(), Flags::RMA | Flags::READ | Flags::WRITE);
            assert_eq!(side.write(side.filled(8, 1), remote).run().flags & told, Flags::RMA | Flags::WRITE);
            assert_eq!(side.read(side.empty(8), remote).run().flags & told, Flags::RMA | Flags::READ);
        },
        serve(8, 0),
    );
    for (name, len) in [("data_small", 8), ("data_large", 1 << 20)] {
        topic.pair(
            name,
            &format!("A write of {len} bytes with CQ data is reported at the target, once it has landed."),
            rma.cq_data(),
            move |side| _ = side.write(side.filled(len, 1), side.remote()).data(0xbeef).run(),
            move |side| {
                let memory = side.share(side.empty(len), BOTH);
                let completion = side.done(Context::default());
                assert!(completion.flags.contains(Flags::REMOTE_WRITE | Flags::REMOTE_CQ_DATA), "{completion:?}");
                assert_eq!(completion.data, 0xbeef);
                memory.holds_pattern(1);
            },
        );
    }
}

/// An access that must fail at the initiator and change nothing.
fn forbid(
    topic: &mut Topic<'_>,
    name: &str,
    rule: &str,
    rights: Access,
    writes: bool,
    aim: fn(RemoteSpan) -> RemoteSpan,
) {
    let closes = name == "closed_key";
    topic.pair(
        name,
        rule,
        needs(Caps::RMA),
        move |side| {
            let (remote, local) = (aim(side.remote()), side.empty(64));
            side.meet();
            if writes { side.write(local.set(&[1; 64]), remote).delivered() } else { side.read(local, remote) }.error();
            local.holds(if writes { &[1; 64] } else { &[] });
            side.meet();
        },
        move |side| {
            let memory = side.filled(4096 + 128, 1);
            let region = side.register(&[memory.part(0..4096)], rights).must();
            side.publish(&region, 4096);
            let _open = (!closes).then_some(region);
            side.meet();
            side.meet();
            memory.holds_pattern(1);
        },
    );
}

fn protection(topic: &mut Topic<'_>) {
    let wrong_key = |remote: RemoteSpan| RemoteSpan { key: remote.key ^ 0x40, ..remote };
    let past_the_end = |remote: RemoteSpan| RemoteSpan { address: remote.address + 4096 - 63, ..remote };
    forbid(topic, "wrong_key_write", "A write with a wrong key fails and changes nothing.", BOTH, true, wrong_key);
    forbid(topic, "wrong_key_read", "A read with a wrong key fails and reveals nothing.", BOTH, false, wrong_key);
    forbid(topic, "bounds_write", "A write past a region's end fails and changes nothing.", BOTH, true, past_the_end);
    forbid(topic, "bounds_read", "A read past a region's end fails and reveals nothing.", BOTH, false, past_the_end);
    forbid(topic, "rights_write", "A write needs FI_REMOTE_WRITE.", Access::REMOTE_READ, true, |remote| remote);
    forbid(topic, "rights_read", "A read needs FI_REMOTE_READ.", Access::REMOTE_WRITE, false, |remote| remote);
    forbid(topic, "closed_key", "The key of a closed region gives no access.", BOTH, true, |remote| remote);
}

fn ordering(topic: &mut Topic<'_>) {
    let rma = needs(Caps::RMA);
    let within = |limit: usize| limit.min(300_000);
    topic.pair(
        "read_after_write",
        "Under FI_ORDER_RMA_RAW, a read sees the write before it.",
        rma.order(Order::RMA_RAW).hints(|hints| hints.endpoint.max_order_raw_size = 8),
        move |side| {
            let (remote, len) = (side.remote(), within(side.info.endpoint.max_order_raw_size));
            for seed in 1..10 {
                let room = side.empty(len);
                side.all_done([side.write(side.filled(len, seed), remote).post(), side.read(room, remote).post()]);
                room.holds_pattern(seed);
            }
        },
        serve(300_000, 0),
    );
    topic.pair(
        "write_after_read",
        "Under FI_ORDER_RMA_WAR, a read does not see the write after it.",
        rma.order(Order::RMA_WAR).hints(|hints| hints.endpoint.max_order_war_size = 8),
        move |side| {
            let (remote, len) = (side.remote(), within(side.info.endpoint.max_order_war_size));
            for seed in 0..10 {
                let room = side.empty(len);
                side.all_done([
                    side.read(room, remote).post(),
                    side.write(side.filled(len, seed + 1), remote).delivered().post(),
                ]);
                room.holds_pattern(seed);
            }
        },
        serve(300_000, 0),
    );
    topic.pair(
        "write_after_write",
        "Under FI_ORDER_RMA_WAW, a small write prevails over the large one before it.",
        rma.order(Order::RMA_WAW).hints(|hints| hints.endpoint.max_order_waw_size = 8),
        move |side| {
            let (remote, len, room) = (side.remote(), within(side.info.endpoint.max_order_waw_size), side.empty(8));
            side.all_done(
                [side.write(side.filled(len, 1), remote), side.write(side.filled(8, 2), remote).at(len - 8)]
                    .map(|op| op.delivered().post()),
            );
            side.read(room, remote).at(len - 8).run();
            room.holds_pattern(2);
        },
        serve(300_000, 0),
    );
    let notified = |side: &Side| {
        let memory = side.share(side.empty(side.large()), BOTH);
        side.receive(side.empty(0)).run();
        memory.holds_pattern(1);
    };
    let write_then_send = |flags| {
        move |side: &Side| {
            side.all_done([
                side.write(side.filled(side.large(), 1), side.remote()).post(),
                side.send(Vec::new()).flags(flags).post(),
            ]);
        }
    };
    let rule = "Under FI_ORDER_SAW, a message arrives after the write before it has landed.";
    topic.pair(
        "send_after_write",
        rule,
        rma.and(Caps::MSG).order(Order::SAW),
        write_then_send(OpFlags::empty()),
        notified,
    );
    let rule = "A send with FI_FENCE arrives after the write before it has landed.";
    topic.pair("fenced_send", rule, rma.and(Caps::MSG | Caps::FENCE), write_then_send(OpFlags::FENCE), notified);
    topic.pair(
        "fenced_write",
        "A write with FI_FENCE does not disturb the large read before it.",
        rma.and(Caps::FENCE),
        |side| {
            let (remote, room) = (side.remote(), side.empty(MOST));
            side.all_done([
                side.read(room, remote).post(),
                side.write(side.filled(8, 2), remote).at(MOST - 8).flags(OpFlags::FENCE).post(),
            ]);
            room.holds_pattern(1);
        },
        serve(MOST, 1),
    );
}
