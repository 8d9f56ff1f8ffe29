//! rfabric's `auto` provider: one endpoint that uses shared memory for the peers that it reaches,
//! and a network for the rest.
//!
//! [`AutoNetwork`] does that for any network, and [`Auto`] is the provider that does it for tcp,
//! with verbs ahead of tcp where the host has an active port.

mod network;
mod verbs;

use fabric_core::provider::{Fabric, Provider};
use fabric_core::settings::Setting;
use fabric_core::{Address, FabricAttr, Info, Query, Result};
use prov_shm::Shm;
use prov_tcp::{Tcp, TcpNetwork};
use prov_verbs::Verbs;

pub use network::AutoNetwork;

const NAME: &str = "auto";

/// The `auto` provider. Its offers and addresses are tcp's, so either can be the other's peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Auto;

impl Provider for Auto {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> Vec<&'static Setting> {
        [Shm.settings(), Tcp.settings(), Verbs::default().settings(), vec![&verbs::TIMEOUT]].concat()
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        let (mut offers, fast) = (Tcp.offers(query)?, verbs::addresses()?);
        // The route to a destination has already chosen the interface.
        offers.sort_by_key(|offer| {
            let source = offer.source.as_ref().and_then(Address::as_socket);
            offer.destination.is_none() && source.is_none_or(|source| !fast.contains(&source.ip()))
        });
        Ok(offers)
    }

    unsafe fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
        let has_verbs = !verbs::addresses()?.is_empty();
        Ok(fabric_engine::fabric(move |info: &Info| Ok(AutoNetwork { remote: TcpNetwork::new(info)?, has_verbs })))
    }
}
