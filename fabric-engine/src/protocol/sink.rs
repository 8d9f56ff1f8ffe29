//! The engine as a carrier's sink: it counts each frame into its session's stream, and keeps the
//! control frames for the sessions' machine.

use fabric_core::IoVec;
use zerocopy::FromBytes;

use super::State;
use super::inbound::{Purpose, Violation};
use super::operation::Lender;
use super::transmit::Answer;
use crate::carrier::{ConnectionId, DeviceOutcome, End, MappableRegion, Sink, SocketPair, Token};
use crate::host;
use crate::peer::{CONTROL, Connection, Control, HEADER_UNITS, PeerId, TAIL};
use crate::wire::{Header, ShortHeader, kind};

pub(super) struct Events<'a> {
    pub(super) state: &'a mut State,
    pub(super) route: usize,
    /// If not, the engine acknowledges.
    pub(super) retains: bool,
    pub(super) accepted: usize,
    pub(super) has_heard: bool,
}

impl Events<'_> {
    #[inline(always)]
    fn peer(&self, id: ConnectionId) -> PeerId {
        self.state.peers.sessions.peer_at(self.route, id)
    }

    /// Counts what has come from a peer, if there is one.
    #[inline(always)]
    fn count(&mut self, id: PeerId, units: u64) -> bool {
        let Some(peer) = self.state.peers.get_mut(id) else { return false };
        peer.stream.received += units;
        self.note_heard(id);
        true
    }

    #[inline(always)]
    fn note_heard(&mut self, id: PeerId) {
        self.has_heard = true;
        if !self.retains {
            self.state.owe_acknowledgement(id);
        }
    }

    /// Delivers the usual messages that `frames` start with, and the frame after those. Returns whether there was one.
    #[inline(always)]
    fn deliver_some<'a>(&mut self, id: ConnectionId, frames: &mut impl Iterator<Item = (&'a [u8], &'a [u8])>) -> bool {
        let peer = self.peer(id);
        let (count, left) = self.state.arrive_short(peer, frames);
        if count > 0 {
            self.note_heard(peer);
        }
        if let Some((header, payload)) = left {
            self.deliver_other(id, header, payload);
        }
        left.is_some()
    }

    #[inline(never)]
    fn deliver_other(&mut self, id: ConnectionId, header: &[u8], payload: &[u8]) {
        let peer = self.peer(id);
        match header.first() {
            Some(&CONTROL) => self.control(id, Control::read(header, payload)),
            _ if header == TAIL => {
                self.begin(id, header, payload.len());
                self.absorb(id, payload);
            }
            _ if self.count(peer, HEADER_UNITS + payload.len() as u64) => {
                self.state.deliver_in_general(peer, header, payload);
            }
            _ => self.take_beside(id, header, |state, peer, side, frame| {
                state.take_stripe(peer, Some(side), frame, payload)
            }),
        }
    }

    /// Has `take` deal with a frame that belongs to no stream, if it has come by a side connection.
    fn take_beside(
        &mut self,
        id: ConnectionId,
        header: &[u8],
        take: impl FnOnce(&mut State, PeerId, Connection, (&Header, &[u8])) -> Result<(), Violation>,
    ) {
        let side = Connection::new(self.route, id);
        let Some((peer, (header, rest))) =
            self.state.peers.sessions.peer_beside(side).zip(Header::read_from_prefix(header).ok())
        else {
            return self.control(id, Control::Stray);
        };
        self.has_heard = true;
        if !self.state.peers[peer].is_muted
            && let Err(violation) = take(self.state, peer, side, (&header, rest))
        {
            self.state.violation(peer, violation);
        }
    }

    #[cold]
    fn control(&mut self, id: ConnectionId, control: Control<'_>) {
        match (control, self.peer(id)) {
            (Control::Ack(position), peer) if peer != PeerId::NOBODY => self.state.take_acknowledgement(peer, position),
            (control, _) => self.state.sessions().receive(Connection::new(self.route, id), control, host::now()),
        }
    }
}

// SAFETY: a landing is a claim's or a region's room, or the engine's own waste.
unsafe impl Sink for Events<'_> {
    fn accepted(&mut self, id: ConnectionId, sockets: Option<SocketPair>) {
        self.accepted += 1;
        self.state.sessions().accepted(Connection::new(self.route, id), sockets, host::now());
    }

    fn opened(&mut self, id: ConnectionId) {
        self.state.sessions().opened(Connection::new(self.route, id), host::now());
    }

    fn secured(&mut self, id: ConnectionId, channel: &[u8]) {
        self.state.sessions().secured(Connection::new(self.route, id), channel);
    }

    #[inline(always)]
    fn deliver(&mut self, id: ConnectionId, header: &[u8], payload: &[u8]) {
        if ShortHeader::read(header).is_some() {
            self.deliver_some(id, &mut [(header, payload)].into_iter());
        } else {
            self.deliver_other(id, header, payload);
        }
    }

    #[inline(always)]
    fn deliver_all<'a>(&mut self, id: ConnectionId, frames: &mut impl Iterator<Item = (&'a [u8], &'a [u8])>) {
        while self.deliver_some(id, frames) {}
    }

    fn begin(&mut self, id: ConnectionId, header: &[u8], len: usize) {
        let (peer, is_tail) = (self.peer(id), header == TAIL);
        if !self.count(peer, if is_tail { 0 } else { HEADER_UNITS }) {
            self.take_beside(id, header, |state, peer, side, (header, _)| state.begin_beside(peer, side, header, len));
        } else if !is_tail {
            self.state.begin(peer, header, len);
        } else if self.state.peers[peer].inflow.as_ref().is_none_or(|inflow| inflow.due() != len) {
            self.state.violation(peer, "went on with a frame that it had not begun");
        }
    }

    fn absorb(&mut self, id: ConnectionId, bytes: &[u8]) {
        let peer = self.peer(id);
        if self.count(peer, bytes.len() as u64) {
            self.state.absorb(peer, bytes);
        } else {
            self.state.absorb_beside(Connection::new(self.route, id), bytes);
        }
    }

    fn landing(&mut self, id: ConnectionId) -> IoVec {
        let peer = self.peer(id);
        let beside = (peer == PeerId::NOBODY).then(|| self.state.landing_beside(Connection::new(self.route, id)));
        beside.flatten().unwrap_or_else(|| self.state.landing(peer))
    }

    fn is_unexpected(&self, id: ConnectionId) -> bool {
        self.state.unexpected_inflow(self.peer(id)).is_some()
    }

    fn landed(&mut self, id: ConnectionId, len: usize) {
        let peer = self.peer(id);
        if self.count(peer, len as u64) {
            self.state.landed(peer, len);
        } else {
            self.state.landed_beside(Connection::new(self.route, id), len);
        }
    }

    fn awaits_answer(&self, id: ConnectionId) -> bool {
        let (id, operations) = (self.peer(id), &self.state.operations);
        self.state.peers.get(id).is_some_and(|peer| peer.under_way + peer.requests.len() > 0)
            && operations.iter().any(|(_, it)| it.peer == id && it.header.kind != kind::MESSAGE)
    }

    fn interrupted(&mut self) {
        self.state.is_interrupted = true;
    }

    fn mappable(&mut self, id: ConnectionId, key: u64) -> Option<MappableRegion> {
        self.state.mappable(self.peer(id), key)
    }

    fn released(&mut self, id: ConnectionId, token: Token) {
        let token = match self.state.peers.get_mut(self.peer(id)) {
            Some(peer) => peer.stream.released(token, self.retains),
            None => self.state.peers.sessions.peer_beside(Connection::new(self.route, id)).map(|_| token),
        };
        if let Some(token) = token {
            self.state.released(token);
        }
    }

    fn pulled(&mut self, token: Token, succeeded: bool) {
        if let Lender::Part(peer, number) = token.into() {
            return self.state.part_pulled(peer, number, succeeded);
        }
        let number = token.0 as u32;
        let rndv = &mut self.state.rndvs[number as usize];
        rndv.is_pulling = false;
        let peer = rndv.label.peer;
        if succeeded {
            self.state.conclude(peer, Purpose::Rendezvous { number, acknowledge: true });
        } else {
            self.state.answer(peer, Answer::Rendezvous(number));
        }
    }

    fn transacted(&mut self, token: Token, outcome: DeviceOutcome) {
        match token.into() {
            Lender::Piece(peer, number) => self.state.end_piece(peer, number),
            Lender::Part(peer, number) => self.state.access_part_finished(peer, number, outcome),
            Lender::Operation(id) | Lender::Region(id) => self.state.device_finished(id, outcome),
        }
    }

    fn written(&mut self, id: ConnectionId, len: usize, data: u64) {
        let peer = self.peer(id);
        if peer != PeerId::NOBODY {
            self.state.written_by_device(peer, len, data);
        }
    }

    fn ended(&mut self, id: ConnectionId, end: Box<End>) {
        self.state.sessions().ended(Connection::new(self.route, id), *end, host::now());
    }
}
