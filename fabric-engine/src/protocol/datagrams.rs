//! Bare datagrams under the engine. Nothing but the payload goes on the wire, so there are no sessions,
//! and what a peer's engine would answer is made up here.

use fabric_core::Address;
use hashbrown::HashMap;
use zerocopy::{FromBytes, IntoBytes};

use super::State;
use crate::carrier::{Full, Payload, Properties};
use crate::datagram::DatagramSocket;
use crate::memory;
use crate::peer::PeerId;
use crate::wire::{Header, flag, kind};

/// The most datagrams that one poll takes.
const MAX_BATCH: usize = 32;

/// A peer's credit is made whole after this many datagrams, or this many bytes.
const REFILL_AFTER: (usize, usize) = (1024, 256 << 10);

pub(super) struct Datagrams {
    pub(super) socket: Box<dyn DatagramSocket>,
    pub(super) properties: Properties,
    /// Each one's address, and the datagrams and bytes since its credit was made whole.
    receivers: HashMap<PeerId, (Address, (usize, usize))>,

    answers: Vec<(PeerId, Header)>,
    gathered: Vec<u8>,
    /// Grows while datagrams keep coming, so that a lone one costs no second call.
    batch: usize,
    is_blocked: bool,
}

impl Datagrams {
    pub(super) fn new(socket: Box<dyn DatagramSocket>) -> Self {
        Self {
            properties: Properties::new(socket.name()),
            socket,
            receivers: HashMap::new(),
            answers: Vec::new(),
            gathered: Vec::new(),
            batch: 1,
            is_blocked: false,
        }
    }

    pub(super) fn add_receiver(&mut self, peer: PeerId, address: &Address) {
        self.receivers.insert(peer, (address.clone(), (0, 0)));
    }

    pub(super) fn forget(&mut self, peer: PeerId) {
        self.answers.retain(|(of, _)| *of != peer);
        self.receivers.remove(&peer);
    }

    /// # Safety
    ///
    /// The payload can be read during the call.
    pub(super) unsafe fn send(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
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

    pub(super) fn poll(&mut self, state: &mut State) {
        self.is_blocked = false;
        for (peer, header) in self.answers.drain(..) {
            state.deliver(peer, header.as_bytes(), &[]);
        }
        for _ in 0..self.batch {
            let Some((from, bytes)) = self.socket.receive() else { return self.batch = 1 };
            state.consider_sweep();
            let peer = state.peers.at(&from);
            state.note_datagram(peer);
            state.deliver(peer, Header::new(kind::MESSAGE, 0, 0, 0, 0).as_bytes(), bytes);
        }
        self.batch = (2 * self.batch).min(MAX_BATCH);
    }

    pub(super) fn arm(&mut self) -> bool {
        self.answers.is_empty() && !self.is_blocked && self.socket.arm()
    }
}
