//! A conformance suite for any provider: each case checks one rule of libfabric's manual.
//!
//! A provider that is written in Rust gets it under `cargo test`:
//!
//! ```no_run
//! # use rfabric::raw::provider::Provider;
//! # fn with(MyProvider: impl Provider) {
//! // #[test]
//! rfabric_conformance::Suite::of(MyProvider).check();
//! # }
//! ```
//!
//! Each case runs in processes of its own, so that a hang or a crash fails that case alone. The
//! suite gets them by starting the calling program again, which must arrive at the same call.

mod case;
mod cases;
mod partner;
mod process;
mod report;
mod rig;
mod suite;
mod worker;

pub use case::{Case, Group};
pub use partner::Role;
pub use report::{Outcome, Report, Verdict};
pub use suite::Suite;
