//! The carrier against its contract, with real processes where that matters.

mod bad_peers;
mod crowds;
mod endings;
mod frames;
mod limits;
mod mock;
mod names;
mod offers;
mod pulls;
mod quiet;
mod salvage;
mod strangers;
#[path = "../support/mod.rs"]
mod support;
mod suspensions;

use fabric_core::Address;
use fabric_engine::carrier::ConnectionId;

use support::node::Node;

/// An address that no other test has.
fn new_address() -> Address {
    Address::from_text(&format!("fi_shm://test-{:x}", fabric_core::system::random().unwrap()))
}

fn node() -> Node {
    Node::open(new_address())
}

/// A new node that has dialled `address`.
fn caller(address: impl ToString) -> (Node, ConnectionId) {
    let mut node = node();
    let peer = node.dial(&address.to_string().parse().unwrap());
    (node, peer)
}

/// The first connection of a node.
const FIRST: ConnectionId = ConnectionId(0);

/// Two nodes that have exchanged a frame each way.
fn pair() -> [Node; 2] {
    let mut second = node();
    let (mut first, _) = caller(second.address());
    first.send(FIRST, b"hello", b"");
    second.receive();
    second.send(FIRST, b"hello", b"");
    first.receive();
    [first, second]
}
