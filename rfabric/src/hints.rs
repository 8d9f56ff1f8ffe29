//! Saying what is needed, and choosing among what is offered.

use std::sync::Arc;

use fabric_core::provider::Provider;
use fabric_core::{
    Address, Caps, EndpointType, ErrorKind, Fault, Info, InfoFlags, MrMode, Order, Progress, Query, Registry,
    ResourceManagement, Result,
};

use crate::Domain;
use crate::wording::Called;

/// What an application needs from the network.
///
/// New hints ask for reliable messages and tagged messages, matched in the order in which they were
/// sent, from any provider.
///
/// ```
/// let offers = rfabric::Hints::new().provider("tcp").rma().atomics().offers()?;
/// assert!(offers[0].info().caps.contains(rfabric::Caps::ATOMIC));
/// # Ok::<(), rfabric::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Hints {
    info: Info,
    node: Option<String>,
    service: Option<String>,
    flags: InfoFlags,
    registry: Option<Registry>,
}

impl Default for Hints {
    fn default() -> Self {
        Self::new()
    }
}

impl Hints {
    /// Hints for ordered messages and tagged messages.
    pub fn new() -> Self {
        let mut info = Info { caps: Caps::MESSAGING, ..Info::default() };
        info.endpoint.kind = EndpointType::RDM;
        info.domain.resource_mgmt = ResourceManagement::ENABLED;
        // Buffers and regions do all of this for the application.
        info.domain.mr_mode = MrMode::BASIC.expanded() | MrMode::LOCAL | MrMode::ENDPOINT;
        Self { info, node: None, service: None, flags: InfoFlags::empty(), registry: None }.order(Order::SAS)
    }

    /// Only this provider, such as `"tcp"` or `"shm"`.
    pub fn provider(mut self, name: &str) -> Self {
        self.info.fabric.prov_name = Some(name.to_owned());
        self
    }

    /// Only this interface or device, such as `"eth0"`.
    pub fn domain(mut self, name: &str) -> Self {
        self.info.domain.name = Some(name.to_owned());
        self
    }

    /// Endpoints that listen on this local host name or address and, if given, this port.
    pub fn bind(self, node: &str, port: impl Into<Option<u16>>) -> Self {
        let service = port.into().map(|port| port.to_string());
        Self { node: Some(node.to_owned()), service, flags: InfoFlags::SOURCE, ..self }
    }

    /// As [`bind`](Self::bind), with a parsed [`Address`] or one of the standard library's.
    pub fn bind_address(self, address: impl Into<Address>) -> Self {
        Self { node: Some(address.into().to_string()), service: None, flags: InfoFlags::SOURCE, ..self }
    }

    /// An interface that reaches this host and port. [`Endpoint::destination`](crate::Endpoint)
    /// is then its address.
    pub fn toward(self, node: &str, port: u16) -> Self {
        Self { node: Some(node.to_owned()), service: Some(port.to_string()), flags: InfoFlags::empty(), ..self }
    }

    /// Also reads and writes of peers' memory.
    pub fn rma(self) -> Self {
        self.caps(Caps::RMA)
    }

    /// Also atomic operations on peers' memory.
    pub fn atomics(self) -> Self {
        self.caps(Caps::ATOMIC)
    }

    /// Also receives that name their sender, and completions that tell it.
    pub fn senders(self) -> Self {
        self.caps(Caps::DIRECTED_RECV | Caps::SOURCE)
    }

    /// Also a way to answer a sender that is no known peer, in [`Done::reply_to`](crate::Done::reply_to), and its
    /// address, in [`Done::stranger`](crate::Done::stranger).
    pub fn strangers(self) -> Self {
        self.caps(Caps::SOURCE | Caps::SOURCE_ERR)
    }

    /// Also requests that [wait for a counter](crate::Request::after).
    pub fn triggers(self) -> Self {
        self.caps(Caps::TRIGGER)
    }

    /// Also several [contexts](Domain::contexts) at one address.
    pub fn contexts(self) -> Self {
        self.caps(Caps::NAMED_RX_CTX)
    }

    /// Endpoints that each have one peer: see [`Listener`](crate::Listener). Few of upstream's have
    /// tags, so those need [`Caps::TAGGED`] after this.
    pub fn connected(mut self) -> Self {
        (self.info.endpoint.kind, self.info.caps) = (EndpointType::MSG, self.info.caps - Caps::TAGGED);
        self
    }

    /// Endpoints whose messages are untagged and short, and may be lost or reordered: over IP, plain UDP.
    pub fn datagrams(mut self) -> Self {
        (self.info.endpoint.kind, self.info.caps) = (EndpointType::DGRAM, self.info.caps - Caps::TAGGED);
        self.order(Order::empty())
    }

    /// Also these capabilities.
    pub fn caps(mut self, caps: Caps) -> Self {
        self.info.caps |= caps;
        self
    }

    /// Exactly these guarantees of order, in place of [`Order::SAS`].
    pub fn order(mut self, order: Order) -> Self {
        (self.info.tx.msg_order, self.info.rx.msg_order) = (order, order);
        self
    }

    /// Endpoints that serve their peers while the application makes no call, as a target of RMA may
    /// need to.
    pub fn automatic_progress(mut self) -> Self {
        self.info.domain.data_progress = Progress::AUTO;
        self
    }

    /// Endpoints that only the holders of `key` can reach, in place of `FI_RFABRIC_KEY`. It has up to 4,096 bytes.
    pub fn auth_key(mut self, key: impl Into<Vec<u8>>) -> Self {
        self.info.domain.auth_key = key.into();
        self.info.domain.auth_key_size = self.info.domain.auth_key.len();
        self
    }

    /// Endpoints that anyone who can reach their port may use, as with `FI_RFABRIC_PUBLIC`.
    pub fn public(mut self) -> Self {
        self.info.protection.is_public = true;
        self
    }

    /// Endpoints that encrypt and authenticate all that leaves the host, as with `FI_RFABRIC_ENCRYPT`.
    pub fn encrypted(mut self) -> Self {
        self.info.protection.encrypts = true;
        self
    }

    /// Endpoints that stripe over these network interfaces or RDMA ports, and survive the loss of any but the last, as with
    /// `FI_RFABRIC_RAILS`. `["all"]` takes every one.
    pub fn rails(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.info.rails = Some(Vec::from_iter(names.into_iter().map(|name| name.as_ref().to_owned())).join(","));
        self
    }

    /// Changes any other field of the hints.
    pub fn with(mut self, change: impl FnOnce(&mut Info)) -> Self {
        change(&mut self.info);
        self
    }

    /// Searches these providers in place of the process's own: those of another libfabric, say.
    pub fn among(mut self, providers: impl IntoIterator<Item = Arc<dyn Provider>>) -> Self {
        self.registry = Some(providers.into_iter().collect());
        self
    }

    /// Everything that fits, best first. If nothing does, the error says why for each provider.
    pub fn offers(&self) -> Result<Vec<Offer>> {
        #[cfg(feature = "tracing")]
        crate::logging::install();
        self.search().called("offers")
    }

    fn search(&self) -> Result<Vec<Offer>> {
        let registry = self.registry.clone().unwrap_or_else(crate::registry);
        let (node, service) = (self.node.as_deref(), self.service.as_deref());
        let mut found =
            registry.discover(&Query { node, service, flags: self.flags, ..Query::from_hints(&self.info) })?;
        found.retain(is_usable);
        if found.is_empty() {
            let fault = Fault::new(ErrorKind::NoData, "every offer needs modes that only the raw API can follow");
            return Err(fault.accepted("no mode bits, and not both FI_MR_LOCAL and FI_MR_ENDPOINT").into());
        }
        Ok(found.into_iter().map(|info| Offer { info, registry: registry.clone() }).collect())
    }
}

/// Buffers belong to a domain and not to one endpoint, and their addresses serve as contexts.
fn is_usable(info: &Info) -> bool {
    info.mode.is_empty() && !info.domain.mr_mode.contains(MrMode::LOCAL | MrMode::ENDPOINT)
}

impl std::fmt::Debug for Hints {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Hints")
            .field("node", &self.node)
            .field("service", &self.service)
            .field("info", &self.info)
            .finish()
    }
}

/// One way of meeting the hints: a provider on an interface.
#[derive(Clone)]
pub struct Offer {
    info: Info,
    registry: Registry,
}

impl Offer {
    /// Its names, capabilities and limits.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// Opens it.
    pub fn open(&self) -> Result<Domain> {
        let fabric = self.registry.open_fabric(&self.info.fabric);
        fabric.and_then(|fabric| fabric.open_domain(&self.info)).map(Domain::new).called("open")
    }
}

impl std::fmt::Debug for Offer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.info.fmt(f)
    }
}
