//! The `tcp` provider: the engine's frames over TCP connections that can be replaced.
//!
//! [`Tcp`] is the provider. One that wraps it starts from [`offers`], [`TcpNetwork`] and
//! [`TcpTransport`]. `docs/tcp.md` describes the protocol.

mod discovery;
mod network;
#[cfg(test)]
mod recorder;
mod settings;
mod socket;
mod stream;
mod transport;
mod wire;

use fabric_core::provider::{Fabric, Provider};
use fabric_core::settings::Setting;
use fabric_core::{FabricAttr, Info, Query, Result};

pub use discovery::offers;
pub use network::TcpNetwork;
pub use transport::TcpTransport;

const NAME: &str = "tcp";

/// Reliable endpoints over TCP, on IPv4 and IPv6.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tcp;

impl Provider for Tcp {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> Vec<&'static Setting> {
        settings::ALL.to_vec()
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        offers(query)
    }

    fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
        Ok(fabric_engine::fabric(TcpNetwork::new))
    }
}
