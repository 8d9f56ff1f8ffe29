//! What a completion queue reports, and the caller's room for it.

use std::marker::PhantomData;

use crate::{Addr, Address, CompletionFlags, Context, Error};

/// A finished operation, laid out as `struct fi_cq_tagged_entry`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Completion {
    /// The word that the operation was posted with.
    pub context: Context,
    /// The kind of operation.
    pub flags: CompletionFlags,
    /// The number of bytes received.
    pub len: usize,
    /// The address at which a received message starts.
    pub buffer: usize,
    /// The sender's word, under [`CompletionFlags::REMOTE_CQ_DATA`].
    pub data: u64,
    /// The tag of a received message.
    pub tag: u64,
}

/// A failed operation.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The operation, as far as it got.
    pub completion: Completion,
    /// The number of bytes that did not fit a receive.
    pub overflow: usize,
    /// The sender of a received message, if known.
    pub source: Addr,
    /// The sender's address, where its being unknown is the failure: see [`Caps::SOURCE_ERR`](crate::Caps).
    pub stranger: Option<Box<Address>>,
    /// What went wrong.
    pub error: Error,
}

/// The caller's array of completions, which a provider fills from the front.
///
/// Each of C's entry formats is a prefix of [`Completion`], so one writer serves them all.
#[derive(Debug)]
pub struct Entries<'a> {
    first: *mut u8,
    stride: usize,
    capacity: usize,
    len: usize,
    sources: *mut Addr,
    borrowed: PhantomData<&'a mut [Completion]>,
}

impl<'a> Entries<'a> {
    /// Room in a slice.
    #[inline]
    pub fn new(room: &'a mut [Completion]) -> Self {
        // SAFETY: the slice is borrowed for 'a and holds that many whole entries.
        unsafe { Self::from_raw(room.as_mut_ptr().cast(), size_of::<Completion>(), room.len(), std::ptr::null_mut()) }
    }

    /// Room in a slice, with a second one for the sender of each message.
    #[inline]
    pub fn with_sources(room: &'a mut [Completion], sources: &'a mut [Addr]) -> Self {
        Self { capacity: room.len().min(sources.len()), sources: sources.as_mut_ptr(), ..Self::new(room) }
    }

    /// Room for `capacity` entries of `stride` bytes.
    ///
    /// # Safety
    ///
    /// `stride` is the size of one of C's four entry formats. For `'a`, `first` can be written for
    /// `capacity` entries, and `sources` is null or can be written for `capacity` addresses.
    #[inline]
    pub unsafe fn from_raw(first: *mut u8, stride: usize, capacity: usize, sources: *mut Addr) -> Self {
        Self { first, stride, capacity, len: 0, sources, borrowed: PhantomData }
    }

    /// The number of entries written.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether none was written.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The number of entries that still fit.
    #[inline]
    pub fn room(&self) -> usize {
        self.capacity - self.len
    }

    /// Whether the caller asked who sent each message.
    #[inline]
    pub fn wants_sources(&self) -> bool {
        !self.sources.is_null()
    }

    /// Adds as many entries as fit, for a caller that [wants no sources](Self::wants_sources), and gives their number.
    #[inline(always)]
    #[doc(hidden)]
    pub fn extend<'c>(&mut self, completions: impl Iterator<Item = &'c Completion>) -> usize {
        #[inline(always)]
        unsafe fn copy<'c, const STRIDE: usize>(
            to: *mut u8,
            completions: impl Iterator<Item = &'c Completion>,
        ) -> usize {
            completions.fold(0, |count, completion| {
                // SAFETY: the caller vouches for the room, and no format is longer than a completion.
                unsafe {
                    to.add(count * STRIDE).copy_from_nonoverlapping(std::ptr::from_ref(completion).cast(), STRIDE)
                };
                count + 1
            })
        }
        let (to, completions) = (self.first.wrapping_add(self.len * self.stride), completions.take(self.room()));
        // SAFETY: no more are taken than there is room for, in the constructor's format.
        let count = unsafe {
            match self.stride {
                48 => copy::<48>(to, completions),
                40 => copy::<40>(to, completions),
                24 => copy::<24>(to, completions),
                _ => copy::<8>(to, completions),
            }
        };
        self.len += count;
        count
    }

    /// Adds an entry.
    ///
    /// # Panics
    ///
    /// If there is no [`room`](Self::room).
    #[inline]
    pub fn push(&mut self, completion: &Completion, source: Addr) {
        assert!(self.len < self.capacity, "no room for a completion");
        let from = std::ptr::from_ref(completion).cast::<u8>();
        // SAFETY: `len` is below the capacity that the constructor vouched for, and no format is
        // longer than a completion.
        unsafe {
            let to = self.first.add(self.len * self.stride);
            // Constant lengths become a few moves instead of a call.
            match self.stride {
                48 => to.copy_from_nonoverlapping(from, 48),
                40 => to.copy_from_nonoverlapping(from, 40),
                24 => to.copy_from_nonoverlapping(from, 24),
                _ => to.copy_from_nonoverlapping(from, 8),
            }
            if self.wants_sources() {
                self.sources.add(self.len).write_unaligned(source);
            }
        }
        self.len += 1;
    }
}
