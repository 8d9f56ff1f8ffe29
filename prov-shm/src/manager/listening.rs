//! Holding the endpoint's name, and taking its callers.

use std::os::fd::AsFd;

use fabric_core::log::{self, Level, Subsystem};
use fabric_core::sync::Unshared;
use fabric_core::{Fault, Result};
use fabric_engine::carrier::{Calls, ConnectionId};
use rustix::event::epoll;
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use super::{BATCH, Connection, LISTENER, Manager, Stage, closed};
use crate::socket;

impl Manager {
    pub fn admit(&mut self, calls: Calls) -> Result<()> {
        match calls {
            Calls::Accept if self.listener.is_some() && self.marker.is_none() => return Ok(()),
            Calls::Accept => self.listen()?,
            Calls::Refuse => self.stop_listening(),
            Calls::Defer => return self.defer_calls(),
        }
        self.marker = None;
        Ok(())
    }

    /// Refuses later calls, and disconnects those that wait.
    pub(super) fn stop_listening(&mut self) {
        if let Some(listener) = self.listener.take() {
            self.retire(&listener, LISTENER);
            while socket::accept(&listener).is_ok() {}
        }
    }

    /// Returns whether more may be waiting.
    pub(super) fn accept_some(&mut self) -> bool {
        for _ in 0..BATCH {
            match self.accept() {
                Ok(true) => {}
                Ok(false) => return false,
                Err(fault) => {
                    self.stall(LISTENER, fault);
                    return false;
                }
            }
        }
        true
    }

    fn listen(&mut self) -> Result<()> {
        // Only a suspension that failed has left a listener, which takes no new calls.
        while self.accept()? {}
        self.stop_listening();
        let is_anothers = if self.marker.is_some() { Ok(false) } else { socket::is_suspended(&self.address) };
        let listener =
            is_anothers.and_then(|it| if it { Err(Errno::ADDRINUSE) } else { socket::listen(&self.address) });
        let listener = listener.map_err(|error| {
            let fault = Fault::system(format!("cannot take the name {}", self.address), error);
            if error == Errno::ADDRINUSE {
                fault.remedy("close the endpoint that has it, or pick another")
            } else {
                fault
            }
        })?;
        self.watcher.watch_input(listener.as_fd());
        self.listener = Some(listener);
        self.watch(LISTENER);
        Ok(())
    }

    /// Refuses later calls in a way that tells them why, and takes those that have been made.
    fn defer_calls(&mut self) -> Result<()> {
        let Some(listener) = &self.listener else { return Ok(()) };
        if self.marker.is_none() {
            let marker = socket::mark_suspended(&self.address);
            self.marker = Some(marker.map_err(|error| Fault::system("cannot leave word for callers", error))?);
        }
        _ = shutdown(listener, Shutdown::Read);
        while self.accept()? {}
        self.stop_listening();
        Ok(())
    }

    /// Takes one call. Returns `false` if none waits.
    fn accept(&mut self) -> Result<bool> {
        let socket = match self.listener.as_ref().map_or(Err(Errno::AGAIN), socket::accept) {
            Ok(socket) => socket,
            Err(Errno::AGAIN | Errno::INVAL) => {
                // One that was shut down for a suspension would be readable for ever.
                if self.marker.is_some() {
                    self.stop_listening();
                }
                return Ok(false);
            }
            Err(Errno::INTR | Errno::CONNABORTED) => return Ok(true),
            Err(error) => return Err(Fault::system("cannot take a call", error).into()),
        };
        self.take_caller(socket);
        Ok(true)
    }

    pub fn take_caller(&mut self, socket: Unshared) {
        match socket::check_owner(&socket) {
            Ok(process) => {
                let connection = Connection { socket: Some(socket), process, stage: Stage::Unreported };
                let id = ConnectionId(self.connections.insert(connection) as u32);
                self.enter(id);
                self.read(id);
            }
            // This is not announced: it is how `auto` finds out that a peer goes by tcp.
            Err(error) => {
                let message = format_args!("{} turned a caller away: {error}", self.address);
                log::write(crate::NAME, Level::Warn, Subsystem::EndpointControl, message);
            }
        }
    }

    /// Gives a caller to the worker that it has named. To this one's engine it has hung up.
    pub(super) fn pass_on(&mut self, id: ConnectionId, worker: u8) {
        let Connection { socket, stage, .. } = &mut self.connections[id.index()];
        let is_reported = *stage != Stage::Unreported;
        if let Some((socket, dispatcher)) = socket.take().zip(self.dispatcher.as_ref()) {
            self.watcher.forget(socket.as_fd());
            _ = epoll::delete(&self.epoll, &socket);
            dispatcher.pass(worker, socket);
        }
        if is_reported { self.end(id, closed()) } else { self.close(id) }
    }
}
