//! What this host has: its name, interfaces and RDMA ports.

use std::net::IpAddr;

use prov_verbs::{Port, Verbs};
use serde::{Deserialize, Serialize};

use crate::system;

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The same for exactly those processes that shared memory can connect, but for their user.
pub fn neighbourhood() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| host_name());
    format!("{} {}", boot.trim(), std::fs::read_link("/proc/self/ns/net").unwrap_or_default().display())
}

/// A network interface that has an address.
#[derive(Clone, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub is_up: bool,
    pub mtu: Option<u32>,
    pub addresses: Vec<IpAddr>,
}

impl Interface {
    pub fn state(&self) -> String {
        let mtu = self.mtu.map(|mtu| format!(", MTU {mtu}")).unwrap_or_default();
        format!("{}{mtu}", if self.is_up { "up" } else { "down" })
    }
}

pub fn interfaces() -> Vec<Interface> {
    let mut interfaces: Vec<Interface> = Vec::new();
    for found in if_addrs::get_if_addrs().unwrap_or_default() {
        match interfaces.iter_mut().find(|known| known.name == found.name) {
            Some(known) => known.addresses.push(found.ip()),
            None => interfaces.push(Interface {
                is_up: found.is_oper_up(),
                mtu: system::mtu(&found.name),
                addresses: vec![found.ip()],
                name: found.name,
            }),
        }
    }
    interfaces
}

/// The RDMA ports that can be asked, in any state.
pub fn ports() -> Vec<Port> {
    Verbs::default().survey().into_iter().flatten().flatten().collect()
}

pub fn port_state(port: &Port) -> String {
    format!("{}, {}, MTU {}", port.state_name(), port.link_layer, port.mtu.bytes())
}
