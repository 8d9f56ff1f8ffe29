//! This host's interface addresses, and their order of preference.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use fabric_core::fork::Mutex;
use fabric_core::{Fault, Nic, Result};

use super::card::Link;
use super::resolve::read_socket_address;

const SYSFS: &str = "/sys/class/net";

/// The names that container and virtual machine managers give to what leads nowhere but to guests.
const GUEST_PREFIXES: [&str; 10] =
    ["docker", "br-", "virbr", "veth", "cni", "flannel", "cali", "podman", "lxc", "vboxnet"];

/// What is behind an interface, from the likeliest to reach other hosts to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Class {
    Physical,
    /// A VLAN, or a container's end of a pair.
    Virtual,
    Bridge,
    /// A VPN, or another link to one host.
    Tunnel,
    Guests,
    Loopback,
}

/// One address of one interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Interface {
    pub name: String,
    /// Its port is 0. A link-local IPv6 address has a scope.
    pub address: SocketAddr,
    pub prefix_len: u32,
    pub class: Class,
    pub is_up: bool,
    /// The addresses of an interface share it, and so one reading.
    pub nic: Nic,
}

impl Interface {
    /// The network, as in "192.0.2.0/24".
    pub fn network(&self) -> String {
        format!("{}/{}", masked(self.address.ip(), self.prefix_len), self.prefix_len)
    }

    /// Whether a socket can be bound to `address` here. IPv4's loopback answers to its whole network.
    pub fn has(&self, address: SocketAddr) -> bool {
        match (self.address, address) {
            (SocketAddr::V6(ours), SocketAddr::V6(asked)) => {
                ours.ip() == asked.ip() && [0, ours.scope_id()].contains(&asked.scope_id())
            }
            (ours, asked) => ours.ip() == asked.ip() || ours.is_ipv4() && ours.ip().is_loopback() && self.spans(asked),
        }
    }

    fn spans(&self, address: SocketAddr) -> bool {
        masked(address.ip(), self.prefix_len) == masked(self.address.ip(), self.prefix_len)
    }

    pub fn is_link_local(&self) -> bool {
        match self.address.ip() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }
}

fn masked(ip: IpAddr, prefix_len: u32) -> IpAddr {
    match ip {
        IpAddr::V4(ip) => Ipv4Addr::from(ip.to_bits() & !u32::MAX.unbounded_shr(prefix_len)).into(),
        IpAddr::V6(ip) => Ipv6Addr::from(ip.to_bits() & !u128::MAX.unbounded_shr(prefix_len)).into(),
    }
}

/// Puts the best first. `routed` is the local address from which the destination is reached.
pub(crate) fn rank(interfaces: &mut [&Interface], routed: Option<SocketAddr>) {
    interfaces.sort_by_key(|interface| {
        let leads_there = routed.is_some_and(|routed| interface.has(routed));
        (!leads_there, !interface.is_up, interface.class, interface.is_link_local(), interface.address.is_ipv6())
    });
}

/// The addresses that the last scan found, or those of a new one if that began before `since`.
pub(crate) fn all(since: Option<Instant>) -> Result<Arc<[Interface]>> {
    static FOUND: Mutex<Option<(Instant, Arc<[Interface]>)>> = Mutex::new(None);
    let last = FOUND.lock().clone();
    if let Some((_, found)) = last.clone().filter(|(at, _)| Some(*at) >= since) {
        return Ok(found);
    }
    let (at, found) = match (Instant::now(), scan()) {
        (at, Ok(found)) => (at, Arc::<[Interface]>::from(found)),
        // Without a descriptor to spare, opening an endpoint says that better.
        (_, Err(error)) => return last.map(|(_, found)| found).ok_or(error),
    };
    *FOUND.lock() = Some((at, found.clone()));
    Ok(found)
}

fn scan() -> Result<Vec<Interface>> {
    let mut list = std::ptr::null_mut();
    // SAFETY: `list` can be written.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        return Err(Fault::system("cannot list the network interfaces", std::io::Error::last_os_error()).into());
    }
    let (mut found, mut hardware) = (Vec::<Interface>::new(), Vec::new());
    // SAFETY: each entry, with the name and the addresses that it points to, lasts until the list is freed.
    unsafe {
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let Some(address) = read_socket_address(entry.ifa_addr) else {
                // The links come first in the list.
                hardware.extend(read_link_address(entry.ifa_addr).map(|it| (CStr::from_ptr(entry.ifa_name), it)));
                continue;
            };
            let prefix_len = match read_socket_address(entry.ifa_netmask).map(|mask| mask.ip()) {
                Some(IpAddr::V4(mask)) => mask.to_bits().count_ones(),
                Some(IpAddr::V6(mask)) => mask.to_bits().count_ones(),
                None => 0,
            };
            let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned();
            let has = |flag: libc::c_int| entry.ifa_flags & flag as u32 != 0;
            let class = if has(libc::IFF_LOOPBACK) {
                Class::Loopback
            } else if has(libc::IFF_POINTOPOINT) {
                Class::Tunnel
            } else {
                classify(&name)
            };
            let is_up = has(libc::IFF_UP) && (has(libc::IFF_RUNNING) || has(libc::IFF_LOOPBACK));
            let device = device_of(&name);
            let sibling = found.iter().rfind(|other| device_of(&other.name) == device);
            let nic = sibling.map(|other| other.nic.clone()).unwrap_or_else(|| {
                let own = hardware.iter().find(|(name, _)| name.to_bytes() == device.as_bytes());
                let link = Link { name: device.to_owned(), class, is_up, hardware: own.map(|(_, it)| it.clone()) };
                Nic::lazy(move || link.describe(Path::new(SYSFS)))
            });
            found.push(Interface { name, address, prefix_len, class, is_up, nic });
        }
        libc::freeifaddrs(list);
    }
    Ok(found)
}

/// The `ARPHRD_` type and the bytes of a link-level address.
///
/// # Safety
///
/// `address` is null, or an address in the list of `getifaddrs`.
unsafe fn read_link_address(address: *const libc::sockaddr) -> Option<(u16, Vec<u8>)> {
    // SAFETY: the family tells the struct. The list has room for addresses beyond its 8 bytes, such as InfiniBand's.
    unsafe {
        address.as_ref().filter(|address| i32::from(address.sa_family) == libc::AF_PACKET)?;
        let link = address.cast::<libc::sockaddr_ll>();
        let bytes = std::slice::from_raw_parts((&raw const (*link).sll_addr).cast(), (*link).sll_halen.into());
        Some(((*link).sll_hatype, bytes.to_vec()))
    }
}

/// The interface of an address with this label, such as `eth0:1`.
fn device_of(label: &str) -> &str {
    label.split(':').next().unwrap_or(label)
}

/// Whether an interface is named as those of container and virtual machine managers are.
pub fn leads_to_guests(name: &str) -> bool {
    GUEST_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

fn classify(label: &str) -> Class {
    let device = device_of(label);
    let has = |entry: &str| Path::new(SYSFS).join(device).join(entry).exists();
    if leads_to_guests(device) {
        Class::Guests
    } else if has("device") || has("bonding") {
        Class::Physical
    } else if has("bridge") {
        Class::Bridge
    } else if has("tun_flags") {
        Class::Tunnel
    } else {
        Class::Virtual
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interface(name: &str, address: &str, prefix_len: u32, class: Class) -> Interface {
        let address = SocketAddr::new(address.parse().unwrap(), 0);
        Interface { name: name.to_owned(), address, prefix_len, class, is_up: true, nic: Nic::lazy(Default::default) }
    }

    fn ranked(routed: Option<&str>) -> Vec<String> {
        let host = [
            interface("lo", "::1", 128, Class::Loopback),
            interface("lo", "127.0.0.1", 8, Class::Loopback),
            interface("docker0", "172.17.0.1", 16, classify("docker0")),
            interface("br0", "10.3.0.1", 16, Class::Bridge),
            interface("tun0", "10.4.0.1", 16, Class::Tunnel),
            interface("eth0.2", "10.2.0.1", 16, Class::Virtual),
            interface("eth0", "fd00::1", 64, Class::Physical),
            interface("eth0", "10.0.0.1", 24, Class::Physical),
            interface("eth1", "10.1.0.1", 24, Class::Physical),
        ];
        let mut order: Vec<_> = host.iter().collect();
        rank(&mut order, routed.map(|ip| SocketAddr::new(ip.parse().unwrap(), 0)));
        order.iter().map(|interface| interface.address.ip().to_string()).collect()
    }

    #[test]
    fn physical_interfaces_come_first_and_loopback_last() {
        let expected =
            ["10.0.0.1", "10.1.0.1", "fd00::1", "10.2.0.1", "10.3.0.1", "10.4.0.1", "172.17.0.1", "127.0.0.1", "::1"];
        assert_eq!(ranked(None), expected);
    }

    #[test]
    fn the_route_to_the_destination_beats_everything() {
        for routed in ["10.1.0.1", "172.17.0.1", "127.0.0.1"] {
            assert_eq!(ranked(Some(routed))[..2], [routed, "10.0.0.1"]);
        }
    }

    #[test]
    fn a_network_is_named_by_its_prefix() {
        let name = |address, prefix_len| interface("eth0", address, prefix_len, Class::Physical).network();
        assert_eq!([name("10.1.2.3", 20), name("10.1.2.3", 32)], ["10.1.0.0/20", "10.1.2.3/32"]);
        assert_eq!([name("fd00::1:2", 64), name("fd00::1:2", 0)], ["fd00::/64", "::/0"]);
    }
}
