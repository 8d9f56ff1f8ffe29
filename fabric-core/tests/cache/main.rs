//! The registration cache, over a device that remembers what each page held when it was pinned.
//!
//! The cache belongs to the process, so each test has a process of its own.

mod kinds;
mod notices;
mod silent;

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use fabric_core::cache::{self, Device, Exhaustion, Lease, ProtectionDomain, Refusal};
use fabric_core::{Access, ErrorKind};
use test_support::{run_isolated, run_isolated_with, skip};

const PAGE: usize = 64 << 10;

struct Camera {
    limit: u64,
    live: Arc<AtomicU64>,
}

/// The last byte of the pages, as it was.
struct Snapshot(u8, Arc<AtomicU64>);

impl Drop for Snapshot {
    fn drop(&mut self) {
        self.1.fetch_sub(1, SeqCst);
    }
}

impl Device for Camera {
    type Registration = Snapshot;

    fn describe(&self) -> String {
        "the camera".to_owned()
    }

    unsafe fn register(&self, pages: Range<usize>, _access: Access) -> Result<Snapshot, Refusal> {
        if self.live.load(SeqCst) == self.limit {
            let (resource, scope) = ("frames".to_owned(), "roll".to_owned());
            return Err(Refusal::Exhausted(Exhaustion {
                kind: ErrorKind::NoRegistrations,
                resource,
                limit: self.limit,
                scope,
            }));
        }
        self.live.fetch_add(1, SeqCst);
        // SAFETY: the pages are mapped.
        Ok(Snapshot(unsafe { ((pages.end - 1) as *const u8).read_volatile() }, self.live.clone()))
    }
}

type Domain = Arc<ProtectionDomain<Camera>>;

fn open(limit: u64) -> Domain {
    ProtectionDomain::shared("camera", || Ok(Camera { limit, live: Arc::default() })).unwrap()
}

fn map_with(at: usize, len: usize, flags: i32) -> usize {
    // SAFETY: a fixed address is always one of the test's own mappings.
    let mapped =
        unsafe { libc::mmap(at as _, len, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_ANONYMOUS | flags, -1, 0) };
    assert_ne!(mapped, libc::MAP_FAILED);
    mapped as usize
}

fn map(len: usize) -> usize {
    map_with(0, len, libc::MAP_PRIVATE)
}

fn lease(domain: &Domain, range: Range<usize>, access: Access) -> Lease<Camera> {
    // SAFETY: the tests lease only what they have mapped.
    unsafe { domain.acquire(range, access) }.unwrap()
}

/// Fills a page with `mark`, and says whether its registration shows that.
fn is_fresh(domain: &Domain, page: usize, mark: u8) -> bool {
    // SAFETY: the page is the test's own.
    unsafe { (page as *mut u8).write_bytes(mark, PAGE) };
    lease(domain, page..page + PAGE, Access::SEND).0 == mark
}

const REPLACEMENTS: [&str; 6] = ["munmap", "MAP_FIXED", "mremap onto it", "mremap away", "MADV_DONTNEED", "MADV_FREE"];

/// Puts other pages at an address, in one of the [`REPLACEMENTS`].
fn replace(page: usize, way: &str) {
    let moving = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: the page is the test's own.
    let status = unsafe {
        match way {
            "munmap" => {
                libc::munmap(page as _, PAGE) as isize
                    | map_with(page, PAGE, libc::MAP_PRIVATE | libc::MAP_FIXED_NOREPLACE) as isize
            }
            "MAP_FIXED" => map_with(page, PAGE, libc::MAP_PRIVATE | libc::MAP_FIXED) as isize,
            "mremap onto it" => libc::mremap(map(PAGE) as _, PAGE, PAGE, moving, page) as isize,
            "mremap away" => libc::mremap(page as _, PAGE, PAGE, moving | libc::MREMAP_DONTUNMAP, map(PAGE)) as isize,
            "MADV_DONTNEED" => libc::madvise(page as _, PAGE, libc::MADV_DONTNEED) as isize,
            _ => libc::madvise(page as _, PAGE, libc::MADV_FREE) as isize,
        }
    };
    assert_ne!(status, -1, "{way}");
}

/// The ways of replacing pages after which a stale registration was served.
fn stale_after() -> Vec<&'static str> {
    let domain = open(u64::MAX);
    let is_stale = |way: &&str| {
        let page = map(3 * PAGE) + PAGE;
        assert!(is_fresh(&domain, page, 1) && !is_fresh(&domain, page, 2), "the second use was no hit");
        replace(page, way);
        !is_fresh(&domain, page, 3)
    };
    REPLACEMENTS.into_iter().filter(is_stale).collect()
}

#[test]
fn replaced_pages_are_never_served() {
    run_isolated(60, || {
        assert_eq!(stale_after(), [""; 0]);
        assert_eq!(cache::statistics().invalidations, 6);
    });
}

#[test]
fn without_invalidation_they_would_be() {
    run_isolated(60, || {
        cache::disable_invalidation();
        assert_eq!(stale_after().len(), REPLACEMENTS.len());
    });
}

#[test]
fn a_shrinking_heap_and_free_are_seen() {
    run_isolated(60, || {
        let domain = open(u64::MAX);
        for mark in 0..50 {
            // SAFETY: each block is the test's own until it is given back.
            unsafe {
                let top = libc::sbrk(2 * PAGE as isize) as usize;
                assert!(is_fresh(&domain, top.next_multiple_of(PAGE), mark), "on the heap");
                libc::sbrk(-2 * PAGE as isize);
                let block = libc::malloc(64 << 20);
                assert!(is_fresh(&domain, (block as usize).next_multiple_of(PAGE), mark), "from malloc");
                libc::free(block);
            }
        }
    });
}

#[test]
fn threads_that_reuse_each_others_addresses_see_no_stale_page() {
    run_isolated(120, || {
        let (domain, marks) = (open(u64::MAX), AtomicU64::new(0));
        let churn = || {
            for _ in 0..3000 {
                let page = map(PAGE);
                assert!(is_fresh(&domain, page, marks.fetch_add(1, SeqCst) as u8));
                // SAFETY: the page is this thread's own.
                unsafe { libc::munmap(page as _, PAGE) };
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(churn)));
    });
}

#[test]
fn more_changes_than_are_remembered_lose_none() {
    run_isolated(60, || {
        let (domain, page) = (open(u64::MAX), map(2 * PAGE));
        assert!(is_fresh(&domain, page, 1));
        (0..3000).map(|_| page + PAGE).chain([page]).for_each(|page| replace(page, "MADV_DONTNEED"));
        assert!(is_fresh(&domain, page, 2));
    });
}

#[test]
fn after_a_fork_neither_side_uses_the_old_registrations() {
    run_isolated(60, || {
        let (domain, page) = (open(u64::MAX), map(PAGE));
        assert!(is_fresh(&domain, page, 1));
        let mut status = -1;
        // SAFETY: the child only uses the cache, and ends without returning.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let own = open(u64::MAX);
                let works = is_fresh(&own, page, 2) && !is_fresh(&own, page, 3) && is_fresh(&domain, page, 4);
                replace(page, "munmap");
                libc::_exit((!(works && is_fresh(&own, page, 5))).into());
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert!(status == 0 && is_fresh(&domain, page, 6));
    });
}

#[test]
fn shared_memory_is_not_cached() {
    run_isolated(60, || {
        let (domain, page) = (open(u64::MAX), map_with(0, PAGE, libc::MAP_SHARED));
        assert!(is_fresh(&domain, page, 1) && is_fresh(&domain, page, 2));
        assert_eq!(cache::statistics().registrations, 0);
    });
}

#[test]
fn a_watched_mapping_can_still_be_remapped_whole() {
    run_isolated(60, || {
        let (domain, start) = (open(u64::MAX), map(3 * PAGE));
        assert!(is_fresh(&domain, start + PAGE, 1));
        // SAFETY: the mapping is the test's own.
        let moved = unsafe { libc::mremap(start as _, 3 * PAGE, 99 * PAGE, libc::MREMAP_MAYMOVE, null_mut::<u8>()) };
        assert_ne!(moved, libc::MAP_FAILED);
    });
}

#[test]
fn a_hit_may_be_wider_locally_but_never_for_peers() {
    run_isolated(60, || {
        let (domain, start) = (open(u64::MAX), map(4 * PAGE));
        let (whole, part) = (start..start + 4 * PAGE, start + PAGE..start + 2 * PAGE);
        lease(&domain, whole.clone(), Access::SEND | Access::REMOTE_READ);
        assert_eq!(lease(&domain, part.clone(), Access::SEND | Access::REMOTE_READ).pages(), part);
        assert_eq!(lease(&domain, part.clone(), Access::SEND).pages(), part);
        lease(&open(0), whole.clone(), Access::SEND | Access::RECV);
        assert_eq!(lease(&domain, part.start + 1..part.start + 2, Access::RECV).pages(), whole);
        let statistics = cache::statistics();
        assert_eq!((statistics.hits, statistics.misses, statistics.pinned_bytes), (1, 4, 10 * PAGE as u64));

        // SAFETY: the memory is mapped.
        drop(unsafe { domain.acquire_exclusive(whole, Access::REMOTE_WRITE) });
        assert_eq!(cache::statistics().registrations, 4);
        drop(domain);
        assert_eq!(cache::statistics().registrations, 0);
    });
}

#[test]
fn a_full_device_gets_idle_entries_back_or_is_named() {
    run_isolated(60, || {
        let (domain, start) = (open(4), map(20 * PAGE));
        let page = |index: usize| start + index * PAGE..start + (index + 1) * PAGE;
        (0..20).for_each(|index| drop(lease(&domain, page(index), Access::SEND)));
        assert_eq!(cache::statistics().evictions, 16);

        let _busy: Vec<_> = (0..4).map(|index| lease(&domain, page(index), Access::SEND)).collect();
        // SAFETY: the memory is mapped.
        let error = unsafe { domain.acquire(page(9), Access::SEND) }.unwrap_err().to_string();
        for part in [
            "the camera is out of frames [FI_ENOMR]",
            "at most 4 frames for each roll",
            "holds 4 registrations of 262144 bytes",
        ] {
            assert!(error.contains(part), "{error}");
        }
    });
}

/// How many registrations are left after ten pages have been used, the first of them all along.
fn kept_with(variable: &str, value: &str, expected: u64) {
    run_isolated_with(
        60,
        |command| _ = command.env(variable, value),
        || {
            let (domain, start) = (open(u64::MAX), map(10 * PAGE));
            (0..10)
                .flat_map(|index| [index, 0])
                .for_each(|index| drop(lease(&domain, start + index * PAGE..start + (index + 1) * PAGE, Access::SEND)));
            let statistics = cache::statistics();
            assert_eq!((statistics.registrations, statistics.hits), (expected, if expected > 0 { 10 } else { 0 }));
        },
    );
}

#[test]
fn the_count_is_limited() {
    kept_with("FI_MR_CACHE_MAX_COUNT", " 4 ", 4);
}

#[test]
fn the_bytes_are_limited() {
    kept_with("FI_MR_CACHE_MAX_SIZE", "192K", 3);
}

#[test]
fn minus_one_is_no_limit() {
    kept_with("FI_MR_CACHE_MAX_SIZE", "-1", 10);
}

#[test]
fn the_monitor_can_be_disabled() {
    kept_with("FI_MR_CACHE_MONITOR", "Disabled", 0);
}

#[test]
fn a_bad_setting_is_refused_by_name() {
    run_isolated_with(
        60,
        |command| _ = command.env("FI_MR_CACHE_MAX_SIZE", "lots"),
        || {
            let refused = ProtectionDomain::shared("camera", || Ok(Camera { limit: 1, live: Arc::default() }));
            assert!(refused.err().unwrap().to_string().contains("FI_MR_CACHE_MAX_SIZE \"lots\""));
        },
    );
}
