use fabric_core::{
    Access, AtomicOp, BindFlags, Caps, Context, Counter, CounterAttr, CounterChange, Datatype, ErrorKind, OpFlags,
    Threshold, WaitObject,
};

use super::rma::{BOTH, serve};
use crate::Group;
use crate::case::{Topic, needs};
use crate::rig::{Must, Side, optional, refusal};

fn counter(side: &Side) -> Counter {
    side.domain.open_counter(&CounterAttr::default()).must()
}

#[track_caller]
fn receives(side: &Side, seed: usize) {
    let room = side.empty(64);
    side.receive(room).run();
    room.holds_pattern(seed);
}

pub(super) fn add(topic: &mut Topic<'_>) {
    triggered(topic);
    deferred(topic);
}

fn triggered(topic: &mut Topic<'_>) {
    let msg = needs(Caps::MSG | Caps::TRIGGER).ordered();
    topic.pair(
        "threshold",
        "Triggered sends wait for their thresholds, and start in the order of those.",
        msg,
        |side| {
            let counter = counter(side);
            let posted = [3, 2].map(|value| side.send(side.filled(64, value as usize)).after(&counter, value).post());
            counter.add(1).must();
            side.stays_quiet();
            side.send(side.filled(64, 1)).run();
            counter.add(2).must();
            side.all_done(posted);
        },
        |side| (1..=3).for_each(|seed| receives(side, seed)),
    );
    topic.pair(
        "reached",
        "An operation whose threshold has been reached starts at once.",
        msg,
        |side| {
            let counter = counter(side);
            counter.set(5).must();
            side.send(side.filled(64, 1)).after(&counter, 5).run();
        },
        |side| receives(side, 1),
    );
    topic.pair(
        "relay",
        "A receive triggers a send of its buffer, which is read only then.",
        msg.counting(BindFlags::RECV),
        |side| {
            let room = side.empty(64);
            let posted = [side.receive(room).post(), side.send(room).after(side.counter(), 1).post()];
            side.meet();
            side.all_done(posted);
        },
        |side| _ = (side.meet(), side.send(side.filled(64, 7)).run(), receives(side, 7)),
    );
    topic.pair(
        "one_sided",
        "Writes, atomic operations and reads can be chained by triggers.",
        needs(Caps::RMA | Caps::ATOMIC | Caps::TRIGGER).counting(BindFlags::WRITE),
        |side| {
            let (remote, room, counter) = (side.remote(), side.empty(8), side.counter());
            side.all_done([
                side.read(room, remote).after(counter, 2).post(),
                side.atomic(Datatype::UINT64, AtomicOp::SUM, side.holding(&2u64.to_ne_bytes()), remote)
                    .delivered()
                    .after(counter, 1)
                    .post(),
                side.write(side.holding(&40u64.to_ne_bytes()), remote).delivered().post(),
            ]);
            assert_eq!(room.word(), 42);
        },
        |side| _ = side.share(side.empty(8), BOTH),
    );
    topic.group = Group::Promise;
    topic.solo("cancel", "A triggered operation can be cancelled while it waits.", msg, |side| {
        let counter = counter(side);
        let posted = side.send(side.empty(8)).peer(side.own_addr()).after(&counter, 1).post();
        side.endpoint.cancel(posted).must();
        assert_eq!(side.failed(posted).error.kind(), ErrorKind::Canceled);
        counter.add(1).must();
        side.stays_quiet();
    });
    topic.pair(
        "unattended",
        "Under automatic progress, a peer's write triggers an answer with no call at the target.",
        needs(Caps::MSG | Caps::RMA | Caps::RMA_EVENT | Caps::TRIGGER)
            .counting(BindFlags::REMOTE_WRITE)
            .hints(|hints| hints.domain.data_progress = fabric_core::Progress::AUTO),
        |side| _ = (side.write(side.filled(64, 9), side.remote()).run(), receives(side, 9), side.meet()),
        |side| {
            let memory = side.empty(64);
            let posted = side.send(memory).after(side.counter(), 1).post();
            side.share(memory, Access::REMOTE_WRITE);
            side.meet_without_progress();
            side.done(posted);
        },
    );
    topic.group = Group::Core;
    topic.solo(
        "needs_capability",
        "FI_TRIGGER is refused on an endpoint without that capability.",
        needs(Caps::MSG),
        |side| {
            let counter = counter(side);
            assert_eq!(
                side.send(side.empty(8)).peer(side.own_addr()).after(&counter, 1).refused().kind(),
                ErrorKind::BadFlags
            );
        },
    );
}

fn deferred(topic: &mut Topic<'_>) {
    let msg = needs(Caps::MSG | Caps::TRIGGER);
    topic.group = Group::Manual;
    topic.pair(
        "deferred",
        "Deferred work is counted on its completion counter, and reported only with FI_COMPLETION.",
        msg.ordered().selective(),
        |side| {
            let [start, done] = [(); 2].map(|()| counter(side));
            optional("deferred work", side.send(side.filled(64, 1)).deferred(&start, 1, Some(&done)).try_post());
            let reported =
                side.send(side.filled(64, 2)).flags(OpFlags::COMPLETION).deferred(&done, 1, Some(&done)).post();
            side.stays_quiet();
            assert_eq!(done.read(), 0);
            start.add(1).must();
            side.done(reported);
            side.until("the counter", || (done.read() == 2).then_some(()));
        },
        |side| {
            for seed in [1, 2] {
                let room = side.empty(64);
                side.receive(room).flags(OpFlags::COMPLETION).run();
                room.holds_pattern(seed);
            }
        },
    );
    topic.pair(
        "deferred_read",
        "A read can be deferred.",
        needs(Caps::RMA | Caps::TRIGGER),
        |side| {
            let (start, room) = (counter(side), side.empty(9000));
            let read = side.read(room, side.remote()).flags(OpFlags::COMPLETION).deferred(&start, 1, None);
            let posted = optional("deferred work", read.try_post());
            start.add(1).must();
            side.done(posted);
            room.holds_pattern(3);
        },
        serve(9000, 3),
    );
    topic.group = Group::Promise;
    topic.solo("counter_closes", "Deferred work outlives the handle to its completion counter.", msg, |side| {
        let (start, room) = (counter(side), side.empty(64));
        let done = side.domain.open_counter(&CounterAttr { wait: WaitObject::UNSPEC, ..CounterAttr::default() }).must();
        let posted = side.receive(room).flags(OpFlags::COMPLETION).deferred(&start, 0, Some(&done)).post();
        drop(done);
        side.all_done([side.send(side.filled(64, 1)).peer(side.own_addr()).post(), posted]);
    });
    topic.group = Group::Manual;
    topic.solo("counter_work", "Deferred work sets counters and adds to them.", msg, |side| {
        let [start, changed] = [(); 2].map(|()| counter(side));
        for (value, change) in [(1, CounterChange::Set(40)), (2, CounterChange::Add(2))] {
            let threshold = Threshold { counter: &start, value };
            optional("deferred work", side.domain.defer_change(&changed, change, threshold, Context(value as usize)));
        }
        for expected in [40, 42] {
            start.add(1).must();
            side.until("the counter", || (changed.read() == expected).then_some(()));
        }
    });
    topic.solo("cancel_work", "Work that is cancelled or flushed never starts.", msg, |side| {
        let [start, other, changed] = [(); 3].map(|()| counter(side));
        for (id, counter) in [(1, &start), (2, &start), (4, &other)] {
            let (change, threshold) = (CounterChange::Add(id as u64), Threshold { counter, value: 1 });
            optional("deferred work", side.domain.defer_change(&changed, change, threshold, Context(id)));
        }
        optional("FI_CANCEL_WORK", side.domain.cancel_work(Context(1)));
        assert_eq!(refusal(side.domain.cancel_work(Context(1))).kind(), ErrorKind::NotFound);
        side.domain.flush_work(Some(&other)).must();
        [start.add(1), other.add(1)].into_iter().for_each(Must::must);
        side.linger();
        assert_eq!(changed.read(), 2);
    });
}
