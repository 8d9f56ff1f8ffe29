//! What many peers cost, while they are connected and once they have gone.

use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;

/// In a process of its own, whose heap and descriptors are the test's.
fn alone(test: impl FnOnce(&Hosts)) {
    test_support::run_isolated(300, || {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        test(&Hosts::of(PortModel::infiniband, Config { keepalive: None, rx_size: 8, ..Config::default() }, |_| {}));
    });
}

/// What closing an endpoint frees that has exchanged messages with so many `peers`, who are not told.
fn heap_of_a_hub(hosts: &Hosts, peers: usize) -> usize {
    let (mut hub, message) = (Side::at(&hosts.near), pattern(64));
    let _clients: Vec<_> = (0..peers)
        .map(|_| {
            let mut client = hub.greeted_from(&hosts.far);
            hub.meet(&client.address());
            assert_carries(&mut hub, &mut client, &message);
            client
        })
        .collect();
    assert_eq!(hosts.cards[0].holdings()[0], 1 + peers);
    let start = Instant::now();
    (0..10_000).for_each(|_| hub.poll());
    println!("a poll among {peers} idle peers takes {:?}", start.elapsed() / 10_000);
    hosts.cards[1].change(|model| model.is_cut_off = true);
    let before = heap::bytes();
    drop(hub);
    let freed = before - heap::bytes();
    hosts.cards[1].change(|model| model.is_cut_off = false);
    freed
}

fn assert_idle_peers_are_small(peers: usize) {
    alone(|hosts| {
        let [one, all] = [1, 1 + peers].map(|peers| heap_of_a_hub(hosts, peers));
        println!("each of {peers} idle peers takes {} bytes", (all - one) / peers);
        assert!((256..2048).contains(&((all - one) / peers)), "{one} bytes, then {all}");
    });
}

#[test]
fn a_hundred_idle_peers_take_under_2_kib_each() {
    assert_idle_peers_are_small(100);
}

#[test]
#[ignore = "slow"]
fn a_thousand_idle_peers_take_under_2_kib_each() {
    assert_idle_peers_are_small(1000);
}

#[test]
fn a_peer_that_is_probed_gives_back_what_a_flood_has_needed() {
    test_support::run_isolated(120, || {
        let (message, mut room) = (pattern(12_000), vec![0; 12_000]);
        for keepalive in [None, Some(Duration::from_millis(20))] {
            let hosts = Hosts::of(PortModel::infiniband, Config { keepalive, ..Config::default() }, |_| {});
            let (mut sender, mut receiver) = hosts.linked();
            (0..60).for_each(|_| receiver.receive(&mut room));
            (0..60).for_each(|_| sender.send(&message));
            // How much a flood needs depends on scheduling, so each is judged by its own peak.
            let mut peak = heap::bytes();
            for _ in 0..60 {
                receiver.finish(&mut sender).and(sender.finish(&mut receiver)).unwrap();
                peak = peak.max(heap::bytes());
            }
            let (start, has_shrunk) = (Instant::now(), || heap::bytes() + 2048 < peak);
            until(|| {
                [&mut receiver, &mut sender].into_iter().for_each(Side::poll);
                (if keepalive.is_some() { has_shrunk() } else { start.elapsed().as_millis() > 200 }).then_some(())
            });
            assert!(keepalive.is_some() || !has_shrunk(), "something other than a probe has freed it");
        }
    });
}

fn assert_clients_leave_nothing(clients: usize) {
    alone(|hosts| {
        let (mut server, message, mut room) = (Side::at(&hosts.near), pattern(20_000), vec![0; 20_000]);
        let mut serve = |clients: usize| {
            // The engine forgets in sweeps, so the highest of many readings is what repeats.
            let readings = (0..clients).map(|_| {
                let mut client = server.greeted_from(&hosts.far);
                carry(&mut client, &mut server, &message, &mut room);
                drop(client);
                until(|| {
                    server.poll();
                    (hosts.cards[0].holdings()[0] == 1).then_some(())
                });
                hosts.cards.iter().for_each(|card| drop(card.take_record()));
                heap::bytes()
            });
            (readings.max().unwrap(), hosts.cards[0].holdings(), std::fs::read_dir("/proc/self/fd").unwrap().count())
        };
        let (early, late) = (serve(400), serve(clients));
        println!("heap, device objects and descriptors: {early:?}, and after {clients} more clients {late:?}");
        assert!(late.0 < early.0 + 16_384 && late.1 == early.1 && late.2 <= early.2 + 8, "{early:?}, then {late:?}");
    });
}

#[test]
fn a_thousand_clients_leave_nothing() {
    assert_clients_leave_nothing(1000);
}

#[test]
#[ignore = "slow"]
fn ten_thousand_clients_leave_nothing() {
    assert_clients_leave_nothing(10_000);
}
