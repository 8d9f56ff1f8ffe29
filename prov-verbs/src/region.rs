//! The application's regions on the device, and the registrations of its transfers.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Once, OnceLock};

use fabric_core::{Access, Descriptor, Error, ErrorKind, Fault, IoVec, RegionAttr, Result, log};
use fabric_engine::carrier::{DeviceHandle, DeviceRegion};
use slab::Slab;

use crate::device::{LOCAL_READ, LOCAL_WRITE, Lease};
use crate::lock;
use crate::open_port::{OpenPort, Tenancy};

const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// The regions that descriptors name. A descriptor is a place here plus one, so a wild one does no harm.
#[derive(Default)]
pub(crate) struct Descriptors(Mutex<Slab<Described>>);

/// An open region's pages cannot change, so its registrations need no lookup in the cache.
struct Described {
    range: Range<usize>,
    recent: Recent,
}

/// The last registration for reading, for writing and for a peer to read.
type Recent = [Option<(Range<usize>, Lease)>; 3];

fn range(stretch: IoVec) -> Range<usize> {
    stretch.base.expose_provenance()..stretch.base.addr().saturating_add(stretch.len)
}

/// What the device does with the buffer of a transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Source,
    Destination,
    /// A peer reads it, with no window between.
    Exposed,
}

impl OpenPort {
    /// A registration for a transfer. Without one, the bytes are copied instead.
    ///
    /// # Safety
    ///
    /// The memory is mapped while the lease is used.
    pub unsafe fn lease(&self, descriptor: Descriptor, stretch: IoVec, purpose: Use) -> Option<Lease> {
        let (range, place) = (range(stretch), descriptor.0.wrapping_sub(1));
        let access = [LOCAL_READ, LOCAL_WRITE, LOCAL_READ | Access::REMOTE_READ][purpose as usize];
        // SAFETY: the caller's promise is the one that is needed.
        let acquire = || unsafe { self.protection.acquire(range.clone(), access) }.inspect_err(warn_of_copies).ok();
        let covers = |outer: &Range<usize>| outer.start <= range.start && range.end <= outer.end;
        let mut table = (descriptor.0 != 0).then(|| lock(&self.descriptors.0));
        let Some(described) = table.as_mut().and_then(|table| table.get_mut(place)).filter(|it| covers(&it.range))
        else {
            drop(table);
            return acquire();
        };
        match &mut described.recent[purpose as usize] {
            // A peer is given no more than its message.
            Some((held, lease)) if *held == range || purpose != Use::Exposed && covers(held) => Some(lease.clone()),
            recent => Some(recent.insert((range.clone(), acquire()?)).1.clone()),
        }
    }

    /// One through which peers can read just these bytes, and which is not cached.
    ///
    /// # Safety
    ///
    /// As for [`lease`](Self::lease).
    pub unsafe fn lease_exactly(&self, stretch: IoVec) -> Option<Lease> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.protection.acquire_exact(range(stretch), Access::REMOTE_READ) }.inspect_err(warn_of_copies).ok()
    }
}

/// A limit on pinning costs speed and no more, and the user should know which it is.
fn warn_of_copies(error: &Error) {
    static WARNED: Once = Once::new();
    if error.kind() == ErrorKind::NoMemory {
        WARNED.call_once(|| log::announce(format_args!("verbs copies what it cannot pin: {error}")));
    }
}

pub(crate) struct Region {
    range: Range<usize>,
    access: Access,
    place: usize,
    /// `None` while the process is suspended.
    pins: Option<Pins>,
    tenancy: Arc<Tenancy>,
}

struct Pins {
    remote: Option<RemotePin>,
}

/// A region's own registration, of exactly its bytes. Peers' access ends with it.
struct RemotePin {
    handle: DeviceHandle,
    _lease: Lease,
    /// Later endpoints must share its protection domain.
    _open_port: Arc<OpenPort>,
}

impl RemotePin {
    /// # Safety
    ///
    /// The memory is mapped for as long as the result lasts.
    unsafe fn new(open_port: Arc<OpenPort>, range: Range<usize>, access: Access) -> Result<Self> {
        static GENERATION: AtomicU32 = AtomicU32::new(0);
        // SAFETY: the caller's promise is the one that is needed.
        let lease = unsafe { open_port.protection.acquire_exact(range.clone(), access) }?;
        let registration = u64::from(GENERATION.fetch_add(1, Ordering::Relaxed)) << 32 | u64::from(lease.rkey);
        Ok(Self {
            handle: DeviceHandle { address: range.start as u64, registration },
            _lease: lease,
            _open_port: open_port,
        })
    }
}

/// A key names one stretch.
fn only_stretch(attr: &RegionAttr<'_>) -> Option<Range<usize>> {
    let mut segments = attr.segments.iter().filter(|segment| segment.len > 0);
    segments.next().filter(|_| segments.next().is_none()).copied().map(range)
}

/// One that is pinned when its handle is first asked for.
pub(crate) struct RegionOnDemand {
    range: Range<usize>,
    access: Access,
    pin: OnceLock<Option<RemotePin>>,
    tenancy: Arc<Tenancy>,
}

impl RegionOnDemand {
    /// `None` for a region that no peer's device could use.
    ///
    /// # Safety
    ///
    /// As for [`fabric_engine::Network::register`].
    pub unsafe fn new(tenancy: &Arc<Tenancy>, attr: &RegionAttr<'_>) -> Option<Self> {
        let (range, access) = (only_stretch(attr)?, attr.access & REMOTE);
        (!access.is_empty()).then(|| Self { range, access, pin: OnceLock::new(), tenancy: tenancy.clone() })
    }
}

impl DeviceRegion for RegionOnDemand {
    fn handle(&self) -> Option<DeviceHandle> {
        // SAFETY: whoever registered the region vouched for its memory until it is dropped.
        let pin = |open_port| unsafe { RemotePin::new(open_port, self.range.clone(), self.access) };
        let pinned = self.pin.get_or_init(|| self.tenancy.open_port().and_then(pin).inspect_err(warn_of_copies).ok());
        pinned.as_ref().map(|pin| pin.handle)
    }

    fn suspend(&mut self) {
        self.pin.take();
    }

    fn resume(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Region {
    /// `None` for a region that the device does not use, which peers then reach by frames.
    ///
    /// # Safety
    ///
    /// As for [`fabric_engine::Network::register`].
    pub unsafe fn register(tenancy: &Arc<Tenancy>, attr: &RegionAttr<'_>) -> Result<Option<Self>> {
        if attr.segments.iter().any(|segment| segment.len > 0 && segment.base.is_null()) {
            let fault = Fault::value(ErrorKind::Invalid, "buf", "NULL", "cannot be pinned");
            return Err(fault.accepted("allocated memory, as FI_MR_ALLOCATED requires").into());
        }
        let Some(range) = only_stretch(attr) else { return Ok(None) };
        let place = lock(&tenancy.descriptors.0).insert(Described { range: range.clone(), recent: Default::default() });
        let mut region = Self { range, access: attr.access, place, pins: None, tenancy: tenancy.clone() };
        match region.resume().inspect_err(warn_of_copies) {
            Err(error) if error.kind() == ErrorKind::NoMemory => Ok(None),
            outcome => outcome.map(|()| Some(region)),
        }
    }

    fn set_recent(&self, recent: Recent) {
        let _deregistered_once_unlocked =
            std::mem::replace(&mut lock(&self.tenancy.descriptors.0)[self.place].recent, recent);
    }
}

impl DeviceRegion for Region {
    fn handle(&self) -> Option<DeviceHandle> {
        Some(self.pins.as_ref()?.remote.as_ref()?.handle)
    }

    fn descriptor(&self) -> Descriptor {
        Descriptor(self.place + 1)
    }

    fn suspend(&mut self) {
        self.pins = None;
        self.set_recent(Recent::default());
    }

    fn resume(&mut self) -> Result<()> {
        if self.pins.is_some() {
            return Ok(());
        }
        let (open_port, range, remote) = (self.tenancy.open_port()?, self.range.clone(), self.access & REMOTE);
        let is_written = self.access.intersects(Access::RECV | Access::READ);
        let local = if is_written { LOCAL_WRITE } else { LOCAL_READ };
        let remote = if remote.is_empty() {
            // SAFETY: whoever registered the region vouched for its memory until it is dropped.
            let whole = (range.clone(), unsafe { open_port.protection.acquire(range, local) }?);
            self.set_recent([Some(whole.clone()), is_written.then_some(whole), None]);
            None
        } else {
            // SAFETY: as above.
            Some(unsafe { RemotePin::new(open_port, range, local | remote) }?)
        };
        self.pins = Some(Pins { remote });
        Ok(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let _deregistered_once_unlocked = lock(&self.tenancy.descriptors.0).remove(self.place);
    }
}
