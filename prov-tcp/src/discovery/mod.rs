//! What the provider offers: each kind of endpoint for each usable interface address.

mod card;
pub(crate) mod interfaces;
pub(crate) mod resolve;

use std::net::SocketAddr;

use fabric_core::settings::NameFilter;
use fabric_core::system::route_to;
use fabric_core::{Address, Caps, EndpointType, ErrorKind, Fault, Info, InfoFlags, Protocol, Query, Rails, Result};
pub use interfaces::leads_to_guests;

use crate::settings::Family;
use interfaces::{Class, Interface};
use resolve::Ends;

/// Everything that tcp can do for `query`, best first, or why there is nothing.
pub fn offers(query: &Query<'_>) -> Result<Vec<Info>> {
    offers_of(Family::Tcp, query)
}

pub(crate) fn offers_of(family: Family, query: &Query<'_>) -> Result<Vec<Info>> {
    family.port_range()?;
    let ends = resolve::ends(query)?;
    let mut template = fabric_engine::offer(query);
    if let Some(settings) = family.queue_sizes() {
        fabric_engine::deepen_queues(&mut template, settings)?;
    }
    let (filter, rails) = (family.interface_filter(), Rails::of(query.hints)?);
    let (wishes, host) = (Wishes { query, family, template, ends, filter, rails }, interfaces::all(query.asked_at)?);
    Some(wishes.offers(&host)).filter(|offers| !offers.is_empty()).ok_or_else(|| wishes.refusal(&host))
}

struct Wishes<'a> {
    query: &'a Query<'a>,
    family: Family,
    template: Info,
    ends: Ends,
    filter: Option<NameFilter>,
    rails: Option<Rails>,
}

impl Wishes<'_> {
    fn offers(&self, host: &[Interface]) -> Vec<Info> {
        let mut usable: Vec<_> =
            host.iter().filter(|it| self.is_allowed(it) && self.is_rail(it) && self.is_wanted(it, host)).collect();
        let routed = self.ends.destinations.iter().filter(|_| usable.len() > 1).find_map(|&to| route_to(to));
        interfaces::rank(&mut usable, routed);
        let offer = |interface: &Interface| {
            let source = Address::from(self.source(interface)?);
            let destination = self.ends.destinations.iter().find(|to| to.is_ipv4() == interface.address.is_ipv4());
            if destination.is_none() && !self.ends.destinations.is_empty() {
                return None;
            }
            let mut info = self.template.clone();
            info.caps |= Caps::LOCAL_COMM | Caps::REMOTE_COMM;
            info.addr_format = source.format();
            info.source = Some(source);
            info.destination = destination.copied().map(Address::from);
            info.endpoint.protocol = Protocol::XNET;
            info.domain.name = Some(interface.name.clone());
            info.fabric.name = Some(interface.network());
            info.nic = Some(interface.nic.clone());
            Some(info)
        };
        let mut offers =
            fabric_engine::with_every_kind(usable.into_iter().filter_map(offer).collect(), crate::udp::describe);
        // Upstream's connected endpoints have this protocol's number.
        if self.query.hints.is_some_and(|hints| hints.endpoint.protocol == Protocol::SOCK_TCP) {
            for offer in offers.iter_mut().filter(|offer| offer.endpoint.kind == EndpointType::MSG) {
                offer.endpoint.protocol = Protocol::SOCK_TCP;
            }
        }
        offers
    }

    fn is_allowed(&self, interface: &Interface) -> bool {
        self.family.allows(self.filter.as_ref(), &interface.name)
    }

    /// Loopback is no rail, and stays for a program that asks for it.
    fn is_rail(&self, interface: &Interface) -> bool {
        let is_local = || self.ends.sources.iter().chain(&self.ends.destinations).any(|end| end.ip().is_loopback());
        self.rails
            .as_ref()
            .is_none_or(|it| it.has_interface(&interface.name) || interface.class == Class::Loopback && is_local())
    }

    /// Addresses that are down or link-local are offered only to those who ask for them.
    fn is_wanted(&self, interface: &Interface, host: &[Interface]) -> bool {
        let hints = self.query.hints;
        let is = |hint: Option<&String>, name: &str| hint.is_some_and(|hint| hint.eq_ignore_ascii_case(name));
        let by_name = || {
            self.filter.as_ref().is_some_and(|filter| self.family.lists(filter, &interface.name))
                || is(hints.and_then(|hints| hints.domain.name.as_ref()), &interface.name)
        };
        let by_address = || {
            self.ends.sources.iter().any(|&source| interface.has(source))
                || is(hints.and_then(|hints| hints.fabric.name.as_ref()), &interface.network())
        };
        if !interface.is_link_local() {
            return interface.is_up || by_name() || by_address();
        }
        let has_no_other = || host.iter().all(|other| other.name != interface.name || other.is_link_local());
        let leads_there = |&to: &SocketAddr| route_to(to).is_some_and(|routed| interface.has(routed));
        by_address() || by_name() && has_no_other() || self.ends.destinations.iter().any(leads_there)
    }

    /// What an endpoint on `interface` would bind to.
    fn source(&self, interface: &Interface) -> Option<SocketAddr> {
        let mut own = interface.address;
        let Ends { sources, .. } = &self.ends;
        if sources.is_empty() {
            return Some(own);
        }
        let is_wildcard = |source: SocketAddr| source.ip().is_unspecified() && source.is_ipv4() == own.is_ipv4();
        let source = sources.iter().copied().find(|&source| interface.has(source) || is_wildcard(source))?;
        // Whoever chose an interface does not want to listen on the others.
        let names_a_domain = self.query.hints.is_some_and(|hints| hints.domain.name.is_some());
        let is_confined = self.filter.is_some() || names_a_domain && self.query.flags.contains(InfoFlags::SOURCE);
        if source.ip() == own.ip() || is_wildcard(source) && is_confined {
            own.set_port(source.port());
            return Some(own);
        }
        Some(source)
    }

    fn refusal(&self, host: &[Interface]) -> fabric_core::Error {
        let setting = self.family.interfaces();
        let ruled_out = |reason: &str| setting.refuse(&setting.text().unwrap_or_default(), reason);
        if self.filter.is_some() && !host.iter().any(|it| self.is_allowed(it) && self.is_wanted(it, host)) {
            let mut names: Vec<_> = host.iter().map(|interface| &interface.name).collect();
            names.sort();
            names.dedup();
            return ruled_out("leaves no interface that has an address").one_of(names).into();
        }
        let is_left = |it: &&Interface| self.is_allowed(it) && self.is_wanted(it, host) && self.source(it).is_some();
        if let Some(rails) = &self.rails
            && let left @ [_, ..] = &Vec::from_iter(host.iter().filter(is_left))[..]
            && !left.iter().any(|it| self.is_rail(it))
        {
            let mut names = Vec::from_iter(left.iter().map(|it| &it.name));
            names.dedup();
            return rails
                .refuse(ErrorKind::Invalid, "leaves no interface that is up and can be used")
                .one_of(names)
                .into();
        }
        let named = self.query.node.is_some() || self.query.service.is_some();
        let (source_field, destination_field) = match (named, self.query.flags.contains(InfoFlags::SOURCE)) {
            (true, true) => ("node", "dest_addr"),
            (true, false) => ("src_addr", "node"),
            (false, _) => ("src_addr", "dest_addr"),
        };
        let owners: Vec<_> = host.iter().filter(|interface| self.source(interface).is_some()).collect();
        let fault = match (self.ends.sources.first(), self.ends.destinations.first(), owners.first()) {
            (Some(source), _, None) => {
                Fault::value(ErrorKind::NoData, source_field, source.ip(), "is no address of this host")
                    .one_of(host.iter().map(|interface| interface.address.ip()))
            }
            (Some(source), _, Some(owner)) if !owners.iter().any(|owner| self.is_allowed(owner)) => {
                ruled_out(&format!("rules out {}, which has the source address {}", owner.name, source.ip()))
            }
            (_, Some(destination), Some(_)) => {
                let version = if destination.is_ipv4() { "IPv4" } else { "IPv6" };
                let reason = format!("is an {version} address, and no source address that can be used is one");
                Fault::value(ErrorKind::NoData, destination_field, destination.ip(), reason)
            }
            _ => Fault::new(ErrorKind::NoData, "no network interface is up and has an address")
                .remedy("bring one up, as with: ip link set lo up"),
        };
        fault.into()
    }
}
