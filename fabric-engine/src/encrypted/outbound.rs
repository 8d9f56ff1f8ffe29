//! Sealing frames into records. A frame that fits one is one, and a larger one has its payload in further records.

use std::ops::Range;

use fabric_core::IoVec;

use super::batch::{LENGTH_LEN, MAX_BATCH_LEN, Pool};
use super::{Channel, Encrypted, Ending, FIRST, MAX_RECORD_LEN, MORE, PREFIX_LEN, Stage, TAG_LEN, channel};
use crate::carrier::{
    Carrier, ConnectionId, Full, MAX_HEADER_LEN, MAX_SEGMENTS, Payload, SMALL_PAYLOAD_LEN, Sink, Token,
};
use crate::memory::{self, Segments};
use crate::peer::Control;

const MAX_PLAIN_LEN: usize = MAX_RECORD_LEN - TAG_LEN;
/// The most that a batch holds beside payload: a frame's start, and a length and a tag for each record.
const OVERHEAD: usize =
    PREFIX_LEN + MAX_HEADER_LEN + (2 + MAX_SEGMENTS + MAX_BATCH_LEN / MAX_PLAIN_LEN) * (LENGTH_LEN + TAG_LEN);
/// So many batches of a connection may wait for their acknowledgement.
const MAX_LENT: usize = 16;

/// A lent frame. No other is accepted until the inner carrier has all of it.
pub(super) struct Loan {
    pub(super) token: Token,
    /// The nonces of its records so far.
    pub(super) records: Range<u64>,
    segments: Segments,
    /// How much of the payload has been sealed, and how much has not.
    offset: usize,
    unsealed: usize,
}

// SAFETY: the segments are lent to the carrier on whichever thread it runs.
unsafe impl Send for Loan {}

impl Loan {
    pub(super) fn reclaim(&mut self, token: Token, copy: Payload<'_>) {
        if self.token == token {
            self.segments = memory::keep(copy.segments);
        }
    }
}

/// A batch of a lent frame.
pub(super) struct Sealed {
    kind: u8,
    pub(super) records: Range<u64>,
    pub(super) bytes: Vec<u8>,
}

impl Sealed {
    pub(super) fn token(&self) -> Token {
        Token(self.records.start)
    }
}

impl Stage {
    /// Writes a record after its length, and says how much room that took.
    fn seal(&self, nonce: u64, plain: &[u8], room: &mut [u8]) -> Result<usize, Full> {
        let Self::Open(keys) = self else { return Err(Full) };
        let (length, record) = room.split_at_mut(LENGTH_LEN);
        let len = keys.cipher.write_message(nonce, plain, record).map_err(|_| Full)?;
        length.copy_from_slice(&(len as u16).to_be_bytes());
        Ok(LENGTH_LEN + len)
    }
}

impl Channel {
    /// Whether the inner carrier lacks some of the last loan.
    pub(super) fn is_sealing(&self) -> bool {
        self.waiting.is_some() || self.loans.back().is_some_and(|loan| loan.unsealed > 0)
    }

    fn is_free(&self) -> bool {
        matches!(self.stage, Stage::Open(_)) && self.greeting.is_none() && !self.is_sealing() && self.ending.is_none()
    }

    /// Reports the loans whose batches the inner carrier has taken, and no longer borrows.
    pub(super) fn release_loans(&mut self, id: ConnectionId, sink: &mut impl Sink) {
        let Self { loans, waiting, lent, ending: None, .. } = self else { return };
        loans.retain(|loan| {
            let is_needed = loan.unsealed > 0
                || lent.iter().chain(&*waiting).any(|batch| loan.records.contains(&batch.records.start));
            if !is_needed {
                sink.released(id, loan.token);
            }
            is_needed
        });
    }

    /// Seals the last loan's next batch. `start` is the frame's first record, if that is due.
    fn seal_batch(&mut self, start: Option<&[u8]>, pool: &mut Pool) -> Result<Sealed, Full> {
        let loan = self.loans.back_mut().ok_or(Full)?;
        // Batches of one size leave no short one at the end.
        let mut share = loan.unsealed.div_ceil(loan.unsealed.div_ceil(MAX_BATCH_LEN - OVERHEAD).max(1));
        let room = if share > 0 { share + OVERHEAD } else { LENGTH_LEN + start.map_or(0, <[u8]>::len) + TAG_LEN };
        let (mut bytes, mut len, first) = (pool.take(room), 0, self.sent);
        let mut seal = |plain: &[u8]| {
            len += self.stage.seal(self.sent, plain, &mut bytes[len..])?;
            self.sent += 1;
            Ok(())
        };
        start.map_or(Ok(()), &mut seal)?;
        while let Some(rest) = memory::from_offset(&loan.segments, loan.offset).filter(|_| share > 0) {
            let taken = rest.len.min(share).min(MAX_PLAIN_LEN);
            // SAFETY: a lent payload can be read until it is released or reclaimed.
            seal(unsafe { std::slice::from_raw_parts(rest.base, taken) })?;
            (loan.offset, loan.unsealed, share) = (loan.offset + taken, loan.unsealed - taken, share - taken);
        }
        loan.records.end = self.sent;
        bytes.truncate(len);
        Ok(Sealed { kind: if start.is_some() { FIRST } else { MORE }, records: first..self.sent, bytes })
    }
}

/// Writes the start of a frame's first record, and gives its length.
fn begin_record(plain: &mut [u8], header: &[u8], len: usize) -> usize {
    plain[0] = header.len() as u8;
    plain[1..PREFIX_LEN].copy_from_slice(&(len as u64).to_le_bytes());
    plain[PREFIX_LEN..][..header.len()].copy_from_slice(header);
    PREFIX_LEN + header.len()
}

fn send(inner: &mut impl Carrier, id: ConnectionId, header: &[u8], bytes: &[u8], is_lazy: bool) -> Result<(), Full> {
    let payload = Payload { segments: &[IoVec::from(bytes)], len: bytes.len() };
    // SAFETY: the bytes are borrowed for the call.
    unsafe { if is_lazy { inner.send_lazily(id, header, payload) } else { inner.send(id, header, payload) } }
}

impl<C: Carrier> Encrypted<C> {
    /// # Safety
    ///
    /// The payload can be read during the call.
    pub(super) unsafe fn send_whole(
        &mut self,
        id: ConnectionId,
        header: &[u8],
        payload: Payload<'_>,
        is_lazy: bool,
    ) -> Result<(), Full> {
        let channel = channel(&mut self.channels, id);
        if matches!(channel.stage, Stage::Refused) && header == Control::HELLO {
            // SAFETY: the caller's promise is the one that is needed.
            return unsafe { self.inner.send(id, header, payload) };
        }
        if !channel.is_free() || payload.len > SMALL_PAYLOAD_LEN {
            return Err(Full);
        }
        let start = begin_record(&mut self.plain, header, payload.len);
        // SAFETY: the caller vouches for the payload, and the slice has its length.
        unsafe { payload.copy_to(self.plain[start..][..payload.len].as_mut_ptr()) };
        let batch = channel.stage.seal(channel.sent, &self.plain[..start + payload.len], &mut self.sealed[1..])?;
        // Only a small payload is sure to be taken in the end, so what exceeds that goes in the header.
        let excess = Some(batch.saturating_sub(SMALL_PAYLOAD_LEN)).filter(|&it| it < MAX_HEADER_LEN).unwrap_or(0);
        let (header, rest) = self.sealed[..1 + batch].split_at(1 + excess);
        // A record that is refused has left no trace, so its nonce can be used again.
        send(&mut self.inner, id, header, rest, is_lazy).map(|()| channel.sent += 1)
    }

    pub(super) fn start_loan(
        &mut self,
        id: ConnectionId,
        header: &[u8],
        payload: Payload<'_>,
        token: Token,
    ) -> Result<(), Full> {
        let channel = Some(channel(&mut self.channels, id)).filter(|channel| channel.is_free()).ok_or(Full)?;
        let start = begin_record(&mut self.plain, header, payload.len);
        // One that fits a record goes whole.
        let offset = if start + payload.len <= MAX_PLAIN_LEN { payload.len } else { 0 };
        if offset > 0 {
            // SAFETY: the lender vouches for the payload, and the slice has its length.
            unsafe { payload.copy_to(self.plain[start..][..offset].as_mut_ptr()) };
        }
        let (records, segments) = (channel.sent..channel.sent, memory::keep(payload.segments));
        channel.loans.push_back(Loan { token, records, segments, offset, unsealed: payload.len - offset });
        let batch = channel.seal_batch(Some(&self.plain[..start + offset]), &mut self.pool);
        channel.waiting = Some(batch.inspect_err(|_| drop(channel.loans.pop_back()))?);
        self.serve(id);
        Ok(())
    }

    /// Does what waits on a connection, as far as there is room.
    pub(super) fn serve(&mut self, id: ConnectionId) {
        if self.try_to_serve(id).is_err() && !self.busy.contains(&id) {
            self.busy.push(id);
        }
    }

    fn try_to_serve(&mut self, id: ConnectionId) -> Result<(), Full> {
        let channel = channel(&mut self.channels, id);
        if let Some(ending) = &mut channel.ending {
            if std::mem::replace(ending, Ending::Begun) == Ending::Due {
                self.inner.shutdown(id);
            }
            return Ok(());
        }
        if let Some(greeting) = &channel.greeting {
            send(&mut self.inner, id, &Control::ENCRYPTION, greeting, false)?;
            channel.greeting = None;
        }
        while channel.is_sealing() {
            if channel.lent.len() >= MAX_LENT {
                return Err(Full);
            }
            let batch = channel.waiting.take().map_or_else(|| channel.seal_batch(None, &mut self.pool), Ok)?;
            let (header, len) = ([batch.kind], batch.bytes.len());
            if len <= self.inner_copy_max && send(&mut self.inner, id, &header, &batch.bytes, false).is_ok() {
                self.pool.give_back(batch.bytes);
                if self.releasing.last() != Some(&id) {
                    self.releasing.push(id);
                }
                continue;
            }
            let payload = Payload { segments: &[IoVec::from(&batch.bytes[..])], len };
            // SAFETY: `lent` keeps the bytes as they are until they are released, or their connection is closed.
            if len <= SMALL_PAYLOAD_LEN || unsafe { self.inner.lend(id, &header, payload, batch.token()) }.is_err() {
                channel.waiting = Some(batch);
                return Err(Full);
            }
            channel.lent.push_back(batch);
        }
        Ok(())
    }
}
