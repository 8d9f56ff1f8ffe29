//! rfabric's `shm` provider: processes of one user on one host, over shared memory.
//!
//! The endpoint that dials makes the connection's memory, a *lane* for each direction, and hands it over
//! through a Unix socket. After that the socket only wakes a sleeper and tells of the connection's end.
//! `docs/shm.md` has the whole picture.

mod carrier;
mod chooser;
mod copier;
mod cpu;
mod direct;
mod doorbell;
mod event;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod greeting;
mod inbound;
mod lane;
mod manager;
mod maps;
mod name;
mod offer;
mod outbound;
mod provider;
mod record;
mod ring;
mod socket;
mod sync;
mod window;

#[doc(hidden)]
pub use carrier::ShmCarrier;
pub use provider::{Shm, ShmNetwork};

const NAME: &str = "shm";
