//! The IP addresses that a part's endpoints use, and what takes their place where it is restored.

use std::net::{IpAddr, SocketAddr};

use rfabric::raw::suspension::job::Move;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Result, machine};

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Used {
    address: IpAddr,
    interface: String,
}

/// From the ranks' statuses.
pub fn used(statuses: &[Value]) -> Vec<Used> {
    let (mut used, interfaces) = (Vec::new(), machine::interfaces());
    let endpoints = statuses.iter().filter_map(|status| status["endpoints"].as_array()).flatten();
    for listener in endpoints.flat_map(|it| [it].into_iter().chain(it["rails"].as_array().into_iter().flatten())) {
        let text = listener["present_address"].as_str().unwrap_or_default();
        let Ok(address) = text.parse().map(|socket: SocketAddr| socket.ip()) else { continue };
        let interface = interfaces.iter().find(|interface| interface.addresses.contains(&address));
        let found = interface.map(|interface| Used { address, interface: interface.name.clone() });
        used.extend(found.filter(|found| !address.is_loopback() && !used.contains(found)));
    }
    used
}

/// An address that is gone gives way to one on the interface of the same name, or else to the one that tcp would choose.
pub fn moves(used: &[Used]) -> Result<Vec<Move>> {
    let interfaces = machine::interfaces();
    let offers = rfabric::Hints::new().provider("tcp").offers().unwrap_or_default();
    let offered = offers.iter().filter_map(|offer| Some(offer.info().source.as_ref()?.as_socket()?.ip()));
    let replace = |Used { address, interface }: &Used| {
        let namesakes =
            interfaces.iter().filter(|it| it.name == *interface && it.is_up).flat_map(|it| it.addresses.clone());
        let fits = |new: &IpAddr| match new {
            IpAddr::V4(_) => address.is_ipv4(),
            IpAddr::V6(new) => address.is_ipv6() && !new.is_unicast_link_local(),
        };
        let new = namesakes.chain(offered.clone()).find(fits);
        Ok((
            *address,
            new.ok_or_else(|| format!("the job used {address} on {interface}, and no address here can replace it"))?,
        ))
    };
    used.iter().filter(|used| !interfaces.iter().any(|it| it.addresses.contains(&used.address))).map(replace).collect()
}
