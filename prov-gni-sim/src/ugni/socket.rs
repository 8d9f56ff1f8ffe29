//! The Unix sockets that stand for the wire. Their names are abstract, so they leave nothing behind.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use fabric_core::sync::Unshared;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType,
};

use super::Name;
use super::packet::WINDOW;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) struct Socket(Unshared);

/// What a read found.
pub(super) enum Heard {
    Nothing,
    Packet(usize, Option<OwnedFd>),
    HangUp,
}

fn address(Name { node, cdm_id }: Name) -> Result<SocketAddrUnix, Errno> {
    let user = rustix::process::geteuid().as_raw();
    SocketAddrUnix::new_abstract_name(format!("rfabric/gni-sim/{user}/{node}/{cdm_id}").as_bytes())
}

impl Socket {
    fn new() -> Result<Self, Errno> {
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).map(Unshared::new).map(Self)
    }

    pub fn listen(name: Name) -> Result<Self, Errno> {
        let socket = Self::new()?;
        net::bind(&socket, &address(name)?)?;
        net::listen(&socket, i32::MAX)?;
        Ok(socket)
    }

    pub fn accept(&self) -> Result<Self, Errno> {
        Self(Unshared::new(net::accept_with(self, FLAGS)?)).vetted()
    }

    pub fn connect(name: Name) -> Result<Self, Errno> {
        let socket = Self::new()?;
        net::connect(&socket, &address(name)?)?;
        socket.vetted()
    }

    /// Refuses another user's process, and makes room for a window of packets.
    fn vetted(self) -> Result<Self, Errno> {
        // rustix's type for this cannot hold the id of a process in another namespace.
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let room = (&raw mut peer).cast();
        // SAFETY: `room` has `len` bytes.
        let status =
            unsafe { libc::getsockopt(self.as_fd().as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, room, &mut len) };
        if status != 0 || peer.uid != rustix::process::geteuid().as_raw() {
            return Err(Errno::ACCESS);
        }
        net::sockopt::set_socket_send_buffer_size(&self, 2 * WINDOW)?;
        Ok(self)
    }

    pub fn send(&self, head: &[u8], body: &[u8], file: Option<BorrowedFd<'_>>) -> Result<(), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        net::sendmsg(self, &[IoSlice::new(head), IoSlice::new(body)], &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// Sends a packet of one byte.
    pub fn interrupt(&self) {
        // It fails when the peer has packets to wake it already, or has gone.
        _ = self.send(&[0], &[], None);
    }

    pub fn hear(&self, room: &mut [u8]) -> Heard {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let len = loop {
            match net::recvmsg(self, &mut [IoSliceMut::new(room)], &mut control, RecvFlags::CMSG_CLOEXEC) {
                Ok(packet) if packet.bytes > 0 => break packet.bytes,
                Err(Errno::AGAIN) => return Heard::Nothing,
                // A reset is reported once, ahead of the packets that came before it.
                Err(Errno::CONNRESET | Errno::INTR) => {}
                _ => return Heard::HangUp,
            }
        };
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        Heard::Packet(len, file)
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
