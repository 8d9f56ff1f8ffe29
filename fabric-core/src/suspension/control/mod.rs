//! Suspending, resuming and inspecting a process from outside.
//!
//! With `FI_RFABRIC_CONTROL`, a thread listens on an abstract Unix socket. A caller of the same
//! user writes one line, and reads JSON until the thread hangs up. A checkpoint holds its own library, so
//! later commands must still be able to give it the orders `rejoin` and `resume`.

mod client;
mod server;

use std::os::unix::net::UnixStream;

use rustix::net::SendFlags;

pub use client::Controlled;
#[doc(hidden)]
pub use client::{Order, Pending, sockets};
#[doc(hidden)]
pub use server::start_if_asked;

use crate::settings::{Kind, Setting};

#[doc(hidden)]
pub static ENABLED: Setting = Setting::new(
    "FI_RFABRIC_CONTROL",
    Kind::Boolean,
    "Let the same user run rfabric suspend, resume and status on this process (default: no, but yes under rfabric run).",
);

/// A random number follows, because process ids repeat across namespaces and can be foreseen.
const NAME_PREFIX: &str = "rfabric-control/";

/// A peer that has gone raises no signal.
fn send_all(socket: &UnixStream, mut bytes: &[u8]) -> std::io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[rustix::io::retry_on_intr(|| rustix::net::send(socket, bytes, SendFlags::NOSIGNAL))?..];
    }
    Ok(())
}
