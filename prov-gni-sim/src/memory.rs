//! The device as the registration cache sees it, and the application's regions on it.

use std::ops::Range;
use std::sync::Arc;

use fabric_core::cache::{self, Device, Exhaustion, ProtectionDomain};
use fabric_core::{Access, Descriptor, ErrorKind, Fault, Faults, IoVec, RegionAttr, Result};
use fabric_engine::carrier::{DeviceHandle, DeviceRegion};

use crate::described::Description;
use crate::ugni::{Injector, Node, Refusal, Registration, Rights};
use crate::{Config, DomainOps};

/// The two kinds of local access that are asked of the cache, so that every use of a buffer agrees.
pub(crate) const LOCAL_READ: Access = Access::WRITE;
pub(crate) const LOCAL_WRITE: Access = Access::WRITE.union(Access::READ);

const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

pub(crate) type Lease = cache::Lease<ProtectionTag>;

/// One protection tag on one node.
pub(crate) struct ProtectionTag {
    node: Node,
    ptag: u8,
    injector: Injector,
}

impl ProtectionTag {
    /// Domains share it unless they simulate different things.
    pub fn shared(Config { node, credentials, faults, .. }: &Config) -> Result<Arc<ProtectionDomain<Self>>> {
        let refusals = (faults.refused_registrations > 0.0).then_some((faults.seed, faults.refused_registrations));
        let name = format!("gni-sim {:?}", (node.id, credentials.ptag, node.limits.memory_descriptors, refusals));
        ProtectionDomain::shared(&name, || {
            Ok(Self { node: *node, ptag: credentials.ptag, injector: Injector::new(*faults) })
        })
    }
}

impl Device for ProtectionTag {
    type Registration = Registration;

    fn describe(&self) -> String {
        format!("simulated node {}", self.node.id)
    }

    unsafe fn register(&self, pages: Range<usize>, access: Access) -> Result<Registration, cache::Refusal> {
        let rights = Rights {
            local_write: access.intersects(Access::RECV | Access::READ),
            remote_read: access.contains(Access::REMOTE_READ),
            remote_write: access.contains(Access::REMOTE_WRITE),
        };
        // SAFETY: a lease's holder gives its handle only to those that the access allows.
        unsafe { Registration::new(&self.node, self.ptag, pages, rights, &self.injector) }.map_err(|refusal| {
            match refusal {
                Refusal::Short(shortage) => cache::Refusal::Exhausted(Exhaustion {
                    kind: ErrorKind::NoSpace,
                    resource: shortage.resource.to_string(),
                    limit: shortage.limit.into(),
                    scope: shortage.scope.to_string(),
                }),
                other => cache::Refusal::Other(Fault::from(other).into()),
            }
        })
    }
}

pub(crate) fn range(stretch: IoVec) -> Range<usize> {
    stretch.base.expose_provenance()..stretch.base.addr() + stretch.len
}

pub(crate) struct Region {
    domain: Arc<DomainOps>,
    segments: Vec<Range<usize>>,
    access: Access,
    description: Option<Description>,
    /// One for each segment, or none while the process is suspended.
    leases: Vec<Lease>,
}

impl Region {
    /// # Safety
    ///
    /// As for [`fabric_engine::Network::register`].
    pub unsafe fn register(domain: &Arc<DomainOps>, attr: &RegionAttr<'_>) -> Result<Self> {
        check(attr)?;
        let segments: Vec<_> = attr.segments.iter().copied().filter(|segment| segment.len > 0).map(range).collect();
        // A handle names one stretch. Peers reach a region of several by frames.
        let remote = if segments.len() == 1 { attr.access & REMOTE } else { Access::empty() };
        let local = if attr.access.intersects(Access::RECV | Access::READ) { LOCAL_WRITE } else { LOCAL_READ };
        // A transfer must not keep a registration with remote rights alive past its region.
        let description =
            (segments.len() == 1 && remote.is_empty()).then(|| domain.described.add(segments[0].clone(), local));
        let mut region =
            Self { domain: domain.clone(), segments, access: local | remote, description, leases: Vec::new() };
        region.resume().map(|()| region)
    }
}

impl DeviceRegion for Region {
    fn handle(&self) -> Option<DeviceHandle> {
        let lease = self.leases.first().filter(|_| self.access.intersects(REMOTE))?;
        Some(DeviceHandle { address: self.segments[0].start as u64, registration: lease.handle().0 })
    }

    fn descriptor(&self) -> Descriptor {
        self.description.as_ref().map_or(Descriptor::default(), Description::descriptor)
    }

    fn suspend(&mut self) {
        self.leases.clear();
        if let Some(description) = &self.description {
            description.set_lease(None);
        }
    }

    fn resume(&mut self) -> Result<()> {
        if self.leases.is_empty() {
            // SAFETY: whoever registered the region vouched for its memory until it is dropped.
            let lease = |segment: &Range<_>| unsafe {
                self.domain.lease(segment.clone(), self.access, self.access.intersects(REMOTE))
            };
            self.leases = self.segments.iter().map(lease).collect::<Result<_>>()?;
            if let Some(description) = &self.description {
                description.set_lease(self.leases.first().cloned());
            }
        }
        Ok(())
    }
}

/// The two faults that only a provider which pins has. The core and the shim name the others.
fn check(attr: &RegionAttr<'_>) -> Result<()> {
    let mut faults = Faults::new();
    if attr.segments.iter().any(|segment| segment.base.is_null() && segment.len > 0) {
        let fault = Fault::value(ErrorKind::Invalid, "buf", "NULL", "cannot be pinned");
        faults.add(fault.accepted("allocated memory, as FI_MR_ALLOCATED requires"));
    }
    if attr.access.is_empty() {
        let fault = Fault::value(ErrorKind::Invalid, "access", 0, "allows no use of the region");
        faults.add(fault.accepted(format!("at least one of {}", Access::all())));
    }
    faults.into_result()
}
