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

use super::watch::Watch;
use crate::host;
use crate::progress::{Attended, Departing, Watcher};
use crate::protocol::RegionEntry;
use crate::protocol::{Engine, Lane, LaneId, LaneState, Linger, StationId};

/// A read that finds completions waiting skips the poll, but not more often than this in a row.
const MAX_READS_WITHOUT_POLL: u8 = 16;

/// Under automatic progress, how often the attendant checks that the application is still polling.
const TICK: Duration = Duration::from_millis(1);

/// The most sleepers that wait on the carriers' descriptor. The kernel limits the paths through nested epoll
/// sets, so the progress thread polls for any more, and wakes them.
const MAX_DIRECT_WATCHES: usize = 16;

pub(super) struct Hub {
    /// Empty once the endpoint has closed.
    gate: Gate<Option<Inside>>,
    /// Counts the application's polls, for the attendant to read without entering.
    polls: AtomicU32,
    polls_seen: AtomicU32,
    watcher: Watcher,
    /// Whether the progress thread always polls for an application that does not.
    is_automatic: bool,
    provider: String,
    /// Closing keeps the gate for as long as peers take, which a look at the process must not wait for.
    is_closing: AtomicBool,
}

pub(super) struct Inside {
    pub(super) engine: Engine,
    /// Someone may be asleep, so each call must end by waking them or arming the carriers again.
    watched: bool,
    attendant_sleeps: bool,
    reads_without_poll: u8,
    watches: Vec<Watching>,
    enabled: bool,
}

struct Watching {
    watch: Arc<Watch>,
    lane: Option<LaneId>,
    is_direct: bool,
}

impl Inside {
    fn has_indirect_sleepers(&self) -> bool {
        self.watches.iter().any(|it| !it.is_direct && it.watch.is_armed())
    }

    /// Has the progress thread sleep on the carriers.
    fn hand_over(&mut self, watcher: &Watcher) {
        self.attendant_sleeps = self.engine.descriptor().is_some_and(|descriptor| watcher.set_on_readable(descriptor));
    }
}

impl Hub {
    /// It is like one that has closed, until it gets its engine.
    pub(super) fn new(watcher: Watcher, is_automatic: bool, provider: String) -> Self {
        Self {
            gate: Gate::new(None),
            polls: 0.into(),
            polls_seen: 0.into(),
            watcher,
            is_automatic,
            provider,
            is_closing: false.into(),
        }
    }

    pub(super) fn install(&self, engine: Engine) {
        let (watched, attendant_sleeps, reads_without_poll, watches, enabled) = Default::default();
        *self.gate.visit() = Some(Inside { engine, watched, attendant_sleeps, reads_without_poll, watches, enabled });
    }

    /// Tries a shortcut of the data path, if this thread owns the gate and nobody sleeps.
    #[inline(always)]
    pub(super) fn shortcut(&self, work: impl FnOnce(&mut Engine) -> bool) -> bool {
        let Some(mut guard) = self.gate.take_seat() else { return false };
        match guard.as_mut() {
            Some(inside) if !inside.watched => work(&mut inside.engine),
            _ => false,
        }
    }

    /// Runs a call of the data path. It stays out of line, so that a shortcut saves no registers for it.
    #[inline(never)]
    pub(super) fn call(&self, work: impl FnOnce(&mut Engine) -> Result<()>) -> Result<()> {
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
    pub(super) fn visit<R>(&self, work: impl FnOnce(&mut Inside) -> R) -> Option<R> {
        let mut guard = self.gate.visit();
        let inside = guard.as_mut()?;
        let outcome = work(inside);
        self.settle(inside);
        Some(outcome)
    }

    /// A [`visit`](Self::visit) to the engine. It fails only once the process is exiting.
    pub(super) fn manage<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> Result<R> {
        self.visit(|inside| work(&mut inside.engine)).ok_or(ErrorKind::BadState.into())
    }

    /// Lets the progress thread act for the endpoint. Returns `false` if automatic progress cannot be had.
    pub(super) fn enable(&self) -> bool {
        let was_enabled = self.visit(|inside| std::mem::replace(&mut inside.enabled, true)) == Some(true);
        if was_enabled {
            return true;
        }
        // Someone may have called already. And a process that runs out of descriptors later must have its timer.
        self.watcher.wake();
        !self.is_automatic || self.watcher.set(Duration::ZERO)
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.visit(|inside| inside.enabled) == Some(true)
    }

    pub(super) fn close(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
        // The wait still reads regions, so one that closes meanwhile must wait at the gate.
        let mut guard = self.gate.visit();
        let Some(mut inside) = guard.take().filter(|inside| inside.enabled) else { return };
        let mut linger = inside.engine.begin_closing();
        while self.linger(&mut inside.engine, &mut linger) {
            if let Some(descriptor) = inside.engine.prepare_nap() {
                host::nap(descriptor);
            }
        }
    }

    /// Takes a step of closing, and says whether another is needed.
    fn linger(&self, engine: &mut Engine, linger: &mut Linger) -> bool {
        let goes_on = engine.linger(linger);
        if !goes_on {
            engine.finish_closing();
            engine.record_statistics(&self.provider);
        }
        goes_on
    }

    #[inline(always)]
    fn poll(&self, inside: &mut Inside) {
        self.polls.store(self.polls.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
        inside.reads_without_poll = 0;
        inside.engine.progress();
    }

    #[inline(always)]
    fn settle(&self, inside: &mut Inside) {
        if inside.watched {
            self.tend_sleepers(inside);
        }
    }

    /// Wakes those who have news, and keeps the carriers armed for the rest.
    #[cold]
    fn tend_sleepers(&self, inside: &mut Inside) {
        for it in inside.watches.iter().filter(|it| it.lane.is_some_and(|lane| inside.engine.has_entries(lane))) {
            it.watch.wake();
        }
        if !inside.attendant_sleeps && inside.has_indirect_sleepers() {
            inside.hand_over(&self.watcher);
        }
        inside.watched = inside.attendant_sleeps || inside.watches.iter().any(|it| it.watch.is_armed());
        if inside.watched && !inside.engine.is_suspended() && !inside.engine.arm() {
            inside.watched = false;
            for it in &inside.watches {
                it.watch.wake();
            }
            if std::mem::take(&mut inside.attendant_sleeps) {
                self.watcher.set(Duration::ZERO);
            }
        }
    }
}

#[cold]
fn make_room(engine: &mut Engine) {
    engine.progress();
}

impl Hub {
    /// Moves the endpoint along and reads one of its lanes.
    #[inline]
    pub(super) fn read(&self, lane: LaneId, room: &mut Entries<'_>) -> LaneState {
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

    pub(super) fn read_failure(&self, lane: LaneId) -> Option<Failure> {
        self.gate.enter().as_mut()?.engine.read_failure(lane)
    }

    pub(super) fn open_lane(&self) -> Option<LaneId> {
        self.visit(|inside| inside.engine.open_lane())
    }

    pub(super) fn close_lane(&self, lane: LaneId, heir: &mut Lane<Addr>) {
        self.visit(|inside| inside.engine.close_lane(lane, heir));
    }

    pub(super) fn progress(&self) {
        if let Some(inside) = self.gate.enter().as_mut() {
            self.poll(inside);
            self.settle(inside);
        }
    }

    /// Arms the carriers for the watches that are armed, or wakes them if there is work. Returns
    /// whether `lane` is empty.
    pub(super) fn is_idle(&self, lane: Option<LaneId>) -> bool {
        let mut guard = self.gate.enter();
        let Some(inside) = guard.as_mut() else { return true };
        inside.watched = true;
        self.tend_sleepers(inside);
        !lane.is_some_and(|lane| inside.engine.has_entries(lane))
    }

    /// Starts to wake `watch`: for peers' traffic, and for entries in `lane`.
    pub(super) fn watch(&self, watch: &Arc<Watch>, lane: Option<LaneId>) -> Result<()> {
        let added = self.visit(|inside| {
            let is_direct = inside.watches.iter().filter(|it| it.is_direct).count() < MAX_DIRECT_WATCHES;
            if let Some(descriptor) = inside.engine.descriptor().filter(|_| is_direct) {
                watch.add(descriptor)?;
            }
            inside.watches.push(Watching { watch: watch.clone(), lane, is_direct });
            Ok(())
        });
        // A sleeper must arm the new endpoint too.
        watch.wake();
        added.unwrap_or(Ok(()))
    }

    pub(super) fn unwatch(&self, watch: &Arc<Watch>) {
        self.visit(|inside| {
            if let Some(descriptor) = inside.engine.descriptor() {
                watch.remove(descriptor);
            }
            inside.watches.retain(|it| !Arc::ptr_eq(&it.watch, watch));
        });
    }

    pub(super) fn revoke(&self, key: u64, region: &RegionEntry) {
        self.visit(|inside| inside.engine.revoke(key, region));
    }

    pub(super) fn rematch(&self, station: StationId) {
        self.manage(|engine| engine.rematch(station)).ok();
    }

    /// # Safety
    ///
    /// As for [`Engine::probe`].
    pub(super) unsafe fn probe(&self, station: StationId, receive: &Receive<'_>, last: bool) -> Result<bool> {
        // SAFETY: the caller's promise is the one that is needed.
        self.manage(|engine| unsafe { engine.probe(station, receive, last) })?
    }

    pub(super) fn cancel(&self, station: StationId, context: Context) -> bool {
        self.manage(|engine| engine.cancel(station, context)).unwrap_or(false)
    }
}

impl Attended for Hub {
    fn attend(&self) -> bool {
        let polls = self.polls.load(Ordering::Relaxed);
        let application_polls = self.polls_seen.swap(polls, Ordering::Relaxed) != polls;
        let Some(mut guard) = self.gate.try_visit() else { return false };
        let Some(inside) = guard.as_mut() else { return true };
        let is_relied_on = inside.has_indirect_sleepers();
        let engine = &mut inside.engine;
        if engine.is_suspended() || !inside.enabled {
            inside.attendant_sleeps = false;
            return true;
        }
        engine.set_attended(true);
        engine.flush();
        let has_polled = engine.tend();
        // An application that polls needs no help, and its peers should not pay for wake-ups.
        let helps = is_relied_on || (self.is_automatic || engine.needs_polls()) && !application_polls;
        if helps && !has_polled {
            engine.progress();
        } else {
            engine.answer();
        }
        let goes_on = self.is_automatic || engine.needs_polls();
        engine.set_attended(goes_on);
        inside.attendant_sleeps = false;
        if goes_on && !application_polls {
            inside.hand_over(&self.watcher);
        }
        inside.watched |= inside.attendant_sleeps;
        if goes_on && !inside.attendant_sleeps {
            self.watcher.set(TICK);
        }
        self.settle(inside);
        true
    }
}

impl Departing for Hub {
    fn depart(self: Arc<Self>, deadline: Deadline) -> Option<Box<dyn FnMut() -> bool>> {
        // The thread that is inside may be this one, exiting from a signal handler.
        let inside = loop {
            if let Some(mut guard) = self.gate.try_visit() {
                break guard.take()?;
            }
            if deadline.has_passed() {
                return None;
            }
            std::thread::sleep(Duration::from_micros(50));
        };
        // Other threads may still sleep on its descriptor.
        let inside = Box::leak(Box::new(inside));
        let mut linger = inside.enabled.then(|| inside.engine.begin_closing())?;
        Some(Box::new(move || self.linger(&mut inside.engine, &mut linger)))
    }
}
