//! Several workers at one address: the contexts of a scalable endpoint, and connections with queues of their own.

use std::time::{Duration, Instant};

use rfabric::{Connection, Domain, Endpoint, Hints, Peer};

use crate::addresses::PRIVATE;
use crate::connections::{accept, connect, domain};
use crate::holdings::descriptors;
use crate::hosts::{Host, forward};
use crate::process::{listen, program, say};
use crate::rig::*;

on!([shm, auto, tcp, encrypted, gni_sim]:
    every_context_reaches_every_other_in_order_and_by_one_name,
    a_context_that_closes_never_has_its_former_buffer_delivered,
    a_context_keeps_its_messages_when_its_process_exits_at_once,
    eviction_ends_the_sessions_of_every_context,
    connections_with_their_own_queues_last_through_suspensions_once_the_listener_has_closed,
    a_connection_that_is_accepted_and_dropped_is_seen_to_open_and_end,
    an_accept_needs_no_help_from_its_caller,
    a_caller_is_accepted_after_its_listener_has_closed,
    workers_go_with_their_connections,
);
on!([shm, auto, tcp, encrypted]: contexts_last_through_suspensions);
on!([auto, tcp]:
    contexts_are_matched_by_any_of_their_addresses,
    contexts_that_cannot_be_called_call_back,
    every_context_answers_a_caller_that_cannot_be_called,
    a_forwarded_port_leads_to_every_worker_through_resets,
    a_listeners_port_is_free_as_soon_as_it_has_accepted_and_closed,
    few_file_descriptors_mean_fewer_workers,
);
on!(hastily [auto, tcp]: contexts_wait_for_a_silent_peer_at_the_same_time);
on!([tcp]: a_caller_keeps_the_port_that_it_has_chosen);

const CONTEXTS: usize = 4;

fn open(hints: Hints, count: usize) -> Vec<Endpoint> {
    Domain::open(&hints.contexts()).unwrap().contexts(count).unwrap()
}

#[track_caller]
fn expect_from(endpoint: &Endpoint, peer: Peer, tag: usize, number: usize, len: usize) {
    let done = endpoint.receive(endpoint.buffer(len).unwrap()).from(peer).tag(tag as u64).wait(PATIENCE);
    let done = done.unwrap_or_else(|failed| panic!("message {number} of context {tag}: {failed}"));
    assert!(done.buffer[..] == numbered(number, len), "message {number} starts with {:?}", done.buffer.get(..8));
    assert_eq!(done.sender, Some(peer));
}

/// Each context sends each size to each of the peer's, and receives as much, on a thread of its own.
fn all_to_all(contexts: &[Endpoint], peer: Peer) {
    let trade = |index: usize, context: &Endpoint| {
        let mut sends = Vec::new();
        for (number, len) in SIZES.into_iter().enumerate() {
            for to in 0..contexts.len() {
                let bytes = context.buffer_from(numbered(10 * to + number, len)).unwrap();
                sends.push(
                    context.send(context.context_of(peer, to).unwrap(), bytes).tag(index as u64).start().unwrap(),
                );
            }
        }
        for from in 0..contexts.len() {
            for (number, len) in SIZES.into_iter().enumerate() {
                expect_from(context, peer, from, 10 * index + number, len);
            }
        }
        sends.into_iter().for_each(|send| _ = send.wait(PATIENCE).unwrap());
    };
    std::thread::scope(|scope| {
        for (index, context) in contexts.iter().enumerate() {
            scope.spawn(move || trade(index, context));
        }
    });
}

/// Meets the peer that it is told of, and then does as it is told.
fn obey(rig: Rig) {
    let contexts = open(rig.hints(), CONTEXTS);
    say(contexts[0].address());
    let other = listen();
    let peer = if other == "itself" {
        contexts[0].add_peer(contexts[0].address()).unwrap()
    } else {
        meet(&contexts[0], &other)
    };
    loop {
        say("ready");
        match &*listen() {
            "suspend" => rfabric::suspend(Some(PATIENCE)).unwrap(),
            "resume" => rfabric::resume().unwrap(),
            _ => all_to_all(&contexts, peer),
        }
    }
}

fn every_context_reaches_every_other_in_order_and_by_one_name(rig: Rig) {
    let side = program(|_| obey(rig));
    let start = |workers| side.start_under(&[&format!("FI_RFABRIC_WORKERS={workers}")], "");
    for workers in [[4, 4], [1, 4], [3, 2]] {
        let mut sides = workers.map(start);
        let addresses = sides.each_mut().map(|side| side.hear());
        sides.iter_mut().zip(addresses.iter().rev()).for_each(|(side, other)| side.tell(other));
        for order in ["trade", "trade"] {
            sides.iter_mut().for_each(|side| side.expect("ready"));
            sides.iter_mut().for_each(|side| side.tell(order));
        }
        sides.iter_mut().for_each(|side| side.expect("ready"));
    }
    let mut alone = start(3);
    alone.hear();
    for order in ["itself", "trade", "suspend", "resume", "trade"] {
        alone.tell(order);
        alone.expect("ready");
    }
}

fn contexts_last_through_suspensions(rig: Rig) {
    let side = program(|_| obey(rig));
    let mut sides = [side.start(""), side.start("")];
    let addresses = sides.each_mut().map(|side| side.hear());
    for (side, other) in sides.iter_mut().zip(addresses.iter().rev()) {
        side.tell(other);
        side.expect("ready");
    }
    for suspended in [&[0][..], &[1], &[0, 1]] {
        for &side in suspended {
            sides[side].tell("suspend");
            sides[side].expect("ready");
        }
        // The other side's first calls, and then its next messages, find this one suspended.
        let (running, resuming): (Vec<_>, Vec<_>) = (0..2).partition(|side| !suspended.contains(side));
        running.iter().for_each(|&side| sides[side].tell("trade"));
        std::thread::sleep(Duration::from_millis(50));
        for side in resuming {
            sides[side].tell("resume");
            sides[side].expect("ready");
            sides[side].tell("trade");
        }
        sides.iter_mut().for_each(|side| side.expect("ready"));
    }
}

fn a_context_keeps_its_messages_when_its_process_exits_at_once(rig: Rig) {
    let sender = program(|address| {
        let contexts = open(rig.hints(), CONTEXTS);
        let peer = meet(&contexts[0], address);
        for (index, context) in contexts.iter().enumerate() {
            context
                .inject(context.context_of(peer, (index + 1) % CONTEXTS).unwrap(), None, &numbered(index, 8))
                .unwrap();
        }
        std::process::exit(0);
    });
    let contexts = open(rig.hints(), CONTEXTS);
    assert!(sender.start(contexts[0].address()).wait().success());
    (0..CONTEXTS).for_each(|index| expect_numbered(&contexts[(index + 1) % CONTEXTS], index, 8));
}

fn a_context_that_closes_never_has_its_former_buffer_delivered(rig: Rig) {
    const LEN: usize = 100_000;
    let (receiver, mut contexts) = (rig.open(), open(rig.hints(), 2));
    let peer = contexts[0].add_peer(receiver.address()).unwrap();
    let closing = contexts.remove(0);
    idle_during(&receiver, || send_numbered(&closing, peer, 0, 8));
    expect_numbered(&receiver, 0, 8);
    let send = closing.send(peer, closing.buffer_from(numbered(1, LEN)).unwrap()).start().unwrap();
    idle(&receiver, Duration::from_millis(20));
    drop((send, closing));
    let _reused = [(); 4].map(|()| contexts[0].buffer_from(numbered(2, LEN)).unwrap());
    idle_during(&contexts[0], || expect_numbered(&receiver, 1, LEN));
}

fn eviction_ends_the_sessions_of_every_context(rig: Rig) {
    let (server, contexts) = (Endpoint::open(&rig.hints().strangers()).unwrap(), open(rig.hints(), CONTEXTS));
    let peer = contexts[0].add_peer(server.address()).unwrap();
    let callers = contexts.iter().rev().map(|context| {
        let send = context.send(peer, context.buffer(8).unwrap()).start().unwrap();
        let done = server.receive(server.buffer(8).unwrap()).wait(PATIENCE).unwrap();
        send.wait(PATIENCE).unwrap();
        assert_eq!(done.stranger.as_deref(), Some(context.address()));
        done.reply_to.unwrap()
    });
    let callers: Vec<_> = callers.collect();
    assert!(callers.iter().all(|&caller| caller == callers[0]), "{callers:?}");
    idle_during(&contexts[0], || send_numbered(&server, callers[0], 5, 8));
    expect_numbered(&contexts[0], 5, 8);

    let unmatched =
        |context: &Endpoint| context.send(peer, context.buffer(8).unwrap()).tag(1).matched().start().unwrap();
    let sends: Vec<_> = contexts.iter().map(unmatched).collect();
    idle(&server, Duration::from_millis(20));
    server.evict(callers[0]).unwrap();
    sends.into_iter().for_each(|send| _ = send.wait(PATIENCE).map(drop).unwrap_err());
}

fn contexts_are_matched_by_any_of_their_addresses(rig: Rig) {
    let Some(_link) = Host::new(1) else { return };
    for (port, speaks_first) in [(PORT, false), (PORT + 1, true)] {
        let (plain, contexts) = (rig.open(), open(rig.hints().bind("0.0.0.0", port), CONTEXTS));
        assert!(!contexts[0].address().as_socket().unwrap().ip().is_loopback());
        let (alias, peer) =
            (plain.add_peer_at("127.0.0.1", port).unwrap(), contexts[0].add_peer(plain.address()).unwrap());
        if speaks_first {
            send_numbered(&plain, alias, 0, 8);
        }
        for (index, context) in contexts.iter().enumerate().rev() {
            let send = context.send(peer, context.buffer_from(numbered(index, 8)).unwrap()).tag(1).start().unwrap();
            expect_from(&plain, alias, 1, index, 8);
            send.wait(PATIENCE).unwrap();
        }
    }
}

/// Keeps calls from reaching `host`, and gives the address that a process there has.
fn obstruct<'a>(host: &'a Host, obstacle: &str) -> &'a str {
    if matches!(obstacle, "translate" | "known") {
        host.translate(PRIVATE);
        PRIVATE
    } else {
        host.refuse_connections(obstacle);
        &host.far
    }
}

/// Receives a message from the peer that is `known`, or else from a stranger, and gives that peer.
fn hear_caller(server: &Endpoint, known: Option<Peer>) -> Peer {
    let receive = server.receive(server.buffer(8).unwrap());
    let done = if let Some(known) = known { receive.from(known) } else { receive }.wait(PATIENCE).unwrap();
    known.unwrap_or_else(|| server.add_peer(&done.stranger.unwrap()).unwrap())
}

fn contexts_that_cannot_be_called_call_back(rig: Rig) {
    let client = program(|argument| {
        let (ip, server) = argument.split_once(' ').unwrap();
        let contexts = open(rig.hints().bind(ip, PORT), CONTEXTS);
        let server = meet(&contexts[0], server);
        send_numbered(&contexts[1], server, 0, 8);
        contexts.iter().enumerate().rev().for_each(|(index, context)| expect_numbered(context, index, 8));
    });
    let cases =
        [("drop", 4), ("reject with tcp reset", 4), ("translate", 4), ("translate", 2), ("translate", 1), ("known", 4)];
    for (number, (obstacle, workers)) in (1..).zip(cases) {
        println!("{obstacle}, with {workers} workers");
        let Some(host) = Host::new(number) else { return };
        let ip = obstruct(&host, obstacle);
        // It has an address vector that can name contexts, and only one worker calls or is called.
        let server = open(rig.hints().strangers().bind(&host.near, None), CONTEXTS).remove(0);
        let known = (obstacle == "known").then(|| server.add_peer_at(PRIVATE, PORT).unwrap());
        let argument = format!("{ip} {}", server.address());
        let mut client = host.start_with(&[&format!("FI_RFABRIC_WORKERS={workers}")], &client, argument);
        let peer = hear_caller(&server, known);
        (0..CONTEXTS).rev().for_each(|index| send_numbered(&server, server.context_of(peer, index).unwrap(), index, 8));
        assert!(idle_during(&server, || client.wait()).success());
    }
}

fn every_context_answers_a_caller_that_cannot_be_called(rig: Rig) {
    let client = program(|argument| {
        let [ip, server, count, called] = argument.split(' ').collect::<Vec<_>>()[..] else { panic!("{argument}") };
        let contexts = open(rig.hints().bind(ip, PORT), count.parse().unwrap());
        let (last, server) = (contexts.last().unwrap(), meet(&contexts[0], server));
        send_numbered(last, last.context_of(server, called.parse().unwrap()).unwrap(), 0, 8);
        for context in &contexts {
            (0..CONTEXTS).for_each(|index| expect_from(context, server, index, index, 8));
        }
    });
    let obstacles = ["drop", "reject with tcp reset", "translate", "known"];
    let cases = obstacles.into_iter().flat_map(|obstacle| [(obstacle, 1, 0), (obstacle, 2, 1)]);
    for (number, (obstacle, count, called)) in (1..).zip(cases) {
        println!("{obstacle}, where the last of {count} contexts calls context {called}");
        let Some(host) = Host::new(number) else { return };
        let ip = obstruct(&host, obstacle);
        let server = open(rig.hints().strangers().bind(&host.near, None), CONTEXTS);
        let known = (obstacle == "known").then(|| server[0].add_peer_at(PRIVATE, PORT).unwrap());
        let mut client = host.start_with(&[], &client, format!("{ip} {} {count} {called}", server[0].address()));
        let peer = hear_caller(&server[called], known);
        std::thread::scope(|scope| {
            for (index, context) in server.iter().enumerate() {
                scope.spawn(move || {
                    for target in (0..count).rev().map(|target| context.context_of(peer, target).unwrap()) {
                        let buffer = context.buffer_from(numbered(index, 8)).unwrap();
                        context.send(target, buffer).tag(index as u64).wait(PATIENCE).unwrap();
                    }
                });
            }
        });
        assert!(idle_during(&server[0], || client.wait()).success());
    }
}

fn a_forwarded_port_leads_to_every_worker_through_resets(rig: Rig) {
    let client = program(|argument| {
        let (ip, server) = argument.split_once(' ').unwrap();
        let domain = domain(rig, ip, None);
        let connections = [(); 3].map(|()| connect(&domain, server));
        for _ in 0..2 {
            connections.iter().for_each(|it| echo(it, it.peer()));
        }
    });
    let Some(host) = Host::new(1) else { return };
    host.refuse_connections("drop");
    let listener = domain(rig, "127.0.0.1", None).listen().unwrap();
    let mut client = host.start(&client, format!("{} {}", host.far, forward(&host.near, &listener.address().unwrap())));
    let connections = [(); 3].map(|()| accept(&listener));
    connections.iter().for_each(|it| converse(it, it.peer()));
    host.reset();
    connections.iter().for_each(|it| converse(it, it.peer()));
    assert!(client.wait().success());
}

fn connections_with_their_own_queues_last_through_suspensions_once_the_listener_has_closed(rig: Rig) {
    let part = program(|address| {
        let domain = domain(rig, "127.0.0.1", None);
        let connections = if address.is_empty() {
            let listener = domain.listen().unwrap();
            say(listener.address().unwrap());
            // The listener closes before the last has been completed.
            let accepts = [(); 3].map(|()| listener.wait_caller(PATIENCE).unwrap().accept(b"hello").unwrap());
            drop(listener);
            accepts.map(|it| it.wait(PATIENCE).unwrap())
        } else {
            let calls = [(); 3].map(|()| domain.connect(&address.parse().unwrap(), b"").unwrap());
            calls.map(|it| it.wait(PATIENCE).inspect(|it| assert_eq!(it.greeting(), b"hello")).unwrap())
        };
        let on_each = |work: fn(&Endpoint, Peer)| {
            std::thread::scope(|scope| connections.iter().for_each(|it| _ = scope.spawn(move || work(it, it.peer()))));
        };
        loop {
            say("ready");
            match &*listen() {
                "suspend" => rfabric::suspend(Some(PATIENCE)).unwrap(),
                "resume" => rfabric::resume().unwrap(),
                "converse" => on_each(converse),
                _ => on_each(echo),
            }
            assert!(connections.iter().all(|it| !it.ends_within(Duration::ZERO)));
        }
    });
    let mut server = part.start("");
    let client = part.start(server.hear());
    let mut sides = [server, client];
    sides.iter_mut().for_each(|side| side.expect("ready"));
    for suspended in [&[][..], &[0], &[1], &[0, 1], &[1, 0]] {
        for order in ["suspend", "resume"] {
            for &side in suspended {
                sides[side].tell(order);
                sides[side].expect("ready");
            }
        }
        sides.iter_mut().zip(["converse", "echo"]).for_each(|(side, order)| side.tell(order));
        sides.iter_mut().for_each(|side| side.expect("ready"));
    }
}

/// A listener, and both ends of the connection that has taken its first worker.
fn busy_listener(domain: &Domain) -> (rfabric::Listener, [Connection; 2]) {
    let listener = domain.listen().unwrap();
    let calling = domain.connect(&listener.address().unwrap(), b"").unwrap();
    let ends = [accept(&listener), calling.wait(PATIENCE).unwrap()];
    (listener, ends)
}

fn a_connection_that_is_accepted_and_dropped_is_seen_to_open_and_end(rig: Rig) {
    let domain = domain(rig, "127.0.0.1", None);
    let (listener, _ends) = busy_listener(&domain);
    let calling = domain.connect(&listener.address().unwrap(), b"").unwrap();
    drop(listener.wait_caller(PATIENCE).unwrap().accept(b"brief").unwrap());
    let connection = calling.wait(PATIENCE).unwrap();
    assert_eq!(connection.greeting(), b"brief");
    assert!(connection.ends_within(PATIENCE));
}

fn an_accept_needs_no_help_from_its_caller(rig: Rig) {
    let client = program(|address| expect_numbered(&connect(&domain(rig, "127.0.0.1", None), address), 5, 8));
    let (listener, _ends) = busy_listener(&domain(rig, "127.0.0.1", None));
    let mut client = client.start(listener.address().unwrap());
    let caller = listener.wait_caller(PATIENCE).unwrap();
    freeze(&client);
    let connection = caller.accept(b"").unwrap().wait(PATIENCE).unwrap();
    drop(listener);
    thaw(&client);
    send_numbered(&connection, connection.peer(), 5, 8);
    assert!(idle_during(&connection, || client.wait()).success());
}

fn a_caller_is_accepted_after_its_listener_has_closed(rig: Rig) {
    let domain = domain(rig, "127.0.0.1", None);
    let (listener, _ends) = busy_listener(&domain);
    let calling = domain.connect(&listener.address().unwrap(), b"").unwrap();
    let accepting = listener.wait_caller(PATIENCE).unwrap().accept(b"").unwrap();
    drop(listener);
    let [server, client] = [accepting, calling].map(|it| it.wait(PATIENCE).unwrap());
    send_numbered(&client, client.peer(), 3, 8);
    expect_numbered(&server, 3, 8);
}

fn a_listeners_port_is_free_as_soon_as_it_has_accepted_and_closed(rig: Rig) {
    let (servers, clients) = (domain(rig, "127.0.0.1", PORT), domain(rig, "127.0.0.1", None));
    let mut ends = Vec::new();
    for _ in 0..10 {
        let listener = servers.listen().unwrap();
        for _ in 0..2 {
            ends.push(clients.connect(&listener.address().unwrap(), b"").unwrap());
            ends.push(listener.wait_caller(PATIENCE).unwrap().accept(b"").unwrap());
        }
    }
    let ends = Vec::from_iter(ends.into_iter().map(|end| end.wait(PATIENCE)));
    assert!(ends.iter().all(Result::is_ok));
}

fn a_caller_keeps_the_port_that_it_has_chosen(rig: Rig) {
    let (listener, _ends) = busy_listener(&domain(rig, "127.0.0.1", None));
    let calling = domain(rig, "127.0.0.1", PORT).connect(&listener.address().unwrap(), b"").unwrap();
    let (server, client) = (accept(&listener), calling.wait(PATIENCE).unwrap());
    send_numbered(&client, client.peer(), 3, 8);
    expect_numbered(&server, 3, 8);
    let sockets = std::fs::read_to_string("/proc/self/net/tcp").unwrap();
    let is_from_port = |fields: Vec<&str>| fields[1].ends_with(&format!(":{PORT:04X}")) && fields[3] == "01";
    assert!(sockets.lines().any(|line| is_from_port(line.split_whitespace().collect())), "{sockets}");
}

fn contexts_wait_for_a_silent_peer_at_the_same_time(rig: Rig) {
    let peer = program(|_| {
        let endpoint = rig.open();
        say(endpoint.address());
        listen();
    });
    let mut peer = peer.start("");
    let (address, contexts) = (peer.hear(), open(rig.hints(), 2 * CONTEXTS));
    freeze(&peer);
    let silent = meet(&contexts[0], &address);
    contexts.iter().for_each(|context| context.inject(silent, None, b"last words").unwrap());
    let start = Instant::now();
    drop(contexts);
    assert!(start.elapsed() < peer_timeout() + SLACK, "after {:?}", start.elapsed());
}

fn few_file_descriptors_mean_fewer_workers(rig: Rig) {
    become_ordinary_user(Some(1024));
    let (senders, peers) = (open(rig.hints(), 16), [(); 3].map(|()| open(rig.hints(), 16)));
    for receivers in &peers {
        let peer = senders[0].add_peer(receivers[0].address()).unwrap();
        for sender in &senders {
            for (index, receiver) in receivers.iter().enumerate() {
                send_numbered(sender, sender.context_of(peer, index).unwrap(), index, 8);
                expect_numbered(receiver, index, 8);
            }
        }
    }
}

fn workers_go_with_their_connections(rig: Rig) {
    let domain = domain(rig, "127.0.0.1", None);
    let (listener, ends) = busy_listener(&domain);
    let round = || {
        let connect = |_| {
            let calling = domain.connect(&listener.address().unwrap(), b"").unwrap();
            [accept(&listener), calling.wait(PATIENCE).unwrap()]
        };
        // More than there can be workers.
        for [server, client] in &Vec::from_iter((0..70).map(connect)) {
            send_numbered(client, client.peer(), 3, 8);
            expect_numbered(server, 3, 8);
        }
    };
    let before = descriptors();
    round();
    round();
    // The first workers get their timers when they first need them.
    assert!(
        idle_until(&ends[0], || descriptors() <= before + 8),
        "{before} file descriptors have become {}",
        descriptors()
    );
}
