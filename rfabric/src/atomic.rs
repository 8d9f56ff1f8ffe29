//! Atomic operations on a peer's memory.

use fabric_core::{AtomicClass, AtomicOp, Buffers, Datatype, ErrorKind, Fault, IoVec, Result, Transfer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::transfer::{Parts, Post, Summary, start};
use crate::wording::Called;
use crate::{Buffer, Endpoint, Peer, RemoteKey, Request};

/// A number that atomic operations work on.
pub trait Element: FromBytes + IntoBytes + Immutable + Copy {
    /// Its name in libfabric.
    const DATATYPE: Datatype;
}

macro_rules! elements {
    ($($number:ty: $datatype:ident),*) => {$(
        impl Element for $number {
            const DATATYPE: Datatype = Datatype::$datatype;
        }
    )*};
}

elements!(i8: INT8, u8: UINT8, i16: INT16, u16: UINT16, i32: INT32, u32: UINT32, i64: INT64, u64: UINT64);
elements!(i128: INT128, u128: UINT128, f32: FLOAT, f64: DOUBLE);

/// From [`Endpoint::update`], [`Endpoint::fetch`] and [`Endpoint::compare`].
///
/// Its buffer has three equal parts: the result, the operands and the values to compare with.
#[derive(Clone, Copy, Debug)]
pub struct Atomic {
    peer: Peer,
    remote: RemoteKey,
    class: AtomicClass,
    datatype: Datatype,
    op: AtomicOp,
}

/// Each works on as many elements, from the start of `remote`, as it has operands. Each element is
/// atomic by itself.
impl Endpoint {
    /// Combines `operands` into a peer's memory.
    pub fn update<T: Element>(
        &self,
        peer: Peer,
        remote: RemoteKey,
        op: AtomicOp,
        operands: &[T],
    ) -> Result<Request<'_, Atomic>> {
        self.atomic(Atomic { peer, remote, class: AtomicClass::Update, datatype: T::DATATYPE, op }, operands, operands)
    }

    /// As [`update`](Self::update), and [`Done::values`](crate::Done::values) are what the memory
    /// held before. [`AtomicOp::READ`] changes nothing, and takes only their number from `operands`.
    pub fn fetch<T: Element>(
        &self,
        peer: Peer,
        remote: RemoteKey,
        op: AtomicOp,
        operands: &[T],
    ) -> Result<Request<'_, Atomic>> {
        self.atomic(Atomic { peer, remote, class: AtomicClass::Fetch, datatype: T::DATATYPE, op }, operands, operands)
    }

    /// As [`fetch`](Self::fetch), for [`AtomicOp::CSWAP`] and its relatives: writes each of `new`
    /// where the memory compares as `op` says with `expected`.
    pub fn compare<T: Element>(
        &self,
        peer: Peer,
        remote: RemoteKey,
        op: AtomicOp,
        expected: &[T],
        new: &[T],
    ) -> Result<Request<'_, Atomic>> {
        if expected.len() != new.len() {
            let fault = Fault::value(
                ErrorKind::Invalid,
                "the number of expected values",
                expected.len(),
                "differs from the new ones'",
            );
            return Err(fault.accepted(new.len()).into()).called("compare");
        }
        self.atomic(Atomic { peer, remote, class: AtomicClass::Compare, datatype: T::DATATYPE, op }, new, expected)
    }

    fn atomic<T: Element>(&self, atomic: Atomic, operands: &[T], compared: &[T]) -> Result<Request<'_, Atomic>> {
        let mut buffer = self.buffer_from([operands, operands, compared].map(IntoBytes::as_bytes).concat())?;
        buffer.set_len(if atomic.class == AtomicClass::Update { 0 } else { size_of_val(operands) });
        Ok(Request::new(self, buffer, atomic))
    }
}

impl Post for Atomic {
    fn summary(&self) -> Summary {
        Summary::outbound("atomic", self.peer, false)
    }

    fn memory(&self, buffer: &Buffer) -> IoVec {
        buffer.whole()
    }

    unsafe fn post(
        &self,
        endpoint: &Endpoint,
        Parts { memory, descriptor, peer, context, flags, data, trigger }: Parts<'_>,
    ) -> Result<()> {
        let len = memory.len / 3;
        let (parts, descriptors) =
            ([0, 1, 2].map(|part| [IoVec { base: memory.base.wrapping_add(part * len), len }]), [descriptor]);
        let [result, operands, compare] = parts.each_ref().map(|part| Buffers::registered(part, &descriptors));
        let Self { class, datatype, op, .. } = *self;
        let remote = &[self.remote.span(len)?];
        let atomic =
            fabric_core::Atomic { class, datatype, op, operands, compare, result, peer, remote, data, context, flags };
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { start(&endpoint.0.raw, Transfer::Atomic(atomic), trigger) }
    }
}
