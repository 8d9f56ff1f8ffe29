//! The enabled endpoint: its life, its name and its peers.

use std::collections::VecDeque;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use fabric_core::{self as raw, Addr, Address, Caps, Error, ErrorKind, Fault, Info, Result};
use rustix_futex_sync::Mutex;

use crate::reactor::{Interest, Waiters};
use crate::{Buffer, Domain, Event, Hints, inflight};

/// Sends, receives and reaches into peers' memory.
///
/// It is a handle: clones share the endpoint, from any thread. It closes with the last of its
/// handles, operations and regions, and what it has sent is not lost by that.
#[derive(Clone)]
pub struct Endpoint {
    /// First, and not in `shared`: so it closes on the thread that drops the last handle, even while
    /// the reactor has `shared`, and before its buffers are freed.
    pub(crate) raw: raw::Endpoint,
    /// What takes its receives: `raw` again, or a receive context.
    pub(crate) receiver: raw::Endpoint,
    pub(crate) shared: Arc<Shared>,
    /// Its place among the endpoints that have `shared`.
    pub(crate) member: usize,
}

pub(crate) struct Shared {
    /// Before the queue, whose descriptor it watches.
    pub(crate) interest: Interest,
    pub(crate) queue: raw::CompletionQueue,
    pub(crate) serial: u64,
    pub(crate) domain: Domain,
    pub(crate) tells_senders: bool,
    /// Events that were read by someone who was waiting for something else.
    pub(crate) stash: Mutex<VecDeque<Event>>,
    pub(crate) has_stash: AtomicBool,
    /// Those who wait for an event, or for room to post.
    pub(crate) waiters: Waiters,
    /// How many operations have a handle.
    pub(crate) started: AtomicUsize,
    /// How many operations have a waker.
    pub(crate) sleepers: AtomicUsize,
    peers: Peers,
    /// Each member's.
    addresses: Vec<Address>,
}

/// The peers of an endpoint, and of the other contexts at its address.
#[derive(Clone)]
pub(crate) struct Peers {
    /// A connection has none.
    pub(crate) vector: Option<raw::AddressVector>,
    serial: u64,
}

fn next_serial() -> u64 {
    static SERIAL: AtomicU64 = AtomicU64::new(1);
    SERIAL.fetch_add(1, Relaxed)
}

impl Peers {
    pub(crate) fn new(vector: Option<raw::AddressVector>) -> Self {
        Self { vector, serial: next_serial() }
    }
}

/// Another endpoint, as the endpoint that added it knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    addr: Addr,
    table: u64,
}

impl Peer {
    /// Its `fi_addr_t`. Our providers count from 0 in the order of adding, so it can index an
    /// application's own table of peers.
    pub fn number(self) -> u64 {
        self.addr.0
    }
}

impl Endpoint {
    /// Opens and enables an endpoint on the best of what fits the hints.
    pub fn open(hints: &Hints) -> Result<Self> {
        Domain::open(hints)?.endpoint()?.enable()
    }

    /// The name that peers reach it by. It can be printed, parsed and serialized.
    pub fn address(&self) -> &Address {
        &self.shared.addresses[self.member]
    }

    /// The address that the hints' [`toward`](Hints::toward) named.
    pub fn destination(&self) -> Option<&Address> {
        self.info().destination.as_ref()
    }

    /// Its names, capabilities and limits.
    pub fn info(&self) -> &Info {
        self.raw.info()
    }

    /// The domain that it was opened from.
    pub fn domain(&self) -> &Domain {
        &self.shared.domain
    }

    /// Short for [`Domain::buffer`].
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        self.domain().buffer(len)
    }

    /// Short for [`Domain::buffer_from`].
    pub fn buffer_from(&self, bytes: impl Into<Vec<u8>>) -> Result<Buffer> {
        self.domain().buffer_from(bytes)
    }

    /// Makes a peer known. Nothing is sent: a connection is made by the first transfer.
    pub fn add_peer(&self, address: &Address) -> Result<Peer> {
        Ok(self.shared.peer(self.shared.vector()?.insert(address)?))
    }

    /// As [`add_peer`](Self::add_peer), for the endpoint at this host name or address and this port.
    pub fn add_peer_at(&self, node: &str, port: u16) -> Result<Peer> {
        self.add_peer(&self.shared.vector()?.resolve(Some(node), Some(&port.to_string()))?)
    }

    /// Adds the endpoint at each of `ports` on each of `nodes`, node by node. A name that cannot be
    /// resolved adds none.
    pub fn add_peers_at(&self, nodes: &[impl AsRef<str>], ports: RangeInclusive<u16>) -> Result<Vec<Peer>> {
        let vector = self.shared.vector()?;
        let pairs = nodes.iter().flat_map(|node| ports.clone().map(move |port| (node.as_ref(), port.to_string())));
        let addresses: Vec<_> =
            pairs.map(|(node, port)| vector.resolve(Some(node), Some(&port))).collect::<Result<_>>()?;
        addresses.iter().map(|address| self.add_peer(address)).collect()
    }

    /// The peer with this [number](Peer::number).
    pub fn peer_numbered(&self, number: u64) -> Result<Peer> {
        self.shared.vector()?.lookup(Addr(number)).map(|_| self.shared.peer(Addr(number)))
    }

    /// Names one of the [contexts](Domain::contexts) at `peer`'s address, from another context. A
    /// plain peer names the first.
    pub fn context_of(&self, peer: Peer, index: usize) -> Result<Peer> {
        let bits = self.shared.vector()?.attr().rx_ctx_bits;
        if let Some(fault) = Fault::above_limit(ErrorKind::Invalid, "index", index, (1 << bits) - 1) {
            return Err(fault.remedy("open as many contexts as the peer has").into());
        }
        Ok(self.shared.peer(self.shared.addr_of(peer)?.split_context(bits).0.at_context(index, bits)))
    }

    /// Undoes one [`add_peer`](Self::add_peer). The next peer that is added may equal this one.
    pub fn remove_peer(&self, peer: Peer) -> Result<()> {
        self.shared.vector()?.remove(self.shared.addr_of(peer)?)
    }

    /// The address that a peer was added with.
    pub fn address_of(&self, peer: Peer) -> Result<Address> {
        self.shared.vector()?.lookup(self.shared.addr_of(peer)?)
    }
}

impl Shared {
    pub(crate) fn new(domain: Domain, queue: raw::CompletionQueue, peers: Peers, addresses: Vec<Address>) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            tells_senders: domain.info().caps.contains(Caps::SOURCE) && peers.vector.is_some(),
            interest: Interest::new(this.clone(), queue.descriptor().ok()),
            queue,
            serial: next_serial(),
            domain,
            stash: Mutex::default(),
            has_stash: false.into(),
            waiters: Waiters::default(),
            started: 0.into(),
            sleepers: 0.into(),
            peers,
            addresses,
        })
    }

    fn vector(&self) -> Result<&raw::AddressVector> {
        let fault = || Fault::new(ErrorKind::NoAddressVector, "a connection has one peer").remedy("use its peer()");
        self.peers.vector.as_ref().ok_or_else(|| fault().into())
    }

    #[inline(always)]
    pub(crate) fn peer(&self, addr: Addr) -> Peer {
        Peer { addr, table: self.peers.serial }
    }

    #[inline(always)]
    pub(crate) fn addr_of(&self, peer: Peer) -> Result<Addr> {
        #[cold]
        fn foreign(addr: Addr) -> Error {
            Fault::value(ErrorKind::Invalid, "peer", addr, "was added to another endpoint")
                .remedy("call add_peer on this one")
                .into()
        }
        if peer.table == self.peers.serial { Ok(peer.addr) } else { Err(foreign(peer.addr)) }
    }

    #[inline(always)]
    pub(crate) fn peer_at(&self, addr: Addr) -> Option<Peer> {
        (addr != Addr::UNSPEC).then_some(self.peer(addr))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: whatever held the raw endpoint also held this struct, and let go of it later.
        unsafe { inflight::free_stranded(&self.domain.pool, self.serial) };
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.raw, self.address())
    }
}
