//! What lies between the stepped nodes: addresses, connections, the frames on them, and what can befall those.

use std::collections::{HashSet, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use fabric_core::{Address, IoVec};
use fabric_engine::carrier::{Calls, Cause, SMALL_PAYLOAD_LEN, SocketPair, Token};

pub const PEER_TIMEOUT: Duration = Duration::from_secs(60);

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() >> 32) as usize % bound
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// Where a node stands in the network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Place {
    /// It has two addresses, and knows itself by the first.
    #[default]
    Open,
    /// It has the same private address as all others of its kind, and two forwarded ones.
    Forwarded,
    /// It has a private address of its own, which leads nowhere.
    Masqueraded,
    /// A firewall drops calls to it, or refuses them.
    Dropping,
    Rejecting,
}

impl Place {
    pub fn takes_calls(self) -> bool {
        matches!(self, Self::Open | Self::Forwarded)
    }
}

fn socket(network: u8, node: usize) -> SocketAddr {
    ([10, network, (node >> 8) as u8, node as u8], 7471).into()
}

/// The first address of a node that is in the open.
pub fn address_of(node: usize) -> Address {
    socket(0, node).into()
}

/// Where a node listens on a rail. Each rail is a network.
pub fn rail_address(rail: usize, node: usize) -> SocketAddr {
    socket(if rail == 0 { 0 } else { FIRST_RAIL + rail as u8 }, node)
}

const FIRST_RAIL: u8 = 100;

pub fn node_of(address: &Address) -> usize {
    let SocketAddr::V4(socket) = address.as_socket().unwrap() else { unreachable!("every address is IPv4") };
    u32::from(*socket.ip()) as usize & 0xffff
}

pub enum Body {
    Copied(Vec<u8>),
    /// It is read only as it leaves, so that an early completion shows.
    Lent(Vec<IoVec>, Token),
}

pub struct Frame {
    pub header: Vec<u8>,
    pub body: Body,
    pub len: usize,
}

impl Frame {
    pub fn bytes(&self, from: usize, len: usize) -> Vec<u8> {
        match &self.body {
            Body::Copied(bytes) => bytes[from..][..len].to_vec(),
            Body::Lent(segments, _) => gather(segments, from, len),
        }
    }
}

pub fn gather(segments: &[IoVec], mut from: usize, len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len);
    for segment in segments.iter().filter(|segment| segment.len > 0) {
        // SAFETY: the engine vouches for what it sends, lends or exposes.
        let rest = &unsafe { std::slice::from_raw_parts(segment.base, segment.len) }[from.min(segment.len)..];
        from -= segment.len - rest.len();
        bytes.extend_from_slice(&rest[..rest.len().min(len - bytes.len())]);
    }
    assert_eq!(bytes.len(), len);
    bytes
}

/// What a host has taken, and its node has not read.
pub enum Piece {
    Whole(Vec<u8>, Vec<u8>),
    Begin(Vec<u8>, usize),
    More(Vec<u8>),
}

/// One node's end of a connection.
#[derive(Default)]
pub struct End {
    pub node: usize,
    /// All that it has sent, how many of those have reached the other host, and how much of the next.
    pub frames: Vec<Frame>,
    pub moved: (usize, Option<usize>),
    pub inbound: VecDeque<Piece>,
    /// How many frames it has read, and how much of the next.
    pub read: (usize, Option<usize>),
    pub exposed: Vec<(Token, Vec<IoVec>)>,
    /// Each with the peer's token for its exposure, and the room.
    pub pulls: Vec<(Token, u64, Vec<IoVec>)>,
    /// Its node knows of it, has shut it down, has heard of its end, has closed it.
    pub is_known: bool,
    pub is_shut: bool,
    pub is_reported: bool,
    pub is_closed: bool,
    /// Why nothing more will come than it has.
    pub cause: Option<Cause>,
    /// The other end has gone unheard, at this time.
    pub half_open_since: Option<Instant>,
    /// After how long a silence it gives up, if that is not the peer timeout.
    pub patience: Option<Duration>,
}

/// The dialler's end comes first.
pub struct Connection {
    pub ends: [End; 2],
    pub sockets: SocketPair,
    pub is_open: bool,
    pub rail: usize,
    /// Whether the address leads to the second end's node at all.
    is_routed: bool,
}

#[derive(Default)]
pub struct Host {
    pub place: Place,
    /// `None` while no process is there.
    pub calls: Option<Calls>,
    /// Counts its processes.
    pub life: usize,
}

/// No packet passes between two nodes, on one rail or on any.
struct Outage {
    nodes: [usize; 2],
    rail: Option<usize>,
    since: Instant,
    until: Instant,
}

pub struct World {
    pub random: Random,
    pub now: Instant,
    /// The oldest first. One that both ends have closed is `None`.
    pub connections: Vec<Option<Connection>>,
    pub hosts: Vec<Host>,
    outages: Vec<Outage>,
    /// Whether a suspended node's host refuses callers, as a device that is closed does.
    pub refuses_when_suspended: bool,
    /// The CQ data of each message that a node's engine has been given whole.
    pub arrived: HashSet<u64>,
    pub pieces_moved: usize,
    /// How many rails each node has.
    pub rails: usize,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let (connections, hosts, outages, arrived) = Default::default();
        Self {
            random: Random(seed),
            now: Instant::now(),
            connections,
            hosts,
            outages,
            refuses_when_suspended: false,
            arrived,
            pieces_moved: 0,
            rails: 1,
        }
    }

    pub fn host(&mut self, node: usize) -> &mut Host {
        self.hosts.resize_with(self.hosts.len().max(node + 1), Host::default);
        &mut self.hosts[node]
    }

    /// What a node calls itself.
    pub fn name(&mut self, node: usize) -> Address {
        match self.host(node).place {
            Place::Forwarded => socket(9, 0xffff).into(),
            Place::Masqueraded => socket(9, node).into(),
            _ => address_of(node),
        }
    }

    /// The two addresses that others know a node by.
    pub fn addresses(&mut self, node: usize) -> [Address; 2] {
        match self.host(node).place {
            Place::Open => [address_of(node), socket(1, node).into()],
            Place::Forwarded => [socket(1, node).into(), socket(2, node).into()],
            _ => [self.name(node), self.name(node)],
        }
    }

    pub fn dial(&mut self, (from, own_rail): (usize, usize), to: &Address) -> usize {
        let (local, to) = (to.as_socket().unwrap(), node_of(to));
        let is_translated = matches!(self.host(from).place, Place::Forwarded | Place::Masqueraded);
        let remote = SocketAddr::new(
            if is_translated { socket(8, from) } else { rail_address(own_rail, from) }.ip(),
            10_000 + self.connections.len() as u16,
        );
        let rail = (1..self.rails).find(|&rail| local == rail_address(rail, to)).unwrap_or(0);
        let is_routed = local != socket(9, to) && self.host(to).place != Place::Dropping && rail == own_rail;
        let ends = [End { node: from, is_known: true, ..End::default() }, End { node: to, ..End::default() }];
        self.connections.push(Some(Connection {
            ends,
            sockets: SocketPair { local, remote },
            is_open: false,
            rail,
            is_routed,
        }));
        self.connections.len() - 1
    }

    pub fn get(&mut self, number: usize) -> &mut Connection {
        self.connections[number].as_mut().unwrap()
    }

    /// The connections between two nodes that work, each with the side of the first.
    pub fn between(&self, node: usize, other: usize) -> Vec<(usize, usize)> {
        let works = |it: &Connection| it.is_open && it.ends.iter().all(|end| end.cause.is_none() && !end.is_closed);
        let side = |it: &Connection| (0..2).find(|&side| (it.ends[side].node, it.ends[1 - side].node) == (node, other));
        self.connections
            .iter()
            .enumerate()
            .filter_map(|(number, it)| Some((number, side(it.as_ref().filter(|it| works(it))?)?)))
            .collect()
    }

    /// Resets the connections between two nodes. What is on its way is lost, and what a host has taken is not.
    pub fn reset(&mut self, node: usize, other: usize) {
        for (number, _) in self.between(node, other) {
            for end in &mut self.get(number).ends {
                end.cause = Some(Cause::Closed);
            }
        }
    }

    pub fn begin_outage(&mut self, nodes: [usize; 2], duration: Duration) {
        self.outages.push(Outage { nodes, rail: None, since: self.now, until: self.now + duration });
    }

    /// Cuts one rail between two nodes, unless another is cut. Returns whether it has.
    pub fn cut_rail(&mut self, nodes: [usize; 2], rail: usize, duration: Duration) -> bool {
        let is_theirs = |it: &Outage| it.until > self.now && nodes.iter().all(|node| it.nodes.contains(node));
        let is_whole = !self.outages.iter().any(is_theirs);
        self.outages.extend(is_whole.then(|| Outage {
            nodes,
            rail: Some(rail),
            since: self.now,
            until: self.now + duration,
        }));
        is_whole
    }

    pub fn outages_end(&self) -> Instant {
        self.outages.iter().map(|outage| outage.until).fold(self.now, Instant::max)
    }

    /// Since when no packet has passed between the ends of a connection.
    pub fn cut_since(&self, connection: &Connection) -> Option<Instant> {
        let [one, other] = [0, 1].map(|side| connection.ends[side].node);
        let is_theirs =
            |it: &&Outage| it.until > self.now && one != other && [[one, other], [other, one]].contains(&it.nodes);
        let is_on_rail = |it: &&Outage| it.rail.is_none_or(|rail| rail == connection.rail);
        self.outages.iter().filter(is_theirs).filter(is_on_rail).map(|outage| outage.since).min()
    }

    /// The node's process has gone, and its host closes what it had.
    pub fn kill(&mut self, node: usize) {
        (self.host(node).calls, self.host(node).life) = (None, self.host(node).life + 1);
        for number in 0..self.connections.len() {
            for side in 0..2 {
                let is_its = |it: &Connection| {
                    it.ends[side].node == node && !it.ends[side].is_closed && (side == 0 || it.is_open)
                };
                if self.connections[number].as_ref().is_some_and(is_its) {
                    self.close(number, side);
                }
            }
        }
    }

    pub fn close(&mut self, number: usize, side: usize) {
        let is_cut = self.cut_since(self.connections[number].as_ref().unwrap()).is_some();
        let (is_unheard, now) = (is_cut && self.random.below(2) == 0, self.now);
        let connection = self.get(number);
        let end = &mut connection.ends[side];
        // The host goes on sending what it has a copy of.
        let unsent =
            end.frames.iter().skip(end.moved.0).take_while(|frame| matches!(frame.body, Body::Copied(_))).count();
        end.frames.truncate(end.moved.0 + if is_unheard { 0 } else { unsent });
        (end.is_closed, end.exposed, end.pulls) = (true, Vec::new(), Vec::new());
        connection.ends[1 - side].half_open_since = is_unheard.then_some(now);
        if !connection.is_open || connection.ends[1 - side].is_closed {
            self.connections[number] = None;
        }
    }

    /// Lets the hosts at the ends of a connection do some of their work.
    pub fn run(&mut self, number: usize) {
        let Some(mut connection) = self.connections[number].take() else { return };
        match self.cut_since(&connection) {
            Some(since) if connection.is_open && self.now >= since + PEER_TIMEOUT => {
                for end in &mut connection.ends {
                    end.cause.get_or_insert(Cause::Silent);
                }
            }
            // An end finds out only if it has something on its way.
            Some(since) => {
                let is_waiting =
                    |end: &End| end.moved.0 < end.frames.len() && end.patience.is_some_and(|it| self.now >= since + it);
                for side in (0..2).filter(|_| connection.is_open) {
                    if is_waiting(&connection.ends[side]) && connection.ends[side].cause.is_none() {
                        connection.ends[side].cause = Some(Cause::Unreachable);
                    }
                }
            }
            None if connection.is_open => (0..2).for_each(|side| self.transfer(&mut connection, side)),
            None if connection.is_routed && connection.ends[0].cause.is_none() => {
                let host = &self.hosts[connection.ends[1].node];
                match host.calls.filter(|_| host.place != Place::Rejecting) {
                    Some(Calls::Accept) => connection.is_open = true,
                    Some(Calls::Defer) if !self.refuses_when_suspended => {}
                    _ => connection.ends[0].cause = Some(Cause::Refused),
                }
            }
            None => {}
        }
        self.connections[number] = Some(connection);
    }

    fn transfer(&mut self, connection: &mut Connection, side: usize) {
        let [from, to] = connection.ends.get_disjoint_mut([side, 1 - side]).unwrap();
        if to.is_closed || to.is_shut || to.cause.is_some() {
            // It hears of that after all that was sent to it, or else when it sends, or by a keepalive.
            let has_all = to.moved.0 == to.frames.len() || to.cause.is_some();
            let finds_out = |since| from.moved.0 < from.frames.len() || self.now >= since + PEER_TIMEOUT;
            if has_all && from.half_open_since.is_none_or(finds_out) {
                from.cause.get_or_insert(Cause::Closed);
            }
            return;
        }
        for _ in 0..self.random.below(6) {
            let Some(frame) = from.frames.get(from.moved.0).filter(|_| from.cause.is_none() || from.is_shut) else {
                return;
            };
            let (piece, done) = match from.moved.1 {
                None if frame.len <= SMALL_PAYLOAD_LEN || self.random.below(3) == 0 => {
                    (Piece::Whole(frame.header.clone(), frame.bytes(0, frame.len)), frame.len)
                }
                None => (Piece::Begin(frame.header.clone(), frame.len), 0),
                Some(done) => {
                    let len = (1 + self.random.below(frame.len.min(90_000))).min(frame.len - done);
                    (Piece::More(frame.bytes(done, len)), done + len)
                }
            };
            to.inbound.push_back(piece);
            self.pieces_moved += 1;
            from.moved = if done == frame.len { (from.moved.0 + 1, None) } else { (from.moved.0, Some(done)) };
        }
    }

    pub fn exposures(&self) -> usize {
        self.connections.iter().flatten().flat_map(|connection| &connection.ends).map(|end| end.exposed.len()).sum()
    }
}
