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
    #[cfg(test)]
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
    open: HashMap<PeerId, Begun>,
}

/// Its payload grows as it comes, since a length that is invented never gets its bytes.
struct Begun {
    frame: Frame,
    len: usize,
    filled: usize,
}

impl Recorder {
    /// Forgets the frame that a peer had begun.
    pub fn abandon(&mut self, peer: PeerId) {
        self.open.remove(&peer);
    }
    fn fill(&mut self, peer: PeerId, len: usize) {
        let begun = self.open.get_mut(&peer).expect("a frame has begun");
        begun.filled += len;
        assert!(len > 0 && begun.filled <= begun.len);
        if begun.filled == begun.len {
            self.frames.extend(self.open.remove(&peer).map(|begun| begun.frame));
        }
    }

    /// Where up to `most` of the next bytes go.
    fn room(&mut self, peer: PeerId, most: usize) -> &mut [u8] {
        let Begun { frame, len, filled } = self.open.get_mut(&peer).expect("a frame has begun");
        let end = (*filled + most).min(*len);
        frame.payload.extend_from_slice(&vec![0; end.saturating_sub(frame.payload.len())]);
        &mut frame.payload[*filled..end]
    }
}

// SAFETY: it gives no landing but its own memory.
unsafe impl Sink for Recorder {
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
        let frame = Frame { header: header.into(), payload: Vec::new() };
        assert!(self.open.insert(peer, Begun { frame, len, filled: 0 }).is_none());
    }

    fn absorb(&mut self, peer: PeerId, bytes: &[u8]) {
        self.room(peer, bytes.len()).copy_from_slice(bytes);
        self.fill(peer, bytes.len());
    }

    fn landing(&mut self, peer: PeerId) -> IoVec {
        self.room(peer, LANDING_LEN).into()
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
        self.abandon(peer);
        self.failures.push((peer, fault, self.frames.len()));
    }
}
