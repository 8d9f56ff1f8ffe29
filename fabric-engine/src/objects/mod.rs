//! The provider objects that every carrier gets.
//!
//! Locks are taken in this order: a domain's roster, a counter's triggers or a shared context's
//! members, a queue's or counter's lock, a worker's lock, then a pool of receives, an event queue, an
//! address table or a region table.

mod address_vector;
mod counter;
mod device;
mod domain;
mod endpoint;
mod listener;
mod local_endpoint;
mod queue;
mod region;
mod roster;
mod scalable;
mod shared;
mod triggers;
mod watch;
mod worker;

pub use domain::fabric;
#[cfg(feature = "test-hooks")]
pub use worker::endpoint_at;
