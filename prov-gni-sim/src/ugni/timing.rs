//! How long an Aries takes: a fit to `osu_latency` between two nodes.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::Path;

/// Holds messages and completions back until an Aries would have had them. It cannot make the host faster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timing {
    /// 0 turns the model off, 1 is an Aries, and more is so many times slower.
    pub slowdown: u32,
}

impl Timing {
    /// The least time that `len` bytes take on an idle link. A short message goes by [`Path::Fma`].
    pub fn latency(self, path: Path, len: usize) -> Duration {
        Duration::from_nanos(self.costs(path, len).iter().sum())
    }

    /// The nanoseconds for which the link is busy, and those that pass after that.
    fn costs(self, path: Path, len: usize) -> [u64; 2] {
        // A rendezvous takes 12 µs, of which its first message is 1.85.
        let (bytes_per_us, overhead) = if path == Path::Fma { (2_900, 1_850) } else { (10_000, 10_150) };
        [len as u64 * 1000 / bytes_per_us, overhead].map(|cost| cost.saturating_mul(self.slowdown.into()))
    }
}

/// One connection's share of the wire.
pub(super) struct Wire {
    timing: Timing,
    free_at: u64,
}

impl Wire {
    pub fn new(timing: Timing) -> Self {
        Self { timing, free_at: 0 }
    }

    /// When `len` bytes that start now have arrived.
    pub fn book(&mut self, path: Path, len: usize) -> u64 {
        if self.timing.slowdown == 0 {
            return 0;
        }
        let [busy, overhead] = self.timing.costs(path, len);
        self.free_at = self.free_at.max(now()).saturating_add(busy);
        self.free_at.saturating_add(overhead)
    }
}

/// Nanoseconds on a clock that all processes share.
pub(super) fn now() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

pub(super) fn has_come(due: u64) -> bool {
    due == 0 || due <= now()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_model_is_within_a_fifth_of_the_published_latencies() {
        let aries = Timing { slowdown: 1 };
        let eager = [(8, 1.86), (512, 1.92), (1 << 10, 2.18), (4 << 10, 3.16), (8 << 10, 4.68)];
        let rendezvous = [(16 << 10, 13.6), (64 << 10, 18.5), (256 << 10, 38.4), (1 << 20, 117.0), (4 << 20, 497.0)];
        for (len, published) in eager.into_iter().chain(rendezvous) {
            let modelled = match len {
                ..16384 => aries.latency(Path::Fma, len),
                _ => aries.latency(Path::Fma, 0) + aries.latency(Path::Bte, len),
            };
            assert!((modelled.as_secs_f64() * 1e6 / published - 1.0).abs() < 0.2, "{len}: {modelled:?}");
        }
    }
}
