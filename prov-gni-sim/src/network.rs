//! A domain as the engine sees it.

use std::any::Any;
use std::sync::Arc;

use fabric_core::{Address, AddressFormat, Info, RegionAttr, Result, cache};
use fabric_engine::carrier::{Blockers, DeviceRegion};
use fabric_engine::{Network, Routes, Timer};

use crate::address::{self, GniAddress};
use crate::carrier::GniCarrier;
use crate::memory::Region;
use crate::{Config, DomainOps, ugni};

pub(crate) struct GniNetwork {
    domain: Arc<DomainOps>,
    format: AddressFormat,
}

impl GniNetwork {
    pub fn new(config: Config, format: AddressFormat) -> Result<Self> {
        Ok(Self { domain: Arc::new(DomainOps::new(config)?), format })
    }
}

impl Network for GniNetwork {
    const PINS: bool = true;

    fn open(&self, info: &Info, timer: Timer) -> Result<Routes> {
        GniCarrier::open(self.domain.clone(), info.source.as_ref(), self.format, timer.watcher()).map(Routes::new)
    }

    fn canonical(&self, address: &Address) -> Result<Address> {
        Ok(GniAddress::read("address", address)?.spell(self.format))
    }

    fn address_len(&self) -> Option<usize> {
        (self.format == AddressFormat::GNI).then_some(address::LEN)
    }

    unsafe fn register(&self, attr: &RegionAttr<'_>) -> Result<Option<Box<dyn DeviceRegion>>> {
        // SAFETY: the caller's promise is the one that is needed.
        Ok(Some(Box::new(unsafe { Region::register(&self.domain, attr) }?)))
    }

    /// The next registration takes it all up again.
    fn suspend(&self) -> Result<()> {
        self.domain.give_up_claim();
        cache::flush();
        ugni::close_if_idle();
        Ok(())
    }

    fn describe(&self, blockers: &mut Blockers) {
        blockers.0.extend(ugni::is_open().then(|| "gni-sim's io_uring and the locks of its ledger".to_owned()));
    }

    fn extension(&self) -> Option<&dyn Any> {
        Some(&*self.domain)
    }
}
