//! Bare datagrams under the engine. Nothing but the payload goes on the wire, so what a peer's
//! engine would answer is made up here.

use std::os::fd::BorrowedFd;

use fabric_core::sync::Deadline;
use fabric_core::{Address, Result};
use hashbrown::HashMap;
use zerocopy::{FromBytes, IntoBytes};

use crate::checkpoint::{Condition, Departure};
use crate::memory;
use crate::transport::{Full, MAX_EAGER_LEN, Payload, PeerId, Route, Sink, Token, Transport, cannot_be_suspended};
use crate::wire::{Header, flag, kind};

/// The most datagrams that one poll takes.
const MAX_BATCH: usize = 32;

/// A peer's credit is made whole after this many datagrams, or this many bytes.
const REFILL_AFTER: (usize, usize) = (1024, 256 << 10);

/// Sends and receives datagrams, which may be lost. No method blocks.
pub trait DatagramSocket: Send + 'static {
    /// What statistics call it, such as "udp".
    fn name(&self) -> &'static str;

    /// The name that peers reach it by.
    fn address(&self) -> Address;

    /// Sends one datagram to a canonical address, unless there is no room now.
    fn send_to(&mut self, to: &Address, bytes: &[u8]) -> Result<(), Full>;

    /// The next datagram, and its sender's canonical address.
    fn receive(&mut self) -> Option<(Address, &[u8])>;

    /// A descriptor, the same one for the socket's whole life, for [`arm`](Self::arm).
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Makes the descriptor readable as soon as there is a datagram. `false` says that there is one.
    fn arm(&mut self) -> bool {
        true
    }

    /// Gives up what a checkpointer cannot save. Datagrams may be lost meanwhile.
    fn suspend(&mut self) -> Result<()> {
        Err(cannot_be_suspended().into())
    }

    /// Carries on at the same address. After a failure it can be called again.
    fn resume(&mut self) -> Result<()> {
        Ok(())
    }

    /// As [`Transport::describe`].
    fn describe(&self, _condition: &mut Condition) {}
}

pub(crate) struct Datagrams {
    socket: Box<dyn DatagramSocket>,
    /// Each one's address, and the datagrams and bytes since its credit was made whole.
    receivers: HashMap<PeerId, (Address, (usize, usize))>,

    answers: Vec<(PeerId, Header)>,
    gathered: Vec<u8>,
    /// Grows while datagrams keep coming, so that a lone one costs no second call.
    batch: usize,
    is_blocked: bool,
}

impl Datagrams {
    pub(crate) fn new(socket: Box<dyn DatagramSocket>) -> Self {
        Self {
            socket,
            receivers: HashMap::new(),
            answers: Vec::new(),
            gathered: Vec::new(),
            batch: 1,
            is_blocked: false,
        }
    }
}

// SAFETY: it reads a payload only during the call that sends it, and writes none.
unsafe impl Transport for Datagrams {
    fn address(&self) -> Address {
        self.socket.address()
    }

    fn introduce(&mut self, peer: PeerId, address: &Address) -> Result<Route> {
        self.receivers.insert(peer, (address.clone(), (0, 0)));
        Ok(Route { name: self.socket.name(), copy_max: MAX_EAGER_LEN, eager_max: MAX_EAGER_LEN, connected: true })
    }

    unsafe fn send(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        let message = Header::read_from_bytes(header).ok().filter(|header| header.kind == kind::MESSAGE);
        let (Some(header), Some((address, spent))) = (message, self.receivers.get_mut(&peer)) else { return Ok(()) };
        // SAFETY: the caller vouches for the payload.
        let bytes = unsafe {
            match payload.segments {
                [only] if only.len > 0 => std::slice::from_raw_parts(only.base, only.len),
                segments => {
                    self.gathered.clear();
                    memory::gather(segments, &mut self.gathered);
                    &self.gathered
                }
            }
        };
        self.socket.send_to(address, bytes).inspect_err(|_| self.is_blocked = true)?;
        if header.has(flag::ACK_ON_ARRIVAL | flag::ACK_ON_MATCH) {
            self.answers.push((peer, Header::ack(header.op.get())));
        }
        *spent = (spent.0 + 1, spent.1 + payload.len);
        if spent.0 >= REFILL_AFTER.0 || spent.1 >= REFILL_AFTER.1 {
            *spent = (0, 0);
            self.answers.push((peer, Header { credit: u16::MAX.into(), ..Header::new(kind::CREDIT, 0, 0, 0, 0) }));
        }
        Ok(())
    }

    unsafe fn lend(&mut self, _peer: PeerId, _header: &[u8], _payload: Payload<'_>, _token: Token) -> Result<(), Full> {
        unreachable!("every datagram is short enough to be copied")
    }

    fn reclaim(&mut self, _peer: PeerId, _token: Token) {}

    fn poll(&mut self, sink: &mut impl Sink) {
        self.is_blocked = false;
        self.answers.drain(..).for_each(|(peer, header)| sink.deliver(peer, header.as_bytes(), &[]));
        for _ in 0..self.batch {
            let Some((from, bytes)) = self.socket.receive() else { return self.batch = 1 };
            let peer = sink.identify(&from);
            sink.deliver(peer, Header::new(kind::MESSAGE, 0, 0, 0, 0).as_bytes(), bytes);
        }
        self.batch = (2 * self.batch).min(MAX_BATCH);
    }

    fn flush(&mut self) {}

    fn disconnect(&mut self, peer: PeerId) {
        self.answers.retain(|(of, _)| *of != peer);
    }

    fn release(&mut self, peer: PeerId) -> bool {
        self.disconnect(peer);
        self.receivers.remove(&peer);
        true
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.descriptor()
    }

    fn arm(&mut self) -> bool {
        self.answers.is_empty() && !self.is_blocked && self.socket.arm()
    }

    fn drain(&mut self, _deadline: Deadline) {}

    fn suspend(&mut self, _sink: &mut impl Sink) -> Result<Departure> {
        self.socket.suspend().map(|()| Departure::Done)
    }

    fn resume(&mut self) -> Result<()> {
        self.socket.resume()
    }

    fn describe(&self, condition: &mut Condition) {
        self.socket.describe(condition);
    }
}
