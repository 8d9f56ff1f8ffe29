//! What is under way ends with an error that says what has happened.

use std::time::Duration;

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

#[test]
fn a_port_that_goes_down() {
    let hosts = Hosts::usual();
    let ((mut sender, mut receiver), message) = (hosts.linked(), pattern(100_000));
    sender.send(&message);
    hosts.cards[0].change(|model| model.ports[0].state = IBV_PORT_DOWN);
    hosts.cards[0].raise(IBV_EVENT_PORT_ERR);
    for error in [sender.finish_alone().unwrap_err(), failure_of_a_send(&mut sender)] {
        assert_says(error, &["near port 1 has gone down", "FI_ENETDOWN"]);
    }

    hosts.cards[0].change(|model| model.ports[0].state = IBV_PORT_ACTIVE);
    hosts.cards[0].raise(IBV_EVENT_PORT_ACTIVE);
    until(|| sender.try_send(b"again", OpFlags::empty()).and_then(|()| sender.finish(&mut receiver)).ok());
}

fn failure_of_a_send(sender: &mut Side) -> Error {
    sender.try_send(b"more", OpFlags::DELIVERY_COMPLETE).and_then(|()| sender.finish_alone()).unwrap_err()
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
    assert_says(after(Config::default(), |_, receiver| *receiver = None), &["queue pair", "has closed or died"]);
}

#[test]
fn a_host_that_falls_silent() {
    let config = Config { keepalive: Some(Duration::from_millis(20)), ..Config::default() };
    let error = after(config, |hosts, _| hosts.cards[1].change(|model| model.is_cut_off = true));
    assert_says(error, &["has died or cannot be reached from near port 1", "the retries ran out", "FI_ETIMEDOUT"]);
}

#[test]
fn a_receiver_that_has_no_buffer() {
    let hosts = Hosts::of(PortModel::infiniband, Config { rnr_retry: 3, rx_size: 8, ..Config::default() }, |_| {});
    let (mut sender, _receiver) = hosts.linked();
    (0..9).for_each(|_| sender.try_send(b"unheard", OpFlags::DELIVERY_COMPLETE).unwrap());
    assert_says(sender.finish_alone().unwrap_err(), &["has no receive buffer", "rnr_retry 3", "FI_VERBS_RNR_RETRY"]);
}

#[test]
fn an_endpoint_that_is_not_there() {
    let hosts = Hosts::usual();
    let (mut sender, gone) = pair(&hosts.near, &hosts.far);
    drop(gone);
    assert_says(failure_of_a_send(&mut sender), &["has not answered near port 1 within 10s"]);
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
    sender.send(b"last");
    drop(sender);
    receiver.receive(&mut room);
    receiver.finish_alone().unwrap();
    assert_eq!(room, *b"last");
}
