//! The protocol of one endpoint. It has no lock or socket: it is stepped from outside.

mod aliases;
mod callers;
mod cancel;
mod closing;
mod connection;
mod contexts;
mod cq_buffer;
mod credit;
mod datagrams;
mod detach;
mod dormant;
mod driver;
mod failure;
mod first_injects;
mod inbound;
mod initiate;
mod mapped;
mod native;
mod operation;
mod operations;
mod patience;
mod peers;
mod receive;
pub(crate) mod referral;
mod region;
mod reports;
mod route;
mod service;
mod short_access;
mod short_send;
mod siblings;
mod sink;
mod statistics;
mod status;
mod stripes;
mod suspension;
mod sweep;
mod target;
mod thresholds;
mod transmit;
mod transport;

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use fabric_core::provider::Reporter;
use fabric_core::{Address, EndpointType, ErrorKind, Fault, Info, Protection, Result};
use rustix::process::{Resource, getrlimit};
use slab::Slab;

use cancel::CancelIndex;
pub(crate) use closing::{COURTESY, Linger};
use connection::Reception;
pub(crate) use connection::{Announcer, Caller};
use contexts::Contexts;
pub(crate) use contexts::{ContextId, EndpointContext};
pub(crate) use cq_buffer::{CqBuffer, CqBufferId, CqBufferState};
use driver::{Acknowledgements, Driver};
use inbound::Inflow;
use native::Holders;
use operations::Operations;
use peers::Peers;
pub(crate) use receive::{Membership, Pool};
use receive::{Rendezvous, SpareRooms};
pub(crate) use region::{RegionEntry, RegionSource};
pub(crate) use reports::{Count, Origin, Reports, Tally};
pub use route::{Rail, Routes};
use service::Followers;
use short_send::ShortSends;
use statistics::{RouteBytes, Totals};
use suspension::Departure;
use target::{Loan, SpareSnapshots};
pub use thresholds::Thresholds;
pub(crate) use transport::Medium;
use transport::Transport;

use crate::address_table::AddressTable;
use crate::key::Keys;
use crate::peer::{Canonical, Config, PeerId, Sessions};
use crate::progress::Watcher;

/// The most callers that may be slow to say who they are, and the part of the file descriptors that they may hold.
const MAX_NEWCOMERS: u64 = 1024;
const NEWCOMERS_SHARE: u64 = 4;

pub(crate) struct Engine {
    transport: Transport,
    state: State,
    driver: Driver,
    departure: Departure,
    /// Those of the carrier that was last sent by.
    short_sends: ShortSends,
}

/// All that is not a carrier, and so can be a carrier's sink.
pub(crate) struct State {
    peers: Peers,
    /// Whether the sessions' machine may have something for the carriers.
    needs_driving: bool,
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
    route_bytes: Vec<RouteBytes>,
    contexts: Contexts,
    /// How many contexts, from the first on, take frames from anyone, and which of them each number in a frame means.
    receive_contexts: u32,
    named_contexts: Vec<Option<ContextId>>,
    reception: Reception,
    /// What this side has initiated, by the number that goes on the wire.
    operations: Operations,
    cancel_index: CancelIndex,
    /// RTSs that were matched, by the number that goes on the wire.
    rndvs: Slab<Rendezvous>,
    loans: Slab<Loan>,
    holders: Holders,
    atomic_unit: Option<&'static Mutex<()>>,
    /// One for each completion queue.
    cq_buffers: Vec<CqBuffer>,
    free_cq_buffers: Vec<CqBufferId>,
    tallies: Slab<Tally>,
    /// The cost of the unexpected messages.
    kept: usize,

    /// Whether a peek has found nothing since a peer last asked for an advance of credit.
    has_peeked_in_vain: bool,
    /// A peer has asked for the progress thread, and the application has not polled since.
    is_interrupted: bool,
    /// Datagrams are dropped where other messages would wait at their sender.
    is_lossy: bool,
    received: u64,
    unexpected: u64,
    /// How many RMA and atomic operations a device has done.
    by_device: u64,
    /// The peers that have frames waiting to go.
    ready: Vec<PeerId>,
    /// Those with which something is being striped.
    striping: Vec<PeerId>,
    chores: Vec<Chore>,
    followers: Followers,
    /// When the senders that hold receives are next looked at.
    displacement_due: Option<Instant>,
    /// Saves each payload that comes in pieces an allocation.
    spare_inflow: Option<Box<Inflow>>,
    spare_snapshots: SpareSnapshots,
    spare_rooms: SpareRooms,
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
        (keys, canonical): (Keys, Canonical),
        regions: RegionSource,
        watcher: Watcher,
    ) -> Result<Self> {
        let (own, mut transport) = (medium.address(), Transport::new(medium)?);
        let is_exposed = |route: &&route::Route| keys.policy.protection.encrypts && !route.properties.is_confidential;
        if let Some(route) = transport.routes.list.iter().find(is_exposed) {
            return Err(Protection::cannot_encrypt(ErrorKind::Unsupported, route.properties.name).into());
        }
        let has_aliases = own.as_socket().is_some() && info.endpoint.kind == EndpointType::RDM;
        let share = getrlimit(Resource::Nofile).current.map_or(MAX_NEWCOMERS, |limit| limit / NEWCOMERS_SHARE);
        let config = Config {
            keys,
            canonical,
            peer_timeout: fabric_core::settings::peer_timeout()?,
            suspend_limit: fabric_core::suspension::absence_limit()?,
            is_for_connections: info.endpoint.kind == EndpointType::MSG,
            routes: transport.routes.describe(),
            max_newcomers: share.clamp(1, MAX_NEWCOMERS) as usize,
        };
        let state = State {
            peers: Peers::new(Sessions::new(own, config), transport.routes.list.iter().any(|it| it.carrier.branches())),
            needs_driving: false,
            acknowledgements: Acknowledgements::default(),
            has_aliases,
            has_strangers: false,
            probe_round: 1,
            sweep_after: 0,
            past_traffic: Totals::default(),
            route_bytes: vec![RouteBytes::default(); transport.routes.list.len()],
            contexts: Contexts::new(EndpointContext::new(info, regions)),
            receive_contexts: (info.endpoint.kind != EndpointType::MSG).into(),
            named_contexts: vec![Some(ContextId::HOME); usize::from(info.endpoint.kind != EndpointType::MSG)],
            reception: Reception::default(),
            operations: Operations::default(),
            cancel_index: CancelIndex::default(),
            rndvs: Slab::new(),
            loans: Slab::new(),
            holders: Holders::default(),
            atomic_unit: transport
                .routes
                .list
                .iter_mut()
                .find_map(|route| route.carrier.remote_memory()?.atomic_unit()),
            cq_buffers: Vec::new(),
            free_cq_buffers: Vec::new(),
            tallies: Slab::new(),
            kept: 0,
            has_peeked_in_vain: false,
            is_interrupted: false,

            is_lossy: info.endpoint.kind == EndpointType::DGRAM,
            received: 0,
            unexpected: 0,
            by_device: 0,
            ready: Vec::new(),
            striping: Vec::new(),
            chores: Vec::new(),
            followers: Followers::default(),
            displacement_due: None,
            spare_inflow: None,
            spare_snapshots: SpareSnapshots::default(),
            spare_rooms: SpareRooms::default(),
            waste: Vec::new(),
            is_suspended: false,
            is_closing: false,
            outdated: None,
        };
        Ok(Self {
            transport,
            state,
            driver: Driver::new(watcher),
            departure: Departure::default(),
            short_sends: ShortSends::none(),
        })
    }

    /// Replaces a medium that has never been used.
    pub(crate) fn replace_medium(&mut self, medium: Medium) -> Result<()> {
        let (own, transport) = (medium.address(), Transport::new(medium)?);
        self.state.peers.sessions.rename(own, transport.routes.describe());
        self.state.route_bytes.resize(transport.routes.list.len(), RouteBytes::default());
        self.transport = transport;
        Ok(())
    }

    /// Gets what transfers need. It can be called again, whether or not it succeeded.
    pub(crate) fn enable(&mut self) -> Result<()> {
        self.transport.routes.enable(self.driver.watcher.has_thread())
    }

    pub(crate) fn bind_table(&mut self, table: Arc<AddressTable>) -> Result<()> {
        self.state.peers.bind(table)
    }

    pub(crate) fn is_for_connections(&self) -> bool {
        self.state.receive_contexts == 0
    }

    /// Says where a context reports from now on.
    pub(crate) fn bind(&mut self, ctx: ContextId, reports: Reports, events: Option<Reporter>) {
        if reports.counts_remote_accesses() {
            // What a peer's device does, the counter would not see.
            for key in self.state.contexts[ctx].target.keys() {
                self.state.revoke_grants(key);
            }
        }
        let ctx = &mut self.state.contexts[ctx];
        ctx.reports = reports;
        if let Some(connection) = &mut ctx.connection {
            connection.events = events;
        }
    }

    /// Whether a forked child could go on with it.
    pub(crate) fn survives_fork(&self) -> bool {
        !self.state.is_suspended && self.transport.routes.list.iter().all(|route| route.properties.survives_fork)
    }

    pub(crate) fn has_peers(&self) -> bool {
        let directory = &self.state.peers.sessions.directory;
        directory.ids().into_iter().any(|peer| directory.has_session(peer))
    }

    pub(crate) fn address(&self) -> &Address {
        self.state.peers.address(PeerId::SELF)
    }

    /// What can be slept on after [`arm`](Self::arm), unless the endpoint is suspended.
    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        (!self.state.is_suspended).then(|| self.transport.descriptor())
    }

    /// Takes in what has arrived, and answers it.
    #[inline(always)]
    pub(crate) fn progress(&mut self) {
        if !self.state.is_suspended {
            self.transport.poll(&mut self.state);
            self.answer();
        }
    }

    #[inline(always)]
    pub(crate) fn flush(&mut self) {
        if !self.state.is_suspended {
            self.transport.routes.flush();
        }
    }

    /// Some programs repeat a call that found no room without reading a queue in between.
    #[inline(always)]
    pub(crate) fn make_room_after(&mut self, outcome: Result<()>) -> Result<()> {
        #[cold]
        fn make_room(engine: &mut Engine) {
            engine.progress();
        }
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Again) {
            make_room(self);
        }
        outcome
    }

    /// Sends at once whatever the last step has queued.
    #[inline(always)]
    pub(crate) fn answer(&mut self) {
        let state = &self.state;
        if !(state.ready.is_empty() & state.chores.is_empty() & !state.needs_driving || state.is_suspended) {
            self.pump();
            self.transport.routes.flush();
        }
    }
}
