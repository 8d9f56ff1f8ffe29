//! The fabric and the domain.

use std::any::Any;
use std::sync::{Arc, Weak};

use fabric_core::provider::{Origin, Trigger};
use fabric_core::sync::rank::{self, Mutex};
use fabric_core::{
    Address, AtomicClass, AtomicOp, AvAttr, Context, CounterAttr, CounterChange, CqAttr, Datatype, Direction,
    EndpointType, ErrorKind, Fault, Info, MrMode, RegionAttr, Result, provider, suspension,
};

use super::address_vector::AddressVector;
use super::counter::Counter;
use super::device::Device;
use super::endpoint::Endpoint;

use super::listener::{Listener, Request};
use super::local_endpoint::LocalEndpoint;
use super::queue::Queue;
use super::region::{Region, RegionTable};
use super::roster::Roster;
use super::scalable::Scalable;
use super::shared::SharedContext;
use super::triggers::{Action, Pending, Triggers};
use crate::Network;
use crate::atomic::Arithmetic;
use crate::key::Policy;
use crate::peer::Canonical;
use crate::protocol::{ContextId, EndpointContext, Engine, Medium};

/// A fabric whose every object is the engine's. `open_network` is called for each domain and each listener.
pub fn fabric<N: Network>(
    open_network: impl Fn(&Info) -> Result<N> + Send + Sync + 'static,
) -> Box<dyn provider::Fabric> {
    Box::new(Fabric(open_network))
}

struct Fabric<F>(F);

impl<N: Network, F: Fn(&Info) -> Result<N> + Send + Sync> provider::Fabric for Fabric<F> {
    fn open_domain(&self, info: &Info) -> Result<Box<dyn provider::Domain>> {
        let network = Device::open(|| (self.0)(info))?;
        let canonical = canonical(network.clone());
        let common = Arc::new(Common { regions: Arc::default(), roster: Arc::default(), canonical });
        let name = format!("{} {}", info.addr_format, info.domain.name.as_deref().unwrap_or_default());
        Ok(Box::new(Domain {
            network,
            mr_mode: info.domain.mr_mode.expanded(),
            common,
            name,
            auth_key: info.domain.auth_key.clone(),
            dialling: Mutex::default(),
        }))
    }

    fn open_listener(&self, info: &Info) -> Result<Box<dyn provider::Listener>> {
        let network = Device::open(|| (self.0)(info))?;
        Ok(Box::new(Listener(open_local(network, info, Arc::default())?)))
    }
}

fn open_local<N: Network>(
    network: Arc<Device<N>>,
    info: &Info,
    regions: Arc<RegionTable>,
) -> Result<Arc<LocalEndpoint>> {
    let checks = (Policy::of(info)?, canonical(network.clone()));
    LocalEndpoint::open(info, checks, regions, move |info, timer| network.open(info, timer).map(Medium::Routes))
}

fn canonical<N: Network>(network: Arc<Device<N>>) -> Canonical {
    Arc::new(move |address| network.canonical(address))
}

struct Domain<N> {
    network: Arc<Device<N>>,
    mr_mode: MrMode,
    common: Arc<Common>,
    /// Processes share an address vector within domains of one name.
    name: String,
    /// For the endpoints that have none of their own.
    auth_key: Vec<u8>,
    /// What the connected endpoints that call share: one for each policy.
    dialling: Mutex<rank::Dialling, Vec<Weak<LocalEndpoint>>>,
}

/// The part of a domain that its objects keep.
pub(super) struct Common {
    pub(super) regions: Arc<RegionTable>,
    pub(super) roster: Arc<Roster>,
    canonical: Canonical,
}

impl Common {
    /// The one spelling of a peer's address that the application has given, with its secret.
    pub(super) fn peer_address(&self, address: &Address) -> Result<Address> {
        let secret = address.secret().or_else(|| Address::parse_without_lookup(address.as_text()?).ok()?.secret());
        Ok((self.canonical)(address)?.with_secret(secret))
    }

    /// A context of this domain, for `local`.
    pub(super) fn ctx(&self, local: &LocalEndpoint, info: &Info) -> EndpointContext {
        EndpointContext::new(info, self.regions.clone().source(Arc::downgrade(&local.worker)))
    }
}

impl<N: Network> Domain<N> {
    fn with_own_key(&self, info: &Info) -> Info {
        let mut info = info.clone();
        if !self.auth_key.is_empty() {
            info.domain.auth_key.clone_from(&self.auth_key);
        }
        info
    }

    fn open_local(&self, info: &Info) -> Result<Arc<LocalEndpoint>> {
        open_local(self.network.clone(), &self.with_own_key(info), self.common.regions.clone())
    }

    /// A local endpoint that takes no calls.
    fn open_dialling_local(&self, info: &Info) -> Result<Arc<LocalEndpoint>> {
        let local = self.open_local(info)?;
        local.worker.manage(Engine::stop_listening).map(|()| local)
    }

    /// A connected endpoint that is going to call. It costs one connection, and a poll of its queue nothing.
    fn open_client(&self, info: &Info) -> Result<Endpoint> {
        let (policy, mut locals) = (Policy::of(&self.with_own_key(info))?, self.dialling.lock());
        locals.retain(|local| local.strong_count() > 0);
        let shared =
            match locals.iter().filter_map(Weak::upgrade).find(|local| local.policy == policy && !local.is_inherited())
            {
                Some(local) => local,
                None => self
                    .open_dialling_local(&Info { source: None, ..info.clone() })
                    .inspect(|local| locals.push(Arc::downgrade(local)))?,
            };
        drop(locals);
        match shared.worker.manage(|engine| engine.reserve(info.source.as_ref()))?? {
            Some(name) => Ok(self.settle_at(shared, info)?.0.named(name).movable(info)),
            None => Ok(self.settle_at(self.open_dialling_local(info)?, info)?.0),
        }
    }

    /// A local endpoint on the network's own datagrams, if it has any.
    fn open_datagram_local(&self, info: &Info) -> Result<Option<Arc<LocalEndpoint>>> {
        let Some(first) = self.network.open_datagram(info)? else { return Ok(None) };
        let policy = Policy::for_datagrams(&self.with_own_key(info), first.name())?;
        let (network, first) = (self.network.clone(), rustix_futex_sync::Mutex::new(Some(first)));
        let open = move |info: &Info, _| {
            let socket = first.lock().take().map_or_else(|| network.open_datagram(info), |first| Ok(Some(first)))?;
            Ok(Medium::Datagrams(socket.ok_or_else(|| provider::lacks("datagrams at this address"))?))
        };
        LocalEndpoint::open(info, (policy, canonical(self.network.clone())), self.common.regions.clone(), open)
            .map(Some)
    }

    /// An endpoint on a new context of `local`.
    fn settle_at(&self, local: Arc<LocalEndpoint>, info: &Info) -> Result<(Endpoint, ContextId)> {
        let keyed = self.with_own_key(info);
        if Policy::has_own_key(&keyed) && Policy::of(&keyed)?.key != local.policy.key {
            let fault = Fault::new(
                ErrorKind::Invalid,
                "auth_key is not that of the passive endpoint, which admits the callers",
            );
            return Err(fault.remedy("open the passive endpoint with the same auth_key").into());
        }
        if info.protection.encrypts && !local.policy.protection.encrypts {
            let fault =
                Fault::new(ErrorKind::Invalid, "the passive endpoint, which admits the callers, does not encrypt");
            return Err(fault.remedy("open the passive endpoint with the same hints").into());
        }
        let ctx = local.worker.manage(|engine| engine.add_context(self.common.ctx(&local, info)))?;
        Ok((Endpoint::new(local, ctx, self.common.clone(), None), ctx))
    }

    fn withdraw_work(&self, among: &[Arc<Triggers>], mut unwanted: impl FnMut(Context) -> bool) -> usize {
        let mut is_unwanted = |pending: &Pending| pending.id.is_some_and(&mut unwanted);
        among.iter().map(|triggers| triggers.withdraw(&mut is_unwanted).len()).sum()
    }
}

// SAFETY: each call makes a new object.
unsafe impl<N: Network> provider::Domain for Domain<N> {
    fn open_address_vector(&self, attr: &AvAttr) -> Result<Arc<dyn provider::AddressVector>> {
        Ok(Arc::new(AddressVector::open(self.common.clone(), &self.name, self.network.address_len(), attr)?))
    }

    fn open_completion_queue(&self, attr: &CqAttr) -> Result<Arc<dyn provider::CompletionQueue>> {
        Ok(Arc::new(Queue::new(attr)?))
    }

    fn open_counter(&self, attr: &CounterAttr) -> Result<Arc<dyn provider::Counter>> {
        Ok(Counter::new(attr)?)
    }

    fn open_endpoint(&self, info: &Info) -> Result<Box<dyn provider::Endpoint>> {
        let _admission = suspension::admit()?;
        if info.endpoint.kind == EndpointType::DGRAM
            && let Some(local) = self.open_datagram_local(info)?
        {
            return Ok(Box::new(Endpoint::new(local, ContextId::HOME, self.common.clone(), None)));
        }
        Ok(Box::new(match info.endpoint.kind {
            EndpointType::MSG => self.open_client(info).inspect(|client| client.pin(info.source.as_ref()))?,
            _ => Endpoint::new(self.open_local(info)?, ContextId::HOME, self.common.clone(), None),
        }))
    }

    fn open_endpoint_from(&self, info: &Info, origin: Origin<'_>) -> Result<Box<dyn provider::Endpoint>> {
        let foreign = || Fault::new(ErrorKind::WrongDomain, "the handle is another provider's");
        Ok(Box::new(match origin {
            Origin::Listener(listener) => {
                let Listener(local) = (listener as &dyn Any).downcast_ref().ok_or_else(foreign)?;
                let (endpoint, _) = self.settle_at(local.clone(), info)?;
                endpoint.pin(Some(&local.address()?));
                endpoint
            }
            Origin::Request(request) => {
                let Request { local, caller } = (request as &dyn Any).downcast_ref().ok_or_else(foreign)?;
                let closed = || Fault::new(ErrorKind::ConnectionAborted, "the request's passive endpoint has closed");
                let local = local.upgrade().ok_or_else(closed)?;
                let (endpoint, ctx) = self.settle_at(local.clone(), info)?;
                local.worker.manage(|engine| engine.take_call(ctx, caller))??;
                endpoint.movable(info)
            }
        }))
    }

    fn open_scalable_endpoint(&self, info: &Info) -> Result<Box<dyn provider::Endpoint>> {
        if info.endpoint.kind != EndpointType::RDM {
            let fault =
                Fault::value(ErrorKind::NotImplemented, "ep_attr.type", info.endpoint.kind, "cannot be scalable");
            return Err(fault.accepted(EndpointType::RDM).into());
        }
        Ok(Box::new(Scalable::new(self.open_local(info)?, self.common.clone(), info)?))
    }

    fn open_shared_context(&self, _direction: Direction, info: &Info) -> Result<Box<dyn provider::Endpoint>> {
        Ok(Box::new(SharedContext::new(info)))
    }

    fn defer_change(&self, counter: Arc<dyn provider::Counter>, change: CounterChange, trigger: Trigger) -> Result<()> {
        let (counter, triggering) = (ours::<Counter>(counter)?, ours::<Counter>(trigger.counter)?);
        self.common.roster.add_counter(&counter)?;
        self.common.roster.add_triggering(&triggering);
        let action = Action::Change(Arc::downgrade(&counter), change);
        triggering.enqueue(trigger.threshold, Pending { id: trigger.work.map(|work| work.id), action })
    }

    fn cancel_work(&self, id: Context) -> Result<()> {
        let fault = || Fault::value(ErrorKind::NotFound, "work", format!("{:#x}", id.0), "is not waiting");
        if self.withdraw_work(&self.common.roster.triggering(), |of| of == id) > 0 {
            Ok(())
        } else {
            Err(fault().into())
        }
    }

    fn flush_work(&self, counter: Option<Arc<dyn provider::Counter>>) -> Result<()> {
        let counter = counter.map(|counter| ours::<Counter>(counter)).transpose()?;
        let among = counter.map_or_else(|| self.common.roster.triggering(), |counter| vec![counter.triggers.clone()]);
        self.withdraw_work(&among, |_| true);
        Ok(())
    }

    unsafe fn register(&self, attr: &RegionAttr<'_>) -> Result<Box<dyn provider::Region>> {
        let admission = N::PINS.then(suspension::admit).transpose()?;
        // SAFETY: the caller's promise is the one that is needed, and the region drops the result.
        let device = unsafe { self.network.register(attr) }?;
        let region = Region::new(&self.common.regions, &self.common.roster, self.mr_mode, attr, device)?;
        if let Some(admission) = admission {
            self.network.note_pinned(&admission, &region.entry);
        }
        Ok(Box::new(region))
    }

    fn can_be_suspended(&self) -> bool {
        true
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
