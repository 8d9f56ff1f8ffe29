//! Frames on their way out, and the completions of the send queues.

use std::time::Duration;

use fabric_core::{Fault, IoVec};
use fabric_engine::transport::{BRIEF_HEADER_LEN, BRIEF_PAYLOAD_LEN, Brief, Full, Payload, SMALL_PAYLOAD_LEN, Token};
use smallvec::SmallVec;

use super::lane::BATCH;
use super::link::{AccessLane, Link, LinkId, Stage};
use super::wire::{self, SLOT_LEN, Stamp};
use super::{Report, VerbsTransport, Wrapper};
use crate::device::Completions;
use crate::sys::*;

/// Sends to one peer are gathered into chains once this many have come with no poll between them.
const LONG_BURST: u32 = 16;

/// A longer send is worth a doorbell of its own.
const GATHER_MAX: usize = 1024;

/// How long the end of a burst waits, if the application makes no call.
const GATHER_DELAY: Duration = Duration::from_micros(100);

/// The most frames that wait for a connection or for send buffers.
const MAX_BACKLOG: usize = 64;

/// A frame that is not wholly posted.
pub struct Outgoing {
    kind: u8,
    header: SmallVec<[u8; 48]>,
    segments: SmallVec<[IoVec; 2]>,
    len: usize,
    /// How much of the payload has been posted.
    offset: usize,
    /// What the segments point to, unless they are lent.
    copy: Vec<u8>,
    token: Option<Token>,
}

// SAFETY: the segments are the frame's own copy, or are lent to the transport on whichever thread it runs.
unsafe impl Send for Outgoing {}

impl Outgoing {
    pub(super) fn lent(header: &[u8], Payload { segments, len }: Payload<'_>, token: Token) -> Self {
        let (header, segments, token) = (header.into(), segments.into(), Some(token));
        Self { kind: wire::WHOLE, header, segments, len, offset: 0, copy: Vec::new(), token }
    }

    /// # Safety
    ///
    /// The payload can be read during the call.
    pub(super) unsafe fn copied(header: &[u8], payload: Payload<'_>) -> Self {
        let mut outgoing = Self::lent(header, payload, Token(0));
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { outgoing.take_copy() };
        outgoing
    }

    pub(super) fn control(kind: u8, bytes: &[u8]) -> Self {
        Self { kind, token: None, ..Self::lent(bytes, Payload::default(), Token(0)) }
    }

    /// # Safety
    ///
    /// The payload can still be read.
    pub(super) unsafe fn take_copy(&mut self) {
        self.copy.reserve_exact(self.len);
        // SAFETY: the caller vouches for the payload, which fills the room.
        unsafe {
            Payload { segments: &self.segments, len: self.len }.copy_to(self.copy.as_mut_ptr());
            self.copy.set_len(self.len);
        }
        (self.segments, self.token) = (SmallVec::from_slice(&[self.copy[..].into()]), None);
    }

    pub(super) fn is_lent(&self) -> bool {
        self.token.is_some()
    }

    pub(super) fn is_lane_answer(&self) -> bool {
        self.kind == wire::LANE_ANSWER
    }

    /// Its header.
    pub fn header(&self) -> &[u8] {
        &self.header
    }

    /// Its payload.
    pub fn payload(&self) -> Payload<'_> {
        Payload { segments: &self.segments, len: self.len }
    }

    /// What it was lent under, if it was.
    pub fn token(&self) -> Option<Token> {
        self.token
    }

    /// Fills a slot with its next part, and gives that part's length and stamp.
    ///
    /// # Safety
    ///
    /// The payload can be read, and `slot` written for [`SLOT_LEN`] bytes.
    unsafe fn next_part(&mut self, slot: *mut u8, delivered: u32) -> (usize, Stamp) {
        let is_long = self.len > SMALL_PAYLOAD_LEN;
        let total = (self.len as u64).to_le_bytes();
        let (kind, header, total): (_, &[u8], &[u8]) = match (is_long, self.offset) {
            (false, _) => (self.kind, &self.header, &[]),
            (true, 0) => (wire::BEGIN, &self.header, &total),
            (true, _) => (wire::MORE, &[], &[]),
        };
        let (mut filled, mut skip) = (0, self.offset);
        let rest = self.segments.iter().map(|segment| {
            let skipped = skip.min(segment.len);
            skip -= skipped;
            IoVec { base: segment.base.wrapping_add(skipped), len: segment.len - skipped }
        });
        for part in [header.into(), total.into()].into_iter().chain(rest).filter(|part: &IoVec| part.len > 0) {
            let len = part.len.min(SLOT_LEN - filled);
            // SAFETY: the caller vouches for both, and the length is within them.
            unsafe { slot.add(filled).copy_from_nonoverlapping(part.base, len) };
            filled += len;
        }
        self.offset += filled - header.len() - total.len();
        (filled, Stamp { kind, header_len: header.len(), delivered })
    }
}

impl VerbsTransport {
    /// # Safety
    ///
    /// The payload can be read during the call.
    #[inline(always)]
    pub(super) unsafe fn send_on(&mut self, id: LinkId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        let parts = [header.into(), payload.segments.first().copied().unwrap_or(header.into())];
        let parts = &parts[..1 + usize::from(payload.len > 0)];
        let is_simple = payload.segments.len() < self.shape.cap.max_send_sge as usize;
        // SAFETY: the caller's promise is the one that is needed.
        unsafe {
            self.turn_to(id);
            if is_simple && self.send_inline(id, header.len(), parts) {
                return Ok(());
            }
            self.burst.1 = self.burst.1.saturating_add(1);
            self.send_by_slot(id, header, payload)
        }
    }

    /// One segment costs a driver less than two.
    #[inline(always)]
    pub(super) fn send_brief_on(&mut self, id: LinkId, frame: Brief<'_>) -> bool {
        let mut bytes = [0; BRIEF_HEADER_LEN + BRIEF_PAYLOAD_LEN];
        let whole = IoVec { base: bytes.as_mut_ptr(), len: BRIEF_HEADER_LEN + frame.payload_len() };
        self.turn_to(id);
        // SAFETY: any brief frame fits the bytes, which last for the call.
        unsafe {
            frame.copy_to(whole.base);
            self.send_inline(id, BRIEF_HEADER_LEN, &[whole])
        }
    }

    #[inline(always)]
    fn turn_to(&mut self, id: LinkId) {
        if self.burst.0 != id {
            self.end_burst();
            self.burst.0 = id;
        }
    }

    /// Has the driver copy a frame straight from `parts`, which need no registration. `false` declines.
    ///
    /// # Safety
    ///
    /// The one or two parts can be read during the call.
    #[inline(always)]
    unsafe fn send_inline(&mut self, id: LinkId, header_len: usize, parts: &[IoVec]) -> bool {
        let link = &mut self.links[id];
        let Link { stage: Stage::Ready, main: Some(lane), .. } = link else { return false };
        let fits = parts.iter().map(|part| part.len).sum::<usize>() <= lane.pair.inline_max;
        if !(fits && link.backlog.is_empty() && self.burst.1 < LONG_BURST && self.outbox.has_room(lane)) {
            return false;
        }
        let entry =
            |part: IoVec| ibv_sge { addr: part.base.expose_provenance() as u64, length: part.len as u32, lkey: 0 };
        let mut entries = [entry(parts[0]), entry(parts[parts.len() - 1])];
        let mut request = ibv_send_wr {
            sg_list: entries.as_mut_ptr(),
            num_sge: parts.len() as i32,
            opcode: IBV_WR_SEND_WITH_IMM,
            send_flags: IBV_SEND_INLINE,
            imm_data: Stamp { kind: wire::WHOLE, header_len, delivered: link.delivered }.pack(),
            ..Default::default()
        };
        self.outbox.number(lane, &mut request);
        // SAFETY: the caller vouches for the parts.
        let posted = unsafe { lane.pair.post_send(&mut request) };
        (link.last_frame, link.sent, link.is_fresh) = (lane.posted, link.sent.wrapping_add(1), false);
        self.burst.1 += 1;
        posted.unwrap_or_else(|error| self.lose_to_post(id, error));
        true
    }

    #[inline(never)]
    unsafe fn send_by_slot(&mut self, id: LinkId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        let Some(slot) = self.slot_for(id).or_else(|| self.make_room(id)) else {
            // SAFETY: the caller vouches for the payload.
            return self.enqueue(id, false, || unsafe { Outgoing::copied(header, payload) });
        };
        let (link, start, len) = (&mut self.links[id], self.outbox.slots.start(slot), header.len() + payload.len);
        assert!(len <= SLOT_LEN, "the engine lends what is longer than a route's copy_max");
        // SAFETY: as above, and both fit the slot.
        unsafe {
            start.copy_from_nonoverlapping(header.as_ptr(), header.len());
            payload.copy_to(start.add(header.len()));
        }
        let lane = link.main.as_mut().ok_or(Full)?;
        let stamp = Stamp { kind: wire::WHOLE, header_len: header.len(), delivered: link.delivered };
        self.outbox.add_send(lane, slot, len, stamp.pack());
        (link.last_frame, link.sent, link.is_fresh) = (lane.posted, link.sent.wrapping_add(1), false);
        let may_wait = self.burst.1 > LONG_BURST && len <= GATHER_MAX && self.outbox.chain_len() < BATCH;
        if !(may_wait && (self.gather_alarm.is_set() || self.gather_alarm.set(GATHER_DELAY))) {
            self.post_chain(id);
        }
        Ok(())
    }

    fn slot_for(&mut self, id: LinkId) -> Option<u32> {
        let link = &mut self.links[id];
        let is_next = link.backlog.is_empty();
        self.outbox.take_slot(link.ready_lane().filter(|_| is_next)?)
    }

    #[cold]
    fn make_room(&mut self, id: LinkId) -> Option<u32> {
        self.post_gathered();
        self.reap();
        self.slot_for(id)
    }

    /// Keeps a frame until the link can post it, if the link has to or may.
    pub(super) fn enqueue(&mut self, id: LinkId, is_lent: bool, frame: impl FnOnce() -> Outgoing) -> Result<(), Full> {
        let link = &mut self.links[id];
        // Another transport may have to take the frames over, and is sure to accept only one.
        let is_first = || link.backlog.iter().all(|frame| Wrapper::is_signal(frame.header()));
        let may_wait = if link.stage == Stage::Ready {
            is_lent
        } else {
            link.is_alive() && (self.patience.is_none() || is_first())
        };
        if !(std::mem::take(&mut link.is_fresh) || may_wait && link.backlog.len() < MAX_BACKLOG) {
            self.has_refused |= link.is_alive();
            return Err(Full);
        }
        link.sent = link.sent.wrapping_add(1);
        link.backlog.push_back(frame());
        self.advance(id);
        if !is_lent && self.links[id].is_listed {
            self.set_timer();
        }
        Ok(())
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
    pub(super) fn post_chain(&mut self, id: LinkId) {
        self.gather_alarm.cancel();
        if let Some(Err(error)) = self.links[id].main.as_mut().map(|lane| self.outbox.post(lane)) {
            self.lose_to_post(id, error);
        }
    }

    #[cold]
    pub(super) fn lose_to_post(&mut self, id: LinkId, error: std::io::Error) {
        self.lose(id, Fault::system(format!("is lost: {} refuses requests to it", self.port), error));
    }

    /// Posts as much of what the link has queued as there is room for.
    pub(super) fn advance(&mut self, id: LinkId) {
        self.post_gathered();
        let link = &mut self.links[id];
        let Link { stage: Stage::Ready, main: Some(lane), .. } = link else { return };
        let mut outcome = Ok(());
        while outcome.is_ok()
            && let Some(frame) = link.backlog.front_mut()
            && let Some(slot) = self.outbox.take_slot(lane)
        {
            // SAFETY: a lent payload can be read until it is released, and the slot is free.
            let (len, stamp) = unsafe { frame.next_part(self.outbox.slots.start(slot), link.delivered) };
            self.outbox.add_send(lane, slot, len, stamp.pack());
            link.last_frame = lane.posted;
            if frame.offset == frame.len {
                self.reports.extend(frame.token.map(|token| (id, Report::Released(token))));
                link.backlog.pop_front();
            }
            // The device starts on one chain while the next is copied, and inline slots come back.
            if self.outbox.chain_len() >= BATCH / 4 {
                outcome = self.outbox.post(lane);
            }
        }
        let piece_max = self.port.max_message as usize;
        outcome = outcome.and(self.outbox.post_jobs(lane, piece_max));
        let mut is_stalled = !(link.backlog.is_empty() && lane.jobs.is_empty());
        if let AccessLane::Open(lane) = &mut link.access {
            outcome = outcome.and(self.outbox.post_jobs(lane, piece_max));
            is_stalled |= !lane.jobs.is_empty();
        }
        if is_stalled && !std::mem::replace(&mut link.is_listed, true) {
            self.waiting.push_back(id);
        }
        outcome.unwrap_or_else(|error| self.lose_to_post(id, error));
    }

    #[inline(always)]
    pub(super) fn advance_waiting(&mut self) {
        for _ in 0..self.waiting.len() {
            let Some(id) = self.waiting.pop_front() else { break };
            self.links[id].is_listed = false;
            self.advance(id);
            self.has_room |= self.has_refused && !self.links[id].is_listed;
        }
    }

    /// Takes some completions of the send queues, and says whether there were any.
    pub(super) fn reap(&mut self) -> bool {
        let mut room = Completions::new();
        let completions = self.shape.sends.poll(&mut room);
        completions.iter().for_each(|completion| self.complete(completion));
        self.has_room |= self.has_refused && !completions.is_empty();
        !completions.is_empty()
    }

    fn complete(&mut self, completion: &ibv_wc) {
        let Some(&id) = self.by_pair.get(&completion.qp_num) else { return };
        let link = &mut self.links[id];
        let (lane, is_main) = match (&mut link.main, &mut link.access) {
            (Some(lane), _) if lane.pair.number == completion.qp_num => (lane, true),
            (_, AccessLane::Open(lane)) => (&mut **lane, false),
            _ => return,
        };
        if !lane.awaits(completion.wr_id) {
            return;
        }
        let is_refusal =
            matches!(completion.status, IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR);
        if is_refusal && !is_main {
            return self.revoke_accesses(id);
        }
        while let Some(job) = self.outbox.retire(lane, completion.wr_id) {
            let report = self.outbox.conclude(lane, job, completion.status == IBV_WC_SUCCESS);
            self.reports.extend(report.map(|report| (id, report)));
        }
        if completion.status != IBV_WC_SUCCESS && link.is_alive() {
            self.lose_to_status(id, completion);
        }
    }
}
