//! The protocol over one transport. It has no lock, clock or socket: it is stepped from outside.

mod closing;
mod connection;
mod credit;
mod failure;
mod inbound;
mod initiate;
mod lane;
mod legacy;
mod link;
mod native;
mod operation;
mod peers;
mod receive;
mod reports;
mod station;
mod statistics;
mod status;
mod suspension;
mod sweep;
mod target;
mod thresholds;
mod transmit;
mod trust;

use std::sync::{Arc, Mutex};

use fabric_core::provider::Reporter;
use fabric_core::{Address, EndpointType, Fault, Info, Result};
use hashbrown::HashMap;
use slab::Slab;

use connection::Reception;
pub(crate) use connection::{Announcer, Caller};
pub(crate) use lane::{Lane, LaneId, LaneState};
use legacy::LegacyKey;
use link::Link;
use native::Native;
use operation::Operation;
use peers::Peers;
use receive::{Bytes, Fetch};
pub(crate) use receive::{Membership, Pool};
pub(crate) use reports::{Origin, Reports, Tally};
use station::Stations;
pub(crate) use station::{Station, StationId};
use statistics::Totals;
use target::Loan;
pub use thresholds::Thresholds;

use crate::Key;
use crate::objects::{AddressTable, RegionSource};
use crate::transport::{PeerId, Transport};

/// The protocol over one transport.
pub(crate) struct Engine<T> {
    link: Link<T>,
    state: State,
}

/// All that is not the transport, and so can be its sink.
pub(crate) struct State {
    peers: Peers,
    /// What peers must have, before anything else passes.
    key: Option<Key>,
    /// After how many comings and goings the next sweep is due.
    sweep_after: usize,
    /// What was sent to peers that have been forgotten.
    past_traffic: Totals,
    stations: Stations,
    /// How many stations, from the first on, take frames from anyone.
    receive_contexts: u32,
    reception: Reception,
    /// What this side has initiated, by the number that goes on the wire.
    operations: Slab<Operation>,
    /// Offers that were matched, by the number that goes on the wire.
    fetches: Slab<Fetch>,
    loans: Slab<Loan>,
    native: Native,
    atomic_unit: Option<&'static Mutex<()>>,
    /// One for each completion queue.
    lanes: Vec<Lane>,
    free_lanes: Vec<LaneId>,
    tallies: Slab<Tally>,
    /// The cost of the unexpected messages.
    kept: usize,
    legacies: HashMap<LegacyKey, Bytes>,
    /// Datagrams are dropped where other messages would wait at their sender.
    is_lossy: bool,
    received: u64,
    unexpected: u64,
    /// The peers that have frames waiting to go.
    ready: Vec<PeerId>,
    chores: Vec<Chore>,
    /// Where the bytes go that nobody wants.
    waste: Vec<u8>,
    /// The transport is left alone, and what would go to it waits or is refused.
    is_suspended: bool,
    /// It polls only to get its last injects out.
    is_closing: bool,
    /// Why every call is refused: a peer has seen a later state of this process.
    outdated: Option<Box<Fault>>,
}

/// What the sink needs from the transport, and cannot ask for while the transport is calling it.
enum Chore {
    Conceal(PeerId, u32),
    Disconnect(PeerId, Box<Fault>),
    Sweep,
}

impl Chore {
    fn peer(&self) -> Option<PeerId> {
        match *self {
            Self::Conceal(peer, _) | Self::Disconnect(peer, _) => Some(peer),
            Self::Sweep => None,
        }
    }
}

impl<T: Transport> Engine<T> {
    pub(crate) fn new(transport: T, info: &Info, key: Option<Key>, regions: RegionSource) -> Self {
        let state = State {
            peers: Peers::new(transport.address(), key.is_none()),
            key,
            sweep_after: 0,
            past_traffic: Totals::default(),
            stations: Stations::new(Station::new(info, regions)),
            receive_contexts: (info.endpoint.kind != EndpointType::MSG).into(),
            reception: Reception::default(),
            operations: Slab::new(),
            fetches: Slab::new(),
            loans: Slab::new(),
            native: Native::default(),
            atomic_unit: transport.atomic_unit(),
            lanes: Vec::new(),
            free_lanes: Vec::new(),
            tallies: Slab::new(),
            kept: 0,
            legacies: HashMap::new(),
            is_lossy: info.endpoint.kind == EndpointType::DGRAM,
            received: 0,
            unexpected: 0,
            ready: Vec::new(),
            chores: Vec::new(),
            waste: Vec::new(),
            is_suspended: false,
            is_closing: false,
            outdated: None,
        };
        Self { link: Link::new(transport), state }
    }

    /// Replaces a transport that has never been used.
    pub(crate) fn replace_transport(&mut self, transport: T) {
        self.state.peers = Peers::new(transport.address(), self.state.key.is_none());
        self.link.transport = transport;
    }

    pub(crate) fn bind_table(&mut self, table: Arc<AddressTable>) -> Result<()> {
        self.state.peers.bind(table)
    }

    pub(crate) fn is_for_connections(&self) -> bool {
        self.state.receive_contexts == 0
    }

    /// Says where a station reports from now on.
    pub(crate) fn bind(&mut self, station: StationId, reports: Reports, events: Option<Reporter>) {
        let station = &mut self.state.stations[station];
        station.reports = reports;
        if let Some(connection) = &mut station.connection {
            connection.events = events;
        }
    }

    pub(crate) fn address(&self) -> Address {
        self.link.transport.address()
    }

    #[inline(always)]
    pub(crate) fn transport(&mut self) -> &mut T {
        &mut self.link.transport
    }

    /// Takes in what has arrived, and answers it.
    #[inline(always)]
    pub(crate) fn progress(&mut self) {
        if !self.state.is_suspended {
            self.link.transport.poll(&mut self.state);
            self.answer();
        }
    }

    #[inline(always)]
    pub(crate) fn flush(&mut self) {
        if !self.state.is_suspended {
            self.link.transport.flush();
        }
    }

    /// Sends at once whatever the last step has queued.
    #[inline(always)]
    fn answer(&mut self) {
        if !(self.state.ready.is_empty() & self.state.chores.is_empty() || self.state.is_suspended) {
            self.pump();
            self.link.transport.flush();
        }
    }
}
