//! Closing the switchboard for a suspension, without losing a lane that a peer has handed over.

use fabric_core::{Fault, Result};
use rustix::event::epoll;
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use super::{BATCH, LISTENER, Line, Switchboard, name_refused, watch};
use crate::socket::{self, Mark};

impl Switchboard {
    /// Refuses later calls, in a way that tells them why.
    pub fn turn_callers_away(&mut self) -> Result<()> {
        let Some(listener) = self.listener.as_ref().filter(|_| self.marker.is_none()) else { return Ok(()) };
        let marker = Mark::Suspended.leave_at(self.address());
        self.marker = Some(marker.map_err(|error| Fault::system("cannot leave word for callers", error))?);
        let _ = epoll::delete(&self.epoll, listener);
        let _ = shutdown(listener, Shutdown::Read);
        Ok(())
    }

    /// Takes the next of the calls that had been made by then. After the last, it stops listening.
    pub fn take_last_call(&mut self) -> Result<Option<Line>> {
        while let Some(listener) = &self.listener {
            match socket::accept(listener) {
                Ok(socket) => match self.enter(socket) {
                    Ok(line) => return Ok(Some(line)),
                    Err(error) => self.log_other_user(error),
                },
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(Errno::AGAIN | Errno::INVAL) => (self.listener, self.listener_parked) = (None, false),
                Err(error) => return Err(Fault::system("cannot take a peer's call", error).into()),
            }
        }
        Ok(None)
    }

    /// Has the peer's further greetings refused, and reads those that were not. The peer sees no end yet.
    pub fn hear_out(&mut self, line: Line) -> Result<()> {
        let Some(connection) = self.lines.get(line) else { return Ok(()) };
        let _ = shutdown(&connection.socket, Shutdown::Read);
        // More than a socket can hold of wake-ups.
        (0..BATCH).for_each(|_| _ = self.read(line));
        let fault = || Fault::system("cannot take a peer's shared memory", Errno::MFILE);
        if self.lines.has_ended(line) { Ok(()) } else { Err(fault().into()) }
    }

    /// Leaves the descriptor quiet.
    pub fn fall_silent(&mut self) {
        self.bell.clear();
        self.has_news = false;
        self.wakers.clear();
    }

    pub fn listen_again(&mut self) -> Result<()> {
        if self.marker.is_some() {
            // Only a suspension that failed has left the old one. Its callers wait no longer.
            self.stop_listening();
            let (listener, ()) =
                socket::listen(self.address(), || Ok(())).map_err(|error| name_refused(self.address(), error))?;
            watch(&self.epoll, &listener, LISTENER).map_err(|error| Fault::system("cannot watch a socket", error))?;
            (self.listener, self.marker) = (Some(listener), None);
        }
        Ok(())
    }
}
