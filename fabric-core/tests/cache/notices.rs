//! What the cache says when it cannot save a registration.

use std::os::fd::AsRawFd;

use super::*;

/// What `body` writes to standard error.
pub fn said_during(body: impl FnOnce()) -> String {
    let (said, stderr) = std::io::pipe().unwrap();
    // SAFETY: only this test's own process is changed.
    let before = unsafe { (libc::dup(2), libc::dup2(stderr.as_raw_fd(), 2)).0 };
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
    // SAFETY: it puts standard error back.
    drop((unsafe { libc::dup2(before, 2) }, stderr));
    let said = std::io::read_to_string(said).unwrap();
    assert!(outcome.is_ok(), "{said}");
    said
}

/// Wants nothing said of `uses` of different buffers, or of `page` once; and one notice after `uses` of it.
fn is_said_once(page: usize, uses: u8, notice: &str) {
    let domain = open(u64::MAX);
    let others = || (0..uses).map(|_| map_with(0, PAGE, libc::MAP_SHARED));
    assert_eq!(said_during(|| assert!(others().chain([page]).all(|page| is_fresh(&domain, page, 0)))), "");
    let reuse = || assert!((1..uses).all(|mark| is_fresh(&domain, page, mark)));
    let said = said_during(reuse);
    assert!(said.matches("rfabric:").count() == 1 && said.contains(notice), "{said}");
    assert_eq!(said_during(reuse), "");
}

#[test]
fn without_userfaultfd_nothing_is_cached_and_that_is_said_once() {
    run_isolated(60, || {
        let statement = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
        let filter = [
            statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
            statement(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_userfaultfd as u32),
            statement(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
            statement(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        ];
        // SAFETY: the filter outlives the call, and only this test's own process is changed.
        unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            let program = libc::sock_fprog { len: 4, filter: filter.as_ptr().cast_mut() };
            assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, 2, &program), 0);
        }
        is_said_once(map(PAGE), 3, "registrations are not cached");
    });
}

#[test]
fn so_is_a_lack_of_write_protection() {
    run_isolated(60, || {
        cache::disable_write_protection();
        is_said_once(map(PAGE), 3, "no write protection");
    });
}

#[test]
fn so_is_shared_memory_that_is_used_again_and_again() {
    run_isolated(60, || is_said_once(map_with(0, PAGE, libc::MAP_SHARED), 100, "shared memory are not cached"));
}

#[test]
fn so_is_a_file_that_cannot_be_checked() {
    run_isolated(60, || {
        let (_file, page) = kinds::map_file("/dev/shm/gone".as_ref());
        std::fs::remove_file("/dev/shm/gone").unwrap();
        is_said_once(page, 100, "a mapped file are not cached");
    });
}

/// Uses a buffer in a mapping that has held a guard, with a page fault before each use.
pub fn fault_between_uses_beside_a_guard() {
    let (domain, page, other) = (open(u64::MAX), map(2 * PAGE), map_with(0, PAGE, libc::MAP_SHARED));
    // SAFETY: the second page is the test's own, and is not used. A kernel without guards refuses.
    unsafe { libc::madvise((page + PAGE) as _, PAGE, silent::MADV_GUARD_INSTALL) };
    for _ in 0..20_100 {
        replace(other, "MADV_DONTNEED");
        // SAFETY: the page is the test's own.
        unsafe { (other as *mut u8).write_volatile(1) };
        is_fresh(&domain, page, 1);
    }
}

#[test]
fn so_are_registrations_that_guard_regions_keep_costing() {
    run_isolated(60, || {
        if silent::has_guards() {
            let said = said_during(fault_between_uses_beside_a_guard);
            // A kernel that reports guards costs none.
            let expected = usize::from(cache::statistics().misses > 1);
            assert_eq!(said.matches("FI_MR_CACHE_MONITOR=unguarded").count(), expected, "{said}");
        }
    });
}

#[test]
fn nothing_is_said_of_new_buffers_at_an_old_address() {
    run_isolated(60, || {
        let (domain, page) = (open(u64::MAX), map(PAGE));
        let churn = || {
            for mark in 0..200 {
                replace(page, "munmap");
                assert!(is_fresh(&domain, page, mark));
            }
        };
        assert_eq!(said_during(churn), "");
    });
}

#[test]
fn or_of_a_cache_that_the_user_has_turned_off() {
    run_isolated_with(
        60,
        |command| _ = command.env("FI_MR_CACHE_MONITOR", "disabled"),
        || {
            let (domain, page) = (open(u64::MAX), map(PAGE));
            assert_eq!(said_during(|| assert!((0..200).all(|mark| is_fresh(&domain, page, mark)))), "");
        },
    );
}
