//! A send queue's accounts: what is posted, what is signalled, and what each request holds.

use std::collections::VecDeque;
use std::io;

use fabric_engine::carrier::Token;

use super::credit::Credit;
use super::immediate::Receives;
use super::jobs::{Job, Task};
use super::wire::{LaneEnd, SLOT_LEN};
use crate::device::{QueuePair, Slots};
use crate::sys::*;

/// The most requests in one post.
pub(super) const BATCH: usize = 16;

/// The most requests in a row that are not signalled.
const SIGNAL_INTERVAL: u64 = 32;

/// What is kept until a request has completed.
pub(super) enum Held {
    /// Only the completion is awaited.
    Nothing,
    Slot(u32),
    /// The request is the last of a lent frame.
    Loan(Token),
    /// It is an access that needs nothing kept.
    Access(Token),
    /// It is the last of the first of the lane's posted jobs.
    Job,
}

/// A reliable queue pair. Its requests are numbered in order, and a completion covers all before it.
pub(super) struct Lane {
    pub pair: QueuePair,
    pub psn: u32,
    depth: u64,
    signal_interval: u64,
    pub posted: u64,
    pub completed: u64,
    pub signalled: u64,
    /// The last read or atomic, which a later write must not pass.
    pub last_fetch: u64,
    /// Where a read shows that earlier writes have been placed.
    pub flush_target: ibv_rdma_target,
    /// The target has closed a region under an access. That has failed the pair, and none after it took effect.
    pub is_revoked: bool,
    pub receives: Receives,
    slots_held: usize,
    held: VecDeque<(u64, Held)>,
    /// Those that are wholly posted, and those that are not.
    pub posted_jobs: VecDeque<Job>,
    pub jobs: VecDeque<Job>,
}

impl Lane {
    /// `serial` starts its numbers apart from those of any earlier pair with the same number.
    pub fn new(pair: QueuePair, psn: u32, serial: u64) -> Self {
        let first = (serial & 0x7fff) << 48;
        let (held, posted_jobs, jobs) = Default::default();
        // One place is kept for the request that ends the lane.
        let depth = u64::from(pair.shape.cap.max_send_wr) - 1;
        Self {
            pair,
            psn,
            depth,
            signal_interval: SIGNAL_INTERVAL.min(depth / 2),
            posted: first,
            completed: first,
            signalled: first,
            last_fetch: 0,
            flush_target: ibv_rdma_target::default(),
            is_revoked: false,
            receives: Receives::Unwanted,
            slots_held: 0,
            held,
            posted_jobs,
            jobs,
        }
    }

    pub fn end(&self) -> LaneEnd {
        LaneEnd { qp_num: self.pair.number.into(), psn: self.psn.into(), ..LaneEnd::default() }
    }

    #[inline(always)]
    pub fn outstanding(&self) -> u64 {
        self.posted - self.completed
    }

    pub fn slim(&mut self) {
        self.held.shrink_to_fit();
        self.posted_jobs.shrink_to_fit();
        self.jobs.shrink_to_fit();
    }

    pub fn free_windows(&mut self) {
        for job in self.posted_jobs.iter_mut().chain(&mut self.jobs) {
            if let Task::Invalidation(exposed) = &mut job.task {
                exposed.window = None;
            }
        }
    }

    pub fn awaits(&self, request: u64) -> bool {
        self.completed < request && request <= self.posted
    }
}

/// What the lanes of an endpoint share: send buffers, a completion queue's room, and the chain being built.
///
/// A lane gets more of either only while it holds less than is free, so that peers which take
/// nothing never starve the rest.
pub(super) struct Outbox {
    pub slots: Slots,
    free: Vec<u32>,
    /// When a pair fails, even requests that were not signalled complete.
    room: u64,
    half_room: u64,
    /// How many completions are sure to come.
    pub awaited: usize,
    pub flush_byte: Option<Slots>,
    chain: Vec<ibv_send_wr>,
    /// Those of the chain's requests, in order.
    entries: Vec<ibv_sge>,
    /// The chain's slots that the driver copies while it is posted.
    inlined: Vec<u32>,
}

// SAFETY: the chain's pointers are set only while it is being posted.
unsafe impl Send for Outbox {}

impl Outbox {
    pub fn new(slots: Slots, capacity: u32) -> Self {
        let (free, capacity) = ((0..slots.count).collect(), u64::from(capacity));
        let (chain, entries, inlined) =
            (Vec::with_capacity(BATCH), Vec::with_capacity(BATCH), Vec::with_capacity(BATCH));
        Self {
            slots,
            free,
            room: capacity,
            half_room: capacity / 2,
            awaited: 0,
            flush_byte: None,
            chain,
            entries,
            inlined,
        }
    }

    #[inline(always)]
    pub fn has_room(&self, lane: &Lane) -> bool {
        lane.outstanding() < lane.depth.min(self.room)
    }

    pub fn has_room_for(&self, lane: &Lane, requests: u64) -> bool {
        lane.outstanding() + requests <= lane.depth && lane.outstanding() + 2 * requests <= self.room + 1
    }

    /// A buffer for the next request, if there is room for both.
    #[inline]
    pub fn take_slot(&mut self, lane: &mut Lane) -> Option<u32> {
        let slot = (self.has_room(lane) && lane.slots_held < self.free.len()).then(|| self.free.pop())??;
        lane.slots_held += 1;
        Some(slot)
    }

    pub fn give_back(&mut self, lane: &mut Lane, slot: u32) {
        lane.slots_held -= 1;
        self.free.push(slot);
    }

    /// Numbers the lane's next request.
    #[inline(always)]
    pub fn count(&mut self, lane: &mut Lane, request: &mut ibv_send_wr) {
        (lane.posted, self.room) = (lane.posted + 1, self.room.wrapping_sub(1));
        request.wr_id = lane.posted;
    }

    /// As [`count`](Self::count), and signals it if one is due.
    #[inline(always)]
    pub fn number(&mut self, lane: &mut Lane, request: &mut ibv_send_wr) {
        self.count(lane, request);
        let is_due = lane.posted - lane.signalled >= lane.signal_interval;
        if is_due || self.room < self.half_room {
            self.signal(lane, request, Held::Nothing);
        }
    }

    /// Signals the lane's last request.
    #[inline(always)]
    pub fn signal(&mut self, lane: &mut Lane, request: &mut ibv_send_wr, held: Held) {
        request.send_flags |= IBV_SEND_SIGNALED;
        lane.signalled = lane.posted;
        self.hold(lane, held);
    }

    /// Keeps something until the lane's last request has completed, which [`post`](Self::post) sees to.
    #[inline(always)]
    pub fn hold(&mut self, lane: &mut Lane, held: Held) {
        lane.held.push_back((lane.posted, held));
        self.awaited += 1;
    }

    pub fn chain_len(&self) -> usize {
        self.chain.len()
    }

    /// Adds a send of the first `len` bytes of `slot` to the chain.
    #[inline]
    pub fn add_send(&mut self, lane: &mut Lane, slot: u32, len: usize, imm_data: u32) {
        let mut request = ibv_send_wr { opcode: IBV_WR_SEND_WITH_IMM, imm_data, num_sge: 1, ..Default::default() };
        self.number(lane, &mut request);
        if len <= lane.pair.inline_max {
            request.send_flags |= IBV_SEND_INLINE;
            self.inlined.push(slot);
        } else {
            self.hold(lane, Held::Slot(slot));
        }
        self.chain.push(request);
        self.entries.push(self.slots.entry(slot, len));
    }

    /// Adds a message of the carrier's own, if there is room and credit.
    pub fn add_control(&mut self, lane: &mut Lane, credit: &mut Credit, kind: u8, bytes: &[u8]) -> bool {
        let Some(slot) = self.take_credited_slot(lane, credit) else { return false };
        assert!(bytes.len() <= SLOT_LEN);
        // SAFETY: the slot is free, and long enough.
        unsafe { self.slots.start(slot).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.add_send(lane, slot, bytes.len(), credit.stamp(kind, bytes.len()));
        true
    }

    /// Adds a send of nothing but its immediate data.
    pub fn add_empty_send(&mut self, lane: &mut Lane, imm_data: u32, is_solicited: bool) {
        let send_flags = if is_solicited { IBV_SEND_SOLICITED } else { 0 };
        self.add(
            lane,
            ibv_send_wr { opcode: IBV_WR_SEND_WITH_IMM, imm_data, send_flags, ..Default::default() },
            &[],
            None,
        );
    }

    /// Adds any other request to the chain. One that holds something is signalled.
    pub fn add(&mut self, lane: &mut Lane, mut request: ibv_send_wr, entries: &[ibv_sge], held: Option<Held>) {
        self.number(lane, &mut request);
        if let Some(held) = held {
            self.signal(lane, &mut request, held);
        }
        request.num_sge = entries.len() as i32;
        self.chain.push(request);
        self.entries.extend_from_slice(entries);
    }

    /// Adds a write of no bytes, which the peer's device acknowledges and its endpoint never sees.
    pub fn add_probe(&mut self, lane: &mut Lane, is_signalled: bool) {
        let request = ibv_send_wr { opcode: IBV_WR_RDMA_WRITE, ..Default::default() };
        self.add(lane, request, &[], is_signalled.then_some(Held::Nothing));
    }

    /// Posts the chain, which is all this lane's.
    pub fn post(&mut self, lane: &mut Lane) -> io::Result<()> {
        let Some(last) = self.chain.last_mut() else { return Ok(()) };
        // Otherwise a slot or a loan would not come back until later traffic.
        if lane.held.back().is_some_and(|&(request, _)| request > lane.signalled) {
            last.send_flags |= IBV_SEND_SIGNALED;
            lane.signalled = lane.posted;
        }
        let (mut next, mut entries) = (std::ptr::null_mut(), &mut self.entries[..]);
        for request in self.chain.iter_mut().rev() {
            let own = entries.split_off_mut(entries.len() - request.num_sge as usize..).unwrap_or_default();
            // irdma reads the first entry of any list that is not null.
            request.sg_list = if own.is_empty() { std::ptr::null_mut() } else { own.as_mut_ptr() };
            request.next = next;
            next = request;
        }
        // SAFETY: each request's memory is held until it completes, or is inline and held until now.
        let outcome = unsafe { lane.pair.post_send(next) };
        self.chain.clear();
        self.entries.clear();
        lane.slots_held -= self.inlined.len();
        self.free.append(&mut self.inlined);
        outcome
    }

    /// Accounts for the requests up to `last`, and gives the next loan or job among them.
    pub fn retire(&mut self, lane: &mut Lane, last: u64) -> Option<Held> {
        self.room = self.room.wrapping_add(last - std::mem::replace(&mut lane.completed, last));
        while lane.held.front().is_some_and(|&(request, _)| request <= last) {
            self.awaited -= 1;
            match lane.held.pop_front()?.1 {
                Held::Nothing => {}
                Held::Slot(slot) => self.give_back(lane, slot),
                held => return Some(held),
            }
        }
        None
    }

    /// Destroys a lane, and gives the tokens of its unfinished jobs in order.
    pub fn dismantle(&mut self, mut lane: Lane) -> Vec<Token> {
        let last = lane.posted;
        while self.retire(&mut lane, last).is_some() {}
        let jobs = Vec::from_iter(lane.posted_jobs.drain(..).chain(lane.jobs.drain(..)));
        // The device has let go of the jobs' memory before they are dropped.
        drop(lane);
        for job in &jobs {
            if let Task::Atomic { slot: Some(slot), .. } = job.task {
                self.free.push(slot);
            }
        }
        jobs.into_iter().map(|job| job.token).collect()
    }
}
