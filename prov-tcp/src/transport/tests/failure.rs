use super::*;

#[test]
fn a_peer_that_starts_late_is_refused_by_name_and_then_reached() {
    let (mut a, address) = (Node::new(), Node::new().name());
    a.send(address, 1 << 20);
    let refusal = (ErrorKind::ConnectionRefused, format!("cannot connect to the peer at {address}"));
    assert_eq!(a.failure(), refusal);
    assert!(a.sink.connected.is_empty() && a.sink.released.is_empty() && a.transport.links.is_empty());
    assert!(a.is_quiet());
    a.sent.clear();
    connected(a, Node::at(address));
}

#[test]
fn a_peer_that_dies_fails_after_its_last_frame() {
    let (mut a, mut b) = connected(Node::new(), Node::new());
    b.send(a.name(), 5000);
    let Node { transport, sent, .. } = b;
    drop(transport);
    a.until(|a| !a.sink.failures.is_empty());
    assert_eq!((a.sink.failures[0].1.kind, a.sink.failures[0].2), (ErrorKind::ConnectionRefused, 2));
    assert_eq!(a.sink.frames, sent);
    assert!(a.transport.links.is_empty() && a.is_quiet());
}

#[test]
fn a_restarted_peer_gets_nothing_of_the_old_session_and_is_reached_again() {
    let (mut a, b) = connected(Node::new(), Node::new());
    let address = b.name();
    drop(b);
    let mut b = Node::at(address);
    a.send(address, 8);
    both_until(&mut a, &mut b, |a, _| !a.sink.failures.is_empty());
    let (kind, reason) = a.failure();
    assert!(kind == ErrorKind::ConnectionReset && reason.contains(&format!("{address} has restarted")), "{reason}");
    a.sent.clear();
    a.sink.frames.clear();
    connected(a, b);
}

#[test]
fn a_restarted_peer_that_calls_first_follows_the_failure_of_its_predecessor() {
    let (mut a, mut b) = connected(Node::new(), Node::new());
    b.send(a.name(), 100);
    let address = b.name();
    drop(b);
    let mut b = Node::at(address);
    b.send(a.name(), 200);
    both_until(&mut a, &mut b, |a, _| a.sink.frames.len() == 3);
    assert_eq!(a.sink.frames.iter().map(|frame| frame.payload.len()).collect::<Vec<_>>(), [8, 100, 200]);
    assert_eq!(a.sink.failures.iter().map(|failure| failure.2).collect::<Vec<_>>(), [2]);
}

#[test]
fn closing_right_after_the_first_send_loses_nothing() {
    let (mut a, mut b) = (Node::new(), Node::new());
    a.send(b.name(), 3000);
    let (address, sent) = (a.name(), a.close());
    assert_eq!(b.failure(), (ErrorKind::NotConnected, format!("the peer at {address} has closed its endpoint")));
    assert_eq!(b.sink.frames, sent);
}

#[test]
fn closing_with_a_backlog_and_unread_input_loses_nothing() {
    let (mut a, mut b) = connected(Node::new(), Node::new());
    (0..30).for_each(|_| a.send(b.name(), 100_000));
    a.send(b.name(), 12 << 20);
    b.send(a.name(), 30 << 20);
    let closer = std::thread::spawn(|| a.close());
    b.failure();
    assert_eq!(b.sink.frames, closer.join().unwrap());
}

#[test]
fn a_peer_that_closes_during_simultaneous_calls_is_heard_exactly_once() {
    for round in 0..20 {
        let (mut a, mut b) = (Node::new(), Node::new());
        a.send(b.name(), 10);
        b.send(a.name(), 20);
        if round % 2 == 0 {
            a.until(|a| a.sink.frames.len() == 1);
        }
        a.send(b.name(), 30);
        let sent = a.close();
        b.failure();
        b.until(|b| b.transport.links.is_empty());
        b.transport.accept_callers(&mut b.sink);
        assert_eq!(b.sink.frames, sent);
    }
}

#[test]
fn two_that_close_with_backlogs_do_not_wait_for_each_other() {
    let (mut a, mut b) = connected(Node::new(), Node::new());
    a.send(b.name(), 30 << 20);
    b.send(a.name(), 30 << 20);
    let deadline = Deadline::after(Some(PATIENCE));
    std::thread::scope(|scope| {
        for node in [&mut a, &mut b] {
            scope.spawn(move || node.transport.drain(deadline));
        }
    });
    assert!(!deadline.has_passed());
}

#[test]
fn a_peer_that_is_given_up_fails_and_can_start_afresh() {
    let (mut a, mut b) = connected(Node::new(), Node::new());
    a.transport.disconnect(PeerId(0));
    both_until(&mut a, &mut b, |_, b| !b.sink.failures.is_empty());
    assert_eq!(b.failure().0, ErrorKind::ConnectionReset);
    connected(b, a);
}

#[test]
fn a_loan_that_cannot_be_read_fails_the_peer() {
    let (mut a, _b) = connected(Node::new(), Node::new());
    let unmapped = [IoVec { base: std::ptr::without_provenance_mut(4096), len: 4096 }];
    // SAFETY: only the kernel follows the pointer, and it checks.
    unsafe { a.transport.lend(PeerId(0), &[], Payload { segments: &unmapped, len: 4096 }, Token(9)) }.unwrap();
    assert_eq!(a.failure().0, ErrorKind::BadAddress);
}

#[test]
fn running_out_of_descriptors_is_reported_to_a_sender_and_survived_by_a_listener() {
    test_support::run_isolated(20, || {
        let (mut a, mut b) = (Node::new(), Node::new());
        a.send(b.name(), 8);
        // SAFETY: the limit is a whole structure, and this process runs no other test.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: 64, rlim_max: 64 }) }, 0);
        let hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        let error = b.transport.introduce(PeerId(7), &a.transport.address()).unwrap_err();
        assert!(error.kind() == ErrorKind::TooManyFiles && error.to_string().contains("ulimit -n"), "{error}");
        b.until(|b| b.transport.listen_again_at.is_some());
        drop(hoard);
        b.until(|b| b.sink.frames.len() == 1);
    });
}

#[test]
fn sockets_that_a_child_still_holds_neither_hide_a_death_nor_keep_the_descriptor_busy() {
    let (mut a, b) = connected(Node::new(), Node::new());
    let links = a.transport.links.iter().chain(&b.transport.links).map(|(_, link)| &link.socket);
    let _inherited: Vec<_> = links.chain([&b.transport.listener]).map(|socket| socket.try_clone().unwrap()).collect();
    drop(b);
    assert_eq!(a.failure().0, ErrorKind::ConnectionRefused);
    assert!(a.is_quiet());
}

/// The receiver's first answer would make the host of a sender that has gone drop what it still held.
#[test]
fn all_that_was_copied_reaches_a_receiver_that_starts_to_poll_after_the_sender_has_gone() {
    let (mut a, mut b) = (Node::new(), Node::new());
    while a.try_send(b.name(), 24, 3000).is_ok() {}
    let sent = a.close();
    b.failure();
    assert!(sent.len() > 1000 && b.sink.frames == sent);
}

#[test]
fn a_number_is_given_back_once_its_peer_has_failed() {
    let (mut a, b) = connected(Node::new(), Node::new());
    assert!(!a.transport.release(PeerId(0)));
    drop(b);
    a.failure();
    assert!(a.transport.release(PeerId(0)));
    (a.sink, a.sent) = Default::default();
    connected(Node::new(), a);
}
