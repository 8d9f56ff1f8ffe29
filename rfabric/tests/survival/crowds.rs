//! Many peers at once, many in turn, and many addresses.

use std::time::Duration;

use rfabric::{Address, Domain, Endpoint};

use crate::holdings::{allow_all_descriptors, descriptors, heap, shared_mappings};
use crate::process::{kibibytes, listen, program, say};
use crate::rig::*;

on!([shm, auto, tcp]: a_thousand_idle_peers_take_under_2_kib_each);
on!([shm, auto, tcp, gni_sim]: an_address_takes_under_64_bytes, reliable_clients_leave_nothing);
on!(hastily [shm, auto, tcp, gni_sim]: a_peer_that_computes_is_not_given_up_by_a_crowd);
on!(slowly [shm, auto, tcp]: a_peer_that_computes_for_75_s_is_not_given_up_by_4200_others);
on!([shm, auto, tcp]: connected_clients_leave_nothing, datagram_clients_leave_nothing);
on!(slowly [shm, auto, tcp, gni_sim]: a_million_addresses_take_under_64_bytes_each, ten_thousand_reliable_clients_leave_nothing);
on!(slowly [shm, auto, tcp]: ten_thousand_connected_clients_leave_nothing, ten_thousand_datagram_clients_leave_nothing);

fn a_thousand_idle_peers_take_under_2_kib_each(rig: Rig) {
    const GROUPS: usize = 10;
    const GROUP: usize = 100;
    const PEERS: usize = GROUPS * GROUP;
    allow_all_descriptors();
    let group = program(|address| {
        let domain = Domain::open(&rig.hints()).unwrap();
        let spokes = [(); GROUP].map(|()| domain.endpoint().unwrap().enable().unwrap());
        let peers = spokes.each_ref().map(|spoke| meet(spoke, address));
        for _ in 0..2 {
            listen();
            spokes.iter().zip(peers).for_each(|(spoke, peer)| call(spoke, peer));
            say("answered");
        }
        listen();
    });
    let hub = rig.open();
    let mut groups = [(); GROUPS].map(|()| group.start(hub.address()));
    let mut serve_all = || {
        groups.iter_mut().for_each(|group| group.tell(""));
        (0..PEERS).for_each(|_| _ = answer(&hub));
        idle_during(&hub, || groups.iter_mut().for_each(|group| group.expect("answered")));
    };
    let (before, shared_before) = (heap(), kibibytes("RssShmem"));
    serve_all();
    let each = || (heap() - before) / PEERS;
    let holds = idle_until(&hub, || each() < 2048);
    let shared = (kibibytes("RssShmem") - shared_before) * 1024 / PEERS;
    println!("each peer takes {} bytes of heap, and {shared} of shared pages are mapped for it", each());
    assert!(holds);
    idle(&hub, Duration::from_millis(300));
    serve_all();
}

fn a_peer_that_computes_is_not_given_up_by_a_crowd(rig: Rig) {
    wait_in_a_crowd(rig, 2, 32, 3 * peer_timeout() / 2);
}

fn a_peer_that_computes_for_75_s_is_not_given_up_by_4200_others(rig: Rig) {
    wait_in_a_crowd(rig, 42, 4096, Duration::from_secs(75));
}

/// More endpoints send to one than the `backlog` of a listening socket holds.
fn wait_in_a_crowd(rig: Rig, groups: usize, backlog: usize, computation: Duration) {
    const GROUP: usize = 100;
    allow_all_descriptors();
    let group = program(|argument| {
        let (group, address) = argument.split_once(' ').unwrap();
        let (domain, first) = (Domain::open(&rig.hints()).unwrap(), group.parse::<usize>().unwrap() * GROUP);
        let send = |number| {
            let spoke = domain.endpoint().unwrap().enable().unwrap();
            let message = spoke.buffer_from(numbered(number, 8)).unwrap();
            spoke.send(meet(&spoke, address), message).delivered().start().unwrap()
        };
        let sends: Vec<_> = (first..first + GROUP).map(send).collect();
        say("sent");
        while sends.iter().filter(|send| !send.is_finished()).count() > 0 {
            std::thread::sleep(Duration::from_millis(100));
        }
        sends.into_iter().for_each(|send| _ = send.wait(PATIENCE).unwrap());
    });
    // The setting belongs to the test's own network namespace.
    std::fs::write("/proc/sys/net/core/somaxconn", backlog.to_string()).unwrap();
    let hub = rig.open();
    let mut groups: Vec<_> = (0..groups).map(|number| group.start(format!("{number} {}", hub.address()))).collect();
    groups.iter_mut().for_each(|group| group.expect("sent"));
    std::thread::sleep(computation);
    let receive = |_| number_of(&hub.receive(hub.buffer(8).unwrap()).wait(PATIENCE).unwrap().buffer);
    let mut numbers: Vec<_> = (0..groups.len() * GROUP).map(receive).collect();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..groups.len() * GROUP));
    assert!(idle_during(&hub, || groups.iter_mut().all(|group| group.wait().success())));
}

fn an_address_takes_under_64_bytes(rig: Rig) {
    // Tables that double are as full as with a million.
    add_addresses(rig, 1_000_000 / 16);
}

fn a_million_addresses_take_under_64_bytes_each(rig: Rig) {
    add_addresses(rig, 1_000_000);
}

fn add_addresses(rig: Rig, count: u32) {
    let ours = rig.open();
    let address = |number| like(ours.address(), number);
    let before = heap();
    (0..count).for_each(|number| assert_eq!(ours.add_peer(&address(number)).unwrap().number(), u64::from(number)));
    let each = (heap() - before) as f64 / f64::from(count);
    println!("each address takes {each:.1} bytes");
    assert!(each < 64.0);
    for number in (0..count).step_by(997) {
        assert_eq!(ours.address_of(ours.peer_numbered(number.into()).unwrap()).unwrap(), address(number));
    }
}

/// Enough for the tables of departed peers to have been swept several times.
const CLIENTS: usize = 700;

fn reliable_clients_leave_nothing(rig: Rig) {
    serve_by_address(rig.plain_hints(), CLIENTS);
}

fn ten_thousand_reliable_clients_leave_nothing(rig: Rig) {
    serve_by_address(rig.plain_hints(), 10_000);
}

fn datagram_clients_leave_nothing(rig: Rig) {
    serve_by_address(rig.plain_hints().datagrams(), CLIENTS);
}

fn ten_thousand_datagram_clients_leave_nothing(rig: Rig) {
    serve_by_address(rig.plain_hints().datagrams(), 10_000);
}

fn connected_clients_leave_nothing(rig: Rig) {
    serve_connections(rig, CLIENTS);
}

fn ten_thousand_connected_clients_leave_nothing(rig: Rig) {
    serve_connections(rig, 10_000);
}

fn serve_by_address(hints: rfabric::Hints, clients: usize) {
    let visitors = program(|address| {
        let domain = Domain::open(&hints).unwrap();
        for _ in 0..clients {
            let client = domain.endpoint().unwrap().enable().unwrap();
            let own = client.buffer_from(client.address().to_string()).unwrap();
            client.send(meet(&client, address), own).wait(PATIENCE).unwrap();
            expect_numbered(&client, 1, 1000);
        }
    });
    let server = Endpoint::open(&hints).unwrap();
    let mut visitors = visitors.start(server.address());
    let serve = || {
        let heard = server.receive(server.buffer(Address::MAX_LEN).unwrap()).wait(PATIENCE).unwrap();
        let client = meet(&server, str::from_utf8(&heard.buffer).unwrap());
        send_numbered(&server, client, 1, 1000);
        server.remove_peer(client).unwrap();
    };
    expect_no_growth(clients, serve, |holds| idle_until(&server, holds));
    assert!(visitors.wait().success());
}

fn serve_connections(rig: Rig, clients: usize) {
    let domain = Domain::open(&rig.plain_hints().connected()).unwrap();
    let visitors = program(|address| {
        for _ in 0..clients {
            let client = domain.connect(&address.parse().unwrap(), b"").unwrap().wait(PATIENCE).unwrap();
            expect_numbered(&client, 1, 1000);
        }
    });
    let listener = domain.listen().unwrap();
    let mut visitors = visitors.start(listener.address().unwrap());
    let serve = || {
        let connection = listener.wait_caller(PATIENCE).unwrap().accept(b"").unwrap().wait(PATIENCE).unwrap();
        send_numbered(&connection, connection.peer(), 1, 1000);
        assert!(connection.ends_within(PATIENCE));
    };
    let step = PATIENCE / 10_000;
    expect_no_growth(clients, serve, |holds| (0..10_000).any(|_| listener.wait_caller(step).is_err() && holds()));
    assert!(visitors.wait().success());
}

/// Serves the clients, and compares what the process holds early on and at the end.
fn expect_no_growth(clients: usize, serve: impl Fn(), settle: impl FnOnce(&mut dyn FnMut() -> bool) -> bool) {
    // The heap rises and falls as departed peers are swept, so each figure is the least of a stretch.
    const STRETCH: usize = 150;
    let serve_many = |count| (0..count).map(|_| serve()).map(|()| heap()).min().unwrap();
    serve_many(STRETCH);
    let (early, held) = (serve_many(STRETCH), [descriptors(), shared_mappings()]);
    serve_many(clients - 3 * STRETCH);
    let late = serve_many(STRETCH);
    println!("the heap went from {early} to {late} bytes");
    // A hash table that entries pass through may double once more, however many follow.
    assert!(late < early + (24 << 10));
    // A block of lanes, or a timer, may have been made since.
    let is_back = settle(&mut || descriptors() <= held[0] + 2 && shared_mappings() <= held[1] + 1);
    assert!(is_back, "{held:?} became {:?}", [descriptors(), shared_mappings()]);
}
