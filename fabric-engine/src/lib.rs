//! The one protocol under rfabric's providers: matching, eager and rendezvous messages, credits,
//! RMA and atomics, with the queues, counters and tables that go with them.
//!
//! A provider implements [`Network`] and [`Transport`], describes itself starting from [`offer`],
//! and gets every object from [`fabric`].

mod atomic;
mod attendant;
pub mod checkpoint;
mod datagram;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod key;
mod matching;
mod memory;
pub mod native;
mod objects;
mod offer;
mod protocol;
pub mod transport;
mod wire;

pub use attendant::Alarm;
pub use datagram::DatagramSocket;
pub use key::{Key, SEAL_LEN};
pub use objects::fabric;
pub use offer::{RX_SIZE_HELP, TX_SIZE_HELP, deepen_queues, offer, with_every_kind};
#[cfg(feature = "test-hooks")]
pub use protocol::Thresholds;
pub use transport::{Network, Transport};

/// How long closing an endpoint, or exiting, waits for peers to take what was sent.
pub const LINGER: std::time::Duration = std::time::Duration::from_secs(2);
