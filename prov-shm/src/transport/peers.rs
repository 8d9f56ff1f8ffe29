//! How peers come and go.

use fabric_core::{Address, Error, ErrorKind, Fault, Result};
use fabric_engine::transport::{PeerId, Route, SMALL_PAYLOAD_LEN, Sink};
use hashbrown::HashMap;

use super::{Link, Report, ShmTransport};
use crate::inbound::{Inbound, TURNS_TO_EMPTY};
use crate::outbound::Outbound;
use crate::ring::Corrupt;
use crate::switchboard::{Connection, Line, Unsent};

const EAGER_MAX: usize = 128 << 10;

#[cold]
pub(super) fn corruption(Corrupt(what): Corrupt) -> Error {
    Fault::new(ErrorKind::Protocol, format!("the peer corrupted shared memory: {what}")).into()
}

impl ShmTransport {
    /// As [`introduce`](fabric_engine::Transport::introduce), but refuses at once, and with no
    /// effect, a peer that shared memory cannot reach.
    pub fn reach(&mut self, peer: PeerId, address: &Address) -> Result<Route> {
        self.service_between_polls();
        let line = match self.switchboard.find_or_dial(address) {
            Ok(line) => Some(line),
            Err(Unsent::NotYet | Unsent::NoneYet) => None,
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
            let link = Link {
                outbound: Outbound::new(lane),
                line: None,
                undelivered: Some(Box::new((address.clone(), deed))),
                exposed: HashMap::new(),
                attended: false,
            };
            self.links.resize_with(self.links.len().max(peer.index() + 1), || None);
            self.links[peer.index()] = Some(Box::new(link));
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

    /// Tries to hand the peer its lane. Returns whether that has just succeeded, or `None` if no
    /// peer can be handed one now.
    pub(super) fn deliver_lane(&mut self, peer: PeerId) -> Option<bool> {
        let Some(Some(link)) = self.links.get_mut(peer.index()) else { return Some(false) };
        let Some(undelivered) = link.undelivered.take() else { return Some(false) };
        match self.switchboard.greet(peer, &undelivered.0, &undelivered.1) {
            Ok(line) => {
                link.line = Some(line);
                Some(true)
            }
            Err(Unsent::Failed(error)) => {
                self.condemn(peer, error);
                Some(false)
            }
            Err(later) => {
                link.undelivered = Some(undelivered);
                self.upkeep.has_undelivered = true;
                matches!(later, Unsent::NotYet).then_some(false)
            }
        }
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

    fn admit(&mut self, line: Line, sink: &mut impl Sink) {
        let Some(connection) = self.switchboard.get(line) else { return };
        let (Some(lane), Some(address)) = (connection.lane.take(), &connection.address) else { return };
        let peer = connection.peer.take().unwrap_or_else(|| sink.identify(address));
        let (alive, process) = (connection.ended.is_none(), connection.process);
        // Two that call each other at once have two connections, but one lane each way, and both
        // connections end together. Anything else is a successor at the same address.
        let outlives = |(_, other): (_, &Connection)| other.peer == Some(peer) && other.ended.is_some();
        if self.inbound.iter().any(|inbound| inbound.peer == peer)
            || alive && self.switchboard.connections.iter().any(outlives)
        {
            self.fail(peer, Fault::new(ErrorKind::ConnectionReset, "the peer has started again").into(), sink);
        }
        if let Some(connection) = self.switchboard.get(line) {
            connection.peer = Some(peer);
        }
        self.inbound.push(Inbound::new(peer, lane, line, process.filter(|_| self.reads_directly)));
    }

    fn fail(&mut self, peer: PeerId, mut error: Error, sink: &mut impl Sink) {
        if let Some(inbound) = self.inbound.iter_mut().find(|inbound| inbound.peer == peer) {
            let outcome = (0..TURNS_TO_EMPTY).try_for_each(|_| inbound.receive(sink));
            error = outcome.map_or_else(corruption, |()| error);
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
            self.inbound.swap_remove(index).lane().empty_large_ring();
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
