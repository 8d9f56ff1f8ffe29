//! Addresses, and what the provider offers.

use std::collections::HashSet;
use std::sync::Arc;

use fabric_core::provider::Provider;
use fabric_core::{Address, AddressFormat, Caps, ErrorKind, Info, InfoFlags, Protocol, Query, Registry};
use fabric_engine::carrier::{Calls, Cause};
use fabric_engine::{Carrier, Network, Timer};
use prov_shm::{Shm, ShmNetwork};

use crate::support::process::alone;
use crate::{FIRST, Node, caller, new_address, node};

fn discover(query: &Query<'_>) -> fabric_core::Result<Info> {
    Ok(Registry::from_iter([Arc::new(Shm) as Arc<dyn Provider>]).discover(query)?.remove(0))
}

#[test]
fn it_offers_what_mercury_expects_and_no_remote_communication() {
    let info = discover(&Query::default()).unwrap();
    assert_eq!((info.addr_format, info.endpoint.protocol), (AddressFormat::STR, Protocol::SHM));
    assert!(info.caps.contains(Caps::TAGGED | Caps::RMA | Caps::ATOMIC | Caps::DIRECTED_RECV | Caps::LOCAL_COMM));
    let remote = Info { caps: Caps::MSG | Caps::REMOTE_COMM, ..Info::default() };
    assert!(discover(&Query::from_hints(&remote)).unwrap_err().to_string().contains("FI_REMOTE_COMM"));
}

#[test]
fn generated_addresses_differ_and_have_one_short_length() {
    let (mut node, opened) = (node(), || ShmNetwork.open(&Info::default(), Timer::default()).unwrap().address());
    let addresses: HashSet<_> =
        (0..100).flat_map(|_| [opened(), node.carrier.reserve(None).unwrap().unwrap()]).collect();
    assert_eq!(addresses.len(), 200);
    assert!(addresses.iter().all(|address| address.as_bytes().len() == 32));
    assert!(addresses.iter().all(|address| address.as_text().unwrap().starts_with("fi_shm://")));
}

#[test]
fn a_node_and_a_service_form_a_name() {
    let cases = [
        (Some("host"), Some("7471"), Some("host:7471"), Some("host:7471")),
        (None, Some("7471"), Some("7471"), Some("7471")),
        (Some("127.0.0.1"), Some("7471"), Some("7471"), Some("7471")),
        (Some("LocalHost"), Some(" 7471"), Some("7471"), Some("7471")),
        (Some("fi_shm://mine"), None, Some("mine"), Some("mine")),
        (Some("FI_NS://mine"), None, Some("mine"), Some("mine")),
        (Some("host"), None, None, Some("host")),
        (None, Some("0"), None, None),
    ];
    let named = |name: Option<&str>| name.map(|name| Address::from_text(&format!("fi_shm://{name}")));
    for (node, service, source, destination) in cases {
        let ours = discover(&Query { node, service, flags: InfoFlags::SOURCE, ..Query::default() }).unwrap();
        let theirs = discover(&Query { node, service, ..Query::default() }).unwrap();
        assert_eq!((ours.source, ours.destination), (named(source.or(Some("*"))), None), "{node:?} {service:?}");
        assert_eq!((theirs.source, theirs.destination), (named(Some("*")), named(destination)), "{node:?} {service:?}");
    }
}

#[test]
fn the_longest_name_works_and_is_held_by_one_endpoint_at_a_time() {
    let address = Address::from_text(&format!("{:x<99}", new_address().to_string()));
    let mut receiver = Node::open(address.clone());
    let info = Info { source: Some(address.clone()), ..Info::default() };
    assert_eq!(ShmNetwork.open(&info, Timer::default()).err().unwrap().kind(), ErrorKind::AddressInUse);
    let (mut sender, _) = caller(&address);
    sender.send(FIRST, b"", b"");
    receiver.receive();
    receiver.send(FIRST, b"reply", b"");
    assert_eq!(sender.receive().header, b"reply");
}

#[test]
fn padding_is_dropped_and_other_addresses_are_refused() {
    let padded = Address::new(AddressFormat::STR, b"fi_shm://name\0left over");
    assert_eq!(ShmNetwork.canonical(&padded).unwrap(), Address::from_text("fi_shm://name"));
    let too_long = format!("fi_shm://{}", "x".repeat(91));
    let texts = ["", "name", "fi_shm://", "fi_shm://a\tb", "fi_tcp://name", "fi_shm:/é", &too_long];
    for address in texts.map(Address::from_text).into_iter().chain(["fi_sockaddr_in://127.0.0.1:1".parse().unwrap()]) {
        let error = ShmNetwork.canonical(&address).unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("1 to 90 bytes"), "{error}");
    }
}

#[test]
fn refusing_calls_frees_the_name_and_keeps_the_connections() {
    let [mut client, mut server] = crate::pair();
    let address = server.address();
    let (mut late, _) = caller(&address);
    server.carrier.admit(Calls::Refuse).unwrap();
    assert_eq!(late.end().1.cause, Cause::Closed);
    assert_eq!(late.carrier.dial(&address, None).unwrap_err().cause, Cause::Refused);
    let successor = Node::open(address.clone());
    assert_eq!(server.carrier.admit(Calls::Accept).unwrap_err().kind(), ErrorKind::AddressInUse);
    client.send(FIRST, b"kept", b"");
    assert_eq!(server.receive().header, b"kept");

    drop(successor);
    server.carrier.admit(Calls::Accept).unwrap();
    caller(&address).0.send(FIRST, b"again", b"");
    assert_eq!(server.receive().header, b"again");
}

#[test]
fn a_client_gets_the_name_that_it_asks_for_and_takes_one_descriptor() {
    alone(|| {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let (mut clients, server, wanted) = (node(), node(), new_address());
        let before = descriptors();
        assert_eq!(clients.carrier.reserve(Some(&wanted)).unwrap().as_ref(), Some(&wanted));
        assert_eq!(clients.carrier.dial(&wanted, None).unwrap_err().cause, Cause::Refused);
        clients.carrier.dial(&server.address(), Some(&wanted)).unwrap();
        assert_eq!(descriptors(), before + 1);
    });
}
