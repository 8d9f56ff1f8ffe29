//! Memory that is either the application's or an operation's, and never both.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use fabric_core::{self as raw, Access, Descriptor, IoVec, MrMode, RegionAttr, Result};
use rustix_futex_sync::Mutex;
use slab::Slab;

use crate::inflight::Flight;
use crate::memory::Allocation;

/// Bytes for a transfer. It is a `[u8]` to its owner, and an operation takes it by value and gives
/// it back, so that nobody can touch it in between.
///
/// Keep buffers and use them again: making one allocates, and on some networks registers memory.
pub struct Buffer(pub(crate) Arc<Slot>);

/// A buffer's memory. Only whoever has the [`Buffer`] touches the bytes; others may keep the slot
/// to follow its flight.
pub(crate) struct Slot {
    start: NonNull<u8>,
    capacity: usize,
    len: AtomicUsize,
    pub(crate) descriptor: Descriptor,
    pub(crate) pool: Arc<Pool>,
    pub(crate) flight: Flight,
    key: usize,
    /// Before the bytes, so that it closes before they are freed.
    _region: Option<raw::Region>,
    _storage: Storage,
}

pub(crate) enum Storage {
    Vec(Vec<u8>),
    Pages(Allocation),
}

// SAFETY: `start` points into `_storage`, and the one `Buffer` guards it as a `Vec` would.
unsafe impl Send for Slot {}
// SAFETY: as above.
unsafe impl Sync for Slot {}

/// A domain with the list of its buffers, in which a closing endpoint finds those that it still has.
#[derive(Debug)]
pub(crate) struct Pool {
    pub(crate) domain: raw::Domain,
    slots: Mutex<Slab<Weak<Slot>>>,
    next_key: AtomicU64,
}

impl Pool {
    pub(crate) fn new(domain: raw::Domain) -> Self {
        Self { domain, slots: Mutex::default(), next_key: 1.into() }
    }

    pub(crate) fn slots(&self) -> Vec<Arc<Slot>> {
        self.slots.lock().iter().filter_map(|(_, slot)| slot.upgrade()).collect()
    }

    /// Registers memory for local transfers, where the domain wants that.
    ///
    /// # Safety
    ///
    /// The bytes can be read, and written if they are `writable`, until the result is dropped.
    pub(crate) unsafe fn register(&self, bytes: IoVec, writable: bool) -> Result<Option<raw::Region>> {
        let pins = self.domain.info().domain.mr_mode.expanded().intersects(MrMode::LOCAL | MrMode::ALLOCATED);
        if !pins || bytes.len == 0 {
            return Ok(None);
        }
        let access =
            Access::SEND | Access::WRITE | if writable { Access::RECV | Access::READ } else { Access::empty() };
        let requested_key = self.next_key.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise is the one that is needed, and no peer has access.
        unsafe {
            self.domain.register(&RegionAttr { segments: &[bytes], access, requested_key, ..RegionAttr::default() })
        }
        .map(Some)
    }
}

impl Buffer {
    pub(crate) fn new(pool: &Arc<Pool>, mut storage: Storage) -> Result<Self> {
        let bytes = match &mut storage {
            Storage::Vec(bytes) => IoVec { base: bytes.as_mut_ptr(), len: bytes.len() },
            Storage::Pages(pages) => pages.bytes,
        };
        // SAFETY: the slot keeps the bytes in place until the region has closed.
        let region = unsafe { pool.register(bytes, true) }?;
        Ok(Self::from_parts(pool, bytes, region, storage))
    }

    /// One with no bytes, for an operation that uses a view's.
    pub(crate) fn empty(pool: &Arc<Pool>) -> Self {
        Self::from_parts(pool, IoVec::from(&[][..]), None, Storage::Vec(Vec::new()))
    }

    fn from_parts(pool: &Arc<Pool>, bytes: IoVec, region: Option<raw::Region>, storage: Storage) -> Self {
        Self(Arc::new_cyclic(|slot| Slot {
            start: NonNull::new(bytes.base).unwrap_or(NonNull::dangling()),
            capacity: bytes.len,
            len: bytes.len.into(),
            descriptor: region.as_ref().map_or(Descriptor::default(), raw::Region::descriptor),
            pool: pool.clone(),
            flight: Flight::default(),
            key: pool.slots.lock().insert(slot.clone()),
            _region: region,
            _storage: storage,
        }))
    }

    /// The most bytes that it can hold, which is what a receive may fill.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    /// Makes it the first `len` bytes of its memory. Bytes that come back into view keep their values.
    ///
    /// # Panics
    ///
    /// If `len` is more than the [`capacity`](Self::capacity).
    #[inline]
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity(), "a buffer of {} bytes cannot hold {len}", self.capacity());
        self.0.len.store(len, Relaxed);
    }

    /// Makes it a copy of `bytes`.
    ///
    /// # Panics
    ///
    /// If they are more than the [`capacity`](Self::capacity).
    #[inline]
    pub fn fill_from(&mut self, bytes: &[u8]) {
        self.set_len(bytes.len());
        self.copy_from_slice(bytes);
    }

    /// All of its memory, for a provider to use while an operation has the buffer.
    #[inline]
    pub(crate) fn whole(&self) -> IoVec {
        IoVec { base: self.0.start.as_ptr(), len: self.0.capacity }
    }

    /// As [`whole`](Self::whole), up to the length.
    #[inline]
    pub(crate) fn used(&self) -> IoVec {
        IoVec { base: self.0.start.as_ptr(), len: self.0.len.load(Relaxed) }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.pool.slots.lock().remove(self.key);
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let IoVec { base, len } = self.used();
        // SAFETY: all bytes up to the capacity are initialized, and no operation has them.
        unsafe { std::slice::from_raw_parts(base, len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let IoVec { base, len } = self.used();
        // SAFETY: as for `deref`, and a slot has one buffer at a time.
        unsafe { std::slice::from_raw_parts_mut(base, len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len()).field("capacity", &self.capacity()).finish()
    }
}
