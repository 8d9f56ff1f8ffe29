//! The card behind an interface, for `fi_info.nic`.

use std::ffi::c_char;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use fabric_core::NicAttr;
use fabric_core::nic::sysfs::{Hardware, value};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::interfaces::Class;

/// The kernel stacks interfaces no deeper.
const MOST_LAYERS: usize = 8;

/// What the list of interfaces says of one.
#[derive(Clone, Debug)]
pub(super) struct Link {
    pub name: String,
    pub class: Class,
    pub is_up: bool,
    /// Its `ARPHRD_` type, and its address.
    pub hardware: Option<(u16, Vec<u8>)>,
}

impl Link {
    /// `directory` is `/sys/class/net`.
    pub fn describe(&self, directory: &Path) -> NicAttr {
        let (mut nic, entry) = (NicAttr::default(), directory.join(&self.name));
        nic.device.name = Some(self.name.clone());
        // MPICH refuses a link that is down. A bridge without ports is, and yet serves whoever has asked for it.
        nic.link.is_up = (self.is_up || self.class == Class::Physical).then_some(self.is_up);
        if let Some((kind, address)) = &self.hardware {
            let bytes: Vec<_> = address.iter().map(|byte| format!("{byte:02x}")).collect();
            nic.link.address = (!bytes.is_empty()).then(|| bytes.join(":"));
            nic.link.network_type = network_type(*kind).map(str::to_owned);
        }
        let socket = socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None).ok();
        nic.link.mtu = socket.as_ref().and_then(|socket| mtu(socket, &self.name)).unwrap_or(0);
        // sysfs may be another network namespace's, in which the name means another interface.
        if self.class > Class::Bridge || value(entry.join("address")) != nic.link.address {
            return nic;
        }
        let megabits = value(entry.join("speed")).and_then(|text| text.parse::<u32>().ok());
        // Older kernels print "unknown" as an unsigned -1.
        nic.link.speed = megabits.filter(|&speed| speed != u32::MAX).map_or(0, |speed| u64::from(speed) * 1_000_000);
        let behind = hardware_behind(&entry, MOST_LAYERS);
        if let Some(card) = behind.first().filter(|first| behind.iter().all(|other| other.is_same_device(first))) {
            card.describe(&mut nic);
            let port = card.entry().file_name().unwrap_or_default().to_string_lossy();
            nic.device.firmware = socket.and_then(|socket| firmware(&socket, &port));
        }
        nic
    }
}

fn network_type(kind: u16) -> Option<&'static str> {
    match kind {
        libc::ARPHRD_ETHER => Some("Ethernet"),
        libc::ARPHRD_INFINIBAND => Some("InfiniBand"),
        libc::ARPHRD_LOOPBACK => Some("Loopback"),
        _ => None,
    }
}

/// The interface's own hardware, or that of the interfaces below a VLAN, a bond or a bridge.
fn hardware_behind(entry: &Path, layers: usize) -> Vec<Hardware> {
    if let Some(own) = Hardware::of(entry) {
        return vec![own];
    }
    let mut found = Vec::new();
    for file in entry.read_dir().into_iter().flatten().flatten().filter(|_| layers > 0) {
        if let Some(lower) = file.file_name().to_string_lossy().strip_prefix("lower_") {
            found.extend(hardware_behind(&entry.with_file_name(lower), layers - 1));
        }
    }
    found
}

fn request_about(name: &str) -> libc::ifreq {
    // SAFETY: zeros are a valid request.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *slot = byte as c_char;
    }
    request
}

fn mtu(socket: &OwnedFd, name: &str) -> Option<usize> {
    let mut request = request_about(name);
    // SAFETY: the call writes only the request, and every value of the union's integer is valid.
    unsafe {
        let status = libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as libc::Ioctl, &raw mut request);
        (status == 0).then_some(request.ifr_ifru.ifru_mtu as usize)
    }
}

/// `struct ethtool_drvinfo`. sysfs does not have an interface's firmware.
#[repr(C)]
#[derive(Default)]
struct DriverInfo {
    command: u32,
    driver_and_version: [[u8; 32]; 2],
    firmware: [u8; 32],
    rest: [[u8; 32]; 3],
}

const ETHTOOL_GDRVINFO: u32 = 3;
const _: () = assert!(size_of::<DriverInfo>() == 196);

fn firmware(socket: &OwnedFd, name: &str) -> Option<String> {
    let mut info = DriverInfo { command: ETHTOOL_GDRVINFO, ..DriverInfo::default() };
    let mut request = request_about(name);
    request.ifr_ifru.ifru_data = (&raw mut info).cast();
    // SAFETY: this command writes only the request and `info`, which has the size of the kernel's struct.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as libc::Ioctl, &raw mut request) };
    let text = String::from_utf8_lossy(info.firmware.split(|&byte| byte == 0).next()?);
    (status == 0 && !["", "N/A"].contains(&text.trim())).then(|| text.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = r#"
        mkdir -p class/net bus/pci/devices
        card() {
            mkdir -p devices/$1; ln -s ../../../devices/$1 bus/pci/devices
            echo 0x15b3 >devices/$1/vendor; echo 0x101b >devices/$1/device; echo 0x02 >devices/$1/revision
        }
        port() {
            mkdir -p devices/$2/net/$1; ln -s ../../devices/$2/net/$1 class/net/$1
            echo 02:00:00:00:00:0a >class/net/$1/address; echo ${3:--1} >class/net/$1/speed
            [ $2 = virtual ] || { ln -s ../.. class/net/$1/device; ln -sfn /drivers/${4:-mlx5_core} devices/$2/driver; }
        }
        over() { name=$1; shift; port $name virtual; for lower; do ln -s ../$lower class/net/$name/lower_$lower; done; }
        a=pci0000:3a/0000:3a:00.0/0000:3b:00.1 b=pci0001:00/0001:00:1f.0
        card $a; card $b
        port fast $a 200000; port twin $a; port paravirtual $b/virtio2 4294967295 virtio_net
        port dongle $b/usb2/2-1/2-1:1.0 1000 r8152; port managed pci0000:00/0000:00:0e.0/pci10000:e0/10000:e1:00.0
        over pair; over vlan fast; over onecard fast twin; over twocards fast paravirtual; over bridge vlan pair
        port hidden pci0000:00/0000:00:09.0; over circle circle"#;

    fn describe(root: &Path, name: &str, last_byte: u8) -> NicAttr {
        let hardware = Some((libc::ARPHRD_ETHER, vec![2, 0, 0, 0, 0, last_byte]));
        Link { name: name.to_owned(), class: Class::Virtual, is_up: true, hardware }.describe(&root.join("class/net"))
    }

    #[test]
    fn an_interface_has_the_one_card_that_is_behind_it() {
        let root = tempfile::tempdir().unwrap();
        test_support::succeeds(std::process::Command::new("sh").args(["-ec", HOST]).current_dir(&root));
        let (a, b, mlx5) = (Some("0000:3b:00.1"), Some("0001:00:1f.0"), Some("mlx5_core"));
        for (name, pci, driver, speed) in [
            ("fast", a, mlx5, 200_000_000_000),
            ("paravirtual", b, Some("virtio_net"), 0),
            ("vlan", a, mlx5, 0),
            ("onecard", a, mlx5, 0),
            ("bridge", a, mlx5, 0),
            ("twocards", None, None, 0),
            ("dongle", None, Some("r8152"), 1_000_000_000),
            ("managed", None, mlx5, 0),
            ("hidden", None, mlx5, 0),
            ("pair", None, None, 0),
            ("circle", None, None, 0),
            ("absent", None, None, 0),
        ] {
            let NicAttr { device, pci: found, link, .. } = describe(root.path(), name, 10);
            let found = found.map(|address| address.to_string());
            assert_eq!((found.as_deref(), device.driver.as_deref(), link.speed), (pci, driver, speed), "{name}");
            let ids = [device.vendor_id, device.device_id, device.device_version];
            assert_eq!(ids, ["0x15b3", "0x101b", "0x02"].map(|id| pci.map(|_| id.to_owned())), "{name}");
        }
        assert_eq!(describe(root.path(), "fast", 11).pci, None, "that is another namespace's interface");
    }

    #[test]
    fn only_a_physical_link_is_said_to_be_down() {
        let state = |class| {
            let link = Link { name: "absent".to_owned(), class, is_up: false, hardware: None };
            link.describe(Path::new("/nowhere")).link.is_up
        };
        assert_eq!([Class::Physical, Class::Guests].map(state), [Some(false), None]);
    }
}
