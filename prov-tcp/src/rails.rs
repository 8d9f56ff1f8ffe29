//! The interfaces beside an endpoint's own that it may use as rails.

use std::net::SocketAddr;

use fabric_core::{Rails, Result, log};
use fabric_engine::Rail;

use crate::discovery::interfaces::{self, Class, Interface};
use crate::settings::Family;

pub(crate) struct Choice {
    /// That of the endpoint's own address.
    pub own: Rail,
    pub others: Vec<(SocketAddr, Rail)>,
}

/// `None` for an endpoint on loopback, which must not listen anywhere else.
pub(crate) fn choose(rails: &Rails, family: Family, own: SocketAddr) -> Result<Option<Choice>> {
    let (host, filter) = (interfaces::all(None)?, family.interface_filter());
    let Some(first) = host.iter().find(|it| it.has(own) && it.class != Class::Loopback) else { return Ok(None) };
    let is_chosen = |it: &&Interface| {
        it.class != Class::Loopback && rails.has_interface(&it.name) && family.allows(filter.as_ref(), &it.name)
    };
    let mut chosen = Vec::from_iter(host.iter().filter(is_chosen));
    interfaces::rank(&mut chosen, None);
    let (mut others, mut names) = (Vec::new(), vec![&first.name]);
    // One that is down is taken too, to be used once it is up.
    for interface in chosen.iter().filter(|it| it.address.is_ipv4() == own.is_ipv4() && !it.is_link_local()) {
        if !names.contains(&&interface.name) && names.len() < Rails::MAX {
            names.push(&interface.name);
            others.push((interface.address, rail(interface)));
        }
    }
    if let Some(left) = chosen.iter().find(|it| rails.are_named() && !names.contains(&&it.name)) {
        let why = format!("it has no address like {}, or there are more than {}", own.ip(), Rails::MAX);
        log::announce_once(
            &rails.refuse(fabric_core::ErrorKind::NoData, &format!("goes without {}: {why}", left.name)).into(),
        );
    }
    Ok(Some(Choice { own: rail(first), others }))
}

fn rail(interface: &Interface) -> Rail {
    let mut rail = Rail::new(&interface.name);
    (rail.prefix_len, rail.speed, rail.is_chosen) = (interface.prefix_len as u8, interface.nic.link.speed, true);
    rail
}
