//! Payloads that are too long for one record, and stay in the caller's memory until they have gone.

use fabric_core::IoVec;
use fabric_engine::carrier::{Full, MAX_HEADER_LEN, MAX_RKEY_LEN, MAX_SEGMENTS, Payload, Token};
use smallvec::SmallVec;

use super::offers::Offer;
use super::{Mark, Outbound};
use crate::copier::Copier;
use crate::lane::{LARGE_LEN, Lane};
use crate::record::{BEGIN, CHUNK, LINE, OFFER, Record};

/// The parts in which a loan travels, so that the receiver copies one while the sender copies the next.
const MIN_CHUNK: usize = 8 << 10;
const MAX_CHUNK: usize = 32 << 10;

/// How many loans and bare frames can follow an offer.
const MAX_FOLLOWERS: usize = 15;

/// A payload that has not all gone, or a bare frame behind one. Others can follow only while it is offered.
#[derive(Default)]
pub(super) struct Loan {
    /// What is left, last first.
    segments: SmallVec<[IoVec; MAX_SEGMENTS]>,
    pub len: usize,
    chunk: usize,
    /// A bare frame has none.
    pub token: Option<Token>,
    /// Kept by one that follows another, in case its record becomes void.
    pub header: SmallVec<[u8; 32]>,
    /// The end of its last record, unless it has none that counts.
    pub end: Option<Mark>,
    pub offer: Option<Offer>,
}

impl Outbound {
    /// Starts a longer frame, which [`push`](Self::push) finishes. With a value for a `seal`, it may be offered.
    ///
    /// # Safety
    ///
    /// The payload can be read until `push` returns the token, or it is reclaimed, or this is dropped.
    pub unsafe fn lend(
        &mut self,
        header: &[u8],
        payload: Payload<'_>,
        token: Token,
        seal: Option<u64>,
    ) -> Result<(), Full> {
        assert!(header.len() <= MAX_HEADER_LEN);
        let follows = seal.is_some() && self.takes_further_offer(payload);
        let longest = Record { kind: OFFER, header_len: header.len(), body_len: size_of::<u64>() + MAX_RKEY_LEN };
        let line = if follows { self.place(longest) } else { self.place_frame(longest) }?;
        let (offer, rkey) = self.choose_way(payload, seal).unzip();
        // SAFETY: the longest such record was placed.
        unsafe { self.announce(line, header, payload.len, rkey.as_deref()) };
        let (segments, len, end) = (last_segments(payload, payload.len), payload.len, Some(self.mark()));
        let chunk = (len / 8).next_multiple_of(LINE).clamp(MIN_CHUNK, MAX_CHUNK);
        let header = if follows { SmallVec::from_slice(header) } else { SmallVec::new() };
        self.loans.reserve_exact(1);
        self.loans.push_back(Loan { segments, len, chunk, token: Some(token), header, end, offer });
        self.is_blocked = true;
        Ok(())
    }

    /// Whether a record can be written behind offers that are open.
    pub fn takes_follower(&self) -> bool {
        self.last_slot().is_some() && self.loans.len() <= MAX_FOLLOWERS && !self.is_stopped
    }

    /// Writes a frame with no payload as a [follower](Self::takes_follower). It is lost if this process dies before the
    /// offers have been read.
    pub fn follow(&mut self, header: &[u8]) -> Result<(), Full> {
        let (end, header) = (Some(self.write_bare(header)?), SmallVec::from_slice(header));
        self.loans.push_back(Loan { header, end, ..Loan::default() });
        Ok(())
    }

    fn write_bare(&mut self, header: &[u8]) -> Result<Mark, Full> {
        let record = super::frame(header, Payload::default());
        let line = self.place(record)?;
        // SAFETY: the record was placed, and there is no payload.
        unsafe { self.write(line, record, header, Payload::default()) };
        Ok(self.mark())
    }

    /// Writes the record that begins a payload of `len` bytes, and offers it if there is an `rkey`.
    ///
    /// # Safety
    ///
    /// A record of that length was placed at `line`.
    unsafe fn announce(&mut self, line: usize, header: &[u8], len: usize, rkey: Option<&[u8]>) {
        let (kind, rkey) = rkey.map_or((BEGIN, &[][..]), |rkey| (OFFER, rkey));
        let number = (len as u64).to_ne_bytes();
        let record = Record { kind, header_len: header.len(), body_len: number.len() + rkey.len() };
        let body = Payload { segments: &[number[..].into(), rkey.into()], len: record.body_len };
        // SAFETY: the caller has placed the record, which describes the body.
        unsafe { self.write(line, record, header, body) };
        self.plan_claims(if kind == BEGIN { len } else { 0 });
    }

    /// Writes up to a ring's worth of the oldest loan, and calls `wrote` after each part. Returns the loan's token, if it has
    /// one, and the end of its last record when it is finished.
    pub fn push(&mut self, wrote: impl FnMut(&Lane)) -> Option<(Option<Token>, Mark)> {
        if self.is_stopped || !self.settle_offer() {
            return None;
        }
        if !self.loans.front()?.has_gone() {
            self.void_followers();
            let mut loans = std::mem::take(&mut self.loans);
            self.time_copy(|this| _ = this.copy_to_ring(&mut loans[0], wrote));
            self.loans = loans;
        }
        self.loans.front().filter(|loan| loan.has_gone())?;
        let loan = self.loans.pop_front()?;
        if !self.has_loan() {
            self.is_blocked = false;
            self.note_finished(loan.end?);
            // No release follows a bare frame, so only this asks for the poll that retries what was refused meanwhile.
            self.refused = loan.token.is_none().then_some(1);
        }
        Some((loan.token, loan.end?))
    }

    fn copy_to_ring(&mut self, loan: &mut Loan, mut wrote: impl FnMut(&Lane)) -> Result<(), Full> {
        if loan.end.is_none() && loan.token.is_none() {
            loan.end = Some(self.write_bare(&loan.header)?);
            wrote(&self.lane);
        } else if loan.end.is_none() {
            let line = self.place(Record { kind: BEGIN, header_len: loan.header.len(), body_len: size_of::<u64>() })?;
            // SAFETY: the record was placed.
            unsafe { self.announce(line, &loan.header, loan.len, None) };
            loan.end = Some(self.mark());
            wrote(&self.lane);
        }
        let stop_at = loan.len.saturating_sub(LARGE_LEN);
        while loan.len > stop_at {
            let record = Record { kind: CHUNK, header_len: 0, body_len: loan.len.min(loan.chunk).min(self.window / 4) };
            let line = self.place(record)?;
            let start = self.ring.memory().line(line);
            // SAFETY: the record was placed, and the lender vouched for the segments.
            unsafe { loan.copy_to(start.add(record.body_offset()), record.body_len, &mut self.copier) };
            self.ring.commit(record.lines(), record.label());
            loan.end = Some(self.mark());
            wrote(&self.lane);
        }
        Ok(())
    }

    /// How many bare frames wait behind offers.
    pub fn held_frames(&self) -> usize {
        self.loans.iter().filter(|loan| loan.token.is_none()).count()
    }

    /// Takes what is left of the loan, if it has that one, from `copy`, which lasts as long as the loan.
    pub fn reclaim(&mut self, token: Token, copy: Payload<'_>) {
        if let Some(index) = self.loans.iter().position(|loan| loan.token == Some(token)) {
            self.loans[index].segments = last_segments(copy, self.loans[index].len);
            self.revoke_offer(index);
        }
    }
}

/// The segments of the last `len` bytes of `payload`, last first.
fn last_segments(payload: Payload<'_>, mut len: usize) -> SmallVec<[IoVec; MAX_SEGMENTS]> {
    let tail = |segment: &IoVec| {
        let taken = segment.len.min(len);
        len -= taken;
        (taken > 0).then(|| IoVec { base: segment.base.wrapping_add(segment.len - taken), len: taken })
    };
    payload.segments.iter().rev().filter_map(tail).collect()
}

impl Loan {
    fn has_gone(&self) -> bool {
        self.len == 0 && self.end.is_some()
    }

    /// Steps over the next `len` bytes, and gives each stretch of them to `visit`.
    #[inline(always)]
    fn advance(&mut self, mut len: usize, mut visit: impl FnMut(IoVec)) {
        self.len -= len;
        while let Some(segment) = self.segments.last_mut().filter(|_| len > 0) {
            let taken = segment.len.min(len);
            visit(IoVec { base: segment.base, len: taken });
            (len, segment.base, segment.len) = (len - taken, segment.base.wrapping_add(taken), segment.len - taken);
            if segment.len == 0 {
                self.segments.pop();
            }
        }
    }

    pub fn skip(&mut self, len: usize) {
        self.advance(len, |_| {});
    }

    /// Moves the next `len` bytes to `destination`.
    ///
    /// # Safety
    ///
    /// The segments can be read, and `destination` can be written for `len` bytes.
    unsafe fn copy_to(&mut self, mut destination: *mut u8, len: usize, copier: &mut Copier) {
        // SAFETY: the stretches add up to `len`.
        self.advance(len, |stretch| unsafe {
            copier.copy(stretch.base, destination, stretch.len);
            destination = destination.add(stretch.len);
        });
    }
}
