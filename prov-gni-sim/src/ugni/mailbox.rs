//! The mailbox of one direction of a connection: a slot for each credit, in memory that both map.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::Return;

/// The longest short message, with its header.
pub const MAX_SMSG_LEN: u32 = 65535;

/// The most credits of a mailbox.
pub const MAX_CREDITS: u32 = 4096;

/// The size of a mailbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MailboxShape {
    /// How many messages it holds.
    pub credits: u32,
    /// The longest message.
    pub message_len: u32,
}

impl MailboxShape {
    pub(super) fn is_valid(self) -> bool {
        (1..=MAX_CREDITS).contains(&self.credits) && (1..=MAX_SMSG_LEN).contains(&self.message_len)
    }

    fn stride(self) -> usize {
        (size_of::<Label>() + self.message_len as usize).next_multiple_of(64)
    }

    fn len(self) -> usize {
        size_of::<[Progress; 2]>() + self.credits as usize * self.stride()
    }
}

/// How far one side has got, and whether the other wants to be woken when that changes.
#[repr(C, align(64))]
pub(super) struct Progress {
    count: AtomicU64,
    watched: AtomicU32,
}

impl Progress {
    pub fn get(&self) -> u64 {
        self.count.load(SeqCst)
    }

    /// Returns whether the other side must be woken.
    pub fn set(&self, count: u64) -> bool {
        self.count.store(count, SeqCst);
        self.watched.load(SeqCst) != 0 && self.watched.swap(0, SeqCst) != 0
    }

    /// Asks to be woken once, and gives the count as it is after that.
    pub fn watch(&self) -> u64 {
        self.watched.store(1, SeqCst);
        self.get()
    }
}

#[repr(C)]
struct Label {
    due: AtomicU64,
    len: AtomicU32,
    tag: AtomicU32,
}

pub(super) struct Mailbox {
    base: *mut u8,
    pub shape: MailboxShape,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Mailbox {}

impl Mailbox {
    pub fn create(shape: MailboxShape) -> Result<(Self, OwnedFd), Errno> {
        let file = fs::memfd_create("rfabric-gni-sim", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .map(fabric_core::system::above_stdio)?;
        fs::ftruncate(&file, shape.len() as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok((Self::map(file.as_fd(), shape)?, file))
    }

    /// Maps a file that can never be too short for `shape`.
    pub fn map(file: BorrowedFd<'_>, shape: MailboxShape) -> Result<Self, Errno> {
        let sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !(shape.is_valid() && sealed && fs::fstat(file)?.st_size >= shape.len() as i64) {
            return Err(Errno::INVAL);
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address.
        let base = unsafe { mm::mmap(std::ptr::null_mut(), shape.len(), access, MapFlags::SHARED, file, 0) }?;
        Ok(Self { base: base.cast(), shape })
    }

    pub fn sent(&self) -> &Progress {
        // SAFETY: the mapping starts with two of these, and any bytes are valid for them.
        unsafe { &*self.base.cast() }
    }

    pub fn released(&self) -> &Progress {
        // SAFETY: as above.
        unsafe { &*self.base.cast::<Progress>().add(1) }
    }

    fn slot(&self, number: u64) -> (&Label, *mut u8) {
        let index = (number % u64::from(self.shape.credits)) as usize;
        // SAFETY: the index is within the mapping, slots are aligned, and any bytes are a valid label.
        unsafe {
            let slot = self.base.add(size_of::<[Progress; 2]>() + index * self.shape.stride());
            (&*slot.cast(), slot.add(size_of::<Label>()))
        }
    }

    /// Fills the slot of message `number`, which the caller has checked to fit.
    pub fn fill(&mut self, number: u64, tag: u8, parts: &[&[u8]], due: u64) {
        let (label, bytes) = self.slot(number);
        let mut len = 0;
        for part in parts {
            assert!(len + part.len() <= self.shape.message_len as usize);
            // SAFETY: it fits the slot.
            unsafe { bytes.add(len).copy_from_nonoverlapping(part.as_ptr(), part.len()) };
            len += part.len();
        }
        label.due.store(due, Relaxed);
        label.len.store(len as u32, Relaxed);
        label.tag.store(tag.into(), Relaxed);
    }

    pub fn due(&self, number: u64) -> u64 {
        self.slot(number).0.due.load(Relaxed)
    }

    /// The tag and the bytes of a message that has been sent and not released.
    pub fn message(&self, number: u64) -> Result<(u8, &[u8]), Return> {
        let (label, bytes) = self.slot(number);
        let len =
            Some(label.len.load(Relaxed)).filter(|&len| len <= self.shape.message_len).ok_or(Return::SizeError)?;
        // SAFETY: it lies within the slot, which the sender leaves alone until it is released.
        Ok((label.tag.load(Relaxed) as u8, unsafe { std::slice::from_raw_parts(bytes, len as usize) }))
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // SAFETY: every borrow of the mapping has ended.
        _ = unsafe { mm::munmap(self.base.cast(), self.shape.len()) };
    }
}
