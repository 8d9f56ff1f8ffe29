//! The protocol of one endpoint. It has no lock or socket: it is stepped from outside.

mod aliases;
mod closing;
mod connection;
mod credit;
mod datagrams;
mod detach;
mod errands;
mod failure;
mod first_injects;
mod inbound;
mod initiate;
mod lane;
mod link;
mod native;
mod operation;
mod peers;
mod receive;
mod region;
mod reports;
mod route;
mod sink;
mod station;
mod statistics;
mod status;
mod suspension;
mod sweep;
mod target;
mod thresholds;
mod transmit;

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use fabric_core::provider::Reporter;
use fabric_core::{Address, EndpointType, Fault, Info, Result};
use rustix::process::{Resource, getrlimit};
use slab::Slab;

pub(crate) use closing::{COURTESY, Linger};
use connection::Reception;
pub(crate) use connection::{Announcer, Caller};
use errands::{Acknowledgements, Errands};
pub(crate) use lane::{Lane, LaneId, LaneState};
use link::Link;
pub(crate) use link::Medium;
use native::Native;
use operation::Operation;
use peers::Peers;
use receive::Fetch;
pub(crate) use receive::{Membership, Pool};
pub(crate) use region::{RegionEntry, RegionSource};
pub(crate) use reports::{Count, Origin, Reports, Tally};
pub use route::Routes;
use station::Stations;
pub(crate) use station::{Station, StationId};
use statistics::Totals;
use suspension::Departure;
use target::Loan;
pub use thresholds::Thresholds;

use crate::address_table::AddressTable;
use crate::key::Key;
use crate::peer::{Canonical, Config, PeerId, Sessions};
use crate::progress::Watcher;

/// The most callers that may be slow to say who they are, and the part of the file descriptors that they may hold.
const MAX_NEWCOMERS: u64 = 1024;
const NEWCOMERS_SHARE: u64 = 4;

pub(crate) struct Engine {
    link: Link,
    state: State,
    errands: Errands,
    departure: Departure,
}

/// All that is not a carrier, and so can be a carrier's sink.
pub(crate) struct State {
    peers: Peers,
    /// Whether the sessions' machine may have something for the carriers.
    has_errands: bool,
    acknowledgements: Acknowledgements,
    /// Whether a peer may have several addresses, and whether one has called that the address vector did not know.
    has_aliases: bool,
    has_strangers: bool,
    /// Each address is probed once in a round.
    probe_round: u32,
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

    /// Whether a peek has found nothing since a peer last asked for an advance of credit.
    has_peeked_in_vain: bool,
    /// Datagrams are dropped where other messages would wait at their sender.
    is_lossy: bool,
    received: u64,
    unexpected: u64,
    /// The peers that have frames waiting to go.
    ready: Vec<PeerId>,
    chores: Vec<Chore>,
    /// Where the bytes go that nobody wants.
    waste: Vec<u8>,
    /// What would go to a peer waits, or is refused.
    is_suspended: bool,
    /// It polls only to get its last frames out.
    is_closing: bool,
    /// Why every call is refused: a peer has seen a later state of this process.
    outdated: Option<Box<Fault>>,
}

/// What the sink needs from a carrier, and cannot ask for while that is calling it.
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

impl Engine {
    pub(crate) fn new(
        medium: Medium,
        info: &Info,
        (key, canonical): (Option<Key>, Canonical),
        regions: RegionSource,
        watcher: Watcher,
    ) -> Result<Self> {
        let (own, mut link) = (medium.address(), Link::new(medium)?);
        let has_aliases = own.as_socket().is_some() && info.endpoint.kind == EndpointType::RDM;
        let share = getrlimit(Resource::Nofile).current.map_or(MAX_NEWCOMERS, |limit| limit / NEWCOMERS_SHARE);
        let config = Config {
            key,
            canonical,
            peer_timeout: fabric_core::settings::peer_timeout()?,
            suspend_limit: fabric_core::suspension::absence_limit()?,
            is_for_connections: info.endpoint.kind == EndpointType::MSG,
            routes: link.routes.list.iter().map(|route| route.properties.has_accesses).collect(),
            max_newcomers: share.clamp(1, MAX_NEWCOMERS) as usize,
        };
        let state = State {
            peers: Peers::new(Sessions::new(own, config)),
            has_errands: false,
            acknowledgements: Acknowledgements::default(),
            has_aliases,
            has_strangers: false,
            probe_round: 1,
            sweep_after: 0,
            past_traffic: Totals::default(),
            stations: Stations::new(Station::new(info, regions)),
            receive_contexts: (info.endpoint.kind != EndpointType::MSG).into(),
            reception: Reception::default(),
            operations: Slab::new(),
            fetches: Slab::new(),
            loans: Slab::new(),
            native: Native::default(),
            atomic_unit: link.routes.list.iter_mut().find_map(|route| route.carrier.remote_memory()?.atomic_unit()),
            lanes: Vec::new(),
            free_lanes: Vec::new(),
            tallies: Slab::new(),
            kept: 0,
            has_peeked_in_vain: false,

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
        Ok(Self { link, state, errands: Errands::new(watcher), departure: Departure::default() })
    }

    /// Replaces a medium that has never been used.
    pub(crate) fn replace_medium(&mut self, medium: Medium) -> Result<()> {
        let (own, link) = (medium.address(), Link::new(medium)?);
        self.state
            .peers
            .sessions
            .rename(own, link.routes.list.iter().map(|route| route.properties.has_accesses).collect());
        self.link = link;
        Ok(())
    }

    /// Gets what transfers need. It can be called again, whether or not it succeeded.
    pub(crate) fn enable(&mut self) -> Result<()> {
        self.link.routes.enable()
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

    pub(crate) fn address(&self) -> &Address {
        self.state.peers.address(PeerId::SELF)
    }

    /// What can be slept on after [`arm`](Self::arm), unless the endpoint is suspended.
    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        (!self.state.is_suspended).then(|| self.link.descriptor())
    }

    /// Takes in what has arrived, and answers it.
    #[inline(always)]
    pub(crate) fn progress(&mut self) {
        if !self.state.is_suspended {
            self.link.poll(&mut self.state);
            self.answer();
        }
    }

    #[inline(always)]
    pub(crate) fn flush(&mut self) {
        if !self.state.is_suspended {
            self.link.routes.flush();
        }
    }

    /// Sends at once whatever the last step has queued.
    #[inline(always)]
    pub(crate) fn answer(&mut self) {
        let state = &self.state;
        if !(state.ready.is_empty() & state.chores.is_empty() & !state.has_errands || state.is_suspended) {
            self.pump();
            self.link.routes.flush();
        }
    }
}
