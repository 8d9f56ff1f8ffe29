//! A session between two endpoints that have several rails.
//!
//! Each resume lists its sender's rails, and the two lists give *pairs*. The session's *main* connection is on one pair, and
//! carries its streams. The side that has dialled it *joins* each other pair with a *side* connection, which carries only
//! stripes. The side connections close with the main one. So to fail over is to call again, on another pair.

mod advert;
mod failover;
mod joining;
mod meter;

use std::time::{Duration, Instant};

use fabric_core::{Address, Fault};

pub(crate) use advert::{Advert, PairId};
pub(crate) use meter::Meter;

use super::handshake::Handshake;
use super::hello::Hello;
use super::{Action, Connection, PeerId, Sessions, Timed};

/// How long a rail may be silent, and a call on it unheeded. The two together must leave a failover under 2 s.
pub(crate) const RAIL_PATIENCE: Duration = Duration::from_millis(600);
/// Within this time the same news of a rail, from another peer, gets no line.
const LINE_PERIOD: Duration = Duration::from_secs(10);

/// What the sessions know of one of the endpoint's routes.
#[derive(Clone)]
pub(crate) struct RouteInfo {
    /// Whether its peers may have accesses to this memory under way.
    pub(crate) has_accesses: bool,
    /// Whether it has the endpoint's address, and not one of its own.
    pub(crate) is_named: bool,
    /// The first route of its kind. A lower one is faster.
    pub(crate) rank: u8,
    pub(crate) rail: Option<OwnRail>,
}

#[derive(Clone)]
pub(crate) struct OwnRail {
    pub(crate) name: String,
    pub(crate) advert: Advert,
    /// The latest news of it, from any peer.
    pub(crate) state: PairState,
    pub(crate) failures: u64,
    told_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PairState {
    Untried,
    /// It has never worked.
    Unreachable,
    Up,
    Down,
}

pub(crate) struct Pair {
    pub(crate) id: PairId,
    /// The peer's end.
    pub(crate) address: Address,
    pub(crate) state: PairState,
    changed_at: Instant,
    pub(crate) meter: Meter,
    /// That of its slower end, in bits a second, or 0.
    pub(crate) speed: u64,
    rank: u8,
    /// Its rails share a network, so no other partner is tried.
    is_on_one_network: bool,
    /// Whether the session may be continued by a call on it.
    is_callable: bool,
    side: Option<Connection>,
    is_joining: bool,
    join_at: Option<Instant>,
    failed_joins: u32,
}

/// One session's rails.
pub(crate) struct Rails {
    pub(crate) pairs: Vec<Pair>,
    theirs: Vec<Advert>,
    /// Both users have asked for rails. Otherwise they only serve to get from a device to tcp, and back.
    pub(crate) is_chosen: bool,
    /// That of the main connection, or of the last.
    pub(crate) main: PairId,
    /// The first call has run across two networks, and so its pair serves only until another is joined.
    makeshift: Option<PairId>,
    /// Whether this side has dialled the main connection.
    leads: bool,
    term: u32,
    /// The pairs that are left to call in this round, the present one last, and why one has refused.
    round: Vec<PairId>,
    refusal: Option<Box<Fault>>,
    /// The peer has closed a side connection, and has joined none since. So a refusal is not just a firewall's.
    pub(super) has_closed_side: bool,
    /// Where the next main connection is wanted, because it is faster.
    preferred: Option<PairId>,
    moves: u32,
    may_move_at: Instant,
    rerank_at: Option<Instant>,
    timer: Option<Instant>,
}

impl OwnRail {
    pub(crate) fn new(name: String, advert: Advert) -> Self {
        Self { name, advert, state: PairState::Untried, failures: 0, told_at: None }
    }
}

impl PairState {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Untried => "unused",
            Self::Unreachable => "unreachable",
            Self::Up => "up",
            Self::Down => "down",
        }
    }

    fn has_worked(self) -> bool {
        matches!(self, Self::Up | Self::Down)
    }
}

impl Rails {
    pub(crate) fn pair(&mut self, id: PairId) -> Option<&mut Pair> {
        self.pairs.iter_mut().find(|pair| pair.id == id)
    }

    /// The pairs that stripes can take now, each with its side connection unless it is the main one's.
    pub(crate) fn links(&mut self) -> impl Iterator<Item = (&mut Pair, Option<Connection>)> {
        let (main, rank) = (self.main, self.main_rank());
        let is_link = move |pair: &&mut Pair| pair.id == main || pair.side.is_some() && Some(pair.rank) == rank;
        self.pairs.iter_mut().filter(is_link).map(|pair| {
            let side = pair.side;
            (pair, side)
        })
    }

    /// Whether stripes have more than one pair, or are about to.
    pub(crate) fn stripes(&self) -> bool {
        let rank = self.main_rank();
        let may_help = |pair: &&Pair| {
            Some(pair.rank) == rank && pair.id != self.main && matches!(pair.state, PairState::Up | PairState::Untried)
        };
        self.is_chosen && self.pairs.iter().any(|pair| may_help(&pair))
    }

    /// Whether a connection that falls silent should be given up soon, since another pair is known to work.
    pub(crate) fn is_impatient(&self) -> bool {
        self.is_chosen && self.pairs.iter().filter(|pair| pair.state.has_worked()).count() > 1
    }

    /// Whether the main connection is about to be replaced by a faster one.
    pub(crate) fn is_moving(&self) -> bool {
        self.preferred.is_some()
    }

    /// Whether the peer has made the connections, and may move them at any time.
    pub(in crate::peer) fn awaits_calls(&self) -> bool {
        !self.leads && (self.is_chosen || self.is_moving() || self.pairs.iter().any(|pair| pair.side.is_some()))
    }

    fn main_rank(&self) -> Option<u8> {
        self.pairs.iter().find(|pair| pair.id == self.main).map(|pair| pair.rank)
    }
}

impl Sessions {
    pub(crate) fn rails(&self, peer: PeerId) -> Option<&Rails> {
        self.rails.get(&peer).map(|rails| &**rails)
    }

    pub(crate) fn rails_mut(&mut self, peer: PeerId) -> Option<&mut Rails> {
        self.rails.get_mut(&peer).map(|rails| &mut **rails)
    }

    /// The peer of a side connection.
    pub(crate) fn peer_beside(&self, connection: Connection) -> Option<PeerId> {
        self.sides.get(&connection).map(|&(peer, _)| peer)
    }

    pub(super) fn own_adverts(&self) -> impl Iterator<Item = &Advert> {
        self.config.routes.iter().filter_map(|route| Some(&route.rail.as_ref()?.advert))
    }

    /// The session has got a main connection, whose resume lists the peer's rails.
    pub(super) fn meet_rails(
        &mut self,
        peer: PeerId,
        connection: Connection,
        (resume, handshake): (&Hello, &Handshake),
        now: Instant,
    ) {
        let main = PairId { ours: connection.route() as u8, theirs: resume.fields.route };
        if !self.rails.contains_key(&peer) {
            let Some(rails) = self.pair_rails(peer, main, resume, handshake, now) else { return };
            self.rails.insert(peer, Box::new(rails));
        }
        if !self.confirm_pair(peer, main, handshake, now) {
            return self.forget_rails(peer);
        }
        let Some(rails) = self.rails.get_mut(&peer) else { return };
        (rails.main, rails.leads, rails.term) = (main, handshake.peer.is_some(), handshake.term());
        (rails.round, rails.refusal, rails.preferred) = Default::default();
        let (makeshift, rank) = (rails.makeshift.take_if(|makeshift| *makeshift != main), rails.main_rank());
        rails.pairs.retain(|pair| Some(pair.id) != makeshift);
        for pair in &mut rails.pairs {
            let is_wanted = rails.is_chosen || pair.state.has_worked() && Some(pair.rank) < rank;
            pair.join_at = (rails.leads && is_wanted && pair.id != main).then(|| pair.join_at.unwrap_or(now));
        }
        self.review_rails(peer, now);
    }

    /// `None` unless there is more than one pair.
    fn pair_rails(
        &self,
        peer: PeerId,
        main: PairId,
        resume: &Hello,
        handshake: &Handshake,
        now: Instant,
    ) -> Option<Rails> {
        let (ours, mut theirs) = (Vec::from_iter(self.own_adverts()), resume.rails.clone());
        let first = theirs.iter().find(|it| it.route == main.theirs)?;
        let is_chosen = first.is_chosen && ours.iter().find(|it| it.route == main.ours)?.is_chosen;
        theirs.retain_mut(|it| (self.config.canonical)(&it.address).map(|address| it.address = address).is_ok());
        let name = handshake.greeting.as_ref()?.name.as_ref();
        let is_named = |route: u8| self.config.routes[usize::from(route)].is_named;
        let ours = Vec::from_iter(ours.into_iter().filter(|it| is_chosen || is_named(it.route)));
        theirs.retain(|it| is_chosen || it.route == main.theirs || Some(&it.address) == name);
        let found = advert::pairs(&ours, &theirs, main);
        let (round, refusal, preferred, rerank_at, timer) = Default::default();
        let mut rails = Rails {
            pairs: Vec::new(),
            theirs,
            is_chosen,
            main,
            makeshift: found.iter().all(|&(id, _)| id != main).then_some(main),
            leads: false,
            term: 0,
            round,
            refusal,
            has_closed_side: false,
            preferred,
            moves: 0,
            may_move_at: now,
            rerank_at,
            timer,
        };
        for (id, is_on_one_network) in found.into_iter().chain(rails.makeshift.map(|id| (id, true))) {
            let mut pair = Pair { is_on_one_network, ..self.new_pair(&rails, id, now)? };
            // The address that has led to the peer may be a forwarded one.
            if Some(&pair.address) == name {
                (pair.address, pair.is_callable) = (self.directory.address(peer).clone(), is_named(id.ours));
            }
            rails.pairs.push(pair);
        }
        (rails.pairs.len() > 1 + usize::from(rails.makeshift.is_some())).then_some(rails)
    }

    /// `None` unless both rails exist, and are alike.
    fn new_pair(&self, rails: &Rails, id: PairId, now: Instant) -> Option<Pair> {
        let route = self.config.routes.get(usize::from(id.ours))?;
        let own = &route.rail.as_ref()?.advert;
        let other = rails.theirs.iter().find(|it| it.route == id.theirs && it.is_like(own))?;
        Some(Pair {
            id,
            address: other.address.clone(),
            state: PairState::Untried,
            changed_at: now,
            meter: Meter::default(),
            speed: own.speed.min(other.speed),
            rank: route.rank,
            is_on_one_network: false,
            is_callable: false,
            side: None,
            is_joining: false,
            join_at: None,
            failed_joins: 0,
        })
    }

    /// A handshake on a pair has succeeded. Returns `false` if there can be no such pair.
    fn confirm_pair(&mut self, peer: PeerId, id: PairId, handshake: &Handshake, now: Instant) -> bool {
        let new = self.rails.get(&peer).and_then(|rails| self.new_pair(rails, id, now));
        let (Some(new), Some(rails)) = (new, self.rails.get_mut(&peer)) else { return false };
        if rails.pair(id).is_none() {
            // The peer has paired the rails otherwise.
            let is_rival = |pair: &Pair| pair.id.ours == id.ours || pair.id.theirs == id.theirs;
            rails.pairs.retain(|pair| pair.state.has_worked() || pair.is_joining || !is_rival(pair));
            rails.pairs.push(new);
        }
        rails.has_closed_side = false;
        let Some(pair) = rails.pair(id) else { return false };
        // A caller is called back only where it has called from.
        let claimed = pair.address.as_socket().map(|socket| socket.ip());
        pair.is_callable |= handshake.sockets.is_none_or(|it| Some(it.remote.ip()) == claimed);
        (pair.failed_joins, pair.join_at) = (0, None);
        self.set_state(peer, id, PairState::Up, "", now);
        true
    }

    /// Tells of a pair that has gone down, for this `reason`, or has come back.
    fn set_state(&mut self, peer: PeerId, id: PairId, state: PairState, reason: &str, now: Instant) {
        let Some(pair) = self.rails.get_mut(&peer).and_then(|rails| rails.pair(id)).filter(|it| it.state != state)
        else {
            return;
        };
        let former = std::mem::replace(&mut pair.state, state);
        pair.changed_at = now;
        let Some(rail) = self.config.routes[usize::from(id.ours)].rail.as_mut() else { return };
        let (is_news, name, address) = (rail.state != state, &rail.name, &pair.address);
        let line = match (former, state) {
            (_, PairState::Down) => Some(format!("the rail {name} to {address} is down: {reason}")),
            (PairState::Down, _) => Some(format!("the rail {name} to {address} is back")),
            _ => None,
        };
        if let Some(line) = line.filter(|_| is_news || rail.told_at.is_none_or(|at| now >= at + LINE_PERIOD)) {
            rail.told_at = Some(now);
            self.actions.push_back(Action::Tell(line));
        }
        rail.failures += u64::from(is_news && state == PairState::Down);
        if state.has_worked() || !rail.state.has_worked() {
            rail.state = state;
        }
    }

    pub(super) fn forget_rails(&mut self, peer: PeerId) {
        if let Some(rails) = self.rails.remove(&peer) {
            self.reschedule(Timed::Rails(peer), rails.timer, None);
        }
    }
}
