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
mod rails;
#[cfg(any(test, feature = "fuzzing"))]
mod recorder;
mod settings;
mod socket;
mod stream;
mod udp;
mod wire;

use fabric_core::provider::{Fabric, Provider};
use fabric_core::settings::Setting;
use fabric_core::{EndpointType, FabricAttr, Info, Progress, Protocol, Query, Result};

use settings::Family;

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

    fn is_confidential(&self, offer: &Info) -> bool {
        offer.endpoint.kind != fabric_core::EndpointType::DGRAM
    }

    fn aliases(&self) -> &[&str] {
        &["tcp;ofi_rxm", "sockets", "net", "net;ofi_rxm"]
    }

    fn is_listed_as(&self, alias: &str) -> bool {
        ["tcp;ofi_rxm", "sockets"].contains(&alias)
    }

    fn binds_late(&self, name: &str) -> bool {
        Family::of(name) == Family::Sockets
    }

    fn adapt(&self, name: &str, offer: &mut Info) -> bool {
        match Family::of(name) {
            Family::Rxm => {
                offer.endpoint.protocol = Protocol::RXM;
                return offer.endpoint.kind == EndpointType::RDM;
            }
            Family::Sockets => {
                offer.domain.data_progress = Progress::AUTO;
                if offer.endpoint.kind != EndpointType::DGRAM {
                    offer.endpoint.protocol = Protocol::SOCK_TCP;
                }
            }
            Family::Tcp | Family::Udp => {}
        }
        true
    }

    fn settings(&self) -> Vec<&'static Setting> {
        settings::ALL.to_vec()
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        offers(query)
    }

    fn offers_as(&self, name: &str, query: &Query<'_>) -> Result<Vec<Info>> {
        discovery::offers_of(Family::of(name), query)
    }

    unsafe fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
        Ok(fabric_engine::fabric(TcpNetwork::new))
    }
}
