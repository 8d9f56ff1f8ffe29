//! The route over an RDMA port, for an endpoint whose IP address is that of one.

use std::net::IpAddr;
use std::time::Duration;

use fabric_core::settings::{Kind, Setting, exclusion_of};
use fabric_core::{Address, EndpointType, Info, MrMode, Protection, Query, RegionAttr, Result};
use fabric_engine::carrier::DeviceRegion;
use fabric_engine::{Carrier, DatagramSocket, Network, Routes, Timer};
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
    pinning: Option<(IpAddr, VerbsNetwork)>,
}

impl WithVerbs {
    pub(crate) fn new(info: &Info) -> Result<Self> {
        let own = source_among(info, &addresses(info.protection)?)
            .filter(|_| info.domain.mr_mode.expanded().contains(MrMode::ALLOCATED));
        let pinning = own.and_then(|own| Some((own, Verbs::default().network_at(own).ok()?)));
        Ok(Self { tcp: TcpNetwork::new(info)?, pinning })
    }

    /// Listens at `own` with rdma_cm, if it is the address of an active port.
    fn open_verbs(&self, info: &Info, own: &Address, timer: Timer) -> Result<Option<impl Carrier>> {
        let fast = addresses(info.protection)?;
        let Some(own) = own.as_socket().filter(|own| fast.contains(&own.ip())) else { return Ok(None) };
        let has_regions = self.pinning.as_ref().is_some_and(|(ip, _)| *ip == own.ip());
        Verbs::default().network_at(own.ip())?.open_beside(info, own.port(), patience()?, has_regions, timer).map(Some)
    }
}

impl Network for WithVerbs {
    const PINS: bool = true;

    fn open(&self, info: &Info, timer: Timer) -> Result<Routes> {
        let routes = self.tcp.open(info, timer.sibling())?;
        let own = routes.address();
        Ok(match self.open_verbs(info, &own, timer).inspect_err(|error| go_without("verbs", &own, error)) {
            Ok(Some(verbs)) => routes.prefer(verbs),
            _ => routes,
        })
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
