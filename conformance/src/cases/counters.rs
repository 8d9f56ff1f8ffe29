use std::time::Duration;

use fabric_core::{Access, BindFlags as Bind, Caps, CounterAttr, CounterEvents, ErrorKind, MrMode, WaitObject};

use super::rma::{BOTH, serve};
use crate::case::{Needs, Topic, needs};
use crate::rig::{Must, Side, refusal};
use crate::worker::skip;

#[track_caller]
fn reaches(side: &Side, value: u64) {
    side.until("the counter", || (side.counter().read() >= value).then_some(()));
    side.linger();
    assert_eq!((side.counter().read(), side.counter().read_errors()), (value, 0), "the counter and its errors");
}

fn send_three(side: &Side) {
    side.all_done([8, 5000, side.large()].map(|len| side.send(side.filled(len, 0)).post()));
}

fn receive_three(side: &Side) {
    side.all_done([(); 3].map(|()| side.receive(side.empty(side.large())).post()));
}

fn write_twice_and_read(side: &Side) {
    let remote = side.remote();
    side.all_done([8, 100_000].map(|len| side.write(side.filled(len, 1), remote).delivered().post()));
    side.read(side.empty(100_000), remote).run();
}

pub(super) fn add(topic: &mut Topic<'_>) {
    counting(topic);
    waiting(topic);
}

fn counting(topic: &mut Topic<'_>) {
    let (msg, rma) = (needs(Caps::MSG), needs(Caps::RMA));
    topic.solo(
        "values",
        "A counter starts at zero, and its two values are set and added to separately.",
        msg.counting(Bind::RECV),
        |side| {
            let counter = side.counter();
            assert_eq!((counter.read(), counter.read_errors()), (0, 0));
            [counter.set(40), counter.add(2), counter.set_errors(5), counter.add_errors(1)]
                .into_iter()
                .for_each(Must::must);
            assert_eq!((counter.read(), counter.read_errors()), (42, 6));
        },
    );
    let rule = "A counter bound with FI_SEND counts sends and not receives.";
    topic.pair(
        "sends",
        rule,
        msg.counting(Bind::TRANSMIT),
        |side| _ = (send_three(side), reaches(side, 3)),
        |side| _ = (receive_three(side), reaches(side, 0)),
    );
    let rule = "A counter bound with FI_RECV counts receives and not sends.";
    topic.pair(
        "receives",
        rule,
        msg.counting(Bind::RECV),
        |side| _ = (send_three(side), reaches(side, 0)),
        |side| _ = (receive_three(side), reaches(side, 3)),
    );
    let rule = "A counter bound with FI_WRITE counts writes and not reads.";
    topic.pair(
        "writes",
        rule,
        rma.counting(Bind::WRITE),
        |side| _ = (write_twice_and_read(side), reaches(side, 2)),
        serve(100_000, 0),
    );
    let rule = "A counter bound with FI_READ counts reads and not writes.";
    topic.pair(
        "reads",
        rule,
        rma.counting(Bind::READ),
        |side| _ = (write_twice_and_read(side), reaches(side, 1)),
        serve(100_000, 0),
    );
    for (name, bind, count) in [("remote_writes", Bind::REMOTE_WRITE, 2), ("remote_reads", Bind::REMOTE_READ, 1)] {
        let rule = format!("With FI_RMA_EVENT, a counter bound with {bind} counts those accesses at the target.");
        let target = move |side: &Side| _ = (side.share(side.empty(100_000), BOTH), reaches(side, count));
        topic.pair(name, &rule, rma.and(Caps::RMA_EVENT).counting(bind), write_twice_and_read, target);
    }
    topic.pair(
        "injects",
        "An inject is counted although it gives no completion.",
        msg.counting(Bind::TRANSMIT),
        |side| _ = ([(); 3].map(|()| side.send(side.filled(4, 0)).inject()), reaches(side, 3)),
        receive_three,
    );
    topic.pair(
        "suppressed",
        "Operations are counted when selective completion keeps them out of the queue.",
        msg.selective().counting(Bind::TRANSMIT | Bind::RECV),
        |side| _ = (side.send(side.filled(9000, 1)).post(), reaches(side, 1)),
        |side| {
            let room = side.empty(9000);
            side.receive(room).post();
            reaches(side, 1);
            room.holds_pattern(1);
        },
    );
    topic.pair(
        "errors",
        "A failed operation counts as an error and not as a success.",
        msg.counting(Bind::RECV),
        |side| _ = side.entry(side.send(side.filled(100, 0)).post()),
        |side| {
            side.receive(side.empty(10)).fail();
            side.until("the error count", || (side.counter().read_errors() == 1).then_some(()));
            assert_eq!(side.counter().read(), 0);
        },
    );
    let bytes = Needs { counter_events: CounterEvents::BYTES, ..msg.counting(Bind::RECV) };
    let rule = "A counter of FI_CNTR_EVENTS_BYTES counts the bytes received.";
    topic.pair("bytes", rule, bytes, send_three, |side| {
        _ = (receive_three(side), reaches(side, 5008 + side.large() as u64))
    });

    topic.page = "fi_mr(3)";
    topic.pair(
        "region",
        "A counter bound to a region counts the writes to it.",
        rma.and(Caps::RMA_EVENT),
        write_twice_and_read,
        |side| {
            if side.info.domain.mr_mode.contains(MrMode::ENDPOINT) {
                skip("the region is enabled before a counter can be bound");
            }
            let counter = side.domain.open_counter(&CounterAttr::default()).must();
            let region = side.register(&[side.empty(100_000)], Access::REMOTE_READ | Access::REMOTE_WRITE).must();
            if let Err(error) = region.bind_counter(&counter, Bind::REMOTE_WRITE) {
                assert_eq!(error.kind(), ErrorKind::NotImplemented, "{error}");
                skip("not offered: counters on regions");
            }
            side.publish(&region, 100_000);
            side.keep(region);
            side.until("the counter", || (counter.read() == 2).then_some(()));
        },
    );
    topic.page = "fi_cntr(3)";
}

fn waiting(topic: &mut Topic<'_>) {
    let waitable = needs(Caps::MSG).counting(Bind::RECV).wait(WaitObject::UNSPEC);
    topic.solo("wait_reached", "A wait for a value that has been reached returns at once.", waitable, |side| {
        side.counter().set(3).must();
        side.counter().wait(3, None).must();
    });
    topic.solo("wait_timeout", "A wait that times out gives FI_ETIMEDOUT.", waitable, |side| {
        assert_eq!(refusal(side.counter().wait(1, Some(Duration::from_millis(20)))).kind(), ErrorKind::TimedOut);
    });
    topic.group = crate::Group::Promise;
    let rule = "A counter without a wait object can be waited for all the same.";
    topic.pair("wait_polling", rule, waitable.wait(WaitObject::NONE), send_three, |side| {
        let posted = [(); 3].map(|()| side.receive(side.empty(side.large())).post());
        side.counter().wait(3, None).must();
        assert_eq!(refusal(side.counter().wait(4, Some(Duration::ZERO))).kind(), ErrorKind::TimedOut);
        side.all_done(posted);
    });
    topic.group = crate::Group::Manual;
    topic.pair(
        "wait_progress",
        "A wait moves the endpoint along, and ends at the threshold.",
        waitable,
        |side| _ = (side.linger(), send_three(side)),
        |side| {
            let posted = [(); 3].map(|()| side.receive(side.empty(side.large())).post());
            side.counter().wait(3, Some(side.target.patience)).must();
            side.all_done(posted);
        },
    );
}
