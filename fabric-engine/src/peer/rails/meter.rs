//! The measured speed of a pair of rails.

use std::time::Instant;

/// What an older measurement counts for beside the next.
const DECAY: f64 = 0.875;
/// So many measurements can be compared with another pair's.
const SETTLED: u32 = 16;

/// Bytes over the time for which some were awaited.
#[derive(Clone, Copy, Default)]
pub(crate) struct Meter {
    bytes: f64,
    seconds: f64,
    samples: u32,
    /// What has been asked for and has not come.
    pub(crate) queued: usize,
    /// When the last part came, or the first of the queue was asked for.
    pub(crate) since: Option<Instant>,
}

impl Meter {
    pub(crate) fn begin(&mut self, len: usize, now: Instant) {
        if self.queued == 0 {
            self.since = Some(now);
        }
        self.queued += len;
    }

    pub(crate) fn end(&mut self, len: usize, now: Instant) {
        let took = self.since.replace(now).map_or(0.0, |since| (now - since).as_secs_f64());
        (self.bytes, self.seconds) = (self.bytes * DECAY + len as f64, self.seconds * DECAY + took);
        self.samples = self.samples.saturating_add(1);
        self.cancel(len);
    }

    pub(crate) fn cancel(&mut self, len: usize) {
        self.queued = self.queued.saturating_sub(len);
    }

    /// In bytes a second.
    pub(crate) fn rate(&self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.bytes / self.seconds)
    }

    pub(super) fn settled_rate(&self) -> Option<f64> {
        self.rate().filter(|_| self.samples >= SETTLED)
    }
}
