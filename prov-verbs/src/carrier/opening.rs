//! Setting connections up.

use std::time::Instant;

use fabric_core::system::random;
use fabric_core::{Address, Error, ErrorKind, Fault, Result};
use fabric_engine::carrier::{Cause, ConnectionId, End};

use super::connection::{Connection, Stage, Terms};
use super::lane::Lane;
use super::wire::LaneEnd;
use super::worker::{Report, Worker};
use crate::connect::{CmId, Event, Path, Rejection, Request, Setup};
use crate::device::{QueuePair, Shape};
use crate::{LinkLayer, Mtu, announce, check, name};

const MAX_STALE_RETRIES: u8 = 4;

pub(super) fn random_psn() -> Result<u32> {
    Ok(random()? as u32 & 0xff_ffff)
}

/// The end that an error means, with the cause `otherwise` unless its kind tells.
fn end_of(error: Error, otherwise: Cause) -> Box<End> {
    use ErrorKind::*;
    let cause = match error.kind() {
        NoMemory | TooManyFiles => Cause::Shortage,
        TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown => Cause::Unreachable,
        _ => otherwise,
    };
    End::new(cause, error.into_fault())
}

/// What a driver or the checker refuses once, it refuses again.
fn refused_by_device(error: Error) -> Box<End> {
    end_of(error, Cause::Fatal)
}

/// The connection manager also refuses when the peer has just withdrawn.
fn refused_by_manager(error: Error) -> Box<End> {
    end_of(error, Cause::Unreachable)
}

fn rejection(End { cause, fault }: End) -> Rejection {
    Rejection { cause, reason: Error::from(fault).to_string() }
}

impl Worker {
    pub(super) fn new_lane(&mut self, shape: Shape) -> Result<Lane> {
        self.lanes_made += 1;
        // One place is kept for the request that ends the lane.
        let depth = shape.cap.max_send_wr - 1;
        let pair = QueuePair::new(shape)?;
        self.shape.cap.max_inline_data = self.shape.cap.max_inline_data.min(pair.inline_max as u32);
        Ok(Lane::new(pair, random_psn()?, depth, self.lanes_made))
    }

    /// A main lane, and what to tell the peer of it.
    fn new_main_lane(&mut self) -> Result<(Lane, Setup), Box<End>> {
        self.outage.clone().map_or(Ok(()), Err)?;
        let lane = self.new_lane(self.shape.clone()).map_err(refused_by_device)?;
        let (port, config) = (&self.port, &self.open_port.config);
        let setup = Setup {
            protocol: Setup::protocol(self.is_beside_another),
            link_layer: port.link_layer.code(),
            mtu: config.mtu(port).code() as u8,
            responder_depth: config.depth(port.limits.responder_depth),
            has_global_atomics: port.limits.has_global_atomics.into(),
            qp_num: lane.end().qp_num,
            psn: lane.end().psn,
        };
        Ok((lane, setup))
    }

    fn insert(&mut self, connection: Connection, pair: u32) -> ConnectionId {
        let cm_id = connection.cm_id;
        let id = self.connections.insert(connection);
        self.by_pair.insert(pair, id);
        self.by_cm_id.insert(cm_id, id);
        id
    }

    fn request(&mut self, to: &Address) -> Result<(Lane, CmId), Box<End>> {
        let (lane, setup) = self.new_main_lane()?;
        Ok((lane, self.manager.connect(to, setup).map_err(refused_by_manager)?))
    }

    pub(super) fn dial(&mut self, to: &Address) -> Result<ConnectionId, Box<End>> {
        if self.is_beside_another && to.as_socket().is_none_or(|to| to.ip().is_loopback()) {
            let reason = format!("{to} is not on the network of {}", self.port);
            return Err(End::new(Cause::Refused, Fault::new(ErrorKind::ConnectionRefused, reason)));
        }
        let ((lane, cm_id), deadline) = (self.request(to)?, Instant::now() + self.patience);
        let (pair, stage) = (lane.pair.number, Stage::Connecting);
        let id = self
            .insert(Connection { deadline: Some(deadline), ..Connection::new(to.clone(), cm_id, lane, stage) }, pair);
        self.next_review.get_or_insert(deadline);
        self.set_timer();
        Ok(id)
    }

    /// Asks again with another queue pair. The old one lasts until then, so that the number differs.
    fn request_again(&mut self, id: ConnectionId) -> Result<(), Box<End>> {
        let (lane, cm_id) = self.request(&self.connections[id].peer.clone())?;
        self.disconnect(id);
        self.by_pair.insert(lane.pair.number, id);
        self.by_cm_id.insert(cm_id, id);
        let connection = &mut self.connections[id];
        (connection.cm_id, connection.stale_retries) = (cm_id, connection.stale_retries + 1);
        if let Some(old) = connection.main.replace(lane) {
            self.by_pair.remove(&old.pair.number);
        }
        Ok(())
    }

    pub(super) fn disconnect(&mut self, id: ConnectionId) {
        let cm_id = self.connections[id].cm_id;
        self.by_cm_id.remove(&cm_id);
        self.manager.disconnect(cm_id);
    }

    pub(super) fn take_event(&mut self, cm_id: CmId, event: Event) {
        if let Event::Requested(request) = event {
            return self.take_request(cm_id, request);
        }
        let Some(&id) = self.by_cm_id.get(&cm_id) else { return };
        let connection = &self.connections[id];
        let outcome = match (event, connection.stage) {
            (Event::Accepted(theirs, path), Stage::Connecting) => self.take_acceptance(id, theirs, path),
            (Event::Established, Stage::Accepting) => return self.establish(id),
            (Event::Stale, Stage::Connecting) if connection.stale_retries < MAX_STALE_RETRIES => self.request_again(id),
            (Event::Stale, _) => {
                let reason = "has refused the connection as a stale one";
                return self.lose(id, Cause::Unreachable, Fault::new(ErrorKind::ConnectionRefused, reason));
            }
            // A side that gives up between the acceptance and its answer rejects, and yet it is there.
            (Event::Ended(Cause::Refused, _), Stage::Accepting | Stage::Ready) => {
                return self.lose(id, Cause::Closed, Fault::new(ErrorKind::ConnectionReset, "has closed or died"));
            }
            (Event::Ended(cause, fault), _) => return self.lose(id, cause, fault),
            _ => Ok(()),
        };
        if let Err(end) = outcome {
            self.fail(id, end);
        }
    }

    fn take_acceptance(&mut self, id: ConnectionId, theirs: Setup, path: Path) -> Result<(), Box<End>> {
        if let Some((cause, words)) = theirs.objection(Setup::protocol(self.is_beside_another)) {
            self.lose(id, cause, Fault::new(ErrorKind::Protocol, words));
            return Ok(());
        }
        let terms = self.terms(&self.connections[id].peer, theirs, path)?;
        let connection = &mut self.connections[id];
        let Some(lane) = &mut connection.main else { return Ok(()) };
        let far = LaneEnd { qp_num: theirs.qp_num, psn: theirs.psn };
        terms.connect(&mut lane.pair, lane.psn, far, &self.port, &self.open_port.config).map_err(refused_by_device)?;
        connection.terms = Some(terms);
        self.manager.establish(connection.cm_id).map_err(refused_by_manager)?;
        self.establish(id);
        self.reports.push_back((id, Report::Opened));
        Ok(())
    }

    fn take_request(&mut self, cm_id: CmId, request: Request) {
        let objection = request.setup.objection(Setup::protocol(self.is_beside_another));
        let rejection = match objection {
            Some((cause, words)) => Rejection { cause, reason: format!("it {words}") },
            None => match self.accept(cm_id, &request) {
                Ok(()) => return,
                Err(end) => rejection(*end),
            },
        };
        // No call of this side will return the error, and a rejection holds only its start.
        if rejection.cause != Cause::Refused {
            announce(format_args!("refuses {}: {}", name::describe(&request.from), rejection.reason));
        }
        self.manager.reject(cm_id, rejection);
    }

    fn accept(
        &mut self,
        cm_id: CmId,
        Request { from, sockets, setup: theirs, path }: &Request,
    ) -> Result<(), Box<End>> {
        let terms = self.terms(from, *theirs, *path)?;
        let (mut lane, ours) = self.new_main_lane()?;
        let far = LaneEnd { qp_num: theirs.qp_num, psn: theirs.psn };
        terms.connect(&mut lane.pair, lane.psn, far, &self.port, &self.open_port.config).map_err(refused_by_device)?;
        if let Err(error) = self.manager.accept(cm_id, ours) {
            // Mostly the peer has withdrawn, which is worth no line.
            self.manager.reject(cm_id, rejection(*refused_by_manager(error)));
            return Ok(());
        }
        let (pair, stage) = (lane.pair.number, Stage::Accepting);
        let id =
            self.insert(Connection { terms: Some(terms), ..Connection::new(from.clone(), cm_id, lane, stage) }, pair);
        self.reports.push_back((id, Report::Accepted(sockets.map(Box::new))));
        Ok(())
    }

    /// What both ports can do.
    fn terms(&self, peer: &Address, theirs: Setup, path: Path) -> Result<Terms, Box<End>> {
        let (peer, config) = (name::describe(peer), &self.open_port.config);
        let no_mtu = || End::new(Cause::Fatal, Fault::new(ErrorKind::Protocol, format!("{peer} names no MTU")));
        let mtu = Mtu::from_code(theirs.mtu.into()).ok_or_else(no_mtu)?;
        let shared = check::pairing(&self.port, &peer, LinkLayer::from_code(theirs.link_layer), mtu);
        let mtu = shared.map_err(|error| End::new(Cause::Fatal, error.into_fault()))?;
        Ok(Terms {
            path: Path { mtu: mtu.min(config.mtu(&self.port)).min(path.mtu), ..path },
            initiator_depth: config.depth(self.port.limits.initiator_depth).min(theirs.responder_depth),
            has_global_atomics: self.port.limits.has_global_atomics && theirs.has_global_atomics != 0,
        })
    }

    pub(super) fn establish(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        let first = connection.main.as_ref().map_or(0, |lane| lane.posted);
        (connection.stage, connection.acknowledged) = (Stage::Ready, first);
        self.has_news |= self.is_awaited;
    }
}
