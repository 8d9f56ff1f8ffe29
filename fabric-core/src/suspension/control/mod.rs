//! Suspending, resuming and inspecting a process from outside.
//!
//! With `FI_RFABRIC_CONTROL`, a thread listens on an abstract Unix socket. A caller of the same
//! user writes one line, and reads JSON until the thread hangs up.

mod client;
mod server;

use std::os::fd::{AsRawFd, BorrowedFd};

pub use client::Controlled;
pub(crate) use server::start_if_asked;

use crate::settings::{Kind, Setting};
use crate::{Fault, Result};

pub(super) static ENABLED: Setting = Setting::new(
    "FI_RFABRIC_CONTROL",
    Kind::Boolean,
    "Let the same user run rfabric suspend, resume and status on this process (default: no).",
);

/// A random number follows, because process ids repeat across namespaces and can be foreseen.
const NAME_PREFIX: &str = "rfabric-control/";

/// The process and the user at the other end. The process is 0 if it is outside this PID namespace.
fn credentials(socket: BorrowedFd<'_>) -> Result<(u32, u32)> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (mut len, room) = (size_of_val(&peer) as libc::socklen_t, (&raw mut peer).cast());
    // SAFETY: `room` has `len` bytes.
    if unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, room, &mut len) } != 0 {
        return Err(Fault::system("cannot tell who is at the other end", std::io::Error::last_os_error()).into());
    }
    Ok((peer.pid as u32, peer.uid))
}
