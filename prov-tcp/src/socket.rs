//! System calls on sockets. None blocks, raises a signal or is a cancellation point.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use fabric_core::IoVec;
use fabric_core::sync::Unshared;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// What a peer's host takes on a connection that nobody reads: all that a sender may report as sent.
const RECEIVE_ROOM: libc::c_int = 4 << 20;

/// Options that not every libc names. The second came with Linux 6.15.
const SO_MEMINFO: Name = (libc::SOL_SOCKET, 55);
const TCP_RTO_MAX_MS: Name = (libc::IPPROTO_TCP, 44);

/// An option's level and number.
type Name = (libc::c_int, libc::c_int);

fn open(address: SocketAddr, kind: SocketType) -> Result<OwnedFd> {
    net::socket_with(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }, kind, FLAGS, None)
}

fn open_stream(address: SocketAddr) -> Result<OwnedFd> {
    let socket = open(address, SocketType::STREAM)?;
    // What lingers of a closed connection must not keep a restarted endpoint from its port.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    tune(&socket).map(|()| socket)
}

/// Accepted sockets inherit these options from their listener.
pub(crate) fn tune(socket: &OwnedFd) -> Result<()> {
    sockopt::set_tcp_nodelay(socket, true)?;
    // The send buffer alone must decide how much a write takes, whatever the system's default.
    let _ = set_option(socket, (libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT), libc::c_int::MAX);
    // `SO_RCVBUF` is capped far lower, and would turn tuning off. This raises only the limit, up to
    // that of `tcp_rmem`, and the limit stays.
    for mark in [RECEIVE_ROOM, 1] {
        set_option(socket, (libc::SOL_SOCKET, libc::SO_RCVLOWAT), mark)?;
    }
    Ok(())
}

/// Has the kernel end a quiet connection whose other host has been silent for `timeout`, of at least 2 s.
pub(crate) fn keep_alive(socket: &OwnedFd, timeout: Duration) -> Result<()> {
    // A path that has healed is then tried soon, and the kernel's 15 tries still outlast the timeout.
    let _ = set_option(socket, TCP_RTO_MAX_MS, (timeout.as_millis() / 10).clamp(1000, 120_000) as libc::c_int);
    let seconds = timeout.as_secs();
    let interval = (seconds / 16).max(1);
    let probes = (seconds - seconds.div_ceil(4)) / interval;
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(seconds - probes * interval))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(interval))?;
    sockopt::set_tcp_keepcnt(socket, probes as u32)
}

pub(crate) fn listen(address: SocketAddr) -> Result<OwnedFd> {
    listen_with(open_stream(address)?, address)
}

/// Holds a port on all addresses, and takes no calls.
pub(crate) fn hold_port(port: u16) -> Result<OwnedFd> {
    let address = (std::net::Ipv4Addr::UNSPECIFIED, port).into();
    let socket = open_stream(address)?;
    set_deaf(&socket, true).and_then(|()| listen_with(socket, address))
}

fn listen_with(socket: OwnedFd, address: SocketAddr) -> Result<OwnedFd> {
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

pub(crate) fn accept(listener: &OwnedFd, name: SocketAddr) -> Result<(Unshared, SocketAddr)> {
    let (socket, from) = retry_on_intr(|| net::acceptfrom_with(listener, FLAGS))?;
    let (socket, from) = (Unshared::new(socket), from.ok_or(Errno::CONNABORTED)?.try_into()?);
    unpace_within_host(&socket, name, from);
    Ok((socket, from))
}

/// Within a host nothing is congested, and an algorithm that paces, such as BBR, only slows things
/// down. Reno does not pace, and every kernel has it.
fn unpace_within_host(socket: &OwnedFd, ours: SocketAddr, theirs: SocketAddr) {
    if theirs.ip().is_loopback() || theirs.ip() == ours.ip() {
        let _ = sockopt::set_tcp_congestion(socket, "reno");
    }
}

/// A socket that will connect from `address`.
pub(crate) fn bind_source(address: SocketAddr) -> Result<Unshared> {
    let socket = Unshared::new(open_stream(address)?);
    net::bind(&socket, &address).map(|()| socket)
}

/// A socket that will connect to `to`, from any port, and from the host address of `from` if it has that.
pub(crate) fn open_toward(to: SocketAddr, from: Option<SocketAddr>) -> Result<Unshared> {
    let socket = Unshared::new(open_stream(to)?);
    if let Some(mut from) = from.filter(|from| from.is_ipv4() == to.is_ipv4()) {
        from.set_port(0);
        // A port that `bind` chooses serves one connection, and one that `connect` chooses serves many.
        let deferred = set_option(&socket, (libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT), 1);
        let _ = deferred.and_then(|()| net::bind(&socket, &from));
    }
    Ok(socket)
}

/// Starts to connect. A write, even of nothing, tells how it went.
pub(crate) fn connect(socket: Unshared, from: SocketAddr, to: SocketAddr, timeout: Duration) -> Result<Unshared> {
    keep_alive(&socket, timeout)?;
    unpace_within_host(&socket, from, to);
    match net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket),
        Err(errno) => Err(errno),
    }
}

/// Has the kernel drop the packets for `socket` in silence, or take them again. It asks for a hop limit that
/// hosts do not send with, because a socket filter would need privilege.
pub(crate) fn set_deaf(socket: &OwnedFd, is_deaf: bool) -> Result<()> {
    let name = match sockopt::socket_domain(socket)? {
        AddressFamily::INET => (libc::IPPROTO_IP, libc::IP_MINTTL),
        _ => (libc::IPPROTO_IPV6, libc::IPV6_MINHOPCOUNT),
    };
    set_option(socket, name, if is_deaf { 255 } else { 0 })
}

fn set_option(socket: &OwnedFd, (level, option): Name, value: libc::c_int) -> Result<()> {
    let len = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the kernel reads `len` bytes, and each option that is set here takes an integer.
    outcome(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const value).cast(), len) }.into())
        .map(drop)
}

/// The first words of an option.
fn get_option<const WORDS: usize>(socket: &OwnedFd, (level, option): Name) -> Result<[u32; WORDS]> {
    let mut words = [0; WORDS];
    let mut len = size_of_val(&words) as libc::socklen_t;
    // SAFETY: the kernel writes no more than `len` bytes.
    let returned =
        unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, words.as_mut_ptr().cast(), &raw mut len) };
    outcome(returned.into()).map(|_| words)
}

/// Whether it has input, has been hung up on, or has failed.
pub(crate) fn events(socket: &OwnedFd) -> PollFlags {
    let mut entry = [PollFd::new(socket, PollFlags::IN | PollFlags::RDHUP)];
    let _ = retry_on_intr(|| rustix::event::poll(&mut entry, Some(&Timespec::default())));
    entry[0].revents()
}

pub(crate) fn local_address(socket: &OwnedFd) -> Result<SocketAddr> {
    net::getsockname(socket)?.try_into()
}

#[inline]
pub(crate) fn read(socket: &OwnedFd, buffer: &mut [u8]) -> Result<usize> {
    retry_on_intr(|| net::recv(socket, &mut *buffer, RecvFlags::empty())).map(|(len, _)| len)
}

/// Peeks at the next byte, if that has come. The end of the stream is an error.
pub(crate) fn first_byte(socket: &OwnedFd) -> Result<Option<u8>> {
    let mut byte = [0];
    match retry_on_intr(|| net::recv(socket, &mut byte, RecvFlags::PEEK)) {
        Ok((0, _)) => Err(Errno::CONNRESET),
        Ok(_) => Ok(Some(byte[0])),
        Err(Errno::AGAIN) => Ok(None),
        Err(errno) => Err(errno),
    }
}

pub(crate) fn peek<'a>(socket: &OwnedFd, buffer: &'a mut [u8]) -> &'a [u8] {
    let len = net::recv(socket, &mut *buffer, RecvFlags::PEEK).map_or(0, |(len, _)| len);
    &buffer[..len]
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

/// The send buffer's size and how much of it is taken, both with the kernel's overhead.
pub(crate) fn send_buffer(socket: &OwnedFd) -> Result<(usize, usize)> {
    let [_, _, _, size, _, taken] = get_option(socket, SO_MEMINFO)?;
    Ok((size as usize, taken as usize))
}

/// How long ago the other host was last heard, and whether it has left a retransmission or probes unanswered.
pub(crate) fn silence(socket: &OwnedFd) -> (Duration, bool) {
    // The start of `struct tcp_info`, which not every libc has.
    let info: [u32; 15] = get_option(socket, (libc::IPPROTO_TCP, libc::TCP_INFO)).unwrap_or_default();
    let [first, .., last_data_recv, last_ack_recv] = info;
    let [_, _, retransmits, probes] = first.to_ne_bytes();
    // The answer to one probe may be on its way.
    (Duration::from_millis(last_data_recv.min(last_ack_recv).into()), retransmits > 0 || probes > 1)
}

fn outcome(returned: libc::c_long) -> Result<usize> {
    usize::try_from(returned).map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}
