//! The counter.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use fabric_core::sync::{Deadline, Gate};
use fabric_core::{CounterAttr, CounterEvents, ErrorKind, Result, WaitObject, provider};

use super::hub::Source;
use super::watch::Watch;

pub(crate) struct Counter {
    successes: AtomicU64,
    failures: AtomicU64,
    /// What the application last read of each, for `fi_trywait` to compare with.
    seen: [AtomicU64; 2],
    counts_bytes: bool,
    sources: Gate<Vec<Arc<dyn Source>>>,
    watch: Option<Arc<Watch>>,
}

impl Counter {
    pub(super) fn new(attr: &CounterAttr) -> Result<Self> {
        Ok(Self {
            successes: 0.into(),
            failures: 0.into(),
            seen: Default::default(),
            counts_bytes: attr.events == CounterEvents::BYTES,
            sources: Gate::default(),
            watch: (attr.wait != WaitObject::NONE).then(Watch::new).transpose()?.map(Arc::new),
        })
    }

    /// Counts an operation that moved `len` bytes.
    pub(crate) fn count(&self, len: usize) {
        self.successes.fetch_add(if self.counts_bytes { len as u64 } else { 1 }, SeqCst);
        self.changed();
    }

    pub(crate) fn count_failure(&self) {
        self.failures.fetch_add(1, SeqCst);
        self.changed();
    }

    /// Makes reading the counter move `source` along. Attaching twice does nothing.
    pub(super) fn attach(&self, source: &Arc<dyn Source>) -> Result<()> {
        let mut sources = self.sources.visit();
        if !sources.iter().any(|known| Arc::ptr_eq(known, source)) {
            self.watch.iter().try_for_each(|watch| source.watch(watch, None))?;
            sources.push(source.clone());
        }
        Ok(())
    }

    pub(super) fn detach(&self, source: &Arc<dyn Source>) {
        for source in self.sources.visit().extract_if(.., |known| Arc::ptr_eq(known, source)) {
            self.watch.iter().for_each(|watch| source.unwatch(watch));
        }
    }

    fn changed(&self) {
        self.watch.iter().for_each(|watch| watch.wake());
    }

    fn progress(&self) {
        self.sources.enter().iter().for_each(|source| source.progress());
    }

    fn watch(&self) -> Result<&Watch> {
        self.watch.as_deref().ok_or_else(|| provider::lacks("way to wait for this counter"))
    }

    fn arm_sources(&self) -> bool {
        self.sources.enter().iter().all(|source| source.is_idle(None))
    }

    fn observe(&self, which: usize) -> u64 {
        let value = [&self.successes, &self.failures][which].load(SeqCst);
        self.seen[which].store(value, Relaxed);
        value
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        // A region's counter is attached to endpoints that do not hold it.
        for (source, watch) in self.sources.get_mut().iter().zip(self.watch.iter().cycle()) {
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

    fn add(&self, value: u64) -> Result<()> {
        self.successes.fetch_add(value, SeqCst);
        self.changed();
        Ok(())
    }

    fn add_errors(&self, value: u64) -> Result<()> {
        self.failures.fetch_add(value, SeqCst);
        self.changed();
        Ok(())
    }

    fn set(&self, value: u64) -> Result<()> {
        self.successes.store(value, SeqCst);
        self.changed();
        Ok(())
    }

    fn set_errors(&self, value: u64) -> Result<()> {
        self.failures.store(value, SeqCst);
        self.changed();
        Ok(())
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

impl provider::Waitable for Counter {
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
