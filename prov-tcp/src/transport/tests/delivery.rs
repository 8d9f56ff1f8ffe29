use fabric_engine::transport::{MAX_EAGER_LEN, MAX_HEADER_LEN, SMALL_PAYLOAD_LEN};

use super::*;
use crate::transport::COPY_MAX;

fn sizes_around_boundaries() -> impl Iterator<Item = usize> {
    let boundaries = [2, 472, 512, 1024, SMALL_PAYLOAD_LEN, 64 << 10, 96 << 10, COPY_MAX, MAX_EAGER_LEN, 5 << 20];
    boundaries.into_iter().flat_map(|boundary| boundary - 2..=boundary + 1)
}

#[test]
fn every_size_arrives_one_at_a_time() {
    let (mut a, mut b) = (Node::new(), Node::new());
    for (size, header_len) in sizes_around_boundaries().zip([0, 24, MAX_HEADER_LEN].into_iter().cycle()) {
        a.try_send(b.name(), header_len, size).unwrap();
        both_until(&mut a, &mut b, |a, b| b.sink.frames.len() == a.sent.len());
    }
    exchange(&mut a, &mut b);
    assert!(b.sink.landed_len > 19 << 20, "large payloads are read in place");
}

#[test]
fn every_size_arrives_when_both_send_everything_at_once_over_ipv6() {
    if std::net::TcpListener::bind("[::1]:0").is_err() {
        return test_support::skip("this host has no IPv6 loopback");
    }
    let [mut a, mut b] = [(); 2].map(|()| Node::at("[::1]:0".parse().unwrap()));
    for size in sizes_around_boundaries() {
        a.send(b.name(), size);
        b.send(a.name(), size + 1);
    }
    exchange(&mut a, &mut b);
}

#[test]
fn the_first_frame_needs_no_poll_by_either_side_and_is_reported_as_connected() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let (peer, route) = a.introduce(b.name());
    assert!(!route.connected);
    a.send(b.name(), 8);
    a.until(|a| a.sink.connected == [peer]);
    b.until(|b| b.sink.frames.len() == 1);
    assert_eq!(b.sink.addresses, [a.transport.address()]);
    assert!(b.introduce(a.name()).1.connected);
}

#[test]
fn simultaneous_calls_settle_on_one_connection() {
    for _ in 0..40 {
        let (mut a, mut b) = (Node::new(), Node::new());
        for size in [8, 300_000, 9000] {
            a.send(b.name(), size);
            b.send(a.name(), size);
        }
        exchange(&mut a, &mut b);
        both_until(&mut a, &mut b, |a, b| (a.transport.links.len(), b.transport.links.len()) == (1, 1));
        let (a, b) = connected(a, b);
        assert_eq!((a.sink.connected.len(), b.sink.connected.len()), (1, 1));
    }
}

#[test]
fn resets_at_any_moment_lose_repeat_and_reorder_nothing() {
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut nodes = [Node::new(), Node::new()];
        let mut resets = 0;
        for _ in 0..400 {
            let side = random.usize(0..2);
            let (to, node) = (nodes[1 - side].name(), &mut nodes[side]);
            match random.usize(0..20) {
                0 if node.transport.peers.iter().all(|(_, session)| session.unanswered_calls < 4) => {
                    node.reset();
                    resets += 1;
                }
                1 => _ = node.try_send(to, 32, random.usize(0..1_500_000)),
                2..10 => _ = node.try_send(to, random.usize(0..=MAX_HEADER_LEN), random.usize(0..20_000)),
                _ => node.poll(),
            }
        }
        let [a, b] = &mut nodes;
        exchange(a, b);
        assert!(resets > 0);
    }
}

#[test]
fn a_send_on_a_connection_that_was_reset_arrives_without_a_poll_by_the_sender() {
    let (mut a, mut b) = connected(Node::new(), Node::new());
    a.reset();
    a.send(b.name(), 100);
    b.until(|b| b.sink.frames.len() == 2);
    assert_eq!(b.sink.frames, a.sent);
}

#[test]
fn a_peer_that_does_not_read_fills_the_window_and_reading_wakes_the_sender() {
    let (mut a, mut b) = connected(Node::new(), Node::new());
    let to = b.name();
    assert!((0..1000).any(|_| a.try_send(to, 24, 50_000).is_err()));
    let count = a.sent.len();
    let reader = std::thread::spawn(move || {
        b.until(|b| b.sink.frames.len() == count);
        b
    });
    a.until(|a| a.transport.peers.iter().all(|(_, session)| session.outbound.has_room() && !session.is_blocked));
    let mut b = reader.join().unwrap();
    a.send(to, 50_000);
    exchange(&mut a, &mut b);
}

#[test]
fn a_reclaimed_payload_arrives_as_it_was_and_is_not_released() {
    let (mut a, mut b) = connected(Node::new(), Node::new());
    a.send(b.name(), 20 << 20);
    a.send(b.name(), 1 << 20);
    let expected = a.sent.clone();
    a.transport.reclaim(PeerId(0), Token(1));
    a.sent[1].payload.fill(0);
    both_until(&mut a, &mut b, |a, _| !a.sink.released.is_empty());
    assert_eq!((b.sink.frames, a.sink.released), (expected, vec![Token(2)]));
}

#[test]
fn quiet_peers_give_their_memory_back_and_the_descriptor_rests() {
    let (mut a, mut b) = connected(Node::new(), Node::new());
    for size in [5000, 100_000, 1 << 20, 7000] {
        a.send(b.name(), size);
        b.send(a.name(), size);
    }
    exchange(&mut a, &mut b);
    let is_lean = |node: &mut Node| {
        node.transport.peers.iter().all(|(_, it)| !it.outbound.is_bulky() && !it.inbound.is_bulky()) && node.is_quiet()
    };
    both_until(&mut a, &mut b, |a, b| is_lean(a) && is_lean(b));
}

/// Each has read so much from the other that epoll no longer watches their link.
fn favourites() -> (Node, Node) {
    (0..100).fold((Node::new(), Node::new()), |(a, b), _| connected(a, b))
}

#[test]
fn a_favourite_link_wakes_a_sleeper_and_reports_room() {
    let (mut a, mut b) = favourites();
    assert!(b.transport.arm());
    a.send(b.name(), 8);
    assert!(wait_readable(b.transport.descriptor(), Deadline::after(Some(PATIENCE))));
    a.send(b.name(), 20 << 20);
    exchange(&mut a, &mut b);
}

#[test]
fn a_favourite_link_does_not_starve_the_others() {
    let (mut a, mut b) = favourites();
    let mut late = Node::new();
    late.send(b.name(), 77);
    both_until(&mut a, &mut b, |a, b| {
        let _ = a.try_send(b.name(), 24, 8);
        b.sink.frames.contains(&late.sent[0])
    });
    a.send(b.name(), 8);
    both_until(&mut a, &mut b, |a, b| b.sink.frames.len() == a.sent.len() + 1);
}
