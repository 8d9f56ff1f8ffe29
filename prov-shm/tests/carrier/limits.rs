//! Many peers, and little of what the system gives out.

use std::fs::File;

use fabric_core::{Address, ErrorKind};
use fabric_engine::Carrier;
use fabric_engine::carrier::{Cause, Full, Token};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::pattern;
use crate::support::process::{
    Complaints, alone, become_user, can_run_under, is_root, kibibytes, limit_descriptors, listen, program, say,
};
use crate::{FIRST, Node, caller, node, pair};

#[test]
fn nine_hundred_peers_fit_the_default_limit_on_descriptors() {
    const GROUPS: usize = 6;
    const GROUP: usize = 150;
    let part = program(|address| {
        limit_descriptors(1024);
        if address.is_empty() {
            let mut hub = node();
            say(hub.address());
            for _ in 0..GROUPS * GROUP {
                let frame = hub.receive();
                hub.send(frame.connection, b"", &frame.payload);
            }
        } else {
            let mut spokes: Vec<_> = (0..GROUP).map(|_| caller(address).0).collect();
            spokes.iter_mut().for_each(|spoke| spoke.send(FIRST, b"", spoke.address().as_bytes()));
            spokes.iter_mut().for_each(|spoke| assert_eq!(spoke.receive().payload, spoke.address().as_bytes()));
            say("answered");
            listen();
        }
    });
    let mut hub = part.start("");
    let address = hub.hear();
    let mut groups: Vec<_> = (0..GROUPS).map(|_| part.start(&address)).collect();
    groups.iter_mut().for_each(|group| group.expect("answered"));
    assert!(hub.wait().success());
}

#[test]
fn a_caller_waits_and_loses_nothing_while_there_is_no_descriptor() {
    alone(|| {
        limit_descriptors(64);
        // With none to spare the connection waits, and with one its lane does.
        for spare in [0, 1] {
            let mut receiver = node();
            let (mut sender, _) = caller(receiver.address());
            sender.send(FIRST, b"patient", b"");
            let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
            hoard.truncate(hoard.len() - spare);
            (0..2000).for_each(|_| receiver.poll());
            assert!(receiver.log.accepted.is_empty(), "it could be timed out");
            drop(hoard);
            assert_eq!(receiver.receive().header, b"patient");
        }
    });
}

#[test]
fn with_no_memory_to_map_a_caller_waits_and_a_call_is_refused_with_the_cause() {
    alone(|| {
        let (mut receiver, other, mut complaints) = (node(), node(), Complaints::capture());
        let (mut sender, _) = caller(receiver.address());
        sender.send(FIRST, b"patient", b"");
        let (before, limit) = (getrlimit(Resource::As), (kibibytes("VmSize") as u64 + 200) << 10);
        setrlimit(Resource::As, Rlimit { current: Some(limit), ..before }).unwrap();
        let refused = receiver.carrier.dial(&other.address(), None);
        (0..2000).for_each(|_| receiver.poll());
        setrlimit(Resource::As, before).unwrap();

        let end = refused.unwrap_err();
        assert_eq!((end.cause, end.fault.kind), (Cause::Shortage, ErrorKind::NoMemory));
        assert!(end.fault.reason.contains("cannot map"), "{end:?}");
        assert!(receiver.log.frames.is_empty() && receiver.log.ended.is_empty());
        assert!(complaints.take()[0].contains("keeps a new peer waiting: cannot map shared memory"));
        assert_eq!(receiver.receive().header, b"patient");
    });
}

/// Dials a receiver that cannot be given the memory until `relieve` has run.
fn expect_a_delayed_opening(sender: &mut Node, address: &Address, relieve: impl FnOnce()) {
    let id = sender.dial(address);
    (0..2000).for_each(|_| sender.poll());
    assert_eq!(sender.try_send(id, b"delayed", b""), Err(Full));
    // The engine would give up on a call that is not opened.
    assert!(sender.log.opened == [id] && sender.log.ended.is_empty());
    relieve();
    sender.until(|node| node.try_send(id, b"delayed", b"").is_ok());
}

#[test]
fn a_full_backlog_only_delays_a_caller() {
    let test = program(|_| {
        std::fs::write("/proc/sys/net/core/somaxconn", "1").unwrap();
        let mut receiver = node();
        let _earlier = [caller(receiver.address()), caller(receiver.address())];
        expect_a_delayed_opening(&mut node(), &receiver.address(), || receiver.fall_asleep());
        say(String::from_utf8(receiver.receive().header).unwrap());
    });
    let own_network = ["unshare", "--map-root-user", "--net"];
    if can_run_under(&own_network) {
        test.start_under(&own_network, "").expect("delayed");
    }
}

#[test]
fn a_delayed_call_ends_when_it_is_shut_down_or_its_peer_goes() {
    let test = program(|_| {
        std::fs::write("/proc/sys/net/core/somaxconn", "1").unwrap();
        let receiver = node();
        let [_, _, mut withdrawn, mut refused] = [(); 4].map(|()| caller(receiver.address()).0);
        withdrawn.carrier.shutdown(FIRST);
        assert_eq!(withdrawn.end().1.cause, Cause::Closed);
        drop(receiver);
        assert_eq!(refused.end().1.cause, Cause::Refused);
        withdrawn.fall_asleep();
        assert!(withdrawn.log.ended.is_empty() && withdrawn.try_send(FIRST, b"late", b"") == Err(Full));
        say("told");
    });
    let own_network = ["unshare", "--map-root-user", "--net"];
    if can_run_under(&own_network) {
        test.start_under(&own_network, "").expect("told");
    }
}

#[test]
fn too_many_descriptors_in_flight_only_delay_a_caller() {
    let test = program(|_| {
        become_user(54_322);
        limit_descriptors(40);
        let mut receiver = node();
        // Root has no such limit, and anyone else may have as many in flight as open.
        while caller(receiver.address()).0.try_send(FIRST, b"", b"").is_ok() {}
        expect_a_delayed_opening(&mut node(), &receiver.address(), || {
            limit_descriptors(400);
            receiver.fall_asleep();
            receiver.log.frames.clear();
        });
        say(String::from_utf8(receiver.receive().header).unwrap());
    });
    if is_root() {
        test.start("").expect("delayed");
    }
}

#[test]
fn a_low_limit_on_file_size_is_an_error_and_no_signal() {
    alone(|| {
        let (mut sender, receiver) = (node(), node());
        setrlimit(Resource::Fsize, Rlimit { current: Some(4096), maximum: Some(4096) }).unwrap();
        let end = sender.carrier.dial(&receiver.address(), None).unwrap_err();
        assert_eq!((end.cause, end.fault.kind), (Cause::Refused, ErrorKind::NoSpace));
        assert!(fabric_core::Error::from(end.fault).to_string().contains("ulimit -f"));
    });
}

#[test]
fn a_lane_gives_its_memory_back_when_idle_and_grows_again() {
    alone(|| {
        let [mut sender, mut receiver] = pair();
        let idle = kibibytes("RssShmem");
        for round in 0..2 {
            sender.lend(FIRST, b"", pattern(round, 200_000), Token(0));
            receiver.spin_until(|node| {
                sender.poll();
                !node.log.frames.is_empty()
            });
            assert!(receiver.receive().payload == pattern(round, 200_000));
            assert!(kibibytes("RssShmem") > idle + 100);
            receiver.spin_until(|_| {
                sender.poll();
                kibibytes("RssShmem") <= idle
            });
        }
    });
}

#[test]
fn a_server_keeps_nothing_of_clients_that_have_gone() {
    alone(|| {
        let held = || {
            let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().matches("rfabric-shm").count();
            (mappings, std::fs::read_dir("/proc/self/fd").unwrap().count())
        };
        let mut server = node();
        let before = held();
        for _ in 0..100 {
            let (mut client, _) = caller(server.address());
            client.send(FIRST, b"", b"");
            let id = server.receive().connection;
            server.send(id, b"", &[0; 8000]);
            drop(client);
            server.end();
        }
        assert_eq!(held(), before);
    });
}
