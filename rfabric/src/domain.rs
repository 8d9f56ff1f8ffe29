//! The domain, and the first of an endpoint's two states.

use std::sync::Arc;

use fabric_core::{
    self as raw, Address, AvAttr, BindFlags, Counter, CounterAttr, CqAttr, EndpointType, ErrorKind, Fault, Info,
    Result, WaitObject,
};

use crate::buffer::{Pool, Storage};
use crate::memory::Allocation;
use crate::news::News;
use crate::peers::{PeerTable, Peers};
use crate::wording::Called;
use crate::{Buffer, Endpoint, Hints};

/// One provider on one interface. Its buffers work with all of its endpoints.
///
/// It is a handle: clones share the domain, which lasts as long as anything made from it.
#[derive(Clone, Debug)]
pub struct Domain {
    pub(crate) pool: Arc<Pool>,
}

impl Domain {
    pub(crate) fn new(raw: raw::Domain) -> Self {
        Self { pool: Arc::new(Pool::new(raw)) }
    }

    /// Opens the best of what fits the hints.
    pub fn open(hints: &Hints) -> Result<Self> {
        hints.offers()?[0].open()
    }

    /// Its names, capabilities and limits.
    pub fn info(&self) -> &Info {
        self.pool.domain.info()
    }

    /// A buffer of `len` zeros, which starts at a page boundary.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        Allocation::zeroed(len).and_then(|pages| Buffer::new(&self.pool, Storage::Pages(pages))).called("buffer")
    }

    /// A buffer that holds `bytes`. A `Vec` or a `Box` is taken over without a copy.
    pub fn buffer_from(&self, bytes: impl Into<Vec<u8>>) -> Result<Buffer> {
        Buffer::new(&self.pool, Storage::Vec(bytes.into())).called("buffer_from")
    }

    /// Opens an endpoint, which cannot transfer anything until it is enabled.
    pub fn endpoint(&self) -> Result<DisabledEndpoint> {
        Ok(DisabledEndpoint {
            raw: self.pool.domain.open_endpoint(self.info()).called("endpoint")?,
            domain: self.clone(),
        })
    }

    /// Opens a counter, for endpoints and regions to [count](DisabledEndpoint::count) on and for
    /// [requests](crate::Request::after) and [tasks](crate::CounterExt::reaches) to wait for.
    pub fn counter(&self) -> Result<Counter> {
        let open = |wait| self.pool.domain.open_counter(&CounterAttr { wait, ..CounterAttr::default() });
        open(WaitObject::UNSPEC).or_else(|_| open(WaitObject::NONE)).called("counter")
    }

    /// Without a descriptor, waiting falls back on a timer.
    pub(crate) fn open_queue(&self) -> Result<raw::CompletionQueue> {
        let open = |wait| self.pool.domain.open_completion_queue(&CqAttr { wait, ..CqAttr::default() });
        open(WaitObject::FD).or_else(|_| open(WaitObject::NONE))
    }

    pub(crate) fn open_vector(&self, attr: AvAttr) -> Result<raw::AddressVector> {
        if self.info().endpoint.kind == EndpointType::MSG {
            let fault = Fault::value(ErrorKind::Invalid, "ep_attr.type", EndpointType::MSG, "needs a connection");
            return Err(fault.remedy("call connect or listen").into());
        }
        self.pool.domain.open_address_vector(&attr)
    }
}

/// An endpoint that can still be configured, and has no way to send or receive.
#[derive(Debug)]
pub struct DisabledEndpoint {
    pub(crate) raw: raw::Endpoint,
    pub(crate) domain: Domain,
}

impl DisabledEndpoint {
    /// The name that peers will reach it by. Some other libraries' providers have none yet.
    pub fn address(&self) -> Result<Address> {
        self.raw.address().called("address")
    }

    /// Gives it another name.
    pub fn rename(&mut self, address: &Address) -> Result<()> {
        self.raw.rename(address).called("rename")
    }

    /// Sets one of libfabric's endpoint options.
    pub fn set_option(&mut self, option: raw::EndpointOption, value: usize) -> Result<()> {
        self.raw.set_option(option, value).called("set_option")
    }

    /// Has `counter` count these kinds of its operations. Counting peers' accesses needs
    /// [`Caps::RMA_EVENT`](crate::Caps) in the hints.
    pub fn count(&mut self, counter: &Counter, kinds: BindFlags) -> Result<()> {
        self.raw.bind_counter(counter, kinds).called("count")
    }

    /// Makes it ready for transfers.
    pub fn enable(self) -> Result<Endpoint> {
        self.enable_with(AvAttr::default()).called("enable")
    }

    /// As [`enable`](Self::enable), with the peers of every endpoint of this user and host that gives the
    /// same `name`: what one [adds](Endpoint::add_peer), the others find by its [number](Endpoint::peer_numbered).
    pub fn enable_sharing_peers(self, name: &str) -> Result<Endpoint> {
        self.enable_with(AvAttr { name: Some(name.to_owned()), ..AvAttr::default() }).called("enable_sharing_peers")
    }

    fn enable_with(self, peers: AvAttr) -> Result<Endpoint> {
        let (vector, queue) = (self.domain.open_vector(peers)?, self.domain.open_queue()?);
        self.raw.bind_address_vector(&vector, BindFlags::empty())?;
        self.raw.bind_completion_queue(&queue, BindFlags::TRANSMIT | BindFlags::RECV)?;
        self.raw.enable()?;
        self.into_enabled(queue, Some(vector), None)
    }

    pub(crate) fn into_enabled(
        self,
        queue: raw::CompletionQueue,
        vector: Option<raw::AddressVector>,
        connection: Option<(Address, Arc<News>)>,
    ) -> Result<Endpoint> {
        let (address, peers) = (self.raw.address()?, Arc::new(Peers::new(PeerTable::new(vector))));
        let members = vec![(self.raw.clone(), self.raw, address)];
        Ok(Endpoint::group(&self.domain, (queue, peers), members, connection)?.remove(0))
    }
}
