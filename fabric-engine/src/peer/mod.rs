//! The one state machine that owns each peer: identity, keys, crossed calls, calling again, goodbyes
//! and suspension. It has no socket and no clock. Events and `now` go in; [`Action`]s and a deadline
//! come out.
//!
//! An endpoint has a random *identity*, and addresses are only ways to reach it. Two identities share a
//! *session*: a stream of frames each way, which outlives connections, routes and outages.
//!
//! ```text
//!            want, or a caller's resume              the connection ends
//!   idle ────────────────────────────▶ disconnected ◀─────────────────── connected
//!    ▲                                   │     └────── resume, each way ────▶ │
//!    └── death, restart, refusal ────────┘◀──────────── goodbye ──────────────┘
//! ```

mod accepting;
mod admission;
mod dialling;
mod directory;
mod handshake;
mod hello;
mod kin;
mod lineage;
mod outage;
mod rails;
mod receipt;
mod session;
mod stream;
mod suspension;

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::host::nonce;
use fabric_core::{Address, Fault, Result};
use hashbrown::HashMap;

pub(crate) use directory::{Directory, Name};
use handshake::Handshake;
pub(crate) use hello::{CONTROL, Control, EarlyCount, Hello};
use kin::Rank;
use lineage::History;
use outage::Outage;
pub(crate) use rails::{Advert, Meter, OwnRail, Pair, PairId, PairState, RAIL_PATIENCE, Rails, RouteInfo};
pub(crate) use stream::{HEADER_UNITS, Outlet, Rewind, Stream, TAIL};

use crate::carrier::{ConnectionId, End};
use crate::key::Keys;

/// The most routes of one endpoint.
pub(crate) const MAX_ROUTES: usize = 64;

/// A small number for each peer of one endpoint. The numbers are dense, so that they can index a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PeerId(pub(crate) u32);

impl PeerId {
    /// The endpoint itself.
    pub(crate) const SELF: Self = Self(0);
    /// No peer has this number, so looking it up is the only test.
    pub(crate) const NOBODY: Self = Self(u32::MAX);

    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// A connection of one of the endpoint's routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Connection(u32);

impl Connection {
    #[inline(always)]
    pub(crate) fn new(route: usize, id: ConnectionId) -> Self {
        Self(id.0 * MAX_ROUTES as u32 + route as u32)
    }

    #[inline(always)]
    pub(crate) fn route(self) -> usize {
        self.0 as usize % MAX_ROUTES
    }

    #[inline(always)]
    pub(crate) fn id(self) -> ConnectionId {
        ConnectionId(self.0 / MAX_ROUTES as u32)
    }
}

/// What the machine asks for. They are carried out in order.
pub(crate) enum Action {
    /// Answer with [`Sessions::dialled`].
    Dial(Box<Dial>),
    /// With a peer, the hello first gets the count of what has come from it.
    Send(Connection, Box<Hello>, Option<PeerId>),
    /// The peer's first injects may go ahead of the handshake, numbered under this nonce.
    SendEarly(PeerId, Connection, u64),
    /// The header and the payload of such an inject.
    DeliverEarly(PeerId, Vec<u8>, Vec<u8>),
    /// Answer with [`Sessions::delivered`] once the other host has all that was sent.
    AwaitDelivery(Connection),
    /// Send no more, and leave the connection open.
    Mute(PeerId, Connection),
    /// Send no more, and shut the connection down once no access is under way.
    Drain(PeerId, Connection),
    Shutdown(Connection),
    /// With the peer whose streams it carried.
    Close(Connection, Option<PeerId>),
    /// The side that was called has proved itself.
    Trust(Connection),
    Establish(Established),
    /// A side connection stands.
    Join(PeerId, Connection),
    CloseSide(PeerId, Connection),
    /// Answer with [`Sessions::consider_move`] once no access is under way.
    Rerank(PeerId),
    /// The first peer has turned out to be another address of the second.
    Merge(PeerId, PeerId),
    /// This other worker is to call that name.
    CallBack(u8, Box<Name>),
    /// The other workers are to [mediate](Sessions::mediate) for this one, which cannot get through to that name.
    Enquire(Box<Name>),
    /// Something is to be sent, so that a connection whose other end has gone finds that out.
    Nudge(PeerId),
    /// The peer's operations fail. What was reported as sent is kept.
    Stall(PeerId, Box<Fault>),
    /// The session is over.
    End(PeerId, Box<Fault>, Option<Goodbye>),
    /// That peer has seen a later state of this process.
    Outdated(PeerId),
    /// A line for standard error, about a caller.
    Announce(String),
    /// The same, about a rail.
    Tell(String),
}

/// A connection that is to be opened.
pub(crate) struct Dial {
    pub(crate) route: usize,
    pub(crate) to: Address,
    pub(crate) worker: u8,
    pub(crate) from: Option<Address>,
    pub(crate) peer: PeerId,
    purpose: handshake::Purpose,
}

/// A connection that carries a session from now on.
pub(crate) struct Established {
    pub(crate) peer: PeerId,
    pub(crate) connection: Connection,
    /// How much the peer has of this side's stream.
    pub(crate) received: u64,
    /// The first injects that it has taken ahead of that.
    pub(crate) early: EarlyCount,
    /// Tells this connection from the session's others. Both sides have the same.
    pub(crate) term: u32,
    /// The peer has failed receives for want of this side.
    pub(crate) has_abandoned: bool,
    /// How many writes with CQ data it has had from this side's device.
    pub(crate) written: u32,
}

/// What a peer said as it left.
#[derive(Clone, Copy)]
pub(crate) struct Goodbye {
    pub(crate) received: u64,
    /// The messages among that which came too late.
    pub(crate) discarded: u64,
}

/// Checks an address, and gives its one spelling.
pub(crate) type Canonical = Arc<dyn Fn(&Address) -> Result<Address> + Send + Sync>;

pub(crate) struct Config {
    pub(crate) keys: Keys,
    pub(crate) canonical: Canonical,
    pub(crate) peer_timeout: Duration,
    pub(crate) suspend_limit: Duration,
    /// Whether each session is a connected endpoint's, and not that of an address.
    pub(crate) is_for_connections: bool,
    pub(crate) routes: Vec<RouteInfo>,
    /// The most callers that may be slow to say who they are.
    pub(crate) max_newcomers: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timed {
    Outage(PeerId),
    Handshake(Connection),
    Rails(PeerId),
}

/// All that an endpoint knows of its peers.
pub(crate) struct Sessions {
    /// The peer of each connection that carries a session.
    bound: Vec<PeerId>,
    pub(crate) directory: Directory,
    /// The other connections. They are boxed because a table that a crowd has grown is half empty.
    handshakes: HashMap<Connection, Box<Handshake>>,
    /// The sessions that have no connection, or are about to lose it to a suspension.
    outages: HashMap<PeerId, Box<Outage>>,
    /// The sessions that have several pairs of rails, and their side connections.
    rails: HashMap<PeerId, Box<Rails>>,
    sides: HashMap<Connection, (PeerId, PairId)>,
    timers: BTreeSet<(Instant, Timed)>,
    actions: VecDeque<Action>,
    config: Config,
    identity: u64,
    rank: Rank,
    history: History,
    /// Orders what this side says on different connections.
    serial: u64,
    has_failed_probes: bool,
    /// How many calls under a wrong secret have come since a peer was last admitted.
    wrong_secrets: u32,
    settles_by: Option<Instant>,
    is_leaving: bool,
    is_outdated: bool,
}

impl Sessions {
    pub(crate) fn new(own: Address, config: Config) -> Self {
        let identity = nonce();
        let (bound, handshakes, outages, rails, sides, timers, actions) = Default::default();
        let (directory, history) = (Directory::new(own.into()), History::new(identity));
        Self {
            bound,
            directory,
            handshakes,
            outages,
            rails,
            sides,
            timers,
            actions,
            config,
            identity,
            rank: Rank::default(),
            history,
            serial: 0,
            has_failed_probes: false,
            wrong_secrets: 0,
            settles_by: None,
            is_leaving: false,
            is_outdated: false,
        }
    }

    /// Gives an endpoint that has met nobody another address, and the routes that go with it.
    pub(crate) fn rename(&mut self, own: Address, routes: Vec<RouteInfo>) {
        (self.directory, self.config.routes) = (Directory::new(own.into()), routes);
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    /// The peer whose frames come by `connection`, or [`PeerId::NOBODY`].
    #[inline(always)]
    pub(crate) fn peer_on(&self, connection: Connection) -> PeerId {
        self.peer_at(connection.route(), connection.id())
    }

    /// The same, for a carrier's sink.
    #[inline(always)]
    pub(crate) fn peer_at(&self, route: usize, id: ConnectionId) -> PeerId {
        self.bound.get(self.place_of(route, id)).copied().unwrap_or(PeerId::NOBODY)
    }

    #[inline(always)]
    fn place_of(&self, route: usize, id: ConnectionId) -> usize {
        id.index() * self.config.routes.len() + route
    }

    fn bind(&mut self, connection: Connection, peer: PeerId) {
        let place = self.place_of(connection.route(), connection.id());
        self.bound.resize(self.bound.len().max(place + 1), PeerId::NOBODY);
        self.bound[place] = peer;
    }

    #[inline(always)]
    pub(crate) fn has_actions(&self) -> bool {
        !self.actions.is_empty()
    }

    pub(crate) fn is_about_to_dial(&self) -> bool {
        matches!(self.actions.front(), Some(Action::Dial(_)))
    }

    pub(crate) fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due.
    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        while let Some(&(at, timed)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.timers.remove(&(at, timed));
            match timed {
                Timed::Outage(peer) => self.review(peer, now),
                Timed::Handshake(connection) => self.expire(connection, now),
                Timed::Rails(peer) => self.review_rails(peer, now),
            }
        }
    }

    /// Whether something is awaited that only a poll brings.
    pub(crate) fn awaits_input(&self) -> bool {
        // A rail that does not answer is tried for ever, and must not keep the progress thread awake.
        self.handshakes.values().any(|handshake| !handshake.is_unheeded_join())
    }

    /// A control frame has come.
    pub(crate) fn receive(&mut self, connection: Connection, control: Control<'_>, now: Instant) {
        match self.peer_on(connection) {
            PeerId::NOBODY if self.sides.contains_key(&connection) => self.hear_beside(connection, control, now),
            PeerId::NOBODY => self.continue_handshake(connection, control, now),
            peer => self.hear_in_band(peer, control, now),
        }
    }

    pub(crate) fn ended(&mut self, connection: Connection, end: End, now: Instant) {
        match self.peer_on(connection) {
            PeerId::NOBODY if self.sides.contains_key(&connection) => self.lose_side(connection, &end, now),
            PeerId::NOBODY => self.fail_handshake(connection, end, now),
            peer => {
                let end = self.end_on_rail(peer, end, now);
                self.lose_connection(peer, end, now);
            }
        }
    }

    /// Gives back the memory that a crowd has needed.
    pub(crate) fn shrink(&mut self) {
        self.handshakes.shrink_to(2 * self.handshakes.len());
        self.outages.shrink_to(2 * self.outages.len());
        self.rails.shrink_to(2 * self.rails.len());
        self.sides.shrink_to(2 * self.sides.len());
        self.actions.shrink_to(8);
    }

    fn reschedule(&mut self, timed: Timed, from: Option<Instant>, to: Option<Instant>) {
        if let Some(from) = from {
            self.timers.remove(&(from, timed));
        }
        self.timers.extend(to.map(|to| (to, timed)));
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}

/// For the log, and so with neither secrets nor payloads.
impl fmt::Debug for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dial(dial) => {
                let Dial { route, to, peer, purpose, .. } = &**dial;
                write!(f, "dial {to} on route {route} as {peer:?}, for a {purpose:?}")
            }
            Self::Send(connection, hello, _) => write!(f, "send a {:?} on {connection:?}", hello.kind),
            Self::SendEarly(peer, connection, _) => write!(f, "offer first injects for {peer:?} to {connection:?}"),
            Self::DeliverEarly(peer, ..) => write!(f, "deliver a first inject from {peer:?}"),
            Self::AwaitDelivery(connection) => write!(f, "await the delivery of {connection:?}"),
            Self::Mute(_, connection) => write!(f, "mute {connection:?}"),
            Self::Drain(_, connection) => write!(f, "drain {connection:?}"),
            Self::Shutdown(connection) => write!(f, "shut {connection:?} down"),
            Self::Close(connection, _) => write!(f, "close {connection:?}"),
            Self::Trust(connection) => write!(f, "trust {connection:?}"),
            Self::Establish(Established { peer, connection, received, .. }) => {
                write!(f, "go on with {peer:?} on {connection:?} from {received}")
            }
            Self::Join(peer, connection) => write!(f, "join {connection:?} to {peer:?}"),
            Self::CloseSide(_, connection) => write!(f, "close the side {connection:?}"),
            Self::Rerank(peer) => write!(f, "rank the rails of {peer:?}"),
            Self::Tell(line) => f.write_str(line),
            Self::Merge(from, into) => write!(f, "merge {from:?} into {into:?}"),
            Self::Enquire(name) => write!(f, "ask the other workers about {}", name.address),
            Self::CallBack(worker, name) => write!(f, "have worker {worker} call {}", name.address),
            Self::Nudge(peer) => write!(f, "nudge {peer:?}"),
            Self::Stall(peer, fault) => write!(f, "stall {peer:?}: {}", fault.reason),
            Self::End(peer, fault, _) => write!(f, "end {peer:?}: {}", fault.reason),
            Self::Outdated(peer) => write!(f, "retire, as {peer:?} knows better"),
            Self::Announce(_) => f.write_str("drop a caller"),
        }
    }
}
