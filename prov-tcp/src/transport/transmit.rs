//! Accepting frames, and writing them now, at the end of a burst, or when there is room.

use std::time::{Duration, Instant};

use fabric_core::IoVec;
use fabric_engine::transport::{Full, Payload, PeerId, Token};
use rustix::io::Errno;

use super::TcpTransport;
use super::session::{Belief, LinkKey};
use crate::socket;
use crate::stream::Segments;
use crate::wire::{Kind, Prefix, SPACER};

/// The longest that a frame waits for the rest of its burst, and the most that waits.
const HOLD: Duration = Duration::from_micros(150);
const GATHER_LEN: u64 = 256 << 10;

/// From this size on, a payload is written from the caller's memory before it is copied.
const WRITE_FIRST_LEN: usize = 8 << 10;

/// How soon the background thread tries a blocked socket again. The delay doubles without progress.
pub(super) const FIRST_RETRY: Duration = Duration::from_micros(500);
const LAST_RETRY: Duration = Duration::from_millis(16);

const WRITES_PER_TURN: usize = 16;

impl TcpTransport {
    /// # Safety
    ///
    /// The payload can be read during the call.
    #[inline(always)]
    pub(super) unsafe fn send_copy(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        let session = self.peers.get(peer).filter(|session| session.outbound.has_room()).ok_or(Full)?;
        let ack = session.inbound.tell();
        let prefix = Prefix { kind: Kind::Copied, header_len: header.len(), payload_len: payload.len, ack }.encode();
        let waiting = session.outbound.unwritten();
        // Holding pays only if another frame of this size would fit too.
        let holds =
            session.burst.continues(self.round, Instant::now) && waiting + 2 * (payload.len as u64) < GATHER_LEN;
        let mut written = 0;
        if payload.len >= WRITE_FIRST_LEN
            && !holds
            && waiting == 0
            && let Some(link) = session.writer.map(|key| &self.links[key]).filter(|link| link.greeting.is_empty())
        {
            session.outbound.open_frame(&SPACER, &[], &mut self.pool);
            let mut segments = Segments::from_slice(&[&SPACER, &prefix, header].map(IoVec::from));
            segments.extend_from_slice(payload.segments);
            // SAFETY: the caller vouches for the payload. The write that follows an error fails too.
            written = unsafe { socket::write_from(&link.socket, &segments) }.unwrap_or(0);
        }
        // SAFETY: the caller vouches for the payload.
        unsafe { session.outbound.copy(&prefix, header, payload, &mut self.pool) };
        session.outbound.advance(written);
        if !(session.is_blocked || holds && (session.is_held || self.hold(peer))) {
            self.write_now(peer);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The payload can be read until it is released or reclaimed, or the peer fails.
    pub(super) unsafe fn send_loan(
        &mut self,
        peer: PeerId,
        header: &[u8],
        payload: Payload<'_>,
        token: Token,
    ) -> Result<(), Full> {
        let session = self.peers.get(peer).filter(|session| session.outbound.has_room()).ok_or(Full)?;
        let ack = session.inbound.tell();
        let prefix = Prefix { kind: Kind::Lent, header_len: header.len(), payload_len: payload.len, ack };
        session.outbound.open_frame(&SPACER, &[], &mut self.pool);
        session.outbound.open_frame(&prefix.encode(), header, &mut self.pool);
        // SAFETY: the caller vouches for the payload, and a failure drops the session.
        unsafe { session.outbound.lend(payload, token) };
        if !session.is_blocked {
            self.write_now(peer);
        }
        Ok(())
    }

    /// Sends a frame that is only a prefix, whether or not there is room.
    pub(super) fn send_bare(&mut self, peer: PeerId, kind: Kind) {
        let Some(session) = self.peers.get(peer) else { return };
        let prefix = Prefix { kind, header_len: 0, payload_len: 0, ack: session.inbound.tell() };
        session.outbound.open_frame(&prefix.encode(), &[], &mut self.pool);
        if !session.is_blocked {
            self.write_now(peer);
        }
    }

    /// Nothing is held back unless an alarm stands behind it.
    fn hold(&mut self, peer: PeerId) -> bool {
        let is_covered = self.hold_alarm.is_set() || self.hold_alarm.set(HOLD);
        if let Some(session) = self.peers.get(peer).filter(|_| is_covered) {
            session.is_held = true;
            self.held.push(peer);
        }
        is_covered
    }

    fn write_now(&mut self, peer: PeerId) {
        if self.held == [peer] {
            self.write_held();
        } else {
            self.push(peer);
        }
    }

    #[inline(always)]
    pub(super) fn end_bursts(&mut self) {
        self.round += 1;
        if !self.held.is_empty() {
            self.write_held();
        }
    }

    fn write_held(&mut self) {
        self.hold_alarm.cancel();
        for index in 0..self.held.len() {
            let peer = self.held[index];
            if let Some(session) = self.peers.get(peer) {
                session.is_held = false;
                self.push(peer);
            }
        }
        self.held.clear();
    }

    /// Writes what the session's socket will take, and sees to it that the rest follows.
    pub(super) fn push(&mut self, peer: PeerId) {
        let Some(key) = self.peers.get(peer).and_then(|session| session.writer) else { return };
        match self.write_out(peer, key) {
            Ok(()) => self.unblock(peer),
            Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) => self.block(peer, key),
            Err(errno) => self.stop_writing(peer, key, errno),
        }
        self.note_bulk(peer);
        self.expect_word(peer);
    }

    fn write_out(&mut self, peer: PeerId, key: LinkKey) -> Result<(), Errno> {
        let (Some(session), link) = (self.peers.get(peer), &mut self.links[key]) else { return Ok(()) };
        for _ in 0..WRITES_PER_TURN {
            let mut segments = Segments::new();
            if !link.greeting.is_empty() {
                segments.push(IoVec::from(&link.greeting[..]));
            } else if session.outbound.unwritten() == 0 {
                return Ok(());
            }
            session.outbound.gather(&mut segments);
            // SAFETY: the stream has not changed since it listed its memory, and lenders vouch for theirs.
            let written = unsafe { socket::write_from(&link.socket, &segments) }?;
            let greeted = written.min(link.greeting.len());
            session.outbound.advance(written - greeted);
            if greeted > 0 {
                link.greeting = link.greeting.split_off(greeted);
                (link.is_established, session.is_reached, session.belief) = (true, true, Belief::Present);
                self.news.extend(session.is_awaited.then_some(peer));
            }
            self.retry_delay = FIRST_RETRY;
            if written < segments.iter().map(|segment| segment.len).sum() {
                break;
            }
        }
        Err(Errno::AGAIN)
    }

    fn block(&mut self, peer: PeerId, key: LinkKey) {
        let link = &mut self.links[key];
        if !std::mem::replace(&mut link.watches_for_room, true) {
            self.poller.change(&link.socket, key, true);
            self.watch_all();
            self.attention.sweep_next();
        }
        if self.peers.get(peer).is_some_and(|session| !std::mem::replace(&mut session.is_blocked, true)) {
            self.blocked.push(peer);
            self.retry_delay = FIRST_RETRY;
            // Without an alarm, every flush tries again.
            let _ = self.retry_alarm.set(FIRST_RETRY);
        }
    }

    #[inline]
    pub(super) fn unblock(&mut self, peer: PeerId) {
        if self.peers.get(peer).is_some_and(|session| std::mem::take(&mut session.is_blocked)) {
            self.blocked.retain(|&blocked| blocked != peer);
            if self.blocked.is_empty() {
                self.retry_alarm.cancel();
            }
        }
    }

    /// The socket has room. Only a poll stops watching for that, so that a sleeper learns of what
    /// the background thread did meanwhile.
    pub(super) fn use_room(&mut self, key: LinkKey) {
        let Some(peer) = self.links.get(key).and_then(|link| link.peer) else { return };
        self.push(peer);
        let needs_room = self.peers.get(peer).is_some_and(|session| session.is_blocked && session.writer == Some(key));
        if let Some(link) = self.links.get_mut(key).filter(|_| !needs_room) {
            link.watches_for_room = false;
            self.poller.change(&link.socket, key, false);
        }
    }

    #[cold]
    pub(super) fn retry_blocked(&mut self) {
        self.retry_delay = (self.retry_delay * 2).min(LAST_RETRY);
        // A push removes its own entry at most, and adds at the end.
        for index in (0..self.blocked.len()).rev() {
            self.push(self.blocked[index]);
        }
        self.postpone_retry();
    }

    /// While the application polls, the background thread need not wake.
    pub(super) fn postpone_retry(&mut self) {
        if !self.blocked.is_empty() {
            self.retry_alarm.cancel();
            let _ = self.retry_alarm.set(self.retry_delay);
        }
    }
}
