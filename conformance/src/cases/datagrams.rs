//! A datagram may be lost, but not between two processes of a quiet host that take turns.

use fabric_core::{Caps, EndpointType, ErrorKind, WaitObject};

use crate::case::{Topic, needs};
use crate::rig::{Must, Side, pattern};

fn sizes(side: &Side) -> Vec<usize> {
    side.sizes().into_iter().chain([0, side.info.endpoint.max_msg_size.min(1 << 21)]).collect()
}

pub(super) fn add(topic: &mut Topic<'_>) {
    let datagram = needs(Caps::MSG).kind(EndpointType::DGRAM);
    topic.pair(
        "sizes",
        "A datagram of any size up to max_msg_size arrives whole and alone.",
        datagram,
        |side| sizes(side).into_iter().for_each(|len| _ = (side.meet(), side.send(side.filled(len, len)).run())),
        |side| {
            for len in sizes(side) {
                let room = side.empty(len + 10);
                let received = side.receive(room).post();
                side.meet();
                assert_eq!(side.done(received).len, len);
                room.holds(&pattern(len, len));
            }
        },
    );
    topic.both("segments", "A datagram is gathered and scattered.", datagram, |side| {
        let room = side.empty(300);
        let received = side.receive(room.split(side.info.rx.iov_limit.min(3))).post();
        side.meet();
        side.all_done([side.send(side.filled(300, 1).split(side.info.tx.iov_limit.min(4))).post(), received]);
        room.holds_pattern(1);
    });
    topic.both(
        "source",
        "With FI_SOURCE, a datagram's completion names its sender.",
        datagram.and(Caps::SOURCE),
        |side| {
            let received = side.receive(side.empty(8)).post();
            side.meet();
            side.send(side.filled(8, 1)).inject();
            assert_eq!(side.entry(received).unwrap().1, side.peer);
        },
    );
    topic.both("many", "An endpoint can go on sending datagrams for ever.", datagram, |side| {
        let (room, bytes) = (side.empty(1000), side.filled(1000, 1));
        let mut received = side.receive(room).post();
        side.meet();
        for _ in 0..5000 {
            let next = side.receive(room).post();
            side.all_done([side.send(bytes).post(), std::mem::replace(&mut received, next)]);
        }
    });
    let rule = "A datagram ends a blocking read.";
    topic.pair(
        "wakes",
        rule,
        datagram.wait(WaitObject::UNSPEC),
        |side| _ = (side.meet(), side.linger(), side.send(side.empty(8)).run()),
        |side| {
            let (received, mut room) = (side.receive(side.empty(8)).post(), [Default::default()]);
            side.tell(&[]);
            side.queue.read_blocking(&mut fabric_core::Entries::new(&mut room), Some(side.target.patience)).must();
            assert_eq!(room[0].context, received);
            side.hear();
        },
    );
    topic.group = crate::Group::Core;
    topic.solo("too_long", "A datagram above max_msg_size gives FI_EMSGSIZE.", datagram, |side| {
        let too_long = side.send(side.empty(side.info.endpoint.max_msg_size + 1)).peer(side.own_addr());
        assert_eq!(too_long.refused().kind(), ErrorKind::MessageSize);
    });
}
