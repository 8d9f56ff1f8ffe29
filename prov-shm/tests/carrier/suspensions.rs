//! Stepping back for a checkpoint.

use fabric_core::ErrorKind;
use fabric_engine::carrier::{Blockers, Calls, Cause};
use fabric_engine::{Carrier, Timer};
use prov_shm::ShmCarrier;

use crate::support::process::{alone, limit_descriptors};
use crate::{FIRST, Node, caller, node};

fn blockers(node: &Node) -> Vec<String> {
    let mut blockers = Blockers::default();
    node.carrier.describe(&mut blockers);
    blockers.0
}

#[test]
fn earlier_callers_are_heard_and_later_ones_told_and_the_name_is_kept() {
    // A process that another test is starting would hold on to the marker for a moment.
    alone(|| {
        let mut leaver = node();
        let (mut peer, _) = caller(leaver.address());
        peer.send(FIRST, b"before", b"");
        leaver.carrier.admit(Calls::Defer).unwrap();
        assert_eq!(peer.carrier.dial(&leaver.address(), None).unwrap_err().cause, Cause::Suspended);
        leaver.poll();
        assert_eq!(leaver.log.accepted, [FIRST]);
        assert_eq!(blockers(&leaver), ["1 Unix connection", "2 shared memory lanes"]);
        leaver.carrier.shutdown(FIRST);
        assert_eq!(leaver.end().2, 1);
        assert_eq!(leaver.receive().header, b"before");
        leaver.carrier.suspend().unwrap();
        assert!(blockers(&leaver).is_empty() && !leaver.is_readable());
        let usurper = ShmCarrier::open(leaver.address(), Timer::default());
        assert_eq!(usurper.err().unwrap().kind(), ErrorKind::AddressInUse);

        leaver.carrier.resume().and_then(|()| leaver.carrier.admit(Calls::Accept)).unwrap();
        peer.end();
        peer.dial(&leaver.address());
        peer.send(FIRST, b"after", b"");
        assert_eq!(leaver.receive().header, b"after");
    });
}

#[test]
fn a_caller_that_cannot_be_taken_fails_the_suspension_and_loses_nothing() {
    alone(|| {
        limit_descriptors(64);
        // The marker takes one descriptor, the connection a second, and its memory a third.
        for spare in 0..3 {
            let mut leaver = node();
            caller(leaver.address()).0.send(FIRST, b"patient", b"");
            let mut hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
            hoard.truncate(hoard.len() - spare);
            let refusal = leaver.carrier.admit(Calls::Defer).and_then(|()| leaver.carrier.suspend());
            assert_eq!(refusal.unwrap_err().kind(), ErrorKind::TooManyFiles);
            drop(hoard);
            leaver.carrier.admit(Calls::Accept).unwrap();
            assert_eq!(leaver.receive().header, b"patient");
            caller(leaver.address()).0.send(FIRST, b"later", b"");
            assert_eq!(leaver.receive().header, b"later");
        }
    });
}
