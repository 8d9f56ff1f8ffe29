//! A device's asynchronous events, which whichever endpoint comes first reads for all.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fabric_core::sync::Deadline;
use fabric_core::{Fault, Result};
use fabric_engine::Watcher;
use hashbrown::HashSet;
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

/// The queue pairs that have failed, and take no more from their shared receive queue.
#[derive(Default)]
pub(super) struct Drained {
    numbers: Mutex<HashSet<u32>>,
    /// Whether the last wait for that was in vain. qedr never tells, and bnxt_re does not always.
    is_untold: AtomicBool,
}

/// How long a device is given to tell, and how long one that did not the last time.
const DRAIN_PATIENCE: [Duration; 2] = [Duration::from_millis(20), Duration::from_micros(200)];
/// A thread that loses its processor may find either over before it has looked.
const DRAIN_LOOKS: u32 = 8;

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
    /// A pair that was destroyed before the device has let go of it could take a shared receive buffer along.
    pub fn await_last_receive(&self, number: u32) {
        let Drained { numbers, is_untold } = &self.drained;
        let deadline = Deadline::after(Some(DRAIN_PATIENCE[usize::from(is_untold.load(Relaxed))]));
        for look in 0.. {
            self.distribute(&mut lock(&self.subscribers));
            let is_told = lock(numbers).remove(&number);
            if is_told || look >= DRAIN_LOOKS && deadline.has_passed() {
                return is_untold.store(!is_told, Relaxed);
            }
            std::thread::yield_now();
        }
    }

    /// What was told of an earlier pair with this number no longer holds.
    pub(super) fn forget_pair(&self, number: u32) {
        lock(&self.drained.numbers).remove(&number);
    }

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
                IBV_EVENT_QP_LAST_WQE_REACHED => {
                    lock(&self.drained.numbers).insert((*element.qp).qp_num);
                    None
                }
                _ => None,
            };
            (self.table().ibv_ack_async_event)(event.as_mut_ptr());
            Some(notice)
        }
    }
}
