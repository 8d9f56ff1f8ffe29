//! A domain: one port, and the way that its endpoints are reached.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use fabric_core::{Address, ErrorKind, Fault, Info, RegionAttr, Result};
use fabric_engine::carrier::{Blockers, DeviceRegion};
use fabric_engine::{DatagramSocket, Network, Routes, Timer};

use crate::carrier::Role;
use crate::class::Class;
use crate::datagram::Socket;
use crate::discovery::Host;
use crate::name::{self, PairName};
use crate::open_port::Tenancy;
use crate::region::{Region, RegionOnDemand};
use crate::{Port, VerbsCarrier, check};

/// One port, as the source of a domain's carriers.
pub struct VerbsNetwork {
    tenancy: Arc<Tenancy>,
    /// `None` connects by queue-pair numbers.
    cm: Option<IpAddr>,
}

impl VerbsNetwork {
    pub(crate) fn new(host: &Host, port: &Port, address: Option<IpAddr>) -> Self {
        Self { tenancy: Arc::new(Tenancy::new(host.tables.verbs, port.clone(), host.config.clone())), cm: address }
    }

    /// Keeps the device open also while no endpoint or region does.
    pub(crate) fn held(self) -> Result<Self> {
        self.tenancy.hold().map(|()| self)
    }

    /// Opens a carrier under the IP port of another route, which takes the peers that this one does not
    /// reach within `patience`. It pairs only with its like. `has_regions` says whether the domain's are on this port.
    pub fn open_beside(
        &self,
        info: &Info,
        port: u16,
        patience: Duration,
        has_regions: bool,
        timer: Timer,
    ) -> Result<VerbsCarrier> {
        self.carrier(port, Role { patience: Some(patience), has_regions, class: self.class(info) }, timer)
    }

    /// A region that is pinned once a peer's device wants it, for a domain whose peers may all use other routes.
    ///
    /// # Safety
    ///
    /// As for [`Network::register`].
    pub unsafe fn register_on_demand(&self, attr: &RegionAttr<'_>) -> Option<Box<dyn DeviceRegion>> {
        // SAFETY: the caller's promise is the one that is needed.
        Some(Box::new(unsafe { RegionOnDemand::new(&self.tenancy, attr) }?))
    }

    fn class(&self, info: &Info) -> Class {
        Class::new(info, &self.tenancy.config)
    }

    fn check_unnamed(&self, info: &Info) -> Result<()> {
        let Some(source) = info.source.as_ref().filter(|_| self.cm.is_none()) else { return Ok(()) };
        let port = &self.tenancy.port;
        match PairName::read_port(source) {
            Some(name) if name.is_on(port) => return Ok(()),
            Some(_) => {
                return Err(Fault::value(ErrorKind::Invalid, "src_addr", source, format!("is not on {port}")).into());
            }
            None => {}
        }
        let fault = Fault::value(
            ErrorKind::Invalid,
            "src_addr",
            source,
            "cannot be chosen: the device numbers its queue pairs",
        );
        Err(fault.remedy("give none, and ask fi_getname").into())
    }

    fn carrier(&self, service: u16, role: Role, timer: Timer) -> Result<VerbsCarrier> {
        VerbsCarrier::open(self.tenancy.clone(), self.cm.map(|ip| SocketAddr::new(ip, service)), role, timer)
    }
}

impl Network for VerbsNetwork {
    const PINS: bool = true;

    fn open(&self, info: &Info, timer: Timer) -> Result<Routes> {
        self.check_unnamed(info)?;
        let source = info.source.as_ref().and_then(Address::as_socket);
        if let Some((source, own)) =
            source.zip(self.cm).filter(|(source, own)| source.ip() != *own && !source.ip().is_unspecified())
        {
            let fault = Fault::value(ErrorKind::Invalid, "src_addr", source.ip(), "is not the domain's address");
            return Err(fault.accepted(own).into());
        }
        let role = Role { patience: None, has_regions: true, class: self.class(info) };
        self.carrier(source.map_or(0, |source| source.port()), role, timer).map(Routes::new)
    }

    /// A datagram queue pair has no IP port, so under one the messages go by reliable pairs.
    fn open_datagram(&self, info: &Info) -> Result<Option<Box<dyn DatagramSocket>>> {
        self.check_unnamed(info)?;
        self.cm
            .is_none()
            .then(|| Ok(Box::new(Socket::open(&self.tenancy.open_port()?, self.class(info))?) as _))
            .transpose()
    }

    fn canonical(&self, address: &Address) -> Result<Address> {
        if self.cm.is_none() {
            let name = PairName::read(ErrorKind::Invalid, "address", address)?;
            let port = &self.tenancy.port;
            return check::pairing(port, name, name.link_layer(), port.mtu).map(|_| name.address());
        }
        let socket = name::socket(ErrorKind::Invalid, "address", address)?;
        if socket.port() == 0 || socket.ip().is_unspecified() || socket.ip().is_multicast() {
            let fault = Fault::value(ErrorKind::Invalid, "address", address, "names no single endpoint");
            return Err(fault.accepted("one host's address with a port, as fi_getname gives it").into());
        }
        Ok(socket.into())
    }

    fn address_len(&self) -> Option<usize> {
        self.cm.is_none().then_some(PairName::LEN)
    }

    unsafe fn register(&self, attr: &RegionAttr<'_>) -> Result<Option<Box<dyn DeviceRegion>>> {
        // SAFETY: the caller's promise is the one that is needed.
        Ok(unsafe { Region::register(&self.tenancy, attr) }?.map(|region| Box::new(region) as _))
    }

    fn suspend(&self) -> Result<()> {
        self.tenancy.let_go();
        Ok(())
    }

    fn resume(&self) -> Result<()> {
        self.tenancy.hold()
    }

    fn describe(&self, blockers: &mut Blockers) {
        let device = &self.tenancy.port.device;
        blockers.0.extend(self.tenancy.is_held().then(|| format!("the open RDMA device {device}")));
    }
}
