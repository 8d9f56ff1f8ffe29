//! A transport and the engine's stand-in.

use std::collections::HashMap;
use std::time::Duration;

use fabric_core::sync::{Deadline, wait_readable};
use fabric_core::{Address, Fault, Info, IoVec};
use fabric_engine::transport::{BRIEF_HEADER_LEN, Brief, Full, Payload, PeerId, Route, Sink, Ticket, Token};
use fabric_engine::{Alarm, Network, Transport};

/// Only a broken test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, PartialEq, Eq)]
pub struct Frame {
    pub peer: PeerId,
    pub header: Vec<u8>,
    pub payload: Vec<u8>,
}

#[derive(Default)]
pub struct Log {
    pub addresses: Vec<Address>,
    pub frames: Vec<Frame>,
    /// Frames that have begun, and how much of each has come.
    pub begun: HashMap<PeerId, (Frame, usize)>,
    pub released: Vec<Token>,
    pub pulled: Vec<(Token, bool)>,
    pub connected: Vec<PeerId>,
    /// Each failure, and the number of frames before it.
    pub failed: Vec<(PeerId, Fault, usize)>,
}

// SAFETY: it gives no landing but its own memory.
unsafe impl Sink for Log {
    fn identify(&mut self, address: &Address) -> PeerId {
        let index = self.addresses.iter().position(|known| known == address).unwrap_or_else(|| {
            self.addresses.push(address.clone());
            self.addresses.len() - 1
        });
        PeerId(index as u32)
    }

    fn deliver(&mut self, peer: PeerId, header: &[u8], payload: &[u8]) {
        assert!(!self.begun.contains_key(&peer), "a frame came inside another");
        self.frames.push(Frame { peer, header: header.into(), payload: payload.into() });
    }

    fn begin(&mut self, peer: PeerId, header: &[u8], len: usize) {
        let frame = Frame { peer, header: header.into(), payload: vec![0; len] };
        assert!(self.begun.insert(peer, (frame, 0)).is_none(), "a frame began inside another");
    }

    fn absorb(&mut self, peer: PeerId, bytes: &[u8]) {
        let (frame, done) = self.begun.get_mut(&peer).unwrap();
        frame.payload[*done..][..bytes.len()].copy_from_slice(bytes);
        self.landed(peer, bytes.len());
    }

    fn landing(&mut self, peer: PeerId) -> IoVec {
        let (frame, done) = self.begun.get_mut(&peer).unwrap();
        (&mut frame.payload[*done..]).into()
    }

    fn landed(&mut self, peer: PeerId, len: usize) {
        let (frame, done) = self.begun.get_mut(&peer).unwrap();
        *done += len;
        if *done == frame.payload.len() {
            self.frames.push(self.begun.remove(&peer).unwrap().0);
        }
    }

    fn released(&mut self, token: Token) {
        self.released.push(token);
    }

    fn pulled(&mut self, token: Token, succeeded: bool) {
        self.pulled.push((token, succeeded));
    }

    fn connected(&mut self, peer: PeerId) {
        self.connected.push(peer);
    }

    fn failed(&mut self, peer: PeerId, fault: Fault) {
        self.begun.remove(&peer);
        self.failed.push((peer, fault, self.frames.len()));
    }
}

pub fn payload(segments: &[IoVec]) -> Payload<'_> {
    Payload { segments, len: segments.iter().map(|segment| segment.len).sum() }
}

pub struct Node<T> {
    pub transport: T,
    pub log: Log,
    /// What the transport may use, for as long as it lasts.
    kept: Vec<Vec<u8>>,
}

impl<T: Transport> Node<T> {
    pub fn open(network: &impl Network<Transport = T>, info: &Info) -> Self {
        Self { transport: network.open(info, Alarm::default()).unwrap(), log: Log::default(), kept: Vec::new() }
    }

    pub fn address(&self) -> Address {
        self.transport.address()
    }

    pub fn route_to(&mut self, address: &Address) -> (PeerId, Route) {
        let peer = self.log.identify(address);
        (peer, self.transport.introduce(peer, address).unwrap())
    }

    pub fn meet(&mut self, address: &Address) -> PeerId {
        self.route_to(address).0
    }

    pub fn try_send(&mut self, peer: PeerId, header: &[u8], bytes: &[u8]) -> Result<(), Full> {
        let words = || std::array::from_fn(|index| u64::from_ne_bytes(*header[index * 8..].first_chunk().unwrap()));
        let brief = (header.len() == BRIEF_HEADER_LEN).then(words).and_then(|words| Brief::new(words, bytes));
        if brief.is_some_and(|frame| self.transport.send_brief(peer, frame)) {
            return Ok(());
        }
        // SAFETY: the bytes last for the call.
        unsafe { self.transport.send(peer, header, payload(&[bytes.into()])) }
    }

    pub fn send(&mut self, peer: PeerId, header: &[u8], bytes: &[u8]) {
        self.until(|node| node.try_send(peer, header, bytes).is_ok());
        self.transport.flush();
    }

    /// Lends `bytes` in three segments, of which one is empty.
    pub fn lend(&mut self, peer: PeerId, header: &[u8], bytes: Vec<u8>, token: Token) {
        let (front, back) = bytes.split_at(bytes.len() / 3);
        let segments = [front.into(), IoVec { base: std::ptr::null_mut(), len: 0 }, back.into()];
        self.kept.push(bytes);
        // SAFETY: the bytes outlast the transport.
        self.until(|node| unsafe { node.transport.lend(peer, header, payload(&segments), token) }.is_ok());
    }

    pub fn expose(&mut self, peer: PeerId, bytes: Vec<u8>, token: Token) -> Option<Ticket> {
        let segments = <[_; 2]>::from(bytes.split_at(bytes.len() / 3)).map(IoVec::from);
        self.kept.push(bytes);
        // SAFETY: the bytes outlast the transport.
        unsafe { self.transport.expose(peer, payload(&segments), Default::default(), token) }
    }

    /// The first `len` bytes of what was exposed, or `None` if the pull was declined or failed.
    /// `meanwhile` runs before the first poll.
    pub fn pull(&mut self, peer: PeerId, ticket: &[u8], len: usize, meanwhile: impl FnOnce()) -> Option<Vec<u8>> {
        let mut room = vec![0; len];
        let segments = <[_; 2]>::from(room.split_at_mut(len / 2)).map(IoVec::from);
        self.kept.push(room);
        // SAFETY: the room outlasts the transport.
        unsafe { self.transport.pull(peer, ticket, payload(&segments), Default::default(), Token(0)) }
            .then(meanwhile)?;
        self.until(|node| !node.log.pulled.is_empty());
        self.kept.pop().filter(|_| self.log.pulled.remove(0).1)
    }

    pub fn poll(&mut self) {
        self.transport.poll(&mut self.log);
        self.transport.flush();
    }

    /// Polls until `done`, and sleeps whenever the transport allows it: a lost wake-up fails the test.
    #[track_caller]
    pub fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let deadline = Deadline::after(Some(PATIENCE));
        let mut finished = done(self);
        while !finished {
            self.poll();
            finished = done(self);
            if !finished && self.transport.arm() {
                wait_readable(self.transport.descriptor(), deadline);
            }
            assert!(!deadline.has_passed(), "it never happened");
        }
    }

    /// Polls until `done`, and never sleeps.
    #[track_caller]
    pub fn spin_until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let deadline = Deadline::after(Some(PATIENCE));
        while !done(self) {
            self.poll();
            std::thread::yield_now();
            assert!(!deadline.has_passed(), "it never happened");
        }
    }

    #[track_caller]
    pub fn receive(&mut self) -> Frame {
        self.until(|node| !node.log.frames.is_empty());
        self.log.frames.remove(0)
    }

    #[track_caller]
    pub fn failure(&mut self) -> (PeerId, Fault, usize) {
        self.until(|node| !node.log.failed.is_empty());
        self.log.failed.remove(0)
    }

    /// Polls until the transport would sleep with its descriptor quiet, and leaves it so.
    pub fn fall_asleep(&mut self) {
        self.spin_until(|node| node.transport.arm() && !node.is_readable());
    }

    pub fn is_readable(&self) -> bool {
        wait_readable(self.transport.descriptor(), Deadline::after(Some(Duration::ZERO)))
    }
}
