//! Reading a completion queue, and sleeping on it.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use fabric_core::sync::{Deadline, wait_readable};
use fabric_core::{Caps, Completion, Entries, ErrorKind, OpFlags, Progress, Result, WaitObject};

use super::rma::BOTH;
use crate::case::{Topic, needs};
use crate::rig::{Must, Side, refusal};

pub(super) fn read_blocking(side: &Side, timeout: Option<Duration>) -> Result<Completion> {
    let mut room = [Completion::default()];
    side.queue.read_blocking(&mut Entries::new(&mut room), timeout).map(|()| room[0])
}

/// A blocking read may end early with nothing, but not the whole time.
#[track_caller]
pub(super) fn next_blocking(side: &Side) -> Completion {
    let deadline = Deadline::after(Some(side.target.patience));
    loop {
        match read_blocking(side, deadline.remaining()) {
            Err(error) if error.kind() == ErrorKind::Again => {
                assert!(!deadline.has_passed(), "a blocking read was never woken")
            }
            other => return other.must(),
        }
    }
}

fn is_readable(side: &Side, within: Duration) -> bool {
    // SAFETY: the descriptor lasts as long as the queue.
    wait_readable(unsafe { BorrowedFd::borrow_raw(side.queue.descriptor().must()) }, Deadline::after(Some(within)))
}

/// Waits for an operation as fi_poll(3) has it: sleeping only after `fi_trywait` has agreed.
#[track_caller]
fn sleep_until_done(side: &Side, context: fabric_core::Context) {
    let finished = || {
        let entry = side.take(context);
        if entry.is_none() && side.queue.try_wait().is_ok() {
            assert!(is_readable(side, side.target.patience), "the descriptor never became readable");
        }
        entry
    };
    side.until("a completion", finished).unwrap();
}

pub(super) fn add(topic: &mut Topic<'_>) {
    reading(topic);
    blocking(topic);
    descriptors(topic);
}

fn reading(topic: &mut Topic<'_>) {
    let msg = needs(Caps::MSG);
    let read = |side: &Side, count: usize| {
        let mut room = vec![Completion::default(); count];
        let mut entries = Entries::new(&mut room);
        side.queue.read(&mut entries).map(|()| entries.len())
    };
    topic.solo("empty", "Reading an empty queue, or its errors, gives FI_EAGAIN.", msg, move |side| {
        assert_eq!([refusal(read(side, 1)).kind(), refusal(side.queue.read_failure()).kind()], [ErrorKind::Again; 2]);
    });
    topic.solo("failure_first", "A failure makes reads give FI_EAVAIL until it has been read.", msg, move |side| {
        let receiving = side.receive(side.empty(8)).post();
        side.endpoint.cancel(receiving).must();
        while refusal(read(side, 1)).kind() == ErrorKind::Again {}
        assert_eq!(refusal(read(side, 4)).kind(), ErrorKind::FailureAvailable);
        assert_eq!(side.queue.read_failure().must().completion.context, receiving);
    });
    topic.solo(
        "selective_failure",
        "A failure is reported even where success would not be.",
        msg.selective(),
        |side| {
            let receiving = side.receive(side.empty(8)).post();
            side.endpoint.cancel(receiving).must();
            assert_eq!(side.failed(receiving).error.kind(), ErrorKind::Canceled);
        },
    );
    topic.pair(
        "count_zero",
        "A read of no entries moves the endpoint along, and takes none.",
        msg,
        |side| _ = (side.meet(), side.send(side.filled(side.large(), 1)).run()),
        move |side| {
            let room = side.empty(side.large());
            let (receiving, whole) = (side.receive(room).post(), crate::rig::pattern(side.large(), 1));
            side.meet_without_progress();
            while room.bytes() != whole {
                assert_eq!(read(side, 0).unwrap_or(0), 0);
            }
            side.done(receiving);
        },
    );
    topic.page = "fi_domain(3)";
    topic.pair(
        "automatic_progress",
        "With automatic progress, a target serves its peers while it makes no call.",
        needs(Caps::MSG | Caps::RMA).hints(|hints| hints.domain.data_progress = Progress::AUTO),
        |side| {
            let (remote, room) = (side.remote(), side.empty(300_000));
            side.read(room, remote).run();
            room.holds_pattern(1);
            side.send(side.filled(side.large(), 2)).flags(OpFlags::TRANSMIT_COMPLETE).run();
            side.meet();
        },
        |side| {
            let receiving = side.receive(side.empty(side.large())).post();
            side.share(side.filled(300_000, 1), BOTH);
            side.meet_without_progress();
            side.done(receiving);
        },
    );
    topic.page = "fi_cq(3)";
}

fn blocking(topic: &mut Topic<'_>) {
    let waitable = needs(Caps::MSG).wait(WaitObject::UNSPEC);
    topic.solo("timeout", "A blocking read of an empty queue gives FI_EAGAIN after its timeout.", waitable, |side| {
        let began = Instant::now();
        assert_eq!(refusal(read_blocking(side, Some(Duration::from_millis(50)))).kind(), ErrorKind::Again);
        assert!(began.elapsed() >= Duration::from_millis(45), "it returned after {:?}", began.elapsed());
    });
    for (name, len) in [("woken_small", 8), ("woken_large", 4 << 20)] {
        topic.both(name, &format!("Blocking reads alone carry a message of {len} bytes."), waitable, move |side| {
            let memory = if side.is_initiator { side.filled(len, 1) } else { side.empty(len) };
            if side.is_initiator {
                std::thread::sleep(Duration::from_millis(20));
            }
            let context = if side.is_initiator { side.send(memory) } else { side.receive(memory) }.post();
            if side.take(context).is_none() {
                assert_eq!(next_blocking(side).context, context);
            }
            memory.holds_pattern(1);
        });
    }
    topic.solo(
        "signal",
        "fi_cq_signal ends a blocking read with FI_EAGAIN.",
        waitable.hints(super::threads::safe),
        |side| {
            std::thread::scope(|scope| {
                let sleeper = scope.spawn(|| refusal(read_blocking(side, None)).kind());
                while !sleeper.is_finished() {
                    std::thread::sleep(Duration::from_millis(10));
                    side.queue.signal().must();
                }
                assert_eq!(sleeper.join().ok(), Some(ErrorKind::Again));
            });
        },
    );
}

fn descriptors(topic: &mut Topic<'_>) {
    topic.page = "fi_poll(3)";
    let with_descriptor = needs(Caps::MSG).wait(WaitObject::FD);
    topic.both(
        "descriptor",
        "After fi_trywait, the descriptor wakes a sleeper for every completion.",
        with_descriptor,
        |side| {
            for (round, len) in [8, 4 << 20, 70_000].into_iter().chain([1; 300]).enumerate() {
                let sends = side.is_initiator == (round % 2 == 0);
                let memory = if sends { side.filled(len, round) } else { side.empty(len) };
                sleep_until_done(side, if sends { side.send(memory) } else { side.receive(memory) }.post());
                memory.holds_pattern(round);
            }
        },
    );
    topic.solo("trywait_busy", "fi_trywait gives FI_EAGAIN while the queue has an entry.", with_descriptor, |side| {
        let receiving = side.receive(side.empty(8)).post();
        side.endpoint.cancel(receiving).must();
        while refusal(side.queue.read(&mut Entries::new(&mut [Completion::default()]))).kind() == ErrorKind::Again {}
        assert_eq!(refusal(side.queue.try_wait()).kind(), ErrorKind::Again);
        side.failed(receiving);
    });
    topic.both("descriptor_quiet", "The descriptor of an idle queue is not readable.", with_descriptor, |side| {
        side.all_done([side.receive(side.empty(8)).post(), side.send(side.filled(8, 0)).post()]);
        side.until("a quiet descriptor", || {
            (side.queue.try_wait().is_ok() && !is_readable(side, Duration::from_millis(30))).then_some(())
        });
    });
}
