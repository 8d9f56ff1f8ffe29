//! The provider, which looks at the host once.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock, Mutex};

use fabric_core::provider::{Fabric, Provider};
use fabric_core::settings::Setting;
use fabric_core::{
    AddressFormat, EndpointType, ErrorKind, FabricAttr, Fault, Info, InfoFlags, Protocol, Query, Rails, Result,
};

use crate::device::Context;
use crate::discovery::{Host, Tables, check_usable};
use crate::sys::VerbsTable;
use crate::{Config, Gid, NAME, Port, VerbsNetwork, config, lock, name};

/// Upstream's name for reliable connectionless endpoints over verbs.
const LAYERED: &str = "verbs;ofi_rxm";

/// The `verbs` provider. By default it uses the system's libraries and the `FI_VERBS_*` variables.
#[derive(Clone, Debug)]
pub struct Verbs(Arc<Source>);

#[derive(Debug, Default)]
struct Source {
    tables: Option<Tables>,
    config: Option<Config>,
    host: Mutex<Option<Arc<Host>>>,
}

impl Default for Verbs {
    fn default() -> Self {
        static SYSTEM: LazyLock<Arc<Source>> = LazyLock::new(Arc::default);
        Self(SYSTEM.clone())
    }
}

impl Verbs {
    /// The provider with `config`, whatever the environment says.
    pub fn new(config: Config) -> Self {
        Self(Arc::new(Source { config: Some(config), ..Source::default() }))
    }

    /// The provider over another implementation of libibverbs, with no rdma_cm.
    ///
    /// # Safety
    ///
    /// Each function, and each that its contexts hold, does what its manual page says.
    pub unsafe fn over(table: &'static VerbsTable, config: Config) -> Self {
        let tables = Some(Tables { verbs: table, has_cm: false });
        Self(Arc::new(Source { tables, config: Some(config), ..Source::default() }))
    }

    /// The ports that can be used, best first, as they are now; or why there is none.
    pub fn ports(&self) -> Result<Vec<Port>> {
        Ok(self.host(true)?.ports.iter().map(|usable| usable.port.clone()).collect())
    }

    /// Every port of every device, whatever its state and the settings. A device that cannot be asked gives its
    /// error in place of its ports.
    pub fn survey(&self) -> Result<Vec<Result<Port>>> {
        let devices = Context::open_each(self.tables()?.verbs, |_| true)?.into_iter().map(|context| context?.ports());
        let one_by_one = |ports: Result<Vec<_>>| match ports {
            Ok(ports) => ports.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        };
        Ok(devices.flat_map(one_by_one).collect())
    }

    /// The GID that an endpoint on `port` has unless rdma_cm chooses one, or why the port cannot carry an endpoint.
    pub fn check_port(&self, port: &Port) -> Result<Option<Gid>> {
        let config = self.config()?;
        check_usable(port, &config).map(|()| config.gid(port))
    }

    /// The IP addresses of the usable ports, best first.
    pub fn addresses(&self) -> Result<Vec<IpAddr>> {
        Ok(self.host(false)?.ports.iter().flat_map(|usable| usable.addresses.clone()).collect())
    }

    /// The network of the port that has `address`, one of the [`addresses`](Self::addresses).
    #[doc(hidden)]
    pub fn network_at(&self, address: IpAddr, info: &Info) -> Result<VerbsNetwork> {
        let host = self.host(false)?;
        let fault = || Fault::value(ErrorKind::NoDevice, "src_addr", address, "is no address of an active port");
        let usable = host.ports.iter().find(|usable| usable.addresses.contains(&address)).ok_or_else(fault)?;
        Ok(VerbsNetwork::new(&host, &usable.port, Some(address), Rails::of(Some(info))?.as_ref()))
    }

    fn network(&self, info: &Info) -> Result<VerbsNetwork> {
        if let Some(source) = info.source.as_ref().filter(|_| info.addr_format != AddressFormat::IB_UD) {
            return self.network_at(name::socket(ErrorKind::Invalid, "src_addr", source)?.ip(), info)?.held();
        }
        let (host, name) = (self.host(false)?, info.domain.name.as_deref().unwrap_or_default());
        let fault = || Fault::value(ErrorKind::NoDevice, "domain_attr.name", name, "is no active port");
        let usable = host.ports.iter().find(|usable| usable.port.domain_name() == name).ok_or_else(fault)?;
        VerbsNetwork::new(&host, &usable.port, None, Rails::of(Some(info))?.as_ref()).held()
    }

    fn tables(&self) -> Result<Tables> {
        self.0.tables.map_or_else(Tables::system, Ok)
    }

    fn config(&self) -> Result<Config> {
        self.0.config.clone().map_or_else(Config::from_environment, Ok)
    }

    fn known_host(&self) -> Option<Arc<Host>> {
        lock(&self.0.host).clone()
    }

    fn host(&self, rescan: bool) -> Result<Arc<Host>> {
        if let Some(host) = self.known_host().filter(|_| !rescan) {
            return Ok(host);
        }
        let host = self.tables().and_then(|tables| Host::scan(tables, self.config()?)).map(Arc::new);
        *lock(&self.0.host) = host.as_ref().ok().cloned();
        host
    }
}

impl Provider for Verbs {
    fn name(&self) -> &str {
        NAME
    }

    fn aliases(&self) -> &[&str] {
        &[LAYERED]
    }

    fn is_listed_as(&self, alias: &str) -> bool {
        alias == LAYERED
    }

    fn adapt(&self, name: &str, offer: &mut Info) -> bool {
        if !name.eq_ignore_ascii_case(LAYERED) {
            return true;
        }
        offer.endpoint.protocol = Protocol::RXM;
        offer.endpoint.kind == EndpointType::RDM
    }

    fn settings(&self) -> Vec<&'static Setting> {
        config::ALL.to_vec()
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        let known = self.known_host().filter(|_| !query.flags.contains(InfoFlags::RESCAN));
        // What was asked for may have appeared since the last scan.
        known.and_then(|host| host.offers(query).ok()).map_or_else(|| self.host(true)?.offers(query), Ok)
    }

    unsafe fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
        let provider = self.clone();
        Ok(fabric_engine::fabric(move |info: &Info| provider.network(info)))
    }
}
