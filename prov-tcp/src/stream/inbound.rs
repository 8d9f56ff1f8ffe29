//! From a peer's bytes, however they were cut, to frames in a sink.

use fabric_engine::carrier::{ConnectionId, MAX_HEADER_LEN, SMALL_PAYLOAD_LEN, Sink};

use super::Outbound;
use crate::wire::{Kind, PREFIX_LEN, Prefix, Violation, strip_preamble};

/// A frame up to this size is put together before it is delivered.
pub(crate) const MAX_STASH_LEN: usize = PREFIX_LEN + MAX_HEADER_LEN + SMALL_PAYLOAD_LEN;

/// With no traffic to carry it, an acknowledgement follows this many bytes. That is more than the engine's
/// window of credit, so that a stream of messages from a sender that has ended is never cut short by one.
const ACK_INTERVAL: u64 = 3 << 20;

/// From this size on, a second read that lands a payload in place is cheaper than copying it.
const LARGE_PAYLOAD_LEN: usize = 32 << 10;

/// For how many frames after a large one another is expected. One with a payload counts as several, since those of a
/// rendezvous have none.
const LARGE_MEMORY: u8 = 12;
const PAYLOAD_WEIGHT: u8 = 4;

#[derive(Default)]
pub(crate) struct Inbound {
    /// The offset of the next new byte.
    received: u64,
    /// Where the last whole frame ends. Only that is acknowledged, so that what a sender keeps starts with a frame.
    complete: u64,
    /// The last acknowledgement that was put into the opposite stream.
    told: u64,
    /// Whether one of the engine's frames has ended since then, and whether that must be told at once.
    has_untold_frame: bool,
    owes_ack: bool,
    /// The start of a frame that cannot be handed on yet.
    stash: Vec<u8>,
    /// What is missing of the payload that the sink has begun, and whether that is lent.
    due: usize,
    is_lent: bool,
    large_credit: u8,
    /// Reading stopped at the start of a message that had no receive.
    pub is_paused: bool,
}

impl Inbound {
    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn due(&self) -> usize {
        self.due
    }

    /// Where the payload that has begun ends, or else [`received`](Self::received).
    pub fn due_until(&self) -> u64 {
        self.received + self.due as u64
    }

    pub fn expects_large_frame(&self) -> bool {
        self.large_credit > 0
    }

    pub fn has_untold_frame(&self) -> bool {
        self.has_untold_frame
    }

    pub fn is_between_frames(&self) -> bool {
        self.complete == self.received
    }

    pub fn owes_ack(&self) -> bool {
        self.owes_ack
    }

    /// The acknowledgement for a frame that is being sent.
    #[inline(always)]
    pub fn tell(&mut self) -> u64 {
        (self.told, self.has_untold_frame, self.owes_ack) = (self.complete, false, false);
        self.told
    }

    /// Puts what is left of earlier bytes at the start of `buffer`, and returns where new ones go.
    #[inline]
    pub fn resume(&self, buffer: &mut [u8]) -> usize {
        if !self.stash.is_empty() {
            buffer[..self.stash.len()].copy_from_slice(&self.stash);
        }
        self.stash.len()
    }

    /// `len` bytes, no more than are due, went straight to the sink's landing.
    pub fn landed(&mut self, len: usize) {
        self.received += len as u64;
        self.count_off(len, 0);
    }

    /// Takes a buffer that [`resume`](Self::resume) began and new bytes continued.
    #[inline]
    pub fn feed(
        &mut self,
        mut bytes: &[u8],
        connection: ConnectionId,
        outbound: &mut Outbound,
        sink: &mut impl Sink,
    ) -> Result<(), Violation> {
        self.received += (bytes.len() - self.stash.len()) as u64;
        self.stash.clear();
        if self.complete == 0 {
            let Some(rest) = strip_preamble(bytes)? else {
                self.stash.extend_from_slice(bytes);
                return Ok(());
            };
            (self.complete, bytes) = (self.received - rest.len() as u64, rest);
        }
        if self.due > 0 && !bytes.is_empty() {
            let (part, rest) = bytes.split_at(self.due.min(bytes.len()));
            sink.absorb(connection, part);
            self.count_off(part.len(), rest.len());
            bytes = rest;
        }
        while let Some((prefix, body)) = bytes.split_first_chunk() {
            let Prefix { kind, header_len, payload_len, ack } = Prefix::decode(prefix)?;
            outbound.acknowledge(ack, |token| sink.released(connection, token))?;
            if kind == Kind::Ack {
                (self.complete, bytes) = (self.received - body.len() as u64, body);
                continue;
            }
            let Some((header, body)) = body.split_at_checked(header_len) else { break };
            if let Some((payload, mut rest)) = body.split_at_checked(payload_len) {
                // The frames of a burst mostly have the same prefix.
                let mut first = Some((header, payload));
                let next = || {
                    first.take().or_else(|| {
                        let (frame, after) = rest.strip_prefix(prefix)?.split_at_checked(header_len + payload_len)?;
                        rest = after;
                        Some(frame.split_at(header_len))
                    })
                };
                sink.deliver_all(connection, &mut std::iter::from_fn(next));
                self.finish_frame(kind == Kind::Lent, rest.len());
                bytes = rest;
            } else if payload_len > SMALL_PAYLOAD_LEN {
                sink.begin(connection, header, payload_len);
                if !body.is_empty() {
                    sink.absorb(connection, body);
                }
                (self.due, self.is_lent) = (payload_len - body.len(), kind == Kind::Lent);
                bytes = &[];
            } else {
                break;
            }
            self.large_credit = match payload_len {
                LARGE_PAYLOAD_LEN.. => LARGE_MEMORY,
                0 => self.large_credit.saturating_sub(1),
                _ => self.large_credit.saturating_sub(PAYLOAD_WEIGHT),
            };
        }
        self.stash.extend_from_slice(bytes);
        Ok(())
    }

    /// Takes the bare acknowledgements that the next `bytes` start with, as long as no sink need hear of
    /// them, and returns their length.
    pub fn take_acks(&mut self, bytes: &[u8], outbound: &mut Outbound) -> usize {
        if self.complete == 0 || self.complete != self.received || outbound.has_loans() {
            return 0;
        }
        let mut len = 0;
        while let Some(Ok(Prefix { kind: Kind::Ack, ack, .. })) = bytes[len..].first_chunk().map(Prefix::decode)
            && outbound.acknowledge(ack, |_| ()).is_ok()
        {
            len += PREFIX_LEN;
        }
        self.received += len as u64;
        self.complete = self.received;
        len
    }

    /// `beyond` bytes that have been received follow these `len`.
    fn count_off(&mut self, len: usize, beyond: usize) {
        self.due -= len;
        if self.due == 0 {
            self.finish_frame(self.is_lent, beyond);
        }
    }

    #[inline(always)]
    fn finish_frame(&mut self, is_lent: bool, beyond: usize) {
        (self.complete, self.has_untold_frame) = (self.received - beyond as u64, true);
        self.owes_ack |= is_lent || self.complete - self.told >= ACK_INTERVAL;
    }

    pub fn tidy(&mut self) {
        self.stash.shrink_to_fit();
    }
}
