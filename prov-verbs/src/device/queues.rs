//! Completion queues, their channel, and receive queues.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use fabric_core::{ErrorKind, Fault, Result};

use super::{Adapter, Owned, Slots, creation_fault, make_nonblocking, succeeded};
use crate::sys::*;

/// The most completions in one poll, and the most receives in one post.
const BATCH: usize = 16;

pub(super) fn data_path<F>(function: Option<F>, adapter: &Adapter) -> Result<F> {
    let fault = || Fault::new(ErrorKind::Unsupported, format!("the driver of {} lacks a verb", adapter.context.name));
    Ok(function.ok_or_else(fault)?)
}

/// A descriptor that an armed completion queue makes readable.
pub(crate) struct Channel {
    raw: Owned<ibv_comp_channel>,
    adapter: Arc<Adapter>,
}

impl Channel {
    pub fn new(adapter: &Arc<Adapter>) -> Result<Arc<Self>> {
        let (table, context) = (adapter.table(), &adapter.context);
        // SAFETY: the channel keeps the context open.
        let raw = unsafe {
            Owned::new(|| (table.ibv_create_comp_channel)(context.raw.as_ptr()), table.ibv_destroy_comp_channel)
        };
        let raw = raw.map_err(|error| creation_fault("a completion channel", &context.name, error))?;
        let channel = Self { raw, adapter: adapter.clone() };
        make_nonblocking(channel.as_fd())?;
        Ok(Arc::new(channel))
    }

    /// Takes every event, and tells `raised` the identity of each one's queue, which is no longer armed.
    pub fn clear(&self, mut raised: impl FnMut(usize)) {
        let (table, mut queue, mut context) = (self.adapter.table(), null_mut(), null_mut());
        // SAFETY: the channel is live, and an event's queue is until the event is acknowledged.
        unsafe {
            while (table.ibv_get_cq_event)(self.raw.as_ptr(), &mut queue, &mut context) == 0 {
                (table.ibv_ack_cq_events)(queue, 1);
                raised(queue.addr());
            }
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open while the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).fd) }
    }
}

/// Room for one poll.
pub(crate) struct Completions([MaybeUninit<ibv_wc>; BATCH]);

impl Completions {
    #[inline(always)]
    pub fn new() -> Self {
        Self([MaybeUninit::uninit(); BATCH])
    }
}

pub(crate) struct CompletionQueue {
    pub(super) raw: Owned<ibv_cq>,
    poll: unsafe extern "C" fn(*mut ibv_cq, i32, *mut ibv_wc) -> i32,
    notify: unsafe extern "C" fn(*mut ibv_cq, i32) -> i32,
    _channel: Arc<Channel>,
}

impl CompletionQueue {
    pub fn new(channel: &Arc<Channel>, len: u32) -> Result<Arc<Self>> {
        let (adapter, table) = (&channel.adapter, channel.adapter.table());
        let (context, ops) = (&adapter.context, adapter.context.ops());
        let (poll, notify) = (data_path(ops.poll_cq, adapter)?, data_path(ops.req_notify_cq, adapter)?);
        // SAFETY: the queue keeps its channel, and that the context.
        let raw = unsafe {
            let create =
                || (table.ibv_create_cq)(context.raw.as_ptr(), len as i32, null_mut(), channel.raw.as_ptr(), 0);
            // qedr turns every failure into EINVAL.
            Owned::pinned(create, table.ibv_destroy_cq, &[libc::ENOMEM, libc::EINVAL])
        };
        let raw = raw.map_err(|error| creation_fault(format!("a completion queue of {len}"), &context.name, error))?;
        Ok(Arc::new(Self { raw, poll, notify, _channel: channel.clone() }))
    }

    /// Takes some completions. A queue that has failed gives none; the device reports it as an event.
    #[inline(always)]
    pub fn poll<'a>(&self, room: &'a mut Completions) -> &'a mut [ibv_wc] {
        let first = room.0.as_mut_ptr().cast::<ibv_wc>();
        // SAFETY: the queue is live, and the driver has filled as many entries as it says.
        unsafe {
            let count = (self.poll)(self.raw.as_ptr(), BATCH as i32, first);
            std::slice::from_raw_parts_mut(first, count.max(0) as usize)
        }
    }

    /// Makes the next completion raise an event. Those that are there already raise none.
    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is live.
        succeeded(unsafe { (self.notify)(self.raw.as_ptr(), 0) })
    }

    /// As [`arm`](Self::arm), for a failure or a message whose sender has asked for an event.
    pub fn arm_for_solicited(&self) -> io::Result<()> {
        // SAFETY: the queue is live.
        succeeded(unsafe { (self.notify)(self.raw.as_ptr(), 1) })
    }

    /// What the device's events call it.
    pub fn identity(&self) -> usize {
        self.raw.as_ptr().addr()
    }
}

pub(crate) struct SharedQueue {
    pub(super) raw: Owned<ibv_srq>,
    post: unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32,
    _adapter: Arc<Adapter>,
}

impl SharedQueue {
    pub fn new(adapter: &Arc<Adapter>, len: u32) -> Result<Arc<Self>> {
        let (table, post) = (adapter.table(), data_path(adapter.context.ops().post_srq_recv, adapter)?);
        let attr = ibv_srq_attr { max_wr: len, max_sge: 1, srq_limit: 0 };
        let mut attr = ibv_srq_init_attr { srq_context: null_mut(), attr };
        // SAFETY: the queue keeps the protection domain.
        let raw = unsafe {
            Owned::pinned(
                || (table.ibv_create_srq)(adapter.pd.as_ptr(), &mut attr),
                table.ibv_destroy_srq,
                &[libc::ENOMEM],
            )
        };
        let explain = |error| creation_fault(format!("a shared receive queue of {len}"), &adapter.context.name, error);
        Ok(Arc::new(Self { raw: raw.map_err(explain)?, post, _adapter: adapter.clone() }))
    }

    /// # Safety
    ///
    /// `first` starts a chain whose buffers are the device's until they complete.
    pub unsafe fn post(&self, first: *mut ibv_recv_wr) -> io::Result<()> {
        // SAFETY: the queue is live, and the caller vouches for the chain.
        succeeded(unsafe { (self.post)(self.raw.as_ptr(), first, &mut null_mut()) })
    }

    /// What the device's events call it.
    pub fn identity(&self) -> usize {
        self.raw.as_ptr().addr()
    }
}

/// Receive buffers, which go back to the device a batch at a time. A request's number is its slot.
pub(crate) struct ReceiveRing {
    /// The upper half of a slot's number says which.
    chunks: Vec<Slots>,
    idle: Vec<u32>,
    pub count: u32,
    pub batch: usize,
}

impl ReceiveRing {
    /// The most slots in one chunk.
    pub const MAX_CHUNK: u32 = 1 << 16;

    pub fn new(slots: Slots) -> Self {
        let batch = (slots.count as usize / 4).clamp(1, BATCH);
        let mut ring = Self { chunks: Vec::new(), idle: Vec::new(), count: 0, batch };
        ring.add(slots);
        ring
    }

    pub fn add(&mut self, slots: Slots) {
        let first = self.chunks.len() as u32 * Self::MAX_CHUNK;
        self.idle.extend(first..first + slots.count);
        self.count += slots.count;
        self.chunks.push(slots);
    }

    /// The first `len` bytes of a slot.
    ///
    /// # Safety
    ///
    /// The device does not write the slot while they are used.
    #[inline(always)]
    pub unsafe fn bytes(&self, slot: u32, len: usize) -> &[u8] {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.chunks[(slot / Self::MAX_CHUNK) as usize].bytes(slot % Self::MAX_CHUNK, len) }
    }

    #[inline(always)]
    pub fn give_back(&mut self, slot: u32) {
        self.idle.push(slot);
    }

    /// Takes every buffer back from a queue that has been reset, but one that is `kept`.
    pub fn recall(&mut self, kept: Option<u32>) {
        let slots = self
            .chunks
            .iter()
            .zip(0..)
            .flat_map(|(chunk, index)| (0..chunk.count).map(move |slot| index * Self::MAX_CHUNK + slot));
        self.idle = slots.filter(|&slot| Some(slot) != kept).collect();
    }

    /// Takes idle buffers out for a queue of their own, if there are enough.
    pub fn take(&mut self, count: usize) -> Option<Vec<u32>> {
        Some(self.idle.split_off(self.idle.len().checked_sub(count)?))
    }

    /// Has `post` give the device the idle buffers, in whole batches.
    #[inline(always)]
    pub fn refill(&mut self, mut post: impl FnMut(*mut ibv_recv_wr) -> io::Result<()>) -> io::Result<()> {
        while let Some(rest) = self.idle.len().checked_sub(self.batch) {
            let posted = self.post(&self.idle[rest..], &mut post);
            self.idle.truncate(rest);
            posted?;
        }
        Ok(())
    }

    /// Has `post` give the device these buffers.
    #[inline(never)]
    pub fn post(&self, slots: &[u32], post: &mut impl FnMut(*mut ibv_recv_wr) -> io::Result<()>) -> io::Result<()> {
        slots.chunks(BATCH).try_for_each(|slots| {
            let (mut entries, mut requests) = ([MaybeUninit::uninit(); BATCH], [MaybeUninit::uninit(); BATCH]);
            let mut next = null_mut();
            for (&slot, (entry, request)) in slots.iter().zip(entries.iter_mut().zip(&mut requests)) {
                let chunk = &self.chunks[(slot / Self::MAX_CHUNK) as usize];
                let sg_list = entry.write(chunk.entry(slot % Self::MAX_CHUNK, chunk.slot_len));
                next = request.write(ibv_recv_wr { wr_id: slot.into(), next, sg_list, num_sge: 1 });
            }
            post(next)
        })
    }
}
