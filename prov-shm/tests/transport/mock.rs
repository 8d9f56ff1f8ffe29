//! A peer that is played by hand.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use fabric_core::{Address, AddressFormat};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};

const SMALL_RING: u64 = 256;
pub const BLOCK_LEN: u64 = 32 << 20;
pub const NAME: &[u8] = b"fi_shm://mock\0";

fn socket_for(address: &Address) -> (OwnedFd, net::SocketAddrUnix) {
    let socket =
        net::socket_with(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, net::SocketFlags::CLOEXEC, None);
    (socket.unwrap(), net::SocketAddrUnix::new_abstract_name(format!("rfabric/{address}").as_bytes()).unwrap())
}

pub fn dial(address: &Address) -> OwnedFd {
    let (socket, name) = socket_for(address);
    net::connect(&socket, &name).unwrap();
    socket
}

/// Listens at `address` while `call` runs. Returns the caller's greeting and memory.
pub fn intercept(address: &str, call: impl FnOnce(&Address)) -> (Vec<u8>, File) {
    let address = Address::from_text(address);
    let (listener, name) = socket_for(&address);
    net::bind(&listener, &name).and_then(|()| net::listen(&listener, 1)).unwrap();
    call(&address);
    let (mut bytes, mut space) = ([0; 512], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let (socket, mut control) = (net::accept(&listener).unwrap(), RecvAncillaryBuffer::new(&mut space));
    let len = net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::empty()).unwrap().bytes;
    let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else { panic!("no memory came") };
    (bytes[..len].into(), files.next().unwrap().into())
}

pub fn memory(len: u64, seals: SealFlags) -> File {
    let file = File::from(rustix::fs::memfd_create("mock", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap());
    file.set_len(len).unwrap();
    rustix::fs::fcntl_add_seals(&file, seals).unwrap();
    file
}

/// A first greeting needs no more.
const NO_TERMS: [u8; 40] = [0; 40];

pub fn greeting(lane: u32, name: &[u8]) -> Vec<u8> {
    [b"rfabshm\x01", &lane.to_ne_bytes()[..], &AddressFormat::STR.0.to_ne_bytes(), &NO_TERMS, name].concat()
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

/// A lane whose first records have these kinds, header lengths, body lengths and first words.
pub fn lane(records: &[(u64, u64, u64, u64)]) -> File {
    let file = memory(BLOCK_LEN, SealFlags::SHRINK);
    for (line, &(kind, header_len, body_len, word)) in (0..).zip(records) {
        let stamp: u64 = line << 32 | body_len << 12 | header_len << 4 | kind;
        file.write_all_at(&[stamp.to_ne_bytes(), word.to_ne_bytes()].concat(), SMALL_RING + line * 64).unwrap();
    }
    file
}

pub fn is_hung_up(socket: &OwnedFd) -> bool {
    matches!(net::recv(socket, &mut [0; 1], RecvFlags::DONTWAIT), Ok((0, 0)) | Err(Errno::CONNRESET))
}
