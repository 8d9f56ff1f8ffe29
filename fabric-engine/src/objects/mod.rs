//! The provider objects that every carrier gets.
//!
//! `fabric_core::sync::rank` lists the order in which their locks are taken.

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
mod spinning;
mod triggers;
mod watch;
mod worker;

pub use domain::fabric;
#[cfg(feature = "test-hooks")]
pub use worker::endpoint_at;
