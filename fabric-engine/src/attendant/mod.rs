//! The one background thread of a process, which acts for endpoints that nobody is calling.
//!
//! It starts when an [`Alarm`] is first set, so a process that never needs it never has it.

mod alarm;
mod exit;
mod thread;

pub use alarm::Alarm;
pub(crate) use exit::{Departing, drain_at_exit};

/// What an alarm wakes.
pub(crate) trait Attended: Send + Sync {
    /// Does what the alarm was set for. Returns `false`, to be called again soon, if the endpoint
    /// is in use: the attendant serves every endpoint and waits for none.
    fn attend(&self) -> bool;
}
