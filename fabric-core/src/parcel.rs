//! Messages on a Unix socket that may each carry one file.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

/// What a read found.
pub struct Parcel {
    /// 0 if the peer has hung up.
    pub len: usize,
    /// Its file, or why this process cannot have it. That is then lost, unless the read was a peek.
    pub file: Option<Result<OwnedFd, Errno>>,
}

/// Sends `parts` as one message, and raises no signal.
pub fn send(socket: impl AsFd, parts: &[IoSlice<'_>], file: Option<BorrowedFd<'_>>) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    sendmsg(socket, parts, &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// Reads one message into `room`.
pub fn receive(socket: impl AsFd, room: &mut [u8], flags: RecvFlags) -> Result<Parcel, Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let message = recvmsg(socket, &mut [IoSliceMut::new(room)], &mut control, flags | RecvFlags::CMSG_CLOEXEC)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next().map(crate::system::above_stdio),
        _ => None,
    });
    let shortage = message.flags.contains(ReturnFlags::CTRUNC).then_some(Err(Errno::MFILE));
    Ok(Parcel { len: message.bytes, file: file.map(Ok).or(shortage) })
}
