//! Sleeping, and the cost of not sleeping.

use std::thread;
use std::time::Duration;

use fabric_core::{Address, Fault, IoVec};
use fabric_engine::Transport;
use fabric_engine::transport::{PeerId, Sink, Token};
use test_support::heap::Counting;

use crate::support::process::alone;
use crate::support::seccomp;
use crate::{PEER, caller, node, pair};

#[test]
fn a_sleeper_is_woken_by_a_first_frame_and_by_later_ones_and_by_nothing_else() {
    let mut receiver = node();
    receiver.fall_asleep();
    let (mut sender, _) = caller(receiver.address());
    for number in 1..=50 {
        sender.send(PEER, b"", b"");
        assert!(receiver.is_readable());
        receiver.poll();
        assert_eq!(receiver.log.frames.len(), number);
        assert!(receiver.transport.arm());
        (0..100).for_each(|_| sender.poll());
        assert!(!receiver.is_readable());
    }
}

#[test]
fn it_will_not_sleep_with_a_frame_waiting() {
    let [mut sender, mut receiver] = pair();
    receiver.poll();
    sender.send(PEER, b"", b"");
    assert!(!receiver.transport.arm());
}

#[test]
fn one_poll_after_a_sleep_reaches_every_peer() {
    let mut receiver = node();
    let mut senders: Vec<_> = (0..40).map(|_| caller(receiver.address()).0).collect();
    for (number, sender) in senders.iter_mut().enumerate() {
        receiver.fall_asleep();
        sender.send(PEER, b"", b"");
        receiver.poll();
        assert_eq!(receiver.log.frames.len(), number + 1);
    }
}

#[test]
fn no_wake_up_is_lost_between_polling_and_sleeping() {
    let play = |mut node: crate::Node, serves: bool| {
        for round in 0..20_000 {
            if serves {
                node.send(PEER, b"", b"");
            }
            // Long stretches of polling excuse the peer from its fences.
            if round % 2000 < 1000 {
                node.spin_until(|node| !node.log.frames.is_empty());
            }
            node.receive();
            if !serves {
                node.send(PEER, b"", b"");
            }
        }
        node.log.frames.len()
    };
    let [first, second] = pair();
    let other = thread::spawn(move || play(second, false));
    assert_eq!((play(first, true), other.join().unwrap()), (0, 0));
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Counts frames, and expects nothing else.
struct Tally(usize);

// SAFETY: it gives no landing but its own memory.
unsafe impl Sink for Tally {
    fn deliver(&mut self, _: PeerId, _: &[u8], _: &[u8]) {
        self.0 += 1;
    }
    fn identify(&mut self, _: &Address) -> PeerId {
        unreachable!()
    }
    fn begin(&mut self, _: PeerId, _: &[u8], _: usize) {
        unreachable!()
    }
    fn absorb(&mut self, _: PeerId, _: &[u8]) {
        unreachable!()
    }
    fn landing(&mut self, _: PeerId) -> IoVec {
        unreachable!()
    }
    fn landed(&mut self, _: PeerId, _: usize) {
        unreachable!()
    }
    fn released(&mut self, _: Token) {
        unreachable!()
    }
    fn pulled(&mut self, _: Token, _: bool) {
        unreachable!()
    }
    fn connected(&mut self, _: PeerId) {
        unreachable!()
    }
    fn failed(&mut self, _: PeerId, _: Fault) {
        unreachable!()
    }
}

#[test]
fn steady_small_messages_take_no_allocation_and_no_system_call() {
    alone(|| {
        let [mut sender, mut receiver] = pair();
        receiver.fall_asleep();
        receiver.poll();
        let mut tally = Tally(0);
        // Once in each tick of the kernel's clock a poll looks at the sockets, and may free a ring.
        #[cfg(target_arch = "x86_64")]
        let epoll_wait = libc::SYS_epoll_wait;
        #[cfg(not(target_arch = "x86_64"))]
        let epoll_wait = libc::SYS_epoll_pwait;
        let rare = [epoll_wait, libc::SYS_epoll_pwait, libc::SYS_clock_gettime, libc::SYS_madvise];
        seccomp::allow_only(&[&rare[..], &[libc::SYS_write, libc::SYS_exit_group]].concat());
        let (allocations, start) = (Counting::allocations_here(), std::time::Instant::now());
        let mut looks = 0;
        for _ in 0..100_000 {
            sender.try_send(PEER, &[0; 24], &[0; 8]).unwrap();
            sender.transport.flush();
            looks += u32::from(receiver.transport.poll_and_tell(&mut tally));
        }
        let at_most_one_a_tick = Duration::from_millis(1) * looks.saturating_sub(2) <= start.elapsed();
        assert_eq!((tally.0, Counting::allocations_here(), at_most_one_a_tick), (100_000, allocations, true));
        crate::support::process::say("finished");
        // SAFETY: it takes no pointer. An orderly end would trip the filter.
        unsafe { libc::_exit(0) }
    });
}
