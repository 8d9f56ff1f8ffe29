//! How two endpoints exchange what their queue pairs need: through rdma_cm, or by datagrams.

mod cm;
mod cm_switchboard;
mod hello;
mod numbered;

use std::os::fd::BorrowedFd;
use std::time::Duration;

pub(crate) use cm::Cm;
pub(crate) use cm_switchboard::CmSwitchboard;
use fabric_core::{Address, ErrorKind, Fault, Result};
pub(crate) use hello::{Hello, Membership, Objection, Occasion};
pub(crate) use numbered::NumberedSwitchboard;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) use {cm::read_event, cm_switchboard::rejection, numbered::Envelope};

use crate::sys::ibv_ah_attr;
use crate::{Mtu, Port};

/// The way to a peer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Path {
    pub ah_attr: ibv_ah_attr,
    pub mtu: Mtu,
    pub pkey_index: u16,
}

/// One attempt to connect, and then the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Call(pub u64);

pub(crate) enum Event {
    Called(Address, Hello, Path),
    Answered(Hello, Path),
    /// The caller has had the acceptance.
    Confirmed,
    /// The peer is calling too, and its call is the one that counts.
    Crossed,
    /// The peer still remembers an earlier connection of a queue pair with this number.
    Stale,
    /// The peer has another key, or only one of the two has any.
    WrongKey,
    /// The fault's reason is the rest of a sentence that starts with the peer.
    Ended(Fault),
}

pub(crate) enum Refusal {
    Crossed,
    WrongKey,
    Because(String),
}

impl Refusal {
    /// What an rdma_cm rejection holds.
    const MAX_LEN: usize = 148;

    pub fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Crossed => b"X".to_vec(),
            Self::WrongKey => b"K".to_vec(),
            Self::Because(reason) => b"R".iter().copied().chain(reason.bytes()).take(Self::MAX_LEN).collect(),
        }
    }

    fn event(bytes: &[u8]) -> Event {
        let refused = Fault::new(ErrorKind::ConnectionRefused, "has refused the connection");
        match bytes.split_first() {
            Some((b'X', _)) => Event::Crossed,
            Some((b'K', _)) => Event::WrongKey,
            Some((b'R', text)) => {
                let text = &text[..text.len().min(Self::MAX_LEN - 1)];
                let is_cut = text.get(Self::MAX_LEN - 2).is_some_and(|&last| last != 0);
                let rest = if is_cut { "... (the peer has printed the rest)" } else { "" };
                Event::Ended(refused.cause(format!("{}{rest}", String::from_utf8_lossy(text).trim_end_matches('\0'))))
            }
            _ => Event::Ended(refused),
        }
    }
}

fn closed() -> Event {
    Event::Ended(Fault::new(ErrorKind::ConnectionReset, "has closed or died"))
}

/// Makes and takes an endpoint's calls. A call that has been refused or hung up has no more events.
pub(crate) trait Switchboard: Send {
    fn address(&self) -> Address;

    /// Readable once [`next`](Self::next) has something again.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// How long a call may go unanswered.
    fn patience(&self) -> Duration;

    fn dial(&mut self, to: &Address, hello: Hello) -> Result<Call>;

    fn accept(&mut self, call: Call, hello: Hello) -> Result<()>;

    fn confirm(&mut self, call: Call) -> Result<()>;

    fn refuse(&mut self, call: Call, refusal: Refusal);

    fn hang_up(&mut self, call: Call);

    fn next(&mut self, port: &Port) -> Option<(Call, Event)>;

    /// Repeats what may have been lost, and says when to do so again.
    fn repeat(&mut self) -> Option<Duration> {
        None
    }

    /// Lets the last hang-ups leave.
    fn linger(&mut self) {}
}
