//! `fi_atomic`. C counts in elements, and the core in bytes.

use std::ffi::{c_int, c_uint};

use fabric_abi::{fi_ioc, fi_msg_atomic, fi_ops_atomic, fi_rma_ioc};
use fabric_core::{
    Addr, Atomic, AtomicClass, AtomicOp, Datatype, Direction, IoVec, OpFlags, RemoteSpan, Result, Transfer,
};
use smallvec::SmallVec;

use super::{Descriptors, Ep, Flags, NULL, Pointer, Portal, Source, entries, triggered};
use crate::arguments::{described, list, required};
use crate::boundary::probe;
use crate::handle::Handle;

pub(super) static OPS: fi_ops_atomic = fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write: Some(update),
    writev: Some(updatev),
    writemsg: Some(updatemsg),
    inject: Some(inject),
    readwrite: Some(fetch),
    readwritev: Some(fetchv),
    readwritemsg: Some(fetchmsg),
    compwrite: Some(compare),
    compwritev: Some(comparev),
    compwritemsg: Some(comparemsg),
    writevalid: Some(update_valid),
    readwritevalid: Some(fetch_valid),
    compwritevalid: Some(compare_valid),
};

/// A list of arrays of elements, with its descriptors and its length.
#[derive(Clone, Copy)]
pub(super) struct Arrays(pub(super) *const fi_ioc, pub(super) Descriptors, pub(super) usize);

pub(super) const NONE: Arrays = Arrays(std::ptr::null(), std::ptr::null_mut(), 0);

fn array(buf: Source, count: usize) -> fi_ioc {
    fi_ioc { addr: buf.cast_mut(), count }
}

impl Arrays {
    unsafe fn in_bytes(self, name: &str, size: usize) -> Result<SmallVec<[IoVec; 4]>> {
        // SAFETY: the entry points vouch for the list.
        let arrays = unsafe { list(name, self.0, self.2) }?;
        Ok(arrays
            .iter()
            .map(|array| IoVec { base: array.addr.cast(), len: array.count.saturating_mul(size) })
            .collect())
    }
}

/// Posts the operation that `message` describes.
pub(super) unsafe fn post(
    ep: Ep,
    class: AtomicClass,
    message: &fi_msg_atomic,
    compare: Arrays,
    result: Arrays,
    flags: Flags<'_>,
) -> Result<()> {
    let (datatype, op) = (Datatype(message.datatype), AtomicOp(message.op));
    // The core refuses a datatype that has no size.
    let size = datatype.size().unwrap_or(0);
    let operands = if op == AtomicOp::READ { NONE } else { Arrays(message.msg_iov, message.desc, message.iov_count) };
    let in_bytes =
        |span: &fi_rma_ioc| RemoteSpan { address: span.addr, len: span.count.saturating_mul(size), key: span.key };
    // SAFETY: the entry points vouch for the endpoint, the lists and the buffers.
    unsafe {
        let portal @ Portal { inner: endpoint, .. } = Handle::get(ep);
        let remote: SmallVec<[_; 4]> =
            list("rma_iov", message.rma_iov, message.rma_iov_count)?.iter().map(in_bytes).collect();
        let segments =
            [operands.in_bytes("iov", size)?, compare.in_bytes("comparev", size)?, result.in_bytes("resultv", size)?];
        let atomic = Atomic {
            class,
            datatype,
            op,
            operands: described(&segments[0], operands.1)?,
            compare: described(&segments[1], compare.1)?,
            result: described(&segments[2], result.1)?,
            peer: Addr(message.addr),
            remote: &remote,
            data: message.data,
            context: message.context.into(),
            flags: flags.resolve(|| portal.default_flags(Direction::Transmit)),
        };
        if atomic.flags.contains(OpFlags::TRIGGER) {
            return triggered::post(endpoint, Transfer::Atomic(atomic), message.context, flags.work());
        }
        if flags.is_inject() { endpoint.inject_atomic(atomic) } else { endpoint.atomic(atomic) }
    }
}

/// Posts an operation on one span, as long as the operands or, for a read, the result.
unsafe fn post_span(
    ep: Ep,
    class: AtomicClass,
    [operands, compare, result]: [Arrays; 3],
    [peer, addr, key]: [u64; 3],
    [datatype, op]: [c_uint; 2],
    context: Pointer,
    flags: Flags<'_>,
) -> Result<()> {
    let Arrays(counted, _, len) = if AtomicOp(op) == AtomicOp::READ { result } else { operands };
    // SAFETY: the entry points vouch for the endpoint, the lists and the buffers.
    unsafe {
        let count = list("iov", counted, len)?.iter().fold(0, |sum: usize, array| sum.saturating_add(array.count));
        let (Arrays(msg_iov, desc, iov_count), rma_iov) = (operands, &fi_rma_ioc { addr, count, key });
        let message = fi_msg_atomic {
            msg_iov,
            desc,
            iov_count,
            addr: peer,
            rma_iov,
            rma_iov_count: 1,
            datatype,
            op,
            context,
            data: 0,
        };
        post(ep, class, &message, compare, result, flags)
    }
}

use AtomicClass::{Compare, Fetch, Update};

entries! {
    update = "fi_atomic"(
        ep: Ep, buf: Source, count: usize, desc: Pointer,
        peer: u64, at: u64, key: u64, datatype: c_uint, op: c_uint, context: Pointer
    ) => post_span(
        ep, Update, [Arrays(&array(buf, count), &mut { desc }, 1), NONE, NONE],
        [peer, at, key], [datatype, op], context, Flags::DEFAULT,
    );
    updatev = "fi_atomicv"(
        ep: Ep, iov: *const fi_ioc, desc: Descriptors, count: usize,
        peer: u64, at: u64, key: u64, datatype: c_uint, op: c_uint, context: Pointer
    ) => post_span(ep, Update, [Arrays(iov, desc, count), NONE, NONE], [peer, at, key], [datatype, op], context, Flags::DEFAULT);
    updatemsg = "fi_atomicmsg"(ep: Ep, msg: *const fi_msg_atomic, flags: u64)
        => post(ep, Update, required("msg", msg)?, NONE, NONE, Flags::Given(flags));
    inject = "fi_inject_atomic"(ep: Ep, buf: Source, count: usize, peer: u64, at: u64, key: u64, datatype: c_uint, op: c_uint)
        => post_span(
            ep, Update, [Arrays(&array(buf, count), NULL.cast(), 1), NONE, NONE],
            [peer, at, key], [datatype, op], NULL, Flags::INJECT,
        );

    fetch = "fi_fetch_atomic"(
        ep: Ep, buf: Source, count: usize, desc: Pointer, result: Pointer, result_desc: Pointer,
        peer: u64, at: u64, key: u64, datatype: c_uint, op: c_uint, context: Pointer
    ) => post_span(
        ep, Fetch,
        [Arrays(&array(buf, count), &mut { desc }, 1), NONE, Arrays(&array(result, count), &mut { result_desc }, 1)],
        [peer, at, key], [datatype, op], context, Flags::DEFAULT,
    );
    fetchv = "fi_fetch_atomicv"(
        ep: Ep, iov: *const fi_ioc, desc: Descriptors, count: usize,
        results: *mut fi_ioc, result_desc: Descriptors, result_count: usize,
        peer: u64, at: u64, key: u64, datatype: c_uint, op: c_uint, context: Pointer
    ) => post_span(
        ep, Fetch, [Arrays(iov, desc, count), NONE, Arrays(results, result_desc, result_count)],
        [peer, at, key], [datatype, op], context, Flags::DEFAULT,
    );
    fetchmsg = "fi_fetch_atomicmsg"(
        ep: Ep, msg: *const fi_msg_atomic, results: *mut fi_ioc, result_desc: Descriptors, result_count: usize, flags: u64
    ) => post(ep, Fetch, required("msg", msg)?, NONE, Arrays(results, result_desc, result_count), Flags::Given(flags));

    compare = "fi_compare_atomic"(
        ep: Ep, buf: Source, count: usize, desc: Pointer, compared: Source, compared_desc: Pointer,
        result: Pointer, result_desc: Pointer,
        peer: u64, at: u64, key: u64, datatype: c_uint, op: c_uint, context: Pointer
    ) => post_span(
        ep, Compare,
        [
            Arrays(&array(buf, count), &mut { desc }, 1),
            Arrays(&array(compared, count), &mut { compared_desc }, 1),
            Arrays(&array(result, count), &mut { result_desc }, 1),
        ],
        [peer, at, key], [datatype, op], context, Flags::DEFAULT,
    );
    comparev = "fi_compare_atomicv"(
        ep: Ep, iov: *const fi_ioc, desc: Descriptors, count: usize,
        compared: *const fi_ioc, compared_desc: Descriptors, compared_count: usize,
        results: *mut fi_ioc, result_desc: Descriptors, result_count: usize,
        peer: u64, at: u64, key: u64, datatype: c_uint, op: c_uint, context: Pointer
    ) => post_span(
        ep, Compare,
        [Arrays(iov, desc, count), Arrays(compared, compared_desc, compared_count), Arrays(results, result_desc, result_count)],
        [peer, at, key], [datatype, op], context, Flags::DEFAULT,
    );
    comparemsg = "fi_compare_atomicmsg"(
        ep: Ep, msg: *const fi_msg_atomic, compared: *const fi_ioc, compared_desc: Descriptors, compared_count: usize,
        results: *mut fi_ioc, result_desc: Descriptors, result_count: usize, flags: u64
    ) => post(
        ep, Compare, required("msg", msg)?,
        Arrays(compared, compared_desc, compared_count), Arrays(results, result_desc, result_count), Flags::Given(flags),
    );
}

macro_rules! queries {
    ($($entry:ident = $call:literal, $class:ident;)*) => {$(
        unsafe extern "C" fn $entry(ep: Ep, datatype: c_uint, op: c_uint, count: *mut usize) -> c_int {
            // SAFETY: the call came through an endpoint's table, and the count is null or valid.
            probe($call, || unsafe {
                let limit = Handle::<Portal>::get(ep).inner.domain().atomic_limit($class, Datatype(datatype), AtomicOp(op))?;
                count.as_mut().into_iter().for_each(|count| *count = limit);
                Ok(0)
            })
        }
    )*};
}

queries! {
    update_valid = "fi_atomicvalid", Update;
    fetch_valid = "fi_fetch_atomicvalid", Fetch;
    compare_valid = "fi_compare_atomicvalid", Compare;
}
