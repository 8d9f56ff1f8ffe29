//! Adding verbs to a network of IP addresses.

use std::net::IpAddr;
use std::time::Duration;

use fabric_core::log::{self, Level, Subsystem};
use fabric_core::settings::{Kind, Setting};
use fabric_core::{Address, Info, Result};
use fabric_engine::checkpoint::{Condition, Parking};
use fabric_engine::{Alarm, DatagramSocket, Network, Transport};
use prov_verbs::{Verbs, VerbsTransport};

use crate::{AutoTransport, NAME};

pub(crate) static TIMEOUT: Setting = Setting::new(
    "FI_AUTO_VERBS_TIMEOUT",
    Kind::Integer,
    "The milliseconds in which a peer must answer over verbs, or it goes by tcp; 0 leaves verbs out (default: 1500).",
);

/// A host with no RDMA port does not answer at all. The default is less than the time that closing waits.
fn patience() -> Result<Duration> {
    Ok(Duration::from_millis(TIMEOUT.number(0..=3_600_000)?.unwrap_or(1500)))
}

/// The addresses at which an endpoint also has verbs.
pub(crate) fn addresses() -> Result<Vec<IpAddr>> {
    Ok(if patience()?.is_zero() { Vec::new() } else { Verbs::default().addresses().unwrap_or_default() })
}

/// An endpoint whose address is that of an active port also listens there with rdma_cm.
///
/// Regions stay unpinned, because the offers do not ask for `FI_MR_ALLOCATED`.
pub(crate) struct VerbsFirst<R>(pub R);

impl<R: Network> Network for VerbsFirst<R> {
    type Transport = AutoTransport<R::Transport, Parking<VerbsTransport>>;

    fn open(&self, info: &Info, alarm: Alarm) -> Result<Self::Transport> {
        let (verbs_alarm, verbs, patience, fast) = (alarm.sibling(), Verbs::default(), patience()?, addresses()?);
        let rest = self.0.open(info, alarm)?;
        let own = rest.address().as_socket().filter(|own| fast.contains(&own.ip()));
        let opened = own.map(|own| verbs.network_at(own.ip())?.open_beside(info, own.port(), patience, verbs_alarm));
        let preferred = opened.transpose().unwrap_or_else(|error| {
            let message = format_args!("{} goes without verbs: {error}", rest.address());
            log::write(NAME, Level::Warn, Subsystem::EndpointControl, message);
            None
        });
        AutoTransport::new(preferred, rest)
    }

    fn open_datagram(&self, info: &Info) -> Result<Option<Box<dyn DatagramSocket>>> {
        self.0.open_datagram(info)
    }

    fn canonical(&self, address: &Address) -> Result<Address> {
        self.0.canonical(address)
    }

    fn address_len(&self) -> Option<usize> {
        self.0.address_len()
    }

    /// Only the transports held the device.
    fn suspend(&self) -> Result<()> {
        Verbs::await_closings();
        self.0.suspend()
    }

    fn resume(&self) -> Result<()> {
        self.0.resume()
    }

    fn describe(&self, condition: &mut Condition) {
        self.0.describe(condition);
    }
}
