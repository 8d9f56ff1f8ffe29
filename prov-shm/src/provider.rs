//! What the provider offers.

use fabric_core::provider::{Fabric, Provider};
use fabric_core::settings::{Kind, Setting};
use fabric_core::{Address, AddressFormat, Caps, EndpointType, FabricAttr, Info, Protocol, Query, Result};
use fabric_engine::{Network, Routes, Timer};

use crate::carrier::DISABLE_CMA;
use crate::{NAME, ShmCarrier, name};

static TX_SIZE: Setting = Setting::new("FI_SHM_TX_SIZE", Kind::Size, fabric_engine::TX_SIZE_HELP);
static RX_SIZE: Setting = Setting::new("FI_SHM_RX_SIZE", Kind::Size, fabric_engine::RX_SIZE_HELP);

/// The `shm` provider.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shm;

impl Provider for Shm {
    fn name(&self) -> &str {
        NAME
    }

    fn is_confidential(&self, _offer: &Info) -> bool {
        true
    }

    fn settings(&self) -> Vec<&'static Setting> {
        vec![&DISABLE_CMA, &TX_SIZE, &RX_SIZE]
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        let mut offer = fabric_engine::offer(query);
        fabric_engine::deepen_queues(&mut offer, [&TX_SIZE, &RX_SIZE])?;
        (offer.source, offer.destination) = name::resolve(query)?;
        offer.caps |= Caps::LOCAL_COMM;
        offer.addr_format = AddressFormat::STR;
        offer.endpoint.protocol = Protocol::SHM;
        offer.domain.name = Some(NAME.to_owned());
        offer.fabric.name = Some(NAME.to_owned());
        match (name::other_host(query), query.hints.map(|hints| hints.endpoint.kind)) {
            (None, _) => Ok(fabric_engine::with_every_kind(vec![offer], |_| {})),
            (Some(fault), Some(EndpointType::MSG | EndpointType::DGRAM)) => Err(fault.into()),
            // fi_shm(7) makes any node a part of a reliable endpoint's name.
            (Some(_), _) => Ok(vec![offer]),
        }
    }

    unsafe fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
        Ok(fabric_engine::fabric(|_: &Info| Ok(ShmNetwork)))
    }
}

/// The network of endpoints that have `fi_shm://` addresses.
#[derive(Clone, Copy, Debug, Default)]
pub struct ShmNetwork;

impl Network for ShmNetwork {
    fn open(&self, info: &Info, timer: Timer) -> Result<Routes> {
        ShmCarrier::open(name::choose(info.source.as_ref())?, timer).map(Routes::new)
    }

    fn canonical(&self, address: &Address) -> Result<Address> {
        name::canonical(address)
    }
}
