//! Adding verbs to a network of IP addresses.

use std::time::Duration;

use fabric_core::log::{self, Level, Subsystem};
use fabric_core::{Address, Info, Result};
use fabric_engine::{Alarm, DatagramSocket, Network, Transport};
use prov_verbs::{Verbs, VerbsTransport};

use crate::{AutoTransport, NAME};

/// A host with no RDMA port does not answer at all. This is less than the time that closing waits.
const PATIENCE: Duration = Duration::from_millis(1500);

/// An endpoint whose address is that of an active port also listens there with rdma_cm.
///
/// Regions stay unpinned, because the offers do not ask for `FI_MR_ALLOCATED`.
pub(crate) struct VerbsFirst<R>(pub R);

impl<R: Network> Network for VerbsFirst<R> {
    type Transport = AutoTransport<R::Transport, VerbsTransport>;

    fn open(&self, info: &Info, alarm: Alarm) -> Result<Self::Transport> {
        let (verbs_alarm, verbs) = (alarm.sibling(), Verbs::default());
        let rest = self.0.open(info, alarm)?;
        let own = rest.address().as_socket().filter(|own| verbs.addresses().is_ok_and(|fast| fast.contains(&own.ip())));
        let opened = own.map(|own| verbs.network_at(own.ip())?.open_beside(own.port(), PATIENCE, verbs_alarm));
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
}
