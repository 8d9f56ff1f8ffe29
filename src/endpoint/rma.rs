//! `fi_rma`.

use fabric_abi::{fi_msg_rma, fi_ops_rma, iovec};
use fabric_core::{Addr, Buffers, Direction, OpFlags, RemoteSpan, Result, Rma, Transfer};

use super::{Descriptors, Ep, Flags, NULL, Pointer, Portal, Source, entries, triggered};
use crate::arguments::{buffers, list, required, single};
use crate::handle::Handle;

pub(super) static OPS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read: Some(read),
    readv: Some(readv),
    readmsg: Some(readmsg),
    write: Some(write),
    writev: Some(writev),
    writemsg: Some(writemsg),
    inject: Some(inject),
    writedata: Some(writedata),
    injectdata: Some(injectdata),
};

#[derive(Clone, Copy)]
pub(super) enum Verb {
    Read,
    Write,
}

use Verb::{Read, Write};

#[inline(always)]
unsafe fn access(ep: Ep, verb: Verb, mut rma: Rma<'_>, flags: Flags<'_>) -> Result<()> {
    // SAFETY: the entry points vouch for the endpoint and the buffers.
    unsafe {
        let portal @ Portal { inner: endpoint, .. } = Handle::get(ep);
        rma.flags = flags.resolve(|| portal.default_flags(Direction::Transmit));
        match verb {
            _ if rma.flags.contains(OpFlags::TRIGGER) => {
                let transfer = if matches!(verb, Read) { Transfer::Read(rma) } else { Transfer::Write(rma) };
                triggered::post(endpoint, transfer, rma.context.as_ptr(), flags.work())
            }
            Read => endpoint.read(rma),
            Write if flags.is_inject() => endpoint.inject_write(rma),
            Write => endpoint.write(rma),
        }
    }
}

/// An access to one span, as long as the local buffers.
#[inline(always)]
unsafe fn access_span(
    ep: Ep,
    verb: Verb,
    buffers: Buffers<'_>,
    [peer, address, key]: [u64; 3],
    data: u64,
    context: Pointer,
    flags: Flags<'_>,
) -> Result<()> {
    let remote = &[RemoteSpan { address, len: buffers.len(), key }];
    let rma = Rma { buffers, peer: Addr(peer), remote, data, context: context.into(), flags: Default::default() };
    // SAFETY: the entry points vouch for the endpoint and the buffers.
    unsafe { access(ep, verb, rma, flags) }
}

pub(super) unsafe fn access_message(ep: Ep, verb: Verb, message: *const fi_msg_rma, flags: Flags<'_>) -> Result<()> {
    // SAFETY: the entry points vouch for all of it, and `RemoteSpan` is laid out as `fi_rma_iov`.
    unsafe {
        let m = required("msg", message)?;
        let (buffers, remote) =
            (buffers(m.msg_iov, m.desc, m.iov_count)?, list("rma_iov", m.rma_iov.cast(), m.rma_iov_count)?);
        let rma = Rma {
            buffers,
            peer: Addr(m.addr),
            remote,
            data: m.data,
            context: m.context.into(),
            flags: Default::default(),
        };
        access(ep, verb, rma, flags)
    }
}

entries! {
    read = "fi_read"(ep: Ep, buf: Pointer, len: usize, desc: Pointer, peer: u64, at: u64, key: u64, context: Pointer)
        => access_span(ep, Read, buffers(&single(buf, len), &mut { desc }, 1)?, [peer, at, key], 0, context, Flags::DEFAULT);
    readv = "fi_readv"(ep: Ep, iov: *const iovec, desc: Descriptors, count: usize, peer: u64, at: u64, key: u64, context: Pointer)
        => access_span(ep, Read, buffers(iov, desc, count)?, [peer, at, key], 0, context, Flags::DEFAULT);
    readmsg = "fi_readmsg"(ep: Ep, msg: *const fi_msg_rma, flags: u64) => access_message(ep, Read, msg, Flags::Given(flags));
    write = "fi_write"(ep: Ep, buf: Source, len: usize, desc: Pointer, peer: u64, at: u64, key: u64, context: Pointer)
        => access_span(ep, Write, buffers(&single(buf, len), &mut { desc }, 1)?, [peer, at, key], 0, context, Flags::DEFAULT);
    writev = "fi_writev"(ep: Ep, iov: *const iovec, desc: Descriptors, count: usize, peer: u64, at: u64, key: u64, context: Pointer)
        => access_span(ep, Write, buffers(iov, desc, count)?, [peer, at, key], 0, context, Flags::DEFAULT);
    writemsg = "fi_writemsg"(ep: Ep, msg: *const fi_msg_rma, flags: u64) => access_message(ep, Write, msg, Flags::Given(flags));
    inject = "fi_inject_write"(ep: Ep, buf: Source, len: usize, peer: u64, at: u64, key: u64)
        => access_span(ep, Write, buffers(&single(buf, len), NULL.cast(), 1)?, [peer, at, key], 0, NULL, Flags::INJECT);
    writedata = "fi_writedata"(
        ep: Ep, buf: Source, len: usize, desc: Pointer, data: u64, peer: u64, at: u64, key: u64, context: Pointer
    ) => access_span(ep, Write, buffers(&single(buf, len), &mut { desc }, 1)?, [peer, at, key], data, context, Flags::DEFAULT_WITH_DATA);
    injectdata = "fi_inject_writedata"(ep: Ep, buf: Source, len: usize, data: u64, peer: u64, at: u64, key: u64)
        => access_span(ep, Write, buffers(&single(buf, len), NULL.cast(), 1)?, [peer, at, key], data, NULL, Flags::INJECT_WITH_DATA);
}
