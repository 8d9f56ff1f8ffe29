//! The transport against its contract, with real processes where that matters.

mod bad_peers;
mod crowds;
mod endings;
mod frames;
mod keys;
mod limits;
mod mock;
mod names;
mod pulls;
mod quiet;
mod strangers;
#[path = "../support/mod.rs"]
mod support;

use fabric_core::{Address, Info};
use fabric_engine::transport::PeerId;
use prov_shm::{ShmNetwork, ShmTransport};

type Node = support::node::Node<ShmTransport>;

fn node() -> Node {
    Node::open(&ShmNetwork, &Info::default())
}

fn node_at(address: &Address) -> Node {
    Node::open(&ShmNetwork, &Info { source: Some(address.clone()), ..Info::default() })
}

/// A new node that has been introduced to `address`.
fn caller(address: impl ToString) -> (Node, PeerId) {
    let mut node = node();
    let peer = node.meet(&address.to_string().parse().unwrap());
    (node, peer)
}

/// The only peer of a node.
const PEER: PeerId = PeerId(0);

/// Two nodes that have exchanged a frame each way.
fn pair() -> [Node; 2] {
    let mut second = node();
    let (mut first, _) = caller(second.address());
    first.send(PEER, b"hello", b"");
    second.receive();
    second.meet(&first.address());
    second.send(PEER, b"hello", b"");
    first.receive();
    [first, second]
}
