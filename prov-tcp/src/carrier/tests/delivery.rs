use fabric_engine::carrier::{MAX_EAGER_LEN, MAX_HEADER_LEN};

use super::*;

fn sizes_around_boundaries() -> impl Iterator<Item = usize> {
    let boundaries = [2, 472, 512, 1024, SMALL_PAYLOAD_LEN, 64 << 10, 96 << 10, COPY_MAX, MAX_EAGER_LEN, 5 << 20];
    boundaries.into_iter().flat_map(|boundary| boundary - 2..=boundary + 1)
}

#[test]
fn every_size_arrives_one_at_a_time() {
    let (mut a, mut b) = pair();
    for (size, header_len) in sizes_around_boundaries().zip([0, 24, MAX_HEADER_LEN].into_iter().cycle()) {
        a.try_send(ONLY, header_len, size).unwrap();
        both_until(&mut a, &mut b, |a, b| b.sink.frames.len() == a.sent.len());
    }
    exchange(&mut a, &mut b);
    assert!(b.sink.landed_len > 19 << 20, "large payloads are read in place");
}

#[test]
fn every_size_arrives_when_both_send_everything_at_once_over_ipv6() {
    if has_ipv6() {
        let [a, b] = [(); 2].map(|()| Node::at("[::1]:0".parse().unwrap()));
        let (mut a, mut b) = connected(a, b);
        for size in sizes_around_boundaries() {
            a.send(size);
            b.send(size + 1);
        }
        exchange(&mut a, &mut b);
    }
}

#[test]
fn a_turn_ends_at_the_start_of_a_large_message_only_if_that_has_no_receive() {
    const LEN: usize = 20_000;
    for (has_no_receives, frames_after_each_turn) in [(false, [2, 2, 2]), (true, [0, 1, 2])] {
        let (mut a, mut b) = pair();
        // From now on it expects large frames, and reads little ahead.
        a.send(COPY_MAX);
        exchange(&mut a, &mut b);
        a.send(LEN);
        a.send(LEN);
        let (start, before) = (Instant::now(), b.sink.frames.len());
        while rustix::io::ioctl_fionread(&b.only().socket).unwrap() < 2 * LEN as u64 {
            assert!(start.elapsed() < PATIENCE);
            std::thread::yield_now();
        }
        b.sink.has_no_receives = has_no_receives;
        for frames in frames_after_each_turn {
            b.carrier.take_turn(ONLY.index(), &mut b.sink);
            assert_eq!(b.sink.frames.len() - before, frames);
        }
        exchange(&mut a, &mut b);
    }
}

#[test]
fn the_first_frames_need_no_poll_and_outlast_their_sender() {
    let (mut a, mut b) = (Node::new(), Node::new());
    a.carrier.dial(&b.name().into(), None).unwrap();
    for _ in 0..16 {
        a.send(8);
    }
    drop(a.carrier);
    assert_eq!(b.end().0, Cause::Closed);
    assert_eq!(b.sink.frames, a.sent);
}

/// Fills the peer's window and the socket with frames of these sizes, and drains them again.
fn flood(sizes: std::ops::Range<usize>) {
    let (mut a, mut b) = pair();
    // A host that takes nothing fills the send buffer before the limit on copies is reached.
    socket::set_deaf(&b.only().socket, true).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    while a.try_send(ONLY, 24, random.usize(sizes.clone())).is_ok() {
        assert_eq!(a.only().outbound.unwritten(), 0, "frame {} waits in the process", a.sent.len());
    }
    a.poll();
    assert!(a.try_send(ONLY, 24, sizes.end - 1).is_err() && a.is_quiet());
    socket::set_deaf(&b.only().socket, false).unwrap();
    assert!(wait_readable(a.carrier.descriptor(), Deadline::after(Some(PATIENCE))), "room wakes the sender");
    a.poll();
    a.send(sizes.end - 1);
    exchange(&mut a, &mut b);
}

#[test]
fn a_frame_is_accepted_only_if_the_kernel_takes_it_and_room_wakes_the_sender() {
    for sizes in [0..9, 4096..4097, 0..SMALL_PAYLOAD_LEN + 1] {
        flood(sizes);
    }
}

#[test]
fn that_holds_with_the_send_buffer_that_ethernet_starts_with() {
    with_send_buffers(46_080, || {
        for sizes in [0..9, 4096..4097, 0..SMALL_PAYLOAD_LEN + 1] {
            flood(sizes);
        }
    });
}

#[test]
fn every_size_passes_the_smallest_send_buffer() {
    with_send_buffers(4096, || {
        let (mut a, mut b) = pair();
        for size in [SMALL_PAYLOAD_LEN, SMALL_PAYLOAD_LEN + 1, COPY_MAX, COPY_MAX + 1, 8] {
            both_until(&mut a, &mut b, |a, _| a.try_send(ONLY, 24, size).is_ok());
        }
        exchange(&mut a, &mut b);
    });
}

#[test]
fn a_loan_that_could_be_copied_is_released_once_it_is_written_and_a_larger_one_once_it_is_read() {
    with_send_buffers(46_080, || {
        let (mut a, mut b) = pair();
        a.send(COPY_MAX + 1);
        a.send(COPY_MAX);
        assert_eq!(a.loans, [Token(1), Token(2)]);
        assert_eq!((a.try_send(ONLY, 24, 8), a.carrier.undelivered(ONLY)), (Err(Full), 0));
        a.until(|a| !a.sink.released.is_empty());
        assert_eq!(a.sink.released, [Token(2)]);
        exchange(&mut a, &mut b);
    });
}

#[test]
fn a_peer_that_does_not_read_stops_the_sender_and_reading_wakes_it() {
    let (mut a, mut b) = pair();
    assert!((0..1000).any(|_| a.try_send(ONLY, 24, 50_000).is_err()));
    let count = a.sent.len();
    let reader = std::thread::spawn(move || {
        b.until(|b| b.sink.frames.len() == count);
        b
    });
    a.until(|a| a.only().outbound.has_room() && a.only().state == State::Open);
    let mut b = reader.join().unwrap();
    a.send(50_000);
    exchange(&mut a, &mut b);
}

#[test]
fn a_reclaimed_payload_goes_on_from_its_copy_and_is_released() {
    let (mut a, mut b) = pair();
    a.send(50 << 20);
    a.send(1 << 20);
    let copy = a.sent[1].payload.clone();
    a.carrier.reclaim(ONLY, Token(1), Payload { segments: &[copy[..].into()], len: copy.len() });
    let mut original = std::mem::replace(&mut a.sent[1].payload, copy);
    original.fill(0);
    exchange(&mut a, &mut b);
}

#[test]
fn a_frame_is_acknowledged_at_rest_without_a_poll_and_an_acknowledgement_is_not() {
    let (mut a, mut b) = pair();
    a.send(8);
    b.until(|b| b.sink.frames.len() == 2);
    let start = Instant::now();
    while b.only().inbound.has_untold_frame() {
        assert!(start.elapsed() < PATIENCE);
        b.carrier.flush();
    }
    let written = |a: &Node, b: &Node| [a, b].map(|node| node.only().outbound.written());
    let before = written(&a, &b);
    both_until(&mut a, &mut b, |a, b| a.carrier.chores.due().is_none() && b.carrier.chores.due().is_none());
    assert_eq!((written(&a, &b), a.close(ONLY)), (before, vec![]));
}

#[test]
fn a_sender_that_does_not_poll_leaves_no_acknowledgement_unread() {
    let (mut a, mut b) = pair();
    a.send(8);
    b.until(|b| b.sink.frames.len() == 2 && !b.only().inbound.has_untold_frame());
    std::thread::sleep(Duration::from_millis(20));
    assert!(!socket::events(&a.only().socket).is_empty());
    a.send(8);
    assert!(socket::events(&a.only().socket).is_empty());
    exchange(&mut a, &mut b);
}

/// Each has read so much from the other that epoll no longer watches their connection.
fn favourites() -> (Node, Node) {
    let (mut a, mut b) = pair();
    for _ in 0..100 {
        ping_pong(&mut a, &mut b);
    }
    (a, b)
}

#[test]
fn a_favourite_connection_wakes_a_sleeper_and_reports_room() {
    let (mut a, mut b) = favourites();
    assert!(b.carrier.arm());
    a.send(8);
    assert!(wait_readable(b.carrier.descriptor(), Deadline::after(Some(PATIENCE))));
    a.send(20 << 20);
    exchange(&mut a, &mut b);
}

#[test]
fn a_favourite_connection_does_not_starve_the_others() {
    let (mut a, mut b) = favourites();
    let mut late = Node::new();
    late.dial(b.name());
    late.send(77);
    both_until(&mut a, &mut b, |a, b| {
        let _ = a.try_send(ONLY, 24, 8);
        b.sink.frames.contains(&late.sent[0])
    });
    a.send(8);
    both_until(&mut a, &mut b, |a, b| b.sink.frames.len() == a.sent.len() + 1);
}
