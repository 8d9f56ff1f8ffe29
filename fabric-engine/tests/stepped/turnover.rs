//! Peers that come and go.

use fabric_core::{Addr, Receive};

use crate::node::{Node, all_ended, open_fabric, pattern, settle};
use crate::wire::Wire;
use crate::world::address_of;
use crate::{LEVELS, NONE};

fn receive_from_anyone(server: &mut Node, tag: u64) -> usize {
    // SAFETY: the node keeps the buffer until after its endpoint has closed.
    let posted = server.try_post(vec![0; 8], |endpoint, buffers, context| unsafe {
        endpoint.receive(Receive { buffers, peer: Addr::UNSPEC, tag: Some(tag), ignore: 0, context, flags: NONE })
    });
    posted.unwrap()
}

#[test]
fn clients_that_have_gone_are_forgotten_but_not_what_names_them() {
    const CLIENTS: usize = 1000;
    let wire = Wire::new(1);
    let (fabric, info) = open_fabric(wire.clone(), &[]);
    let mut nodes = vec![Node::open(&fabric, &info)];
    // The first client leaves a message behind, and a receive waits for the successor of the second.
    (1..=2).for_each(|client| _ = nodes[0].vector.insert(&address_of(client)).unwrap());
    let awaiting_second = nodes[0].receive(1, 3, 8);
    let visit = |nodes: &mut Vec<Node>, at: usize, tag: u64| {
        nodes.push(Node::open(&fabric, &fabric_core::Info { source: Some(address_of(at)), ..info.clone() }));
        nodes[1].vector.insert(&address_of(0)).unwrap();
        nodes[1].send(0, tag, pattern(8, at), LEVELS[3]);
        settle(nodes, |nodes| all_ended(&nodes[1..]));
        nodes.pop();
        // One whose goodbye found the wire full has half a second to call again.
        wire.pass(std::time::Duration::from_millis(100));
        (0..3).for_each(|_| nodes[0].step());
    };
    visit(&mut nodes, 1, 2);
    for client in 2..CLIENTS {
        receive_from_anyone(&mut nodes[0], 1);
        visit(&mut nodes, client, 1);
        if client % 100 == 0 {
            let peers = &nodes[0].status()["peers"];
            assert!(peers.as_array().unwrap().len() < 140, "{peers}");
        }
    }
    visit(&mut nodes, CLIENTS, 3);
    assert!(!nodes[0].outcomes.contains_key(&awaiting_second));
    visit(&mut nodes, 2, 3);
    let left_behind = nodes[0].receive(0, 2, 8);
    settle(&mut nodes, all_ended);
    assert_eq!(
        [awaiting_second, left_behind].map(|receive| &nodes[0].buffers[receive]),
        [&pattern(8, 2), &pattern(8, 1)]
    );
}
