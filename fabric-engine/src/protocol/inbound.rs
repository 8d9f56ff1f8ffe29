//! The frames of a peer's stream. Each is checked here first.

use fabric_core::{ErrorKind, Fault, IoVec};
use zerocopy::{FromBytes, IntoBytes};

use super::operation::{Awaits, Lender};
use super::receive::{Bytes, Claim, Label};
use super::target::Write;
use super::transmit::Answer;
use super::{Chore, ContextId, State};
use crate::memory::{self, Segments};

use crate::carrier::{MAX_EAGER_LEN, MAX_RKEY_LEN, Token};
use crate::offer::MAX_MESSAGE_LEN;
use crate::peer::PeerId;
use crate::wire::{ASK_FOR_ADVANCE, Header, Refusal, flag, kind};

/// How much of an unwanted payload is taken in one step.
const WASTE_LEN: usize = 64 << 10;

const NOT_UNDER_WAY: Violation = "acknowledged an operation that is not under way";

/// A payload that is arriving in pieces.
pub(super) struct Inflow {
    /// Where it goes. What does not fit is dropped.
    pub(super) room: Segments,
    arrived: usize,
    len: usize,
    pub(super) purpose: Purpose,
}

pub(super) enum Purpose {
    Receive(Label, Claim),
    /// An eager message that no receive took. It is matched again after each piece.
    Unexpected(Label, Vec<u8>),
    Rendezvous {
        number: u32,
        acknowledge: bool,
    },
    Write(Write),
    Reply(u32),
    /// Of a striped payload, which knows the room.
    Part(u32),
    Nothing,
}

/// How a peer broke the protocol.
pub(super) type Violation = &'static str;

type Parsed<'a> = (ContextId, Header, &'a [u8]);

impl Inflow {
    pub(super) fn due(&self) -> usize {
        self.len - self.arrived
    }
}

impl State {
    /// A whole frame that belongs to no stream.
    pub(super) fn deliver(&mut self, peer: PeerId, header: &[u8], payload: &[u8]) {
        if self.arrive_short(peer, &mut [(header, payload)].into_iter()).1.is_some() {
            self.deliver_in_general(peer, header, payload);
        }
    }

    pub(super) fn begin(&mut self, peer: PeerId, header: &[u8], len: usize) {
        let opened = self.parse(peer, header).and_then(|frame| match frame {
            Some((ctx, header, rest)) => {
                self.open(Label { peer, source: self.peers.principal(peer), ctx, header, len }, rest)
            }
            None => Ok((Segments::new(), Purpose::Nothing)),
        });
        self.flow(peer, opened, len);
    }

    pub(super) fn absorb(&mut self, peer: PeerId, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.peers[peer].inflow.is_some() {
            let room = self.landing(peer);
            let len = room.len.min(bytes.len());
            // SAFETY: a landing can be written.
            unsafe { memory::copy(bytes.as_ptr(), room.base, len) };
            bytes = &bytes[len..];
            self.landed(peer, len);
        }
    }

    /// The message that is arriving from `peer`, if it has no receive.
    pub(super) fn unexpected_inflow(&self, peer: PeerId) -> Option<&Label> {
        match &self.peers.get(peer)?.inflow.as_deref()?.purpose {
            Purpose::Unexpected(label, _) => Some(label),
            _ => None,
        }
    }

    /// Moves such a message to a receive that has been posted meanwhile, so that the rest of it is not copied twice.
    fn match_inflow(&mut self, peer: PeerId) {
        let Some(&label) = self.unexpected_inflow(peer) else { return };
        let Some(claim) = self.claim_midway(&label) else { return };
        let Some(inflow) = &mut self.peers[peer].inflow else { return };
        inflow.room = claim.room.clone();
        let former = std::mem::replace(&mut inflow.purpose, Purpose::Receive(label, claim));
        if let Purpose::Unexpected(_, mut bytes) = former {
            // SAFETY: so much of the payload has been written there, and a claim's room is the engine's until it is reported.
            unsafe {
                bytes.set_len(inflow.arrived);
                memory::scatter(&bytes, &inflow.room);
            }
            self.spare_rooms.put(bytes);
        }
    }

    pub(super) fn landing(&mut self, peer: PeerId) -> IoVec {
        let inflow = self.peers.get(peer).and_then(|peer| peer.inflow.as_deref());
        let due = inflow.map_or(WASTE_LEN, Inflow::due);
        let room = inflow.and_then(|inflow| match inflow.purpose {
            Purpose::Part(number) => self.part_room(peer, number, inflow.arrived),
            _ => memory::from_offset(&inflow.room, inflow.arrived),
        });
        let room = room.unwrap_or_else(|| {
            self.waste.resize(WASTE_LEN, 0);
            IoVec::from(&mut self.waste[..])
        });
        IoVec { len: room.len.min(due), ..room }
    }

    pub(super) fn landed(&mut self, peer: PeerId, len: usize) {
        let ended = self.peers[peer].inflow.take_if(|inflow| {
            inflow.arrived += len;
            inflow.arrived >= inflow.len
        });
        if let Some(mut inflow) = ended {
            let purpose = std::mem::replace(&mut inflow.purpose, Purpose::Nothing);
            self.spare_inflow = Some(inflow);
            self.conclude(peer, purpose);
        } else if len > 0 {
            // A sender that has stopped midway takes no receive that another could fill.
            self.match_inflow(peer);
        }
    }

    pub(super) fn released(&mut self, token: Token) {
        match token.into() {
            _ if token == Token::UNCLAIMED => {}
            Lender::Operation(id) => self.advance(id, Awaits::RELEASE),
            Lender::Region(number) => self.end_loan(number),
            Lender::Piece(peer, number) | Lender::Part(peer, number) => self.end_piece(peer, number),
        }
    }

    #[inline(never)]
    pub(super) fn deliver_in_general(&mut self, peer: PeerId, header: &[u8], payload: &[u8]) {
        let handled = self.parse(peer, header).and_then(|frame| {
            let Some((ctx, header, rest)) = frame else { return Ok(()) };
            // It could end the operation whose buffer the unfinished frame still fills.
            if self.peers[peer].inflow.is_some() {
                return Err("sent a frame in the middle of another");
            }
            let label = Label { peer, source: self.peers.principal(peer), ctx, header, len: payload.len() };
            if header.kind == kind::MESSAGE && payload.len() <= MAX_EAGER_LEN && rest.is_empty() {
                self.arrive(label, payload);
                return Ok(());
            }
            match header.kind {
                kind::WRITE if self.write_short(&label, rest, payload) => Ok(()),
                kind::ACK => self.acknowledged(peer, &header).and_then(|()| self.accesses_done(peer, payload)),
                kind::REPLY => self.replied(peer, header.op.get(), payload),
                _ => self.deliver_other(label, rest, payload),
            }
        });
        if let Err(violation) = handled {
            self.violation(peer, violation);
        }
    }

    #[inline(never)]
    fn deliver_other(&mut self, label: Label, rest: &[u8], payload: &[u8]) -> Result<(), Violation> {
        let Label { peer, header, .. } = label;
        match header.kind {
            kind::ATOMIC => self.atomic_requested(&label, rest, payload),
            kind::CALL | kind::WELCOME | kind::REFERRAL | kind::DENY | kind::FAREWELL => {
                self.greeted(peer, &header, payload)
            }
            kind::MESSAGE | kind::DATA | kind::WRITE => {
                self.open(label, rest).map(|(room, purpose)| {
                    // SAFETY: the room of a purpose can be written until it is concluded.
                    unsafe { memory::scatter(payload, &room) };
                    self.conclude(peer, purpose);
                })
            }
            kind::FETCH | kind::PIECE | kind::FETCHED => self.take_stripe(peer, None, (&header, rest), payload),
            kind::GRANT => self.granted(peer, &header, rest, payload),
            _ if !payload.is_empty() => Err("sent a payload with a frame that has none"),
            kind::RTS => self.rts_arrived(label, rest),
            kind::CTS => self.accepted(peer, &header),
            kind::READ => self.read_requested(&label, rest),
            kind::ABANDON => {
                self.abandoned(peer, &header);
                Ok(())
            }
            kind::RESOLVE => {
                self.answer(peer, Answer::Grant(header.a.get()));
                Ok(())
            }
            kind::SYNC => {
                self.answer(peer, Answer::Bare(Header::new(kind::SYNCED, 0, 0, header.a.get(), 0)));
                Ok(())
            }
            kind::SYNCED => {
                self.synced(peer, header.a.get());
                Ok(())
            }
            kind::STRIPED_DATA | kind::STRIPED_WRITE | kind::STRIPED_REPLY => self.take_striped(label, rest),
            kind::CREDIT if header.b.get() != 0 => {
                let is_waiting = header.b.get() == ASK_FOR_ADVANCE
                    && (std::mem::take(&mut self.has_peeked_in_vain)
                        || self.contexts.iter_mut().any(|(_, ctx)| ctx.inbox.depths().0 > 0));
                if self.peers[peer].credit.advance(is_waiting) {
                    self.answer(peer, Answer::Credit);
                }
                Ok(())
            }
            kind::CREDIT => {
                let credit = &mut self.peers[peer].credit;
                (credit.starved, credit.has_asked) = (header.a.get() != 0, false);
                Ok(())
            }
            _ => Err("sent an unknown kind of frame"),
        }
    }

    /// The context of a request, the header, and what follows it. A request that comes after the end
    /// of its connection gives nothing, and neither does a frame that is dropped.
    #[inline(always)]
    fn parse<'a>(&mut self, peer: PeerId, bytes: &'a [u8]) -> Result<Option<Parsed<'a>>, Violation> {
        let (mut header, rest) = Header::read_from_prefix(bytes).map_err(|_| "sent a header that is too short")?;
        if self.outdated.is_some() {
            return Err("called an outdated endpoint");
        }
        // What has been offered is still sent by an endpoint that closes.
        if self.peers[peer].is_muted | self.is_closing
            && (self.peers[peer].is_muted || !matches!(header.kind, kind::FETCH | kind::FETCHED))
        {
            self.peers[peer].discarded += u64::from(Header::is_unanswered_message(header.as_bytes()));
            return Ok(None);
        }
        self.peers[peer].credit.gain(header.credit.get().into());
        let ctx = if kind::is_request(header.kind) {
            self.context_for(peer, header.take_context())?
        } else {
            Some(ContextId::HOME)
        };
        Ok(ctx.map(|ctx| (ctx, header, rest)))
    }

    /// Finds room for a payload.
    pub(super) fn open(&mut self, label: Label, rest: &[u8]) -> Result<(Segments, Purpose), Violation> {
        let Label { peer, header, len, .. } = label;
        let number = header.op.get();
        match header.kind {
            kind::MESSAGE if len <= MAX_EAGER_LEN && rest.is_empty() => Ok(match self.claim(&label, false) {
                Some(claim) => (claim.room.clone(), Purpose::Receive(label, claim)),
                None => {
                    let mut bytes = self.spare_rooms.take(len);
                    (memory::keep(&[IoVec { base: bytes.as_mut_ptr(), len }]), Purpose::Unexpected(label, bytes))
                }
            }),
            kind::DATA => {
                let rndv = self.rndvs.get_mut(number as usize);
                let rndv = rndv.filter(|rndv| rndv.label.peer == peer && rndv.accepted && rndv.len == len);
                let rndv = rndv.ok_or("sent data that was not asked for")?;
                rndv.accepted = false;
                Ok((
                    rndv.claim.room.clone(),
                    Purpose::Rendezvous { number, acknowledge: header.has(flag::ACK_ON_ARRIVAL) },
                ))
            }
            kind::REPLY => Ok((self.room_for_reply(peer, number, len)?.clone(), Purpose::Reply(number))),
            kind::WRITE => self.write_requested(&label, rest).map(|(room, write)| (room, Purpose::Write(write))),
            kind::PIECE => Ok((Segments::new(), Purpose::Part(self.open_part(peer, None, number, len)?))),
            _ => Err("sent a payload that is too long for its frame"),
        }
    }

    #[inline(always)]
    fn room_for_reply(&mut self, peer: PeerId, id: u32, len: usize) -> Result<&Segments, Violation> {
        let operation = self.awaiting(peer, id, Awaits::REPLY).filter(|operation| operation.len == len);
        Ok(&operation.ok_or("sent a reply that was not asked for")?.result)
    }

    fn replied(&mut self, peer: PeerId, id: u32, payload: &[u8]) -> Result<(), Violation> {
        let room = self.room_for_reply(peer, id, payload.len())?;
        // SAFETY: an operation's result is the engine's until it finishes.
        unsafe { memory::scatter(payload, room) };
        self.advance(id, Awaits::REPLY);
        Ok(())
    }

    fn flow(&mut self, peer: PeerId, opened: Result<(Segments, Purpose), Violation>, len: usize) {
        let (room, purpose) = opened.unwrap_or_else(|violation| {
            self.violation(peer, violation);
            (Segments::new(), Purpose::Nothing)
        });
        let new = Inflow { room, arrived: 0, len, purpose };
        let inflow = match self.spare_inflow.take() {
            Some(mut spare) => {
                *spare = new;
                spare
            }
            None => Box::new(new),
        };
        let displaced = self.peers[peer].inflow.replace(inflow);
        if let Some(Inflow { purpose, .. }) = displaced.map(|inflow| *inflow) {
            self.violation(peer, "began a frame in the middle of another");
            if let Purpose::Receive(label, claim) = purpose {
                self.report(&label, claim, Some(ErrorKind::Protocol.into()));
            }
        }
        self.landed(peer, 0);
    }

    /// The whole payload is in its room.
    pub(super) fn conclude(&mut self, peer: PeerId, purpose: Purpose) {
        match purpose {
            Purpose::Receive(label, claim) => self.placed(&label, claim),
            Purpose::Unexpected(label, mut bytes) => {
                // SAFETY: the payload has filled the capacity that was reserved for it.
                unsafe { bytes.set_len(label.len) };
                match self.claim(&label, true) {
                    Some(claim) => {
                        // SAFETY: a claim's room is the engine's until it is reported.
                        unsafe { memory::scatter(&bytes, &claim.room) };
                        self.placed(&label, claim);
                    }
                    None => self.keep_eager(label, Bytes::from_vec(bytes)),
                }
            }
            Purpose::Rendezvous { number, acknowledge } => {
                let rndv = self.rndvs.remove(number as usize);
                if !rndv.is_abandoned {
                    self.report(&rndv.label, rndv.claim, None);
                } else if let Some(bytes) = rndv.kept {
                    let mut label = rndv.label;
                    label.header.flags &= !(flag::ACK_ON_ARRIVAL | flag::ACK_ON_MATCH);
                    self.conclude(peer, Purpose::Unexpected(label, bytes));
                }
                if acknowledge {
                    self.acknowledge(&rndv.label);
                }
            }
            Purpose::Write(write) => self.written(peer, write),
            Purpose::Reply(id) => self.advance(id, Awaits::REPLY),
            Purpose::Part(number) => self.end_part(peer, number),
            Purpose::Nothing => {}
        }
    }

    fn rts_arrived(&mut self, label: Label, rest: &[u8]) -> Result<(), Violation> {
        let (len, rkey) = rest.split_first_chunk().ok_or("sent an RTS without a length")?;
        let len = usize::try_from(u64::from_le_bytes(*len)).ok().filter(|&len| len <= MAX_MESSAGE_LEN);
        let len =
            len.filter(|_| rkey.len() <= MAX_RKEY_LEN + size_of::<u32>()).ok_or("sent an RTS that is too long")?;

        self.take_rts(Label { len, ..label }, Bytes::from_slice(rkey));
        Ok(())
    }

    fn accepted(&mut self, peer: PeerId, header: &Header) -> Result<(), Violation> {
        let (op, len) = (header.op.get(), header.a.get());
        let operation = self.awaiting(peer, op, Awaits::CTS).filter(|operation| len <= operation.source_len as u64);
        let operation = operation.ok_or("asked for data that was not offered")?;
        (operation.awaits, operation.rndv) = (operation.awaits | Awaits::DATA, header.b.get() as u32);
        self.answer(peer, Answer::Data { op, len: len as usize });
        self.offer_answered(peer, op);
        Ok(())
    }

    /// The receiver of a rendezvous has given it up. An operation that has ended has nothing left to fail.
    fn abandoned(&mut self, peer: PeerId, header: &Header) {
        let operation = self.awaiting(peer, header.op.get(), Awaits::DATA | Awaits::RELEASE | Awaits::ACK);
        if let Some(operation) =
            operation.filter(|it| it.header.kind == kind::MESSAGE && u64::from(it.rndv) == header.b.get())
        {
            operation.error = Some(
                Fault::new(ErrorKind::ConnectionAborted, "the receiver gave the message up before it was whole").into(),
            );
        }
    }

    fn offer_answered(&mut self, peer: PeerId, id: u32) {
        if self.awaiting(peer, id, Awaits::CONCEAL).is_some() {
            self.chores.push(Chore::Conceal(peer, id));
        }
        self.advance(id, Awaits::CTS);
    }

    fn accesses_done(&mut self, peer: PeerId, numbers: &[u8]) -> Result<(), Violation> {
        let (numbers, []) = numbers.as_chunks() else { return Err("sent a malformed acknowledgement") };
        for id in numbers.iter().map(|&number| u32::from_le_bytes(number)) {
            self.awaiting(peer, id, Awaits::ACK).ok_or(NOT_UNDER_WAY)?;
            self.advance(id, Awaits::ACK);
        }
        Ok(())
    }

    fn acknowledged(&mut self, peer: PeerId, header: &Header) -> Result<(), Violation> {
        let (id, refusal) = (header.op.get(), Refusal::from_ack(header));
        let answered = if refusal.is_some() { Awaits::ACK | Awaits::REPLY } else { Awaits::ACK | Awaits::CTS };
        let operation = self.awaiting(peer, id, answered).filter(|_| refusal.is_some() || header.a.get() == 0);
        let operation = operation.ok_or(NOT_UNDER_WAY)?;
        if let Some(refusal) = refusal {
            operation.error = Some(refusal.explain(&operation.spans).into());
        }
        if operation.awaits.contains(Awaits::CTS) {
            self.offer_answered(peer, id);
        } else {
            self.advance(id, answered);
        }
        Ok(())
    }
}
