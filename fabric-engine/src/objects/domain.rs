//! The fabric and the domain.

use std::any::Any;
use std::sync::{Arc, Weak};

use fabric_core::{
    AtomicClass, AtomicOp, AvAttr, CounterAttr, CqAttr, Datatype, ErrorKind, Fault, Info, MrMode, RegionAttr, Result,
    provider,
};
use parking_lot::Mutex;

use super::address_vector::AddressVector;
use super::counter::Counter;
use super::endpoint::Endpoint;
use super::hub::Source;
use super::queue::Queue;
use super::region::{Region, RegionTable};
use crate::Network;
use crate::atomic::Arithmetic;

/// A fabric whose every object is the engine's. `open_network` is called for each domain.
pub fn fabric<N: Network>(
    open_network: impl Fn(&Info) -> Result<N> + Send + Sync + 'static,
) -> Box<dyn provider::Fabric> {
    Box::new(Fabric(open_network))
}

struct Fabric<F>(F);

impl<N: Network, F: Fn(&Info) -> Result<N> + Send + Sync> provider::Fabric for Fabric<F> {
    fn open_domain(&self, info: &Info) -> Result<Box<dyn provider::Domain>> {
        let (network, mr_mode) = (Arc::new((self.0)(info)?), info.domain.mr_mode.expanded());
        Ok(Box::new(Domain { network, mr_mode, regions: Arc::default(), roster: Arc::default() }))
    }
}

struct Domain<N> {
    network: Arc<N>,
    mr_mode: MrMode,
    regions: Arc<RegionTable>,
    roster: Arc<Roster>,
}

// SAFETY: each call makes a new object.
unsafe impl<N: Network> provider::Domain for Domain<N> {
    fn open_address_vector(&self, _attr: &AvAttr) -> Result<Arc<dyn provider::AddressVector>> {
        let network = self.network.clone();
        Ok(Arc::new(AddressVector {
            table: Arc::default(),
            address_len: network.address_len(),
            canonical: Box::new(move |address| network.canonical(address)),
        }))
    }

    fn open_completion_queue(&self, attr: &CqAttr) -> Result<Arc<dyn provider::CompletionQueue>> {
        Ok(Arc::new(Queue::new(attr)?))
    }

    fn open_counter(&self, attr: &CounterAttr) -> Result<Arc<dyn provider::Counter>> {
        Ok(Arc::new(Counter::new(attr)?))
    }

    fn open_endpoint(&self, info: &Info) -> Result<Box<dyn provider::Endpoint>> {
        Ok(Box::new(Endpoint::open(&*self.network, info, &self.regions, &self.roster)?))
    }

    unsafe fn register(&self, attr: &RegionAttr<'_>) -> Result<Box<dyn provider::Region>> {
        // SAFETY: the caller's promise is the one that is needed, and the region drops the result.
        let device = unsafe { self.network.register(attr) }?;
        Ok(Box::new(Region::new(&self.regions, &self.roster, self.mr_mode, attr, device)?))
    }

    fn extension(&self) -> Option<&dyn Any> {
        self.network.extension()
    }

    fn atomic_limit(&self, _class: AtomicClass, datatype: Datatype, op: AtomicOp) -> Result<usize> {
        Ok(Arithmetic::new(datatype, op)?.max_count())
    }
}

/// An object that the core hands back. It has checked the domain, so this fails only on its fault.
pub(super) fn ours<T: Any + Send + Sync>(object: Arc<dyn Any + Send + Sync>) -> Result<Arc<T>> {
    object.downcast().map_err(|_| Fault::new(ErrorKind::WrongDomain, "the object is another provider's").into())
}

/// Pairs a domain's endpoints with the counters of its regions: a peer can write to a region
/// through any endpoint, so reading such a counter must move them all along.
#[derive(Default)]
pub(super) struct Roster(Mutex<Members>);

#[derive(Default)]
struct Members {
    endpoints: Vec<Arc<dyn Source>>,
    counters: Vec<Weak<Counter>>,
}

impl Roster {
    pub(super) fn add_endpoint(&self, endpoint: &Arc<dyn Source>) -> Result<()> {
        let mut members = self.0.lock();
        members.endpoints.push(endpoint.clone());
        members.counters.iter().filter_map(Weak::upgrade).try_for_each(|counter| counter.attach(endpoint))
    }

    pub(super) fn remove_endpoint(&self, endpoint: &Arc<dyn Source>) {
        let mut members = self.0.lock();
        members.endpoints.retain(|known| !Arc::ptr_eq(known, endpoint));
        members.counters.iter().filter_map(Weak::upgrade).for_each(|counter| counter.detach(endpoint));
    }

    pub(super) fn add_region_counter(&self, counter: &Arc<Counter>) -> Result<()> {
        let mut members = self.0.lock();
        members.counters.retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(counter));
        members.counters.push(Arc::downgrade(counter));
        members.endpoints.iter().try_for_each(|endpoint| counter.attach(endpoint))
    }
}
