//! The network interfaces, and which of them tcp will choose.

use rfabric::Hints;

use super::finding::{Finding, Level};
use crate::machine;

const CHECK: &str = "interfaces";

pub fn examine() -> Vec<Finding> {
    let interfaces = machine::interfaces();
    let down = interfaces.iter().filter(|interface| !interface.is_up).map(|interface| {
        Level::Note
            .finding(CHECK, format!("{} has an address, but is down", interface.name))
            .remedy(format!("if it is meant for jobs, check its cable and run `ip link set {} up`", interface.name))
    });
    // If there is none, the trial of the provider says why.
    let offers = Hints::new().provider("tcp").offers().unwrap_or_default();
    let mut usable: Vec<_> = offers
        .iter()
        .map(|offer| offer.info())
        .filter_map(|info| {
            Some((info.domain.name.as_deref()?, info.source.as_ref()?.as_socket()?.ip(), &info.fabric.name))
        })
        .collect();
    let Some(&(name, address, network)) = usable.first() else { return down.collect() };
    usable.retain(|(other, address, _)| *other != name && !address.is_loopback());

    let state = interfaces.iter().find(|interface| interface.name == name).map(machine::Interface::state);
    let choice = format!("tcp uses {name} ({address}, {})", state.unwrap_or_default());
    let twin = usable.iter().find(|(.., other)| *other == network).map(|(twin, ..)| twin);
    let mut others: Vec<_> = usable.iter().map(|(name, ..)| *name).collect();
    others.sort_unstable();
    others.dedup();
    let finding = if address.is_loopback() {
        Level::Warning
            .finding(CHECK, format!("{choice}, which reaches no other host"))
            .remedy("for a job on several hosts, bring up an interface with an address, and name it in FI_TCP_IFACE if that is set")
    } else if prov_tcp::leads_to_guests(name) {
        Level::Warning
            .finding(CHECK, format!("{choice}, which is likely to reach only this host's containers"))
            .remedy("name the cluster's interface in FI_TCP_IFACE")
    } else if let Some(twin) = twin {
        Level::Warning
            .finding(CHECK, format!("{choice}, but {twin} is on the same network, so either may answer for it"))
            .remedy("give each a network of its own, or set the sysctls arp_ignore=1 and arp_announce=2 and route by source")
    } else if others.is_empty() {
        Level::Ok.finding(CHECK, choice)
    } else {
        Level::Ok.finding(CHECK, format!("{choice}; FI_TCP_IFACE can choose {}", others.join(" or ")))
    };
    [finding].into_iter().chain(down).collect()
}
