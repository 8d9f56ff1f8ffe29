//! The device as the registration cache sees it, and the buffers that the provider owns.

use std::ops::Range;
use std::sync::Arc;

use fabric_core::cache::{self, Device, Exhaustion, ProtectionDomain, Refusal};
use fabric_core::{Access, ErrorKind, Fault, Result};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::{Adapter, Owned};
use crate::sys::*;
use crate::{Limits, Port};

/// The two kinds of local access that are asked of the cache, so that every use of a buffer agrees.
pub(crate) const LOCAL_READ: Access = Access::WRITE;
pub(crate) const LOCAL_WRITE: Access = Access::WRITE.union(Access::READ);

pub(crate) type Protection = ProtectionDomain<Pinner>;
pub(crate) type Lease = cache::Lease<Pinner>;

/// How many bytes this process may pin, if that is limited.
pub fn lock_limit() -> Option<u64> {
    let is_capable = || capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    // The root of a user namespace has the capability in name only.
    let is_confined = || std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| !map.contains("4294967295"));
    getrlimit(Resource::Memlock).current.filter(|_| !is_capable() || is_confined())
}

pub(crate) struct Pinner {
    pub adapter: Arc<Adapter>,
    limits: Limits,
}

pub(crate) struct Registration {
    pub lkey: u32,
    pub rkey: u32,
    pub takes_windows: bool,
    pub(super) raw: Owned<ibv_mr>,
    _adapter: Arc<Adapter>,
}

impl Pinner {
    /// The ports of a device share it, so that a buffer is pinned once.
    pub fn shared(table: &'static VerbsTable, port: &Port) -> Result<Arc<Protection>> {
        ProtectionDomain::shared(&format!("verbs {} {:#x}", port.device, port.guid), || {
            Ok(Self { adapter: Adapter::open(table, &port.device)?, limits: port.limits })
        })
    }

    fn explain(&self, len: usize, error: std::io::Error) -> Refusal {
        let short = |resource: &str, limit, scope: &str| {
            let (kind, resource, scope) = (ErrorKind::NoMemory, resource.to_owned(), scope.to_owned());
            Refusal::Exhausted(Exhaustion { kind, resource, limit, scope })
        };
        match (error.raw_os_error(), lock_limit()) {
            // Evicting would empty the cache for nothing.
            (Some(libc::ENOMEM | libc::EPERM), Some(limit)) if len as u64 > limit => {
                let reason = format!("cannot register {len} bytes: that is more than the memlock limit");
                let fault = Fault::new(ErrorKind::NoMemory, reason).accepted(format!("at most {limit} bytes"));
                Refusal::Other(fault.remedy("raise the limit (ulimit -l)").into())
            }
            (Some(libc::ENOMEM), Some(limit)) => short("bytes under the memlock limit (ulimit -l)", limit, "process"),
            (Some(libc::ENOMEM), None) => short("memory regions", self.limits.regions.into(), "device"),
            (errno, _) => {
                let fault = Fault::system(format!("{} cannot register {len} bytes", self.describe()), error);
                let pinnable = "memory that is mapped, and writable if the device is to write it";
                Refusal::Other(if errno == Some(libc::EFAULT) { fault.accepted(pinnable) } else { fault }.into())
            }
        }
    }
}

impl Device for Pinner {
    type Registration = Registration;

    fn describe(&self) -> String {
        self.adapter.context.name.clone()
    }

    unsafe fn register(&self, pages: Range<usize>, access: Access) -> Result<Registration, Refusal> {
        let atomic = if self.limits.has_global_atomics { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        let rights = [
            (Access::READ, IBV_ACCESS_LOCAL_WRITE),
            (Access::REMOTE_READ, IBV_ACCESS_REMOTE_READ),
            (Access::REMOTE_WRITE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | atomic),
        ];
        let flags = rights.iter().filter(|(right, _)| access.contains(*right)).fold(0, |all, (_, flags)| all | flags);
        let (table, start) = (self.adapter.table(), std::ptr::with_exposed_provenance_mut(pages.start));
        // SAFETY: the protection domain outlives the region, whose keys only a lease's holder gives out.
        unsafe {
            let register = |flags: u32| {
                Owned::new(
                    || (table.ibv_reg_mr)(self.adapter.pd.as_ptr(), start, pages.len(), flags as i32),
                    table.ibv_dereg_mr,
                )
            };
            // The kernel pins pages for writing if windows may be bound, which read-only ones refuse.
            let wants_windows =
                self.adapter.has_windows && !access.intersects(Access::REMOTE_READ | Access::REMOTE_WRITE);
            let (raw, takes_windows) = match wants_windows.then(|| register(flags | IBV_ACCESS_MW_BIND)) {
                Some(Err(error)) if error.raw_os_error() == Some(libc::EFAULT) => (register(flags), false),
                Some(outcome) => (outcome, true),
                None => (register(flags), false),
            };
            let raw = raw.map_err(|error| self.explain(pages.len(), error))?;
            let ibv_mr { lkey, rkey, .. } = *raw.as_ptr();
            Ok(Registration { lkey, rkey, takes_windows, raw, _adapter: self.adapter.clone() })
        }
    }
}

struct Mapping {
    range: Range<usize>,
    /// A forked child has none of it, and may have mapped something else there.
    process: u32,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            // SAFETY: the mapping is this value's.
            let _ = unsafe { mm::munmap(std::ptr::with_exposed_provenance_mut(self.range.start), self.range.len()) };
        }
    }
}

/// Registered buffers of one size. The registration ends before the pages go.
pub(crate) struct Slots {
    lease: Lease,
    mapping: Mapping,
    lkey: u32,
    pub slot_len: usize,
    pub count: u32,
}

impl Slots {
    /// As many as the memlock limit leaves room for, from `wanted` down to `least`.
    pub fn new(protection: &Protection, slot_len: usize, wanted: u32, least: u32) -> Result<Self> {
        match Self::exactly(protection, slot_len, wanted, LOCAL_WRITE) {
            Err(error) if error.kind() == ErrorKind::NoMemory && wanted > least => {
                Self::new(protection, slot_len, (wanted / 2).max(least), least)
            }
            outcome => outcome,
        }
    }

    /// One that peers can read.
    pub fn exposed(protection: &Protection, len: usize) -> Result<Self> {
        Self::exactly(protection, len, 1, LOCAL_WRITE | Access::REMOTE_READ)
    }

    pub fn rkey(&self) -> u32 {
        self.lease.rkey
    }

    fn exactly(protection: &Protection, slot_len: usize, count: u32, rights: Access) -> Result<Self> {
        let (len, access) = (slot_len * count as usize, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping replaces nothing.
        let start = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE) };
        let start = start.map_err(|errno| Fault::system(format!("cannot map {len} bytes of buffers"), errno))?;
        let mapping = Mapping { range: start.expose_provenance()..start.addr() + len, process: std::process::id() };
        // SAFETY: the mapping is this function's. Before Linux 5.12 a fork could leave the pinned pages to the child.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontFork) };
        // SAFETY: the mapping outlives the lease.
        let lease = unsafe { protection.acquire_exact(mapping.range.clone(), rights) }?;
        Ok(Self { lkey: lease.lkey, lease, mapping, slot_len, count })
    }

    /// The first byte of a slot.
    #[inline(always)]
    pub fn start(&self, slot: u32) -> *mut u8 {
        assert!(slot < self.count, "the device has named a buffer that it was never given");
        std::ptr::with_exposed_provenance_mut(self.mapping.range.start + slot as usize * self.slot_len)
    }

    #[inline(always)]
    pub fn entry(&self, slot: u32, len: usize) -> ibv_sge {
        ibv_sge { addr: self.start(slot).addr() as u64, length: len as u32, lkey: self.lkey }
    }

    /// The first `len` bytes of a slot.
    ///
    /// # Safety
    ///
    /// The device does not write the slot while they are used.
    #[inline(always)]
    pub unsafe fn bytes(&self, slot: u32, len: usize) -> &[u8] {
        // SAFETY: the bytes lie within the mapping, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts(self.start(slot), len.min(self.slot_len)) }
    }
}
