//! One or both of two endpoints are suspended at every step of every protocol, on the stepped wire and
//! on each provider that runs anywhere.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_core::suspension::{Member, Status};
use fabric_core::{Addr, Buffers, Context, ErrorKind, IoVec, Message};
use fabric_engine::endpoint_at;
use test_support::{run_isolated, run_isolated_with};

use crate::node::{Node, all_ended, network, nodes_on, pattern};
use crate::{LEVELS, NONE, for_seeds};

/// Each carrier copies the first, lends the second and offers the third.
const ON_THE_WIRE: [usize; 3] = [8, 12_000, 90_000];
const ON_A_PROVIDER: [usize; 3] = [8, 130 << 10, 600_000];

#[derive(Clone, Copy, Debug)]
enum Who {
    /// The other runs on.
    One,
    /// They leave together, and come back one after the other.
    Both,
    /// The second leaves when the first has gone, and comes back before it.
    InTurn,
    /// It is called off after its first step.
    Nobody,
    /// It is suspended again before the other has polled.
    OneTwice,
}

const CASES: [Who; 5] = [Who::One, Who::Both, Who::InTurn, Who::Nobody, Who::OneTwice];

fn member(node: &Node) -> Arc<dyn Member> {
    endpoint_at(&node.endpoint.address().unwrap())
}

fn describe(node: &Node) -> Status {
    let mut status = Status::default();
    member(node).describe(&mut status);
    status
}

/// Steps every node until `is_done`, which may take a timer of the carrier's.
#[track_caller]
fn run_until(nodes: &mut [Node], mut is_done: impl FnMut(&[Node]) -> bool) {
    let start = Instant::now();
    while !is_done(nodes) {
        nodes.iter_mut().for_each(Node::step);
        assert!(
            start.elapsed() < Duration::from_secs(30),
            "stuck: {:#?}",
            nodes.iter().map(describe).collect::<Vec<_>>()
        );
    }
}

#[track_caller]
fn suspend(nodes: &mut [Node], which: &[usize]) {
    let members: Vec<_> = which.iter().map(|&index| member(&nodes[index])).collect();
    run_until(nodes, |_| members.iter().filter_map(|member| member.suspend().unwrap()).count() == 0);
    which.iter().for_each(|&index| assert_eq!(describe(&nodes[index]).blockers, [""; 0]));
}

fn interrupt(nodes: &mut [Node; 2], who: Who) {
    let [first, second] = nodes.each_ref().map(member);
    let rest = |nodes: &mut [Node; 2]| (0..10).for_each(|step| nodes[step % 2].step());
    match who {
        Who::One => suspend(nodes, &[0]),
        Who::Both => suspend(nodes, &[0, 1]),
        Who::InTurn => {
            suspend(nodes, &[0]);
            suspend(nodes, &[1]);
            second.resume().unwrap();
        }
        Who::Nobody => _ = first.suspend().unwrap(),
        Who::OneTwice => {
            suspend(nodes, &[0]);
            first.resume().unwrap();
            suspend(nodes, &[0]);
        }
    }
    (!matches!(who, Who::Nobody)).then(|| rest(nodes));
    first.resume().unwrap();
    rest(nodes);
    second.resume().unwrap();
}

fn greet(nodes: &mut [Node; 2]) {
    nodes[1].receive(0, 9, 1);
    nodes[0].send(1, 9, vec![1], LEVELS[3]);
    run_until(nodes, all_ended);
}

/// Starts every protocol in both directions, interrupts after `steps`, and checks every byte. Returns
/// whether anything was left to interrupt.
fn trade(nodes: &mut [Node; 2], sizes: [usize; 3], steps: usize, who: Who) -> bool {
    let (mut read_only, mut written, mut counts) =
        ([0, 1].map(|seed| pattern(sizes[2], seed)), [0, 1].map(|_| vec![0; sizes[2]]), [0u64; 2]);
    let regions: Vec<_> = (0..2)
        .flat_map(|node| {
            let count = IoVec { base: (&raw mut counts[node]).cast(), len: 8 };
            [IoVec::from(&mut read_only[node][..]), IoVec::from(&mut written[node][..]), count]
                .into_iter()
                .zip(1..)
                .map(move |it| (node, it))
        })
        .map(|(node, (memory, key))| nodes[node].register(memory, key))
        .collect();
    let (mut expected, mut fetched) = (Vec::new(), Vec::new());
    let mut start = |nodes: &mut [Node; 2], round: usize| {
        for (from, to) in [(0, 1), (1, 0)] {
            for (index, len) in sizes.into_iter().enumerate() {
                // One tag for all, so that a message out of order shows.
                nodes[from].send(to, 1, pattern(len, round + index), LEVELS[(round + 2 * index) % 5]);
                expected.push((to, nodes[to].receive(from, 1, len), pattern(len, round + index)));
                expected.push((from, nodes[from].access(to, 1, vec![0; len], true, NONE), pattern(len, to)));
                nodes[from].access(to, 2, pattern(len, round), false, NONE);
            }
            fetched.push((from, nodes[from].increment(to, 3), round as u64));
        }
    };
    // The second round finds keys resolved, and the third uses those from before the suspension.
    start(nodes, 0);
    run_until(nodes, all_ended);
    start(nodes, 1);
    (0..steps).for_each(|step| nodes[step % 2].step());
    let was_under_way = !all_ended(nodes);
    interrupt(nodes, who);
    start(nodes, 2);
    run_until(nodes, all_ended);
    drop(regions);
    nodes.iter().flat_map(|node| node.outcomes.values()).for_each(|outcome| _ = outcome.as_ref().unwrap());
    assert!(expected.iter().all(|(node, operation, bytes)| nodes[*node].buffers[*operation] == *bytes));
    assert!(fetched.iter().all(|&(node, operation, count)| nodes[node].buffers[operation] == count.to_ne_bytes()));
    assert!(counts == [3; 2] && written.iter().all(|memory| *memory == pattern(sizes[2], 2)));
    was_under_way
}

fn at_every_step(sizes: [usize; 3], open: impl Fn(u64) -> [Node; 2]) {
    for (who, seed) in CASES.into_iter().zip(0..) {
        let interrupted = (0..).take_while(|&steps| {
            println!("{who:?} after {steps} steps");
            let mut nodes = open(seed);
            nodes.iter_mut().for_each(|node| node.is_contiguous = (seed + steps as u64 / 2).is_multiple_of(2));
            trade(&mut nodes, sizes, steps, who)
        });
        assert!(interrupted.count() >= 20);
    }
}

#[test]
fn at_every_step_on_the_wire() {
    for_seeds(3, |seed| at_every_step(ON_THE_WIRE, |case| network(10 * seed + case).1));
}

#[test]
fn at_every_step_on_tcp() {
    run_isolated(600, || at_every_step(ON_A_PROVIDER, |_| nodes_on(prov_tcp::Tcp)));
}

#[test]
fn at_every_step_on_shm() {
    run_isolated(600, || at_every_step(ON_A_PROVIDER, |_| nodes_on(prov_shm::Shm)));
}

#[test]
fn at_every_step_on_auto() {
    run_isolated(600, || at_every_step(ON_A_PROVIDER, |_| nodes_on(prov_auto::Auto)));
}

#[test]
fn at_every_step_on_gni_sim() {
    run_isolated(600, || at_every_step(ON_THE_WIRE, |_| nodes_on(prov_gni_sim::GniSim::default())));
}

fn on_sockets_and_memory(test: impl Fn([Node; 2])) {
    [nodes_on(prov_tcp::Tcp), nodes_on(prov_shm::Shm), nodes_on(prov_auto::Auto)].into_iter().for_each(test);
}

fn on_every_transport(test: impl Fn([Node; 2])) {
    on_sockets_and_memory(&test);
    test(nodes_on(prov_gni_sim::GniSim::default()));
    (0..2).for_each(|seed| test(network(seed).1));
}

#[test]
fn a_first_contact_survives_at_every_step() {
    run_isolated(300, || {
        for (who, steps) in CASES.into_iter().flat_map(|who| (0..6).map(move |steps| (who, steps))) {
            for sender in [0, 1] {
                on_every_transport(|mut nodes| {
                    nodes[sender].send(1 - sender, 1, pattern(100, 1), LEVELS[3]);
                    let received = nodes[1 - sender].receive(sender, 1, 100);
                    (0..steps).for_each(|step| nodes[(sender + step) % 2].step());
                    interrupt(&mut nodes, who);
                    run_until(&mut nodes, all_ended);
                    assert!(nodes[1 - sender].buffers[received] == pattern(100, 1));
                    assert!(nodes.iter().all(|node| node.outcomes[&0].is_ok()), "{who:?} after {steps} from {sender}");
                });
            }
        }
    });
}

#[test]
fn a_stranger_waits_for_a_suspended_endpoint() {
    run_isolated(60, || {
        on_sockets_and_memory(|mut nodes| {
            suspend(&mut nodes, &[0]);
            let (sent, received) = (nodes[1].send(0, 1, pattern(100, 1), NONE), nodes[0].receive(1, 1, 100));
            (0..2000).for_each(|step| nodes[step % 2].step());
            assert!(nodes[1].outcomes.is_empty());
            member(&nodes[0]).resume().unwrap();
            run_until(&mut nodes, all_ended);
            assert!(nodes[1].outcomes[&sent].is_ok() && nodes[0].buffers[received] == pattern(100, 1));
        });
    });
}

#[test]
fn nothing_is_reported_as_sent_to_a_peer_that_is_suspended() {
    run_isolated(60, || {
        on_every_transport(|mut nodes| {
            greet(&mut nodes);
            let received = nodes[0].receive(1, 1, 100);
            suspend(&mut nodes, &[0]);
            run_until(&mut nodes, |nodes| describe(&nodes[1]).endpoints[0]["peers"][0]["state"] == "suspended");
            let sent = nodes[1].send(0, 1, pattern(100, 1), NONE);
            (0..2000).for_each(|step| nodes[step % 2].step());
            assert!(!nodes[1].outcomes.contains_key(&sent));
            member(&nodes[0]).resume().unwrap();
            run_until(&mut nodes, all_ended);
            assert!(nodes[1].outcomes[&sent].is_ok() && nodes[0].buffers[received] == pattern(100, 1));
        });
    });
}

#[test]
fn a_peer_that_is_computing_is_not_waited_for() {
    run_isolated(60, || {
        on_sockets_and_memory(|mut nodes| {
            greet(&mut nodes);
            let (mut sent, leaver) = (0, member(&nodes[0]));
            for _ in 0..20 {
                for len in ON_A_PROVIDER {
                    nodes[0].send(1, 1, pattern(len, sent), NONE);
                    sent += 1;
                }
                suspend(&mut nodes[..1], &[0]);
                leaver.resume().unwrap();
            }
            let receives: Vec<_> = (0..sent).map(|_| nodes[1].receive(0, 1, ON_A_PROVIDER[2])).collect();
            run_until(&mut nodes, all_ended);
            for (index, receive) in receives.into_iter().enumerate() {
                let len = nodes[1].outcomes[&receive].as_ref().unwrap().len;
                assert!(nodes[1].buffers[receive][..len] == pattern(ON_A_PROVIDER[index % 3], index));
            }
        });
    });
}

#[test]
fn a_suspended_endpoint_refuses_transfers_and_keeps_what_it_has() {
    run_isolated(60, || {
        on_every_transport(|mut nodes| {
            nodes[1].send(0, 1, pattern(50, 1), LEVELS[2]);
            run_until(&mut nodes, all_ended);
            let posted = nodes[0].receive(1, 2, 60);
            suspend(&mut nodes, &[0]);
            let status = &describe(&nodes[0]).endpoints[0];
            assert!(status["posted_receives"] == 1 && status["unexpected_messages"] == 1, "{status}");
            run_until(&mut nodes, |nodes| describe(&nodes[1]).endpoints[0]["peers"][0]["state"] == "suspended");
            let message = Message {
                buffers: Buffers::default(),
                peer: Addr(1),
                tag: Some(0),
                data: 0,
                context: Context(0),
                flags: NONE,
            };
            // SAFETY: there is no buffer.
            assert_eq!(unsafe { nodes[0].endpoint.send(message) }.unwrap_err().kind(), ErrorKind::Again);
            let unexpected = nodes[0].receive(1, 1, 50);
            nodes[1].send(0, 2, pattern(60, 2), NONE);
            member(&nodes[0]).resume().unwrap();
            run_until(&mut nodes, all_ended);
            assert!(nodes[0].buffers[unexpected] == pattern(50, 1) && nodes[0].buffers[posted] == pattern(60, 2));
        });
    });
}

fn with_a_short_peer_timeout(command: &mut std::process::Command) {
    command.env("FI_RFABRIC_PEER_TIMEOUT", "2");
}

/// The first node is suspended beyond the peer timeout. The second closes as soon as its send has completed.
fn outlast_the_peer_timeout(mut nodes: [Node; 2]) {
    let received = nodes[0].receive(1, 1, 100);
    nodes[1].send(0, 1, pattern(100, 1), NONE);
    let [leaver, closer] = nodes;
    let closing = std::thread::spawn(move || run_until(&mut [closer], all_ended));
    std::thread::sleep(Duration::from_millis(2300));
    member(&leaver).resume().unwrap();
    let mut leaver = [leaver];
    run_until(&mut leaver, all_ended);
    assert!(leaver[0].buffers[received] == pattern(100, 1));
    closing.join().unwrap();
}

#[test]
fn a_last_send_waits_for_a_suspended_peer_beyond_the_peer_timeout() {
    run_isolated_with(60, with_a_short_peer_timeout, || {
        on_sockets_and_memory(|mut nodes| {
            greet(&mut nodes);
            suspend(&mut nodes, &[0]);
            outlast_the_peer_timeout(nodes);
        });
    });
}

#[test]
fn a_peer_is_waited_for_only_up_to_the_limit() {
    let briefly = |command: &mut std::process::Command| _ = command.env("FI_RFABRIC_SUSPEND_LIMIT", " 1 ");
    run_isolated_with(120, briefly, || {
        on_every_transport(|mut nodes| {
            greet(&mut nodes);
            suspend(&mut nodes, &[0]);
            let sent = nodes[1].send(0, 1, pattern(100, 1), LEVELS[3]);
            run_until(&mut nodes, |nodes| nodes[1].outcomes.contains_key(&sent));
            let error = &nodes[1].outcomes[&sent].as_ref().unwrap_err().error;
            assert!(
                error.kind() == ErrorKind::TimedOut && error.to_string().contains("FI_RFABRIC_SUSPEND_LIMIT"),
                "{error}"
            );

            // It learns that it was given up, and can then start afresh.
            member(&nodes[0]).resume().unwrap();
            run_until(&mut nodes, |nodes| describe(&nodes[0]).endpoints[0]["peers"][0]["state"] == "failed");
            (0..1000).for_each(|step| nodes[step % 2].step());
            let received = nodes[1].receive(0, 3, 10);
            nodes[0].send(1, 3, pattern(10, 3), NONE);
            run_until(&mut nodes, all_ended);
            assert!(nodes[1].buffers[received] == pattern(10, 3));
        });
    });
}

#[test]
fn closing_does_not_wait_for_a_peer_that_has_resumed_and_closed() {
    run_isolated(60, || {
        on_every_transport(|mut nodes| {
            greet(&mut nodes);
            suspend(&mut nodes, &[0]);
            nodes[1].send(0, 1, pattern(100, 1), NONE);
            member(&nodes[0]).resume().unwrap();
            // In the order of the nodes. A wait for the limit would outlast the test.
            drop(nodes);
        });
    });
}

#[test]
fn a_send_after_a_suspension_that_its_sender_has_missed_needs_no_further_call() {
    run_isolated(60, || {
        on_sockets_and_memory(|mut nodes| {
            nodes[0].receive(1, 9, 1);
            nodes[1].send(0, 9, vec![1], LEVELS[3]);
            run_until(&mut nodes, all_ended);
            for _ in 0..2 {
                suspend(&mut nodes[..1], &[0]);
                member(&nodes[0]).resume().unwrap();
            }
            nodes[1].send(0, 1, pattern(100, 1), NONE);
            let received = nodes[0].receive(1, 1, 100);
            run_until(&mut nodes[..1], all_ended);
            assert!(nodes[0].buffers[received] == pattern(100, 1));
        });
    });
}

#[test]
fn one_that_has_resumed_waits_for_a_peer_that_left_after_it() {
    run_isolated_with(60, with_a_short_peer_timeout, || {
        on_sockets_and_memory(|mut nodes| {
            greet(&mut nodes);
            suspend(&mut nodes, &[1]);
            suspend(&mut nodes, &[0]);
            member(&nodes[1]).resume().unwrap();
            outlast_the_peer_timeout(nodes);
        });
    });
}
