//! Every kind of endpoint and transfer, on every kind of card.

use super::*;

fn on_every_card(scenario: fn(&Place, &Place)) {
    let small = |model: &mut Model| {
        (model.max_qp_wr, model.max_srq_wr, model.max_cqe) = (4, 4, 8);
        (model.max_inline, model.max_rd_atom) = (0, 1);
    };
    let large = Config { tx_size: u32::MAX, rx_size: u32::MAX, inline_size: u32::MAX, ..Config::default() };
    for hosts in [
        &Hosts::usual as &dyn Fn() -> Hosts,
        &|| Hosts::of(PortModel::ethernet, Config::default(), |_| {}),
        &|| Hosts::of(PortModel::ethernet, Config { gid_idx: Some(1), ..Config::default() }, |_| {}),
        &|| Hosts::of(PortModel::infiniband, large.clone(), small),
    ] {
        let hosts = hosts();
        scenario(&hosts.near, &hosts.far);
    }
    for (name, personality) in personalities::ALL {
        println!("{name}");
        let hosts = Hosts::of(PortModel::infiniband, Config::default(), personality);
        scenario(&hosts.near, &hosts.far);
    }
}

macro_rules! scenarios {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            on_every_card(scenarios::$name);
        }
    )*};
}

scenarios!(
    messages_of_every_size,
    constant_data,
    a_large_send_that_nobody_takes,
    crossing_floods,
    completed_sends_outlast_their_sender,
    accesses_by_the_device,
    refused_accesses,
    only_holders_of_the_key,
    a_sleeper_wakes,
    connected_endpoints,
    datagrams
);

#[test]
fn atomics_are_the_devices_only_where_they_hold_against_the_processor() {
    for (near_is_global, far_is_global) in [(true, true), (true, false), (false, true)] {
        let hosts = Hosts::usual();
        hosts.cards[0].change(|model| model.has_global_atomics = near_is_global);
        hosts.cards[1].change(|model| model.has_global_atomics = far_is_global);
        let (mut initiator, mut target) = hosts.linked();
        let mut memory = 40u64.to_ne_bytes().to_vec();
        let _region = target.register(&mut memory, 1).unwrap();
        initiator.resolve(&mut target, 1);
        let former = [(2, None), (7, Some(0)), (9, Some(42))]
            .map(|(operand, compare)| initiator.atomic(&mut target, 1, operand, compare));
        assert_eq!((former, &memory[..]), ([40, 42, 42], &9u64.to_ne_bytes()[..]));
        let native = hosts.cards[0].take_record().requests.into_iter().filter(|it| it.opcode > IBV_WR_RDMA_READ);
        assert_eq!(native.count(), if near_is_global && far_is_global { 3 } else { 0 });
    }
}

/// The initiator acknowledges some 10 ms after it has received, which here falls between the target's
/// last reply and the poll that reads it.
#[test]
fn an_acknowledgement_on_its_way_does_not_keep_an_access_from_the_device() {
    let hosts = Hosts::usual();
    let (mut initiator, mut target) = hosts.linked();
    let (mut memory, mut room) = (vec![0; 8], [0; 4]);
    let _region = target.register(&mut memory, 1).unwrap();
    initiator.resolve(&mut target, 1);
    let pause = |milliseconds| std::thread::sleep(std::time::Duration::from_millis(milliseconds));
    for _ in 0..5 {
        pause(30);
        assert_carries(&mut target, &mut initiator, b"owed");
        pause(7);
        target.receive(&mut room);
        initiator.try_send(b"last", OpFlags::DELIVERY_COMPLETE).unwrap();
        target.finish_alone().unwrap();
        pause(5);
        initiator.finish_alone().unwrap();
        hosts.cards[0].take_record();
        initiator.write(b"in place", 1);
        initiator.finish(&mut target).unwrap();
        assert!(hosts.cards[0].take_record().requests.iter().any(|it| it.opcode == IBV_WR_RDMA_WRITE && it.len() == 8));
    }
}

#[test]
fn a_write_is_fenced_behind_a_read_that_is_under_way() {
    let hosts = Hosts::usual();
    let (mut initiator, mut target) = hosts.linked();
    let (mut memory, mut room) = (vec![1; 8], [0; 8]);
    let _region = target.register(&mut memory, 1).unwrap();
    initiator.resolve(&mut target, 1);
    initiator.read(&mut room, 1);
    initiator.write(&[2; 8], 1);
    initiator.finish_alone().and(initiator.finish_alone()).unwrap();
    let last = hosts.cards[0].take_record().requests.pop().unwrap();
    assert_eq!((last.opcode, last.flags & IBV_SEND_FENCE, room), (IBV_WR_RDMA_WRITE, IBV_SEND_FENCE, [1; 8]));
}

#[test]
fn buffers_are_not_reused_while_a_slow_card_has_yet_to_read_them() {
    let hosts = Hosts::usual();
    let (mut sender, mut receiver) = hosts.linked();
    let messages: Vec<_> = (0..=255).map(|byte| vec![byte; 1000]).collect();
    let mut rooms = vec![vec![0; 1000]; messages.len()];
    hosts.cards[0].change(|model| model.is_stalled = true);
    rooms.iter_mut().for_each(|room| receiver.receive(room));
    messages.iter().for_each(|message| sender.send(message));
    sender.poll();
    hosts.cards[0].change(|model| model.is_stalled = false);
    messages.iter().for_each(|_| _ = receiver.finish(&mut sender).unwrap());
    assert!(rooms == messages);
}

#[test]
fn the_end_of_a_burst_leaves_with_no_further_call() {
    let hosts = Hosts::usual();
    let (sender, mut receiver) = hosts.linked();
    let mut rooms = [[0]; 21];
    rooms.iter_mut().for_each(|room| receiver.receive(room));
    rooms.iter().for_each(|_| sender.send(b"x"));
    rooms.iter().for_each(|_| _ = receiver.finish_alone().unwrap());
    assert_eq!(rooms, [*b"x"; 21]);
}

#[test]
fn a_peer_that_takes_nothing_does_not_starve_another() {
    let hosts = Hosts::usual();
    let ((mut sender, _idle), mut other) = (hosts.linked(), Side::at(&hosts.far));
    let (message, mut room) = (pattern(4000), [0; 4000]);
    for _ in 0..450 {
        sender.send(&message);
        sender.poll();
    }
    sender.meet(&other.address());
    other.receive(&mut room);
    sender.send(&message);
    other.finish(&mut sender).unwrap();
    assert_eq!(room[..], message);
}

#[test]
fn the_layered_name_offers_reliable_connectionless_endpoints_only() {
    let hosts = Hosts::usual();
    let kinds = |name: &str| {
        let place = hosts.near.with(|hints| {
            (hints.endpoint.kind, hints.fabric.prov_name) = (EndpointType::UNSPEC, Some(name.to_owned()))
        });
        place
            .offers()
            .unwrap()
            .into_iter()
            .map(|offer| (offer.endpoint.kind, offer.endpoint.protocol))
            .collect::<Vec<_>>()
    };
    assert_eq!(kinds("verbs;ofi_rxm"), [(EndpointType::RDM, Protocol::RXM)]);
    assert_eq!(
        kinds("verbs").into_iter().map(|it| it.0).collect::<Vec<_>>(),
        [EndpointType::RDM, EndpointType::MSG, EndpointType::DGRAM, EndpointType::RDM]
    );
}

#[test]
fn a_queue_pairs_number_cannot_be_chosen_or_made_up() {
    let hosts = Hosts::usual();
    let side = Side::at(&hosts.near);
    let unused = side.domain.open_endpoint(side.domain.info()).unwrap();
    assert_says(unused.rename(&side.address()).unwrap_err(), &["src_addr", "cannot be chosen"]);
    assert_says(
        side.vector.insert(&Address::new(AddressFormat::IB_UD, &[0; 32])).unwrap_err(),
        &["names no queue pair"],
    );
}

#[test]
fn an_offers_source_names_its_port_and_no_queue_pair() {
    let hosts = Hosts::usual();
    for kind in [EndpointType::RDM, EndpointType::DGRAM] {
        let [near, far] = [&hosts.near, &hosts.far].map(|place| place.with(|hints| hints.endpoint.kind = kind));
        let source = near.best().source.unwrap();
        let side = Side::at(&near.with(|hints| hints.source = Some(source.clone())));
        assert_eq!(side.address().as_bytes()[..16], source.as_bytes()[..16]);
        assert_says(side.vector.insert(&source).unwrap_err(), &["names no queue pair"]);
        let unused = side.domain.open_endpoint(side.domain.info()).unwrap();
        assert_says(unused.rename(&far.best().source.unwrap()).unwrap_err(), &["src_addr", "is not on"]);
    }
}
