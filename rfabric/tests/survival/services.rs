//! What a service does about peers that are stopped or killed, and about its own end.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_lite::future::{block_on, poll_once};
use rfabric::{ErrorKind, PeerEvent, Rights};

use crate::process::{listen, program, say};
use crate::rig::*;

on!([shm, auto, tcp, encrypted, gni_sim]:
    a_stopped_peer_is_evicted_and_a_killed_one_is_lost_and_restarted,
    a_task_that_drops_its_endpoint_and_exits_loses_nothing,
);
on!([tcp, encrypted]: a_sender_that_stops_in_the_middle_of_a_message_gives_its_receive_up_and_goes_on_later);

fn a_sender_that_stops_in_the_middle_of_a_message_gives_its_receive_up_and_goes_on_later(rig: Rig) {
    // One goes by rendezvous, and one at once. No socket holds either whole, but an encrypted record is a quarter
    // of the shorter, which may then come in one turn.
    let lens = &[1 << 20, 250_000][..if rig.to_string() == "encrypted" { 1 } else { 2 }];
    let message = |len: usize| Vec::from_iter((0..len).map(|index| (index % 251) as u8 + 1));
    let part = program(|address| {
        let (endpoint, peer) = caller(rig, address);
        for &len in lens {
            listen();
            endpoint.send(peer, endpoint.buffer_from(message(len)).unwrap()).delivered().wait(PATIENCE).unwrap();
        }
    });
    for buffers in ["tcp_rmem", "tcp_wmem"] {
        std::fs::write(format!("/proc/sys/net/ipv4/{buffers}"), "4096 65536 65536").unwrap();
    }
    let (ours, other) = (rig.open(), rig.open());
    let (mut sender, to_us) = (part.start(ours.address()), other.add_peer(ours.address()).unwrap());
    answer(&ours);
    for &len in lens {
        let region = ours.expose(len, Rights::Read).unwrap();
        ours.receive_into(&region.view(..)).post(0).unwrap();
        sender.tell("send");
        // The two take turns, so that the sender is stopped when its first bytes are seen.
        loop {
            freeze(&sender);
            idle(&ours, Duration::from_millis(1));
            if region.words()[0].load(SeqCst) != 0 {
                break;
            }
            thaw(&sender);
            std::thread::sleep(Duration::from_millis(2));
        }
        let _urgent = other.send(to_us, other.buffer_from("urgent").unwrap()).start().unwrap();
        assert_eq!(outcome(&ours).unwrap().len, 6);
        thaw(&sender);
        assert!(ours.receive(ours.buffer(len).unwrap()).wait(PATIENCE).unwrap().buffer[..] == message(len));
    }
    assert!(idle_during(&ours, || sender.wait()).success());
}

fn a_stopped_peer_is_evicted_and_a_killed_one_is_lost_and_restarted(rig: Rig) {
    let part = program(|address| {
        let endpoint = rig.open_at(PORT);
        let (peer, region) = (meet(&endpoint, address), endpoint.expose(8 << 20, Rights::Write).unwrap());
        call(&endpoint, peer);
        send_key(&endpoint, peer, region.key());
        idle_during(&endpoint, listen);
    });
    let ours = rig.open();
    let peer = ours.add_peer(rig.open_at(PORT).address()).unwrap();
    let mut events = ours.peer_events().unwrap();
    let mut next = || events.wait(PATIENCE).unwrap().unwrap();
    let start = || (part.start(ours.address()), assert_eq!(answer(&ours), peer), receive_key(&ours));

    let first = start();
    assert!(matches!(next(), PeerEvent::Reached { peer: it, .. } if it == peer));
    drop(first);
    assert!(matches!(next(), PeerEvent::Lost { peer: it, .. } if it == peer));
    let (second, (), key) = start();
    assert!(matches!(next(), PeerEvent::Restarted { peer: it, .. } if it == peer));

    freeze(&second);
    let mut write = ours.write(peer, key, ours.buffer(8 << 20).unwrap()).start().unwrap();
    assert!(!write.finishes_within(Duration::from_millis(20)));
    ours.evict(peer).unwrap();
    assert_eq!(write.wait(PATIENCE).unwrap_err().error.kind(), ErrorKind::Canceled);
    assert!(matches!(next(), PeerEvent::Lost { error, .. } if error.kind() == ErrorKind::Canceled));
}

fn a_task_that_drops_its_endpoint_and_exits_loses_nothing(rig: Rig) {
    const COUNT: usize = 10;
    let part = program(|address| {
        if address.is_empty() {
            let receiver = rig.open();
            say(receiver.address());
            return (0..COUNT).for_each(|number| expect_numbered(&receiver, number, 4000));
        }
        let sender = rig.open();
        let peer = meet(&sender, address);
        (0..COUNT).for_each(|number| sender.inject(peer, None, &numbered(number, 4000)).unwrap());
        // The peer is stopped, so a drop that waited for it would never return.
        block_on(async move { assert!(poll_once(sender.next_event()).await.is_none()) });
        say("dropped");
    });
    let mut receiver = part.start("");
    let address = receiver.hear();
    freeze(&receiver);
    let mut sender = part.start(address);
    sender.expect("dropped");
    thaw(&receiver);
    assert!(sender.wait().success() && receiver.wait().success());
}
