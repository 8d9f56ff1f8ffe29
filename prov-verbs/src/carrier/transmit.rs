//! Frames on their way out, and the completions of the send queues.

use std::io;
use std::time::Duration;

use fabric_core::{Fault, IoVec};
use fabric_engine::carrier::{Cause, ConnectionId, Full, INLINE_HEADER_LEN, Payload, Token};
use smallvec::SmallVec;
use zerocopy::IntoBytes;

use super::connection::{AccessLane, Connection, Stage};
use super::credit::Credit;
use super::immediate::Receives;
use super::jobs::is_refusal;
use super::lane::{BATCH, Held, Lane, Outbox};
use super::wire::{self, SLOT_LEN};
use super::worker::{Report, Worker};
use crate::device::Completions;
use crate::sys::*;

/// Sends on one connection are gathered into chains once this many have come with no poll between them.
const LONG_BURST: u32 = 16;

/// A longer send is worth a doorbell of its own.
const GATHER_MAX: usize = 1024;

/// How long the end of a burst waits, if the application makes no call.
const GATHER_DELAY: Duration = Duration::from_micros(100);

/// The request of an inline send. It is kept, because most of it never changes.
pub(super) struct InlineSend {
    request: ibv_send_wr,
    entries: [ibv_sge; 2],
}

// SAFETY: its pointers are followed only in the call that sets them.
unsafe impl Send for InlineSend {}

impl Default for InlineSend {
    fn default() -> Self {
        Self {
            request: ibv_send_wr { opcode: IBV_WR_SEND_WITH_IMM, ..Default::default() },
            entries: Default::default(),
        }
    }
}

/// A lent payload of several slots that is not wholly posted.
pub(super) struct Loan {
    pub token: Token,
    pub segments: SmallVec<[IoVec; 2]>,
    len: usize,
    /// How much of it has been posted.
    offset: usize,
}

// SAFETY: the segments are lent to the carrier on whichever thread it runs.
unsafe impl Send for Loan {}

impl Loan {
    /// Fills `slot` after its first `filled` bytes with the next part, and says how full it is then.
    ///
    /// # Safety
    ///
    /// The payload can be read, and `slot` written for [`SLOT_LEN`] bytes.
    unsafe fn fill(&mut self, slot: *mut u8, mut filled: usize) -> usize {
        let mut skip = self.offset;
        for segment in &self.segments {
            let skipped = skip.min(segment.len);
            let len = (segment.len - skipped).min(SLOT_LEN - filled);
            if len > 0 {
                // SAFETY: the caller vouches for both, and the length is within them.
                unsafe { slot.add(filled).copy_from_nonoverlapping(segment.base.add(skipped), len) };
            }
            (skip, filled, self.offset) = (skip - skipped, filled + len, self.offset + len);
        }
        filled
    }
}

impl Outbox {
    pub(super) fn take_credited_slot(&mut self, lane: &mut Lane, credit: &Credit) -> Option<u32> {
        if credit.can_send() { self.take_slot(lane) } else { None }
    }

    /// Chains as much of the rest of `loan` as there is room for, and says whether that was all.
    fn add_rest(&mut self, lane: &mut Lane, loan: &mut Loan, credit: &mut Credit) -> io::Result<bool> {
        while loan.offset < loan.len {
            // The device starts on one chain while the next is copied.
            if self.chain_len() >= BATCH / 4 {
                self.post(lane)?;
            }
            let Some(slot) = self.take_credited_slot(lane, credit) else { return Ok(false) };
            // SAFETY: a lent payload can be read until it is released, and the slot is free.
            let len = unsafe { loan.fill(self.slots.start(slot), 0) };
            self.add_send(lane, slot, len, credit.stamp(wire::MORE, 0));
        }
        self.hold(lane, Held::Loan(loan.token));
        Ok(true)
    }
}

impl Worker {
    /// Posts a frame that fits a slot. With a `token`, its completion is reported as a release.
    ///
    /// # Safety
    ///
    /// The payload can be read during the call.
    #[inline(always)]
    pub(super) unsafe fn send_small(
        &mut self,
        id: ConnectionId,
        header: &[u8],
        payload: Payload<'_>,
        token: Option<Token>,
    ) -> Result<(), Full> {
        // SAFETY: the caller vouches for the payload.
        unsafe {
            let is_posted = match payload.segments {
                _ if self.is_long_burst(id) || header.is_empty() || self.connections[id].unbound.is_some() => false,
                _ if payload.len == 0 => self.post_inline(id, header.len(), &[header.into()], token),
                &[segment] if self.shape.cap.max_send_sge > 1 => {
                    self.post_inline(id, header.len(), &[header.into(), segment], token)
                }
                _ => false,
            };
            if is_posted { Ok(()) } else { self.send_by_slot(id, header, payload, token) }
        }
    }

    /// Posts an inline frame as one segment, which costs a driver less than two. `false` declines.
    #[inline(always)]
    pub(super) fn post_joined(&mut self, id: ConnectionId, frame: &[u8], token: Option<Token>) -> bool {
        // SAFETY: the frame is borrowed for the call.
        !self.is_long_burst(id) && unsafe { self.post_inline(id, INLINE_HEADER_LEN, &[frame.into()], token) }
            || self.gather_joined(id, frame, token)
    }

    #[inline(never)]
    fn gather_joined(&mut self, id: ConnectionId, frame: &[u8], token: Option<Token>) -> bool {
        let (header, payload) = frame.split_at(INLINE_HEADER_LEN);
        let payload = Payload { segments: &[payload.into()], len: payload.len() };
        // SAFETY: the frame is borrowed for the call.
        unsafe { self.send_by_slot(id, header, payload, token) }.is_ok()
    }

    /// Whether a send is to be gathered. One on another connection starts a new burst.
    #[inline(always)]
    fn is_long_burst(&mut self, id: ConnectionId) -> bool {
        if self.burst.0 != id {
            self.end_burst();
            self.burst.0 = id;
        }
        self.burst.1 >= LONG_BURST
    }

    /// Has the driver copy a frame straight from `parts`, which need no registration. `false` declines.
    ///
    /// # Safety
    ///
    /// The one or two parts can be read during the call.
    #[inline(always)]
    unsafe fn post_inline(
        &mut self,
        id: ConnectionId,
        header_len: usize,
        parts: &[IoVec],
        token: Option<Token>,
    ) -> bool {
        let connection = &mut self.connections[id];
        let Connection { stage: Stage::Ready, main: Some(lane), loan: None, credit, .. } = connection else {
            return false;
        };
        if parts.iter().map(|part| part.len).sum::<usize>() > lane.pair.inline_max
            || !self.outbox.has_room(lane)
            || !credit.can_send()
        {
            return false;
        }
        let InlineSend { request, entries } = &mut self.inline_send;
        for (entry, part) in entries.iter_mut().zip(parts) {
            (entry.addr, entry.length) = (part.base.expose_provenance() as u64, part.len as u32);
        }
        (request.sg_list, request.num_sge) = (entries.as_mut_ptr(), parts.len() as i32);
        (request.send_flags, request.imm_data) = (IBV_SEND_INLINE, credit.stamp(wire::WHOLE, header_len));
        if let Some(token) = token {
            self.outbox.count(lane, request);
            self.outbox.signal(lane, request, Held::Loan(token));
        } else {
            self.outbox.number(lane, request);
            connection.last_sent = lane.posted;
        }
        connection.sent = connection.sent.wrapping_add(1);
        self.burst.1 += 1;
        // SAFETY: the caller vouches for the parts.
        if let Err(error) = unsafe { lane.pair.post_send(request) } {
            self.lose_to_post(id, error);
        }
        true
    }

    #[inline(never)]
    unsafe fn send_by_slot(
        &mut self,
        id: ConnectionId,
        header: &[u8],
        payload: Payload<'_>,
        token: Option<Token>,
    ) -> Result<(), Full> {
        let len = header.len() + payload.len;
        assert!(len <= SLOT_LEN, "the engine lends what is longer than copy_max");
        let slot = self.slot_for(id).or_else(|| self.make_room(id)).ok_or(Full)?;
        let (connection, start) = (&mut self.connections[id], self.outbox.slots.start(slot));
        // SAFETY: the caller vouches for the payload, and both fit the slot.
        unsafe {
            start.copy_from_nonoverlapping(header.as_ptr(), header.len());
            payload.copy_to(start.add(header.len()));
        }
        let lane = connection.main.as_mut().ok_or(Full)?;
        self.outbox.add_send(lane, slot, len, connection.credit.stamp(wire::WHOLE, header.len()));
        match token {
            Some(token) => self.outbox.hold(lane, Held::Loan(token)),
            None => connection.last_sent = lane.posted,
        }
        connection.sent = connection.sent.wrapping_add(1);
        self.burst.1 = self.burst.1.saturating_add(1);
        let may_wait = self.burst.1 > LONG_BURST
            && len <= GATHER_MAX
            && self.outbox.chain_len() < BATCH
            && connection.credit.can_send();
        if !(may_wait && (self.gather_timer.is_set() || self.gather_timer.set(GATHER_DELAY))) {
            self.post_chain(id);
        }
        Ok(())
    }

    /// Starts a frame of several slots. Nothing else is accepted until it is wholly posted.
    ///
    /// # Safety
    ///
    /// As for [`Carrier::lend`](fabric_engine::Carrier::lend).
    pub(super) unsafe fn lend_large(
        &mut self,
        id: ConnectionId,
        header: &[u8],
        Payload { segments, len }: Payload<'_>,
        token: Token,
    ) -> Result<(), Full> {
        let total = (len as u64).to_le_bytes();
        assert!(header.len() + total.len() < SLOT_LEN, "a header is at most MAX_HEADER_LEN long");
        self.post_gathered();
        let slot = self.slot_for(id).or_else(|| self.make_room(id)).ok_or(Full)?;
        let (connection, start) = (&mut self.connections[id], self.outbox.slots.start(slot));
        let lane = connection.main.as_mut().ok_or(Full)?;
        let mut loan = Loan { token, segments: segments.into(), len, offset: 0 };
        // SAFETY: the caller vouches for the payload, and what precedes it fits the free slot.
        let filled = unsafe {
            start.copy_from_nonoverlapping(header.as_ptr(), header.len());
            start.add(header.len()).copy_from_nonoverlapping(total.as_ptr(), total.len());
            loan.fill(start, header.len() + total.len())
        };
        self.outbox.add_send(lane, slot, filled, connection.credit.stamp(wire::BEGIN, header.len()));
        connection.sent = connection.sent.wrapping_add(1);
        let added = self.outbox.add_rest(lane, &mut loan, &mut connection.credit);
        match added.and_then(|is_whole| self.outbox.post(lane).map(|()| is_whole)) {
            Ok(true) => {}
            Ok(false) => {
                connection.loan = Some(Box::new(loan));
                self.advance(id);
            }
            Err(error) => self.lose_to_post(id, error),
        }
        Ok(())
    }

    fn slot_for(&mut self, id: ConnectionId) -> Option<u32> {
        let Connection { stage: Stage::Ready, main: Some(lane), loan: None, credit, unbound, .. } =
            &mut self.connections[id]
        else {
            return None;
        };
        let slot = self.outbox.take_credited_slot(lane, credit)?;
        if unbound.is_some() && !self.bind_window(id) {
            self.outbox.give_back(self.connections[id].main.as_mut()?, slot);
            return None;
        }
        Some(slot)
    }

    #[cold]
    fn make_room(&mut self, id: ConnectionId) -> Option<u32> {
        self.post_gathered();
        self.reap();
        let slot = self.slot_for(id);
        self.is_awaited |= slot.is_none();
        if slot.is_none() && !self.connections[id].credit.can_send() {
            self.await_peer(id);
        }
        slot
    }

    #[inline(always)]
    pub(super) fn end_burst(&mut self) {
        self.post_gathered();
        self.burst.1 = 0;
    }

    /// Between calls, a chain can only be that of the burst.
    #[inline(always)]
    pub(super) fn post_gathered(&mut self) {
        if self.outbox.chain_len() > 0 {
            self.post_chain(self.burst.0);
        }
    }

    #[inline(never)]
    pub(super) fn post_chain(&mut self, id: ConnectionId) {
        self.gather_timer.cancel();
        if let Some(Err(error)) = self.connections[id].main.as_mut().map(|lane| self.outbox.post(lane)) {
            self.lose_to_post(id, error);
        }
    }

    #[cold]
    pub(super) fn lose_to_post(&mut self, id: ConnectionId, error: io::Error) {
        let fault = Fault::system(format!("is lost: {} refuses requests to it", self.port), error);
        self.lose(id, Cause::Unreachable, fault);
    }

    /// Posts as much of what waits on a connection as there is room for.
    pub(super) fn advance(&mut self, id: ConnectionId) {
        self.post_gathered();
        let posted = self.post_waiting(id);
        let connection = &self.connections[id];
        if matches!(posted, Ok(false)) && (!connection.credit.can_send() || connection.access.lacks_receives()) {
            self.await_peer(id);
        }
        match posted {
            Ok(true) => {}
            Ok(false) if std::mem::replace(&mut self.connections[id].is_listed, true) => {}
            Ok(false) => self.waiting.push_back(id),
            Err(error) => self.lose_to_post(id, error),
        }
    }

    /// Says whether nothing is left.
    fn post_waiting(&mut self, id: ConnectionId) -> io::Result<bool> {
        let (connection, outbox) = (&mut self.connections[id], &mut self.outbox);
        let Connection { stage: Stage::Ready, main: Some(lane), credit, .. } = connection else { return Ok(true) };
        let controls =
            [(wire::LANE_REQUEST, &mut connection.lane_request), (wire::LANE_ANSWER, &mut connection.lane_answer)];
        let mut is_done = true;
        for (kind, owed) in controls {
            owed.take_if(|end| outbox.add_control(lane, credit, kind, end.as_bytes()));
            is_done &= owed.is_none();
        }
        // Both are of the lanes that the messages above tell of, and so follow them.
        if let Some(access) = connection.access.any().filter(|it| it.receives == Receives::Wanted) {
            is_done = is_done && outbox.add_control(lane, credit, wire::RECEIVES, &0u32.to_le_bytes());
            access.receives = if is_done { Receives::Requested } else { Receives::Wanted };
        }
        if let Some(responder) = connection.responder.as_mut().filter(|it| it.ungranted > 0) {
            is_done = is_done && outbox.add_control(lane, credit, wire::RECEIVES, &responder.ungranted.to_le_bytes());
            responder.ungranted = if is_done { 0 } else { responder.ungranted };
        }
        if let Some(loan) = &mut connection.loan
            && outbox.add_rest(lane, loan, credit)?
        {
            connection.loan = None;
        }
        if credit.is_owed && outbox.has_room(lane) {
            outbox.add_empty_send(lane, credit.stamp(wire::CREDIT, 0), false);
        }
        let piece_max = self.port.max_message as usize;
        outbox.post_jobs(lane, piece_max)?;
        is_done &= connection.loan.is_none() && lane.jobs.is_empty() && !credit.is_owed;
        if let AccessLane::Open(lane) = &mut connection.access
            && !lane.is_revoked
        {
            outbox.post_jobs(lane, piece_max)?;
            is_done &= lane.jobs.is_empty();
        }
        Ok(is_done)
    }

    #[inline(always)]
    pub(super) fn advance_waiting(&mut self) {
        for _ in 0..self.waiting.len() {
            let Some(id) = self.waiting.pop_front() else { break };
            self.connections[id].is_listed = false;
            self.advance(id);
            self.has_news |= self.is_awaited && !self.connections[id].is_listed;
        }
    }

    /// Takes some completions of the send queues, and says whether there were any.
    pub(super) fn reap(&mut self) -> bool {
        let mut room = Completions::new();
        let completions = self.shape.sends.poll(&mut room);
        for completion in &*completions {
            self.complete(completion);
        }
        self.has_news |= self.is_awaited && !completions.is_empty();
        !completions.is_empty()
    }

    fn complete(&mut self, completion: &ibv_wc) {
        let Some(&id) = self.by_pair.get(&completion.qp_num) else { return };
        let connection = &mut self.connections[id];
        let (lane, is_main) = match (&mut connection.main, &mut connection.access) {
            (Some(lane), _) if lane.pair.number == completion.qp_num => (lane, true),
            (_, AccessLane::Open(lane)) => (&mut **lane, false),
            _ => return,
        };
        if !lane.awaits(completion.wr_id) {
            return;
        }
        let has_succeeded = completion.status == IBV_WC_SUCCESS;
        lane.is_revoked |= !is_main && is_refusal(completion.status);
        if has_succeeded && is_main {
            connection.acknowledged = completion.wr_id;
        }
        while let Some(held) = self.outbox.retire(lane, completion.wr_id) {
            let report = match held {
                Held::Loan(token) if has_succeeded => Some(Report::Released(token)),
                Held::Access(token) => lane.report(token, completion.status),
                Held::Job => {
                    lane.posted_jobs.pop_front().and_then(|job| self.outbox.conclude(lane, job, completion.status))
                }
                _ => None,
            };
            if let Some(report) = report {
                self.reports.push_back((id, report));
            }
        }
        if lane.is_revoked {
            // qedr's library would follow a later completion to the pair that it has freed.
            if lane.outstanding() == 0 {
                self.drop_access_lane(id);
            }
        } else if !has_succeeded && connection.stage != Stage::Ended {
            self.note_status(completion.status);
            self.lose_to_status(id, completion);
        }
    }
}
