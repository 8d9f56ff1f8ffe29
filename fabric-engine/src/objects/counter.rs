//! The counter.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use fabric_core::sync::{BiasedLock, Deadline, rank};
use fabric_core::{CounterAttr, CounterChange, CounterEvents, ErrorKind, Result, WaitObject, provider};

use super::roster::leaves;
use super::triggers::Triggers;
use super::watch::Watch;
use super::worker::Worker;
use crate::protocol::Count;

pub(crate) struct Counter {
    successes: AtomicU64,
    failures: AtomicU64,
    /// What the application last read of each, for `fi_trywait` to compare with.
    seen: [AtomicU64; 2],
    counts_bytes: bool,
    sources: BiasedLock<Vec<(Arc<Worker>, usize)>>,
    watch: Option<Arc<Watch>>,
    pub(super) triggers: Arc<Triggers>,
}

impl Counter {
    pub(super) fn new(attr: &CounterAttr) -> Result<Arc<Self>> {
        let watch = (attr.wait != WaitObject::NONE).then(Watch::new).transpose()?.map(Arc::new);
        Ok(Arc::new_cyclic(|this: &Weak<Self>| Self {
            successes: 0.into(),
            failures: 0.into(),
            seen: Default::default(),
            counts_bytes: attr.events == CounterEvents::BYTES,
            sources: BiasedLock::ranked::<rank::Sources>(Vec::new()),
            watch,
            triggers: Arc::new(Triggers::new(this.clone())),
        }))
    }

    /// The successes and the failures.
    pub(super) fn values(&self) -> [u64; 2] {
        [self.successes.load(SeqCst), self.failures.load(SeqCst)]
    }

    /// Changes the successes, and leaves what that triggers to the caller or the progress thread.
    pub(super) fn change(&self, change: CounterChange) {
        match change {
            CounterChange::Add(value) => _ = self.successes.fetch_add(value, SeqCst),
            CounterChange::Set(value) => self.successes.store(value, SeqCst),
        }
        self.changed();
    }

    /// Makes reading the counter move `source` along, until as many detaches.
    pub(super) fn attach(&self, source: &Arc<Worker>) -> Result<()> {
        let mut sources = self.sources.lock_unbiased();
        match sources.iter_mut().find(|(known, _)| Arc::ptr_eq(known, source)) {
            Some((_, users)) => *users += 1,
            None => {
                self.watch.iter().try_for_each(|watch| source.watch(watch, None))?;
                sources.push((source.clone(), 1));
            }
        }
        Ok(())
    }

    pub(super) fn detach(&self, source: &Arc<Worker>) {
        for (source, _) in
            self.sources.lock_unbiased().extract_if(.., |(known, users)| Arc::ptr_eq(known, source) && leaves(users))
        {
            self.watch.iter().for_each(|watch| source.unwatch(watch));
        }
    }

    fn changed(&self) {
        self.watch.iter().for_each(|watch| watch.wake());
        self.triggers.notice(self.values());
    }

    /// Starts what a change by the application has made due.
    fn after_change(&self) -> Result<()> {
        self.fire();
        Ok(())
    }

    fn progress(&self) {
        self.sources.lock().iter().for_each(|(source, _)| source.progress());
        self.fire();
    }

    fn watch(&self) -> Result<&Watch> {
        self.watch.as_deref().ok_or_else(|| provider::lacks("way to wait for this counter"))
    }

    fn arm_sources(&self) -> bool {
        self.sources.lock().iter().all(|(source, _)| source.is_idle(None))
    }

    fn observe(&self, which: usize) -> u64 {
        let value = [&self.successes, &self.failures][which].load(SeqCst);
        self.seen[which].store(value, Relaxed);
        value
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        self.triggers.cancel_all();
        // A region's counter is attached to endpoints that do not hold it.
        for ((source, _), watch) in self.sources.get_mut().iter().zip(self.watch.iter().cycle()) {
            source.unwatch(watch);
        }
    }
}

impl provider::Counter for Counter {
    fn read(&self) -> u64 {
        self.progress();
        self.observe(0)
    }

    fn read_errors(&self) -> u64 {
        self.progress();
        self.observe(1)
    }

    fn errors_so_far(&self) -> u64 {
        self.failures.load(SeqCst)
    }

    fn add(&self, value: u64) -> Result<()> {
        self.change(CounterChange::Add(value));
        self.after_change()
    }

    fn add_errors(&self, value: u64) -> Result<()> {
        self.failures.fetch_add(value, SeqCst);
        self.changed();
        self.after_change()
    }

    fn set(&self, value: u64) -> Result<()> {
        self.change(CounterChange::Set(value));
        self.after_change()
    }

    fn set_errors(&self, value: u64) -> Result<()> {
        self.failures.store(value, SeqCst);
        self.changed();
        self.after_change()
    }

    fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<()> {
        let failures = self.failures.load(SeqCst);
        let outcome = || {
            let failed = || (self.failures.load(SeqCst) != failures).then(|| Err(ErrorKind::FailureAvailable.into()));
            (self.observe(0) >= threshold).then_some(Ok(())).or_else(failed)
        };
        let check = || {
            self.progress();
            outcome()
        };
        let waited = self
            .watch()?
            .wait_for(Deadline::after(timeout), false, check, || self.arm_sources() && outcome().is_none());
        waited.unwrap_or(Err(ErrorKind::TimedOut.into()))
    }
}

// SAFETY: the descriptor belongs to something that it keeps.
unsafe impl provider::Waitable for Counter {
    fn descriptor(&self) -> Result<RawFd> {
        Ok(self.watch()?.descriptor())
    }

    fn try_wait(&self) -> Result<()> {
        let watch = self.watch()?;
        self.progress();
        let unchanged = |which: usize| self.seen[which].load(Relaxed) == self.observe(which);
        if watch.prepare(|| self.arm_sources() && unchanged(0) & unchanged(1)) {
            Ok(())
        } else {
            Err(ErrorKind::Again.into())
        }
    }
}

impl Count for Counter {
    fn count(&self, len: usize) {
        self.successes.fetch_add(if self.counts_bytes { len as u64 } else { 1 }, SeqCst);
        self.changed();
    }

    fn count_failure(&self) {
        self.failures.fetch_add(1, SeqCst);
        self.changed();
    }
}
