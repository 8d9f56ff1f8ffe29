use test_support::run_isolated_with;

use super::*;
use crate::socket;

const TIMEOUT: Duration = Duration::from_secs(3);

fn with_short_timeout(test: impl FnOnce()) {
    run_isolated_with(60, |command| _ = command.env("FI_RFABRIC_PEER_TIMEOUT", " 3 S"), test);
}

impl Node {
    /// Its host drops every packet for it from now on, and sends none.
    fn fall_silent(&self) {
        socket::deafen(&self.transport.listener).unwrap();
        for (_, link) in &self.transport.links {
            socket::deafen(&link.socket).unwrap();
            rustix::net::sockopt::set_socket_keepalive(&link.socket, false).unwrap();
        }
    }

    /// More than the peer's host takes without a read.
    fn fill_window(&mut self, to: SocketAddr) {
        self.send(to, 100 << 20);
        let start = Instant::now();
        self.until(|_| start.elapsed() > TIMEOUT / 8);
    }
}

/// Each state in which a partition can find a pair is tried at once, by a thread.
#[test]
fn a_silent_host_fails_its_peer_after_the_timeout_whatever_was_under_way() {
    let states: [fn(&mut Node, &mut Node); 4] = [
        |a, b| {
            b.fall_silent();
            a.send(b.name(), 8);
        },
        |a, b| {
            a.send(b.name(), 8);
            exchange(a, b);
            b.fall_silent();
        },
        |a, b| {
            a.send(b.name(), 8);
            exchange(a, b);
            b.fall_silent();
            a.send(b.name(), 8);
        },
        |a, b| {
            a.send(b.name(), 8);
            exchange(a, b);
            a.fill_window(b.name());
            b.fall_silent();
        },
    ];
    with_short_timeout(|| {
        let try_out = |prepare: fn(&mut Node, &mut Node)| {
            let (mut a, mut b, start) = (Node::new(), Node::new(), Instant::now());
            prepare(&mut a, &mut b);
            let reason = format!("the host of the peer at {} has been silent for 3 s", b.name());
            assert_eq!(a.failure(), (ErrorKind::TimedOut, reason));
            assert!(start.elapsed() >= TIMEOUT && a.transport.links.is_empty());
        };
        std::thread::scope(|scope| _ = states.map(|state| scope.spawn(move || try_out(state))));
    });
}

#[test]
fn a_peer_that_does_not_poll_is_not_silent() {
    with_short_timeout(|| {
        let (mut a, mut b, mut idle) = (Node::new(), Node::new(), Node::new());
        a.send(idle.name(), 8);
        a.fill_window(b.name());
        // Long enough for the probes of the full window to come more than the timeout apart.
        let start = Instant::now();
        a.until(|a| start.elapsed() > 4 * TIMEOUT || !a.sink.failures.is_empty());
        assert_eq!(a.sink.failures, []);
        both_until(&mut a, &mut b, |a, _| !a.sink.released.is_empty());
        idle.until(|idle| idle.sink.frames.len() == 1);
    });
}

#[test]
fn a_short_outage_is_survived() {
    with_short_timeout(|| {
        let (mut a, mut b) = connected(Node::new(), Node::new());
        b.transport.links.iter().for_each(|(_, link)| socket::deafen(&link.socket).unwrap());
        a.send(b.name(), 100);
        std::thread::sleep(TIMEOUT / 6);
        a.poll();
        b.transport.links.iter().for_each(|(_, link)| socket::undeafen(&link.socket).unwrap());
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
            let error = TcpNetwork::new(&info).unwrap().open(&info, Alarm::default()).err().unwrap().to_string();
            assert!(error.contains("FI_RFABRIC_PEER_TIMEOUT \"soon\"") && error.contains("from 2 to 86400"), "{error}");
        },
    );
}

#[test]
fn a_program_that_seldom_polls_still_gives_a_silent_host_up() {
    with_short_timeout(|| {
        let (mut a, b) = connected(Node::new(), Node::new());
        b.fall_silent();
        a.send(b.name(), 8);
        for _ in 0..12 {
            std::thread::sleep(TIMEOUT / 4);
            a.poll();
            if let Some((_, fault, _)) = a.sink.failures.first() {
                return assert_eq!(fault.kind, ErrorKind::TimedOut);
            }
        }
        panic!("three timeouts have passed");
    });
}
