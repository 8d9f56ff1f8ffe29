//! Moving the main connection: off a pair that has failed, or to one that is faster.

use std::time::{Duration, Instant};

use fabric_core::{Address, ErrorKind};

use super::{Pair, PairId, PairState, Rails};
use crate::carrier::{Cause, End};
use crate::peer::hello::{Hello, Kind, Seal};
use crate::peer::{Action, PeerId, Sessions};

/// How many times as fast a pair must be for the main connection to move there.
const WORTH_A_MOVE: f64 = 2.0;
/// The least time between two moves. It doubles with each, so that sides which measure differently come to rest.
const FIRST_REST: Duration = Duration::from_secs(1);

impl End {
    /// Whether it says that the way to the peer has failed, and nothing of the peer.
    pub(super) fn is_of_a_rail(&self) -> bool {
        matches!(self.cause, Cause::Unreachable | Cause::Silent)
            || self.cause == Cause::Fatal && self.fault.kind == ErrorKind::NoDevice
    }
}

impl Pair {
    /// How many times as fast as `other` it is: as measured, or else as the ports say.
    fn lead_over(&self, other: &Self) -> f64 {
        match (self.meter.settled_rate(), other.meter.settled_rate()) {
            _ if self.rank != other.rank => {
                if self.rank < other.rank {
                    f64::INFINITY
                } else {
                    0.0
                }
            }
            (Some(rate), Some(others)) => rate / others,
            _ if self.speed.min(other.speed) > 0 => self.speed as f64 / other.speed as f64,
            _ => 1.0,
        }
    }
}

impl Rails {
    /// The pairs to call on, the best last.
    fn callable(&self) -> Vec<PairId> {
        let mut pairs = Vec::from_iter(self.pairs.iter().filter(|pair| pair.is_callable));
        pairs.sort_by_key(|pair| {
            let down_since = (pair.state == PairState::Down).then_some(pair.changed_at);
            let rate = pair.meter.settled_rate().map_or(pair.speed / 8, |rate| rate as u64);
            let is_wanted = [self.preferred, Some(self.main)].map(|it| it == Some(pair.id));
            (std::cmp::Reverse(down_since), is_wanted, std::cmp::Reverse(pair.rank), rate)
        });
        pairs.iter().map(|pair| pair.id).collect()
    }

    fn way(&self, id: Option<&PairId>) -> Option<(usize, Address)> {
        self.pairs.iter().find(|pair| Some(&pair.id) == id).map(|pair| (pair.id.ours.into(), pair.address.clone()))
    }

    /// The route and the address of the next call that is to continue the session.
    pub(in crate::peer) fn next_call(&mut self) -> Option<(usize, Address)> {
        if self.round.is_empty() {
            self.round = self.callable();
        }
        self.way(self.round.last())
    }

    /// The same for any other call.
    pub(in crate::peer) fn best_way(&self) -> Option<(usize, Address)> {
        self.way(self.callable().last())
    }

    /// How many pairs a round of calls has, if each must be given up soon.
    pub(in crate::peer) fn hurried_calls(&self) -> Option<u32> {
        self.is_impatient().then_some(self.pairs.len() as u32)
    }
}

impl Sessions {
    /// What the end of the main connection means, where there are other pairs to try.
    pub(in crate::peer) fn end_on_rail(&mut self, peer: PeerId, mut end: End, now: Instant) -> End {
        let Some(rails) = self.rails_mut(peer) else { return end };
        let main = rails.main;
        if end.is_of_a_rail() {
            self.fail_pair(peer, main, &end.fault.reason, now);
            end.cause = Cause::Unreachable;
        } else if end.cause == Cause::Closed && rails.pair(main).is_some_and(|pair| pair.state == PairState::Down) {
            // This side has shut it down, on the peer's word.
            end.cause = Cause::Unreachable;
        }
        end
    }

    /// This side has found a pair dead. The peer may have nothing under way on it to find that out by.
    pub(super) fn fail_pair(&mut self, peer: PeerId, id: PairId, reason: &str, now: Instant) {
        self.set_state(peer, id, PairState::Down, reason, now);
        let (main, Some(rails)) = (self.connection_of(peer), self.rails.get(&peer)) else { return };
        let sides = rails.pairs.iter().filter(|_| rails.main == id).filter_map(|pair| pair.side);
        for connection in sides.chain(main.filter(|_| rails.main != id)) {
            self.actions.push_back(Action::Send(connection, notice(Kind::RailDown, id), None));
        }
    }

    /// A call on a pair has failed. Returns whether the round has another. If not, `end` becomes that of the whole round.
    pub(in crate::peer) fn pass_to_next_pair(
        &mut self,
        peer: PeerId,
        end: &mut End,
        is_absent: bool,
        now: Instant,
    ) -> bool {
        let last_rank = self.config.routes.iter().map(|route| route.rank).max();
        let Some(rails) = self.rails.get_mut(&peer) else { return false };
        let Some(id) = rails.round.pop() else { return false };
        let (was_up, rank) =
            rails.pair(id).map_or((false, None), |pair| (pair.state == PairState::Up, Some(pair.rank)));
        // A device may refuse for a peer that tcp still reaches.
        if end.cause == Cause::Refused && rank == last_rank {
            rails.refusal = Some(Box::new(end.fault.clone()));
        }
        let goes_on = !rails.round.is_empty();
        let refusal = rails.refusal.take_if(|_| !goes_on);
        if end.is_of_a_rail() && was_up && !is_absent {
            self.set_state(peer, id, PairState::Down, &end.fault.reason, now);
        }
        match refusal {
            Some(fault) => *end = End { cause: Cause::Refused, fault: *fault },
            None if end.is_of_a_rail() || end.cause == Cause::Refused && rank != last_rank => {
                end.cause = Cause::Unreachable
            }
            None => {}
        }
        goes_on
    }

    /// The next call starts with the best pair again.
    pub(in crate::peer) fn end_round(&mut self, peer: PeerId) {
        if let Some(rails) = self.rails_mut(peer) {
            (rails.round, rails.refusal) = Default::default();
        }
    }

    pub(in crate::peer) fn take_rail_notice(&mut self, peer: PeerId, notice: &Hello, now: Instant) {
        let id = PairId { ours: notice.fields.other_route, theirs: notice.fields.route };
        let (Some(main), Some(rails)) = (self.connection_of(peer), self.rails.get_mut(&peer)) else { return };
        if rails.pair(id).is_none_or(|pair| pair.state != PairState::Up) {
            return;
        }
        if notice.kind == Kind::Move {
            rails.prefer(id, now);
            return self.actions.push_back(Action::Drain(peer, main));
        }
        let is_main = rails.main == id;
        self.set_state(peer, id, PairState::Down, "the peer gets no answer on it", now);
        if is_main {
            self.actions.push_back(Action::Shutdown(main));
        } else {
            self.drop_side(peer, id, now);
        }
    }

    /// Asks the peer to move the main connection, if another pair is much faster. No access may be under way.
    pub(crate) fn consider_move(&mut self, peer: PeerId, now: Instant) {
        let is_running = !self.is_leaving && !self.outages.contains_key(&peer);
        let (Some(connection), Some(rails)) = (self.connection_of(peer), self.rails.get_mut(&peer)) else { return };
        let Some(main) = rails.pairs.iter().find(|pair| pair.id == rails.main && is_running) else { return };
        let least = if rails.makeshift.is_some() { f64::MIN_POSITIVE } else { WORTH_A_MOVE };
        let joined = rails.pairs.iter().filter(|pair| pair.side.is_some()).map(|pair| (pair.id, pair.lead_over(main)));
        let best = joined.filter(|(_, lead)| *lead >= least).max_by(|one, other| one.1.total_cmp(&other.1));
        let Some((id, _)) = best.filter(|_| !rails.is_moving()) else { return };
        if now >= rails.may_move_at {
            rails.prefer(id, now);
            self.actions.push_back(Action::Send(connection, notice(Kind::Move, id), None));
        } else {
            let at = rails.may_move_at;
            self.rerank_by(peer, at, now);
        }
    }
}

impl Rails {
    fn prefer(&mut self, id: PairId, now: Instant) {
        self.may_move_at = now + FIRST_REST * (1 << self.moves.min(8));
        (self.preferred, self.moves) = (Some(id), self.moves.saturating_add(1));
    }
}

fn notice(kind: Kind, id: PairId) -> Box<Hello> {
    let mut hello = Hello::new(kind, Seal::default());
    (hello.fields.route, hello.fields.other_route) = (id.ours, id.theirs);
    hello
}
