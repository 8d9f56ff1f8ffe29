use super::*;

#[test]
fn a_peer_that_starts_late_is_refused_by_name_and_then_reached() {
    let (mut a, address) = (Node::new(), Node::new().name());
    a.carrier.dial(&address.into(), None).unwrap();
    assert_eq!(a.try_send(ONLY, 24, 1 << 20), Err(Full));
    let reason = format!("cannot connect to the peer at {address}");
    assert_eq!(a.end(), (Cause::Refused, ErrorKind::ConnectionRefused, reason));
    assert!(a.sink.opened.is_empty() && a.is_quiet() && a.close(ONLY).is_empty());
    connected(a, Node::at(address));
}

#[test]
fn a_connection_to_itself_is_refused() {
    let mut a = Node::new();
    let name = a.carrier.reserve(None).unwrap().unwrap();
    a.carrier.dial(&name, Some(&name)).unwrap();
    assert_eq!(a.end().0, Cause::Refused);
    assert!(a.sink.opened.is_empty());
}

#[test]
fn one_roused_poll_reads_a_dead_peer_to_its_end() {
    let (mut a, mut b) = pair();
    for _ in 0..30 {
        b.send(70_000);
    }
    while b.carrier.undelivered(ONLY) > 0 {
        b.poll();
    }
    drop(b.carrier);
    std::thread::sleep(Duration::from_millis(20));
    a.carrier.rouse();
    a.poll();
    assert_eq!((a.sink.ends[0].1.cause, a.sink.ends[0].2), (Cause::Closed, 31));
    assert_eq!(a.sink.frames, b.sent);
    assert!(a.is_quiet());
}

#[test]
fn a_peer_whose_end_the_kernel_knows_is_not_sent_to() {
    for size in [8, 1 << 20] {
        let (mut a, b) = pair();
        drop(b);
        std::thread::sleep(Duration::from_millis(20));
        assert_eq!(a.try_send(ONLY, 24, size), Err(Full));
        assert_eq!(a.end().0, Cause::Closed);
    }
}

#[test]
fn after_a_reset_at_any_moment_the_salvage_holds_all_that_the_peer_lacks() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut nodes: [Node; 2] = pair().into();
        for _ in 0..random.usize(0..100) {
            let node = &mut nodes[random.usize(0..2)];
            match random.usize(0..20) {
                0 => _ = node.try_send(ONLY, 32, random.usize(0..3_000_000)),
                1..12 => _ = node.try_send(ONLY, random.usize(0..=160), random.usize(0..20_000)),
                _ => node.poll(),
            }
        }
        nodes[random.usize(0..2)].reset();
        for node in &mut nodes {
            assert_eq!(node.end().0, Cause::Closed);
        }
        for side in 0..2 {
            let salvage = nodes[side].close(ONLY);
            let (Node { sent, loans, sink, .. }, received) = (&nodes[side], &nodes[1 - side].sink.frames);
            let first = sent.len() - salvage.len();
            assert!(first <= received.len() && sent.starts_with(received));
            let is_lent = |token: &Token| loans.contains(token) && !sink.released.contains(token);
            let expected = (0..).map(Token).zip(sent).map(|(token, frame)| match is_lent(&token) {
                true => Salvaged::Lent(token),
                false => Salvaged::Copied(frame.clone()),
            });
            assert_eq!(salvage, expected.skip(first).collect::<Vec<_>>());
            assert!(!(0..first as u64).map(Token).any(|token| is_lent(&token)));
        }
    }
}

#[test]
fn a_shutdown_delivers_what_the_host_had_taken_and_lets_nothing_more_count_as_delivered() {
    let (mut a, mut b) = pair();
    a.send(3000);
    both_until(&mut a, &mut Node::new(), |a, _| a.carrier.undelivered(ONLY) == 0);
    // The peer's next frame crosses the news of the shutdown.
    socket::set_deaf(&a.only().socket, true).unwrap();
    b.carrier.shutdown(ONLY);
    a.send(100);
    assert_eq!(b.end().0, Cause::Closed);
    assert_eq!(b.sink.frames, a.sent[..2]);
    socket::set_deaf(&a.only().socket, false).unwrap();
    assert_eq!(a.end().0, Cause::Closed);
    assert!(a.carrier.undelivered(ONLY) >= 100);
    assert_eq!(a.close(ONLY).last(), Some(&Salvaged::Copied(a.sent[2].clone())));
}

#[test]
fn closing_with_a_backlog_and_unread_input_loses_nothing_that_counted_as_delivered() {
    let (mut a, mut b) = pair();
    for _ in 0..30 {
        a.send(100_000);
    }
    b.send(30 << 20);
    let loans = a.loans.len();
    both_until(&mut a, &mut Node::new(), |a, _| a.sink.released.len() == loans && a.carrier.undelivered(ONLY) == 0);
    a.close(ONLY);
    b.end();
    assert_eq!(b.sink.frames, a.sent);
}

/// The receiver's first answer makes the host of a sender that has gone drop what it still held.
#[test]
fn all_that_was_sent_reaches_a_receiver_that_starts_to_poll_after_the_sender_has_gone() {
    let (mut a, mut b) = (Node::new(), Node::new());
    a.dial(b.name());
    both_until(&mut a, &mut Node::new(), |a, _| a.try_send(ONLY, 24, 3000).is_err() && !a.only().outbound.has_room());
    drop(a.carrier);
    b.end();
    assert!(a.sent.len() > 1000 && b.sink.frames == a.sent, "{} of {}", b.sink.frames.len(), a.sent.len());
}

#[test]
fn a_loan_that_cannot_be_read_is_fatal() {
    let (mut a, _b) = pair();
    let unmapped = [IoVec { base: std::ptr::without_provenance_mut(4096), len: 1 << 20 }];
    // SAFETY: only the kernel follows the pointer, and it checks.
    unsafe { a.carrier.lend(ONLY, &[], Payload { segments: &unmapped, len: 1 << 20 }, Token(9)) }.unwrap();
    let (cause, kind, _) = a.end();
    assert_eq!((cause, kind, a.close(ONLY)), (Cause::Fatal, ErrorKind::BadAddress, vec![Salvaged::Lent(Token(9))]));
}

#[test]
fn running_out_of_descriptors_is_reported_to_a_dialler_and_survived_by_a_listener() {
    test_support::run_isolated(20, || {
        let (mut a, mut b) = (Node::new(), Node::new());
        a.dial(b.name());
        a.send(8);
        // SAFETY: the limit is a whole structure, and this process runs no other test.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: 64, rlim_max: 64 }) }, 0);
        let hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        let end = b.carrier.dial(&a.carrier.address(), None).unwrap_err();
        let error = fabric_core::Error::from(end.fault);
        assert!(end.cause == Cause::Shortage && error.to_string().contains("ulimit -n"), "{error}");
        b.poll();
        assert!(b.sink.accepted.is_empty() && b.is_quiet());
        drop(hoard);
        b.until(|b| b.sink.frames.len() == 1);
    });
}

#[test]
fn sockets_that_a_child_still_holds_neither_hide_a_death_nor_keep_the_descriptor_busy() {
    let (mut a, b) = pair();
    let sockets = [&a.only().socket, &b.only().socket, b.carrier.listener.socket.as_ref().unwrap()];
    let (_inherited, address) = (sockets.map(|socket| socket.try_clone().unwrap()), b.name());
    drop(b);
    assert_eq!(a.end().0, Cause::Closed);
    a.close(ONLY);
    a.carrier.dial(&address.into(), None).unwrap();
    assert_eq!(a.end().0, Cause::Refused);
    assert!(a.is_quiet());
}

/// The burst is longer than the first congestion window, so its tail waits for the receiver's kernel.
#[test]
fn a_short_burst_outlasts_its_sender_however_soon_after_a_reply_it_is_sent() {
    for pause in (0..8000).step_by(100).map(Duration::from_micros) {
        let (mut a, mut b) = pair();
        for _ in 0..20 {
            ping_pong(&mut a, &mut b);
        }
        a.send(8);
        let start = Instant::now();
        both_until(&mut Node::new(), &mut b, |_, _| start.elapsed() >= pause);
        for _ in 0..15 {
            a.send(8);
        }
        // As when a process dies, the socket is closed without a shutdown.
        a.carrier.connections.clear();
        b.end();
        assert_eq!(b.sink.frames.len(), a.sent.len(), "after {pause:?}");
    }
}
