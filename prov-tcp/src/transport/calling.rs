//! Opening and closing links, and replacing the one that a session writes on.

use std::time::{Duration, Instant};

use fabric_core::log::{self, Level, Subsystem};
use fabric_core::{ErrorKind, Fault};
use fabric_engine::Key;
use fabric_engine::transport::{PeerId, Sink};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use rustix::process::{Resource, getrlimit};

use super::TcpTransport;
use super::poller::LISTENER;
use super::receive::Stop;
use super::session::{Link, LinkKey};
use crate::socket;
use crate::wire::{Role, Violation};

/// How often a peer may take a connection and drop it without a hello. The pauses double from the first.
const MAX_UNANSWERED_CALLS: u32 = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(1);

/// How often a peer that is suspended is called. It calls by itself when it resumes, but a successor would not.
pub(super) const CALL_PERIOD: Duration = Duration::from_secs(1);
/// How long a caller has to say who it is.
pub(super) const HELLO_PATIENCE: Duration = Duration::from_secs(5);

/// How long the listener rests when there is no descriptor to accept with.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const ACCEPTS_PER_TURN: usize = 64;

/// The most callers that may be slow to say who they are, and the part of the descriptors that they may hold.
const MAX_NEWCOMERS: u64 = 1024;
const NEWCOMERS_SHARE: u64 = 4;

impl TcpTransport {
    /// Starts a connection, which the session writes on from now.
    #[expect(clippy::result_large_err, reason = "a connection costs far more than moving its fault")]
    pub(super) fn call(&mut self, peer: PeerId) -> Result<(), Fault> {
        let lineage = self.peers.acquaintance(peer).present(&self.history);
        let Some(session) = self.peers.get(peer) else { return Ok(()) };
        let key = self.links.vacant_key();
        let socket = socket::dial(self.name, session.address, self.silence.timeout)
            .and_then(|socket| self.poller.add(&socket, key, true).map(|()| socket))
            .map_err(|errno| unreachable(session.address, errno))?;
        session.generation = session.generation.saturating_add(1);
        session.unanswered_calls += 1;
        let rank = (session.generation, session.nonce);
        let mut link = Link {
            peer: Some(peer),
            rank,
            era: lineage.era(),
            watches_for_room: true,
            ..Link::new(socket, Some(session.address))
        };
        session.write_on(key, &mut link, Role::Call, lineage, self.key.as_ref());
        session.links.push(self.links.insert(link));
        self.attention.sweep_next();
        self.expect_word(peer);
        Ok(())
    }

    pub(super) fn call_again(&mut self, peer: PeerId) {
        if self.leaving.is_some() {
            return;
        }
        match self.call(peer) {
            Ok(()) => self.push(peer),
            Err(fault) => self.doubt(peer, fault),
        }
    }

    /// Returns whether more callers may be waiting.
    pub(super) fn accept_callers(&mut self, sink: &mut impl Sink) -> bool {
        for _ in 0..ACCEPTS_PER_TURN {
            let key = self.links.vacant_key();
            let accepted = socket::accept(&self.listener, self.name)
                .and_then(|(socket, from)| self.poller.add(&socket, key, false).map(|()| Link::new(socket, from)));
            match accepted {
                Ok(link) => {
                    self.schedule_chores(link.opened + HELLO_PATIENCE);
                    self.newcomers.push(self.links.insert(Link { is_established: true, ..link }));
                    self.take_turn(key, sink);
                    self.thin_out_newcomers(sink);
                }
                Err(Errno::AGAIN) => return false,
                // The caller has gone already.
                Err(Errno::CONNABORTED | Errno::PROTO) => {}
                Err(errno) => {
                    self.rest_listener(errno);
                    return false;
                }
            }
        }
        true
    }

    /// Keeps silent callers from taking the descriptors that peers need. A peer that is dropped so calls again.
    fn thin_out_newcomers(&mut self, sink: &mut impl Sink) {
        let Some(&oldest) = self.newcomers.first() else { return };
        let share = getrlimit(Resource::Nofile).current.map_or(MAX_NEWCOMERS, |limit| limit / NEWCOMERS_SHARE);
        let count = self.newcomers.len() as u64;
        if count > share.clamp(1, MAX_NEWCOMERS) {
            self.take_turn(oldest, sink);
            if self.newcomers.first() == Some(&oldest) {
                self.turn_away(oldest, format_args!("is the oldest of {count} that have sent no hello"));
            }
        }
    }

    /// Callers wait in the kernel's queue meanwhile, and the descriptor stays quiet.
    fn rest_listener(&mut self, errno: Errno) {
        let fault = Fault::system("cannot accept a connection, and will keep trying", errno);
        self.announce(fabric_core::Error::from(fault));
        self.poller.remove(&self.listener);
        let until = Instant::now() + ACCEPT_PAUSE;
        self.listen_again_at = Some(until);
        self.schedule_chores(until);
    }

    pub(super) fn wake_listener(&mut self) {
        self.listen_again_at = None;
        if let Err(errno) = self.poller.add(&self.listener, LISTENER, false) {
            self.rest_listener(errno);
        }
    }

    /// A write has failed. What the peer sent before that is still to be read.
    #[cold]
    pub(super) fn stop_writing(&mut self, peer: PeerId, key: LinkKey, errno: Errno) {
        self.note_delivered(peer);
        let link = &self.links[key];
        let _ = shutdown(&link.socket, Shutdown::Both);
        let was_established = link.is_established;
        self.replace_writer(peer, was_established, Some(errno));
    }

    #[cold]
    pub(super) fn stop_reading(&mut self, key: LinkKey, stop: Stop, sink: &mut impl Sink) {
        let (peer, was_established) = (self.links[key].peer, self.links[key].is_established);
        let session = peer.and_then(|peer| Some((peer, self.peers.get(peer)?)));
        let Some((peer, session)) = session else { return self.close_link(key) };
        let (address, was_writer) = (session.address, session.writer == Some(key));
        match stop {
            Stop::Violation(violation) => {
                let fault = match violation {
                    Violation::Key => Key::mismatch(address),
                    _ => Fault::new(ErrorKind::Protocol, format!("the peer at {address} {violation}")),
                };
                self.announce(&fault.reason);
                self.fail(peer, fault, sink);
            }
            Stop::Closed(Some(Errno::FAULT)) => {
                self.fail(peer, Fault::system(format!("cannot store what {address} sent"), Errno::FAULT), sink);
            }
            Stop::Closed(errno) => {
                self.note_delivered(peer);
                self.close_link(key);
                if was_writer {
                    // Only a connection that was taken can be reset or ended.
                    let was_taken = was_established || matches!(errno, None | Some(Errno::CONNRESET | Errno::PIPE));
                    self.replace_writer(peer, was_taken, errno);
                }
            }
        }
    }

    /// Calling is also how a peer's death is told from a broken connection.
    pub(super) fn replace_writer(&mut self, peer: PeerId, was_established: bool, errno: Option<Errno>) {
        self.unblock(peer);
        let Some(session) = self.peers.get(peer) else { return };
        session.writer = None;
        let (address, calls, errno) = (session.address, session.unanswered_calls, errno.unwrap_or(Errno::CONNRESET));
        if errno == Errno::FAULT {
            return self.condemn(peer, Fault::system(format!("cannot read a buffer that is sent to {address}"), errno));
        }
        if errno == Errno::TIMEDOUT || was_established && matches!(errno, Errno::HOSTUNREACH | Errno::NETUNREACH) {
            // The kernel's own limits on calling and on repeating may be shorter than ours.
            if session.heard_at.is_some_and(|at| at.elapsed() < self.silence.timeout) {
                session.unanswered_calls = 0;
                return self.call_again(peer);
            }
            return self.doubt(peer, self.silence.fault(address));
        }
        if !was_established && !matches!(errno, Errno::CONNRESET | Errno::PIPE) {
            return self.doubt(peer, unreachable(address, errno));
        }
        if session.is_absent() {
            return self.call_later(peer, CALL_PERIOD);
        }
        if calls >= MAX_UNANSWERED_CALLS {
            let reason = format!("the peer at {address} dropped {calls} connections without a word");
            return self
                .doubt(peer, Fault::system(reason, errno).remedy("check that an rfabric endpoint listens there"));
        }
        let message = format_args!("lost the connection to {address} ({errno}), and will call again");
        log::write(crate::NAME, Level::Info, Subsystem::EndpointControl, message);
        if calls <= 1 {
            return self.call_again(peer);
        }
        self.call_later(peer, FIRST_PAUSE * (1 << (calls - 2)));
    }

    pub(super) fn call_later(&mut self, peer: PeerId, pause: Duration) {
        let moment = Instant::now() + pause;
        if self.peers.get(peer).is_some_and(|session| session.call_again_at.replace(moment).is_none()) {
            self.calling_later.push(peer);
        }
        self.schedule_chores(moment);
    }

    pub(super) fn close_link(&mut self, key: LinkKey) {
        let link = self.links.remove(key);
        self.poller.remove(&link.socket);
        // The peer must see the end even if a forked child holds the socket.
        let _ = shutdown(&link.socket, Shutdown::Both);
        self.attention.forget(key);
        match link.peer.map(|peer| self.peers.get(peer)) {
            None => self.newcomers.retain(|&newcomer| newcomer != key),
            Some(None) => {}
            Some(Some(session)) => {
                session.links.retain(|&mut other| other != key);
                session.writer = session.writer.filter(|&writer| writer != key);
            }
        }
    }
}

pub(super) fn unreachable(address: std::net::SocketAddr, errno: Errno) -> Fault {
    let fault = Fault::system(format!("cannot connect to the peer at {address}"), errno);
    match errno {
        Errno::CONNREFUSED => fault.remedy("check that the peer has started and has not exited"),
        Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH => {
            fault.remedy("check routes and firewalls, or set FI_TCP_IFACE to an interface that both hosts share")
        }
        _ => fault,
    }
}
