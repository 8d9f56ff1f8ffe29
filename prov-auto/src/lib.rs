//! rfabric's `auto` provider: one endpoint that uses shared memory for the peers that it reaches,
//! and a network for the rest.
//!
//! [`AutoNetwork`] does that for any network, and [`Auto`] is the provider that does it for tcp,
//! with verbs ahead of tcp where the host has an active port.

mod network;
mod verbs;

use fabric_core::provider::{Fabric, Provider};
use fabric_core::settings::{Setting, exclusion_of};
use fabric_core::{Address, EndpointType, FabricAttr, Info, Protection, Query, Result};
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

    fn is_confidential(&self, offer: &Info) -> bool {
        offer.endpoint.kind != EndpointType::DGRAM
    }

    fn settings(&self) -> Vec<&'static Setting> {
        [Shm.settings(), Tcp.settings(), Verbs::default().settings(), vec![&verbs::TIMEOUT]].concat()
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        if let Some(fault) = exclusion_of(Tcp.name()) {
            return Err(fault.into());
        }
        let (mut offers, fast) =
            (Tcp.offers(query)?, verbs::addresses(query.hints.map(|hints| hints.protection).unwrap_or_default())?);
        drop_dead_ends(&mut offers, query);
        for offer in &mut offers {
            verbs::adapt(offer, query, &fast);
        }
        // The route to a destination has already chosen the interface.
        offers.sort_by_key(|offer| {
            let source = offer.source.as_ref().and_then(Address::as_socket);
            offer.destination.is_none() && source.is_none_or(|source| !fast.contains(&source.ip()))
        });
        Ok(offers)
    }

    unsafe fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
        Ok(if verbs::addresses(Protection::default())?.is_empty() {
            fabric_engine::fabric(|info: &Info| TcpNetwork::new(info).map(AutoNetwork::new))
        } else {
            fabric_engine::fabric(|info: &Info| verbs::WithVerbs::new(info).map(AutoNetwork::new))
        })
    }
}

/// Programs such as aws-ofi-nccl use every interface in the list, and know to skip loopback and `docker0` only
/// under tcp's name. So those are left out where nothing asks for them, and there is another.
fn drop_dead_ends(offers: &mut Vec<Info>, query: &Query<'_>) {
    let is_dead_end =
        |offer: &Info| offer.domain.name.as_deref().is_some_and(|name| name == "lo" || prov_tcp::leads_to_guests(name));
    let is_chosen = query.hints.is_some_and(|hints| hints.domain.name.is_some() || hints.fabric.name.is_some());
    let formats: Vec<_> = offers.iter().filter(|offer| !is_dead_end(offer)).map(|offer| offer.addr_format).collect();
    let wanted = query.hints.map(|hints| hints.addr_format).unwrap_or_default();
    if !is_chosen && formats.iter().any(|&format| wanted.includes(format)) {
        offers.retain(|offer| !is_dead_end(offer) || offer.destination.is_some());
    }
}
