//! Memory for a region that peers on this host can map, so that their small accesses are loads and stores.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use fabric_core::IoVec;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

/// A larger region gains more from huge pages, which shared memory seldom gets.
const MAX_LEN: usize = 32 << 20;

/// Each takes a file descriptor, which the program may need more.
const MAX_OPEN: usize = 32;

static OPEN: AtomicUsize = AtomicUsize::new(0);

/// Zeros that start at a page boundary, in a memfd that cannot shrink.
pub(crate) struct Shareable {
    pub(crate) bytes: IoVec,
    _file: OwnedFd,
}

// SAFETY: it owns its mapping, as a `Vec` would its block.
unsafe impl Send for Shareable {}

impl Shareable {
    /// `None` leaves the region to ordinary memory.
    pub(crate) fn zeroed(len: usize) -> Option<Self> {
        // Going over this limit would raise SIGXFSZ.
        let most = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX).min(MAX_LEN as u64);
        if !(1..=most).contains(&(len as u64)) || OPEN.load(Relaxed) >= MAX_OPEN {
            return None;
        }
        let file = rustix::fs::memfd_create(c"rfabric-region", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).ok()?;
        let file = fabric_core::system::above_stdio(file);
        rustix::fs::ftruncate(&file, len as u64).ok()?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL).ok()?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { rustix::mm::mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, &file, 0) }.ok()?;
        OPEN.fetch_add(1, Relaxed);
        Some(Self { bytes: IoVec { base: base.cast(), len }, _file: file })
    }
}

impl Drop for Shareable {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whatever points into it has been dropped.
        _ = unsafe { rustix::mm::munmap(self.bytes.base.cast(), self.bytes.len) };
        OPEN.fetch_sub(1, Relaxed);
    }
}
