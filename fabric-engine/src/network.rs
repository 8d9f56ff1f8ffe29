//! What a provider gives the engine for each domain.

use std::any::Any;

use fabric_core::{Address, Info, RegionAttr, Result};

use crate::carrier::{Blockers, DeviceRegion};
use crate::datagram::DatagramSocket;
use crate::progress::Timer;
use crate::protocol::Routes;

/// One domain's source of carriers.
pub trait Network: Send + Sync + 'static {
    /// Whether it has [`register`](Self::register). If not, a registration never waits for a suspension.
    const PINS: bool = false;

    /// Opens the carriers of an endpoint, which has its address from now on.
    fn open(&self, info: &Info, timer: Timer) -> Result<Routes>;

    /// Opens the socket of a datagram endpoint. `None` carries its messages over a carrier instead.
    fn open_datagram(&self, _info: &Info) -> Result<Option<Box<dyn DatagramSocket>>> {
        Ok(None)
    }

    /// Checks an address that the application gave, and returns the one spelling that
    /// [`Carrier::address`](crate::Carrier::address) uses for that endpoint. It also checks the names that callers give.
    fn canonical(&self, address: &Address) -> Result<Address>;

    /// The length of each address, in a format that does not tell.
    fn address_len(&self) -> Option<usize> {
        None
    }

    /// Registers an application's region with the device, or refuses it. `None` needs no device.
    ///
    /// # Safety
    ///
    /// As for [`fabric_core::provider::Domain::register`], until the result is dropped.
    unsafe fn register(&self, _attr: &RegionAttr<'_>) -> Result<Option<Box<dyn DeviceRegion>>> {
        Ok(None)
    }

    /// Gives up the device, once its carriers and regions have. It may have been suspended already.
    fn suspend(&self) -> Result<()> {
        Ok(())
    }

    /// Takes the device up again, before its regions and carriers do. It may not have been suspended.
    fn resume(&self) -> Result<()> {
        Ok(())
    }

    /// Says what it holds that a checkpointer would refuse.
    fn describe(&self, _blockers: &mut Blockers) {}

    /// As [`fabric_core::provider::Domain::extension`].
    fn extension(&self) -> Option<&dyn Any> {
        None
    }
}
