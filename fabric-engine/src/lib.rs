//! The one protocol under rfabric's providers: peers and their sessions, matching, eager and rendezvous
//! messages, credits, RMA and atomics, with the queues, counters and tables that go with them.
//!
//! A provider implements [`Network`] and [`Carrier`], describes itself starting from [`offer`],
//! and gets every object from [`fabric`].

mod address_table;
mod atomic;
pub mod carrier;
mod datagram;
mod encrypted;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod host;
mod key;
mod matching;
mod memory;
mod network;
mod objects;
mod offer;
mod peer;
mod progress;
mod protocol;
mod wire;

pub use carrier::Carrier;
pub use datagram::DatagramSocket;
pub use encrypted::Encrypted;
#[cfg(feature = "test-hooks")]
pub use host::{Simulation, simulate};
pub use network::Network;
#[cfg(feature = "test-hooks")]
pub use objects::endpoint_at;
pub use objects::fabric;
pub use offer::{RX_SIZE_HELP, TX_SIZE_HELP, deepen_queues, offer, relax_order, with_every_kind};
pub use progress::{Timer, Watcher};
#[cfg(feature = "test-hooks")]
pub use protocol::Thresholds;
pub use protocol::{Rail, Routes};
