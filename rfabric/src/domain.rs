//! The domain, and the first of an endpoint's two states.

use std::sync::Arc;

use fabric_core::{self as raw, Address, AvAttr, BindFlags, CqAttr, Info, Result, WaitObject};

use crate::buffer::Pool;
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

    /// A buffer of `len` zeros.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        self.buffer_from(crate::buffer::zeroed(len)?)
    }

    /// A buffer that holds `bytes`. A `Vec` is taken over without a copy.
    pub fn buffer_from(&self, bytes: impl Into<Vec<u8>>) -> Result<Buffer> {
        Buffer::new(&self.pool, bytes.into())
    }

    /// Opens an endpoint, which cannot transfer anything until it is enabled.
    pub fn endpoint(&self) -> Result<DisabledEndpoint> {
        Ok(DisabledEndpoint { raw: self.pool.domain.open_endpoint(self.info())?, domain: self.clone() })
    }
}

/// An endpoint that can still be configured, and has no way to send or receive.
#[derive(Debug)]
pub struct DisabledEndpoint {
    raw: raw::Endpoint,
    domain: Domain,
}

impl DisabledEndpoint {
    /// The name that peers will reach it by. Some other libraries' providers have none yet.
    pub fn address(&self) -> Result<Address> {
        self.raw.address()
    }

    /// Sets one of libfabric's endpoint options.
    pub fn set_option(&mut self, option: raw::EndpointOption, value: usize) -> Result<()> {
        self.raw.set_option(option, value)
    }

    /// Makes it ready for transfers.
    pub fn enable(self) -> Result<Endpoint> {
        let domain = &self.domain.pool.domain;
        let open_queue = |wait| domain.open_completion_queue(&CqAttr { wait, ..CqAttr::default() });
        // Without a descriptor, waiting falls back on a timer.
        let queue = open_queue(WaitObject::FD).or_else(|_| open_queue(WaitObject::NONE))?;
        let peers = domain.open_address_vector(&AvAttr::default())?;
        self.raw.bind_completion_queue(&queue, BindFlags::TRANSMIT | BindFlags::RECV)?;
        self.raw.bind_address_vector(&peers, BindFlags::empty())?;
        self.raw.enable()?;
        Endpoint::new(self.domain, self.raw, queue, peers)
    }
}
