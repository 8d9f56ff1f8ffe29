//! Which accesses are the device's.

use driver::Posted;

use super::*;

/// The requests of the near card that have moved exactly `len` bytes into or out of the peer's memory.
fn accesses(hosts: &Hosts, len: usize) -> Vec<Posted> {
    let is_access = |it: &Posted| matches!(it.opcode, IBV_WR_RDMA_WRITE | IBV_WR_RDMA_READ) && it.len() == len;
    hosts.cards[0].take_record().requests.into_iter().filter(is_access).collect()
}

fn ordered(hosts: &Hosts, order: Order) -> (Side, Side) {
    let [near, far] = [&hosts.near, &hosts.far].map(|place| place.with(|hints| hints.tx.msg_order = order));
    linked(&near, &far)
}

#[test]
fn writes_that_are_mixed_with_messages_are_the_devices() {
    const ROUNDS: usize = 640;
    for (order, depth, len) in
        [Order::SAS, Order::SAS | Order::WAS].into_iter().flat_map(|it| [(it, 1, 65_536), (it, 64, 65_536)])
    {
        let hosts = Hosts::usual();
        let ((mut initiator, mut target), mut memory) = (ordered(&hosts, order), vec![0; len]);
        let (_region, data) = (target.register(&mut memory, 1).unwrap(), pattern(len));
        for _ in 0..ROUNDS / depth {
            let mut notices = vec![[0]; depth];
            for notice in &mut notices {
                target.receive(notice);
                initiator.write(&data, 1);
                initiator.send(b"!");
            }
            (0..2 * depth).for_each(|_| _ = initiator.finish(&mut target).unwrap());
            (0..depth).for_each(|_| _ = target.finish(&mut initiator).unwrap());
        }
        let in_place = accesses(&hosts, len).into_iter().filter(|it| it.entries[0].addr == data.as_ptr().addr() as u64);
        assert_eq!((in_place.count(), memory == data), (ROUNDS, true), "{order}, {depth} deep");
    }
}

#[test]
fn a_pipeline_of_small_writes_does_not_stay_on_frames() {
    let hosts = Hosts::usual();
    let ((mut initiator, mut target), mut memory) = (hosts.linked(), [0; 8]);
    let _region = target.register(&mut memory, 1).unwrap();
    for number in 0..2000 {
        initiator.write(b"8 bytes!", 1);
        if number >= 64 {
            initiator.finish(&mut target).unwrap();
        }
    }
    (0..64).for_each(|_| _ = initiator.finish(&mut target).unwrap());
    assert!(accesses(&hosts, 8).len() >= 1980);
}

#[test]
fn a_keys_first_use_needs_no_call_by_the_target() {
    for len in [8, 100_000] {
        let hosts = Hosts::usual();
        let ((mut initiator, target), mut memory) = (hosts.linked(), vec![0; len]);
        let (_region, data, mut room) = (target.register(&mut memory, 1).unwrap(), pattern(len), vec![0; len]);
        initiator.write(&data, 1);
        initiator.read(&mut room, 1);
        initiator.finish_alone().and(initiator.finish_alone()).unwrap();
        assert!(room == data);
    }
}

#[test]
fn an_access_waits_for_messages_only_where_that_was_asked_for() {
    for (order, waits) in [(Order::SAS, false), (Order::WAS, true)] {
        let hosts = Hosts::usual();
        let ((mut initiator, mut target), mut memory, data) =
            (ordered(&hosts, order), vec![0; 20_000], pattern(20_000));
        assert_eq!(initiator.domain.info().tx.msg_order.contains(Order::WAS), waits);
        let _region = target.register(&mut memory, 1).unwrap();
        initiator.resolve(&mut target, 1);
        // Nothing of the message can have reached the target.
        hosts.cards[0].change(|model| model.is_stalled = true);
        initiator.inject(b"first");
        initiator.write(&data, 1);
        assert_eq!(accesses(&hosts, data.len()).is_empty(), waits);
        hosts.cards[0].change(|model| model.is_stalled = false);
        initiator.finish_alone().unwrap();
        assert!(memory == data);
    }
}

#[test]
fn an_injected_write_is_inline_and_outlives_a_stale_key() {
    let hosts = Hosts::usual();
    let ((mut initiator, mut target), [mut old, mut new]) = (hosts.linked(), [[0; 8]; 2]);
    let region = target.register(&mut old, 1).unwrap();
    initiator.resolve(&mut target, 1);
    initiator.try_write(&[b"in place"[..].into()], 1, OpFlags::INJECT).unwrap();
    assert_eq!((accesses(&hosts, 8)[0].flags & IBV_SEND_INLINE, old), (IBV_SEND_INLINE, *b"in place"));
    initiator.finish_alone().unwrap();

    hosts.cards[1].change(|model| model.is_stalled = true);
    drop(region);
    let (_region, mut source) = (target.register(&mut new, 1).unwrap(), *b"repeated");
    initiator.try_write(&[source[..].into()], 1, OpFlags::INJECT).unwrap();
    source.fill(0);
    hosts.cards[1].change(|model| model.is_stalled = false);
    initiator.finish(&mut target).unwrap();
    assert_eq!([old, new, source], [*b"in place", *b"repeated", [0; 8]]);
}

#[test]
fn vectors_use_the_devices_segments() {
    let hosts = Hosts::usual();
    let ((mut initiator, mut target), mut memory, data) = (hosts.linked(), vec![0; 60_000], pattern(60_000));
    let _region = target.register(&mut memory, 1).unwrap();
    initiator.resolve(&mut target, 1);
    hosts.cards[0].take_record();
    let segments = Vec::from_iter(data.chunks(10_000).map(IoVec::from).chain([[][..].into()]));
    initiator.try_write(&segments, 1, OpFlags::empty()).unwrap();
    initiator.finish_alone().unwrap();
    let writes = hosts.cards[0].take_record().requests.into_iter().filter(|it| it.opcode == IBV_WR_RDMA_WRITE);
    assert_eq!((Vec::from_iter(writes.map(|it| it.entries.len())), memory == data), (vec![4, 2], true));
}

#[test]
fn a_write_that_is_delivered_has_left_the_targets_card() {
    let hosts = Hosts::usual();
    let ((mut initiator, mut target), mut memory) = (hosts.linked(), vec![0; 20_000]);
    let _region = target.register(&mut memory, 1).unwrap();
    initiator.resolve(&mut target, 1);
    hosts.cards[1].change(|model| model.holds_writes = true);
    for data in [8, 20_000].map(pattern) {
        initiator.try_write(&[data[..].into()], 1, OpFlags::DELIVERY_COMPLETE).unwrap();
        initiator.finish_alone().unwrap();
        assert!(memory[..data.len()] == data && accesses(&hosts, data.len()).len() == 1);
    }
}

#[test]
fn the_device_exposes_exactly_a_regions_bytes() {
    let hosts = Hosts::usual();
    let ((mut initiator, mut target), mut memory) = (hosts.linked(), vec![0; 256]);
    let _region = target.register(&mut memory[100..164], 1).unwrap();
    initiator.resolve(&mut target, 1);
    let rkey = accesses(&hosts, 1).pop().unwrap().rkey;
    let exposes = |offset: usize, len| hosts.cards[1].exposes(rkey, memory[offset..].as_ptr().addr() as u64, len);
    assert_eq!([exposes(100, 64), exposes(99, 1), exposes(164, 1)], [true, false, false]);
}

/// Two whose keepalives cannot wake a progress thread.
fn without_keepalives() -> Hosts {
    Hosts::of(PortModel::infiniband, Config { keepalive: None, ..Config::default() }, |_| {})
}

#[test]
fn a_notice_follows_its_write_although_the_sender_makes_no_more_calls() {
    let (hosts, mut memory, data) = (without_keepalives(), vec![0; 20_000], pattern(20_000));
    let (initiator, mut target) = hosts.linked();
    let _region = target.register(&mut memory, 1).unwrap();
    for _ in 0..5 {
        let mut notice = [0];
        memory.fill(0);
        target.receive(&mut notice);
        initiator.write(&data, 1);
        initiator.send(b"!");
        target.finish_alone().unwrap();
        assert!(memory == data);
    }
}

#[test]
fn an_access_that_goes_as_frames_needs_no_call_by_the_target() {
    let (hosts, [mut old, mut new]) = (without_keepalives(), [[0; 8]; 2]);
    let (mut initiator, mut target) = hosts.linked();
    let region = target.register(&mut old, 1).unwrap();
    initiator.resolve(&mut target, 1);
    hosts.cards[1].change(|model| model.is_stalled = true);
    drop(region);
    let _region = target.register(&mut new, 1).unwrap();
    initiator.write(b"repeated", 1);
    hosts.cards[1].change(|model| model.is_stalled = false);
    initiator.finish_alone().unwrap();
    assert_eq!(new, *b"repeated");
    initiator.write(b"too long for it", 1);
    assert_eq!(initiator.finish_alone().unwrap_err().kind(), ErrorKind::AccessDenied);
}

#[test]
fn one_small_write_readies_the_device_for_the_next() {
    let (hosts, mut memory) = (Hosts::usual(), [0; 8]);
    let (mut initiator, mut target) = hosts.linked();
    let _region = target.register(&mut memory, 1).unwrap();
    initiator.write(b"a first.", 1);
    initiator.finish(&mut target).unwrap();
    hosts.cards[1].change(|model| model.is_stalled = true);
    initiator.write(b"a second", 1);
    initiator.finish_alone().unwrap();
    hosts.cards[1].change(|model| model.is_stalled = false);
    assert_eq!(memory, *b"a second");
}

#[test]
fn no_access_after_a_fence_passes_a_message_before_it() {
    for is_the_access_fenced in [true, false] {
        let (hosts, mut memory, data) = (Hosts::usual(), vec![0; 20_000], pattern(20_000));
        let (mut initiator, mut target) = linked(&hosts.near.with(|hints| hints.caps |= Caps::FENCE), &hosts.far);
        let _region = target.register(&mut memory, 1).unwrap();
        initiator.resolve(&mut target, 1);
        target.receive(&mut memory[..64]);
        initiator.inject(&[0xee; 64]);
        if !is_the_access_fenced {
            initiator.try_send(b"fence", OpFlags::FENCE).unwrap();
            initiator.finish_alone().unwrap();
        }
        let flags = if is_the_access_fenced { OpFlags::FENCE } else { OpFlags::empty() };
        initiator.try_write(&[data[..].into()], 1, flags).unwrap();
        initiator.finish(&mut target).and(target.finish(&mut initiator)).unwrap();
        assert!(memory == data);
    }
}
