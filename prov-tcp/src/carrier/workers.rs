//! Several workers at one port. The first one's carrier listens, and passes on the callers that name another.

use fabric_core::suspension::job;
use fabric_core::sync::Unshared;
use fabric_core::{ErrorKind, Fault};
use fabric_engine::carrier::{Cause, End, Sink};

use super::TcpCarrier;
use super::connection::{Connection, State};
use super::receive::Turn;
use crate::{socket, wire};

impl TcpCarrier {
    /// Looks at the first byte of a connection that has not been read. `None` leaves it to this worker.
    #[cold]
    pub(super) fn dispatch(&mut self, key: usize, sink: &mut impl Sink) -> Option<Turn> {
        let (dispatcher, connection) = (self.dispatcher.as_ref()?, &mut self.connections[key]);
        if !connection.was_accepted || connection.state != State::Open || connection.outbound.written() > 0 {
            return None;
        }
        let Some(byte) = socket::first_byte(&connection.socket).ok()? else { return Some(Turn::Nothing) };
        connection.passes_to = Some(wire::worker_called(byte).filter(|&worker| dispatcher.is_elsewhere(worker))?);
        let fault = Fault::new(ErrorKind::ConnectionReset, "the call is for another worker");
        self.report_end(key, End::new(Cause::Closed, fault), sink);
        Some(Turn::Some)
    }

    /// A caller that cannot be taken tries again.
    pub(super) fn take_caller(&mut self, socket: Unshared) {
        let remote = rustix::net::getpeername(&socket).ok().flatten().and_then(|remote| remote.try_into().ok());
        if let Some(Ok(key)) =
            remote.map(|remote| self.insert(Connection::accepted(socket, job::named_address(remote))))
        {
            self.note_news(key);
        }
    }
}
