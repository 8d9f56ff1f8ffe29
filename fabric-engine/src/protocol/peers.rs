//! The peers of one endpoint: who they are, and what is under way with each.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use fabric_core::{Addr, Address, ErrorKind, Fault, Result};
use hashbrown::HashMap;

use super::connection::Standing;
use super::credit::Credit;
use super::inbound::Inflow;
use super::statistics::Traffic;
use super::transmit::Answer;
use super::trust::Trial;
use crate::objects::AddressTable;
use crate::transport::{PeerId, Route};

/// The endpoint itself.
pub(super) const SELF: PeerId = PeerId(0);

const UNRESOLVED: u32 = u32::MAX;

pub(super) struct Peer {
    /// Messages shorter than this can skip every queue; zero until the peer is reached.
    pub(super) direct_below: usize,
    /// Whether its frames are taken: it has proved that it has the key, or there is none.
    pub(super) is_trusted: bool,
    /// While there is one, nothing else is sent.
    pub(super) trial: Option<Box<Trial>>,
    pub(super) credit: Credit,
    pub(super) traffic: Traffic,
    pub(super) route: Option<Route>,
    /// Operations that have not started, in the order of their calls.
    pub(super) requests: VecDeque<u32>,
    /// What the peer is waiting for. These pass the requests, so that a fence cannot deadlock.
    pub(super) answers: VecDeque<Answer>,
    /// How many operations have started and not finished.
    pub(super) under_way: usize,
    /// Whether it is in the list of peers with something to send.
    pub(super) listed: bool,
    pub(super) inflow: Option<Inflow>,
    /// Changes when it fails or its number passes on, to tell what belongs to an earlier life.
    pub(super) epoch: u32,
    pub(super) last_fault: Option<Box<Fault>>,
    pub(super) address: Address,
    pub(super) standing: Standing,
    /// What completions call it, if that has been looked up.
    addr: Addr,
    /// The number belongs to nobody.
    is_vacant: bool,
}

impl Peer {
    fn new(address: Address, epoch: u32, is_trusted: bool) -> Self {
        Self {
            direct_below: 0,
            is_trusted,
            trial: None,
            is_vacant: false,
            credit: Credit::default(),
            traffic: Traffic::default(),
            route: None,
            requests: VecDeque::new(),
            answers: VecDeque::new(),
            under_way: 0,
            listed: false,
            inflow: None,
            epoch,
            last_fault: None,
            address,
            standing: Standing::Stranger,
            addr: Addr::UNSPEC,
        }
    }
}

pub(super) struct Peers {
    peers: Vec<Peer>,
    /// The vacant numbers, the lowest last.
    vacant: Vec<PeerId>,
    by_address: HashMap<Address, PeerId>,
    /// Counts the failures of all peers. No life gets an epoch that its number has had.
    epoch: u32,
    /// How many peers have come or gone since the last sweep.
    pub(super) turnover: usize,
    trusts_all: bool,
    /// A cache of the address vector, good while its generation stands.
    by_addr: Vec<u32>,
    generation: u64,
    table: Arc<AddressTable>,
    is_bound: bool,
}

impl Peers {
    pub(super) fn new(own: Address, trusts_all: bool) -> Self {
        let mut peers = Self {
            peers: Vec::new(),
            vacant: Vec::new(),
            epoch: 0,
            turnover: 0,
            trusts_all,
            by_address: HashMap::new(),
            by_addr: Vec::new(),
            generation: 0,
            table: Arc::default(),
            is_bound: false,
        };
        peers.identify(&own);
        peers[SELF].is_trusted = true;
        peers
    }

    pub(super) fn bind(&mut self, table: Arc<AddressTable>) -> Result<()> {
        if std::mem::replace(&mut self.is_bound, true) && !Arc::ptr_eq(&self.table, &table) {
            let fault = Fault::new(ErrorKind::Invalid, "the endpoint's other contexts have another address vector");
            return Err(fault.remedy("bind one to the scalable endpoint, and none to its contexts").into());
        }
        self.table = table;
        Ok(())
    }

    pub(super) fn identify(&mut self, address: &Address) -> PeerId {
        self.by_address.get(address).copied().unwrap_or_else(|| {
            let peer = Peer::new(address.clone(), self.epoch, self.trusts_all);
            let id = self.vacant.pop().unwrap_or(PeerId(self.peers.len() as u32));
            match self.peers.get_mut(id.index()) {
                Some(place) => *place = peer,
                None => self.peers.push(peer),
            }
            self.by_address.insert(address.clone(), id);
            self.turnover += 1;
            id
        })
    }

    /// Whoever has the peer's address from now on is another, and must prove itself.
    pub(super) fn end_life(&mut self, id: PeerId, fault: Fault) {
        (self.epoch, self.turnover) = (self.epoch.wrapping_add(1), self.turnover + 1);
        let peer = &mut self.peers[id.index()];
        (peer.requests, peer.answers, peer.credit) = (Default::default(), Default::default(), Credit::default());
        (peer.route, peer.direct_below, peer.under_way) = (None, 0, 0);
        (peer.is_trusted, peer.trial) = (self.trusts_all || id == SELF, None);
        (peer.epoch, peer.last_fault) = (self.epoch, Some(Box::new(fault)));
    }

    /// How many peers have failed since one got this epoch.
    pub(super) fn epochs_since(&self, epoch: u32) -> u32 {
        self.epoch.wrapping_sub(epoch)
    }

    /// Whether the number is anybody's.
    pub(super) fn has(&self, id: PeerId) -> bool {
        self.peers.get(id.index()).is_some_and(|peer| !peer.is_vacant)
    }

    /// Frees the numbers of peers that nothing names any more.
    pub(super) fn vacate(&mut self, ids: &[PeerId]) {
        if ids.is_empty() {
            return;
        }
        for id in ids {
            let vacant = Peer { is_vacant: true, ..Peer::new(Address::from_text(""), self.epoch, false) };
            self.by_address.remove(&std::mem::replace(&mut self.peers[id.index()], vacant).address);
        }
        while self.peers.pop_if(|peer| peer.is_vacant).is_some() {}
        self.vacant = (0..self.peers.len() as u32).rev().map(PeerId).filter(|&id| !self.has(id)).collect();
        self.peers.shrink_to(2 * self.peers.len());
        self.by_address.shrink_to(2 * self.by_address.len());
        self.by_addr.clear();
    }

    /// The peer that the application calls `addr`, and the receive context that it names there.
    #[inline(always)]
    pub(super) fn resolve(&mut self, addr: Addr) -> Result<(PeerId, u8)> {
        match self.known(addr) {
            Some((id, _)) => Ok((id, 0)),
            None => self.look_up(addr),
        }
    }

    /// As [`resolve`](Self::resolve), if that needs no look at the address vector.
    #[inline(always)]
    pub(super) fn known(&mut self, addr: Addr) -> Option<(PeerId, &mut Peer)> {
        let id = *self.by_addr.get(addr.0 as usize)?;
        let peer = self.peers.get_mut(id as usize)?;
        (self.generation == self.table.generation()).then_some((PeerId(id), peer))
    }

    /// What completions call `id`, if it is in the address vector.
    pub(super) fn addr_of(&mut self, id: PeerId) -> Addr {
        self.refresh();
        let peer = &mut self.peers[id.index()];
        if peer.addr == Addr::UNSPEC {
            peer.addr = self.table.source(&peer.address);
        }
        peer.addr
    }

    /// The number that `id` has in the address vector.
    pub(super) fn number_of(&self, id: PeerId) -> Option<Addr> {
        self.table.find(&self[id].address)
    }

    pub(super) fn ids(&self) -> std::vec::IntoIter<PeerId> {
        (0..self.peers.len() as u32).map(PeerId).filter(|&id| self.has(id)).collect::<Vec<_>>().into_iter()
    }

    /// By number, and so with the vacant ones, which have nothing under way.
    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = &Peer> {
        self.peers.iter()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.peers.iter_mut()
    }

    #[inline(never)]
    fn look_up(&mut self, addr: Addr) -> Result<(PeerId, u8)> {
        let (addr, context) = self.table.split_context(addr)?;
        if let Some((id, _)) = self.known(addr) {
            return Ok((id, context));
        }
        self.refresh();
        let id = self.identify(&self.table.get(addr)?);
        let index = addr.0 as usize;
        if self.by_addr.len() <= index {
            self.by_addr.resize(index + 1, UNRESOLVED);
        }
        self.by_addr[index] = id.0;
        Ok((id, context))
    }

    fn refresh(&mut self) {
        let generation = self.table.generation();
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.by_addr.clear();
            self.peers.iter_mut().for_each(|peer| peer.addr = Addr::UNSPEC);
        }
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, id: PeerId) -> &Peer {
        &self.peers[id.index()]
    }
}

impl IndexMut<PeerId> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.peers[id.index()]
    }
}
