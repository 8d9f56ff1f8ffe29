//! A peer that makes no call, beside one that does.

use std::time::Duration;

use rfabric::{Endpoint, ErrorKind, Event, PeerEvent, Rights};

use crate::{PATIENCE, client_of, connected, manual, received};

#[test]
fn a_stalled_sender_cannot_keep_the_receives_and_loses_nothing() {
    const HELD: usize = 8;
    let message = |number: usize| vec![number as u8; 1 << 20];
    for capacity in [1024, 1 << 20] {
        let [(slow, to_server), (server, _)] = connected(&manual("tcp"));
        let (other, from_other) = client_of(&server, &manual("tcp"));
        (0..HELD).for_each(|id| server.receive(server.buffer(capacity).unwrap()).post(id as u64).unwrap());
        (0..HELD + 2).for_each(|it| slow.send(to_server, slow.buffer_from(message(it)).unwrap()).post(0).unwrap());
        slow.inject(to_server, 9, b"mark").unwrap();
        server.receive(server.buffer(8).unwrap()).tag(9).wait(PATIENCE).unwrap();

        // It loses its newest receives first, and keeps the one that nobody needs.
        (1..HELD).for_each(|_| other.inject(from_other, None, b"urgent").unwrap());
        for id in (1..HELD).rev() {
            let Event::Done(done) = server.wait_event(PATIENCE).unwrap() else { panic!("a receive has failed") };
            assert_eq!((done.id, &done.buffer[..]), (id as u64, &b"urgent"[..]));
        }
        other.inject(from_other, None, b"later").unwrap();
        assert_eq!(received(&server, 8), b"later");

        let waking = std::thread::spawn(move || (0..HELD + 2).for_each(|_| _ = slow.wait_event(PATIENCE).unwrap()));
        for number in 0..HELD + 2 {
            let buffer = match server.wait_event(PATIENCE).unwrap() {
                Event::Done(done) => done.buffer,
                Event::Failed(failed) if failed.error.kind() == ErrorKind::Truncated => failed.buffer.unwrap(),
                other => panic!("{other:?}"),
            };
            assert!(buffer[..] == message(number)[..capacity], "message {number}");
            server.receive(buffer).post(0).unwrap();
        }
        waking.join().unwrap();
    }
}

#[test]
fn a_stalled_peer_fills_only_its_own_queue_until_it_is_evicted() {
    for provider in ["tcp", "shm"] {
        let [(ours, stalled), (theirs, to_us)] = connected(&manual(provider));
        let (healthy, _) = client_of(&ours, &manual(provider));
        let (to_healthy, region) =
            (ours.add_peer(healthy.address()).unwrap(), theirs.expose(8, Rights::Write).unwrap());
        let mut events = ours.peer_events().unwrap();
        theirs.inject(to_us, 1, b"unread").unwrap();
        let write = ours.write(stalled, region.key(), ours.buffer(8).unwrap()).start().unwrap();
        let directed = ours.receive(ours.buffer(8).unwrap()).from(stalled).start().unwrap();
        let batch = ours.write_batch(stalled).pages(&ours.share([0; 8]).unwrap(), region.key(), 8, [(0, 0)]);
        let mut accesses = Some((write, batch.start().unwrap()));
        // There they need no call of the target's.
        if let Some((write, batch)) = accesses.take_if(|_| provider == "shm") {
            write.wait(PATIENCE).unwrap();
            batch.wait(PATIENCE).unwrap();
        }
        let mut posted = 0;
        while ours.send(stalled, ours.buffer_from([]).unwrap()).matched().post(0).is_ok() {
            posted += 1;
        }
        assert_eq!(posted + if accesses.is_some() { 2 } else { 0 }, ours.info().tx.size);
        ours.send(to_healthy, ours.buffer_from("passes").unwrap()).post(1).unwrap();
        assert!(matches!(ours.wait_event(PATIENCE), Ok(Event::Done(done)) if done.id == 1));
        assert_eq!(received(&healthy, 8), b"passes");

        ours.evict(stalled).unwrap();
        if let Some((write, batch)) = accesses {
            let error = write.wait(PATIENCE).unwrap_err().error;
            assert!(error.kind() == ErrorKind::Canceled && error.to_string().contains("was evicted"), "{error}");
            assert_eq!(batch.wait(PATIENCE).unwrap_err().missing, [0]);
        }
        assert_eq!(directed.wait(PATIENCE).unwrap_err().error.kind(), ErrorKind::Canceled);
        (0..posted).for_each(|_| assert!(matches!(ours.wait_event(PATIENCE), Ok(Event::Failed(_)))));
        let unread = ours.receive(ours.buffer(8).unwrap()).tag(1).wait(Duration::ZERO);
        assert_eq!(unread.unwrap_err().error.kind(), ErrorKind::TimedOut);
        while !matches!(events.wait(PATIENCE).unwrap(), Some(PeerEvent::Lost { .. })) {}
    }
}

#[test]
fn an_evicted_peer_hears_of_its_loss_and_may_call_again() {
    let server = Endpoint::open(&manual("tcp").strangers()).unwrap();
    let (client, to_server) = client_of(&server, &manual("tcp"));
    let mut events = client.peer_events().unwrap();
    (0..3).for_each(|tag| client.inject(to_server, tag, b"early").unwrap());
    server.evict(server.receive(server.buffer(8).unwrap()).tag(2).wait(PATIENCE).unwrap().reply_to.unwrap()).unwrap();
    while !matches!(events.wait(PATIENCE).unwrap(), Some(PeerEvent::Lost { .. })) {}
    let error = client.inject(to_server, None, b"refused").unwrap_err();
    assert!(error.to_string().contains("2 messages were unacknowledged"), "{error}");
    client.send(to_server, client.buffer_from("again").unwrap()).wait(PATIENCE).unwrap();
    assert_eq!(received(&server, 8), b"again");
}
