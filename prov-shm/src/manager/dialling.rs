//! Connecting to an address, and handing it the memory as soon as it can take that.

use fabric_core::sync::Unshared;
use fabric_core::{Address, Error, ErrorKind, Fault};
use fabric_engine::carrier::{Cause, ConnectionId, End};
use rustix::io::Errno;

use super::{Connection, Manager, Stage};
use crate::event::Event;
use crate::lane::Lane;
use crate::socket;

/// How far an attempt came.
enum Attempt {
    /// The memory has been handed over, and this side writes to that lane.
    Opened(Lane),
    /// The peer cannot take it yet.
    NotYet,
    /// The user has too many descriptors in flight, so no other greeting would go either.
    NoneYet,
}

impl Manager {
    /// Starts a connection. Returns the lane to write to as well, unless the greeting has to wait.
    pub fn dial(&mut self, to: &(Address, u8)) -> Result<(ConnectionId, Option<Lane>), Box<End>> {
        let connection = Connection { socket: None, process: None, stage: Stage::Dialling };
        let id = ConnectionId(self.connections.insert(connection) as u32);
        self.events.push_back((id, Event::Opened));
        match self.attempt(id, to).inspect_err(|_| self.close(id))? {
            Attempt::Opened(lane) => Ok((id, Some(lane))),
            Attempt::NotYet | Attempt::NoneYet => {
                self.dials.push((id, to.clone()));
                Ok((id, None))
            }
        }
    }

    pub(super) fn redial(&mut self) {
        let mut dials = std::mem::take(&mut self.dials).into_iter();
        while let Some((id, to)) = dials.next() {
            match self.attempt(id, &to) {
                Ok(Attempt::Opened(_)) => {}
                Ok(Attempt::NotYet) => self.dials.push((id, to)),
                Ok(Attempt::NoneYet) => self.dials.extend([(id, to)].into_iter().chain(&mut dials)),
                Err(end) => self.end(id, end),
            }
        }
    }

    fn attempt(&mut self, id: ConnectionId, &(ref to, worker): &(Address, u8)) -> Result<Attempt, Box<End>> {
        let connection = &mut self.connections[id.index()];
        let socket = match &connection.socket {
            Some(socket) => socket,
            None => {
                let Some(socket) = connect(to)? else { return Ok(Attempt::NotYet) };
                connection.process = socket::check_owner(&socket).map_err(failure)?;
                connection.socket.insert(socket)
            }
        };
        let (lane, memory) = Lane::create().map_err(failure)?;
        match socket::greet(socket, &memory, worker) {
            Ok(()) => {
                connection.stage = Stage::Open;
                self.enter(id);
                self.events.push_back((id, Event::Greeted(lane.clone())));
                Ok(Attempt::Opened(lane))
            }
            Err(Errno::TOOMANYREFS) => Ok(Attempt::NoneYet),
            Err(Errno::AGAIN | Errno::INTR) => Ok(Attempt::NotYet),
            // The peer may have closed, been suspended or tired of waiting, which the next attempt will tell.
            Err(Errno::PIPE | Errno::CONNRESET) => {
                connection.socket = None;
                Ok(Attempt::NotYet)
            }
            Err(error) => Err(failure(Fault::system(format!("cannot greet {to}"), error).into())),
        }
    }
}

/// `None` says that the peer's backlog is full.
fn connect(to: &Address) -> Result<Option<Unshared>, Box<End>> {
    let mut connected = socket::connect(to);
    if matches!(connected, Err(Errno::CONNREFUSED)) {
        connected = match socket::is_suspended(to) {
            Ok(true) => {
                let fault = Fault::new(ErrorKind::ConnectionRefused, format!("{to} is suspended"));
                return Err(End::new(Cause::Suspended, fault));
            }
            // A peer that resumes listens before it removes its marker.
            Ok(false) => socket::connect(to),
            Err(error) => Err(error),
        };
    }
    match connected {
        Ok(socket) => Ok(Some(socket)),
        Err(Errno::AGAIN) => Ok(None),
        Err(Errno::CONNREFUSED) => {
            let fault = Fault::new(ErrorKind::ConnectionRefused, format!("no endpoint has the address {to}"))
                .remedy("check that the peer is running, on this host and in this network namespace");
            Err(End::new(Cause::Refused, fault))
        }
        Err(error) => Err(failure(Fault::system(format!("cannot connect to {to}"), error).into())),
    }
}

/// What is not a shortage rules out this carrier only: another route may reach the peer.
fn failure(error: Error) -> Box<End> {
    End::new(if socket::is_shortage(&error) { Cause::Shortage } else { Cause::Refused }, error.into_fault())
}
