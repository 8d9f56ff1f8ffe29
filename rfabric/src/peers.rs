//! An endpoint's peers, and handles that never outlive their meaning.
//!
//! An address vector gives a removed peer's number to the next. So a handle also has the *generation* of its
//! number, which is checked under the same lock as the number is used.

use std::fmt;
use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};

use fabric_core::provider::{PeerFeed, lacks};
use fabric_core::sync::BiasedLock;
use fabric_core::{self as raw, Addr, Address, Error, ErrorKind, Fault, Result};
use hashbrown::HashMap;

use crate::Endpoint;
use crate::endpoint::next_serial;
use crate::wording::Called;

/// Marks the generation of a caller. The other bits say which member of the endpoint it has called.
const CALLER: u64 = 1 << 63;

/// Another endpoint, as the one that it was [added](Endpoint::add_peer) to or has
/// [called](crate::Done::reply_to) knows it.
///
/// Once the peer is removed, or the caller has gone, using this is an error, and no other peer equals it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    addr: Addr,
    table: NonZeroU64,
    generation: u64,
}

impl Peer {
    /// Its `fi_addr_t`. Our providers count added peers from 0 and reuse the numbers of removed ones, so it can
    /// index an application's own table. A caller's number is too large for that.
    pub fn number(self) -> u64 {
        self.addr.0
    }

    /// Whether it is a caller that was never added.
    pub fn is_caller(self) -> bool {
        self.generation & CALLER != 0
    }
}

/// The peers of an endpoint, and of the other contexts at its address.
pub(crate) type Peers = BiasedLock<PeerTable>;

pub(crate) struct PeerTable {
    /// A connection has none.
    vector: Option<raw::AddressVector>,
    serial: NonZeroU64,
    /// Of each number that has been removed. The others have 0.
    generations: HashMap<Addr, u64>,
    /// A bit for each number that has been added here, and how many more times some were.
    listed: HashMap<u64, u64>,
    repeats: HashMap<Addr, u64>,
    holds: HashMap<Addr, Hold>,
    /// Their unread changes have numbers too.
    feeds: Vec<Weak<PeerFeed>>,
}

/// Keeps a number from passing on while operations have it that the provider has yet to look up.
#[derive(Default)]
struct Hold {
    operations: usize,
    removals: u64,
    is_removed: bool,
    evictions: u64,
}

impl PeerTable {
    pub(crate) fn new(vector: Option<raw::AddressVector>) -> Self {
        let (generations, listed, repeats, holds, feeds) = Default::default();
        Self { vector, serial: next_serial(), generations, listed, repeats, holds, feeds }
    }

    /// The peer that has this number now, or a connection's.
    #[inline(always)]
    pub(crate) fn peer(&self, addr: Addr) -> Peer {
        let generation = if self.generations.is_empty() { 0 } else { self.generation(addr) };
        Peer { addr, table: self.serial, generation }
    }

    /// The peer that a completion names.
    #[inline(always)]
    pub(crate) fn sender(&self, addr: Addr) -> Option<Peer> {
        let is_removed = || !self.holds.is_empty() && self.holds.get(&addr).is_some_and(|hold| hold.is_removed);
        (addr != Addr::UNSPEC && !is_removed()).then(|| self.peer(addr))
    }

    /// The peer that a change tells of, with the `generation` that a removal since has given it.
    pub(crate) fn added_as(&self, (addr, address): &(Addr, Address), generation: Option<u64>) -> Option<Peer> {
        if let Some(generation) = generation {
            return Some(Peer { addr: *addr, table: self.serial, generation });
        }
        self.vector.as_ref()?.lookup(*addr).ok().filter(|found| found == address).and_then(|_| self.sender(*addr))
    }

    /// Keeps the changes that wait in `feed` from coming to mean a later peer.
    pub(crate) fn keep_true(&mut self, feed: &Arc<PeerFeed>) {
        self.feeds.retain(|feed| feed.strong_count() > 0);
        self.feeds.push(Arc::downgrade(feed));
    }

    /// The number `removed` has left the vector, and still has its generation.
    fn settle_feeds(&self, removed: Addr) {
        for feed in self.feeds.iter().filter_map(Weak::upgrade) {
            feed.settle(|change| {
                change.known_as.take_if(|known| known.0 != removed && self.added_as(known, None).is_none());
                change.generation = change.known_as.as_ref().map(|&(addr, _)| self.generation(addr));
            });
        }
    }

    pub(crate) fn caller(&self, addr: Addr, member: usize) -> Peer {
        Peer { addr, table: self.serial, generation: CALLER | member as u64 }
    }

    /// The number of `peer`, which is good for as long as the table is borrowed.
    #[inline(always)]
    pub(crate) fn addr_of(&self, peer: Peer, member: usize) -> Result<Addr> {
        let is_usual = peer.table == self.serial && peer.generation == 0 && self.generations.is_empty();
        if is_usual { Ok(peer.addr) } else { self.check(peer, member) }
    }

    #[inline(never)]
    fn check(&self, peer: Peer, member: usize) -> Result<Addr> {
        let refuse = |reason| Fault::value(ErrorKind::Invalid, "peer", peer.addr, reason);
        Err(match peer.is_caller() {
            true if peer == self.caller(peer.addr, member) => return Ok(peer.addr),
            true => Fault::new(ErrorKind::Invalid, "the peer is a caller of another endpoint"),
            false if peer == self.peer(peer.addr) => return Ok(peer.addr),
            false if peer.table == self.serial => refuse("has been removed").remedy("add it again for a new handle"),
            false => refuse("was added to another endpoint").remedy("call add_peer on this one"),
        }
        .into())
    }

    /// Keeps the number of `peer` until the result is [released](Self::release).
    pub(crate) fn hold(&mut self, peer: Peer) -> Option<Addr> {
        let addr = Some(self.without_context(peer.addr)).filter(|_| !peer.is_caller())?;
        self.holds.entry(addr).or_default().operations += 1;
        Some(addr)
    }

    /// How often a held number's peer has been evicted while it was held.
    pub(crate) fn evictions(&self, held: Addr) -> u64 {
        self.holds.get(&held).map_or(0, |hold| hold.evictions)
    }

    pub(crate) fn release(&mut self, addr: Addr) {
        let hashbrown::hash_map::Entry::Occupied(mut hold) = self.holds.entry(addr) else { return };
        hold.get_mut().operations -= 1;
        if hold.get().operations == 0
            && let (removals, Some(vector)) = (hold.remove().removals, &self.vector)
        {
            // Only another process that shares the table can have been quicker.
            _ = (0..removals).try_for_each(|_| vector.remove(addr));
        }
    }

    #[inline(never)]
    fn generation(&self, addr: Addr) -> u64 {
        self.generations.get(&self.without_context(addr)).copied().unwrap_or(0)
    }

    fn without_context(&self, addr: Addr) -> Addr {
        addr.split_context(self.vector.as_ref().map_or(0, |vector| vector.attr().rx_ctx_bits)).0
    }

    fn vector(&self) -> Result<&raw::AddressVector> {
        let fault = || Fault::new(ErrorKind::NoAddressVector, "a connection has one peer").remedy("use its peer()");
        self.vector.as_ref().ok_or_else(|| fault().into())
    }

    fn add(&mut self, address: &Address) -> Result<Peer> {
        let addr = self.vector()?.insert(address)?;
        let (word, bit) = (self.listed.entry(addr.0 / 64).or_default(), 1 << (addr.0 % 64));
        if std::mem::replace(word, *word | bit) & bit != 0 {
            *self.repeats.entry(addr).or_default() += 1;
        }
        if let Some(hold) = self.holds.get_mut(&addr) {
            hold.is_removed = false;
        }
        Ok(self.peer(addr))
    }

    /// Undoes one addition of a valid number, and says whether that was the last.
    fn remove(&mut self, addr: Addr) -> Result<bool> {
        let addr = self.without_context(addr);
        let is_last = !self.repeats.contains_key(&addr);
        match self.holds.get_mut(&addr) {
            Some(hold) => (hold.removals, hold.is_removed) = (hold.removals + 1, is_last),
            None => self.vector()?.remove(addr)?,
        }
        if is_last {
            self.settle_feeds(addr);
            *self.generations.entry(addr).or_default() += 1;
            self.listed
                .entry(addr.0 / 64)
                .and_replace_entry_with(|_, word| Some(word & !(1 << (addr.0 % 64))).filter(|&word| word != 0));
        } else {
            self.repeats.entry(addr).and_replace_entry_with(|_, repeats| Some(repeats - 1).filter(|&left| left > 0));
        }
        Ok(is_last)
    }
}

impl Endpoint {
    /// Makes a peer known. Nothing is sent: a connection is made by the first transfer.
    ///
    /// Adding an address again gives the same peer, and takes one more removal.
    pub fn add_peer(&self, address: &Address) -> Result<Peer> {
        let added = self.0.shared.peers.lock().add(address);
        added.map_err(|error| error.during("", address)).called("add_peer")
    }

    /// As [`add_peer`](Self::add_peer), for the endpoint at this host name or address and this port. Looking a name
    /// up blocks, where [`resolve`](crate::resolve) does not.
    pub fn add_peer_at(&self, node: &str, port: u16) -> Result<Peer> {
        self.add_peer(&self.look_up(node, port).called("add_peer_at")?)
    }

    /// Adds the endpoint at each of `ports` on each of `nodes`, node by node. A name that cannot be
    /// resolved adds none.
    pub fn add_peers_at(&self, nodes: &[impl AsRef<str>], ports: RangeInclusive<u16>) -> Result<Vec<Peer>> {
        let pairs = nodes.iter().flat_map(|node| ports.clone().map(move |port| (node.as_ref(), port)));
        let addresses: Result<Vec<_>> = pairs.map(|(node, port)| self.look_up(node, port)).collect();
        addresses.called("add_peers_at")?.iter().map(|address| self.add_peer(address)).collect()
    }

    fn look_up(&self, node: &str, port: u16) -> Result<Address> {
        let vector = self.0.shared.peers.lock().vector()?.clone();
        vector.resolve(Some(node), Some(&port.to_string())).map_err(|error| error.during("", format!("{node}, {port}")))
    }

    /// The peer that has this [number](Peer::number) now.
    pub fn peer_numbered(&self, number: u64) -> Result<Peer> {
        let table = self.0.shared.peers.lock();
        let removed = || Fault::value(ErrorKind::Invalid, "peer", number, "has been removed").into();
        let found = table.vector().and_then(|vector| vector.lookup(Addr(number)));
        found.and_then(|_| table.sender(Addr(number)).ok_or_else(removed)).called("peer_numbered")
    }

    /// Names one of the [contexts](crate::Domain::contexts) at `peer`'s address, from another context. A
    /// plain peer names the first.
    pub fn context_of(&self, peer: Peer, index: usize) -> Result<Peer> {
        let table = self.0.shared.peers.lock();
        let name = || {
            let bits = table.vector()?.attr().rx_ctx_bits;
            if let Some(fault) = Fault::above_limit(ErrorKind::Invalid, "index", index, (1 << bits) - 1) {
                return Err(fault.remedy("open as many contexts as the peer has").into());
            }
            Ok(Peer {
                addr: table.without_context(table.addr_of(peer, self.0.member)?).at_context(index, bits),
                ..peer
            })
        };
        name().called("context_of")
    }

    /// Undoes one [`add_peer`](Self::add_peer). What is under way goes on: [`evict`](Self::evict) ends that too.
    pub fn remove_peer(&self, peer: Peer) -> Result<()> {
        let remove = || {
            if peer.is_caller() {
                let fault = Fault::new(ErrorKind::Invalid, "the peer is a caller, which was never added");
                return Err(fault.remedy("leave it, or evict it").into());
            }
            // Another libfabric puts the number in a completion when the message comes, and not when that is read.
            while !self.0.shared.is_service && self.0.shared.progress()? {}
            let mut table = self.0.shared.peers.lock();
            table.addr_of(peer, self.0.member).and_then(|addr| table.remove(addr)).map(drop)
        };
        remove().called("remove_peer")
    }

    /// Drops a peer at once, whatever state it is in, and removes it however often it was added.
    ///
    /// Its operations and the receives that name it fail with [`ErrorKind::Canceled`], and its messages that no
    /// receive has taken are dropped. The peer is told if it can be, and may call again.
    pub fn evict(&self, peer: Peer) -> Result<()> {
        let evict = || {
            let service = self.0.raw.service().ok_or_else(|| lacks("way to evict a peer"))?;
            let mut table = self.0.shared.peers.lock();
            let addr = table.addr_of(peer, self.0.member)?;
            service.evict(addr)?;
            // A context's directed receives may wait for a counter.
            if self.0.receiver.role() == raw::Role::Receive {
                self.0.receiver.service().map_or(Ok(()), |service| service.evict(addr))?;
            }
            let number = table.without_context(addr);
            table.holds.entry(number).and_modify(|hold| hold.evictions += 1);
            while !peer.is_caller() && table.vector.is_some() && !table.remove(addr)? {}
            Ok(())
        };
        evict().called("evict")
    }

    /// The address that a peer was added with, or that a caller has.
    pub fn address_of(&self, peer: Peer) -> Result<Address> {
        let table = self.0.shared.peers.lock();
        let look_up = |addr| match (self.0.raw.service(), &self.0.shared.link) {
            (_, Some(link)) => Ok(link.address.clone()),
            (Some(service), _) if peer.is_caller() => service.caller_address(addr),
            _ => table.vector()?.lookup(addr),
        };
        table.addr_of(peer, self.0.member).and_then(look_up).called("address_of")
    }

    /// What an error calls the peer.
    pub(crate) fn describe(&self, peer: Peer) -> impl fmt::Display + use<> {
        self.address_of(peer).map_or_else(|_: Error| "a peer that has gone".to_owned(), |address| address.to_string())
    }
}
