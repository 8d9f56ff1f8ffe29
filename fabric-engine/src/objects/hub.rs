//! An engine behind its gate, as its queues, counters and the attendant reach it.

mod suspension;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use fabric_core::sync::{Deadline, Gate};
use fabric_core::{Addr, Context, Entries, ErrorKind, Failure, Receive, Result};

#[cfg(feature = "test-hooks")]
pub use suspension::endpoint_at;
pub(super) use suspension::enrol;

use super::region::RegionEntry;
use super::watch::Watch;
use crate::Alarm;
use crate::attendant::{Attended, Departing};
use crate::protocol::{Engine, Lane, LaneId, LaneState, StationId};
use crate::transport::Transport;

/// A read that finds completions waiting skips the poll, but not more often than this in a row.
const MAX_READS_WITHOUT_POLL: u8 = 16;

/// Under automatic progress, how often the attendant checks that the application is still polling.
const TICK: Duration = Duration::from_millis(1);

/// A hub, to those that need not know its transport.
pub(super) trait Source: Send + Sync {
    /// Moves the endpoint along and reads one of its lanes.
    fn read(&self, lane: LaneId, room: &mut Entries<'_>) -> LaneState;
    fn read_failure(&self, lane: LaneId) -> Option<Failure>;
    fn open_lane(&self) -> Option<LaneId>;
    fn close_lane(&self, lane: LaneId, heir: &mut Lane<Addr>);
    fn progress(&self);
    /// Arms the transport for the watches that are armed, or wakes them if it has work. Returns
    /// whether `lane` is empty.
    fn is_idle(&self, lane: Option<LaneId>) -> bool;
    /// Starts or stops waking `watch`: for peers' traffic, and for entries in `lane`.
    fn watch(&self, watch: &Arc<Watch>, lane: Option<LaneId>) -> Result<()>;
    fn unwatch(&self, watch: &Arc<Watch>);
    fn revoke(&self, key: u64, region: &RegionEntry);
    /// What a shared receive context asks of its members: see the engine's methods of these names.
    fn rematch(&self, station: StationId);
    unsafe fn probe(&self, station: StationId, receive: &Receive<'_>, last: bool) -> Result<bool>;
    fn cancel(&self, station: StationId, context: Context) -> bool;
}

pub(super) struct Hub<T> {
    /// Empty once the endpoint has closed.
    gate: Gate<Option<Inside<T>>>,
    /// Counts the application's polls, for the attendant to read without entering.
    polls: AtomicU32,
    polls_seen: AtomicU32,
    /// The attendant's timer, under automatic progress.
    automatic: Option<Alarm>,
    provider: String,
    /// Closing keeps the gate for as long as peers take, which a look at the process must not wait for.
    is_closing: AtomicBool,
}

pub(super) struct Inside<T> {
    pub(super) engine: Engine<T>,
    /// Someone may be asleep, so each call must end by waking them or arming the transport again.
    watched: bool,
    attendant_sleeps: bool,
    reads_without_poll: u8,
    watches: Vec<(Arc<Watch>, Option<LaneId>)>,
    enabled: bool,
}

impl<T: Transport> Hub<T> {
    pub(super) fn new(engine: Engine<T>, automatic: Option<Alarm>, provider: String) -> Self {
        let inside = Inside {
            engine,
            watched: false,
            attendant_sleeps: false,
            reads_without_poll: 0,
            watches: Vec::new(),
            enabled: false,
        };
        Self {
            gate: Gate::new(Some(inside)),
            polls: 0.into(),
            polls_seen: 0.into(),
            automatic,
            provider,
            is_closing: false.into(),
        }
    }

    /// Tries a shortcut of the data path, if this thread owns the gate and nobody sleeps.
    #[inline(always)]
    pub(super) fn shortcut(&self, work: impl FnOnce(&mut Engine<T>) -> bool) -> bool {
        let Some(mut guard) = self.gate.take_seat() else { return false };
        match guard.as_mut() {
            Some(inside) if !inside.watched => work(&mut inside.engine),
            _ => false,
        }
    }

    /// Runs a call of the data path. It stays out of line, so that a shortcut saves no registers for it.
    #[inline(never)]
    pub(super) fn call(&self, work: impl FnOnce(&mut Engine<T>) -> Result<()>) -> Result<()> {
        let mut guard = self.gate.enter();
        let Some(inside) = guard.as_mut() else { return Err(ErrorKind::BadState.into()) };
        let outcome = work(&mut inside.engine);
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Again) {
            // Some programs repeat the call without reading a queue in between.
            make_room(&mut inside.engine);
        }
        self.settle(inside);
        outcome
    }

    /// Runs a rare call, which leaves the gate with the thread that owns it.
    pub(super) fn visit<R>(&self, work: impl FnOnce(&mut Inside<T>) -> R) -> Option<R> {
        let mut guard = self.gate.visit();
        let inside = guard.as_mut()?;
        let outcome = work(inside);
        self.settle(inside);
        Some(outcome)
    }

    /// A [`visit`](Self::visit) to the engine. It fails only once the process is exiting.
    pub(super) fn manage<R>(&self, work: impl FnOnce(&mut Engine<T>) -> R) -> Result<R> {
        self.visit(|inside| work(&mut inside.engine)).ok_or(ErrorKind::BadState.into())
    }

    /// Starts automatic progress, if that was asked for. Returns `false` if it cannot be had.
    pub(super) fn enable(&self) -> bool {
        self.visit(|inside| inside.enabled = true);
        self.automatic.as_ref().is_none_or(|alarm| alarm.set(Duration::ZERO))
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.visit(|inside| inside.enabled) == Some(true)
    }

    pub(super) fn close(&self, deadline: Deadline) {
        self.is_closing.store(true, Ordering::Relaxed);
        // The drain still reads regions, so one that closes meanwhile must wait at the gate.
        let mut guard = self.gate.visit();
        if let Some(mut inside) = guard.take() {
            self.wind_up(&mut inside, deadline);
        }
    }

    fn wind_up(&self, inside: &mut Inside<T>, deadline: Deadline) {
        if std::mem::take(&mut inside.enabled) {
            inside.engine.drain(deadline);
            inside.engine.record_statistics(&self.provider);
        }
    }

    #[inline(always)]
    fn poll(&self, inside: &mut Inside<T>) {
        self.polls.store(self.polls.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
        inside.reads_without_poll = 0;
        inside.engine.progress();
    }

    #[inline(always)]
    fn settle(&self, inside: &mut Inside<T>) {
        if inside.watched {
            self.tend_sleepers(inside);
        }
    }

    /// Wakes those who have news, and keeps the transport armed for the rest.
    #[cold]
    fn tend_sleepers(&self, inside: &mut Inside<T>) {
        for (watch, _) in
            inside.watches.iter().filter(|(_, lane)| lane.is_some_and(|lane| inside.engine.has_entries(lane)))
        {
            watch.wake();
        }
        inside.watched = inside.attendant_sleeps || inside.watches.iter().any(|(watch, _)| watch.is_armed());
        if inside.watched && !inside.engine.is_suspended() && !inside.engine.transport().arm() {
            inside.watched = false;
            inside.watches.iter().for_each(|(watch, _)| watch.wake());
            if let Some(alarm) = self.automatic.as_ref().filter(|_| std::mem::take(&mut inside.attendant_sleeps)) {
                _ = alarm.set(Duration::ZERO);
            }
        }
    }
}

#[cold]
fn make_room<T: Transport>(engine: &mut Engine<T>) {
    engine.progress();
}

impl<T: Transport> Source for Hub<T> {
    fn read(&self, lane: LaneId, room: &mut Entries<'_>) -> LaneState {
        let mut guard = self.gate.enter();
        let Some(inside) = guard.as_mut() else { return LaneState::Empty };
        if inside.engine.has_entries(lane) && room.room() > 0 && inside.reads_without_poll < MAX_READS_WITHOUT_POLL {
            inside.reads_without_poll += 1;
            inside.engine.flush();
        } else {
            self.poll(inside);
        }
        self.settle(inside);
        inside.engine.read_lane(lane, room)
    }

    fn read_failure(&self, lane: LaneId) -> Option<Failure> {
        self.gate.enter().as_mut()?.engine.read_failure(lane)
    }

    fn open_lane(&self) -> Option<LaneId> {
        self.visit(|inside| inside.engine.open_lane())
    }

    fn close_lane(&self, lane: LaneId, heir: &mut Lane<Addr>) {
        self.visit(|inside| inside.engine.close_lane(lane, heir));
    }

    fn progress(&self) {
        if let Some(inside) = self.gate.enter().as_mut() {
            self.poll(inside);
            self.settle(inside);
        }
    }

    fn is_idle(&self, lane: Option<LaneId>) -> bool {
        let mut guard = self.gate.enter();
        let Some(inside) = guard.as_mut() else { return true };
        inside.watched = true;
        self.tend_sleepers(inside);
        !lane.is_some_and(|lane| inside.engine.has_entries(lane))
    }

    fn watch(&self, watch: &Arc<Watch>, lane: Option<LaneId>) -> Result<()> {
        let added = self.visit(|inside| {
            if !inside.engine.is_suspended() {
                watch.add(inside.engine.transport().descriptor())?;
            }
            inside.watches.push((watch.clone(), lane));
            Ok(())
        });
        // A sleeper must arm the new endpoint too.
        watch.wake();
        added.unwrap_or(Ok(()))
    }

    fn unwatch(&self, watch: &Arc<Watch>) {
        self.visit(|inside| {
            watch.remove(inside.engine.transport().descriptor());
            inside.watches.retain(|(known, _)| !Arc::ptr_eq(known, watch));
        });
    }

    fn revoke(&self, key: u64, region: &RegionEntry) {
        self.visit(|inside| inside.engine.revoke(key, region));
    }

    fn rematch(&self, station: StationId) {
        self.manage(|engine| engine.rematch(station)).ok();
    }

    unsafe fn probe(&self, station: StationId, receive: &Receive<'_>, last: bool) -> Result<bool> {
        // SAFETY: the caller's promise is the one that is needed.
        self.manage(|engine| unsafe { engine.probe(station, receive, last) })?
    }

    fn cancel(&self, station: StationId, context: Context) -> bool {
        self.manage(|engine| engine.cancel(station, context)).unwrap_or(false)
    }
}

impl<T: Transport> Attended for Hub<T> {
    fn attend(&self) -> bool {
        let polls = self.polls.load(Ordering::Relaxed);
        let application_polls = self.polls_seen.swap(polls, Ordering::Relaxed) != polls;
        let Some(mut guard) = self.gate.try_visit() else { return false };
        let Some(inside) = guard.as_mut() else { return true };
        if inside.engine.is_suspended() {
            return true;
        }
        inside.engine.flush();
        if let Some(alarm) = self.automatic.as_ref().filter(|_| inside.enabled) {
            // An application that polls needs no help, and its peers should not pay for wake-ups.
            if !application_polls {
                inside.engine.progress();
            }
            inside.attendant_sleeps =
                !application_polls && alarm.set_on_readable(inside.engine.transport().descriptor());
            inside.watched |= inside.attendant_sleeps;
            if !inside.attendant_sleeps {
                _ = alarm.set(TICK);
            }
        }
        self.settle(inside);
        true
    }
}

impl<T: Transport> Departing for Hub<T> {
    fn depart(&self, deadline: Deadline) {
        // The thread that is inside may be this one, exiting from a signal handler.
        while !deadline.has_passed() {
            if let Some(mut guard) = self.gate.try_visit() {
                // A drained transport takes no more calls, and other threads may still sleep on it.
                let mut inside = std::mem::ManuallyDrop::new(guard.take());
                return inside.iter_mut().for_each(|inside| self.wind_up(inside, deadline));
            }
            std::thread::sleep(Duration::from_micros(50));
        }
    }
}
