//! Peers with several addresses, with the same one, or with none that can be called.

use std::time::{Duration, Instant};

use rfabric::{Address, Endpoint, Peer};

use crate::hosts::{Host, forward};
use crate::process::{Process, listen, program, say};
use crate::rig::*;

on!([auto, tcp]:
    one_endpoint_is_reached_by_each_of_its_addresses,
    wildcard_listeners_match_directed_receives_by_any_address,
    two_clients_may_have_one_private_address,
    a_translated_client_goes_by_its_own_name_if_that_is_known,
    a_forwarded_port_works_through_resets,
    a_client_that_drops_connections_works_through_resets,
    a_client_that_rejects_connections_works_through_resets,
    a_key_passes_a_forwarded_port,
);

pub const PRIVATE: &str = "10.79.0.2";

#[track_caller]
fn expect_from(endpoint: &Endpoint, peer: Peer, number: usize, len: usize) {
    let done = endpoint.receive(endpoint.buffer(len).unwrap()).from(peer).wait(PATIENCE);
    let done = done.unwrap_or_else(|failed| panic!("message {number}: {failed}"));
    assert!(done.buffer[..] == numbered(number, len), "message {number} starts with {:?}", done.buffer.get(..8));
}

/// Receives a message from a sender that is not in the address vector, and inserts it as it is reported.
#[track_caller]
fn meet_stranger(endpoint: &Endpoint) -> (Peer, Address) {
    let done = endpoint.receive(endpoint.buffer(8).unwrap()).wait(PATIENCE).unwrap();
    let address = *done.stranger.expect("the sender is taken for a known peer");
    (endpoint.add_peer(&address).unwrap(), address)
}

fn one_endpoint_is_reached_by_each_of_its_addresses(rig: Rig) {
    const ORDER: [usize; 7] = [0, 1, 0, 2, 1, 2, 0];
    let client = program(|other| {
        let endpoint = rig.open();
        let names = ["127.0.0.1", other, "127.0.0.2"].map(|ip| endpoint.add_peer_at(ip, PORT).unwrap());
        for (tag, name) in (0..).zip(ORDER) {
            endpoint.send(names[name], endpoint.buffer(8).unwrap()).tag(tag).wait(PATIENCE).unwrap();
            idle(&endpoint, Duration::from_millis(20));
        }
        for (number, name) in ORDER.into_iter().enumerate() {
            send_numbered(&endpoint, names[name], number, 8);
            expect_from(&endpoint, names[name], number, 8);
        }
    });
    let Some(host) = Host::new(1) else { return };
    let server = rig.open_on("0.0.0.0", PORT);
    let mut client = client.start(&host.near);
    for tag in 0..ORDER.len() as u64 {
        let received = server.receive(server.buffer(8).unwrap()).tag(tag).wait(PATIENCE);
        assert!(received.is_ok(), "message {tag}: {received:?}");
    }
    let (peer, _) = meet_stranger(&server);
    send_numbered(&server, peer, 0, 8);
    for number in 1..ORDER.len() {
        expect_from(&server, peer, number, 8);
        send_numbered(&server, peer, number, 8);
    }
    assert!(idle_during(&server, || client.wait()).success());
}

fn wildcard_listeners_match_directed_receives_by_any_address(rig: Rig) {
    let trade = |own: u16, other: u16, meet_up: &mut dyn FnMut()| {
        let endpoint = rig.open_on("0.0.0.0", own);
        assert!(!endpoint.address().as_socket().unwrap().ip().is_loopback());
        let peer = endpoint.add_peer_at("127.0.0.1", other).unwrap();
        let receive = endpoint.receive(endpoint.buffer(8).unwrap()).from(peer).start().unwrap();
        meet_up();
        // One hears before it has sent anything.
        if own < other {
            send_numbered(&endpoint, peer, own.into(), 8);
        }
        let done = receive.wait(PATIENCE).unwrap();
        assert_eq!((number_of(&done.buffer), done.sender), (other.into(), Some(peer)));
        if own > other {
            send_numbered(&endpoint, peer, own.into(), 8);
        }
    };
    let other = program(|_| trade(PORT + 1, PORT, &mut || say("listening")));
    let Some(_link) = Host::new(1) else { return };
    let mut other = other.start("");
    trade(PORT, PORT + 1, &mut || other.expect("listening"));
    assert!(other.wait().success());
}

const BURST: usize = 40;

/// Posts a burst of messages that are numbered from `first`, and returns its check of the peer's burst.
fn burst(endpoint: &Endpoint, peer: Peer, first: usize) -> impl FnOnce() {
    let messages = (first..first + BURST).zip(SIZES.into_iter().cycle());
    let send = |(number, len)| endpoint.send(peer, endpoint.buffer_from(numbered(number, len)).unwrap()).start();
    let sends: Vec<_> = messages.clone().map(|message| send(message).unwrap()).collect();
    move || {
        messages.for_each(|(number, len)| expect_from(endpoint, peer, number, len));
        sends.into_iter().for_each(|send| _ = send.wait(PATIENCE).unwrap());
    }
}

/// Greets the server, and then does as [`serve_through_resets`] tells it.
fn client(rig: Rig, argument: &str) {
    let (ip, address) = argument.split_once(' ').unwrap();
    let endpoint = rig.open_on(ip, PORT);
    let server = meet(&endpoint, address);
    send_numbered(&endpoint, server, 0, 8);
    expect_from(&endpoint, server, 0, 8);
    loop {
        say("computing");
        let first = listen().parse().unwrap();
        expect_from(&endpoint, server, first, 8);
        burst(&endpoint, server, first)();
    }
}

/// After each reset the server speaks first, although it cannot call. At last the clients are killed.
fn serve_through_resets(server: &Endpoint, clients: &mut [(&Host, Peer, Process)]) {
    for (_, peer, _) in &*clients {
        send_numbered(server, *peer, 0, 8);
    }
    for round in 0..4 {
        for (host, _, process) in &mut *clients {
            idle_during(server, || process.expect("computing"));
            if round % 2 == 1 {
                host.reset();
            }
        }
        if round == 1 {
            // The clients call again by themselves, or they would be taken for dead.
            idle(server, Duration::from_secs(1));
        }
        let mut checks = Vec::new();
        for (index, (host, peer, process)) in clients.iter_mut().enumerate() {
            let first = 1000 * index + BURST * round;
            send_numbered(server, *peer, first, 8);
            checks.push(burst(server, *peer, first));
            process.tell(first);
            if round >= 2 {
                host.reset();
            }
        }
        checks.into_iter().for_each(|check| check());
    }
    for (_, peer, process) in clients {
        idle_during(server, || process.expect("computing"));
        let send = server.send(*peer, server.buffer(8).unwrap()).tag(1).matched().start().unwrap();
        process.kill();
        let start = Instant::now();
        let failed = send.wait(PATIENCE).map(drop).unwrap_err();
        assert!(start.elapsed() < SLACK, "after {:?}: {failed}", start.elapsed());
    }
}

fn two_clients_may_have_one_private_address(rig: Rig) {
    let client = program(|argument| client(rig, argument));
    let (Some(first), Some(second)) = (Host::new(1), Host::new(2)) else { return };
    let server = rig.open_on("0.0.0.0", PORT);
    let mut clients = [&first, &second].map(|host| {
        host.translate(PRIVATE);
        let process = host.start(&client, format!("{PRIVATE} fi_sockaddr_in://{}:{PORT}", host.near));
        let (peer, address) = meet_stranger(&server);
        assert_eq!(address.as_socket().unwrap().ip().to_string(), host.far);
        (host, peer, process)
    });
    serve_through_resets(&server, &mut clients);
}

fn a_translated_client_goes_by_its_own_name_if_that_is_known(rig: Rig) {
    let client = program(|argument| client(rig, argument));
    let Some(host) = Host::new(1) else { return };
    host.translate(PRIVATE);
    let server = rig.open_on(&host.near, None);
    let peer = server.add_peer_at(PRIVATE, PORT).unwrap();
    let process = host.start(&client, format!("{PRIVATE} {}", server.address()));
    let done = server.receive(server.buffer(8).unwrap()).from(peer).wait(PATIENCE).unwrap();
    assert_eq!((done.sender, done.stranger), (Some(peer), None));
    serve_through_resets(&server, &mut [(&host, peer, process)]);
}

fn a_forwarded_port_works_through_resets(rig: Rig) {
    let client = program(|argument| client(rig, argument));
    let Some(host) = Host::new(1) else { return };
    host.refuse_connections("drop");
    let server = rig.open_on("127.0.0.1", None);
    let process = host.start(&client, format!("{} {}", host.far, forward(&host.near, server.address())));
    serve_through_resets(&server, &mut [(&host, meet_stranger(&server).0, process)]);
}

fn a_client_that_drops_connections_works_through_resets(rig: Rig) {
    serve_behind_firewall(rig, "drop");
}

fn a_client_that_rejects_connections_works_through_resets(rig: Rig) {
    serve_behind_firewall(rig, "reject with tcp reset");
}

fn serve_behind_firewall(rig: Rig, verdict: &str) {
    let client = program(|argument| client(rig, argument));
    let Some(host) = Host::new(1) else { return };
    host.refuse_connections(verdict);
    let server = rig.open_on(&host.near, None);
    let process = host.start(&client, format!("{} {}", host.far, server.address()));
    let (peer, address) = meet_stranger(&server);
    assert_eq!(address.to_string(), format!("fi_sockaddr_in://{}:{PORT}", host.far));
    serve_through_resets(&server, &mut [(&host, peer, process)]);
}

fn a_key_passes_a_forwarded_port(rig: Rig) {
    let open = || Endpoint::open(&rig.hints().auth_key("secret")).unwrap();
    let client = program(|address| {
        let endpoint = open();
        let peer = meet(&endpoint, address);
        call(&endpoint, peer);
        echo(&endpoint, peer);
    });
    let server = open();
    let mut client = client.start(forward("127.0.0.1", server.address()));
    converse(&server, answer(&server));
    assert!(idle_during(&server, || client.wait()).success());
}
