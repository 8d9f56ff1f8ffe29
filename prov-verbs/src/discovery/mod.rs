//! What the provider offers: a domain for each active port.

mod card;
mod ends;
mod host;

use std::net::{IpAddr, SocketAddr};

use ends::{End, Ends};
use fabric_core::system::route_to;
use fabric_core::{
    Address, AddressFormat, Caps, EndpointType, Error, ErrorKind, Fault, Info, MrMode, Protocol, Query, Rails, Result,
};
pub use host::LEAST_LOCK_LIMIT;
pub(crate) use host::{Host, Tables, Usable, check_usable};

use crate::name::PairName;
use crate::{Gid, LinkLayer, Port};

impl Host {
    /// Everything that fits the addresses of `query`, best first, or why there is nothing.
    pub fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        let ends = Ends::of(query)?;
        let domain = query.hints.and_then(|hints| hints.domain.name.as_deref());
        let by_number = query.hints.is_some_and(|hints| hints.addr_format == AddressFormat::IB_UD)
            || [&ends.source, &ends.destination].iter().any(|end| matches!(end, End::Pair(_)));
        let (mut offers, rails) = (Vec::new(), Rails::of(query.hints)?);
        let is_rail = |it: &&Usable| rails.as_ref().is_none_or(|rails| rails.has_port(&it.port.device, it.port.number));
        if let Some(rails) = rails.as_ref().filter(|_| !self.ports.iter().any(|it| is_rail(&it))) {
            let fault = rails.refuse(ErrorKind::NoData, "leaves no active RDMA port");
            return Err(fault.one_of(self.ports.iter().map(|usable| usable.port.domain_name())).into());
        }
        for Usable { port, addresses, has_datagrams } in self.ports.iter().filter(is_rail) {
            let template = template(query, port);
            let every_kind = |offers| fabric_engine::with_every_kind(offers, |offer| describe_datagrams(offer, port));
            let numbered = numbered(&template, port, self.config.gid(port), &ends).filter(|_| *has_datagrams);
            let mut of_port = every_kind(numbered.into_iter().collect());
            if !by_number && !addresses.is_empty() {
                of_port.retain(|offer| offer.endpoint.kind == EndpointType::DGRAM);
                let addressed = addresses.iter().filter_map(|&own| addressed(&template, own, &ends, domain.is_some()));
                of_port.extend(every_kind(addressed.collect()));
            }
            offers.extend(of_port);
        }
        let kinds = [EndpointType::RDM, EndpointType::MSG, EndpointType::DGRAM];
        offers.sort_by_key(|offer| kinds.iter().position(|&kind| kind == offer.endpoint.kind));
        let is_unknown = |name: &str| !self.ports.iter().any(|it| it.port.domain_name().eq_ignore_ascii_case(name));
        if let Some(name) = domain.filter(|name| is_unknown(name) && !self.absences.is_empty()) {
            let fault = Fault::value(ErrorKind::NoData, "domain_attr.name", format!("\"{name}\""), "is not offered");
            let fault = fault.one_of(self.ports.iter().map(|usable| usable.port.domain_name()));
            return Err(Error::with_faults(ErrorKind::NoData, [&[fault], &self.absences[..]].concat()));
        }
        if offers.is_empty() { Err(self.unreachable(&ends).into()) } else { Ok(offers) }
    }

    fn unreachable(&self, ends: &Ends) -> Fault {
        let describe = |end: &End| match end {
            End::Any => "anywhere".to_owned(),
            End::Sockets(sockets) => sockets.iter().map(SocketAddr::to_string).collect::<Vec<_>>().join(" or "),
            End::Pair(name) => format!("the {} port with {name}", name.link_layer()),
        };
        let ports = self.ports.iter().map(|Usable { port, addresses, .. }| match addresses.first() {
            Some(address) => format!("{port} ({}, {address})", port.link_layer),
            None => format!("{port} ({}, no IP address)", port.link_layer),
        });
        let reason = format!("no active port leads from {} to {}", describe(&ends.source), describe(&ends.destination));
        Fault::new(ErrorKind::NoData, reason).one_of(ports)
    }
}

fn template(query: &Query<'_>, port: &Port) -> Info {
    let mut info = fabric_engine::offer(query);
    fabric_engine::relax_order(&mut info, query);
    info.caps |= Caps::LOCAL_COMM | Caps::REMOTE_COMM;
    info.endpoint.protocol = Protocol::IB_RDM;
    info.domain.mr_mode = MrMode::ALLOCATED;
    info.domain.name = Some(port.domain_name());
    info.nic = Some(card::shared(port, query.asked_at));
    let prefix = port.gid(0).map_or(0, |gid| gid.value.to_bits() >> 64);
    info.fabric.name = Some(match port.link_layer {
        LinkLayer::InfiniBand => format!("IB-{prefix:#018x}"),
        LinkLayer::Ethernet => "RoCE".to_owned(),
    });
    info
}

/// States the limits of a datagram queue pair, where the endpoint is one.
fn describe_datagrams(offer: &mut Info, port: &Port) {
    if offer.addr_format == AddressFormat::IB_UD {
        (offer.endpoint.protocol, offer.endpoint.max_msg_size) = (Protocol::IB_UD, port.mtu.bytes());
        (offer.tx.inject_size, offer.domain.cq_data_size) = (offer.tx.inject_size.min(port.mtu.bytes()), 0);
    }
}

/// The offer of an endpoint that rdma_cm reaches at `own`.
fn addressed(template: &Info, own: IpAddr, ends: &Ends, names_a_domain: bool) -> Option<Info> {
    let source = ends.source.seen_from(own, |ip| ip == own)?;
    // Whoever has chosen no port wants one that the destination is routed through.
    let is_chosen = source.is_some() || names_a_domain;
    let destination = ends.destination.seen_from(own, |ip| {
        !ip.is_loopback() && (is_chosen || route_to((ip, 0).into()).is_some_and(|from| from.ip() == own))
    })?;
    let source = Address::from(source.unwrap_or(SocketAddr::new(own, 0)));
    let (addr_format, destination) = (source.format(), destination.map(Address::from));
    Some(Info { addr_format, source: Some(source), destination, ..template.clone() })
}

/// The offer of an endpoint that is reached by a queue pair's number, which only the device can choose.
fn numbered(template: &Info, port: &Port, gid: Option<Gid>, ends: &Ends) -> Option<Info> {
    let is_here = match &ends.source {
        End::Any => true,
        End::Pair(name) => name.is_on(port),
        End::Sockets(_) => false,
    };
    let destination = match &ends.destination {
        End::Any => None,
        End::Pair(name) if name.link_layer() == port.link_layer => Some(name.address()),
        _ => return None,
    };
    let source = gid.map(|gid| PairName::of_port(port, gid).address());
    is_here.then(|| Info { addr_format: AddressFormat::IB_UD, source, destination, ..template.clone() })
}
