//! A frame is one packet: a byte with the header's length, the header, and the payload. A payload that
//! is too long for that goes as an attached file. Either way, a frame leaves whole or not at all.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use fabric_engine::carrier::MAX_HEADER_LEN;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

const MAX_PAYLOAD_LEN: usize = 64 << 10;

/// The room that [`receive`] needs.
pub const MAX_LEN: usize = 1 + MAX_HEADER_LEN + MAX_PAYLOAD_LEN;

pub fn send(socket: &OwnedFd, header: &[u8], mut payload: &[u8]) -> io::Result<()> {
    let mut file = None;
    if payload.len() > MAX_PAYLOAD_LEN {
        let file = file.insert(File::from(memfd_create("payload", MemfdFlags::CLOEXEC)?));
        file.write_all(std::mem::take(&mut payload))?;
        file.rewind()?;
    }
    let attached = file.as_ref().map(File::as_fd);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if attached.is_some() {
        control.push(SendAncillaryMessage::ScmRights(attached.as_slice()));
    }
    sendmsg(socket, &[&[header.len() as u8], header, payload].map(IoSlice::new), &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Gives `deliver` the header and the payload of the next frame. The bytes are a stranger's, so all is checked.
pub fn receive(socket: &OwnedFd, room: &mut [u8], deliver: impl FnOnce(&[u8], &[u8])) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let packet = match recvmsg(socket, &mut [IoSliceMut::new(room)], &mut control, RecvFlags::CMSG_CLOEXEC) {
        // The kernel reports a reset ahead of the packets that came before it.
        Err(Errno::CONNRESET) => return receive(socket, room, deliver),
        outcome => outcome?,
    };
    if packet.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE.into());
    }
    let (&header_len, rest) = room[..packet.bytes].split_first().ok_or(Errno::CONNRESET)?;
    let is_sound = usize::from(header_len) <= MAX_HEADER_LEN && !packet.flags.contains(ReturnFlags::TRUNC);
    let (header, payload) = rest.split_at_checked(header_len.into()).filter(|_| is_sound).ok_or(Errno::PROTO)?;
    if let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() {
        let (file, mut payload) = (File::from(files.next().ok_or(Errno::PROTO)?), Vec::new());
        // Only a file in memory has seals. Reading any other might block.
        rustix::fs::fcntl_get_seals(&file).map_err(|_| Errno::PROTO)?;
        (&file).read_to_end(&mut payload)?;
        deliver(header, &payload);
    } else {
        deliver(header, payload);
    }
    Ok(())
}
