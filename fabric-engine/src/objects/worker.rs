//! An engine behind its lock, as its queues, counters and the progress thread reach it.

mod fork;
mod suspension;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use fabric_core::fork::Handover;
use fabric_core::sync::{BiasedGuard, BiasedLock, Deadline, rank};
use fabric_core::{Addr, Context, Entries, Failure, Receive, Result};

#[cfg(feature = "test-hooks")]
pub use suspension::endpoint_at;
pub(super) use suspension::enrol;

use super::watch::Watch;
use crate::host;
use crate::progress::{BackgroundProgress, Departing, Watcher};
use crate::protocol::RegionEntry;
use crate::protocol::{ContextId, CqBuffer, CqBufferId, CqBufferState, Engine, Linger};

/// A read that finds completions waiting skips the poll, but not more often than this in a row.
const MAX_READS_WITHOUT_POLL: u8 = 16;

/// Under automatic progress, how often the progress thread checks that the application is still polling.
const TICK: Duration = Duration::from_millis(1);

/// After so many calls, a progress thread that sleeps on the carriers is asked whether it is still needed.
const CALLS_PER_REMINDER: u8 = 64;

/// The most sleepers that wait on the carriers' descriptor. The kernel limits the paths through nested epoll
/// sets, so the progress thread polls for any more, and wakes them.
const MAX_DIRECT_WATCHES: usize = 16;

pub(super) struct Worker {
    /// Empty once the endpoint has closed.
    lock: BiasedLock<Option<Inside>>,
    /// Counts the application's polls, for the progress thread to read without locking.
    polls: AtomicU32,
    polls_seen: AtomicU32,
    /// Whether the progress thread looks at each tick, and whether it has left that tick's work to the application.
    is_ticking: AtomicBool,
    is_untended: AtomicBool,
    watcher: Watcher,
    /// Whether the progress thread always polls for an application that does not.
    is_automatic: AtomicBool,
    provider: String,
    /// Closing keeps the lock for as long as peers take, which a look at the process must not wait for.
    is_closing: AtomicBool,
    /// The id of the process that has its connections.
    process: AtomicU32,
}

pub(super) struct Inside {
    pub(super) engine: Engine,
    /// Someone may be asleep, so each call must end by waking them or arming the carriers again.
    watched: bool,
    thread_sleeps: bool,
    /// Counts the calls that have ended by arming the carriers for the progress thread.
    calls_for_thread: u8,
    reads_without_poll: u8,
    watches: Vec<Watching>,
    enabled: bool,
    /// The process has forked, and has not used the worker since.
    handover: Option<Arc<Handover>>,
    /// The regions that a child has closed since then.
    revoked: Vec<(u64, Arc<RegionEntry>)>,
    /// The wait of a close that has [begun](Worker::linger).
    linger: Option<Linger>,
}

struct Watching {
    watch: Arc<Watch>,
    cq_buffer: Option<CqBufferId>,
    is_direct: bool,
}

impl Inside {
    fn has_indirect_sleepers(&self) -> bool {
        self.watches.iter().any(|it| !it.is_direct && it.watch.is_armed())
    }

    /// Has the progress thread sleep on the carriers.
    fn hand_over(&mut self, watcher: &Watcher) {
        self.thread_sleeps = self.engine.descriptor().is_some_and(|descriptor| watcher.set_on_readable(descriptor));
    }
}

impl Worker {
    /// It is like one that has closed, until it gets its engine.
    pub(super) fn new(watcher: Watcher, is_automatic: bool, provider: String) -> Self {
        Self {
            lock: BiasedLock::ranked::<rank::Worker>(None),
            polls: 0.into(),
            polls_seen: 0.into(),
            is_ticking: false.into(),
            is_untended: false.into(),
            watcher,
            is_automatic: is_automatic.into(),
            provider,
            is_closing: false.into(),
            process: std::process::id().into(),
        }
    }

    /// It has not been enabled yet.
    pub(super) fn make_automatic(&self) {
        self.is_automatic.store(true, Ordering::Relaxed);
    }

    fn is_automatic(&self) -> bool {
        self.is_automatic.load(Ordering::Relaxed)
    }

    pub(super) fn install(&self, engine: Engine) {
        let (watched, thread_sleeps, calls_for_thread, reads_without_poll) = Default::default();
        let (watches, enabled, handover, revoked, linger) = Default::default();
        *self.lock.lock_unbiased() = Some(Inside {
            engine,
            watched,
            thread_sleeps,
            calls_for_thread,
            reads_without_poll,
            watches,
            enabled,
            handover,
            revoked,
            linger,
        });
    }

    /// Every call but a shortcut passes here.
    #[inline(always)]
    fn enter<'a>(&'a self, guard: BiasedGuard<'a, Option<Inside>>) -> BiasedGuard<'a, Option<Inside>> {
        if guard.as_ref().is_some_and(|inside| inside.handover.is_some()) { self.claim(guard) } else { guard }
    }

    /// Tries a shortcut of the data path, if this thread owns the lock and nobody sleeps.
    #[inline(always)]
    pub(super) fn shortcut<R>(&self, work: impl FnOnce(&mut Engine) -> Option<R>) -> Option<R> {
        work(&mut self.lock.try_lock_as_owner()?.as_mut().filter(|inside| !inside.watched)?.engine)
    }

    /// Runs a call of the data path.
    #[inline(always)]
    pub(super) fn call(&self, work: impl FnOnce(&mut Engine) -> Result<()>) -> Result<()> {
        let mut guard = self.enter(self.lock.lock());
        let Some(inside) = guard.as_mut() else { return Err(self.absence()) };
        let outcome = work(&mut inside.engine);
        let outcome = inside.engine.make_room_after(outcome);
        self.settle(inside);
        outcome
    }

    /// Runs a rare call, which leaves the lock biased towards its owner.
    pub(super) fn lock_unbiased<R>(&self, work: impl FnOnce(&mut Inside) -> R) -> Option<R> {
        let mut guard = self.enter(self.lock.lock_unbiased());
        let inside = guard.as_mut()?;
        let outcome = work(inside);
        self.settle(inside);
        Some(outcome)
    }

    /// As [`lock_unbiased`](Self::lock_unbiased), for work on the engine alone. It fails only once the process is exiting.
    pub(super) fn manage<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> Result<R> {
        self.lock_unbiased(|inside| work(&mut inside.engine)).ok_or_else(|| self.absence())
    }

    /// Lets the progress thread act for the endpoint. Returns `false` if automatic progress cannot be had.
    pub(super) fn enable(&self) -> bool {
        let was_enabled = self.lock_unbiased(|inside| std::mem::replace(&mut inside.enabled, true)) == Some(true);
        if was_enabled {
            return true;
        }
        self.watcher.start();
        !self.is_automatic() || self.watcher.set(Duration::ZERO)
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.lock_unbiased(|inside| inside.enabled) == Some(true)
    }

    /// Takes a step of [`close`](Self::close)'s wait, and says whether that goes on. So several workers can wait at once.
    pub(super) fn linger(&self) -> bool {
        let step = |Inside { engine, linger, enabled, .. }: &mut Inside| {
            *enabled && {
                let linger = linger.get_or_insert_with(|| engine.begin_closing());
                engine.linger(linger)
            }
        };
        self.lock_unbiased(step) == Some(true)
    }

    pub(super) fn close(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
        // The wait still reads regions, so one that closes meanwhile must wait at the lock.
        let mut guard = self.enter(self.lock.lock_unbiased());
        let Some(mut inside) = guard.take().filter(|inside| inside.enabled) else { return };
        let mut linger = inside.linger.take().unwrap_or_else(|| inside.engine.begin_closing());
        while inside.engine.linger(&mut linger) {
            if let Some(descriptor) = inside.engine.prepare_nap() {
                host::nap(descriptor);
            }
        }
        self.finish_closing(&mut inside.engine);
    }

    fn finish_closing(&self, engine: &mut Engine) {
        engine.finish_closing();
        engine.record_statistics(&self.provider);
    }

    #[inline(always)]
    fn poll(&self, inside: &mut Inside) {
        self.polls.store(self.polls.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
        inside.reads_without_poll = 0;
        if self.is_untended.load(Ordering::Relaxed) {
            self.tend(inside);
        }
        inside.engine.progress();
    }

    /// Does the progress thread's work, which spares that the `membarrier` of taking the lock.
    #[cold]
    fn tend(&self, inside: &mut Inside) {
        self.is_untended.store(false, Ordering::Relaxed);
        if inside.engine.is_suspended() || inside.has_indirect_sleepers() {
            self.is_ticking.store(false, Ordering::Relaxed);
        } else {
            inside.engine.tend();
        }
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
        for it in inside
            .watches
            .iter()
            .filter(|it| it.cq_buffer.is_some_and(|cq_buffer| inside.engine.has_entries(cq_buffer)))
        {
            it.watch.wake();
        }
        if !inside.thread_sleeps && inside.has_indirect_sleepers() {
            inside.hand_over(&self.watcher);
        }
        inside.calls_for_thread = (inside.calls_for_thread + u8::from(inside.thread_sleeps)) % CALLS_PER_REMINDER;
        // Nothing else tells a sleeping thread that the application polls again, if that takes all input first.
        if inside.thread_sleeps
            && inside.calls_for_thread == 0
            && self.polls.load(Ordering::Relaxed) != self.polls_seen.load(Ordering::Relaxed)
        {
            self.watcher.set(Duration::ZERO);
        }
        inside.watched = inside.thread_sleeps || inside.watches.iter().any(|it| it.watch.is_armed());
        if inside.watched && !inside.engine.is_suspended() && !inside.engine.arm() {
            inside.watched = false;
            for it in &inside.watches {
                it.watch.wake();
            }
            if std::mem::take(&mut inside.thread_sleeps) {
                self.watcher.set(Duration::ZERO);
            }
        }
    }
}

impl Worker {
    /// Moves the endpoint along and reads one of its CQ buffers.
    #[inline]
    pub(super) fn read(&self, cq_buffer: CqBufferId, room: &mut Entries<'_>) -> CqBufferState {
        let mut guard = self.enter(self.lock.lock());
        let Some(inside) = guard.as_mut() else { return CqBufferState::Empty };
        if inside.engine.has_entries(cq_buffer) && room.room() > 0 && inside.reads_without_poll < MAX_READS_WITHOUT_POLL
        {
            inside.reads_without_poll += 1;
            inside.engine.flush();
        } else {
            self.poll(inside);
        }
        self.settle(inside);
        inside.engine.read_cq_buffer(cq_buffer, room)
    }

    pub(super) fn read_failure(&self, cq_buffer: CqBufferId) -> Option<Failure> {
        self.enter(self.lock.lock()).as_mut()?.engine.read_failure(cq_buffer)
    }

    pub(super) fn open_cq_buffer(&self) -> Option<CqBufferId> {
        self.lock_unbiased(|inside| inside.engine.open_cq_buffer())
    }

    pub(super) fn close_cq_buffer(&self, cq_buffer: CqBufferId, orphans: &mut CqBuffer<Addr>) {
        self.lock_unbiased(|inside| inside.engine.close_cq_buffer(cq_buffer, orphans));
    }

    pub(super) fn progress(&self) {
        if let Some(inside) = self.enter(self.lock.lock()).as_mut() {
            self.poll(inside);
            self.settle(inside);
        }
    }

    /// Arms the carriers for the watches that are armed, or wakes them if there is work. Returns
    /// whether `cq_buffer` is empty.
    pub(super) fn is_idle(&self, cq_buffer: Option<CqBufferId>) -> bool {
        let mut guard = self.enter(self.lock.lock());
        let Some(inside) = guard.as_mut() else { return true };
        inside.watched = true;
        self.tend_sleepers(inside);
        !cq_buffer.is_some_and(|cq_buffer| inside.engine.has_entries(cq_buffer))
    }

    /// Starts to wake `watch`: for peers' traffic, and for entries in `cq_buffer`.
    pub(super) fn watch(&self, watch: &Arc<Watch>, cq_buffer: Option<CqBufferId>) -> Result<()> {
        let added = self.lock_unbiased(|inside| {
            let is_direct = inside.watches.iter().filter(|it| it.is_direct).count() < MAX_DIRECT_WATCHES;
            if let Some(descriptor) = inside.engine.descriptor().filter(|_| is_direct) {
                watch.add(descriptor)?;
            }
            inside.watches.push(Watching { watch: watch.clone(), cq_buffer, is_direct });
            Ok(())
        });
        // A sleeper must arm the new endpoint too.
        watch.wake();
        added.unwrap_or(Ok(()))
    }

    pub(super) fn unwatch(&self, watch: &Arc<Watch>) {
        if self.is_inherited() {
            return;
        }
        self.lock_unbiased(|inside| {
            if let Some(descriptor) = inside.engine.descriptor() {
                watch.remove(descriptor);
            }
            inside.watches.retain(|it| !Arc::ptr_eq(&it.watch, watch));
        });
    }

    pub(super) fn revoke(&self, key: u64, region: &Arc<RegionEntry>) {
        if self.is_inherited() {
            return self.revoke_later(key, region);
        }
        self.lock_unbiased(|inside| inside.engine.revoke(key, region));
    }

    pub(super) fn rematch(&self, ctx: ContextId) {
        self.manage(|engine| engine.rematch(ctx)).ok();
    }

    /// # Safety
    ///
    /// As for [`Engine::probe`].
    pub(super) unsafe fn probe(&self, ctx: ContextId, receive: &Receive<'_>, last: bool) -> Result<bool> {
        // SAFETY: the caller's promise is the one that is needed.
        self.manage(|engine| unsafe { engine.probe(ctx, receive, last) })?
    }

    /// It queues nothing, so no sleeper needs tending.
    pub(super) fn commit(&self, ctx: ContextId, context: Context) -> bool {
        self.enter(self.lock.lock()).as_mut().is_some_and(|inside| inside.engine.commit(ctx, context))
    }

    /// # Safety
    ///
    /// As for [`Engine::withdraw`].
    pub(super) unsafe fn withdraw(&self, ctx: ContextId, context: Context) -> Result<bool> {
        // SAFETY: the caller's promise is the one that is needed.
        self.manage(|engine| unsafe { engine.withdraw(ctx, context) })?
    }

    pub(super) fn cancel(&self, ctx: ContextId, context: Context) -> bool {
        self.manage(|engine| engine.cancel(ctx, context)).unwrap_or(false)
    }
}

impl BackgroundProgress for Worker {
    fn progress_in_background(&self, is_watcher: bool) -> bool {
        let polls = self.polls.load(Ordering::Relaxed);
        let application_polls = self.polls_seen.swap(polls, Ordering::Relaxed) != polls;
        let may_delegate = is_watcher && application_polls && self.is_ticking.load(Ordering::Relaxed);
        if may_delegate && !self.is_untended.swap(true, Ordering::Relaxed) && self.watcher.set(TICK) {
            return true;
        }
        self.is_ticking.store(false, Ordering::Relaxed);
        let Some(guard) = self.lock.try_lock_unbiased() else { return false };
        if let Some(handover) = guard.as_ref().and_then(|inside| inside.handover.as_ref()) {
            let grace = handover.grace_left();
            if self.is_inherited() || !grace.is_zero() && self.watcher.set(grace) {
                return true;
            }
        }
        let mut guard = self.enter(guard);
        let Some(inside) = guard.as_mut().filter(|_| !self.is_inherited()) else { return true };
        let is_relied_on = inside.has_indirect_sleepers();
        let engine = &mut inside.engine;
        if engine.is_suspended() || !inside.enabled {
            inside.thread_sleeps = false;
            return true;
        }
        if application_polls {
            engine.end_interrupt();
        }
        engine.set_thread_polls(true);
        engine.flush();
        let has_polled = engine.tend();
        // An application that polls needs no help, and its peers should not pay for wake-ups.
        let helps = is_relied_on || (self.is_automatic() || engine.needs_polls()) && !application_polls;
        if helps && !has_polled {
            engine.progress();
        } else {
            engine.answer();
        }
        let goes_on = self.is_automatic() || engine.needs_polls();
        engine.set_thread_polls(goes_on);
        inside.thread_sleeps = false;
        if goes_on && !application_polls {
            inside.hand_over(&self.watcher);
        }
        inside.watched |= inside.thread_sleeps;
        if goes_on && !inside.thread_sleeps {
            self.watcher.set(TICK);
            self.is_ticking.store(self.is_automatic() && !is_relied_on, Ordering::Relaxed);
        }
        self.settle(inside);
        true
    }
}

impl Departing for Worker {
    fn depart(self: Arc<Self>, deadline: Deadline) -> Option<Box<dyn FnMut(bool) -> bool>> {
        if self.is_left_to_child() {
            return None;
        }
        // The thread that is inside may be this one, exiting from a signal handler.
        let inside = loop {
            if let Some(mut guard) = self.lock.try_lock_unbiased() {
                break guard.take()?;
            }
            if deadline.has_passed() {
                return None;
            }
            std::thread::sleep(Duration::from_micros(50));
        };
        // Other threads may still sleep on its descriptor.
        let inside = Box::leak(Box::new(inside));
        inside.engine.abandon_mappings();
        let mut linger = inside.enabled.then(|| inside.engine.begin_closing())?;
        Some(Box::new(move |is_last| {
            let waits = !is_last && inside.engine.linger(&mut linger);
            if is_last {
                self.finish_closing(&mut inside.engine);
            } else if !waits {
                inside.engine.serve_peers();
            }
            waits
        }))
    }
}
