//! Peers that fall quiet among many, and peers whose numbers are given to others.

use std::time::Duration;

use fabric_engine::Transport;
use fabric_engine::transport::PeerId;

use crate::{Node, PEER, caller, node, pair};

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
    hub.until(|hub| hub.log.addresses.len() == SPOKES);
    let_doze(&mut hub);
    (hub, spokes)
}

#[test]
fn a_dozing_lane_is_heard_through_its_wake_up_and_then_needs_none() {
    let (mut hub, mut spokes) = star();
    for (number, spoke) in spokes.iter_mut().enumerate() {
        assert!(!hub.is_readable());
        spoke.send(PEER, b"first", b"");
        assert!(hub.is_readable(), "lane {number} did not doze");
        spoke.send(PEER, b"second", b"");
        (0..600).for_each(|_| hub.poll());
        assert_eq!(hub.log.frames.drain(..).map(|frame| frame.peer).collect::<Vec<_>>(), [PeerId(number as u32); 2]);
    }
    // The one poll in which lanes may doze off is not enough for one that has just been heard.
    spokes[0].send(PEER, b"", b"");
    hub.spin_until(|hub| hub.log.frames.len() == 1);
    spokes[0].send(PEER, b"", b"");
    assert!(!hub.is_readable());
}

#[test]
fn a_dozing_lane_wakes_a_sleeper_and_outlives_its_sender() {
    let (mut hub, mut spokes) = star();
    for (number, mut spoke) in spokes.drain(..).enumerate() {
        if number % 3 == 0 {
            hub.fall_asleep();
        }
        spoke.send(PEER, &[number as u8], b"");
        let kept = (number % 2 == 0).then_some(spoke);
        assert_eq!(hub.receive().header, [number as u8]);
        drop(kept);
        assert_eq!(hub.failure().0, PeerId(number as u32));
    }
}

#[test]
fn a_wake_up_that_is_read_between_polls_is_not_lost() {
    let (mut hub, mut spokes) = star();
    let other = node();
    spokes[7].send(PEER, b"meanwhile", b"");
    hub.meet(&other.address());
    assert!(!hub.transport.arm());
    assert_eq!(hub.receive().header, b"meanwhile");
}

#[test]
fn a_number_is_released_only_once_its_peer_has_gone_and_then_serves_another() {
    let [mut server, mut client] = pair();
    assert!(!server.transport.release(PEER) && server.transport.release(PeerId(9)));
    client.send(PEER, b"kept", b"");
    assert_eq!(server.receive().header, b"kept");
    drop(client);
    assert!(!server.transport.release(PEER), "its end has not been reported");
    server.failure();
    assert!(server.transport.release(PEER));

    server.log.addresses.clear();
    let (mut next, _) = caller(server.address());
    next.send(PEER, b"next", b"");
    assert_eq!(server.receive().peer, PEER);
    assert!(!server.transport.release(PEER), "it only sends, but it is there");
    server.meet(&next.address());
    server.send(PEER, b"reply", b"");
    assert_eq!(next.receive().header, b"reply");
}

#[test]
fn a_peer_that_was_released_does_not_take_a_later_era_for_an_outdated_one() {
    let (mut ours, mut theirs) = (node(), node());
    for era in 1..4 {
        ours.transport.suspend(&mut ours.log).and_then(|_| ours.transport.resume()).unwrap();
        ours.meet(&theirs.address());
        ours.send(PEER, &[era], b"");
        theirs.until(|node| node.log.frames.len() + node.log.failed.len() > 0);
        assert_eq!(theirs.log.frames.pop().map(|frame| frame.header), Some(vec![era]), "{:?}", theirs.log.failed);
        ours.transport.disconnect(PEER);
        assert!(ours.transport.release(PEER));
        theirs.failure();
    }
}

#[test]
fn lanes_that_doze_are_heard_after_a_suspension() {
    let (mut hub, mut spokes) = star();
    spokes[3].send(PEER, b"before", b"");
    _ = hub.transport.suspend(&mut hub.log).unwrap();
    assert_eq!(hub.log.frames.pop().unwrap().header, b"before");
    hub.transport.resume().unwrap();
    for _ in 0..2 {
        spokes.iter_mut().for_each(|spoke| spoke.send(PEER, b"after", b""));
        hub.spin_until(|hub| {
            spokes.iter_mut().for_each(Node::poll);
            hub.log.frames.len() == SPOKES
        });
        hub.log.frames.clear();
        let_doze(&mut hub);
    }
    assert!(hub.log.failed.is_empty());
}
