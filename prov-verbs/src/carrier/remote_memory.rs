//! The engine's way into peers' memory.

use fabric_core::{AtomicOp, Datatype, Descriptor, ErrorKind, Fault};
use fabric_engine::carrier::{
    Cause, ConnectionId, DeviceAccess, DeviceAtomic, DeviceHandle, DeviceTransfer, Payload, RemoteMemory, Rkey, Token,
};
use zerocopy::FromBytes;

use super::connection::{AccessLane, Connection, Stage, remote_rights};
use super::immediate::Receives;
use super::jobs::{Job, MAX_PIECE, Task, Transfer, WORD};
use super::lane::Held;
use super::wire::{COUNT_MASK, Exposure};
use super::worker::Worker;
use crate::sys::*;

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

#[inline(always)]
fn rdma_target(target: DeviceHandle) -> ibv_rdma_target {
    ibv_rdma_target { remote_addr: target.address, rkey: target.registration as u32 }
}

impl RemoteMemory for Worker {
    unsafe fn expose(
        &mut self,
        id: ConnectionId,
        payload: Payload<'_>,
        descriptor: Descriptor,
        token: Token,
    ) -> Option<Rkey> {
        let &[source] = payload.segments else { return None };
        // SAFETY: the caller vouches for the payload until it is concealed.
        unsafe { self.open_buffer(id, source, descriptor, token) }
    }

    fn conceal(&mut self, id: ConnectionId, token: Token) {
        self.close_buffer(id, token);
    }

    fn conceal_later(&mut self, id: ConnectionId, token: Token) -> bool {
        self.close_buffer_later(id, token)
    }

    unsafe fn pull(
        &mut self,
        id: ConnectionId,
        rkey: &[u8],
        room: Payload<'_>,
        descriptor: Descriptor,
        token: Token,
    ) -> bool {
        let (Ok(source), connection) = (Exposure::read_from_bytes(rkey), &mut self.connections[id]) else {
            return false;
        };
        let can_read = connection.terms.is_some_and(|terms| terms.initiator_depth > 0);
        let Some(lane) =
            connection.ready_lane().filter(|_| can_read && (1..=source.len.get()).contains(&(room.len as u64)))
        else {
            return false;
        };
        let (target, pinning) = (
            ibv_rdma_target { remote_addr: source.address.get(), rkey: source.rkey.get() },
            Some((&*self.open_port, descriptor)),
        );
        // SAFETY: the caller vouches for the room until the pull is reported.
        let Some(transfer) = (unsafe { Transfer::new(IBV_WR_RDMA_READ, room.segments, room.len, target, pinning) })
        else {
            return false;
        };
        lane.jobs.push_back(Job { token, task: Task::Pull(transfer) });
        self.advance(id);
        true
    }

    unsafe fn access(
        &mut self,
        id: ConnectionId,
        access: DeviceAccess<'_>,
        _: Descriptor,
        target: DeviceHandle,
        token: Token,
    ) -> bool {
        let DeviceAccess::Atomic(atomic) = access else { return false };
        // Otherwise the device's atomics would not hold against those that the target's engine does.
        let is_global = self.connections[id].terms.is_some_and(|terms| terms.has_global_atomics);
        let Some((opcode, [compare_add, swap])) =
            translate(&atomic).filter(|_| is_global && target.address.is_multiple_of(WORD as u64))
        else {
            return false;
        };
        let target =
            ibv_atomic_target { remote_addr: target.address, compare_add, swap, rkey: target.registration as u32 };
        let Some(lane) = self.access_lane(id) else { return false };
        lane.jobs.push_back(Job { token, task: Task::Atomic { opcode, target, result: atomic.result, slot: None } });
        self.advance(id);
        true
    }

    unsafe fn transfer(
        &mut self,
        id: ConnectionId,
        transfer: &DeviceTransfer<'_>,
        descriptor: Descriptor,
        target: DeviceHandle,
        token: Token,
    ) -> bool {
        if let Connection { stage: Stage::Ready, access: AccessLane::Open(lane), .. } = &mut self.connections[id]
            && let DeviceTransfer { segments: &[source], is_read: false, awaits_delivery: false, data: None, .. } =
                *transfer
            && source.len <= lane.pair.inline_max
            && lane.jobs.is_empty() & !lane.is_revoked & self.outbox.has_room(lane)
        {
            let mut entry =
                ibv_sge { addr: source.base.expose_provenance() as u64, length: source.len as u32, lkey: 0 };
            let mut request = ibv_send_wr {
                sg_list: &mut entry,
                num_sge: 1,
                opcode: IBV_WR_RDMA_WRITE,
                send_flags: IBV_SEND_INLINE | lane.fence(),
                wr: ibv_target { rdma: rdma_target(target) },
                ..Default::default()
            };
            self.outbox.count(lane, &mut request);
            self.outbox.signal(lane, &mut request, Held::Access(token));
            // SAFETY: the caller vouches for the source during the call.
            if let Err(error) = unsafe { lane.pair.post_send(&mut request) } {
                self.lose_to_post(id, error);
            }
            return true;
        }
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.queue_transfer(id, transfer, descriptor, target, token) }.is_some()
    }

    fn carries_data(&self) -> bool {
        true
    }

    fn revokes_all(&self) -> bool {
        true
    }

    fn trust(&mut self, id: ConnectionId, is_mutual: bool) {
        let connection = &mut self.connections[id];
        connection.is_trusting |= is_mutual;
        let attr =
            ibv_qp_attr { qp_state: IBV_QPS_RTS, qp_access_flags: remote_rights(&self.port), ..Default::default() };
        if !std::mem::replace(&mut connection.is_trusted, true)
            && let Some(lane) = connection.ready_lane()
            && let Err(error) = lane.pair.modify(&self.port, attr, IBV_QP_ACCESS_FLAGS)
        {
            let fault = Fault::new(ErrorKind::Io, "is lost: the queue pair to it has failed").cause(error.to_string());
            self.lose(id, Cause::Unreachable, fault);
        }
    }

    fn prepare_accesses(&mut self, id: ConnectionId) {
        self.access_lane(id);
    }

    fn expect_answer(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        connection.awaited_frame = Some(connection.sent.wrapping_add(1));
        self.await_peer(id);
    }

    fn unread(&self, id: ConnectionId) -> Option<usize> {
        let connection = &self.connections[id];
        Some((connection.sent.wrapping_sub(connection.confirmed) & COUNT_MASK) as usize)
    }
}

impl Worker {
    /// # Safety
    ///
    /// As for [`RemoteMemory::transfer`].
    #[inline(never)]
    unsafe fn queue_transfer(
        &mut self,
        id: ConnectionId,
        wanted: &DeviceTransfer<'_>,
        descriptor: Descriptor,
        target: DeviceHandle,
        token: Token,
    ) -> Option<()> {
        self.access_lane(id)?;
        self.post_gathered();
        let (lane, is_open) = match &mut self.connections[id].access {
            AccessLane::Open(lane) => (lane, true),
            AccessLane::Requested(lane) => (lane, false),
            _ => return None,
        };
        let receives = wanted.data.map_or(0, |data| 1 + u32::from(data >> 32 != 0));
        if receives > 0 {
            if lane.receives == Receives::Unwanted {
                lane.receives = Receives::Wanted;
                self.advance(id);
                return None;
            }
            // The target learns the length from the one request that has the immediate.
            let is_one_piece = wanted.len <= MAX_PIECE.min(self.port.max_message as usize)
                && wanted.segments.iter().filter(|segment| segment.len > 0).count() <= lane.most_segments();
            if !is_one_piece || !matches!(lane.receives, Receives::Granted(_)) {
                return None;
            }
        }
        let is_inline = !wanted.is_read && wanted.len <= lane.pair.inline_max;
        let leaves_now = is_open
            && !lane.is_revoked
            && lane.jobs.is_empty()
            && lane.receives.left() >= receives
            && self.outbox.has_room_for(lane, wanted.segments.len() as u64 + u64::from(receives > 1));
        if wanted.is_inject && !(is_inline && leaves_now) {
            return None;
        }
        let opcode = if wanted.is_read { IBV_WR_RDMA_READ } else { IBV_WR_RDMA_WRITE };
        let pinning = (!is_inline).then_some((&*self.open_port, descriptor));
        // SAFETY: the caller vouches for the segments until the access is reported. An inject is posted below.
        let mut transfer = unsafe { Transfer::new(opcode, wanted.segments, wanted.len, rdma_target(target), pinning) }?;
        (transfer.needs_flush, transfer.data) = (wanted.awaits_delivery, wanted.data);
        lane.jobs.push_back(Job { token, task: Task::Transfer(transfer) });
        // Before the main lane can take the room.
        if leaves_now && let Err(error) = self.outbox.post_jobs(lane, self.port.max_message as usize) {
            self.lose_to_post(id, error);
        }
        self.advance(id);
        Some(())
    }
}
