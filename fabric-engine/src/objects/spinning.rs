//! Giving the CPU up while a thread spins on an empty queue, where what it waits for needs that CPU.
//!
//! Nothing tells who else wants a CPU, so a thread that has spun for a while yields. If nobody else has run, it is alone.
//! If it is back soon, it shares the CPU with others that yield, and does so early from now on. If it is back late, it has
//! only fed a thread that computes, and stops trying for a while.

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
/// A longer yield has not gone to other spinning threads.
const SOON: Duration = Duration::from_micros(700);
/// On a crowded CPU the kernel is asked after so many yields whether others still run.
const CROWDED_YIELDS: u8 = 32;
/// A thread that was back late rests for so many times as long, up to the limit.
const REST: (u32, Duration) = (16, Duration::from_millis(100));

#[derive(Clone, Copy, Default)]
struct Spin {
    looked_at: Option<Instant>,
    spun: Duration,
    /// How many yields are left until the kernel is asked again, or 0 if the CPU is not crowded.
    crowding: u8,
    /// What it said last.
    switches: i64,
    rests_until: Option<Instant>,
}

thread_local!(static SPIN: Cell<Spin> = const {
    Cell::new(Spin { looked_at: None, spun: Duration::ZERO, crowding: 0, switches: 0, rests_until: None })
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
        spin.yielded(now, Instant::now(), switches);
    }
    SPIN.set(spin);
    spin.period()
}

/// How often this thread has lost its CPU while it could have run.
fn switches() -> i64 {
    // SAFETY: zeros are valid counts, and the kernel writes no more than the struct.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_nivcsw as _
    }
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

    fn yielded(&mut self, from: Instant, now: Instant, switches: impl FnOnce() -> i64) {
        (self.looked_at, self.spun) = (Some(now), Duration::ZERO);
        if now - from >= SOON {
            (self.crowding, self.rests_until) = (0, Some(now + ((now - from) * REST.0).min(REST.1)));
        } else if self.crowding > 1 {
            self.crowding -= 1;
        } else {
            let least = if self.crowding == 0 { 1 } else { i64::from(CROWDED_YIELDS / 8) };
            let before = std::mem::replace(&mut self.switches, switches());
            self.crowding = if self.switches - before >= least { CROWDED_YIELDS } else { 0 };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often a thread yields in 20 ms of empty reads that take `read` nanoseconds, if each yield takes `away`.
    fn yields(read: u64, away: u64, others_run: bool) -> u32 {
        let (mut spin, start, mut count) = (Spin::default(), Instant::now(), 0);
        let (mut now, mut reads) = (start, 0u32);
        while now - start < Duration::from_millis(20) {
            (now, reads) = (now + Duration::from_nanos(read), reads + 1);
            if reads.is_multiple_of(spin.period()) && spin.should_yield(reads, now) {
                spin.yielded(now, now + Duration::from_nanos(away), || i64::from(count + 1) * i64::from(others_run));
                (now, count) = (now + Duration::from_nanos(away), count + 1);
            }
        }
        count
    }

    #[test]
    fn a_thread_yields_often_only_among_others_that_spin() {
        // In a sandbox a yield is slow although nobody else runs.
        for alone in [yields(30, 300, false), yields(30, 5_000, false)] {
            assert!((300..400).contains(&alone), "{alone}");
        }
        assert!(yields(30, 5_000, true) > 3_500);
        assert_eq!(yields(30, 3_000_000, true), 1);
    }

    #[test]
    fn a_thread_that_computes_between_its_reads_never_yields() {
        assert_eq!(yields(10_000, 5_000, true), 0);
    }
}
