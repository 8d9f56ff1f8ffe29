//! Huge pages, static data and mapped files.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use super::*;

const HUGE: usize = 2 << 20;

/// Whether a hundred uses of `page` take one registration.
fn is_cached(domain: &Domain, page: usize) -> bool {
    let before = cache::statistics().misses;
    (0..100).for_each(|mark| _ = is_fresh(domain, page, mark));
    cache::statistics().misses == before + 1
}

/// Lets the host make huge pages beyond its pool, for one test at a time. They go when they are unmapped.
struct Surplus {
    before: String,
    _turn: File,
}

impl Surplus {
    const LIMIT: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_overcommit_hugepages";

    fn allow() -> Option<Self> {
        let turn = File::open(Self::LIMIT).ok()?;
        turn.lock().unwrap();
        let before = std::fs::read_to_string(Self::LIMIT).unwrap();
        std::fs::write(Self::LIMIT, (before.trim().parse::<u64>().unwrap() + 16).to_string()).ok()?;
        Some(Self { before, _turn: turn })
    }
}

impl Drop for Surplus {
    fn drop(&mut self) {
        std::fs::write(Self::LIMIT, &self.before).unwrap();
    }
}

/// The outer process puts the limit back, however the inner one ends.
fn run_with_huge_pages(body: impl FnOnce()) {
    let mut _surplus = None;
    run_isolated_with(60, |_| _surplus = Surplus::allow(), body);
}

fn map_huge(at: usize, flags: i32) -> Option<usize> {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_HUGETLB | libc::MAP_HUGE_2MB;
    // SAFETY: a fixed address is always one of the test's own mappings.
    let mapped = unsafe { libc::mmap(at as _, HUGE, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
    (mapped != libc::MAP_FAILED).then_some(mapped as usize)
}

fn huge_pages_are_cached_and_never_stale() {
    let Some(start) = map_huge(0, 0) else { return skip("huge pages need root, or a pool") };
    let domain = open(u64::MAX);
    // A part of a huge page, and then all of it.
    assert!(is_cached(&domain, start + PAGE));
    let whole = || lease(&domain, start..start + HUGE, Access::SEND).0;
    let last = start + HUGE - PAGE;
    for way in ["MADV_DONTNEED", "MAP_FIXED", "munmap", "shmat"] {
        // SAFETY: the huge page is the test's own.
        unsafe {
            (last as *mut u8).write_bytes(1, PAGE);
            assert_eq!(whole(), 1);
            (last as *mut u8).write_bytes(2, PAGE);
            assert_eq!(whole(), 1, "the second use was no hit");
            match way {
                "MADV_DONTNEED" => assert_eq!(libc::madvise(start as _, HUGE, libc::MADV_DONTNEED), 0),
                "MAP_FIXED" => _ = map_huge(start, libc::MAP_FIXED).unwrap(),
                "munmap" => {
                    assert_eq!(libc::munmap(start as _, HUGE), 0);
                    map_huge(start, libc::MAP_FIXED_NOREPLACE).unwrap();
                }
                _ => silent::attach(start, HUGE),
            }
        }
        assert!(is_fresh(&domain, last, 3), "{way}");
        cache::flush();
    }
}

#[test]
fn huge_pages_are_cached() {
    run_with_huge_pages(huge_pages_are_cached_and_never_stale);
}

#[test]
fn without_write_protection_huge_pages_still_are() {
    run_with_huge_pages(|| {
        cache::disable_write_protection();
        huge_pages_are_cached_and_never_stale();
    });
}

#[test]
fn transparent_huge_pages_are_cached_and_stay_huge() {
    run_isolated(60, || {
        let (domain, start) = (open(u64::MAX), map(3 * HUGE).next_multiple_of(HUGE));
        let huge_kib = || {
            let rollup = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
            let line = rollup.lines().find(|line| line.starts_with("AnonHugePages:")).unwrap();
            line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
        };
        let before = huge_kib();
        // SAFETY: the mapping is the test's own.
        unsafe {
            libc::madvise(start as _, 2 * HUGE, libc::MADV_HUGEPAGE);
            (start as *mut u8).write_volatile(1);
        }
        if huge_kib() == before {
            return skip("this host gives no transparent huge pages");
        }
        // The second is first touched in a mapping that is watched.
        assert!(is_cached(&domain, start) && is_cached(&domain, start + HUGE));
        assert!(huge_kib() >= before + 2 * HUGE / 1024);
        replace(start, "MADV_DONTNEED");
        assert!(is_fresh(&domain, start, 200));
    });
}

fn watches_files() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version: Vec<u32> = release.split(['.', '-']).take(2).map(|part| part.parse().unwrap()).collect();
    let watches = version[..] >= [6, 7][..];
    if !watches {
        skip("userfaultfd watches files since Linux 6.7");
    }
    watches
}

#[test]
fn static_data_is_cached_and_never_stale() {
    static mut DATA: [u8; 8 * PAGE] = [1; 8 * PAGE];
    run_isolated(60, || {
        if !watches_files() {
            return;
        }
        let (domain, start) = (open(u64::MAX), (&raw mut DATA as usize).next_multiple_of(PAGE));
        let ways = ["MADV_DONTNEED", "MAP_FIXED", "munmap", "mremap onto it", "shmat"];
        for (way, page) in ways.into_iter().zip((start..).step_by(PAGE)) {
            assert!(is_cached(&domain, page), "{way}");
            if way == "shmat" {
                silent::attach(page, PAGE)
            } else {
                replace(page, way)
            }
            assert!(is_fresh(&domain, page, 200), "{way}");
        }
    });
}

#[test]
fn so_is_a_buffer_at_the_start_of_bss() {
    static mut ZEROS: [u8; 2 * PAGE] = [0; 2 * PAGE];
    unsafe extern "C" {
        static __bss_start: u8;
    }
    run_isolated(60, || {
        if !watches_files() {
            return;
        }
        // It starts in the last page of the file's mapping, and goes on in an anonymous one.
        let (domain, end) = (open(u64::MAX), std::hint::black_box(&raw mut ZEROS) as usize + 2 * PAGE);
        let buffer = &raw const __bss_start as usize - 1..end;
        (0..100).for_each(|_| drop(lease(&domain, buffer.clone(), Access::SEND)));
        assert_eq!(cache::statistics().misses, 1);
    });
}

/// A private mapping of a new file, whose bytes are all 9.
pub fn map_file(path: &std::path::Path) -> (File, usize) {
    let file = File::options().read(true).write(true).create(true).truncate(true).open(path).unwrap();
    file.write_all_at(&[9; PAGE], 0).unwrap();
    let rights = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping replaces nothing.
    let page = unsafe { libc::mmap(null_mut(), PAGE, rights, libc::MAP_PRIVATE, file.as_raw_fd(), 0) };
    assert_ne!(page, libc::MAP_FAILED);
    (file, page as usize)
}

/// Waits until a file is old enough to be cached.
pub fn let_age(file: &File) {
    let has_fine_times = std::os::unix::fs::MetadataExt::ctime_nsec(&file.metadata().unwrap()) != 0;
    std::thread::sleep(Duration::from_millis(if has_fine_times { 50 } else { 2100 }));
}

#[test]
fn truncating_a_mapped_file_is_seen() {
    run_isolated(60, || {
        if !watches_files() {
            return;
        }
        let domain = open(u64::MAX);
        for directory in [env!("CARGO_TARGET_TMPDIR"), "/dev/shm"] {
            let path = std::path::Path::new(directory).join("cache truncation");
            let (file, page) = map_file(&path);
            let_age(&file);
            assert!(is_cached(&domain, page), "{directory}");
            // The later ones may come within one tick of the file's clock.
            for mark in 200..210 {
                file.set_len(0).and_then(|()| file.set_len(PAGE as u64)).unwrap();
                assert!(is_fresh(&domain, page, mark), "{directory}");
            }
            std::fs::remove_file(path).unwrap();
        }
    });
}
