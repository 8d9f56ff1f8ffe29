//! Memory that transfers and peers use in place, and who keeps it alive.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;
use fabric_core::{self as raw, Descriptor, ErrorKind, Fault, IoVec, Result};
use futures_channel::oneshot;

use crate::buffer::Pool;

/// Zeros that start at a page boundary.
pub(crate) struct Allocation {
    pub(crate) bytes: IoVec,
    block: Option<(NonNull<u8>, Layout)>,
}

// SAFETY: it owns its block, as a `Vec` would.
unsafe impl Send for Allocation {}

impl Allocation {
    /// From this size on, an allocator has zeros for nothing, unless it is asked to align them.
    const LARGE: usize = 128 << 10;

    /// A refusal where `vec!` would abort.
    pub(crate) fn zeroed(len: usize) -> Result<Self> {
        let page = rustix::param::page_size();
        if len == 0 {
            return Ok(Self { bytes: IoVec { base: std::ptr::without_provenance_mut(page), len }, block: None });
        }
        let refusal = || Fault::value(ErrorKind::NoMemory, "len", len, "is more than can be allocated");
        let (size, align) = if len < Self::LARGE { (len, page) } else { (len.saturating_add(page), 1) };
        let layout = Layout::from_size_align(size, align).map_err(|_| refusal())?;
        // SAFETY: the size is not zero.
        let block = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(refusal)?;
        let base = block.as_ptr().map_addr(|addr| addr.next_multiple_of(page));
        Ok(Self { bytes: IoVec { base, len }, block: Some((block, layout)) })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some((block, layout)) = self.block {
            // SAFETY: it was allocated with this layout.
            unsafe { alloc::dealloc(block.as_ptr(), layout) };
        }
    }
}

/// A value of the program's whose bytes are in use. Nothing touches or moves it until the drop sends it home.
pub(crate) struct Loan<M> {
    value: NonNull<M>,
    home: Option<oneshot::Sender<Box<M>>>,
}

// SAFETY: it owns the value, as a `Box` would.
unsafe impl<M: Send> Send for Loan<M> {}

impl<M: AsMut<[u8]>> Loan<M> {
    /// Also gives the bytes, which are borrowed from the value for as long as the loan lasts, and its way home.
    pub(crate) fn new(value: M) -> (Self, IoVec, oneshot::Receiver<Box<M>>) {
        let (home, homecoming) = oneshot::channel();
        let mut loan = Self { value: NonNull::from(Box::leak(Box::new(value))), home: Some(home) };
        // SAFETY: this is the only reference that is made before the drop.
        let bytes = IoVec::from(unsafe { loan.value.as_mut() }.as_mut());
        (loan, bytes, homecoming)
    }
}

impl<M> Drop for Loan<M> {
    fn drop(&mut self) {
        // SAFETY: it is the box that was leaked, and whoever had its bytes has let go of the loan.
        let value = unsafe { Box::from_raw(self.value.as_ptr()) };
        if let Some(home) = self.home.take() {
            // If nobody waits for it, it is dropped.
            _ = home.send(value);
        }
    }
}

/// Bytes that stay valid and in place while any view has them.
pub(crate) struct Memory {
    pub(crate) bytes: IoVec,
    /// If so, they may change at any moment, and no plain reference to them is ever made. If not, they never change.
    pub(crate) is_writable: bool,
    pub(crate) descriptor: Descriptor,
    pub(crate) pool: Arc<Pool>,
    /// Before the owner, so that it closes first.
    _registration: Option<raw::Region>,
    _owner: Box<dyn Send>,
}

// SAFETY: the owner is only ever dropped, and the bytes are immutable or reached by atomics and by the provider.
unsafe impl Sync for Memory {}

impl Memory {
    pub(crate) fn immutable(pool: &Arc<Pool>, bytes: Bytes) -> Result<Arc<Self>> {
        // SAFETY: what a `Bytes` shows stays in place and unchanged.
        unsafe { Self::new(pool, IoVec::from(&bytes[..]), false, Box::new(bytes)) }
    }

    /// # Safety
    ///
    /// The bytes are initialized, and until `owner` is dropped they can be read. If they are `writable`, they can
    /// be written too and nothing else refers to them; otherwise nothing changes them.
    pub(crate) unsafe fn new(
        pool: &Arc<Pool>,
        bytes: IoVec,
        writable: bool,
        owner: Box<dyn Send>,
    ) -> Result<Arc<Self>> {
        // SAFETY: the registration closes before the owner is dropped.
        let registration = unsafe { pool.register(bytes, writable) }?;
        Ok(Arc::new(Self {
            bytes,
            is_writable: writable,
            descriptor: registration.as_ref().map_or(Descriptor::default(), raw::Region::descriptor),
            pool: pool.clone(),
            _registration: registration,
            _owner: owner,
        }))
    }
}
