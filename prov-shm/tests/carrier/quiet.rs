//! Sleeping, and the cost of not sleeping.

use std::thread;

use fabric_core::IoVec;
use fabric_engine::Carrier;
use fabric_engine::carrier::{ConnectionId, DeviceOutcome, End, Sink, SocketPair, Token};
use test_support::heap::Counting;

use crate::support::process::alone;
use crate::support::seccomp;
use crate::{FIRST, caller, node, pair};

#[test]
fn a_sleeper_is_woken_by_a_first_frame_and_by_later_ones_and_by_nothing_else() {
    let mut receiver = node();
    receiver.fall_asleep();
    let (mut sender, _) = caller(receiver.address());
    for number in 1..=50 {
        sender.send(FIRST, b"", b"");
        assert!(receiver.is_readable());
        receiver.poll();
        assert_eq!(receiver.log.frames.len(), number);
        assert!(receiver.carrier.arm());
        (0..100).for_each(|_| sender.poll());
        assert!(!receiver.is_readable());
    }
}

#[test]
fn it_will_not_sleep_with_a_frame_waiting() {
    let [mut sender, mut receiver] = pair();
    receiver.poll();
    sender.send(FIRST, b"", b"");
    assert!(!receiver.carrier.arm());
}

#[test]
fn one_poll_after_a_sleep_reaches_every_peer() {
    let mut receiver = node();
    let mut senders: Vec<_> = (0..40).map(|_| caller(receiver.address()).0).collect();
    for (number, sender) in senders.iter_mut().enumerate() {
        receiver.fall_asleep();
        sender.send(FIRST, b"", b"");
        receiver.poll();
        assert_eq!(receiver.log.frames.len(), number + 1);
    }
}

#[test]
fn no_wake_up_is_lost_between_polling_and_sleeping() {
    let play = |mut node: crate::Node, serves: bool| {
        for round in 0..20_000 {
            if serves {
                node.send(FIRST, b"", b"");
            }
            // Long stretches of polling excuse the peer from its fences.
            if round % 2000 < 1000 {
                node.spin_until(|node| !node.log.frames.is_empty());
            }
            node.receive();
            if !serves {
                node.send(FIRST, b"", b"");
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
    fn deliver(&mut self, _: ConnectionId, _: &[u8], _: &[u8]) {
        self.0 += 1;
    }
    fn accepted(&mut self, _: ConnectionId, _: Option<SocketPair>) {
        unreachable!()
    }
    fn begin(&mut self, _: ConnectionId, _: &[u8], _: usize) {
        unreachable!()
    }
    fn absorb(&mut self, _: ConnectionId, _: &[u8]) {
        unreachable!()
    }
    fn landing(&mut self, _: ConnectionId) -> IoVec {
        unreachable!()
    }
    fn landed(&mut self, _: ConnectionId, _: usize) {
        unreachable!()
    }
    fn released(&mut self, _: ConnectionId, _: Token) {
        unreachable!()
    }
    fn pulled(&mut self, _: Token, _: bool) {
        unreachable!()
    }
    fn opened(&mut self, _: ConnectionId) {
        unreachable!()
    }
    fn transacted(&mut self, _: Token, _: DeviceOutcome) {
        unreachable!()
    }
    fn ended(&mut self, _: ConnectionId, _: Box<End>) {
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
        let allocations = Counting::allocations_here();
        for _ in 0..100_000 {
            sender.try_send(FIRST, &[0; 24], &[0; 8]).unwrap();
            sender.carrier.flush();
            receiver.carrier.poll(&mut tally);
        }
        assert_eq!((tally.0, Counting::allocations_here()), (100_000, allocations));
        crate::support::process::say("finished");
        // SAFETY: it takes no pointer. An orderly end would trip the filter.
        unsafe { libc::_exit(0) }
    });
}

#[test]
fn falling_asleep_after_long_polling_interrupts_no_other_process() {
    alone(|| {
        seccomp::forbid(&[libc::SYS_membarrier]);
        let [mut sender, mut receiver] = pair();
        // Each poll sees a new tick, and so the sender is excused from its fences.
        for _ in 0..3 {
            std::thread::sleep(std::time::Duration::from_millis(11));
            receiver.poll();
        }
        receiver.fall_asleep();
        sender.send(FIRST, b"", b"");
        assert!(receiver.is_readable());
    });
}

#[test]
fn a_busy_poll_looks_at_the_sockets_only_once_in_a_tick() {
    let [mut sender, mut receiver] = pair();
    let (start, mut looks) = (std::time::Instant::now(), 0);
    for _ in 0..200 {
        // A caller that hangs up at once keeps the descriptor readable until the next look.
        drop(crate::mock::dial(&receiver.address()));
        for _ in 0..20 {
            sender.send(FIRST, b"", b"");
            receiver.poll();
        }
        looks += u128::from(!receiver.is_readable());
    }
    assert!(looks <= start.elapsed().as_millis() + 2, "{looks} in {:?}", start.elapsed());
}

#[test]
fn a_quiet_connection_takes_under_700_bytes_of_heap() {
    const CONNECTIONS: usize = 200;
    alone(|| {
        let (mut dialler, mut acceptor) = (node(), node());
        acceptor.log.accepted.reserve(CONNECTIONS);
        dialler.log.opened.reserve(CONNECTIONS);
        let before = Counting::held_here().bytes;
        for count in 1..=CONNECTIONS {
            dialler.dial(&acceptor.address());
            dialler.poll();
            acceptor.until(|node| node.log.accepted.len() == count);
        }
        let each = (Counting::held_here().bytes - before) as usize / (2 * CONNECTIONS);
        println!("{each} bytes");
        assert!(each < 700, "{each} bytes");
    });
}
