//! RDMA ports: their states, link layers, GIDs and MTUs.

use std::path::Path;

use prov_verbs::{Gid, GidKind, LinkLayer, Mtu, Port, Verbs};

use super::finding::{Finding, Level};
use crate::machine::port_state;

const CHECK: &str = "rdma";

/// Whether the host has an RDMA device, and what is to be said of them.
pub fn examine() -> (bool, Vec<Finding>) {
    let verbs = Verbs::default();
    let has_entries = |directory: &&str| Path::new(directory).read_dir().is_ok_and(|mut it| it.next().is_some());
    if !["/sys/class/infiniband", "/sys/class/infiniband_verbs"].iter().any(has_entries) {
        return (false, vec![Level::Note.finding(CHECK, "the kernel has no RDMA device, so hosts talk by tcp")]);
    }
    let faults = |level: Level, error: rfabric::Error| {
        Vec::from_iter(
            error.into_faults().iter().map(|fault| level.of_fault(CHECK, fault, "see the kernel's log (dmesg)")),
        )
    };
    let surveyed = verbs.survey().unwrap_or_else(|error| vec![Err(error)]);
    if surveyed.is_empty() {
        let finding = Level::Problem.finding(CHECK, "the kernel has an RDMA device, but libibverbs finds none");
        return (
            true,
            vec![
                finding
                    .remedy("install its driver (on Debian, ibverbs-providers), and give a container /dev/infiniband"),
            ],
        );
    }
    let checked: Vec<_> =
        surveyed.into_iter().map(|port| port.and_then(|port| Ok((verbs.check_port(&port)?, port)))).collect();
    let usable: Vec<_> = checked.iter().flatten().map(|(_, port)| port.clone()).collect();
    // Many hosts leave a second port unplugged.
    let unusable = if usable.is_empty() { Level::Problem } else { Level::Warning };
    let each = checked.into_iter().flat_map(|checked| match checked {
        Ok((gid, port)) => of_port(&port, gid),
        Err(error) => faults(unusable, error),
    });
    (true, each.chain(mixture(&usable)).collect())
}

/// What is to be said of an active port, whose endpoints have this `gid`.
fn of_port(port: &Port, gid: Option<Gid>) -> Vec<Finding> {
    let name = gid.map_or_else(|| "none".to_owned(), |gid| gid.to_string());
    let mut findings = vec![Level::Ok.finding(CHECK, format!("{port}: {}, GID {name}", port_state(port)))];
    let mut warn = |text: String, remedy: &str| findings.push(Level::Warning.finding(CHECK, text).remedy(remedy));
    if let Some(gid) = gid.filter(|_| port.link_layer == LinkLayer::Ethernet) {
        let better = port
            .best_gid()
            .filter(|&&best| best != gid)
            .map(|best| format!("unset FI_VERBS_GID_IDX, to use GID {best}"));
        if gid.kind != GidKind::RoceV2 {
            let remedy = better.as_deref().unwrap_or("turn RoCE v2 on in the card's firmware");
            warn(format!("{port}: GID {gid} passes no router, and RoCE v2 peers do not understand it"), remedy);
        } else if gid.value.is_unicast_link_local() {
            let remedy = better.as_deref().unwrap_or("give the port's network interface an IP address");
            warn(format!("{port}: GID {gid} is link-local, and reaches only its own segment"), remedy);
        }
    }
    if port.mtu < Mtu::MAX {
        let text = format!("{port}: an MTU of {} costs bandwidth beside one of {}", port.mtu.bytes(), Mtu::MAX.bytes());
        findings.push(Level::Note.finding(CHECK, text).remedy(match port.link_layer {
            LinkLayer::Ethernet => "set the MTU of its network interface, and of the switches, to 4200 or more",
            LinkLayer::InfiniBand => "raise the MTU in the subnet manager, if the cards allow it",
        }));
    }
    findings
}

fn mixture(ports: &[Port]) -> Option<Finding> {
    let with = |layer| ports.iter().find(|port| port.link_layer == layer);
    let (infiniband, ethernet) = (with(LinkLayer::InfiniBand)?, with(LinkLayer::Ethernet)?);
    let text =
        format!("{infiniband} is InfiniBand and {ethernet} is Ethernet: neither reaches a peer of the other kind");
    let remedy = format!("unless all hosts are alike, choose one: FI_VERBS_DEVICE_NAME={}", infiniband.domain_name());
    Some(Level::Warning.finding(CHECK, text).remedy(remedy))
}

#[cfg(test)]
mod tests {
    use prov_verbs::Limits;

    use super::*;

    fn port(number: u8, link_layer: LinkLayer, gids: &[(&str, GidKind)]) -> Port {
        let gid = |(&(value, kind), index): (&(&str, _), _)| Gid { index, value: value.parse().unwrap(), kind };
        let limits = Limits {
            ports: 2,
            queue_len: 1024,
            shared_queue_len: 1024,
            completions: 1024,
            segments: 4,
            initiator_depth: 16,
            responder_depth: 16,
            regions: 1024,
            has_global_atomics: false,
        };
        Port {
            device: "mlx4_0".to_owned(),
            guid: 1,
            limits,
            number,
            state: prov_verbs::sys::IBV_PORT_ACTIVE,
            link_layer,
            mtu: Mtu::MAX,
            lid: 1,
            needs_global_route: false,
            gids: gids.iter().zip(0..).map(gid).collect(),
            pkeys: 1,
            max_message: 1 << 30,
        }
    }

    #[test]
    fn a_gid_that_reaches_less_far_than_another_is_named() {
        let gids = [("fe80::1", GidKind::RoceV1), ("fe80::1", GidKind::RoceV2), ("::ffff:192.0.2.1", GidKind::RoceV2)];
        let port = port(1, LinkLayer::Ethernet, &gids);
        let warning =
            |index| of_port(&port, port.gid(index).copied()).into_iter().find(|it| it.level == Level::Warning);
        for (index, says) in [(0, "passes no router"), (1, "is link-local")] {
            let Finding { text, remedy, .. } = warning(index).unwrap();
            assert!(text.contains(says) && remedy.unwrap().contains("to use GID 2 (::ffff:192.0.2.1"), "{text}");
        }
        assert!(warning(2).is_none());
    }

    #[test]
    fn a_card_with_both_link_layers_is_named() {
        let ports = [port(1, LinkLayer::InfiniBand, &[]), port(2, LinkLayer::Ethernet, &[])];
        assert!(mixture(&ports).unwrap().remedy.unwrap().ends_with("FI_VERBS_DEVICE_NAME=mlx4_0:1"));
        assert!(mixture(&ports[..1]).is_none());
    }
}
