//! A domain: one port, and the way that its endpoints are reached.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use fabric_core::{Address, ErrorKind, Fault, Info, Rails, RegionAttr, Result, log};
use fabric_engine::carrier::{Blockers, DeviceRegion};
use fabric_engine::{DatagramSocket, Network, Rail, Routes, Timer};

use crate::carrier::Role;
use crate::class::Class;
use crate::datagram::Socket;
use crate::discovery::Host;
use crate::name::{self, PairName};
use crate::open_port::Tenancy;
use crate::rails::{self, RegionOnRails};
use crate::region::{Region, RegionOnDemand};
use crate::{Port, VerbsCarrier, check};

/// One port, as the source of a domain's carriers.
pub struct VerbsNetwork {
    tenancy: Arc<Tenancy>,
    /// `None` connects by queue-pair numbers.
    cm: Option<IpAddr>,
    /// What it is as a rail, and the domain's other rails.
    rail: Option<Rail>,
    others: Vec<VerbsNetwork>,
}

impl VerbsNetwork {
    pub(crate) fn new(host: &Host, port: &Port, cm: Option<IpAddr>, rails: Option<&Rails>) -> Self {
        let others = rails.map(|rails| rails::others(host, rails, port, cm)).unwrap_or_default();
        let config = if others.is_empty() { host.config.clone() } else { host.config.for_rails() };
        let network = |device, (port, cm): (&Port, _)| Self {
            tenancy: Arc::new(Tenancy::new(host.tables.verbs, port.clone(), config.clone())),
            cm,
            rail: rails.map(|_| rails::describe(port, cm, device)),
            others: Vec::new(),
        };
        Self {
            others: (1..).zip(others).map(|(device, other)| network(device, other)).collect(),
            ..network(0, (port, cm))
        }
    }

    /// Keeps the device open also while no endpoint or region does.
    pub(crate) fn held(self) -> Result<Self> {
        self.resume().map(|()| self)
    }

    /// Puts a route in front of `routes`, under their IP port. They take the peers that it does not reach within
    /// `patience`. It pairs only with its like. `has_regions` says whether the domain's are on this port. After a failure
    /// the routes come back as they were.
    pub fn open_before(
        &self,
        routes: Routes,
        info: &Info,
        (patience, has_regions): (Duration, bool),
        timer: Timer,
    ) -> (Routes, Result<()>) {
        let port = routes.address().as_socket().map_or(0, |own| own.port());
        let role = Role { patience: Some(patience), has_regions, class: self.class(info) };
        match self.carrier(port, role, timer.sibling()) {
            Ok(carrier) => {
                let routes = routes.on_rail(Rail::new(info.domain.name.clone().unwrap_or_default())).prefer(carrier);
                (self.add_rails(routes, role, &timer).on_rail(Rail::new(self.tenancy.port.domain_name())), Ok(()))
            }
            Err(error) => (routes, Err(error)),
        }
    }

    /// This port's route is in front.
    fn add_rails(&self, mut routes: Routes, role: Role, timer: &Timer) -> Routes {
        for (other, rail) in self.others.iter().filter_map(|other| Some((other, other.rail.clone()?))) {
            match other.carrier(0, role, timer.sibling()) {
                Ok(carrier) => routes.add_rail(carrier, rail),
                Err(error) => {
                    log::announce(format_args!("{} goes without the rail {}: {error}", routes.address(), rail.name))
                }
            }
        }
        self.rail.clone().into_iter().fold(routes, Routes::on_rail)
    }

    /// # Safety
    ///
    /// As for [`Network::register`].
    unsafe fn on_rails(&self, own: impl DeviceRegion + 'static, attr: &RegionAttr<'_>) -> Box<dyn DeviceRegion> {
        // SAFETY: the caller's promise is the one that is needed.
        let others =
            Vec::from_iter(self.others.iter().filter_map(|it| unsafe { RegionOnDemand::new(&it.tenancy, attr) }));
        if others.is_empty() { Box::new(own) } else { Box::new(RegionOnRails { own: Box::new(own), others }) }
    }

    /// A region that is pinned once a peer's device wants it, for a domain whose peers may all use other routes.
    ///
    /// # Safety
    ///
    /// As for [`Network::register`].
    pub unsafe fn register_on_demand(&self, attr: &RegionAttr<'_>) -> Option<Box<dyn DeviceRegion>> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { Some(self.on_rails(RegionOnDemand::new(&self.tenancy, attr)?, attr)) }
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
        self.carrier(source.map_or(0, |source| source.port()), role, timer.sibling())
            .map(|carrier| self.add_rails(Routes::new(carrier), role, &timer))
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
        unsafe { Ok(Region::register(&self.tenancy, attr)?.map(|region| self.on_rails(region, attr))) }
    }

    fn suspend(&self) -> Result<()> {
        self.tenancy.let_go();
        self.others.iter().try_for_each(Self::suspend)
    }

    fn resume(&self) -> Result<()> {
        for other in &self.others {
            // Its carriers say why they go without it.
            _ = other.tenancy.hold();
        }
        self.tenancy.hold()
    }

    fn describe(&self, blockers: &mut Blockers) {
        let device = &self.tenancy.port.device;
        blockers.0.extend(self.tenancy.is_held().then(|| format!("the open RDMA device {device}")));
        self.others.iter().for_each(|other| other.describe(blockers));
    }
}
