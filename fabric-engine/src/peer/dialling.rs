//! The handshake of the side that dials.

use std::time::{Duration, Instant};

use super::handshake::{PATIENCE, Purpose, Stage};
use super::hello::{Hello, Kind};
use super::lineage::Lineage;
use super::session::{Reach, early_nonce, restarted};
use super::{Action, Connection, Dial, Name, PeerId, RAIL_PATIENCE, Sessions};
use crate::carrier::{Cause, End};
use crate::host;
use fabric_core::suspension::job;
use fabric_core::{ErrorKind, Fault};

/// How long a call may go unheeded before it is made anew. A path that has healed is then soon found,
/// whatever the carrier's own back-off. It doubles, up to three times, for networks that are merely slow.
const DIAL_PATIENCE: Duration = Duration::from_secs(2);
/// How long an address has to answer for itself before a caller that has claimed it is believed.
pub(super) const CLAIM_PATIENCE: Duration = Duration::from_millis(500);
/// How long a pause's call may go unheeded while the whole job pauses. Its peer is then likely to be deaf already.
const NOTICE_PATIENCE: Duration = Duration::from_millis(10);
/// The same for a call with a receipt. Closing waits for it, and a program may close many endpoints in turn.
const RECEIPT_PATIENCE: Duration = Duration::from_millis(50);

impl Sessions {
    /// Has the peer's progress thread poll, for the sake of what waits at a peer that computes.
    pub(crate) fn knock(&mut self, peer: PeerId) {
        let is_knocking =
            self.handshakes.values().any(|handshake| handshake.peer == Some(peer) && !handshake.is_join());
        if let Some(connection) = self.connection_of(peer).filter(|_| !is_knocking) {
            self.dial(peer, connection.route(), Purpose::Knock);
        }
    }

    /// Whether a dial that was asked for is still wanted.
    pub(crate) fn is_due(&self, dial: &Dial) -> bool {
        dial.purpose != Purpose::Session || self.outages.get(&dial.peer).is_some_and(|it| it.is_dialling)
    }

    pub(crate) fn dialled(&mut self, dial: Dial, outcome: Result<Connection, End>, now: Instant) {
        let Dial { peer, purpose, route, to, worker, from } = dial;
        let mut patience = DIAL_PATIENCE;
        if let Some(outage) = self.outages.get_mut(&peer).filter(|_| purpose == Purpose::Session) {
            (outage.is_dialling, outage.call) = (false, outcome.as_ref().ok().copied());
            patience *= 1 << outage.timeouts.min(if outage.absence.is_some() { 1 } else { 3 });
        }
        patience = self.rail_patience(peer, purpose).unwrap_or(patience);
        let connection = match outcome {
            Ok(connection) => connection,
            Err(end) => return self.fail_call(peer, (purpose, route), end, false, now),
        };
        let handshake = self.begin_handshake(connection, Stage::Dialling);
        (handshake.peer, handshake.purpose) = (Some(peer), purpose);
        let nonce = handshake.nonce;
        let is_claimed = || self.directory.claimant(&Name { address: to, worker }).is_some();
        if !self.directory.is_met(peer) && (is_claimed() || self.go_between(peer).is_some()) {
            patience = CLAIM_PATIENCE;
        }
        if purpose == Purpose::Pause && job::is_pausing() {
            patience = NOTICE_PATIENCE;
        }
        if self.outages.get(&peer).and_then(|outage| outage.receipt_by).is_some_and(|at| now < at) {
            patience = RECEIPT_PATIENCE;
        }
        // A route that others follow has a patience of its own.
        let is_last = !self.is_followed(route) || self.directory.is_met(peer);
        self.advance(connection, Stage::Dialling, is_last.then(|| now + patience));

        let kind = if purpose == Purpose::Pause { Kind::Pause } else { Kind::Call };
        let credential = self.choose_key(connection, peer, now);
        let mut hello = self.introduce(kind, peer, self.handshakes[&connection].seal(kind));
        (hello.fields.nonce, hello.fields.credential) = (nonce.into(), credential as u8);
        hello.fields.called = worker;
        hello.fields.made_at = host::wall_time().into();
        hello.name = from.or_else(|| Some(self.directory.address(PeerId::SELF).clone()));
        self.actions.push_back(Action::Send(connection, hello, None));
        self.offer_early(peer, connection);
    }

    /// Whether a peer that `route` does not reach is tried on the next.
    pub(super) fn is_followed(&self, route: usize) -> bool {
        self.config.routes.get(route + 1).is_some_and(|next| next.is_named)
    }

    /// How long a call may go unheeded, if other rails are waiting for their turn.
    fn rail_patience(&mut self, peer: PeerId, purpose: Purpose) -> Option<Duration> {
        let timeouts = self.outages.get(&peer).map_or(0, |outage| outage.timeouts);
        let rails = self.rails_mut(peer)?;
        match purpose {
            Purpose::Join(id) => Some(rails.pair(id)?.join_patience()),
            Purpose::Session => Some(RAIL_PATIENCE * (1 << (timeouts / rails.hurried_calls()? / 2).min(3))),
            Purpose::Pause | Purpose::Knock => None,
        }
    }

    /// A rail may fail after the peer's host has taken a call, and nothing else would tell of that.
    fn answer_deadline(&mut self, connection: Connection, now: Instant) -> Option<Instant> {
        let handshake = self.handshakes.get(&connection)?;
        match (handshake.peer?, handshake.purpose) {
            (_, Purpose::Join(_)) => Some(now + PATIENCE),
            (peer, purpose) => self.rail_patience(peer, purpose).map(|patience| now + 2 * patience),
        }
    }

    pub(crate) fn opened(&mut self, connection: Connection, now: Instant) {
        let Some(handshake) = self.handshakes.get(&connection).filter(|it| it.stage == Stage::Dialling) else { return };
        if handshake.purpose == Purpose::Pause {
            self.actions.push_back(Action::AwaitDelivery(connection));
        }
        let deadline = self.answer_deadline(connection, now);
        self.advance(connection, Stage::Open, deadline);
    }

    /// Whether first injects may still go on `connection`.
    pub(crate) fn takes_early(&self, peer: PeerId, connection: Connection) -> bool {
        !self.directory.is_met(peer)
            && self.outages.get(&peer).is_some_and(|outage| outage.call == Some(connection))
            && matches!(self.stage_of(connection), Some(Stage::Dialling | Stage::Open))
    }

    fn offer_early(&mut self, peer: PeerId, connection: Connection) {
        let is_for_session = self.outages.get(&peer).is_some_and(|outage| outage.call == Some(connection));
        // A call that is passed on to another worker may be dropped after its host has taken it.
        let is_for_first = self.directory[peer].worker == 0;
        if is_for_session && is_for_first && self.config.keys.is_trusting() && !self.directory.is_met(peer) {
            let nonce = early_nonce(self.session(peer, Reach::Direct).ours);
            self.actions.push_back(Action::SendEarly(peer, connection, nonce));
        }
    }

    /// Returns whether the peer can be called. One with rails has its own choice of the route.
    pub(super) fn dial(&mut self, peer: PeerId, route: usize, purpose: Purpose) -> bool {
        let is_callable = self.directory[peer].session.as_ref().is_some_and(|session| session.reach != Reach::None);
        if is_callable {
            let on_rail = self
                .rails_mut(peer)
                .and_then(|it| if purpose == Purpose::Session { it.next_call() } else { it.best_way() });
            let (route, to) = on_rail.unwrap_or_else(|| (route, self.directory.address(peer).clone()));
            let (worker, from) = (self.directory[peer].worker, self.own_name(peer).cloned());
            self.actions.push_back(Action::Dial(Box::new(Dial { route, to, worker, from, peer, purpose })));
        }
        is_callable
    }

    /// `None` is a hello with a wrong seal.
    pub(super) fn hear_callee(&mut self, peer: PeerId, connection: Connection, hello: Option<Hello>, now: Instant) {
        let Some(handshake) = self.handshakes.get(&connection) else { return };
        if let Purpose::Join(id) = handshake.purpose {
            return self.continue_join((peer, id), connection, hello, now);
        }
        let address = self.directory.address(peer);
        let mut end = End {
            cause: Cause::Fatal,
            fault: self.config.keys.mismatch(address, self.directory[peer].given_secret.is_some()),
        };
        let Some(hello) = hello.filter(|hello| hello.kind != Kind::WrongKey) else {
            let is_for_session = handshake.purpose == Purpose::Session && handshake.greeting.is_none();
            return match handshake.secret.filter(|_| is_for_session) {
                Some(secret) => {
                    self.give_up_secret(peer, secret);
                    self.call_again(peer, connection);
                }
                None => self.fail_handshake(connection, end, now),
            };
        };
        match (hello.kind, handshake.stage) {
            (Kind::WrongCipher, _) => {
                let what =
                    if self.config.keys.policy.protection.encrypts { "does not encrypt" } else { "demands encryption" };
                end.fault = Fault::new(ErrorKind::AccessDenied, format!("the peer at {address} {what}"))
                    .remedy("set FI_RFABRIC_ENCRYPT on both sides, or on neither");
            }
            (Kind::Answer, _) if self.may_be_relayed(peer, connection, hello.name.as_ref()) => {
                if !self.directory[peer].is_secret_refused {
                    return self.call_again(peer, connection);
                }
                let reason =
                    format!("the peer at {address} has gone, and what has its address answers under another name");
                end.fault = Fault::new(ErrorKind::ConnectionReset, reason).remedy("insert the peer's new address");
            }
            (Kind::Suspended, _) => {
                end = End { cause: Cause::Suspended, fault: Fault::new(ErrorKind::Again, "the peer is suspended") };
            }
            _ if handshake.purpose != Purpose::Session => end.cause = Cause::Closed,
            (Kind::Answer, Stage::Dialling | Stage::Open) => return self.take_answer(peer, connection, hello, now),
            (Kind::Resume, Stage::Proposed | Stage::ShutDown) if handshake.greeting.is_some() => {
                return self.take_agreement(peer, connection, &hello, now);
            }
            (kind @ (Kind::Unknown | Kind::Outdated | Kind::Retired), Stage::Proposed | Stage::ShutDown) => {
                return self.take_rejection(peer, kind);
            }
            _ => return self.drop_offender(connection, "sent a hello out of turn", now),
        }
        self.fail_handshake(connection, end, now);
    }

    /// Calls again at once, under another key.
    fn call_again(&mut self, peer: PeerId, connection: Connection) {
        self.drop_handshake(connection);
        if !self.is_leaving && self.outages.contains_key(&peer) && self.dial(peer, connection.route(), Purpose::Session)
        {
            self.outages.entry(peer).and_modify(|outage| outage.is_dialling = true);
        }
    }

    fn take_answer(&mut self, mut peer: PeerId, connection: Connection, answer: Hello, now: Instant) {
        let (identity, address) = (answer.fields.identity.get(), self.directory.address(peer));
        if identity == 0 {
            return self.drop_offender(connection, "sent a malformed hello", now);
        }
        if self.directory.is_met(peer) && self.directory[peer].past.identity != identity {
            return self.end(peer, restarted(address), None);
        }
        let reach = if answer.name.as_ref() == Some(address) { Reach::Direct } else { Reach::Forwarded };
        if answer.rank().worker == 0 && self.directory.principal(peer) != peer && identity != self.identity {
            // The first worker answers for this name too, so the two are merged.
            self.principal_for(peer, identity);
        }
        let known = if identity == self.identity { Some(PeerId::SELF) } else { self.directory.with_identity(identity) };
        match known.filter(|&known| known != peer) {
            _ if self.config.is_for_connections => self.directory[peer].past.identity = identity,
            None => self.directory.identify(peer, identity),
            Some(known) => {
                self.outages.entry(peer).and_modify(|outage| outage.call = None);
                self.merge(peer, known, reach, now);
                let other = self.outages.get(&known).map(|outage| outage.call);
                let is_served = self.connection_of(known).is_some()
                    || other.is_none_or(|call| call.is_some_and(|call| self.stage_of(call) == Some(Stage::Proposed)));
                if is_served {
                    self.drop_handshake(connection);
                    return;
                }
                self.adopt_call(known, connection);
                peer = known;
            }
        }
        self.session(peer, reach).reach = reach;
        self.note_rank(peer, answer.rank(), now);
        self.note_life(peer, now);
        self.handshakes.entry(connection).and_modify(|it| (it.peer, it.greeting) = (Some(peer), Some(answer.into())));
        let deadline = self.answer_deadline(connection, now);
        self.advance(connection, Stage::Proposed, deadline);
        self.actions.push_back(Action::Trust(connection));
        if let Some(handshake) = self.handshakes.get(&connection) {
            self.send_resume(peer, connection, handshake.seal(Kind::Resume));
        }
    }

    /// `from`, with which no session stands, is another address of `into`.
    pub(super) fn merge(&mut self, from: PeerId, into: PeerId, reach: Reach, now: Instant) {
        self.drop_session(from);
        let is_callable = |reach| matches!(reach, Reach::Direct | Reach::Forwarded);
        let renames =
            into != PeerId::SELF && !self.directory[into].session.as_ref().is_some_and(|it| is_callable(it.reach));
        self.directory.redirect(from, into, renames);
        self.actions.push_back(Action::Merge(from, into));
        if renames {
            self.session(into, reach).reach = reach;
        }
        if into != PeerId::SELF && self.connection_of(into).is_none() {
            self.want(into, now);
        }
    }

    fn take_agreement(&mut self, peer: PeerId, connection: Connection, resume: &Hello, now: Instant) {
        let (fields, entry) = (&resume.fields, &self.directory[peer]);
        let is_ours = entry.session.as_ref().is_some_and(|session| {
            fields.expects == session.ours && fields.stream != 0 && [0, fields.stream.get()].contains(&session.theirs)
        });
        if entry.past.acquaintance.finds_outdated(&fields.lineage) {
            self.reject(connection, Kind::Outdated, now);
            self.end(peer, Lineage::refusal(self.directory.address(peer)), None);
        } else if is_ours {
            self.establish(peer, connection, resume, now);
        } else {
            self.drop_offender(connection, "agreed to another session than was proposed", now);
        }
    }
}
