//! A range of memory for transfers to use in place.

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use bytes::Bytes;
use fabric_core::{ErrorKind, Fault, IoVec, Result};

use crate::Domain;
use crate::memory::Memory;
use crate::wording::Called;

/// A range of [shared bytes](Domain::share) or of a [region](crate::Region::view), for transfers to use with no copy.
///
/// Cloning and slicing cost a reference count. Each operation keeps the memory alive until it has finished, whatever
/// becomes of the view and of the operation's handle. A view has no way to read or write the bytes, so any number of
/// transfers may use them at once.
#[derive(Clone)]
pub struct View {
    pub(crate) memory: Arc<Memory>,
    pub(crate) bytes: IoVec,
}

impl Domain {
    /// Takes bytes that will not change, to be sent, written to peers and [exposed for reading](crate::Endpoint::expose_shared)
    /// with no copy: a `Vec`, a `Box`, a `bytes::Bytes`, an `Arc<[u8]>` or a mapping of a file.
    ///
    /// They are dropped with their last view and operation. To keep them as well, pass a clone of a `Bytes` or an `Arc`.
    pub fn share(&self, bytes: impl AsRef<[u8]> + Send + 'static) -> Result<View> {
        Memory::immutable(&self.pool, Bytes::from_owner(bytes)).map(View::new).called("share")
    }
}

impl View {
    pub(crate) fn new(memory: Arc<Memory>) -> Self {
        Self { bytes: memory.bytes, memory }
    }

    /// Its number of bytes.
    pub fn len(&self) -> usize {
        self.bytes.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.bytes.len == 0
    }

    /// The part in `range`.
    ///
    /// # Panics
    ///
    /// If that reaches beyond the view.
    #[must_use]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        let bytes =
            self.part(start, end).unwrap_or_else(|| panic!("{start}..{end} is no part of {} bytes", self.len()));
        Self { memory: self.memory.clone(), bytes }
    }

    #[inline]
    pub(crate) fn part(&self, start: usize, end: usize) -> Option<IoVec> {
        (start <= end && end <= self.len())
            .then(|| IoVec { base: self.bytes.base.wrapping_add(start), len: end - start })
    }

    /// Whether a transfer of `domain` can use it, and if it `is_filled`, write to it.
    pub(crate) fn check(&self, domain: &Domain, is_filled: bool) -> Result<()> {
        if !Arc::ptr_eq(&self.memory.pool, &domain.pool) {
            let fault = Fault::new(ErrorKind::WrongDomain, "the view belongs to another domain");
            return Err(fault.remedy("make it with this endpoint or with its domain").into());
        }
        if is_filled && !self.memory.is_writable {
            let fault = Fault::new(ErrorKind::AccessDenied, "the view is of shared bytes, which cannot be written");
            return Err(fault.remedy("use a buffer, or the view of a region").into());
        }
        Ok(())
    }
}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View").field("len", &self.len()).field("is_writable", &self.memory.is_writable).finish()
    }
}
