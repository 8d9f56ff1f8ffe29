//! For a transport whose device registers memory, and reads, writes and does atomics by itself.
//!
//! An application's key is never the device's. On its first use of a key the initiator asks the
//! target for the region's bounds, rights and [`DeviceHandle`], and from then on checks each access
//! itself. Whatever the device cannot do, or would do out of order, goes as frames instead: every
//! access works, and fails with the same words, on either path.

use fabric_core::{AtomicOp, Datatype, Descriptor, Fault, IoVec, Result};

/// An application's region as a device has registered it. Once this is dropped, no peer's device
/// touches the memory through its handle.
pub trait DeviceRegion: Send + Sync {
    /// How peers' devices name its first byte, if they can reach it.
    fn handle(&self) -> Option<DeviceHandle>;

    /// What the application gives back with its buffers, to spare the transport a registration.
    fn descriptor(&self) -> Descriptor {
        Descriptor::default()
    }

    /// Unpins the memory for a suspension, if it is pinned. It has no handle meanwhile.
    fn suspend(&mut self);

    /// Pins it again, if it is not pinned. Its descriptor stays the same, and its handle need not.
    fn resume(&mut self) -> Result<()>;
}

/// A byte of a peer's memory, as a device names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceHandle {
    /// The byte's address.
    pub address: u64,
    /// The registration, with a generation: a later registration never has the same value.
    pub registration: u64,
}

/// What a device is asked to do to one stretch of a peer's memory. None is empty.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum DeviceAccess<'a> {
    /// Fills this stretch.
    Read(IoVec),
    /// Writes this stretch.
    Write(IoVec),
    /// Works on one element.
    Atomic(DeviceAtomic<'a>),
}

/// An atomic operation on one element. The slices last only for the call.
#[derive(Clone, Copy, Debug)]
pub struct DeviceAtomic<'a> {
    /// The type of the element.
    pub datatype: Datatype,
    /// What is done to it.
    pub op: AtomicOp,
    /// The operand; empty for a read.
    pub operand: &'a [u8],
    /// The value to compare with, or nothing.
    pub compare: &'a [u8],
    /// Where the former value goes, if it is wanted.
    pub result: Option<IoVec>,
}

/// How a device's access ended.
#[derive(Clone, Debug)]
pub enum DeviceOutcome {
    /// It has taken effect at the target.
    Done,
    /// The registration is gone, as later accesses through it will find too. The engine repeats the
    /// access as frames, so an atomic operation must have had no effect.
    Revoked,
    /// It failed for good.
    Failed(Box<Fault>),
}
