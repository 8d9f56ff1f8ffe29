//! What was accepted on a connection, kept until the peer acknowledges it so that it can be salvaged.

use std::collections::VecDeque;
use std::mem::MaybeUninit;

use fabric_core::IoVec;
use fabric_engine::carrier::{MAX_SEGMENTS, Payload, Salvage, Token};
use smallvec::SmallVec;

use super::pool::Pool;
use crate::wire::{Kind, PREAMBLE, PREFIX_LEN, Prefix, Violation, first_byte_for};

/// The most copied bytes, and the most loans, that wait for one peer's acknowledgement.
const MAX_COPIED: usize = 4 << 20;
const MAX_LOANS: usize = 4096;

/// Acknowledgements are never refused. A peer that lets this many more pile up answers none.
const MAX_EXCESS: usize = 1 << 20;

/// A frame up to this size is put together before it is appended.
const JOINED_LEN: usize = 96;

const MAX_WRITE_SEGMENTS: usize = 40;

/// The memory of one write.
pub(crate) type Segments = SmallVec<[IoVec; MAX_WRITE_SEGMENTS]>;

/// A payload that lies in the caller's memory until it is acknowledged.
struct Loan {
    /// Its offset in the stream, and how many copied bytes the stream has before that.
    at: u64,
    copied_before: u64,
    end: u64,
    segments: SmallVec<[IoVec; 2]>,
    token: Token,
}

/// The bytes from `acked` to `end`: those of the loans, and between them those of `copied`.
pub(crate) struct Outbound {
    copied: VecDeque<u8>,
    loans: VecDeque<Loan>,
    /// The frames that were lent but have been copied, by their ends. Each is released once it is written.
    copied_loans: VecDeque<(u64, Token)>,
    copied_ever: u64,
    acked: u64,
    written: u64,
    end: u64,
    /// The end of the last frame that the engine takes to have left the process.
    promised: u64,
}

impl Outbound {
    /// A stream that holds its preamble.
    pub fn new() -> Self {
        let (copied, end) = (PREAMBLE.into(), PREAMBLE.len() as u64);
        let (loans, copied_loans) = Default::default();
        Self { copied, loans, copied_loans, copied_ever: end, acked: 0, written: 0, end, promised: 0 }
    }

    /// Has the preamble, which has not been written yet, name a worker.
    pub fn call_worker(&mut self, worker: u8) {
        self.copied[0] = first_byte_for(worker);
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn has_loans(&self) -> bool {
        !self.loans.is_empty() || !self.copied_loans.is_empty()
    }

    #[inline(always)]
    pub fn unwritten(&self) -> u64 {
        self.end - self.written
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.copied.len() < MAX_COPIED && self.loans.len() < MAX_LOANS
    }

    pub fn is_overdrawn(&self) -> bool {
        self.copied.len() > MAX_COPIED + MAX_EXCESS
    }

    /// # Safety
    ///
    /// The payload can be read during the call.
    #[inline(always)]
    pub unsafe fn copy(&mut self, prefix: &[u8; PREFIX_LEN], header: &[u8], payload: Payload<'_>, pool: &mut Pool) {
        let len = PREFIX_LEN + header.len() + payload.len;
        if self.copied.capacity() - self.copied.len() < len {
            pool.grow(&mut self.copied, len);
        }
        // Each append costs more than a short copy.
        if len <= JOINED_LEN {
            let mut joined = MaybeUninit::<[u8; JOINED_LEN]>::uninit();
            let start = joined.as_mut_ptr().cast::<u8>();
            // SAFETY: the three parts fill `len` bytes, and the caller vouches for the payload.
            unsafe {
                start.cast::<[u8; PREFIX_LEN]>().write(*prefix);
                start.add(PREFIX_LEN).copy_from_nonoverlapping(header.as_ptr(), header.len());
                payload.copy_to(start.add(PREFIX_LEN + header.len()));
                self.copied.extend(std::slice::from_raw_parts(start, len));
            }
        } else {
            self.copied.extend(prefix);
            self.copied.extend(header);
            for segment in payload.segments.iter().filter(|segment| segment.len > 0) {
                // SAFETY: the caller vouches for it, and it is not null because it is not empty.
                self.copied.extend(unsafe { std::slice::from_raw_parts(segment.base, segment.len) });
            }
        }
        self.copied_ever += len as u64;
        self.end += len as u64;
    }

    /// Appends a frame up to its payload.
    pub fn open_frame(&mut self, prefix: &[u8; PREFIX_LEN], header: &[u8], pool: &mut Pool) {
        // SAFETY: an empty payload has nothing to read.
        unsafe { self.copy(prefix, header, Payload::default(), pool) }
    }

    /// The last frame counts as sent.
    #[inline(always)]
    pub fn promise(&mut self) {
        self.promised = self.end;
    }

    /// How much of what counts as sent the peer lacks, if its host has the stream up to `delivered`.
    pub fn undelivered(&self, delivered: u64) -> u64 {
        self.promised.saturating_sub(delivered.max(self.acked))
    }

    /// The last frame, which was copied, counts as lent until it is written.
    pub fn release_when_written(&mut self, token: Token) {
        self.copied_loans.push_back((self.end, token));
    }

    #[inline(always)]
    pub fn has_written_loan(&self) -> bool {
        self.copied_loans.front().is_some_and(|&(end, _)| end <= self.written)
    }

    /// The next of those frames that has been written. It counts as sent from now on.
    pub fn take_written_loan(&mut self) -> Option<Token> {
        let &(end, token) = self.copied_loans.front().filter(|_| self.has_written_loan())?;
        self.copied_loans.pop_front();
        self.promised = self.promised.max(end);
        Some(token)
    }

    /// # Safety
    ///
    /// The payload can be read until it is released or reclaimed, or the stream is dropped.
    pub unsafe fn lend(&mut self, payload: Payload<'_>, token: Token) {
        let (at, copied_before) = (self.end, self.copied_ever);
        self.end += payload.len as u64;
        self.loans.push_back(Loan { at, copied_before, end: self.end, segments: payload.segments.into(), token });
    }

    /// Goes on with a loan from `copy`, which has the same bytes and lasts as long.
    pub fn reclaim(&mut self, token: Token, copy: Payload<'_>) {
        if let Some(loan) = self.loans.iter_mut().find(|loan| loan.token == token) {
            loan.segments = copy.segments.into();
        }
    }

    /// Forgets what the peer has, up to `ack`.
    #[inline(always)]
    pub fn acknowledge(&mut self, ack: u64, release: impl FnMut(Token)) -> Result<(), Violation> {
        if ack <= self.acked { Ok(()) } else { self.retire(ack, release) }
    }

    fn retire(&mut self, ack: u64, mut release: impl FnMut(Token)) -> Result<(), Violation> {
        if ack > self.written {
            return Err(Violation::Malformed("an acknowledgement of bytes that were never written"));
        }
        self.acked = ack;
        while let Some(loan) = self.loans.front().filter(|loan| loan.end <= ack) {
            release(loan.token);
            self.loans.pop_front();
        }
        match self.copied_from(ack, self.loans.front()) {
            // Starting over keeps to the part of the buffer that is in the cache.
            0 => self.copied.clear(),
            kept => drop(self.copied.drain(..self.copied.len() - kept)),
        }
        Ok(())
    }

    /// How many copied bytes lie at `offset` and after it. `next` is the first loan that ends later.
    fn copied_from(&self, offset: u64, next: Option<&Loan>) -> usize {
        let around = |loan: &Loan| loan.at.saturating_sub(offset) + self.copied_ever - loan.copied_before;
        next.map_or(self.end - offset, around) as usize
    }

    /// Adds the next bytes to write, which can be read until the stream changes.
    #[inline]
    pub fn gather(&self, segments: &mut Segments) {
        let mut offset = self.written;
        let mut index = self.loans.partition_point(|loan| loan.end <= offset);
        while offset < self.end && segments.len() + 2 + MAX_SEGMENTS <= MAX_WRITE_SEGMENTS {
            let loan = self.loans.get(index);
            let from = self.copied.len() - self.copied_from(offset, loan);
            let to = from + loan.map_or(self.end, |loan| loan.at).saturating_sub(offset) as usize;
            let (front, back) = self.copied.as_slices();
            let split = front.len();
            let parts = [&front[from.min(split)..to.min(split)], &back[from.max(split) - split..to.max(split) - split]];
            segments.extend(parts.into_iter().filter(|part| !part.is_empty()).map(IoVec::from));
            if let Some(loan) = loan {
                let mut done = offset.saturating_sub(loan.at) as usize;
                for segment in &loan.segments {
                    if done < segment.len {
                        segments.push(IoVec { base: segment.base.wrapping_add(done), len: segment.len - done });
                    }
                    done = done.saturating_sub(segment.len);
                }
            }
            offset = loan.map_or(self.end, |loan| loan.end);
            index += 1;
        }
    }

    #[inline]
    pub fn advance(&mut self, written: usize) {
        self.written += written as u64;
    }

    pub fn tidy(&mut self, pool: &mut Pool) {
        pool.shrink(&mut self.copied);
        self.loans.shrink_to_fit();
        self.copied_loans.shrink_to_fit();
    }

    /// Gives up the frames that have not been acknowledged. If the peer has acknowledged part of a frame,
    /// which the protocol forbids, this stops where the rest makes no sense.
    pub fn salvage(mut self, salvage: &mut dyn Salvage) {
        let mut offset = self.acked.max(PREAMBLE.len() as u64);
        let mut bytes = &self.copied.make_contiguous()[(offset - self.acked) as usize..];
        while let Some((prefix, body)) = bytes.split_first_chunk()
            && let Ok(Prefix { kind, header_len, payload_len, .. }) = Prefix::decode(prefix)
            && let Some((header, body)) = body.split_at_checked(header_len)
            && let Some((payload, rest)) = body.split_at_checked(if kind.is_lent() { 0 } else { payload_len })
        {
            offset += (PREFIX_LEN + header_len + payload_len) as u64;
            bytes = rest;
            if kind.is_lent() {
                let Some(loan) = self.loans.pop_front() else { return };
                salvage.lent(loan.token);
            } else if let Some(&(_, token)) = self.copied_loans.front().filter(|&&(end, _)| end == offset) {
                salvage.lent(token);
                self.copied_loans.pop_front();
            } else if kind == Kind::Copied {
                salvage.begin(header, payload_len);
                if !payload.is_empty() {
                    salvage.absorb(payload);
                }
            }
        }
    }
}
