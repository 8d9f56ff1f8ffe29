//! Lanes between transports that have keys.

use fabric_core::{Address, ErrorKind, Info};
use prov_shm::ShmNetwork;

use crate::mock::{greet, greeting, intercept, is_hung_up, lane};
use crate::support::process::{Complaints, alone};
use crate::{Node, PEER};

fn keyed(key: &str, name: Option<&str>) -> Node {
    let mut info = Info { source: name.map(Address::from_text), ..Info::default() };
    info.endpoint.auth_key = key.into();
    Node::open(&ShmNetwork, &info)
}

#[test]
fn a_lane_opens_only_with_the_same_key_and_both_sides_are_told() {
    alone(|| {
        let mut complaints = Complaints::capture();
        for (ours, theirs) in [("one", "one"), ("one", "two"), ("one", ""), ("", "one")] {
            let (mut sender, mut receiver) = (keyed(ours, None), keyed(theirs, None));
            let (_, route) = sender.route_to(&receiver.address());
            assert_eq!(route.connected, !ours.is_empty(), "with no key, nothing else holds back a completion");
            sender.send(PEER, b"hello", b"");
            receiver.fall_asleep();
            if ours == theirs {
                assert_eq!(receiver.receive().header, b"hello");
                continue;
            }
            let fault = sender.failure().1;
            assert!(fault.kind == ErrorKind::AccessDenied && fault.reason.contains(&receiver.address().to_string()));
            assert!(receiver.log.addresses.is_empty());
            complaints.expect(&[&format!("{} does not have the same key", sender.address())]);
        }
    });
}

#[test]
fn a_caller_without_the_key_cannot_displace_a_peer_by_its_name() {
    alone(|| {
        let (mut peer, mut receiver) = (keyed("key", None), keyed("key", None));
        peer.meet(&receiver.address());
        peer.send(PEER, b"before", b"");
        assert_eq!(receiver.receive().header, b"before");

        let plain = greeting(0, peer.address().as_bytes());
        let (header, name) = plain.split_at(plain.len() - peer.address().as_bytes().len());
        let guessed = [b"rfabkey", &header[7..], &[0; 32], name].concat();
        let (overheard, its_memory) =
            intercept(&format!("fi_shm://{}", std::process::id()), |address| _ = peer.meet(address));
        let own_memory = lane(&[(1, 0, 8, 42)]);
        for (greeting, memory) in [(&plain, &own_memory), (&guessed, &own_memory), (&overheard, &its_memory)] {
            let socket = greet(&receiver.address(), greeting, Some(memory));
            receiver.until(|_| is_hung_up(&socket));
        }
        peer.send(PEER, b"after", b"");
        assert_eq!(receiver.receive().header, b"after");
        assert!(receiver.log.failed.is_empty());
    });
}

#[test]
fn a_greeting_shows_no_key_and_is_worthless_with_other_memory() {
    alone(|| {
        let (key, name) = ("a long and secret key", &format!("fi_shm://{}", std::process::id()));
        let mut sender = keyed(key, None);
        let (overheard, its_memory) = intercept(name, |address| _ = sender.meet(address));
        assert!(!overheard.windows(8).any(|part| key.as_bytes().windows(8).any(|secret| secret == part)));
        let mut receiver = keyed(key, Some(name));
        let socket = greet(&receiver.address(), &overheard, Some(&lane(&[])));
        receiver.until(|_| is_hung_up(&socket));
        assert!(receiver.log.addresses.is_empty());
        let _socket = greet(&receiver.address(), &overheard, Some(&its_memory));
        receiver.until(|node| !node.log.addresses.is_empty());
    });
}
