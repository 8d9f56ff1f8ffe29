//! The few questions to the kernel that have no safe form.

use std::io;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

/// The MTU of a network interface. sysfs may show another namespace's.
pub fn mtu(interface: &str) -> Option<u32> {
    let socket = UdpSocket::bind("0.0.0.0:0").ok()?;
    // SAFETY: zeros are a valid request, and its name keeps its last one. The call writes only the request.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        let name = request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
        name.zip(interface.bytes()).for_each(|(slot, byte)| *slot = byte as libc::c_char);
        let status = libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as libc::Ioctl, &raw mut request);
        (status == 0).then_some(request.ifr_ifru.ifru_mtu as u32)
    }
}

/// How an attempt to read another process's memory has ended.
pub enum Peek {
    Allowed,
    Refused(io::Error),
    /// A sandbox ends a process for trying.
    Fatal,
}

/// Lets a child read this process, which takes the same right as one rank reading another.
pub fn peek_from_a_child() -> io::Result<Peek> {
    static WORD: u64 = 0;
    let parent = std::process::id() as libc::pid_t;
    let peek = move || {
        let mut copy = 0u64;
        let span = |word: *const u64| libc::iovec { iov_base: word.cast_mut().cast(), iov_len: size_of::<u64>() };
        // SAFETY: the call writes only `copy`, and the child has nothing to clean up.
        unsafe {
            let read = libc::process_vm_readv(parent, &span(&raw mut copy), 1, &span(&WORD), 1, 0);
            libc::_exit(if read < 0 { *libc::__errno_location() } else { 0 })
        }
    };
    let mut child = Command::new("/");
    // SAFETY: the closure only makes system calls, and never returns to start the program.
    let status = unsafe { child.pre_exec(peek) }.status()?;
    Ok(match (status.signal(), status.code()) {
        (Some(_), _) => Peek::Fatal,
        (_, Some(errno @ 1..)) => Peek::Refused(io::Error::from_raw_os_error(errno)),
        _ => Peek::Allowed,
    })
}

/// Whether this process was started with `signal` ignored.
pub fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: zeros are a valid action, and with no new one the call only writes the old.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
