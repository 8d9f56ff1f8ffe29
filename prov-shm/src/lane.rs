//! The shared memory of a connection: one sealed memfd, with a *lane* for each direction.
//!
//! A lane is a slot of 2 KiB, which holds the controls and a small ring, and a large ring that is touched
//! only while the lane is busy. The first page holds both slots. The dialler writes to the first lane.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use fabric_core::{ErrorKind, Fault, Result};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use crate::doorbell::Doorbell;
use crate::offer::{MAX_OFFERS, OfferState};
use crate::record::LINE;
use crate::ring::Memory;
use crate::sync::{AtomicU64, fence};

const SLOT_LEN: usize = 2048;

/// The size of a large ring: a multiple of every page size.
pub(crate) const LARGE_LEN: usize = 256 << 10;

/// The words that are not in a ring. Those that change at different times lie on different lines.
#[repr(C)]
pub(crate) struct Controls {
    pub data: Alone<Listener>,
    /// Wakes the sender.
    pub room: Alone<Doorbell>,
    pub sender: Alone<Talker>,
    receipts: Alone<Receipts>,
}

/// What a sender says beside its frames.
#[repr(C)]
pub(crate) struct Talker {
    /// Changes at each of its polls while it has memory exposed.
    pub pulse: AtomicU64,
    /// What it is interrupted by.
    pub interrupt_number: AtomicU64,
    pub offers: [OfferState; MAX_OFFERS],
    /// Changes when it takes back the regions that its peer has mapped.
    pub generation: AtomicU64,
    /// Whether it is using a region of its peer's.
    pub is_accessing: AtomicU64,
}

#[repr(C)]
struct Receipts {
    heads: [AtomicU64; 2],
}

/// What a sender reads for each frame.
#[repr(C)]
pub(crate) struct Listener {
    /// Wakes the receiver.
    pub bell: Doorbell,
    closed: AtomicU64,
}

impl Controls {
    /// Either the sender's next [`is_closed`](Self::is_closed) sees this, or the receiver's reads from now
    /// on see all that was written before that.
    pub fn close(&self) {
        self.data.0.closed.store(1, Relaxed);
        fence(SeqCst);
    }

    /// Whether the receiver has long closed. One that is closing now may be missed.
    #[inline(always)]
    pub fn seems_closed(&self) -> bool {
        self.data.0.closed.load(Relaxed) == 1
    }

    pub fn is_closed(&self) -> bool {
        fence(SeqCst);
        self.data.0.closed.load(Relaxed) != 0
    }
}

#[repr(C, align(64))]
pub(crate) struct Alone<T>(pub T);

fn large_ring_offset(index: usize) -> usize {
    page_size() + index * LARGE_LEN
}

fn memory_len() -> usize {
    large_ring_offset(2)
}

/// The first [`memory_len`] bytes of a memfd that cannot shrink.
struct Mapping(NonNull<u8>);

// SAFETY: it only owns the address range; whoever follows the pointer answers for the contents.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(file: BorrowedFd<'_>) -> rustix::io::Result<Arc<Self>> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { rustix::mm::mmap(ptr::null_mut(), memory_len(), access, MapFlags::SHARED, file, 0) }?;
        Ok(Arc::new(Self(NonNull::new(base.cast()).expect("the kernel never picks address 0"))))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whatever points into it is dropped with it.
        let _ = unsafe { rustix::mm::munmap(self.0.as_ptr().cast(), memory_len()) };
    }
}

fn cannot_map(error: Errno) -> Fault {
    Fault::system("cannot map shared memory", error)
}

/// One side's view of a lane. A clone is the same view.
#[derive(Clone)]
pub(crate) struct Lane {
    controls: NonNull<Controls>,
    mapping: Arc<Mapping>,
}

// SAFETY: the pointer is into a mapping that it keeps, and only atomics are reached through it.
unsafe impl Send for Lane {}

impl Lane {
    /// Makes a connection's memory. Returns the dialler's lane, and the file that the acceptor needs.
    pub fn create() -> Result<(Self, OwnedFd)> {
        let len = memory_len() as u64;
        // Going over this limit would raise SIGXFSZ.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < len) {
            let fault = Fault::value(ErrorKind::NoSpace, "the limit on file size", limit, "leaves no shared memory");
            return Err(fault.accepted(format!("at least {len} bytes")).remedy("raise it (ulimit -f)").into());
        }
        let create = || {
            let file = rustix::fs::memfd_create(c"rfabric-shm", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            rustix::fs::ftruncate(&file, len)?;
            rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            rustix::io::Result::Ok(fabric_core::system::above_stdio(file))
        };
        let file = create().map_err(|error| Fault::system("cannot create shared memory", error))?;
        Ok((Self::at(Mapping::new(file.as_fd()).map_err(cannot_map)?, 0), file))
    }

    /// Maps the memory that a dialler made, and returns the acceptor's lane. Memory whose use could raise
    /// a signal is refused, with the fault that `refusal` makes of its flaw.
    pub fn adopt(file: BorrowedFd<'_>, refusal: impl FnOnce(&str) -> Fault) -> Result<Self> {
        let flaw = if !rustix::fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            "is not sealed against shrinking"
        } else if !rustix::fs::fstatfs(file).is_ok_and(|system| system.f_type as u64 == libc::TMPFS_MAGIC as u64) {
            "is not made of ordinary pages"
        } else if rustix::fs::fstat(file).map_or(0, |status| status.st_size as usize) < memory_len() {
            "is too small"
        } else {
            match Mapping::new(file) {
                Ok(mapping) => return Ok(Self::at(mapping, 1)),
                Err(Errno::PERM | Errno::ACCESS) => "cannot be written",
                Err(error) => return Err(cannot_map(error).into()),
            }
        };
        Err(refusal(flaw).into())
    }

    /// The connection's other lane.
    pub fn opposite(&self) -> Self {
        Self::at(self.mapping.clone(), 1 - self.index())
    }

    fn at(mapping: Arc<Mapping>, index: usize) -> Self {
        // SAFETY: the index is 0 or 1, and a page has room for two slots.
        Self { controls: unsafe { mapping.0.add(index * SLOT_LEN) }.cast(), mapping }
    }

    fn index(&self) -> usize {
        usize::from(self.controls.cast() != self.mapping.0)
    }

    fn large_ring(&self) -> NonNull<u8> {
        // SAFETY: the mapping ends after the second large ring.
        unsafe { self.mapping.0.add(large_ring_offset(self.index())) }
    }

    #[inline(always)]
    pub fn controls(&self) -> &Controls {
        // SAFETY: they are mapped and aligned, and atomics are valid whatever the peer writes.
        unsafe { self.controls.as_ref() }
    }

    /// Those of the connection's other lane.
    #[inline(always)]
    pub fn opposite_controls(&self) -> &Controls {
        // SAFETY: as for this lane's. The two slots are the halves of an aligned block.
        unsafe { &*self.controls.as_ptr().map_addr(|address| address ^ SLOT_LEN) }
    }

    /// The small ring, in which the stream starts, and the large one.
    pub fn rings(&self) -> [Ring; 2] {
        let ring = |base, len: usize, which: usize| Ring {
            base,
            lines: len / LINE,
            head: NonNull::from(&self.controls().receipts.0.heads[which]),
            _mapping: self.mapping.clone(),
        };
        // SAFETY: the slot is larger than the controls.
        let small = unsafe { self.controls.add(1) }.cast();
        [ring(small, SLOT_LEN - size_of::<Controls>(), 0), ring(self.large_ring(), LARGE_LEN, 1)]
    }

    /// Frees the pages of the large ring in both processes. It reads as zeros afterwards.
    pub fn empty_large_ring(&self) {
        // SAFETY: the range stays mapped, and nothing here relies on its contents.
        let _ = unsafe { rustix::mm::madvise(self.large_ring().as_ptr().cast(), LARGE_LEN, Advice::LinuxRemove) };
    }
}

/// The memory of one of a lane's rings.
#[derive(Clone)]
pub(crate) struct Ring {
    base: NonNull<u8>,
    lines: usize,
    head: NonNull<AtomicU64>,
    _mapping: Arc<Mapping>,
}

// SAFETY: the pointers are into a mapping that it keeps.
unsafe impl Send for Ring {}

impl Ring {
    /// The address of a line.
    #[inline(always)]
    pub fn line(&self, line: usize) -> *mut u8 {
        self.base.as_ptr().wrapping_add(line * LINE)
    }

    pub fn is_large(&self) -> bool {
        self.lines == LARGE_LEN / LINE
    }
}

impl Memory for Ring {
    #[inline(always)]
    fn lines(&self) -> usize {
        self.lines
    }

    #[inline(always)]
    fn stamp(&self, line: usize) -> &AtomicU64 {
        debug_assert!(line < self.lines);
        // SAFETY: readers and writers keep to the ring's lines, which are mapped and aligned.
        unsafe { AtomicU64::from_ptr(self.line(line).cast()) }
    }

    #[inline(always)]
    fn head(&self) -> &AtomicU64 {
        // SAFETY: it is among the lane's controls.
        unsafe { self.head.as_ref() }
    }
}
