//! The peers of one endpoint: who they are, and what is under way with each.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use fabric_core::{Addr, Address, ErrorKind, Fault, Result};
use hashbrown::HashMap;

use super::connection::Standing;
use super::credit::Credit;
use super::first_injects::FirstInjects;
use super::inbound::Inflow;
use super::native::Remote;
use super::statistics::Traffic;
use super::stripes::Stripes;
use super::transmit::Answer;
use crate::address_table::AddressTable;
use crate::carrier::MAX_WORKERS;
use crate::peer::{Connection, EarlyCount, Name, PeerId, Sessions, Stream};

/// For how many receive contexts of peers the short paths are open at one time.
const RECENT_CONTEXTS: usize = 32;

/// A context is in an address's top bits, however many those are, and the peer in its lowest.
#[inline(always)]
fn recent_slot(addr: Addr) -> usize {
    (addr.0 ^ addr.0 >> 48).wrapping_mul(0x9e37_79b9_7f4a_7c15) as usize >> (usize::BITS - RECENT_CONTEXTS.ilog2())
}
const NO_CONTEXT: (Addr, u32) = (Addr::UNSPEC, PeerId::NOBODY.0);

/// Where a peer's frames go.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Path {
    Open(Connection),
    /// The connection is about to end, and takes nothing more.
    Draining(Connection),
    Loopback,
    Datagram,
    #[default]
    None,
}

/// Why the next operation to a peer fails.
pub(super) struct Refusal {
    pub(super) fault: Fault,
    /// Messages that were reported as sent may not have arrived. Otherwise only an inject is refused,
    /// which has no other way to hear that its retries are in vain.
    pub(super) is_loss: bool,
    /// All of them arrived, and the peer's program closed without receiving them.
    pub(super) was_declined: bool,
}

#[derive(Default)]
pub(super) struct Peer {
    /// Messages shorter than this can skip every queue; zero unless nothing stands in their way.
    pub(super) short_below: usize,
    pub(super) path: Path,
    /// It is about to be dropped, and so are its frames.
    pub(super) is_muted: bool,
    /// How many reasons keep its messages off the short path: being muted, and each match that is kept of it.
    pub(super) diversions: u32,
    /// What receives call it, if that is another peer: the first worker of its endpoint.
    pub(super) principal: Option<PeerId>,
    /// What a service's followers have last been told.
    pub(super) is_reached: bool,
    pub(super) credit: Credit,
    pub(super) stream: Stream,
    pub(super) traffic: Traffic,
    /// Operations that have not started, in the order of their calls.
    pub(super) requests: VecDeque<u32>,
    /// What the peer is waiting for. These pass the requests, so that a fence cannot deadlock.
    pub(super) answers: VecDeque<Answer>,
    /// How many operations have started and not finished.
    pub(super) under_way: usize,
    /// Whether it is in the list of peers with something to send, and in that of those owed an acknowledgement.
    pub(super) listed: bool,
    pub(super) is_owed_ack: bool,
    /// Boxed, because few of many peers are in the middle of a frame.
    pub(super) inflow: Option<Box<Inflow>>,
    pub(super) remote: Option<Box<Remote>>,
    pub(super) stripes: Option<Box<Stripes>>,
    /// How many writes with CQ data its device has made here, and this side's device there.
    pub(super) writes_taken: u32,
    pub(super) writes_made: u32,
    /// Changes when its session ends or its number passes on, to tell what belongs to an earlier life.
    pub(super) epoch: u32,
    /// Marks the rkeys of the present connection.
    pub(super) term: u32,
    pub(super) last_fault: Option<Box<Fault>>,
    pub(super) refusal: Option<Box<Refusal>>,
    pub(super) has_refused_inject: bool,
    pub(super) first_injects: Option<Box<FirstInjects>>,
    pub(super) taken_early: EarlyCount,
    /// How many of its messages came after this side had begun to close.
    pub(super) discarded: u64,
    pub(super) probe_round: u32,
    pub(super) standing: Standing,
    /// What completions call it, if that has been looked up.
    addr: Option<Addr>,
}

impl Path {
    pub(super) fn connection(self) -> Option<Connection> {
        match self {
            Self::Open(connection) | Self::Draining(connection) => Some(connection),
            _ => None,
        }
    }
}

impl Peer {
    pub(super) fn set_path(&mut self, path: Path) {
        (self.path, self.short_below) = (path, 0);
    }

    /// Whether the peer has said that it has the first inject that went ahead under this nonce and number.
    pub(super) fn has_taken(&self, early: Option<(u64, u32)>) -> bool {
        early.is_some_and(|(nonce, number)| self.taken_early.nonce == nonce && number < self.taken_early.count.get())
    }
}

pub(super) struct Peers {
    peers: Vec<Peer>,
    pub(super) sessions: Sessions,
    /// While an endpoint closes: the peers that others have been merged into, or that are getting a new connection.
    pub(super) awaited_anew: Vec<PeerId>,
    /// Counts the failures of all peers. No life gets an epoch that its number has had.
    epoch: u32,
    /// A cache of the address vector, good while its generation and the directory's stand.
    by_addr: Vec<u32>,
    /// The same for the addresses that name a receive context, and for some of those that name a worker's home context.
    by_context: HashMap<Addr, PeerId>,
    recent: [(Addr, u32); RECENT_CONTEXTS],
    /// Whether a call can reach another worker than the first.
    calls_workers: bool,
    generation: u64,
    renamings: u32,
    table: Arc<AddressTable>,
    is_bound: bool,
    /// Whether the application is a service, which may name a [caller](super::callers).
    pub(super) names_callers: bool,
}

impl Peers {
    pub(super) fn new(sessions: Sessions, calls_workers: bool) -> Self {
        let mut own = Peer { path: Path::Loopback, ..Peer::default() };
        own.traffic.route = "self";
        let (awaited_anew, by_addr, by_context, table) = Default::default();
        Self {
            peers: vec![own],
            sessions,
            awaited_anew,
            epoch: 0,
            by_addr,
            by_context,
            recent: [NO_CONTEXT; _],
            calls_workers,
            generation: 0,
            renamings: 0,
            table,
            is_bound: false,
            names_callers: false,
        }
    }

    pub(super) fn bind(&mut self, table: Arc<AddressTable>) -> Result<()> {
        if std::mem::replace(&mut self.is_bound, true) && !Arc::ptr_eq(&self.table, &table) {
            let fault = Fault::new(ErrorKind::Invalid, "the endpoint's other contexts have another address vector");
            return Err(fault.remedy("bind one to the scalable endpoint, and none to its contexts").into());
        }
        self.table = table;
        self.forget_addrs();
        Ok(())
    }

    pub(super) fn table(&self) -> &AddressTable {
        &self.table
    }

    pub(super) fn address(&self, id: PeerId) -> &Address {
        self.sessions.directory.address(id)
    }

    /// The peer at a canonical address, which may be new.
    pub(super) fn at(&mut self, address: &Address) -> PeerId {
        let id = self.sessions.directory.at(address.clone().into());
        self.catch_up();
        id
    }

    /// Follows the directory, which may have new peers, and other addresses for the old.
    pub(super) fn catch_up(&mut self) {
        let (directory, epoch) = (&mut self.sessions.directory, self.epoch);
        if self.peers.len() < directory.len() {
            self.peers.resize_with(directory.len(), || Peer { epoch, ..Peer::default() });
        }
        while let Some(id) = directory.affiliated.pop() {
            if directory.has(id) {
                let peer = &mut self.peers[id.index()];
                (peer.principal, peer.addr) = (Some(directory.principal(id)).filter(|&it| it != id), None);
            }
        }
        if std::mem::replace(&mut self.renamings, directory.renamings) != directory.renamings {
            self.forget_addrs();
        }
    }

    /// Whoever has the peer's address from now on is another.
    pub(super) fn end_life(&mut self, id: PeerId, fault: Fault) {
        self.epoch = self.epoch.wrapping_add(1);
        self.recent = [NO_CONTEXT; _];
        let Peer { path, principal, traffic, listed, is_owed_ack, refusal, standing, .. } =
            std::mem::take(&mut self.peers[id.index()]);
        // Until the loss has been told, each address must lead to it.
        if refusal.as_ref().is_none_or(|refusal| !refusal.is_loss) && !self.sessions.directory.has_session(id) {
            self.sessions.directory.drop_aliases(id);
        }
        let (path, epoch, last_fault) =
            (if id == PeerId::SELF { path } else { Path::None }, self.epoch, Some(Box::new(fault)));
        self.peers[id.index()] = Peer {
            path,
            principal,
            traffic,
            listed,
            is_owed_ack,
            epoch,
            last_fault,
            refusal,
            standing,
            ..Peer::default()
        };
    }

    /// The loss that no operation has reported yet, if the application still has an address for the peer.
    pub(super) fn untold_loss(&self, id: PeerId) -> Option<&Refusal> {
        self[id].refusal.as_deref().filter(|refusal| refusal.is_loss && self.number_of(id).is_some())
    }

    /// How many peers have failed since one got this epoch.
    pub(super) fn epochs_since(&self, epoch: u32) -> u32 {
        self.epoch.wrapping_sub(epoch)
    }

    /// `None` for a number that is nobody's.
    pub(super) fn get(&self, id: PeerId) -> Option<&Peer> {
        self.peers.get(id.index()).filter(|_| self.sessions.directory.has(id))
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.peers.get_mut(id.index())
    }

    /// Clears the places of peers that the directory has let go.
    pub(super) fn vacate(&mut self, ids: &[PeerId]) {
        if ids.is_empty() {
            return;
        }
        self.epoch = self.epoch.wrapping_add(1);
        for id in ids {
            self.peers[id.index()] = Peer { epoch: self.epoch, ..Peer::default() };
        }
        self.peers.truncate(self.sessions.directory.len());
        self.peers.shrink_to(2 * self.peers.len());
        self.forget_ids();
    }

    /// The peer by which receives and completions name this one.
    #[inline(always)]
    pub(super) fn principal(&self, id: PeerId) -> PeerId {
        self[id].principal.unwrap_or(id)
    }

    /// The peer that a receive from `addr` names, whichever of its contexts sends.
    #[inline(always)]
    pub(super) fn sender(&mut self, addr: Addr) -> Result<PeerId> {
        let (id, _) = self.resolve(addr)?;
        Ok(self.principal(id))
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
        let id = match self.by_addr.get(addr.0 as usize) {
            Some(&id) => id,
            None => Some(self.recent[recent_slot(addr)]).filter(|recent| recent.0 == addr)?.1,
        };
        let peer = self.peers.get_mut(id as usize)?;
        (self.generation == self.table.generation()).then_some((PeerId(id), peer))
    }

    /// What completions call `id`, if it is in the address vector.
    pub(super) fn addr_of(&mut self, id: PeerId) -> Addr {
        self.refresh();
        let id = self.principal(id);
        if self[id].addr.is_none() {
            self.peers[id.index()].addr = self
                .sessions
                .directory
                .addresses(id)
                .map(|it| self.table.source(it))
                .find(|&addr| addr != Addr::UNSPEC);
        }
        let claimed = || self.sessions.directory.claim(id).map_or(Addr::UNSPEC, |claim| self.table.source(claim));
        self[id].addr.unwrap_or_else(claimed)
    }

    /// The number that `id` has in the address vector.
    pub(super) fn number_of(&self, id: PeerId) -> Option<Addr> {
        let (directory, id) = (&self.sessions.directory, self.principal(id));
        directory.addresses(id).chain(directory.claim(id)).find_map(|address| self.table.find(address))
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
        let (whole, (addr, context)) = (addr, self.table.split_context(addr)?);
        if context % MAX_WORKERS > 0 && self.calls_workers {
            return self.look_up_worker(whole, addr, context);
        }
        if let Some((id, _)) = self.known(addr) {
            return Ok((id, context));
        }
        if let Some(caller) = self.caller(addr) {
            return Ok((caller?, context));
        }
        self.refresh();
        let id = self.at(&self.table.get(addr)?);
        let index = addr.0 as usize;
        if self.by_addr.len() <= index {
            self.by_addr.resize(index + 1, PeerId::NOBODY.0);
        }
        self.by_addr[index] = id.0;
        Ok((id, context))
    }

    /// The worker that has a receive context of the endpoint `addr`, and what frames to it call that context.
    fn look_up_worker(&mut self, whole: Addr, addr: Addr, context: u8) -> Result<(PeerId, u8)> {
        self.refresh();
        let caller = self.caller(addr).transpose()?;
        let id = match self.by_context.get(&whole) {
            Some(&id) => id,
            None => {
                let address = caller.map_or_else(|| self.table.get(addr), |id| Ok(self.address(id).clone()))?;
                let id = self.sessions.directory.at(Name { address, worker: context % MAX_WORKERS });
                self.catch_up();
                self.by_context.insert(whole, id);
                id
            }
        };
        if self.sessions.worker_of(id) != Some(context) || caller.is_some() {
            return Ok((id, context));
        }
        self.recent[recent_slot(whole)] = (whole, id.0);
        Ok((id, 0))
    }

    fn forget_ids(&mut self) {
        self.by_addr.clear();
        self.by_context.clear();
        self.recent = [NO_CONTEXT; _];
    }

    fn refresh(&mut self) {
        let generation = self.table.generation();
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.forget_addrs();
        }
    }

    fn forget_addrs(&mut self) {
        self.forget_ids();
        for peer in &mut self.peers {
            peer.addr = None;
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
