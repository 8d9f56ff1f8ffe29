//! How peers come and go.

use fabric_core::{Address, Error, ErrorKind, Fault, Result};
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
            let unused =
                |line: &Line| self.switchboard.get(*line).is_some_and(|c| c.peer.is_none() && c.lane.is_none());
            if let Some(line) = line.filter(unused) {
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
        for line in self.switchboard.lines(|connection| connection.ended.is_some()) {
            self.note_departure(line);
            let Some(connection) = self.switchboard.get(line) else { continue };
            match (connection.peer, connection.ended.clone()) {
                (Some(peer), Some(error)) => self.fail(peer, error, sink),
                (_, error) => {
                    if let Some(error) = error.filter(|error| error.kind() != ErrorKind::ConnectionReset) {
                        self.switchboard.log_refusal(error);
                    }
                    self.switchboard.close(line);
                }
            }
        }
    }

    /// Takes the lanes of known peers, and then those of the strangers that `welcome` picks.
    fn admit_callers(&mut self, welcome: fn(&Connection) -> bool, sink: &mut impl Sink) {
        let known = self.switchboard.lines(|caller| caller.lane.is_some() && caller.peer.is_some());
        let strangers =
            self.switchboard.lines(|caller| caller.lane.is_some() && caller.peer.is_none() && welcome(caller));
        for line in known.into_iter().chain(strangers) {
            self.admit(line, sink);
        }
    }

    pub(super) fn admit(&mut self, line: Line, sink: &mut impl Sink) {
        let Some(connection) = self.switchboard.get(line) else { return };
        let (Some(offer), Some(address)) = (connection.lane.take(), connection.address.clone()) else { return };
        let ((lane, terms), peer) = (*offer, connection.peer.take().unwrap_or_else(|| sink.identify(&address)));
        let (alive, process) = (connection.ended.is_none(), connection.process.filter(|_| self.reads_directly));
        for other in
            self.switchboard.lines(|other| other.peer == Some(peer) && other.ended.is_some() && other.lane.is_none())
        {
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
        let outlives = |(_, other): (_, &Connection)| other.peer == Some(peer) && other.ended.is_some();
        let is_awaited = self.link(peer).is_some_and(|link| link.undelivered.as_ref().is_some_and(|it| it.is_reunion));
        if self.inbound.iter().any(|inbound| inbound.peer == peer && inbound.stream != terms.stream)
            || alive && self.switchboard.connections.iter().any(outlives)
        {
            self.fail(peer, restarted().into(), sink);
        }
        self.past(peer).acquaintance.note(&terms.lineage);
        let is_behind = self.inbound.iter().any(|inbound| inbound.peer == peer && inbound.is_behind(&lane));
        if is_behind && self.history.has_resumed() {
            sink.outdated(peer);
        }
        if is_behind || !self.can_continue(peer, &lane, &terms) {
            return self.turn_down((peer, line), &lane, Farewell::Unknown, Some(restarted()), sink);
        }
        if let Some(connection) = self.switchboard.get(line) {
            connection.peer = Some(peer);
        }
        match self.inbound.iter_mut().find(|inbound| inbound.peer == peer) {
            Some(inbound) => {
                inbound.rehome(lane, Some(line), process);
                // It may be waiting for room that was made long ago.
                self.switchboard.wake(Some(line));
            }
            None => self.inbound.push(Inbound::new(peer, lane, terms.stream, Some(line), process)),
        }
        if is_awaited && alive {
            self.hail(peer);
        }
    }

    pub(super) fn fail(&mut self, peer: PeerId, mut error: Error, sink: &mut impl Sink) {
        match self.link(peer).and_then(|link| link.outbound.lane().controls().farewell()) {
            Some(Farewell::Outdated) if self.history.has_resumed() => sink.outdated(peer),
            Some(Farewell::Unknown) => error = restarted().into(),
            _ => {}
        }
        if let Some(inbound) = self.inbound.iter_mut().find(|inbound| inbound.peer == peer) {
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
        sink.failed(peer, error.into_faults().swap_remove(0));
    }

    pub(super) fn forget(&mut self, peer: PeerId) {
        // A block lasts as long as any of its lanes, so whoever knows that a ring has no reader
        // left frees it.
        if let Some(link) = self.links.get_mut(peer.index()).and_then(Option::take)
            && link.line.is_none_or(|line| self.switchboard.has_ended(line))
        {
            link.outbound.lane().empty_large_ring();
        }
        if let Some(index) = self.inbound.iter().position(|inbound| inbound.peer == peer) {
            let inbound = self.inbound.swap_remove(index);
            self.past(peer).ended_stream = inbound.stream;
            inbound.lane().empty_large_ring();
        }
        for line in self.switchboard.lines(|connection| connection.peer == Some(peer)) {
            self.switchboard.close(line);
        }
        self.attended.retain(|&other| other != peer);
        self.pulls.retain(|pull| pull.peer != peer);
        self.reports.retain(|(Report::Released(other, _) | Report::Connected(other) | Report::Failed(other, _))| {
            *other != peer
        });
    }

    /// Ends every connection: first those that carried a lane, so that no peer takes one of them
    /// for a successor's.
    pub(super) fn hang_up(&mut self) {
        for line in self.links.drain(..).flatten().filter_map(|link| link.line) {
            self.switchboard.close(line);
        }
        for line in self.switchboard.lines(|_| true) {
            self.switchboard.close(line);
        }
        self.switchboard.stop_listening();
    }
}
