//! What sysfs says of a card, for the providers that have one. Whatever cannot be read is unknown.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::{NicAttr, PciAddress};

/// The first line of a file, unless it is empty.
pub fn value(path: impl AsRef<Path>) -> Option<String> {
    // The kernel gives a whole value at once, so this saves the calls that would look for its size and its end.
    let mut bytes = [0; 128];
    let len = std::fs::File::open(path).ok()?.read(&mut bytes).ok()?;
    let text = String::from_utf8_lossy(&bytes[..len]);
    Some(text.lines().next()?.trim().to_owned()).filter(|line| !line.is_empty())
}

/// The hardware behind an entry of a directory such as `/sys/class/net`.
#[derive(Debug)]
pub struct Hardware {
    entry: PathBuf,
    pci: Option<PciAddress>,
}

impl Hardware {
    /// Nothing, if the entry is absent or is made by software.
    pub fn of(entry: &Path) -> Option<Self> {
        let target = std::fs::read_link(entry).ok().filter(|target| target.iter().all(|part| part != "virtual"))?;
        let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        // A virtio device or a subfunction lies below its PCI device. What is above a USB adapter is no card.
        let pci = target
            .ancestors()
            .skip(1)
            .take_while(|path| !name(path).starts_with("usb"))
            .find(|path| name(path).matches([':', '.']).eq([":", ":", "."]))
            .and_then(|path| parse(&name(path)));
        Some(Self { entry: entry.to_owned(), pci })
    }

    /// The entry that it was found from.
    pub fn entry(&self) -> &Path {
        &self.entry
    }

    /// Whether both are ports of one PCI device.
    pub fn is_same_device(&self, other: &Self) -> bool {
        self.entry == other.entry || self.pci.is_some() && self.pci == other.pci
    }

    /// Fills in the PCI address, the numbers of vendor and model, and the driver.
    pub fn describe(&self, nic: &mut NicAttr) {
        let driver = std::fs::read_link(self.entry.join("device/driver")).ok();
        nic.device.driver = driver.and_then(|path| Some(path.file_name()?.to_string_lossy().into_owned()));
        if let (Some(address), Some(root)) = (self.pci, self.entry.ancestors().nth(3)) {
            let directory = root.join(format!("bus/pci/devices/{address}"));
            [nic.device.vendor_id, nic.device.device_id, nic.device.device_version] =
                ["vendor", "device", "revision"].map(|file| value(directory.join(file)));
            // MPICH crashes on an address that hwloc does not find in this directory, which a sandbox may hide.
            nic.pci = nic.device.vendor_id.is_some().then_some(address);
        }
    }
}

/// Nothing for a domain above 16 bits, which `fi_pci_attr` cannot hold.
fn parse(name: &str) -> Option<PciAddress> {
    let mut parts = name.split([':', '.']);
    let domain = u16::from_str_radix(parts.next()?, 16).ok()?;
    let mut byte = || u8::from_str_radix(parts.next()?, 16).ok();
    Some(PciAddress { domain, bus: byte()?, device: byte()?, function: byte()? })
}
