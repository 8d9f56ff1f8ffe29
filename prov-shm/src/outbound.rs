//! The sending side of a lane.

mod loans;
mod offers;
mod salvage;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use fabric_engine::carrier::{Full, Inline, MAX_HEADER_LEN, Payload, SMALL_PAYLOAD_LEN};

use crate::copier::Copier;
use crate::cpu;
use crate::doorbell::{Drowse, Watch};
use crate::lane::{LARGE_LEN, Lane, Ring};
use crate::record::{FRAME, HEADER_OFFSET, LINE, Record, SWITCH};
use crate::ring::{Corrupt, Writer};
use loans::Loan;
pub(crate) use offers::MAX_LEN as MAX_OFFER_LEN;
use offers::Offers;

/// The least of a large ring that is used, and what all of an endpoint's may use before they shrink.
const MIN_WINDOW: usize = 32 << 10;
const BUSY_BUDGET: usize = 2 << 20;

/// How many lines ahead a sender takes from the receiver's cache. If each store of a burst had to
/// wait for its line, the two sides would fall into step at a few lines for each round trip.
const CLAIM_AHEAD: usize = 32;

/// The most lines that are taken back for an answer: those of the longest frame.
const MAX_ANSWER_LINES: usize = (SMALL_PAYLOAD_LEN + MAX_HEADER_LEN) / LINE + 1;

/// How many lines an idle poll takes back, which is about as many as a core fetches at once, and the most for one frame.
const CLAIM_STEP: usize = 12;
const MAX_CLAIMED_LINES: usize = 1024;

/// A lane that moves this many lines between two sweeps is busy.
const BUSY_LINES: u64 = 1024;

/// The end of a record in a lane.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Mark {
    is_large: bool,
    end: u64,
}

impl Mark {
    /// As of the rings' last refresh.
    fn is_unread(self, rings: [&Writer<Ring>; 2]) -> bool {
        let ring = rings[usize::from(rings[0].memory().is_large() != self.is_large)];
        ring.position() - (ring.unread_lines() as u64) < self.end
    }
}

pub(crate) struct Outbound {
    ring: Writer<Ring>,
    /// Whether it has a loan or is stopped, so that the short paths need only one test.
    is_blocked: bool,
    is_stopped: bool,
    /// Oldest first. There are several only if all were offered.
    loans: VecDeque<Loan>,
    offers: Option<Box<Offers>>,
    position_when_heard: u64,
    /// The lines, counted from the next, that idle polls have yet to take from the receiver's cache.
    to_claim: Range<usize>,
    lane: Lane,
    other_ring: Writer<Ring>,
    /// The size of a record that was refused, while there is still no room for it.
    refused: Option<usize>,
    corrupt: Option<Corrupt>,
    room: Watch,
    window: usize,
    /// Whether the large ring has pages.
    grown: bool,
    lines_at_sweep: u64,
    pulse: u64,
    copier: Copier,
}

impl Outbound {
    pub fn new(lane: Lane) -> Self {
        let [ring, other_ring] = lane.rings().map(Writer::new);
        Self {
            ring,
            is_blocked: false,
            is_stopped: false,
            loans: VecDeque::new(),
            offers: None,
            position_when_heard: 0,
            to_claim: 0..0,
            lane,
            other_ring,
            refused: None,
            corrupt: None,
            room: Watch::default(),
            window: LARGE_LEN,
            grown: false,
            lines_at_sweep: 0,
            pulse: 0,
            copier: Copier::default(),
        }
    }

    pub fn lane(&self) -> &Lane {
        &self.lane
    }

    /// The end of the last record.
    pub fn mark(&self) -> Mark {
        Mark { is_large: self.ring.memory().is_large(), end: self.ring.position() }
    }

    /// How many lines the receiver has not finished with.
    pub fn unread_lines(&mut self) -> usize {
        self.refresh();
        self.ring.unread_lines() + self.other_ring.unread_lines()
    }

    /// How many lines the receiver has finished with.
    pub fn lines_read(&mut self) -> u64 {
        self.lines_written() - self.unread_lines() as u64
    }

    /// Writes a frame if that takes no decision.
    ///
    /// # Safety
    ///
    /// The payload can be read.
    #[inline(always)]
    pub unsafe fn send_at_once(&mut self, header: &[u8], payload: Payload<'_>) -> bool {
        let record = frame(header, payload);
        let Some(line) = self.ring.place(record.lines()).filter(|_| !self.is_blocked) else { return false };
        if self.ring.clear_lines() > CLAIM_AHEAD {
            cpu::prefetch_to_write(self.ring.memory().line(line + CLAIM_AHEAD));
        }
        // SAFETY: the record was placed, and the caller vouches for the payload.
        unsafe { self.write(line, record, header, payload) };
        true
    }

    /// Writes an inline frame if that takes no decision.
    #[inline(always)]
    pub fn send_inline(&mut self, frame: Inline<'_>) -> bool {
        let Some(line) = self.ring.place_line().filter(|_| !self.is_blocked) else { return false };
        let start = self.ring.memory().line(line);
        if self.ring.clear_lines() > CLAIM_AHEAD {
            cpu::prefetch_to_write(start.wrapping_add(CLAIM_AHEAD * LINE));
        }
        self.ring.commit_line(
            Record::inline(frame.payload_len()).label(),
            #[inline(always)]
            // SAFETY: the line was placed, and an inline frame fits behind its stamp.
            || unsafe { frame.copy_to(start.add(HEADER_OFFSET)) },
        );
        true
    }

    /// Writes a frame of at most [`SMALL_PAYLOAD_LEN`] bytes.
    ///
    /// # Safety
    ///
    /// The payload can be read.
    pub unsafe fn send(&mut self, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        let record = frame(header, payload);
        let line = self.place_frame(record)?;
        // SAFETY: the record was placed, and the caller vouches for the payload.
        unsafe { self.write(line, record, header, payload) };
        Ok(())
    }

    /// Writes nothing more. Unfinished loans stay, to be salvaged.
    pub fn stop(&mut self) {
        (self.is_stopped, self.is_blocked) = (true, true);
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub fn has_loan(&self) -> bool {
        !self.loans.is_empty()
    }

    /// Whether it has something to write or has refused something.
    pub fn is_held_up(&self) -> bool {
        !self.is_stopped && (self.has_loan() || self.refused.is_some() || self.corrupt.is_some())
    }

    pub fn corrupt(&self) -> Option<Corrupt> {
        self.corrupt
    }

    /// Whether the last refusal still stands, or the receiver is busy with an offer.
    pub fn still_lacks_room(&mut self) -> bool {
        if self.has_offer() {
            return self.is_being_read();
        }
        if let Some(lines) = self.refused {
            self.refresh();
            self.refused.take_if(|_| large(&mut self.ring, &mut self.other_ring).fits(lines));
        }
        self.refused.is_some() && self.corrupt.is_none()
    }

    /// Something has come from the peer, which may well be answered as the last thing was.
    ///
    /// The peer has the next line in its cache, because it watches it, and its processor has fetched
    /// some more. Taking them back takes as long as sending them, and can overlap with whatever leads
    /// to the answer.
    #[inline(always)]
    pub fn expect_to_send(&mut self) {
        let written = self.ring.position().wrapping_sub(self.position_when_heard);
        self.position_when_heard = self.ring.position();
        let next = self.ring.memory().line(self.ring.next_line());
        if written > 0 {
            cpu::prefetch_to_write(next);
        }
        if written > 1 {
            for ahead in 1..self.ring.free_lines().min(MAX_ANSWER_LINES).min(written as usize) {
                cpu::prefetch_to_write(next.wrapping_add(ahead * LINE));
            }
        }
    }

    /// The next frame may well be as long as one of `len` bytes that has just been written. Its first line is left to
    /// the receiver, which watches that.
    #[inline(always)]
    pub fn plan_claims(&mut self, len: usize) {
        self.to_claim = 2..(len / LINE + 2).min(MAX_CLAIMED_LINES);
    }

    /// Takes some of those lines while there is nothing else to do, so that the next copy need not wait for them.
    /// Returns whether more are left.
    pub fn claim_ahead(&mut self) -> bool {
        let (next, free) = (self.ring.memory().line(self.ring.next_line()), self.ring.free_lines());
        self.to_claim.end = self.to_claim.end.min(free);
        for ahead in self.to_claim.by_ref().take(CLAIM_STEP) {
            cpu::prefetch_to_write(next.wrapping_add(ahead * LINE));
        }
        !self.to_claim.is_empty()
    }

    /// Shows the receiver that this side is polling.
    pub fn beat(&mut self) {
        self.pulse += 1;
        self.lane.controls().sender.0.pulse.store(self.pulse, Relaxed);
    }

    pub fn sleep(&mut self, drowse: &mut Drowse) {
        self.room.sleep(&self.lane.controls().room.0, drowse);
    }

    pub fn wake(&mut self) {
        self.room.wake(&self.lane.controls().room.0);
    }

    pub fn stay_awake(&mut self) {
        self.room.poll(&self.lane.controls().room.0);
    }

    pub fn is_grown(&self) -> bool {
        self.grown
    }

    /// Takes a share of the budget, as one of `grown` lanes that use their large rings.
    pub fn share_budget(&mut self, grown: usize) {
        self.window = (BUSY_BUDGET / grown.max(1).next_power_of_two()).clamp(MIN_WINDOW, LARGE_LEN);
        large(&mut self.ring, &mut self.other_ring).set_window(self.window / LINE);
    }

    /// Leaves the large ring if little has happened since the last sweep, and frees it once the
    /// receiver has followed. Returns whether a record was written.
    pub fn sweep(&mut self) -> bool {
        let was_busy = self.is_busy();
        self.lines_at_sweep = self.lines_written();
        if !self.grown || was_busy || self.is_stopped || self.is_held_up() {
            return false;
        }
        self.refresh();
        let on_large = self.ring.memory().is_large();
        if on_large && self.ring.is_drained() && self.other_ring.is_drained() {
            // The receiver may not poll for a long time, and needs only this record.
            self.lane.empty_large_ring();
            self.switch();
            return true;
        }
        if !on_large && self.other_ring.is_drained() {
            self.lane.empty_large_ring();
            self.grown = false;
        }
        false
    }

    fn lines_written(&self) -> u64 {
        self.ring.position() + self.other_ring.position()
    }

    fn is_busy(&self) -> bool {
        self.lines_written() - self.lines_at_sweep >= BUSY_LINES
    }

    fn place_frame(&mut self, record: Record) -> Result<usize, Full> {
        if self.is_blocked { Err(Full) } else { self.place(record) }
    }

    fn place(&mut self, record: Record) -> Result<usize, Full> {
        let lines = record.lines();
        if !self.ring.fits(lines) {
            self.refresh();
        }
        if !self.ring.memory().is_large() && (!self.ring.fits(lines) || self.is_busy()) && self.other_ring.fits(lines) {
            self.grown = true;
            self.switch();
        }
        let line = if self.corrupt.is_none() { self.ring.make_place(lines) } else { None };
        self.refused = line.is_none().then_some(lines);
        line.ok_or(Full)
    }

    fn switch(&mut self) {
        self.ring.commit(1, SWITCH);
        std::mem::swap(&mut self.ring, &mut self.other_ring);
    }

    /// The newer ring comes first, so that the two heads never leave a gap between what is unread.
    fn refresh(&mut self) {
        self.corrupt = self.corrupt.or(self.ring.refresh().and(self.other_ring.refresh()).err());
    }

    /// # Safety
    ///
    /// `record` was placed at `line` and describes the header and the payload, which can be read.
    #[inline(always)]
    unsafe fn write(&mut self, line: usize, record: Record, header: &[u8], payload: Payload<'_>) {
        let start = self.ring.memory().line(line);
        // SAFETY: the record's lines cover both parts.
        unsafe {
            match payload.segments {
                [only] if payload.len > LINE => {
                    self.copier.copy(only.base, start.add(record.body_offset()), payload.len)
                }
                _ => payload.copy_to(start.add(record.body_offset())),
            }
            // A wider load of words that were just stored would wait for all earlier stores, the ring's too.
            let (to, (words, rest)) = (start.add(HEADER_OFFSET), header.as_chunks());
            for (index, word) in words.iter().enumerate() {
                to.cast::<u64>().add(index).write_volatile(u64::from_ne_bytes(*word));
            }
            if !rest.is_empty() {
                to.add(size_of_val(words)).copy_from_nonoverlapping(rest.as_ptr(), rest.len());
            }
        }
        self.ring.commit(record.lines(), record.label());
    }
}

fn large<'a>(one: &'a mut Writer<Ring>, other: &'a mut Writer<Ring>) -> &'a mut Writer<Ring> {
    if one.memory().is_large() { one } else { other }
}

#[inline(always)]
fn frame(header: &[u8], payload: Payload<'_>) -> Record {
    assert!(header.len() <= MAX_HEADER_LEN && payload.len <= SMALL_PAYLOAD_LEN);
    Record { kind: FRAME, header_len: header.len(), body_len: payload.len }
}
