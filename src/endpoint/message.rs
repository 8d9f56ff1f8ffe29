//! `fi_msg` and `fi_tagged`.

use fabric_abi::{fi_msg, fi_msg_tagged, fi_ops_msg, fi_ops_tagged, iovec};
use fabric_core::{Addr, Buffers, Direction, IoVec, Message, OpFlags, Receive, Result, Transfer};

use super::{Descriptors, Ep, Flags, Pointer, Portal, Source, entries, triggered};
use crate::arguments::{buffers, required, single};
use crate::handle::Handle;

pub(super) static UNTAGGED_OPS: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv: Some(recv),
    recvv: Some(recvv),
    recvmsg: Some(recvmsg),
    send: Some(send),
    sendv: Some(sendv),
    sendmsg: Some(sendmsg),
    inject: Some(inject),
    senddata: Some(senddata),
    injectdata: Some(injectdata),
};

pub(super) static TAGGED_OPS: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: Some(trecv),
    recvv: Some(trecvv),
    recvmsg: Some(trecvmsg),
    send: Some(tsend),
    sendv: Some(tsendv),
    sendmsg: Some(tsendmsg),
    inject: Some(tinject),
    senddata: Some(tsenddata),
    injectdata: Some(tinjectdata),
};

#[inline(always)]
pub(super) unsafe fn transmit(
    ep: Ep,
    buffers: Buffers<'_>,
    peer: u64,
    tag: Option<u64>,
    data: u64,
    context: Pointer,
    flags: Flags<'_>,
) -> Result<()> {
    // SAFETY: the entry points vouch for the endpoint and the buffers.
    unsafe {
        let portal @ Portal { inner: endpoint, .. } = Handle::get(ep);
        let resolved = flags.resolve(|| portal.default_flags(Direction::Transmit));
        let message = Message { buffers, peer: Addr(peer), tag, data, context: context.into(), flags: resolved };
        if resolved.contains(OpFlags::TRIGGER) {
            return triggered::post(endpoint, Transfer::Send(message), context, flags.work());
        }
        endpoint.send(message)
    }
}

#[inline(always)]
unsafe fn inject_one(ep: Ep, buf: Source, len: usize, peer: u64, tag: Option<u64>, data: Option<u64>) -> Result<()> {
    // SAFETY: the entry points vouch for the endpoint and the buffer.
    unsafe {
        Handle::<Portal>::get(ep).inner.inject_one(IoVec { base: buf.cast_mut().cast(), len }, Addr(peer), tag, data)
    }
}

#[inline(always)]
pub(super) unsafe fn post(
    ep: Ep,
    buffers: Buffers<'_>,
    peer: u64,
    tag: Option<u64>,
    ignore: u64,
    context: Pointer,
    flags: Flags<'_>,
) -> Result<()> {
    // SAFETY: the entry points vouch for the endpoint and the buffers.
    unsafe {
        let portal @ Portal { inner: endpoint, .. } = Handle::get(ep);
        // An endpoint's default FI_MULTI_RECV is meant for its untagged receives.
        let defaults = || {
            portal.default_flags(Direction::Receive)
                - if tag.is_some() { OpFlags::MULTI_RECV } else { Default::default() }
        };
        let receive =
            Receive { buffers, peer: Addr(peer), tag, ignore, context: context.into(), flags: flags.resolve(defaults) };
        if receive.flags.contains(OpFlags::TRIGGER) {
            return triggered::post(endpoint, Transfer::Receive(receive), context, flags.work());
        }
        endpoint.receive(receive)
    }
}

entries! {
    recv = "fi_recv"(ep: Ep, buf: Pointer, len: usize, desc: Pointer, peer: u64, context: Pointer)
        => post(ep, buffers(&single(buf, len), &mut { desc }, 1)?, peer, None, 0, context, Flags::DEFAULT);
    recvv = "fi_recvv"(ep: Ep, iov: *const iovec, desc: Descriptors, count: usize, peer: u64, context: Pointer)
        => post(ep, buffers(iov, desc, count)?, peer, None, 0, context, Flags::DEFAULT);
    recvmsg = "fi_recvmsg"(ep: Ep, msg: *const fi_msg, flags: u64) => required("msg", msg).and_then(|m| {
        post(ep, buffers(m.msg_iov, m.desc, m.iov_count)?, m.addr, None, 0, m.context, Flags::Given(flags))
    });
    send = "fi_send"(ep: Ep, buf: Source, len: usize, desc: Pointer, peer: u64, context: Pointer)
        => transmit(ep, buffers(&single(buf, len), &mut { desc }, 1)?, peer, None, 0, context, Flags::DEFAULT);
    sendv = "fi_sendv"(ep: Ep, iov: *const iovec, desc: Descriptors, count: usize, peer: u64, context: Pointer)
        => transmit(ep, buffers(iov, desc, count)?, peer, None, 0, context, Flags::DEFAULT);
    sendmsg = "fi_sendmsg"(ep: Ep, msg: *const fi_msg, flags: u64) => required("msg", msg).and_then(|m| {
        transmit(ep, buffers(m.msg_iov, m.desc, m.iov_count)?, m.addr, None, m.data, m.context, Flags::Given(flags))
    });
    inject = "fi_inject"(ep: Ep, buf: Source, len: usize, peer: u64)
        => inject_one(ep, buf, len, peer, None, None);
    senddata = "fi_senddata"(ep: Ep, buf: Source, len: usize, desc: Pointer, data: u64, peer: u64, context: Pointer)
        => transmit(ep, buffers(&single(buf, len), &mut { desc }, 1)?, peer, None, data, context, Flags::DEFAULT_WITH_DATA);
    injectdata = "fi_injectdata"(ep: Ep, buf: Source, len: usize, data: u64, peer: u64)
        => inject_one(ep, buf, len, peer, None, Some(data));

    trecv = "fi_trecv"(ep: Ep, buf: Pointer, len: usize, desc: Pointer, peer: u64, tag: u64, ignore: u64, context: Pointer)
        => post(ep, buffers(&single(buf, len), &mut { desc }, 1)?, peer, Some(tag), ignore, context, Flags::DEFAULT);
    trecvv = "fi_trecvv"(
        ep: Ep, iov: *const iovec, desc: Descriptors, count: usize, peer: u64, tag: u64, ignore: u64, context: Pointer
    ) => post(ep, buffers(iov, desc, count)?, peer, Some(tag), ignore, context, Flags::DEFAULT);
    trecvmsg = "fi_trecvmsg"(ep: Ep, msg: *const fi_msg_tagged, flags: u64) => required("msg", msg).and_then(|m| {
        post(ep, buffers(m.msg_iov, m.desc, used_segments(m, flags))?, m.addr, Some(m.tag), m.ignore, m.context, Flags::Given(flags))
    });
    tsend = "fi_tsend"(ep: Ep, buf: Source, len: usize, desc: Pointer, peer: u64, tag: u64, context: Pointer)
        => transmit(ep, buffers(&single(buf, len), &mut { desc }, 1)?, peer, Some(tag), 0, context, Flags::DEFAULT);
    tsendv = "fi_tsendv"(ep: Ep, iov: *const iovec, desc: Descriptors, count: usize, peer: u64, tag: u64, context: Pointer)
        => transmit(ep, buffers(iov, desc, count)?, peer, Some(tag), 0, context, Flags::DEFAULT);
    tsendmsg = "fi_tsendmsg"(ep: Ep, msg: *const fi_msg_tagged, flags: u64) => required("msg", msg).and_then(|m| {
        transmit(ep, buffers(m.msg_iov, m.desc, m.iov_count)?, m.addr, Some(m.tag), m.data, m.context, Flags::Given(flags))
    });
    tinject = "fi_tinject"(ep: Ep, buf: Source, len: usize, peer: u64, tag: u64)
        => inject_one(ep, buf, len, peer, Some(tag), None);
    tsenddata = "fi_tsenddata"(ep: Ep, buf: Source, len: usize, desc: Pointer, data: u64, peer: u64, tag: u64, context: Pointer)
        => transmit(ep, buffers(&single(buf, len), &mut { desc }, 1)?, peer, Some(tag), data, context, Flags::DEFAULT_WITH_DATA);
    tinjectdata = "fi_tinjectdata"(ep: Ep, buf: Source, len: usize, data: u64, peer: u64, tag: u64)
        => inject_one(ep, buf, len, peer, Some(tag), Some(data));
}

/// A peek and a discard ignore the buffers, so programs leave that part of the struct unset.
fn used_segments(message: &fi_msg_tagged, flags: u64) -> usize {
    let ignoring = OpFlags::PEEK | OpFlags::DISCARD;
    if flags & ignoring.bits() == 0 { message.iov_count } else { 0 }
}
