//! The provider's environment variables.

use std::ops::RangeInclusive;

use fabric_core::settings::{Kind, NameFilter, Setting};
use fabric_core::{Faults, Result};

static INTERFACES: Setting = Setting::new(
    "FI_TCP_IFACE",
    Kind::Text,
    "Use only these network interfaces, separated by commas, or after ^ all but these (default: all that are up).",
);
static SOCKETS_INTERFACES: Setting = Setting::new(
    "FI_SOCKETS_IFACE",
    Kind::Text,
    "The same under the name sockets, where the start of a name is enough.",
);
static UDP_INTERFACES: Setting =
    Setting::new("FI_UDP_IFACE", Kind::Text, "The same under the names udp and udp;ofi_rxd.");
static TX_SIZE: Setting = Setting::new("FI_TCP_TX_SIZE", Kind::Size, fabric_engine::TX_SIZE_HELP);
static RX_SIZE: Setting = Setting::new("FI_TCP_RX_SIZE", Kind::Size, fabric_engine::RX_SIZE_HELP);
static RXM_TX_SIZE: Setting =
    Setting::new("FI_OFI_RXM_TX_SIZE", Kind::Size, "Stands in for FI_TCP_TX_SIZE under the name tcp;ofi_rxm.");
static RXM_RX_SIZE: Setting =
    Setting::new("FI_OFI_RXM_RX_SIZE", Kind::Size, "Stands in for FI_TCP_RX_SIZE under the name tcp;ofi_rxm.");
pub(crate) static LOWEST_PORT: Setting = Setting::new(
    "FI_TCP_PORT_LOW_RANGE",
    Kind::Integer,
    "The lowest port that an endpoint listens on, unless its address names one (default: the system chooses).",
);
pub(crate) static HIGHEST_PORT: Setting = Setting::new(
    "FI_TCP_PORT_HIGH_RANGE",
    Kind::Integer,
    "The highest port that an endpoint listens on, unless its address names one (default: the system chooses).",
);

pub(crate) static ALL: [&Setting; 9] = [
    &INTERFACES,
    &SOCKETS_INTERFACES,
    &UDP_INTERFACES,
    &LOWEST_PORT,
    &HIGHEST_PORT,
    &TX_SIZE,
    &RX_SIZE,
    &RXM_TX_SIZE,
    &RXM_RX_SIZE,
];

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// Upstream's providers that this one stands for. Each reads only its own variables, so that a stale one of
/// another's does no harm.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    Tcp,
    Rxm,
    Sockets,
    Udp,
}

impl Family {
    pub(crate) fn of(name: &str) -> Self {
        match &*name.to_ascii_lowercase() {
            "sockets" => Self::Sockets,
            name if name.starts_with("udp") => Self::Udp,
            name if name.ends_with("ofi_rxm") => Self::Rxm,
            _ => Self::Tcp,
        }
    }

    /// The variable that chooses the interfaces.
    pub(crate) fn interfaces(self) -> &'static Setting {
        match self {
            Self::Tcp | Self::Rxm => &INTERFACES,
            Self::Sockets => &SOCKETS_INTERFACES,
            Self::Udp => &UDP_INTERFACES,
        }
    }

    pub(crate) fn interface_filter(self) -> Option<NameFilter> {
        self.interfaces().filter().filter(|list| !list.names().is_empty())
    }

    /// Whether that variable leaves the interface to be used.
    pub(crate) fn allows(self, list: Option<&NameFilter>, interface: &str) -> bool {
        list.is_none_or(|list| self.lists(list, interface) != list.excludes())
    }

    /// Whether that variable's `list` names the interface.
    pub(crate) fn lists(self, list: &NameFilter, interface: &str) -> bool {
        list.lists(interface)
            || interface == "lo" && list.lists("loopback")
            || self == Self::Sockets && list.lists_prefix_of(interface)
    }

    /// The variables that deepen the transmit and the receive queue.
    pub(crate) fn queue_sizes(self) -> Option<[&'static Setting; 2]> {
        match self {
            Self::Tcp => Some([&TX_SIZE, &RX_SIZE]),
            Self::Rxm => {
                Some([Setting::first_set(&[&RXM_TX_SIZE, &TX_SIZE]), Setting::first_set(&[&RXM_RX_SIZE, &RX_SIZE])])
            }
            Self::Sockets | Self::Udp => None,
        }
    }

    /// The ports to listen on, if they are restricted. As in libfabric, 0 means unset.
    pub(crate) fn port_range(self) -> Result<Option<RangeInclusive<u16>>> {
        if matches!(self, Self::Sockets | Self::Udp) {
            return Ok(None);
        }
        let mut faults = Faults::new();
        let low = faults.absorb(LOWEST_PORT.number(0..=u16::MAX.into()));
        // Job scripts give 65536 for the end of the range.
        let high = faults.absorb(HIGHEST_PORT.limit());
        faults.into_result()?;
        let [low, high] =
            [low, high].map(|port| Some(u16::try_from(port??).unwrap_or(u16::MAX)).filter(|&port| port != 0));
        match (low, high) {
            (None, None) => Ok(None),
            (Some(low), None) => Ok(Some(low..=u16::MAX)),
            (None, Some(high)) => {
                Ok(Some(if high < FIRST_UNPRIVILEGED_PORT { 1 } else { FIRST_UNPRIVILEGED_PORT }..=high))
            }
            (Some(low), Some(high)) if low <= high => Ok(Some(low..=high)),
            (Some(low), Some(high)) => {
                let fault = LOWEST_PORT.refuse(&low.to_string(), &format!("is above {}", HIGHEST_PORT.name));
                Err(fault.accepted(format!("at most {high}")).into())
            }
        }
    }
}
