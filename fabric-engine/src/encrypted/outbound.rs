//! Sealing frames into records. A small frame is one, and a lent one has its payload in further records.

use fabric_core::IoVec;

use super::{Channel, Encrypted, Ending, FIRST, MAX_RECORD_LEN, MORE, PREFIX_LEN, Stage, TAG_LEN, channel};
use crate::carrier::{Carrier, ConnectionId, Full, MAX_HEADER_LEN, Payload, SMALL_PAYLOAD_LEN, Token};
use crate::memory::{self, Segments};
use crate::peer::Control;

/// A frame that is not wholly with the inner carrier. No other is accepted meanwhile.
pub(super) struct Loan {
    pub(super) token: Token,
    /// The nonce of its first record.
    pub(super) first_record: u64,
    segments: Segments,
    len: usize,
    /// How much of the payload has been sealed.
    offset: usize,
    /// A sealed record that has found no room, or that the inner carrier has on loan.
    record: Vec<u8>,
    is_record_lent: bool,
}

// SAFETY: the segments are lent to the carrier on whichever thread it runs.
unsafe impl Send for Loan {}

impl Loan {
    pub(super) fn reclaim(&mut self, token: Token, copy: Payload<'_>) {
        if self.token == token {
            self.segments = memory::keep(copy.segments);
        }
    }

    /// Whether a record is sealed that the inner carrier has not accepted.
    pub(super) fn has_waiting_record(&self) -> bool {
        !self.record.is_empty() && !self.is_record_lent
    }

    pub(super) fn take_back_record(&mut self) {
        self.record.clear();
        self.is_record_lent = false;
    }
}

impl Channel {
    /// Seals the next record, which counts only once `sent` has been raised.
    fn seal<'a>(&self, plain: &[u8], room: &'a mut [u8]) -> Result<&'a [u8], Full> {
        let Stage::Open(keys) = &self.stage else { return Err(Full) };
        let len = keys.cipher.write_message(self.sent, plain, room).map_err(|_| Full)?;
        Ok(&room[..len])
    }

    fn is_free(&self) -> bool {
        self.greeting.is_none() && self.loan.is_none() && self.ending.is_none()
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
        let record = channel.seal(&self.plain[..start + payload.len], &mut self.sealed[1..])?.len();
        // Only a small payload is sure to be taken in the end, so what exceeds that goes in the header.
        let excess = Some(record.saturating_sub(SMALL_PAYLOAD_LEN)).filter(|&it| it < MAX_HEADER_LEN).unwrap_or(0);
        let (header, rest) = self.sealed[..1 + record].split_at(1 + excess);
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
        let (start, segments) = (begin_record(&mut self.plain, header, payload.len), memory::keep(payload.segments));
        // One that fits a record goes whole.
        let offset = if start + payload.len + TAG_LEN <= MAX_RECORD_LEN { payload.len } else { 0 };
        if offset > 0 {
            // SAFETY: the lender vouches for the payload, and the slice has its length.
            unsafe { payload.copy_to(self.plain[start..][..offset].as_mut_ptr()) };
        }
        let len = channel.seal(&self.plain[..start + offset], &mut self.sealed[1..])?.len();
        let (record, mut loan) = (
            &self.sealed[1..][..len],
            Loan {
                token,
                first_record: channel.sent,
                segments,
                len: payload.len,
                offset,
                record: Vec::new(),
                is_record_lent: false,
            },
        );
        channel.sent += 1;
        // The rest follows at once, or else a flush does.
        if send(&mut self.inner, id, &[FIRST], record, offset < payload.len).is_err() {
            loan.record = record.to_vec();
        }
        channel.loan = Some(Box::new(loan));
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
        let Some(mut loan) = channel.loan.take() else { return Ok(()) };
        let outcome = loan.go_on(channel, (&mut self.inner, id), &mut self.sealed[1..]);
        match outcome {
            Ok(()) => self.released.push((id, loan.token)),
            Err(Full) => channel.loan = Some(loan),
        }
        outcome
    }
}

impl Loan {
    /// Succeeds once all of it has left.
    fn go_on(
        &mut self,
        channel: &mut Channel,
        (inner, id): (&mut impl Carrier, ConnectionId),
        room: &mut [u8],
    ) -> Result<(), Full> {
        loop {
            if self.is_record_lent {
                return Err(Full);
            }
            let header = [if channel.sent == self.first_record + 1 { FIRST } else { MORE }];
            if !self.record.is_empty() && send(inner, id, &header, &self.record, false).is_err() {
                let payload = Payload { segments: &[IoVec::from(&self.record[..])], len: self.record.len() };
                // SAFETY: the record stays as it is until it is released, or its connection is closed.
                self.is_record_lent =
                    payload.len > SMALL_PAYLOAD_LEN && unsafe { inner.lend(id, &header, payload, self.token) }.is_ok();
                return Err(Full);
            }
            self.record.clear();
            let Some(rest) = memory::from_offset(&self.segments, self.offset).filter(|_| self.offset < self.len) else {
                return Ok(());
            };
            // Records of one size leave no short one at the end.
            let len = rest.len.div_ceil(rest.len.div_ceil(MAX_RECORD_LEN - TAG_LEN));
            // SAFETY: a lent payload can be read until it is released or reclaimed.
            let record = channel.seal(unsafe { std::slice::from_raw_parts(rest.base, len) }, room)?;
            (self.offset, channel.sent) = (self.offset + len, channel.sent + 1);
            if send(inner, id, &[MORE], record, false).is_err() {
                self.record.extend_from_slice(record);
            }
        }
    }
}
