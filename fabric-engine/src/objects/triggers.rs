//! What waits for a counter.
//!
//! Counters mostly change inside a worker's lock, where nothing can be started. So a change only sets a
//! timer, and whoever comes first starts the work: the application in its next call on the counter,
//! or the progress thread.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use fabric_core::sync::rank::{self, Mutex};
use fabric_core::{
    Addr, Atomic, Buffers, Completion, CompletionFlags, Context, CounterChange, Descriptor, Error, ErrorKind, Fault,
    IoVec, Message, Receive, RemoteSpan, Result, Rma, Transfer,
};

use super::counter::Counter;
use super::worker::Worker;
use crate::Timer;
use crate::progress::BackgroundProgress;
use crate::protocol::{ContextId, Tally};

/// The most that can wait for one counter.
const MAX_PENDING: usize = 1 << 24;

/// How soon a transfer that found no room is tried again.
const RETRY: Duration = Duration::from_micros(200);

const NEVER: u64 = u64::MAX;

pub(super) struct Triggers {
    /// It stays locked while work starts, which keeps that in order.
    waiting: Mutex<rank::Triggers, Waiting>,
    /// The lowest threshold of each list.
    earliest: [AtomicU64; 2],
    timer: Timer,
}

/// Triggered operations, which count successes, and deferred work, which counts failures too. Both
/// are ordered by threshold, then by arrival.
#[derive(Default)]
struct Waiting {
    lists: [BTreeMap<(u64, u64), Pending>; 2],
    arrivals: u64,
}

pub(super) struct Pending {
    /// What cancels deferred work.
    pub(super) id: Option<Context>,
    pub(super) action: Action,
}

pub(super) enum Action {
    Change(Weak<Counter>, CounterChange),
    /// Its endpoint withdraws it before closing.
    Transfer(Launcher, Box<Kept>, Option<Tally>),
}

/// The context that starts a transfer.
#[derive(Clone)]
pub(super) struct Launcher(pub(super) Arc<Worker>, pub(super) ContextId);

/// A transfer with its own copy of the lists that last only for a call.
pub(super) struct Kept {
    transfer: Transfer<'static>,
    buffers: [(Vec<IoVec>, [Descriptor; 1]); 3],
    remote: Vec<RemoteSpan>,
}

impl Kept {
    /// # Safety
    ///
    /// The buffers stay as the transfer's own call needs them, until it has ended or is dropped.
    pub(super) unsafe fn new(transfer: &Transfer<'_>) -> Self {
        let none = Buffers::default();
        let (buffers, remote) = match *transfer {
            Transfer::Send(Message { buffers, .. }) | Transfer::Receive(Receive { buffers, .. }) => {
                ([buffers, none, none], &[][..])
            }
            Transfer::Read(rma) | Transfer::Write(rma) => ([rma.buffers, none, none], rma.remote),
            Transfer::Atomic(atomic) => ([atomic.operands, atomic.compare, atomic.result], atomic.remote),
        };
        Self {
            transfer: with_lists(transfer, [Buffers::default(); 3], &[]),
            buffers: buffers.map(|buffers| (buffers.segments().to_vec(), [buffers.descriptor(0)])),
            remote: remote.to_vec(),
        }
    }

    pub(super) fn transfer(&self) -> Transfer<'_> {
        let buffers = self.buffers.each_ref().map(|(segments, descriptors)| Buffers::registered(segments, descriptors));
        with_lists(&self.transfer, buffers, &self.remote)
    }

    pub(super) fn peer(&self) -> Addr {
        match self.transfer {
            Transfer::Send(Message { peer, .. })
            | Transfer::Receive(Receive { peer, .. })
            | Transfer::Read(Rma { peer, .. })
            | Transfer::Write(Rma { peer, .. })
            | Transfer::Atomic(Atomic { peer, .. }) => peer,
        }
    }

    pub(super) fn context(&self) -> Context {
        completion_of(&self.transfer).context
    }
}

fn with_lists<'a>(
    transfer: &Transfer<'_>,
    [buffers, compare, result]: [Buffers<'a>; 3],
    remote: &'a [RemoteSpan],
) -> Transfer<'a> {
    let access = |Rma { peer, data, context, flags, .. }| Rma { buffers, peer, remote, data, context, flags };
    match *transfer {
        Transfer::Send(Message { peer, tag, data, context, flags, .. }) => {
            Transfer::Send(Message { buffers, peer, tag, data, context, flags })
        }
        Transfer::Receive(Receive { tag, ignore, peer, context, flags, .. }) => {
            Transfer::Receive(Receive { buffers, tag, ignore, peer, context, flags })
        }
        Transfer::Read(rma) => Transfer::Read(access(rma)),
        Transfer::Write(rma) => Transfer::Write(access(rma)),
        Transfer::Atomic(Atomic { class, datatype, op, peer, data, context, flags, .. }) => {
            let operands = buffers;
            Transfer::Atomic(Atomic {
                class,
                datatype,
                op,
                operands,
                compare,
                result,
                peer,
                remote,
                data,
                context,
                flags,
            })
        }
    }
}

/// How a transfer that never started is reported.
fn completion_of(transfer: &Transfer<'_>) -> Completion {
    use CompletionFlags as Flags;
    let kind = |tag: Option<u64>| if tag.is_some() { Flags::TAGGED } else { Flags::MSG };
    let (context, flags) = match transfer {
        Transfer::Send(message) => (message.context, kind(message.tag) | Flags::SEND),
        Transfer::Receive(receive) => (receive.context, kind(receive.tag) | Flags::RECV),
        Transfer::Read(rma) => (rma.context, Flags::RMA | Flags::READ),
        Transfer::Write(rma) => (rma.context, Flags::RMA | Flags::WRITE),
        Transfer::Atomic(atomic) if atomic.result.is_empty() => (atomic.context, Flags::ATOMIC | Flags::WRITE),
        Transfer::Atomic(atomic) => (atomic.context, Flags::ATOMIC | Flags::READ),
    };
    Completion { context, flags, ..Completion::default() }
}

impl Worker {
    /// Starts a transfer or, given an `error`, reports that in its place. Any refusal is reported
    /// too, except [`ErrorKind::Again`], for which it returns `false`.
    ///
    /// # Safety
    ///
    /// As for the transfer's own call.
    unsafe fn launch(
        &self,
        ctx: ContextId,
        transfer: &Transfer<'_>,
        tally: Option<Tally>,
        error: Option<Error>,
    ) -> bool {
        let started = self.manage(|engine| {
            let origin = engine.originate(ctx, tally);
            // SAFETY: the caller's promise is the one that is needed.
            let outcome = unsafe {
                match (error, transfer) {
                    (Some(error), _) => Err(error),
                    (None, Transfer::Send(message)) => engine.send(origin, message),
                    (None, Transfer::Receive(receive)) => engine.receive(origin, receive),
                    (None, Transfer::Read(rma)) => engine.read(origin, rma),
                    (None, Transfer::Write(rma)) => engine.write(origin, rma),
                    (None, Transfer::Atomic(atomic)) => engine.atomic(origin, atomic),
                }
            };
            let Err(error) = outcome else { return true };
            let has_ended = error.kind() != ErrorKind::Again;
            engine.abandon(origin, has_ended.then(|| (completion_of(transfer), error)));
            has_ended
        });
        started.unwrap_or(true)
    }
}

impl Pending {
    /// The transfer, if it is `launcher`'s.
    pub(super) fn transfer_of(&self, launcher: &Launcher) -> Option<&Kept> {
        let Action::Transfer(Launcher(worker, ctx), kept, _) = &self.action else { return None };
        (Arc::ptr_eq(worker, &launcher.0) && *ctx == launcher.1).then_some(kept)
    }

    /// Reports a triggered operation as cancelled. Deferred work goes in silence.
    pub(super) fn cancel(self) {
        if let (None, Action::Transfer(Launcher(worker, ctx), kept, _)) = (self.id, self.action) {
            // SAFETY: with an error, no buffer is touched.
            unsafe { worker.launch(ctx, &kept.transfer(), None, Some(ErrorKind::Canceled.into())) };
        }
    }
}

impl Triggers {
    pub(super) fn new(counter: Weak<Counter>) -> Self {
        let timer = Timer::default();
        timer.assign(counter);
        Self { waiting: Mutex::default(), earliest: [NEVER.into(), NEVER.into()], timer }
    }

    /// The counter has these successes and failures now.
    #[inline]
    pub(super) fn notice(&self, values: [u64; 2]) {
        if self.due(values).is_some() {
            // Without a progress thread, the next call on the counter does it.
            _ = self.timer.set(Duration::ZERO);
        }
    }

    /// The list whose first entry is the next to start, if any is due.
    #[inline]
    fn due(&self, [successes, failures]: [u64; 2]) -> Option<usize> {
        let earliest = self.earliest.each_ref().map(|threshold| threshold.load(SeqCst));
        let reached = [successes, successes.saturating_add(failures)];
        (0..2).filter(|&list| earliest[list] <= reached[list].min(NEVER - 1)).min_by_key(|&list| earliest[list])
    }

    /// Removes all that is `unwanted`. None of it is starting once this returns.
    pub(super) fn withdraw(&self, mut unwanted: impl FnMut(&Pending) -> bool) -> Vec<Pending> {
        let (mut waiting, mut withdrawn) = (self.waiting.lock(), Vec::new());
        for list in &mut waiting.lists {
            let keys: Vec<_> = list.iter().filter(|(_, pending)| unwanted(pending)).map(|(&key, _)| key).collect();
            withdrawn.extend(keys.iter().filter_map(|key| list.remove(key)));
        }
        self.publish(&waiting);
        withdrawn
    }

    /// Nothing can trigger them any more. The lock keeps their endpoints from closing meanwhile.
    pub(super) fn cancel_all(&self) {
        let mut waiting = self.waiting.lock();
        std::mem::take(&mut waiting.lists).into_iter().flat_map(BTreeMap::into_values).for_each(Pending::cancel);
    }

    fn publish(&self, waiting: &Waiting) {
        for (earliest, list) in self.earliest.iter().zip(&waiting.lists) {
            earliest.store(list.first_key_value().map_or(NEVER, |((threshold, _), _)| *threshold), SeqCst);
        }
    }
}

impl Counter {
    /// Starts `pending` at `threshold`, which may be now.
    pub(super) fn enqueue(&self, threshold: u64, pending: Pending) -> Result<()> {
        let mut waiting = self.triggers.waiting.lock();
        if waiting.lists.iter().map(BTreeMap::len).sum::<usize>() == MAX_PENDING {
            let fault = Fault::new(ErrorKind::NoSpace, "too much is waiting for the counter");
            return Err(fault.accepted(format!("at most {MAX_PENDING} operations")).into());
        }
        waiting.arrivals += 1;
        let key = (threshold, waiting.arrivals);
        waiting.lists[usize::from(pending.id.is_some())].insert(key, pending);
        self.triggers.publish(&waiting);
        drop(waiting);
        self.fire();
        Ok(())
    }

    /// Starts what is due, here and on the counters that this changes. No lock may be held.
    #[inline]
    pub(super) fn fire(&self) {
        if self.triggers.due(self.values()).is_some() {
            let mut changed = self.start_due();
            while let Some(counter) = changed.pop() {
                changed.append(&mut counter.start_due());
            }
        }
    }

    /// Returns the counters that it has changed.
    fn start_due(&self) -> Vec<Arc<Self>> {
        let (mut waiting, mut changed) = (self.triggers.waiting.lock(), Vec::new());
        while let Some(first) = self.triggers.due(self.values()).and_then(|list| waiting.lists[list].first_entry()) {
            match &first.get().action {
                Action::Change(counter, change) => {
                    changed.extend(counter.upgrade().inspect(|counter| counter.change(*change)))
                }
                Action::Transfer(Launcher(worker, ctx), kept, tally) => {
                    // SAFETY: whoever kept the transfer vouched for its buffers.
                    if !unsafe { worker.launch(*ctx, &kept.transfer(), tally.clone(), None) } {
                        _ = self.triggers.timer.set(RETRY);
                        break;
                    }
                }
            }
            first.remove();
            self.triggers.publish(&waiting);
        }
        changed
    }
}

impl BackgroundProgress for Counter {
    fn progress_in_background(&self, _is_watcher: bool) -> bool {
        self.fire();
        true
    }
}
