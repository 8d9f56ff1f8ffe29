//! What a report says of a host: its software, its cards and its settings.

use std::net::IpAddr;

use rfabric::raw::Query;
use rfabric::raw::settings::{KEY, Setting};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use crate::{card, machine, output};

#[derive(Clone, Serialize, Deserialize)]
pub struct Profile {
    pub name: String,
    /// See [`machine::neighbourhood`].
    pub neighbourhood: String,
    /// Its address on the way to the other host.
    pub address: Option<IpAddr>,
    /// Each is a heading and a text.
    pub facts: Vec<(String, String)>,
}

impl Profile {
    pub fn of_this_host(address: Option<IpAddr>) -> Self {
        // The survey loads libibverbs, and so comes before the question for its version.
        let (ports, kernel) = (machine::ports(), rustix::system::uname());
        let [release, processor] = [kernel.release(), kernel.machine()].map(|text| text.to_string_lossy());
        let mut facts = vec![
            ("rfabric", env!("CARGO_PKG_VERSION").to_owned()),
            ("system", distribution().unwrap_or_else(|| "unknown".to_owned())),
            ("kernel", format!("{release} {processor}")),
            ("rdma-core", rdma_core(&std::fs::read_to_string("/proc/self/maps").unwrap_or_default())),
            ("memlock", getrlimit(Resource::Memlock).current.map_or("unlimited".to_owned(), output::bytes)),
        ];
        facts.extend(ports.iter().map(|port| ("card", format!("{port}: {}", card::summary(&port.nic())))));
        for offer in prov_tcp::offers(&Query::default()).unwrap_or_default() {
            if let (Some(name), Some(nic)) = (offer.domain.name, offer.nic) {
                let fact = ("interface", format!("{name}: {}", card::summary(&nic)));
                if !facts.contains(&fact) {
                    facts.push(fact);
                }
            }
        }
        let settings = rfabric::registry().settings();
        facts.extend(settings.iter().filter_map(|it| Some(("setting", format!("{}={}", it.name, shown(it)?)))));
        let facts = facts.into_iter().map(|(heading, text)| (heading.to_owned(), text)).collect();
        Self { name: machine::host_name(), neighbourhood: machine::neighbourhood(), address, facts }
    }
}

/// Calls two hosts of one name by their addresses.
pub fn tell_apart(hosts: [&mut Profile; 2]) {
    if hosts[0].name == hosts[1].name {
        for host in hosts {
            host.name = host.address.map_or(host.name.clone(), |ip| ip.to_string());
        }
    }
}

/// Whether `provider` is one that cannot lead from one of these hosts to the other.
pub fn is_out_of_reach(provider: &str, [this, that]: [&Profile; 2]) -> bool {
    matches!(provider, "shm" | "gni-sim") && this.neighbourhood != that.neighbourhood
}

/// The value of a setting, unless it is a secret.
pub fn shown(setting: &Setting) -> Option<String> {
    setting.text().map(|text| if setting.name == KEY.name { "(hidden)".to_owned() } else { text })
}

fn distribution() -> Option<String> {
    let release = std::fs::read_to_string("/etc/os-release").ok()?;
    Some(release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="))?.trim_matches('"').to_owned())
}

/// The library has no call for its version, but its file's name ends in it, as in `libibverbs.so.1.14.44.0`.
fn rdma_core(mappings: &str) -> String {
    match mappings.lines().find_map(|line| line.split_once("/libibverbs.so.")) {
        Some((_, version)) => match version.splitn(3, '.').nth(2) {
            Some(release) => format!("{release} (libibverbs.so.{version})"),
            None => format!("unknown (libibverbs.so.{version})"),
        },
        None => "not loaded".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn rdma_cores_version_is_the_end_of_its_librarys_name() {
        let version = |file| super::rdma_core(&format!("7f00-7f10 r--p 00000000 fe:00 42  /usr/lib/{file}\n"));
        assert_eq!(version("libibverbs.so.1.14.44.0"), "44.0 (libibverbs.so.1.14.44.0)");
        assert_eq!([version("libibverbs.so.1"), version("libc.so.6")], ["unknown (libibverbs.so.1)", "not loaded"]);
    }
}
