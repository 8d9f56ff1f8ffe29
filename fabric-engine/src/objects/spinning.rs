//! Giving the CPU up while a thread spins on an empty queue, where what it waits for needs that CPU.
//!
//! Nothing tells who else wants a CPU, so a thread that has spun for a while yields, and times that. If it is back at
//! once, it is alone. If it is back soon, it shares the CPU with others that yield, and does so early from now on. If it is
//! back late, it has only fed a thread that computes, and stops trying for a while.

use std::cell::Cell;
use std::time::{Duration, Instant};

use fabric_core::suspension::job;
use rustix::thread::{Timespec, nanosleep};

/// The empty reads between two looks at the clock, on a crowded CPU and on any other.
const CROWDED_READS: u32 = 2;
pub(super) const USUAL_READS: u32 = 64;
/// If reads are further apart, the thread has work to do between them or in them.
const SPINNING_READ: Duration = Duration::from_micros(4);
/// How long a thread spins before it first yields.
const PATIENCE: Duration = Duration::from_micros(50);
/// The bounds of a yield that has let another spinning thread run.
const SOON: [Duration; 2] = [Duration::from_nanos(1200), Duration::from_micros(700)];
/// After so many yields in a row that find nobody, the CPU is not crowded any more.
const LONELY_YIELDS: u8 = 8;
/// A thread that was back late rests for so many times as long, up to the limit.
const REST: (u32, Duration) = (16, Duration::from_millis(100));

#[derive(Clone, Copy, Default)]
struct Spin {
    looked_at: Option<Instant>,
    spun: Duration,
    /// How many more yields may find nobody, or 0 if the CPU is not crowded.
    crowding: u8,
    rests_until: Option<Instant>,
}

thread_local!(static SPIN: Cell<Spin> = const {
    Cell::new(Spin { looked_at: None, spun: Duration::ZERO, crowding: 0, rests_until: None })
});

/// A queue has been empty for so many reads in a row, a multiple of the period that this gives: a power of two.
#[cold]
pub(super) fn give_way(reads: u32) -> u32 {
    // Ranks that spin would keep the cores from the threads that suspend and resume the rest of their job.
    if job::is_pausing() {
        _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 2_000_000 });
        return CROWDED_READS;
    }
    let (mut spin, now) = (SPIN.get(), Instant::now());
    if spin.should_yield(reads, now) {
        std::thread::yield_now();
        spin.yielded(now, Instant::now());
    }
    SPIN.set(spin);
    spin.period()
}

impl Spin {
    fn period(&self) -> u32 {
        if self.crowding > 0 { CROWDED_READS } else { USUAL_READS }
    }

    fn should_yield(&mut self, reads: u32, now: Instant) -> bool {
        let gap = self.looked_at.replace(now).map(|then| now - then);
        let gap = gap.filter(|gap| reads != self.period() && *gap < SPINNING_READ * self.period());
        self.spun = gap.map_or(Duration::ZERO, |gap| self.spun + gap);
        gap.is_some()
            && (self.crowding > 0 || self.spun >= PATIENCE)
            && self.rests_until.is_none_or(|until| now >= until)
    }

    fn yielded(&mut self, from: Instant, now: Instant) {
        (self.looked_at, self.spun) = (Some(now), Duration::ZERO);
        match now - from {
            away if away < SOON[0] => self.crowding = self.crowding.saturating_sub(1),
            away if away < SOON[1] => self.crowding = LONELY_YIELDS,
            away => (self.crowding, self.rests_until) = (0, Some(now + (away * REST.0).min(REST.1))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often a thread yields in 20 ms of empty reads that take `read` nanoseconds, if each yield takes `away`.
    fn yields(read: u64, away: u64) -> u32 {
        let (mut spin, start, mut count) = (Spin::default(), Instant::now(), 0);
        let (mut now, mut reads) = (start, 0u32);
        while now - start < Duration::from_millis(20) {
            (now, reads) = (now + Duration::from_nanos(read), reads + 1);
            if reads.is_multiple_of(spin.period()) && spin.should_yield(reads, now) {
                spin.yielded(now, now + Duration::from_nanos(away));
                (now, count) = (now + Duration::from_nanos(away), count + 1);
            }
        }
        count
    }

    #[test]
    fn a_thread_yields_often_only_among_others_that_spin() {
        let [alone, crowded, beside_a_computation] = [300, 5_000, 3_000_000].map(|away| yields(30, away));
        assert!((300..400).contains(&alone) && crowded > 3_500, "{alone} and {crowded}");
        assert_eq!(beside_a_computation, 1);
    }

    #[test]
    fn a_thread_that_computes_between_its_reads_never_yields() {
        assert_eq!(yields(10_000, 5_000), 0);
    }
}
