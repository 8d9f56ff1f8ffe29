//! A session, which is all that two endpoints have said to each other, and the links that carry it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Instant;

use fabric_core::Fault;
use fabric_core::sync::Unshared;
use fabric_engine::Key;
use fabric_engine::checkpoint::{Absence, Acquaintance, Lineage};
use fabric_engine::transport::PeerId;
use smallvec::SmallVec;

use crate::stream::{Burst, Inbound, Outbound};
use crate::wire::{Hello, Role};

/// A link's place in the transport's table.
pub(super) type LinkKey = usize;

/// One TCP connection.
pub(super) struct Link {
    pub socket: Unshared,
    /// `None` for a caller that has not said who it is.
    pub peer: Option<PeerId>,
    pub remote: Option<SocketAddr>,
    pub opened: Instant,
    /// The generation and the caller's nonce. Both sides write on the link that ranks highest.
    pub rank: (u32, u64),
    /// What is left to write of our hello.
    pub greeting: Vec<u8>,
    /// What has come of the peer's hello, until it is whole.
    pub heard: Option<Vec<u8>>,
    /// The offset in the peer's stream of the next byte here; never beyond what has been received.
    pub position: u64,
    /// Whether the peer's host is known to have taken the connection.
    pub is_established: bool,
    pub watches_for_room: bool,
    /// Of a call of ours: how often this side had resumed when it made it.
    pub era: u32,
    /// Changes with each packet that comes.
    pub pulse: u32,
}

impl Link {
    pub fn new(socket: Unshared, remote: Option<SocketAddr>) -> Self {
        Self {
            socket,
            peer: None,
            remote,
            opened: Instant::now(),
            rank: (0, 0),
            greeting: Vec::new(),
            heard: Some(Vec::new()),
            position: 0,
            is_established: false,
            watches_for_room: false,
            era: 0,
            pulse: 0,
        }
    }
}

pub(super) struct Session {
    pub outbound: Outbound,
    pub inbound: Inbound,
    pub burst: Burst,
    /// Every link is read, and one is written.
    pub links: SmallVec<[LinkKey; 2]>,
    pub writer: Option<LinkKey>,
    pub address: SocketAddr,
    /// Our address as the peer knows it: an endpoint that listens on all has several.
    pub known_as: SocketAddr,
    pub nonce: u64,
    /// 0 until the peer's first hello.
    pub peer_nonce: u64,
    pub generation: u32,
    /// The calls since the peer's last hello.
    pub unanswered_calls: u32,
    pub call_again_at: Option<Instant>,
    /// When its host was last heard, while it is watched for silence.
    pub heard_at: Option<Instant>,
    /// Whether this silence has been given more time because this side was away, as it is only once.
    pub has_had_grace: bool,
    /// Whether the engine has yet to be told that the peer exists.
    pub is_awaited: bool,
    /// Whether it is in the transport's list of that name.
    pub is_held: bool,
    pub is_blocked: bool,
    pub is_untidy: bool,
    /// The traffic so far, at the last tidying.
    pub traffic_seen: u64,
    /// How much of our stream the peer's host is known to have, whether or not the peer has read it.
    pub delivered: u64,
    pub doom: Option<Box<Doom>>,
    pub belief: Belief,
    /// Whether its host has taken a connection since this side last resumed.
    pub is_reached: bool,
    /// Set while the peer is, or may be, suspended, with the last of its eras that this is about.
    pub absence: Option<Box<(Absence, u32)>>,
}

/// What the peer will think of this side, once it has read all that its host has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Belief {
    None,
    Present,
    Suspended,
}

/// Why the next poll ends a session.
pub(super) struct Doom {
    pub fault: Fault,
    /// Whether it stands even if the peer turns out to have called meanwhile.
    pub is_final: bool,
    /// Whether a peer that is suspended would look the same.
    pub may_be_absence: bool,
}

impl Session {
    pub fn new(address: SocketAddr, known_as: SocketAddr) -> Box<Self> {
        Box::new(Self {
            outbound: Outbound::default(),
            inbound: Inbound::default(),
            burst: Burst::default(),
            links: SmallVec::new(),
            writer: None,
            address,
            known_as,
            nonce: fabric_core::system::nonce(),
            peer_nonce: 0,
            generation: 0,
            unanswered_calls: 0,
            call_again_at: None,
            heard_at: None,
            has_had_grace: false,
            is_awaited: false,
            is_held: false,
            is_blocked: false,
            is_untidy: false,
            traffic_seen: 0,
            delivered: 0,
            doom: None,
            belief: Belief::None,
            is_reached: false,
            absence: None,
        })
    }

    /// What starts a connection. The stream follows from the first byte that the peer may lack.
    pub fn hello(&mut self, role: Role, generation: u32, lineage: Lineage) -> Hello {
        Hello {
            role,
            generation,
            lineage,
            from: self.known_as,
            to: self.address,
            from_nonce: self.nonce,
            to_nonce: self.peer_nonce,
            start: self.outbound.rewind(),
            received: self.inbound.tell(),
        }
    }

    /// Makes `link` the one that is written.
    pub fn write_on(&mut self, key: LinkKey, link: &mut Link, role: Role, lineage: Lineage, secret: Option<&Key>) {
        link.greeting = self.hello(role, link.rank.0, lineage).encode(secret);
        (self.writer, self.call_again_at, self.doom) = (Some(key), None, None);
    }

    /// Whether the peer has said that it is suspended.
    pub fn is_absent(&self) -> bool {
        self.absence.as_ref().is_some_and(|absence| absence.0.is_announced())
    }

    /// Also if this side has resumed, and has not reached the peer's host since.
    pub fn may_be_absent(&self) -> bool {
        self.is_absent() || self.absence.is_some() && !self.is_reached
    }

    /// Whether the peer's host is not known to have our stream up to `end`.
    pub fn lacks(&self, end: u64) -> bool {
        self.delivered.max(self.outbound.acked()) < end
    }

    pub fn is_beyond_saving(&self) -> bool {
        self.doom.as_ref().is_some_and(|doom| doom.is_final)
    }
}

/// The sessions, by the engine's numbers.
#[derive(Default)]
pub(super) struct Peers {
    slots: Vec<Slot>,
    /// The peers' nonces in the sessions that ended last, whose stragglers must not start others.
    ended: VecDeque<u64>,
}

/// As many as can wait in a listener's queue, by default.
const MAX_ENDED: usize = 4096;

#[derive(Default)]
struct Slot {
    session: Option<Box<Session>>,

    acquaintance: Acquaintance,
}

impl Peers {
    #[inline(always)]
    pub fn get(&mut self, peer: PeerId) -> Option<&mut Session> {
        self.slots.get_mut(peer.index())?.session.as_deref_mut()
    }

    fn slot(&mut self, peer: PeerId) -> &mut Slot {
        if self.slots.len() <= peer.index() {
            self.slots.resize_with(peer.index() + 1, Slot::default);
        }
        &mut self.slots[peer.index()]
    }

    pub fn insert(&mut self, peer: PeerId, session: Box<Session>) -> &mut Session {
        self.slot(peer).session.insert(session)
    }

    pub fn acquaintance(&mut self, peer: PeerId) -> &mut Acquaintance {
        &mut self.slot(peer).acquaintance
    }

    pub fn ids(&self) -> Vec<PeerId> {
        self.iter().map(|(peer, _)| peer).collect()
    }

    pub fn remove(&mut self, peer: PeerId) -> Option<Box<Session>> {
        let session = self.slots.get_mut(peer.index())?.session.take()?;
        if session.peer_nonce != 0 {
            self.ended.truncate(MAX_ENDED - 1);
            self.ended.push_front(session.peer_nonce);
        }
        Some(session)
    }

    pub fn has_ended(&self, peer_nonce: u64) -> bool {
        self.ended.contains(&peer_nonce)
    }

    /// Forgets a peer that has no session. Returns whether it had none.
    pub fn release(&mut self, peer: PeerId) -> bool {
        let Some(slot) = self.slots.get_mut(peer.index()) else { return true };
        slot.session.is_none().then(|| *slot = Slot::default()).is_some()
    }

    pub fn iter(&self) -> impl Iterator<Item = (PeerId, &Session)> {
        (0..).zip(&self.slots).filter_map(|(number, slot)| Some((PeerId(number), slot.session.as_deref()?)))
    }

    /// The first number that no session has had.
    pub fn unused(&self) -> PeerId {
        PeerId(self.slots.len() as u32)
    }
}
