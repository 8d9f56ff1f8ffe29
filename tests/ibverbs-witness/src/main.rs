//! Lists every GID of every port, once both bindings agree on them.

use std::error::Error;
use std::net::Ipv6Addr;

use prov_verbs::{GidKind, Verbs};

fn main() -> Result<(), Box<dyn Error>> {
    let (mut theirs, mut ours) = (Vec::new(), Vec::new());
    for device in &ibverbs::devices()? {
        let (name, guid) = (device.name().ok_or("no name")?.to_str()?.to_owned(), u64::from(device.guid()?));
        for entry in device.open()?.gid_table() {
            let value =
                Ipv6Addr::from(u128::from(entry.gid.subnet_prefix()) << 64 | u128::from(entry.gid.interface_id()));
            let kind = [GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2][entry.gid_type as usize];
            theirs.push((name.clone(), guid, entry.port_num, entry.gid_index, value, kind));
        }
    }
    for port in Verbs::default().ports()? {
        let entry = |gid: &prov_verbs::Gid| {
            (port.device.clone(), port.guid, port.number.into(), gid.index, gid.value, gid.kind)
        };
        ours.extend(port.gids.iter().map(entry));
    }
    assert_eq!(ours, theirs);
    for (device, _, port, index, value, kind) in ours {
        println!("{device} port {port} GID {index}: {value}, {kind:?}");
    }
    Ok(())
}
