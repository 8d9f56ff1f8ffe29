//! What a carrier tells the engine.

use std::net::SocketAddr;

use fabric_core::{Fault, IoVec};

use super::{ConnectionId, DeviceOutcome, MappableRegion, Token};

/// The two ends of a connection between IP addresses, as this host sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketPair {
    /// The address that was called.
    pub local: SocketAddr,
    /// Where the call came from, after any address translation.
    pub remote: SocketAddr,
}

/// Why a connection ended, or never opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Nobody has the address, or nobody whom this carrier can talk to.
    Refused,
    /// The endpoint at the address is suspended.
    Suspended,
    /// There is no way to the peer now. There may be one later.
    Unreachable,
    /// The peer's host has been silent for the whole peer timeout.
    Silent,
    /// The other end has closed or reset it, or this end has shut it down.
    Closed,
    /// This process is short of file descriptors or memory.
    Shortage,
    /// Calling again would not help: the peer broke the carrier's protocol, or a buffer cannot be used.
    Fatal,
}

/// The end of a connection.
#[derive(Clone, Debug)]
pub struct End {
    /// What the engine goes by.
    pub cause: Cause,
    /// What the application is told, if the engine gives the peer up. It names the peer where it can.
    pub fault: Fault,
}

impl End {
    /// An end, boxed because faults are large.
    pub fn new(cause: Cause, fault: Fault) -> Box<Self> {
        Box::new(Self { cause, fault })
    }
}

/// What a poll reports to. No method calls back into the carrier.
///
/// A frame arrives in one of two ways. [`deliver`](Self::deliver) hands it over whole. A frame with
/// more than [`SMALL_PAYLOAD_LEN`](super::SMALL_PAYLOAD_LEN) bytes may instead [`begin`](Self::begin),
/// and its payload follows in order, by any mix of [`absorb`](Self::absorb) and
/// [`landing`](Self::landing), before that connection's next frame. The frame ends with its last byte.
///
/// # Safety
///
/// What [`landing`](Self::landing) gives can be written, for as long as it says.
pub unsafe trait Sink {
    /// Someone has called. With no `sockets`, the carrier vouches that callers are where they say.
    fn accepted(&mut self, connection: ConnectionId, sockets: Option<SocketPair>);

    /// The peer's host has taken a connection that was dialled, whether or not the peer is running.
    fn opened(&mut self, connection: ConnectionId);

    /// The connection is encrypted, and its other end has the same `channel` unless someone sits between them. This
    /// comes before its frames.
    fn secured(&mut self, _connection: ConnectionId, _channel: &[u8]) {}

    /// A whole frame. Each byte of the header is read once, so both may lie in shared memory.
    fn deliver(&mut self, connection: ConnectionId, header: &[u8], payload: &[u8]);

    /// Delivers each header and payload in turn. For small messages, that costs less than as many calls.
    #[inline(always)]
    fn deliver_all<'a>(&mut self, connection: ConnectionId, frames: &mut impl Iterator<Item = (&'a [u8], &'a [u8])>)
    where
        Self: Sized,
    {
        for (header, payload) in frames {
            self.deliver(connection, header, payload);
        }
    }

    /// The start of a frame with `len` bytes of payload.
    fn begin(&mut self, connection: ConnectionId, header: &[u8], len: usize);

    /// Takes the next bytes of the payload, by copying them.
    fn absorb(&mut self, connection: ConnectionId, bytes: &[u8]);

    /// Where the next bytes of the payload go: at least one, and perhaps more than are still due. The
    /// memory can be written until the next call on the sink or the end of the poll.
    fn landing(&mut self, connection: ConnectionId) -> IoVec;

    /// The first `len` bytes of the last [`landing`](Self::landing) have been written. They were due.
    fn landed(&mut self, connection: ConnectionId, len: usize);

    /// Whether the frame that has begun is a message with no receive. Ending the poll here lets the application post one.
    fn is_unexpected(&self, _connection: ConnectionId) -> bool {
        false
    }

    /// Whether a frame has failed its check. A carrier that acknowledges frames asks first, and then shuts the
    /// connection down instead, since its peer will have to repeat that frame.
    fn has_rejected(&self, _connection: ConnectionId) -> bool {
        false
    }

    /// Whether a read, a write or an atomic waits for the peer. It may look at every operation.
    fn awaits_answer(&self, _connection: ConnectionId) -> bool {
        false
    }

    /// A peer waits for this endpoint. The progress thread polls from now on, until the application does.
    fn interrupted(&mut self) {}

    /// The region of `key`, if the peer may reach it with no frames.
    fn mappable(&mut self, _connection: ConnectionId, _key: u64) -> Option<MappableRegion> {
        None
    }

    /// A lent payload is no longer needed.
    fn released(&mut self, connection: ConnectionId, token: Token);

    /// A pull has ended. After `false`, the peer is asked to send the message instead.
    fn pulled(&mut self, token: Token, succeeded: bool);

    /// An [`access`](super::RemoteMemory::access) has ended.
    fn transacted(&mut self, token: Token, outcome: DeviceOutcome);

    /// The peer's device has written `len` bytes with CQ data.
    fn written(&mut self, _connection: ConnectionId, _len: usize, _data: u64) {}

    /// Every frame that did arrive has been delivered, and nothing more is reported of the connection.
    /// It keeps its number until the engine closes it.
    fn ended(&mut self, connection: ConnectionId, end: Box<End>);
}

/// Takes the frames of a closing connection that the peer may lack, in order, up to the last that was
/// accepted. It may start earlier than it need, and in the middle of a frame's payload.
pub trait Salvage {
    /// The start of a frame with `len` bytes of payload.
    fn begin(&mut self, header: &[u8], len: usize);

    /// The next bytes of a payload.
    fn absorb(&mut self, bytes: &[u8]);

    /// A whole lent frame whose release has not been reported. It replaces the part that was given just
    /// before, if that is unfinished or had no [`begin`](Self::begin).
    fn lent(&mut self, token: Token);

    /// A write that [`Sink::written`] has not been told of. It is done at its initiator, which will not repeat it.
    fn written(&mut self, _len: usize, _data: u64) {}
}
