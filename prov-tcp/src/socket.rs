//! System calls on sockets. None blocks, raises a signal or is a cancellation point.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use fabric_core::IoVec;
use fabric_core::sync::Unshared;
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// What a peer's host takes on a connection that nobody reads: all that a sender may report as sent.
const RECEIVE_ROOM: libc::c_int = 4 << 20;

fn open(address: SocketAddr, kind: SocketType) -> Result<OwnedFd> {
    net::socket_with(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }, kind, FLAGS, None)
}

/// Accepted sockets inherit these options from their listener.
fn open_stream(address: SocketAddr) -> Result<OwnedFd> {
    let socket = open(address, SocketType::STREAM)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    // What lingers of a closed connection must not keep a restarted endpoint from its port.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    // `SO_RCVBUF` is capped far lower, and would turn tuning off. This raises only the limit, up to
    // that of `tcp_rmem`, and the limit stays.
    for mark in [RECEIVE_ROOM, 1] {
        // SAFETY: the option takes an integer.
        unsafe { set_option(&socket, (libc::SOL_SOCKET, libc::SO_RCVLOWAT), &mark) }?;
    }
    Ok(socket)
}

/// Has the kernel end a quiet connection whose other host has been silent for `timeout`, of at least 2 s.
pub(crate) fn keep_alive(socket: &OwnedFd, timeout: Duration) -> Result<()> {
    let seconds = timeout.as_secs();
    let interval = (seconds / 16).max(1);
    let probes = (seconds - seconds.div_ceil(4)) / interval;
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(seconds - probes * interval))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(interval))?;
    sockopt::set_tcp_keepcnt(socket, probes as u32)
}

pub(crate) fn listen(address: SocketAddr) -> Result<OwnedFd> {
    let socket = open_stream(address)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    net::bind(&socket, &address)?;
    // The kernel lowers this to net.core.somaxconn.
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

pub(crate) fn bind_datagram(address: SocketAddr) -> Result<OwnedFd> {
    let socket = open(address, SocketType::DGRAM)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    // The kernel lowers this to net.core.rmem_max.
    sockopt::set_socket_recv_buffer_size(&socket, 4 << 20)?;
    net::bind(&socket, &address).map(|()| socket)
}

pub(crate) fn accept(listener: &OwnedFd, name: SocketAddr) -> Result<(Unshared, Option<SocketAddr>)> {
    let (socket, from) = retry_on_intr(|| net::acceptfrom_with(listener, FLAGS))?;
    let (socket, from) = (Unshared::new(socket), from.and_then(|from| from.try_into().ok()));
    from.inspect(|&from| unpace_within_host(&socket, name, from));
    Ok((socket, from))
}

/// Within a host nothing is congested, and an algorithm that paces, such as BBR, only slows things
/// down. Reno does not pace, and every kernel has it.
fn unpace_within_host(socket: &OwnedFd, ours: SocketAddr, theirs: SocketAddr) {
    if theirs.ip().is_loopback() || theirs.ip() == ours.ip() {
        let _ = sockopt::set_tcp_congestion(socket, "reno");
    }
}

/// Starts to connect. The first write tells how it went.
pub(crate) fn dial(mut from: SocketAddr, to: SocketAddr, timeout: Duration) -> Result<Unshared> {
    let socket = Unshared::new(open_stream(to)?);
    keep_alive(&socket, timeout)?;
    unpace_within_host(&socket, from, to);
    if from.is_ipv4() == to.is_ipv4() && !from.ip().is_loopback() && !to.ip().is_loopback() {
        // Rules that route by source then choose the endpoint's interface. Without them nothing is lost.
        from.set_port(0);
        let _ = defer_choice_of_port(&socket).and_then(|()| net::bind(&socket, &from));
    }
    match net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket),
        Err(errno) => Err(errno),
    }
}

/// A port that `bind` chooses serves one connection, and one that `connect` chooses serves many.
fn defer_choice_of_port(socket: &OwnedFd) -> Result<()> {
    // SAFETY: the option takes an integer.
    unsafe { set_option::<libc::c_int>(socket, (libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT), &1) }
}

/// Has the kernel drop every packet for `socket`, unacknowledged, as if the network had lost it.
pub(crate) fn deafen(socket: &OwnedFd) -> Result<()> {
    let mut drop_all = libc::sock_filter { code: (libc::BPF_RET | libc::BPF_K) as u16, jt: 0, jf: 0, k: 0 };
    // SAFETY: the program has one instruction, which outlives the call.
    unsafe {
        set_option(
            socket,
            (libc::SOL_SOCKET, libc::SO_ATTACH_FILTER),
            &libc::sock_fprog { len: 1, filter: &raw mut drop_all },
        )
    }
}

/// Undoes [`deafen`].
pub(crate) fn undeafen(socket: &OwnedFd) -> Result<()> {
    // SAFETY: the value is an integer, which is ignored.
    match unsafe { set_option(socket, (libc::SOL_SOCKET, libc::SO_DETACH_FILTER), &0) } {
        Err(Errno::NOENT) => Ok(()),
        outcome => outcome,
    }
}

/// # Safety
///
/// `value` is of the option's type, and what it points to can be read.
unsafe fn set_option<T>(socket: &OwnedFd, (level, option): (libc::c_int, libc::c_int), value: &T) -> Result<()> {
    let (value, len) = (std::ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the caller vouches for the value.
    outcome(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, value, len) }.into()).map(drop)
}

pub(crate) fn local_address(socket: &OwnedFd) -> Result<SocketAddr> {
    net::getsockname(socket)?.try_into()
}

#[inline]
pub(crate) fn read(socket: &OwnedFd, buffer: &mut [u8]) -> Result<usize> {
    retry_on_intr(|| net::recv(socket, &mut *buffer, RecvFlags::empty())).map(|(len, _)| len)
}

/// # Safety
///
/// The segments can be written.
pub(crate) unsafe fn read_into(socket: &OwnedFd, segments: &[IoVec]) -> Result<usize> {
    // SAFETY: the caller vouches for what is written.
    unsafe { transfer(libc::SYS_recvmsg, socket, segments, 0) }
}

/// # Safety
///
/// The segments can be read.
#[inline]
pub(crate) unsafe fn write_from(socket: &OwnedFd, segments: &[IoVec]) -> Result<usize> {
    // SAFETY: the caller vouches for what is read.
    unsafe {
        match segments {
            [only] if only.len > 0 => write(socket, std::slice::from_raw_parts(only.base, only.len)),
            _ => transfer(libc::SYS_sendmsg, socket, segments, libc::MSG_NOSIGNAL),
        }
    }
}

#[inline]
pub(crate) fn write(socket: &OwnedFd, bytes: &[u8]) -> Result<usize> {
    retry_on_intr(|| net::send(socket, bytes, SendFlags::NOSIGNAL))
}

unsafe fn transfer(call: libc::c_long, socket: &OwnedFd, segments: &[IoVec], flags: libc::c_int) -> Result<usize> {
    // SAFETY: zeros are an empty message, `IoVec` is `iovec`, and the callers vouch for the memory.
    unsafe {
        let mut message: libc::msghdr = std::mem::zeroed();
        message.msg_iov = segments.as_ptr().cast_mut().cast();
        message.msg_iovlen = segments.len() as _;
        retry_on_intr(|| outcome(libc::syscall(call, socket.as_raw_fd(), &raw mut message, flags)))
    }
}

/// How many written bytes the peer's kernel has not yet acknowledged.
pub(crate) fn undelivered(socket: &OwnedFd) -> Result<usize> {
    let mut len: libc::c_int = 0;
    // SAFETY: SIOCOUTQ, which is TIOCOUTQ, writes one integer.
    outcome(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut len) }.into())?;
    outcome(len.into())
}

/// How many packets have come, acknowledgements and keepalives too; 0 if the kernel does not say.
pub(crate) fn packets_received(socket: &OwnedFd) -> u32 {
    // The start of `struct tcp_info`, whose last word here is `tcpi_segs_in`. Not every libc has it.
    let mut info = [0u32; 36];
    let mut len = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes no more than `len` bytes.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &raw mut len)
    };
    info[35]
}

fn outcome(returned: libc::c_long) -> Result<usize> {
    usize::try_from(returned).map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}
