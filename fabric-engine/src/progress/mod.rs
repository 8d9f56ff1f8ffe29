//! The progress thread: one for the process, which acts for endpoints that nobody is calling.

mod exit;
mod thread;
mod timer;
mod watcher;

pub(crate) use exit::{Departing, drain_at_exit};
pub use timer::Timer;
pub use watcher::Watcher;

/// What a timer wakes.
pub(crate) trait BackgroundProgress: Send + Sync {
    /// Does what the timer was set for. Returns `false`, to be called again soon, if the endpoint
    /// is in use: the thread serves every endpoint and waits for none. Only the watcher's work can wait for a tick.
    fn progress_in_background(&self, is_watcher: bool) -> bool;
}
