//! The requests that move data.

use std::ffi::c_void;

use crate::{Addr, AtomicOp, Datatype, OpFlags};

/// The caller's word for an operation, given back in its completion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Context(pub usize);

impl<T> From<*mut T> for Context {
    #[inline]
    fn from(pointer: *mut T) -> Self {
        Self(pointer.expose_provenance())
    }
}

impl Context {
    /// The pointer that C sees.
    #[inline]
    pub fn as_ptr(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// What a provider wants to be told about a registered buffer: `fi_mr_desc`. Zero is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Descriptor(pub usize);

/// A stretch of local memory, laid out as `struct iovec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct IoVec {
    /// The first byte. It may be null if the stretch is empty.
    pub base: *mut u8,
    /// The number of bytes.
    pub len: usize,
}

// SAFETY: this is only an address and a length; whoever follows the pointer answers for that.
unsafe impl Send for IoVec {}
// SAFETY: as above.
unsafe impl Sync for IoVec {}

impl From<&[u8]> for IoVec {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        Self { base: bytes.as_ptr().cast_mut(), len: bytes.len() }
    }
}

impl From<&mut [u8]> for IoVec {
    #[inline]
    fn from(bytes: &mut [u8]) -> Self {
        Self { base: bytes.as_mut_ptr(), len: bytes.len() }
    }
}

/// The local memory of one operation. The lists need last only for the call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffers<'a> {
    segments: &'a [IoVec],
    descriptors: &'a [Descriptor],
    len: usize,
}

impl<'a> Buffers<'a> {
    /// Memory that is not registered.
    #[inline]
    pub fn new(segments: &'a [IoVec]) -> Self {
        Self::registered(segments, &[])
    }

    /// Memory with a descriptor for each segment. Segments beyond the descriptors have none.
    #[inline]
    pub fn registered(segments: &'a [IoVec], descriptors: &'a [Descriptor]) -> Self {
        let len = segments.iter().fold(0, |sum: usize, segment| sum.saturating_add(segment.len));
        Self { segments, descriptors, len }
    }

    /// The stretches of memory, in order.
    #[inline]
    pub fn segments(&self) -> &'a [IoVec] {
        self.segments
    }

    /// The descriptor of the segment at `index`.
    #[inline]
    pub fn descriptor(&self, index: usize) -> Descriptor {
        self.descriptors.get(index).copied().unwrap_or_default()
    }

    /// The number of bytes in all segments.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// A stretch of a peer's registered memory, laid out as `struct fi_rma_iov`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct RemoteSpan {
    /// An offset into the region or, under [`MrMode::VIRT_ADDR`](crate::MrMode), a virtual address.
    pub address: u64,
    /// The number of bytes.
    pub len: usize,
    /// The region's key.
    pub key: u64,
}

/// The length of a small inject and whether it has a tag and CQ data, in one word. With that, all of it fits the registers
/// of a call: in a burst each store counts, because it waits behind those that go to the peer.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct InjectShape(u64);

impl InjectShape {
    pub(crate) const MAX_LEN: usize = 32;
    const TAGGED: u64 = 1 << 8;
    const CQ_DATA: u64 = 1 << 9;

    #[inline(always)]
    pub(crate) fn new(len: u8, is_tagged: bool, has_data: bool) -> Self {
        Self(u64::from(len) | (u64::from(is_tagged) * Self::TAGGED) | (u64::from(has_data) * Self::CQ_DATA))
    }

    /// Puts a number of the provider's into the half of the word that is free.
    #[inline(always)]
    #[must_use]
    pub fn with_number(self, number: u32) -> Self {
        Self(self.0 | u64::from(number) << u32::BITS)
    }

    /// That number, or 0.
    #[inline(always)]
    pub fn number(self) -> u32 {
        (self.0 >> u32::BITS) as u32
    }

    /// Calls `work` with the message of this shape.
    #[inline(always)]
    pub fn message<R>(self, base: *mut u8, peer: Addr, tag: u64, data: u64, work: impl FnOnce(&Message<'_>) -> R) -> R {
        let (mut flags, segment) = (OpFlags::INJECT, IoVec { base, len: usize::from(self.0 as u8) });
        flags.set(OpFlags::REMOTE_CQ_DATA, self.0 & Self::CQ_DATA != 0);
        let (buffers, tag) =
            (Buffers::new(std::slice::from_ref(&segment)), (self.0 & Self::TAGGED != 0).then_some(tag));
        work(&Message { buffers, peer, tag, data, context: Context::default(), flags })
    }
}

/// A message to send.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    /// The payload.
    pub buffers: Buffers<'a>,
    /// The receiver.
    pub peer: Addr,
    /// The tag of a tagged message.
    pub tag: Option<u64>,
    /// The word that [`OpFlags::REMOTE_CQ_DATA`] carries.
    pub data: u64,
    /// Given back in the completion.
    pub context: Context,
    /// Modifies the send.
    pub flags: OpFlags,
}

/// Room for a message.
// `ignore` and `context` are `fi_trecv`'s two stack arguments. Side by side they would be copied as
// one vector, which stalls on the two pushes.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Receive<'a> {
    /// Where the payload goes.
    pub buffers: Buffers<'a>,
    /// The tag to match; `None` takes untagged messages.
    pub tag: Option<u64>,
    /// The bits of the tag that need not match.
    pub ignore: u64,
    /// The only sender to accept, or [`Addr::UNSPEC`].
    pub peer: Addr,
    /// Given back in the completion.
    pub context: Context,
    /// Modifies the receive.
    pub flags: OpFlags,
}

/// A read or a write of a peer's memory.
#[derive(Clone, Copy, Debug)]
pub struct Rma<'a> {
    /// The local side.
    pub buffers: Buffers<'a>,
    /// The target.
    pub peer: Addr,
    /// The remote side.
    pub remote: &'a [RemoteSpan],
    /// The word that [`OpFlags::REMOTE_CQ_DATA`] carries.
    pub data: u64,
    /// Given back in the completion.
    pub context: Context,
    /// Modifies the access.
    pub flags: OpFlags,
}

/// The three families of atomic call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AtomicClass {
    /// Changes the target: `fi_atomic`.
    Update,
    /// Also returns what the target held: `fi_fetch_atomic`.
    Fetch,
    /// Also takes values to compare with: `fi_compare_atomic`.
    Compare,
}

impl AtomicClass {
    /// Whether `op` belongs to this family.
    pub fn has(self, op: AtomicOp) -> bool {
        let compares = (AtomicOp::CSWAP.0..=AtomicOp::MSWAP.0).contains(&op.0);
        match self {
            Self::Compare => compares,
            Self::Fetch => !compares && op.0 <= AtomicOp::DIFF.0,
            Self::Update => op != AtomicOp::READ && Self::Fetch.has(op),
        }
    }
}

/// An atomic operation on a peer's memory. Every length is in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Atomic<'a> {
    /// The family of the call.
    pub class: AtomicClass,
    /// The type of the elements.
    pub datatype: Datatype,
    /// What is done to each.
    pub op: AtomicOp,
    /// The operands; empty for [`AtomicOp::READ`].
    pub operands: Buffers<'a>,
    /// The values to compare with; empty unless the class is [`AtomicClass::Compare`].
    pub compare: Buffers<'a>,
    /// Where the target's old values go; empty if the class is [`AtomicClass::Update`].
    pub result: Buffers<'a>,
    /// The target.
    pub peer: Addr,
    /// The elements to work on.
    pub remote: &'a [RemoteSpan],
    /// The word that [`OpFlags::REMOTE_CQ_DATA`] carries.
    pub data: u64,
    /// Given back in the completion.
    pub context: Context,
    /// Modifies the operation.
    pub flags: OpFlags,
}

impl Atomic<'_> {
    /// The number of bytes of the target that are worked on.
    #[inline]
    pub fn target_len(&self) -> usize {
        if self.op == AtomicOp::READ { self.result.len() } else { self.operands.len() }
    }
}

/// Any one request, for a call that puts it off.
#[derive(Clone, Copy, Debug)]
pub enum Transfer<'a> {
    /// A send.
    Send(Message<'a>),
    /// A receive.
    Receive(Receive<'a>),
    /// A read.
    Read(Rma<'a>),
    /// A write.
    Write(Rma<'a>),
    /// An atomic operation.
    Atomic(Atomic<'a>),
}

impl Transfer<'_> {
    /// What modifies it.
    pub fn flags(&self) -> OpFlags {
        match self {
            Self::Send(Message { flags, .. })
            | Self::Receive(Receive { flags, .. })
            | Self::Read(Rma { flags, .. })
            | Self::Write(Rma { flags, .. })
            | Self::Atomic(Atomic { flags, .. }) => *flags,
        }
    }
}
