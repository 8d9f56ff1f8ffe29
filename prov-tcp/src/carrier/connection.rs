//! One TCP connection, and its two streams.

use std::net::SocketAddr;

use fabric_core::suspension::job;
use fabric_core::sync::Unshared;
use fabric_engine::carrier::{ConnectionId, End, Sink, SocketPair};

use super::chores::Upkeep;
use crate::network::seen_from;
use crate::socket;
use crate::stream::{Burst, Inbound, Outbound};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Connecting,
    Open,
    /// Open, with bytes that the socket did not take.
    Blocked,
    /// It has been shut down, and is only read.
    Ending,
    /// Nothing more is reported.
    Ended,
}

pub(super) struct Connection {
    pub socket: Unshared,
    pub remote: SocketAddr,
    pub state: State,
    pub was_accepted: bool,
    /// Whether the engine has yet to hear that it is open.
    pub is_new: bool,
    /// The other worker that gets its socket when it is closed.
    pub passes_to: Option<u8>,
    /// Why it is ending.
    pub end: Option<Box<End>>,
    pub outbound: Outbound,
    pub inbound: Inbound,
    pub burst: Burst,
    /// How many more bytes the socket will surely take. It is 0 unless the state is [`State::Open`].
    pub room: usize,
    /// The coarse time at which the socket was last checked for a hang-up.
    pub checked_tick: i64,
    /// How often it has been written since it was last checked or read.
    pub unchecked_writes: u8,
    pub is_held: bool,
    pub watches_for_room: bool,
    pub upkeep: Upkeep,
}

impl Connection {
    pub fn dialled(socket: Unshared, remote: SocketAddr) -> Self {
        Self {
            socket,
            remote,
            state: State::Connecting,
            was_accepted: false,
            is_new: false,
            passes_to: None,
            end: None,
            outbound: Outbound::new(),
            inbound: Inbound::default(),
            burst: Burst::default(),
            room: 0,
            checked_tick: 0,
            unchecked_writes: 0,
            is_held: false,
            watches_for_room: false,
            upkeep: Upkeep::default(),
        }
    }

    pub fn accepted(socket: Unshared, remote: SocketAddr) -> Self {
        Self { state: State::Open, was_accepted: true, is_new: true, ..Self::dialled(socket, remote) }
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open | State::Blocked)
    }

    /// Tells the sink what has happened outside a read. `name` is the carrier's.
    #[cold]
    pub fn report(&mut self, id: ConnectionId, name: SocketAddr, sink: &mut impl Sink) {
        if self.state == State::Ended {
            return;
        }
        match (std::mem::take(&mut self.is_new), self.was_accepted) {
            (true, true) => {
                let local = seen_from(name, socket::local_address(&self.socket).map_or(name, job::named_address));
                sink.accepted(id, Some(SocketPair { local, remote: seen_from(name, self.remote) }));
            }
            (true, false) => sink.opened(id),
            (false, _) => {}
        }
        while let Some(token) = self.outbound.take_written_loan() {
            sink.released(id, token);
        }
    }

    /// A reset leaves the kernel's count as it was, so what it cut off never counts as delivered.
    pub fn undelivered(&self) -> usize {
        if self.outbound.undelivered(0) == 0 {
            return 0;
        }
        let in_kernel = socket::undelivered(&self.socket).map_or(u64::MAX, |len| len as u64);
        self.outbound.undelivered(self.outbound.written().saturating_sub(in_kernel)) as usize
    }
}
