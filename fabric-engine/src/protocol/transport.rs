//! What frames leave by: the routes, a datagram socket, or the short cut from an endpoint to itself.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::BorrowedFd;

use fabric_core::Address;
use smallvec::SmallVec;

use super::State;
use super::datagrams::Datagrams;
use super::peers::{Path, Peer};
use super::route::Routes;
use crate::carrier::{ConnectionId, Full, Payload, Properties, RemoteMemory, SMALL_PAYLOAD_LEN, Token};
use crate::datagram::DatagramSocket;
use crate::memory::{self, Segments};
use crate::peer::{Connection, PeerId};

const LOOPBACK: Properties = Properties { copy_max: SMALL_PAYLOAD_LEN, retains: true, ..Properties::new("self") };

/// What an endpoint is opened on.
pub(crate) enum Medium {
    Routes(Routes),
    Datagrams(Box<dyn DatagramSocket>),
}

pub(super) struct Transport {
    pub(super) routes: Routes,
    pub(super) datagrams: Option<Datagrams>,
    /// Emptied before the call that filled it returns.
    loopback: VecDeque<(SmallVec<[u8; 48]>, Body)>,
    /// Hellos that found no room, in order.
    pub(super) unsent: BTreeMap<Connection, VecDeque<Vec<u8>>>,
}

/// What tells the application that a frame has left.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Vouching {
    /// The return of an inject.
    Call,
    Completion,
    /// The answer that the peer sends as soon as it has the frame.
    Ack,
    /// The peer's answer, if anything.
    Answer,
}

enum Body {
    Copied(Vec<u8>),
    Lent(Segments, usize, Token),
}

impl Medium {
    pub(crate) fn address(&self) -> Address {
        match self {
            Self::Routes(routes) => routes.address(),
            Self::Datagrams(socket) => socket.address(),
        }
    }
}

impl Transport {
    pub(super) fn new(medium: Medium) -> fabric_core::Result<Self> {
        let (routes, datagrams) = match medium {
            Medium::Routes(routes) => (routes.finish()?, None),
            Medium::Datagrams(socket) => (Routes::none(), Some(Datagrams::new(socket))),
        };
        Ok(Self { routes, datagrams, loopback: VecDeque::new(), unsent: BTreeMap::new() })
    }

    /// What the way to a peer is like, if frames can take it now.
    #[inline]
    pub(super) fn properties(&self, path: Path) -> Option<&Properties> {
        match path {
            Path::Open(connection) => Some(&self.routes.list[connection.route()].properties),
            Path::Loopback => Some(&LOOPBACK),
            Path::Datagram => self.datagrams.as_ref().map(|datagrams| &datagrams.properties),
            Path::None | Path::Draining(_) => None,
        }
    }

    pub(super) fn remote_memory(&mut self, path: Path) -> Option<(&mut dyn RemoteMemory, ConnectionId)> {
        let connection = path.connection()?;
        Some((self.routes.list[connection.route()].carrier.remote_memory()?, connection.id()))
    }

    /// At most how many frames of its stream the peer has not read, if the carrier knows.
    pub(super) fn unread(&mut self, peer: &Peer) -> Option<usize> {
        let (memory, connection) = self.remote_memory(peer.path)?;
        Some(memory.unread(connection)?.saturating_sub(peer.stream.trailing_acks()))
    }

    pub(super) fn has_unsent(&self, connection: Connection) -> bool {
        self.unsent.contains_key(&connection)
    }

    /// Sends a frame. With a token it may be lent instead, and then `true` is returned.
    ///
    /// # Safety
    ///
    /// The payload can be read during the call and, if it is lent, until it is released or reclaimed.
    #[inline]
    pub(super) unsafe fn put(
        &mut self,
        (id, peer): (PeerId, &mut Peer),
        (header, payload): (&[u8], Payload<'_>),
        token: Option<Token>,
        vouching: Vouching,
    ) -> Result<bool, Full> {
        let properties = self.properties(peer.path).ok_or(Full)?;
        let must_lend = token.filter(|_| {
            payload.len > properties.copy_max || vouching == Vouching::Completion && properties.needs_confirmation
        });
        // SAFETY: the caller's promise is the one that is needed.
        unsafe {
            let Path::Open(connection) = peer.path else { return self.put_elsewhere(id, header, payload, must_lend) };
            if let Some(token) = token.filter(|_| vouching == Vouching::Ack && payload.len > SMALL_PAYLOAD_LEN)
                && peer.stream.lend(self.routes.outlet(connection), (header, payload), token, true).is_ok()
            {
                return Ok(true);
            }
            let is_lazy = matches!(vouching, Vouching::Ack | Vouching::Answer);
            if must_lend.is_none() && peer.stream.send(self.routes.outlet(connection), header, payload, is_lazy).is_ok()
            {
                return Ok(false);
            }
            let token = must_lend.or(token.filter(|_| payload.len > SMALL_PAYLOAD_LEN)).ok_or(Full)?;
            peer.stream.lend(self.routes.outlet(connection), (header, payload), token, false).map(|()| true)
        }
    }

    /// # Safety
    ///
    /// As for [`put`](Self::put).
    #[inline(never)]
    unsafe fn put_elsewhere(
        &mut self,
        id: PeerId,
        header: &[u8],
        payload: Payload<'_>,
        loan: Option<Token>,
    ) -> Result<bool, Full> {
        let body = match (&mut self.datagrams, loan) {
            (Some(datagrams), _) if id != PeerId::SELF => {
                // SAFETY: the caller vouches for the payload.
                return unsafe { datagrams.send(id, header, payload) }.map(|()| false);
            }
            (_, Some(token)) => Body::Lent(memory::prefix(payload.segments, payload.len), payload.len, token),
            // SAFETY: as above.
            (_, None) => Body::Copied(unsafe { payload.to_vec() }),
        };
        self.loopback.push_back((header.into(), body));
        Ok(loan.is_some())
    }

    #[inline(always)]
    pub(super) fn poll(&mut self, state: &mut State) {
        match &mut self.datagrams {
            None => self.routes.poll(state),
            Some(datagrams) => datagrams.poll(state),
        }
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.datagrams.as_ref().map_or_else(|| self.routes.descriptor(), |datagrams| datagrams.socket.descriptor())
    }

    pub(super) fn arm(&mut self) -> bool {
        self.datagrams.as_mut().map_or_else(|| self.routes.arm(), Datagrams::arm)
    }

    #[inline]
    pub(super) fn has_loopback(&self) -> bool {
        !self.loopback.is_empty()
    }

    pub(super) fn deliver_loopback(&mut self, state: &mut State) {
        while let Some((header, body)) = self.loopback.pop_front() {
            match body {
                Body::Copied(bytes) => state.deliver(PeerId::SELF, &header, &bytes),
                Body::Lent(segments, len, token) => {
                    state.begin(PeerId::SELF, &header, len);
                    for segment in segments {
                        // SAFETY: a lent payload can be read until it is released.
                        state.absorb(PeerId::SELF, unsafe { std::slice::from_raw_parts(segment.base, segment.len) });
                    }
                    state.released(token);
                }
            }
        }
    }
}
