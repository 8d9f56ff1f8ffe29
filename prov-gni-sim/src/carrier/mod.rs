//! The engine's carrier over one simulated NIC.

mod atomic;
mod attached;
mod bounce;
pub(crate) mod frames;
mod jobs;
mod remote_memory;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use attached::Attached;
use fabric_core::{Address, AddressFormat, Result};
use fabric_engine::carrier::{
    Blockers, Calls, ConnectionId, End, Full, Payload, Properties, RemoteMemory, Salvage, Sink, Token,
};
use fabric_engine::{Carrier, Watcher};
pub(crate) use frames::FRAMING_LEN;

use crate::address::GniAddress;
use crate::ugni::Connection;
use crate::{DomainOps, Knob, NAME, Tuning};

/// What outlasts a suspension, and the NIC while there is none.
pub(crate) struct GniCarrier {
    attached: Option<Attached>,
    own: GniAddress,
    format: AddressFormat,
    tuning: Tuning,
    domain: Arc<DomainOps>,
    watcher: Watcher,
    is_enabled: bool,
    /// It has given up its name, and not just for a suspension.
    refuses_calls: bool,
}

impl From<ConnectionId> for Connection {
    fn from(connection: ConnectionId) -> Self {
        Self(connection.0)
    }
}

impl From<Connection> for ConnectionId {
    fn from(connection: Connection) -> Self {
        Self(connection.0)
    }
}

/// The CDM id that a source address asks for, if it asks for one.
fn wanted_id(source: Option<&Address>) -> Result<Option<u32>> {
    let source = source.map(|source| GniAddress::read("src_addr", source)).transpose()?;
    Ok(source.map(|source| source.name.cdm_id).filter(|&id| id != 0))
}

impl GniCarrier {
    pub fn open(
        domain: Arc<DomainOps>,
        source: Option<&Address>,
        format: AddressFormat,
        watcher: Watcher,
    ) -> Result<Self> {
        let config = domain.config();
        let mut attached = Attached::new(domain.clone(), wanted_id(source)?, config.tuning, format, watcher.clone())?;
        attached.nic.listen()?;
        Ok(Self {
            own: GniAddress { name: attached.nic.name(), cookie: config.credentials.cookie },
            attached: Some(attached),
            format,
            tuning: config.tuning,
            domain,
            watcher,
            is_enabled: false,
            refuses_calls: false,
        })
    }

    fn attached(&mut self) -> &mut Attached {
        self.attached.as_mut().expect(NOT_SUSPENDED)
    }
}

const NOT_SUSPENDED: &str = "the engine does not use a carrier that is suspended";

// SAFETY: payloads are copied or held as each method says. Only `poll` writes, through the sink or
// a job's destination. Closing a connection forgets its loan and its jobs, and stops its transactions.
unsafe impl Carrier for GniCarrier {
    fn address(&self) -> Address {
        self.own.spell(self.format)
    }

    fn properties(&self) -> Properties {
        Properties {
            copy_max: self.tuning.get(Knob::MailboxMessageSize) as usize,
            eager_max: self.tuning.get(Knob::RendezvousThreshold) as usize - 1,
            has_accesses: true,
            is_confidential: true,
            ..Properties::new(NAME)
        }
    }

    fn enable(&mut self) -> Result<()> {
        self.attached().enable()?;
        self.is_enabled = true;
        Ok(())
    }

    fn dial(&mut self, to: &Address, _from: Option<&Address>) -> Result<ConnectionId, Box<End>> {
        self.attached().dial(to).map(Into::into)
    }

    unsafe fn send(&mut self, connection: ConnectionId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        // SAFETY: the payload can be read during this call.
        unsafe { self.attached().send(connection.into(), header, payload) }
    }

    unsafe fn lend(
        &mut self,
        connection: ConnectionId,
        header: &[u8],
        payload: Payload<'_>,
        token: Token,
    ) -> Result<(), Full> {
        // SAFETY: the payload can be read until it is released or reclaimed, or the connection is closed.
        unsafe { self.attached().lend(connection.into(), header, payload, token) }
    }

    fn reclaim(&mut self, connection: ConnectionId, token: Token, copy: Payload<'_>) {
        if let Some(loan) = &mut self.attached().state(connection.into()).loan {
            loan.reclaim(token, copy);
        }
    }

    fn poll(&mut self, sink: &mut impl Sink) {
        self.attached().poll(sink);
    }

    fn rouse(&mut self) {
        self.attached().nic.catch_up();
    }

    /// The peer holds the mailbox, and reads all that was in it when the connection ended.
    fn undelivered(&mut self, connection: ConnectionId) -> usize {
        let nic = &self.attached().nic;
        let unread = nic.smsg_unreleased(connection.into()) as usize;
        if unread > 0 && nic.has_ended(connection.into()) { unread } else { 0 }
    }

    fn shutdown(&mut self, connection: ConnectionId) {
        self.attached().nic.shutdown(connection.into());
    }

    fn close(&mut self, connection: ConnectionId, _salvage: &mut dyn Salvage) {
        self.attached().close(connection.into());
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.attached.as_ref().expect(NOT_SUSPENDED).nic.descriptor()
    }

    fn arm(&mut self) -> bool {
        self.attached().arm()
    }

    fn admit(&mut self, calls: Calls) -> Result<()> {
        match calls {
            Calls::Accept => self.attached().nic.listen()?,
            Calls::Refuse | Calls::Defer => self.attached().nic.stop_listening(),
        }
        if calls != Calls::Defer {
            self.refuses_calls = calls == Calls::Refuse;
        }
        Ok(())
    }

    /// Clients share this NIC, unless one asks for a CDM id.
    fn reserve(&mut self, source: Option<&Address>) -> Result<Option<Address>> {
        Ok(wanted_id(source)?.is_none().then(|| self.address()))
    }

    fn check_suspension(&self) -> Result<()> {
        Ok(())
    }

    fn suspend(&mut self) -> Result<()> {
        self.attached = None;
        Ok(())
    }

    fn resume(&mut self) -> Result<()> {
        if self.attached.is_none() {
            let (domain, cdm_id) = (self.domain.clone(), Some(self.own.name.cdm_id));
            let mut attached = Attached::new(domain, cdm_id, self.tuning, self.format, self.watcher.clone())?;
            if self.is_enabled {
                attached.enable()?;
            }
            if !self.refuses_calls {
                attached.nic.listen()?;
            }
            self.attached = Some(attached);
        }
        Ok(())
    }

    fn describe(&self, blockers: &mut Blockers) {
        blockers.holds(self.attached.as_ref().map_or(0, Attached::connections), "simulated connection");
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        self.attached.as_mut().map(|attached| attached as _)
    }
}
