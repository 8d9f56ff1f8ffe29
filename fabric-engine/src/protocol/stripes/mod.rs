//! Large payloads over several rails.
//!
//! The sender puts the frame's header in the stream, and keeps its payload as an *offer*. The receiver finds the room, and
//! then *fetches* the payload in parts: through the stream, and on each side connection. It alone knows what has landed and
//! how fast, so it chooses the parts, and asks again for what a connection has taken with it. It concludes a peer's
//! payloads in their order, and tells the sender of each.

mod fetching;
mod offers;
mod shares;

use std::collections::VecDeque;
use std::ops::Range;

use slab::Slab;

pub(super) use offers::put_large;
pub(super) use shares::shares;

use self::fetching::Bulk;
use self::offers::{Offer, Piece};
use super::inbound::{Purpose, Violation};
use super::peers::{Path, Peer};
use super::target::Write;
use super::{ContextId, Engine, State, Thresholds};
use crate::carrier::{Full, Rkey};
use crate::host;
use crate::memory::Segments;
use crate::peer::{Connection, PairId, PeerId, RAIL_PATIENCE};
use crate::wire::{Header, kind};

/// The most payloads that are offered to one peer at a time. Others go whole, or wait.
const MAX_OFFERS: usize = 4096;
/// The most parts that are asked of one peer at a time.
const MAX_PARTS: usize = 1024;

/// What is being striped to and from one peer.
#[derive(Default)]
pub(super) struct Stripes {
    offers: VecDeque<Offer>,
    next_offer: u32,
    pieces: Slab<Piece>,
    /// Whether an exposure is to be ended.
    has_spent_pieces: bool,
    bulks: VecDeque<Bulk>,
    pub(super) parts: Slab<Part>,
    /// Whether a part is to be pulled.
    has_granted_parts: bool,
    sides: Vec<Side>,
    /// Whether another pair may have become the fastest.
    pub(super) reranks: bool,
}

/// A stretch that this side has asked for, or has given to a device.
pub(super) struct Part {
    /// The payload's number, unless it is part of an access.
    bulk: Option<u32>,
    pub(super) range: Range<usize>,
    /// A side connection, or else the stream.
    pub(super) via: Option<Connection>,
    /// The pair whose speed it measures.
    pair: Option<PairId>,
    stage: PartStage,
}

enum PartStage {
    Asked,
    /// So much has come.
    Arriving(usize),
    Granted(Rkey),
    WithDevice,
}

struct Side {
    connection: Connection,
    outbox: VecDeque<Outgoing>,
    /// The part that is arriving.
    inflow: Option<u32>,
}

/// A frame of a stripe, by the number of its part or piece.
#[derive(Clone, Copy)]
pub(super) enum Outgoing {
    Fetch(u32),
    Piece(u32),
}

impl Part {
    pub(super) fn of_access(range: Range<usize>, via: Option<Connection>, pair: PairId) -> Self {
        Self { bulk: None, range, via, pair: Some(pair), stage: PartStage::WithDevice }
    }
}

impl Stripes {
    fn side(&mut self, connection: Connection) -> &mut Side {
        // Its first frames may come before the engine has heard of it.
        let index = self.sides.iter().position(|side| side.connection == connection).unwrap_or_else(|| {
            self.sides.push(Side { connection, outbox: VecDeque::new(), inflow: None });
            self.sides.len() - 1
        });
        &mut self.sides[index]
    }

    pub(super) fn is_active(&self) -> bool {
        !(self.offers.is_empty() && self.bulks.is_empty() && self.parts.is_empty())
    }

    pub(super) fn has_offers(&self) -> bool {
        !self.offers.is_empty()
    }
}

impl Peer {
    pub(super) fn stripes(&mut self) -> &mut Stripes {
        self.stripes.get_or_insert_default()
    }

    /// The writes whose bytes are arriving, whole or in parts, with their rooms.
    pub(super) fn arriving_writes(&mut self) -> impl Iterator<Item = (&mut Write, &mut Segments)> {
        let whole = self.inflow.iter_mut().map(|inflow| (&mut inflow.purpose, &mut inflow.room));
        let striped =
            self.stripes.iter_mut().flat_map(|it| &mut it.bulks).map(|bulk| (&mut bulk.purpose, &mut bulk.room));
        whole
            .chain(striped)
            .filter_map(|(it, room)| if let Purpose::Write(write) = it { Some((write, room)) } else { None })
    }

    /// The contexts whose regions its striped writes are landing in.
    pub(super) fn striped_targets(&self) -> impl Iterator<Item = ContextId> {
        self.stripes.iter().flat_map(|it| &it.bulks).filter_map(|bulk| match &bulk.purpose {
            Purpose::Write(write) if write.refusal.is_none() => Some(write.ctx),
            _ => None,
        })
    }

    fn queue(&mut self, via: Option<Connection>, frame: Outgoing) {
        match via {
            Some(connection) => self.stripes().side(connection).outbox.push_back(frame),
            None => self.answers.push_back(super::transmit::Answer::Stripe(frame)),
        }
    }
}

impl State {
    /// Whether a payload of `len` bytes goes to the peer in parts.
    #[inline]
    pub(super) fn is_striped(&self, id: PeerId, len: usize) -> bool {
        len > Thresholds::get().striped
            && self.peers.sessions.rails(id).is_some_and(|rails| rails.stripes())
            && self.peers[id].stripes.as_ref().is_none_or(|stripes| stripes.offers.len() < MAX_OFFERS)
    }

    /// Keeps the list of the peers whose side connections need every poll.
    pub(super) fn note_striping(&mut self, id: PeerId) {
        let is_active = self.peers[id].stripes.as_ref().is_some_and(|stripes| stripes.is_active());
        match self.striping.iter().position(|&other| other == id) {
            None if is_active => self.striping.push(id),
            Some(index) if !is_active => _ = self.striping.swap_remove(index),
            _ => {}
        }
    }

    /// A fetch or a whole piece, in the stream or on a side connection.
    pub(super) fn take_stripe(
        &mut self,
        id: PeerId,
        via: Option<Connection>,
        (header, rest): (&Header, &[u8]),
        payload: &[u8],
    ) -> Result<(), Violation> {
        match header.kind {
            kind::FETCH => self.take_fetch(id, via, header, rest),
            kind::FETCHED if via.is_none() => self.take_fetched(id, header.op.get()),
            kind::PIECE if self.is_closing => Ok(()),
            kind::PIECE if !rest.is_empty() => self.take_rkey(id, via, header.op.get(), rest),
            kind::PIECE => {
                let number = self.open_part(id, via, header.op.get(), payload.len())?;
                self.absorb_part(id, number, payload);
                Ok(())
            }
            _ => Err("sent a frame on a connection that is not for its kind"),
        }
    }

    /// Forgets a part, and tells the meter of its pair. One that has not `landed` is not measured.
    pub(super) fn remove_part(&mut self, id: PeerId, number: u32, landed: bool) -> Option<Part> {
        let part = self.peers[id].stripes().parts.try_remove(number as usize)?;
        let pair = part.pair.and_then(|pair| self.peers.sessions.rails_mut(id)?.pair(pair));
        match pair {
            Some(pair) if landed => pair.meter.end(part.range.len(), host::now()),
            Some(pair) => pair.meter.cancel(part.range.len()),
            None => {}
        }
        self.peers[id].stripes().reranks |= landed;
        self.list(id);
        Some(part)
    }

    /// A connection has closed: a side one, or else the main one. Returns whether it has cut an access short.
    pub(super) fn lose_stripes(&mut self, id: PeerId, via: Option<Connection>) -> bool {
        let Some(stripes) = &mut self.peers[id].stripes else { return false };
        stripes.sides.retain(|side| Some(side.connection) != via);
        // The stream goes on with what is in it, on a pair that it would mismeasure.
        let of_link = stripes.parts.iter().filter(|(_, part)| part.via == via);
        let (mut lost, mut kept) = (Vec::new(), Vec::new());
        for (number, part) in of_link {
            let is_in_stream = via.is_none() && matches!(part.stage, PartStage::Asked | PartStage::Arriving(_));
            if is_in_stream { &mut kept } else { &mut lost }.push(number as u32);
        }
        for number in kept {
            let part = &mut self.peers[id].stripes().parts[number as usize];
            let (pair, len) = (part.pair.take(), part.range.len());
            if let Some(pair) = pair.and_then(|pair| self.peers.sessions.rails_mut(id)?.pair(pair)) {
                pair.meter.cancel(len);
            }
        }
        let mut has_cut_access = false;
        for number in lost {
            has_cut_access |= self.peers[id].stripes().parts[number as usize].bulk.is_none();
            self.fail_part(id, number, false);
        }
        self.lose_pieces(id, via);
        self.note_striping(id);
        has_cut_access
    }
}

impl Engine {
    /// A side connection stands.
    pub(super) fn join(&mut self, id: PeerId, side: Connection) {
        let route = &mut self.transport.routes.list[side.route()];
        (route.connections, route.sides) = (route.connections - 1, route.sides + 1);
        self.state.peers[id].stripes().side(side);
        self.trust(side, true);
        self.hurry(id, side);
        if let Some(main) = self.state.peers[id].path.connection() {
            self.hurry(id, main);
        }
    }

    /// Has the carrier give a silent connection up soon, if there is another pair to go on with.
    pub(super) fn hurry(&mut self, id: PeerId, connection: Connection) {
        if self.state.peers.sessions.rails(id).is_some_and(|rails| rails.is_impatient()) {
            self.transport.routes.list[connection.route()].carrier.set_patience(connection.id(), RAIL_PATIENCE);
        }
    }

    pub(super) fn close_side(&mut self, id: PeerId, side: Connection) {
        let route = &mut self.transport.routes.list[side.route()];
        (route.connections, route.sides) = (route.connections + 1, route.sides - 1);
        self.close_connection(side, None);
        let has_cut_access = self.state.lose_stripes(id, Some(side));
        // An access is repeated only once a handshake has shown that its target has closed every connection.
        let main = self.state.peers[id].path.connection().filter(|&main| self.state.peers.sessions.peer_on(main) == id);
        if let Some(main) = main.filter(|_| has_cut_access) {
            self.shut_down(main);
        }
    }

    /// Lets go of the memory that a closing endpoint's side connections have.
    pub(super) fn abandon_sides(&mut self, id: PeerId) {
        for side in self.state.peers[id].stripes.take().into_iter().flat_map(|stripes| stripes.sides) {
            self.close_side(id, side.connection);
        }
    }

    /// Does what is due for a peer's stripes outside the stream. Succeeds if nothing waits for room.
    #[inline(never)]
    pub(super) fn serve_stripes(&mut self, id: PeerId) -> Result<(), Full> {
        self.conceal_spent_pieces(id);
        self.start_pulls(id);
        if let Path::Open(_) = self.state.peers[id].path {
            self.state.ask_for_parts(id);
            if !self.state.peers[id].has_device_work() && std::mem::take(&mut self.state.peers[id].stripes().reranks) {
                self.rerank(id);
            }
        }
        let mut outcome = Ok(());
        for index in 0..self.state.peers[id].stripes().sides.len() {
            while let Some(side) = self.state.peers[id].stripes().sides.get_mut(index)
                && let (connection, Some(frame)) = (side.connection, side.outbox.pop_front())
            {
                if self.send_stripe(id, Some(connection), frame).is_err() {
                    self.state.peers[id].stripes().sides[index].outbox.push_front(frame);
                    outcome = Err(Full);
                    break;
                }
            }
        }
        self.state.note_striping(id);
        outcome
    }

    fn rerank(&mut self, id: PeerId) {
        let sessions = &mut self.state.peers.sessions;
        let timeout = sessions.poll_timeout();
        sessions.drop_laggards(id, host::now());
        sessions.consider_move(id, host::now());
        self.state.needs_driving |= sessions.has_actions() || sessions.poll_timeout() != timeout;
        if sessions.rails(id).is_some_and(|rails| rails.is_moving()) {
            self.state.peers[id].close_short_accesses();
        }
    }

    pub(super) fn send_stripe(&mut self, id: PeerId, via: Option<Connection>, frame: Outgoing) -> Result<(), Full> {
        match frame {
            Outgoing::Fetch(part) => self.send_fetch(id, via, part),
            Outgoing::Piece(piece) => self.send_piece(id, via, piece),
        }
    }
}
