use std::sync::Arc;

use crate::lifecycle::{Hold, Node, Object, object};
use crate::provider::Origin;
use crate::suspension::{self, Admission, Obstacle, Stage};
use crate::{
    AddressVector, AtomicClass, AtomicOp, AvAttr, Code, CompletionQueue, ConnectionRequest, Counter, CounterAttr,
    CqAttr, Datatype, Direction, Endpoint, ErrorKind, Fabric, Fault, Faults, Info, Listener, PollSet, Region,
    RegionAttr, Result, RxAttr, TxAttr, provider,
};

/// One interface to a network. Objects work together only within a domain.
#[derive(Clone)]
pub struct Domain(Arc<Shared>);

struct Shared {
    inner: Box<dyn provider::Domain>,
    info: Info,
    node: Node,
    fabric: Hold<Fabric>,
    _obstacle: Option<Arc<Obstacle>>,
}

object!(Domain);

impl Domain {
    pub(super) fn new(fabric: &Fabric, inner: Box<dyn provider::Domain>, info: Info, admission: &Admission) -> Self {
        let obstacle = || Arc::new(Obstacle(info.fabric.prov_name.clone().unwrap_or_default()));
        let _obstacle = (!inner.can_be_suspended()).then(obstacle);
        if let Some(obstacle) = &_obstacle {
            suspension::enrol(admission, Stage::Obstacle, Arc::<Obstacle>::downgrade(obstacle));
        }
        let node = fabric.node().child("domain");
        Self(Arc::new(Shared { inner, info, fabric: Hold::new(fabric, &node), node, _obstacle }))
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

    /// Opens the connected endpoint that is to [accept](Endpoint::accept) `request`.
    pub fn open_from_request(&self, info: &Info, request: &ConnectionRequest) -> Result<Endpoint> {
        Endpoint::open_from(self, info, Origin::Request(request.inner())).map_err(self.0.node.in_call("fi_endpoint"))
    }

    /// Opens a connected endpoint that has `listener`'s address.
    pub fn open_from_listener(&self, info: &Info, listener: &Listener) -> Result<Endpoint> {
        Endpoint::open_from(self, info, Origin::Listener(listener.inner())).map_err(self.0.node.in_call("fi_endpoint"))
    }

    /// Opens an endpoint that has one address, and transfers through as many
    /// [contexts](Endpoint::open_transmit_context) as `info` says.
    pub fn open_scalable_endpoint(&self, info: &Info) -> Result<Endpoint> {
        Endpoint::open_scalable(self, info).map_err(self.0.node.in_call("fi_scalable_ep"))
    }

    /// Opens a transmit context for endpoints to [share](Endpoint::bind_shared_context).
    pub fn open_shared_transmit_context(&self, attr: Option<&TxAttr>) -> Result<Endpoint> {
        let info = Info { tx: attr.unwrap_or(&self.0.info.tx).clone(), ..self.0.info.clone() };
        Endpoint::open_shared(self, &info, Direction::Transmit).map_err(self.0.node.in_call("fi_stx_context"))
    }

    /// Opens a context whose receives take the messages of all the endpoints that
    /// [share](Endpoint::bind_shared_context) it. Each is reported by the endpoint that its message came to.
    pub fn open_shared_receive_context(&self, attr: Option<&RxAttr>) -> Result<Endpoint> {
        let info = Info { rx: attr.unwrap_or(&self.0.info.rx).clone(), ..self.0.info.clone() };
        Endpoint::open_shared(self, &info, Direction::Receive).map_err(self.0.node.in_call("fi_srx_context"))
    }

    /// Opens a poll set.
    pub fn open_poll_set(&self) -> PollSet {
        PollSet::open(self)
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
