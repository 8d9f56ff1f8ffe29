//! rfabric's `verbs` provider, for InfiniBand and RoCE, and a checker of queue-pair transitions.
//!
//! [`Verbs`] is the provider. [`check`] explains why a queue pair will not connect, and serves any
//! verbs program. libibverbs is loaded on first use. `docs/verbs.md` is the manual.

mod carrier;
pub mod check;
mod class;
mod config;
mod connect;
mod datagram;
mod device;
mod discovery;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod name;
mod network;
mod obstacle;
mod open_port;
mod port;
mod provider;
mod proxy;
mod rails;
mod region;
pub mod sys;

#[doc(hidden)]
pub use carrier::VerbsCarrier;
pub use config::Config;
#[doc(hidden)]
pub use device::lock_limit;
#[doc(hidden)]
pub use discovery::LEAST_LOCK_LIMIT;
#[doc(hidden)]
pub use network::VerbsNetwork;
pub use port::{Gid, GidKind, Limits, LinkLayer, Mtu, Port};
pub use provider::Verbs;

const NAME: &str = "verbs";

/// Says what no call can return, such as a stranger's visit, without flooding.
fn announce(message: impl std::fmt::Display) {
    static LINES: fabric_core::log::Throttle = fabric_core::log::Throttle::new();
    LINES.announce(format_args!("verbs {message}"));
}

/// No holder of these locks leaves their contents half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
