//! Accesses that a carrier's device does itself, and their order with frames.
//!
//! No operation follows as a frame until the device has finished. An access waits until the peer has taken the
//! earlier ones that went as frames, and the earlier messages too if the program has asked for that order or
//! has set a fence.

mod keys;
mod repeats;
mod striped;

use fabric_core::{Access, CompletionFlags, ErrorKind, Fault, OpFlags, RemoteSpan, Reserve, Rma};

pub(super) use keys::{Grant, Holders};
use keys::{Keys, Resolution};
use striped::StripedAccess;

use super::operation::{Awaits, Lender, Operation};
use super::peers::{Path, Peer};
use super::transmit::{Answer, put_bytes};
use super::{ContextId, Engine, State, Thresholds};
use crate::carrier::{DeviceAccess, DeviceAtomic, DeviceHandle, DeviceOutcome, DeviceTransfer};
use crate::carrier::{Full, SMALL_PAYLOAD_LEN};
use crate::memory;
use crate::peer::{Connection, PeerId};
use crate::wire::{AtomicRequest, Header, OPERATION_BITS, flag, kind};

/// So many small accesses in a row go as frames where the device's would have to wait a round trip. Each makes
/// the next wait too, so without a limit a full pipeline would stay on frames.
const FRAMES_IN_A_ROW: u32 = 16;
/// The same after the carrier has declined one, which makes it likely that waiting is in vain.
const FRAMES_AFTER_DECLINE: u32 = 1024;

/// A peer as the target of the device's accesses, for as long as its connection lasts.
#[derive(Default)]
pub(super) struct Remote {
    keys: Keys,
    /// That of the latest access.
    registration: u64,
    under_way: usize,
    /// Those of them that were reported as sent.
    injects: usize,
    /// Those that found their registration gone, in order.
    revoked: Vec<u32>,
    /// Counted in the peer's operations: the last that went as frames and must not be passed, and the last that the peer has taken.
    last_framed: u64,
    synced: u64,
    is_syncing: bool,
    frames_allowed: u32,
    /// The longest write that may take the short path.
    short_len: usize,
    /// The session can fail over, and then repeats the accesses that were under way. An atomic must not be, so it goes as a frame.
    can_repeat: bool,
    striped: Option<StripedAccess>,
}

enum Way {
    Device(DeviceHandle),
    Frames,
}

impl Remote {
    #[inline(always)]
    fn is_in_order(&self, operations: u64, follows_messages: bool) -> bool {
        // The last access that was to go as frames may have found no room.
        self.synced >= if follows_messages { operations } else { self.last_framed.min(operations) }
    }
}

impl Peer {
    pub(super) fn has_device_work(&self) -> bool {
        self.remote.as_ref().is_some_and(|remote| remote.under_way > 0)
    }

    /// Whether operations may be queued behind an access or a key. A program that sends a notice after its write
    /// expects it to leave with no further call.
    pub(super) fn waits_for_device(&self) -> bool {
        self.remote.is_some() && !self.requests.is_empty()
    }

    pub(super) fn close_short_accesses(&mut self) {
        if let Some(remote) = &mut self.remote {
            remote.short_len = 0;
        }
    }

    #[inline(always)]
    fn note_device_work(&mut self, operation: &mut Operation, handle: DeviceHandle, is_inject: bool) {
        let len = operation.len;
        (operation.awaits, operation.turn) = (Awaits::DEVICE, self.traffic.operations as u32);
        let Some(remote) = &mut self.remote else { return };
        (remote.registration, remote.frames_allowed) = (handle.registration, FRAMES_IN_A_ROW);
        (remote.under_way, remote.injects) = (remote.under_way + 1, remote.injects + usize::from(is_inject));
        remote.synced += u64::from(remote.synced == self.traffic.operations);
        (self.short_below, self.under_way) = (0, self.under_way + 1);
        self.traffic.count(len);
    }
}

/// The one span of an operation that a device could do, and the rights that it needs.
fn simple_access(operation: &Operation, carries_data: bool) -> Option<(RemoteSpan, Access)> {
    let &[span] = &operation.spans[..] else { return None };
    let rights = match operation.header.kind {
        kind::READ => Access::REMOTE_READ,
        kind::WRITE => Access::REMOTE_WRITE,
        kind::ATOMIC if operation.result.len() <= 1 && !operation.flags.contains(OpFlags::INJECT) => {
            let request = AtomicRequest::unpack(operation.header.a.get());
            request.filter(|request| request.datatype.size() == Some(span.len))?.rights()
        }
        _ => return None,
    };
    // A device's write names no receive context.
    let carries_data = carries_data && operation.header.kind == kind::WRITE && operation.header.op == 0;
    let is_ordinary =
        !(operation.is_first_inject || operation.was_revoked) && (carries_data || !operation.header.has(flag::CQ_DATA));
    (is_ordinary && span.len == operation.len).then_some((span, rights))
}

impl Engine {
    /// The usual write by a device, to the region of the last access. `false` declines with no effect.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write).
    #[inline(always)]
    pub(super) unsafe fn write_by_device(&mut self, ctx: ContextId, rma: &Rma<'_>) -> bool {
        let Self { transport, state, .. } = self;
        let Some((id, peer)) = state.peers.known(rma.peer) else { return false };
        let (Some(remote), Path::Open(connection), &[span]) = (&peer.remote, peer.path, rma.remote) else {
            return false;
        };
        let (context, len) = (&mut state.contexts[ctx], rma.buffers.len());
        let is_usual = !rma.flags.intersects(OpFlags::FENCE | OpFlags::REMOTE_CQ_DATA | OpFlags::INJECT)
            && (span.len == len)
                & (len.wrapping_sub(1) < remote.short_len)
                & (context.room > 0)
                & !state.is_suspended
                & state.outdated.is_none()
            && peer.requests.is_empty() & peer.refusal.is_none() & remote.revoked.is_empty() & !Reserve::is_short()
            && state.operations.len() >> OPERATION_BITS == 0
            && remote.is_in_order(peer.traffic.operations, context.accesses_follow_messages);
        let grant = remote.keys.recent.as_ref().filter(|(key, _)| is_usual && *key == span.key);
        let handle = grant.and_then(|(_, grant)| grant.locate(&span, Access::REMOTE_WRITE));
        let Some(handle) = handle.filter(|handle| handle.registration == remote.registration) else { return false };
        let Some(memory) = transport.routes.in_use(connection).and_then(|it| it.carrier.remote_memory()) else {
            return false;
        };
        let (segments, descriptor, entry) =
            (rma.buffers.segments(), rma.buffers.descriptor(0), state.operations.vacant_entry());
        let awaits_delivery = rma.flags.contains(OpFlags::DELIVERY_COMPLETE);
        let transfer = DeviceTransfer { is_read: false, segments, len, is_inject: false, awaits_delivery, data: None };
        let number = entry.key() as u32;
        // SAFETY: the caller vouches for the buffers until the operation finishes, which waits for the device.
        if !unsafe { memory.transfer(connection.id(), &transfer, descriptor, handle, Lender::Operation(number).into()) }
        {
            return false;
        }
        let (header, what) = (Header::new(kind::WRITE, 0, 0, 0, 0), CompletionFlags::RMA | CompletionFlags::WRITE);
        let operation = entry.fill(
            #[inline(always)]
            || Operation::new(ctx.into(), id, header, what, rma.context, rma.flags),
        );
        (operation.source_len, operation.len) = (len, len);
        operation.spans.push(span);
        for &segment in segments {
            operation.source.push(segment);
        }
        context.room -= 1;
        peer.note_device_work(operation, handle, false);
        true
    }

    /// Gives an operation to the device. `false` leaves it to go as frames now.
    pub(super) fn start_natively(&mut self, id: u32) -> Result<bool, Full> {
        let operation = &self.state.operations[id as usize];
        let (to, peer) = (operation.peer, &mut self.state.peers[operation.peer]);
        // What a fence has waited for has only left this side.
        if let Some(remote) = peer.remote.as_mut().filter(|_| operation.flags.contains(OpFlags::FENCE)) {
            remote.last_framed = peer.traffic.operations;
        }
        if operation.header.kind == kind::MESSAGE {
            return if peer.has_device_work() { Err(Full) } else { Ok(false) };
        }
        let (last_framed, frames_allowed) = (peer.traffic.operations, FRAMES_IN_A_ROW);
        let rails = self.state.peers.sessions.rails(to).map(|rails| (rails.is_moving(), rails.is_chosen));
        let new = || Box::new(Remote { last_framed, frames_allowed, can_repeat: rails.is_some(), ..Remote::default() });
        let remote = self.state.peers[to].remote.get_or_insert_with(new);
        if remote.striped.is_some() {
            return Err(Full);
        }
        remote.short_len = match rails {
            // The peer is about to end the connection.
            Some((true, _)) => 0,
            Some((_, true)) => Thresholds::get().striped,
            _ => usize::MAX,
        };
        let is_barred = remote.short_len == 0 || remote.can_repeat && operation.header.kind == kind::ATOMIC;
        let way = if is_barred { Way::Frames } else { self.choose_way(id)? };
        if let Way::Device(handle) = way
            && (rails.is_some() && self.stripe_access(id, handle)? || self.hand_to_device(id, handle))
        {
            let operation = &mut self.state.operations[id as usize];
            let is_inject = operation.flags.contains(OpFlags::INJECT);
            if is_inject {
                // SAFETY: the call has not returned. The copy is for a repeat as frames.
                unsafe { operation.take_copy() };
            }
            self.state.peers[to].note_device_work(operation, handle, is_inject);
            return Ok(true);
        }
        let peer = &mut self.state.peers[to];
        let remote = peer.remote.as_mut().filter(|remote| remote.under_way == 0).ok_or(Full)?;
        if matches!(way, Way::Device(_)) {
            remote.frames_allowed = FRAMES_AFTER_DECLINE;
        }
        remote.last_framed = peer.traffic.operations + 1;
        if let Some((memory, connection)) = self.transport.remote_memory(peer.path) {
            memory.expect_answer(connection);
        }
        Ok(false)
    }

    /// How an access goes, unless it must wait. The peer is asked for what it waits for.
    fn choose_way(&mut self, id: u32) -> Result<Way, Full> {
        let Self { transport, state, .. } = self;
        let operation = &state.operations[id as usize];
        let peer = &mut state.peers[operation.peer];
        let (mixes_regions, carries_data) =
            transport.remote_memory(peer.path).map_or((false, false), |(it, _)| (it.revokes_all(), it.carries_data()));
        let Some((span, rights)) = simple_access(operation, carries_data) else { return Ok(Way::Frames) };
        if operation.flags.contains(OpFlags::FENCE) && peer.under_way > 0 {
            return Err(Full);
        }
        let has_taken_all = peer.stream.delivered == peer.stream.sent || transport.unread(peer) == Some(0);
        let (remote, operations) = (peer.remote.as_mut().ok_or(Full)?, peer.traffic.operations);
        if has_taken_all {
            remote.synced = operations;
        }
        let may_be_framed = operation.len <= SMALL_PAYLOAD_LEN && remote.frames_allowed > 0 && remote.under_way == 0;
        let question = match remote.keys.get(span.key) {
            None => Some(Header::new(kind::RESOLVE, 0, 0, span.key, 0)),
            Some(Resolution::Asked) => None,
            // The target says why.
            Some(Resolution::Unknown) => {
                remote.keys.forget(span.key);
                return Ok(Way::Frames);
            }
            Some(Resolution::Granted(grant)) => {
                let Some(handle) = grant.locate(&span, rights) else { return Ok(Way::Frames) };
                let fails_with_others = mixes_regions || remote.registration == handle.registration;
                if remote.under_way > 0 && !(fails_with_others && remote.revoked.is_empty()) {
                    return Err(Full);
                }
                if remote.is_in_order(operations, state.contexts[operation.origin.ctx].accesses_follow_messages) {
                    return Ok(Way::Device(handle));
                }
                (!may_be_framed && !remote.is_syncing).then(|| Header::new(kind::SYNC, 0, 0, operations, 0))
            }
        };
        if let Some(question) = question {
            if let Some((memory, connection)) = transport.remote_memory(peer.path) {
                memory.prepare_accesses(connection);
                memory.expect_answer(connection);
            }
            put_bytes(transport, (operation.peer, peer), question, &[])?;
        }
        let remote = peer.remote.as_mut().ok_or(Full)?;
        match question.map(|question| question.kind) {
            Some(kind::RESOLVE) => remote.keys.set(span.key, Resolution::Asked),
            Some(_) => remote.is_syncing = true,
            None => {}
        }
        remote.frames_allowed -= u32::from(may_be_framed);
        if may_be_framed { Ok(Way::Frames) } else { Err(Full) }
    }

    fn hand_to_device(&mut self, id: u32, handle: DeviceHandle) -> bool {
        let (operation, token) = (&self.state.operations[id as usize], Lender::Operation(id).into());
        let Some((memory, connection)) = self.transport.remote_memory(self.state.peers[operation.peer].path) else {
            return false;
        };
        let request = AtomicRequest::unpack(operation.header.a.get()).filter(|_| operation.header.kind == kind::ATOMIC);
        // SAFETY: the buffers are the engine's until the operation finishes, which waits for the device. An
        // inject's are during its call.
        unsafe {
            if let Some(AtomicRequest { datatype, op, .. }) = request {
                let mut values = Vec::new();
                memory::gather(&operation.source, &mut values);
                let (operand, compare) = values.split_at(operation.len.min(values.len()));
                let atomic = DeviceAtomic { datatype, op, operand, compare, result: operation.result.first().copied() };
                return memory.access(connection, DeviceAccess::Atomic(atomic), operation.descriptor, handle, token);
            }
            let is_read = operation.header.kind == kind::READ;
            let transfer = DeviceTransfer {
                is_read,
                segments: if is_read { &operation.result } else { &operation.source },
                len: operation.len,
                is_inject: operation.flags.contains(OpFlags::INJECT),
                awaits_delivery: !is_read && operation.flags.contains(OpFlags::DELIVERY_COMPLETE),
                data: operation.header.cq_data(),
            };
            memory.transfer(connection, &transfer, operation.descriptor, handle, token)
        }
    }
}

impl State {
    /// The peer has taken its operations up to this count.
    pub(super) fn synced(&mut self, id: PeerId, operations: u64) {
        let peer = &mut self.peers[id];
        if let Some(remote) = &mut peer.remote {
            (remote.synced, remote.is_syncing) = (remote.synced.max(operations.min(peer.traffic.operations)), false);
        }
    }

    /// How many injects to a peer are with the device, or wait to be repeated as frames.
    pub(super) fn injects_with_device(&self, id: PeerId) -> usize {
        let peer = &self.peers[id];
        let (under_way, revoked) =
            peer.remote.as_ref().map_or((0, &[][..]), |remote| (remote.injects, &remote.revoked));
        let waiting = revoked.iter().chain(&peer.requests).map(|&id| &self.operations[id as usize]);
        under_way + waiting.take_while(|it| it.was_revoked).filter(|it| it.flags.contains(OpFlags::INJECT)).count()
    }

    pub(super) fn peer_with_device_work(&self) -> Option<PeerId> {
        self.peers.iter().position(Peer::has_device_work).map(|index| PeerId(index as u32))
    }

    pub(super) fn device_finished(&mut self, id: u32, outcome: DeviceOutcome) {
        let operation = &mut self.operations[id as usize];
        if operation.awaits.contains(Awaits::INVALIDATION) {
            return self.advance(id, Awaits::INVALIDATION);
        }
        if matches!(outcome, DeviceOutcome::Done) {
            let (connection, len) = (self.peers[operation.peer].path.connection(), operation.len);
            self.count_access(id, connection, len);
        }
        self.end_access(id, outcome);
    }

    #[inline(always)]
    fn count_access(&mut self, id: u32, connection: Option<Connection>, len: usize) {
        if let Some(bytes) = connection.map(|connection| &mut self.route_bytes[connection.route()]) {
            let is_read = self.operations[id as usize].header.kind == kind::READ;
            *if is_read { &mut bytes.received } else { &mut bytes.sent } += len as u64;
        }
    }

    fn end_access(&mut self, id: u32, outcome: DeviceOutcome) {
        let operation = &mut self.operations[id as usize];
        let (peer, has_written) =
            (operation.peer, operation.header.has(flag::CQ_DATA) && matches!(outcome, DeviceOutcome::Done));
        self.peers[peer].writes_made = self.peers[peer].writes_made.wrapping_add(has_written.into());
        let Some(remote) = &mut self.peers[peer].remote else { return };
        remote.under_way -= 1;
        remote.injects -= usize::from(operation.flags.contains(OpFlags::INJECT));
        match outcome {
            DeviceOutcome::Done => self.by_device += 1,
            DeviceOutcome::Failed(fault) => operation.error = Some((*fault).into()),
            DeviceOutcome::Revoked => {
                remote.keys.forget(operation.spans[0].key);
                remote.revoked.push(id);
                operation.was_revoked = true;
            }
        }
        let is_idle = remote.under_way == 0;
        if !operation.was_revoked {
            self.advance(id, Awaits::DEVICE);
        }
        if is_idle {
            self.repeat_revoked(peer);
        }
    }

    fn repeat_revoked(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        while let Some(revoked) = peer.remote.as_mut().and_then(|remote| remote.revoked.pop()) {
            self.operations[revoked as usize].awaits = Awaits::START;
            peer.under_way -= 1;
            peer.requests.push_front(revoked);
        }
        // That also opens its short path again.
        self.list(id);
    }

    /// The peer's connection has closed, and with it all that its device was doing.
    pub(super) fn end_device_work(&mut self, peer: PeerId) {
        for number in self.rndvs_from(peer) {
            if std::mem::take(&mut self.rndvs[number as usize].is_pulling) {
                self.answer(peer, Answer::Rendezvous(number));
            }
        }
        if self.peers[peer].remote.as_ref().is_some_and(|remote| remote.can_repeat) {
            self.repeat_lost_accesses(peer);
        }
        let reason = "the connection ended during the access, which may have taken effect";
        for id in self.operations_of(peer) {
            if let Some(operation) = self.awaiting(peer, id, Awaits::DEVICE | Awaits::INVALIDATION) {
                if operation.awaits.contains(Awaits::DEVICE) {
                    operation.error = Some(Fault::new(ErrorKind::ConnectionReset, reason).into());
                }
                self.advance(id, Awaits::DEVICE | Awaits::INVALIDATION);
            }
        }
        self.peers[peer].remote = None;
        self.holders.forget(peer);
    }
}
