//! The provider objects that every transport gets.
//!
//! Locks are taken in this order: a domain's roster, a queue's or counter's gate, an endpoint's
//! gate, then an address table or a region table.

mod address_vector;
mod counter;
mod domain;
mod endpoint;
mod hub;
mod queue;
mod region;
mod watch;

pub(crate) use address_vector::AddressTable;
pub(crate) use counter::Counter;
pub use domain::fabric;
pub(crate) use region::{RegionEntry, RegionSource};
