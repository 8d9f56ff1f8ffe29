//! The engine's frames as short messages. One that is too long for a mailbox goes as several.

use fabric_core::{ErrorKind, Fault, IoVec};
use fabric_engine::carrier::{Cause, End, Full, MAX_HEADER_LEN, MAX_SEGMENTS, Payload, SMALL_PAYLOAD_LEN, Sink, Token};
use smallvec::SmallVec;

use super::attached::Attached;
use crate::Knob;
use crate::ugni::{Connection, Return};

/// What a short message holds besides payload: the header, and a word for its length.
pub(crate) const FRAMING_LEN: usize = 8 + MAX_HEADER_LEN;

/// A word with the header's length, the header, and the payload.
const WHOLE: u8 = 1;
/// A word with the payload's length, and the header.
const BEGIN: u8 = 2;
/// The next bytes of the payload.
const MORE: u8 = 3;

/// A lent payload that is partly sent.
pub(super) struct Loan {
    /// What is left, last stretch first.
    rest: Vec<IoVec>,
    token: Token,
}

impl Loan {
    /// The loan of the last `len` bytes of `payload`.
    fn new(payload: Payload<'_>, mut len: usize, token: Token) -> Self {
        let tails = payload.segments.iter().rev().map(|segment| {
            let taken = segment.len.min(len);
            len -= taken;
            IoVec { base: segment.base.wrapping_add(segment.len - taken), len: taken }
        });
        Self { rest: tails.filter(|tail| tail.len > 0).collect(), token }
    }

    pub fn reclaim(&mut self, token: Token, copy: Payload<'_>) {
        if self.token == token {
            *self = Self::new(copy, self.rest.iter().map(|stretch| stretch.len).sum(), token);
        }
    }
}

/// # Safety
///
/// The stretch can be read for `'a`.
unsafe fn bytes<'a>(stretch: IoVec) -> &'a [u8] {
    // SAFETY: the caller vouches for it, and only an empty one is null.
    if stretch.len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(stretch.base, stretch.len) } }
}

impl Attached {
    fn send_short(&mut self, connection: Connection, tag: u8, parts: &[&[u8]]) -> Result<(), Full> {
        let outcome = self.nic.smsg_send(connection, tag, parts);
        match outcome {
            Ok(()) => self.domain.counts.short_messages.add_one(),
            Err(Return::NotDone) => self.domain.counts.credit_stalls.add_one(),
            Err(error @ Return::TransactionError) => {
                let reason = format!("a short message to {} was lost at every retransmit", self.describe(connection));
                self.state(connection).end = Some(End::new(Cause::Unreachable, self.replayable(error.because(reason))));
                self.nic.shutdown(connection);
            }
            // The connection has ended.
            Err(_) => {}
        }
        outcome.map_err(|_| Full)
    }

    /// Nothing passes a loan.
    fn check_turn(&mut self, connection: Connection) -> Result<(), Full> {
        if self.state(connection).loan.is_some() { Err(Full) } else { Ok(()) }
    }

    /// # Safety
    ///
    /// As for [`Carrier::send`](fabric_engine::Carrier::send).
    pub(super) unsafe fn send(
        &mut self,
        connection: Connection,
        header: &[u8],
        payload: Payload<'_>,
    ) -> Result<(), Full> {
        self.check_turn(connection)?;
        let word = (header.len() as u64).to_ne_bytes();
        let mut parts = SmallVec::<[&[u8]; 2 + MAX_SEGMENTS]>::from_slice(&[&word, header]);
        // SAFETY: the caller vouches for the payload.
        parts.extend(payload.segments.iter().map(|&segment| unsafe { bytes(segment) }));
        self.send_short(connection, WHOLE, &parts)
    }

    /// # Safety
    ///
    /// As for [`Carrier::lend`](fabric_engine::Carrier::lend).
    pub(super) unsafe fn lend(
        &mut self,
        connection: Connection,
        header: &[u8],
        payload: Payload<'_>,
        token: Token,
    ) -> Result<(), Full> {
        if payload.len <= SMALL_PAYLOAD_LEN {
            // SAFETY: the caller vouches for the payload.
            return unsafe { self.send(connection, header, payload) }.map(|()| self.released.push((connection, token)));
        }
        self.check_turn(connection)?;
        self.send_short(connection, BEGIN, &[&(payload.len as u64).to_ne_bytes(), header])?;
        self.state(connection).loan = Some(Loan::new(payload, payload.len, token));
        self.continue_loan(connection);
        Ok(())
    }

    /// Sends more of a loan, as far as the credits go.
    pub(super) fn continue_loan(&mut self, connection: Connection) {
        let Some(mut loan) = self.state(connection).loan.take() else { return };
        while let Some(stretch) = loan.rest.last_mut() {
            let len = stretch.len.min(self.knob(Knob::MailboxMessageSize));
            // SAFETY: a loan can be read until it is released.
            if self.send_short(connection, MORE, &[unsafe { bytes(IoVec { len, ..*stretch }) }]).is_err() {
                self.lending.push(connection);
                self.state(connection).loan = Some(loan);
                return;
            }
            *stretch = IoVec { base: stretch.base.wrapping_add(len), len: stretch.len - len };
            loan.rest.pop_if(|stretch| stretch.len == 0);
        }
        self.released.push((connection, loan.token));
    }

    /// Delivers what has arrived.
    pub(super) fn receive(&mut self, connection: Connection, sink: &mut impl Sink) {
        let Some(state) = self.states.get_mut(connection.index()).filter(|state| state.is_open) else { return };
        loop {
            let part = match self.nic.smsg_next(connection) {
                Ok((tag, bytes)) => Part::read(tag, bytes, &mut state.due),
                Err(Return::SizeError) => None,
                Err(_) => return,
            };
            match part {
                Some(Part::Whole { header, payload }) => sink.deliver(connection.into(), header, payload),
                Some(Part::Begin { header, len }) => sink.begin(connection.into(), header, len),
                Some(Part::More(bytes)) => sink.absorb(connection.into(), bytes),
                None => break,
            }
            _ = self.nic.smsg_release(connection);
        }
        let reason = format!("{} sent a malformed short message", self.describe(connection));
        self.nic.shutdown(connection);
        self.report_end(connection, End::new(Cause::Fatal, Fault::new(ErrorKind::Protocol, reason)), sink);
    }
}

/// What a short message holds of a frame.
pub(crate) enum Part<'a> {
    Whole { header: &'a [u8], payload: &'a [u8] },
    Begin { header: &'a [u8], len: usize },
    More(&'a [u8]),
}

impl<'a> Part<'a> {
    /// `None` if it is malformed or out of turn. `due` is what is still to come of a frame that has begun.
    pub fn read(tag: u8, bytes: &'a [u8], due: &mut usize) -> Option<Self> {
        if tag == MORE {
            *due = due.checked_sub(bytes.len()).filter(|_| !bytes.is_empty())?;
            return Some(Self::More(bytes));
        }
        let (word, rest) = bytes.split_first_chunk().filter(|_| *due == 0)?;
        let len = usize::try_from(u64::from_ne_bytes(*word)).ok()?;
        match tag {
            WHOLE if len <= MAX_HEADER_LEN => {
                rest.split_at_checked(len).map(|(header, payload)| Self::Whole { header, payload })
            }
            BEGIN if len > SMALL_PAYLOAD_LEN && rest.len() <= MAX_HEADER_LEN => {
                *due = len;
                Some(Self::Begin { header: rest, len })
            }
            _ => None,
        }
    }
}
