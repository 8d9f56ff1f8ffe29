//! Lists every GID of every port, as the ibverbs crate sees them.

use std::error::Error;
use std::net::Ipv6Addr;

fn main() -> Result<(), Box<dyn Error>> {
    for device in &ibverbs::devices()? {
        // The crate leaves a GUID in the network's byte order.
        let (name, guid) = (device.name().ok_or("no name")?.to_str()?, u64::from_be(device.guid()?.into()));
        for entry in device.open()?.gid_table() {
            let bits = u128::from(entry.gid.subnet_prefix()) << 64 | u128::from(entry.gid.interface_id());
            let kind = ["InfiniBand", "RoCE v1", "RoCE v2"][entry.gid_type as usize];
            println!("{guid:x} {name} port {}: {} ({}, {kind})", entry.port_num, entry.gid_index, Ipv6Addr::from(bits));
        }
    }
    Ok(())
}
