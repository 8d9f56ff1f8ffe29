//! A device with the process's protection domain on it, and its asynchronous events.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use fabric_core::{ErrorKind, Fault, Result};

use super::{Context, Owned, creation_fault, make_nonblocking};
use crate::attention::{Attention, Notice};
use crate::lock;
use crate::sys::*;
use crate::watcher::{Listener, Watch};

/// The fields end in this order.
pub(crate) struct Adapter {
    watch: OnceLock<Watch>,
    endpoints: Mutex<Vec<Weak<Attention>>>,
    pub(super) pd: Owned<ibv_pd>,
    pub context: Context,
}

impl Adapter {
    pub fn open(table: &'static VerbsTable, name: &str) -> Result<Arc<Self>> {
        let gone = || Fault::new(ErrorKind::NoDevice, format!("{name} has gone"));
        let context = Context::open_each(table, |found| found == name)?.pop().ok_or_else(gone)??;
        // SAFETY: the context is open, and outlives the protection domain.
        let pd = unsafe { Owned::new((table.ibv_alloc_pd)(context.raw.as_ptr()), table.ibv_dealloc_pd) };
        let pd = pd.map_err(|error| creation_fault("a protection domain", name, error))?;
        let adapter = Arc::new(Self { watch: OnceLock::new(), endpoints: Mutex::default(), pd, context });
        // SAFETY: the descriptor is the context's, which outlives the watch.
        let watch = unsafe {
            let events = BorrowedFd::borrow_raw((*adapter.context.raw.as_ptr()).async_fd);
            make_nonblocking(events)?;
            Watch::new(events, Arc::<Self>::downgrade(&adapter))
        }?;
        adapter.watch.get_or_init(|| watch);
        Ok(adapter)
    }

    pub fn table(&self) -> &'static VerbsTable {
        self.context.table
    }

    /// Passes the device's events to an endpoint, for as long as that lives.
    pub fn subscribe(&self, attention: &Arc<Attention>) {
        let mut endpoints = lock(&self.endpoints);
        endpoints.retain(|endpoint| endpoint.strong_count() > 0);
        endpoints.push(Arc::downgrade(attention));
    }

    /// `None` if there is no event, and `Some(None)` for one of no interest.
    fn next_event(&self) -> Option<Option<Notice>> {
        let mut event = MaybeUninit::<ibv_async_event>::zeroed();
        // SAFETY: the context is open. An event's object cannot be destroyed until it is acknowledged.
        unsafe {
            if (self.table().ibv_get_async_event)(self.context.raw.as_ptr(), event.as_mut_ptr()) != 0 {
                return None;
            }
            let ibv_async_event { element, event_type } = event.assume_init();
            let pair = |name| Some(Notice::PairBroken((*element.qp).qp_num, name));
            let notice = match event_type {
                IBV_EVENT_PORT_ERR => Some(Notice::PortDown(element.port_num as u8)),
                IBV_EVENT_PORT_ACTIVE | IBV_EVENT_LID_CHANGE | IBV_EVENT_PKEY_CHANGE | IBV_EVENT_GID_CHANGE => {
                    Some(Notice::PortChanged(element.port_num as u8))
                }
                IBV_EVENT_DEVICE_FATAL => Some(Notice::Fatal("IBV_EVENT_DEVICE_FATAL")),
                IBV_EVENT_CQ_ERR => Some(Notice::QueueBroken(element.qp.addr(), "IBV_EVENT_CQ_ERR")),
                IBV_EVENT_SRQ_ERR => Some(Notice::QueueBroken(element.qp.addr(), "IBV_EVENT_SRQ_ERR")),
                IBV_EVENT_QP_FATAL => pair("IBV_EVENT_QP_FATAL"),
                IBV_EVENT_QP_REQ_ERR => pair("IBV_EVENT_QP_REQ_ERR"),
                IBV_EVENT_QP_ACCESS_ERR => pair("IBV_EVENT_QP_ACCESS_ERR"),
                _ => None,
            };
            (self.table().ibv_ack_async_event)(event.as_mut_ptr());
            Some(notice)
        }
    }
}

impl Listener for Adapter {
    fn wake(&self) {
        for notice in std::iter::from_fn(|| self.next_event()).flatten() {
            lock(&self.endpoints).iter().filter_map(Weak::upgrade).for_each(|endpoint| endpoint.notify(notice));
        }
    }
}
