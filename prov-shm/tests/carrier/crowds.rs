//! Connections that fall quiet among many, and those whose numbers are given to others.

use std::time::Duration;

use fabric_engine::Carrier;
use fabric_engine::carrier::ConnectionId;

use crate::{FIRST, Node, caller, node, pair};

const SPOKES: usize = 20;

/// Polls until the lanes that stay quiet doze.
fn let_doze(hub: &mut Node) {
    for _ in 0..3 {
        std::thread::sleep(Duration::from_millis(220));
        hub.poll();
    }
}

fn star() -> (Node, Vec<Node>) {
    let mut hub = node();
    let spokes = (0..SPOKES).map(|_| caller(hub.address()).0).collect();
    hub.until(|hub| hub.log.accepted.len() == SPOKES);
    let_doze(&mut hub);
    (hub, spokes)
}

#[test]
fn a_dozing_lane_is_heard_through_its_wake_up_and_then_needs_none() {
    let (mut hub, mut spokes) = star();
    for (number, spoke) in spokes.iter_mut().enumerate() {
        assert!(!hub.is_readable());
        spoke.send(FIRST, b"first", b"");
        assert!(hub.is_readable(), "lane {number} did not doze");
        spoke.send(FIRST, b"second", b"");
        (0..600).for_each(|_| hub.poll());
        assert_eq!(
            hub.log.frames.drain(..).map(|frame| frame.connection).collect::<Vec<_>>(),
            [ConnectionId(number as u32); 2]
        );
    }
    // The one poll in which lanes may doze off is not enough for one that has just been heard.
    spokes[0].send(FIRST, b"", b"");
    hub.spin_until(|hub| hub.log.frames.len() == 1);
    spokes[0].send(FIRST, b"", b"");
    assert!(!hub.is_readable());
}

#[test]
fn a_dozing_lane_wakes_a_sleeper_and_outlives_its_sender() {
    let (mut hub, mut spokes) = star();
    for (number, mut spoke) in spokes.drain(..).enumerate() {
        if number % 3 == 0 {
            hub.fall_asleep();
        }
        spoke.send(FIRST, &[number as u8], b"");
        let kept = (number % 2 == 0).then_some(spoke);
        assert_eq!(hub.receive().header, [number as u8]);
        drop(kept);
        assert_eq!(hub.end().0, ConnectionId(number as u32));
    }
}

#[test]
fn one_poll_after_a_rouse_hears_every_dozing_lane() {
    let (mut hub, mut spokes) = star();
    spokes.iter_mut().for_each(|spoke| spoke.send(FIRST, b"", b""));
    hub.carrier.rouse();
    hub.poll();
    assert_eq!(hub.log.frames.len(), SPOKES);
}

#[test]
fn a_number_serves_another_connection_only_once_it_is_closed() {
    let [mut server, client] = pair();
    drop(client);
    server.until(|node| !node.log.ended.is_empty());
    let mut clients = Vec::new();
    for expected in [ConnectionId(1), FIRST] {
        let (mut next, _) = caller(server.address());
        next.send(FIRST, b"next", b"");
        assert_eq!(server.receive().connection, expected);
        server.send(expected, b"reply", b"");
        assert_eq!(next.receive().header, b"reply");
        clients.push(next);
        if expected != FIRST {
            server.end();
        }
    }
}
