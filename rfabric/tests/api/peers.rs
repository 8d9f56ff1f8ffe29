//! Handles to peers, callers, and news of both.

use std::time::Duration;

use futures_lite::StreamExt;
use rfabric::{Domain, Endpoint, ErrorKind, Hints, PeerEvent, PeerEvents};

use crate::{PATIENCE, client_of, greet, hints, manual, on_each_provider, on_tokio, pattern, received};

#[track_caller]
fn next(events: &mut PeerEvents) -> PeerEvent {
    events.wait(PATIENCE).unwrap().unwrap()
}

#[test]
fn a_removed_peer_is_an_error_for_ever_and_never_its_successor() {
    on_each_provider(|[(server, to_alice), (alice, to_server)]| {
        let eve = server.domain().endpoint().unwrap().enable().unwrap();
        alice.inject(to_server, None, b"request").unwrap();
        let sender = server.receive(server.buffer(8).unwrap()).wait(PATIENCE).unwrap().sender.unwrap();
        assert_eq!(server.add_peer(alice.address()), Ok(to_alice));
        server.remove_peer(to_alice).unwrap();
        assert_eq!(server.address_of(sender).as_ref(), Ok(alice.address()), "it was added twice");
        server.remove_peer(to_alice).unwrap();

        let to_eve = server.add_peer(eve.address()).unwrap();
        assert!(to_eve.number() == sender.number() && to_eve != sender);
        let again = server.add_peer(alice.address()).unwrap();
        let errors = [
            server.send(sender, server.buffer(1).unwrap()).post(0).unwrap_err().error,
            server.receive(server.buffer(1).unwrap()).from(sender).post(0).unwrap_err().error,
            server.write_batch(sender).notify(None, "x").wait(PATIENCE).unwrap_err().error,
            server.inject(sender, None, b"x").unwrap_err(),
            server.address_of(sender).unwrap_err(),
            server.remove_peer(sender).unwrap_err(),
            server.evict(sender).unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.to_string().contains("has been removed")), "{errors:?}");
        server.inject(to_eve, None, b"for eve").unwrap();
        server.inject(again, None, b"for alice").unwrap();
        assert_eq!((received(&eve, 16), received(&alice, 16)), (b"for eve".to_vec(), b"for alice".to_vec()));
    });
}

#[test]
fn what_waits_for_a_counter_keeps_its_peer_through_a_removal() {
    let domain = Domain::open(&hints("shm").triggers()).unwrap();
    let [server, alice, eve] = [(); 3].map(|()| domain.endpoint().unwrap().enable().unwrap());
    let (counter, to_alice) = (domain.counter().unwrap(), server.add_peer(alice.address()).unwrap());
    let sending = server.send(to_alice, domain.buffer_from("hers").unwrap()).after(&counter, 1).start().unwrap();
    server.remove_peer(to_alice).unwrap();
    assert_ne!(server.add_peer(eve.address()).unwrap().number(), to_alice.number());
    assert!(server.peer_numbered(to_alice.number()).is_err());
    counter.add(1).unwrap();
    sending.wait(PATIENCE).unwrap();
    assert_eq!(received(&alice, 8), b"hers");
    assert_eq!(server.add_peer(server.address()).unwrap().number(), to_alice.number(), "the number is free again");
}

#[test]
fn a_caller_is_answered_with_no_bookkeeping_also_when_it_asks_too_much() {
    for provider in ["tcp", "shm", "auto"] {
        let server = Endpoint::open(&hints(provider).strangers()).unwrap();
        let (client, to_server) = client_of(&server, &hints(provider));
        client.inject(to_server, None, b"ping").unwrap();
        let caller = server.receive(server.buffer(8).unwrap()).wait(PATIENCE).unwrap().reply_to.unwrap();
        assert!(caller.is_caller() && server.address_of(caller).as_ref() == Ok(client.address()));
        server.inject(caller, None, b"pong").unwrap();
        assert_eq!(received(&client, 8), b"pong");

        for len in [100, 1 << 20] {
            client.send(to_server, client.buffer(len).unwrap()).tag(5).data(6).post(0).unwrap();
            let failed = server.receive(server.buffer(8).unwrap()).ignore(!0).wait(PATIENCE).unwrap_err();
            let message = failed.message.unwrap();
            assert_eq!((message.len, message.tag, message.data, message.reply_to), (len, 5, Some(6), Some(caller)));
            assert_eq!(
                (failed.error.kind(), message.stranger.as_deref()),
                (ErrorKind::Truncated, Some(client.address()))
            );
        }
        assert!(server.peer_numbered(0).is_err(), "nothing was added");
    }
}

#[test]
fn a_failed_receive_names_an_added_sender() {
    on_each_provider(|[(a, to_b), (b, to_a)]| {
        a.inject(to_b, None, &pattern(50)).unwrap();
        let message = b.receive(b.buffer(8).unwrap()).wait(PATIENCE).unwrap_err().message.unwrap();
        assert_eq!((message.len, message.sender, message.reply_to), (50, Some(to_a), Some(to_a)));
    });
}

/// Hints for an endpoint at the address that `endpoint` has, once that has closed.
fn successor_of(endpoint: &Endpoint, provider: &str) -> Hints {
    manual(provider).bind_address(endpoint.address().clone())
}

#[test]
fn a_caller_that_has_gone_is_not_its_successor_at_that_address() {
    for provider in ["tcp", "shm"] {
        let server = Endpoint::open(&manual(provider).strangers()).unwrap();
        let mut events = server.peer_events().unwrap();
        let (alice, to_server) = client_of(&server, &manual(provider));
        for text in [b"early", b"later"] {
            alice.inject(to_server, None, text).unwrap();
        }
        let reply_to = || server.receive(server.buffer(8).unwrap()).wait(PATIENCE).unwrap().reply_to.unwrap();
        let (early, successor) = (reply_to(), successor_of(&alice, provider));
        drop(alice);
        assert!(matches!(next(&mut events), PeerEvent::Reached { peer, .. } if peer == early));
        assert!(matches!(next(&mut events), PeerEvent::Lost { peer, .. } if peer == early));

        let (_eve, _) = client_of(&server, &successor);
        assert!(matches!(next(&mut events), PeerEvent::Reached { peer, .. } if peer != early));
        assert_eq!(reply_to(), early);
        assert_eq!(server.inject(early, None, b"secret").unwrap_err().kind(), ErrorKind::NotConnected);
    }
}

#[test]
fn an_added_peer_is_reached_lost_and_restarted_on_every_kind_of_endpoint() {
    type Open = fn(&Domain) -> Endpoint;
    let kinds: [(_, Open); 4] = [
        (manual("tcp"), |domain| domain.endpoint().unwrap().enable().unwrap()),
        (manual("shm"), |domain| domain.endpoint().unwrap().enable().unwrap()),
        (manual("auto").contexts(), |domain| domain.contexts(2).unwrap().remove(1)),
        (manual("tcp"), |domain| domain.sharing_receives(2).unwrap().remove(1)),
    ];
    for (hints, open) in kinds {
        let (ours, first) = (open(&Domain::open(&hints).unwrap()), Endpoint::open(&hints).unwrap());
        let (added, successor) = (ours.add_peer(first.address()).unwrap(), hints.bind_address(first.address().clone()));
        greet(&ours, added, &first);
        let mut events = ours.peer_events().unwrap();
        let is_it = |peer, address| peer == added && Ok(address) == ours.address_of(added);
        assert!(matches!(next(&mut events), PeerEvent::Reached { peer, address, .. } if is_it(peer, address.clone())));
        assert_eq!(events.wait(Duration::from_millis(2)).unwrap_err().kind(), ErrorKind::TimedOut);

        on_tokio(first.close()).unwrap();
        let PeerEvent::Lost { peer, error, .. } = next(&mut events) else { panic!("it is not lost") };
        assert!(peer == added && error.to_string().contains("has closed"), "{error}");
        let second = Endpoint::open(&successor).unwrap();
        greet(&ours, ours.add_peer(second.address()).unwrap(), &second);
        assert!(matches!(next(&mut events), PeerEvent::Restarted { peer, .. } if peer == added));
        drop(ours);
        assert_eq!(on_tokio(events.count()), 0);
    }
}

#[test]
fn a_connection_and_a_datagram_endpoint_have_events_too() {
    let domain = Domain::open(&Hints::new().connected().provider("tcp").bind("127.0.0.1", None)).unwrap();
    let listener = domain.listen().unwrap();
    let calling = domain.connect(&listener.address().unwrap(), b"").unwrap();
    let server = listener.wait_caller(PATIENCE).unwrap().accept(b"").unwrap().wait(PATIENCE).unwrap();
    let (client, events) = (calling.wait(PATIENCE).unwrap(), server.peer_events().unwrap());
    client.inject(client.peer(), None, b"hi").unwrap();
    assert_eq!(server.receive(server.buffer(2).unwrap()).wait(PATIENCE).unwrap().reply_to, Some(server.peer()));
    on_tokio(client.close()).unwrap();
    let events: Vec<_> = on_tokio(events.collect());
    assert!(matches!(events[..], [PeerEvent::Reached { .. }, PeerEvent::Lost { peer, .. }] if peer == server.peer()));

    let endpoint =
        Endpoint::open(&Hints::new().provider("udp").bind("127.0.0.1", None).datagrams().strangers()).unwrap();
    let (mut events, socket) = (endpoint.peer_events().unwrap(), std::net::UdpSocket::bind("127.0.0.1:0").unwrap());
    socket.send_to(b"ping", endpoint.address().as_socket().unwrap()).unwrap();
    let PeerEvent::Reached { peer, address, .. } = next(&mut events) else { panic!("it is not reached") };
    assert_eq!(address, socket.local_addr().unwrap().into());
    assert_eq!(endpoint.receive(endpoint.buffer(4).unwrap()).wait(PATIENCE).unwrap().reply_to, Some(peer));
    endpoint.inject(peer, None, b"pong").unwrap();
    assert_eq!(socket.recv(&mut [0; 8]).unwrap(), 4);
}

#[test]
fn news_that_is_read_late_names_the_handle_that_the_peer_had_then() {
    for provider in ["tcp", "shm"] {
        let (ours, theirs) = (Endpoint::open(&manual(provider)).unwrap(), Endpoint::open(&manual(provider)).unwrap());
        let mut events = ours.peer_events().unwrap();
        let mut their_events = theirs.peer_events().unwrap();
        let handles = [(); 2].map(|()| {
            let peer = ours.add_peer(theirs.address()).unwrap();
            greet(&ours, peer, &theirs);
            ours.evict(peer).unwrap();
            while !matches!(next(&mut their_events), PeerEvent::Lost { .. }) {}
            peer
        });
        ours.add_peer(theirs.address()).unwrap();
        for handle in handles {
            assert!(matches!(next(&mut events), PeerEvent::Reached { peer, .. } if peer == handle));
            assert!(matches!(next(&mut events), PeerEvent::Lost { peer, .. } if peer == handle));
        }
    }
}

/// As in a server that has a task for each caller.
#[test]
fn a_caller_that_has_gone_leaves_no_receive_and_its_messages_can_be_dropped() {
    for provider in ["tcp", "shm"] {
        let server = Endpoint::open(&manual(provider).strangers()).unwrap();
        let (alice, to_server) = client_of(&server, &manual(provider));
        let receive = |tag| server.receive(server.buffer(8).unwrap()).tag(tag);
        (1..=2).for_each(|tag| alice.inject(to_server, tag, b"alice").unwrap());
        let caller = receive(2).wait(PATIENCE).unwrap().reply_to.unwrap();
        let (hers, successor) = (receive(3).from(caller).start().unwrap(), successor_of(&alice, provider));
        drop(alice);
        assert_eq!(hers.wait(PATIENCE).unwrap_err().error.kind(), ErrorKind::Canceled);

        let (eve, to_server) = client_of(&server, &successor);
        (1..=2).for_each(|tag| eve.inject(to_server, tag, b"eve").unwrap());
        receive(2).wait(PATIENCE).unwrap();
        server.evict(caller).unwrap();
        assert_eq!(&receive(1).wait(PATIENCE).unwrap().buffer[..], b"eve");
    }
}
