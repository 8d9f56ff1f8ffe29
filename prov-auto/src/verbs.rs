//! The route over an RDMA port, for an endpoint whose IP address is that of one.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use fabric_core::settings::{Kind, Setting, exclusion_of};
use fabric_core::{Address, EndpointType, Info, MrMode, Protection, Query, RegionAttr, Result};
use fabric_engine::carrier::DeviceRegion;
use fabric_engine::{DatagramSocket, Network, Routes, Timer};
use prov_tcp::TcpNetwork;
use prov_verbs::{Verbs, VerbsNetwork};

use crate::network::go_without;

pub(crate) static TIMEOUT: Setting = Setting::new(
    "FI_AUTO_VERBS_TIMEOUT",
    Kind::Text,
    "The time in which a peer must answer over verbs, or it goes by tcp. A bare number counts milliseconds, and 0 leaves verbs out (default: 1500).",
);

/// A host with no RDMA port does not answer at all.
fn patience() -> Result<Duration> {
    Ok(TIMEOUT.milliseconds(Duration::from_secs(3600))?.unwrap_or(Duration::from_millis(1500)))
}

/// The addresses at which an endpoint also has verbs.
pub(crate) fn addresses(protection: Protection) -> Result<Vec<IpAddr>> {
    Ok(if patience()?.is_zero() || protection.with_settings()?.encrypts || exclusion_of("verbs").is_some() {
        Vec::new()
    } else {
        Verbs::default().addresses().unwrap_or_default()
    })
}

fn source_among(info: &Info, fast: &[IpAddr]) -> Option<IpAddr> {
    info.source.as_ref().and_then(Address::as_socket).map(|source| source.ip()).filter(|ip| fast.contains(ip))
}

/// Gives an offer at a `fast` address the device's RMA, if the hints promise that a region's pages stay.
pub(crate) fn adapt(offer: &mut Info, query: &Query<'_>, fast: &[IpAddr]) {
    let keeps_pages = query.hints.is_some_and(|hints| hints.domain.mr_mode.expanded().contains(MrMode::ALLOCATED));
    if keeps_pages && offer.endpoint.kind != EndpointType::DGRAM && source_among(offer, fast).is_some() {
        offer.domain.mr_mode |= MrMode::ALLOCATED;
        fabric_engine::relax_order(offer, query);
    }
}

/// tcp, with verbs ahead of it for the endpoints that are at the address of an active port.
pub(crate) struct WithVerbs {
    tcp: TcpNetwork,
    /// The domain's address and its port, if regions may be pinned there.
    pinning: Option<(IpAddr, Arc<VerbsNetwork>)>,
}

impl WithVerbs {
    pub(crate) fn new(info: &Info) -> Result<Self> {
        let own = source_among(info, &addresses(info.protection)?)
            .filter(|_| info.domain.mr_mode.expanded().contains(MrMode::ALLOCATED));
        let pinning = own.and_then(|own| Some((own, Arc::new(Verbs::default().network_at(own, info).ok()?))));
        Ok(Self { tcp: TcpNetwork::new(info)?, pinning })
    }

    /// The network of the port that has the address `own`, if an active one has, and whether the regions are there.
    fn port_at(&self, info: &Info, own: &Address) -> Result<Option<(Arc<VerbsNetwork>, bool)>> {
        let fast = addresses(info.protection)?;
        let Some(own) = own.as_socket().filter(|own| fast.contains(&own.ip())) else { return Ok(None) };
        Ok(Some(match self.pinning.as_ref().filter(|(ip, _)| *ip == own.ip()) {
            Some((_, verbs)) => (verbs.clone(), true),
            None => (Arc::new(Verbs::default().network_at(own.ip(), info)?), false),
        }))
    }
}

impl Network for WithVerbs {
    const PINS: bool = true;

    fn open(&self, info: &Info, timer: Timer) -> Result<Routes> {
        let routes = self.tcp.open(info, timer.sibling())?;
        let own = routes.address();
        let (routes, outcome) = match self.port_at(info, &own) {
            Ok(Some((verbs, has_regions))) => verbs.open_before(routes, info, (patience()?, has_regions), timer),
            other => (routes, other.map(drop)),
        };
        if let Err(error) = outcome {
            go_without("verbs", &own, &error);
        }
        Ok(routes)
    }

    fn open_datagram(&self, info: &Info) -> Result<Option<Box<dyn DatagramSocket>>> {
        self.tcp.open_datagram(info)
    }

    fn canonical(&self, address: &Address) -> Result<Address> {
        self.tcp.canonical(address)
    }

    unsafe fn register(&self, attr: &RegionAttr<'_>) -> Result<Option<Box<dyn DeviceRegion>>> {
        // SAFETY: the caller's promise is passed on.
        Ok(self.pinning.as_ref().and_then(|(_, verbs)| unsafe { verbs.register_on_demand(attr) }))
    }
}
