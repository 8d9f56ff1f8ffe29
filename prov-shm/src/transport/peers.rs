//! How peers come and go.

use fabric_core::{Address, Error, ErrorKind, Fault, Result};
use fabric_engine::Key;
use fabric_engine::checkpoint::Lineage;
use fabric_engine::transport::{PeerId, Route, SMALL_PAYLOAD_LEN, Sink};
use hashbrown::HashMap;

use super::{Link, Past, Report, ShmTransport, Undelivered};
use crate::inbound::Inbound;
use crate::lane::{Farewell, Lane};
use crate::outbound::Outbound;
use crate::ring::Corrupt;
use crate::switchboard::{Connection, Line, Unsent};

const EAGER_MAX: usize = 128 << 10;

#[cold]
pub(super) fn corruption(Corrupt(what): Corrupt) -> Error {
    Fault::new(ErrorKind::Protocol, format!("the peer corrupted shared memory: {what}")).into()
}

pub(super) fn restarted() -> Fault {
    Fault::new(ErrorKind::ConnectionReset, "the peer has started again, or has given this endpoint up")
}

impl ShmTransport {
    /// As [`introduce`](fabric_engine::Transport::introduce), but refuses at once, and with no
    /// effect, a peer that shared memory cannot reach.
    pub fn reach(&mut self, peer: PeerId, address: &Address) -> Result<Route> {
        if self.link(peer).is_some() {
            // It has been reached before, and may be suspended now.
            return self.open_link(peer, address);
        }
        self.service_between_polls();
        let line = match self.switchboard.find_or_dial(address) {
            Ok(line) => Some(line),
            Err(Unsent::NotYet | Unsent::NoneYet | Unsent::Suspended) => None,
            Err(Unsent::Failed(error)) => return Err(error),
        };
        self.open_link(peer, address).inspect_err(|_| {
            if let Some(line) = line.filter(|&line| self.switchboard.lines.get(line).is_some_and(Connection::is_unused))
            {
                self.switchboard.close(line);
            }
        })
    }

    pub(super) fn open_link(&mut self, peer: PeerId, address: &Address) -> Result<Route> {
        if self.link(peer).is_none() {
            let (lane, deed) = self.lanes.allocate()?;
            let undelivered =
                Undelivered { address: address.clone(), deed: Some(deed), absence: None, is_reunion: false };
            self.add_link(peer, lane).undelivered = Some(Box::new(undelivered));
            // The peer may have called already.
            self.service_between_polls();
            self.deliver_lane(peer);
            self.schedule_chores();
        }
        let connected = self.link(peer).is_some_and(|link| link.line.is_some());
        Ok(Route { name: crate::NAME, copy_max: SMALL_PAYLOAD_LEN, eager_max: EAGER_MAX, connected })
    }

    pub(super) fn service_between_polls(&mut self) {
        self.switchboard.service();
        self.upkeep.hasten();
        // That may have swallowed a wake-up.
        self.stir();
    }

    pub(super) fn add_link(&mut self, peer: PeerId, lane: Lane) -> &mut Link {
        self.last_seal += 1;
        self.upkeep.excuses_receivers = false;
        let (outbound, stream, exposed) = (Outbound::new(lane), self.last_seal, HashMap::new());
        self.links.resize_with(self.links.len().max(peer.index() + 1), || None);
        self.links[peer.index()].insert(Box::new(Link {
            outbound,
            line: None,
            undelivered: None,
            stream,
            exposed,
            attended: false,
        }))
    }

    pub(super) fn past(&mut self, peer: PeerId) -> &mut Past {
        self.pasts.resize(self.pasts.len().max(peer.index() + 1), Past::default());
        &mut self.pasts[peer.index()]
    }

    /// Has the next poll report `peer` as failed.
    #[cold]
    pub(super) fn condemn(&mut self, peer: PeerId, error: Error) {
        self.report(Report::Failed(peer, error));
    }

    pub(super) fn tell(&mut self, sink: &mut impl Sink) {
        if self.reports.iter().any(|report| matches!(report, Report::Failed(..))) {
            // What the peer sent before it went may still wait at the listener.
            self.switchboard.service();
            self.admit_callers(|connection| connection.ended.is_some(), sink);
        }
        while let Some(report) = self.reports.pop_front() {
            match report {
                Report::Released(_, token) => sink.released(token),
                Report::Connected(peer) => sink.connected(peer),
                Report::Failed(peer, error) => self.fail(peer, error, sink),
            }
        }
    }

    /// Acts on what the switchboard has heard.
    pub(super) fn settle(&mut self, sink: &mut impl Sink) {
        if !self.switchboard.take_news() {
            return;
        }
        self.admit_callers(|_| true, sink);
        for line in self.switchboard.lines.ended() {
            self.note_departure(line);
            let Some(connection) = self.switchboard.lines.get(line) else { continue };
            let (peer, Some(error)) = (connection.peer(), connection.ended.clone()) else { continue };
            if error.kind() != ErrorKind::ConnectionReset {
                self.switchboard.announce_refusal(connection.process, error.clone());
            }
            match peer {
                Some(peer) => self.fail(peer, error, sink),
                None => self.switchboard.close(line),
            }
        }
    }

    /// Takes the lanes of known peers, and then those of the strangers that `welcome` picks.
    fn admit_callers(&mut self, welcome: fn(&Connection) -> bool, sink: &mut impl Sink) {
        let known = self.switchboard.lines.offering(|caller| caller.peer().is_some());
        let strangers = self.switchboard.lines.offering(|caller| caller.peer().is_none() && welcome(caller));
        for line in known.into_iter().chain(strangers) {
            self.admit(line, sink);
        }
    }

    pub(super) fn admit(&mut self, line: Line, sink: &mut impl Sink) {
        let lines = &mut self.switchboard.lines;
        let (Some(offer), Some(connection)) = (lines.take_lane(line), lines.get(line)) else { return };
        let Some(address) = connection.address().cloned() else { return };
        let (alive, process) = (connection.ended.is_none(), connection.process.filter(|_| self.reads_directly));
        let ((lane, terms), peer) = (*offer, lines.assign(line, None).unwrap_or_else(|| sink.identify(&address)));
        for other in lines.of_peer(peer, |other| other.ended.is_some() && other.lane.is_none()) {
            self.note_departure(other);
        }
        let acquaintance = self.past(peer).acquaintance;
        if acquaintance.finds_outdated(&terms.lineage) {
            // A greeting from before a suspension that has been overtaken looks the same, but has hung up.
            let fault = (alive || !acquaintance.has_seen_beyond(&terms.lineage)).then(|| Lineage::refusal(&address));
            return self.turn_down((peer, line), &lane, Farewell::Outdated, fault, sink);
        }
        // Two that call each other at once have two connections, but one lane each way, and both
        // connections end together. Anything else is a successor at the same address.
        let outlives = alive && !self.switchboard.lines.of_peer(peer, |other| other.ended.is_some()).is_empty();
        let is_awaited = self.link(peer).is_some_and(|link| link.undelivered.as_ref().is_some_and(|it| it.is_reunion));
        if outlives || self.inbound.of(peer).is_some_and(|inbound| inbound.stream != terms.stream) {
            self.fail(peer, restarted().into(), sink);
        }
        self.past(peer).acquaintance.note(&terms.lineage);
        let is_behind = self.inbound.of(peer).is_some_and(|inbound| inbound.is_behind(&lane));
        if is_behind && self.history.has_resumed() {
            sink.outdated(peer);
        }
        if is_behind || !self.can_continue(peer, &lane, &terms) {
            return self.turn_down((peer, line), &lane, Farewell::Unknown, Some(restarted()), sink);
        }
        self.switchboard.lines.assign(line, Some(peer));
        self.inbound.rouse(peer);
        match self.inbound.of_mut(peer) {
            Some(inbound) => {
                inbound.rehome(lane, Some(line), process);
                // It may be waiting for room that was made long ago.
                self.switchboard.wake(Some(line));
            }
            None => self.inbound.insert(Inbound::new(peer, lane, terms.stream, Some(line), process)),
        }
        if is_awaited && alive {
            self.hail(peer);
        }
    }

    pub(super) fn fail(&mut self, peer: PeerId, mut error: Error, sink: &mut impl Sink) {
        match self.link(peer).and_then(|link| Some((link.outbound.lane().controls().farewell()?, link.line))) {
            Some((Farewell::Outdated, _)) if self.history.has_resumed() => sink.outdated(peer),
            Some((Farewell::Unknown, _)) => error = restarted().into(),
            Some((Farewell::WrongKey, Some(line))) => {
                error = self.switchboard.lines.party(line).map_or(error, |(_, address)| Key::mismatch(address).into());
            }
            _ => {}
        }
        if let Some(inbound) = self.inbound.of_mut(peer) {
            error = inbound.receive_remains(sink).map_or_else(corruption, |()| error);
        }
        for report in &self.reports {
            match *report {
                Report::Released(owner, token) if owner == peer => sink.released(token),
                Report::Connected(owner) if owner == peer => sink.connected(peer),
                _ => {}
            }
        }
        self.forget(peer);
        sink.failed(peer, error.into_fault());
    }

    pub(super) fn forget(&mut self, peer: PeerId) {
        // A block lasts as long as any of its lanes, so whoever knows that a ring has no reader
        // left frees it.
        if let Some(link) = self.links.get_mut(peer.index()).and_then(Option::take)
            && link.line.is_none_or(|line| self.switchboard.lines.has_ended(line))
        {
            link.outbound.lane().empty_large_ring();
        }
        if let Some(inbound) = self.inbound.remove(peer) {
            self.past(peer).ended_stream = inbound.stream;
            inbound.lane().empty_large_ring();
        }
        for line in self.switchboard.lines.of_peer(peer, |_| true) {
            self.switchboard.close(line);
        }
        self.attended.retain(|&other| other != peer);
        self.pulls.retain(|pull| pull.peer != peer);
        self.reports.retain(|report| report.peer() != peer);
    }

    /// Forgets the past of a peer that has no present. Returns `false` if it has one.
    pub(super) fn let_go(&mut self, peer: PeerId) -> bool {
        let is_gone = self.link(peer).is_none()
            && self.inbound.of(peer).is_none()
            && self.switchboard.lines.of_peer(peer, |_| true).is_empty()
            && self.reports.iter().all(|report| report.peer() != peer);
        if let Some(past) = self.pasts.get_mut(peer.index()).filter(|_| is_gone) {
            *past = Past::default();
            self.history.forget_one();
        }
        is_gone
    }

    /// Ends every connection: first those that carried a lane, so that no peer takes one of them
    /// for a successor's.
    pub(super) fn hang_up(&mut self) {
        for line in self.links.drain(..).flatten().filter_map(|link| link.line) {
            self.switchboard.close(line);
        }
        for line in self.switchboard.lines.all() {
            self.switchboard.close(line);
        }
        self.switchboard.stop_listening();
    }
}
