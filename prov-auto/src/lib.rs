//! rfabric's `auto` provider: one endpoint that uses shared memory for the peers that it reaches,
//! and a network for the rest.
//!
//! [`AutoNetwork`] does that for any network, and [`Auto`] is the provider that does it for tcp.

mod network;
mod routes;
mod transport;

use fabric_core::provider::{Fabric, Provider};
use fabric_core::settings::Setting;
use fabric_core::{FabricAttr, Info, Query, Result};
use prov_shm::Shm;
use prov_tcp::{Tcp, TcpNetwork};

pub use network::AutoNetwork;
pub use transport::AutoTransport;

const NAME: &str = "auto";

/// The `auto` provider. Its offers and addresses are tcp's, so either can be the other's peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Auto;

impl Provider for Auto {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> Vec<&'static Setting> {
        [Shm.settings(), Tcp.settings()].concat()
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        Tcp.offers(query)
    }

    fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
        Ok(fabric_engine::fabric(|info: &Info| TcpNetwork::new(info).map(AutoNetwork::new)))
    }
}
