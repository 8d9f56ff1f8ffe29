//! What lies between the stepped nodes: connections, the frames on them, and what can befall those.

use std::collections::VecDeque;

use fabric_core::IoVec;
use fabric_engine::transport::Token;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        ((mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb) >> 32) as usize % bound
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

pub enum Body {
    Copied(Vec<u8>),
    /// It is read only as it is delivered, so that an early completion shows.
    Lent(Vec<IoVec>, Token),
}

pub struct Frame {
    pub header: Vec<u8>,
    pub body: Body,
    pub len: usize,
    /// How much has been delivered, once it has begun.
    pub delivered: Option<usize>,
}

impl Frame {
    pub fn bytes(&self, from: usize, len: usize) -> Vec<u8> {
        match &self.body {
            Body::Copied(bytes) => bytes[from..][..len].to_vec(),
            Body::Lent(segments, _) => gather(segments, from, len),
        }
    }

    pub fn take_copy(&mut self) {
        self.body = Body::Copied(self.bytes(0, self.len));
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

pub enum Notice {
    Connected,
    Released(Token),
    /// With the peer's token for its exposure, and the room.
    Pull(Token, u64, Vec<IoVec>),
}

/// One node's end of a connection.
#[derive(Default)]
pub struct End {
    pub node: usize,
    pub inbound: VecDeque<Frame>,
    pub notices: Vec<Notice>,
    pub exposed: Vec<(Token, Vec<IoVec>)>,
    /// Its node knows that the connection is over.
    pub has_left: bool,
}

pub struct Connection {
    ends: [End; 2],
    /// Each end fails its peer once it has taken what is left for it.
    pub is_broken: bool,
}

impl Connection {
    /// The end of `node`, and the other.
    pub fn ends(&mut self, node: usize) -> [&mut End; 2] {
        let [first, second] = &mut self.ends;
        if first.node == node { [first, second] } else { [second, first] }
    }

    /// The other node, unless `node` has no part in it any more.
    pub fn partner_of(&self, node: usize) -> Option<usize> {
        let own = self.ends.iter().position(|end| end.node == node && !end.has_left)?;
        Some(self.ends[1 - own].node)
    }

    /// Keeps the first `kept` frames of each direction at most, and none that needs its sender.
    pub fn cut(&mut self, mut kept: impl FnMut(&End) -> usize) {
        self.is_broken = true;
        for end in &mut self.ends {
            let copied = end.inbound.iter().take_while(|frame| matches!(frame.body, Body::Copied(_))).count();
            end.inbound.truncate(copied.min(kept(end)));
            end.notices.retain(|notice| matches!(notice, Notice::Connected));
            end.exposed.clear();
        }
    }
}

/// How a node's transport ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// All that is on its way is lost.
    Dropped,
    /// Some of it is.
    Killed,
    Drained,
}

pub struct World {
    pub random: Random,
    /// The oldest first.
    pub connections: Vec<Connection>,
    /// Whether each node has a transport that lives.
    pub is_present: Vec<bool>,
}

impl World {
    /// The oldest connection that `node` has with `other`.
    pub fn find(&mut self, node: usize, other: usize) -> Option<&mut Connection> {
        self.connections.iter_mut().find(|connection| connection.partner_of(node) == Some(other))
    }

    pub fn connect(&mut self, node: usize, other: usize) -> &mut Connection {
        if self.find(node, other).is_none() {
            let is_broken = !(self.is_present[node] && self.is_present[other]);
            let ends = [End { node, ..End::default() }, End { node: other, has_left: is_broken, ..End::default() }];
            self.connections.push(Connection { ends, is_broken });
        }
        self.find(node, other).unwrap()
    }

    /// Breaks the connections between two nodes. With `is_clean`, all that was on its way is lost.
    pub fn reset(&mut self, a: usize, b: usize, is_clean: bool) {
        let is_theirs = |it: &&mut Connection| it.partner_of(a) == Some(b) && !it.is_broken;
        for connection in self.connections.iter_mut().filter(is_theirs) {
            connection.cut(|end| if is_clean { 0 } else { self.random.below(end.inbound.len() + 1) });
        }
    }

    pub fn remove(&mut self, node: usize, ending: Ending) {
        self.is_present[node] = false;
        for connection in self.connections.iter_mut().filter(|connection| connection.partner_of(node).is_some()) {
            if ending == Ending::Drained && !connection.is_broken {
                connection.ends(node)[1].inbound.iter_mut().for_each(Frame::take_copy);
            }
            connection.cut(|end| match ending {
                _ if end.node == node => 0,
                Ending::Dropped => 0,
                Ending::Killed => self.random.below(end.inbound.len() + 1),
                Ending::Drained => usize::MAX,
            });
            // One that is killed is still dropped afterwards, and must hear that its peers have gone.
            connection.ends(node)[0].has_left = ending != Ending::Killed;
        }
        self.prune();
    }

    pub fn prune(&mut self) {
        self.connections.retain(|connection| connection.ends.iter().any(|end| !end.has_left));
    }

    /// Whether what `node` starts towards `other` now will find a connection that works.
    pub fn is_sound(&self, node: usize, other: usize) -> bool {
        let is_broken = |it: &Connection| it.is_broken && it.partner_of(node) == Some(other);
        self.is_present[other] && !self.connections.iter().any(is_broken)
    }

    /// Whether no poll would bring anything.
    pub fn is_still(&self) -> bool {
        let is_still = |end: &End| end.inbound.is_empty() && end.notices.is_empty();
        self.connections.iter().all(|connection| !connection.is_broken && connection.ends.iter().all(is_still))
    }

    pub fn exposures(&self) -> usize {
        self.connections.iter().flat_map(|connection| &connection.ends).map(|end| end.exposed.len()).sum()
    }
}
