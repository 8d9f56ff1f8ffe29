//! A peer's region, mapped into this process.
//!
//! A peer that shrank the memory would have this process killed at its next access. So only two kinds are mapped: a
//! memfd that is sealed against that, and memory that this process maps already.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use fabric_core::{Access, RemoteSpan};
use fabric_engine::carrier::MappableRegion;
use rustix::mm::{Advice, MapFlags, MremapFlags, ProtFlags};
use rustix::param::page_size;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::maps::{self, FileId, SharedMapping};

/// A target's word that a region may be mapped.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Grant {
    pub key: u64,
    /// It holds while the target's lane has this one.
    pub generation: u64,
    rights: u64,
    /// What the application calls the first byte.
    base: u64,
    len: u64,
    file: FileId,
    offset: u64,
}

impl Grant {
    /// Also gives the memory's file, if a peer that does not map it already can have it.
    pub fn new(key: u64, generation: u64, region: MappableRegion) -> Option<(Self, Option<OwnedFd>)> {
        let MappableRegion { memory, base, rights, .. } = region;
        let locate = |it: SharedMapping| Some((it.offset_of(memory.base.addr(), memory.len)?, it));
        let (offset, mapping) = SharedMapping::all().into_iter().find_map(locate)?;
        let rights = if mapping.is_writable { rights } else { rights - Access::REMOTE_WRITE }.bits();
        let grant = Self { key, generation, rights, base, len: memory.len as u64, file: mapping.file, offset };
        Some((grant, mapping.file.find_sealed()))
    }
}

pub(crate) struct Window {
    pub key: u64,
    rights: Access,
    base: u64,
    len: u64,
    /// The region starts this far into the pages.
    skip: usize,
    pages: Pages,
}

struct Pages(NonNull<u8>, usize);

// SAFETY: it only owns the address range; whoever follows the pointer answers for the contents.
unsafe impl Send for Pages {}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and no pointer into it outlasts an access.
        _ = unsafe { rustix::mm::munmap(self.0.as_ptr().cast(), self.1) };
    }
}

impl Window {
    pub fn open(grant: &Grant, file: Option<BorrowedFd<'_>>) -> Option<Self> {
        let (rights, skip) = (Access::from_bits_truncate(grant.rights), (grant.offset % page_size() as u64) as usize);
        let len = usize::try_from(grant.len).ok().filter(|&len| len > 0)?.checked_add(skip)?;
        let (offset, writes) = (grant.offset - skip as u64, rights.contains(Access::REMOTE_WRITE));
        let pages = file.and_then(|file| Pages::map(file, offset, len, writes));
        let pages = pages.or_else(|| Pages::duplicate(grant.file, offset, len, writes))?;
        Some(Self { key: grant.key, rights, base: grant.base, len: grant.len, skip, pages })
    }

    /// Where `span` is here, if all of it may be used with these `rights`.
    #[inline(always)]
    pub fn locate(&self, span: RemoteSpan, rights: Access) -> Option<*mut u8> {
        let offset = span.address.checked_sub(self.base)?;
        let is_allowed = self.rights.contains(rights) && offset.checked_add(span.len as u64)? <= self.len;
        is_allowed.then(|| self.pages.0.as_ptr().wrapping_add(self.skip + offset as usize))
    }
}

impl Pages {
    fn map(file: BorrowedFd<'_>, offset: u64, len: usize, writes: bool) -> Option<Self> {
        let end = offset.checked_add(len as u64).filter(|_| maps::is_sealed(file))?;
        rustix::fs::fstat(file.as_fd()).ok().filter(|status| end <= status.st_size as u64)?;
        let access = if writes { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { rustix::mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, offset) };
        Some(Self(NonNull::new(base.ok()?.cast())?, len))
    }

    /// A second mapping, because the application may remove its own.
    fn duplicate(file: FileId, offset: u64, len: usize, writes: bool) -> Option<Self> {
        let places = || {
            let fitting =
                SharedMapping::all().into_iter().filter(move |it| it.file == file && (it.is_writable || !writes));
            fitting.filter_map(move |it| it.address_of(offset, len))
        };
        let original = ptr::with_exposed_provenance_mut(places().next()?);
        // SAFETY: with an old size of 0 the kernel changes no mapping, and picks an unused address.
        let base = unsafe { rustix::mm::mremap(original, 0, len, MremapFlags::MAYMOVE) };
        let pages = Self(NonNull::new(base.ok()?.cast())?, len);
        // SAFETY: it changes no contents. A daemon goes on with this mapping, whatever the original was advised.
        unsafe { rustix::mm::madvise(pages.0.as_ptr().cast(), len, Advice::LinuxDoFork) }.ok()?;
        // Another thread may have put something else in the original's place.
        places().any(|address| address == pages.0.addr().get()).then_some(pages)
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, SealFlags};

    use super::*;

    #[test]
    fn memory_that_could_raise_a_signal_is_not_mapped() {
        let file = rustix::fs::memfd_create("test", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&file, 1 << 16).unwrap();
        let (id, rights) = (FileId::of(file.as_fd()).unwrap(), Access::REMOTE_WRITE.bits());
        let opens = |offset, len| {
            Window::open(&Grant { key: 1, generation: 0, rights, base: 0, len, file: id, offset }, Some(file.as_fd()))
                .is_some()
        };
        assert!(!opens(0, 8) && id.find_sealed().is_none());
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
        assert!(opens(100, (1 << 16) - 100) && id.find_sealed().is_some());
        for (offset, len) in [(101, (1 << 16) - 100), (0, 0), (8, u64::MAX), (u64::MAX, 8)] {
            assert!(!opens(offset, len), "{len} bytes at {offset}");
        }
        rustix::fs::fcntl_lock(&file, rustix::fs::FlockOperation::LockShared).unwrap();
        assert!(id.find_sealed().is_none(), "closing the copy would release the lock");
    }
}
