//! A network card, in words and as fields.

use rfabric::raw::{Nic, NicAttr};
use serde_json::{Value, json};

use crate::output::scaled;

/// Its fields by their names in C. What is unknown is null.
pub fn fields(nic: Option<&Nic>) -> [(&'static str, Value); 12] {
    let NicAttr { device, pci, link, .. } = nic.map(|nic| NicAttr::clone(nic)).unwrap_or_default();
    let known = |number: u64| json!((number > 0).then_some(number));
    [
        ("nic.device_attr.name", json!(device.name)),
        ("nic.device_attr.device_id", json!(device.device_id)),
        ("nic.device_attr.device_version", json!(device.device_version)),
        ("nic.device_attr.vendor_id", json!(device.vendor_id)),
        ("nic.device_attr.driver", json!(device.driver)),
        ("nic.device_attr.firmware", json!(device.firmware)),
        ("nic.bus_attr.pci", json!(pci.map(|address| address.to_string()))),
        ("nic.link_attr.address", json!(link.address)),
        ("nic.link_attr.mtu", known(link.mtu as u64)),
        ("nic.link_attr.speed", known(link.speed)),
        ("nic.link_attr.state", json!(link.is_up.map(|is_up| if is_up { "FI_LINK_UP" } else { "FI_LINK_DOWN" }))),
        ("nic.link_attr.network_type", json!(link.network_type)),
    ]
}

/// What is known of it, on one line.
pub fn summary(NicAttr { device, pci, link, .. }: &NicAttr) -> String {
    let named = |name: &str, value: &Option<String>| value.as_ref().map(|value| format!("{name} {value}"));
    let parts = [
        pci.map(|address| format!("PCI {address}")),
        named("vendor", &device.vendor_id),
        named("device", &device.device_id),
        named("revision", &device.device_version),
        named("driver", &device.driver),
        named("firmware", &device.firmware),
        link.network_type.clone(),
        (link.speed > 0).then(|| scaled(link.speed as f64, 1000.0, &["b/s", "kb/s", "Mb/s", "Gb/s"])),
        (link.mtu > 0).then(|| format!("MTU {}", link.mtu)),
        link.is_up.map(|is_up| if is_up { "up" } else { "down" }.to_owned()),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}
