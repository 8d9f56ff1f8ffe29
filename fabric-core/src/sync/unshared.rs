//! Descriptors that a forked child does not keep alive.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicPtr};

const VACANT: i32 = -1;

/// A list that is never shortened, so that a child can walk it whatever its parent was doing.
struct Slot {
    descriptor: AtomicI32,
    next: AtomicPtr<Slot>,
}

static FIRST: AtomicPtr<Slot> = AtomicPtr::new(std::ptr::null_mut());

/// In a forked child its number stands for something useless. So a socket's name is free again when
/// this process closes it.
pub struct Unshared(OwnedFd, &'static Slot);

fn slots() -> impl Iterator<Item = &'static Slot> {
    // SAFETY: each link is null or a slot that is never freed.
    let follow = |link: &AtomicPtr<Slot>| unsafe { link.load(SeqCst).as_ref() };
    std::iter::successors(follow(&FIRST), move |slot| follow(&slot.next))
}

impl Unshared {
    /// Keeps `descriptor` from the children that are forked from now on.
    pub fn new(descriptor: OwnedFd) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler only reads atomics and makes system calls.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(replace_all)) });
        let number = descriptor.as_raw_fd();
        let reused = slots().find(|slot| slot.descriptor.compare_exchange(VACANT, number, SeqCst, SeqCst).is_ok());
        Self(descriptor, reused.unwrap_or_else(|| add_slot(number)))
    }
}

fn add_slot(number: i32) -> &'static Slot {
    let slot: &'static Slot = Box::leak(Box::new(Slot { descriptor: number.into(), next: AtomicPtr::default() }));
    _ = FIRST.fetch_update(SeqCst, SeqCst, |first| {
        slot.next.store(first, SeqCst);
        Some(std::ptr::from_ref(slot).cast_mut())
    });
    slot
}

extern "C" fn replace_all() {
    for number in slots().map(|slot| slot.descriptor.load(SeqCst)).filter(|&number| number != VACANT) {
        // SAFETY: the number is an `Unshared`'s, which goes on owning what takes its place.
        unsafe {
            let useless = libc::eventfd(0, libc::EFD_CLOEXEC);
            if useless >= 0 && useless != number {
                libc::dup3(useless, number, libc::O_CLOEXEC);
                libc::close(useless);
            }
        }
    }
}

impl Drop for Unshared {
    fn drop(&mut self) {
        self.1.descriptor.store(VACANT, SeqCst);
    }
}

impl AsFd for Unshared {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
