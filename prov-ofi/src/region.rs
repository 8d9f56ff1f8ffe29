//! Registered memory.

use std::ptr::null_mut;
use std::sync::Arc;

use fabric_abi::{FI_ENABLE, fi_mr_attr, fid_mr};
use fabric_core::{Access, BindFlags, Descriptor, MrFlags, MrMode, RegionAttr, Result, provider};

use crate::counter::Counter;
use crate::domain::Scope;
use crate::endpoint::Endpoint;
use crate::object::{Object, downcast};

pub struct Region {
    object: Object<fid_mr>,
    /// Other regions are enabled from the start, and upstream answers `fi_mr_enable` with `FI_ENOSYS`.
    starts_disabled: bool,
}

impl Region {
    /// # Safety
    ///
    /// As for [`provider::Domain::register`].
    pub unsafe fn open(scope: &Arc<Scope>, attr: &RegionAttr<'_>) -> Result<Self> {
        let c_attr = fi_mr_attr {
            mr_iov: attr.segments.as_ptr().cast(),
            iov_count: attr.segments.len(),
            access: attr.access.bits(),
            offset: attr.offset,
            requested_key: attr.requested_key,
            ..fi_mr_attr::default()
        };
        let domain = scope.domain();
        // SAFETY: the domain is open, an `IoVec` is an `iovec`, and the caller vouches for the memory.
        let open = |out| unsafe { call!((*domain).mr, regattr(domain.cast(), &c_attr, attr.flags.bits(), out)) };
        let object = Object::open(scope, "fi_mr_regattr", open)?;

        let is_remote = attr.access.intersects(Access::REMOTE_READ | Access::REMOTE_WRITE);
        let mode = scope.info.domain.mr_mode;
        let awaits_counter = mode.contains(MrMode::RMA_EVENT) && attr.flags.contains(MrFlags::RMA_EVENT);
        Ok(Self {
            object: if is_remote { object.touching_memory() } else { object },
            starts_disabled: mode.contains(MrMode::ENDPOINT) || awaits_counter,
        })
    }
}

// SAFETY: dropping it is `fi_close`, which ends the peers' access; if that fails, the process ends.
unsafe impl provider::Region for Region {
    /// Read each time: under `FI_MR_ENDPOINT` it is chosen only when the region is enabled.
    fn key(&self) -> u64 {
        // SAFETY: the region is open.
        self.object.with(|region| unsafe { (*region).key })
    }

    fn descriptor(&self) -> Descriptor {
        // SAFETY: the region is open.
        Descriptor(self.object.with(|region| unsafe { (*region).mem_desc }).expose_provenance())
    }

    fn bind_counter(&self, counter: Arc<dyn provider::Counter>) -> Result<()> {
        let counter = downcast::<Counter>(&*counter)?.object.as_fid();
        // SAFETY: the core keeps a bound counter for as long as the region.
        unsafe { self.object.bind("fi_mr_bind", counter, BindFlags::REMOTE_WRITE.bits()) }
    }

    fn bind_endpoint(&self, endpoint: &dyn provider::Endpoint) -> Result<()> {
        if !self.object.scope.info.domain.mr_mode.contains(MrMode::ENDPOINT) {
            return Ok(());
        }
        // SAFETY: in this mode, the core keeps a bound endpoint for as long as the region.
        unsafe { self.object.bind("fi_mr_bind", downcast::<Endpoint>(endpoint)?.object.as_fid(), 0) }
    }

    fn enable(&self) -> Result<()> {
        if !self.starts_disabled {
            return Ok(());
        }
        // SAFETY: this command takes no argument.
        unsafe { self.object.control("fi_mr_enable", FI_ENABLE, null_mut::<()>()) }
    }
}
