//! For how long a peer that cannot be reached counts as slow, and not as dead.

use std::fmt::Display;
use std::time::{Duration, Instant};

use fabric_core::{ErrorKind, Fault};

/// How long a process that has resumed waits for a peer whose address nobody has.
const GRACE: Duration = Duration::from_secs(30);

/// A peer that is, or may be, suspended.
#[derive(Clone, Copy, Debug)]
pub struct Absence {
    since: Instant,
    limit: Duration,
    is_announced: bool,
}

impl Absence {
    /// The peer has said that it is suspended.
    pub fn announced(limit: Duration) -> Self {
        Self { since: Instant::now(), limit, is_announced: true }
    }

    /// This side has resumed, and the peer may have been suspended meanwhile with no way to say so.
    /// `before` is what was known of it, whose time starts again.
    pub fn after_resuming(before: Option<Self>, limit: Duration) -> Self {
        Self { is_announced: before.is_some_and(|before| before.is_announced), ..Self::announced(limit) }
    }

    /// Whether the peer has said so.
    pub fn is_announced(&self) -> bool {
        self.is_announced
    }

    /// When the waiting ends.
    pub fn end(&self) -> Instant {
        self.since + self.limit
    }

    /// Whether to call again, after a call that failed in this way.
    pub fn excuses(&self, failure: ErrorKind) -> bool {
        let is_plausible = self.is_announced || failure == ErrorKind::TimedOut;
        self.since.elapsed() < if is_plausible { self.limit } else { self.limit.min(GRACE) }
    }

    /// Why the peer at `address` is given up, if it has been waited for as long as may be.
    pub fn expiry(&self, address: impl Display) -> Option<Fault> {
        (self.is_announced && Instant::now() >= self.end()).then(|| {
            let reason = format!("the peer at {address} has been suspended for more than {} s", self.limit.as_secs());
            Fault::new(ErrorKind::TimedOut, reason).remedy("resume it sooner, or raise FI_RFABRIC_SUSPEND_LIMIT")
        })
    }
}
