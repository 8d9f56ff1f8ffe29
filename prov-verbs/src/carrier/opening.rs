//! Setting connections up.

use std::time::Instant;

use fabric_core::system::random;
use fabric_core::{Address, Error, ErrorKind, Fault, Result};
use fabric_engine::carrier::{Cause, ConnectionId, End};

use super::connection::{Connection, Stage, Terms};
use super::credit::Credit;
use super::inbox::Allotment;
use super::lane::Lane;
use super::wire::LaneEnd;
use super::worker::{Report, Worker};
use crate::connect::{CmId, Event, Path, Rejection, Request, Setup};
use crate::device::{QueuePair, Shape};
use crate::sys::ibv_qp_cap;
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
        let pair = QueuePair::new(shape)?;
        // The next pair need not find the driver's limits again.
        (self.shape.cap.max_inline_data, self.shape.cap.max_send_wr) =
            (pair.shape.cap.max_inline_data, pair.shape.cap.max_send_wr);
        Ok(Lane::new(pair, random_psn()?, self.lanes_made))
    }

    fn protocol(&self) -> [u8; 4] {
        Setup::protocol(self.role.patience.is_some())
    }

    /// Gives `open` a main lane and what to tell the peer of it, and takes its buffers back if that fails.
    fn with_main_lane<T>(
        &mut self,
        open: impl FnOnce(&mut Self, &mut Lane, &Allotment, Setup) -> Result<T, Box<End>>,
    ) -> Result<((Lane, Allotment), T), Box<End>> {
        self.outage.clone().map_or(Ok(()), Err)?;
        let allotment = self.inbox.admit(self.port.limits.queue_len).map_err(refused_by_device)?;
        self.refill();
        let opened = self
            .new_main_lane(&allotment)
            .and_then(|(mut lane, setup)| open(self, &mut lane, &allotment, setup).map(|it| (lane, it)));
        match opened {
            Ok((lane, outcome)) => Ok(((lane, allotment), outcome)),
            Err(end) => {
                self.inbox.release(allotment);
                Err(end)
            }
        }
    }

    fn new_main_lane(&mut self, allotment: &Allotment) -> Result<(Lane, Setup), Box<End>> {
        let own = allotment.own.len() as u32;
        let cap = ibv_qp_cap { max_recv_wr: own, max_recv_sge: own.min(1), ..self.shape.cap };
        let lane = self.new_lane(Shape { cap, ..self.shape.clone() }).map_err(refused_by_device)?;
        let (port, config) = (&self.port, &self.open_port.config);
        let setup = Setup {
            protocol: self.protocol(),
            link_layer: port.link_layer.code(),
            mtu: config.mtu(port).code() as u8,
            responder_depth: config.depth(port.limits.responder_depth),
            has_global_atomics: port.limits.has_global_atomics.into(),
            qp_num: lane.end().qp_num,
            psn: lane.end().psn,
            credit: allotment.window(),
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

    fn request(&mut self, to: &Address) -> Result<((Lane, Allotment), CmId), Box<End>> {
        self.with_main_lane(|this, _, _, setup| this.manager.connect(to, setup).map_err(refused_by_manager))
    }

    /// Takes a main lane to RTS, with its buffers.
    fn connect(&self, terms: &Terms, lane: &mut Lane, allotment: &Allotment, theirs: Setup) -> Result<(), Box<End>> {
        let far = LaneEnd { qp_num: theirs.qp_num, psn: theirs.psn, ..LaneEnd::default() };
        terms
            .connect(&mut lane.pair, lane.psn, (far, 0), &self.port, &self.open_port.config)
            .map_err(refused_by_device)?;
        let explain =
            |error| refused_by_device(Fault::system(format!("{} takes no receive buffers", self.port), error).into());
        self.inbox.post_own(&lane.pair, &allotment.own).map_err(explain)
    }

    pub(super) fn dial(&mut self, to: &Address) -> Result<ConnectionId, Box<End>> {
        if self.role.patience.is_some() && to.as_socket().is_none_or(|to| to.ip().is_loopback()) {
            let reason = format!("{to} is not on the network of {}", self.port);
            return Err(End::new(Cause::Refused, Fault::new(ErrorKind::ConnectionRefused, reason)));
        }
        let ((lane, cm_id), deadline) = (self.request(to)?, Instant::now() + self.patience);
        let (pair, stage) = (lane.0.pair.number, Stage::Connecting);
        let id = self
            .insert(Connection { deadline: Some(deadline), ..Connection::new(to.clone(), cm_id, lane, stage) }, pair);
        self.next_review.get_or_insert(deadline);
        self.set_timer();
        Ok(id)
    }

    /// Asks again with another queue pair. The old one lasts until then, so that the number differs.
    fn request_again(&mut self, id: ConnectionId) -> Result<(), Box<End>> {
        let ((lane, allotment), cm_id) = self.request(&self.connections[id].peer.clone())?;
        self.disconnect(id);
        self.by_pair.insert(lane.pair.number, id);
        self.by_cm_id.insert(cm_id, id);
        let connection = &mut self.connections[id];
        (connection.cm_id, connection.stale_retries) = (cm_id, connection.stale_retries + 1);
        connection.credit = Credit::new(allotment.window());
        self.inbox.release(std::mem::replace(&mut connection.allotment, allotment));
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
        if let Some((cause, words)) = theirs.objection(self.protocol()) {
            self.lose(id, cause, Fault::new(ErrorKind::Protocol, words));
            return Ok(());
        }
        let terms = self.terms(&self.connections[id].peer, theirs, path)?;
        let Some(mut lane) = self.connections[id].main.take() else { return Ok(()) };
        let connected = self.connect(&terms, &mut lane, &self.connections[id].allotment, theirs);
        let connection = &mut self.connections[id];
        (connection.main, connection.terms, connection.credit.limit) = (Some(lane), Some(terms), theirs.credit);
        connected?;
        self.manager.establish(connection.cm_id).map_err(refused_by_manager)?;
        self.establish(id);
        self.reports.push_back((id, Report::Opened));
        Ok(())
    }

    fn take_request(&mut self, cm_id: CmId, request: Request) {
        let objection = request.setup.objection(self.protocol());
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
        let ((lane, allotment), accepted) = self.with_main_lane(|this, lane, allotment, ours| {
            this.connect(&terms, lane, allotment, *theirs).map(|()| this.manager.accept(cm_id, ours))
        })?;
        if let Err(error) = accepted {
            drop(lane);
            self.inbox.release(allotment);
            // Mostly the peer has withdrawn, which is worth no line.
            self.manager.reject(cm_id, rejection(*refused_by_manager(error)));
            return Ok(());
        }
        let (pair, mut connection) =
            (lane.pair.number, Connection::new(from.clone(), cm_id, (lane, allotment), Stage::Accepting));
        (connection.terms, connection.credit.limit) = (Some(terms), theirs.credit);
        let id = self.insert(connection, pair);
        self.reports.push_back((id, Report::Accepted(sockets.map(Box::new))));
        Ok(())
    }

    /// What both ports can do.
    fn terms(&self, peer: &Address, theirs: Setup, mut path: Path) -> Result<Terms, Box<End>> {
        let (peer, config) = (name::describe(peer), &self.open_port.config);
        let no_mtu = || End::new(Cause::Fatal, Fault::new(ErrorKind::Protocol, format!("{peer} names no MTU")));
        let mtu = Mtu::from_code(theirs.mtu.into()).ok_or_else(no_mtu)?;
        let shared = check::pairing(&self.port, &peer, LinkLayer::from_code(theirs.link_layer), mtu);
        let mtu = shared.map_err(|error| End::new(Cause::Fatal, error.into_fault()))?;
        self.role.class.apply(&mut path.ah_attr);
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
