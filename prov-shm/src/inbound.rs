//! The receiving side of a lane. Each label is read once and checked before it is used.

use std::slice;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use fabric_core::IoVec;
use fabric_engine::carrier::{ConnectionId, MAX_HEADER_LEN, MAX_SEGMENTS, Rkey, SMALL_PAYLOAD_LEN, Sink};

use crate::cpu;
use crate::direct::{Source, note_failure};
use crate::doorbell::{Drowse, Watch};
use crate::lane::{LARGE_LEN, Lane, Ring};
use crate::offer::{MAX_OFFERS, OfferState};
use crate::outbound::MAX_OFFER_LEN;
use crate::record::{BEGIN, CHUNK, FRAME, HEADER_OFFSET, LINE, OFFER, Record, SWITCH};
use crate::ring::{Corrupt, Lines, Reader};

/// One turn takes at most this many records, and stops once it has taken this many lines.
const TURN_RECORDS: usize = 32;
const TURN_LINES: usize = LARGE_LEN / LINE;

/// Enough turns to take everything that a lane can hold.
const TURNS_TO_EMPTY: usize = LARGE_LEN / LINE / (TURN_RECORDS - 1) + LARGE_LEN / SMALL_PAYLOAD_LEN + MAX_OFFERS + 4;

/// A record of this many lines is given back without waiting for the end of the turn.
const PROMPT_LINES: usize = 32;

/// How many lines ahead a reader that lags asks for inline frames.
const READ_AHEAD: usize = 8;

/// An offer is read into at most this many stretches. There are more only where its receive is too short.
const MAX_LANDINGS: usize = MAX_SEGMENTS + 1;

pub(crate) struct Inbound {
    ring: Reader<Ring>,
    pub connection: ConnectionId,
    /// What is still to come of a frame that has begun.
    due: usize,
    was_offered: bool,
    /// Whether its last run of inline frames filled a turn.
    is_lagging: bool,
    lane: Lane,
    other_ring: Reader<Ring>,
    data: Watch,
    /// The sender's process, while its memory may be readable.
    pub process: Option<libc::pid_t>,
    /// Whether it has had a turn since lanes last dozed off.
    pub was_heard: bool,
    /// An offer has ended, and what follows it waits for the sender, which must be interrupted.
    pub needs_sender: bool,
    /// Whether a large frame has begun since this was last cleared.
    pub has_large_frame: bool,
}

impl Inbound {
    pub fn new(connection: ConnectionId, lane: Lane, process: Option<libc::pid_t>) -> Self {
        let [ring, other_ring] = lane.rings().map(Reader::new);
        Self {
            ring,
            connection,
            due: 0,
            was_offered: false,
            is_lagging: false,
            lane,
            other_ring,
            data: Watch::default(),
            process,
            was_heard: true,
            needs_sender: false,
            has_large_frame: false,
        }
    }

    /// Delivers all that the lane holds.
    pub fn receive_remains(&mut self, sink: &mut impl Sink) -> Result<(), Corrupt> {
        for _ in 0..TURNS_TO_EMPTY {
            if !self.is_ready() {
                break;
            }
            self.receive(sink)?;
        }
        Ok(())
    }

    pub fn lane(&self) -> &Lane {
        &self.lane
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.ring.is_ready()
    }

    /// Delivers one turn's worth of records.
    #[inline(always)]
    pub fn receive(&mut self, sink: &mut impl Sink) -> Result<(), Corrupt> {
        // A record that comes alone should not pay for the set-up of a loop.
        let (ring, mut lines) = (self.ring.memory(), self.ring.lines(1));
        if self.due == 0
            && let Some((header, body)) = next_inline(ring, &mut lines)
        {
            sink.deliver(self.connection, header, body);
            self.ring.advance(1);
            if !self.ring.is_ready() {
                self.ring.release();
                return Ok(());
            }
        }
        self.receive_several(sink)
    }

    #[inline(never)]
    fn receive_several(&mut self, sink: &mut impl Sink) -> Result<(), Corrupt> {
        let (mut records_left, mut lines_left) = (TURN_RECORDS - 1, TURN_LINES);
        while records_left > 0 {
            if self.due == 0 && self.ring.peek().is_some_and(|label| Record::if_inline(label.into()).is_some()) {
                records_left -= self.receive_inline(records_left, sink);
            }
            let Some(label) = self.ring.peek().filter(|_| records_left > 0) else { break };
            records_left -= 1;
            let record = Record::from_label(label);
            self.receive_other(label, sink)?;
            // The application may post the next large message's receive first, which saves that a copy.
            if matches!(record.kind, CHUNK | OFFER) && self.due == 0 {
                break;
            }
            if record.lines() >= PROMPT_LINES {
                self.ring.release();
                let Some(left) = lines_left.checked_sub(record.lines()) else { break };
                lines_left = left;
            }
        }
        self.ring.release();
        Ok(())
    }

    #[inline(never)]
    fn receive_inline(&mut self, most: usize, sink: &mut impl Sink) -> usize {
        let (ring, mut lines) = (self.ring.memory(), self.ring.lines(most));
        // Lines that have not been written yet would have to be taken back, so only a reader that lags asks ahead.
        let mut ahead = ring.line(self.ring.next_line() + if self.is_lagging { READ_AHEAD } else { 0 });
        let mut next = || {
            cpu::prefetch(ahead);
            ahead = ahead.wrapping_add(LINE);
            next_inline(ring, &mut lines)
        };
        sink.deliver_all(self.connection, &mut std::iter::from_fn(&mut next));
        let count = lines.count();
        self.ring.advance(count);
        self.is_lagging = count == most;
        count
    }

    #[inline(never)]
    fn receive_other(&mut self, label: u32, sink: &mut impl Sink) -> Result<(), Corrupt> {
        let record = Record::from_label(label);
        // SAFETY: the record was located.
        let (header, body) = unsafe { parts(self.ring.memory(), self.ring.locate(record.lines())?, record) };
        // Otherwise the copy waits for the lines a few at a time. A stream of chunks is ahead by itself.
        for line in 1..if record.kind == FRAME { record.lines() } else { 0 } {
            cpu::prefetch(header.as_ptr().wrapping_add(line * LINE));
        }
        let may_start = self.due == 0 && header.len() <= MAX_HEADER_LEN;
        match record.kind {
            FRAME if may_start && body.len() <= SMALL_PAYLOAD_LEN => sink.deliver(self.connection, header, body),
            BEGIN | OFFER if may_start => {
                let (len, source) = announcement(record, body)?;
                sink.begin(self.connection, header, len);
                (self.due, self.has_large_frame, self.was_offered) = (len, true, source.is_some());
                if let Some(source) = source
                    && let Some(slot) = self.offers().iter().position(|it| it.take(source.seal_value()))
                {
                    self.read_offer(record, &source, slot, sink);
                    return Ok(());
                }
            }
            // It followed an offer that was not read whole, and will be written again.
            FRAME | OFFER if self.due > 0 && self.was_offered => {}
            CHUNK if (1..=self.due).contains(&body.len()) => {
                sink.absorb(self.connection, body);
                self.due -= record.body_len;
            }
            SWITCH if label == SWITCH => {
                self.ring.advance(1);
                self.ring.release();
                std::mem::swap(&mut self.ring, &mut self.other_ring);
                return Ok(());
            }
            _ => return Err(Corrupt("a record was malformed or out of place")),
        }
        self.ring.advance(record.lines());
        Ok(())
    }

    fn offers(&self) -> &[OfferState] {
        &self.lane.controls().sender.0.offers
    }

    /// Reads what it can of a payload from its sender, who writes the rest to the ring.
    #[inline(never)]
    fn read_offer(&mut self, record: Record, source: &Source, slot: usize, sink: &mut impl Sink) {
        let (len, began) = (self.due, Instant::now());
        for _ in 0..MAX_LANDINGS {
            let Some(process) = self.process.filter(|_| self.due > 0) else { break };
            let landing = sink.landing(self.connection);
            let room = IoVec { len: landing.len.min(self.due), ..landing };
            // SAFETY: a landing can be written until the next call on the sink.
            if let Err(error) = unsafe { source.read_into(process, len - self.due, room) } {
                note_failure(&mut self.process, &error);
                break;
            }
            sink.landed(self.connection, room.len);
            self.due -= room.len;
        }
        // First, because a sender that has seen the end can no longer salvage the record.
        self.ring.advance(record.lines());
        self.ring.release();
        let taken = (self.due < len || self.process.is_some()).then_some(len - self.due);
        self.needs_sender |= self.offers()[slot].finish(taken, began.elapsed()) || self.due > 0;
    }

    pub fn lines_read(&self) -> u64 {
        self.ring.position() + self.other_ring.position()
    }

    /// A number that changes while the sender polls with memory exposed.
    pub fn pulse(&self) -> u64 {
        self.lane.controls().sender.0.pulse.load(Relaxed)
    }

    pub fn sleep(&mut self, drowse: &mut Drowse) {
        self.data.sleep(&self.lane.controls().data.0.bell, drowse);
    }

    pub fn wake(&mut self) {
        self.data.wake(&self.lane.controls().data.0.bell);
    }

    pub fn stay_awake(&mut self) {
        self.data.poll(&self.lane.controls().data.0.bell);
    }
}

/// The header and the body of the next record, if that is an inline frame.
#[inline(always)]
fn next_inline<'a>(ring: &'a Ring, lines: &mut Lines<'_, Ring>) -> Option<(&'a [u8], &'a [u8])> {
    // SAFETY: an inline record has one line.
    lines.next_if(|line, label| Some(unsafe { parts(ring, line, Record::if_inline(label)?) }))
}

/// The length of the payload that a `BEGIN` or an `OFFER` announces, and where the latter's is.
pub(crate) fn announcement(record: Record, body: &[u8]) -> Result<(usize, Option<Source>), Corrupt> {
    let bad = Corrupt("a frame had a bad length");
    let (len, rkey) = body.split_first_chunk().ok_or(bad)?;
    let len = usize::try_from(u64::from_ne_bytes(*len)).ok().filter(|&len| len > SMALL_PAYLOAD_LEN).ok_or(bad)?;
    if record.kind == BEGIN {
        return if rkey.is_empty() { Ok((len, None)) } else { Err(bad) };
    }
    // The copy keeps the sender from changing it after the check.
    let source = Source::new(&Rkey::from_slice(rkey), len).filter(|_| len <= MAX_OFFER_LEN);
    Ok((len, Some(source.ok_or(Corrupt("an offer was malformed"))?)))
}

/// The header and the body of a record.
///
/// # Safety
///
/// The record's lines, from `line` on, lie in the ring.
#[inline(always)]
pub(crate) unsafe fn parts(ring: &Ring, line: usize, record: Record) -> (&[u8], &[u8]) {
    let start = ring.line(line);
    // SAFETY: the lines cover both parts. An honest sender leaves them alone until they are
    // released, and a sink expects no more of any other.
    unsafe {
        (
            slice::from_raw_parts(start.add(HEADER_OFFSET), record.header_len),
            slice::from_raw_parts(start.add(record.body_offset()), record.body_len),
        )
    }
}
