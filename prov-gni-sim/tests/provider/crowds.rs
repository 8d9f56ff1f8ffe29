//! What a thousand idle peers cost.

use std::time::Instant;

use rustix::process::{Resource as Limit, Rlimit, getrlimit, setrlimit};

use super::*;

const PEERS: usize = 1000;

/// Each endpoint is a NIC with its own sockets and bells.
const DESCRIPTORS: u64 = 16 * PEERS as u64;

fn heap() -> usize {
    // SAFETY: it has no precondition.
    let usage = unsafe { libc::mallinfo2() };
    usage.uordblks + usage.hblkhd
}

/// Answers each peer that it is told of, and then says what one takes.
fn be_the_hub() {
    let (mut hub, mut room, message) = (Side::enabled(config()), [0; 64], pattern(64));
    say(&hub.endpoint.address().unwrap().to_string());
    let time_polls = |hub: &mut Side, peers| {
        (0..1000).for_each(|_| hub.poll());
        let start = Instant::now();
        (0..10_000).for_each(|_| hub.poll());
        eprintln!("a poll among {peers} idle peers takes {:?}", start.elapsed() / 10_000);
    };
    let before = heap();
    for peers in 1..=PEERS {
        hub.meet(&listen().unwrap().parse().unwrap());
        hub.receive(room[..].as_mut().into());
        hub.send(message[..].into());
        hub.finish_alone().and(hub.finish_alone()).unwrap();
        if [1, PEERS / 10, PEERS].contains(&peers) {
            time_polls(&mut hub, peers);
        }
    }
    say(&((heap() - before) / PEERS).to_string());
}

#[test]
fn a_thousand_idle_peers_take_under_2_kib_each() {
    test_support::run_isolated(300, || {
        let limit = getrlimit(Limit::Nofile);
        if setrlimit(Limit::Nofile, Rlimit { current: Some(DESCRIPTORS), ..limit }).is_err() {
            return test_support::skip(format_args!("it needs {DESCRIPTORS} descriptors"));
        } else if role().is_some() {
            return be_the_hub();
        }
        let (mut hub, config, message) = (Helper::start("hub", &[]), config(), pattern(64));
        let (address, mut room) = (hub.hear().parse().unwrap(), [0; 64]);
        let call = |_| {
            let mut peer = Side::enabled(config);
            peer.meet(&address);
            hub.tell(&peer.endpoint.address().unwrap().to_string());
            peer.receive(room[..].as_mut().into());
            peer.send(message[..].into());
            peer.finish_alone().and(peer.finish_alone()).unwrap();
            peer
        };
        let _peers: Vec<_> = (0..PEERS).map(call).collect();
        let each: usize = hub.hear().parse().unwrap();
        println!("each takes {each} bytes");
        assert!((256..2048).contains(&each), "{each} bytes");
    });
}
