//! Counters and blocking calls, both where the library is thread-safe and where waits go in turns.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fabric_core::sync::{Deadline, wait_readable};
use fabric_core::*;

use crate::rig::{Node, Op, Pair, Target, Wants, op, pattern};

const BRIEF: Option<Duration> = Some(Duration::from_millis(15));

fn pairs(target: &Target, wait: WaitObject, counted: BindFlags) -> [Pair; 2] {
    [Threading::SAFE, Threading::DOMAIN]
        .map(|threading| target.pair_with(Wants { caps: Caps::TAGGED, threading, wait, counted, selective: false }))
}

/// Runs `wait` here, while another thread has `a` send one message to `b`.
fn while_a_sends<R>(Pair { a, b }: &Pair, wait: impl FnOnce() -> R) -> R {
    a.fill(0, &pattern(1, 24));
    b.receive(&Op { tag: Some(1), ..op(0..24, 1) }).unwrap();
    let done = AtomicBool::new(false);
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut sent = false;
            while !done.load(Ordering::Relaxed) {
                sent = sent || a.send(&Op { tag: Some(1), ..op(0..24, 2) }).is_ok();
                a.poll();
                std::thread::yield_now();
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(wait));
        done.store(true, Ordering::Relaxed);
        outcome
    });
    let outcome = outcome.unwrap();
    assert_eq!(b.bytes(0..24), pattern(1, 24));
    outcome
}

fn read_blocking(node: &Node, timeout: Option<Duration>) -> Result<Context, ErrorKind> {
    let mut room = [Completion::default()];
    node.queue.read_blocking(&mut Entries::new(&mut room), timeout).map_err(|error| error.kind())?;
    Ok(room[0].context)
}

pub fn a_message_ends_a_wait(target: &Target) {
    for pair in &pairs(target, WaitObject::UNSPEC, BindFlags::empty()) {
        assert_eq!(while_a_sends(pair, || read_blocking(&pair.b, None)), Ok(Context(1)));
    }
    for pair @ Pair { a, b } in &pairs(target, WaitObject::UNSPEC, BindFlags::TRANSMIT | BindFlags::RECV) {
        let counter = b.counter.as_ref().unwrap();
        while_a_sends(pair, || counter.wait(1, None)).unwrap();
        pair.completion(a, 2);
        assert_eq!((a.counter.as_ref().unwrap().read(), counter.read(), counter.read_errors()), (1, 1, 0));

        counter.set(40).and(counter.add(2)).and(counter.set_errors(3)).and(counter.add_errors(1)).unwrap();
        assert_eq!((counter.read(), counter.read_errors()), (42, 4));
    }
}

pub fn a_timeout_or_a_signal_ends_a_read(target: &Target) {
    for Pair { b, .. } in &pairs(target, WaitObject::UNSPEC, BindFlags::empty()) {
        assert_eq!(read_blocking(b, BRIEF), Err(ErrorKind::Again));
        std::thread::scope(|scope| {
            let sleeper = scope.spawn(|| read_blocking(b, None));
            std::thread::sleep(Duration::from_millis(10));
            b.queue.signal().unwrap();
            assert_eq!(sleeper.join().unwrap(), Err(ErrorKind::Again));
        });
    }
}

pub fn a_timeout_or_a_failure_ends_a_count(target: &Target) {
    for Pair { b, .. } in &pairs(target, WaitObject::UNSPEC, BindFlags::RECV) {
        let counter = b.counter.as_ref().unwrap();
        counter.set_errors(3).unwrap();
        assert_eq!(counter.wait(43, BRIEF).unwrap_err().kind(), ErrorKind::TimedOut);
        std::thread::scope(|scope| {
            let sleeper = scope.spawn(|| counter.wait(43, None));
            // A failure that comes before the wait does not end it.
            while !sleeper.is_finished() {
                counter.add_errors(1).unwrap();
                std::thread::sleep(Duration::from_millis(5));
            }
            assert_eq!(sleeper.join().unwrap().unwrap_err().kind(), ErrorKind::FailureAvailable);
        });
    }
}

pub fn the_descriptor_wakes_a_sleeper(target: &Target) {
    for pair @ Pair { b, .. } in &pairs(target, WaitObject::FD, BindFlags::empty()) {
        // SAFETY: the descriptor lasts as long as the queue.
        let descriptor = unsafe { BorrowedFd::borrow_raw(b.queue.descriptor().unwrap()) };
        let sleep_until_reported = || loop {
            match b.queue.try_wait() {
                Ok(()) => assert!(wait_readable(descriptor, Deadline::after(None))),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Again),
            }
            b.poll();
            if let Some(report) = b.take() {
                break report.unwrap().0.context;
            }
        };
        assert_eq!(while_a_sends(pair, sleep_until_reported), Context(1));
    }
}

/// The safe API's reactor does this whenever an endpoint is dropped, and 1.17's rxm would use the freed endpoint.
#[test]
fn a_queue_can_be_used_after_its_endpoint_has_closed() {
    let Some(path) = crate::libraries::system() else { return };
    let spoil_what_is_freed = |command: &mut std::process::Command| _ = command.env("MALLOC_PERTURB_", "165");
    test_support::run_isolated_with(60, spoil_what_is_freed, || {
        let target = Target { registry: crate::libraries::registry(&path), provider: "tcp;ofi_rxm" };
        let Pair { a, .. } = target.pair_with(Wants { caps: Caps::MSG, wait: WaitObject::FD, ..Wants::default() });
        a.receive(&op(0..8, 1)).unwrap();
        a.endpoint.cancel(Context(1)).unwrap();
        let Node { region, endpoint, queue, .. } = a;
        drop((region, endpoint));
        assert_eq!(queue.try_wait().unwrap_err().kind(), ErrorKind::Again);
        assert_eq!(queue.read_failure().unwrap().error.kind(), ErrorKind::Canceled);
        queue.try_wait().unwrap();
    });
}
