//! The provider under the engine, with its background thread.

#[path = "carrier/mock.rs"]
#[allow(dead_code, reason = "only strangers are played here")]
mod mock;
mod support;

use std::time::Duration;

use fabric_core::sync::Deadline;
use fabric_core::*;

use support::node::PATIENCE;
use support::process::{Complaints, alone, can_run_under, kibibytes, limit_descriptors, listen, program, say};
use support::side::Side;
use support::{pattern, seccomp};

/// Waits, with no call on any endpoint.
fn eventually(mut holds: impl FnMut() -> bool) -> bool {
    let deadline = Deadline::after(Some(PATIENCE));
    while !holds() && !deadline.has_passed() {
        std::thread::sleep(Duration::from_millis(100));
    }
    holds()
}

#[test]
fn each_of_256_endpoints_that_have_all_talked_to_all_keeps_under_2_mib() {
    const RANKS: usize = 256;
    const LIMIT_KIB: usize = 2048;
    let rank = program(|_| {
        limit_descriptors(1024);
        let resident = || kibibytes("RssAnon") + kibibytes("RssShmem");
        let before = resident();
        let side = Side::open();
        say(side.address());
        let peers: Vec<_> = listen().split(' ').map(|address| side.meet(address)).collect();
        let talk = |message: &'static [u8]| {
            peers.iter().for_each(|&peer| side.start_sending(peer, message));
            peers.iter().for_each(|_| _ = side.complete().unwrap());
            peers.iter().for_each(|_| assert_eq!(side.receive(message.len()), message));
        };
        talk(&[1; 8]);
        say(resident() - before);
        listen();
        // This one takes every lane to its large ring, which is freed once the receiver has polled.
        talk(&[2; 2000]);
        let quiet = (RANKS + RANKS / 4) * 4;
        let (deadline, mut said) = (Deadline::after(Some(PATIENCE)), false);
        while !deadline.has_passed() {
            let nap = Some(Duration::from_millis(300));
            _ = side.queue.read_blocking(&mut Entries::new(&mut [Completion::default()]), nap);
            if !said && kibibytes("RssShmem") <= quiet {
                say("shrunk");
                said = true;
            }
        }
    });
    if rustix::param::page_size() != 4096 {
        return test_support::skip("the limit holds for pages of 4 KiB");
    }
    let mut ranks: Vec<_> = (0..RANKS).map(|_| rank.start("")).collect();
    let addresses: Vec<_> = ranks.iter_mut().map(|rank| rank.hear()).collect();
    ranks.iter_mut().for_each(|rank| rank.tell(addresses.join(" ")));
    let most = ranks.iter_mut().map(|rank| rank.hear().parse::<usize>().unwrap()).max().unwrap();
    println!("the largest has {most} KiB");
    assert!(most < LIMIT_KIB);
    ranks.iter_mut().for_each(|rank| rank.tell(""));
    ranks.iter_mut().for_each(|rank| rank.expect("shrunk"));
}

#[test]
fn memory_is_given_back_while_the_sender_makes_no_call() {
    alone(|| {
        let (sender, receiver) = (Side::open(), Side::open());
        sender.start_sending(sender.meet(receiver.address()), &[7; 100_000]);
        sender.complete().unwrap();
        receiver.receive(100_000);
        assert!(kibibytes("RssShmem") > 150);
        assert!(eventually(|| {
            _ = receiver.queue.read(&mut Entries::new(&mut [Completion::default()]));
            kibibytes("RssShmem") < 150
        }));
    });
}

#[test]
fn a_large_message_arrives_with_or_without_process_vm_readv() {
    const LEN: usize = 5 << 20;
    let both = program(|address| {
        seccomp::refuse(&[libc::SYS_process_vm_readv]);
        let side = Side::open();
        side.start_sending(side.meet(address), pattern(3, LEN).leak());
        side.complete().unwrap();
    });
    std::thread::scope(|scope| {
        for refused in [&[][..], &[libc::SYS_process_vm_readv]] {
            scope.spawn(|| {
                seccomp::refuse(refused);
                let receiver = Side::open();
                let mut sender = both.start(receiver.address());
                assert!(receiver.receive(LEN) == pattern(3, LEN));
                assert!(sender.wait().success());
            });
        }
    });
}

#[test]
fn a_large_message_arrives_although_its_sender_makes_no_further_call() {
    alone(|| {
        let (sender, receiver) = (Side::open(), Side::open());
        sender.start_sending(sender.meet(receiver.address()), pattern(4, 5 << 20).leak());
        assert!(receiver.receive(5 << 20) == pattern(4, 5 << 20));
    });
}

#[test]
fn messages_that_cannot_be_read_from_their_sender_arrive_although_it_makes_no_further_call() {
    alone(|| {
        seccomp::refuse(&[libc::SYS_process_vm_readv]);
        let (sender, receiver) = (Side::open(), Side::open());
        let (peer, message) = (sender.meet(receiver.address()), &*pattern(4, 64 << 10).leak());
        for _ in 0..20 {
            sender.start_sending(peer, message);
            assert!(receiver.receive(message.len()) == message);
            sender.complete().unwrap();
        }
    });
}

#[test]
fn a_send_to_a_killed_peer_completes_with_an_error() {
    let victim = program(|_| {
        let side = Side::open();
        say(side.address());
        listen();
    });
    let (side, mut victim) = (Side::open(), victim.start(""));
    let peer = side.meet(victim.hear());
    // One that dies before it has answered counts as never having been there.
    side.start_sending(peer, b"hello");
    side.complete().unwrap();
    side.start_sending(peer, pattern(0, 1 << 20).leak());
    drop(victim);
    assert_eq!(side.complete().unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[test]
fn a_caller_behind_a_full_backlog_gets_through_with_no_further_call() {
    let test = program(|_| {
        std::fs::write("/proc/sys/net/core/somaxconn", "1").unwrap();
        let (receiver, senders) = (Side::open(), [(); 6].map(|()| Side::open()));
        senders.iter().for_each(|sender| sender.start_sending(sender.meet(receiver.address()), b"x"));
        say(senders.iter().flat_map(|_| receiver.receive(1)).count());
    });
    let own_network = ["unshare", "--map-root-user", "--net"];
    if can_run_under(&own_network) {
        test.start_under(&own_network, "").expect("6");
    }
}

fn talk(sender: &Side, receiver: &Side, message: &'static [u8]) {
    sender.start_sending(sender.meet(receiver.address()), message);
    sender.complete().unwrap();
    assert_eq!(receiver.receive(message.len()), message);
}

#[test]
fn a_stranger_is_dropped_with_one_line_although_the_application_makes_no_call() {
    alone(|| {
        let (sender, receiver, mut complaints) = (Side::open(), Side::open(), Complaints::capture());
        let (foreign, silent) = (mock::greet(&receiver.address(), b"GET /", None), mock::dial(&receiver.address()));
        assert!(eventually(|| mock::is_hung_up(&foreign) && mock::is_hung_up(&silent)));
        talk(&sender, &receiver, b"undisturbed");
        complaints.expect(&["does not speak rfabric's shm protocol", "5 s"]);
    });
}

#[test]
fn a_crowd_of_strangers_does_not_fill_the_log() {
    alone(|| {
        let (receiver, mut complaints, start) = (Side::open(), Complaints::capture(), std::time::Instant::now());
        let crowd = [(); 100].map(|()| mock::greet(&receiver.address(), mock::GREETING, None));
        assert!(eventually(|| crowd.iter().all(mock::is_hung_up)));
        drop(receiver);
        assert!((10..=11 + start.elapsed().as_secs() as usize).contains(&complaints.take().len()));
    });
}

#[test]
fn what_a_departed_sender_sent_arrives_although_a_send_to_it_fails() {
    alone(|| {
        let (sender, receiver) = (Side::open(), Side::open());
        let peer = receiver.meet(sender.address());
        sender.start_sending(sender.meet(receiver.address()), b"last words");
        sender.complete().unwrap();
        drop(sender);
        receiver.start_sending(peer, b"too late");
        assert!(matches!(
            receiver.complete().unwrap_err().kind(),
            ErrorKind::ConnectionReset | ErrorKind::ConnectionRefused
        ));
        assert_eq!(receiver.receive(10), b"last words");
    });
}

#[test]
fn a_forked_child_that_closes_its_copy_ends_nothing() {
    alone(|| {
        let (first, second) = (Side::open(), Side::open());
        talk(&first, &second, b"before");
        // SAFETY: the child only closes what it has inherited.
        let child = unsafe { libc::fork() };
        if child == 0 {
            drop(first);
            // SAFETY: it takes no pointer.
            unsafe { libc::_exit(0) }
        }
        rustix::process::waitpid(rustix::process::Pid::from_raw(child), rustix::process::WaitOptions::empty()).unwrap();
        talk(&first, &second, b"still here");
    });
}
