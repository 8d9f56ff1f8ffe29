//! Pinning pages, and moving bytes to and from them.
//!
//! A buffer that is registered with io_uring is pinned exactly as a NIC's driver pins it: the kernel
//! holds the pages, whatever the process later maps at their address. Bytes reach them through a
//! pipe. Pages that cannot be pinned are reached by their address, through the same pipe, so that a
//! bad address is an error and no crash.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use io_uring::{IoUring, opcode, types};
use rustix::pipe::{PipeFlags, fcntl_getpipe_size, pipe_with};

pub(super) const SLOTS: usize = 4096;

pub(super) struct Dma {
    /// Absent where the system forbids io_uring.
    ring: Option<IoUring>,
    reader: OwnedFd,
    writer: OwnedFd,
    /// What the empty pipe takes at once.
    step: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    IntoPipe,
    OutOfPipe,
}

impl Dma {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let [reader, writer] = [reader, writer].map(fabric_core::system::above_stdio);
        let ring = IoUring::new(1).ok().filter(|ring| ring.submitter().register_buffers_sparse(SLOTS as u32).is_ok());
        Ok(Self { ring, step: fcntl_getpipe_size(&writer)?, reader, writer })
    }

    /// Pins `pages` in `slot`, if the system allows it.
    pub fn pin(&self, slot: u16, pages: &Range<usize>) -> bool {
        let buffer = libc::iovec { iov_base: std::ptr::with_exposed_provenance_mut(pages.start), iov_len: pages.len() };
        // SAFETY: registering touches no byte, and the kernel keeps the pages for as long as it needs them.
        let update = |ring: &IoUring| unsafe { ring.submitter().register_buffers_update(slot.into(), &[buffer], None) };
        self.ring.as_ref().is_some_and(|ring| update(ring).is_ok())
    }

    pub fn unpin(&self, slot: u16) {
        self.pin(slot, &(0..0));
    }

    /// Copies from the pages that are pinned in `slot`, or else from whatever is mapped at `address`.
    pub fn read(&mut self, slot: Option<u16>, mut address: usize, bytes: &mut [u8]) -> io::Result<()> {
        for part in bytes.chunks_mut(self.step) {
            // SAFETY: this direction only reads.
            unsafe { self.transfer(Direction::IntoPipe, slot, address, part.len()) }?;
            rustix::io::read(&self.reader, &mut *part)?;
            address += part.len();
        }
        Ok(())
    }

    /// The reverse of [`read`](Self::read).
    ///
    /// # Safety
    ///
    /// The memory's owner has allowed the device to write it.
    pub unsafe fn write(&mut self, slot: Option<u16>, mut address: usize, bytes: &[u8]) -> io::Result<()> {
        for part in bytes.chunks(self.step) {
            rustix::io::write(&self.writer, part)?;
            // SAFETY: the caller vouches for the memory.
            unsafe { self.transfer(Direction::OutOfPipe, slot, address, part.len()) }?;
            address += part.len();
        }
        Ok(())
    }

    /// Moves `len` bytes between memory and the pipe. A failure leaves the pipe empty.
    unsafe fn transfer(&mut self, way: Direction, slot: Option<u16>, address: usize, len: usize) -> io::Result<()> {
        let memory = std::ptr::with_exposed_provenance_mut::<u8>(address);
        let (reader, writer) = (self.reader.as_raw_fd(), self.writer.as_raw_fd());
        let moved = match (slot.zip(self.ring.as_mut()), way) {
            (Some((slot, ring)), _) => {
                let entry = match way {
                    Direction::IntoPipe => opcode::WriteFixed::new(types::Fd(writer), memory, len as u32, slot).build(),
                    Direction::OutOfPipe => opcode::ReadFixed::new(types::Fd(reader), memory, len as u32, slot).build(),
                };
                // SAFETY: the entry names only pinned pages and the pipe, and is waited for.
                unsafe { run(ring, &entry) }
            }
            // SAFETY: the kernel checks the address.
            (None, Direction::IntoPipe) => unsafe { libc::write(writer, memory.cast(), len) },
            // SAFETY: as above, and the caller vouches for the write.
            (None, Direction::OutOfPipe) => unsafe { libc::read(reader, memory.cast(), len) },
        };
        if moved == len as isize {
            return Ok(());
        }
        while rustix::io::read(&self.reader, &mut [0; 4096]).is_ok() {}
        Err(io::Error::from_raw_os_error(libc::EFAULT))
    }
}

/// The result of one request: a count, or something negative.
unsafe fn run(ring: &mut IoUring, entry: &io_uring::squeue::Entry) -> isize {
    // SAFETY: the caller vouches for the entry.
    if unsafe { ring.submission().push(entry) }.is_err() {
        return -1;
    }
    loop {
        let entered = ring.submit_and_wait(1);
        if let Some(done) = ring.completion().next() {
            return done.result() as isize;
        }
        let passing = |error: &io::Error| matches!(error.raw_os_error(), Some(libc::EINTR | libc::EAGAIN));
        if entered.is_err_and(|error| !passing(&error)) {
            return -1;
        }
    }
}
