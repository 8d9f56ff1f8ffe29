//! From a peer's bytes, however they were cut, to frames in a sink.

use fabric_engine::transport::{MAX_HEADER_LEN, PeerId, SMALL_PAYLOAD_LEN, Sink};

use super::Outbound;
use crate::wire::{Kind, PREFIX_LEN, Prefix, Violation};

/// A frame up to this size is put together before it is delivered.
pub(crate) const MAX_STASH_LEN: usize = PREFIX_LEN + MAX_HEADER_LEN + SMALL_PAYLOAD_LEN;

/// With no traffic to carry it, an acknowledgement follows this many bytes, or in a pause that many.
const ACK_INTERVAL: u64 = 1 << 20;
const ACK_AT_REST: u64 = 512;

/// From this size on, a second read that lands a payload in place is cheaper than copying it.
const LARGE_PAYLOAD_LEN: usize = 96 << 10;

/// For how many frames after a large one another is expected.
const LARGE_MEMORY: u8 = 3;

#[derive(Default)]
pub(crate) struct Inbound {
    /// The offset of the next new byte.
    received: u64,
    /// The last acknowledgement that was put into the opposite stream.
    told: u64,
    owes_ack: bool,
    /// The start of a frame that cannot be handed on yet.
    stash: Vec<u8>,
    /// What is missing of the payload that the sink has begun, and whether that is lent.
    due: usize,
    is_lent: bool,
    large_credit: u8,
    has_ended: bool,
}

impl Inbound {
    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn due(&self) -> usize {
        self.due
    }

    pub fn expects_large_frame(&self) -> bool {
        self.large_credit > 0
    }

    /// Whether the peer has said goodbye.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn owes_ack(&self) -> bool {
        self.owes_ack
    }

    /// The acknowledgement for a frame that is being sent.
    #[inline(always)]
    pub fn tell(&mut self) -> u64 {
        (self.told, self.owes_ack) = (self.received, false);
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
        self.count_off(len);
    }

    /// Takes a buffer that [`resume`](Self::resume) began and new bytes continued.
    #[inline]
    pub fn feed(
        &mut self,
        mut bytes: &[u8],
        peer: PeerId,
        outbound: &mut Outbound,
        sink: &mut impl Sink,
    ) -> Result<(), Violation> {
        self.received += (bytes.len() - self.stash.len()) as u64;
        self.stash.clear();
        if self.due > 0 && !bytes.is_empty() {
            let (part, rest) = bytes.split_at(self.due.min(bytes.len()));
            sink.absorb(peer, part);
            self.count_off(part.len());
            bytes = rest;
        }
        while let Some((prefix, body)) = bytes.split_first_chunk() {
            let Prefix { kind, header_len, payload_len, ack } = Prefix::decode(prefix)?;
            outbound.acknowledge(ack, |token| sink.released(token))?;
            if matches!(kind, Kind::Ack | Kind::Goodbye) {
                self.has_ended = kind == Kind::Goodbye;
                bytes = if self.has_ended { &[] } else { body };
                continue;
            }
            let Some((header, body)) = body.split_at_checked(header_len) else { break };
            if let Some((payload, rest)) = body.split_at_checked(payload_len) {
                sink.deliver(peer, header, payload);
                self.finish_frame(kind == Kind::Lent);
                bytes = rest;
            } else if payload_len > SMALL_PAYLOAD_LEN {
                sink.begin(peer, header, payload_len);
                if !body.is_empty() {
                    sink.absorb(peer, body);
                }
                (self.due, self.is_lent) = (payload_len - body.len(), kind == Kind::Lent);
                bytes = &[];
            } else {
                break;
            }
            self.large_credit =
                if payload_len >= LARGE_PAYLOAD_LEN { LARGE_MEMORY } else { self.large_credit.saturating_sub(1) };
        }
        self.stash.extend_from_slice(bytes);
        Ok(())
    }

    fn count_off(&mut self, len: usize) {
        self.due -= len;
        if self.due == 0 {
            self.finish_frame(self.is_lent);
        }
    }

    #[inline(always)]
    fn finish_frame(&mut self, is_lent: bool) {
        self.owes_ack |= is_lent || self.received - self.told >= ACK_INTERVAL;
    }

    /// Whether [`tidy`](Self::tidy) would free memory here or at the peer.
    #[inline]
    pub fn is_bulky(&self) -> bool {
        self.stash.capacity() > 0 || self.received - self.told > ACK_AT_REST
    }

    pub fn tidy(&mut self) {
        self.stash.shrink_to_fit();
        self.owes_ack |= self.received - self.told > ACK_AT_REST;
    }
}
