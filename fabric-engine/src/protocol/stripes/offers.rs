//! The sender's side of a striped payload.

use std::ops::Range;

use fabric_core::{Descriptor, IoVec, RemoteSpan};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::{MAX_PARTS, Outgoing};
use crate::carrier::{Full, MAX_RKEY_LEN, Payload, SMALL_PAYLOAD_LEN, Token};
use crate::memory::{self, Segments};
use crate::peer::{Connection, PeerId};
use crate::protocol::inbound::Violation;
use crate::protocol::operation::{Lender, Operation};
use crate::protocol::peers::{Path, Peer};
use crate::protocol::transmit::put;
use crate::protocol::transport::Transport;
use crate::protocol::{Engine, State};
use crate::wire::{Frame, Header, Spans, Striped, flag, kind};

/// A payload whose header is in the stream.
pub(super) struct Offer {
    number: u32,
    segments: Segments,
    len: usize,
    descriptor: Descriptor,
    /// What its lender is told once the peer has all of it, and no carrier any.
    token: Token,
    /// What `segments` points to, once the lender has had its memory back.
    copy: Vec<u8>,
    /// Where it goes, if it is a write.
    spans: Spans,
    is_taken: bool,
}

/// A part of an offer that the peer has asked for.
pub(super) struct Piece {
    offer: u32,
    /// The peer's number for it.
    part: u32,
    range: Range<usize>,
    via: Option<Connection>,
    stage: PieceStage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PieceStage {
    Queued {
        may_be_pulled: bool,
    },
    Lent,
    Exposed,
    /// The peer has finished with its exposure.
    Spent,
    Concealing,
}

/// As [`put`] with a lender, or with `is_striped` as an offer, which counts as lent.
///
/// # Safety
///
/// The payload can be read until it is released or reclaimed.
#[inline]
pub(in crate::protocol) unsafe fn put_large(
    transport: &mut Transport,
    (id, peer): (PeerId, &mut Peer),
    (header, spans): (Header, &[RemoteSpan]),
    (payload, descriptor): (Payload<'_>, Descriptor),
    (lender, is_striped): (Option<Lender>, bool),
) -> Result<bool, Full> {
    let Some(lender) = lender.filter(|_| is_striped) else {
        // SAFETY: the caller's promise is the one that is needed.
        return unsafe { put(transport, (id, peer), header, |frame| frame.append_spans(spans), payload, lender) };
    };
    let (number, len) = (peer.stripes().next_offer, payload.len);
    let extend = |frame: &mut Frame| {
        frame.append_spans(spans);
        frame.append(Striped { number: u64::from(number).into(), len: (len as u64).into() }.as_bytes());
    };
    // SAFETY: there is no payload.
    unsafe {
        put(
            transport,
            (id, peer),
            Header { kind: kind::striped(header.kind), ..header },
            extend,
            Payload::default(),
            None,
        )
    }?;
    let (segments, token, spans) = (memory::keep(payload.segments), lender.into(), Spans::from_slice(spans));
    peer.short_below *= usize::from(spans.is_empty());
    let stripes = peer.stripes();
    stripes.offers.push_back(Offer {
        number,
        segments,
        len,
        descriptor,
        token,
        copy: Vec::new(),
        spans,
        is_taken: false,
    });
    stripes.next_offer = number.wrapping_add(1);
    Ok(true)
}

impl Peer {
    fn striped_writes(&self) -> impl Iterator<Item = &Offer> {
        self.stripes.iter().flat_map(|it| &it.offers).filter(|offer| !offer.is_taken && !offer.spans.is_empty())
    }

    /// Whether a write is still landing, which nothing in the stream would wait for.
    pub(in crate::protocol) fn has_striped_write(&self) -> bool {
        self.striped_writes().next().is_some()
    }

    /// Whether a striped write may start: it lands on no byte of those before it, and ends after them.
    pub(in crate::protocol) fn may_write_beside(&self, write: &Operation) -> bool {
        let end = |span: &RemoteSpan| span.address.saturating_add(span.len as u64);
        // Regions with different keys may have the same memory.
        let is_apart = |one: &RemoteSpan, other: &RemoteSpan| {
            one.key == other.key && (end(one) <= other.address || end(other) <= one.address)
        };
        let mut earlier = self.striped_writes().flat_map(|offer| &offer.spans);
        earlier.all(|one| write.spans.iter().all(|other| is_apart(one, other)))
    }
}

impl State {
    pub(super) fn take_fetch(
        &mut self,
        id: PeerId,
        via: Option<Connection>,
        header: &Header,
        rest: &[u8],
    ) -> Result<(), Violation> {
        let (offer, part) =
            (U64::read_from_bytes(rest).map_err(|_| "sent a malformed fetch")?.get() as u32, header.op.get());
        let (stripes, start) = (self.peers[id].stripes(), header.a.get() as usize);
        let range = start..start.saturating_add(header.b.get() as usize);
        let Some(found) = stripes.offers.iter().find(|it| it.number == offer && !it.is_taken) else {
            // The peer may have given this connection up, and fetched the rest on another.
            return via.map(drop).ok_or("asked for data that was not offered");
        };
        if range.is_empty() || range.end > found.len || stripes.pieces.len() >= 4 * MAX_PARTS {
            return Err("asked for more than was offered");
        }
        let may_be_pulled = header.has(flag::MAY_PULL) && found.token != Token::UNCLAIMED;
        // The peer uses a number again only once it has finished with that part.
        stripes.spend(|piece| piece.part == part && piece.via == via);
        let number =
            stripes.pieces.insert(Piece { offer, part, range, via, stage: PieceStage::Queued { may_be_pulled } });
        self.peers[id].queue(via, Outgoing::Piece(number as u32));
        self.list(id);
        Ok(())
    }

    pub(super) fn take_fetched(&mut self, id: PeerId, number: u32) -> Result<(), Violation> {
        let stripes = self.peers[id].stripes();
        let offer = stripes.offers.iter_mut().find(|offer| offer.number == number);
        offer.ok_or("has taken data that was not offered")?.is_taken = true;
        stripes.spend(|piece| piece.offer == number);
        self.end_offers(id);
        // That also opens its short path again.
        self.list(id);
        Ok(())
    }

    /// No carrier has the piece any more.
    pub(in crate::protocol) fn end_piece(&mut self, id: PeerId, number: u32) {
        if self.peers[id].stripes.as_mut().and_then(|it| it.pieces.try_remove(number as usize)).is_some() {
            self.end_offers(id);
        }
    }

    pub(super) fn lose_pieces(&mut self, id: PeerId, via: Option<Connection>) {
        let is_in_stream =
            |piece: &Piece| via.is_none() && matches!(piece.stage, PieceStage::Queued { .. } | PieceStage::Lent);
        self.peers[id].stripes().pieces.retain(|_, piece| piece.via != via || is_in_stream(piece));
        self.end_offers(id);
    }

    fn end_offers(&mut self, id: PeerId) {
        loop {
            let stripes = self.peers[id].stripes();
            let is_free = |offer: &Offer| stripes.pieces.iter().all(|(_, piece)| piece.offer != offer.number);
            // They are taken in their order.
            let index = stripes.offers.iter().take_while(|offer| offer.is_taken).position(is_free);
            let Some(offer) = index.and_then(|index| stripes.offers.remove(index)) else { break };
            self.released(offer.token);
        }
        self.note_striping(id);
    }
}

impl super::Stripes {
    fn spend(&mut self, is_spent: impl Fn(&Piece) -> bool) {
        for (_, piece) in
            self.pieces.iter_mut().filter(|(_, piece)| piece.stage == PieceStage::Exposed && is_spent(piece))
        {
            (piece.stage, self.has_spent_pieces) = (PieceStage::Spent, true);
        }
    }
}

impl Engine {
    pub(super) fn send_piece(&mut self, id: PeerId, via: Option<Connection>, number: u32) -> Result<(), Full> {
        let Self { transport, state, .. } = self;
        let (peer, lender) = (&mut state.peers[id], Lender::Piece(id, number));
        let (path, term, stripes) = (via.map_or(peer.path, Path::Open), peer.term, peer.stripes());
        let piece = &stripes.pieces[number as usize];
        let offer = stripes.offers.iter().find(|it| it.number == piece.offer).expect("an offer outlasts its pieces");
        let (header, len) = (Header::new(kind::PIECE, 0, piece.part, 0, 0), piece.range.len());
        let payload = Payload { segments: &memory::stretch(&offer.segments, &piece.range), len };
        let may_be_pulled = piece.stage == PieceStage::Queued { may_be_pulled: true } && !offer.is_taken;
        let memory = transport.remote_memory(path).filter(|_| may_be_pulled && offer.token != Token::UNCLAIMED);
        // SAFETY: an offer's memory can be read while it has a piece, or until the exposure is ended for a reclaim.
        let rkey =
            memory.and_then(|(memory, on)| unsafe { memory.expose(on, payload, offer.descriptor, lender.into()) });
        let extend = |frame: &mut Frame| {
            if let Some(rkey) = &rkey {
                frame.append(&rkey[..rkey.len().min(MAX_RKEY_LEN)]);
                frame.append(&term.to_le_bytes());
            }
        };
        let (payload, loan) = if rkey.is_some() { (Payload::default(), None) } else { (payload, Some(lender)) };
        // SAFETY: as above, and a reclaim reaches the loans too.
        let sent = unsafe { put_on(transport, (id, peer), via, header, extend, (payload, loan)) };
        if sent.is_err()
            && rkey.is_some()
            && let Some((memory, connection)) = transport.remote_memory(path)
        {
            memory.conceal(connection, lender.into());
        }
        let is_lent = sent?;
        if let Some(connection) = path.connection().filter(|_| via.is_some() || rkey.is_some()) {
            state.route_bytes[connection.route()].sent += len as u64;
        }
        state.peers[id].stripes().pieces[number as usize].stage =
            if is_lent { PieceStage::Lent } else { PieceStage::Exposed };
        if !is_lent && rkey.is_none() {
            state.end_piece(id, number);
        }
        Ok(())
    }

    pub(super) fn conceal_spent_pieces(&mut self, id: PeerId) {
        let peer = &mut self.state.peers[id];
        let (main, stripes) = (peer.path, peer.stripes());
        if !std::mem::take(&mut stripes.has_spent_pieces) {
            return;
        }
        stripes.pieces.retain(|number, piece| {
            if piece.stage != PieceStage::Spent {
                return true;
            }
            piece.stage = PieceStage::Concealing;
            let memory = self.transport.remote_memory(piece.via.map_or(main, Path::Open));
            memory.is_some_and(|(memory, connection)| {
                memory.conceal_later(connection, Lender::Piece(id, number as u32).into())
            })
        });
        self.state.end_offers(id);
    }

    /// Stops using a lender's memory now, by copying it. The token is not released later. After `false` there was no
    /// memory for that, and the session cannot go on.
    pub(in crate::protocol) fn reclaim(&mut self, id: PeerId, token: Token) -> bool {
        let Self { transport, state, .. } = self;
        let Peer { path, stream, stripes, .. } = &mut state.peers[id];
        let offered = stripes
            .as_deref_mut()
            .and_then(|it| Some((it.offers.iter_mut().find(|it| it.token == token)?, &mut it.pieces)));
        let Some((offer, pieces)) = offered else {
            return stream.reclaim(token, path.connection().map(|connection| transport.routes.outlet(connection)));
        };
        if offer.copy.try_reserve_exact(offer.len).is_err() {
            return false;
        }
        // SAFETY: the lender's memory can be read until this returns.
        unsafe { memory::gather(&offer.segments, &mut offer.copy) };
        (offer.segments, offer.token) = (memory::keep(&[IoVec::from(&offer.copy[..])]), Token::UNCLAIMED);
        let mut is_copied = true;
        pieces.retain(|number, piece| {
            let token = Lender::Piece(id, number as u32).into();
            match (piece.stage, piece.via) {
                _ if piece.offer != offer.number => true,
                (PieceStage::Queued { .. } | PieceStage::Concealing, _) => true,
                (PieceStage::Lent, None) => {
                    is_copied &= stream.reclaim(token, path.connection().map(|it| transport.routes.outlet(it)));
                    !is_copied
                }
                (PieceStage::Lent, Some(side)) => {
                    let copy =
                        Payload { segments: &memory::stretch(&offer.segments, &piece.range), len: piece.range.len() };
                    transport.routes.outlet(side).carrier.reclaim(side.id(), token, copy);
                    true
                }
                (PieceStage::Exposed | PieceStage::Spent, via) => {
                    if let Some((memory, connection)) = transport.remote_memory(via.map_or(*path, Path::Open)) {
                        memory.conceal(connection, token);
                    }
                    false
                }
            }
        });
        // One that was taken may have waited only for those.
        state.peers[id].stripes().has_spent_pieces = true;
        is_copied
    }
}

/// As [`put`], on a side connection or else in the stream.
///
/// # Safety
///
/// As for [`put`].
pub(super) unsafe fn put_on(
    transport: &mut Transport,
    peer: (PeerId, &mut Peer),
    via: Option<Connection>,
    header: Header,
    extend: impl FnOnce(&mut Frame),
    (payload, lender): (Payload<'_>, Option<Lender>),
) -> Result<bool, Full> {
    // SAFETY: the caller's promise is the one that is needed.
    let Some(side) = via else { return unsafe { put(transport, peer, header, extend, payload, lender) } };
    if transport.has_unsent(side) {
        return Err(Full);
    }
    let (outlet, mut frame) = (transport.routes.outlet(side), Frame::new(&header));
    extend(&mut frame);
    // SAFETY: as above.
    unsafe {
        if payload.len <= outlet.properties.copy_max
            && outlet.carrier.send(outlet.id, frame.as_bytes(), payload).is_ok()
        {
            return Ok(false);
        }
        let lender = lender.filter(|_| payload.len > SMALL_PAYLOAD_LEN).ok_or(Full)?;
        outlet.carrier.lend(outlet.id, frame.as_bytes(), payload, lender.into()).map(|()| true)
    }
}
