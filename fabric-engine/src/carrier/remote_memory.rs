//! For a carrier whose device registers memory, and reads, writes and does atomics by itself.
//!
//! An application's key is never the device's. On its first use of a key the initiator asks the
//! target for the region's bounds, rights and [`DeviceHandle`], and from then on checks each access
//! itself. Whatever the device cannot do, or would do out of order, goes as frames instead: every
//! access works, and fails with the same words, on either path.

use std::sync::Mutex;

use fabric_core::{Access, AtomicOp, Datatype, Descriptor, Fault, IoVec, RemoteSpan, Result};

use super::{ConnectionId, Payload, Token};

/// The longest [`Rkey`].
pub const MAX_RKEY_LEN: usize = 112;

/// What one carrier tells its peer's about memory that may be pulled.
pub type Rkey = smallvec::SmallVec<[u8; MAX_RKEY_LEN]>;

/// A carrier's way into the memory of its peers.
///
/// A descriptor here is the application's for the first segment. It may be none, stale or another
/// buffer's, so it must be checked and never followed.
pub trait RemoteMemory {
    /// Lets the peer pull a large message, where that beats sending it. `None` declines.
    ///
    /// # Safety
    ///
    /// The payload can be read until it is concealed or the connection is closed.
    unsafe fn expose(
        &mut self,
        connection: ConnectionId,
        payload: Payload<'_>,
        descriptor: Descriptor,
        token: Token,
    ) -> Option<Rkey>;

    /// Ends an exposure: the peer has pulled the message, or has asked for it to be sent instead.
    fn conceal(&mut self, connection: ConnectionId, token: Token);

    /// As [`conceal`](Self::conceal), where the send may wait. After `true` the end is reported by
    /// [`Sink::transacted`](super::Sink::transacted).
    fn conceal_later(&mut self, connection: ConnectionId, token: Token) -> bool {
        self.conceal(connection, token);
        false
    }

    /// Starts to fill `room` from the start of the memory that the peer exposed on this connection, and
    /// later reports [`Sink::pulled`](super::Sink::pulled). `false` declines, and the peer sends the
    /// message instead. The rkey comes from the peer and must be checked. Pulls need no order.
    ///
    /// # Safety
    ///
    /// `room` can be written until the pull is reported or the connection is closed.
    unsafe fn pull(
        &mut self,
        connection: ConnectionId,
        rkey: &[u8],
        room: Payload<'_>,
        descriptor: Descriptor,
        token: Token,
    ) -> bool;

    /// The endpoint is closing: no later poll may write for a pull. None need be reported.
    fn abandon_pulls(&mut self) {}

    /// Starts an access by the device at `target`, which the engine has checked, and later reports
    /// [`Sink::transacted`](super::Sink::transacted). `false` declines, and the engine sends frames
    /// instead. The accesses of one connection take effect and are reported in order.
    ///
    /// # Safety
    ///
    /// The access's stretch can be used until it is reported or the connection is closed.
    unsafe fn access(
        &mut self,
        _connection: ConnectionId,
        _access: DeviceAccess<'_>,
        _descriptor: Descriptor,
        _target: DeviceHandle,
        _token: Token,
    ) -> bool {
        false
    }

    /// As [`access`](Self::access), which gets those that it can express, for any read or write.
    ///
    /// # Safety
    ///
    /// The segments can be used until it is reported or the connection is closed, and an inject's during the call.
    unsafe fn transfer(
        &mut self,
        connection: ConnectionId,
        transfer: &DeviceTransfer<'_>,
        descriptor: Descriptor,
        target: DeviceHandle,
        token: Token,
    ) -> bool {
        let DeviceTransfer { segments: &[stretch], is_read, is_inject: false, .. } = *transfer else { return false };
        let access = if is_read { DeviceAccess::Read(stretch) } else { DeviceAccess::Write(stretch) };
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.access(connection, access, descriptor, target, token) }
    }

    /// Whether a [`transfer`](Self::transfer) may have CQ data, which the peer's carrier gives to
    /// [`Sink::written`](super::Sink::written).
    fn carries_data(&self) -> bool {
        false
    }

    /// Whether an access that is [revoked](DeviceOutcome::Revoked) takes all later ones with it, whatever their
    /// registration. If not, those to different regions are never under way together.
    fn revokes_all(&self) -> bool {
        false
    }

    /// The peer has proved itself, and until now its device could reach nothing. With `is_mutual` it has been told the
    /// same of this side. It may be called twice.
    fn trust(&mut self, _connection: ConnectionId, _is_mutual: bool) {}

    /// Accesses are about to come. What they need of the peer can be asked for now, along with their key.
    fn prepare_accesses(&mut self, _connection: ConnectionId) {}

    /// An access waits for the answer to the next frame. If the peer's program makes no call, its
    /// progress thread should be woken.
    fn expect_answer(&mut self, _connection: ConnectionId) {}

    /// At most how many of the last frames the peer's sink has not had, if that is known. An access must not pass them.
    fn unread(&self, _connection: ConnectionId) -> Option<usize> {
        None
    }

    /// Calls `work` with the address of `span`, if this process has mapped it with these `rights` and the peer has read
    /// all earlier frames. Returns what `work` does, or else `false`.
    fn access_mapped(
        &mut self,
        _connection: ConnectionId,
        _span: RemoteSpan,
        _rights: Access,
        _work: &mut dyn FnMut(*mut u8) -> bool,
    ) -> bool {
        false
    }

    /// Returns once no peer touches the region of `key`, or with `None` any, through a mapping of its own.
    fn revoke_mappings(&mut self, _key: Option<u64>) {}

    /// The process is exiting: peers start no further access through their mappings, and none is waited for.
    fn abandon_mappings(&mut self) {}

    /// The lock that keeps the device's atomics off this process's memory while the engine does one.
    /// A device that has none, and is not atomic against the processor, must decline all atomics.
    fn atomic_unit(&self) -> Option<&'static Mutex<()>> {
        None
    }
}

/// A region that peers may map, where its memory allows that.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MappableRegion {
    /// It keeps its pages until [`RemoteMemory::revoke_mappings`].
    pub memory: IoVec,
    /// What peers call its first byte.
    pub base: u64,
    /// What the peer may do to it.
    pub rights: Access,
}

/// An application's region as a device has registered it. Once this is dropped, no peer's device
/// touches the memory through its handle.
pub trait DeviceRegion: Send + Sync {
    /// How peers' devices name its first byte, if they can reach it.
    fn handle(&self) -> Option<DeviceHandle>;

    /// The same on the [device of a rail](crate::Rail::device).
    fn handle_on(&self, device: usize) -> Option<DeviceHandle> {
        self.handle().filter(|_| device == 0)
    }

    /// What the application gives back with its buffers, to spare the carrier a registration.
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

/// A read or a write of one stretch of a peer's memory.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DeviceTransfer<'a> {
    /// Whether it fills the segments.
    pub is_read: bool,
    /// The local memory. A segment may be empty.
    pub segments: &'a [IoVec],
    /// The sum of their lengths, which is not 0.
    pub len: usize,
    /// Whether the device must take the bytes during the call.
    pub is_inject: bool,
    /// Whether it is done only once the peer's processor can see the bytes, and not when its device has them.
    pub awaits_delivery: bool,
    /// A write's CQ data.
    pub data: Option<u64>,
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
