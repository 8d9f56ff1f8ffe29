//! Which network interfaces and RDMA ports an endpoint may use as its rails.

use std::ffi::CStr;
use std::path::Path;

use crate::nic::sysfs::value;
use crate::settings::{Kind, NameFilter, Setting};
use crate::{ErrorKind, Fault, Info, Result, log};

pub(crate) static SETTING: Setting = Setting::new(
    "FI_RFABRIC_RAILS",
    Kind::Text,
    "The network interfaces or RDMA ports that an endpoint stripes over and fails over between: names separated by commas, all, or after ^ all but these (default: it uses one).",
);

/// How many entries of a GID table are looked at for a port's interfaces. Each address takes two.
const GIDS: usize = 32;
const LOOPBACK: &str = "lo";

/// What `FI_RFABRIC_RAILS` or a hint has chosen. An RDMA port and its network interfaces go by each other's names.
#[derive(Clone, Debug)]
pub struct Rails {
    field: &'static str,
    text: String,
    filter: NameFilter,
    ports: Vec<Port>,
}

#[derive(Clone, Debug)]
struct Port {
    device: String,
    number: u8,
    interfaces: Vec<String>,
}

impl Rails {
    /// The most rails of an endpoint, for each of tcp and verbs.
    pub const MAX: usize = 31;

    /// The choice of `info`, or else of the environment. A name that this host lacks is refused.
    pub fn of(info: Option<&Info>) -> Result<Option<Self>> {
        let hinted = info.and_then(|info| info.rails.as_deref()).map(str::trim).filter(|text| !text.is_empty());
        let (field, text) = match (hinted, SETTING.text()) {
            (Some(text), _) => ("rails", text.to_owned()),
            (None, Some(text)) => (SETTING.name, text),
            (None, None) => return Ok(None),
        };
        let rails = Self::read(field, text, &interface_names(), ports(Path::new("/sys/class/infiniband")));
        // The call that reads the variable may be a probe, whose refusal nobody sees.
        rails.map(Some).inspect_err(|error| _ = hinted.is_none().then(|| log::announce_once(error)))
    }

    fn read(field: &'static str, text: String, interfaces: &[String], ports: Vec<Port>) -> Result<Self> {
        let filter = NameFilter::parse(if text.eq_ignore_ascii_case("all") { "^" } else { &text });
        let rails = Self { field, text, filter, ports };
        let mut known = Vec::from_iter(interfaces.iter().filter(|name| *name != LOOPBACK).cloned());
        for Port { device, number, .. } in &rails.ports {
            known.extend([device.clone(), format!("{device}:{number}")]);
        }
        let is_known = |name: &&String| known.iter().any(|it| it.eq_ignore_ascii_case(name));
        // Hosts differ, so what is only ruled out need not exist.
        let reason = match rails.filter.names().iter().find(|name| !is_known(name)) {
            _ if rails.filter.excludes() => return Ok(rails),
            None if !rails.filter.names().is_empty() => return Ok(rails),
            None => "names no rail".to_owned(),
            Some(name) if name.eq_ignore_ascii_case(LOOPBACK) => format!("names {name:?}, but loopback is no rail"),
            Some(name) => format!("names {name:?}, which is no network interface or RDMA port of this host"),
        };
        let is_only_port = |name: &String| {
            let of_device = |(device, _)| rails.ports.iter().filter(|it| it.device == device).count();
            name.split_once(':').map(of_device) == Some(1)
        };
        known.retain(|name| !is_only_port(name));
        known.dedup();
        Err(rails.refuse(ErrorKind::Invalid, &reason).one_of(["all".to_owned()].iter().chain(&known)).into())
    }

    /// Whether a network interface is chosen.
    pub fn has_interface(&self, name: &str) -> bool {
        let mut ports = self.ports.iter().filter(|port| port.interfaces.iter().any(|it| it == name));
        let is_listed = self.filter.lists(name) || ports.any(|port| self.lists_port(&port.device, port.number));
        is_listed != self.filter.excludes()
    }

    /// Whether a port of an RDMA device is chosen.
    pub fn has_port(&self, device: &str, number: u8) -> bool {
        let ports = self.ports.iter().filter(|port| port.device == device && port.number == number);
        let mut interfaces = ports.flat_map(|port| &port.interfaces);
        (self.lists_port(device, number) || interfaces.any(|it| self.filter.lists(it))) != self.filter.excludes()
    }

    /// Whether the rails were named one by one, so that the lack of one is worth a line.
    pub fn are_named(&self) -> bool {
        !self.filter.excludes()
    }

    /// The fault of a choice that cannot be used.
    pub fn refuse(&self, kind: ErrorKind, reason: &str) -> Fault {
        Fault::value(kind, self.field, format!("{:?}", self.text), reason)
    }

    fn lists_port(&self, device: &str, number: u8) -> bool {
        self.filter.lists(device) || self.filter.lists(&format!("{device}:{number}"))
    }
}

/// Those of this network namespace, which sysfs need not show.
fn interface_names() -> Vec<String> {
    let mut names = Vec::new();
    // SAFETY: the list ends with an entry that has no name, and is freed once, after its last use.
    unsafe {
        let list = libc::if_nameindex();
        if !list.is_null() {
            let entries = (0..).map(|index| (*list.add(index)).if_name).take_while(|name| !name.is_null());
            names.extend(entries.map(|name| CStr::from_ptr(name).to_string_lossy().into_owned()));
            libc::if_freenameindex(list);
        }
    }
    names
}

fn entries(directory: &Path) -> Vec<String> {
    let listed = std::fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(listed.map(|entry| entry.file_name().to_string_lossy().into_owned()));
    names.sort();
    names
}

fn ports(class: &Path) -> Vec<Port> {
    let mut ports = Vec::new();
    for device in entries(class) {
        let entry = class.join(&device);
        for number in entries(&entry.join("ports")).iter().filter_map(|name| name.parse::<u8>().ok()) {
            // RoCE names an interface for each GID. IPoIB's are those of the card, which count their ports from 0.
            let by_gid = (0..GIDS).filter_map(|gid| value(entry.join(format!("ports/{number}/gid_attrs/ndevs/{gid}"))));
            let is_its = |name: &String| {
                let own = value(entry.join("device/net").join(name).join("dev_port"));
                own.and_then(|it| it.parse().ok()) == number.checked_sub(1)
            };
            let interfaces = by_gid.chain(entries(&entry.join("device/net")).into_iter().filter(is_its)).collect();
            ports.push(Port { device: device.clone(), number, interfaces });
        }
    }
    ports
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Rails> {
        let class = tempfile::tempdir().unwrap();
        for (file, content) in [
            ("mlx4_0/ports/1/state", ""),
            ("mlx4_0/ports/2/state", ""),
            ("mlx4_0/device/net/ib0/dev_port", "0\n"),
            ("mlx4_0/device/net/ib1/dev_port", "1\n"),
            ("rxe0/ports/1/gid_attrs/ndevs/1", "eth1\n"),
        ] {
            std::fs::create_dir_all(class.path().join(file).parent().unwrap()).unwrap();
            std::fs::write(class.path().join(file), content).unwrap();
        }
        Rails::read("rails", text.to_owned(), &INTERFACES.map(str::to_owned), ports(class.path()))
    }

    const INTERFACES: [&str; 4] = ["eth0", "eth1", "ib0", "ib1"];

    #[test]
    fn a_port_and_its_interface_go_by_each_others_names() {
        for (text, expected) in [
            ("ALL", "eth0 eth1 ib0 ib1 mlx4_0:1 mlx4_0:2 rxe0:1"),
            ("Eth0 , ib1,", "eth0 ib1 mlx4_0:2"),
            ("mlx4_0", "ib0 ib1 mlx4_0:1 mlx4_0:2"),
            ("mlx4_0:1,eth1", "eth1 ib0 mlx4_0:1 rxe0:1"),
            ("^rxe0,docker0", "eth0 ib0 ib1 mlx4_0:1 mlx4_0:2"),
        ] {
            let rails = read(text).unwrap();
            let interfaces = INTERFACES.into_iter().filter(|it| rails.has_interface(it)).map(str::to_owned);
            let ports = [("mlx4_0", 1), ("mlx4_0", 2), ("rxe0", 1)].into_iter().filter(|it| rails.has_port(it.0, it.1));
            let chosen = interfaces.chain(ports.map(|(device, number)| format!("{device}:{number}")));
            assert_eq!(Vec::from_iter(chosen).join(" "), expected, "{text}");
        }
    }

    #[test]
    fn a_name_that_does_not_exist_is_refused_with_those_that_do() {
        let error = read("eth0,eth7").unwrap_err().to_string();
        assert!(error.contains("\"eth7\"") && error.contains("all, eth0, eth1, ib0, ib1, mlx4_0, mlx4_0:1"), "{error}");
        assert!(read(",").unwrap_err().to_string().contains("names no rail"));
        assert!(read("eth0,lo").unwrap_err().to_string().contains("loopback is no rail"));
    }
}
