//! Noticing that a peer's host has fallen silent.
//!
//! On a quiet connection the kernel's keepalive does that. With bytes on the way it does not, and
//! `TCP_USER_TIMEOUT` would also give up a peer that merely does not read. So such a session is
//! watched here, for any packet at all: a live host sends its own keepalives.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use fabric_core::{ErrorKind, Fault};
use fabric_engine::transport::PeerId;

use super::TcpTransport;
use crate::socket;

/// How often within the timeout the sessions are looked at.
const LOOKS: u32 = 16;

pub(super) struct Silence {
    pub timeout: Duration,
    /// The sessions whose peer's host may not have all that was written.
    watched: Vec<PeerId>,
    pub look_at: Option<Instant>,
}

impl Silence {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, watched: Vec::new(), look_at: None }
    }

    pub fn forget(&mut self, peer: PeerId) {
        self.watched.retain(|&watched| watched != peer);
    }

    pub fn fault(&self, address: SocketAddr) -> Fault {
        let reason = format!("the host of the peer at {address} has been silent for {} s", self.timeout.as_secs());
        Fault::new(ErrorKind::TimedOut, reason)
            .remedy("check routes, firewalls and FI_TCP_IFACE, or raise FI_RFABRIC_PEER_TIMEOUT")
    }
}

impl TcpTransport {
    /// Something is on its way to `peer`.
    #[inline]
    pub(super) fn expect_word(&mut self, peer: PeerId) {
        let Some(session) = self.peers.get(peer).filter(|session| session.heard_at.is_none()) else { return };
        let now = Instant::now();
        session.heard_at = Some(now);
        self.silence.watched.push(peer);
        let moment = *self.silence.look_at.get_or_insert(now + self.silence.timeout / LOOKS);
        self.schedule_chores(moment);
    }

    #[cold]
    pub(super) fn review_silences(&mut self, now: Instant) {
        let timeout = self.silence.timeout;
        // Two hosts whose processes both stopped reading fall silent too, until one reads again.
        let was_away = self.silence.look_at.is_some_and(|at| now > at + timeout / 8);
        let mut watched = std::mem::take(&mut self.silence.watched);
        watched.retain(|&peer| {
            let mut heard_at = self.listen_to(peer, now);
            let Some(session) = self.peers.get(peer) else { return false };
            session.has_had_grace &= heard_at == session.heard_at;
            if let Some((at, earliest)) = heard_at.as_mut().zip(now.checked_sub(timeout / 2))
                && was_away
                && *at < earliest
                && !std::mem::replace(&mut session.has_had_grace, true)
            {
                *at = earliest;
            }
            session.heard_at = heard_at.filter(|&at| now < at + timeout);
            let is_watched = session.heard_at.is_some();
            if heard_at.is_some() && !is_watched {
                self.give_up_on_silence(peer);
            }
            is_watched
        });
        self.silence.watched.append(&mut watched);
        self.silence.look_at = (!self.silence.watched.is_empty()).then(|| now + timeout / LOOKS);
    }

    /// When the peer's host was last heard, or `None` if it owes nothing.
    fn listen_to(&mut self, peer: PeerId, now: Instant) -> Option<Instant> {
        self.note_delivered(peer);
        let session = self.peers.get(peer)?;
        // With no link to write on it waits to call again, which starts the watch anew.
        let link = &mut self.links[session.writer?];
        if link.is_established && !session.lacks(session.outbound.end()) {
            return None;
        }
        // The others stand in where the kernel does not count packets.
        let pulse = socket::packets_received(&link.socket).wrapping_add((session.delivered ^ link.position) as u32);
        let has_changed = std::mem::replace(&mut link.pulse, pulse) != pulse;
        if has_changed && link.is_established { Some(now) } else { session.heard_at }
    }

    fn give_up_on_silence(&mut self, peer: PeerId) {
        let Some(session) = self.peers.get(peer) else { return };
        let fault = self.silence.fault(session.address);
        if let Some(key) = session.writer.take().filter(|&key| !self.links[key].is_established) {
            self.close_link(key);
        }
        self.doubt(peer, fault);
    }
}
