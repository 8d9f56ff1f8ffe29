//! Registered memory, as the target of peers' accesses sees it.

use std::sync::{Arc, OnceLock};

use fabric_core::sync::rank::{self, Mutex};
use fabric_core::{Access, IoVec, RegionAttr, Result};

use super::Count;
use crate::carrier::{DeviceHandle, DeviceRegion};
use crate::memory::{self, Segments};

/// Finds the region of a key, which the endpoint may then use until it is revoked.
pub(crate) type RegionSource = Box<dyn Fn(u64) -> Option<Arc<RegionEntry>> + Send>;

pub(crate) struct RegionEntry {
    pub(crate) access: Access,
    segments: Segments,
    /// What peers call the first byte.
    pub(crate) base: u64,
    pub(crate) len: u64,
    keeps_pages: bool,
    pub(crate) counter: OnceLock<Arc<dyn Count>>,
    device: Mutex<rank::DeviceRegion, Option<Box<dyn DeviceRegion>>>,
}

impl RegionEntry {
    pub(crate) fn new(attr: &RegionAttr<'_>, base: u64, device: Option<Box<dyn DeviceRegion>>) -> Self {
        let len = attr.segments.iter().fold(0, |sum: u64, segment| sum.saturating_add(segment.len as u64));
        Self {
            access: attr.access,
            segments: memory::keep(attr.segments),
            base,
            len,
            keeps_pages: attr.keeps_pages,
            counter: OnceLock::new(),
            device: Mutex::new(device),
        }
    }

    /// Appends the memory of `len` bytes at a peer's `address`, if all of it is in the region.
    pub(crate) fn locate(&self, address: u64, mut len: usize, found: &mut Segments) -> Option<()> {
        let offset = address.checked_sub(self.base)?;
        let mut offset = (offset.checked_add(len as u64)? <= self.len).then_some(offset as usize)?;
        while len > 0 {
            let rest = memory::from_offset(&self.segments, offset)?;
            let taken = rest.len.min(len);
            found.push(IoVec { base: rest.base, len: taken });
            (offset, len) = (offset + taken, len - taken);
        }
        Some(())
    }

    /// The memory of `len` bytes at a peer's `address`, if all of it is in the first segment.
    #[inline(always)]
    pub(crate) fn locate_in_first(&self, address: u64, len: usize) -> Option<IoVec> {
        let (first, offset) = (self.segments.first()?, usize::try_from(address.checked_sub(self.base)?).ok()?);
        (offset.checked_add(len)? <= first.len).then(|| IoVec { base: first.base.wrapping_add(offset), len })
    }

    /// Its memory, if peers may map that. No counter would see what they do then.
    pub(crate) fn mappable(&self) -> Option<IoVec> {
        let &[memory] = &self.segments[..] else { return None };
        (self.keeps_pages && self.counter.get().is_none()).then_some(memory)
    }

    pub(crate) fn device_handle(&self, device: usize) -> Option<DeviceHandle> {
        self.device.lock().as_ref()?.handle_on(device)
    }

    pub(crate) fn unpin(&self) {
        if let Some(device) = &mut *self.device.lock() {
            device.suspend();
        }
    }

    /// If this fails, peers still reach the region by frames.
    pub(crate) fn pin_again(&self) -> Result<()> {
        self.device.lock().iter_mut().try_for_each(|device| device.resume())
    }

    /// Leaves peers only the way by frames.
    pub(crate) fn close_to_device(&self) {
        let device = self.device.lock().take();
        drop(device);
    }

    pub(crate) fn count_write(&self, len: impl FnOnce() -> usize) {
        if let Some(counter) = self.counter.get() {
            counter.count(len());
        }
    }
}
