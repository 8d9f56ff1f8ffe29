//! A device with the process's protection domain on it.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use fabric_core::{ErrorKind, Fault, Result};

use super::events::{Drained, Subscribers};
use super::{Context, Owned, creation_fault, make_nonblocking};
use crate::sys::*;

const SOFT_ROCE: u32 = 0xff_ffff;

/// The fields end in this order.
pub(crate) struct Adapter {
    pub(super) subscribers: Subscribers,
    pub(super) drained: Drained,
    /// Whether it has memory windows that belong to one queue pair.
    pub has_windows: bool,
    /// Whether it is Soft-RoCE, whose doorbell is a `write`.
    pub(super) is_soft: bool,
    /// The most segments that both a read and a write can have.
    pub segments: u32,
    pub(super) pd: Owned<ibv_pd>,
    pub context: Context,
}

impl Adapter {
    pub fn open(table: &'static VerbsTable, name: &str) -> Result<Arc<Self>> {
        let gone = || Fault::new(ErrorKind::NoDevice, format!("{name} has gone"));
        let context = Context::open_each(table, |found| found == name)?.pop().ok_or_else(gone)??;
        // SAFETY: the context is open, and outlives the protection domain.
        let pd = unsafe { Owned::new(|| (table.ibv_alloc_pd)(context.raw.as_ptr()), table.ibv_dealloc_pd) };
        let pd = pd.map_err(|error| creation_fault("a protection domain", name, error))?;
        let (device, ops) = (context.attributes()?, context.ops());
        // Some drivers set the flag and have no window to give, or no way to give one.
        let has_windows = device.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B != 0
            && device.max_mw > 0
            && ops.alloc_mw.is_some()
            && ops.dealloc_mw.is_some();
        let segments = device.max_sge.min(device.max_sge_rd).max(1) as u32;
        let (subscribers, drained) = Default::default();
        let adapter = Arc::new(Self {
            subscribers,
            drained,
            has_windows,
            is_soft: device.vendor_id == SOFT_ROCE,
            segments,
            pd,
            context,
        });
        make_nonblocking(adapter.events()).map(|()| adapter)
    }

    pub fn table(&self) -> &'static VerbsTable {
        self.context.table
    }

    /// Readable while the device has an asynchronous event.
    pub(super) fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the context is open, and so is its descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.context.raw.as_ptr()).async_fd) }
    }
}
