//! The route over an RDMA port, for an endpoint whose IP address is that of one.

use std::net::IpAddr;
use std::time::Duration;

use fabric_core::settings::{Kind, Setting, exclusion_of};
use fabric_core::{Address, Info, Result};
use fabric_engine::{Carrier, Timer};
use prov_verbs::Verbs;

pub(crate) static TIMEOUT: Setting = Setting::new(
    "FI_AUTO_VERBS_TIMEOUT",
    Kind::Text,
    "The time in which a peer must answer over verbs, or it goes by tcp. A bare number counts milliseconds, and 0 leaves verbs out (default: 1500).",
);

/// A host with no RDMA port does not answer at all.
fn patience() -> Result<Duration> {
    Ok(TIMEOUT.milliseconds(Duration::from_secs(3600))?.unwrap_or(Duration::from_millis(1500)))
}

/// The addresses at which an endpoint also has verbs.
pub(crate) fn addresses() -> Result<Vec<IpAddr>> {
    Ok(if patience()?.is_zero() || exclusion_of("verbs").is_some() {
        Vec::new()
    } else {
        Verbs::default().addresses().unwrap_or_default()
    })
}

/// Listens at `own` with rdma_cm, if it is the address of an active port.
///
/// Regions stay unpinned, because the offers do not ask for `FI_MR_ALLOCATED`.
pub(crate) fn open(info: &Info, own: &Address, timer: Timer) -> Result<Option<impl Carrier>> {
    let fast = addresses()?;
    let Some(own) = own.as_socket().filter(|own| fast.contains(&own.ip())) else { return Ok(None) };
    Verbs::default().network_at(own.ip())?.open_beside(info, own.port(), patience()?, timer).map(Some)
}
