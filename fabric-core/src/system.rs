//! Questions to the kernel that several providers have.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::process::{Pid, geteuid, test_kill_process};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::time::{ClockId, clock_gettime};

use crate::{ErrorKind, Fault, Result};

/// What the kernel calls every user who has no number in the caller's user namespace.
const UNMAPPED_USER: libc::uid_t = 65534;

/// A number that cannot be guessed.
pub fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|error| Fault::system("cannot get random bytes", error))?;
    Ok(u64::from_ne_bytes(bytes))
}

/// Not zero, and unlike any other process's, even where [`random`] fails.
pub fn nonce() -> u64 {
    // The keys alone would repeat in a forked child.
    let hashed = |_| RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()));
    random().unwrap_or_else(hashed).max(1)
}

/// A number that changes every few milliseconds, and takes no system call to read.
#[inline(always)]
pub fn tick() -> i64 {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    now.tv_nsec ^ now.tv_sec
}

/// Moves a new descriptor away from the standard streams. A program that has closed one may yet print to it, or
/// open it again.
pub fn above_stdio(descriptor: OwnedFd) -> OwnedFd {
    match descriptor.as_raw_fd() {
        ..=libc::STDERR_FILENO => {
            rustix::io::fcntl_dupfd_cloexec(&descriptor, libc::STDERR_FILENO + 1).unwrap_or(descriptor)
        }
        _ => descriptor,
    }
}

/// A new epoll set.
pub fn epoll() -> rustix::io::Result<OwnedFd> {
    rustix::event::epoll::create(rustix::event::epoll::CreateFlags::CLOEXEC).map(above_stdio)
}

/// The local address from which `destination` is reached. Nothing is sent.
pub fn route_to(destination: SocketAddr) -> Option<SocketAddr> {
    let any: IpAddr = if destination.is_ipv4() { [0u8; 4].into() } else { [0u8; 16].into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(destination).and_then(|()| socket.local_addr()).ok()
}

/// Who is at the other end of a Unix socket.
pub struct Credentials {
    /// `None` if it is outside this PID namespace.
    pub process: Option<libc::pid_t>,
    user: libc::uid_t,
}

impl Credentials {
    /// Those of `socket`'s peer.
    pub fn of(socket: BorrowedFd<'_>) -> Result<Self> {
        // rustix's type for this cannot hold a process id of 0.
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let (mut len, room) = (size_of_val(&peer) as libc::socklen_t, (&raw mut peer).cast());
        // SAFETY: `room` has `len` bytes.
        if unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, room, &mut len) } != 0 {
            let cause = std::io::Error::last_os_error();
            return Err(Fault::system("cannot tell which user the peer belongs to", cause).into());
        }
        Ok(Self { process: (peer.pid > 0).then_some(peer.pid), user: peer.uid })
    }

    /// The fault, under the name `field`, of a peer that is not known to be of this process's user.
    pub fn foreign_user(&self, field: &'static str) -> Option<Fault> {
        let refusal = |reason| Fault::value(ErrorKind::AccessDenied, field, self.user, reason);
        let own = geteuid().as_raw();
        if self.user != own {
            return Some(refusal("is not the process's own").accepted(own));
        }
        let maps_everyone = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
        let is_ambiguous =
            own == UNMAPPED_USER && !std::fs::read_to_string("/proc/self/uid_map").is_ok_and(maps_everyone);
        let may_signal = || self.process.and_then(Pid::from_raw).is_some_and(|it| test_kill_process(it).is_ok());
        (is_ambiguous && !may_signal())
            .then(|| refusal("also stands for every user that this user namespace does not map"))
    }
}
