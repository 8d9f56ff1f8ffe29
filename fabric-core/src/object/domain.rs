use std::sync::Arc;

use crate::lifecycle::{Hold, Node, Object, object};
use crate::{
    AddressVector, AtomicClass, AtomicOp, AvAttr, Code, CompletionQueue, Counter, CounterAttr, CqAttr, Datatype,
    Endpoint, ErrorKind, Fabric, Fault, Faults, Info, Region, RegionAttr, Result, provider,
};

/// One interface to a network. Objects work together only within a domain.
#[derive(Clone)]
pub struct Domain(Arc<Shared>);

struct Shared {
    inner: Box<dyn provider::Domain>,
    info: Info,
    node: Node,
    fabric: Hold<Fabric>,
}

object!(Domain);

impl Domain {
    pub(super) fn new(fabric: &Fabric, inner: Box<dyn provider::Domain>, info: Info) -> Self {
        let node = fabric.node().child("domain");
        Self(Arc::new(Shared { inner, info, fabric: Hold::new(fabric, &node), node }))
    }

    /// What it was opened with, with nothing left unspecified.
    pub fn info(&self) -> &Info {
        &self.0.info
    }

    /// The fabric that it was opened from.
    pub fn fabric(&self) -> &Fabric {
        &self.0.fabric
    }

    /// Opens an address vector.
    pub fn open_address_vector(&self, attr: &AvAttr) -> Result<AddressVector> {
        AddressVector::open(self, attr).map_err(self.0.node.in_call("fi_av_open"))
    }

    /// Opens a completion queue.
    pub fn open_completion_queue(&self, attr: &CqAttr) -> Result<CompletionQueue> {
        CompletionQueue::open(self, attr).map_err(self.0.node.in_call("fi_cq_open"))
    }

    /// Opens a counter.
    pub fn open_counter(&self, attr: &CounterAttr) -> Result<Counter> {
        Counter::open(self, attr).map_err(self.0.node.in_call("fi_cntr_open"))
    }

    /// Opens the endpoint that `info` describes.
    pub fn open_endpoint(&self, info: &Info) -> Result<Endpoint> {
        Endpoint::open(self, info).map_err(self.0.node.in_call("fi_endpoint"))
    }

    /// Registers memory.
    ///
    /// # Safety
    ///
    /// Until the region closes, its memory stays valid, and peers may at any time read or write it
    /// as its access allows.
    pub unsafe fn register(&self, attr: &RegionAttr<'_>) -> Result<Region> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { Region::open(self, attr) }.map_err(self.0.node.in_call("fi_mr_reg"))
    }

    /// The most elements in one atomic operation of this kind, or why there can be none.
    pub fn atomic_limit(&self, class: AtomicClass, datatype: Datatype, op: AtomicOp) -> Result<usize> {
        let mut faults = Faults::new();
        if datatype.size().is_none() {
            faults
                .add(Fault::value(ErrorKind::Unsupported, "datatype", datatype, "is unknown").one_of(Datatype::all()));
        }
        if !class.has(op) {
            let fault = Fault::value(ErrorKind::Unsupported, "op", op, "does not belong to this call");
            faults.add(fault.one_of(AtomicOp::all().filter(|&op| class.has(op))));
        }
        let limit = faults.into_result().and_then(|()| self.0.inner.atomic_limit(class, datatype, op));
        limit.map_err(self.0.node.in_call("fi_query_atomic"))
    }

    /// The provider's own operations, if they are of this type: `fi_open_ops`.
    pub fn extension<T: std::any::Any>(&self) -> Option<&T> {
        self.0.inner.extension()?.downcast_ref()
    }

    pub(super) fn inner(&self) -> &dyn provider::Domain {
        &*self.0.inner
    }

    /// The fault of using `object`, which belongs to `its_domain`, in this domain.
    pub(super) fn foreign(&self, object: &Node, its_domain: &Self) -> Option<Fault> {
        (!self.is(its_domain)).then(|| {
            let reason = format!("{} belongs to {}", object.label(), its_domain.node().label());
            Fault::new(ErrorKind::WrongDomain, reason).accepted(format!("an object of {}", self.node().label()))
        })
    }
}
