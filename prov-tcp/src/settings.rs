//! The provider's environment variables.

use std::ops::RangeInclusive;

use fabric_core::settings::{Kind, Setting};
use fabric_core::{Error, Faults, Result, log};

static INTERFACES: Setting = Setting::new(
    "FI_TCP_IFACE",
    Kind::Text,
    "Use only these network interfaces, separated by commas, or after ^ all but these (default: all that are up).",
);
static SOCKETS_INTERFACES: Setting = Setting::new("FI_SOCKETS_IFACE", Kind::Text, "Stands in for FI_TCP_IFACE.");
static UDP_INTERFACES: Setting = Setting::new("FI_UDP_IFACE", Kind::Text, "Stands in for FI_TCP_IFACE.");
static TX_SIZE: Setting = Setting::new("FI_TCP_TX_SIZE", Kind::Size, fabric_engine::TX_SIZE_HELP);
static RX_SIZE: Setting = Setting::new("FI_TCP_RX_SIZE", Kind::Size, fabric_engine::RX_SIZE_HELP);
static RXM_TX_SIZE: Setting = Setting::new("FI_OFI_RXM_TX_SIZE", Kind::Size, "Stands in for FI_TCP_TX_SIZE.");
static RXM_RX_SIZE: Setting = Setting::new("FI_OFI_RXM_RX_SIZE", Kind::Size, "Stands in for FI_TCP_RX_SIZE.");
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

/// The variable that chooses the interfaces.
pub(crate) fn interfaces() -> &'static Setting {
    Setting::first_set(&[&INTERFACES, &SOCKETS_INTERFACES, &UDP_INTERFACES])
}

/// The variables that deepen the transmit and the receive queue.
pub(crate) fn queue_sizes() -> [&'static Setting; 2] {
    [Setting::first_set(&[&TX_SIZE, &RXM_TX_SIZE]), Setting::first_set(&[&RX_SIZE, &RXM_RX_SIZE])]
}

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// The ports to listen on, if they are restricted. As in libfabric, 0 means unset.
pub(crate) fn port_range() -> Result<Option<RangeInclusive<u16>>> {
    let mut faults = Faults::new();
    let [low, high] = [&LOWEST_PORT, &HIGHEST_PORT].map(|setting| {
        let port = faults.absorb(setting.number(0..=u16::MAX.into())).flatten();
        port.and_then(|port| u16::try_from(port).ok()).filter(|&port| port != 0)
    });
    faults.into_result()?;
    match (low, high) {
        (None, None) => Ok(None),
        (Some(low), None) => Ok(Some(low..=u16::MAX)),
        (None, Some(high)) => Ok(Some(if high < FIRST_UNPRIVILEGED_PORT { 1 } else { FIRST_UNPRIVILEGED_PORT }..=high)),
        (Some(low), Some(high)) if low <= high => Ok(Some(low..=high)),
        (Some(low), Some(high)) => {
            let fault = LOWEST_PORT.refuse(&low.to_string(), &format!("is above {}", HIGHEST_PORT.name));
            Err(announced(fault.accepted(format!("at most {high}")).into()))
        }
    }
}

/// The call that reads a bad setting may be a probe, whose refusal nobody sees.
pub(crate) fn announced(error: Error) -> Error {
    log::announce_once(&error);
    error
}
