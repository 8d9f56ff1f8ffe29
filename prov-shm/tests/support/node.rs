//! A carrier and the engine's stand-in.

use std::collections::HashMap;
use std::time::Duration;

use fabric_core::sync::{Deadline, wait_readable};
use fabric_core::{Address, IoVec};
use fabric_engine::carrier::{
    ConnectionId, DeviceOutcome, End, Full, INLINE_HEADER_LEN, Inline, Payload, Rkey, Salvage, Sink, SocketPair, Token,
};
use fabric_engine::{Carrier, Timer};
use prov_shm::ShmCarrier;

/// Only a broken test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, PartialEq, Eq)]
pub struct Frame {
    pub connection: ConnectionId,
    pub header: Vec<u8>,
    pub payload: Vec<u8>,
}

#[derive(Default)]
pub struct Log {
    pub accepted: Vec<ConnectionId>,
    pub frames: Vec<Frame>,
    /// Frames that have begun, and how much of each has come.
    pub begun: HashMap<ConnectionId, (Frame, usize)>,
    pub released: Vec<Token>,
    pub pulled: Vec<(Token, bool)>,
    pub opened: Vec<ConnectionId>,
    pub interrupts: usize,
    /// Each end, and the number of frames before it.
    pub ended: Vec<(ConnectionId, Box<End>, usize)>,
}

// SAFETY: it gives no landing but its own memory.
unsafe impl Sink for Log {
    fn accepted(&mut self, connection: ConnectionId, sockets: Option<SocketPair>) {
        assert_eq!(sockets, None);
        self.accepted.push(connection);
    }

    fn opened(&mut self, connection: ConnectionId) {
        self.opened.push(connection);
    }

    fn deliver(&mut self, connection: ConnectionId, header: &[u8], payload: &[u8]) {
        assert!(
            self.opened.contains(&connection) || self.accepted.contains(&connection),
            "a frame came before its connection"
        );
        assert!(!self.begun.contains_key(&connection), "a frame came inside another");
        self.frames.push(Frame { connection, header: header.into(), payload: payload.into() });
    }

    fn begin(&mut self, connection: ConnectionId, header: &[u8], len: usize) {
        let frame = Frame { connection, header: header.into(), payload: vec![0; len] };
        assert!(self.begun.insert(connection, (frame, 0)).is_none(), "a frame began inside another");
    }

    fn absorb(&mut self, connection: ConnectionId, bytes: &[u8]) {
        let (frame, done) = self.begun.get_mut(&connection).unwrap();
        frame.payload[*done..][..bytes.len()].copy_from_slice(bytes);
        self.landed(connection, bytes.len());
    }

    fn landing(&mut self, connection: ConnectionId) -> IoVec {
        let (frame, done) = self.begun.get_mut(&connection).unwrap();
        (&mut frame.payload[*done..]).into()
    }

    fn landed(&mut self, connection: ConnectionId, len: usize) {
        let (frame, done) = self.begun.get_mut(&connection).unwrap();
        *done += len;
        if *done == frame.payload.len() {
            self.frames.push(self.begun.remove(&connection).unwrap().0);
        }
    }

    fn interrupted(&mut self) {
        self.interrupts += 1;
    }

    fn released(&mut self, _: ConnectionId, token: Token) {
        self.released.push(token);
    }

    fn pulled(&mut self, token: Token, succeeded: bool) {
        self.pulled.push((token, succeeded));
    }

    fn transacted(&mut self, _: Token, _: DeviceOutcome) {
        unreachable!("shm has no accesses")
    }

    fn ended(&mut self, connection: ConnectionId, end: Box<End>) {
        self.begun.remove(&connection);
        self.ended.push((connection, end, self.frames.len()));
    }
}

/// What a salvage gave.
#[derive(Debug, PartialEq, Eq)]
pub enum Kept {
    /// The rest of a payload that began earlier.
    Tail(Vec<u8>),
    Frame(Vec<u8>, Vec<u8>),
    Lent(Token),
}

/// The last number is how much of the last frame is still to come.
struct Salvaged(Vec<Kept>, usize);

impl Salvage for Salvaged {
    fn begin(&mut self, header: &[u8], len: usize) {
        assert_eq!(std::mem::replace(&mut self.1, len), 0, "a frame began inside another");
        self.0.push(Kept::Frame(header.into(), Vec::new()));
    }

    fn absorb(&mut self, bytes: &[u8]) {
        match self.0.last_mut() {
            None => self.0.push(Kept::Tail(bytes.into())),
            Some(Kept::Tail(tail)) => tail.extend_from_slice(bytes),
            Some(Kept::Frame(_, payload)) => {
                self.1 -= bytes.len();
                payload.extend_from_slice(bytes);
            }
            Some(Kept::Lent(_)) => panic!("bytes followed a loan"),
        }
    }

    fn lent(&mut self, token: Token) {
        if std::mem::take(&mut self.1) > 0 || matches!(self.0.last(), Some(Kept::Tail(_))) {
            self.0.pop();
        }
        self.0.push(Kept::Lent(token));
    }
}

pub fn payload(segments: &[IoVec]) -> Payload<'_> {
    Payload { segments, len: segments.iter().map(|segment| segment.len).sum() }
}

pub struct Node {
    pub carrier: ShmCarrier,
    pub log: Log,
    /// What the carrier may use, for as long as it lasts.
    kept: Vec<Vec<u8>>,
}

impl Node {
    pub fn open(address: Address) -> Self {
        Self { carrier: ShmCarrier::open(address, Timer::default()).unwrap(), log: Log::default(), kept: Vec::new() }
    }

    pub fn address(&self) -> Address {
        self.carrier.address()
    }

    #[track_caller]
    pub fn dial(&mut self, address: &Address) -> ConnectionId {
        self.carrier.dial(address, None).unwrap()
    }

    pub fn close(&mut self, connection: ConnectionId) -> Vec<Kept> {
        let mut salvaged = Salvaged(Vec::new(), 0);
        self.carrier.close(connection, &mut salvaged);
        salvaged.0
    }

    pub fn try_send(&mut self, connection: ConnectionId, header: &[u8], bytes: &[u8]) -> Result<(), Full> {
        let words = || std::array::from_fn(|index| u64::from_ne_bytes(*header[index * 8..].first_chunk().unwrap()));
        let inline = (header.len() == INLINE_HEADER_LEN).then(words).and_then(|words| Inline::new(words, bytes));
        if inline.is_some_and(|frame| self.carrier.send_inline(connection, frame)) {
            return Ok(());
        }
        // SAFETY: the bytes last for the call.
        unsafe { self.carrier.send(connection, header, payload(&[bytes.into()])) }
    }

    pub fn send(&mut self, connection: ConnectionId, header: &[u8], bytes: &[u8]) {
        self.until(|node| node.try_send(connection, header, bytes).is_ok());
        self.carrier.flush();
    }

    /// Lends `bytes` in three segments, of which one is empty.
    pub fn lend(&mut self, connection: ConnectionId, header: &[u8], bytes: Vec<u8>, token: Token) {
        let (front, back) = bytes.split_at(bytes.len() / 3);
        let segments = [front.into(), IoVec { base: std::ptr::null_mut(), len: 0 }, back.into()];
        self.kept.push(bytes);
        // SAFETY: the bytes outlast the carrier.
        self.until(|node| unsafe { node.carrier.lend(connection, header, payload(&segments), token) }.is_ok());
    }

    pub fn expose(&mut self, connection: ConnectionId, bytes: Vec<u8>, token: Token) -> Option<Rkey> {
        let segments = <[_; 2]>::from(bytes.split_at(bytes.len() / 3)).map(IoVec::from);
        self.kept.push(bytes);
        // SAFETY: the bytes outlast the carrier.
        unsafe { self.carrier.remote_memory()?.expose(connection, payload(&segments), Default::default(), token) }
    }

    /// The first `len` bytes of what was exposed, or `None` if the pull was declined or failed.
    /// `meanwhile` runs before the first poll.
    pub fn pull(
        &mut self,
        connection: ConnectionId,
        rkey: &[u8],
        len: usize,
        meanwhile: impl FnOnce(),
    ) -> Option<Vec<u8>> {
        let mut room = vec![0; len];
        let segments = <[_; 2]>::from(room.split_at_mut(len / 2)).map(IoVec::from);
        self.kept.push(room);
        // SAFETY: the room outlasts the carrier.
        unsafe {
            self.carrier.remote_memory()?.pull(connection, rkey, payload(&segments), Default::default(), Token(0))
        }
        .then(meanwhile)?;
        self.until(|node| !node.log.pulled.is_empty());
        self.kept.pop().filter(|_| self.log.pulled.remove(0).1)
    }

    pub fn poll(&mut self) {
        self.carrier.poll(&mut self.log);
        self.carrier.flush();
    }

    /// Polls until `done`, and sleeps whenever the carrier allows it: a lost wake-up fails the test.
    #[track_caller]
    pub fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let deadline = Deadline::after(Some(PATIENCE));
        let mut finished = done(self);
        while !finished {
            self.poll();
            finished = done(self);
            if !finished && self.carrier.arm() {
                wait_readable(self.carrier.descriptor(), deadline);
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

    /// Waits for a connection to end, and closes it.
    #[track_caller]
    pub fn end(&mut self) -> (ConnectionId, Box<End>, usize) {
        self.until(|node| !node.log.ended.is_empty());
        self.close(self.log.ended[0].0);
        self.log.ended.remove(0)
    }

    /// Polls until the carrier would sleep with its descriptor quiet, and leaves it so.
    pub fn fall_asleep(&mut self) {
        self.spin_until(|node| node.carrier.arm() && !node.is_readable());
    }

    pub fn is_readable(&self) -> bool {
        wait_readable(self.carrier.descriptor(), Deadline::after(Some(Duration::ZERO)))
    }
}
