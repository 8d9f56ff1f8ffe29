//! What the provider offers.

use std::sync::Once;

use fabric_core::provider::{Fabric, Provider};
use fabric_core::settings::Setting;
use fabric_core::{AddressFormat, Caps, FabricAttr, Info, MrMode, Protocol, Query, Result, log};

use crate::config::SETTINGS;
use crate::network::GniNetwork;
use crate::{Config, NAME, address};

const ALIAS: &str = "gni";

/// The `gni-sim` provider. By default the `FI_GNI_SIM_*` variables say what it simulates.
#[derive(Clone, Copy, Debug, Default)]
pub struct GniSim(Option<Config>);

impl GniSim {
    /// The provider that simulates `config`, whatever the environment says.
    pub fn new(config: Config) -> Self {
        Self(Some(config))
    }

    fn config(&self) -> Result<Config> {
        self.0.map_or_else(Config::from_environment, Ok)
    }
}

impl Provider for GniSim {
    fn name(&self) -> &str {
        NAME
    }

    fn is_confidential(&self, _offer: &Info) -> bool {
        true
    }

    fn aliases(&self) -> &[&str] {
        &[ALIAS]
    }

    fn settings(&self) -> Vec<&'static Setting> {
        SETTINGS.to_vec()
    }

    /// As Cray's provider does.
    fn checks_access(&self) -> bool {
        true
    }

    fn is_on_request(&self) -> bool {
        true
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        let config = self.config()?;
        let addresses = address::resolve(query, &config)?;
        // Strings come only on request: MPICH takes any offer of them to have a source address.
        let asked = query.hints.map(|hints| hints.addr_format);
        let format = asked.filter(|&format| format == AddressFormat::STR).unwrap_or(AddressFormat::GNI);
        let mut offer = fabric_engine::offer(query);
        [offer.source, offer.destination] = addresses.map(|address| Some(address?.spell(format)));
        offer.caps |= Caps::LOCAL_COMM | Caps::REMOTE_COMM;
        offer.addr_format = format;
        offer.endpoint.protocol = Protocol::GNI;
        offer.domain.mr_mode = MrMode::ALLOCATED;
        offer.domain.mr_cnt = 65535;
        offer.domain.ep_cnt = config.node.limits.completion_queues as usize / 2;
        offer.domain.name = Some("simulated-kgni0".to_owned());
        offer.fabric.name = Some(NAME.to_owned());
        Ok(fabric_engine::with_every_kind(vec![offer], |_| {}))
    }

    unsafe fn open_fabric(&self, attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
        static NOTICE: Once = Once::new();
        if attr.prov_name.as_deref().is_some_and(|name| name.eq_ignore_ascii_case(ALIAS)) {
            NOTICE.call_once(|| log::announce("the gni provider is gni-sim: a simulator that stays on this host"));
        }
        let config = self.config()?;
        Ok(fabric_engine::fabric(move |info: &Info| GniNetwork::new(config, info.addr_format)))
    }
}
