//! The application's regions on the device, and the registrations of its transfers.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Once};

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
    /// The lease ends peers' access with the region, so no transfer shares it.
    remote: Option<(DeviceHandle, Lease)>,
}

impl Region {
    /// `None` for a region that the device does not use, which peers then reach by frames.
    ///
    /// # Safety
    ///
    /// As for [`fabric_engine::Network::register`].
    pub unsafe fn register(tenancy: &Arc<Tenancy>, attr: &RegionAttr<'_>) -> Result<Option<Self>> {
        let mut segments = attr.segments.iter().filter(|segment| segment.len > 0);
        if segments.clone().any(|segment| segment.base.is_null()) {
            let fault = Fault::value(ErrorKind::Invalid, "buf", "NULL", "cannot be pinned");
            return Err(fault.accepted("allocated memory, as FI_MR_ALLOCATED requires").into());
        }
        // A key names one stretch.
        let (Some(&stretch), None) = (segments.next(), segments.next()) else { return Ok(None) };
        let range = range(stretch);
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
        Some(self.pins.as_ref()?.remote.as_ref()?.0)
    }

    fn descriptor(&self) -> Descriptor {
        Descriptor(self.place + 1)
    }

    fn suspend(&mut self) {
        self.pins = None;
        self.set_recent(Recent::default());
    }

    fn resume(&mut self) -> Result<()> {
        static GENERATION: AtomicU32 = AtomicU32::new(0);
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
            let lease = unsafe { open_port.protection.acquire_exclusive(range, local | remote) }?;
            let generation = u64::from(GENERATION.fetch_add(1, Ordering::Relaxed)) << 32;
            let registration = generation | u64::from(lease.rkey);
            Some((DeviceHandle { address: self.range.start as u64, registration }, lease))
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
