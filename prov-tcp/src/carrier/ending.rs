//! The end of a connection. All that this host has taken from the peer is delivered first.

use std::os::fd::AsFd;

use fabric_core::{ErrorKind, Fault};
use fabric_engine::carrier::{Cause, End, Sink};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use super::connection::State;
use super::{TcpCarrier, id};
use crate::socket;
use crate::wire::Violation;

impl TcpCarrier {
    pub(super) fn shut_down(&mut self, key: usize) {
        let Some(connection) = self.connections.get(key) else { return };
        let fault =
            Fault::new(ErrorKind::ConnectionReset, format!("the connection to {} was shut down", connection.remote));
        if connection.is_held {
            self.push(key);
        }
        self.stop(key, End::new(Cause::Closed, fault));
    }

    /// Ends both directions, and leaves the rest to polls. Linux answers further data with a reset, and does not
    /// acknowledge it. The socket counts as hung up from now on, which wakes a sleeper and the watcher.
    #[cold]
    pub(super) fn stop(&mut self, key: usize, end: Box<End>) {
        if !matches!(self.connections[key].state, State::Ending | State::Ended) {
            self.set_state(key, State::Ending);
            let connection = &mut self.connections[key];
            connection.end = Some(end);
            let _ = shutdown(&connection.socket, Shutdown::Both);
            self.attention.sweep_next();
        }
    }

    /// Nothing more can be read.
    #[cold]
    pub(super) fn report_end(&mut self, key: usize, end: Box<End>, sink: &mut impl Sink) {
        let connection = &mut self.connections[key];
        connection.report(id(key), self.name, sink);
        // The first cause is the real one, unless the peer's last bytes show that calling again is futile.
        let end = connection.end.take().filter(|_| end.cause != Cause::Fatal).unwrap_or(end);
        self.retire(key);
        sink.ended(id(key), end);
    }

    /// Stops all work for a connection.
    pub(super) fn retire(&mut self, key: usize) {
        let connection = &self.connections[key];
        if connection.state != State::Ended {
            self.poller.remove(&connection.socket);
            self.watcher.forget(connection.socket.as_fd());
            // The peer must see the end even if a child holds the socket.
            if connection.passes_to.is_none() {
                let _ = shutdown(&connection.socket, Shutdown::Both);
            }
            self.attention.forget(key);
            self.set_state(key, State::Ended);
        }
    }

    /// What an error of an open connection means, or with `None` its orderly end.
    #[cold]
    pub(super) fn end_of(&self, key: usize, errno: Option<Errno>) -> Box<End> {
        let connection = &self.connections[key];
        let remote = connection.remote;
        let lost = |cause, errno| End::new(cause, Fault::system(format!("lost the connection to {remote}"), errno));
        match errno {
            None | Some(Errno::CONNRESET | Errno::PIPE) => lost(Cause::Closed, Errno::CONNRESET),
            Some(errno @ Errno::FAULT) => End::new(
                Cause::Fatal,
                Fault::system(format!("cannot use a buffer for a transfer with {remote}"), errno),
            ),
            Some(errno @ (Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::HOSTDOWN)) => {
                // The kernel's own limit on repeating may be shorter than the timeout.
                let (silence, _) = socket::silence(&connection.socket);
                if silence >= self.peer_timeout * 15 / 16 { self.silent(key) } else { lost(Cause::Unreachable, errno) }
            }
            Some(errno) => lost(Cause::Closed, errno),
        }
    }

    pub(super) fn silent(&self, key: usize) -> Box<End> {
        let (remote, seconds) = (self.connections[key].remote, self.peer_timeout.as_secs());
        let reason = format!("the host of the peer at {remote} has been silent for {seconds} s");
        let remedy = "check routes, firewalls and FI_TCP_IFACE, or raise FI_RFABRIC_PEER_TIMEOUT";
        End::new(Cause::Silent, Fault::new(ErrorKind::TimedOut, reason).remedy(remedy))
    }

    #[cold]
    pub(super) fn reject(&mut self, key: usize, violation: Violation, sink: &mut impl Sink) {
        if matches!(violation, Violation::Version(_)) {
            // The preamble tells the peer our version.
            self.push(key);
        }
        let connection = &self.connections[key];
        let reason = if connection.was_accepted {
            format!("dropped a connection from {}, which {violation}", connection.remote)
        } else {
            format!("the peer at {} {violation}", connection.remote)
        };
        self.report_end(key, End::new(Cause::Fatal, Fault::new(ErrorKind::Protocol, reason)), sink);
    }
}
