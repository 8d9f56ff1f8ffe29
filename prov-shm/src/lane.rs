//! The shared memory of one direction between two endpoints.
//!
//! A *lane* is a slot of 1 KiB, which holds the controls and a small ring, and a large ring that is
//! touched only while the lane is busy. The sender makes lanes a *block* at a time: one sealed
//! memfd, whose first page holds their slots.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use fabric_core::{ErrorKind, Fault, Result};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use crate::doorbell::Doorbell;
use crate::record::LINE;
use crate::ring::Memory;
use crate::sync::{AtomicU64, fence};

const SLOT_LEN: usize = 1024;

/// The size of a large ring: a multiple of every page size.
pub(crate) const LARGE_LEN: usize = 256 << 10;

/// The words that are not in a ring. Those that change at different times lie on different lines.
#[repr(C)]
pub(crate) struct Controls {
    /// Wakes the receiver.
    pub data: Alone<Doorbell>,
    /// Wakes the sender.
    pub room: Alone<Doorbell>,
    /// Changes at each of the sender's polls while it has memory exposed.
    pub pulse: Alone<AtomicU64>,
    receipts: Alone<Receipts>,
}

#[repr(C)]
struct Receipts {
    heads: [AtomicU64; 2],
    closed: AtomicU64,
    farewell: AtomicU64,
}

/// Why one side of a lane is about to hang up, if that is not its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Farewell {
    /// It is being suspended.
    Suspended = 1,
    /// The lane's sender was restored to a state older than the receiver has seen.
    Outdated = 2,
    /// The lane continues something that the receiver knows nothing of.
    Unknown = 3,
    /// The two do not have the same key.
    WrongKey = 4,
}

impl Controls {
    /// Tells the sender that nothing more will be read.
    pub fn close(&self) {
        self.receipts.0.closed.store(1, Relaxed);
    }

    pub fn is_closed(&self) -> bool {
        self.receipts.0.closed.load(Relaxed) != 0
    }

    /// Either the other side's next [`farewell`](Self::farewell) sees this, or this side sees all
    /// that was written before that.
    pub fn bid(&self, farewell: Farewell) {
        self.receipts.0.farewell.fetch_max(farewell as u64, SeqCst);
        fence(SeqCst);
    }

    pub fn farewell(&self) -> Option<Farewell> {
        fence(SeqCst);
        let said = self.receipts.0.farewell.load(SeqCst);
        let known = [Farewell::Suspended, Farewell::Outdated, Farewell::Unknown, Farewell::WrongKey];
        known.into_iter().find(|&known| known as u64 == said)
    }

    /// Whether the receiver has finished with any record.
    pub fn has_been_read(&self) -> bool {
        self.receipts.0.heads.iter().any(|head| head.load(Relaxed) > 0)
    }
}

#[repr(C, align(64))]
pub(crate) struct Alone<T>(pub T);

fn lanes_per_block() -> usize {
    page_size() / SLOT_LEN
}

fn large_ring_offset(index: usize) -> usize {
    page_size() + index * LARGE_LEN
}

/// Part of a memfd that cannot shrink, or memory of this process alone.
struct Mapping {
    base: NonNull<u8>,
    len: usize,
    is_shared: bool,
}

// SAFETY: it only owns the address range; whoever follows the pointer answers for the contents.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(file: BorrowedFd<'_>, offset: usize, len: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { rustix::mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, offset as u64) };
        let base = base.map_err(|error| Fault::system("cannot map shared memory", error))?;
        Ok(Self::at(base, len, true))
    }

    fn private(len: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { rustix::mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) };
        Ok(Self::at(base.map_err(|error| Fault::system("cannot map memory for a lane", error))?, len, false))
    }

    fn at(base: *mut std::ffi::c_void, len: usize, is_shared: bool) -> Self {
        Self { base: NonNull::new(base.cast()).expect("the kernel never picks address 0"), len, is_shared }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whatever points into it is dropped with it.
        let _ = unsafe { rustix::mm::munmap(self.base.as_ptr().cast(), self.len) };
    }
}

/// What the receiver needs in order to map a lane.
pub(crate) struct Deed {
    pub file: Arc<OwnedFd>,
    pub index: usize,
}

/// Hands out lanes. None is used twice, so a former peer can never disturb a later one.
#[derive(Default)]
pub(crate) struct Lanes {
    block: Option<(Deed, Arc<Mapping>)>,
}

impl Lanes {
    pub fn allocate(&mut self) -> Result<(Lane, Deed)> {
        let (deed, slots) = self.block.take().map_or_else(new_block, Ok)?;
        let lane = Lane::with_slots(slots.clone(), deed.file.as_fd(), deed.index)?;
        if deed.index + 1 < lanes_per_block() {
            self.block = Some((Deed { file: deed.file.clone(), index: deed.index + 1 }, slots));
        }
        Ok((lane, deed))
    }
}

fn new_block() -> Result<(Deed, Arc<Mapping>)> {
    let len = large_ring_offset(lanes_per_block()) as u64;
    // Going over this limit would raise SIGXFSZ.
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < len) {
        let fault = Fault::value(ErrorKind::NoSpace, "the limit on file size", limit, "leaves no shared memory");
        return Err(fault.accepted(format!("at least {len} bytes")).remedy("raise it (ulimit -f)").into());
    }
    let create = || {
        let file = rustix::fs::memfd_create(c"rfabric-shm", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, len)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        rustix::io::Result::Ok(file)
    };
    let file = create().map_err(|error| Fault::system("cannot create shared memory", error))?;
    let slots = Mapping::new(file.as_fd(), 0, page_size())?;
    Ok((Deed { file: Arc::new(file), index: 0 }, Arc::new(slots)))
}

/// One side's view of a lane. A clone is the same view.
#[derive(Clone)]
pub(crate) struct Lane {
    controls: NonNull<Controls>,
    mappings: Arc<Mappings>,
}

struct Mappings {
    large: Mapping,
    _slots: Arc<Mapping>,
}

// SAFETY: the pointer is into a mapping that it keeps, and only atomics are reached through it.
unsafe impl Send for Lane {}

impl Lane {
    /// Maps a lane that a peer made, unless touching it could raise a signal.
    pub fn adopt(file: BorrowedFd<'_>, index: usize) -> Result<Self> {
        let refuse =
            |what: &str| Err(Fault::new(ErrorKind::Protocol, format!("the peer's shared memory {what}")).into());
        if !rustix::fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return refuse("is not sealed against shrinking");
        }
        if !rustix::fs::fstatfs(file).is_ok_and(|system| system.f_type as u64 == libc::TMPFS_MAGIC as u64) {
            return refuse("is not made of ordinary pages");
        }
        let len = rustix::fs::fstat(file).map_or(0, |status| status.st_size as usize);
        if index >= lanes_per_block() || len < large_ring_offset(index + 1) {
            return refuse("is too small");
        }
        Self::with_slots(Arc::new(Mapping::new(file, 0, page_size())?), file, index)
    }

    /// An empty lane that no other process has, to stand in while there is no peer to share one with.
    pub fn private() -> Result<Self> {
        let (slots, large) = (Arc::new(Mapping::private(page_size())?), Mapping::private(LARGE_LEN)?);
        Ok(Self { controls: slots.base.cast(), mappings: Arc::new(Mappings { large, _slots: slots }) })
    }

    pub fn is_shared(&self) -> bool {
        self.mappings.large.is_shared
    }

    /// Gives this empty lane the records and the heads of `original`, whose sender is the caller.
    pub fn copy_from(&self, original: &Self, with_large_ring: bool) {
        for (to, from) in self.rings().iter().zip(original.rings()).filter(|(to, _)| with_large_ring || !to.is_large())
        {
            // SAFETY: both have that many lines, which only their sender writes. They are separate mappings.
            unsafe { to.line(0).copy_from_nonoverlapping(from.line(0), to.lines * LINE) };
        }
        for (to, from) in self.controls().receipts.0.heads.iter().zip(&original.controls().receipts.0.heads) {
            to.store(from.load(Relaxed), Relaxed);
        }
    }

    fn with_slots(slots: Arc<Mapping>, file: BorrowedFd<'_>, index: usize) -> Result<Self> {
        let large = Mapping::new(file, large_ring_offset(index), LARGE_LEN)?;
        // SAFETY: both callers keep `index` below the number of slots in the page.
        let controls = unsafe { slots.base.add(index * SLOT_LEN) }.cast();
        Ok(Self { controls, mappings: Arc::new(Mappings { large, _slots: slots }) })
    }

    #[inline(always)]
    pub fn controls(&self) -> &Controls {
        // SAFETY: they are mapped and aligned, and atomics are valid whatever the peer writes.
        unsafe { self.controls.as_ref() }
    }

    /// The small ring, in which the stream starts, and the large one.
    pub fn rings(&self) -> [Ring; 2] {
        let ring = |base, len: usize, which: usize| Ring {
            base,
            lines: len / LINE,
            head: NonNull::from(&self.controls().receipts.0.heads[which]),
            _mappings: self.mappings.clone(),
        };
        // SAFETY: the slot is larger than the controls.
        let small = unsafe { self.controls.add(1) }.cast();
        [ring(small, SLOT_LEN - size_of::<Controls>(), 0), ring(self.mappings.large.base, LARGE_LEN, 1)]
    }

    /// Its rings, starting with the one of the same kind as `first`.
    pub fn rings_from(&self, first: &Ring) -> [Ring; 2] {
        let [small, large] = self.rings();
        if first.is_large() { [large, small] } else { [small, large] }
    }

    /// Frees the pages of the large ring in both processes. It reads as zeros afterwards.
    pub fn empty_large_ring(&self) {
        // SAFETY: the range stays mapped, and nothing here relies on its contents.
        let _ =
            unsafe { rustix::mm::madvise(self.mappings.large.base.as_ptr().cast(), LARGE_LEN, Advice::LinuxRemove) };
    }
}

/// The memory of one of a lane's rings.
pub(crate) struct Ring {
    base: NonNull<u8>,
    lines: usize,
    head: NonNull<AtomicU64>,
    _mappings: Arc<Mappings>,
}

// SAFETY: the pointers are into mappings that it keeps.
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
