//! The cost of a hit in the registration cache, with few and many entries, on one thread and two,
//! and by the size of the buffer.

use std::hint::black_box;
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
    let memory = vec![0u8; (2 * entries + 1) * PAGE];
    // The pages are to be present, as pinned ones are.
    memory.chunks(PAGE).for_each(|page| _ = black_box(black_box(page)[0]));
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

/// The median nanoseconds of a hit on one buffer, with or without a page fault before it.
fn time_one(len: usize, after_fault: bool) -> u128 {
    const USES: usize = 501;
    let domain = ProtectionDomain::shared("free", || Ok(Free)).unwrap();
    let (memory, mut untouched) = (vec![1u8; len], vec![0u8; 64 << 20]);
    let buffer = memory.as_ptr().addr()..memory.as_ptr().addr() + len;
    let time = |page: &mut [u8]| {
        if after_fault {
            black_box(page)[0] = 1;
        }
        let began = Instant::now();
        // SAFETY: the memory outlives the lease.
        drop(unsafe { domain.acquire(buffer.clone(), Access::SEND) }.unwrap());
        began.elapsed().as_nanos()
    };
    let misses_before = cache::statistics().misses;
    let mut times: Vec<_> = untouched.chunks_mut(PAGE).take(USES).map(time).collect();
    assert_eq!(cache::statistics().misses - misses_before, 1, "not every request was a hit");
    times.sort_unstable();
    times[USES / 2]
}

fn main() {
    println!("{:>10}{:>12}{:>18}", "bytes", "a hit", "after a fault");
    for len in [64 << 10, 1 << 20, 16 << 20] {
        println!("{len:>10}{:>9} ns{:>15} ns", time_one(len, false), time_one(len, true));
    }
    println!("{:8}{:>8}{:>14}{:>18}{:>8}", "request", "threads", "100 entries", "100,000 entries", "ratio");
    for (request, pages, threads) in [("whole", 2, 1), ("whole", 2, 2), ("part", 1, 1), ("part", 1, 2)] {
        let mut runs: Vec<_> = (0..RUNS).map(|_| [100, 100_000].map(|entries| time(entries, threads, pages))).collect();
        runs.sort_by(|a, b| (a[1] / a[0]).total_cmp(&(b[1] / b[0])));
        let [few, many] = runs[RUNS / 2];
        println!("{request:8}{threads:>8}{few:>11.0} ns{many:>15.0} ns{:>8.2}", many / few);
    }
}
