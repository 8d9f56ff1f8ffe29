//! For tests: a sink that keeps what it is told, and checks that it is told in a lawful order.

use std::collections::HashMap;

use fabric_core::{Address, Fault, IoVec};
use fabric_engine::transport::{PeerId, SMALL_PAYLOAD_LEN, Sink, Token};

/// Odd, so that a payload lands in several stretches that end nowhere special.
const LANDING_LEN: usize = 100_003;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Frame {
    pub header: Vec<u8>,
    pub payload: Vec<u8>,
}

impl Frame {
    /// Its bytes depend on `number` and on their place.
    pub fn numbered(number: usize, header_len: usize, payload_len: usize) -> Self {
        let bytes = |len: usize, salt: usize| {
            let period: Vec<_> = (0..len.min(1021)).map(|at| ((at + salt) ^ at >> 8 ^ salt >> 8) as u8).collect();
            let mut bytes = period.repeat(len / 1021 + 1);
            bytes.truncate(len);
            bytes
        };
        Self { header: bytes(header_len, number), payload: bytes(payload_len, number * 7 + 1) }
    }
}

impl std::fmt::Debug for Frame {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}+{} bytes from {:?}", self.header.len(), self.payload.len(), self.header.first())
    }
}

#[derive(Default)]
pub(crate) struct Recorder {
    pub addresses: Vec<Address>,
    pub frames: Vec<Frame>,
    pub released: Vec<Token>,
    pub connected: Vec<PeerId>,
    /// Each with the number of frames that came before it.
    pub failures: Vec<(PeerId, Fault, usize)>,
    pub landed_len: usize,
    /// The frames that have begun, and how much of each has come.
    open: HashMap<PeerId, (Frame, usize)>,
}

impl Recorder {
    fn fill(&mut self, peer: PeerId, len: usize) {
        let (frame, filled) = self.open.get_mut(&peer).expect("a frame has begun");
        *filled += len;
        assert!(len > 0 && *filled <= frame.payload.len());
        if *filled == frame.payload.len() {
            self.frames.extend(self.open.remove(&peer).map(|(frame, _)| frame));
        }
    }
}

impl Sink for Recorder {
    fn identify(&mut self, address: &Address) -> PeerId {
        if !self.addresses.contains(address) {
            self.addresses.push(address.clone());
        }
        PeerId(self.addresses.iter().position(|known| known == address).unwrap() as u32)
    }

    fn deliver(&mut self, peer: PeerId, header: &[u8], payload: &[u8]) {
        assert!(!self.open.contains_key(&peer));
        self.frames.push(Frame { header: header.into(), payload: payload.into() });
    }

    fn begin(&mut self, peer: PeerId, header: &[u8], len: usize) {
        assert!(len > SMALL_PAYLOAD_LEN);
        // A length that is invented never gets its bytes.
        let frame = Frame { header: header.into(), payload: vec![0; len.min(64 << 20)] };
        assert!(self.open.insert(peer, (frame, 0)).is_none());
    }

    fn absorb(&mut self, peer: PeerId, bytes: &[u8]) {
        let (frame, filled) = self.open.get_mut(&peer).expect("a frame has begun");
        frame.payload[*filled..][..bytes.len()].copy_from_slice(bytes);
        self.fill(peer, bytes.len());
    }

    fn landing(&mut self, peer: PeerId) -> IoVec {
        let (frame, filled) = self.open.get_mut(&peer).expect("a frame has begun");
        frame.payload[*filled..].chunks_mut(LANDING_LEN).next().unwrap().into()
    }

    fn landed(&mut self, peer: PeerId, len: usize) {
        self.landed_len += len;
        self.fill(peer, len);
    }

    fn released(&mut self, token: Token) {
        self.released.push(token);
    }

    fn pulled(&mut self, _token: Token, _succeeded: bool) {
        unreachable!("tcp declines every pull");
    }

    fn connected(&mut self, peer: PeerId) {
        self.connected.push(peer);
    }

    fn failed(&mut self, peer: PeerId, fault: Fault) {
        self.open.remove(&peer);
        self.failures.push((peer, fault, self.frames.len()));
    }
}
