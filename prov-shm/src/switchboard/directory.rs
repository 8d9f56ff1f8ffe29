//! The connections, and the indexes that find one without a look at the rest.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use fabric_core::sync::Unshared;
use fabric_core::{Address, Error};
use fabric_engine::transport::PeerId;
use hashbrown::DefaultHashBuilder;
use slab::Slab;

use crate::greeting::Terms;
use crate::lane::Lane;

/// The number of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Line(pub(super) u32);

pub(crate) struct Connection {
    pub(super) socket: Unshared,
    /// Orders the connections by age.
    pub(super) serial: u64,
    pub(super) greeted: bool,
    /// Whether the side that dialled has said that its greeting will be late.
    pub(super) is_excused: bool,
    pub process: Option<libc::pid_t>,
    address: Option<Address>,
    peer: Option<PeerId>,
    /// The lane of a greeting, until the transport takes it.
    pub lane: Option<Box<(Lane, Terms)>>,
    /// Why nothing more will be heard.
    pub ended: Option<Error>,
}

impl Connection {
    /// The address that was dialled, or else the one in the greeting.
    pub fn address(&self) -> Option<&Address> {
        self.address.as_ref()
    }

    pub fn peer(&self) -> Option<PeerId> {
        self.peer
    }

    /// Whether no lane has gone either way.
    pub fn is_unused(&self) -> bool {
        self.peer.is_none() && self.lane.is_none()
    }
}

/// Lines by a number that several may have.
#[derive(Default)]
struct Index(BTreeSet<(u32, Line)>);

impl Index {
    fn find(&self, number: u32) -> impl Iterator<Item = Line> {
        self.0.range((number, Line(0))..=(number, Line(u32::MAX))).map(|entry| entry.1)
    }
}

/// Each list of lines that it gives has the oldest first.
#[derive(Default)]
pub(crate) struct Directory {
    connections: Slab<Connection>,
    serials: u64,
    by_peer: Index,
    by_address: Index,
    hasher: DefaultHashBuilder,
    /// Has every line that has a lane to take or has ended.
    eventful: BTreeSet<Line>,
}

impl Directory {
    pub fn len(&self) -> usize {
        self.connections.len()
    }

    pub fn get(&self, line: Line) -> Option<&Connection> {
        self.connections.get(line.0 as usize)
    }

    pub fn get_mut(&mut self, line: Line) -> Option<&mut Connection> {
        self.connections.get_mut(line.0 as usize)
    }

    pub fn has_ended(&self, line: Line) -> bool {
        self.get(line).is_none_or(|connection| connection.ended.is_some())
    }

    /// The peer of a line, and its address.
    pub fn party(&self, line: Line) -> Option<(PeerId, Address)> {
        self.get(line).and_then(|connection| connection.peer.zip(connection.address.clone()))
    }

    pub fn all(&self) -> Vec<Line> {
        self.pick(self.connections.iter().map(|entry| Line(entry.0 as u32)), |_| true)
    }

    pub fn of_peer(&self, peer: PeerId, wanted: impl Fn(&Connection) -> bool) -> Vec<Line> {
        self.pick(self.by_peer.find(peer.0), wanted)
    }

    pub fn at(&self, address: &Address) -> Vec<Line> {
        self.pick(self.by_address.find(self.hash(address)), |connection| connection.address() == Some(address))
    }

    /// The lines with a lane to take that are `wanted`.
    pub fn offering(&self, wanted: impl Fn(&Connection) -> bool) -> Vec<Line> {
        self.pick(self.eventful.iter().copied(), |connection| connection.lane.is_some() && wanted(connection))
    }

    pub fn ended(&self) -> Vec<Line> {
        self.pick(self.eventful.iter().copied(), |connection| connection.ended.is_some())
    }

    pub fn take_lane(&mut self, line: Line) -> Option<Box<(Lane, Terms)>> {
        if !self.has_ended(line) {
            self.eventful.remove(&line);
        }
        self.get_mut(line)?.lane.take()
    }

    /// Gives the line a peer, or none. Returns the one that it had.
    pub fn assign(&mut self, line: Line, peer: Option<PeerId>) -> Option<PeerId> {
        let before = std::mem::replace(&mut self.get_mut(line)?.peer, peer);
        before.inspect(|before| _ = self.by_peer.0.remove(&(before.0, line)));
        self.by_peer.0.extend(peer.map(|peer| (peer.0, line)));
        before
    }

    pub(super) fn insert(&mut self, socket: Unshared, process: Option<libc::pid_t>) -> Line {
        self.serials += 1;
        Line(self.connections.insert(Connection {
            socket,
            serial: self.serials,
            greeted: false,
            is_excused: false,
            process,
            address: None,
            peer: None,
            lane: None,
            ended: None,
        }) as u32)
    }

    /// Gives the line an address, unless it has one.
    pub(super) fn name(&mut self, line: Line, address: Address) {
        let hash = self.hash(&address);
        if let Some(connection) = self.get_mut(line).filter(|connection| connection.address.is_none()) {
            connection.address = Some(address);
            self.by_address.0.insert((hash, line));
        }
    }

    /// The line has been given a lane, or has ended.
    pub(super) fn note_event(&mut self, line: Line) {
        self.eventful.insert(line);
    }

    pub(super) fn remove(&mut self, line: Line) -> Option<Connection> {
        self.assign(line, None);
        self.eventful.remove(&line);
        let connection = self.connections.try_remove(line.0 as usize)?;
        connection.address().inspect(|address| _ = self.by_address.0.remove(&(self.hash(address), line)));
        Some(connection)
    }

    fn hash(&self, address: &Address) -> u32 {
        self.hasher.hash_one(address) as u32
    }

    fn pick(&self, lines: impl Iterator<Item = Line>, wanted: impl Fn(&Connection) -> bool) -> Vec<Line> {
        let mut lines: Vec<_> = lines.filter(|&line| self.get(line).is_some_and(&wanted)).collect();
        lines.sort_by_key(|line| self.connections[line.0 as usize].serial);
        lines
    }
}
