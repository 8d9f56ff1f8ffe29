//! The `tcp` provider: the engine's frames over TCP connections.
//!
//! [`Tcp`] is the provider. One that wraps it starts from [`offers`], [`TcpNetwork`] and
//! [`TcpCarrier`]. `docs/tcp.md` describes the protocol.

mod carrier;
mod discovery;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod network;
#[cfg(any(test, feature = "fuzzing"))]
mod recorder;
mod settings;
mod socket;
mod stream;
mod udp;
mod wire;

use fabric_core::provider::{Fabric, Provider};
use fabric_core::settings::Setting;
use fabric_core::{EndpointType, FabricAttr, Info, Protocol, Query, Result};

pub use carrier::TcpCarrier;
#[doc(hidden)]
pub use discovery::{leads_to_guests, offers};
pub use network::TcpNetwork;
pub use udp::Udp;

const NAME: &str = "tcp";

/// Reliable endpoints over TCP and datagrams over UDP, on IPv4 and IPv6.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tcp;

impl Provider for Tcp {
    fn name(&self) -> &str {
        NAME
    }

    fn aliases(&self) -> &[&str] {
        &["tcp;ofi_rxm", "sockets", "net", "net;ofi_rxm", "udp;ofi_rxd", "ofi_rxm"]
    }

    fn adapt(&self, name: &str, offer: &mut Info) -> bool {
        let layered = [("ofi_rxm", Protocol::RXM), ("ofi_rxd", Protocol::RXD)];
        let is_reliable = offer.endpoint.kind != EndpointType::DGRAM;
        if let Some((_, protocol)) = layered.into_iter().find(|(layer, _)| name.to_ascii_lowercase().ends_with(layer)) {
            offer.endpoint.protocol = protocol;
            return offer.endpoint.kind == EndpointType::RDM;
        }
        if name.eq_ignore_ascii_case("sockets") && is_reliable {
            offer.endpoint.protocol = Protocol::SOCK_TCP;
        }
        true
    }

    fn settings(&self) -> Vec<&'static Setting> {
        settings::ALL.to_vec()
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        offers(query)
    }

    unsafe fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
        Ok(fabric_engine::fabric(TcpNetwork::new))
    }
}
