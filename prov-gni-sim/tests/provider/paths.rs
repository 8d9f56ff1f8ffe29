//! Which part of the device carries what.

use super::*;

#[test]
fn messages_go_by_mailbox_below_the_threshold_and_by_bte_from_it() {
    for threshold in [16384, 100_000] {
        let mut config = config();
        config.tuning.set(Knob::RendezvousThreshold, threshold as u32).unwrap();
        let (mut sender, mut receiver) = pair(config);
        for (len, gets) in [(threshold - 1, 0), (threshold, 1)] {
            let bytes = pattern(len);
            assert!(carry(&mut sender, &mut receiver, bytes[..].into()) == bytes);
            assert_eq!(receiver.statistics().bte_transfers, gets);
        }
    }
}

#[test]
fn more_waiting_messages_than_memory_descriptors_leave_most_of_those_free() {
    const LEN: usize = 60_000;
    let mut config = config();
    config.node.limits.memory_descriptors = 64;
    let (mut sender, mut receiver) = pair(config);
    assert_eq!(carry(&mut sender, &mut receiver, b"!"[..].into()), b"!");
    let (bytes, mut room) = (pattern(100 * LEN), vec![0; LEN]);
    bytes.chunks(LEN).for_each(|message| sender.send(message.into()));
    for _ in 0..100 {
        sender.poll();
        receiver.poll();
    }
    // A sixteenth, and the two bounce pools.
    assert_eq!(config.node.in_use(Resource::MemoryDescriptors), Ok(4 + 2));
    for message in bytes.chunks(LEN) {
        receiver.receive(room.as_mut_slice().into());
        receiver.finish(&mut sender).unwrap();
        assert!(room == message);
    }
    (0..100).for_each(|_| sender.finish(&mut receiver).unwrap());
}

#[test]
fn a_tiny_mailbox_and_queue_lose_nothing() {
    let mut config = config();
    config.tuning.set(Knob::MailboxCredits, 2).and(config.tuning.set(Knob::RxQueueSize, 1)).unwrap();
    let (mut sender, mut receiver) = pair(config);
    let (bytes, mut room) = (pattern(20), [0; 20]);
    room.chunks_mut(1).for_each(|byte| receiver.receive(byte.into()));
    bytes.chunks(1).for_each(|byte| sender.send(byte.into()));
    (0..20).for_each(|_| receiver.finish(&mut sender).unwrap());
    assert!(room[..] == bytes && sender.statistics().credit_stalls > 0 && receiver.statistics().overruns > 0);
}

#[test]
fn a_closing_receiver_acknowledges_more_messages_than_it_has_credits() {
    let mut stingy = config();
    stingy.tuning.set(Knob::MailboxCredits, 1).unwrap();
    let (mut sender, mut receiver) = (Side::enabled(config()), Side::enabled(stingy));
    sender.meet(&receiver.endpoint.address().unwrap());
    let (bytes, mut room) = (pattern(16384), vec![0; 16384]);
    (0..10).for_each(|_| sender.send(bytes[..].into()));
    // Two hellos and every RTS come first: a read that is matched later waits behind the acknowledgements.
    crate::support::until(|| {
        let are_sent = sender.statistics().short_messages >= 2 + 10;
        receiver.poll();
        are_sent.then_some(())
    });
    (0..10).for_each(|_| receiver.receive(room.as_mut_slice().into()));
    (0..10).for_each(|_| receiver.finish_alone().unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| drop(receiver));
        (0..10).for_each(|_| sender.finish_alone().unwrap());
    });
}

#[test]
fn rma_goes_by_fma_below_the_threshold_and_needs_no_call_at_the_target() {
    let (mut initiator, mut target) = pair(config());
    let pages = Pages::filled(1 << 20, 0);
    let _region = target.register(pages.all(), EVERYTHING, 0).unwrap();
    initiator.resolve(&mut target, 0);
    for (len, transfers) in [(8188, (2, 0)), (8192, (2, 2)), (1 << 20, (2, 4))] {
        let (bytes, mut room) = (pattern(len), vec![0; len]);
        initiator.write(bytes[..].into(), 0, 0);
        initiator.read(room.as_mut_slice().into(), 0, 0);
        (0..2).for_each(|_| initiator.finish_alone().unwrap());
        assert!(room == bytes && pages.bytes()[..len] == bytes);
        let statistics = initiator.statistics();
        assert_eq!((statistics.fma_transfers, statistics.bte_transfers), transfers);
    }
}

#[test]
fn reads_of_every_alignment_bring_their_bytes_and_no_others() {
    let (mut initiator, mut target) = pair(config());
    let mut bytes = pattern(20_000);
    let _region = target.register(bytes.as_mut_slice().into(), EVERYTHING, 0).unwrap();
    initiator.resolve(&mut target, 0);
    for (offset, len) in (0..4).flat_map(|offset| (1..=66).chain(9000..9004).map(move |len| (offset, len))) {
        let (mut room, before) = (vec![0; len + 8], initiator.statistics());
        initiator.read(room[4..4 + len].as_mut().into(), offset as u64, 0);
        initiator.finish_alone().unwrap();
        assert!(room == [&[0; 4], &bytes[offset..offset + len], &[0; 4]].concat(), "{len} bytes at {offset}");

        let after = initiator.statistics();
        let odd_ends = u64::from(offset != 0) + u64::from((offset + len) % 4 != 0);
        let gets = after.fma_transfers + after.bte_transfers - before.fma_transfers - before.bte_transfers;
        let expected = (odd_ends.min(1), if len < 60 { 1 } else { 1 + odd_ends });
        assert_eq!((after.bounced_reads - before.bounced_reads, gets), expected, "{len} bytes at {offset}");
    }
}

#[test]
fn more_unaligned_reads_than_bounce_buffers_all_finish() {
    let (mut initiator, mut target) = pair(config());
    let (mut bytes, mut room) = (pattern(500), vec![0; 500]);
    let _region = target.register(bytes.as_mut_slice().into(), EVERYTHING, 0).unwrap();
    initiator.resolve(&mut target, 0);
    room.chunks_mut(1).zip(0..).for_each(|(byte, offset)| initiator.read(byte.into(), offset, 0));
    (0..500).for_each(|_| initiator.finish_alone().unwrap());
    assert_eq!(room, bytes);
}

#[test]
fn the_device_and_the_mailbox_never_pass_each_other() {
    let (mut initiator, mut target) = pair(config());
    let pages = Pages::filled(1 << 20, 0);
    let _region = target.register(pages.all(), EVERYTHING, 0).unwrap();
    initiator.resolve(&mut target, 0);

    let (ones, mut room) = (vec![1; pages.len], [0]);
    target.receive(room[..].as_mut().into());
    initiator.write(ones[..].into(), 0, 0);
    initiator.send(b"!"[..].into());
    target.finish(&mut initiator).unwrap();
    assert!(pages.bytes() == ones && initiator.statistics().bte_transfers == 1, "a send passed a write");
    (0..2).for_each(|_| initiator.finish(&mut target).unwrap());

    // The message lands in the region, so the write prevails only if it comes second.
    target.receive(IoVec { len: 1, ..pages.all() });
    initiator.send([2][..].into());
    initiator.write([3][..].into(), 0, 0);
    (0..100).for_each(|_| initiator.poll());
    (0..2).for_each(|_| initiator.finish(&mut target).unwrap());
    target.finish_alone().unwrap();
    assert_eq!(pages.bytes()[0], 3, "a write passed a send");
}

#[test]
fn a_killed_peer_fails_the_accesses_to_it_and_frees_its_share() {
    if role().is_some() {
        let (mut side, pages) = (Side::of(GniSim::default()), Pages::filled(8, 7));
        side.endpoint.enable().unwrap();
        let _region = side.register(pages.all(), EVERYTHING, 0).unwrap();
        say(&side.endpoint.address().unwrap().to_string());
        return side.finish_alone().unwrap();
    }
    let config = config();
    let mut helper = Helper::start("target", &[("FI_GNI_SIM_NODE", &config.node.id.to_string())]);
    let (mut side, mut room) = (Side::enabled(config), [0; 8]);
    side.meet(&helper.hear().parse().unwrap());
    while side.statistics().fma_transfers == 0 {
        room.fill(0);
        side.read(room[..].as_mut().into(), 0, 0);
        assert_eq!((side.finish_alone(), room), (Ok(()), [7; 8]));
    }
    assert_eq!(config.node.in_use(Resource::CompletionQueues), Ok(4));
    drop(helper);
    let mut failure = || {
        side.read(room[..].as_mut().into(), 0, 0);
        side.finish_alone().unwrap_err()
    };
    let mut first = failure();
    // A read that the device had begun fails with its connection, before the peer is known to be dead.
    if first.to_string().contains("the connection ended during the access") {
        first = failure();
    }
    assert_eq!([first.kind(), failure().kind()], [ErrorKind::ConnectionReset, ErrorKind::ConnectionRefused]);
    assert_eq!(config.node.in_use(Resource::CompletionQueues), Ok(2));
}
