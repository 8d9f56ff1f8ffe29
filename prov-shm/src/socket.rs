//! The Unix sockets that introduce endpoints, wake them and outlive neither.
//!
//! Their names are abstract, so there is no file to leave behind. Each side of a connection sends
//! at most one *greeting*, with its address and its lane, and any number of one-byte wake-ups.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use fabric_core::sync::Unshared;
use fabric_core::{Address, AddressFormat, ErrorKind, Fault, Result};
use fabric_engine::checkpoint::Lineage;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::Pid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::lane::{Deed, Lane};

/// Starts a greeting. Its last byte is the version of everything that two processes share.
const MAGIC: [u8; 8] = *b"rfabshm\x01";

const NAME_PREFIX: &str = "rfabric/";

/// The longest address, as text, that fits into the name of a socket.
pub(crate) const MAX_ADDRESS_LEN: usize = 107 - NAME_PREFIX.len();

/// What the kernel calls a user who has no number in the caller's user namespace.
const OVERFLOW_USER: libc::uid_t = 65534;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The sender's address follows.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    magic: [u8; 8],
    lane: u32,
    address_format: u32,
    terms: Terms,
}

/// What a greeting says of its lane. Zeros stand for what is unknown or does not apply.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Terms {
    /// The sender's name for the records in the lane.
    pub stream: u64,
    /// After a suspension of either side: the opposite stream that the sender has been reading.
    pub expects: u64,
    pub lineage: Lineage,
}

fn name(address: &Address) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("{NAME_PREFIX}{address}").as_bytes())
}

fn socket(kind: SocketType) -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, kind, FLAGS, None)
}

/// Says that the endpoint at `address` is suspended, for as long as it is open. A datagram socket
/// has names of its own, and gets no connections that a checkpointer would refuse.
pub(crate) fn mark_suspended(address: &Address) -> Result<Unshared, Errno> {
    let socket = Unshared::new(socket(SocketType::DGRAM)?);
    net::bind(&socket, &name(address)?).map(|()| socket)
}

pub(crate) fn is_marked_suspended(address: &Address) -> bool {
    socket(SocketType::DGRAM).and_then(|socket| net::connect(&socket, &name(address)?)).is_ok()
}

pub(crate) fn listen(address: &Address) -> Result<Unshared, Errno> {
    let socket = Unshared::new(socket(SocketType::SEQPACKET)?);
    net::bind(&socket, &name(address)?)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

pub(crate) fn accept(listener: &Unshared) -> Result<OwnedFd, Errno> {
    net::accept_with(listener, FLAGS)
}

/// Succeeds whether or not the peer is polling, until its backlog is full.
pub(crate) fn connect(address: &Address) -> Result<OwnedFd, Errno> {
    let socket = socket(SocketType::SEQPACKET)?;
    net::connect(&socket, &name(address)?)?;
    Ok(socket)
}

/// The process at the other end, or `None` if it is outside this PID namespace. Refuses another user's.
pub(crate) fn check_owner(socket: &OwnedFd) -> Result<Option<libc::pid_t>> {
    // rustix's type for this cannot hold a process id of 0.
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (descriptor, room) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `room` has `len` bytes.
    if unsafe { libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_PEERCRED, room, &mut len) } != 0 {
        return Err(Fault::system("cannot tell which user the peer belongs to", io::Error::last_os_error()).into());
    }
    let user = rustix::process::geteuid().as_raw();
    if peer.uid != user {
        let fault = Fault::value(ErrorKind::AccessDenied, "the peer's user", peer.uid, "is not this process's");
        return Err(fault.accepted(user).remedy("use the tcp or auto provider between users").into());
    }
    let may_signal = |process| rustix::process::test_kill_process(process).is_ok();
    if stands_for_many(user) && !Pid::from_raw(peer.pid).is_some_and(may_signal) {
        let reason = "also stands for every user that this user namespace does not map";
        let fault = Fault::value(ErrorKind::AccessDenied, "the peer's user", peer.uid, reason);
        return Err(fault.remedy("run as another user, or use the tcp or auto provider").into());
    }
    Ok((peer.pid > 0).then_some(peer.pid))
}

fn stands_for_many(user: libc::uid_t) -> bool {
    let maps_everyone = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    user == OVERFLOW_USER && !std::fs::read_to_string("/proc/self/uid_map").is_ok_and(maps_everyone)
}

/// The kernel keeps the lane for the receiver from now on, whatever becomes of this process.
pub(crate) fn greet(socket: &OwnedFd, from: &Address, deed: &Deed, terms: Terms) -> Result<(), Errno> {
    let greeting = Greeting { magic: MAGIC, lane: deed.index as u32, address_format: from.format().0, terms };
    let files = [deed.file.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let parts = [IoSlice::new(greeting.as_bytes()), IoSlice::new(from.as_bytes())];
    net::sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// Returns whether the peer still listens.
pub(crate) fn wake(socket: &OwnedFd) -> bool {
    // It also fails when the peer has wake-ups to spare.
    !matches!(net::send(socket, &[0], SendFlags::NOSIGNAL), Err(Errno::PIPE | Errno::CONNRESET))
}

/// What a read of a connection found.
pub(crate) enum Heard {
    Nothing,
    WakeUp,
    Greeting(Address, Lane, Terms),
    /// A greeting waits, and the process has no descriptor to take its lane with.
    NoDescriptor,
    HangUp,
}

/// Reads one message. Only the first greeting counts, so after it `greeted` saves a system call.
pub(crate) fn hear(socket: &OwnedFd, greeted: bool) -> Result<Heard> {
    let mut bytes = [0; size_of::<Greeting>() + MAX_ADDRESS_LEN + 1];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(if greeted { &mut [] } else { &mut space });
    // A lane that finds no free descriptor is lost, unless the message was only peeked at.
    let flags = if greeted { RecvFlags::empty() } else { RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC };
    let message = match net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags) {
        Ok(message) if message.bytes == 0 => return Ok(Heard::HangUp),
        Ok(message) => message,
        Err(Errno::AGAIN) => return Ok(Heard::Nothing),
        // A reset is reported once, ahead of the messages that came before it.
        Err(Errno::CONNRESET | Errno::INTR) => return Ok(Heard::WakeUp),
        Err(error) => return Err(Fault::system("cannot read from the peer's socket", error).into()),
    };
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    if !greeted {
        let lacks_descriptor = || rustix::io::fcntl_dupfd_cloexec(socket, 0).is_err();
        if file.is_none() && message.flags.contains(ReturnFlags::CTRUNC) && lacks_descriptor() {
            return Ok(Heard::NoDescriptor);
        }
        while net::recv(socket, &mut [0; 1], RecvFlags::empty()) == Err(Errno::CONNRESET) {}
    }
    match file {
        None if message.bytes == 1 => Ok(Heard::WakeUp),
        Some(file) if !message.flags.contains(ReturnFlags::TRUNC) => {
            read_greeting(&bytes[..message.bytes], file.as_fd())
        }
        _ => Err(malformed().into()),
    }
}

fn read_greeting(bytes: &[u8], file: BorrowedFd<'_>) -> Result<Heard> {
    let (greeting, address) = Greeting::read_from_prefix(bytes).map_err(|_| malformed())?;
    if greeting.magic != MAGIC {
        return Err(malformed().remedy("use the same version of rfabric in both processes").into());
    }
    let address = Address::new(AddressFormat(greeting.address_format), address);
    Ok(Heard::Greeting(address, Lane::adopt(file, greeting.lane as usize)?, greeting.terms))
}

fn malformed() -> Fault {
    Fault::new(ErrorKind::Protocol, "the peer's greeting is malformed")
}
