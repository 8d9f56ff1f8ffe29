//! The ports beside a domain's own that its endpoints use as rails, and its regions on their devices.

use std::net::IpAddr;

use fabric_core::{Descriptor, Rails, Result};
use fabric_engine::Rail;
use fabric_engine::carrier::{DeviceHandle, DeviceRegion};
use if_addrs::IfAddr;

use crate::Port;
use crate::discovery::{Host, Usable};
use crate::region::RegionOnDemand;

/// The other chosen ports that can be reached as `own` is: each with an address like `cm`, or else by number.
pub(crate) fn others<'a>(
    host: &'a Host,
    rails: &Rails,
    own: &Port,
    cm: Option<IpAddr>,
) -> Vec<(&'a Port, Option<IpAddr>)> {
    let reach = |Usable { port, addresses, has_datagrams }: &'a Usable| match cm {
        _ if port.domain_name() == own.domain_name() || !rails.has_port(&port.device, port.number) => None,
        Some(cm) => Some((port, Some(*addresses.iter().find(|it| it.is_ipv4() == cm.is_ipv4())?))),
        None => (*has_datagrams && port.link_layer == own.link_layer).then_some((port, None)),
    };
    host.ports.iter().filter_map(reach).take(Rails::MAX - 1).collect()
}

pub(crate) fn describe(port: &Port, cm: Option<IpAddr>, device: usize) -> Rail {
    let interfaces = cm.and_then(|_| if_addrs::get_if_addrs().ok()).unwrap_or_default();
    let prefix_len = interfaces.iter().find(|it| Some(it.ip()) == cm).map_or(0, |it| match &it.addr {
        IfAddr::V4(address) => address.prefixlen,
        IfAddr::V6(address) => address.prefixlen,
    });
    let mut rail = Rail::new(port.domain_name());
    (rail.prefix_len, rail.speed, rail.device, rail.is_chosen) = (prefix_len, port.nic().link.speed, device, true);
    rail
}

/// A region on the domain's own device, and on each other one from when a peer first wants it there.
pub(crate) struct RegionOnRails {
    pub own: Box<dyn DeviceRegion>,
    pub others: Vec<RegionOnDemand>,
}

impl DeviceRegion for RegionOnRails {
    fn handle(&self) -> Option<DeviceHandle> {
        self.own.handle()
    }

    fn handle_on(&self, device: usize) -> Option<DeviceHandle> {
        device.checked_sub(1).map_or_else(|| self.handle(), |index| self.others.get(index)?.handle())
    }

    fn descriptor(&self) -> Descriptor {
        self.own.descriptor()
    }

    fn suspend(&mut self) {
        self.own.suspend();
        self.others.iter_mut().for_each(RegionOnDemand::suspend);
    }

    fn resume(&mut self) -> Result<()> {
        self.own.resume()
    }
}
