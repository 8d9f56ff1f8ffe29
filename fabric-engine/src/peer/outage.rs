//! A session with no connection: calling again, and telling an outage from a death.
//!
//! Only evidence ends a session: a goodbye, a refusal where the peer would take calls, or another
//! identity in its place. Silence merely *stalls* it: operations fail, and its streams are kept.

use std::time::{Duration, Instant};

use fabric_core::log::{self, Level, Subsystem};
use fabric_core::suspension::job;
use fabric_core::{ErrorKind, Fault};

use super::handshake::{Purpose, Stage};
use super::session::Reach;
use super::suspension::{Absence, Belief};
use super::{Action, Connection, Dial, PeerId, RAIL_PATIENCE, Sessions, Timed};
use crate::carrier::{Cause, End};

/// How long a peer whose connection has closed has to call again, if a call to it proves nothing.
pub(super) const RECALL_GRACE: Duration = Duration::from_millis(500);
/// How long a refusal stands before it is believed. The peer's last words may be on another connection.
const LAST_WORDS: Duration = Duration::from_millis(5);
/// How often a peer may take a connection and drop it without a word. The pauses double from the first.
const MAX_UNANSWERED_CALLS: u32 = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(1);
/// A first call is put off by this much at a time while a caller with that name is in its handshake.
const CROSSING_PAUSE: Duration = Duration::from_millis(50);
/// Calls are this far apart, and in a long outage up to the second.
const CALL_PERIODS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];
/// For how long a probe goes on that gets no answer at all.
const PROBE_LIMIT: Duration = Duration::from_secs(600);
/// The most stalled sessions that are kept. Beyond that the oldest ends.
const MAX_STALLED: usize = 1 << 14;

pub(super) struct Outage {
    since: Instant,
    /// This side's call, and whether one has been asked for that has no connection yet.
    pub(super) call: Option<Connection>,
    pub(super) is_dialling: bool,
    call_at: Option<Instant>,
    calls: u32,
    unanswered: u32,
    pub(super) timeouts: u32,
    /// When the operations that wait fail.
    stall_at: Option<Instant>,
    is_stalled: bool,
    verdict: Option<Verdict>,
    /// Why the peer's connection closed, if that stands for its death until it calls again.
    presumed_death: Option<Box<Fault>>,
    /// What a carrier last said of the way to the peer.
    obstacle: Option<Box<Fault>>,
    /// Nothing waits but the wish to know who has the address.
    is_probe: bool,
    pub(super) absence: Option<Absence>,
    /// Until when a sibling may have the peer call.
    pub(super) expects_call_until: Option<Instant>,
    /// Until when closing waits for calls with a [receipt](super::receipt). A round of calls that fails ends that.
    pub(super) receipt_by: Option<Instant>,
    timer: Option<Instant>,
}

/// What will be concluded unless the peer is heard from.
struct Verdict {
    at: Instant,
    fault: Box<Fault>,
    is_final: bool,
}

impl Outage {
    pub(super) fn new(since: Instant) -> Box<Self> {
        Box::new(Self {
            since,
            call: None,
            is_dialling: false,
            call_at: Some(since),
            calls: 0,
            unanswered: 0,
            timeouts: 0,
            stall_at: None,
            is_stalled: false,
            verdict: None,
            presumed_death: None,
            obstacle: None,
            is_probe: false,
            absence: None,
            expects_call_until: None,
            receipt_by: None,
            timer: None,
        })
    }

    fn back_off(&mut self, now: Instant) {
        let [usual, longest] = CALL_PERIODS;
        let period = if self.absence.is_some() { usual } else { ((now - self.since) / 16).clamp(usual, longest) };
        self.call_at = Some(now + (FIRST_PAUSE * (1 << self.calls.min(16)) / 2).min(period));
        self.calls += 1;
    }
}

impl Sessions {
    /// Something waits to go to `peer`, which has no connection that takes it.
    pub(crate) fn want(&mut self, peer: PeerId, now: Instant) {
        if self.connection_of(peer).is_some() || self.is_merging(peer) {
            return;
        }
        self.session(peer, Reach::Direct);
        let outage = self.outages.entry(peer).or_insert_with(|| Outage::new(now));
        let was_probe = std::mem::take(&mut outage.is_probe);
        if outage.stall_at.is_none() {
            let patience = if outage.presumed_death.is_some() { RECALL_GRACE } else { self.config.peer_timeout };
            (outage.stall_at, outage.call_at, outage.timeouts) = (Some(now + patience), Some(now), 0);
            if outage.is_stalled || was_probe { self.call_afresh(peer, now) } else { self.review(peer, now) }
        }
    }

    /// Replaces a call that has gone unheeded. The path may have healed, or the peer started, since it was made.
    pub(super) fn call_afresh(&mut self, peer: PeerId, now: Instant) {
        let Some(outage) = self.outages.get_mut(&peer) else { return };
        outage.call_at = Some(now);
        if let Some(call) = outage.call.filter(|&call| self.stage_of(call) == Some(Stage::Dialling)) {
            self.drop_handshake(call);
        }
        self.review(peer, now);
    }

    /// Finds out who has the address of `peer`, with which there is no session.
    pub(crate) fn probe(&mut self, peer: PeerId, now: Instant, delay: Duration) {
        if peer != PeerId::SELF && !self.directory.has_session(peer) && !self.is_outdated && !self.is_merging(peer) {
            self.session(peer, Reach::Direct);
            self.outages
                .insert(peer, Box::new(Outage { is_probe: true, call_at: Some(now + delay), ..*Outage::new(now) }));
            self.review(peer, now);
        }
    }

    /// Whether the engine has yet to hear that `peer` is another's address. A new session would split that peer's order.
    fn is_merging(&self, peer: PeerId) -> bool {
        !self.directory.has_session(peer)
            && self.actions.iter().any(|action| matches!(action, Action::Merge(from, _) if *from == peer))
    }

    /// Whether a call to an address has found nobody since this was last asked.
    pub(crate) fn take_failed_probes(&mut self) -> bool {
        std::mem::take(&mut self.has_failed_probes)
    }

    /// Puts a first call off if the peer seems to be calling already. Calls that cross cost twice.
    pub(crate) fn postpone(&mut self, dial: &Dial, now: Instant) -> bool {
        let would_cross = !self.directory.is_met(dial.peer) && self.has_caller_named(&dial.to, dial.worker);
        let Some(outage) = self.outages.get_mut(&dial.peer).filter(|outage| would_cross && outage.is_dialling) else {
            return false;
        };
        (outage.is_dialling, outage.call_at) = (false, Some(now + CROSSING_PAUSE));
        self.review(dial.peer, now);
        true
    }

    /// Has the session go on over a new connection, so that nothing that the old one was given is used any more.
    pub(crate) fn reconnect(&mut self, peer: PeerId, now: Instant) {
        if self.connection_of(peer).is_some() {
            let fault = Fault::new(ErrorKind::ConnectionAborted, "the connection was dropped on this side");
            self.lose_connection(peer, End { cause: Cause::Unreachable, fault }, now);
        }
    }

    /// Whether this side has just resumed, and its first call to a peer that was suspended too is still open. If
    /// that peer has resumed as well, it would take this side's end for a dump.
    pub(crate) fn is_announcing_return(&self, peer: PeerId, now: Instant) -> bool {
        self.directory[peer].session.as_ref().is_some_and(|session| session.belief == Belief::Suspended)
            && self.outages.get(&peer).is_some_and(|outage| outage.calls == 0 && now < outage.since + RECALL_GRACE)
    }

    /// Whether the peer has been out of reach for so long that operations have failed.
    pub(crate) fn is_stalled(&self, peer: PeerId) -> bool {
        self.outages.get(&peer).is_some_and(|outage| outage.is_stalled)
    }

    /// Whether the peer cannot be called, its socket has told of its end, and it has not called since.
    pub(crate) fn is_presumed_dead(&self, peer: PeerId) -> bool {
        self.directory[peer].session.as_ref().is_some_and(|session| session.reach == Reach::None)
            && self.outages.get(&peer).is_some_and(|outage| outage.is_stalled && outage.presumed_death.is_some())
    }

    /// Whether a peer that is out of reach holds a name that a connected caller has given too, and no call can tell
    /// whose it is.
    pub(super) fn is_replaced(&self, peer: PeerId) -> bool {
        let name = self.directory.name(peer);
        let claimant = self.directory.claimant(&name).filter(|&other| self.connection_of(other).is_some());
        let Some((session, claimant)) = self.directory[peer].session.as_ref().zip(claimant) else { return false };
        // A firewall may drop the calls, but one host has one endpoint at a port.
        let host = |peer| self.directory.address(peer).as_socket().map(|socket| socket.ip());
        let is_from_there = session.reach == Reach::Claimed && host(claimant) == host(peer);
        (session.reach == Reach::None || is_from_there) && self.directory.find(&name) == Some(peer)
    }

    pub(super) fn lose_connection(&mut self, peer: PeerId, End { cause, fault }: End, now: Instant) {
        if cause == Cause::Fatal {
            self.actions.extend((fault.kind == ErrorKind::Protocol).then(|| Action::Announce(fault.reason.clone())));
            return self.end(peer, fault, None);
        }
        let message = format_args!("lost the connection to {}: {}", self.directory.address(peer), fault.reason);
        log::write("core", Level::Info, Subsystem::EndpointControl, message);
        self.note_pause_cut_off(peer, now);
        self.close_connection(peer);
        let must_call = matches!(self.session(peer, Reach::None).reach, Reach::Claimed | Reach::None);
        // A call may have to wait out each rail but the last.
        let detours = self.rails(peer).and_then(|rails| rails.hurried_calls()).map_or(0, |calls| calls - 1);
        let outage = self.outages.entry(peer).or_insert_with(|| Outage::new(now));
        outage.stall_at = Some(now + self.config.peer_timeout);
        match cause {
            _ if outage.absence.is_some_and(|it| it.is_announced) => outage.call_at = Some(now + CALL_PERIODS[0]),
            _ if outage.absence.is_some() => outage.call_at = Some(now),
            Cause::Silent => outage.verdict = Some(Verdict { at: now, fault: Box::new(fault), is_final: false }),
            Cause::Closed if must_call => {
                let reason = format!("the peer at {} has died, or cannot call again", self.directory.address(peer));
                let fault = Box::new(Fault::new(ErrorKind::ConnectionReset, reason).cause(fault.reason));
                outage.presumed_death = Some(fault.clone());
                outage.verdict =
                    Some(Verdict { at: now + RECALL_GRACE + RAIL_PATIENCE * detours, fault, is_final: false });
            }
            Cause::Unreachable | Cause::Shortage => outage.obstacle = Some(Box::new(fault)),
            _ => {}
        }
        self.review(peer, now);
    }

    /// The peer has answered.
    pub(super) fn note_life(&mut self, peer: PeerId, now: Instant) {
        if let Some(outage) = self.outages.get_mut(&peer) {
            (outage.verdict, outage.presumed_death, outage.unanswered) = (None, None, 0);
            outage.stall_at = outage.stall_at.map(|_| now + self.config.peer_timeout);
        }
    }

    /// Makes `connection` the peer's call, in place of any other.
    pub(super) fn adopt_call(&mut self, peer: PeerId, connection: Connection) {
        let Some(outage) = self.outages.get_mut(&peer) else { return };
        (outage.is_dialling, outage.call_at) = (false, None);
        if let Some(former) = outage.call.replace(connection) {
            self.drop_handshake(former);
        }
    }

    pub(super) fn end_outage(&mut self, peer: PeerId) -> Option<Box<Outage>> {
        let outage = self.outages.remove(&peer)?;
        self.reschedule(Timed::Outage(peer), outage.timer, None);
        if let Some(call) = outage.call {
            self.drop_handshake(call);
        }
        Some(outage)
    }

    /// A call that this side made on a route has come to nothing.
    pub(super) fn fail_call(
        &mut self,
        peer: PeerId,
        (purpose, route): (Purpose, usize),
        end: End,
        was_answered: bool,
        now: Instant,
    ) {
        match purpose {
            Purpose::Pause => return self.note_told(peer),
            Purpose::Join(id) => return self.fail_join(peer, id, Some(&end), now),
            Purpose::Session | Purpose::Knock => {}
        }
        // A pause that was lost with this call follows by one of its own.
        if self.is_leaving {
            return;
        }

        let (is_met, address) = (self.directory.is_met(peer), self.directory.address(peer).clone());
        let reach = self.directory[peer].session.as_ref().map_or(Reach::None, |session| session.reach);
        let is_committed = self.directory.is_committed(peer);
        let Some(outage) = self.outages.get_mut(&peer).filter(|_| purpose == Purpose::Session) else { return };
        let End { mut cause, mut fault } = end;
        outage.unanswered += u32::from(cause == Cause::Closed && !was_answered);
        if outage.unanswered >= MAX_UNANSWERED_CALLS && cause == Cause::Closed {
            let reason = format!("the peer at {address} dropped {} connections without a word", outage.unanswered);
            fault =
                Fault::new(ErrorKind::ConnectionReset, reason).remedy("check that an rfabric endpoint listens there");
            cause = Cause::Refused;
        }
        let is_excused = outage.absence.as_mut().is_some_and(|absence| absence.excuses(cause, now))
            || cause == Cause::Refused && !outage.is_probe && job::is_pausing();
        let is_definite = cause == Cause::Fatal && fault.kind == ErrorKind::AccessDenied;
        // A peer that is suspended stays with its route.
        let moves_on = !(is_excused && is_met || is_definite || matches!(cause, Cause::Closed | Cause::Suspended));
        let (mut end, is_absent) = (End { cause, fault }, outage.absence.is_some() || job::is_pausing());
        let has_next = match self.rails(peer) {
            // But a rail may have failed meanwhile.
            Some(_) => {
                (moves_on || cause == Cause::Unreachable) && self.pass_to_next_pair(peer, &mut end, is_absent, now)
            }
            None => moves_on && self.is_followed(route),
        };
        if has_next {
            let message = format_args!("a faster route does not reach {address}: {}", end.fault.reason);
            log::write("core", Level::Info, Subsystem::EndpointControl, message);
            self.outages.entry(peer).and_modify(|outage| outage.is_dialling = true);
            self.dial(peer, route + 1, Purpose::Session);
            return;
        }
        self.end_round(peer);
        let has_closed_side = self.rails(peer).is_some_and(|rails| rails.has_closed_side);
        let is_blocked = matches!(end.cause, Cause::Refused | Cause::Unreachable | Cause::Silent);
        let is_recent = self.outages.get(&peer).is_some_and(|it| now < it.since + self.config.peer_timeout);
        let is_called_back = is_blocked && is_recent && (self.ask_for_call(peer) || self.ask_siblings(peer, now));
        let claimant = self.directory.claimant(&self.directory.name(peer)).filter(|&it| !is_committed && it != peer);
        let (End { cause, mut fault }, Some(outage)) = (end, self.outages.get_mut(&peer)) else { return };
        if cause == Cause::Refused && has_closed_side && !is_excused {
            outage.presumed_death.get_or_insert_with(|| Box::new(fault.clone()));
        }
        outage.back_off(now);
        if cause != Cause::Closed {
            outage.receipt_by = outage.receipt_by.map(|_| now);
        }
        let is_probe = outage.is_probe && !is_committed;
        let was_absent = outage.absence.take_if(|_| !is_excused).is_some();
        match (cause, claimant) {
            (Cause::Suspended, _) => self.note_absence(peer, now),
            (Cause::Refused | Cause::Unreachable | Cause::Silent, Some(claimant)) if !is_excused => {
                return self.merge(peer, claimant, Reach::None, now);
            }
            // The end of a session renews the probes, so a probe that ended one would be made for ever.
            (Cause::Fatal, _) if !is_probe => return self.end(peer, fault, None),
            _ if is_excused || is_called_back => {}
            (Cause::Closed, _) => {}
            (Cause::Unreachable | Cause::Silent, _) if is_probe && now < outage.since + PROBE_LIMIT => {}
            _ if is_probe => {
                self.has_failed_probes = true;
                return self.drop_session(peer);
            }
            (Cause::Refused | Cause::Shortage, _) if !is_committed => return self.end(peer, fault, None),
            (Cause::Refused, _) => {
                let grace = if reach == Reach::Direct || outage.unanswered >= MAX_UNANSWERED_CALLS {
                    LAST_WORDS
                } else {
                    RECALL_GRACE
                };
                let at = outage.verdict.as_ref().map_or(now + grace, |verdict| verdict.at.min(now + RECALL_GRACE));
                if address.as_socket().is_none() {
                    fault = Fault::new(ErrorKind::ConnectionReset, format!("the peer at {address} has closed or died"));
                }
                // A peer that has been silent may be behind a firewall, and finds its way back by itself.
                if reach != Reach::Claimed || was_absent || !outage.is_stalled && outage.presumed_death.is_some() {
                    outage.verdict = Some(Verdict { at, fault: Box::new(fault), is_final: true });
                }
            }
            // With no route at all, a first send need not wait out the timeout.
            (Cause::Unreachable | Cause::Silent, _)
                if !is_met && fault.kind != ErrorKind::TimedOut && outage.stall_at.is_some() =>
            {
                outage.verdict = Some(Verdict { at: now, fault: Box::new(fault), is_final: false });
            }
            // A call that merely goes unanswered says less than whatever was known before.
            _ if outage.obstacle.is_none() || fault.kind != ErrorKind::TimedOut => {
                outage.obstacle = Some(Box::new(fault))
            }
            _ => {}
        }
        self.review(peer, now);
    }

    /// Does what is due in an outage, and sets its timer.
    pub(super) fn review(&mut self, peer: PeerId, now: Instant) {
        if self.is_leaving || !self.outages.contains_key(&peer) {
            return;
        }
        if let Some((fault, is_final)) = self.conclude(peer, now) {
            // A connected endpoint is like a socket, which an outage ends.
            if is_final || self.config.is_for_connections || self.is_replaced(peer) {
                return self.end(peer, fault, None);
            }
            self.stall(peer, fault);
        }
        let route = self.session(peer, Reach::None).route.into();
        let is_connected = self.connection_of(peer).is_some();
        let Some(outage) = self.outages.get_mut(&peer) else { return };
        let is_free = outage.call.is_none() && !outage.is_dialling && !is_connected;
        let calls = outage.call_at.take_if(|at| *at <= now).is_some() && is_free;
        let absence_ends = outage.absence.as_ref().map(Absence::end);
        let moments = [outage.call_at, outage.stall_at, outage.verdict.as_ref().map(|it| it.at), absence_ends];
        let next = moments.into_iter().flatten().min();
        let former = std::mem::replace(&mut outage.timer, next);
        self.reschedule(Timed::Outage(peer), former, next);
        if calls && !self.join_kin(peer, now) && self.dial(peer, route, Purpose::Session) {
            self.outages.entry(peer).and_modify(|outage| outage.is_dialling = true);
        }
    }

    /// The fault that is due now, and whether it ends the session.
    fn conclude(&mut self, peer: PeerId, now: Instant) -> Option<(Fault, bool)> {
        let outage = self.outages.get_mut(&peer)?;
        if let Some(absence) = outage.absence.take_if(|absence| absence.end() <= now) {
            let expiry = absence.expiry(self.directory.address(peer), self.config.suspend_limit);
            outage.stall_at = outage.stall_at.map(|_| now);
            if expiry.is_some() {
                return expiry.zip(Some(true));
            }
        }
        let is_judged = outage.verdict.as_ref().is_some_and(|verdict| verdict.at <= now);
        if !is_judged && outage.stall_at.is_none_or(|at| at > now) {
            return None;
        }
        // A peer that is stopped, or slow in its handshake, is never given up.
        let (is_absent, call, identity) = (outage.absence.is_some(), outage.call, self.directory[peer].past.identity);
        let is_taken = call.is_some_and(|call| self.stage_of(call) != Some(Stage::Dialling));
        let is_calling = self.is_calling(identity);
        let (silence, outage) = (self.silence(peer), self.outages.get_mut(&peer)?);
        if is_absent || is_taken || is_calling {
            let later = now + if is_absent { self.config.peer_timeout } else { RECALL_GRACE / 2 };
            outage.stall_at = outage.stall_at.map(|at| at.max(later));
            if let Some(verdict) = &mut outage.verdict {
                verdict.at = verdict.at.max(later);
            }
            return None;
        }
        let verdict = outage.verdict.take_if(|_| is_judged).map(|verdict| (*verdict.fault, verdict.is_final));
        Some(verdict.unwrap_or_else(|| (outage.presumed_death.as_deref().cloned().unwrap_or(silence), false)))
    }

    fn stall(&mut self, peer: PeerId, fault: Fault) {
        self.outages.entry(peer).and_modify(|outage| (outage.stall_at, outage.is_stalled) = (None, true));
        self.actions.push_back(Action::Stall(peer, Box::new(fault)));
        if self.outages.len() > MAX_STALLED {
            let stalled = self.outages.iter().filter(|(other, outage)| outage.is_stalled && **other != peer);
            if let Some((&oldest, _)) = stalled.min_by_key(|(_, outage)| outage.since) {
                self.end(oldest, self.silence(oldest), None);
            }
        }
    }

    pub(super) fn silence(&self, peer: PeerId) -> Fault {
        let (address, seconds) = (self.directory.address(peer), self.config.peer_timeout.as_secs());
        let mut fault = Fault::new(ErrorKind::TimedOut, format!("the host of the peer at {address} has been silent for {seconds} s"))
.remedy("check routes, firewalls and the choice of interface (FI_TCP_IFACE, FI_VERBS_IFACE), or raise FI_RFABRIC_PEER_TIMEOUT");
        if let Some(obstacle) = self.outages.get(&peer).and_then(|outage| outage.obstacle.as_deref()) {
            fault.kind = if obstacle.kind == ErrorKind::NetworkDown { obstacle.kind } else { fault.kind };
            fault = fault.cause(&obstacle.reason);
        }
        fault
    }
}
