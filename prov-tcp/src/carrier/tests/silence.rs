use test_support::run_isolated_with;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(3);

fn with_short_timeout(test: impl FnOnce()) {
    run_isolated_with(60, |command| _ = command.env("FI_RFABRIC_PEER_TIMEOUT", " 3 S"), test);
}

impl Node {
    /// Its host drops every packet of its connection from now on, and sends none.
    fn fall_silent(&self) {
        socket::set_deaf(&self.only().socket, true).unwrap();
        rustix::net::sockopt::set_socket_keepalive(&self.only().socket, false).unwrap();
    }

    /// More than the peer's host takes without a read.
    fn fill_window(&mut self) {
        self.send(100 << 20);
        let start = Instant::now();
        self.until(|_| start.elapsed() > TIMEOUT / 8);
    }
}

/// Each state in which a partition can find a pair is tried at once, by a thread.
#[test]
fn a_silent_host_ends_its_connection_after_the_timeout_whatever_was_under_way() {
    let states: [fn(&mut Node, &mut Node); 4] = [
        |_, b| b.fall_silent(),
        |a, b| {
            a.until(|a| a.carrier.chores.due().is_none());
            b.fall_silent();
        },
        |a, b| {
            b.fall_silent();
            a.send(8);
        },
        |a, b| {
            a.fill_window();
            b.fall_silent();
        },
    ];
    with_short_timeout(|| {
        let try_out = |prepare: fn(&mut Node, &mut Node)| {
            let (start, (mut a, mut b)) = (Instant::now(), pair());
            prepare(&mut a, &mut b);
            let (fell_silent, end) = (Instant::now(), a.end());
            let reason = format!("the host of the peer at {} has been silent for 3 s", b.name());
            assert_eq!(end, (Cause::Silent, ErrorKind::TimedOut, reason));
            // The kernel's clock is coarse.
            assert!(start.elapsed() >= TIMEOUT - Duration::from_millis(10) && fell_silent.elapsed() < 2 * TIMEOUT);
        };
        std::thread::scope(|scope| _ = states.map(|state| scope.spawn(move || try_out(state))));
    });
}

#[test]
fn a_peer_that_does_not_poll_is_not_silent_whatever_its_own_timeout() {
    with_short_timeout(|| {
        let (mut a, mut b) = pair();
        let mut idle = Node::new();
        let other = a.dial(idle.name());
        a.try_send(other, 24, 8).unwrap();
        rustix::net::sockopt::set_socket_keepalive(&b.only().socket, false).unwrap();
        // As on a kernel that cannot cap them, the probes of the full window come more than the timeout apart.
        socket::keep_alive(&a.only().socket, Duration::from_secs(1200)).unwrap();
        a.fill_window();
        let start = Instant::now();
        a.until(|a| start.elapsed() > 4 * TIMEOUT || !a.sink.ends.is_empty());
        assert!(a.sink.ends.is_empty(), "{:?}", a.sink.ends);
        both_until(&mut a, &mut b, |a, _| !a.sink.released.is_empty());
        idle.until(|idle| idle.sink.frames.len() == 1);
    });
}

#[test]
fn a_short_outage_is_survived() {
    with_short_timeout(|| {
        let (mut a, mut b) = pair();
        socket::set_deaf(&b.only().socket, true).unwrap();
        a.send(100);
        std::thread::sleep(TIMEOUT / 6);
        a.poll();
        assert!(a.carrier.undelivered(ONLY) >= 100);
        socket::set_deaf(&b.only().socket, false).unwrap();
        exchange(&mut a, &mut b);
    });
}

#[test]
fn a_timeout_that_cannot_be_used_is_refused_by_name() {
    run_isolated_with(
        20,
        |command| _ = command.env("FI_RFABRIC_PEER_TIMEOUT", "soon"),
        || {
            let info = Info { source: Some(SocketAddr::from(([127, 0, 0, 1], 0)).into()), ..Info::default() };
            let error = TcpNetwork::new(&info).unwrap().carrier(&info, Timer::default()).err().unwrap().to_string();
            assert!(error.contains("FI_RFABRIC_PEER_TIMEOUT \"soon\"") && error.contains("from 2 to 86400"), "{error}");
        },
    );
}

#[test]
fn flushes_alone_find_a_silent_host_and_wake_a_sleeper() {
    with_short_timeout(|| {
        let (mut a, b) = pair();
        b.fall_silent();
        a.send(8);
        let start = Instant::now();
        while a.is_quiet() {
            assert!(start.elapsed() < 2 * TIMEOUT);
            std::thread::sleep(TIMEOUT / 4);
            a.carrier.flush();
        }
        assert_eq!(a.end().0, Cause::Silent);
    });
}
