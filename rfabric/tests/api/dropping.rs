//! A receive that is dropped loses no message, and changes no order.

use std::time::Duration;

use rfabric::{BindFlags, Domain, Endpoint, ErrorKind, Operation, Rights};

use crate::{PATIENCE, client_of, connected, hints, manual, on_each_provider, on_tokio, pattern, received};

fn finished(mut operation: Operation) -> Operation {
    assert!(operation.finishes_within(PATIENCE));
    operation
}

#[test]
fn select_beside_a_ticker_loses_nothing_and_keeps_the_order() {
    const COUNT: u32 = 120;
    let len = |number: u32| [4, 5000, 100_000, 600_000][number as usize % 4];
    on_each_provider(|[(a, to_b), (b, _)]| {
        let sender = std::thread::spawn(move || {
            let send = |number: u32| a.send(to_b, a.buffer_from(number.to_ne_bytes().repeat(len(number) / 4)).unwrap());
            for first in (0..COUNT).step_by(6) {
                let burst: Vec<_> = (first..first + 6).map(|number| send(number).start().unwrap()).collect();
                burst.into_iter().for_each(|sending| _ = sending.wait(PATIENCE).unwrap());
            }
        });
        on_tokio(async {
            let (mut ticker, mut next, mut drops) = (tokio::time::interval(Duration::from_millis(1)), 0, 0);
            ticker.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            while next < COUNT {
                let mut receiving = b.receive(b.buffer(600_000).unwrap()).start().unwrap();
                // Each message is first given to a receive that is dropped, as happens now and then by chance.
                if drops == next {
                    drops += u32::from(receiving.finishes_within(Duration::from_micros(200)));
                    continue;
                }
                tokio::select! {
                    done = &mut receiving => {
                        assert!(done.unwrap().buffer[..] == next.to_ne_bytes().repeat(len(next) / 4), "message {next}");
                        next += 1;
                    }
                    _ = ticker.tick() => {}
                }
            }
        });
        sender.join().unwrap();
    });
}

#[test]
fn messages_return_to_their_places_in_whatever_order_their_receives_are_dropped() {
    on_each_provider(|[(a, to_b), (b, to_a)]| {
        for order in [[0, 1, 2], [2, 1, 0], [1, 2, 0]] {
            let receive = |tag| Some(b.receive(b.buffer(8).unwrap()).tag(tag).start().unwrap());
            let mut receives = [5, 1, 3].map(receive);
            for tag in 0..7 {
                a.send(to_b, a.buffer_from([tag as u8]).unwrap())
                    .tag(tag)
                    .data(tag)
                    .delivered()
                    .wait(PATIENCE)
                    .unwrap();
            }
            order.into_iter().for_each(|index| drop(finished(receives[index].take().unwrap())));
            for tag in 0..7 {
                let done = b.receive(b.buffer(8).unwrap()).ignore(!0).from(to_a).wait(PATIENCE).unwrap();
                assert_eq!((done.tag, done.data, &done.buffer[..]), (tag, Some(tag), &[tag as u8][..]));
            }
        }
    });
}

#[test]
fn a_receive_that_was_already_waiting_gets_the_message_and_it_counts_once() {
    let domain = Domain::open(&hints("shm")).unwrap();
    let (counter, mut plain) = (domain.counter().unwrap(), domain.endpoint().unwrap());
    plain.count(&counter, BindFlags::RECV).unwrap();
    let (plain, mut group) = (plain.enable().unwrap(), domain.sharing_receives(2).unwrap());
    for ours in [&plain, &group.remove(1)] {
        let region = ours.expose(8, Rights::Read).unwrap();
        let first = ours.receive_into(&region.view(..)).start().unwrap();
        let second = ours.receive(ours.buffer(8).unwrap()).start().unwrap();
        plain.inject(plain.add_peer(ours.address()).unwrap(), None, b"once").unwrap();
        drop((region, finished(first)));
        assert_eq!(&second.wait(PATIENCE).unwrap().buffer[..], b"once");
    }
    drop(plain.receive(plain.buffer(8).unwrap()).start().unwrap());
    assert_eq!((counter.read(), counter.read_errors()), (1, 0));
}

#[test]
fn a_message_that_is_half_there_holds_back_its_senders_next_and_no_others() {
    let [(slow, to_server), (server, _)] = connected(&manual("tcp"));
    let (other, from_other) = client_of(&server, &manual("tcp"));
    slow.send(to_server, slow.buffer_from(pattern(1 << 20)).unwrap()).post(0).unwrap();
    slow.inject(to_server, None, b"next").unwrap();
    slow.inject(to_server, 9, b"mark").unwrap();
    server.receive(server.buffer(8).unwrap()).tag(9).wait(PATIENCE).unwrap();
    let failed = server.receive(server.buffer(1 << 20).unwrap()).wait(Duration::ZERO).unwrap_err();
    assert!(failed.unfinished.is_some());
    drop(failed);

    other.inject(from_other, None, b"other").unwrap();
    assert_eq!(received(&server, 1 << 20), b"other");
    let [large, next] = [(); 2].map(|()| server.receive(server.buffer(1 << 20).unwrap()).start().unwrap());
    assert!(!large.is_finished());
    slow.wait_event(PATIENCE).unwrap();
    assert!(large.wait(PATIENCE).unwrap().buffer[..] == pattern(1 << 20));
    assert_eq!(&next.wait(PATIENCE).unwrap().buffer[..], b"next");
}

#[test]
fn a_failure_is_passed_on_as_a_message_is() {
    let [(a, to_b), (b, _)] = connected(&manual("tcp"));
    a.inject(to_b, None, b"0123456789").unwrap();
    drop(finished(b.receive(b.buffer(4).unwrap()).start().unwrap()));
    let failed = b.receive(b.buffer(4).unwrap()).wait(PATIENCE).unwrap_err();
    assert_eq!((failed.message.unwrap().len, &failed.buffer.unwrap()[..]), (10, &b"0123"[..]));

    // Its sender ends with three messages half sent, of which a dropped receive has taken the first.
    let ours: &Endpoint = &b;
    (0..3).for_each(|id| a.send(to_b, a.buffer(1 << 20).unwrap()).post(id).unwrap());
    a.inject(to_b, 9, b"mark").unwrap();
    ours.receive(ours.buffer(8).unwrap()).tag(9).wait(PATIENCE).unwrap();
    drop(ours.receive(ours.buffer(1 << 20).unwrap()).start().unwrap());
    let receives = [(); 3].map(|()| ours.receive(ours.buffer(1 << 20).unwrap()).start().unwrap());
    a.evict(to_b).unwrap();
    for receive in receives {
        assert_eq!(receive.wait(PATIENCE).unwrap_err().error.kind(), ErrorKind::NotConnected);
    }
}

/// A loop around `select!` gives the same view to each of its receives.
#[test]
fn a_view_is_free_as_soon_as_its_receive_is_dropped() {
    const LEN: usize = 4 << 20;
    let message = pattern(LEN);
    for (provider, polls) in [("tcp", 0), ("tcp", 2), ("shm", 0), ("shm", 2)] {
        let [(slow, to_server), (server, _)] = connected(&manual(provider));
        let region = server.expose(LEN, Rights::Read).unwrap();
        slow.send(to_server, slow.buffer_from(&message[..]).unwrap()).post(0).unwrap();
        slow.inject(to_server, 9, b"mark").unwrap();
        server.receive(server.buffer(8).unwrap()).tag(9).wait(PATIENCE).unwrap();
        let receiving = server.receive_into(&region.view(..)).start().unwrap();
        (0..polls).for_each(|_| [&server, &slow].into_iter().for_each(|it| it.poll(drop).unwrap()));
        drop(receiving);

        let places = [0, LEN - 4];
        places.into_iter().for_each(|place| region.write(place, b"ours"));
        let _moving = slow.receive(slow.buffer(0).unwrap()).start().unwrap();
        assert!(received(&server, LEN) == message, "{provider}, after {polls} polls");
        for place in places {
            let mut found = [0; 4];
            region.read(place, &mut found);
            assert_eq!(&found, b"ours", "{provider}, after {polls} polls");
        }
    }
}
