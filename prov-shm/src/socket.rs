//! The Unix sockets that introduce endpoints, wake them and outlive neither.
//!
//! Their names are abstract, so there is no file to leave behind. Each side of a connection sends
//! at most one *greeting*, with its address and its lane, and any number of one-byte wake-ups.

use std::io::IoSlice;
use std::os::fd::{AsFd, OwnedFd};

use fabric_core::sync::Unshared;
use fabric_core::system::Credentials;
use fabric_core::{Address, Error, ErrorKind, Fault, Result, parcel};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use crate::greeting::{self, Greeting, Identity};
use crate::lane::Deed;

const NAME_PREFIX: &str = "rfabric/";

/// The messages of one byte. The second says that a greeting has to wait, and will come.
const WAKE_UP: u8 = 0;
const EXCUSE: u8 = 0xa7;

/// The longest address, as text, that fits into the name of a socket.
pub(crate) const MAX_ADDRESS_LEN: usize = 107 - NAME_PREFIX.len();

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn name(prefix: &str, address: &Address) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("{prefix}{address}").as_bytes())
}

fn socket(kind: SocketType) -> Result<Unshared, Errno> {
    net::socket_with(AddressFamily::UNIX, kind, FLAGS, None).map(Unshared::new)
}

/// What an endpoint tells its callers without polling, by holding a datagram socket. That has names
/// of its own, and gets no connections that a checkpointer would refuse.
#[derive(Clone, Copy)]
pub(crate) enum Mark {
    Suspended,
    Keyed,
}

impl Mark {
    /// The mark lasts for as long as the result is open.
    pub fn leave_at(self, address: &Address) -> Result<Unshared, Errno> {
        let socket = socket(SocketType::DGRAM)?;
        net::bind(&socket, &self.name(address)?).map(|()| socket)
    }

    pub fn is_at(self, address: &Address) -> bool {
        socket(SocketType::DGRAM).and_then(|socket| net::connect(&socket, &self.name(address)?)).is_ok()
    }

    fn name(self, address: &Address) -> Result<SocketAddrUnix, Errno> {
        match self {
            Self::Suspended => name(NAME_PREFIX, address),
            Self::Keyed => name("rfabkey/", address),
        }
    }
}

/// `prepare` runs once the name is this endpoint's, and before anyone can connect.
pub(crate) fn listen<T>(address: &Address, prepare: impl FnOnce() -> Result<T, Errno>) -> Result<(Unshared, T), Errno> {
    let socket = socket(SocketType::SEQPACKET)?;
    net::bind(&socket, &name(NAME_PREFIX, address)?)?;
    let prepared = prepare()?;
    net::listen(&socket, i32::MAX)?;
    Ok((socket, prepared))
}

pub(crate) fn accept(listener: &Unshared) -> Result<Unshared, Errno> {
    net::accept_with(listener, FLAGS).map(Unshared::new)
}

/// Succeeds whether or not the peer is polling, until its backlog is full.
pub(crate) fn connect(address: &Address) -> Result<Unshared, Errno> {
    let socket = socket(SocketType::SEQPACKET)?;
    net::connect(&socket, &name(NAME_PREFIX, address)?)?;
    Ok(socket)
}

/// The process at the other end, or `None` if it is outside this PID namespace. Refuses another user's.
pub(crate) fn check_owner(socket: &OwnedFd) -> Result<Option<libc::pid_t>> {
    let peer = Credentials::of(socket.as_fd())?;
    let refuse = |fault: Fault| Err(fault.remedy("use the tcp or auto provider between users").into());
    peer.foreign_user("the peer's user").map_or(Ok(peer.process), refuse)
}

/// The kernel keeps the lane for the receiver from now on, whatever becomes of this process.
pub(crate) fn greet(socket: &OwnedFd, greeting: &[u8], deed: Option<&Deed>) -> Result<(), Errno> {
    parcel::send(socket, &[IoSlice::new(greeting)], deed.map(|deed| deed.file.as_fd()))
}

/// Keeps the peer from taking this side for an idle stranger.
pub(crate) fn ask_for_patience(socket: &OwnedFd) {
    _ = net::send(socket, &[EXCUSE], SendFlags::NOSIGNAL);
}

/// Returns whether the peer still listens.
pub(crate) fn wake(socket: &OwnedFd) -> bool {
    // It also fails when the peer has wake-ups to spare.
    !matches!(net::send(socket, &[WAKE_UP], SendFlags::NOSIGNAL), Err(Errno::PIPE | Errno::CONNRESET))
}

/// What a read of a connection found.
pub(crate) enum Heard {
    Nothing,
    /// Nothing, but the next read may find more.
    Interruption,
    WakeUp,
    Excuse,
    Greeting(Greeting),
    /// A greeting waits, and the process lacks the descriptor or the memory to take its lane with.
    Shortage(Error),
    HangUp,
}

/// Reads one message. `reader` is `None` after the greeting, which saves a system call.
pub(crate) fn hear(socket: &OwnedFd, reader: Option<&Identity>) -> Result<Heard> {
    // The byte to spare makes a message that was cut short too long for a greeting.
    let mut bytes = [0; greeting::MAX_LEN + 1];
    // A lane that cannot be taken now is lost, unless the message was only peeked at.
    let flags = if reader.is_some() { RecvFlags::PEEK } else { RecvFlags::empty() };
    let message = match parcel::receive(socket, &mut bytes, flags) {
        Ok(message) if message.len == 0 => return Ok(Heard::HangUp),
        Ok(message) => message,
        Err(Errno::AGAIN) => return Ok(Heard::Nothing),
        // A reset is reported once, ahead of the messages that came before it.
        Err(Errno::CONNRESET | Errno::INTR) => return Ok(Heard::Interruption),
        Err(error) => return Err(Fault::system("cannot read from the peer's socket", error).into()),
    };
    let file = match message.file.filter(|_| reader.is_some()).transpose() {
        Ok(file) => file,
        Err(error) => return Ok(Heard::Shortage(Fault::system("cannot take the peer's shared memory", error).into())),
    };
    let heard = match (&bytes[..message.len], reader) {
        ([WAKE_UP], _) => Ok(Heard::WakeUp),
        ([EXCUSE], _) => Ok(Heard::Excuse),
        (bytes, Some(reader)) => match reader.read(bytes, file.as_ref().map(AsFd::as_fd)) {
            Err(error) if matches!(error.kind(), ErrorKind::NoMemory | ErrorKind::NoSpace) => {
                return Ok(Heard::Shortage(error));
            }
            read => read.map(Heard::Greeting),
        },
        (_, None) => Err(greeting::stray().into()),
    };
    while reader.is_some() && net::recv(socket, &mut [0; 1], RecvFlags::empty()) == Err(Errno::CONNRESET) {}
    heard
}
