//! What the device does by itself: the reads of rendezvous, one-sided accesses, and closing a window.

use std::io;

use fabric_core::{Descriptor, IoVec};
use fabric_engine::carrier::{DeviceOutcome, MAX_SEGMENTS, Token};
use smallvec::SmallVec;

use super::exposure::Exposed;
use super::lane::{BATCH, Held, Lane, Outbox};
use super::worker::Report;
use crate::device::Lease;
use crate::open_port::OpenPort;
use crate::region::Use;
use crate::sys::*;

/// Devices state 2 GiB as their limit, and not all of them meet it.
pub(super) const MAX_PIECE: usize = 1 << 30;

pub(super) const WORD: usize = size_of::<u64>();

pub(super) struct Job {
    pub token: Token,
    pub task: Task,
}

// SAFETY: the memory is lent to the carrier on whichever thread it runs.
unsafe impl Send for Job {}

pub(super) enum Task {
    Pull(Transfer),
    Transfer(Transfer),
    Atomic {
        opcode: u32,
        target: ibv_atomic_target,
        result: Option<IoVec>,
        /// Where the result lands first.
        slot: Option<u32>,
    },
    Invalidation(Exposed),
}

/// A read or a write.
pub(super) struct Transfer {
    opcode: u32,
    /// Each with its registration, unless the write is inline. What has been posted is cut off.
    segments: SmallVec<[(IoVec, Option<Lease>); 1]>,
    /// How much has not been posted.
    len: usize,
    target: ibv_rdma_target,
    /// Whether a read has yet to follow, which shows that the write is in the peer's memory.
    pub needs_flush: bool,
    /// The CQ data of a write in one piece. Its high half is cleared once that is posted.
    pub data: Option<u64>,
}

type Entries = SmallVec<[ibv_sge; MAX_SEGMENTS]>;

impl Transfer {
    /// With no `pinning` it is inline. `None` if a segment cannot be pinned.
    ///
    /// # Safety
    ///
    /// The segments are mapped while it lasts.
    pub unsafe fn new(
        opcode: u32,
        segments: &[IoVec],
        mut len: usize,
        target: ibv_rdma_target,
        pinning: Option<(&OpenPort, Descriptor)>,
    ) -> Option<Self> {
        let mut transfer = Self { opcode, segments: SmallVec::new(), len, target, needs_flush: false, data: None };
        let purpose = if opcode == IBV_WR_RDMA_READ { Use::Destination } else { Use::Source };
        for segment in segments {
            let segment = IoVec { len: segment.len.min(len), ..*segment };
            let lease = match pinning {
                _ if segment.len == 0 => continue,
                // SAFETY: the caller vouches for the segment.
                Some((open_port, descriptor)) => Some(unsafe { open_port.lease(descriptor, segment, purpose) }?),
                None => None,
            };
            transfer.segments.push((segment, lease));
            len -= segment.len;
        }
        (len == 0).then_some(transfer)
    }

    /// The request for as much of the rest as one can have.
    fn next_piece(&mut self, piece_max: usize, most: usize, entries: &mut Entries) -> ibv_send_wr {
        let (mut room, mut send_flags, wr) = (piece_max, 0, ibv_target { rdma: self.target });
        for (rest, lease) in self.segments.iter_mut().filter(|(rest, _)| rest.len > 0).take(most) {
            let len = rest.len.min(room);
            if len == 0 {
                break;
            }
            let lkey = lease.as_ref().map_or(0, |lease| lease.lkey);
            entries.push(ibv_sge { addr: rest.base.expose_provenance() as u64, length: len as u32, lkey });
            (*rest, room) = (IoVec { base: rest.base.wrapping_add(len), len: rest.len - len }, room - len);
            send_flags = if lease.is_none() { IBV_SEND_INLINE } else { 0 };
        }
        self.len -= piece_max - room;
        self.target.remote_addr = self.target.remote_addr.wrapping_add((piece_max - room) as u64);
        let (opcode, low_half) = self.data.map_or((self.opcode, 0), |data| (IBV_WR_RDMA_WRITE_WITH_IMM, data as u32));
        ibv_send_wr { opcode, send_flags, wr, imm_data: low_half.to_be(), ..Default::default() }
    }
}

impl Lane {
    pub fn most_segments(&self) -> usize {
        self.pair.shape.cap.max_send_sge.min(self.pair.shape.adapter.segments) as usize
    }

    /// The responder may serve a read after it has taken a later write.
    #[inline(always)]
    pub fn fence(&self) -> u32 {
        if self.last_fetch > self.completed { IBV_SEND_FENCE } else { 0 }
    }
}

impl Outbox {
    /// Posts the chain with as many of the lane's jobs as there is room for.
    pub(super) fn post_jobs(&mut self, lane: &mut Lane, piece_max: usize) -> io::Result<()> {
        while self.has_room(lane)
            && let Some(mut job) = lane.jobs.pop_front()
        {
            let mut entries = Entries::new();
            let Some((request, is_last)) = self.next_request(lane, &mut job.task, piece_max, &mut entries) else {
                lane.jobs.push_front(job);
                break;
            };
            if is_last {
                self.add(lane, request, &entries, Some(Held::Job));
                lane.posted_jobs.push_back(job);
            } else {
                self.add(lane, request, &entries, None);
                lane.jobs.push_front(job);
            }
            if self.chain_len() >= BATCH {
                self.post(lane)?;
            }
        }
        self.post(lane)
    }

    /// Also says whether it is the task's last. `None` if it has to wait.
    fn next_request(
        &mut self,
        lane: &mut Lane,
        task: &mut Task,
        piece_max: usize,
        entries: &mut Entries,
    ) -> Option<(ibv_send_wr, bool)> {
        let (mut request, is_last) = match task {
            Task::Invalidation(exposed) => return Some((exposed.window.as_ref()?.invalidation(), true)),
            Task::Pull(transfer) | Task::Transfer(transfer) if transfer.len == 0 => {
                entries.push(self.flush_byte.as_ref()?.entry(0, 1));
                let wr = ibv_target { rdma: lane.flush_target };
                return Some((ibv_send_wr { opcode: IBV_WR_RDMA_READ, wr, ..Default::default() }, true));
            }
            Task::Pull(transfer) | Task::Transfer(transfer) => {
                if let Some(data) = &mut transfer.data {
                    lane.receives.take_one()?;
                    let imm_data = ((*data >> 32) as u32).to_be();
                    *data &= u64::from(u32::MAX);
                    if imm_data != 0 {
                        return Some((
                            ibv_send_wr { opcode: IBV_WR_SEND_WITH_IMM, imm_data, ..Default::default() },
                            false,
                        ));
                    }
                }
                let request = transfer.next_piece(piece_max.clamp(1, MAX_PIECE), lane.most_segments(), entries);
                (request, transfer.len == 0 && !transfer.needs_flush)
            }
            Task::Atomic { opcode, target, slot, .. } => {
                let place = *slot.insert(self.take_slot(lane)?);
                entries.push(self.slots.entry(place, WORD));
                (ibv_send_wr { opcode: *opcode, wr: ibv_target { atomic: *target }, ..Default::default() }, true)
            }
        };
        if request.opcode != IBV_WR_RDMA_READ {
            request.send_flags |= lane.fence();
        }
        if !matches!(request.opcode, IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM) {
            lane.last_fetch = lane.posted + 1;
        }
        Some((request, is_last))
    }

    /// Ends a job whose requests have completed with this `status`. One that failed is dropped with its
    /// connection, but for a pull that was refused, which is reported lest it be repeated.
    pub(super) fn conclude(&mut self, lane: &mut Lane, job: Job, status: u32) -> Option<Report> {
        let has_succeeded = status == IBV_WC_SUCCESS;
        match job.task {
            Task::Pull(_) => {
                return (has_succeeded || is_refusal(status)).then_some(Report::Pulled(job.token, has_succeeded));
            }
            Task::Atomic { result, slot: Some(slot), .. } => {
                if let Some(result) = result.filter(|result| has_succeeded && result.len == WORD) {
                    // SAFETY: the result's place can be written until the access is reported.
                    unsafe { result.base.copy_from_nonoverlapping(self.slots.start(slot), WORD) };
                }
                self.give_back(lane, slot);
            }
            Task::Invalidation(Exposed { window: Some(mut window), .. }) if has_succeeded => {
                window.renew();
                return Some(Report::Concealed(job.token, window));
            }
            _ => {}
        }
        lane.report(job.token, status)
    }
}

impl Lane {
    /// What to tell of an access.
    #[inline(always)]
    pub fn report(&self, token: Token, status: u32) -> Option<Report> {
        match status {
            IBV_WC_SUCCESS => Some(Report::Transacted(token, DeviceOutcome::Done)),
            _ => self.is_revoked.then_some(Report::Transacted(token, DeviceOutcome::Revoked)),
        }
    }
}

/// Whether the peer's device has turned the request down.
pub(super) fn is_refusal(status: u32) -> bool {
    matches!(status, IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR)
}
