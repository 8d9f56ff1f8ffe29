//! Side connections. A join follows a call and its answer, as a resume does, and names the session that stands.

use std::time::{Duration, Instant};

use super::{Pair, PairId, PairState, RAIL_PATIENCE};
use crate::carrier::{Cause, End};
use crate::peer::handshake::{PATIENCE, Purpose, Stage};
use crate::peer::hello::{Control, Hello, Kind};
use crate::peer::{Action, Connection, Dial, PeerId, Sessions, Timed};

/// Joins on a pair are this far apart: the first just after it has failed, and the second once that is long ago.
const JOIN_PERIODS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(30)];

impl Pair {
    /// Most tries are short, so that a rail is soon found once it has healed, and some allow for a slow network.
    pub(in crate::peer) fn join_patience(&self) -> Duration {
        if self.failed_joins % 4 == 1 && self.state != PairState::Down || self.failed_joins % 16 == 15 {
            PATIENCE
        } else {
            RAIL_PATIENCE
        }
    }

    fn join_later(&mut self, now: Instant) {
        let [first, last] = JOIN_PERIODS;
        let pause = match self.state.has_worked() {
            true => (now - self.changed_at).min(first * self.failed_joins * 16) / 16,
            false => first * (1 << self.failed_joins.min(8)),
        };
        self.join_at = Some(now + pause.clamp(first, last));
    }
}

impl Sessions {
    /// Does what is due on a session's rails, and sets their timer.
    pub(in crate::peer) fn review_rails(&mut self, peer: PeerId, now: Instant) {
        let is_running = self.connection_of(peer).is_some() && !self.is_leaving && !self.outages.contains_key(&peer);
        let worker = self.directory[peer].worker;
        let from = self.own_name(peer).cloned();
        let Some(rails) = self.rails.get_mut(&peer) else { return };
        for pair in rails.pairs.iter_mut().filter(|_| is_running) {
            if pair.join_at.take_if(|at| *at <= now).is_some() && !std::mem::replace(&mut pair.is_joining, true) {
                let (route, to, purpose) = (pair.id.ours.into(), pair.address.clone(), Purpose::Join(pair.id));
                let dial = Dial { route, to, worker, from: from.clone(), peer, purpose };
                self.actions.push_back(Action::Dial(Box::new(dial)));
            }
        }
        if rails.rerank_at.take_if(|at| *at <= now).is_some() {
            self.actions.push_back(Action::Rerank(peer));
        }
        let next =
            rails.pairs.iter().filter_map(|pair| pair.join_at).chain(rails.rerank_at).min().filter(|_| is_running);
        let former = std::mem::replace(&mut rails.timer, next);
        self.reschedule(Timed::Rails(peer), former, next);
    }

    /// The handshake of the side that joins. `None` is a hello with a wrong seal.
    pub(in crate::peer) fn continue_join(
        &mut self,
        (peer, id): (PeerId, PairId),
        connection: Connection,
        hello: Option<Hello>,
        now: Instant,
    ) {
        let identity = self.directory[peer].past.identity;
        let hello = hello.filter(|hello| hello.fields.identity == identity);
        match (hello, self.stage_of(connection)) {
            (Some(answer), Some(Stage::Dialling | Stage::Open)) if answer.kind == Kind::Answer => {
                self.handshakes.entry(connection).and_modify(|it| it.greeting = Some(answer.into()));
                self.advance(connection, Stage::Proposed, Some(now + PATIENCE));
                self.actions.push_back(Action::Trust(connection));
                self.send_join(peer, connection);
            }
            (Some(join), Some(Stage::Proposed)) if self.is_join_of(peer, &join) && join.fields.route == id.theirs => {
                self.add_side(peer, id, connection, now);
            }
            _ => {
                self.drop_handshake(connection);
                self.fail_join(peer, id, None, now);
            }
        }
    }

    /// A caller wants its connection to be a side connection.
    pub(in crate::peer) fn take_join(&mut self, connection: Connection, join: &Hello, now: Instant) {
        let identity = self.handshakes.get(&connection).and_then(|handshake| handshake.identity());
        let id = PairId { ours: connection.route() as u8, theirs: join.fields.route };
        let is_welcome = |&peer: &PeerId| {
            let is_free = |rails: &super::Rails| rails.main != id && self.new_pair(rails, id, now).is_some();
            self.is_join_of(peer, join) && self.rails(peer).is_some_and(is_free)
        };
        match identity.and_then(|identity| self.directory.with_identity(identity)).filter(is_welcome) {
            Some(peer) => {
                self.send_join(peer, connection);
                self.add_side(peer, id, connection, now);
            }
            None => _ = self.drop_handshake(connection),
        }
    }

    /// Only the session's two sides know the names of its streams.
    fn is_join_of(&self, peer: PeerId, Hello { kind, fields, .. }: &Hello) -> bool {
        let session = self.directory[peer].session.as_ref().filter(|session| session.connection.is_some());
        *kind == Kind::Join
            && session.is_some_and(|it| fields.stream == it.theirs && fields.expects == it.ours)
            && self.rails(peer).is_some_and(|rails| fields.received == u64::from(rails.term))
    }

    fn send_join(&mut self, peer: PeerId, connection: Connection) {
        let Some((handshake, rails)) = self.handshakes.get(&connection).zip(self.rails(peer)) else { return };
        let (seal, term) = (handshake.seal(Kind::Join), rails.term);
        let mut join = self.introduce(Kind::Join, peer, seal);
        (join.fields.route, join.fields.received) = (connection.route() as u8, u64::from(term).into());
        self.actions.push_back(Action::Send(connection, join, None));
    }

    fn add_side(&mut self, peer: PeerId, id: PairId, connection: Connection, now: Instant) {
        let Some(handshake) = self.take_handshake(connection) else { return };
        self.confirm_pair(peer, id, &handshake, now);
        self.close_side(peer, id);
        if let Some(pair) = self.rails_mut(peer).and_then(|rails| rails.pair(id)) {
            (pair.side, pair.is_joining) = (Some(connection), false);
        }
        self.sides.insert(connection, (peer, id));
        self.actions.extend([Action::Join(peer, connection), Action::Rerank(peer)]);
    }

    /// With no `end`, someone has answered, but has not agreed.
    pub(in crate::peer) fn fail_join(&mut self, peer: PeerId, id: PairId, end: Option<&End>, now: Instant) {
        let Some(pair) = self.rails_mut(peer).and_then(|rails| rails.pair(id)) else { return };
        (pair.is_joining, pair.failed_joins) = (false, pair.failed_joins.saturating_add(1));
        pair.join_later(now);
        let (state, has_other_partners, is_repeated) = (pair.state, !pair.is_on_one_network, pair.failed_joins > 1);
        match end {
            Some(End { cause: Cause::Closed | Cause::Suspended, .. }) => {}
            // One refusal may be that of a peer which is closing. More are a firewall's.
            Some(end)
                if state == PairState::Up && (end.is_of_a_rail() || end.cause == Cause::Refused && is_repeated) =>
            {
                self.fail_pair(peer, id, &end.fault.reason, now)
            }
            _ if state.has_worked() => {}
            _ => {
                self.set_state(peer, id, PairState::Unreachable, "", now);
                if has_other_partners {
                    self.try_next_partner(peer, id, now);
                }
            }
        }
        self.review_rails(peer, now);
    }

    /// Hosts need not list their rails in the same order.
    fn try_next_partner(&mut self, peer: PeerId, id: PairId, now: Instant) {
        let Some(rails) = self.rails(peer) else { return };
        let is_free = |route: &u8| {
            let is_taken =
                |pair: &Pair| pair.id.theirs == *route && (pair.state.has_worked() || pair.is_on_one_network);
            let is_ours = |it: &super::Advert| it.route == *route && self.own_adverts().any(|own| own.ip() == it.ip());
            !rails.pairs.iter().any(is_taken) && !rails.theirs.iter().any(|it| it.ip().is_some() && is_ours(it))
        };
        let mut routes =
            Vec::from_iter(rails.theirs.iter().map(|it| it.route).filter(|it| *it != id.theirs && is_free(it)));
        routes.sort_by_key(|&route| route < id.theirs);
        let next = routes.into_iter().find_map(|theirs| self.new_pair(rails, PairId { theirs, ..id }, now));
        if let Some((next, pair)) = next.zip(self.rails_mut(peer).and_then(|rails| rails.pair(id))) {
            (pair.id, pair.address, pair.speed) = (next.id, next.address, next.speed);
        }
    }

    /// A control frame has come by a side connection.
    pub(in crate::peer) fn hear_beside(&mut self, connection: Connection, control: Control<'_>, now: Instant) {
        let Some(&(peer, id)) = self.sides.get(&connection) else { return };
        let hello = if let Control::Hello(bytes) = control { Hello::decode(bytes) } else { None };
        match hello {
            Some((notice, ..)) if notice.kind == Kind::RailDown => self.take_rail_notice(peer, &notice, now),
            _ => self.drop_side(peer, id, now),
        }
    }

    pub(in crate::peer) fn lose_side(&mut self, connection: Connection, end: &End, now: Instant) {
        let Some(&(peer, id)) = self.sides.get(&connection) else { return };
        self.drop_side(peer, id, now);
        if end.is_of_a_rail() {
            self.fail_pair(peer, id, &end.fault.reason, now);
        } else if let Some(rails) = self.rails_mut(peer) {
            rails.has_closed_side = true;
        }
    }

    /// Closes a side connection, to be joined again.
    pub(super) fn drop_side(&mut self, peer: PeerId, id: PairId, now: Instant) {
        self.close_side(peer, id);
        let leads = self.rails(peer).is_some_and(|rails| rails.leads);
        if let Some(pair) = self.rails_mut(peer).and_then(|rails| rails.pair(id)) {
            pair.meter.lose(now);
            if leads {
                pair.join_later(now);
            }
        }
        self.review_rails(peer, now);
    }

    /// Drops the side connections that keep a payload waiting while the main one is idle, as one that loses many packets
    /// does. That is no failure, since the peer may only have been stopped.
    pub(crate) fn drop_laggards(&mut self, peer: PeerId, now: Instant) {
        let Some(rails) = self.rails.get_mut(&peer) else { return };
        let main = rails.main;
        if rails.pair(main).is_none_or(|pair| pair.meter.queued > 0) {
            return;
        }
        let sides = rails.pairs.iter().filter(|pair| pair.side.is_some());
        for (id, at) in Vec::from_iter(sides.filter_map(|pair| Some((pair.id, pair.meter.overdue_at()?)))) {
            if at <= now { self.drop_side(peer, id, now) } else { self.rerank_by(peer, at, now) }
        }
    }

    /// Has the engine look at the pairs again, no later than `at`.
    pub(super) fn rerank_by(&mut self, peer: PeerId, at: Instant, now: Instant) {
        if let Some(rails) = self.rails_mut(peer).filter(|rails| rails.rerank_at.is_none_or(|set| at < set)) {
            rails.rerank_at = Some(at);
            self.review_rails(peer, now);
        }
    }

    fn close_side(&mut self, peer: PeerId, id: PairId) {
        if let Some(side) = self.rails_mut(peer).and_then(|rails| rails.pair(id)?.side.take()) {
            self.sides.remove(&side);
            self.actions.push_back(Action::CloseSide(peer, side));
        }
    }

    /// The main connection is closing.
    pub(in crate::peer) fn close_sides(&mut self, peer: PeerId) {
        let Some(rails) = self.rails(peer) else { return };
        for id in Vec::from_iter(rails.pairs.iter().map(|pair| pair.id)) {
            self.close_side(peer, id);
        }
        self.stop_joining(peer);
    }

    /// The joins that are cut short are made again when the rails are next reviewed.
    pub(in crate::peer) fn stop_joining(&mut self, peer: PeerId) {
        let Some(rails) = self.rails.get_mut(&peer).filter(|rails| rails.pairs.iter().any(|pair| pair.is_joining))
        else {
            return;
        };
        for pair in rails.pairs.iter_mut().filter(|pair| pair.is_joining) {
            (pair.is_joining, pair.join_at) = (false, Some(pair.changed_at));
        }
        let is_join = |of: Option<PeerId>, purpose| of == Some(peer) && matches!(purpose, Purpose::Join(_));
        self.actions.retain(|action| !matches!(action, Action::Dial(dial) if is_join(Some(dial.peer), dial.purpose)));
        let joins = self.handshakes.iter().filter(|(_, it)| is_join(it.peer, it.purpose));
        let mut joins = Vec::from_iter(joins.map(|(connection, _)| *connection));
        joins.sort();
        for join in joins {
            self.drop_handshake(join);
        }
    }
}
