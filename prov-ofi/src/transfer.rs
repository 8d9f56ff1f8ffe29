//! The C call for each transfer: an inject call where one says it all, and otherwise the `msg` form.
//!
//! Every function here has the contract of [`fabric_core::provider::Endpoint`]'s transfers.

use std::ffi::c_void;
use std::ptr::null;

use fabric_abi::{fi_msg, fi_msg_atomic, fi_msg_rma, fi_msg_tagged};
use fabric_core::{
    Atomic, AtomicClass, AtomicOp, Buffers, Context, Direction, ErrorKind, Message, OpFlags, Receive, RemoteSpan,
    Result, Rma,
};

use crate::endpoint::{Endpoint, Posting, Route};
use crate::lists::{Segments, Spans};

/// The source of an operation that an inject call can stand for. Such a call can also express the `other` flags.
///
/// An inject call has no context. On a selective binding one is worth keeping, to name a failure.
fn injectable(
    route: &Route,
    buffers: &Buffers<'_>,
    (context, flags): (Context, OpFlags),
    other: OpFlags,
) -> Option<(*const c_void, usize)> {
    let is_plain = flags - other - OpFlags::INJECT_COMPLETE == OpFlags::INJECT;
    match buffers.segments() {
        _ if !is_plain || route.selective && context != Context::default() => None,
        [] => Some((null(), 0)),
        [only] => Some((only.base.cast_const().cast(), only.len)),
        _ => None,
    }
}

fn only(remote: &[RemoteSpan]) -> Option<RemoteSpan> {
    remote.first().copied().filter(|_| remote.len() == 1)
}

/// A source that is copied during the call needs no descriptor.
fn check_source(endpoint: &Endpoint, buffers: &Buffers<'_>, flags: OpFlags) -> Result<()> {
    if flags.contains(OpFlags::INJECT) { Ok(()) } else { endpoint.check_registered(buffers) }
}

pub fn plain(at: &Posting<'_, Segments>, addr: u64, data: u64) -> fi_msg {
    let (local, context) = (at.lists, at.context);
    fi_msg { msg_iov: local.iov(), desc: local.desc(), iov_count: local.count(), addr, context, data }
}

pub fn tagged(plain: fi_msg, tag: u64, ignore: u64) -> fi_msg_tagged {
    let fi_msg { msg_iov, desc, iov_count, addr, context, data } = plain;
    fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, ignore, context, data }
}

pub unsafe fn send(endpoint: &Endpoint, message: &Message<'_>) -> Result<()> {
    let &Message { ref buffers, peer, tag, data, context, flags } = message;
    let route = endpoint.route(Direction::Transmit)?;
    if let Some((buf, len)) = injectable(route, buffers, (context, flags), OpFlags::REMOTE_CQ_DATA) {
        // SAFETY: the endpoint is open, and the caller vouches for the source.
        let (call, status) = endpoint.object.with(|ep| unsafe {
            match (tag, flags.contains(OpFlags::REMOTE_CQ_DATA)) {
                (None, false) => ("fi_inject", call!((*ep).msg, inject(ep, buf, len, peer.0))),
                (None, true) => ("fi_injectdata", call!((*ep).msg, injectdata(ep, buf, len, data, peer.0))),
                (Some(tag), false) => ("fi_tinject", call!((*ep).tagged, inject(ep, buf, len, peer.0, tag))),
                (Some(tag), true) => {
                    ("fi_tinjectdata", call!((*ep).tagged, injectdata(ep, buf, len, data, peer.0, tag)))
                }
            }
        });
        return endpoint.object.scope.api.check(call, status).map(drop);
    }
    check_source(endpoint, buffers, flags)?;
    let call = if tag.is_some() { "fi_tsendmsg" } else { "fi_sendmsg" };
    // SAFETY: the endpoint is open, `post` makes the lists and the context last, and the caller the buffers.
    endpoint.post(call, route, (context, flags), Segments::new(buffers, 1), |at| unsafe {
        let msg = plain(&at, peer.0, data);
        match tag {
            None => call!((*at.ep).msg, sendmsg(at.ep, &msg, at.flags)),
            Some(tag) => call!((*at.ep).tagged, sendmsg(at.ep, &tagged(msg, tag, 0), at.flags)),
        }
    })
}

pub unsafe fn receive(endpoint: &Endpoint, receive: &Receive<'_>) -> Result<()> {
    let &Receive { ref buffers, peer, tag, ignore, context, flags } = receive;
    let route = endpoint.route(Direction::Receive)?;
    endpoint.check_registered(buffers)?;
    let call = if tag.is_some() { "fi_trecvmsg" } else { "fi_recvmsg" };
    // SAFETY: the endpoint is open, `post` makes the lists and the context last, and the caller the buffers.
    endpoint.post(call, route, (context, flags), Segments::new(buffers, 1), |at| unsafe {
        let msg = plain(&at, peer.0, 0);
        match tag {
            None => call!((*at.ep).msg, recvmsg(at.ep, &msg, at.flags)),
            Some(tag) => call!((*at.ep).tagged, recvmsg(at.ep, &tagged(msg, tag, ignore), at.flags)),
        }
    })
}

pub fn rma_lists(rma: &Rma<'_>) -> (Segments, Spans) {
    (Segments::new(&rma.buffers, 1), Spans::new(rma.remote, 1))
}

pub fn rma_msg(at: &Posting<'_, (Segments, Spans)>, rma: &Rma<'_>) -> fi_msg_rma {
    let (local, remote) = at.lists;
    fi_msg_rma {
        msg_iov: local.iov(),
        desc: local.desc(),
        iov_count: local.count(),
        addr: rma.peer.0,
        rma_iov: remote.iov(),
        rma_iov_count: remote.count(),
        context: at.context,
        data: rma.data,
    }
}

pub unsafe fn read(endpoint: &Endpoint, rma: &Rma<'_>) -> Result<()> {
    let route = endpoint.route(Direction::Transmit)?;
    endpoint.check_registered(&rma.buffers)?;
    // SAFETY: the endpoint is open, `post` makes the lists and the context last, and the caller the buffers.
    endpoint.post("fi_readmsg", route, (rma.context, rma.flags), rma_lists(rma), |at| unsafe {
        call!((*at.ep).rma, readmsg(at.ep, &rma_msg(&at, rma), at.flags))
    })
}

pub unsafe fn write(endpoint: &Endpoint, rma: &Rma<'_>) -> Result<()> {
    let &Rma { ref buffers, peer, remote, data, context, flags } = rma;
    let route = endpoint.route(Direction::Transmit)?;
    let inject = injectable(route, buffers, (context, flags), OpFlags::REMOTE_CQ_DATA).zip(only(remote));
    if let Some(((buf, len), RemoteSpan { address, key, .. })) = inject {
        // SAFETY: the endpoint is open, and the caller vouches for the source.
        let (call, status) = endpoint.object.with(|ep| unsafe {
            if flags.contains(OpFlags::REMOTE_CQ_DATA) {
                ("fi_inject_writedata", call!((*ep).rma, injectdata(ep, buf, len, data, peer.0, address, key)))
            } else {
                ("fi_inject_write", call!((*ep).rma, inject(ep, buf, len, peer.0, address, key)))
            }
        });
        return endpoint.object.scope.api.check(call, status).map(drop);
    }
    check_source(endpoint, buffers, flags)?;
    // SAFETY: the endpoint is open, `post` makes the lists and the context last, and the caller the buffers.
    endpoint.post("fi_writemsg", route, (context, flags), rma_lists(rma), |at| unsafe {
        call!((*at.ep).rma, writemsg(at.ep, &rma_msg(&at, rma), at.flags))
    })
}

/// The operands, what to compare with, the result and the target.
type AtomicLists = (Segments, Segments, Segments, Spans);

/// `size` is that of an element.
pub fn atomic_lists(atomic: &Atomic<'_>, size: usize) -> AtomicLists {
    let operands = match atomic.op {
        AtomicOp::READ => Segments::unbacked(atomic.target_len() / size),
        _ => Segments::new(&atomic.operands, size),
    };
    (
        operands,
        Segments::new(&atomic.compare, size),
        Segments::new(&atomic.result, size),
        Spans::new(atomic.remote, size),
    )
}

pub fn atomic_msg(at: &Posting<'_, AtomicLists>, atomic: &Atomic<'_>) -> fi_msg_atomic {
    let (operands, .., remote) = at.lists;
    fi_msg_atomic {
        msg_iov: operands.ioc(),
        desc: operands.desc(),
        iov_count: operands.count(),
        addr: atomic.peer.0,
        rma_iov: remote.ioc(),
        rma_iov_count: remote.count(),
        datatype: atomic.datatype.0,
        op: atomic.op.0,
        context: at.context,
        data: atomic.data,
    }
}

pub unsafe fn atomic(endpoint: &Endpoint, atomic: &Atomic<'_>) -> Result<()> {
    let &Atomic { class, datatype, op, ref operands, peer, remote, context, flags, .. } = atomic;
    let route = endpoint.route(Direction::Transmit)?;
    let size = datatype.size().ok_or(ErrorKind::Unsupported)?;
    let inject = injectable(route, operands, (context, flags), OpFlags::empty()).zip(only(remote));
    if let Some(((buf, len), RemoteSpan { address, key, .. })) = inject.filter(|_| class == AtomicClass::Update) {
        // SAFETY: the endpoint is open, and the caller vouches for the source.
        let injected = endpoint.object.call("fi_inject_atomic", |ep| unsafe {
            call!((*ep).atomic, inject(ep, buf, len / size, peer.0, address, key, datatype.0, op.0))
        });
        return injected.map(drop);
    }
    check_source(endpoint, operands, flags)?;
    check_source(endpoint, &atomic.compare, flags)?;
    endpoint.check_registered(&atomic.result)?;

    let call = match class {
        AtomicClass::Update => "fi_atomicmsg",
        AtomicClass::Fetch => "fi_fetch_atomicmsg",
        AtomicClass::Compare => "fi_compare_atomicmsg",
    };
    endpoint.post(call, route, (context, flags), atomic_lists(atomic, size), |at| {
        let (msg, Posting { ep, lists: (_, compare, result, _), flags, .. }) = (&atomic_msg(&at, atomic), at);
        let (with, with_desc, with_count) = (compare.ioc(), compare.desc(), compare.count());
        let (old, old_desc, old_count) = (result.ioc(), result.desc(), result.count());
        // SAFETY: the endpoint is open, `post` makes the lists and the context last, and the caller the buffers.
        unsafe {
            match class {
                AtomicClass::Update => call!((*ep).atomic, writemsg(ep, msg, flags)),
                AtomicClass::Fetch => call!((*ep).atomic, readwritemsg(ep, msg, old, old_desc, old_count, flags)),
                AtomicClass::Compare => call!(
                    (*ep).atomic,
                    compwritemsg(ep, msg, with, with_desc, with_count, old, old_desc, old_count, flags)
                ),
            }
        }
    })
}
