//! What transports share in order to be suspended, and to wait for a peer that is.

mod absence;
mod lineage;
mod parking;

#[doc(hidden)]
pub use absence::Absence;
#[doc(hidden)]
pub use lineage::{Acquaintance, History, Lineage};
pub use parking::Parking;

#[cfg(feature = "test-hooks")]
pub use crate::objects::endpoint_at;
use crate::transport::PeerId;

/// How far a [suspension](crate::Transport::suspend) has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Departure {
    /// The transport holds nothing that a checkpointer cannot save.
    Done,
    /// It waits for this peer, or for its host.
    Awaits(PeerId),
    /// It needs another step.
    Unfinished,
}

impl Departure {
    /// The departure of two transports together.
    pub fn and(self, other: Self) -> Self {
        if self == Self::Done || matches!(other, Self::Awaits(_)) { other } else { self }
    }
}

/// What a transport says of itself in the status of its process.
#[derive(Debug, Default)]
pub struct Condition {
    /// What it holds that a checkpointer would refuse, such as "3 TCP connections".
    pub blockers: Vec<String>,
    /// The peers that have said that they are suspended.
    pub absent: Vec<PeerId>,
}

impl Condition {
    /// Notes `count` blockers of one kind, if there are any. `what` is in the singular.
    pub fn holds(&mut self, count: usize, what: &str) {
        self.blockers.extend((count > 0).then(|| format!("{count} {what}{}", if count == 1 { "" } else { "s" })));
    }
}
