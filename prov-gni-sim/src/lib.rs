//! rfabric's `gni-sim` provider: a simulated Cray Aries network between the processes of one host.
//!
//! It has two layers. [`ugni`] is the device, with the real sizes, limits and return codes.
//! [`GniSim`] is an ordinary provider over it, built on the engine and the process's registration
//! cache. `docs/gni-sim.md` has the settings, and where it departs from the hardware.

mod address;
mod carrier;
mod config;
mod described;
mod domain;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod memory;
mod network;
mod provider;
mod tuning;
pub mod ugni;

pub use config::{CachePolicy, Config};
pub use domain::{DomainOps, Statistics};
pub use provider::GniSim;
pub use tuning::{Knob, Tuning};

const NAME: &str = "gni-sim";
