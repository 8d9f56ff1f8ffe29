use fabric_core::{Access, Addr, AvAttr, AvType, Caps, ErrorKind, MrMode};

use crate::case::{Topic, needs};
use crate::rig::{Must, refusal};
use crate::worker::skip;

pub(super) fn add_address_vectors(topic: &mut Topic<'_>) {
    let msg = needs(Caps::MSG);
    let table = msg.hints(|hints| hints.domain.av_type = AvType::TABLE);
    topic.solo("lookup", "A lookup gives the address that was inserted.", msg, |side| {
        assert_eq!(side.vector.lookup(side.own_addr()).must().to_string(), side.endpoint.address().must().to_string());
    });
    topic.solo("table_order", "A table numbers its entries from zero, in order.", table, |side| {
        let others: Vec<_> = (0..4).map(|_| side.sibling()).collect();
        let numbers: Vec<_> =
            others.iter().map(|other| side.vector.insert(&other.endpoint.address().must()).must()).collect();
        assert_eq!(numbers, [0, 1, 2, 3].map(Addr));
    });
    topic.solo("table_reuse", "A table gives out the lowest free number first.", table, |side| {
        let others: Vec<_> = (0..5).map(|_| side.sibling()).collect();
        let insert = |index: usize| side.vector.insert(&others[index].endpoint.address().must()).must();
        let [first, _, third] = [0, 1, 2].map(insert);
        [first, third].into_iter().for_each(|addr| side.vector.remove(addr).must());
        assert_eq!([insert(3), insert(4)], [first, third]);
    });
    topic.solo("beyond_count", "The count is a hint: more addresses can be inserted.", msg, |side| {
        let vector = side.domain.open_address_vector(&AvAttr { count: 2, ..AvAttr::default() }).must();
        let others: Vec<_> = (0..6).map(|_| side.sibling()).collect();
        let numbers: Vec<_> =
            others.iter().map(|other| vector.insert(&other.endpoint.address().must()).must()).collect();
        for (other, addr) in others.iter().zip(numbers) {
            assert_eq!(vector.lookup(addr).must().to_string(), other.endpoint.address().must().to_string());
        }
    });
    topic.pair(
        "reinsert",
        "A peer that was removed can be inserted and reached again.",
        msg,
        |side| {
            side.send(side.filled(8, 1)).delivered().run();
            let address = side.vector.lookup(side.peer).must();
            side.meet();
            side.vector.remove(side.peer).must();
            side.send(side.filled(8, 2)).peer(side.vector.insert(&address).must()).run();
        },
        |side| {
            side.receive(side.empty(8)).run();
            side.meet();
            let room = side.empty(8);
            side.receive(room).run();
            room.holds_pattern(2);
        },
    );
    topic.solo("renumbered", "A number that is used again reaches the new peer, not the old.", msg, |side| {
        for seed in 0..3 {
            let other = side.sibling();
            let (room, peer) = (other.empty(8), side.vector.insert(&other.endpoint.address().must()).must());
            let (received, send) = (other.receive(room).post(), side.send(side.filled(8, seed)).peer(peer));
            let sent = other.until("room to post", || (side.progress(), send.post_once().ok()).1);
            other.until("the message", || (side.progress(), other.take(received)).1).unwrap();
            side.until("the send", || (other.progress(), side.take(sent)).1).unwrap();
            room.holds_pattern(seed);
            side.vector.remove(peer).must();
        }
    });
    topic.pair(
        "unknown_sender",
        "A message is received from a peer that is not in the address vector.",
        msg,
        |side| {
            let stranger = side.sibling();
            stranger.send(stranger.filled(64, 3)).delivered().run();
            side.meet();
        },
        |side| {
            let room = side.empty(64);
            side.receive(room).run();
            room.holds_pattern(3);
            side.meet();
        },
    );
}

pub(super) fn add_regions(topic: &mut Topic<'_>) {
    let own_keys = needs(Caps::RMA).hints(|hints| hints.domain.mr_mode -= MrMode::PROV_KEY);
    topic.solo("requested_key", "Without FI_MR_PROV_KEY, a region has the key that was asked for.", own_keys, |side| {
        assert_eq!(side.register_as(&[side.empty(64)], Access::REMOTE_READ, 0x51).must().key(), 0x51);
    });
    topic.solo("key_in_use", "Asking for a key that is in use gives FI_ENOKEY.", own_keys, |side| {
        let _first = side.register_as(&[side.empty(64)], Access::REMOTE_READ, 0x52).must();
        assert_eq!(refusal(side.register_as(&[side.empty(64)], Access::REMOTE_READ, 0x52)).kind(), ErrorKind::NoKey);
    });
    topic.solo("key_reuse", "The key of a closed region can be asked for again.", own_keys, |side| {
        (0..3).for_each(|_| {
            assert_eq!(side.register_as(&[side.empty(64)], Access::REMOTE_WRITE, 0x53).must().key(), 0x53)
        });
    });
    topic.solo("distinct_keys", "Open regions have different keys.", needs(Caps::RMA), |side| {
        let regions: Vec<_> = (0..200).map(|_| side.register(&[side.empty(64)], Access::REMOTE_WRITE).must()).collect();
        assert_eq!(regions.iter().map(|region| region.key()).collect::<std::collections::HashSet<_>>().len(), 200);
    });
    topic.pair(
        "overlapping",
        "Closing one of two regions over the same memory leaves the other working.",
        needs(Caps::RMA),
        |side| _ = side.write(side.filled(4096, 1), side.remote()).delivered().run(),
        |side| {
            let memory = side.empty(4096);
            let [closed, open] = [(); 2].map(|()| side.register(&[memory], Access::REMOTE_WRITE).must());
            drop(closed);
            side.publish(&open, 4096);
            side.keep(open);
            side.until("the write", || (memory.bytes() == crate::rig::pattern(4096, 1)).then_some(()));
        },
    );
    topic.pair(
        "segments",
        "Peers see the segments of a region joined end to end.",
        needs(Caps::RMA),
        |side| {
            side.write(side.filled(150, 1), side.remote()).at(50).delivered().run();
            side.meet();
        },
        |side| {
            if side.info.domain.mr_iov_limit < 2 {
                skip("not offered: regions of several segments");
            }
            let parts = [side.empty(100), side.empty(100)];
            let region = side.register(&parts, Access::REMOTE_WRITE).must();
            side.publish(&region, 200);
            side.meet();
            assert_eq!([parts[0].part(50..100).bytes(), parts[1].bytes()].concat(), crate::rig::pattern(150, 1));
        },
    );
}
