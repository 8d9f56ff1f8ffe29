//! An address vector, held to the link layer and the GID table of its port.

use std::net::Ipv6Addr;
use std::ops::RangeInclusive;

use fabric_core::{Fault, Faults, Result};

use super::invalid;
use crate::sys::ibv_ah_attr;
use crate::{LinkLayer, Port};

const UNICAST_LIDS: RangeInclusive<u16> = 1..=0xbfff;

/// Checks the attributes of an `ibv_create_ah`.
pub fn address(port: &Port, attr: &ibv_ah_attr) -> Result<()> {
    let mut faults = Faults::new();
    check(attr, port, &mut faults);
    faults.into_result().map_err(|error| error.during("ibv_create_ah", port))
}

pub(super) fn check(attr: &ibv_ah_attr, port: &Port, faults: &mut Faults) {
    faults.add(port_fault("ah_attr.port_num", attr.port_num, port));
    if attr.sl > 15 {
        faults.add(invalid("ah_attr.sl", attr.sl, "does not fit its 4 bits").accepted("0 to 15"));
    }
    if port.link_layer == LinkLayer::InfiniBand && attr.dlid == 0 {
        let fault = invalid("ah_attr.dlid", 0, format!("names no port, and {port} is InfiniBand, which routes by LID"));
        let fault = fault.accepted(format!("{} to {}", UNICAST_LIDS.start(), UNICAST_LIDS.end()));
        faults.add(fault.remedy("a peer whose LID is 0 is on an Ethernet port, or has no subnet manager"));
    }
    if attr.is_global != 0 {
        check_global(attr, port, faults);
    } else if port.needs_global_route {
        let reason = match port.link_layer {
            LinkLayer::Ethernet => format!("addresses the peer by LID, and {port} is Ethernet, which has none"),
            LinkLayer::InfiniBand => format!("leaves out the global route, which {port} requires"),
        };
        let own = port.best_gid().map_or(String::new(), |gid| format!(", and grh.sgid_index to {gid}"));
        let remedy = format!("set is_global to 1, grh.dgid to the peer's GID{own}");
        faults.add(invalid("ah_attr.is_global", 0, reason).remedy(remedy));
    }
}

fn check_global(&ibv_ah_attr { grh, .. }: &ibv_ah_attr, port: &Port, faults: &mut Faults) {
    let destination = Ipv6Addr::from(grh.dgid.raw);
    if destination.is_unspecified() {
        faults.add(invalid("ah_attr.grh.dgid", destination, "is empty").accepted("the peer's GID"));
    }
    if grh.flow_label >> 20 != 0 {
        faults.add(
            invalid("ah_attr.grh.flow_label", grh.flow_label, "does not fit its 20 bits").accepted("0 to 1048575"),
        );
    }
    let Some(source) = port.gid(grh.sgid_index.into()) else {
        return faults.add(port.unknown_gid("ah_attr.grh.sgid_index", grh.sgid_index.into()));
    };
    let version = |gid: Ipv6Addr| if gid.to_ipv4_mapped().is_some() { "IPv4" } else { "IPv6" };
    let (ours, theirs) = (version(source.value), version(destination));
    if port.link_layer == LinkLayer::Ethernet && !destination.is_unspecified() && ours != theirs {
        let fault = invalid("ah_attr.grh.sgid_index", source, format!("is {ours}, and dgid {destination} is {theirs}"));
        faults.add(fault.one_of(port.gids.iter().filter(|gid| version(gid.value) == theirs)));
    }
}

impl Port {
    pub(crate) fn unknown_gid(&self, field: &str, index: u64) -> Fault {
        invalid(field, index, format!("is no entry in use in the GID table of {self}")).one_of(&self.gids)
    }
}

pub(super) fn unknown_port(field: &str, number: u8, port: &Port) -> Option<Fault> {
    let fault = || invalid(field, number, format!("is no port of {}", port.device));
    (!(1..=port.limits.ports).contains(&number)).then(|| fault().accepted(format!("1 to {}", port.limits.ports)))
}

pub(super) fn port_fault(field: &str, number: u8, port: &Port) -> Option<Fault> {
    let other = || invalid(field, number, "is not the queue pair's port").accepted(port.number);
    unknown_port(field, number, port).or_else(|| (number != port.number).then(other))
}

pub(super) fn list(attr: &ibv_ah_attr) -> String {
    let ibv_ah_attr { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num } = attr;
    format!(
        "{{port_num {port_num}, dlid {dlid}, sl {sl}, src_path_bits {src_path_bits}, static_rate {static_rate}, \
         is_global {is_global}, dgid {}, sgid_index {}, hop_limit {}, traffic_class {}, flow_label {}}}",
        Ipv6Addr::from(grh.dgid.raw),
        grh.sgid_index,
        grh.hop_limit,
        grh.traffic_class,
        grh.flow_label
    )
}
