//! rfabric's `gni-sim` provider: a simulated Cray Aries network between the processes of one host.
//!
//! It has two layers. [`ugni`] is the device, with the real sizes, limits and return codes.
//! [`GniSim`] is an ordinary provider over it, built on the engine and the process's registration
//! cache. `docs/gni-sim.md` has the settings, and where it departs from the hardware.

mod address;
mod config;
mod described;
mod domain;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod memory;
mod network;
mod provider;
mod transport;
mod tuning;
pub mod ugni;

pub use config::{CachePolicy, Config};
pub use domain::{DomainOps, Statistics};
pub use provider::GniSim;
pub use tuning::{Knob, Tuning};

const NAME: &str = "gni-sim";

/// Says what no call can return, such as a stranger's visit, without flooding.
fn announce(at: ugni::Name, message: impl std::fmt::Display) {
    static LINES: fabric_core::log::Throttle = fabric_core::log::Throttle::new();
    LINES.announce(format_args!("{NAME}, at CDM id {} on node {}, {message}", at.cdm_id, at.node));
}
