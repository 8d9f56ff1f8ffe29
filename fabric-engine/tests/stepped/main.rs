//! The engine without sockets: endpoints are stepped over a wire in memory, on seeded schedules.

mod keys;
mod node;
mod simulation;
mod suspension;
mod turnover;
mod wire;
mod world;

use fabric_core::{CompletionFlags, Context, ErrorKind, Info, IoVec, OpFlags};
use node::{Node, all_ended, network, open_fabric, pattern, settle};
use wire::{COPY_MAX, EAGER_MAX, Wire};
use world::{Random, address_of};

const SIZES: [usize; 10] = [0, 1, 8, 4096, 8192, COPY_MAX, COPY_MAX + 1, EAGER_MAX, EAGER_MAX + 1, 90_000];
const NONE: OpFlags = OpFlags::empty();
const LEVELS: [OpFlags; 5] =
    [NONE, NONE, OpFlags::TRANSMIT_COMPLETE, OpFlags::DELIVERY_COMPLETE, OpFlags::MATCH_COMPLETE];

/// Runs `test` for each seed, and names the one that fails.
fn for_seeds(count: u64, test: impl Fn(u64) + std::panic::RefUnwindSafe) {
    (0..count).for_each(|seed| assert!(std::panic::catch_unwind(|| test(seed)).is_ok(), "with seed {seed}"));
}

#[test]
fn messages_meet_their_receives_in_order_on_any_schedule() {
    for_seeds(150, |seed| {
        let ((wire, mut nodes), mut random) = (network::<3>(seed), Random(seed));
        // Sender, receiver, tag, length and room. Each list is posted in order, but not in step.
        let plan: Vec<_> =
            (0..60).map(|_| [3, 3, 2, SIZES.len(), SIZES.len() * 4].map(|bound| random.below(bound))).collect();
        let lengths = |[.., len, room]: [usize; 5]| (SIZES[len], SIZES.get(room).copied().unwrap_or(SIZES[len]));
        let (mut sent, mut receives) = (Vec::new(), Vec::new());
        while sent.len() < plan.len() || receives.len() < plan.len() {
            match (random.below(4), plan.get(sent.len()), plan.get(receives.len())) {
                (0, Some(&step @ [from, to, tag, ..]), _) => {
                    sent.push(nodes[from].send(
                        to,
                        tag as u64,
                        pattern(lengths(step).0, sent.len()),
                        LEVELS[random.below(5)],
                    ));
                }
                (1, _, Some(&step @ [from, to, tag, ..])) => {
                    receives.push(nodes[to].receive(from, tag as u64, lengths(step).1))
                }
                _ => nodes[random.below(3)].step(),
            }
        }
        settle(&mut nodes, all_ended);

        for (index, &step @ [from, to, ..]) in plan.iter().enumerate() {
            let (len, room) = lengths(step);
            assert!(nodes[from].outcomes[&sent[index]].is_ok());
            let reported = match &nodes[to].outcomes[&receives[index]] {
                Ok(completion) => (completion.len, 0),
                Err(failure) => (failure.completion.len, failure.overflow),
            };
            assert_eq!(reported, (len.min(room), len.saturating_sub(room)), "message {index}");
            assert!(
                nodes[to].buffers[receives[index]][..len.min(room)] == pattern(len.min(room), index),
                "message {index}"
            );
        }
        assert_eq!(wire.world().exposures(), 0);
    });
}

#[test]
fn a_message_that_has_stopped_midway_takes_no_later_receive() {
    for_seeds(200, |seed| {
        let (wire, mut nodes) = network::<2>(seed / 20);
        nodes[0].send(1, 0, Vec::new(), LEVELS[3]);
        settle(&mut nodes, all_ended);
        nodes[0].send(1, 1, pattern(EAGER_MAX, 0), NONE);
        (0..seed % 20).for_each(|step| nodes[step as usize % 2].step());
        wire.world().begin_outage([0, 1], std::time::Duration::from_secs(10));
        (0..100).for_each(|_| nodes[1].step());

        let receive = nodes[1].receive(0, 1, EAGER_MAX);
        (0..10).for_each(|_| nodes[1].step());
        nodes[1].endpoint.cancel(Context(receive + 1)).unwrap();
        (0..10).for_each(|_| nodes[1].step());
        match nodes[1].outcomes.get(&receive).expect("the receive is tied to the message") {
            Ok(_) => assert!(nodes[1].buffers[receive] == pattern(EAGER_MAX, 0)),
            Err(failure) => assert_eq!(failure.error.kind(), ErrorKind::Canceled),
        }
    });
}

#[test]
fn fenced_reads_and_writes_see_each_other_in_order() {
    for_seeds(100, |seed| {
        let (mut memory, mut model, mut random) = (vec![0; 90_000], vec![0; 90_000], Random(seed));
        let (_wire, mut nodes) = network::<2>(seed);
        let _region = nodes[1].register(IoVec::from(&mut memory[..]), 7);
        let mut expected = Vec::new();
        for index in 0..30 {
            let len = SIZES[random.below(SIZES.len())];
            if random.below(2) == 0 {
                model[..len].copy_from_slice(&pattern(len, index));
                nodes[0].access(1, 7, pattern(len, index), false, OpFlags::FENCE);
            } else {
                expected.push((nodes[0].access(1, 7, vec![0; len], true, NONE), model[..len].to_vec()));
            }
            (0..random.below(8)).for_each(|_| nodes[random.below(2)].step());
        }
        settle(&mut nodes, all_ended);
        assert!(nodes[0].outcomes.values().all(Result::is_ok) && memory == model);
        assert!(expected.iter().all(|(read, bytes)| nodes[0].buffers[*read] == *bytes));
    });
}

/// Starts every protocol between two nodes, in both directions.
fn start_everything(nodes: &mut [Node]) {
    for (from, to) in [(0, 1), (1, 0)] {
        for (tag, len) in [8, COPY_MAX + 1, 90_000].into_iter().enumerate() {
            nodes[to].receive(from, tag as u64, len);
            nodes[from].send(to, tag as u64, pattern(len, 0), LEVELS[2 + tag]);
            nodes[from].access(to, 7, vec![0; len], tag != 1, NONE);
        }
    }
}

#[test]
fn a_reset_at_any_step_fails_nothing() {
    for_seeds(320, |seed| {
        let mut memory = vec![0; 90_000];
        let (wire, mut nodes) = network::<2>(seed / 80);
        let _regions = nodes.each_ref().map(|node| node.register(IoVec::from(&mut memory[..]), 7));
        start_everything(&mut nodes);
        (0..seed % 80).for_each(|step| nodes[step as usize % 2].step());
        wire.world().reset(0, 1);
        settle(&mut nodes, all_ended);
        for node in &nodes {
            for (operation, outcome) in &node.outcomes {
                let completion = outcome.as_ref().unwrap();
                assert!(
                    !completion.flags.contains(CompletionFlags::RECV)
                        || node.buffers[*operation] == pattern(completion.len, 0)
                );
            }
        }
    });
}

#[test]
fn a_death_at_any_step_ends_each_operation_once_and_a_successor_is_reached() {
    for_seeds(320, |seed| {
        let mut memory = vec![0; 90_000];
        let wire = Wire::new(seed / 80);
        let (fabric, info) = open_fabric(wire.clone(), &[]);
        let open = |at| {
            let node = Node::open(&fabric, &Info { source: Some(address_of(at)), ..info.clone() });
            (0..2).for_each(|other| _ = node.vector.insert(&address_of(other)).unwrap());
            node
        };
        let mut nodes = vec![open(0), open(1)];
        let mut regions: Vec<_> = nodes.iter().map(|node| node.register(IoVec::from(&mut memory[..]), 7)).collect();
        start_everything(&mut nodes);
        (0..seed % 80).for_each(|step| nodes[step as usize % 2].step());
        wire.kill(1, || drop((regions.pop(), nodes.pop())));
        (0..5000).for_each(|_| nodes[0].step());
        // Only a receive that no message had reached may still be waiting.
        (1..=nodes[0].buffers.len()).for_each(|context| nodes[0].endpoint.cancel(Context(context)).unwrap());
        settle(&mut nodes, all_ended);
        for failure in nodes[0].outcomes.values().filter_map(|outcome| outcome.as_ref().err()) {
            let was_waiting =
                failure.error.kind() == ErrorKind::Canceled && failure.completion.flags.contains(CompletionFlags::RECV);
            assert!(was_waiting || failure.error.to_string().contains(&address_of(1).to_string()), "{}", failure.error);
        }
        nodes.push(open(1));
        let receive = nodes[1].receive(0, 9, 90_000);
        nodes[0].send(1, 9, pattern(90_000, 1), NONE);
        settle(&mut nodes, all_ended);
        assert!(nodes[1].buffers[receive] == pattern(90_000, 1));
    });
}

#[test]
fn a_region_that_closes_at_any_step_is_not_touched_again() {
    for_seeds(200, |seed| {
        let mut memory = pattern(90_000, 1);
        let (_wire, mut nodes) = network::<2>(seed / 25);
        let region = nodes[1].register(IoVec::from(&mut memory[..]), 7);
        let read = nodes[0].access(1, 7, vec![0; 90_000], true, NONE);
        nodes[0].access(1, 7, pattern(90_000, 1), false, NONE);
        (0..seed % 25).for_each(|step| nodes[step as usize % 2].step());
        drop(region);
        memory.fill(0xdd);
        settle(&mut nodes, all_ended);

        assert!(memory.iter().all(|&byte| byte == 0xdd));
        assert!(nodes[0].outcomes[&read].is_err() || nodes[0].buffers[read] == pattern(90_000, 1));
        assert!(
            nodes[0]
                .outcomes
                .values()
                .filter_map(|outcome| outcome.as_ref().err())
                .all(|failure| failure.error.kind() == ErrorKind::KeyRejected)
        );
    });
}

#[test]
fn a_receiver_keeps_a_bounded_flood_and_a_wanted_message_passes_it() {
    const COUNT: usize = 3000;
    let (_wire, mut nodes) = network::<2>(1);
    (0..COUNT).for_each(|index| _ = nodes[0].send(1, 1, pattern(EAGER_MAX, index), NONE));
    nodes[0].send(1, 2, pattern(8, 0), NONE);
    let wanted = nodes[1].receive(0, 2, 8);
    settle(&mut nodes, |nodes| nodes[1].outcomes.contains_key(&wanted));
    (0..COUNT).for_each(|_| nodes[0].step());
    let kept = nodes[0].outcomes.len() * EAGER_MAX;
    assert!((32 << 20..35 << 20).contains(&kept), "{kept} bytes were taken without being asked for");

    let receives: Vec<_> = (0..COUNT).map(|_| nodes[1].receive(0, 1, EAGER_MAX)).collect();
    settle(&mut nodes, all_ended);
    assert!(
        receives.into_iter().enumerate().all(|(index, receive)| nodes[1].buffers[receive] == pattern(EAGER_MAX, index))
    );

    // With the flood gone, a send again completes without a receive.
    nodes[0].send(1, 3, pattern(EAGER_MAX, 0), NONE);
    settle(&mut nodes, all_ended);
}

#[test]
fn forged_frames_touch_nothing_and_disturb_no_other_peer() {
    for_seeds(600, |seed| {
        let (mut memory, mut random) = (vec![0x11; 300], Random(seed));
        let (wire, mut nodes) = network::<3>(seed);
        let _region = nodes[1].register(IoVec::from(&mut memory[100..200]), 1);
        let offered = nodes[1].send(2, 0, pattern(90_000, 1), NONE);
        for _ in 0..20 {
            // A peer that was dropped is met again, and then leaves a read unanswered.
            while wire.world().between(0, 1).is_empty() {
                let greeting = nodes[1].send(0, 0, Vec::new(), LEVELS[2]);
                settle(&mut nodes[..2], |nodes| nodes[1].outcomes.contains_key(&greeting));
                nodes[1].access(0, 1, vec![0; 8], true, NONE);
            }
            // Small numbers name real operations, keys and lengths; the others overflow sums.
            let mut word = || [0, 0, 1, 1, 2, 8, 100, 101, u64::MAX, 1 << 63][random.below(10)].to_le_bytes();
            let mut header = [word(), word(), word(), word(), word(), word()].concat();
            (header[0], header[1], header[4]) = (
                [random.below(27) as u8, 0xfe, 0xff][random.below(12).saturating_sub(9)],
                random.below(16) as u8,
                random.below(3) as u8,
            );
            header.truncate([10, 24, 24, 32, 48, 48][random.below(6)]);
            assert!(wire.forge(0, 1, header, vec![0x22; [0, 0, 1, 8, 100, 9000][random.below(6)]]));
            (0..4).for_each(|_| nodes[1].step());
        }
        wire.world().kill(0);
        let received = nodes[2].receive(1, 0, 90_000);
        settle(&mut nodes[1..], |nodes| nodes[0].outcomes.contains_key(&offered) && all_ended(&nodes[1..]));
        assert!(nodes[1].outcomes[&offered].is_ok() && nodes[2].buffers[received] == pattern(90_000, 1));
        assert!([&memory[..100], &memory[200..]].concat().iter().all(|&byte| byte == 0x11));
    });
}
