//! The network devices whose own protocols rfabric does not speak.

use std::fmt;
use std::path::Path;

/// A kind of device.
struct Network {
    name: &'static str,
    /// Its directory in `/sys/class`.
    class: &'static str,
    /// Its kernel driver, where other devices share the class.
    driver: Option<&'static str>,
    providers: &'static [&'static str],
}

static NETWORKS: [Network; 3] = [
    Network { name: "EFA", class: "infiniband", driver: Some("efa"), providers: &["efa"] },
    Network { name: "Omni-Path", class: "infiniband", driver: Some("hfi1"), providers: &["psm2", "opx"] },
    Network { name: "Slingshot", class: "cxi", driver: None, providers: &["cxi"] },
];

/// This host's first device of one such kind.
#[derive(Clone)]
pub struct Device {
    name: String,
    network: &'static Network,
}

impl Device {
    /// One for each kind that the host has.
    pub fn survey() -> Vec<Self> {
        let first_of = |network: &'static Network| {
            let is_of_kind = |entry: &std::fs::DirEntry| {
                let driver = || entry.path().join("device/driver").read_link();
                network.driver.is_none_or(|wanted| driver().is_ok_and(|driver| driver.ends_with(wanted)))
            };
            let entries = Path::new("/sys/class").join(network.class).read_dir().ok()?.flatten();
            let name = entries.filter(is_of_kind).map(|entry| entry.file_name()).min()?;
            Some(Self { name: name.to_string_lossy().into_owned(), network })
        };
        NETWORKS.iter().filter_map(first_of).collect()
    }

    /// Upstream's providers for it, in upstream's order.
    pub fn providers(&self) -> &'static [&'static str] {
        self.network.providers
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} device {}", self.network.name, self.name)
    }
}
