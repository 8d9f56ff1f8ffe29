//! Leaving for a checkpoint and coming back, and waiting for a peer that does.
//!
//! To a session a suspension is a connection that is replaced late. Each peer's host is told on a
//! connection of its own, which needs nothing of the peer. The listener stays, but drops every packet:
//! so a stranger's call waits, and no connection arises that a checkpointer would refuse.

use std::time::Instant;

use fabric_core::sync::Unshared;
use fabric_core::{Fault, Result};
use fabric_engine::Transport;
use fabric_engine::checkpoint::{Absence, Condition, Departure};
use fabric_engine::transport::{PeerId, Sink};
use rustix::io::Errno;
use rustix::net::{Shutdown, connect_unspec, shutdown, sockopt};

use super::TcpTransport;
use super::calling::CALL_PERIOD;
use super::receive::Turn;
use super::session::{Belief, LinkKey};
use crate::socket;
use crate::wire::Role;

/// How many peers are told at once.
const MAX_NOTICES: usize = 64;

#[derive(Default)]
pub(super) struct Leaving {
    notices: Vec<Notice>,
    /// Whether the listener is deaf.
    is_sealed: bool,
}

/// A connection that carries a pause.
struct Notice {
    peer: PeerId,
    socket: Unshared,
    unwritten: Vec<u8>,
}

impl Notice {
    /// Returns whether the peer's host has it all, or has no such listener.
    fn advance(&mut self) -> bool {
        if !self.unwritten.is_empty() {
            match socket::write(&self.socket, &self.unwritten) {
                Ok(len) => drop(self.unwritten.drain(..len)),
                Err(errno) => return !matches!(errno, Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM),
            }
        }
        let has_failed = sockopt::socket_error(&self.socket) != Ok(Ok(()));
        has_failed || self.unwritten.is_empty() && socket::undelivered(&self.socket) == Ok(0)
    }
}

impl Drop for Notice {
    fn drop(&mut self) {
        let _ = shutdown(&self.socket, Shutdown::Both);
    }
}

impl TcpTransport {
    pub(super) fn step_back(&mut self, sink: &mut impl Sink) -> Result<Departure> {
        if self.leaving.is_none() {
            self.stop_writing_to_all(sink);
        }
        let mut leaving = self.leaving.replace(Leaving::default()).unwrap_or_default();
        let departure = self.continue_leaving(&mut leaving, sink);
        self.leaving = Some(leaving);
        departure
    }

    fn stop_writing_to_all(&mut self, sink: &mut impl Sink) {
        self.poll(sink);
        for peer in self.peers.ids() {
            self.note_delivered(peer);
            self.unblock(peer);
            let Some(session) = self.peers.get(peer) else { continue };
            session.call_again_at = None;
            if let Some(key) = session.writer.take().filter(|&key| !self.links[key].is_established) {
                self.close_link(key);
            }
        }
    }

    fn continue_leaving(&mut self, leaving: &mut Leaving, sink: &mut impl Sink) -> Result<Departure> {
        self.hear_all_callers(sink);
        self.report_news(sink);
        if let Some(peer) = self.give_notice(&mut leaving.notices)? {
            return Ok(Departure::Awaits(peer));
        }
        // A handshake may finish while the listener goes deaf, so the first round is never the last.
        let is_finished = leaving.is_sealed && self.links.is_empty() && self.listen_again_at.is_none();
        let deafen = |socket| -> Result<()> {
            Ok(socket::deafen(socket).map_err(|errno| Fault::system("cannot filter a socket", errno))?)
        };
        if !is_finished {
            deafen(&self.listener)?;
            leaving.is_sealed = true;
            // A peer that closes takes what this host has acknowledged for delivered, so all that is read.
            let deafened: Vec<_> = self.links.iter().map(|(key, link)| deafen(&link.socket).map(|()| key)).collect();
            deafened.iter().flatten().for_each(|&key| self.reset(key, sink));
            if self.listen_again_at.is_some() {
                self.wake_listener();
            }
            deafened.into_iter().try_for_each(|outcome| outcome.map(drop))?;
        }
        Ok(if is_finished { Departure::Done } else { Departure::Unfinished })
    }

    fn reset(&mut self, key: LinkKey, sink: &mut impl Sink) {
        while self.take_turn(key, sink) != Turn::Nothing {}
        if let Some(link) = self.links.get(key) {
            let _ = connect_unspec(&link.socket);
            self.close_link(key);
        }
    }

    /// Tells the peers that need to know. Returns one that does not yet.
    fn give_notice(&mut self, notices: &mut Vec<Notice>) -> Result<Option<PeerId>> {
        // One that is suspended itself cannot be told, and will allow for that when it resumes.
        let untold = self.peers.iter().filter(|(_, session)| session.belief == Belief::Present && !session.is_absent());
        let untold: Vec<_> = untold.map(|(peer, _)| peer).collect();
        notices.retain(|notice| untold.contains(&notice.peer));
        for &peer in &untold {
            let lineage = self.peers.acquaintance(peer).present(&self.history);
            let is_due = notices.len() < MAX_NOTICES && notices.iter().all(|notice| notice.peer != peer);
            let Some(session) = self.peers.get(peer).filter(|_| is_due) else { continue };
            let unwritten = session.hello(Role::Pause, session.generation, lineage).encode(self.key.as_ref());
            match socket::dial(self.name, session.address, self.silence.timeout) {
                Ok(socket) => notices.push(Notice { peer, socket, unwritten }),
                Err(Errno::CONNREFUSED) => session.belief = Belief::Suspended,
                Err(Errno::MFILE | Errno::NFILE) if !notices.is_empty() => break,
                Err(errno) => {
                    return Err(Fault::system(format!("cannot tell the peer at {}", session.address), errno).into());
                }
            }
        }
        for notice in notices.extract_if(.., Notice::advance) {
            self.peers.get(notice.peer).into_iter().for_each(|session| session.belief = Belief::Suspended);
        }
        Ok(untold
            .into_iter()
            .find(|&peer| self.peers.get(peer).is_some_and(|session| session.belief == Belief::Present)))
    }

    pub(super) fn come_back(&mut self) -> Result<()> {
        self.history.advance()?;
        socket::undeafen(&self.listener).map_err(|errno| Fault::system("cannot listen again", errno))?;
        (self.leaving, self.absence_ends) = (None, None);
        for peer in self.peers.ids() {
            let Some(session) = self.peers.get(peer).filter(|session| !session.is_beyond_saving()) else { continue };
            let (before, era) = session.absence.take().map(|absence| *absence).unzip();
            let absence = Absence::after_resuming(before, self.history.limit);
            (session.unanswered_calls, session.is_reached) = (0, false);
            session.heard_at = session.heard_at.map(|_| Instant::now());
            self.note_absence(peer, absence, era.unwrap_or(0));
            self.call_again(peer);
        }
        Ok(())
    }

    /// The peer is being suspended in `era`, and has said so on the link `key`.
    pub(super) fn take_pause(&mut self, key: LinkKey, peer: PeerId, era: u32) {
        self.close_link(key);
        self.note_absence(peer, Absence::announced(self.history.limit), era);
        if self.peers.get(peer).is_some_and(|session| session.writer.is_none() && session.doom.is_none()) {
            self.call_later(peer, CALL_PERIOD);
        }
    }

    fn note_absence(&mut self, peer: PeerId, absence: Absence, era: u32) {
        self.peers.get(peer).into_iter().for_each(|session| session.absence = Some(Box::new((absence, era))));
        if absence.is_announced() {
            // They all last equally long, so none ends before those that began earlier.
            let first = *self.absence_ends.get_or_insert(absence.end());
            self.schedule_chores(first);
        }
    }

    /// Gives up the peers that have been waited for as long as may be.
    pub(super) fn review_absences(&mut self) {
        let absent = self.peers.iter().filter(|(_, session)| session.is_absent());
        let absent: Vec<_> = absent.filter_map(|(peer, it)| Some((peer, it.absence.as_ref()?.0, it.address))).collect();
        let now = Instant::now();
        self.absence_ends = absent.iter().map(|(_, absence, _)| absence.end()).filter(|&end| end > now).min();
        for (peer, absence, address) in absent {
            absence.expiry(address).into_iter().for_each(|fault| self.condemn(peer, fault));
        }
    }

    pub(super) fn state_condition(&self, condition: &mut Condition) {
        let notices = self.leaving.as_ref().map_or(0, |leaving| leaving.notices.len());
        condition.holds(self.links.len() + notices, "TCP connection");
        condition.absent.extend(self.peers.iter().filter(|(_, session)| session.is_absent()).map(|(peer, _)| peer));
    }
}
