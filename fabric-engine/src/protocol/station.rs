//! The endpoints and contexts that share one engine.
//!
//! A plain endpoint is the home station and has its engine to itself. A scalable endpoint has a
//! station for each context, its receive contexts first, and a listener one for each connection.

use std::ops::{Index, IndexMut};

use fabric_core::{Caps, EndpointType, ErrorKind, Fault, Info};
use slab::Slab;

use super::connection::{Connection, Standing};
use super::detach::out_of_memory;
use super::inbound::{Purpose, Violation};
use super::operation::Awaits;
use super::receive::Inbox;
use super::region::RegionSource;
use super::reports::Reports;
use super::target::Target;
use super::{Engine, State};
use crate::host;
use crate::peer::PeerId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StationId(pub(crate) u32);

impl StationId {
    pub(crate) const HOME: Self = Self(0);
}

pub(crate) struct Station {
    pub(super) inbox: Inbox,
    pub(super) reports: Reports,
    pub(super) target: Target,
    /// How many more operations it may initiate.
    pub(super) room: usize,
    pub(super) connection: Option<Connection>,
}

impl Station {
    pub(crate) fn new(info: &Info, regions: RegionSource) -> Self {
        let is_connected = info.endpoint.kind == EndpointType::MSG;
        let by_sender = Caps::DIRECTED_RECV | Caps::TAGGED_DIRECTED_RECV | Caps::SOURCE_ERR;
        let caps = info.caps.with_implied_directions() - if is_connected { by_sender } else { Caps::empty() };
        Self {
            inbox: Inbox::new(caps, info.rx.size),
            reports: Reports::default(),
            target: Target::new(caps, regions),
            room: info.tx.size,
            connection: is_connected.then(Connection::default),
        }
    }
}

/// The home station lies apart, where the data path finds it with no lookup.
pub(super) struct Stations {
    pub(super) home: Station,
    others: Slab<Station>,
    /// Those that have closed, and are kept for their orphans.
    closed: Vec<StationId>,
}

impl Stations {
    pub(super) fn new(home: Station) -> Self {
        Self { home, others: Slab::new(), closed: Vec::new() }
    }

    pub(super) fn ids(&self) -> Vec<StationId> {
        [StationId::HOME].into_iter().chain(self.others.iter().map(|(key, _)| StationId(key as u32 + 1))).collect()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (StationId, &mut Station)> {
        let others = self.others.iter_mut().map(|(key, station)| (StationId(key as u32 + 1), station));
        [(StationId::HOME, &mut self.home)].into_iter().chain(others)
    }
}

impl Index<StationId> for Stations {
    type Output = Station;

    #[inline(always)]
    fn index(&self, id: StationId) -> &Station {
        id.0.checked_sub(1).map_or(&self.home, |key| &self.others[key as usize])
    }
}

impl IndexMut<StationId> for Stations {
    #[inline(always)]
    fn index_mut(&mut self, id: StationId) -> &mut Station {
        id.0.checked_sub(1).map_or(&mut self.home, |key| &mut self.others[key as usize])
    }
}

impl State {
    /// The station that takes `peer`'s request for a receive context. A connection that has ended has none.
    #[inline(always)]
    pub(super) fn station_for(&self, peer: PeerId, context: u32) -> Result<Option<StationId>, Violation> {
        match self.peers[peer].standing {
            Standing::Stranger if context < self.receive_contexts => Ok(Some(StationId(context))),
            Standing::Stranger if self.receive_contexts > 0 => Err("named a receive context that does not exist"),
            Standing::Connected(station) if context == 0 => Ok(Some(station)),
            Standing::Parting => Ok(None),
            _ => Err("sent to a connected endpoint without a connection"),
        }
    }

    /// The peers with which something of `station`'s is under way.
    fn partners(&self, station: StationId) -> Vec<PeerId> {
        let operations = self.operations.iter().filter(|(_, operation)| !operation.is_orphan && !operation.is_reported);
        let operations = operations.map(|(_, operation)| (operation.origin.station, operation.peer));
        let fetches = self
            .fetches
            .iter()
            .filter(|(_, fetch)| !fetch.is_abandoned)
            .map(|(_, fetch)| (fetch.label.station, fetch.label.peer));
        let loans = self.loans.iter().map(|(_, loan)| (loan.station, loan.peer));
        let inflows = self.peers.iter().zip(0..).filter_map(|(peer, id)| match &peer.inflow.as_ref()?.purpose {
            Purpose::Receive(label, _) | Purpose::Unexpected(label, _) => Some((label.station, PeerId(id))),
            Purpose::Write(write) if write.refusal.is_none() => Some((write.station, PeerId(id))),
            _ => None,
        });
        let all = operations.chain(fetches).chain(loans).chain(inflows);
        let mut partners: Vec<_> = all.filter(|(of, _)| *of == station).map(|(_, peer)| peer).collect();
        partners.sort_by_key(|peer| peer.0);
        partners.dedup();
        partners
    }
}

impl Engine {
    pub(crate) fn add_station(&mut self, station: Station) -> StationId {
        StationId(self.state.stations.others.insert(station) as u32 + 1)
    }

    /// Adds the next receive context, before any other station.
    pub(crate) fn add_receive_context(&mut self, station: Station) {
        self.state.receive_contexts = self.add_station(station).0 + 1;
    }

    /// Cancels all of a station's that has not started, injects apart, and ends its connection.
    pub(crate) fn halt(&mut self, station: StationId) {
        let unstarted = self.state.operations.iter().filter(|(_, operation)| {
            operation.origin.station == station
                && operation.awaits.contains(Awaits::START)
                && !operation.is_first_inject
        });
        for id in unstarted.map(|(id, _)| id as u32).collect::<Vec<_>>() {
            self.state.cancel_operation(id);
        }
        self.state.cancel_receives(station);
        self.state.hang_up(station);
        self.answer();
    }

    /// Lets a closing context's operations that only wait for their peer go on without it. Their peer
    /// is also the other contexts', and need not be dropped for them.
    pub(crate) fn orphan(&mut self, station: StationId) {
        let is_context = self.state.stations[station].connection.is_none();
        let own = self
            .state
            .operations
            .iter()
            .filter(|(_, it)| is_context && it.origin.station == station && !it.is_reported);
        let mut copied = 0;
        for id in own.map(|(id, _)| id as u32).collect::<Vec<_>>() {
            let operation = &self.state.operations[id as usize];
            let is_offered = operation.awaits - Awaits::CONCEAL == Awaits::ACCEPT;
            let is_idle = operation.awaits == Awaits::ACK || operation.is_first_inject;
            if is_idle || is_offered && self.detach_operation(id, &mut copied) {
                let operation = &mut self.state.operations[id as usize];
                operation.is_orphan = true;
                // Its counter may be gone by the time that it ends.
                if let Some(number) = operation.origin.tally.take() {
                    self.state.tallies.remove(number.get() as usize - 1);
                }
            }
        }
    }

    /// Whether a peer or a carrier may still touch the station's memory.
    pub(crate) fn is_busy(&self, station: StationId) -> bool {
        !self.state.partners(station).is_empty()
    }

    /// Makes a halted station not busy, with no help from its peers. What was reported as sent goes on.
    pub(crate) fn cut_off(&mut self, station: StationId) {
        for peer in self.state.partners(station) {
            let is_pulling = |&number: &u32| self.state.fetches[number as usize].is_pulling;
            let is_exposed =
                |&id: &u32| self.state.operations[id as usize].awaits.intersects(Awaits::CONCEAL | Awaits::DEVICE);
            if self.state.fetches_from(peer).iter().any(is_pulling)
                || self.state.operations_of(peer).iter().any(is_exposed)
            {
                // Only that stops a device.
                self.state.sessions().reconnect(peer, host::now());
                self.do_chores();
            }
            if !self.detach_station(station, peer) {
                self.state.sessions().disconnect(peer, out_of_memory());
            }
        }
        // Even if a resumption has failed, so that nothing can be answered.
        self.do_chores();
        self.answer();
    }

    fn detach_station(&mut self, station: StationId, peer: PeerId) -> bool {
        let error = Fault::new(ErrorKind::Canceled, "the endpoint was closed or shut down during the transfer").into();
        self.take_back_loans(|loan| (loan.station, loan.peer) == (station, peer));
        let (mut copied, mut is_detached) = (0, true);
        for id in self.state.operations_of(peer) {
            let operation = &self.state.operations[id as usize];
            if operation.origin.station == station && !operation.is_orphan && !operation.awaits.contains(Awaits::START)
            {
                is_detached &= self.abandon_operation(id, &error, &mut copied);
            }
        }
        for number in self.state.fetches_from(peer) {
            if self.state.fetches[number as usize].label.station == station {
                self.state.abandon_fetch(number, &error);
            }
        }
        let Some(inflow) = &mut self.state.peers[peer].inflow else { return is_detached };
        match &mut inflow.purpose {
            Purpose::Write(write) if write.station == station => write.refuse(),
            Purpose::Receive(label, _) | Purpose::Unexpected(label, _) if label.station == station => {}
            _ => return is_detached,
        }
        inflow.room.clear();
        if !matches!(inflow.purpose, Purpose::Write(_)) {
            match std::mem::replace(&mut inflow.purpose, Purpose::Nothing) {
                Purpose::Receive(label, claim) => {
                    self.state.report(&label, claim, Some(error));
                    self.state.peers[peer].credit.forgo(label.len);
                }
                Purpose::Unexpected(label, _) => self.state.peers[peer].credit.forgo(label.len),
                _ => {}
            }
        }
        is_detached
    }

    /// Forgets a station that is not busy. A receive context stays, to keep what comes for it.
    pub(crate) fn remove_station(&mut self, station: StationId) {
        self.state.stations[station].reports = Reports::default();
        if station.0 >= self.state.receive_contexts.max(1) {
            self.state.discard_arrivals(station);
            let (Stations { others, closed, .. }, operations) = (&mut self.state.stations, &self.state.operations);
            closed.push(station);
            let is_unused = |closed: &mut StationId| operations.iter().all(|(_, it)| it.origin.station != *closed);
            for closed in closed.extract_if(.., is_unused) {
                others.remove(closed.0 as usize - 1);
            }
        }
    }
}
