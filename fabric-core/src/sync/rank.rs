//! The order in which locks are taken, which debug builds check.
//!
//! A thread may wait only for a lock that comes later in the list than all that it holds, so never for two of one
//! rank. Trying a lock cannot deadlock, and is always allowed. A lock under which no other is taken needs no rank.

use std::cell::Cell;
use std::marker::PhantomData;

use rustix_futex_sync::lock_api::{self, GuardNoSend, RawMutex, RawRwLock};

/// A place in the order.
pub trait Rank {
    /// Its index in the list.
    const LEVEL: usize;
}

macro_rules! ranks {
    ($($rank:ident: $name:literal,)*) => {
        enum Level { $($rank),* }
        const NAMES: &[&str] = &[$($name),*];
        $(
            #[doc = $name]
            pub enum $rank {}
            impl Rank for $rank {
                const LEVEL: usize = Level::$rank as usize;
            }
        )*
    };
}

ranks! {
    Dialling: "a domain's dialling endpoints",
    OpenContexts: "a scalable endpoint's open contexts",
    Attached: "an endpoint's bindings",
    Name: "an endpoint's name",
    Siblings: "a local endpoint's siblings",
    LocalInfo: "a local endpoint's info",
    Roster: "a domain's roster",
    SharedMembers: "a shared context's members",
    Triggers: "a counter's triggers",
    Sources: "a queue's or counter's sources",
    Worker: "a worker",
    Pool: "a pool of receives",
    EventQueue: "an event queue",
    Journal: "an address table's journal",
    AddressTable: "an address table",
    RegionTable: "a region table",
    DeviceRegion: "a region's device handle",
    Bell: "a sleeper's bell",
}

thread_local! {
    /// How many locks of each rank this thread holds. With no destructor, it never allocates and lasts through exit.
    static HELD: [Cell<u32>; NAMES.len()] = const { [const { Cell::new(0) }; NAMES.len()] };
}

/// Panics if this thread may not wait for a lock of `level`.
#[inline(always)]
pub(super) fn check(level: usize) {
    if cfg!(debug_assertions)
        && let Some(later) = HELD.with(|held| (level..NAMES.len()).rfind(|&later| held[later].get() > 0))
    {
        panic!("lock order: cannot lock {} while holding {}", NAMES[level], NAMES[later]);
    }
}

/// Notes that this thread has taken (1) or released (-1) a lock of `level`.
#[inline(always)]
pub(super) fn count(level: usize, change: i32) {
    if cfg!(debug_assertions) {
        HELD.with(|held| held[level].set(held[level].get().wrapping_add_signed(change)));
    }
}

/// Runs `work` as if this thread held no lock, for a simulation in which it stands for other processes too.
pub fn as_another_thread(work: impl FnOnce()) {
    struct Restore([u32; NAMES.len()]);
    impl Drop for Restore {
        fn drop(&mut self) {
            HELD.with(|held| held.iter().zip(self.0).for_each(|(held, before)| held.set(before)));
        }
    }
    let _restore = Restore(HELD.with(|held| held.each_ref().map(Cell::take)));
    work();
}

/// A mutex of rank `R`.
pub type Mutex<R, T> = lock_api::Mutex<Ranked<R, rustix_futex_sync::RawMutex>, T>;
/// A readers-writer lock of rank `R`. Readers are checked too, because they wait behind a waiting writer.
pub type RwLock<R, T> = lock_api::RwLock<Ranked<R, rustix_futex_sync::RawRwLock>, T>;

/// The raw lock `L`, with the checks of rank `R`.
pub struct Ranked<R, L>(L, PhantomData<fn() -> R>);

macro_rules! forward {
    ($lock:ident, $try_lock:ident, $unlock:ident) => {
        #[inline]
        fn $lock(&self) {
            check(R::LEVEL);
            self.0.$lock();
            count(R::LEVEL, 1);
        }

        #[inline]
        fn $try_lock(&self) -> bool {
            let is_taken = self.0.$try_lock();
            count(R::LEVEL, is_taken.into());
            is_taken
        }

        #[inline]
        unsafe fn $unlock(&self) {
            count(R::LEVEL, -1);
            // SAFETY: the caller holds this lock, and so the inner one in the same way.
            unsafe { self.0.$unlock() }
        }
    };
}

// SAFETY: it is held exactly when the inner mutex is.
unsafe impl<R: Rank, L: RawMutex> RawMutex for Ranked<R, L> {
    const INIT: Self = Self(L::INIT, PhantomData);
    type GuardMarker = GuardNoSend;
    forward!(lock, try_lock, unlock);
}

// SAFETY: it is held exactly when and as the inner lock is.
unsafe impl<R: Rank, L: RawRwLock> RawRwLock for Ranked<R, L> {
    const INIT: Self = Self(L::INIT, PhantomData);
    type GuardMarker = GuardNoSend;
    forward!(lock_shared, try_lock_shared, unlock_shared);
    forward!(lock_exclusive, try_lock_exclusive, unlock_exclusive);
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;
    use crate::sync::BiasedLock;

    #[test]
    #[should_panic(expected = "cannot lock a domain's roster while holding a worker")]
    fn an_inversion_names_both_locks() {
        let (roster, worker) = (Mutex::<Roster, _>::new(()), BiasedLock::ranked::<Worker>(()));
        let _held = (worker.try_lock_unbiased(), roster.lock());
    }

    #[test]
    #[should_panic(expected = "cannot lock a worker while holding an address table")]
    fn the_owner_of_a_biased_lock_is_checked_too() {
        let (worker, table) = (BiasedLock::ranked::<Worker>(()), RwLock::<AddressTable, _>::new(()));
        for _ in 0..100 {
            drop(worker.lock());
        }
        let _held = (table.read(), worker.lock());
    }

    #[test]
    #[should_panic(expected = "cannot lock a worker while holding a worker")]
    fn two_of_one_rank_do_not_nest() {
        let workers = [(); 2].map(BiasedLock::ranked::<Worker>);
        let _held = workers.each_ref().map(BiasedLock::lock_unbiased);
    }

    #[test]
    fn trying_and_releasing_may_come_in_any_order() {
        let (roster, pool) = (Mutex::<Roster, _>::new(()), Mutex::<Pool, _>::new(()));
        let (first, second) = (roster.lock(), pool.lock());
        assert!(roster.try_lock().is_none());
        drop(first);
        drop((second, roster.try_lock().unwrap()));
        drop((roster.lock(), pool.lock()));
    }
}
