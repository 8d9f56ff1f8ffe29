//! What was accepted for a peer, kept until the peer acknowledges it so that it can be written again.

use std::collections::VecDeque;

use fabric_core::IoVec;
use fabric_engine::transport::{Payload, Token};
use smallvec::SmallVec;

use super::pool::{OWN_LEN, Pool};
use crate::wire::{PREFIX_LEN, Violation};

/// The most copied bytes, and the most lent segments, that wait for one peer's acknowledgement.
const MAX_COPIED: usize = 4 << 20;
const MAX_LOANS: usize = 4096;

/// Acknowledgements are never refused. A peer that lets this many more pile up answers none.
const MAX_EXCESS: usize = 1 << 20;

const MAX_WRITE_SEGMENTS: usize = 32;

/// Stands in for bytes that the peer has from another connection, and will skip on this one.
static FILLER: [u8; 4096] = [0; 4096];

/// The memory of one write.
pub(crate) type Segments = SmallVec<[IoVec; MAX_WRITE_SEGMENTS]>;

/// A stretch of the stream that lies in the caller's memory.
struct Loan {
    /// Its offset in the stream, and how many copied bytes the stream has before that.
    at: u64,
    copied_before: u64,
    memory: IoVec,
    token: Token,
    /// Whether its acknowledgement releases the token.
    is_last: bool,
    /// What `memory` points to once the loan has been reclaimed.
    copy: Option<Vec<u8>>,
}

impl Loan {
    fn end(&self) -> u64 {
        self.at + self.memory.len as u64
    }

    fn from(&self, offset: u64) -> IoVec {
        let skipped = (offset.saturating_sub(self.at) as usize).min(self.memory.len);
        IoVec { base: self.memory.base.wrapping_add(skipped), len: self.memory.len - skipped }
    }
}

/// The bytes from `acked` to `end`: those of the loans, and between them those of `copied`.
#[derive(Default)]
pub(crate) struct Outbound {
    copied: VecDeque<u8>,
    loans: VecDeque<Loan>,
    copied_ever: u64,
    acked: u64,
    /// How far the present connection has come, and how far any has.
    written: u64,
    most_written: u64,
    end: u64,
}

impl Outbound {
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn acked(&self) -> u64 {
        self.acked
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
        self.copied.extend(prefix);
        self.copied.extend(header);
        for segment in payload.segments.iter().filter(|segment| segment.len > 0) {
            // SAFETY: the caller vouches for it, and it is not null because it is not empty.
            self.copied.extend(unsafe { std::slice::from_raw_parts(segment.base, segment.len) });
        }
        self.copied_ever += len as u64;
        self.end += len as u64;
    }

    /// Appends a frame up to its payload.
    pub fn open_frame(&mut self, prefix: &[u8; PREFIX_LEN], header: &[u8], pool: &mut Pool) {
        // SAFETY: an empty payload has nothing to read.
        unsafe { self.copy(prefix, header, Payload::default(), pool) }
    }

    /// # Safety
    ///
    /// The payload can be read until it is released or reclaimed, or the stream is dropped.
    pub unsafe fn lend(&mut self, payload: Payload<'_>, token: Token) {
        let stretches = payload.segments.iter().copied().filter(|segment| segment.len > 0);
        // An empty payload is released too.
        for memory in stretches.chain((payload.len == 0).then(|| IoVec::from(&FILLER[..0]))) {
            let (at, copied_before) = (self.end, self.copied_ever);
            self.loans.push_back(Loan { at, copied_before, memory, token, is_last: false, copy: None });
            self.end += memory.len as u64;
        }
        if let Some(last) = self.loans.back_mut() {
            last.is_last = true;
        }
    }

    /// Copies what is still needed of a loan. After `false` there was no memory for that, and the
    /// stream must not be written again.
    pub fn reclaim(&mut self, token: Token) -> bool {
        let mut copied_all = true;
        for loan in self.loans.iter_mut().filter(|loan| loan.token == token && loan.copy.is_none()) {
            loan.is_last = false;
            let (needed, mut copy) = (loan.from(self.acked), Vec::new());
            if copy.try_reserve_exact(needed.len).is_err() {
                copied_all = false;
                continue;
            }
            // SAFETY: the lender vouched for it until now, and no loan is null.
            copy.extend_from_slice(unsafe { std::slice::from_raw_parts(needed.base, needed.len) });
            loan.at = loan.end() - needed.len as u64;
            loan.memory = IoVec::from(&loan.copy.insert(copy)[..]);
        }
        copied_all
    }

    /// Forgets what the peer has, up to `ack`.
    #[inline(always)]
    pub fn acknowledge(&mut self, ack: u64, release: impl FnMut(Token)) -> Result<(), Violation> {
        if ack <= self.acked { Ok(()) } else { self.retire(ack, release) }
    }

    fn retire(&mut self, ack: u64, mut release: impl FnMut(Token)) -> Result<(), Violation> {
        if ack > self.most_written {
            return Err(Violation::Malformed("an acknowledgement of bytes that were never written"));
        }
        self.acked = ack;
        while let Some(loan) = self.loans.front().filter(|loan| loan.end() <= ack) {
            if loan.is_last {
                release(loan.token);
            }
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

    /// Starts over for a new connection, and says from where.
    pub fn rewind(&mut self) -> u64 {
        self.written = self.acked;
        self.written
    }

    /// Adds the next bytes to write, which can be read until the stream changes.
    #[inline]
    pub fn gather(&self, segments: &mut Segments) {
        let mut offset = self.written;
        while offset < self.acked && segments.len() < MAX_WRITE_SEGMENTS {
            let len = (self.acked - offset).min(FILLER.len() as u64);
            segments.push(IoVec::from(&FILLER[..len as usize]));
            offset += len;
        }
        let mut index = self.loans.partition_point(|loan| loan.end() <= offset);
        while offset < self.end && segments.len() + 3 <= MAX_WRITE_SEGMENTS {
            let loan = self.loans.get(index);
            let from = self.copied.len() - self.copied_from(offset, loan);
            let to = from + loan.map_or(self.end, |loan| loan.at).saturating_sub(offset) as usize;
            let (front, back) = self.copied.as_slices();
            let split = front.len();
            let parts = [&front[from.min(split)..to.min(split)], &back[from.max(split) - split..to.max(split) - split]];
            let stretches = parts.into_iter().map(IoVec::from).chain(loan.map(|loan| loan.from(offset)));
            stretches.filter(|stretch| stretch.len > 0).for_each(|stretch| segments.push(stretch));
            offset = loan.map_or(self.end, Loan::end);
            index += 1;
        }
    }

    #[inline]
    pub fn advance(&mut self, written: usize) {
        self.written += written as u64;
        self.most_written = self.most_written.max(self.written);
    }

    /// Whether [`tidy`](Self::tidy) might give something back.
    #[inline]
    pub fn is_bulky(&self) -> bool {
        self.copied.capacity() > OWN_LEN || self.loans.capacity() > 0
    }

    pub fn tidy(&mut self, pool: &mut Pool) {
        pool.shrink(&mut self.copied);
        self.loans.shrink_to_fit();
    }
}
