//! A domain as the engine sees it.

use crate::Config;
use crate::DomainOps;
use crate::address::{self, GniAddress};
use crate::memory::Region;
use crate::transport::GniTransport;
use crate::ugni::{self};
use fabric_core::cache::{self};
use fabric_core::{Address, AddressFormat, Info, RegionAttr, Result};
use fabric_engine::checkpoint::{Condition, Parking};
use fabric_engine::native::DeviceRegion;
use fabric_engine::{Alarm, Key, Network};
use std::any::Any;
use std::sync::Arc;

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
    type Transport = Parking<GniTransport>;

    const PINS: bool = true;

    fn open(&self, info: &Info, _alarm: Alarm) -> Result<Self::Transport> {
        let source = info.source.as_ref().map(|source| GniAddress::read("src_addr", source)).transpose()?;
        let cdm_id = source.map(|source| source.name.cdm_id).filter(|&id| id != 0);
        let (domain, format, key) = (self.domain.clone(), self.format, Key::of(info)?);
        let transport = GniTransport::open(domain.clone(), cdm_id, domain.config().tuning, format, key.clone())?;
        let tuning = transport.tuning();
        Parking::new(transport, move |own| {
            let cdm_id = GniAddress::read("address", own)?.name.cdm_id;
            GniTransport::open(domain.clone(), Some(cdm_id), tuning, format, key.clone())
        })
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

    fn describe(&self, condition: &mut Condition) {
        condition.blockers.extend(ugni::is_open().then(|| "gni-sim's io_uring and the locks of its ledger".to_owned()));
    }

    fn extension(&self) -> Option<&dyn Any> {
        Some(&*self.domain)
    }
}
