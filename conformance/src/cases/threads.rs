use std::time::Duration;

use fabric_core::{BindFlags, Caps, ErrorKind, Info, Threading, WaitObject};

use super::waiting::next_blocking;
use crate::case::{Topic, needs};
use crate::rig::{Must, Side, refusal};

pub(super) fn safe(hints: &mut Info) {
    hints.domain.threading = Threading::SAFE;
}

fn on_threads(count: usize, work: impl Fn(usize) + Sync) {
    std::thread::scope(|scope| {
        (0..count).for_each(|index| {
            _ = scope.spawn({
                let work = &work;
                move || work(index)
            })
        })
    });
}

/// Trades checked messages of changing sizes under one tag.
fn trade(side: &Side, tag: usize, rounds: usize) {
    for round in 0..rounds {
        let len = [8, 3000, 150_000][round % 7 % 3];
        let (room, seed) = (side.empty(len), tag * 1000 + round);
        side.all_done([
            side.receive(room).tag(tag as u64).post(),
            side.send(side.filled(len, seed)).tag(tag as u64).post(),
        ]);
        room.holds_pattern(seed);
    }
}

pub(super) fn add(topic: &mut Topic<'_>) {
    let tagged = needs(Caps::TAGGED).ordered().hints(safe);
    topic.both("one_endpoint", "Under FI_THREAD_SAFE, threads can share an endpoint and its queue.", tagged, |side| {
        on_threads(4, |thread| trade(side, thread, 60));
    });
    topic.solo(
        "own_endpoints",
        "Under FI_THREAD_SAFE, threads can open and use endpoints of one domain.",
        tagged,
        |side| {
            on_threads(4, |thread| {
                let mut own = side.sibling();
                own.peer = own.own_addr();
                trade(&own, thread, 30);
            });
        },
    );
    let serialized = tagged.hints(|hints| hints.domain.threading = Threading::DOMAIN);
    topic.both("in_turns", "Under FI_THREAD_DOMAIN, threads can take turns with an endpoint.", serialized, |side| {
        (0..6).for_each(|turn| on_threads(1, |_| trade(side, turn, 20)));
    });
    topic.solo(
        "wakes_reader",
        "One thread's completion wakes another that is blocked on the queue.",
        tagged.wait(WaitObject::UNSPEC),
        |side| {
            let receiving = side.receive(side.empty(8)).tag(1).post();
            on_threads(2, |thread| match thread {
                0 => {
                    std::thread::sleep(Duration::from_millis(20));
                    side.endpoint.cancel(receiving).must();
                }
                _ => while refusal(super::waiting::read_blocking(side, None)).kind() != ErrorKind::FailureAvailable {},
            });
            side.failed(receiving);
        },
    );
    topic.pair(
        "many_readers",
        "Several threads can block on one queue, and each gets a completion.",
        tagged.wait(WaitObject::UNSPEC),
        |side| {
            _ = (
                side.meet(),
                side.linger(),
                side.all_done((0..4).map(|tag| side.send(side.filled(8, 0)).tag(tag).post())),
            )
        },
        |side| {
            (0..4).for_each(|tag| _ = side.receive(side.empty(8)).tag(tag).post());
            side.meet_without_progress();
            on_threads(4, |_| assert_eq!(next_blocking(side).len, 8));
        },
    );
    topic.page = "fi_cntr(3)";
    let counted = tagged.counting(BindFlags::RECV).wait(WaitObject::UNSPEC);
    topic.solo(
        "thresholds",
        "Threads that wait for different values of a counter each wake at theirs.",
        counted,
        |side| {
            on_threads(4, |thread| match thread {
                0 => (0..30)
                    .for_each(|_| _ = (std::thread::sleep(Duration::from_millis(1)), side.counter().add(1).must())),
                _ => side.counter().wait(10 * thread as u64, Some(side.target.patience)).must(),
            });
        },
    );
    topic.solo("counter_error", "A change in a counter's errors ends a wait for it.", counted, |side| {
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| refusal(side.counter().wait(1, None)).kind());
            while !waiter.is_finished() {
                std::thread::sleep(Duration::from_millis(10));
                side.counter().add_errors(1).must();
            }
            assert_eq!(waiter.join().ok(), Some(ErrorKind::FailureAvailable));
        });
    });
}
