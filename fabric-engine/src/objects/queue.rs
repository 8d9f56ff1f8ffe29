//! The completion queue: a list of the endpoints' CQ buffers.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use fabric_core::sync::{BiasedLock, Deadline, rank};
use fabric_core::{Addr, CqAttr, Entries, ErrorKind, Failure, Result, WaitObject, provider};

use super::roster::leaves;
use super::spinning;
use super::watch::Watch;
use super::worker::Worker;
use crate::protocol::{CqBuffer, CqBufferId, CqBufferState};

const MAX_OVERTAKINGS: u32 = 1024;

pub(super) struct Queue {
    cq_buffers: BiasedLock<CqBuffers>,
    watch: Option<Arc<Watch>>,
    /// A signal ends every blocking read that is under way, or else the next.
    signals: AtomicU64,
    signal_unseen: AtomicBool,
    /// After how many empty reads its reader next thinks of giving way.
    spin_period: AtomicU32,
}

#[derive(Default)]
struct CqBuffers {
    /// Each worker, its CQ buffer, and how many of its contexts report here.
    sources: Vec<(Arc<Worker>, CqBufferId, usize)>,
    /// What endpoints had not yet handed over when they closed.
    orphans: CqBuffer<Addr>,
    /// How many reads have let other endpoints' completions pass the failure that is due.
    overtakings: u32,
    /// How many in a row have found nothing.
    empty_reads: u32,
}

impl Queue {
    pub(super) fn new(attr: &CqAttr) -> Result<Self> {
        let watch = (attr.wait != WaitObject::NONE).then(Watch::new).transpose()?.map(Arc::new);
        let cq_buffers = BiasedLock::ranked::<rank::Sources>(CqBuffers::default());
        Ok(Self {
            cq_buffers,
            watch,
            signals: 0.into(),
            signal_unseen: false.into(),
            spin_period: spinning::USUAL_READS.into(),
        })
    }

    /// The CQ buffer of `source` that this queue collects, until as many detaches.
    pub(super) fn attach(&self, source: &Arc<Worker>) -> Result<CqBufferId> {
        let CqBuffers { sources, orphans, .. } = &mut *self.cq_buffers.lock_unbiased();
        if let Some((_, cq_buffer, users)) = sources.iter_mut().find(|(known, ..)| Arc::ptr_eq(known, source)) {
            *users += 1;
            return Ok(*cq_buffer);
        }
        let cq_buffer = source.open_cq_buffer().ok_or(ErrorKind::BadState)?;
        let watched = self.watch.iter().try_for_each(|watch| source.watch(watch, Some(cq_buffer)));
        watched.inspect_err(|_| source.close_cq_buffer(cq_buffer, orphans))?;
        sources.push((source.clone(), cq_buffer, 1));
        Ok(cq_buffer)
    }

    pub(super) fn detach(&self, source: &Arc<Worker>) {
        let CqBuffers { sources, orphans, .. } = &mut *self.cq_buffers.lock_unbiased();
        let is_last = |(known, _, users): &mut (Arc<Worker>, _, usize)| Arc::ptr_eq(known, source) && leaves(users);
        for (_, cq_buffer, _) in sources.extract_if(.., is_last) {
            self.watch.iter().for_each(|watch| source.unwatch(watch));
            source.close_cq_buffer(cq_buffer, orphans);
        }
    }

    pub(super) fn collects(&self, source: &Arc<Worker>) -> bool {
        self.cq_buffers.lock_unbiased().sources.iter().any(|(known, ..)| Arc::ptr_eq(known, source))
    }

    fn watch(&self) -> Result<&Watch> {
        self.watch.as_deref().ok_or_else(|| provider::lacks("way to wait for this queue"))
    }

    fn is_idle(&self) -> bool {
        let cq_buffers = self.cq_buffers.lock();
        cq_buffers.orphans.is_empty()
            && cq_buffers.sources.iter().all(|(source, cq_buffer, _)| source.is_idle(Some(*cq_buffer)))
    }
}

impl CqBuffers {
    #[inline(never)]
    fn read_all(&mut self, room: &mut Entries<'_>) -> CqBufferState {
        let front = self.read_each(room);
        // A peer's last messages on its other connections come before what its hanging up cancels.
        if front == CqBufferState::Failure && self.overtakings < MAX_OVERTAKINGS {
            self.overtakings += 1;
            self.sources.iter().any(|(source, cq_buffer, _)| {
                !room.is_empty() || source.read(*cq_buffer, room) == CqBufferState::Completion
            });
        }
        front
    }

    fn read_each(&mut self, room: &mut Entries<'_>) -> CqBufferState {
        let mut front = self.orphans.read(room, |addr| addr);
        // An endpoint with a failure at its front must not be starved by the others' completions.
        if self.sources.len() > 1 {
            self.sources.rotate_left(1);
        }
        for (source, cq_buffer, _) in &self.sources {
            if front == CqBufferState::Failure || room.room() == 0 && !room.is_empty() {
                break;
            }
            front = front.max(source.read(*cq_buffer, room));
        }
        front
    }
}

// SAFETY: the engine queues each operation once, when it has let go of the buffers.
unsafe impl provider::CompletionQueue for Queue {
    fn read(&self, room: &mut Entries<'_>) -> Result<()> {
        let mut cq_buffers = self.cq_buffers.lock();
        let front = match &cq_buffers.sources[..] {
            [(source, cq_buffer, _)] if cq_buffers.orphans.is_empty() => source.read(*cq_buffer, room),
            _ => cq_buffers.read_all(room),
        };
        if front != CqBufferState::Empty || !room.is_empty() {
            cq_buffers.empty_reads = 0;
            let is_failure = front == CqBufferState::Failure && room.is_empty();
            return if is_failure { Err(ErrorKind::FailureAvailable.into()) } else { Ok(()) };
        }
        let reads = cq_buffers.empty_reads.wrapping_add(1);
        cq_buffers.empty_reads = reads;
        drop(cq_buffers);
        if reads & (self.spin_period.load(Relaxed) - 1) == 0 {
            self.spin_period.store(spinning::give_way(reads), Relaxed);
        }
        Err(ErrorKind::Again.into())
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
        let CqBuffers { sources, orphans, overtakings, .. } = &mut *self.cq_buffers.lock();
        *overtakings = 0;
        let of_sources = || sources.iter().find_map(|(source, cq_buffer, _)| source.read_failure(*cq_buffer));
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
        self.cq_buffers.lock().sources.iter().for_each(|(source, ..)| source.progress());
        let idle = watch.prepare(|| !self.signal_unseen.swap(false, SeqCst) && self.is_idle());
        if idle { Ok(()) } else { Err(ErrorKind::Again.into()) }
    }
}
