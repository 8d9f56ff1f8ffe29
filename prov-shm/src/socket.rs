//! The Unix sockets that introduce endpoints, wake them and outlive neither.
//!
//! Their names are abstract, so there is no file to leave behind. The side that dials sends one
//! *greeting*, with the memory. After that, either side sends one-byte wake-ups, and notes about regions.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use fabric_core::sync::Unshared;
use fabric_core::system::Credentials;
use fabric_core::{Address, Error, ErrorKind, Fault, Result, parcel};
use fabric_engine::carrier::Dispatcher;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use zerocopy::{FromBytes, IntoBytes};

use crate::greeting;
use crate::lane::Lane;
use crate::window::Grant;

const NAME_PREFIX: &str = "rfabric/";

const WAKE_UP: u8 = 0;

/// The longest address, as text, that fits into the name of a socket.
pub(crate) const MAX_ADDRESS_LEN: usize = 107 - NAME_PREFIX.len();

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn name(address: &Address) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("{NAME_PREFIX}{address}").as_bytes())
}

fn socket(kind: SocketType) -> Result<Unshared, Errno> {
    net::socket_with(AddressFamily::UNIX, kind, FLAGS, None).map(Unshared::new)
}

/// Tells callers that the endpoint is suspended, for as long as the result is open. A datagram socket
/// has names of its own, and gets no connections that a checkpointer would refuse.
pub(crate) fn mark_suspended(address: &Address) -> Result<Unshared, Errno> {
    let socket = socket(SocketType::DGRAM)?;
    net::bind(&socket, &name(address)?).map(|()| socket)
}

pub(crate) fn is_suspended(address: &Address) -> Result<bool, Errno> {
    Ok(net::connect(socket(SocketType::DGRAM)?, &name(address)?).is_ok())
}

pub(crate) fn listen(address: &Address) -> Result<Unshared, Errno> {
    let socket = socket(SocketType::SEQPACKET)?;
    net::bind(&socket, &name(address)?)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

pub(crate) fn accept(listener: &Unshared) -> Result<Unshared, Errno> {
    net::accept_with(listener, FLAGS).map(Unshared::new)
}

/// Succeeds whether or not the peer is polling, until its backlog is full.
pub(crate) fn connect(address: &Address) -> Result<Unshared, Errno> {
    let socket = socket(SocketType::SEQPACKET)?;
    net::connect(&socket, &name(address)?)?;
    Ok(socket)
}

/// The process at the other end, or `None` if it is outside this PID namespace. Refuses another user's.
pub(crate) fn check_owner(socket: &OwnedFd) -> Result<Option<libc::pid_t>> {
    let peer = Credentials::of(socket.as_fd())?;
    let refuse = |fault: Fault| Err(fault.remedy("use the tcp or auto provider between users").into());
    peer.foreign_user("the peer's user").map_or(Ok(peer.process), refuse)
}

/// The kernel keeps `memory` for the receiver from now on, whatever becomes of this process.
pub(crate) fn greet(socket: &OwnedFd, memory: &OwnedFd, worker: u8) -> Result<(), Errno> {
    parcel::send(socket, &[IoSlice::new(&greeting::for_worker(worker))], Some(memory.as_fd()))
}

pub(crate) fn wake(socket: &OwnedFd) {
    // It fails when the peer has wake-ups to spare, or has gone, which the watcher hears of.
    _ = net::send(socket, &[WAKE_UP], SendFlags::NOSIGNAL);
}

fn interrupt_name(number: u64) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("{NAME_PREFIX}interrupt/{number:016x}").as_bytes())
}

/// A socket on which peers ask for the progress thread. Wake-ups cannot serve, because those are for the application.
pub(crate) fn listen_for_interrupts(number: u64) -> Result<Unshared, Errno> {
    let socket = socket(SocketType::DGRAM)?;
    net::bind(&socket, &interrupt_name(number)?).map(|()| socket)
}

/// Wakes the progress thread of the endpoint with that number.
///
/// The `spare` socket serves only where no other can be had, because what stopped peers leave unread would fill it.
pub(crate) fn interrupt(number: u64, spare: &Unshared) {
    let fresh = socket(SocketType::DGRAM);
    let send = |name| net::sendto(fresh.as_ref().unwrap_or(spare), &[WAKE_UP], SendFlags::NOSIGNAL, &name);
    // It fails when the peer has interrupts to spare, or has gone.
    _ = interrupt_name(number).and_then(send);
}

/// Takes one interrupt, if one waits.
pub(crate) fn take_interrupt(socket: &OwnedFd) -> bool {
    net::recv(socket, &mut [0; 1], RecvFlags::empty()).is_ok()
}

/// Whether `error` may pass once this process has closed or freed something.
pub(crate) fn is_shortage(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::TooManyFiles | ErrorKind::NoMemory)
}

/// What is said about mapping a region. Any may be lost, and accesses then go as frames.
pub(crate) enum Note {
    Request(u64),
    Grant(Grant),
}

impl Note {
    const REQUEST: u8 = 1;
    const GRANT: u8 = 2;

    pub fn send(&self, socket: &OwnedFd, file: Option<BorrowedFd<'_>>) {
        let (kind, body) = match self {
            Self::Request(key) => (Self::REQUEST, key.as_bytes()),
            Self::Grant(grant) => (Self::GRANT, grant.as_bytes()),
        };
        _ = parcel::send(socket, &[IoSlice::new(&[kind]), IoSlice::new(body)], file);
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        match bytes.split_first()? {
            (&Self::REQUEST, body) => u64::read_from_bytes(body).ok().map(Self::Request),
            (&Self::GRANT, body) => Grant::read_from_bytes(body).ok().map(Self::Grant),
            _ => None,
        }
    }
}

/// What a read of a connection found.
pub(crate) enum Heard {
    Nothing,
    /// Nothing, but the next read may find more.
    Interruption,
    WakeUp,
    Note(Note, Option<OwnedFd>),
    Greeting(Lane),
    /// A greeting for this other worker, which is left unread.
    Elsewhere(u8),
    /// A greeting waits, and the process lacks the descriptor or the memory to take it with.
    Shortage(Error),
    HangUp,
}

/// Reads one message from `process`.
pub(crate) fn hear(
    socket: &OwnedFd,
    process: Option<libc::pid_t>,
    awaits_greeting: bool,
    dispatcher: Option<&Dispatcher>,
) -> Result<Heard> {
    // The byte to spare makes a message that was cut short too long for any.
    let mut bytes = [0; 1 + size_of::<Grant>() + 1];
    // Memory that cannot be taken now is lost, unless the message was only peeked at.
    let flags = if awaits_greeting { RecvFlags::PEEK } else { RecvFlags::empty() };
    let message = match parcel::receive(socket, &mut bytes, flags) {
        Ok(message) if message.len == 0 => return Ok(Heard::HangUp),
        Ok(message) => message,
        Err(Errno::AGAIN) => return Ok(Heard::Nothing),
        // A reset is reported once, ahead of the messages that came before it.
        Err(Errno::CONNRESET | Errno::INTR) => return Ok(Heard::Interruption),
        Err(error) => return Err(Fault::system("cannot read from the peer's socket", error).into()),
    };
    let bytes = &bytes[..message.len];
    if !awaits_greeting {
        return match Note::read(bytes) {
            Some(note) => Ok(Heard::Note(note, message.file.and_then(Result::ok))),
            None if bytes == [WAKE_UP] => Ok(Heard::WakeUp),
            None => Err(greeting::stray(process).into()),
        };
    }
    let (worker, bytes) = greeting::split_worker(bytes);
    if let Some(worker) = worker.filter(|&worker| dispatcher.is_some_and(|it| it.is_elsewhere(worker))) {
        return Ok(Heard::Elsewhere(worker));
    }
    let file = message.file.transpose().map_err(|error| Fault::system("cannot take the peer's shared memory", error));
    match file.map_err(Error::from).and_then(|file| greeting::read(bytes, file.as_ref().map(AsFd::as_fd), process)) {
        Ok(lane) => {
            while net::recv(socket, &mut [0; 1], RecvFlags::empty()) == Err(Errno::CONNRESET) {}
            Ok(Heard::Greeting(lane))
        }
        Err(error) if is_shortage(&error) => Ok(Heard::Shortage(error)),
        Err(error) => Err(error),
    }
}
