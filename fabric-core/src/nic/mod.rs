//! The network card behind an offer: `fi_nic(3)`.

mod rivals;
pub mod sysfs;

use std::fmt;
use std::ops::Deref;
use std::panic::RefUnwindSafe;
use std::sync::{Arc, OnceLock};

pub use rivals::hide_lesser_cards;

/// The card behind an offer, which dereferences to its [`NicAttr`].
///
/// The kernel is asked when it or a clone is first looked at, so offers that nobody examines cost nothing.
#[derive(Clone)]
pub struct Nic(Arc<Lazy<dyn Fn() -> NicAttr + Send + Sync + RefUnwindSafe>>);

struct Lazy<F: ?Sized> {
    attr: OnceLock<NicAttr>,
    read: F,
}

impl Nic {
    /// A card that `read` describes when that is first needed.
    pub fn lazy(read: impl Fn() -> NicAttr + Send + Sync + RefUnwindSafe + 'static) -> Self {
        Self(Arc::new(Lazy { attr: OnceLock::new(), read }))
    }
}

impl From<NicAttr> for Nic {
    fn from(attr: NicAttr) -> Self {
        Self(Arc::new(Lazy { attr: attr.into(), read: NicAttr::default }))
    }
}

impl Deref for Nic {
    type Target = NicAttr;

    fn deref(&self) -> &NicAttr {
        self.0.attr.get().unwrap_or_else(|| {
            // A child would wait for ever for a reading that another thread of its parent had begun.
            let _no_fork = crate::fork::defer();
            self.0.attr.get_or_init(&self.0.read)
        })
    }
}

impl PartialEq for Nic {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Nic {}

impl fmt::Debug for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        NicAttr::fmt(self, f)
    }
}

/// What is known of a card: `fid_nic`. Zero and `None` mean "unknown".
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NicAttr {
    /// Its make and model.
    pub device: DeviceAttr,
    /// Where it is plugged in, if exactly one PCI device is behind the offer.
    pub pci: Option<PciAddress>,
    /// Its link.
    pub link: LinkAttr,
    #[doc(hidden)]
    pub _non_exhaustive: crate::NonExhaustive,
}

/// A card's make and model: `fi_device_attr`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceAttr {
    /// The kernel's name for it, such as `eth0` or `mlx5_0`.
    pub name: Option<String>,
    /// The vendor's number for the model, such as `0x101b`.
    pub device_id: Option<String>,
    /// The model's revision.
    pub device_version: Option<String>,
    /// The vendor's number, such as `0x15b3`.
    pub vendor_id: Option<String>,
    /// The kernel's driver.
    pub driver: Option<String>,
    /// The firmware's version.
    pub firmware: Option<String>,
    #[doc(hidden)]
    pub _non_exhaustive: crate::NonExhaustive,
}

/// A place on the PCI bus: `fi_pci_attr`. It displays as `0000:3b:00.1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PciAddress {
    /// The domain, or segment.
    pub domain: u16,
    /// The bus.
    pub bus: u8,
    /// The device on that bus.
    pub device: u8,
    /// The function of that device.
    pub function: u8,
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{:x}", self.domain, self.bus, self.device, self.function)
    }
}

/// A card's link: `fi_link_attr`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LinkAttr {
    /// The link-level address: a MAC address or a GID.
    pub address: Option<String>,
    /// The most bytes in a packet.
    pub mtu: usize,
    /// Bits per second.
    pub speed: u64,
    /// Whether it is up, if that is known.
    pub is_up: Option<bool>,
    /// The kind of network, such as `Ethernet` or `InfiniBand`.
    pub network_type: Option<String>,
    #[doc(hidden)]
    pub _non_exhaustive: crate::NonExhaustive,
}
