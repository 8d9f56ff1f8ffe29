use std::sync::Arc;

use crate::lifecycle::{Node, object};
use crate::negotiate::{confirm, negotiate};
use crate::provider::{self, Provider};
use crate::{
    Domain, EqAttr, ErrorKind, EventQueue, FabricAttr, Fault, Info, Listener, Query, Result, WaitObject, WaitSet,
    suspension,
};

/// One provider's view of one network.
#[derive(Clone)]
pub struct Fabric(Arc<Shared>);

struct Shared {
    inner: Box<dyn provider::Fabric>,
    provider: Arc<dyn Provider>,
    attr: FabricAttr,
    node: Node,
}

object!(Fabric);

impl Fabric {
    pub(crate) fn open(provider: Arc<dyn Provider>, attr: &FabricAttr) -> Result<Self> {
        let (_admission, _no_fork) = (suspension::admit()?, crate::fork::defer());
        suspension::control::start_if_asked()?;
        // SAFETY: only the objects of this module get to call it, and they validate.
        let inner = unsafe { provider.open_fabric(attr) }?;
        let node = Node::new(attr.prov_name.as_deref().unwrap_or(provider.name()).into(), "fabric");
        Ok(Self(Arc::new(Shared { inner, provider, attr: attr.clone(), node })))
    }

    /// What it was opened with.
    pub fn attr(&self) -> &FabricAttr {
        &self.0.attr
    }

    /// Opens the domain that `info` describes.
    pub fn open_domain(&self, info: &Info) -> Result<Domain> {
        let open = || {
            let (admission, info) = (suspension::admit()?, self.confirm(info)?);
            Ok(Domain::new(self, self.0.inner.open_domain(&info)?, info, &admission))
        };
        open().map_err(self.0.node.in_call("fi_domain"))
    }

    /// Opens an event queue.
    pub fn open_event_queue(&self, attr: &EqAttr) -> Result<EventQueue> {
        EventQueue::open(self, attr).map_err(self.0.node.in_call("fi_eq_open"))
    }

    /// Opens the passive endpoint that `info` describes.
    pub fn open_listener(&self, info: &Info) -> Result<Listener> {
        Listener::open(self, info).map_err(self.0.node.in_call("fi_passive_ep"))
    }

    /// Opens a wait set.
    pub fn open_wait_set(&self, wait: WaitObject) -> Result<WaitSet> {
        WaitSet::open(self, wait).map_err(self.0.node.in_call("fi_wait_open"))
    }

    pub(super) fn inner(&self) -> &dyn provider::Fabric {
        &*self.0.inner
    }

    /// Checks that the provider offers what `info` describes, and fills in what it leaves open.
    pub(super) fn confirm(&self, info: &Info) -> Result<Info> {
        let provider = &*self.0.provider;
        let is_ours = |name: &str| {
            let mut names = provider.aliases().iter().copied().chain([provider.name(), self.provider_name()]);
            names.any(|ours| ours.eq_ignore_ascii_case(name))
        };
        if let Some(name) = info.fabric.prov_name.as_deref().filter(|name| !is_ours(name)) {
            let fault =
                Fault::value(ErrorKind::Invalid, "fabric_attr.prov_name", format!("\"{name}\""), "is another provider");
            return Err(fault.accepted(format!("\"{}\"", self.provider_name())).into());
        }
        confirm(provider, self.provider_name(), info)
    }

    /// Asks this fabric's provider alone.
    pub(super) fn discover(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        negotiate(&*self.0.provider, self.provider_name(), query)
    }

    /// The bits of a region's access that are refused, and not ignored, if they mean nothing.
    pub(super) fn checked_access(&self) -> crate::Access {
        crate::Access::from_bits_retain(if self.0.provider.checks_access() { u64::MAX } else { 0 })
    }

    pub(super) fn binds_late(&self) -> bool {
        self.0.provider.binds_late(self.provider_name())
    }

    fn provider_name(&self) -> &str {
        self.0.attr.prov_name.as_deref().unwrap_or(self.0.provider.name())
    }
}
