//! The ports of this host that can be used, and why each other one cannot.

use std::net::IpAddr;

use fabric_core::log::{self, Level, Subsystem};
use fabric_core::{Error, ErrorKind, Fault, Result};

use crate::config::{self, Config};
use crate::connect::Cm;
use crate::device::{Context, lock_limit};
use crate::sys::*;
use crate::{LinkLayer, NAME, Port};

/// The lowest memlock limit under which ports are offered. An endpoint's queues and fewest buffers need half of it.
pub const LEAST_LOCK_LIMIT: u64 = 512 << 10;

/// The library to call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tables {
    pub verbs: &'static VerbsTable,
    /// Whether its devices are the kernel's, which rdma_cm knows.
    pub has_cm: bool,
}

impl Tables {
    /// Loads nothing unless the kernel has a device.
    pub fn system() -> Result<Self> {
        let entries = std::fs::read_dir("/sys/class/infiniband_verbs").into_iter().flatten().flatten();
        if !entries.into_iter().any(|entry| entry.file_name().to_string_lossy().starts_with("uverbs")) {
            let fault = Fault::new(ErrorKind::NoData, "there is no RDMA device in /sys/class/infiniband_verbs");
            return Err(fault.remedy("if this host has one, load its driver and the module ib_uverbs").into());
        }
        Ok(Self { verbs: VerbsTable::system()?, has_cm: true })
    }
}

fn note(what: &str, error: &Error) {
    log::write(NAME, Level::Info, Subsystem::Fabric, format_args!("{what}: {error}"));
}

#[derive(Debug)]
pub(crate) struct Usable {
    pub port: Port,
    /// Those that rdma_cm takes to this port, IPv4 first.
    pub addresses: Vec<IpAddr>,
    /// Without them it has no 32-byte addresses either.
    pub has_datagrams: bool,
}

#[derive(Debug)]
pub(crate) struct Host {
    pub tables: Tables,
    pub config: Config,
    pub ports: Vec<Usable>,
    /// Why the other devices and ports are left out.
    pub absences: Vec<Fault>,
}

impl Host {
    /// Has at least one port, or gives every reason.
    pub fn scan(tables: Tables, config: Config) -> Result<Self> {
        if let Some(limit) = lock_limit().filter(|&limit| limit < LEAST_LOCK_LIMIT) {
            let fault =
                Fault::value(ErrorKind::NoData, "the memlock limit", limit, "is too low for an endpoint's buffers");
            let fault = fault.accepted(format!("at least {LEAST_LOCK_LIMIT} bytes"));
            return Err(fault.remedy("raise it (ulimit -l), best to unlimited").into());
        }
        let (mut ports, mut absences, mut names) = (Vec::new(), Vec::new(), Vec::new());
        let wanted = |name: &str| {
            names.push(name.to_owned());
            config.admits_device(name)
        };
        let inspect = |context: Result<Context>| {
            let (context, mut has_datagrams) = (context?, None);
            let usable = |port: Port| {
                check_usable(&port, &config)?;
                // InfiniBand cannot do without.
                let has_datagrams = port.link_layer == LinkLayer::InfiniBand
                    || *has_datagrams.get_or_insert_with(|| context.has_datagrams());
                Ok(Usable { port, addresses: Vec::new(), has_datagrams })
            };
            Ok(context.ports()?.into_iter().filter(|port| config.admits_port(port)).map(usable).collect())
        };
        for found in Context::open_each(tables.verbs, wanted)?.into_iter().map(inspect) {
            for usable in found.unwrap_or_else(|error| vec![Err(error)]) {
                match usable {
                    Ok(usable) => ports.push(usable),
                    Err(error) => absences.extend(Error::into_faults(error)),
                }
            }
        }
        if ports.is_empty() && absences.is_empty() {
            absences.push(nothing_found(&config, &names));
        }
        if tables.has_cm && config.use_cm && !ports.is_empty() {
            let found = find_addresses(&config, &mut ports);
            _ = found.inspect_err(|error| note("ports are used without their IP addresses", error));
        }
        if config.iface.as_ref().is_some_and(|filter| !filter.excludes()) && !ports.is_empty() {
            ports.retain(|usable| !usable.addresses.is_empty());
            let named = config::IFACE.text().unwrap_or_default();
            absences
                .extend(ports.is_empty().then(|| config::IFACE.refuse(&named, "leaves no address of an active port")));
        }
        for Usable { port, .. } in ports.extract_if(.., |usable| !usable.has_datagrams && usable.addresses.is_empty()) {
            let reason = format!("{port} has neither datagram queue pairs nor an IP address that rdma_cm can use");
            absences
                .push(Fault::new(ErrorKind::Unsupported, reason).remedy("give its network interface an IP address"));
        }
        // A port with an address is reached from more places, and InfiniBand is the faster half of a mixed card.
        ports.sort_by_key(|usable| (usable.port.link_layer != LinkLayer::InfiniBand, usable.addresses.is_empty()));
        match ports.is_empty() {
            true => Err(Error::with_faults(ErrorKind::NoData, absences)),
            false => Ok(Self { tables, config, ports, absences }),
        }
    }
}

fn nothing_found(config: &Config, devices: &[String]) -> Fault {
    match &config.device_name {
        Some(filter) if !devices.is_empty() => {
            config::DEVICE_NAME.refuse(&filter.names().join(","), "leaves no port").one_of(devices)
        }
        _ => Fault::new(ErrorKind::NoData, "libibverbs finds no RDMA device")
            .remedy("install the device's driver for libibverbs (on Debian, ibverbs-providers), and give a container /dev/infiniband"),
    }
}

/// Why `port` cannot carry an endpoint now, if it cannot.
pub(crate) fn check_usable(port: &Port, config: &Config) -> Result<()> {
    let (state, remedy) = match port.state {
        IBV_PORT_ACTIVE => ("", ""),
        IBV_PORT_INIT | IBV_PORT_ARMED => ("is not active yet", "start a subnet manager"),
        _ => ("is down", "check its cable and, on Ethernet, that its network interface is up"),
    };
    if !port.is_active() {
        Err(Fault::new(ErrorKind::NetworkDown, format!("{port} {state}")).remedy(remedy).into())
    } else if port.best_gid().is_none() {
        Err(Fault::new(ErrorKind::Unsupported, format!("{port} has no GID")).into())
    } else {
        config.check(port)
    }
}

/// Only rdma_cm knows which port an address belongs to, under IPoIB, bonds and VLANs alike.
fn find_addresses(config: &Config, ports: &mut [Usable]) -> Result<()> {
    let interfaces = if_addrs::get_if_addrs().map_err(|error| Fault::system("cannot list the interfaces", error))?;
    let cm = Cm::new()?;
    for interface in interfaces.iter().filter(|interface| !interface.is_loopback() && !interface.is_link_local()) {
        if config.iface.as_ref().is_none_or(|filter| filter.lists_prefix_of(&interface.name) != filter.excludes())
            && let Some(binding) = cm.binding_of(interface.ip())
            && let Some(usable) = ports.iter_mut().find(|it| binding.is_to(&it.port))
        {
            usable.addresses.push(interface.ip());
            usable.addresses.sort_by_key(IpAddr::is_ipv6);
        }
    }
    Ok(())
}
