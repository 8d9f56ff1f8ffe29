//! A failure that passes loses nothing, and one that lasts ends what is under way with an error that names it.

use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;

/// The error of a send that is waiting for its receive when `mishap` strikes.
fn after(config: Config, mishap: impl FnOnce(&Hosts, &mut Option<Side>)) -> Error {
    let hosts = Hosts::of(PortModel::infiniband, config, |_| {});
    let ((mut sender, receiver), message) = (hosts.linked(), pattern(100_000));
    sender.send(&message);
    let mut receiver = Some(receiver);
    mishap(&hosts, &mut receiver);
    sender.finish_alone().unwrap_err()
}

fn set_port(card: &Card, state: u32) {
    card.change(|model| model.ports[0].state = state);
    card.raise(if state == IBV_PORT_ACTIVE { IBV_EVENT_PORT_ACTIVE } else { IBV_EVENT_PORT_ERR });
}

/// Injects, small sends and large ones that are made during an outage all arrive after it, in order.
fn outlasts(set_outage: impl Fn(&Hosts, bool)) {
    let hosts = Hosts::usual();
    let (mut sender, mut receiver) = hosts.linked();
    let messages = [32, 8, 9, 0, 33, 4000, 12_000, 100_000].map(pattern);
    let mut rooms = messages.each_ref().map(|message| vec![0; message.len()]);
    hosts.cards[0].change(|model| model.is_stalled = true);
    sender.inject(&messages[0]);
    sender.try_send(&messages[1], OpFlags::INJECT).unwrap();
    messages[2..].iter().for_each(|message| sender.send(message));
    set_outage(&hosts, true);
    hosts.cards[0].change(|model| model.is_stalled = false);
    until(|| {
        sender.poll();
        (hosts.cards[0].take_record().transitions.iter().any(|attr| attr.qp_state == IBV_QPS_ERR)).then_some(())
    });
    set_outage(&hosts, false);
    rooms.iter_mut().for_each(|room| receiver.receive(room));
    receiver.finish(&mut sender).unwrap();
    messages[1..].iter().for_each(|_| _ = receiver.finish(&mut sender).and(sender.finish(&mut receiver)).unwrap());
    assert!(rooms == messages);
}

#[test]
fn a_port_that_goes_down_and_comes_back_loses_nothing() {
    outlasts(|hosts, is_down| set_port(&hosts.cards[0], if is_down { IBV_PORT_DOWN } else { IBV_PORT_ACTIVE }));
}

#[test]
fn a_flap_that_the_retries_outlast_ends_no_connection_and_fails_no_access() {
    let hosts = Hosts::usual();
    let ((mut initiator, mut target), mut memory) = (hosts.linked(), [0; 8]);
    let _region = target.register(&mut memory, 1).unwrap();
    initiator.resolve(&mut target, 1);
    let retry = |is_stalled| hosts.cards.iter().for_each(|card| card.change(|model| model.is_stalled = is_stalled));
    retry(true);
    hosts.cards[0].take_record();
    initiator.write(b"flapping", 1);
    for state in [IBV_PORT_DOWN, IBV_PORT_ACTIVE] {
        set_port(&hosts.cards[0], state);
        std::thread::sleep(Duration::from_millis(20));
        assert!((0..200).all(|_| initiator.try_finish().is_none()));
    }
    retry(false);
    initiator.finish_alone().unwrap();
    assert_eq!((memory, hosts.cards[0].take_record().transitions.len()), (*b"flapping", 0));
}

#[test]
fn retries_that_run_out_lose_nothing() {
    outlasts(|hosts, is_cut_off| hosts.cards[1].change(|model| model.is_cut_off = is_cut_off));
}

#[test]
fn a_port_that_stays_down() {
    impatiently(|| {
        let config = Config { keepalive: Some(Duration::from_millis(20)), ..Config::default() };
        let hosts = Hosts::of(PortModel::infiniband, config, |_| {});
        let ((mut sender, mut receiver), message) = (hosts.linked(), pattern(100_000));
        sender.send(&message);
        set_port(&hosts.cards[0], IBV_PORT_DOWN);
        for error in [sender.finish_alone().unwrap_err(), sender.failure_of_a_send()] {
            assert_says(error, &["near port 1 has gone down", "FI_ENETDOWN"]);
        }
        set_port(&hosts.cards[0], IBV_PORT_ACTIVE);
        until(|| sender.try_send(b"again", OpFlags::empty()).and_then(|()| sender.finish(&mut receiver)).ok());
    });
}

#[test]
fn a_send_completes_only_once_the_peers_device_has_it_and_with_no_later_traffic() {
    let hosts = Hosts::usual();
    let (mut sender, _receiver) = hosts.linked();
    for message in [0, 8, 128, 4096, 12_000].map(pattern) {
        hosts.cards[0].change(|model| model.is_stalled = true);
        sender.send(&message);
        assert!((0..200).all(|_| sender.try_finish().is_none()));
        hosts.cards[0].change(|model| model.is_stalled = false);
        sender.finish_alone().unwrap();
    }
}

#[test]
fn a_fatal_event() {
    let error = after(Config::default(), |hosts, _| hosts.cards[0].raise(IBV_EVENT_DEVICE_FATAL));
    assert_says(error, &["near has had a fatal error", "IBV_EVENT_DEVICE_FATAL"]);
}

#[test]
fn a_fatal_event_wakes_a_sleeper() {
    let hosts = Hosts::usual();
    let ((sender, _receiver), message) = (hosts.linked(), pattern(100_000));
    sender.send(&message);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(50));
            hosts.cards[0].raise(IBV_EVENT_DEVICE_FATAL);
        });
        let woken = sender.queue.read_blocking(&mut Entries::new(&mut [Completion::default()]), Some(PATIENCE));
        assert_eq!(woken.unwrap_err().kind(), ErrorKind::FailureAvailable);
    });
}

#[test]
fn a_peer_that_closes() {
    assert_says(
        after(Config::default(), |_, receiver| *receiver = None),
        &["has closed its endpoint", "FI_ECONNRESET"],
    );
}

#[test]
fn a_host_that_falls_silent() {
    impatiently(|| {
        let config = Config { keepalive: Some(Duration::from_millis(20)), ..Config::default() };
        let error = after(config, |hosts, _| hosts.cards[1].change(|model| model.is_cut_off = true));
        assert_says(error, &["has died or cannot be reached from near port 1", "the retries ran out", "FI_ETIMEDOUT"]);
    });
}

#[test]
fn a_receiver_that_has_no_buffer_loses_nothing_when_the_retries_run_out() {
    let hosts = Hosts::of(PortModel::infiniband, Config { rnr_retry: 3, rx_size: 8, ..Config::default() }, |_| {});
    let ((mut sender, mut receiver), messages) = (hosts.linked(), Vec::from_iter(0..20u8));
    messages.chunks(1).for_each(|message| sender.send(message));
    messages.iter().for_each(|_| _ = sender.finish_alone().unwrap());
    let mut rooms = vec![99; messages.len()];
    rooms.chunks_mut(1).for_each(|room| receiver.receive(room));
    messages.iter().for_each(|_| _ = receiver.finish(&mut sender).unwrap());
    assert_eq!(rooms, messages);
}

#[test]
fn an_endpoint_that_is_not_there() {
    impatiently(|| {
        let hosts = Hosts::usual();
        let (mut sender, gone) = pair(&hosts.near, &hosts.far);
        drop(gone);
        assert_says(sender.failure_of_a_send(), &["silent for 2 s", "FI_ETIMEDOUT"]);
    });
}

#[test]
fn a_lost_request_is_repeated() {
    let hosts = Hosts::usual();
    let ((mut sender, mut receiver), mut room) = (pair(&hosts.near, &hosts.far), [0; 5]);
    hosts.cards[1].change(|model| model.is_cut_off = true);
    receiver.receive(&mut room);
    sender.send(b"hello");
    hosts.cards[1].change(|model| model.is_cut_off = false);
    receiver.finish_alone().and(sender.finish_alone()).unwrap();
    assert_eq!(room, *b"hello");
}

#[test]
fn what_a_closed_peer_has_sent_still_arrives() {
    let hosts = Hosts::usual();
    let ((sender, mut receiver), mut room) = (pair(&hosts.near, &hosts.far), [0; 4]);
    sender.inject(b"last");
    drop(sender);
    receiver.receive(&mut room);
    receiver.finish_alone().unwrap();
    assert_eq!(room, *b"last");
}

#[test]
fn a_silent_host_is_found_among_many_and_is_reached_again_and_no_other_notices() {
    impatiently(|| {
        let config = Config { keepalive: Some(Duration::from_millis(20)), rx_size: 8, ..Config::default() };
        let hosts = Hosts::of(PortModel::infiniband, config, |_| {});
        let (mut hub, message) = (Side::at(&hosts.near), pattern(100_000));
        // More than one batch of probes comes before it.
        let mut bystanders: Vec<_> = (0..40).map(|_| hub.greeted_from(&hosts.near)).collect();
        let mut silent = hub.greeted_from(&hosts.far);
        hub.meet(&silent.address());
        hub.send(&message);
        hosts.cards[1].change(|model| model.is_cut_off = true);
        assert_eq!(hub.finish_alone().unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(silent.failure_of_a_send().kind(), ErrorKind::TimedOut);

        hosts.cards[1].change(|model| model.is_cut_off = false);
        assert_carries(&mut silent, &mut hub, b"back again");
        bystanders.iter_mut().for_each(|bystander| assert_carries(bystander, &mut hub, b"still here"));
    });
}

#[test]
fn a_peer_that_does_not_poll_is_probed_and_kept() {
    let config = Config { keepalive: Some(Duration::from_millis(2)), ..Config::default() };
    let hosts = Hosts::of(PortModel::infiniband, config, |_| {});
    let ((mut sender, mut receiver), message, mut room) = (hosts.linked(), pattern(100_000), vec![0; 100_000]);
    sender.send(&message);
    let mut probes = 0;
    until(|| {
        sender.poll();
        probes += hosts.cards[0].take_record().requests.iter().filter(|request| request.len() == 0).count();
        // More than a send queue holds.
        (probes > 200).then_some(())
    });
    receiver.receive(&mut room);
    receiver.finish(&mut sender).and(sender.finish(&mut receiver)).unwrap();
    assert!(room == message);
}

#[test]
fn a_card_that_has_no_more_queue_pairs_is_named_on_both_sides_and_recovers() {
    for (index, name) in ["near", "far"].into_iter().enumerate() {
        let hosts = Hosts::usual();
        let (mut sender, mut receiver) = pair(&hosts.near, &hosts.far);
        hosts.cards[index].change(|model| model.max_qp = 1);
        assert_says(sender.failure_of_a_send(), &[&format!("{name} cannot create a queue pair"), "allocate memory"]);
        hosts.cards[index].change(|model| model.max_qp = 2);
        assert_carries(&mut sender, &mut receiver, b"one is enough");

        // With none for RMA, that goes as messages.
        let mut memory = [0; 8];
        let _region = receiver.register(&mut memory, 1).unwrap();
        sender.resolve(&mut receiver, 1);
        sender.write(b"by frame", 1);
        sender.finish(&mut receiver).unwrap();
        assert_eq!(memory, *b"by frame");
    }
}

#[test]
fn injects_outlast_closing_although_their_receiver_does_not_poll() {
    let hosts = Hosts::of(PortModel::infiniband, Config { rx_size: 8, ..Config::default() }, |_| {});
    let (sender, mut receiver) = hosts.linked();
    (0..40u8).for_each(|number| sender.inject(&[number]));
    drop(sender);
    for number in 0..40 {
        let mut room = [99];
        receiver.receive(&mut room);
        receiver.finish_alone().unwrap();
        assert_eq!(room, [number]);
    }
}

#[test]
fn closing_gives_up_a_peer_that_takes_nothing_after_the_peer_timeout_and_says_so() {
    impatiently(|| {
        let hosts = Hosts::usual();
        let ((sender, _receiver), stderr) = (hosts.linked(), stderr::Stderr::capture());
        hosts.cards[0].change(|model| model.is_stalled = true);
        sender.inject(b"stuck");
        let start = std::time::Instant::now();
        drop(sender);
        assert!((2..10).contains(&start.elapsed().as_secs()));
        assert_says(stderr.line(1), &["closed before", "had taken all that was sent to it"]);
    });
}

#[test]
fn closing_waits_for_a_peer_that_polls() {
    let hosts = Hosts::of(PortModel::infiniband, Config { rx_size: 8, ..Config::default() }, |_| {});
    let ((sender, mut receiver), mut rooms) = (hosts.linked(), [[0]; 100]);
    (0..100u8).for_each(|number| sender.inject(&[number]));
    rooms.iter_mut().for_each(|room| receiver.receive(room));
    std::thread::scope(|scope| {
        scope.spawn(|| drop(sender));
        (0..100).for_each(|_| _ = receiver.finish_alone().unwrap());
    });
    assert!(rooms.as_flattened().iter().copied().eq(0..100));
}

#[test]
fn a_process_that_has_no_more_descriptors_still_connects_and_times_its_calls() {
    impatiently(|| {
        let hosts = Hosts::usual();
        let ((mut sender, mut receiver), gone) = (pair(&hosts.near, &hosts.far), Side::at(&hosts.far).address());
        setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..getrlimit(Resource::Nofile) }).unwrap();
        for len in [8, 100_000] {
            assert_carries(&mut sender, &mut receiver, &pattern(len));
        }
        sender.meet(&gone);
        assert_says(sender.failure_of_a_send(), &["silent for 2 s", "FI_ETIMEDOUT"]);
    });
}
