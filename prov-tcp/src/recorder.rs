//! For tests: a sink that keeps what it is told, and checks that it is told in a lawful order.

use std::collections::HashMap;

use fabric_core::IoVec;
use fabric_engine::carrier::{ConnectionId, DeviceOutcome, End, SMALL_PAYLOAD_LEN, Salvage, Sink, SocketPair, Token};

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
    pub accepted: Vec<(ConnectionId, SocketPair)>,
    pub opened: Vec<ConnectionId>,
    pub frames: Vec<Frame>,
    pub released: Vec<Token>,
    /// Each with the number of frames that came before it.
    pub ends: Vec<(ConnectionId, Box<End>, usize)>,
    pub landed_len: usize,
    pub has_no_receives: bool,
    open: HashMap<ConnectionId, Begun>,
}

/// Its payload grows as it comes, since a length that is invented never gets its bytes.
struct Begun {
    frame: Frame,
    len: usize,
    filled: usize,
}

impl Recorder {
    /// Forgets the frame that was under way on a connection that has been closed.
    pub fn abandon(&mut self, connection: ConnectionId) {
        self.open.remove(&connection);
    }

    fn fill(&mut self, connection: ConnectionId, len: usize) {
        let begun = self.open.get_mut(&connection).expect("a frame has begun");
        begun.filled += len;
        assert!(len > 0 && begun.filled <= begun.len);
        if begun.filled == begun.len {
            self.frames.extend(self.open.remove(&connection).map(|begun| begun.frame));
        }
    }

    /// Where up to `most` of the next bytes go.
    fn room(&mut self, connection: ConnectionId, most: usize) -> &mut [u8] {
        let Begun { frame, len, filled } = self.open.get_mut(&connection).expect("a frame has begun");
        let end = (*filled + most).min(*len);
        frame.payload.extend_from_slice(&vec![0; end.saturating_sub(frame.payload.len())]);
        &mut frame.payload[*filled..end]
    }
}

// SAFETY: it gives no landing but its own memory.
unsafe impl Sink for Recorder {
    fn accepted(&mut self, connection: ConnectionId, sockets: Option<SocketPair>) {
        self.accepted.push((connection, sockets.expect("tcp knows both ends")));
    }

    fn opened(&mut self, connection: ConnectionId) {
        self.opened.push(connection);
    }

    fn deliver(&mut self, connection: ConnectionId, header: &[u8], payload: &[u8]) {
        assert!(!self.open.contains_key(&connection));
        self.frames.push(Frame { header: header.into(), payload: payload.into() });
    }

    fn begin(&mut self, connection: ConnectionId, header: &[u8], len: usize) {
        assert!(len > SMALL_PAYLOAD_LEN);
        let frame = Frame { header: header.into(), payload: Vec::new() };
        assert!(self.open.insert(connection, Begun { frame, len, filled: 0 }).is_none());
    }

    fn absorb(&mut self, connection: ConnectionId, bytes: &[u8]) {
        self.room(connection, bytes.len()).copy_from_slice(bytes);
        self.fill(connection, bytes.len());
    }

    fn landing(&mut self, connection: ConnectionId) -> IoVec {
        self.room(connection, LANDING_LEN).into()
    }

    fn is_unexpected(&self, connection: ConnectionId) -> bool {
        self.has_no_receives && self.open.contains_key(&connection)
    }

    fn landed(&mut self, connection: ConnectionId, len: usize) {
        self.landed_len += len;
        self.fill(connection, len);
    }

    fn released(&mut self, _connection: ConnectionId, token: Token) {
        self.released.push(token);
    }

    fn pulled(&mut self, _token: Token, _succeeded: bool) {
        unreachable!("tcp declines every pull");
    }

    fn transacted(&mut self, _token: Token, _outcome: DeviceOutcome) {
        unreachable!("tcp declines every access");
    }

    fn ended(&mut self, connection: ConnectionId, end: Box<End>) {
        self.abandon(connection);
        self.ends.push((connection, end, self.frames.len()));
    }
}

/// One of the things that closing a connection gives back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Salvaged {
    Copied(Frame),
    Lent(Token),
}

#[derive(Default)]
pub(crate) struct Remains(pub Vec<Salvaged>);

impl Salvage for Remains {
    fn begin(&mut self, header: &[u8], _len: usize) {
        self.0.push(Salvaged::Copied(Frame { header: header.into(), payload: Vec::new() }));
    }

    fn absorb(&mut self, bytes: &[u8]) {
        let Some(Salvaged::Copied(frame)) = self.0.last_mut() else { panic!("no frame has begun") };
        frame.payload.extend_from_slice(bytes);
    }

    fn lent(&mut self, token: Token) {
        self.0.push(Salvaged::Lent(token));
    }
}
