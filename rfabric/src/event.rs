//! How operations end.

use std::fmt;

use fabric_core::{Address, Error};

use crate::{Buffer, Element, Operation, Peer};

/// An operation that has succeeded.
#[derive(Debug)]
#[non_exhaustive]
pub struct Done {
    /// Its buffer. After a receive, exactly the message. After a transfer of a [`View`](crate::View), empty.
    pub buffer: Buffer,
    /// What it was [posted](crate::Request::post) with.
    pub id: u64,
    /// The length of a message that was received or peeked at.
    pub len: usize,
    /// The tag of such a message.
    pub tag: u64,
    /// The word that its sender attached with [`data`](crate::Request::data).
    pub data: Option<u64>,
    /// Its sender, if that is a known peer and the hints asked for [`senders`](crate::Hints::senders).
    pub sender: Option<Peer>,
    /// Its sender's address, if that is no known peer and the hints asked for
    /// [`strangers`](crate::Hints::strangers).
    pub stranger: Option<Box<Address>>,
    /// Where an answer goes: the sender, a connection's peer, or with [`strangers`](crate::Hints::strangers) the
    /// caller that has sent it. A caller need not be added or removed, and means nobody once it has gone.
    pub reply_to: Option<Peer>,
}

/// What is known of the message of a receive that has failed. The fields are as in [`Done`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Envelope {
    /// Its whole length.
    pub len: usize,
    /// Its tag.
    pub tag: u64,
    /// The word that its sender attached.
    pub data: Option<u64>,
    /// Its sender, if that is a known peer.
    pub sender: Option<Peer>,
    /// Its sender's address, if that is no known peer.
    pub stranger: Option<Box<Address>>,
    /// Where an answer goes, such as "too large".
    pub reply_to: Option<Peer>,
}

impl Done {
    /// The buffer as elements: what the target held before a fetching atomic operation.
    pub fn values<T: Element>(&self) -> impl Iterator<Item = T> {
        self.buffer.chunks_exact(size_of::<T>()).filter_map(|bytes| T::read_from_bytes(bytes).ok())
    }

    /// The first of the [`values`](Self::values).
    ///
    /// # Panics
    ///
    /// If the buffer is shorter than one element.
    pub fn value<T: Element>(&self) -> T {
        self.values().next().expect("the buffer holds an element")
    }
}

/// An operation that was refused or has failed. `?` turns it into its [`Error`].
#[non_exhaustive]
pub struct Failed {
    /// What went wrong.
    pub error: Error,
    /// Its buffer, unless it had none or is still in flight. After a truncated receive, the part of
    /// the message that fitted.
    pub buffer: Option<Buffer>,
    /// What it was [posted](crate::Request::post) with.
    pub id: u64,
    /// After a timeout, the operation if it was too far along to cancel. A receive has then matched
    /// its message: wait again, or drop this and the next receive gets it.
    pub unfinished: Option<Box<Operation>>,
    /// Who sent what, if a receive has failed on a message.
    pub message: Option<Box<Envelope>>,
}

impl Failed {
    #[inline]
    pub(crate) fn new(error: Error, buffer: Option<Buffer>, id: u64) -> Self {
        Self { error, buffer, id, unfinished: None, message: None }
    }
}

impl From<Failed> for Error {
    fn from(failed: Failed) -> Self {
        failed.error
    }
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl fmt::Debug for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failed {}

/// What [`Endpoint::poll`](crate::Endpoint::poll) reports.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A posted operation has succeeded.
    Done(Done),
    /// A posted operation or an inject has failed.
    Failed(Failed),
    /// A peer has written to a [`Region`](crate::Region), and attached a word.
    #[non_exhaustive]
    Written {
        /// The word.
        data: u64,
        /// The peer, as for [`Done::sender`].
        sender: Option<Peer>,
    },
}
