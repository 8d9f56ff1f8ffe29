use std::sync::Arc;

use rustix_futex_sync::Mutex;

use crate::lifecycle::{Hold, Node, Object, object};
use crate::{
    Access, BindFlags, Counter, Descriptor, Domain, Endpoint, ErrorKind, Fault, Faults, IoVec, MrFlags, MrMode, Result,
    provider, tolerance,
};

const ACCEPTED_FLAGS: MrFlags = MrFlags::RMA_EVENT.union(MrFlags::HMEM_HOST_ALLOC);

/// What to register: `fi_mr_attr`.
#[derive(Clone, Copy, Debug, Default)]
pub struct RegionAttr<'a> {
    /// The memory. Peers see the segments joined end to end.
    pub segments: &'a [IoVec],
    /// What it may be used for.
    pub access: Access,
    /// Reserved: zero.
    pub offset: u64,
    /// The key for peers to use, unless the domain has [`MrMode::PROV_KEY`].
    pub requested_key: u64,
    /// Modifies the registration.
    pub flags: MrFlags,
    /// Promises what [`MrMode::ALLOCATED`] does, for this region alone: its addresses keep their pages.
    #[doc(hidden)]
    pub keeps_pages: bool,
    #[doc(hidden)]
    pub _non_exhaustive: crate::NonExhaustive,
}

/// Registered memory.
#[derive(Clone)]
pub struct Region(Arc<Shared>);

struct Shared {
    inner: Box<dyn provider::Region>,
    base: u64,
    counters: Mutex<Vec<Hold<Counter>>>,
    endpoint: Mutex<Option<Hold<Endpoint>>>,
    node: Node,
    domain: Hold<Domain>,
}

object!(Region);

impl Region {
    /// # Safety
    ///
    /// As for [`Domain::register`].
    pub(super) unsafe fn open(domain: &Domain, attr: &RegionAttr<'_>) -> Result<Self> {
        check(domain, attr)?;
        let attr = &RegionAttr { access: attr.access & Access::all(), flags: attr.flags & ACCEPTED_FLAGS, ..*attr };
        // SAFETY: the caller's promise is the one that is needed.
        let inner = unsafe { domain.inner().register(attr) }?;
        let by_address = domain.info().domain.mr_mode.expanded().contains(MrMode::VIRT_ADDR);
        let base = attr.segments.first().filter(|_| by_address).map_or(0, |first| first.base.addr() as u64);
        let node = domain.node().child("memory region");
        let domain = Hold::new(domain, &node);
        Ok(Self(Arc::new(Shared { inner, base, counters: Mutex::default(), endpoint: Mutex::default(), node, domain })))
    }

    /// What peers name it by.
    pub fn key(&self) -> u64 {
        self.0.inner.key()
    }

    /// What peers call its first byte.
    pub fn base(&self) -> u64 {
        self.0.base
    }

    /// What local operations name it by.
    pub fn descriptor(&self) -> Descriptor {
        self.0.inner.descriptor()
    }

    /// Counts the peers' writes to it.
    pub fn bind_counter(&self, counter: &Counter, flags: BindFlags) -> Result<()> {
        let bind = || {
            let mut faults = Faults::new();
            faults.add(tolerance::stray_flags(
                "fi_mr_bind",
                "flag",
                flags,
                BindFlags::REMOTE_WRITE,
                BindFlags::REMOTE_READ,
            ));
            faults.add(self.0.domain.foreign(counter.node(), counter.domain()));
            faults.into_result()?;
            if flags.contains(BindFlags::REMOTE_WRITE) {
                self.0.inner.bind_counter(counter.inner().clone())?;
            }
            self.0.counters.lock().push(Hold::new(counter, &self.0.node));
            Ok(())
        };
        bind().map_err(|error: crate::Error| error.during("fi_mr_bind", format_args!("{self}, counter")))
    }

    /// Ties it to an endpoint, as [`MrMode::ENDPOINT`] requires.
    pub fn bind_endpoint(&self, endpoint: &Endpoint, flags: BindFlags) -> Result<()> {
        let bind = || {
            let mut faults = Faults::new();
            faults.add(tolerance::stray_flags("fi_mr_bind", "flag", flags, BindFlags::empty(), BindFlags::empty()));
            faults.add(self.0.domain.foreign(endpoint.node(), endpoint.domain()));
            faults.into_result()?;
            self.0.inner.bind_endpoint(endpoint.inner())?;
            if self.0.domain.info().domain.mr_mode.contains(MrMode::ENDPOINT) {
                *self.0.endpoint.lock() = Some(Hold::new(endpoint, &self.0.node));
            }
            Ok(())
        };
        bind().map_err(|error: crate::Error| error.during("fi_mr_bind", format_args!("{self}, endpoint")))
    }

    /// Opens it to access, once everything is bound.
    pub fn enable(&self) -> Result<()> {
        self.0.inner.enable().map_err(self.0.node.in_call("fi_mr_enable"))
    }
}

fn check(domain: &Domain, attr: &RegionAttr<'_>) -> Result<()> {
    let mut faults = Faults::new();
    let essential = MrFlags::MR_DMABUF | MrFlags::MR_SINGLE_USE | MrFlags::RMA_PMEM | MrFlags::AUTH_KEY;
    faults.add(tolerance::stray_flags("fi_mr_reg", "flag", attr.flags, ACCEPTED_FLAGS, essential));
    faults.add(
        tolerance::stray_flags("fi_mr_reg", "access", attr.access, Access::all(), domain.fabric().checked_access())
            .map(|fault| Fault { kind: ErrorKind::Invalid, ..fault }),
    );
    if attr.offset != 0 {
        faults.add(Fault::value(ErrorKind::Invalid, "offset", attr.offset, "is reserved").accepted(0));
    }
    let limit = domain.info().domain.mr_iov_limit.max(1);
    faults.add(Fault::above_limit(ErrorKind::Invalid, "iov_count", attr.segments.len(), limit));
    for segment in attr.segments {
        // A null base is valid: MPI registers all of memory from address zero for dynamic windows.
        if segment.base.addr().checked_add(segment.len).is_none() {
            let reason = format!("from {:p} runs past the end of memory", segment.base);
            faults.add(Fault::value(ErrorKind::Invalid, "len", segment.len, reason));
        }
    }
    faults.into_result()
}
