//! Leaving for a checkpoint and coming back, and waiting for a peer that does.
//!
//! To a session a suspension is a connection that is replaced late. A pause tells the peer to be patient.

use std::time::{Duration, Instant};

use crate::host::nonce;
use fabric_core::{Address, ErrorKind, Fault};

use super::handshake::{Purpose, Stage};
use super::hello::{Hello, Kind, Seal};
use super::outage::Outage;
use super::session::Reach;
use super::{Action, Connection, PeerId, Sessions};
use crate::carrier::Cause;

/// How long a process that has resumed waits for a peer whose address nobody has.
const GRACE: Duration = Duration::from_secs(30);
/// How long a pause may wait behind a session's frames before it also goes by a connection of its own.
const IN_BAND_PATIENCE: Duration = Duration::from_millis(20);

/// How long a suspension waits for the handshakes that are under way.
const SETTLING: Duration = Duration::from_millis(100);

/// What the peer thinks of this side.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Belief {
    /// It has had no resume.
    None,
    Present,
    /// A pause is on its way, and another follows at this time.
    Pausing(Option<Instant>),
    Suspended,
}

/// A peer that is, or may be, suspended.
#[derive(Clone, Copy)]
pub(super) struct Absence {
    since: Instant,
    limit: Duration,
    /// It has said so. Otherwise this side has resumed, and could not have heard it.
    pub(super) is_announced: bool,
    /// Nobody has its address: it was dumped, or killed.
    has_vanished: bool,
}

impl Absence {
    pub(super) fn end(&self) -> Instant {
        self.since + self.limit
    }

    /// Whether to call again, after a call that failed for this cause.
    pub(super) fn excuses(&mut self, cause: Cause, now: Instant) -> bool {
        self.has_vanished = cause == Cause::Refused;
        cause != Cause::Fatal && (self.is_announced || !self.has_vanished || now < self.since + GRACE)
    }

    /// Why the peer is given up at the end, if it is.
    pub(super) fn expiry(&self, address: &Address, limit: Duration) -> Option<Fault> {
        self.is_announced.then(|| {
            let reason = format!("the peer at {address} has been suspended for more than {} s", limit.as_secs());
            Fault::new(ErrorKind::TimedOut, reason).remedy("resume it sooner, or raise FI_RFABRIC_SUSPEND_LIMIT")
        })
    }
}

impl Sessions {
    /// Takes a step towards having no connection. Gives what it waits for, with the peer if that is one.
    pub(crate) fn leave(&mut self, now: Instant) -> Option<Option<PeerId>> {
        let mut with_rails = Vec::from_iter(self.rails.keys().copied());
        with_rails.sort();
        for peer in with_rails {
            self.stop_joining(peer);
        }
        // A peer that has been met can be told of the suspension, and can say goodbye.
        if !self.is_leaving && !self.handshakes.is_empty() && now < *self.settles_by.get_or_insert(now + SETTLING) {
            return Some(None);
        }
        let is_first_step = !std::mem::replace(&mut self.is_leaving, true);
        let mut connections: Vec<_> = self.handshakes.keys().copied().collect();
        connections.sort();
        for connection in connections {
            match (self.handshakes[&connection].stage, self.handshakes[&connection].purpose) {
                (Stage::Accepted | Stage::Answered, _) => self.reject(connection, Kind::Suspended, now),
                (Stage::Dialling | Stage::Open, Purpose::Session | Purpose::Knock) => {
                    _ = self.drop_handshake(connection)
                }
                _ => {}
            }
        }
        let mut awaited = None;
        for peer in self.directory.ids() {
            // The pause of a suspension that was called off may have been lost with its connection.
            if is_first_step && self.is_misled(peer) && self.session(peer, Reach::None).reach != Reach::None {
                self.session(peer, Reach::None).belief = Belief::Pausing(Some(now));
            }
            self.give_notice(peer, now);
            let session = self.directory[peer].session.as_ref();
            if session.is_some_and(|it| it.connection.is_some() || matches!(it.belief, Belief::Pausing(_))) {
                awaited = Some(peer);
            }
        }
        (awaited.is_some() || !self.handshakes.is_empty()).then_some(awaited)
    }

    /// Carries on after any number of steps of a suspension.
    pub(crate) fn come_back(&mut self, now: Instant) {
        self.settles_by = None;
        if !std::mem::take(&mut self.is_leaving) {
            return self.directory.ids().into_iter().for_each(|peer| self.review_rails(peer, now));
        }
        self.history.advance(nonce());
        // What a suspension that was called off has left may still carry words of the last era.
        let mut connections: Vec<_> =
            self.handshakes.iter().filter(|(_, it)| it.peer.is_some()).map(|(it, _)| *it).collect();
        connections.sort();
        for connection in connections {
            // The peer may have agreed to a proposal, and sent what it counts as delivered.
            if self.handshakes[&connection].greeting.is_some() {
                self.shut_down(connection);
            } else {
                self.drop_handshake(connection);
            }
        }
        for peer in self.directory.ids() {
            let Some(session) = &mut self.directory[peer].session else { continue };
            if session.belief == Belief::Present && session.connection.is_some() {
                self.review_rails(peer, now);
                continue;
            }
            if matches!(session.belief, Belief::Pausing(_)) {
                session.belief = Belief::Suspended;
            }
            let is_callable = session.reach != Reach::None && session.belief != Belief::None;
            let call = self.outages.get_mut(&peer).and_then(|outage| outage.call.take());
            let former = self.end_outage(peer).and_then(|outage| outage.absence);
            let is_announced = former.is_some_and(|absence| absence.is_announced);
            let limit = if is_announced || is_callable {
                self.config.suspend_limit
            } else {
                GRACE.max(self.config.peer_timeout)
            };
            let absence = Some(Absence { since: now, limit, is_announced, has_vanished: false });
            let outage = self.outages.entry(peer).insert(Outage::new(now)).into_mut();
            (outage.absence, outage.call) = (absence, call);
            match self.connection_of(peer) {
                Some(connection) => {
                    // A peer that may have accesses under way ends the connection itself, once it hears the pause.
                    let is_left_to_peer = self.config.routes[connection.route()].has_accesses;
                    let action = if is_left_to_peer { Action::Mute } else { Action::Drain };
                    self.actions.push_back(action(peer, connection));
                    self.review(peer, now);
                }
                None => self.want(peer, now),
            }
        }
    }

    /// The other host has all that was sent on `connection`.
    pub(crate) fn delivered(&mut self, connection: Connection) {
        let Some(handshake) = self.handshakes.get(&connection) else {
            let peer = self.peer_on(connection);
            return if peer != PeerId::NOBODY {
                self.note_told(peer)
            };
        };
        if let Some(peer) = handshake.peer {
            self.note_told(peer);
        }
        self.shut_down(connection);
    }

    /// Whether the peer has said that it is suspended.
    pub(crate) fn is_suspended(&self, peer: PeerId) -> bool {
        self.absence(peer).is_some_and(|absence| absence.is_announced)
    }

    /// Whether the peer may be suspended, and something still holds its address.
    pub(crate) fn may_resume(&self, peer: PeerId) -> bool {
        let is_callable = self.directory[peer].session.as_ref().is_some_and(|session| session.reach != Reach::None);
        is_callable && self.absence(peer).is_some_and(|absence| !absence.has_vanished)
    }

    /// Whether the peer takes this side for suspended, and would wait for it in vain.
    pub(crate) fn is_misled(&self, peer: PeerId) -> bool {
        self.directory[peer].session.as_ref().is_some_and(|it| it.belief == Belief::Suspended)
            && !self.is_suspended(peer)
    }

    /// Whether a peer that cannot be called is expected to call, after a suspension of either side or on another rail.
    pub(crate) fn expects_callers(&self) -> bool {
        let is_caller = |peer: PeerId| self.own_name(peer).is_none();
        self.outages.iter().any(|(&peer, outage)| outage.absence.is_some() && is_caller(peer))
            || self.rails.values().any(|rails| rails.awaits_calls())
    }

    fn absence(&self, peer: PeerId) -> Option<&Absence> {
        self.outages.get(&peer)?.absence.as_ref()
    }

    fn give_notice(&mut self, peer: PeerId, now: Instant) {
        let Some(session) = &self.directory[peer].session else { return };
        let (route, connection) =
            (session.route.into(), session.connection.or(self.outages.get(&peer).and_then(|it| it.call)));
        let belief = match (session.belief, connection) {
            // One that is suspended itself cannot be told, and allows for that when it resumes.
            (Belief::Present, None) if self.is_suspended(peer) => Belief::Suspended,
            (Belief::Present, None) if self.dial(peer, route, Purpose::Pause) => Belief::Pausing(None),
            (Belief::Present, None) => Belief::Suspended,
            (Belief::Present, Some(connection)) => {
                let pause = self.introduce(Kind::Pause, peer, Seal::default());
                self.actions.extend([Action::Send(connection, pause, None), Action::AwaitDelivery(connection)]);
                Belief::Pausing(Some(now + IN_BAND_PATIENCE))
            }
            (Belief::Pausing(Some(at)), _) if at <= now => {
                self.dial(peer, route, Purpose::Pause);
                Belief::Pausing(None)
            }

            (belief, _) => belief,
        };
        self.session(peer, Reach::None).belief = belief;
    }

    /// The session's connection is ending, and may take with it a pause that has not been delivered.
    pub(super) fn note_pause_cut_off(&mut self, peer: PeerId, now: Instant) {
        let Some(session) = self.directory[peer].session.as_mut() else { return };
        // A peer that may have accesses under way ends the connection once it has heard.
        let is_answer =
            session.connection.is_some_and(|connection| self.config.routes[connection.route()].has_accesses);
        session.belief = match session.belief {
            Belief::Pausing(Some(_)) if !is_answer && session.reach != Reach::None => Belief::Pausing(Some(now)),
            Belief::Pausing(_) => Belief::Suspended,
            belief => belief,
        };
    }

    /// The peer knows of the suspension, or there is no telling it.
    pub(super) fn note_told(&mut self, peer: PeerId) {
        let Some(session) = self.directory[peer].session.as_mut() else { return };
        if !matches!(session.belief, Belief::Pausing(_)) {
            return;
        }
        match session.connection {
            // A peer that may have accesses under way ends the connection itself.
            Some(connection) if self.config.routes[connection.route()].has_accesses => return,
            Some(connection) => self.actions.push_back(Action::Shutdown(connection)),
            None => {}
        }
        session.belief = Belief::Suspended;
        if let Some(call) = self.outages.get(&peer).and_then(|outage| outage.call) {
            self.shut_down(call);
        }
    }

    pub(super) fn take_pause(&mut self, peer: PeerId, pause: &Hello, now: Instant) {
        let (entry, said) = (&mut self.directory[peer], (pause.fields.lineage.era(), pause.fields.serial.get()));
        let is_ours =
            entry.session.as_ref().is_some_and(|session| [0, pause.fields.stream.get()].contains(&session.theirs));
        // A pause may be heard after the resume that ended it.
        if is_ours && said > entry.past.heard {
            entry.past.heard = said;
            self.note_absence(peer, now);
            self.actions.extend(self.connection_of(peer).map(|connection| Action::Drain(peer, connection)));
            self.review(peer, now);
        }
    }

    /// The peer has said that it is suspended.
    pub(super) fn note_absence(&mut self, peer: PeerId, now: Instant) {
        let outage = self.outages.entry(peer).or_insert_with(|| Outage::new(now));
        let since = outage.absence.filter(|absence| absence.is_announced).map_or(now, |absence| absence.since);
        outage.absence =
            Some(Absence { since, limit: self.config.suspend_limit, is_announced: true, has_vanished: false });
        self.note_life(peer, now);
    }
}
