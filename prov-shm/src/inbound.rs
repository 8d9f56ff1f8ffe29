//! The receiving side of a lane. Each label is read once and checked before it is used.

use std::slice;
use std::sync::atomic::Ordering::Relaxed;

use fabric_engine::transport::{MAX_HEADER_LEN, PeerId, SMALL_PAYLOAD_LEN, Sink};

use crate::doorbell::{Drowse, Watch};
use crate::lane::{LARGE_LEN, Lane, Ring};
use crate::record::{BEGIN, CHUNK, FRAME, HEADER_OFFSET, LINE, Record, SWITCH};
use crate::ring::{Corrupt, Reader};
use crate::switchboard::Line;

/// One turn takes at most this many records, and stops once it has taken this many lines.
const TURN_RECORDS: usize = 64;
const TURN_LINES: usize = LARGE_LEN / LINE;

/// Enough turns to take everything that a lane can hold.
pub(crate) const TURNS_TO_EMPTY: usize = LARGE_LEN / LINE / TURN_RECORDS + 2;

/// A record of this many lines is given back without waiting for the end of the turn.
const PROMPT_LINES: usize = 32;

pub(crate) struct Inbound {
    ring: Reader<Ring>,
    pub peer: PeerId,
    /// What is still to come of a frame that has begun.
    due: usize,
    lane: Lane,
    other_ring: Reader<Ring>,
    data: Watch,
    /// The connection that brought the lane.
    pub line: Line,
    /// The sender's process, while its memory may be readable.
    pub process: Option<libc::pid_t>,
}

impl Inbound {
    pub fn new(peer: PeerId, lane: Lane, line: Line, process: Option<libc::pid_t>) -> Self {
        let [ring, other_ring] = lane.rings().map(Reader::new);
        Self { ring, peer, due: 0, lane, other_ring, data: Watch::default(), line, process }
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
        let mut taken = 0;
        for _ in 0..TURN_RECORDS {
            let Some(label) = self.ring.peek() else { break };
            let record = Record::from_label(label);
            let lines = record.lines();
            let start = self.ring.memory().line(self.ring.locate(lines)?);
            // SAFETY: the record's lines cover both parts and lie in the ring. An honest sender
            // leaves them alone until they are released, and a sink expects no more of any other.
            let (header, body) = unsafe {
                (
                    slice::from_raw_parts(start.add(HEADER_OFFSET), record.header_len),
                    slice::from_raw_parts(start.add(record.body_offset()), record.body_len),
                )
            };
            if record.kind == FRAME
                && self.due == 0
                && header.len() <= MAX_HEADER_LEN
                && body.len() <= SMALL_PAYLOAD_LEN
            {
                sink.deliver(self.peer, header, body);
                self.ring.advance(lines);
            } else {
                self.receive_other(record, header, body, sink)?;
            }
            if lines >= PROMPT_LINES {
                self.ring.release();
                taken += lines;
                if taken >= TURN_LINES {
                    break;
                }
            }
        }
        self.ring.release();
        Ok(())
    }

    #[inline(never)]
    fn receive_other(
        &mut self,
        record: Record,
        header: &[u8],
        body: &[u8],
        sink: &mut impl Sink,
    ) -> Result<(), Corrupt> {
        match record.kind {
            BEGIN if self.due == 0 && header.len() <= MAX_HEADER_LEN => {
                let len = body.try_into().map(u64::from_ne_bytes).ok().and_then(|len| usize::try_from(len).ok());
                self.due = len.filter(|&len| len > SMALL_PAYLOAD_LEN).ok_or(Corrupt("a frame had a bad length"))?;
                sink.begin(self.peer, header, self.due);
            }
            CHUNK if (1..=self.due).contains(&body.len()) => {
                self.due -= body.len();
                sink.absorb(self.peer, body);
            }
            SWITCH if record.label() == SWITCH => {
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

    /// A number that changes while the sender polls with memory exposed.
    pub fn pulse(&self) -> u64 {
        self.lane.controls().pulse.0.load(Relaxed)
    }

    pub fn sleep(&mut self, drowse: &mut Drowse) {
        self.data.sleep(&self.lane.controls().data.0, drowse);
    }

    pub fn wake(&mut self) {
        self.data.wake(&self.lane.controls().data.0);
    }

    pub fn stay_awake(&mut self) {
        self.data.poll(&self.lane.controls().data.0);
    }
}
