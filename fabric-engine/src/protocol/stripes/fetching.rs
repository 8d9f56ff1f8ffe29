//! The receiver's side of a striped payload.

use std::ops::Range;

use fabric_core::IoVec;
use zerocopy::{FromBytes, IntoBytes};

use super::offers::put_on;
use super::shares::{shares, window};
use super::{MAX_OFFERS, MAX_PARTS, Outgoing, Part, PartStage};
use crate::carrier::{Full, MAX_RKEY_LEN, Payload, Rkey};
use crate::host;
use crate::memory::{self, Segments};
use crate::offer::MAX_MESSAGE_LEN;
use crate::peer::{Connection, MAX_ROUTES, PeerId};
use crate::protocol::inbound::{Purpose, Violation};
use crate::protocol::operation::{Awaits, Lender};
use crate::protocol::peers::Path;
use crate::protocol::receive::Label;
use crate::protocol::transmit::Answer;
use crate::protocol::{Engine, State};
use crate::wire::{Frame, Header, Striped, flag, kind};

/// A window is asked for in about so many steps, each divided by the latest measurements.
const STEPS: usize = 4;

/// A payload that is arriving in parts.
pub(super) struct Bulk {
    number: u32,
    pub(super) purpose: Purpose,
    /// A write's. The others' is looked up each time, because their owners may take it back.
    pub(super) room: Segments,
    unasked: Vec<Range<usize>>,
    missing: usize,
    /// Only a message is pulled: closing a region or a context does not stop a device.
    may_pull: bool,
}

impl State {
    /// The header of a payload that is to be fetched.
    pub(in crate::protocol) fn take_striped(&mut self, mut label: Label, rest: &[u8]) -> Result<(), Violation> {
        let (rest, Striped { number, len }) = Striped::read_from_suffix(rest).map_err(|_| "sent a malformed offer")?;
        (label.header.kind, label.len) = (kind::whole(label.header.kind), len.get() as usize);
        if !(1..=MAX_MESSAGE_LEN).contains(&label.len) || self.peers[label.peer].stripes().bulks.len() >= MAX_OFFERS {
            return Err("offered too much");
        }
        let number = number.get() as u32;
        if self.peers[label.peer].stripes().bulks.iter().any(|bulk| bulk.number == number) {
            return Err("made two offers under one number");
        }
        let (mut room, purpose) = self.open(label, rest)?;
        if let Purpose::Reply(id) = purpose {
            // So no other frame can end it.
            self.operations[id as usize].awaits ^= Awaits::REPLY | Awaits::PARTS;
        }
        if !matches!(purpose, Purpose::Write(_)) {
            room.clear();
        }
        let (may_pull, unasked) = (matches!(purpose, Purpose::Rendezvous { .. }), Vec::from_iter(Some(0..label.len)));
        let bulk = Bulk { number, purpose, room, unasked, missing: label.len, may_pull };
        self.peers[label.peer].stripes().bulks.push_back(bulk);
        self.note_striping(label.peer);
        self.list(label.peer);
        Ok(())
    }

    /// Whether the data of a rendezvous is arriving in parts.
    pub(in crate::protocol) fn is_fetching(&self, id: PeerId, rndv: u32) -> bool {
        let mut bulks = self.peers[id].stripes.iter().flat_map(|stripes| &stripes.bulks);
        bulks.any(|bulk| matches!(bulk.purpose, Purpose::Rendezvous { number, .. } if number == rndv))
    }

    /// The endpoint is closing, and wants nothing more.
    pub(in crate::protocol) fn stop_fetching(&mut self) {
        for stripes in self.peers.iter_mut().filter_map(|peer| peer.stripes.as_mut()) {
            stripes.bulks.clear();
            stripes.parts.retain(|_, part| part.bulk.is_none());
            stripes.sides.iter_mut().for_each(|side| side.inflow = None);
        }
    }

    pub(super) fn ask_for_parts(&mut self, id: PeerId) {
        while let Some(index) = self.peers[id].stripes().bulks.iter().position(|bulk| !bulk.unasked.is_empty()) {
            let under_way = self.peers[id].stripes().parts.len();
            let (limit, queued) = self.peers.sessions.rails_mut(id).map_or((usize::MAX, 0), window);
            if queued >= limit || under_way + MAX_ROUTES > MAX_PARTS {
                return;
            }
            let bulk = &mut self.peers[id].stripes().bulks[index];
            let (number, Some(mut range)) = (bulk.number, bulk.unasked.pop()) else { return };
            // The end of a payload is not left to be a step of its own.
            if range.len() > 2 * (limit / STEPS) {
                bulk.unasked.push(range.start + limit / STEPS..range.end);
                range.end = range.start + limit / STEPS;
            }
            let divided = self.peers.sessions.rails_mut(id).map(|rails| shares(rails, range.len(), host::now()));
            let mut divided = Vec::from_iter(divided.iter().flatten().map(|it| (Some(it.pair), it.via, it.len)));
            divided.extend(divided.is_empty().then_some((None, None, range.len())));
            for (pair, via, len) in divided {
                let part = Part {
                    bulk: Some(number),
                    range: range.start..range.start + len,
                    via,
                    pair,
                    stage: PartStage::Asked,
                };
                range.start += len;
                let part = self.peers[id].stripes().parts.insert(part) as u32;
                self.peers[id].queue(via, Outgoing::Fetch(part));
            }
        }
    }

    fn bulk_of(&self, id: PeerId, part: u32) -> Option<(&Part, &Bulk)> {
        let stripes = self.peers.get(id)?.stripes.as_ref()?;
        let part = stripes.parts.get(part as usize)?;
        Some((part, stripes.bulks.iter().find(|bulk| Some(bulk.number) == part.bulk)?))
    }

    fn room_of<'a>(&'a self, bulk: &'a Bulk) -> &'a [IoVec] {
        match bulk.purpose {
            Purpose::Rendezvous { number, .. } => &self.rndvs[number as usize].claim.room,
            Purpose::Reply(id) => &self.operations[id as usize].result,
            _ => &bulk.room,
        }
    }

    fn asked(&mut self, id: PeerId, via: Option<Connection>, number: u32) -> Result<&mut Part, Violation> {
        let part = self.peers[id].stripes().parts.get_mut(number as usize);
        part.filter(|part| part.via == via && matches!(part.stage, PartStage::Asked))
            .ok_or("sent data that was not asked for")
    }

    /// A piece of `len` bytes begins.
    pub(in crate::protocol) fn open_part(
        &mut self,
        id: PeerId,
        via: Option<Connection>,
        number: u32,
        len: usize,
    ) -> Result<u32, Violation> {
        let part = self.asked(id, via, number)?;
        if part.range.len() != len {
            return Err("sent another length than was asked for");
        }
        part.stage = PartStage::Arriving(0);
        Ok(number)
    }

    /// Where a part's bytes go once so many have come, unless they are not wanted.
    pub(in crate::protocol) fn part_room(&self, id: PeerId, number: u32, arrived: usize) -> Option<IoVec> {
        let (part, bulk) = self.bulk_of(id, number)?;
        let room = memory::from_offset(self.room_of(bulk), part.range.start + arrived)?;
        Some(IoVec { len: room.len.min(part.range.len() - arrived), ..room })
    }

    pub(super) fn absorb_part(&mut self, id: PeerId, number: u32, bytes: &[u8]) {
        let Some((&Part { stage: PartStage::Arriving(arrived), ref range, .. }, bulk)) = self.bulk_of(id, number)
        else {
            return;
        };
        let rest = range.start + arrived..range.end;
        // SAFETY: the room of a purpose can be written until it is concluded or taken back.
        unsafe { memory::scatter(bytes, &memory::stretch(self.room_of(bulk), &rest)) };
        self.part_landed(id, number, bytes.len());
    }

    fn part_landed(&mut self, id: PeerId, number: u32, len: usize) {
        let stripes = self.peers[id].stripes();
        let Some(Part { stage: PartStage::Arriving(arrived), range, via, .. }) = stripes.parts.get_mut(number as usize)
        else {
            return;
        };
        *arrived += len;
        let (is_whole, via) = (*arrived >= range.len(), *via);
        if let Some(side) = via {
            stripes.side(side).inflow.take_if(|_| is_whole);
            self.route_bytes[side.route()].received += len as u64;
        }
        if is_whole {
            self.end_part(id, number);
        }
    }

    /// The start of a frame on a side connection.
    pub(in crate::protocol) fn begin_beside(
        &mut self,
        id: PeerId,
        side: Connection,
        header: &Header,
        len: usize,
    ) -> Result<(), Violation> {
        if header.kind != kind::PIECE || self.peers[id].stripes().side(side).inflow.is_some() {
            return Err("sent a frame on a connection that is not for its kind");
        }
        if !self.is_closing {
            self.peers[id].stripes().side(side).inflow = Some(self.open_part(id, Some(side), header.op.get(), len)?);
        }
        Ok(())
    }

    fn arriving_beside(&mut self, side: Connection) -> Option<(PeerId, u32)> {
        let id = self.peers.sessions.peer_beside(side)?;
        Some((id, self.peers[id].stripes().side(side).inflow?))
    }

    pub(in crate::protocol) fn absorb_beside(&mut self, side: Connection, bytes: &[u8]) {
        if let Some((id, number)) = self.arriving_beside(side) {
            self.absorb_part(id, number, bytes);
        }
    }

    pub(in crate::protocol) fn landing_beside(&mut self, side: Connection) -> Option<IoVec> {
        let (id, number) = self.arriving_beside(side)?;
        let PartStage::Arriving(arrived) = self.bulk_of(id, number)?.0.stage else { return None };
        self.part_room(id, number, arrived)
    }

    pub(in crate::protocol) fn landed_beside(&mut self, side: Connection, len: usize) {
        if let Some((id, number)) = self.arriving_beside(side) {
            self.part_landed(id, number, len);
        }
    }

    /// The peer has exposed a part, for this side's device to read.
    pub(super) fn take_rkey(
        &mut self,
        id: PeerId,
        via: Option<Connection>,
        number: u32,
        rkey: &[u8],
    ) -> Result<(), Violation> {
        let rkey = Some(rkey)
            .filter(|it| it.len() <= MAX_RKEY_LEN + size_of::<u32>())
            .ok_or("sent an rkey that is too long")?;
        self.asked(id, via, number)?.stage = PartStage::Granted(Rkey::from_slice(rkey));
        self.peers[id].stripes().has_granted_parts = true;
        self.list(id);
        Ok(())
    }

    pub(in crate::protocol) fn part_pulled(&mut self, id: PeerId, number: u32, succeeded: bool) {
        let Some((part, _)) = self.bulk_of(id, number) else { return };
        if let Some(connection) = part.via.or(self.peers[id].path.connection()).filter(|_| succeeded) {
            self.route_bytes[connection.route()].received += part.range.len() as u64;
        }
        if succeeded { self.end_part(id, number) } else { self.fail_part(id, number, true) }
    }

    /// All of a part is in its room.
    pub(in crate::protocol) fn end_part(&mut self, id: PeerId, number: u32) {
        if let Some(part) = self.remove_part(id, number, true) {
            self.account(id, &part, part.range.len(), false);
        }
    }

    /// What has not come of a part is asked for again, and after a `failed_pull` as frames.
    pub(super) fn fail_part(&mut self, id: PeerId, number: u32, failed_pull: bool) {
        if let Some(part) = self.remove_part(id, number, false) {
            let arrived = if let PartStage::Arriving(arrived) = part.stage { arrived } else { 0 };
            self.account(id, &part, arrived, failed_pull);
        }
    }

    /// Notes that the first `arrived` bytes of a part that is over have landed, and concludes the payloads that are whole.
    fn account(&mut self, id: PeerId, part: &Part, arrived: usize, failed_pull: bool) {
        let stripes = self.peers[id].stripes();
        let Some(bulk) = stripes.bulks.iter_mut().find(|bulk| Some(bulk.number) == part.bulk) else { return };
        bulk.unasked.extend(Some(part.range.start + arrived..part.range.end).filter(|rest| !rest.is_empty()));
        (bulk.missing, bulk.may_pull) = (bulk.missing - arrived, bulk.may_pull && !failed_pull);
        if let (Purpose::Rendezvous { number, .. }, PartStage::WithDevice) = (&bulk.purpose, &part.stage) {
            let is_pulling = |other: &Part| other.bulk == part.bulk && matches!(other.stage, PartStage::WithDevice);
            let (number, is_pulling) = (*number, stripes.parts.iter().any(|(_, other)| is_pulling(other)));
            self.rndvs[number as usize].is_pulling = is_pulling;
        }
        while self.peers[id].stripes().bulks.front().is_some_and(|bulk| bulk.missing == 0)
            && let Some(bulk) = self.peers[id].stripes().bulks.pop_front()
        {
            self.answer(id, Answer::Bare(Header::new(kind::FETCHED, 0, bulk.number, 0, 0)));
            if let Purpose::Reply(id) = bulk.purpose {
                self.operations[id as usize].awaits ^= Awaits::REPLY | Awaits::PARTS;
            }
            self.conclude(id, bulk.purpose);
        }
    }
}

impl Engine {
    pub(super) fn send_fetch(&mut self, id: PeerId, via: Option<Connection>, number: u32) -> Result<(), Full> {
        let Some((Part { range, .. }, bulk)) = self.state.bulk_of(id, number) else { return Ok(()) };
        let (flags, offer) = (if bulk.may_pull { flag::MAY_PULL } else { 0 }, u64::from(bulk.number).to_le());
        let header = Header::new(kind::FETCH, flags, number, range.start as u64, range.len() as u64);
        let (peer, extend) = ((id, &mut self.state.peers[id]), |frame: &mut Frame| frame.append(offer.as_bytes()));
        // SAFETY: there is no payload.
        unsafe { put_on(&mut self.transport, peer, via, header, extend, (Payload::default(), None)) }.map(drop)
    }

    pub(super) fn start_pulls(&mut self, id: PeerId) {
        let Self { transport, state, .. } = self;
        let stripes = state.peers[id].stripes();
        if !std::mem::take(&mut stripes.has_granted_parts) {
            return;
        }
        for number in Vec::from_iter(stripes.parts.iter().map(|(number, _)| number as u32)) {
            let Some((Part { stage: PartStage::Granted(rkey), range, via, .. }, bulk)) = state.bulk_of(id, number)
            else {
                continue;
            };
            let Purpose::Rendezvous { number: rndv, .. } = bulk.purpose else {
                state.fail_part(id, number, true);
                continue;
            };
            let (peer, segments) = (&state.peers[id], memory::stretch(state.room_of(bulk), range));
            let (room, descriptor) =
                (Payload { segments: &segments, len: range.len() }, state.rndvs[rndv as usize].claim.descriptor);
            // An rkey is good only on the connection that it was made for, and a room may have been taken back.
            let rkey = rkey.strip_suffix(&peer.term.to_le_bytes()).filter(|_| !segments.is_empty());
            let memory = transport.remote_memory(via.map_or(peer.path, Path::Open));
            let is_pulling = rkey.zip(memory).is_some_and(|(rkey, (memory, connection))| {
                // SAFETY: the receive's buffer is the engine's for as long as its rendezvous is pulling.
                unsafe { memory.pull(connection, rkey, room, descriptor, Lender::Part(id, number).into()) }
            });
            if is_pulling {
                state.peers[id].stripes().parts[number as usize].stage = PartStage::WithDevice;
                state.rndvs[rndv as usize].is_pulling = true;
            } else {
                state.fail_part(id, number, true);
            }
        }
    }
}
