//! The measured speed of a pair of rails.

use std::time::{Duration, Instant};

/// What an older measurement counts for beside the next.
const DECAY: f64 = 0.875;
/// So many measurements can be compared with another pair's.
const SETTLED: u32 = 16;
/// A pair that keeps losing its parts gets none for a while: first this long, and at most the second.
const RESTS: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(60)];
/// A part is overdue after this long, and after so many times what it should take.
const OVERDUE: (Duration, f64) = (Duration::from_secs(1), 10.0);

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
    /// How often its connection has ended with parts under way since one last landed.
    losses: u32,
    rests_until: Option<Instant>,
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
        (self.samples, self.losses) = (self.samples.saturating_add(1), 0);
        self.cancel(len);
    }

    /// Its connection has ended. A rail may pass handshakes and drop large packets, and would then delay every payload.
    pub(super) fn lose(&mut self, now: Instant) {
        if self.queued > 0 {
            let [first, last] = RESTS;
            self.rests_until = self.losses.checked_sub(1).map(|again| now + last.min(first * (1 << again.min(8))));
            self.losses = self.losses.saturating_add(1);
        }
    }

    pub(crate) fn is_resting(&self, now: Instant) -> bool {
        self.rests_until.is_some_and(|until| now < until)
    }

    /// When what is under way should be asked for elsewhere.
    pub(super) fn overdue_at(&self) -> Option<Instant> {
        let (least, times) = OVERDUE;
        let usual = self.rate().map_or(0.0, |rate| self.queued as f64 / rate);
        let patience = Duration::try_from_secs_f64(usual * times).ok()?.clamp(least, RESTS[1]);
        self.since.filter(|_| self.queued > 0).map(|since| since + patience)
    }

    pub(crate) fn cancel(&mut self, len: usize) {
        self.queued = self.queued.saturating_sub(len);
    }

    /// In bytes a second.
    pub(crate) fn rate(&self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.bytes / self.seconds)
    }

    pub(super) fn settled_rate(&self) -> Option<f64> {
        self.rate().filter(|_| self.samples >= SETTLED && self.losses == 0)
    }
}
