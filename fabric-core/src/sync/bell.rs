//! Waking a thread that sleeps on a descriptor.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::{Fault, Result};

/// A descriptor that is readable from a [`ring`](Self::ring) until a [`clear`](Self::clear).
#[derive(Debug)]
pub struct Bell(OwnedFd);

impl Bell {
    /// A silent bell.
    pub fn new() -> Result<Self> {
        let made = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self(
            made.map(crate::system::above_stdio).map_err(|error| Fault::system("cannot create an eventfd", error))?,
        ))
    }

    /// Makes the descriptor readable.
    pub fn ring(&self) {
        // It can fail only when its count is at the top, and then it is readable.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Undoes every ring so far.
    pub fn clear(&self) {
        // It can fail only when it is clear.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The end of a timeout, or never.
#[derive(Clone, Copy, Debug)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    /// The moment that is `timeout` from now.
    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    /// The time that is left; `None` is for ever.
    pub fn remaining(self) -> Option<Duration> {
        self.0.map(|end| end.saturating_duration_since(Instant::now()))
    }

    /// Whether no time is left.
    pub fn has_passed(self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }
}

/// Sleeps until `descriptor` is readable. Returns `false` at the deadline or on a signal.
pub fn wait_readable(descriptor: BorrowedFd<'_>, deadline: Deadline) -> bool {
    let timeout = deadline.remaining().and_then(|left| Timespec::try_from(left).ok());
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], timeout.as_ref()).is_ok_and(|ready| ready > 0)
}
