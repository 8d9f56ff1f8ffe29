//! What is due at a time rather than on an event. Polls do it, and a sleeper is woken for it.

use std::time::{Duration, Instant};

use fabric_engine::transport::{PeerId, Sink};

use super::TcpTransport;
use super::calling::HELLO_PATIENCE;
use crate::wire::Kind;

/// A session that is quiet for this long gives its memory back.
const TIDY_INTERVAL: Duration = Duration::from_millis(200);

impl TcpTransport {
    pub(super) fn schedule_chores(&mut self, moment: Instant) {
        self.chores_at = Some(self.chores_at.map_or(moment, |planned| planned.min(moment)));
    }

    /// The first moment at which there is something to do.
    pub(super) fn next_chore(&mut self) -> Option<Instant> {
        let patience_ends = self.newcomers.first().map(|&key| self.links[key].opened + HELLO_PATIENCE);
        let calls = self.calling_later.iter().filter_map(|&peer| self.peers.get(peer)?.call_again_at);
        calls
            .chain(
                [patience_ends, self.listen_again_at, self.tidy_at, self.absence_ends, self.silence.look_at]
                    .into_iter()
                    .flatten(),
            )
            .min()
    }

    #[cold]
    pub(super) fn do_chores(&mut self, now: Instant, sink: &mut impl Sink) {
        while let Some(&key) = self.newcomers.first().filter(|&&key| self.links[key].opened + HELLO_PATIENCE <= now) {
            self.take_turn(key, sink);
            if self.newcomers.first() == Some(&key) {
                self.turn_away(key, format_args!("sent no hello in {} s", HELLO_PATIENCE.as_secs()));
            }
        }
        for peer in std::mem::take(&mut self.calling_later) {
            let Some(session) = self.peers.get(peer) else { continue };
            if session.call_again_at.take_if(|at| *at <= now).is_some() {
                self.call_again(peer);
            } else if session.call_again_at.is_some() {
                self.calling_later.push(peer);
            }
        }
        if self.silence.look_at.is_some_and(|at| at <= now) {
            self.review_silences(now);
        }
        if self.absence_ends.is_some_and(|at| at <= now) {
            self.review_absences();
        }
        if self.listen_again_at.is_some_and(|at| at <= now) {
            self.wake_listener();
        }
        if self.tidy_at.is_some_and(|at| at <= now) {
            let mut untidy = std::mem::take(&mut self.untidy);
            untidy.retain(|&peer| !self.tidy(peer));
            self.untidy.append(&mut untidy);
            self.tidy_at = (!self.untidy.is_empty()).then(|| now + TIDY_INTERVAL);
        }
        self.chores_at = self.next_chore();
    }

    #[inline]
    pub(super) fn note_bulk(&mut self, peer: PeerId) {
        let Some(session) = self.peers.get(peer).filter(|session| !session.is_untidy) else { return };
        if session.outbound.is_bulky() || session.inbound.is_bulky() {
            session.is_untidy = true;
            self.untidy.push(peer);
            let moment = *self.tidy_at.get_or_insert_with(|| Instant::now() + TIDY_INTERVAL);
            self.schedule_chores(moment);
        }
    }

    /// Returns `false` if the session is still busy.
    fn tidy(&mut self, peer: PeerId) -> bool {
        let Some(session) = self.peers.get(peer).filter(|session| session.is_untidy) else { return true };
        let traffic = session.outbound.end().wrapping_add(session.inbound.received());
        if std::mem::replace(&mut session.traffic_seen, traffic) != traffic {
            return false;
        }
        session.inbound.tidy();
        if session.inbound.owes_ack() && !session.is_absent() {
            self.send_bare(peer, Kind::Ack);
        }
        if let Some(session) = self.peers.get(peer) {
            session.outbound.tidy(&mut self.pool);
            session.is_untidy = false;
        }
        true
    }
}
