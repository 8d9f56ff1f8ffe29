//! Synchronization for the data path.

mod bell;
mod biased;
#[doc(hidden)]
pub mod rank;
mod spin;
mod thread;
pub(crate) mod unshared;

pub use bell::{Bell, Deadline, wait_readable};
pub use biased::{BiasedGuard, BiasedLock};
#[doc(hidden)]
pub use spin::spin_for;
pub(crate) use thread::without_broken_pipe_signal;
#[doc(hidden)]
pub use thread::{detach_quietly, spawn_quietly};
#[doc(hidden)]
pub use unshared::Unshared;
