//! How two endpoints exchange what their queue pairs need: through rdma_cm, or by datagrams.

mod by_address;
mod by_number;
mod cm;
mod setup;

use std::os::fd::BorrowedFd;
use std::time::Duration;

pub(crate) use by_address::ByAddress;
pub(crate) use by_number::ByNumber;
pub(crate) use cm::Cm;
use fabric_core::{Address, ErrorKind, Fault, Result};
use fabric_engine::carrier::{Cause, SocketPair};
pub(crate) use setup::Setup;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) use {by_address::rejection, by_number::Envelope, cm::read_event};

use crate::sys::ibv_ah_attr;
use crate::{Mtu, Port};

/// The way to a peer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Path {
    pub ah_attr: ibv_ah_attr,
    pub mtu: Mtu,
    pub pkey_index: u16,
}

/// A connection manager's name for a request, and then for its connection. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CmId(pub u64);

pub(crate) struct Request {
    pub from: Address,
    pub sockets: Option<SocketPair>,
    pub setup: Setup,
    pub path: Path,
}

pub(crate) enum Event {
    Requested(Request),
    Accepted(Setup, Path),
    /// The side that connects has had the acceptance.
    Established,
    /// The peer still remembers an earlier connection of a queue pair with this number.
    Stale,
    /// The fault's reason is the rest of a sentence that starts with the peer.
    Ended(Cause, Fault),
}

impl Event {
    fn closed() -> Self {
        Self::Ended(Cause::Closed, Fault::new(ErrorKind::ConnectionReset, "has closed or died"))
    }

    fn no_listener() -> Self {
        Self::Ended(Cause::Refused, Fault::new(ErrorKind::ConnectionRefused, "has no endpoint listening"))
    }
}

/// Why a request is rejected.
pub(crate) struct Rejection {
    pub cause: Cause,
    pub reason: String,
}

impl Rejection {
    /// What an rdma_cm rejection holds.
    const MAX_LEN: usize = 148;

    const LETTERS: [(u8, Cause); 3] = [(b'F', Cause::Fatal), (b'S', Cause::Shortage), (b'U', Cause::Unreachable)];

    pub fn to_bytes(&self) -> Vec<u8> {
        let letter = Self::LETTERS.iter().find(|(_, cause)| *cause == self.cause).map_or(b'R', |(letter, _)| *letter);
        [letter].into_iter().chain(self.reason.bytes()).take(Self::MAX_LEN).collect()
    }

    fn read(bytes: &[u8]) -> Event {
        let refused = Fault::new(ErrorKind::ConnectionRefused, "has refused the connection");
        let (cause, text) = match bytes {
            [b'R', text @ ..] => (Cause::Refused, text),
            [first, text @ ..] => match Self::LETTERS.iter().find(|(letter, _)| letter == first) {
                Some(&(_, cause)) => (cause, text),
                None => return Event::Ended(Cause::Refused, refused),
            },
            [] => return Event::Ended(Cause::Refused, refused),
        };
        let text = &text[..text.len().min(Self::MAX_LEN - 1)];
        let is_cut = text.get(Self::MAX_LEN - 2).is_some_and(|&last| last != 0);
        let rest = if is_cut { "... (the peer has printed the rest)" } else { "" };
        Event::Ended(cause, refused.cause(format!("{}{rest}", String::from_utf8_lossy(text).trim_end_matches('\0'))))
    }
}

/// Makes and takes an endpoint's requests. An identifier that was rejected or disconnected has no more events.
pub(crate) trait ConnectionManager: Send {
    fn address(&self) -> Address;

    /// Readable once [`next`](Self::next) has something again.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// How long a request may go unanswered.
    fn patience(&self) -> Duration;

    /// Starts or stops taking requests. Connections go on.
    fn set_listening(&mut self, listens: bool) -> Result<()>;

    fn connect(&mut self, to: &Address, setup: Setup) -> Result<CmId>;

    fn accept(&mut self, id: CmId, setup: Setup) -> Result<()>;

    /// Answers an acceptance.
    fn establish(&mut self, id: CmId) -> Result<()>;

    fn reject(&mut self, id: CmId, rejection: Rejection);

    fn disconnect(&mut self, id: CmId);

    fn next(&mut self, port: &Port) -> Option<(CmId, Event)>;

    /// Repeats what may have been lost, and says when to do so again.
    fn repeat(&mut self) -> Option<Duration> {
        None
    }
}
