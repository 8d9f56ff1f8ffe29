//! The completion queue: a list of the endpoints' lanes.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use fabric_core::sync::{Deadline, Gate};
use fabric_core::{Addr, CqAttr, Entries, ErrorKind, Failure, Result, WaitObject, provider};

use super::hub::Hub;
use super::roster::leaves;
use super::watch::Watch;
use crate::protocol::{Lane, LaneId, LaneState};

const MAX_OVERTAKINGS: u32 = 1024;

pub(super) struct Queue {
    lanes: Gate<Lanes>,
    watch: Option<Arc<Watch>>,
    /// A signal ends every blocking read that is under way, or else the next.
    signals: AtomicU64,
    signal_unseen: AtomicBool,
}

#[derive(Default)]
struct Lanes {
    /// Each hub, its lane, and how many of its stations report here.
    sources: Vec<(Arc<Hub>, LaneId, usize)>,
    /// What endpoints had not yet handed over when they closed.
    orphans: Lane<Addr>,
    /// How many reads have let other endpoints' completions pass the failure that is due.
    overtakings: u32,
}

impl Queue {
    pub(super) fn new(attr: &CqAttr) -> Result<Self> {
        let watch = (attr.wait != WaitObject::NONE).then(Watch::new).transpose()?.map(Arc::new);
        Ok(Self { lanes: Gate::default(), watch, signals: 0.into(), signal_unseen: false.into() })
    }

    /// The lane of `source` that this queue collects, until as many detaches.
    pub(super) fn attach(&self, source: &Arc<Hub>) -> Result<LaneId> {
        let Lanes { sources, orphans, .. } = &mut *self.lanes.visit();
        if let Some((_, lane, users)) = sources.iter_mut().find(|(known, ..)| Arc::ptr_eq(known, source)) {
            *users += 1;
            return Ok(*lane);
        }
        let lane = source.open_lane().ok_or(ErrorKind::BadState)?;
        let watched = self.watch.iter().try_for_each(|watch| source.watch(watch, Some(lane)));
        watched.inspect_err(|_| source.close_lane(lane, orphans))?;
        sources.push((source.clone(), lane, 1));
        Ok(lane)
    }

    pub(super) fn detach(&self, source: &Arc<Hub>) {
        let Lanes { sources, orphans, .. } = &mut *self.lanes.visit();
        let is_last = |(known, _, users): &mut (Arc<Hub>, _, usize)| Arc::ptr_eq(known, source) && leaves(users);
        for (_, lane, _) in sources.extract_if(.., is_last) {
            self.watch.iter().for_each(|watch| source.unwatch(watch));
            source.close_lane(lane, orphans);
        }
    }

    fn watch(&self) -> Result<&Watch> {
        self.watch.as_deref().ok_or_else(|| provider::lacks("way to wait for this queue"))
    }

    fn is_idle(&self) -> bool {
        let lanes = self.lanes.enter();
        lanes.orphans.is_empty() && lanes.sources.iter().all(|(source, lane, _)| source.is_idle(Some(*lane)))
    }
}

impl Lanes {
    #[inline(never)]
    fn read_all(&mut self, room: &mut Entries<'_>) -> LaneState {
        let front = self.read_each(room);
        // A peer's last messages on its other connections come before what its hanging up cancels.
        if front == LaneState::Failure && self.overtakings < MAX_OVERTAKINGS {
            self.overtakings += 1;
            self.sources
                .iter()
                .any(|(source, lane, _)| !room.is_empty() || source.read(*lane, room) == LaneState::Completion);
        }
        front
    }

    fn read_each(&mut self, room: &mut Entries<'_>) -> LaneState {
        let mut front = self.orphans.read(room, |addr| addr);
        // An endpoint with a failure at its front must not be starved by the others' completions.
        if self.sources.len() > 1 {
            self.sources.rotate_left(1);
        }
        for (source, lane, _) in &self.sources {
            if front == LaneState::Failure || room.room() == 0 && !room.is_empty() {
                break;
            }
            front = front.max(source.read(*lane, room));
        }
        front
    }
}

// SAFETY: the engine queues each operation once, when it has let go of the buffers.
unsafe impl provider::CompletionQueue for Queue {
    fn read(&self, room: &mut Entries<'_>) -> Result<()> {
        let mut lanes = self.lanes.enter();
        let front = match &lanes.sources[..] {
            [(source, lane, _)] if lanes.orphans.is_empty() => source.read(*lane, room),
            _ => lanes.read_all(room),
        };
        match front {
            LaneState::Empty if room.is_empty() => Err(ErrorKind::Again.into()),
            LaneState::Failure if room.is_empty() => Err(ErrorKind::FailureAvailable.into()),
            _ => Ok(()),
        }
    }

    fn read_blocking(&self, room: &mut Entries<'_>, timeout: Option<Duration>) -> Result<()> {
        let signals = self.signals.load(SeqCst);
        let is_signaled = || self.signal_unseen.load(SeqCst) || self.signals.load(SeqCst) != signals;
        let check = || match self.read(room) {
            Err(error) if error.kind() == ErrorKind::Again => is_signaled().then(|| {
                self.signal_unseen.store(false, SeqCst);
                Err(error)
            }),
            outcome => Some(outcome),
        };
        let outcome =
            self.watch()?.wait_for(Deadline::after(timeout), true, check, || !is_signaled() && self.is_idle());
        outcome.unwrap_or(Err(ErrorKind::Again.into()))
    }

    fn read_failure(&self) -> Result<Failure> {
        let Lanes { sources, orphans, overtakings } = &mut *self.lanes.enter();
        *overtakings = 0;
        let of_sources = || sources.iter().find_map(|(source, lane, _)| source.read_failure(*lane));
        orphans.read_failure(|addr| addr).or_else(of_sources).ok_or(ErrorKind::Again.into())
    }

    fn signal(&self) -> Result<()> {
        let watch = self.watch()?;
        self.signal_unseen.store(true, SeqCst);
        self.signals.fetch_add(1, SeqCst);
        watch.wake();
        Ok(())
    }
}

// SAFETY: the descriptor belongs to something that it keeps.
unsafe impl provider::Waitable for Queue {
    fn descriptor(&self) -> Result<RawFd> {
        Ok(self.watch()?.descriptor())
    }

    fn try_wait(&self) -> Result<()> {
        let watch = self.watch()?;
        self.lanes.enter().sources.iter().for_each(|(source, ..)| source.progress());
        let idle = watch.prepare(|| !self.signal_unseen.swap(false, SeqCst) && self.is_idle());
        if idle { Ok(()) } else { Err(ErrorKind::Again.into()) }
    }
}
