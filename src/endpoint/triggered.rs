//! `fi_trigger`: transfers with `FI_TRIGGER`, and the domain's deferred work.

use std::ffi::c_int;

use fabric_abi::*;
use fabric_core::{
    AtomicClass, Context, Counter, CounterChange, Domain, Endpoint, ErrorKind, Fault, Result, Threshold, Transfer,
};

use super::atomic::{self, Arrays, NONE};
use super::rma::{Verb, access_message};
use super::{Ep, Flags, Pointer, Portal, message};
use crate::arguments::{buffers, required};
use crate::boundary::call;
use crate::handle::Handle;

/// What makes a transfer deferred work.
pub(super) struct Work<'a> {
    threshold: Threshold<'a>,
    completion: Option<&'a Counter>,
    id: Context,
}

/// Puts off a transfer that is `work`, or else has its trigger in `context`.
///
/// # Safety
///
/// As for the transfer's own call; and without `work`, `context` is null or an `fi_triggered_context`.
#[cold]
pub(super) unsafe fn post(
    endpoint: &Endpoint,
    transfer: Transfer<'_>,
    context: Pointer,
    work: Option<&Work<'_>>,
) -> Result<()> {
    // SAFETY: the caller vouches for all of it, and the event type tells which part of the union is set.
    unsafe {
        if let Some(&Work { threshold, completion, id }) = work {
            return endpoint.defer(transfer, threshold, completion, id);
        }
        // Only then is the context known to be a trigger.
        endpoint.check_can_trigger()?;
        let context = required("the FI_TRIGGER context", context.cast::<fi_triggered_context>())?;
        if context.event_type != FI_TRIGGER_THRESHOLD {
            let fault = Fault::value(ErrorKind::NotImplemented, "event_type", context.event_type, "is not supported");
            return Err(fault.accepted("FI_TRIGGER_THRESHOLD").into());
        }
        let fi_trigger_threshold { cntr, threshold } = context.trigger.threshold;
        endpoint.trigger(
            transfer,
            Threshold {
                counter: Handle::checked("the FI_TRIGGER context's cntr", cntr.cast())?,
                value: threshold as u64,
            },
        )
    }
}

/// Queues, cancels or flushes deferred work.
///
/// # Safety
///
/// `work` is null or as fi_trigger(3) describes it. A flush reads only its triggering counter.
pub(crate) unsafe fn control_work(domain: &Domain, command: c_int, work: *mut fi_deferred_work) -> c_int {
    // SAFETY: the caller vouches for it.
    let control = || unsafe {
        match command {
            FI_QUEUE_WORK => queue(domain, required("arg", work)?, work.into()),
            FI_CANCEL_WORK => domain.cancel_work(work.into()),
            _ if work.is_null() => domain.flush_work(None),
            _ => domain.flush_work(counter("triggering_cntr", (*work).triggering_cntr)?),
        }
    };
    call("fi_control", || control().map(|()| 0).map_err(|error| error.during("fi_control", domain)))
}

/// # Safety
///
/// `given` is null or stays open for `'a`.
unsafe fn counter<'a>(name: &str, given: *mut fid_cntr) -> Result<Option<&'a Counter>> {
    // SAFETY: the caller vouches for it.
    (!given.is_null()).then(|| unsafe { Handle::checked(name, given.cast()) }).transpose()
}

/// # Safety
///
/// `given` is as fi_trigger(3) describes it, and its `op` points to what its type says.
unsafe fn queue(domain: &Domain, given: &fi_deferred_work, id: Context) -> Result<()> {
    // SAFETY: the caller vouches for all of it.
    unsafe {
        let threshold = Threshold {
            counter: Handle::checked("triggering_cntr", given.triggering_cntr.cast())?,
            value: given.threshold,
        };
        let work = Work { threshold, completion: counter("completion_cntr", given.completion_cntr)?, id };
        let deferred = |flags| Flags::Deferred(flags, &work);
        let checked = |ep: Ep| Handle::<Portal>::checked("ep", ep.cast()).map(|_| ep);
        match given.op_type {
            kind @ (FI_OP_SEND | FI_OP_RECV) => {
                let fi_op_msg { ep, msg: m, flags } = *required("op", given.op.cast())?;
                let (ep, buffers) = (checked(ep)?, buffers(m.msg_iov, m.desc, m.iov_count)?);
                match kind {
                    FI_OP_SEND => message::transmit(ep, buffers, m.addr, None, m.data, m.context, deferred(flags)),
                    _ => message::post(ep, buffers, m.addr, None, 0, m.context, deferred(flags)),
                }
            }
            kind @ (FI_OP_TSEND | FI_OP_TRECV) => {
                let fi_op_tagged { ep, msg: m, flags } = *required("op", given.op.cast())?;
                let (ep, buffers) = (checked(ep)?, buffers(m.msg_iov, m.desc, m.iov_count)?);
                match kind {
                    FI_OP_TSEND => {
                        message::transmit(ep, buffers, m.addr, Some(m.tag), m.data, m.context, deferred(flags))
                    }
                    _ => message::post(ep, buffers, m.addr, Some(m.tag), m.ignore, m.context, deferred(flags)),
                }
            }
            kind @ (FI_OP_READ | FI_OP_WRITE) => {
                let fi_op_rma { ep, msg, flags } = *required("op", given.op.cast())?;
                access_message(
                    checked(ep)?,
                    if kind == FI_OP_READ { Verb::Read } else { Verb::Write },
                    &msg,
                    deferred(flags),
                )
            }
            FI_OP_ATOMIC => {
                let fi_op_atomic { ep, msg, flags } = *required("op", given.op.cast())?;
                atomic::post(checked(ep)?, AtomicClass::Update, &msg, NONE, NONE, deferred(flags))
            }
            FI_OP_FETCH_ATOMIC => {
                let fi_op_fetch_atomic { ep, msg, fetch, flags } = *required("op", given.op.cast())?;
                let result = Arrays(fetch.msg_iov, fetch.desc, fetch.iov_count);
                atomic::post(checked(ep)?, AtomicClass::Fetch, &msg, NONE, result, deferred(flags))
            }
            FI_OP_COMPARE_ATOMIC => {
                let fi_op_compare_atomic { ep, msg, fetch, compare, flags } = *required("op", given.op.cast())?;
                let result = Arrays(fetch.msg_iov, fetch.desc, fetch.iov_count);
                let compare = Arrays(compare.msg_iov, compare.desc, compare.iov_count);
                atomic::post(checked(ep)?, AtomicClass::Compare, &msg, compare, result, deferred(flags))
            }
            FI_OP_CNTR_SET | FI_OP_CNTR_ADD if work.completion.is_some() => {
                let reason = "is not valid for work on a counter";
                Err(Fault::value(ErrorKind::Invalid, "completion_cntr", "a counter", reason).accepted("NULL").into())
            }
            kind @ (FI_OP_CNTR_SET | FI_OP_CNTR_ADD) => {
                let fi_op_cntr { cntr, value } = *required("op", given.op.cast())?;
                let change = if kind == FI_OP_CNTR_SET { CounterChange::Set(value) } else { CounterChange::Add(value) };
                domain.defer_change(Handle::checked("cntr", cntr.cast())?, change, threshold, id)
            }
            other => {
                let fault = Fault::value(ErrorKind::NotImplemented, "op_type", other, "is unknown");
                Err(fault.accepted("FI_OP_RECV to FI_OP_CNTR_ADD").into())
            }
        }
    }
}
