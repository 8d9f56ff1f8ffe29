//! What the device does by itself: the reads of rendezvous, and one-sided accesses.

use std::io;

use fabric_core::{AtomicOp, Datatype, Descriptor, IoVec, Result};
use fabric_engine::carrier::{
    ConnectionId, DeviceAccess, DeviceAtomic, DeviceHandle, DeviceOutcome, Payload, RemoteMemory, Rkey, Token,
};
use zerocopy::{FromBytes, IntoBytes};

use super::connection::{AccessLane, Stage};
use super::lane::{BATCH, Held, Lane, Outbox};
use super::opening::random_psn;
use super::wire::{COUNT_MASK, Exposure, LaneEnd};
use super::worker::{Report, Worker};
use crate::device::{Lease, QueuePair, Shape};
use crate::region::Use;
use crate::sys::*;

/// Devices state 2 GiB as their limit, and not all of them meet it.
const MAX_PIECE: usize = 1 << 30;

const WORD: usize = size_of::<u64>();

pub(super) struct Job {
    token: Token,
    is_pull: bool,
    opcode: u32,
    /// What is not posted yet. For an atomic, where its result goes, if anywhere.
    local: IoVec,
    remote_addr: u64,
    rkey: u32,
    operands: [u64; 2],
    /// `None` for an inline write or an atomic.
    lease: Option<Lease>,
    /// Where an atomic's result lands.
    pub slot: Option<u32>,
}

// SAFETY: the memory is lent to the carrier on whichever thread it runs.
unsafe impl Send for Job {}

impl Job {
    fn is_atomic(&self) -> bool {
        matches!(self.opcode, IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD)
    }

    /// The request for its next `len` bytes.
    fn next_piece(&mut self, len: usize) -> (ibv_send_wr, ibv_sge) {
        let (addr, lkey) = (self.local.base.expose_provenance() as u64, self.lease.as_ref().map(|lease| lease.lkey));
        let wr = ibv_target { rdma: ibv_rdma_target { remote_addr: self.remote_addr, rkey: self.rkey } };
        self.local = IoVec { base: self.local.base.wrapping_add(len), len: self.local.len - len };
        self.remote_addr = self.remote_addr.wrapping_add(len as u64);
        let send_flags = if lkey.is_none() { IBV_SEND_INLINE } else { 0 };
        let request = ibv_send_wr { opcode: self.opcode, send_flags, wr, ..Default::default() };
        (request, ibv_sge { addr, length: len as u32, lkey: lkey.unwrap_or(0) })
    }
}

impl Outbox {
    /// Posts the chain with as many of the lane's jobs as there is room for.
    pub(super) fn post_jobs(&mut self, lane: &mut Lane, piece_max: usize) -> io::Result<()> {
        while self.has_room(lane)
            && let Some(mut job) = lane.jobs.pop_front()
        {
            let (mut request, entry) = if job.is_atomic() {
                job.slot = self.take_slot(lane);
                let Some(slot) = job.slot else {
                    lane.jobs.push_front(job);
                    break;
                };
                let (remote_addr, rkey, [compare_add, swap]) = (job.remote_addr, job.rkey, job.operands);
                let wr = ibv_target { atomic: ibv_atomic_target { remote_addr, compare_add, swap, rkey } };
                (ibv_send_wr { opcode: job.opcode, wr, ..Default::default() }, self.slots.entry(slot, WORD))
            } else {
                job.next_piece(job.local.len.min(piece_max.clamp(1, MAX_PIECE)))
            };
            // The responder may serve a read after it has taken a later write.
            if job.opcode != IBV_WR_RDMA_READ && lane.last_fetch > lane.completed {
                request.send_flags |= IBV_SEND_FENCE;
            }
            if job.opcode != IBV_WR_RDMA_WRITE {
                lane.last_fetch = lane.posted + 1;
            }
            if job.is_atomic() || job.local.len == 0 {
                self.add(lane, request, entry, Some(Held::Job(job)));
            } else {
                self.add(lane, request, entry, None);
                lane.jobs.push_front(job);
            }
            if self.chain_len() >= BATCH {
                self.post(lane)?;
            }
        }
        self.post(lane)
    }

    /// A job that failed is dropped with its connection. A pull that was refused is reported, lest it be repeated.
    pub(super) fn conclude(
        &mut self,
        lane: &mut Lane,
        job: Job,
        has_succeeded: bool,
        is_refusal: bool,
    ) -> Option<Report> {
        if let Some(slot) = job.slot {
            if has_succeeded && job.local.len == WORD {
                // SAFETY: the result's place can be written until the access is reported.
                unsafe { job.local.base.copy_from_nonoverlapping(self.slots.start(slot), WORD) };
            }
            self.give_back(lane, slot);
        }
        if job.is_pull {
            (has_succeeded || is_refusal).then_some(Report::Pulled(job.token, has_succeeded))
        } else {
            has_succeeded.then_some(Report::Transacted(job.token, DeviceOutcome::Done))
        }
    }
}

/// The opcode and operands of an atomic operation that verbs has.
fn translate(atomic: &DeviceAtomic<'_>) -> Option<(u32, [u64; 2])> {
    let word = |bytes: &[u8]| Some(u64::from_ne_bytes(bytes.try_into().ok()?));
    match (atomic.datatype, atomic.op) {
        (Datatype::INT64 | Datatype::UINT64, AtomicOp::SUM) => {
            Some((IBV_WR_ATOMIC_FETCH_AND_ADD, [word(atomic.operand)?, 0]))
        }
        (Datatype::INT64 | Datatype::UINT64, AtomicOp::CSWAP) => {
            Some((IBV_WR_ATOMIC_CMP_AND_SWP, [word(atomic.compare)?, word(atomic.operand)?]))
        }
        _ => None,
    }
}

impl RemoteMemory for Worker {
    unsafe fn expose(
        &mut self,
        id: ConnectionId,
        payload: Payload<'_>,
        descriptor: Descriptor,
        token: Token,
    ) -> Option<Rkey> {
        let (&[source], Stage::Ready) = (payload.segments, self.connections[id].stage) else { return None };
        // SAFETY: the caller vouches for the payload until it is concealed.
        let lease = unsafe { self.open_port.lease(descriptor, source, Use::Exposed) }?;
        let (address, len) = (source.base.addr() as u64, source.len as u64);
        let exposure = Exposure { address: address.into(), len: len.into(), rkey: lease.rkey.into() };
        self.connections[id].exposures.insert(token, lease);
        Some(Rkey::from_slice(exposure.as_bytes()))
    }

    fn conceal(&mut self, id: ConnectionId, token: Token) {
        self.connections[id].exposures.remove(&token);
    }

    unsafe fn pull(
        &mut self,
        id: ConnectionId,
        rkey: &[u8],
        room: Payload<'_>,
        descriptor: Descriptor,
        token: Token,
    ) -> bool {
        let (Ok(source), &[first]) = (Exposure::read_from_bytes(rkey), room.segments) else { return false };
        let local = IoVec { len: first.len.min(room.len), ..first };
        // SAFETY: the caller vouches for the room until the pull is reported.
        unsafe { self.start_pull(id, source, local, descriptor, token) }.is_some()
    }

    unsafe fn access(
        &mut self,
        id: ConnectionId,
        access: DeviceAccess<'_>,
        descriptor: Descriptor,
        target: DeviceHandle,
        token: Token,
    ) -> bool {
        // SAFETY: the caller vouches for the stretch until the access is reported.
        unsafe { self.start_access(id, access, descriptor, target, token) }.is_some()
    }

    fn unread(&self, id: ConnectionId) -> Option<usize> {
        let connection = &self.connections[id];
        Some((connection.sent.wrapping_sub(connection.confirmed) & COUNT_MASK) as usize)
    }
}

impl Worker {
    /// # Safety
    ///
    /// As for [`RemoteMemory::pull`].
    unsafe fn start_pull(
        &mut self,
        id: ConnectionId,
        source: Exposure,
        local: IoVec,
        descriptor: Descriptor,
        token: Token,
    ) -> Option<()> {
        let connection = &mut self.connections[id];
        connection
            .terms
            .filter(|terms| terms.initiator_depth > 0 && (1..=source.len.get()).contains(&(local.len as u64)))?;
        let lane = connection.ready_lane()?;
        // SAFETY: the caller vouches for the room until the pull is reported.
        let lease = Some(unsafe { self.open_port.lease(descriptor, local, Use::Destination) }?);
        let (opcode, remote_addr, rkey) = (IBV_WR_RDMA_READ, source.address.get(), source.rkey.get());
        lane.jobs.push_back(Job {
            token,
            is_pull: true,
            opcode,
            local,
            remote_addr,
            rkey,
            operands: [0; 2],
            lease,
            slot: None,
        });
        self.advance(id);
        Some(())
    }

    /// # Safety
    ///
    /// As for [`RemoteMemory::access`].
    unsafe fn start_access(
        &mut self,
        id: ConnectionId,
        access: DeviceAccess<'_>,
        descriptor: Descriptor,
        target: DeviceHandle,
        token: Token,
    ) -> Option<()> {
        let connection = &mut self.connections[id];
        let terms = connection.terms.filter(|terms| connection.stage == Stage::Ready && terms.initiator_depth > 0)?;
        let atomic = match access {
            // Otherwise the device's atomics would not hold against those that the target's engine does.
            DeviceAccess::Atomic(atomic) => Some(
                translate(&atomic)
                    .filter(|_| terms.has_global_atomics && target.address.is_multiple_of(WORD as u64))?,
            ),
            _ => None,
        };
        if matches!(connection.access, AccessLane::Absent) {
            self.connections[id].access = self.request_lane(id).map_or(AccessLane::Refused, AccessLane::Requested);
            self.advance(id);
            return None;
        }
        let AccessLane::Open(lane) = &mut connection.access else { return None };
        // SAFETY: the caller vouches for the stretch until the access is reported.
        let pinned = |local, purpose| unsafe { self.open_port.lease(descriptor, local, purpose) };
        let (opcode, local, lease) = match access {
            DeviceAccess::Read(local) => (IBV_WR_RDMA_READ, local, Some(pinned(local, Use::Destination)?)),
            DeviceAccess::Write(local) if local.len <= lane.pair.inline_max => (IBV_WR_RDMA_WRITE, local, None),
            DeviceAccess::Write(local) => (IBV_WR_RDMA_WRITE, local, Some(pinned(local, Use::Source)?)),
            DeviceAccess::Atomic(DeviceAtomic { result, .. }) => (atomic?.0, result.unwrap_or([][..].into()), None),
            _ => return None,
        };
        let (remote_addr, rkey, operands) = (target.address, target.registration as u32, atomic.unwrap_or_default().1);
        lane.jobs.push_back(Job {
            token,
            is_pull: false,
            opcode,
            local,
            remote_addr,
            rkey,
            operands,
            lease,
            slot: None,
        });
        self.advance(id);
        Some(())
    }

    /// Nothing is ever received on an access lane.
    fn access_shape(&self, max_send_wr: u32) -> Shape {
        let cap = ibv_qp_cap { max_send_wr, max_recv_wr: 1, max_recv_sge: 1, ..self.shape.cap };
        Shape { shared: None, cap, ..self.shape.clone() }
    }

    fn request_lane(&mut self, id: ConnectionId) -> Result<Box<Lane>> {
        let lane = self.new_lane(self.access_shape(self.shape.cap.max_send_wr))?;
        self.by_pair.insert(lane.pair.number, id);
        self.connections[id].lane_request = Some(lane.end());
        Ok(Box::new(lane))
    }

    /// Gives the peer's new access lane a responder, in place of the one that it has given up.
    pub(super) fn answer_lane(&mut self, id: ConnectionId, far: LaneEnd) {
        let Some(terms) = self.connections[id].terms.filter(|_| self.connections[id].stage == Stage::Ready) else {
            return;
        };
        let connected = || {
            let (mut pair, psn) = (QueuePair::new(self.access_shape(1))?, random_psn()?);
            terms.connect(&mut pair, psn, far, &self.port, &self.open_port.config)?;
            Result::Ok((LaneEnd { qp_num: pair.number.into(), psn: psn.into() }, Box::new(pair)))
        };
        let (near, responder) = connected().inspect_err(note_frames).ok().unzip();
        self.connections[id].responder = responder;
        self.connections[id].lane_answer = Some(near.unwrap_or_default());
        self.advance(id);
    }

    /// `None` if no lane was asked for.
    pub(super) fn open_lane(&mut self, id: ConnectionId, far: LaneEnd) -> Option<()> {
        let connection = &mut self.connections[id];
        let terms = connection.terms.filter(|_| matches!(connection.access, AccessLane::Requested(_)))?;
        let mut lane = connection.access.take()?;
        let mut connect = || terms.connect(&mut lane.pair, lane.psn, far, &self.port, &self.open_port.config);
        if far.qp_num != 0 && connect().inspect_err(note_frames).is_ok() {
            connection.access = AccessLane::Open(Box::new(lane));
        } else {
            self.by_pair.remove(&lane.pair.number);
            connection.access = AccessLane::Refused;
        }
        Some(())
    }

    /// The target has closed a region under an access, which has killed the lane. None after it took effect.
    #[cold]
    pub(super) fn revoke_accesses(&mut self, id: ConnectionId) {
        let Some(lane) = self.connections[id].access.take() else { return };
        self.by_pair.remove(&lane.pair.number);
        let jobs = self.outbox.dismantle(lane).into_iter();
        self.reports.extend(jobs.map(|job| (id, Report::Transacted(job.token, DeviceOutcome::Revoked))));
    }
}

fn note_frames(error: &fabric_core::Error) {
    use fabric_core::log::{self, Level, Subsystem};
    log::write(crate::NAME, Level::Warn, Subsystem::EndpointControl, format_args!("RMA goes as messages: {error}"));
}
