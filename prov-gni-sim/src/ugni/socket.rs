//! The Unix sockets that stand for the wire. Their names are abstract, so they leave nothing behind.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use fabric_core::parcel;
use fabric_core::sync::Unshared;
use fabric_core::system::Credentials;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType};

use super::Name;
use super::packet::WINDOW;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) struct Socket(Unshared);

pub(super) struct Listener {
    pub name: Name,
    pub socket: Socket,
    /// Keeps a NIC without a key from taking the name of one with a key.
    _plain: Option<Socket>,
}

/// What a read found.
pub(super) enum Heard {
    Nothing,
    /// Its length, and its file, or why that cannot be had.
    Packet(usize, Option<Result<OwnedFd, Errno>>),
    HangUp,
}

/// A NIC with a key listens at another name, so that a caller learns at once if only one of the two has any.
fn address(Name { node, cdm_id }: Name, is_keyed: bool) -> Result<SocketAddrUnix, Errno> {
    let (user, suffix) = (rustix::process::geteuid().as_raw(), if is_keyed { "/keyed" } else { "" });
    SocketAddrUnix::new_abstract_name(format!("rfabric/gni-sim/{user}/{node}/{cdm_id}{suffix}").as_bytes())
}

impl Socket {
    fn new() -> Result<Self, Errno> {
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).map(Unshared::new).map(Self)
    }

    fn bound(name: Name, is_keyed: bool) -> Result<Self, Errno> {
        let socket = Self::new()?;
        net::bind(&socket, &address(name, is_keyed)?).map(|()| socket)
    }

    pub fn listen(name: Name, is_keyed: bool) -> Result<Listener, Errno> {
        let _plain = is_keyed.then(|| Self::bound(name, false)).transpose()?;
        let socket = Self::bound(name, is_keyed)?;
        net::listen(&socket, i32::MAX)?;
        Ok(Listener { name, socket, _plain })
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn pair() -> (Self, Self) {
        let (one, other) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).expect("there are descriptors");
        (Self(Unshared::new(one)), Self(Unshared::new(other)))
    }

    pub fn accept(&self) -> Result<Self, Errno> {
        Self(Unshared::new(net::accept_with(self, FLAGS)?)).vetted()
    }

    pub fn connect(name: Name, is_keyed: bool) -> Result<Self, Errno> {
        let socket = Self::new()?;
        net::connect(&socket, &address(name, is_keyed)?)?;
        socket.vetted()
    }

    /// Refuses another user's process, and makes room for a window of packets.
    fn vetted(self) -> Result<Self, Errno> {
        if !Credentials::of(self.as_fd()).is_ok_and(|peer| peer.foreign_user("user").is_none()) {
            return Err(Errno::ACCESS);
        }
        net::sockopt::set_socket_send_buffer_size(&self, 2 * WINDOW)?;
        Ok(self)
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

    pub fn has_hung_up(&self) -> bool {
        let mut asked = [PollFd::new(self, PollFlags::RDHUP)];
        poll(&mut asked, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// Unlike closing, this holds although a child that is about to `exec` has the descriptor too.
    pub fn hang_up(&self) {
        _ = net::shutdown(self, Shutdown::Both);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
