//! Fabrics and domains.

use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use fabric_abi::{fi_atomic_attr, fid_domain, fid_fabric};
use fabric_core::provider::{Origin, Trigger};
use fabric_core::sync::BiasedLock;
use fabric_core::{
    AtomicClass, AtomicFlags, AtomicOp, AvAttr, Context, CounterAttr, CounterChange, CqAttr, Datatype, Direction,
    FabricAttr, Info, RegionAttr, Result, Threading, provider,
};
use rustix_futex_sync::Mutex;

use crate::address_vector::AddressVector;
use crate::api::{Api, InfoList};
use crate::connection::{self, Listener};
use crate::counter::Counter;
use crate::deferred::{self, WorkList};
use crate::endpoint::Endpoint;
use crate::events::Events;
use crate::object::Fid;
use crate::queue::Queue;
use crate::region::Region;

pub struct Fabric(Arc<OpenFabric>);

pub struct OpenFabric {
    pub fid: Fid<fid_fabric>,
    pub api: &'static Api,
    pub provider: Option<String>,
    /// Held while anything opens or closes in it, and during the calls of its passive endpoints.
    pub control: Mutex<()>,
    _opened_with: InfoList,
}

impl Fabric {
    pub fn open(api: &'static Api, attr: &FabricAttr) -> Result<Self> {
        let info = api.to_c(&api.restore(&Info { fabric: attr.clone(), ..Info::default() }))?;
        // SAFETY: a copy of an entry that has fabric attributes has them too.
        let open = |out| unsafe { (api.fabric)((*info.first).fabric_attr, out, null_mut()) as isize };
        let fid = Fid::open(api, "fi_fabric", open)?;
        Ok(Self(Arc::new(OpenFabric {
            fid,
            api,
            provider: attr.prov_name.clone(),
            control: Mutex::new(()),
            _opened_with: info,
        })))
    }
}

impl Drop for OpenFabric {
    fn drop(&mut self) {
        // SAFETY: each of its domains held it, so none is left.
        unsafe { self.fid.close(self.api) };
    }
}

impl provider::Fabric for Fabric {
    fn open_domain(&self, info: &Info) -> Result<Box<dyn provider::Domain>> {
        let (api, fabric) = (self.0.api, self.0.fid.as_ptr());
        let info = api.restore(info);
        let c_info = api.to_c(&info)?;
        let _control = self.0.control.lock();
        // SAFETY: the fabric is open, and the domain keeps both it and the entry.
        let open = |out| unsafe { call!((*fabric).ops, domain(fabric, c_info.first, out, null_mut())) };
        let fid = Fid::open(api, "fi_domain", open)?;
        let lock = (info.domain.threading != Threading::SAFE).then(Arc::default);
        let scope = Scope {
            fid,
            api,
            info,
            lock,
            fabric: self.0.clone(),
            events: Mutex::default(),
            work: WorkList::default(),
            _opened_with: c_info,
        };
        Ok(Box::new(Domain(Arc::new(scope))))
    }

    fn open_listener(&self, info: &Info) -> Result<Box<dyn provider::Listener>> {
        Ok(Box::new(Listener::open(&self.0, info)?))
    }
}

/// An open domain, as the objects in it share it.
pub struct Scope {
    fid: Fid<fid_domain>,
    pub api: &'static Api,
    pub info: Info,
    /// Every level below `FI_THREAD_SAFE` is met by making one call at a time in the domain.
    lock: Option<Arc<BiasedLock<()>>>,
    fabric: Arc<OpenFabric>,
    events: Mutex<Weak<Events>>,
    pub work: WorkList,
    _opened_with: InfoList,
}

impl Scope {
    /// Runs `work` apart from the domain's other calls, unless the library sees to that.
    #[inline]
    pub fn serially<R>(&self, work: impl FnOnce() -> R) -> R {
        let _inside = self.lock.as_deref().map(BiasedLock::lock);
        work()
    }

    /// The event queue that its connected endpoints share.
    pub fn events(&self) -> Result<Arc<Events>> {
        let mut known = self.events.lock();
        let events = known.upgrade().map_or_else(|| Events::open(&self.fabric, self.lock.clone()).map(Arc::new), Ok)?;
        *known = Arc::downgrade(&events);
        Ok(events)
    }

    pub fn is_thread_safe(&self) -> bool {
        self.lock.is_none()
    }

    pub fn domain(&self) -> *mut fid_domain {
        self.fid.as_ptr()
    }

    pub fn fabric(&self) -> *mut fid_fabric {
        self.fabric.fid.as_ptr()
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        let _control = self.fabric.control.lock();
        // SAFETY: each of its objects held it, so none is left.
        unsafe { self.fid.close(self.api) };
    }
}

struct Domain(Arc<Scope>);

impl Drop for Domain {
    fn drop(&mut self) {
        deferred::abandon_all(&self.0);
    }
}

// SAFETY: each call opens a new object of the library's.
unsafe impl provider::Domain for Domain {
    fn open_address_vector(&self, attr: &AvAttr) -> Result<Arc<dyn provider::AddressVector>> {
        Ok(Arc::new(AddressVector::open(&self.0, attr)?))
    }

    fn open_completion_queue(&self, attr: &CqAttr) -> Result<Arc<dyn provider::CompletionQueue>> {
        Ok(Arc::new(Queue::open(&self.0, attr)?))
    }

    fn open_counter(&self, attr: &CounterAttr) -> Result<Arc<dyn provider::Counter>> {
        Ok(Arc::new(Counter::open(&self.0, attr)?))
    }

    fn open_endpoint(&self, info: &Info) -> Result<Box<dyn provider::Endpoint>> {
        Ok(Box::new(Endpoint::open(&self.0, info, null_mut())?))
    }

    fn open_endpoint_from(&self, info: &Info, origin: Origin<'_>) -> Result<Box<dyn provider::Endpoint>> {
        Ok(Box::new(connection::with_handle(origin, &self.0.fabric, |handle| Endpoint::open(&self.0, info, handle))?))
    }

    fn open_scalable_endpoint(&self, info: &Info) -> Result<Box<dyn provider::Endpoint>> {
        Ok(Box::new(Endpoint::open_scalable(&self.0, info)?))
    }

    fn open_shared_context(&self, direction: Direction, info: &Info) -> Result<Box<dyn provider::Endpoint>> {
        Ok(Box::new(Endpoint::open_shared(&self.0, direction, info)?))
    }

    fn defer_change(&self, counter: Arc<dyn provider::Counter>, change: CounterChange, trigger: Trigger) -> Result<()> {
        deferred::queue_change(&self.0, counter, change, trigger)
    }

    fn cancel_work(&self, id: Context) -> Result<()> {
        deferred::cancel(&self.0, id)
    }

    fn flush_work(&self, counter: Option<Arc<dyn provider::Counter>>) -> Result<()> {
        deferred::flush(&self.0, counter.as_deref())
    }

    unsafe fn register(&self, attr: &RegionAttr<'_>) -> Result<Box<dyn provider::Region>> {
        // SAFETY: the caller's promise is the one that is needed.
        Ok(Box::new(unsafe { Region::open(&self.0, attr) }?))
    }

    fn atomic_limit(&self, class: AtomicClass, datatype: Datatype, op: AtomicOp) -> Result<usize> {
        let flags = match class {
            AtomicClass::Update => AtomicFlags::empty(),
            AtomicClass::Fetch => AtomicFlags::FETCH_ATOMIC,
            AtomicClass::Compare => AtomicFlags::COMPARE_ATOMIC,
        };
        let (domain, mut attr) = (self.0.domain(), fi_atomic_attr::default());
        // SAFETY: the domain is open, and `attr` outlives the call.
        let query = || unsafe { call!((*domain).ops, query_atomic(domain, datatype.0, op.0, &mut attr, flags.bits())) };
        self.0.api.check("fi_query_atomic", self.0.serially(query))?;
        Ok(attr.count)
    }
}
