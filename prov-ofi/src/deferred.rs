//! Triggered operations and deferred work. The library finds the trigger in the operation's
//! context, so each is a [loan](crate::loans) that is large enough for it.

use std::collections::HashMap;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use fabric_abi::*;
use fabric_core::provider::{self, Endpoint as _, Trigger, Work};
use fabric_core::{AtomicClass, Context, CounterChange, Direction, ErrorKind, Fault, OpFlags, Result, Transfer};
use rustix_futex_sync::Mutex;

use crate::counter::Counter;
use crate::domain::Scope;
use crate::endpoint::{Endpoint, Posting};
use crate::lists::Segments;
use crate::loans::{Borrower, Loans};
use crate::object::downcast;
use crate::transfer;

/// Deferred work and the operation that it points to, as they lie in scratch space.
#[repr(C)]
struct Queued<Op> {
    work: fi_deferred_work,
    op: Op,
}

/// A domain's deferred work by its id. An entry lasts until it is cancelled or its id is used again.
#[derive(Default)]
pub struct WorkList(Mutex<HashMap<Context, Vec<Entry>>>);

struct Entry {
    /// The `fi_deferred_work`.
    work: Context,
    trigger: Trigger,
    home: Home,
}

/// Where an `fi_deferred_work` lies.
enum Home {
    /// With its endpoint.
    Loan(Arc<Loans>, Weak<Borrower>),
    /// With the counter that it changes.
    Own { _memory: Vec<usize>, _counter: Arc<dyn provider::Counter> },
}

/// Forgets the work of a domain that is closing. Its counters hold the domain open.
pub fn abandon_all(scope: &Scope) {
    // What cannot be cancelled has started, and has ended with its endpoint.
    let _ = flush(scope, None);
    let all = std::mem::take(&mut *scope.work.0.lock());
    drop(all);
}

fn fid_of(counter: &dyn provider::Counter) -> Result<*mut fid_cntr> {
    Ok(downcast::<Counter>(counter)?.object.as_fid().cast())
}

/// # Safety
///
/// As for [`provider::Endpoint::defer`].
pub unsafe fn put_off(endpoint: &Endpoint, transfer: &Transfer<'_>, trigger: Trigger) -> Result<()> {
    let mut kept = endpoint.triggering.lock();
    for counter in trigger.work.iter().flat_map(|work| &work.completion).chain([&trigger.counter]) {
        if !kept.iter().any(|known| Arc::ptr_eq(known, counter)) {
            kept.push(counter.clone());
        }
    }
    drop(kept);
    let direction = if matches!(transfer, Transfer::Receive(_)) { Direction::Receive } else { Direction::Transmit };
    let (loans, mut transfer) = (endpoint.route(direction)?.loans()?, *transfer);
    let (&mut context, &mut flags) = parts_of(&mut transfer);
    let scratch = loans.lend(&endpoint.borrower, context, flags, None, size_of::<Queued<fi_op_compare_atomic>>())?;
    // SAFETY: the caller's promise is the one that is needed, and the scratch space fits any trigger.
    let posted = unsafe {
        match trigger.work {
            None => post_triggered(endpoint, transfer, &trigger, scratch),
            Some(_) => queue_transfer(endpoint, &transfer, &trigger, (loans, scratch)),
        }
    };
    posted.inspect_err(|_| loans.take_back(scratch))
}

fn parts_of<'a>(transfer: &'a mut Transfer<'_>) -> (&'a mut Context, &'a mut OpFlags) {
    match transfer {
        Transfer::Send(it) => (&mut it.context, &mut it.flags),
        Transfer::Receive(it) => (&mut it.context, &mut it.flags),
        Transfer::Read(it) | Transfer::Write(it) => (&mut it.context, &mut it.flags),
        Transfer::Atomic(it) => (&mut it.context, &mut it.flags),
    }
}

/// # Safety
///
/// As for [`put_off`], and `scratch` is the operation's loan.
unsafe fn post_triggered(
    endpoint: &Endpoint,
    mut transfer: Transfer<'_>,
    trigger: &Trigger,
    scratch: Context,
) -> Result<()> {
    let mut described = fi_triggered_context2 { event_type: FI_TRIGGER_THRESHOLD, ..Default::default() };
    described.trigger.threshold =
        fi_trigger_threshold { cntr: fid_of(&*trigger.counter)?, threshold: trigger.threshold as usize };
    let (context, flags) = parts_of(&mut transfer);
    (*context, *flags) = (scratch, *flags | OpFlags::TRIGGER | OpFlags::COMPLETION);
    // SAFETY: the caller vouches for both.
    unsafe {
        scratch.as_ptr().cast::<fi_triggered_context2>().write(described);
        match &transfer {
            Transfer::Send(message) => endpoint.send(message),
            Transfer::Receive(receive) => endpoint.receive(receive),
            Transfer::Read(rma) => endpoint.read(rma),
            Transfer::Write(rma) => endpoint.write(rma),
            Transfer::Atomic(atomic) => endpoint.atomic(atomic),
        }
    }
}

/// # Safety
///
/// As for [`post_triggered`].
unsafe fn queue_transfer(
    endpoint: &Endpoint,
    transfer: &Transfer<'_>,
    trigger: &Trigger,
    (loans, scratch): (&Arc<Loans>, Context),
) -> Result<()> {
    let (ep, context, flags) = (endpoint.object.as_fid().cast(), scratch.as_ptr(), transfer.flags().bits());
    fn lasting<L: Send + Sync + 'static>(loans: &Loans, scratch: Context, lists: L) -> Arc<L> {
        let lists = Arc::new(lists);
        loans.keep(scratch, lists.clone());
        lists
    }
    macro_rules! at {
        ($lists:expr) => {
            Posting { ep, lists: &*lasting(loans, scratch, $lists), context, flags }
        };
    }
    // SAFETY: the caller vouches for the scratch space.
    let message = |kinds: [c_uint; 2], buffers, peer, data, tag: Option<u64>, ignore| unsafe {
        endpoint.check_registered(buffers)?;
        let msg = transfer::plain(&at!(Segments::new(buffers, 1)), peer, data);
        match tag {
            None => describe(scratch, trigger, kinds[0], fi_op_msg { ep, msg, flags }),
            Some(tag) => describe(
                scratch,
                trigger,
                kinds[1],
                fi_op_tagged { ep, msg: transfer::tagged(msg, tag, ignore), flags },
            ),
        }
    };
    match transfer {
        Transfer::Send(it) => message([FI_OP_SEND, FI_OP_TSEND], &it.buffers, it.peer.0, it.data, it.tag, 0),
        Transfer::Receive(it) => message([FI_OP_RECV, FI_OP_TRECV], &it.buffers, it.peer.0, 0, it.tag, it.ignore),
        Transfer::Read(rma) | Transfer::Write(rma) => {
            endpoint.check_registered(&rma.buffers)?;
            let kind = if matches!(transfer, Transfer::Read(_)) { FI_OP_READ } else { FI_OP_WRITE };
            let msg = transfer::rma_msg(&at!(transfer::rma_lists(rma)), rma);
            // SAFETY: as above.
            unsafe { describe(scratch, trigger, kind, fi_op_rma { ep, msg, flags }) }
        }
        Transfer::Atomic(atomic) => {
            [&atomic.operands, &atomic.compare, &atomic.result]
                .into_iter()
                .try_for_each(|list| endpoint.check_registered(list))?;
            let at = at!(transfer::atomic_lists(atomic, atomic.datatype.size().ok_or(ErrorKind::Unsupported)?));
            let (msg, (_, with, old, _)) = (transfer::atomic_msg(&at, atomic), at.lists);
            let fetch = fi_msg_fetch { msg_iov: old.ioc(), desc: old.desc(), iov_count: old.count() };
            let compare = fi_msg_compare { msg_iov: with.ioc(), desc: with.desc(), iov_count: with.count() };
            // SAFETY: as above.
            unsafe {
                match atomic.class {
                    AtomicClass::Update => describe(scratch, trigger, FI_OP_ATOMIC, fi_op_atomic { ep, msg, flags }),
                    AtomicClass::Fetch => {
                        describe(scratch, trigger, FI_OP_FETCH_ATOMIC, fi_op_fetch_atomic { ep, msg, fetch, flags })
                    }
                    AtomicClass::Compare => describe(
                        scratch,
                        trigger,
                        FI_OP_COMPARE_ATOMIC,
                        fi_op_compare_atomic { ep, msg, fetch, compare, flags },
                    ),
                }
            }
        }
    }?;
    queue(&endpoint.object.scope, trigger, scratch, Home::Loan(loans.clone(), Arc::downgrade(&endpoint.borrower)))
}

pub fn queue_change(
    scope: &Scope,
    counter: Arc<dyn provider::Counter>,
    change: CounterChange,
    trigger: Trigger,
) -> Result<()> {
    let (kind, value) = match change {
        CounterChange::Add(value) => (FI_OP_CNTR_ADD, value),
        CounterChange::Set(value) => (FI_OP_CNTR_SET, value),
    };
    let mut memory = vec![0usize; size_of::<Queued<fi_op_cntr>>().div_ceil(size_of::<usize>())];
    let work = Context::from(memory.as_mut_ptr());
    // SAFETY: the memory has that size.
    unsafe { describe(work, &trigger, kind, fi_op_cntr { cntr: fid_of(&*counter)?, value }) }?;
    queue(scope, &trigger, work, Home::Own { _memory: memory, _counter: counter })
}

/// # Safety
///
/// `place` can be written for a [`Queued`] of this operation.
unsafe fn describe<Op>(place: Context, trigger: &Trigger, op_type: c_uint, op: Op) -> Result<()> {
    let place = place.as_ptr().cast::<Queued<Op>>();
    let completion = trigger.work.as_ref().and_then(|work| work.completion.as_deref());
    let (triggering_cntr, completion_cntr) = (fid_of(&*trigger.counter)?, completion.map_or(Ok(null_mut()), fid_of)?);
    // SAFETY: the caller vouches for it.
    unsafe {
        let (context, threshold) = (fi_context2::default(), trigger.threshold);
        let work = fi_deferred_work {
            context,
            threshold,
            triggering_cntr,
            completion_cntr,
            op_type,
            op: (&raw mut (*place).op).cast(),
        };
        place.write(Queued { work, op });
    }
    Ok(())
}

fn queue(scope: &Scope, trigger: &Trigger, work: Context, home: Home) -> Result<()> {
    let (mut list, id) = (scope.work.0.lock(), trigger.work.as_ref().map_or(work, |&Work { id, .. }| id));
    if let Home::Loan(loans, _) = &home {
        loans.mark_work(work, id);
    }
    control(scope, FI_QUEUE_WORK, work.as_ptr())?;
    let entries = list.entry(id).or_default();
    // The id is free again only once its transfer has ended. Work on a counter ends as it starts.
    entries.retain(|former| {
        let Home::Loan(loans, _) = &former.home else { return former.is_below_threshold() };
        if former.work != work {
            loans.end_work(former.work, id, false);
        }
        false
    });
    entries.push(Entry { work, trigger: trigger.clone(), home });
    Ok(())
}

pub fn cancel(scope: &Scope, id: Context) -> Result<()> {
    let unknown = || Fault::value(ErrorKind::NotFound, "work", format!("{:#x}", id.0), "is not waiting").into();
    if cancel_where(scope, |of, _| of == id)? > 0 { Ok(()) } else { Err(unknown()) }
}

pub fn flush(scope: &Scope, counter: Option<&dyn provider::Counter>) -> Result<()> {
    cancel_where(scope, |_, entry| counter.is_none_or(|counter| std::ptr::addr_eq(counter, &*entry.trigger.counter)))
        .map(drop)
}

/// Cancels the work of an endpoint that is closing.
pub fn forget(endpoint: &Endpoint) {
    let is_its =
        |_, entry: &Entry| matches!(&entry.home, Home::Loan(_, of) if of.as_ptr() == Arc::as_ptr(&endpoint.borrower));
    // Closing the endpoint must end what the library cannot cancel.
    let _ = cancel_where(&endpoint.object.scope, is_its);
}

/// Returns how much was still waiting.
fn cancel_where(scope: &Scope, is_meant: impl Fn(Context, &Entry) -> bool) -> Result<usize> {
    let (mut list, mut outcome) = (scope.work.0.lock(), Ok(0));
    list.retain(|&id, entries| {
        entries.retain(|entry| {
            let is_lent = || if let Home::Loan(loans, _) = &entry.home { loans.has_work(entry.work, id) } else { true };
            if !is_meant(id, entry) || !is_lent() {
                return is_lent();
            }
            match (control(scope, FI_CANCEL_WORK, entry.work.as_ptr()), &mut outcome) {
                (Err(error), _) if error.kind() == ErrorKind::NotFound => return true,
                (Err(error), outcome) => return (*outcome = Err(error), true).1,
                (Ok(()), outcome) => outcome.iter_mut().for_each(|count| *count += 1),
            }
            if let Home::Loan(loans, _) = &entry.home {
                loans.end_work(entry.work, id, true);
            }
            false
        });
        !entries.is_empty()
    });
    outcome
}

fn control(scope: &Scope, command: c_int, work: *mut c_void) -> Result<()> {
    let domain = scope.domain();
    // SAFETY: the domain is open, and its list keeps the work for as long as the library may.
    let status = scope.serially(|| unsafe { call!((*domain).fid.ops, control(domain.cast(), command, work)) });
    scope.api.check("fi_control", status).map(drop)
}

impl Entry {
    fn is_below_threshold(&self) -> bool {
        let Trigger { counter, threshold, .. } = &self.trigger;
        counter.read().saturating_add(counter.read_errors()) < *threshold
    }
}
