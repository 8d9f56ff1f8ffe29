//! Opening endpoints and contexts, and binding them.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use fabric_abi::{FI_ENABLE, fi_info, fid, fid_ep};
use fabric_core::provider::{Bindings, QueueBinding};
use fabric_core::{BindFlags, Direction, ErrorKind, Info, Mode, MrMode, Result, Role};
use rustix_futex_sync::Mutex;

use super::{Endpoint, Route};
use crate::address_vector::AddressVector;
use crate::counter::Counter;
use crate::domain::Scope;
use crate::loans::Borrower;
use crate::modes;
use crate::object::{Object, downcast};
use crate::queue::Queue;

/// An endpoint that remembers what is bound to it: a repeated enable must not bind that again.
pub struct Bindable {
    object: ManuallyDrop<Object<fid_ep>>,
    bound: Mutex<Vec<(usize, BindFlags)>>,
    /// By address, which is the order in which they are locked.
    queues: Mutex<BTreeMap<usize, Arc<Queue>>>,
}

impl Drop for Bindable {
    fn drop(&mut self) {
        let mut counts = Vec::from_iter(self.queues.get_mut().values().map(|queue| queue.endpoints.write()));
        counts.iter_mut().for_each(|count| **count -= 1);
        // SAFETY: this is its last use.
        unsafe { ManuallyDrop::drop(&mut self.object) };
    }
}

impl std::ops::Deref for Bindable {
    type Target = Object<fid_ep>;

    fn deref(&self) -> &Object<fid_ep> {
        &self.object
    }
}

impl Bindable {
    fn bind_once(&self, other: *mut fid, flags: BindFlags) -> Result<()> {
        let (mut bound, binding) = (self.bound.lock(), (other.addr(), flags));
        if !bound.contains(&binding) {
            // SAFETY: the core binds objects of one domain, and keeps them for as long as the endpoint.
            unsafe { self.object.bind("fi_ep_bind", other, flags.bits()) }?;
            bound.push(binding);
        }
        Ok(())
    }
}

impl Endpoint {
    /// `handle` is null, or what the endpoint is opened from.
    pub fn open(scope: &Arc<Scope>, info: &Info, handle: *mut fid) -> Result<Self> {
        let domain = scope.domain();
        // SAFETY: the domain and the handle are open, and the endpoint keeps the entry.
        Self::new(scope, info, Role::Plain, "fi_endpoint", |entry, out| unsafe {
            (*entry).handle = handle;
            call!((*domain).ops, endpoint(domain, entry, out, null_mut()))
        })
    }

    pub fn open_scalable(scope: &Arc<Scope>, info: &Info) -> Result<Self> {
        let domain = scope.domain();
        // SAFETY: the domain is open, and the endpoint keeps the entry.
        Self::new(scope, info, Role::Scalable, "fi_scalable_ep", |entry, out| unsafe {
            call!((*domain).ops, scalable_ep(domain, entry, out, null_mut()))
        })
    }

    pub fn open_shared(scope: &Arc<Scope>, direction: Direction, info: &Info) -> Result<Self> {
        let domain = scope.domain();
        if direction == Direction::Transmit {
            // SAFETY: the domain is open, and the context keeps the entry. Its role keeps calls to its `fid`.
            return Self::new(scope, info, Role::SharedTransmit, "fi_stx_context", |entry, out| unsafe {
                call!((*domain).ops, stx_ctx(domain, (*entry).tx_attr, out.cast(), null_mut()))
            });
        }
        // SAFETY: the domain is open, and the context keeps the entry.
        let context = Self::new(scope, info, Role::SharedReceive, "fi_srx_context", |entry, out| unsafe {
            call!((*domain).ops, srx_ctx(domain, (*entry).rx_attr, out, null_mut()))
        })?;
        context.routes.get_or_init(|| [None, Some(Route { queue: None, selective: true })]);
        Ok(context)
    }

    pub(super) fn open_own_context(&self, direction: Direction, index: usize, info: &Info) -> Result<Self> {
        let (scalable, index) =
            (self.object.as_fid().cast::<fid_ep>(), c_int::try_from(index).map_err(|_| ErrorKind::Invalid)?);
        let (role, call) = match direction {
            Direction::Transmit => (Role::Transmit, "fi_tx_context"),
            Direction::Receive => (Role::Receive, "fi_rx_context"),
        };
        // SAFETY: the endpoint is open, and the context keeps both it and the entry.
        let mut context = Self::new(&self.object.scope, info, role, call, |entry, out| unsafe {
            match direction {
                Direction::Transmit => {
                    call!((*scalable).ops, tx_ctx(scalable, index, (*entry).tx_attr, out, null_mut()))
                }
                Direction::Receive => {
                    call!((*scalable).ops, rx_ctx(scalable, index, (*entry).rx_attr, out, null_mut()))
                }
            }
        })?;
        context.parent = Some(self.object.clone());
        Ok(context)
    }

    fn new(
        scope: &Arc<Scope>,
        info: &Info,
        role: Role,
        call: &'static str,
        open: impl FnOnce(*mut fi_info, *mut *mut fid_ep) -> isize,
    ) -> Result<Self> {
        let info = scope.api.restore(info);
        let c_info = scope.api.to_c(&info)?;
        let object = Object::open(scope, call, |out| open(c_info.first, out))?.touching_memory();
        Ok(Self {
            object: Arc::new(Bindable {
                object: ManuallyDrop::new(object),
                bound: Mutex::default(),
                queues: Mutex::default(),
            }),
            role,
            parent: None,
            format: info.addr_format,
            duties: (modes::in_force(&info) | modes::in_force(&scope.info)) & modes::SUPPLIED,
            needs_descriptors: info.domain.mr_mode.contains(MrMode::LOCAL) || info.mode.contains(Mode::LOCAL_MR),
            borrower: Borrower::new(info.tx.size.saturating_add(info.rx.size)),
            events: OnceLock::new(),
            triggering: Mutex::default(),
            routes: OnceLock::new(),
            _opened_with: c_info,
        })
    }

    pub(super) fn bind_and_enable(&self, bindings: &Bindings) -> Result<()> {
        let (object, none) = (&self.object, BindFlags::empty());
        for context in [&bindings.shared_transmit, &bindings.shared_receive].into_iter().flatten() {
            object.bind_once(downcast::<Self>(context.object())?.object.as_fid(), none)?;
        }
        if let Some(vector) = &bindings.address_vector {
            self.parent.as_ref().unwrap_or(object).bind_once(downcast::<AddressVector>(&**vector)?.0.as_fid(), none)?;
        }
        if let Some(reporter) = &bindings.events {
            let opened = object.scope.events()?;
            let events = self.events.get_or_init(|| opened);
            events.set_audience(object.as_fid(), Some((reporter.clone(), None)));
            object.bind_once(events.as_fid(), none)?;
        }
        let routes = [
            self.bind_queue(bindings.transmit.as_ref(), BindFlags::TRANSMIT)?,
            self.bind_queue(bindings.receive.as_ref(), BindFlags::RECV)?,
        ];
        for (counter, flags) in &bindings.counters {
            object.bind_once(downcast::<Counter>(&**counter)?.object.as_fid(), *flags)?;
        }
        // SAFETY: this command takes no argument.
        unsafe { object.control("fi_enable", FI_ENABLE, null_mut::<()>()) }?;
        self.routes.get_or_init(|| routes);
        Ok(())
    }

    fn bind_queue(&self, binding: Option<&QueueBinding>, mut flags: BindFlags) -> Result<Option<Route>> {
        let Some(QueueBinding { queue, selective, .. }) = binding.cloned() else { return Ok(None) };
        flags.set(BindFlags::SELECTIVE_COMPLETION, selective);
        self.object.bind_once(downcast::<Queue>(&*queue)?.object.as_fid(), flags)?;
        let queue = Arc::downcast::<Queue>(queue).ok();
        if let Some(queue) = &queue
            && self.object.queues.lock().insert(Arc::as_ptr(queue).addr(), queue.clone()).is_none()
        {
            *queue.endpoints.write() += 1;
        }
        Ok(Some(Route { queue, selective }))
    }
}
