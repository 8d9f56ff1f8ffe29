//! What real cards do that Soft-RoCE does not.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;

fn hosts(config: Config, personality: personalities::Personality) -> Hosts {
    Hosts::of(PortModel::infiniband, config, personality)
}

#[test]
fn small_sends_are_inline_up_to_each_drivers_limit() {
    for (name, personality) in personalities::ALL {
        let hosts = hosts(Config::default(), personality);
        let (mut sender, mut receiver) = hosts.linked();
        hosts.cards[0].take_record();
        assert_carries(&mut sender, &mut receiver, &pattern(64));
        let send = hosts.cards[0].take_record().requests.into_iter().find(|it| it.len() > 64).unwrap();
        assert_eq!(send.flags & IBV_SEND_INLINE != 0, name != "hfi1", "{name}");
    }
}

#[test]
fn a_depth_that_a_driver_states_and_refuses_is_lowered() {
    let hosts = hosts(Config { tx_size: u32::MAX, ..Config::default() }, |model| model.max_send_wr = 1000);
    scenarios::crossing_floods(&hosts.near, &hosts.far);
}

#[test]
fn idle_registrations_give_way_to_every_kind_of_queue() {
    test_support::run_isolated(120, || {
        for personality in [personalities::mlx5, personalities::qedr, personalities::irdma] {
            let hosts = hosts(Config { rx_size: 16, ..Config::default() }, personality);
            let ((mut sender, mut receiver), mut newcomer) = (hosts.linked(), Side::at(&hosts.far));
            let (messages, mut room) = (pattern(8 << 20), vec![0; 1 << 20]);
            let first = sender.peer;
            let mut fill_the_limit = |sender: &mut Side| {
                hosts.cards[0].change(|model| model.memlock = usize::MAX);
                sender.peer = first;
                messages.chunks(room.len()).for_each(|message| carry(sender, &mut receiver, message, &mut room));
                let pinned = hosts.cards[0].pinned();
                hosts.cards[0].change(|model| model.memlock = pinned);
            };
            fill_the_limit(&mut sender);
            sender.meet(&newcomer.address());
            assert_carries(&mut sender, &mut newcomer, b"needs a queue pair");
            fill_the_limit(&mut sender);
            Side::at(&hosts.near);
        }
    });
}

/// Each of `count` senders has more under way than the receiver's first buffers could take from all.
fn incast(personality: personalities::Personality, count: usize) {
    test_support::run_isolated(600, || {
        const EACH: usize = 24;
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        let hosts = hosts(Config { keepalive: None, ..Config::default() }, personality);
        let mut receiver = Side::at(&hosts.near);
        let small = Place::new(provider(Config { keepalive: None, rx_size: 8, ..Config::default() }), "far");
        let mut senders: Vec<_> = (0..count).map(|_| receiver.greeted_from(&small)).collect();
        let mut rooms = vec![[0; 8]; count * EACH];
        rooms.iter_mut().for_each(|room| receiver.receive(room));
        senders.iter().for_each(|sender| (0..EACH).for_each(|_| sender.send(b"8 bytes!")));
        let mut due = rooms.len();
        until(|| {
            senders.iter_mut().for_each(Side::poll);
            due -= std::iter::from_fn(|| receiver.try_finish()).map(Result::unwrap).count();
            (due == 0).then_some(())
        });
        assert!(rooms.iter().all(|room| room == b"8 bytes!"));
        assert_eq!(hosts.cards.each_ref().map(|card| card.take_record().receiver_not_ready), [0; 2]);
    });
}

#[test]
fn senders_into_one_shared_queue_never_wait_for_a_buffer() {
    incast(personalities::mlx5, 256);
}

#[test]
fn nor_do_those_with_a_queue_each() {
    incast(personalities::irdma, 64);
}

#[test]
fn a_receiver_that_computes_is_woken_for_credit() {
    for personality in [personalities::mlx5, personalities::irdma] {
        let hosts = hosts(Config::default(), personality);
        let (mut sender, _receiver) = hosts.linked();
        (0..500).for_each(|_| sender.send(b"unexpected"));
        (0..500).for_each(|_| _ = sender.finish_alone().unwrap());
        assert_eq!(hosts.cards[1].take_record().receiver_not_ready, 0);
    }
}

#[test]
fn connections_that_end_take_no_receive_buffer_along() {
    for (_, personality) in personalities::ALL {
        let hosts = hosts(Config { rx_size: 8, ..Config::default() }, personality);
        let mut server = Side::at(&hosts.near);
        for _ in 0..20 {
            drop(server.greeted_from(&hosts.far));
            until(|| (server.try_finish().is_none() && hosts.cards[0].holdings()[0] == 1).then_some(()));
        }
    }
}

#[test]
fn datagrams_go_on_after_one_has_failed() {
    for personality in [personalities::mlx5, personalities::bnxt_re] {
        let hosts = hosts(Config::default(), personality);
        let [near, far] =
            [&hosts.near, &hosts.far].map(|place| place.with(|hints| hints.endpoint.kind = EndpointType::DGRAM));
        let (mut one, mut other) = pair(&near, &far);
        hosts.cards[0].change(|model| model.failing_datagrams = 1);
        one.send(b"lost");
        one.finish_alone().unwrap();
        assert_carries(&mut one, &mut other, b"the very next");
        assert_carries(&mut other, &mut one, b"and an answer");
    }
}

#[test]
fn the_traffic_class_and_the_service_level_are_applied() {
    let config = Config { traffic_class: Some(106), service_level: Some(3), ..Config::default() };
    let (dscp, bulk_data) = (0x100 | 10, 0x203);
    for (tclass, expected) in [(0, 106), (bulk_data, 106), (dscp, 40)] {
        let hosts = hosts(config.clone(), personalities::bnxt_re);
        let _sides = linked(
            &hosts.near.with(|hints| hints.tx.tclass = tclass),
            &hosts.far.with(|hints| hints.domain.tclass = tclass),
        );
        for record in hosts.cards.each_ref().map(Card::take_record) {
            let pairs = record.transitions.iter().filter(|attr| attr.qp_state == IBV_QPS_RTR).map(|attr| attr.ah_attr);
            let classes = Vec::from_iter(pairs.chain(record.routes).map(|route| (route.grh.traffic_class, route.sl)));
            assert_eq!(classes, [(expected, 3); 2]);
        }
    }
}

#[test]
fn a_window_opens_a_message_alone_and_only_until_its_send_completes() {
    let hosts = hosts(Config::default(), personalities::mlx5);
    let ((mut sender, mut receiver), memory, mut room) = (hosts.linked(), pattern(60_000), vec![0; 50_000]);
    // More than an rkey has values.
    for _ in 0..300 {
        receiver.receive(&mut room);
        sender.send(&memory[100..50_100]);
        receiver.finish_alone().unwrap();
        let read = hosts.cards[1].take_record().requests.into_iter().find(|it| it.opcode == IBV_WR_RDMA_READ).unwrap();
        let exposes =
            |offset: usize, len| hosts.cards[0].exposes(read.rkey, memory[offset..].as_ptr().addr() as u64, len);
        assert!(!exposes(99, 1) && !exposes(50_100, 1));
        sender.finish(&mut receiver).unwrap();
        assert!(!exposes(100, 1) && room == memory[100..50_100]);
    }
}
