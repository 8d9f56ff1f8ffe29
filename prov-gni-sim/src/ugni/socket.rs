//! The Unix sockets that stand for the wire. Their names are abstract, so they leave nothing behind.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use fabric_core::parcel;
use fabric_core::sync::Unshared;
use fabric_core::system::Credentials;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType};

use super::Name;
use super::packet::WINDOW;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) struct Socket {
    descriptor: Unshared,
    is_shut_down: AtomicBool,
}

/// What a read found.
pub(super) enum Heard {
    Nothing,
    /// Its length, and its file, or why that cannot be had.
    Packet(usize, Option<Result<OwnedFd, Errno>>),
    HangUp,
}

fn address(Name { node, cdm_id }: Name) -> Result<SocketAddrUnix, Errno> {
    let user = rustix::process::geteuid().as_raw();
    SocketAddrUnix::new_abstract_name(format!("rfabric/gni-sim/{user}/{node}/{cdm_id}").as_bytes())
}

impl Socket {
    fn new() -> Result<Self, Errno> {
        Self::of(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?)
    }

    fn of(descriptor: OwnedFd) -> Result<Self, Errno> {
        net::sockopt::set_socket_send_buffer_size(&descriptor, 2 * WINDOW)?;
        Ok(Self { descriptor: Unshared::new(descriptor), is_shut_down: AtomicBool::new(false) })
    }

    pub fn listen(name: Name) -> Result<Self, Errno> {
        let socket = Self::new()?;
        net::bind(&socket, &address(name)?)?;
        net::listen(&socket, i32::MAX)?;
        Ok(socket)
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn pair() -> Result<(Self, Self), Errno> {
        let (one, other) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        Ok((Self::of(one)?, Self::of(other)?))
    }

    pub fn accept(&self) -> Result<Self, Errno> {
        Self::of(net::accept_with(self, FLAGS)?)
    }

    pub fn connect(name: Name) -> Result<Self, Errno> {
        let socket = Self::new()?;
        net::connect(&socket, &address(name)?)?;
        if socket.is_foreign() { Err(Errno::ACCESS) } else { Ok(socket) }
    }

    /// Whether the other end may be another user's.
    pub fn is_foreign(&self) -> bool {
        !Credentials::of(self.as_fd()).is_ok_and(|peer| peer.foreign_user("user").is_none())
    }

    pub fn send(&self, head: &[u8], body: &[u8], file: Option<BorrowedFd<'_>>) -> Result<(), Errno> {
        parcel::send(self, &[IoSlice::new(head), IoSlice::new(body)], file)
    }

    /// Sends a packet of one byte.
    pub fn interrupt(&self) {
        // It fails when the peer has packets to wake it already, or has gone.
        _ = self.send(&[0], &[], None);
    }

    pub fn hear(&self, room: &mut [u8]) -> Heard {
        self.receive(room, RecvFlags::empty())
    }

    /// Leaves the packet, whose file would be lost if the process has no descriptor for it.
    pub fn peek(&self, room: &mut [u8]) -> Heard {
        self.receive(room, RecvFlags::PEEK)
    }

    fn receive(&self, room: &mut [u8], flags: RecvFlags) -> Heard {
        loop {
            match parcel::receive(self, room, flags) {
                Ok(packet) if packet.len > 0 => return Heard::Packet(packet.len, packet.file),
                Err(Errno::AGAIN) => return Heard::Nothing,
                // A reset is reported once, ahead of the packets that came before it.
                Err(Errno::CONNRESET | Errno::INTR) => {}
                _ => return Heard::HangUp,
            }
        }
    }

    /// Asks the kernel whether either end has shut it down.
    pub fn has_hung_up(&self) -> bool {
        let mut asked = [PollFd::new(self, PollFlags::RDHUP)];
        poll(&mut asked, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// Unlike closing, this holds although a child that is about to `exec` has the descriptor too.
    pub fn shutdown(&self) {
        self.is_shut_down.store(true, Ordering::Relaxed);
        _ = net::shutdown(self, Shutdown::Both);
    }

    /// Whether this end has, which it does as soon as it finds that the other has.
    pub fn is_shut_down(&self) -> bool {
        self.is_shut_down.load(Ordering::Relaxed)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
