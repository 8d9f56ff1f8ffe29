//! The registration cache on pages that are really pinned, and the limit on those.

use std::slice::from_raw_parts_mut;
use test_support::heap::mapped_block;

use super::*;

const LEN: usize = 64 << 10;

fn map(at: *mut u8, flags: i32) -> *mut u8 {
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the tests name only addresses of their own.
    let base = unsafe { libc::mmap(at.cast(), LEN, access, flags, -1, 0) };
    assert_ne!(base, libc::MAP_FAILED);
    base.cast()
}

const WAYS: [&str; 6] = ["munmap", "MAP_FIXED", "mremap from", "mremap onto", "madvise", "free"];

/// Gets other pages at the same address.
unsafe fn replace(base: *mut u8, way: &str) {
    let (fresh, moving) = (|| map(std::ptr::null_mut(), 0), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
    // SAFETY: the memory is the caller's, and came the way that it goes.
    unsafe {
        match way {
            "munmap" => assert_eq!(libc::munmap(base.cast(), LEN), 0),
            "MAP_FIXED" => _ = map(base, libc::MAP_FIXED),
            "mremap from" => assert_ne!(libc::mremap(base.cast(), LEN, LEN, moving, fresh()), libc::MAP_FAILED),
            "mremap onto" => assert_eq!(libc::mremap(fresh().cast(), LEN, LEN, moving, base), base.cast()),
            "madvise" => assert_eq!(libc::madvise(base.cast(), LEN, libc::MADV_DONTNEED), 0),
            _ => {
                libc::free(base.cast());
                assert!((0..1000).any(|_| mapped_block(LEN).addr() == base.addr()), "malloc never reuses the address");
            }
        }
    }
    if matches!(way, "munmap" | "mremap from") {
        map(base, libc::MAP_FIXED_NOREPLACE);
    }
}

/// The ways after which a message was sent from, or received into, pages that had been replaced.
fn stale_transfers() -> Vec<String> {
    let [near, far] = places(&Config::default());
    let ((mut sender, mut receiver), other, mut stale) =
        (linked(&near, &far), map(std::ptr::null_mut(), 0), Vec::new());
    for (way, side) in WAYS.into_iter().flat_map(|way| [(way, "source"), (way, "destination")]) {
        let memory = if way == "free" { mapped_block(LEN) } else { map(std::ptr::null_mut(), 0) };
        let mut arrives = |byte| {
            let ends = if side == "source" { [memory, other] } else { [other, memory] };
            // SAFETY: both are mapped, and this test's.
            let [from, to] = ends.map(|base| unsafe { from_raw_parts_mut(base, LEN) });
            from.fill(byte);
            carry(&mut sender, &mut receiver, from, to);
            from == to
        };
        assert!(arrives(1));
        let hits = cache::statistics().hits;
        assert!(arrives(2) && cache::statistics().hits == hits + 2, "{way}: the {side} was not cached");
        // SAFETY: no transfer is under way.
        unsafe { replace(memory, way) };
        stale.extend((!arrives(3)).then(|| format!("{way} of the {side}")));
    }
    stale
}

#[test]
fn replaced_pages_are_never_used() {
    run_test(|| assert_eq!(stale_transfers(), [""; 0]));
}

#[test]
fn without_invalidation_every_way_would_use_them() {
    run_test(|| {
        cache::disable_invalidation();
        assert_eq!(stale_transfers().len(), 2 * WAYS.len());
    });
}

#[test]
fn nor_by_a_user_with_a_small_limit_who_has_to_evict() {
    run_test(|| {
        become_a_user(2 << 20);
        assert_eq!(stale_transfers(), [""; 0]);
        assert!(cache::statistics().evictions > 0, "{:?}", cache::statistics());
    });
}

#[test]
fn what_cannot_be_pinned_is_copied() {
    run_test(|| {
        become_a_user(512 << 10);
        // Both ends share this process's limit, which is the lowest that one is offered under.
        let [near, far] = places(&Config { rx_size: 4, ..Config::default() });
        let (mut one, mut other) = linked(&near, &far);
        let (message, mut memory) = (pattern(600 << 10), vec![0; 600 << 10]);
        let stderr = stderr::Stderr::capture();
        assert_carries(&mut one, &mut other, &message);
        assert_says(stderr.text(), &["copies what it cannot pin", "memlock limit", "at most 524288 bytes"]);
        let _region = other.register(&mut memory, 1).unwrap();
        one.resolve(&mut other, 1);
        one.write(&message, 1);
        one.finish(&mut other).unwrap();
        assert_carries(&mut one, &mut other, b"after the write");
        assert!(memory == message);
    });
}

#[test]
fn a_limit_that_is_too_low_is_named() {
    run_test(|| {
        become_a_user(64 << 10);
        assert_says(Verbs::default().ports().unwrap_err(), &["the memlock limit 65536 is too low", "ulimit -l"]);
    });
}
