//! The pool that enabling registers, for reads that are not aligned and for what atomics fetch.

use std::cell::UnsafeCell;

use fabric_core::{Error, Fault, Result};

use crate::DomainOps;
use crate::memory::{LOCAL_WRITE, Lease};
use crate::ugni::Local;

pub(super) const BUFFER_LEN: usize = 64;
const BUFFERS: usize = 128;

#[repr(align(4096))]
struct Pages(UnsafeCell<[u8; BUFFERS * BUFFER_LEN]>);

/// The registration comes first, so that it ends before the pages are freed.
pub(super) struct BouncePool {
    lease: Lease,
    free: Vec<usize>,
    _pages: Box<Pages>,
}

impl BouncePool {
    pub fn register(domain: &DomainOps) -> Result<Self> {
        let pages = Box::new(Pages(UnsafeCell::new([0; BUFFERS * BUFFER_LEN])));
        let start = pages.0.get().expose_provenance();
        let range = start..start + size_of::<Pages>();
        // SAFETY: the pool keeps the pages for longer than the lease.
        let lease = unsafe { domain.lease(range.clone(), LOCAL_WRITE, true) }.map_err(explain)?;
        Ok(Self { lease, free: range.step_by(BUFFER_LEN).collect(), _pages: pages })
    }

    pub fn take(&mut self) -> Option<Local> {
        Some(Local { address: self.free.pop()?, handle: Some(self.lease.handle()) })
    }

    pub fn give_back(&mut self, buffer: Local) {
        self.free.push(buffer.address);
    }
}

fn explain(error: Error) -> Error {
    let mut fault: Fault = error.into_fault();
    fault.reason = format!("the bounce pool cannot be registered: {}", fault.reason);
    fault.into()
}
