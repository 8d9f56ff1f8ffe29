//! An endpoint's list of routes, all under one address.

use std::any::Any;

use fabric_core::log::{self, Level, Subsystem};
use fabric_core::settings::exclusion_of;
use fabric_core::{Address, Error, ErrorKind, Info, RegionAttr, Result};
use fabric_engine::carrier::{Blockers, DeviceRegion};
use fabric_engine::{DatagramSocket, Network, Routes, Timer};
use prov_shm::ShmCarrier;

use crate::NAME;

/// Adds shared memory to the network `R`, whose addresses it keeps.
#[derive(Debug)]
pub struct AutoNetwork<R> {
    remote: R,
}

impl<R: Network> AutoNetwork<R> {
    /// Uses `remote` for the peers that shared memory does not reach.
    pub fn new(remote: R) -> Self {
        Self { remote }
    }
}

pub(crate) fn go_without(route: &str, own: &Address, error: &Error) {
    log::write(NAME, Level::Warn, Subsystem::EndpointControl, format_args!("{own} goes without {route}: {error}"));
}

#[warn(clippy::missing_trait_methods)]
impl<R: Network> Network for AutoNetwork<R> {
    const PINS: bool = R::PINS;

    fn open(&self, info: &Info, timer: Timer) -> Result<Routes> {
        let mut routes = self.remote.open(info, timer.sibling())?;
        let own = routes.address();
        if exclusion_of("shm").is_some() {
            return Ok(routes);
        }
        match ShmCarrier::open(own.clone(), timer) {
            Ok(shm) => routes = routes.prefer(shm),
            // The user can mend these, and would rather know than run slowly.
            Err(error) if matches!(error.kind(), ErrorKind::Invalid | ErrorKind::TooManyFiles) => return Err(error),
            Err(error) => go_without("shared memory", &own, &error),
        }
        Ok(routes)
    }

    fn open_datagram(&self, info: &Info) -> Result<Option<Box<dyn DatagramSocket>>> {
        self.remote.open_datagram(info)
    }

    fn canonical(&self, address: &Address) -> Result<Address> {
        self.remote.canonical(address)
    }

    fn address_len(&self) -> Option<usize> {
        self.remote.address_len()
    }

    unsafe fn register(&self, attr: &RegionAttr<'_>) -> Result<Option<Box<dyn DeviceRegion>>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.remote.register(attr) }
    }

    fn suspend(&self) -> Result<()> {
        self.remote.suspend()
    }

    fn resume(&self) -> Result<()> {
        self.remote.resume()
    }

    fn describe(&self, blockers: &mut Blockers) {
        self.remote.describe(blockers);
    }

    fn extension(&self) -> Option<&dyn Any> {
        self.remote.extension()
    }
}
