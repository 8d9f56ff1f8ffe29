//! `letterbox`, a provider that joins the processes of one host by Unix sockets.
//!
//! It only opens connections and moves frames. Peers, keys, reconnection, matching, large messages,
//! RMA and atomics are the engine's.

mod carrier;
mod packet;

use std::sync::atomic::{AtomicU64, Ordering};

use fabric_engine::{Network, Routes, Timer};
use rfabric::raw::provider::{Fabric, Provider};
use rfabric::raw::{Address, AddressFormat, Caps, ErrorKind, FabricAttr, Fault, Info, Query, Result};

const NAME: &str = "letterbox";

/// How addresses start. By itself it is the source address that leaves the choice to the provider.
const PREFIX: &str = "letterbox://";

/// Adds the provider to this process. The C library in `libfabric/` calls this too.
pub fn register() -> Result<()> {
    rfabric::register(Letterbox)
}

/// The provider. It is its own network too, because its domains have no state.
pub struct Letterbox;

impl Provider for Letterbox {
    fn name(&self) -> &str {
        NAME
    }

    /// Offers all that the engine can do. The core narrows that to what the application asks for.
    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        let mut offer = Info { addr_format: AddressFormat::STR, ..fabric_engine::offer(query) };
        offer.caps |= Caps::LOCAL_COMM;
        (offer.fabric.name, offer.domain.name) = (Some(NAME.to_owned()), Some(NAME.to_owned()));
        if let Some(hints) = query.hints {
            (offer.source, offer.destination) = (hints.source.clone(), hints.destination.clone());
        }
        offer.source.get_or_insert_with(|| Address::from_text(PREFIX));
        Ok(fabric_engine::with_every_kind(vec![offer], |_| {}))
    }

    unsafe fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
        Ok(fabric_engine::fabric(|_| Ok(Letterbox)))
    }
}

impl Network for Letterbox {
    fn open(&self, info: &Info, timer: Timer) -> Result<Routes> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let address = match &info.source {
            Some(source) if source.as_text() != Some(PREFIX) => self.canonical(source)?,
            _ => {
                let (process, number) = (std::process::id(), OPENED.fetch_add(1, Ordering::Relaxed));
                Address::from_text(&format!("{PREFIX}{process}/{number}"))
            }
        };
        carrier::Sockets::open(address, timer.watcher()).map(Routes::new)
    }

    fn canonical(&self, address: &Address) -> Result<Address> {
        let refusal = || Fault::value(ErrorKind::Invalid, "address", address, "is no letterbox's").into();
        address.as_text().filter(|text| text.starts_with(PREFIX)).map(Address::from_text).ok_or_else(refusal)
    }
}
