//! What the next poll has to act on.

use std::os::fd::OwnedFd;

use fabric_engine::carrier::{ConnectionId, End, Token};

use crate::lane::Lane;
use crate::outbound::Mark;
use crate::socket::Note;

pub(crate) enum Event {
    /// Someone has called.
    Accepted,
    /// The endpoint that was dialled exists, though its backlog may be full.
    Opened,
    /// The memory has come from the caller, or has been handed over. This side writes to that lane.
    Greeted(Lane),
    /// The peer has sent a wake-up.
    Woken,
    /// The peer has sent this, and perhaps a file.
    Noted(Box<Note>, Option<OwnedFd>),
    /// A loan is wholly in its lane, where it ends at the mark.
    Released(Token, Mark),
    /// The socket has been closed, and only the lane's remains are still to be read.
    Ended(Box<End>),
}

/// Oldest first.
pub(crate) type Events = std::collections::VecDeque<(ConnectionId, Event)>;
