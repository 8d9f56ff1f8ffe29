//! The endpoints and contexts that share one transport.
//!
//! A plain endpoint is the home station and has its transport to itself. A scalable endpoint has a
//! station for each context, its receive contexts first, and a listener one for each connection.

use std::ops::{Index, IndexMut};

use fabric_core::{Caps, EndpointType, ErrorKind, Fault, Info};
use slab::Slab;

use super::connection::{Connection, Standing};
use super::inbound::{Purpose, Violation};
use super::operation::{Awaits, Lender};
use super::receive::Inbox;
use super::reports::Reports;
use super::target::Target;
use super::{Chore, Engine, State};
use crate::objects::RegionSource;
use crate::transport::{PeerId, Transport};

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
        let operations = self.operations.iter().filter(|(_, operation)| !operation.is_orphan);
        let operations = operations.map(|(_, operation)| (operation.origin.station, operation.peer));
        let fetches = self.fetches.iter().map(|(_, fetch)| (fetch.label.station, fetch.label.peer));
        let loans = self.loans.iter().map(|(_, loan)| (loan.station, loan.peer));
        let inflows = self.peers.iter().zip(0..).filter_map(|(peer, id)| match &peer.inflow.as_ref()?.purpose {
            Purpose::Receive(label, _) | Purpose::Unexpected(label, _) => Some((label.station, PeerId(id))),
            Purpose::Write(write) => Some((write.station, PeerId(id))),
            _ => None,
        });
        let all = operations.chain(fetches).chain(loans).chain(inflows);
        let mut partners: Vec<_> = all.filter(|(of, _)| *of == station).map(|(_, peer)| peer).collect();
        partners.sort_by_key(|peer| peer.0);
        partners.dedup();
        partners
    }
}

impl<T: Transport> Engine<T> {
    pub(crate) fn add_station(&mut self, station: Station) -> StationId {
        StationId(self.state.stations.others.insert(station) as u32 + 1)
    }

    /// Adds the next receive context, before any other station.
    pub(crate) fn add_receive_context(&mut self, station: Station) {
        self.state.receive_contexts = self.add_station(station).0 + 1;
    }

    /// Cancels all of a station's that has not started, injects apart, and ends its connection.
    pub(crate) fn halt(&mut self, station: StationId) {
        self.state.bequeath(Some(station));
        let unstarted =
            self.state.operations.iter().filter(|(_, operation)| {
                operation.origin.station == station && operation.awaits.contains(Awaits::START)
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
        let (idle, offered) = (Awaits::ACK | Awaits::CONNECTION, Awaits::ACCEPT | Awaits::CONCEAL);
        let is_context = self.state.stations[station].connection.is_none();
        for (id, operation) in
            self.state.operations.iter_mut().filter(|(_, it)| is_context && it.origin.station == station)
        {
            let can_copy = || Vec::<u8>::new().try_reserve_exact(operation.source_len).is_ok();
            let is_offered =
                operation.awaits.contains(Awaits::ACCEPT) && offered.contains(operation.awaits) && can_copy();
            if is_offered {
                if operation.awaits.contains(Awaits::CONCEAL) {
                    self.link.transport.conceal(operation.peer, Lender::Operation(id as u32).into());
                }
                operation.awaits = Awaits::ACCEPT;
                // SAFETY: the source is the engine's until the station has closed.
                unsafe { operation.take_copy() };
            }
            operation.is_orphan = is_offered || operation.is_bequeathed || idle.contains(operation.awaits);
            // Its counter may be gone by the time that it ends.
            let tally = operation.origin.tally.take_if(|_| operation.is_orphan);
            tally.into_iter().for_each(|number| _ = self.state.tallies.remove(number.get() as usize - 1));
        }
    }

    /// Whether a peer or the transport may still touch the station's memory.
    pub(crate) fn is_busy(&self, station: StationId) -> bool {
        !self.state.partners(station).is_empty()
    }

    /// Makes a halted station not busy, in the only way that needs no peer's help.
    pub(crate) fn cut_off(&mut self, station: StationId) {
        for peer in self.state.partners(station) {
            let reason = format!("{} was dropped: it kept an endpoint from closing", self.state.peers[peer].address);
            self.state.chores.push(Chore::Disconnect(peer, Box::new(Fault::new(ErrorKind::ConnectionAborted, reason))));
        }
        // Even if a resumption has failed, so that nothing can be answered.
        self.do_chores();
        self.answer();
    }

    /// Forgets a station that is not busy. A receive context stays, to keep what comes for it.
    pub(crate) fn remove_station(&mut self, station: StationId) {
        self.state.stations[station].reports = Reports::default();
        if station.0 >= self.state.receive_contexts.max(1) {
            self.state.discard_arrivals(station);
            let (Stations { others, closed, .. }, operations) = (&mut self.state.stations, &self.state.operations);
            closed.push(station);
            let is_unused = |closed: &mut StationId| operations.iter().all(|(_, it)| it.origin.station != *closed);
            closed.extract_if(.., is_unused).for_each(|closed| _ = others.remove(closed.0 as usize - 1));
        }
    }
}
