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
use crate::objects::AddressTable;
use crate::transport::{PeerId, Route};

/// The endpoint itself.
pub(super) const SELF: PeerId = PeerId(0);

const UNRESOLVED: u32 = u32::MAX;

pub(super) struct Peer {
    /// Messages shorter than this can skip every queue; zero until the peer is reached.
    pub(super) direct_below: usize,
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
    /// Counts its failures, to tell what belongs to an earlier life.
    pub(super) epoch: u32,
    pub(super) last_fault: Option<Box<Fault>>,
    pub(super) address: Address,
    pub(super) standing: Standing,
    /// What completions call it, if that has been looked up.
    addr: Addr,
}

impl Peer {
    fn new(address: Address) -> Self {
        Self {
            direct_below: 0,
            credit: Credit::default(),
            traffic: Traffic::default(),
            route: None,
            requests: VecDeque::new(),
            answers: VecDeque::new(),
            under_way: 0,
            listed: false,
            inflow: None,
            epoch: 0,
            last_fault: None,
            address,
            standing: Standing::Stranger,
            addr: Addr::UNSPEC,
        }
    }
}

pub(super) struct Peers {
    peers: Vec<Peer>,
    by_address: HashMap<Address, PeerId>,
    /// A cache of the address vector, good while its generation stands.
    by_addr: Vec<u32>,
    generation: u64,
    table: Arc<AddressTable>,
    is_bound: bool,
}

impl Peers {
    pub(super) fn new(own: Address) -> Self {
        let mut peers = Self {
            peers: Vec::new(),
            by_address: HashMap::new(),
            by_addr: Vec::new(),
            generation: 0,
            table: Arc::default(),
            is_bound: false,
        };
        peers.identify(&own);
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
            let id = PeerId(self.peers.len() as u32);
            self.peers.push(Peer::new(address.clone()));
            self.by_address.insert(address.clone(), id);
            id
        })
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

    pub(super) fn ids(&self) -> impl Iterator<Item = PeerId> + use<> {
        (0..self.peers.len() as u32).map(PeerId)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Peer> {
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
