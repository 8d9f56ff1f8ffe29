//! The registration cache on this device, where a stale entry carries the old bytes as on hardware.

use super::*;
use crate::support::pages::map;
use test_support::heap::mapped_block;

const LEN: usize = 64 << 10;

/// A way to get memory, and to get other pages at the same address.
struct Way {
    name: &'static str,
    get: fn() -> *mut u8,
    replace: unsafe fn(*mut u8),
}

fn mapped() -> *mut u8 {
    map(std::ptr::null_mut(), LEN, 0)
}

/// A mapping that joins no other: one that has held a guard is not trusted again.
fn apart() -> *mut u8 {
    let base = map(std::ptr::null_mut(), 3 * LEN, 0);
    for edge in [0, 2 * LEN] {
        // SAFETY: the mapping is the test's.
        assert_eq!(unsafe { libc::mprotect(base.wrapping_add(edge).cast(), LEN, libc::PROT_NONE) }, 0);
    }
    base.wrapping_add(LEN)
}

/// Each process of these tests does nothing else, so no other thread takes a freed address.
const WAYS: [Way; 8] = [
    Way { name: "munmap", get: mapped, replace: unmap_and_map },
    Way { name: "MAP_FIXED", get: mapped, replace: |base| _ = map(base, LEN, libc::MAP_FIXED) },
    Way { name: "mremap from", get: mapped, replace: |base| remap(base, mapped(), true) },
    Way { name: "mremap onto", get: mapped, replace: |base| remap(mapped(), base, false) },
    Way { name: "madvise", get: mapped, replace: discard },
    Way { name: "free and malloc", get: || mapped_block(LEN), replace: free_and_allocate },
    Way { name: "shmat", get: mapped, replace: attach },
    Way { name: "guard", get: apart, replace: guard },
];

const MADV_GUARD_INSTALL: i32 = 102;
const MADV_GUARD_REMOVE: i32 = 103;

fn has_guards() -> bool {
    // SAFETY: advice for no bytes changes nothing.
    unsafe { libc::madvise(std::ptr::null_mut(), 0, MADV_GUARD_INSTALL) == 0 }
}

/// Those that this kernel has.
fn ways() -> impl Iterator<Item = &'static Way> {
    WAYS.iter().filter(|way| way.name != "guard" || has_guards())
}

unsafe fn attach(base: *mut u8) {
    // SAFETY: the mapping is the test's, and so is the new segment.
    unsafe {
        let segment = libc::shmget(libc::IPC_PRIVATE, LEN, 0o600);
        let attached = libc::shmat(segment, base.cast(), libc::SHM_REMAP);
        libc::shmctl(segment, libc::IPC_RMID, std::ptr::null_mut());
        assert_eq!(attached, base.cast());
    }
}

unsafe fn guard(base: *mut u8) {
    for advice in [MADV_GUARD_INSTALL, MADV_GUARD_REMOVE] {
        // SAFETY: the mapping is the test's.
        assert_eq!(unsafe { libc::madvise(base.cast(), LEN, advice) }, 0);
    }
}

unsafe fn unmap_and_map(base: *mut u8) {
    // SAFETY: the mapping is the test's.
    assert_eq!(unsafe { libc::munmap(base.cast(), LEN) }, 0);
    map(base, LEN, libc::MAP_FIXED_NOREPLACE);
}

fn remap(from: *mut u8, to: *mut u8, refill: bool) {
    // SAFETY: both mappings are the test's.
    let moved = unsafe { libc::mremap(from.cast(), LEN, LEN, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, to) };
    assert_eq!(moved, to.cast());
    if refill {
        map(from, LEN, libc::MAP_FIXED_NOREPLACE);
    }
}

unsafe fn discard(base: *mut u8) {
    // SAFETY: the mapping is the test's.
    assert_eq!(unsafe { libc::madvise(base.cast(), LEN, libc::MADV_DONTNEED) }, 0);
}

unsafe fn free_and_allocate(base: *mut u8) {
    // SAFETY: it came from `mapped_block`.
    unsafe { libc::free(base.cast()) };
    // Gaps that the kernel prefers are filled until it comes back to this one.
    assert!((0..100).any(|_| mapped_block(LEN).addr() == base.addr()), "malloc never reuses the address");
}

/// The ways after which a message was sent from, or received into, pages that had been replaced.
fn stale_transfers() -> Vec<String> {
    let (mut sender, mut receiver) = pair(config());
    let other = Pages::filled(LEN, 0);
    let mut stale = Vec::new();
    for (way, side) in ways().flat_map(|way| [(way, "source"), (way, "destination")]) {
        let memory = std::mem::ManuallyDrop::new(Pages { base: (way.get)(), len: LEN });
        let (from, to) = if side == "source" { (&*memory, &other) } else { (&other, &*memory) };
        let mut arrives = |byte| {
            from.fill(byte);
            receiver.receive(to.all());
            sender.send(from.all());
            receiver.finish(&mut sender).and(sender.finish(&mut receiver)).unwrap();
            to.bytes() == vec![byte; LEN]
        };
        assert!(arrives(1));
        let hits = cache::statistics().hits;
        assert!(arrives(2) && cache::statistics().hits == hits + 2, "{}: the {side} was not cached", way.name);
        // SAFETY: the memory came from this way, and no transfer is under way.
        unsafe { (way.replace)(memory.base) };
        if !arrives(3) {
            stale.push(format!("{} of the {side}", way.name));
        }
    }
    stale
}

fn stale_in_a_process_of_its_own(prepare: fn()) -> Option<String> {
    const UNPINNED: &str = "this host does not let io_uring pin the pages";
    if role().is_some() {
        prepare();
        let stale = stale_transfers().join(", ");
        say(if prov_gni_sim::ugni::unpinned_registrations() == 0 { &stale } else { UNPINNED });
        return None;
    }
    let answer = Helper::start("alone", &[]).hear();
    if answer == UNPINNED {
        test_support::skip(UNPINNED);
        return None;
    }
    Some(answer)
}

#[test]
fn replaced_pages_are_never_used() {
    stale_in_a_process_of_its_own(|| ()).inspect(|stale| assert_eq!(stale, ""));
    if role().is_none() && !has_guards() {
        test_support::skip("guard regions came with Linux 6.13");
    }
}

#[test]
fn without_invalidation_every_way_would_use_them() {
    let all = Vec::from_iter(ways().map(|Way { name, .. }| format!("{name} of the source, {name} of the destination")))
        .join(", ");
    stale_in_a_process_of_its_own(cache::disable_invalidation).inspect(|stale| assert_eq!(*stale, all));
}
