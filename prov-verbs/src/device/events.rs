//! A device's asynchronous events, which whichever endpoint comes first reads for all.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use fabric_core::{Fault, Result};
use fabric_engine::Watcher;
use slab::Slab;

use super::Adapter;
use crate::lock;
use crate::sys::*;

/// What a device has reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    PortDown(u8),
    /// The port is up again, or has another LID or other tables.
    PortChanged(u8),
    /// The event's name.
    Fatal(&'static str),
    /// A completion queue or shared receive queue, by its address, with the event's name.
    QueueBroken(usize, &'static str),
    /// A queue pair, by its number, with the event's name.
    PairBroken(u32, &'static str),
}

/// What each endpoint of a device has yet to take, and how to wake it.
pub(super) type Subscribers = Mutex<Slab<(Vec<Notice>, Watcher)>>;

/// Gives an endpoint the events that its device has from now on.
pub(crate) struct Subscription {
    /// A duplicate, because the progress thread can watch each descriptor for only one endpoint.
    descriptor: OwnedFd,
    key: usize,
    adapter: Arc<Adapter>,
}

impl Subscription {
    pub fn new(adapter: &Arc<Adapter>, watcher: Watcher) -> Result<Self> {
        let descriptor = adapter.events().try_clone_to_owned();
        let descriptor = descriptor.map_err(|error| Fault::system("cannot watch for the device's events", error))?;
        let mut subscribers = lock(&adapter.subscribers);
        adapter.distribute(&mut subscribers);
        watcher.watch_input(descriptor.as_fd());
        Ok(Self { descriptor, key: subscribers.insert((Vec::new(), watcher)), adapter: adapter.clone() })
    }

    pub fn take(&self) -> Vec<Notice> {
        let mut subscribers = lock(&self.adapter.subscribers);
        self.adapter.distribute(&mut subscribers);
        std::mem::take(&mut subscribers[self.key].0)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let (_, watcher) = lock(&self.adapter.subscribers).remove(self.key);
        watcher.forget(self.descriptor.as_fd());
    }
}

impl Adapter {
    fn distribute(&self, subscribers: &mut Slab<(Vec<Notice>, Watcher)>) {
        for notice in std::iter::from_fn(|| self.next_event()).flatten() {
            for (_, (notices, watcher)) in subscribers.iter_mut() {
                notices.push(notice);
                watcher.wake();
            }
        }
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
