//! A peer that is played by hand.

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use fabric_core::Address;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

const SMALL_RING: u64 = 256;
pub const MEMORY_LEN: u64 = 32 << 20;
pub const GREETING: &[u8] = b"rfabshm\x03";

pub fn dial(address: &Address) -> OwnedFd {
    let (kind, flags) = (net::SocketType::SEQPACKET, net::SocketFlags::CLOEXEC);
    let socket = net::socket_with(net::AddressFamily::UNIX, kind, flags, None).unwrap();
    let name = net::SocketAddrUnix::new_abstract_name(format!("rfabric/{address}").as_bytes()).unwrap();
    net::connect(&socket, &name).unwrap();
    socket
}

pub fn memory(len: u64, seals: SealFlags) -> File {
    let file = File::from(rustix::fs::memfd_create("mock", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap());
    file.set_len(len).unwrap();
    rustix::fs::fcntl_add_seals(&file, seals).unwrap();
    file
}

/// Connects as a peer would.
pub fn greet(address: &Address, greeting: &[u8], file: Option<&File>) -> OwnedFd {
    greet_with(address, greeting, file.as_slice())
}

pub fn greet_with(address: &Address, greeting: &[u8], files: &[&File]) -> OwnedFd {
    let socket = dial(address);
    let files: Vec<_> = files.iter().map(|file| file.as_fd()).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(&socket, &[IoSlice::new(greeting)], &mut control, SendFlags::empty()).unwrap();
    socket
}

/// Memory whose dialler's first records have these kinds, header lengths, body lengths and first words.
pub fn lane(records: &[(u64, u64, u64, u64)]) -> File {
    let file = memory(MEMORY_LEN, SealFlags::SHRINK);
    for (line, &(kind, header_len, body_len, word)) in (0..).zip(records) {
        let stamp: u64 = line << 32 | body_len << 12 | header_len << 4 | kind;
        file.write_all_at(&[stamp.to_ne_bytes(), word.to_ne_bytes()].concat(), SMALL_RING + line * 64).unwrap();
    }
    file
}

pub fn is_hung_up(socket: &OwnedFd) -> bool {
    matches!(net::recv(socket, &mut [0; 1], RecvFlags::DONTWAIT), Ok((0, 0)) | Err(Errno::CONNRESET))
}
