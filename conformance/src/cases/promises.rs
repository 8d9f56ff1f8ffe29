//! What rfabric's providers do beyond the manual.

use fabric_core::{Addr, BindFlags, Caps, Error, ErrorKind, OpFlags, RemoteSpan, WaitObject};

use super::rma::{BOTH, serve};
use crate::case::{Topic, needs};
use crate::rig::{Must, Side, refusal};

#[track_caller]
fn says(error: &Error, parts: &[&str]) {
    let text = error.to_string();
    parts.iter().for_each(|part| assert!(text.contains(part), "the refusal does not say {part:?}: {text}"));
}

pub(super) fn add_transfers(topic: &mut Topic<'_>) {
    let (msg, tagged) = (needs(Caps::MSG).ordered(), needs(Caps::TAGGED).ordered());
    topic.solo(
        "idle_signal",
        "fi_cq_signal succeeds on a queue without a wait object.",
        msg.wait(WaitObject::NONE),
        |side| {
            side.queue.signal().must();
        },
    );
    topic.pair(
        "first_send",
        "The first send to a peer is accepted at once, although the peer is not polling.",
        msg,
        |side| {
            side.meet_without_progress();
            let sending = side.send(side.filled(64, 1)).post_once().must();
            side.meet_without_progress();
            side.done(sending);
        },
        |side| _ = (side.meet_without_progress(), side.meet_without_progress(), side.receive(side.empty(64)).run()),
    );
    topic.pair(
        "no_further_call",
        "The end of a burst arrives although the sender makes no further call.",
        msg,
        |side| {
            for _ in 0..20 {
                (0..50).for_each(|seed| side.send(side.filled(8, seed)).inject());
                side.meet_without_progress();
                side.progress();
            }
        },
        |side| {
            (0..20).for_each(|_| _ = (side.all_done((0..50).map(|_| side.receive(side.empty(8)).post())), side.meet()))
        },
    );
    topic.pair(
        "close_after_send",
        "What was reported as sent arrives although the sender closes at once.",
        msg,
        |side| {
            let sender = side.sibling();
            sender.all_done((0..20).map(|seed| sender.send(sender.filled(3000, seed)).post()));
        },
        |side| {
            (0..20)
                .map(|seed| (side.empty(3000), seed))
                .for_each(|(room, seed)| _ = (side.receive(room).run(), room.holds_pattern(seed)))
        },
    );
    topic.pair(
        "match_complete",
        "With FI_MATCH_COMPLETE, a send completes only once a receive has taken it.",
        tagged,
        |side| {
            let sending = side.send(side.filled(8, 1)).tag(1).flags(OpFlags::MATCH_COMPLETE).post();
            side.send(side.filled(8, 2)).tag(2).delivered().run();
            side.stays_quiet();
            side.meet();
            side.done(sending);
        },
        |side| _ = (side.meet(), [1, 2].map(|tag| side.receive(side.empty(8)).tag(tag).run())),
    );
    topic.pair(
        "past_a_flood",
        "A wanted message gets past 60 MiB of unwanted ones, and all of those still arrive in order.",
        tagged,
        |side| {
            let sources = [0, 1, 2].map(|seed| side.filled(8000, seed));
            let flood = (0..7800).map(|index| side.send(sources[index % 3]).tag(1).post());
            side.all_done(flood.chain(std::iter::once_with(|| side.send(sources[0]).tag(2).post())));
        },
        |side| {
            let room = side.empty(8000);
            side.receive(room).tag(2).run();
            (0..7800).for_each(|index| _ = (side.receive(room).tag(1).run(), room.holds_pattern(index % 3)));
        },
    );
    topic.pair(
        "past_injected_flood",
        "An injected message gets past 40 MiB of unwanted injected ones, as MPI's barrier must.",
        tagged,
        |side| {
            let sources = [0, 1, 2].map(|seed| side.filled(4096, seed));
            (0..10_000).for_each(|index| side.send(sources[index % 3]).tag(1).inject());
            side.send(sources[0]).tag(2).inject();
        },
        |side| {
            let room = side.empty(4096);
            side.receive(room).tag(2).run();
            (0..10_000).for_each(|index| _ = (side.receive(room).tag(1).run(), room.holds_pattern(index % 3)));
        },
    );
    topic.pair(
        "claim_by_context",
        "A claimed message is found by its context alone.",
        tagged.and(Caps::DIRECTED_RECV),
        |side| _ = (side.send(side.filled(8, 1)).tag(9).delivered().run(), side.meet()),
        |side| {
            side.meet();
            let (claim, room) = (side.peek(9, OpFlags::CLAIM).run().context, side.empty(8));
            side.receive(room).tag(0).peer(side.own_addr()).flags(OpFlags::CLAIM).context(claim).run();
            room.holds_pattern(1);
        },
    );
    super::multi_receive::add_promises(topic);
}

pub(super) fn add_failures(topic: &mut Topic<'_>) {
    let (msg, rma) = (needs(Caps::MSG), needs(Caps::RMA));
    topic.bare(
        "hints_explained",
        "A refused search names each field, what was rejected and what is accepted.",
        |target| {
            let error =
                refusal(target.ask(|hints| (hints.caps, hints.tx.inject_size) = (Caps::MSG | Caps::HMEM, 1 << 40)));
            says(&error, &[&target.provider, "caps FI_HMEM", "tx_attr.inject_size 1099511627776", "accepted: at most"]);
        },
    );
    topic.solo("unknown_peer", "A number that is not in the address vector is refused by name.", msg, |side| {
        says(&side.send(side.empty(8)).peer(Addr(77)).refused(), &["fi_addr 77", "not in the address vector"]);
    });
    topic.solo("closed_peer", "A send to an endpoint that has closed fails, naming it.", msg, |side| {
        let address = side.sibling().endpoint.address().must();
        let error = side.send(side.filled(8, 0)).peer(side.vector.insert(&address).must()).error();
        let name = address.as_socket().map_or(address.to_string(), |socket| socket.to_string());
        says(&error, &[&name]);
    });
    topic.pair(
        "peer_closes_midway",
        "An operation under way fails when its peer closes, and other peers are not affected.",
        msg,
        |side| {
            let sending = side.send(side.filled(side.large(), 1)).peer(side.introduce(side)).post();
            side.linger();
            side.meet();
            side.failed(sending);
            side.send(side.filled(8, 1)).run();
        },
        |side| {
            let leaving = side.sibling();
            side.introduce(&leaving);
            leaving.linger();
            side.meet();
            drop(leaving);
            side.receive(side.empty(8)).run();
        },
    );
    let bad_access = |side: &Side| {
        let (remote, room) = (side.remote(), side.empty(64));
        let wrong_key = RemoteSpan { key: remote.key ^ 0x40, ..remote };
        says(&side.write(side.empty(100_000), wrong_key).error(), &[&format!("key {:#x}", wrong_key.key), "no region"]);
        says(&side.read(room, remote).at(1).error(), &["does not hold 64 bytes"]);
        side.read(room, remote).run();
        room.holds_pattern(1);
    };
    topic.pair(
        "bad_access",
        "A bad access says why it failed, and leaves the pair working.",
        rma,
        bad_access,
        serve(64, 1),
    );
    topic.pair(
        "region_closes_midway",
        "A region's memory is not touched once it has closed, even by a write under way.",
        rma,
        |side| _ = side.entry(side.write(side.filled(32 << 20, 1), side.remote()).post()),
        |side| {
            let memory = side.holding(&vec![0; 32 << 20]);
            let region = side.register(&[memory], BOTH).must();
            side.publish(&region, memory.len());
            side.until("the first bytes", || (memory.word() != 0).then_some(()));
            drop(region);
            let at_close = memory.bytes();
            side.linger();
            assert!(memory.bytes() == at_close, "the memory changed after its region closed");
        },
    );
    topic.pair(
        "truncation_explained",
        "A truncated receive says how large the message was.",
        msg,
        |side| _ = side.send(side.filled(100, 0)).run(),
        |side| says(&side.receive(side.empty(60)).fail().error, &["len 60", "100 bytes"]),
    );
    topic.solo(
        "enable_again",
        "A refused enable lists all that is missing, and works once that is mended.",
        msg,
        |side| {
            let endpoint = side.domain.open_endpoint(&side.info).must();
            endpoint.bind_completion_queue(&side.queue, BindFlags::TRANSMIT).must();
            let error = refusal(endpoint.enable());
            assert_eq!(
                error.faults().iter().map(|fault| fault.kind).collect::<Vec<_>>(),
                [ErrorKind::NoCompletionQueue, ErrorKind::NoAddressVector]
            );
            says(&error, &["no completion queue is bound for FI_RECV"]);
            endpoint.bind_completion_queue(&side.queue, BindFlags::RECV).must();
            endpoint.bind_address_vector(&side.vector, BindFlags::empty()).must();
            endpoint.enable().must();
            says(&refusal(side.queue.check_close()), &[&format!("{:?}", side.endpoint), &format!("{endpoint:?}")]);
        },
    );
}
