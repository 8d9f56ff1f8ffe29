//! rfabric's `shm` provider: processes of one user on one host, over shared memory.
//!
//! Each direction between two endpoints is a *lane* of memory that the sender makes and hands over
//! through a Unix socket. After that the socket only wakes a sleeper and tells of a peer's end.
//! `docs/shm.md` has the whole picture.

mod copier;
mod cpu;
mod direct;
mod doorbell;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod greeting;
mod inbound;
mod lane;
mod name;
mod outbound;
mod provider;
mod record;
mod ring;
mod socket;
mod switchboard;
mod sync;
mod transport;

#[doc(hidden)]
pub use greeting::Canonical;
pub use provider::{Shm, ShmNetwork};
#[doc(hidden)]
pub use transport::ShmTransport;

const NAME: &str = "shm";
