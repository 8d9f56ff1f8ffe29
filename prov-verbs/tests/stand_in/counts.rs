//! What a message costs in verbs calls, copies and allocations.

use driver::{Posted, Record};
use heap::ALLOCATIONS;

use super::*;

const MESSAGES: usize = 1024;

/// The length of the frame in which an engine says how much it has received.
const ACKNOWLEDGEMENT_LEN: usize = 10;

/// Of both sides together, for [`MESSAGES`] messages.
#[derive(Debug)]
struct Cost {
    /// Without the acknowledgements, whose number depends on the time, and the messages that return credit.
    posts: usize,
    acknowledgements: usize,
    credits: usize,
    inline: usize,
    signalled: usize,
    receive_posts: usize,
    polls: usize,
    registrations: usize,
    allocations: usize,
    /// Whether the device took the payload from the application's buffer, and whether it put it in the other's.
    is_in_place: [bool; 2],
}

/// Runs `transfer`, which moves `per_call` messages from `source` to `room`, once things have warmed up.
fn cost(
    hosts: &Hosts,
    what: &str,
    per_call: usize,
    [source, room]: [*const u8; 2],
    mut transfer: impl FnMut(),
) -> Cost {
    let mut run = || {
        let before = ALLOCATIONS.get();
        (0..MESSAGES / per_call).for_each(|_| transfer());
        (ALLOCATIONS.get() - before, hosts.cards.each_ref().map(Card::take_record))
    };
    run();
    let start = std::time::Instant::now();
    let (allocations, records) = run();
    let periods = start.elapsed().as_millis() as usize / 10;
    let sum = |of: fn(&Record) -> usize| records.iter().map(of).sum();
    let requests = || records.iter().flat_map(|record| &record.requests);
    let names = |it: &Posted, at: u64| it.remote_addr == at || it.entries.iter().any(|entry| entry.addr == at);
    let is_acknowledgement = |it: &&Posted| it.len() == ACKNOWLEDGEMENT_LEN;
    let acknowledgements = requests().filter(is_acknowledgement).count();
    let credits = requests().filter(|it| it.opcode == IBV_WR_SEND_WITH_IMM && it.len() == 0).count();
    let cost = Cost {
        posts: sum(|record| record.post_sends) - acknowledgements - credits,
        acknowledgements,
        credits,
        inline: requests().filter(|request| request.flags & IBV_SEND_INLINE != 0).count() - acknowledgements,
        signalled: requests().filter(|request| request.flags & IBV_SEND_SIGNALED != 0).count(),
        receive_posts: sum(|record| record.post_receives),
        polls: sum(|record| record.fruitful_polls),
        registrations: sum(|record| record.registrations.len()),
        allocations,
        is_in_place: [source, room].map(|at| requests().filter(|it| names(it, at.addr() as u64)).count() == MESSAGES),
    };
    println!("{MESSAGES} x {what}: {cost:?}");
    // Each side sends one every 10 ms, and one for every 256 KiB.
    let bytes: usize = requests().map(Posted::len).sum();
    assert!(cost.acknowledgements <= 2 * (periods + 2) + (bytes >> 18), "{what}");
    // One returns half of the largest window.
    assert!(cost.credits <= MESSAGES / 60 + periods + 2, "{what}");
    // A timer that the connecting has left may go off meanwhile.
    assert!(cost.registrations == 0 && cost.allocations < 8, "{what}");
    cost
}

/// In a process of its own, because any other test's `munmap` or `fork` may cost a registration.
fn alone(test: impl FnOnce(&Hosts)) {
    test_support::run_isolated(120, || {
        test(&Hosts::of(PortModel::infiniband, Config { keepalive: None, ..Config::default() }, |_| {}))
    });
}

fn cost_of_messages(hosts: &Hosts, len: usize, burst: usize) -> Cost {
    let ((mut sender, mut receiver), message, mut room) = (hosts.linked(), pattern(len), vec![0; len]);
    let cost =
        cost(hosts, &format!("{len} bytes, {burst} at a time"), burst, [message.as_ptr(), room.as_ptr()], || {
            (0..burst).for_each(|_| receiver.receive(&mut room));
            (0..burst).for_each(|_| sender.send(&message));
            (0..burst).for_each(|_| _ = receiver.finish(&mut sender).and(sender.finish(&mut receiver)).unwrap());
        });
    assert!(room == message);
    cost
}

#[test]
fn a_small_send_is_one_inline_post() {
    alone(|hosts| {
        assert!(cost_of_messages(hosts, 128, 1).is_in_place[0]);
        let cost = cost_of_messages(hosts, 8, 1);
        assert!(cost.posts <= MESSAGES + 2 && cost.inline == cost.posts, "{cost:?}");
        assert!(
            cost.signalled <= MESSAGES + (cost.acknowledgements + cost.credits) / 32 + 1
                && cost.receive_posts <= (MESSAGES + cost.acknowledgements + cost.credits) / 16 + 2,
            "{cost:?}"
        );
    });
}

#[test]
fn an_inject_is_one_inline_unsignalled_post() {
    alone(|hosts| {
        let ((mut sender, mut receiver), message, mut room) = (hosts.linked(), pattern(8), [0; 8]);
        let cost = cost(hosts, "an inject of 8 bytes", 1, [message.as_ptr(), room.as_ptr()], || {
            receiver.receive(&mut room);
            sender.inject(&message);
            receiver.finish(&mut sender).unwrap();
        });
        assert!(cost.posts <= MESSAGES + 2 && cost.inline == cost.posts, "{cost:?}");
        assert!(cost.signalled <= (MESSAGES + cost.acknowledgements + cost.credits) / 32 + 2, "{cost:?}");
    });
}

#[test]
fn a_burst_is_posted_and_polled_in_batches() {
    alone(|hosts| {
        let cost = cost_of_messages(hosts, 8, 64);
        // A busy host lets the timer end some chains early.
        assert!(cost.posts < MESSAGES * 2 / 3 && cost.polls < MESSAGES / 8, "{cost:?}");
    });
}

#[test]
fn a_medium_message_is_one_post_from_a_buffer() {
    alone(|hosts| {
        let cost = cost_of_messages(hosts, 4096, 1);
        assert!(cost.posts < MESSAGES + MESSAGES / 32 && cost.is_in_place == [false; 2], "{cost:?}");
    });
}

#[test]
fn a_large_message_is_read_in_place_through_the_cache() {
    alone(|hosts| {
        let cost = cost_of_messages(hosts, 65536, 1);
        assert!(cost.posts <= 3 * MESSAGES + 2 && cost.is_in_place == [true; 2], "{cost:?}");
    });
}

#[test]
fn a_write_is_one_post_in_place() {
    alone(|hosts| {
        let ((mut initiator, mut target), data, mut memory) = (hosts.linked(), pattern(65536), vec![0; 65536]);
        let _region = target.register(&mut memory, 1).unwrap();
        initiator.resolve(&mut target, 1);
        let cost = cost(hosts, "a write of 65536 bytes", 1, [data.as_ptr(), memory.as_ptr()], || {
            initiator.write(&data, 1);
            initiator.finish_alone().unwrap();
        });
        assert_eq!((cost.posts, cost.receive_posts, cost.is_in_place), (MESSAGES, 0, [true; 2]));
    });
}

#[test]
fn more_peers_need_no_more_buffers() {
    let hosts = Hosts::usual();
    let mut hub = Side::at(&hosts.near);
    assert!(!hosts.cards[0].take_record().registrations.is_empty());
    let mut peers: Vec<_> = (0..16).map(|_| Side::at(&hosts.far)).collect();
    for peer in &mut peers {
        hub.meet(&peer.address());
        peer.meet(&hub.address());
        assert_carries(peer, &mut hub, &pattern(4096));
        assert_carries(&mut hub, peer, &pattern(4096));
    }
    assert_eq!(hosts.cards[0].take_record().registrations, []);
}
