//! Opening the two transports of an endpoint under one address.

use std::any::Any;
use std::sync::Arc;

use fabric_core::log::{self, Level, Subsystem};
use fabric_core::{Address, ErrorKind, Info, RegionAttr, Result};
use fabric_engine::checkpoint::Condition;
use fabric_engine::native::DeviceRegion;
use fabric_engine::{Alarm, DatagramSocket, Key, Network, Transport};
use prov_shm::ShmTransport;

use crate::{AutoTransport, NAME};

/// Adds shared memory to the network `R`, whose addresses it keeps.
#[derive(Debug)]
pub struct AutoNetwork<R>(Arc<R>);

impl<R: Network> AutoNetwork<R> {
    /// Uses `remote` for the peers that shared memory does not reach.
    pub fn new(remote: R) -> Self {
        Self(Arc::new(remote))
    }
}

#[warn(clippy::missing_trait_methods)]
impl<R: Network> Network for AutoNetwork<R> {
    type Transport = AutoTransport<R::Transport>;

    const PINS: bool = R::PINS;

    fn open(&self, info: &Info, alarm: Alarm) -> Result<Self::Transport> {
        let local_alarm = alarm.sibling();
        let remote = self.0.open(info, alarm)?;
        let network = self.0.clone();
        let canonical = Box::new(move |address: &Address| network.canonical(address));
        let local = match ShmTransport::open(remote.address(), Key::of(info)?, canonical, local_alarm) {
            Ok(local) => Some(local),
            // The user can mend these, and would rather know than run slowly.
            Err(error) if matches!(error.kind(), ErrorKind::Invalid | ErrorKind::TooManyFiles) => return Err(error),
            Err(error) => {
                let message = format_args!("{} goes without shared memory: {error}", remote.address());
                log::write(NAME, Level::Warn, Subsystem::EndpointControl, message);
                None
            }
        };
        AutoTransport::new(local, remote)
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

    unsafe fn register(&self, attr: &RegionAttr<'_>) -> Result<Option<Box<dyn DeviceRegion>>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.register(attr) }
    }

    fn suspend(&self) -> Result<()> {
        self.0.suspend()
    }

    fn resume(&self) -> Result<()> {
        self.0.resume()
    }

    fn describe(&self, condition: &mut Condition) {
        self.0.describe(condition);
    }

    fn extension(&self) -> Option<&dyn Any> {
        self.0.extension()
    }
}
