//! Ways to replace pages that cause no userfaultfd event.

use super::*;

pub const MADV_GUARD_INSTALL: i32 = 102;
const MADV_GUARD_REMOVE: i32 = 103;

/// Puts a new System V segment in place of the test's own memory.
pub fn attach(at: usize, len: usize) {
    // SAFETY: the memory is the test's own.
    unsafe {
        let segment = libc::shmget(libc::IPC_PRIVATE, len, 0o600);
        let attached = libc::shmat(segment, at as _, libc::SHM_REMAP);
        libc::shmctl(segment, libc::IPC_RMID, null_mut());
        assert_eq!(attached as usize, at);
    }
}

/// Leaves a hole in place of `page`, with no event.
fn attach_and_detach(page: usize) {
    attach(page, PAGE);
    // SAFETY: the segment is the test's own.
    assert_eq!(unsafe { libc::shmdt(page as _) }, 0);
}

/// A page in the middle of a mapping, whose registration has been hit.
fn cached_page(domain: &Domain) -> usize {
    let page = map(3 * PAGE) + PAGE;
    assert!(is_fresh(domain, page, 1) && !is_fresh(domain, page, 2), "the second use was no hit");
    page
}

#[test]
fn a_segment_that_is_attached_over_a_buffer_or_a_part_of_one_is_seen() {
    run_isolated(60, || {
        let (domain, small) = (open(u64::MAX), rustix::param::page_size());
        for (offset, len) in [(0, PAGE), (0, small), (PAGE / 2 / small * small, small), (PAGE - small, small)] {
            let page = cached_page(&domain);
            attach(page + offset, len);
            assert!(is_fresh(&domain, page, 3), "{len} bytes at {offset}");
        }
    });
}

#[test]
fn so_is_ordinary_memory_that_follows_the_segment() {
    run_isolated(60, || {
        let domain = open(u64::MAX);
        for way in ["mapped", "mapped and watched", "moved there while watched"] {
            let (page, other) = (cached_page(&domain), cached_page(&domain));
            attach_and_detach(page);
            if way == "moved there while watched" {
                // SAFETY: both pages are the test's own.
                let moved =
                    unsafe { libc::mremap(other as _, PAGE, PAGE, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, page) };
                assert_eq!(moved as usize, page);
            } else {
                map_with(page, PAGE, libc::MAP_PRIVATE | libc::MAP_FIXED_NOREPLACE);
            }
            if way == "mapped and watched" {
                lease(&domain, page..page + 1, Access::RECV);
            }
            assert!(is_fresh(&domain, page, 3), "{way}");
        }
    });
}

#[test]
fn a_buffer_in_two_mappings_is_cached_and_checked_in_both() {
    run_isolated(60, || {
        let (domain, start) = (open(u64::MAX), map(2 * PAGE));
        // SAFETY: the mapping is the test's own.
        assert_eq!(unsafe { libc::madvise(start as _, PAGE, libc::MADV_DONTDUMP) }, 0);
        assert!(is_fresh(&domain, start + PAGE, 1));
        cache::flush();
        let both = || lease(&domain, start..start + 2 * PAGE, Access::SEND).0;
        assert_eq!((both(), both(), cache::statistics().hits), (1, 1, 1));
        attach(start + PAGE, PAGE);
        assert_eq!(both(), 0);
    });
}

pub fn has_guards() -> bool {
    // SAFETY: advice for no bytes changes nothing.
    let has_them = unsafe { libc::madvise(null_mut(), 0, MADV_GUARD_INSTALL) } == 0;
    if !has_them {
        skip("guard regions came with Linux 6.13");
    }
    has_them
}

/// Discards the last of the system's pages in `page`, with a guard that is then removed.
fn guard(page: usize) {
    let small = rustix::param::page_size();
    for advice in [MADV_GUARD_INSTALL, MADV_GUARD_REMOVE] {
        // SAFETY: the page is the test's own.
        assert_eq!(unsafe { libc::madvise((page + PAGE - small) as _, small, advice) }, 0);
    }
}

/// Guards `page`, whose new contents are `blank`, and uses it again: written, and then untouched.
fn is_fresh_after_guards(domain: &Domain, page: usize, blank: u8) -> bool {
    // Enough rounds that no step takes a fault of its own.
    (10..20).all(|mark| {
        (0..3).for_each(|_| _ = is_fresh(domain, page, 1));
        guard(page);
        let is_written_fresh = is_fresh(domain, page, mark);
        guard(page);
        is_written_fresh && lease(domain, page..page + PAGE, Access::SEND).0 == blank
    })
}

#[test]
fn a_guard_region_is_seen_even_after_it_is_removed() {
    run_isolated(60, || {
        if has_guards() {
            let domain = open(u64::MAX);
            assert!(is_fresh_after_guards(&domain, cached_page(&domain), 0));
        }
    });
}

#[test]
fn also_in_a_mapped_file() {
    run_isolated(60, || {
        let (file, page) = kinds::map_file("/dev/shm/guarded".as_ref());
        // SAFETY: the page is the test's own.
        if unsafe { libc::madvise(page as _, PAGE, MADV_GUARD_REMOVE) } != 0 {
            return skip("guard regions in files came with Linux 6.15");
        }
        kinds::let_age(&file);
        let domain = open(u64::MAX);
        assert!(is_fresh(&domain, page, 1) && !is_fresh(&domain, page, 2), "the second use was no hit");
        assert!(is_fresh_after_guards(&domain, page, 9));
    });
}

#[test]
fn also_in_a_large_process_whose_buffers_are_soon_cached_again() {
    run_isolated(60, || {
        if !has_guards() {
            return;
        }
        let (domain, _ballast) = (open(u64::MAX), std::hint::black_box(vec![1u8; 100 << 20]));
        let pages = [(); 40].map(|()| map(PAGE));
        let misses_of_a_round = || {
            let before = cache::statistics().misses;
            pages.iter().for_each(|&page| _ = is_fresh(&domain, page, 1));
            cache::statistics().misses - before
        };
        assert!((0..20).any(|_| misses_of_a_round() == 0));
        guard(pages[0]);
        assert!(is_fresh(&domain, pages[0], 2));
        assert!((0..20).any(|_| misses_of_a_round() == 0));
    });
}

#[test]
fn a_program_that_rules_guards_out_is_not_checked_for_them() {
    run_isolated_with(
        60,
        |command| _ = command.env("FI_MR_CACHE_MONITOR", "unguarded"),
        || {
            assert_eq!(stale_after(), [""; 0]);
            let said = notices::said_during(notices::fault_between_uses_beside_a_guard);
            assert_eq!((&*said, cache::statistics().invalidations), ("", REPLACEMENTS.len() as u64));
        },
    );
}
