//! Suspending, resuming and inspecting a process from outside.
//!
//! With `FI_RFABRIC_CONTROL`, a thread listens on an abstract Unix socket. A caller of the same
//! user writes one line, and reads JSON until the thread hangs up.

mod client;
mod server;

pub use client::Controlled;
#[doc(hidden)]
pub use server::start_if_asked;

use crate::settings::{Kind, Setting};

pub(super) static ENABLED: Setting = Setting::new(
    "FI_RFABRIC_CONTROL",
    Kind::Boolean,
    "Let the same user run rfabric suspend, resume and status on this process (default: no).",
);

/// A random number follows, because process ids repeat across namespaces and can be foreseen.
const NAME_PREFIX: &str = "rfabric-control/";
