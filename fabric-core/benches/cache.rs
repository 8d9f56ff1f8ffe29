//! The cost of a hit in the registration cache, with few and many entries, on one thread and two.

use std::ops::Range;
use std::time::Instant;

use fabric_core::Access;
use fabric_core::cache::{self, Device, ProtectionDomain, Refusal};

const PAGE: usize = 4096;
const HITS: usize = 300_000;
const RUNS: usize = 7;

struct Free;

impl Device for Free {
    type Registration = ();

    fn describe(&self) -> String {
        "a device that costs nothing".to_owned()
    }

    unsafe fn register(&self, _pages: Range<usize>, _access: Access) -> Result<(), Refusal> {
        Ok(())
    }
}

/// Nanoseconds for each hit, on entries that are chosen at random. Each has two pages, of which
/// a request uses `pages`.
fn time(entries: usize, threads: usize, pages: usize) -> f64 {
    let domain = ProtectionDomain::shared("free", || Ok(Free)).unwrap();
    // Not zeros: the pages are to be present, as pinned ones are.
    let memory = vec![1u8; (2 * entries + 1) * PAGE];
    let start = memory.as_ptr().addr().next_multiple_of(PAGE);
    let acquire = |index: usize, pages: usize| {
        let buffer = start + 2 * index * PAGE;
        // SAFETY: the memory outlives the leases.
        drop(unsafe { domain.acquire(buffer..buffer + pages * PAGE, Access::SEND) }.unwrap())
    };
    (0..entries).for_each(|index| acquire(index, 2));

    let (hits_before, began) = (cache::statistics().hits, Instant::now());
    let hit = |thread: usize| {
        (0..HITS).for_each(|step| acquire((step + thread * HITS).wrapping_mul(0x9e37_79b9) % entries, pages))
    };
    std::thread::scope(|scope| (0..threads).for_each(|thread| _ = scope.spawn(move || hit(thread))));
    let spent = began.elapsed();
    assert_eq!(cache::statistics().hits - hits_before, (HITS * threads) as u64, "not every request was a hit");
    spent.as_secs_f64() * 1e9 / HITS as f64
}

fn main() {
    println!("{:8}{:>8}{:>14}{:>18}{:>8}", "request", "threads", "100 entries", "100,000 entries", "ratio");
    for (request, pages, threads) in [("whole", 2, 1), ("whole", 2, 2), ("part", 1, 1), ("part", 1, 2)] {
        let mut runs: Vec<_> = (0..RUNS).map(|_| [100, 100_000].map(|entries| time(entries, threads, pages))).collect();
        runs.sort_by(|a, b| (a[1] / a[0]).total_cmp(&(b[1] / b[0])));
        let [few, many] = runs[RUNS / 2];
        println!("{request:8}{threads:>8}{few:>11.0} ns{many:>15.0} ns{:>8.2}", many / few);
    }
}
