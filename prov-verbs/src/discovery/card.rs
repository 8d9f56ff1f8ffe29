//! The card behind a port, for `fi_info.nic`.

use std::path::Path;
use std::time::Instant;

use fabric_core::fork::Mutex;
use fabric_core::nic::sysfs::{Hardware, value};
use fabric_core::{Nic, NicAttr};

use crate::Port;

impl Port {
    /// Its card: the model, driver and firmware, the PCI address, and the link.
    pub fn nic(&self) -> Nic {
        let mut known = NicAttr::default();
        known.device.name = Some(self.device.clone());
        known.link.address = self.gid(0).map(|gid| gid.value.to_string());
        (known.link.mtu, known.link.is_up) = (self.mtu.bytes(), Some(self.is_active()));
        known.link.network_type = Some(self.link_layer.to_string());
        let (entry, number) = (Path::new("/sys/class/infiniband").join(&self.device), self.number);
        Nic::lazy(move || completed(known.clone(), &entry, number))
    }
}

/// One search asks for the offers under each of the provider's names, and they share one reading of each port.
pub(super) fn shared(port: &Port, asked_at: Option<Instant>) -> Nic {
    static LATEST: Mutex<Vec<(Instant, String, Nic)>> = Mutex::new(Vec::new());
    let Some(asked_at) = asked_at else { return port.nic() };
    let (mut latest, name) = (LATEST.lock(), port.domain_name());
    latest.retain(|(at, ..)| *at == asked_at);
    if let Some((.., nic)) = latest.iter().find(|(_, known, _)| *known == name) {
        return nic.clone();
    }
    let nic = port.nic();
    latest.push((asked_at, name, nic.clone()));
    nic
}

/// `nic`, with what sysfs says of the device at `entry` and of its port `number`.
fn completed(mut nic: NicAttr, entry: &Path, number: u8) -> NicAttr {
    if let Some(hardware) = Hardware::of(entry) {
        hardware.describe(&mut nic);
    }
    nic.device.firmware = value(entry.join("fw_ver"));
    // As in "2.5 Gb/sec (1X SDR)".
    let rate = value(entry.join(format!("ports/{number}/rate")));
    let gigabits = rate.and_then(|rate| rate.split(' ').next()?.parse::<f64>().ok());
    nic.link.speed = (gigabits.unwrap_or(0.0) * 1e9) as u64;
    nic
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = r#"
        card=devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0 class=class/infiniband
        mkdir -p $class $card/infiniband/mlx4_0/ports/1 $card/infiniband/mlx4_0/ports/2 devices/virtual/infiniband/rxe0
        ln -s ../../$card/infiniband/mlx4_0 ../../devices/virtual/infiniband/rxe0 $class
        mkdir -p bus/pci/devices; ln -s ../../../$card bus/pci/devices
        ln -s ../.. $class/mlx4_0/device; ln -s /drivers/mlx4_core $card/driver
        echo 0x15b3 >$card/vendor; echo 2.42.5000 >$class/mlx4_0/fw_ver
        echo '56 Gb/sec (4X FDR)' >$class/mlx4_0/ports/1/rate; echo '2.5 Gb/sec (1X SDR)' >$class/mlx4_0/ports/2/rate"#;

    #[test]
    fn sysfs_gives_a_ports_card_and_speed() {
        let root = tempfile::tempdir().unwrap();
        test_support::succeeds(std::process::Command::new("sh").args(["-ec", HOST]).current_dir(&root));
        let read = |name, port| completed(NicAttr::default(), &root.path().join("class/infiniband").join(name), port);
        let NicAttr { device, pci, link, .. } = read("mlx4_0", 1);
        assert_eq!(pci.unwrap().to_string(), "0000:3b:00.0");
        let texts = [device.vendor_id, device.driver, device.firmware].map(Option::unwrap);
        assert_eq!(texts, ["0x15b3", "mlx4_core", "2.42.5000"]);
        assert_eq!([link.speed, read("mlx4_0", 2).link.speed], [56_000_000_000, 2_500_000_000]);
        assert_eq!(read("rxe0", 1), NicAttr::default());
    }
}
