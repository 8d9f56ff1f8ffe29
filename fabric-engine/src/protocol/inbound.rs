//! The engine as its transport's sink: every frame from a peer is checked here first.

use fabric_core::ErrorKind;
use fabric_core::{Address, Fault, IoVec};
use zerocopy::FromBytes;

use super::operation::{Awaits, Lender};
use super::peers::SELF;
use super::receive::{Bytes, Claim, Label};
use super::target::Write;
use super::transmit::Answer;
use super::{Chore, State, StationId};
use crate::memory::{self, Segments};
use crate::native::DeviceOutcome;
use crate::offer::MAX_MESSAGE_LEN;
use crate::transport::{MAX_EAGER_LEN, MAX_TICKET_LEN, PeerId, Route, Sink, Token};
use crate::wire::{Header, Plain, Refusal, flag, kind};

/// How much of an unwanted payload is taken in one step.
const WASTE_LEN: usize = 64 << 10;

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
    /// An eager message that no receive took. It is matched again once it is whole.
    Unexpected(Label, Vec<u8>),
    Fetch {
        number: u32,
        acknowledge: bool,
    },
    Write(Write),
    Reply(u32),
    Nothing,
}

/// How a peer broke the protocol.
pub(super) type Violation = &'static str;

type Parsed<'a> = (StationId, Header, &'a [u8]);

// SAFETY: a landing is a claim's or a region's room, or its own waste.
unsafe impl Sink for State {
    fn identify(&mut self, address: &Address) -> PeerId {
        self.consider_sweep();
        self.peers.identify(address)
    }

    #[inline(always)]
    fn deliver(&mut self, peer: PeerId, header: &[u8], payload: &[u8]) {
        if let Some(plain) = Plain::read(header)
            && payload.len() <= MAX_EAGER_LEN
            && self.peers[peer].is_trusted
            && self.arrive_plainly(peer, plain, payload)
        {
            return;
        }
        self.deliver_in_general(peer, header, payload);
    }

    fn begin(&mut self, peer: PeerId, header: &[u8], len: usize) {
        let opened = self.parse(peer, header, &[]).and_then(|frame| match frame {
            Some((station, header, rest)) => self.open(Label { peer, station, header, len }, rest),
            None => Ok((Segments::new(), Purpose::Nothing)),
        });
        self.flow(peer, opened, len);
    }

    fn absorb(&mut self, peer: PeerId, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.peers[peer].inflow.is_some() {
            let room = self.landing(peer);
            let len = room.len.min(bytes.len());
            // SAFETY: a landing can be written.
            unsafe { memory::copy(bytes.as_ptr(), room.base, len) };
            bytes = &bytes[len..];
            self.landed(peer, len);
        }
    }

    fn landing(&mut self, peer: PeerId) -> IoVec {
        let inflow = self.peers[peer].inflow.as_ref();
        let due = inflow.map_or(WASTE_LEN, |inflow| inflow.len - inflow.arrived);
        let room = inflow.and_then(|inflow| memory::from_offset(&inflow.room, inflow.arrived)).unwrap_or_else(|| {
            self.waste.resize(WASTE_LEN, 0);
            IoVec::from(&mut self.waste[..])
        });
        IoVec { len: room.len.min(due), ..room }
    }

    fn landed(&mut self, peer: PeerId, len: usize) {
        let ended = self.peers[peer].inflow.take_if(|inflow| {
            inflow.arrived += len;
            inflow.arrived >= inflow.len
        });
        if let Some(inflow) = ended {
            self.conclude(peer, inflow.purpose);
        }
    }

    fn released(&mut self, token: Token) {
        match token.into() {
            Lender::Operation(id) => self.advance(id, Awaits::RELEASE),
            Lender::Region(number) => self.end_loan(number),
        }
    }

    fn pulled(&mut self, token: Token, succeeded: bool) {
        let number = token.0 as u32;
        let peer = self.fetches[number as usize].label.peer;
        if succeeded {
            self.conclude(peer, Purpose::Fetch { number, acknowledge: true });
        } else {
            self.answer(peer, Answer::Fetch(number));
        }
    }

    fn transacted(&mut self, token: Token, outcome: DeviceOutcome) {
        self.device_finished(token.0 as u32, outcome);
    }

    fn rerouted(&mut self, peer: PeerId, route: Route) {
        let peer = &mut self.peers[peer];
        if let Some(known) = peer.route.as_mut().filter(|known| !known.connected) {
            (*known, peer.traffic.route) = (Route { connected: false, ..route }, route.name);
        }
    }

    fn connected(&mut self, peer: PeerId) {
        let Some(route) = self.peers[peer].route.as_mut().filter(|route| !route.connected) else { return };
        route.connected = true;
        self.open_direct_path(peer);
        for id in self.operations_of(peer) {
            if self.awaiting(peer, id, Awaits::CONNECTION).is_some() {
                self.advance(id, Awaits::CONNECTION);
            }
        }
    }

    fn parted(&mut self, peer: PeerId) {
        self.native.forget(peer);
    }

    fn outdated(&mut self, peer: PeerId) {
        self.outdate(peer);
    }

    fn failed(&mut self, peer: PeerId, fault: Fault) {
        self.fail_peer(peer, fault);
    }
}

impl State {
    #[inline(never)]
    fn deliver_in_general(&mut self, peer: PeerId, header: &[u8], payload: &[u8]) {
        let handled = self.parse(peer, header, payload).and_then(|frame| {
            let Some((station, header, rest)) = frame else { return Ok(()) };
            let label = Label { peer, station, header, len: payload.len() };
            if header.kind == kind::MESSAGE && payload.len() <= MAX_EAGER_LEN && rest.is_empty() {
                self.arrive(label, payload);
                return Ok(());
            }
            self.deliver_other(label, rest, payload)
        });
        if let Err(violation) = handled {
            self.violation(peer, violation);
        }
    }

    pub(super) fn open_direct_path(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        let is_open = id != SELF && peer.trial.is_none() && !self.is_suspended && self.outdated.is_none();
        if let Some(route) = peer.route.filter(|_| is_open) {
            peer.direct_below = route.copy_max.min(route.eager_max) + 1;
        }
    }

    #[inline(never)]
    fn deliver_other(&mut self, label: Label, rest: &[u8], payload: &[u8]) -> Result<(), Violation> {
        let Label { peer, header, .. } = label;
        match header.kind {
            kind::ATOMIC => self.atomic_requested(&label, rest, payload),
            kind::LEGACY => self.legacy_arrived(label, payload),
            kind::CALL | kind::WELCOME | kind::DENY | kind::FAREWELL => self.greeted(peer, &header, payload),
            kind::MESSAGE | kind::DATA | kind::WRITE | kind::REPLY => {
                self.open(label, rest).map(|(room, purpose)| {
                    // SAFETY: the room of a purpose can be written until it is concluded.
                    unsafe { memory::scatter(payload, &room) };
                    self.conclude(peer, purpose);
                })
            }
            _ if !payload.is_empty() => Err("sent a payload with a frame that has none"),
            kind::OFFER => self.offer_arrived(label, rest),
            kind::ACCEPT => self.accepted(peer, &header),
            kind::ACK => self.acknowledged(peer, &header),
            kind::READ => self.read_requested(&label, rest),
            kind::RESOLVE => {
                self.answer(peer, Answer::Grant(header.a.get()));
                Ok(())
            }
            kind::GRANT => self.granted(peer, &header, rest),
            kind::CREDIT => {
                self.peers[peer].credit.starved = header.a.get() != 0;
                Ok(())
            }
            _ => Err("sent an unknown kind of frame"),
        }
    }

    /// The station of a request, the header, and what follows it. A request that comes after the end
    /// of its connection gives nothing, and neither does a frame that is dealt with here.
    #[inline(always)]
    fn parse<'a>(&mut self, peer: PeerId, bytes: &'a [u8], payload: &[u8]) -> Result<Option<Parsed<'a>>, Violation> {
        let (mut header, rest) = Header::read_from_prefix(bytes).map_err(|_| "sent a header that is too short")?;
        if self.outdated.is_some() {
            return Err("called an outdated endpoint");
        }
        if !self.peers[peer].is_trusted || matches!(header.kind, kind::CHALLENGE | kind::PROOF) {
            return if self.is_expelled(peer) { Ok(None) } else { self.examine(peer, &header, payload).map(|()| None) };
        }
        if self.is_closing {
            return Ok(None);
        }
        self.peers[peer].credit.gain(header.credit.get());
        let station = if kind::is_request(header.kind) {
            self.station_for(peer, header.take_context())?
        } else {
            Some(StationId::HOME)
        };
        Ok(station.map(|station| (station, header, rest)))
    }

    /// Finds room for a payload.
    fn open(&mut self, label: Label, rest: &[u8]) -> Result<(Segments, Purpose), Violation> {
        let Label { peer, header, len, .. } = label;
        let number = header.op.get();
        match header.kind {
            kind::MESSAGE if len <= MAX_EAGER_LEN && rest.is_empty() => Ok(match self.claim(&label) {
                Some(claim) => (claim.room.clone(), Purpose::Receive(label, claim)),
                None => {
                    let mut bytes = Vec::with_capacity(len);
                    (memory::keep(&[IoVec { base: bytes.as_mut_ptr(), len }]), Purpose::Unexpected(label, bytes))
                }
            }),
            kind::DATA => {
                let fetch = self.fetches.get_mut(number as usize);
                let fetch = fetch.filter(|fetch| fetch.label.peer == peer && fetch.accepted && fetch.len == len);
                let fetch = fetch.ok_or("sent data that was not asked for")?;
                fetch.accepted = false;
                Ok((fetch.claim.room.clone(), Purpose::Fetch { number, acknowledge: header.has(flag::ACK_ON_ARRIVAL) }))
            }
            kind::REPLY => {
                let operation = self.awaiting(peer, number, Awaits::REPLY).filter(|operation| operation.len == len);
                Ok((operation.ok_or("sent a reply that was not asked for")?.result.clone(), Purpose::Reply(number)))
            }
            kind::WRITE => self.write_requested(&label, rest).map(|(room, write)| (room, Purpose::Write(write))),
            _ => Err("sent a payload that is too long for its frame"),
        }
    }

    fn flow(&mut self, peer: PeerId, opened: Result<(Segments, Purpose), Violation>, len: usize) {
        let (room, purpose) = opened.unwrap_or_else(|violation| {
            self.violation(peer, violation);
            (Segments::new(), Purpose::Nothing)
        });
        // Behind two transports, a successor can be heard before its predecessor's end is reported.
        let displaced = self.peers[peer].inflow.replace(Inflow { room, arrived: 0, len, purpose });
        if let Some(Purpose::Receive(label, claim)) = displaced.map(|inflow| inflow.purpose) {
            let fault = Fault::new(ErrorKind::ConnectionReset, "the peer ended in the middle of this message");
            self.report(&label, claim, Some(fault.into()));
        }
        self.landed(peer, 0);
    }

    /// The whole payload is in its room.
    fn conclude(&mut self, peer: PeerId, purpose: Purpose) {
        match purpose {
            Purpose::Receive(label, claim) => self.placed(&label, claim),
            Purpose::Unexpected(label, mut bytes) => {
                // SAFETY: the payload has filled the capacity that was reserved for it.
                unsafe { bytes.set_len(label.len) };
                match self.claim(&label) {
                    Some(claim) => {
                        // SAFETY: a claim's room is the engine's until it is reported.
                        unsafe { memory::scatter(&bytes, &claim.room) };
                        self.placed(&label, claim);
                    }
                    None => self.keep_eager(label, Bytes::from_vec(bytes)),
                }
            }
            Purpose::Fetch { number, acknowledge } => {
                let fetch = self.fetches.remove(number as usize);
                self.take_legacy(&fetch.label, self.peers[peer].epoch);
                self.report(&fetch.label, fetch.claim, None);
                if acknowledge {
                    self.acknowledge(&fetch.label);
                }
            }
            Purpose::Write(write) => self.written(peer, write),
            Purpose::Reply(id) => self.advance(id, Awaits::REPLY),
            Purpose::Nothing => {}
        }
    }

    fn offer_arrived(&mut self, label: Label, rest: &[u8]) -> Result<(), Violation> {
        let (len, ticket) = rest.split_first_chunk().ok_or("sent an offer without a length")?;
        let len = usize::try_from(u64::from_le_bytes(*len)).ok().filter(|&len| len <= MAX_MESSAGE_LEN);
        let len = len.filter(|_| ticket.len() <= MAX_TICKET_LEN).ok_or("sent an offer that is too long")?;
        // An earlier offer under this number is over.
        self.take_legacy(&label, self.peers[label.peer].epoch);
        self.offered(Label { len, ..label }, ticket.into());
        Ok(())
    }

    fn accepted(&mut self, peer: PeerId, header: &Header) -> Result<(), Violation> {
        let (op, len) = (header.op.get(), header.a.get());
        let operation = self.awaiting(peer, op, Awaits::ACCEPT).filter(|operation| len <= operation.source_len as u64);
        operation.ok_or("asked for data that was not offered")?.awaits |= Awaits::DATA;
        self.answer(peer, Answer::Data { op, len: len as usize, their_id: header.b.get() as u32 });
        self.offer_answered(peer, op);
        Ok(())
    }

    fn offer_answered(&mut self, peer: PeerId, id: u32) {
        if self.awaiting(peer, id, Awaits::CONCEAL).is_some() {
            self.chores.push(Chore::Conceal(peer, id));
        }
        self.advance(id, Awaits::ACCEPT);
    }

    fn acknowledged(&mut self, peer: PeerId, header: &Header) -> Result<(), Violation> {
        let (id, refusal) = (header.op.get(), Refusal::from_ack(header));
        let answered = if refusal.is_some() { Awaits::ACK | Awaits::REPLY } else { Awaits::ACK | Awaits::ACCEPT };
        let operation = self.awaiting(peer, id, answered).filter(|_| refusal.is_some() || header.a.get() == 0);
        let operation = operation.ok_or("acknowledged an operation that is not under way")?;
        operation.error = refusal.map(|refusal| refusal.explain(&operation.spans).into());
        if operation.awaits.contains(Awaits::ACCEPT) {
            self.offer_answered(peer, id);
        } else {
            self.advance(id, answered);
        }
        Ok(())
    }
}
