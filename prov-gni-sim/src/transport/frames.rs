//! The engine's frames as short messages. One that is too long for a mailbox goes as several.

use fabric_core::{ErrorKind, Fault, IoVec};
use fabric_engine::transport::{Full, MAX_HEADER_LEN, MAX_SEGMENTS, Payload, PeerId, SMALL_PAYLOAD_LEN, Sink, Token};
use smallvec::SmallVec;

use super::GniTransport;
use crate::ugni::Return;
use crate::{Knob, announce};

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
    /// `None` once it has been reclaimed.
    token: Option<Token>,
    /// What `rest` points to then.
    copy: Vec<u8>,
}

impl Loan {
    pub fn reclaim(&mut self, token: Token) {
        if self.token.take_if(|own| *own == token).is_some() {
            // SAFETY: the payload can be read until now.
            self.rest.iter().rev().for_each(|&stretch| self.copy.extend_from_slice(unsafe { bytes(stretch) }));
            self.rest = vec![IoVec::from(&self.copy[..])];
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

impl GniTransport {
    fn send_short(&mut self, peer: PeerId, tag: u8, parts: &[&[u8]]) -> Result<(), Full> {
        let link = self.link(peer);
        let Some(outbound) = link.outbound.filter(|_| link.fault.is_none()) else { return Ok(()) };
        match self.nic.smsg_send(outbound, tag, parts) {
            Ok(()) => self.domain.counts.short_messages.add_one(),
            Err(Return::NotDone) => {
                self.domain.counts.credit_stalls.add_one();
                return Err(Full);
            }
            Err(error) => {
                let reason = format!("a short message to {} was lost at every retransmit", self.place(peer));
                self.fail_later(peer, self.replayable(error.because(reason)));
                // Refusing it keeps its operation open for the failure.
                return Err(Full);
            }
        }
        Ok(())
    }

    /// Nothing passes a loan, or follows a message that was lost.
    fn check_turn(&mut self, peer: PeerId) -> Result<(), Full> {
        let link = self.link(peer);
        if link.loan.is_some() || link.outbound.is_some() && link.fault.is_some() { Err(Full) } else { Ok(()) }
    }

    /// # Safety
    ///
    /// As for [`Transport::send`](fabric_engine::Transport::send).
    pub(super) unsafe fn send_whole(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        self.check_turn(peer)?;
        let word = (header.len() as u64).to_ne_bytes();
        let mut parts = SmallVec::<[&[u8]; 2 + MAX_SEGMENTS]>::from_slice(&[&word, header]);
        // SAFETY: the caller vouches for the payload.
        parts.extend(payload.segments.iter().map(|&segment| unsafe { bytes(segment) }));
        self.send_short(peer, WHOLE, &parts)
    }

    /// # Safety
    ///
    /// As for [`Transport::lend`](fabric_engine::Transport::lend).
    pub(super) unsafe fn begin_loan(
        &mut self,
        peer: PeerId,
        header: &[u8],
        payload: Payload<'_>,
        token: Token,
    ) -> Result<(), Full> {
        if payload.len <= SMALL_PAYLOAD_LEN {
            // SAFETY: the caller vouches for the payload.
            return unsafe { self.send_whole(peer, header, payload) }.map(|()| self.released.push((peer, token)));
        }
        self.check_turn(peer)?;
        self.send_short(peer, BEGIN, &[&(payload.len as u64).to_ne_bytes(), header])?;
        let rest = payload.segments.iter().rev().copied().filter(|segment| segment.len > 0).collect();
        self.link(peer).loan = Some(Loan { rest, token: Some(token), copy: Vec::new() });
        self.continue_loan(peer);
        Ok(())
    }

    /// Sends more of a loan, as far as the credits go. One to a failing peer waits to be forgotten.
    pub(super) fn continue_loan(&mut self, peer: PeerId) {
        let link = self.link(peer);
        let Some(mut loan) = link.loan.take_if(|_| link.fault.is_none()) else { return };
        while let Some(stretch) = loan.rest.last_mut() {
            let len = stretch.len.min(self.knob(Knob::MailboxMessageSize));
            // SAFETY: a loan can be read until it is released.
            if self.send_short(peer, MORE, &[unsafe { bytes(IoVec { len, ..*stretch }) }]).is_err() {
                self.lending.push(peer);
                self.link(peer).loan = Some(loan);
                return;
            }
            *stretch = IoVec { base: stretch.base.wrapping_add(len), len: stretch.len - len };
            loan.rest.pop_if(|stretch| stretch.len == 0);
        }
        self.released.extend(loan.token.map(|token| (peer, token)));
    }

    /// Delivers what has arrived from `peer`.
    pub(super) fn receive(&mut self, peer: PeerId, sink: &mut impl Sink) {
        let link = &mut self.links[peer.index()];
        let Some(inbound) = link.inbound else { return };
        loop {
            let delivered = match self.nic.smsg_next(inbound) {
                Err(Return::NotDone) => return,
                message => {
                    message.ok().and_then(|(tag, bytes)| Part::read(tag, bytes, &mut link.due)).map(|part| match part {
                        Part::Whole { header, payload } => sink.deliver(peer, header, payload),
                        Part::Begin { header, len } => sink.begin(peer, header, len),
                        Part::More(bytes) => sink.absorb(peer, bytes),
                    })
                }
            };
            if delivered.and_then(|()| self.nic.smsg_release(inbound).ok()).is_none() {
                let reason = format!("the peer at {} sent a malformed short message", self.place(peer));
                if self.link(peer).fault.is_none() {
                    announce(self.own.name, format_args!("drops a peer: {reason}"));
                }
                return self.fail_later(peer, Box::new(Fault::new(ErrorKind::Protocol, reason)));
            }
        }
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
