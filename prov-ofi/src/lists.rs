//! The arrays that describe one transfer, in C's layout.

use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut;

use fabric_abi::{fi_ioc, fi_rma_ioc, fi_rma_iov, iovec};
use fabric_core::{Buffers, Descriptor, RemoteSpan};
use smallvec::SmallVec;

/// Local memory, counted in elements. With elements of one byte, an `fi_ioc` is an `iovec`.
#[derive(Default)]
pub struct Segments {
    segments: SmallVec<[fi_ioc; 4]>,
    descriptors: SmallVec<[*mut c_void; 4]>,
    count: usize,
}

impl Segments {
    #[inline]
    pub fn new(buffers: &Buffers<'_>, element_size: usize) -> Self {
        let mut list = Self { count: buffers.segments().len(), ..Self::default() };
        for (index, segment) in buffers.segments().iter().enumerate() {
            list.push(
                fi_ioc { addr: segment.base.cast(), count: segment.len / element_size },
                buffers.descriptor(index),
            );
        }
        if list.count == 0 {
            // Some providers look at the first member of an empty list.
            list.push(fi_ioc::default(), Descriptor::default());
        }
        list
    }

    /// The operand of `FI_ATOMIC_READ`, which has a count and no memory.
    pub fn unbacked(count: usize) -> Self {
        let mut list = Self { count: 1, ..Self::default() };
        list.push(fi_ioc { count, ..fi_ioc::default() }, Descriptor::default());
        list
    }

    #[inline]
    fn push(&mut self, segment: fi_ioc, descriptor: Descriptor) {
        self.segments.push(segment);
        self.descriptors.push(with_exposed_provenance_mut(descriptor.0));
    }

    pub fn ioc(&self) -> *mut fi_ioc {
        self.segments.as_ptr().cast_mut()
    }

    pub fn iov(&self) -> *const iovec {
        self.segments.as_ptr().cast()
    }

    pub fn desc(&self) -> *mut *mut c_void {
        self.descriptors.as_ptr().cast_mut()
    }

    pub fn count(&self) -> usize {
        self.count
    }
}

/// A peer's memory, counted in elements. With elements of one byte, an `fi_rma_ioc` is an `fi_rma_iov`.
pub struct Spans {
    spans: SmallVec<[fi_rma_ioc; 4]>,
    count: usize,
}

impl Spans {
    #[inline]
    pub fn new(remote: &[RemoteSpan], element_size: usize) -> Self {
        let to_c = |span: &RemoteSpan| fi_rma_ioc { addr: span.address, count: span.len / element_size, key: span.key };
        let spans = remote.iter().map(to_c).chain(remote.is_empty().then(fi_rma_ioc::default)).collect();
        Self { spans, count: remote.len() }
    }

    pub fn ioc(&self) -> *const fi_rma_ioc {
        self.spans.as_ptr()
    }

    pub fn iov(&self) -> *const fi_rma_iov {
        self.spans.as_ptr().cast()
    }

    pub fn count(&self) -> usize {
        self.count
    }
}

// SAFETY: these are only addresses, which nothing here follows.
unsafe impl Send for Segments {}
// SAFETY: as above.
unsafe impl Sync for Segments {}
