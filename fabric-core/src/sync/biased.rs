//! A lock that costs its usual thread two plain stores, and makes every other thread pay.
//!
//! The owner marks its flag and then checks that it is still the owner. Another thread takes the
//! ownership away, fences every thread, and then checks the flag. The fence stands in for the one
//! that the owner leaves out, so at least one of them sees the other.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, compiler_fence};
use std::time::Duration;

use rustix_futex_sync::RawMutex;
use rustix_futex_sync::lock_api::RawMutex as _;

use super::rank::{self, Rank};
use super::thread;

/// How many acquisitions in a row make a thread the owner, at first and at most. Each owner that is
/// displaced raises the bar, so that threads which take turns settle on the plain lock.
const FIRST_STREAK: u32 = 16;
const LONGEST_STREAK: u32 = 1 << 16;

/// A thread's flag. Each has its own, so that a former owner's late store cannot mark the present one's.
struct Holder {
    thread: usize,
    inside: AtomicBool,
}

static NOBODY: Holder = Holder { thread: 0, inside: AtomicBool::new(false) };

/// Guarded by the mutex.
struct Bias {
    holders: Vec<Arc<Holder>>,
    last_thread: usize,
    streak: u32,
    needed_streak: u32,
    /// The owner to put back when the mutex is released.
    next_owner: *const Holder,
}

impl Bias {
    fn new() -> Self {
        let needed_streak = if thread::can_fence_all() { FIRST_STREAK } else { u32::MAX };
        Self { holders: Vec::new(), last_thread: 0, streak: 0, needed_streak, next_owner: &NOBODY }
    }
}

/// Mutual exclusion that is biased towards the thread that keeps coming.
pub struct BiasedLock<T: ?Sized> {
    owner: AtomicPtr<Holder>,
    mutex: RawMutex,
    mutex_holder: AtomicUsize,
    bias: UnsafeCell<Bias>,
    #[cfg(debug_assertions)]
    level: Option<usize>,
    value: UnsafeCell<T>,
}

// SAFETY: the bias's pointer is to a holder that the lock keeps alive, and holders are `Sync`.
unsafe impl<T: ?Sized + Send> Send for BiasedLock<T> {}
// SAFETY: one thread at a time reaches the value, through a guard, and the bias, under the mutex.
unsafe impl<T: ?Sized + Send> Sync for BiasedLock<T> {}

impl<T> BiasedLock<T> {
    /// A lock around `value`.
    pub fn new(value: T) -> Self {
        Self {
            owner: AtomicPtr::new(ptr::from_ref(&NOBODY).cast_mut()),
            mutex: RawMutex::INIT,
            mutex_holder: AtomicUsize::new(0),
            bias: UnsafeCell::new(Bias::new()),
            #[cfg(debug_assertions)]
            level: None,
            value: UnsafeCell::new(value),
        }
    }

    /// A lock around `value` that has a place in the lock order.
    #[doc(hidden)]
    pub fn ranked<R: Rank>(value: T) -> Self {
        Self {
            #[cfg(debug_assertions)]
            level: Some(R::LEVEL),
            ..Self::new(value)
        }
    }
}

impl<T: Default> Default for BiasedLock<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: ?Sized> BiasedLock<T> {
    /// Locks on the data path. A thread that keeps doing so becomes the owner.
    ///
    /// # Panics
    ///
    /// If this thread is already inside.
    #[inline(always)]
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        self.check_order();
        match self.try_lock_as_owner() {
            Some(guard) => guard,
            None => self.lock_by_mutex(),
        }
    }

    /// Locks for a rare task, and leaves the owner in place.
    ///
    /// # Panics
    ///
    /// If this thread is already inside.
    pub fn lock_unbiased(&self) -> BiasedGuard<'_, T> {
        self.check_order();
        self.try_lock_as_owner().unwrap_or_else(|| {
            self.lock_mutex();
            self.revoke_bias()
        })
    }

    /// As [`lock_unbiased`](Self::lock_unbiased), unless some thread, this one included, seems to be inside.
    pub fn try_lock_unbiased(&self) -> Option<BiasedGuard<'_, T>> {
        if self.owner().inside.load(Relaxed) || !self.mutex.try_lock() {
            return None;
        }
        self.mutex_holder.store(thread::token(), Relaxed);
        Some(self.revoke_bias())
    }

    /// Unlocks it in a forked child, which has none of the threads that held it or waited for it.
    ///
    /// # Safety
    ///
    /// No other thread exists, and this one has no guard.
    #[doc(hidden)]
    pub unsafe fn forget_holders(&self) {
        self.owner.store(ptr::from_ref(&NOBODY).cast_mut(), Relaxed);
        self.mutex_holder.store(0, Relaxed);
        _ = self.mutex.try_lock();
        // SAFETY: nobody else can reach the bias, whose list may be half grown and is not dropped. The mutex is locked.
        unsafe {
            self.bias.get().write(Bias::new());
            self.mutex.unlock();
        }
    }

    /// The value, to one who has the lock to itself.
    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }

    /// Its place in the lock order, where that is checked.
    #[inline(always)]
    fn level(&self) -> Option<usize> {
        #[cfg(debug_assertions)]
        return self.level;
        #[cfg(not(debug_assertions))]
        None
    }

    #[inline(always)]
    fn check_order(&self) {
        if let Some(level) = self.level() {
            rank::check(level);
        }
    }

    #[inline(always)]
    fn guard<'a>(&'a self, holder: Option<&'a Holder>) -> BiasedGuard<'a, T> {
        if let Some(level) = self.level() {
            rank::count(level, 1);
        }
        BiasedGuard { lock: self, holder, not_send: std::marker::PhantomData }
    }

    #[inline(always)]
    fn owner(&self) -> &Holder {
        // SAFETY: it points to `NOBODY` or to a holder that the bias keeps until the lock is dropped.
        unsafe { &*self.owner.load(Acquire) }
    }

    /// Locks if this thread is the owner, which takes no call.
    #[inline(always)]
    #[doc(hidden)]
    pub fn try_lock_as_owner(&self) -> Option<BiasedGuard<'_, T>> {
        let holder = self.owner();
        if holder.thread != thread::token() || holder.inside.load(Relaxed) {
            return None;
        }
        holder.inside.store(true, Relaxed);
        compiler_fence(SeqCst);
        if ptr::eq(self.owner(), holder) {
            return Some(self.guard(Some(holder)));
        }
        holder.inside.store(false, Release);
        None
    }

    fn lock_mutex(&self) {
        let me = thread::token();
        let owner = self.owner();
        let is_inside = owner.thread == me && owner.inside.load(Relaxed);
        assert!(!is_inside && self.mutex_holder.load(Relaxed) != me, "a call re-entered the object that it came from");
        self.mutex.lock();
        self.mutex_holder.store(me, Relaxed);
    }

    /// With the mutex held: suspends the ownership and waits for the owner to leave.
    fn revoke_bias(&self) -> BiasedGuard<'_, T> {
        let owner = self.owner();
        // SAFETY: the mutex is held.
        unsafe { (*self.bias.get()).next_owner = owner };
        if !ptr::eq(owner, &NOBODY) {
            self.owner.store(ptr::from_ref(&NOBODY).cast_mut(), SeqCst);
            if owner.thread != thread::token() {
                thread::fence_all();
                wait_until_empty(owner);
            }
        }
        self.guard(None)
    }

    #[cold]
    fn lock_by_mutex(&self) -> BiasedGuard<'_, T> {
        self.lock_mutex();
        let me = thread::token();
        let previous_owner = self.owner().thread;
        let guard = self.revoke_bias();
        // SAFETY: the guard holds the mutex.
        let bias = unsafe { &mut *self.bias.get() };
        if previous_owner == me {
            return guard;
        }
        if previous_owner != 0 {
            bias.next_owner = &NOBODY;
            bias.needed_streak = (bias.needed_streak * 4).min(LONGEST_STREAK);
            bias.last_thread = 0;
        }
        bias.streak = if bias.last_thread == me { (bias.streak + 1).min(LONGEST_STREAK) } else { 1 };
        bias.last_thread = me;
        if bias.streak >= bias.needed_streak {
            let index = bias.holders.iter().position(|holder| holder.thread == me).unwrap_or_else(|| {
                bias.holders.push(Arc::new(Holder { thread: me, inside: AtomicBool::new(false) }));
                bias.holders.len() - 1
            });
            bias.next_owner = Arc::as_ptr(&bias.holders[index]);
        }
        guard
    }

    #[cold]
    fn unlock_by_mutex(&self) {
        // SAFETY: only a guard that holds the mutex comes here, once.
        unsafe {
            self.owner.store((*self.bias.get()).next_owner.cast_mut(), Release);
            self.mutex_holder.store(0, Relaxed);
            self.mutex.unlock();
        }
    }
}

fn wait_until_empty(holder: &Holder) {
    let mut tries = 0u32;
    while holder.inside.load(Acquire) {
        tries = tries.saturating_add(1);
        // The owner may be waiting for this very CPU.
        match tries {
            ..200 => std::hint::spin_loop(),
            200..210 => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(20)),
        }
    }
}

/// Access to what a [`BiasedLock`] guards.
#[must_use]
pub struct BiasedGuard<'a, T: ?Sized> {
    lock: &'a BiasedLock<T>,
    /// The owner's holder; a guard without one holds the mutex.
    holder: Option<&'a Holder>,
    not_send: std::marker::PhantomData<*mut T>,
}

impl<T: ?Sized> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: no other guard exists while this one does.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T: ?Sized> DerefMut for BiasedGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: no other guard exists while this one does.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T: ?Sized> Drop for BiasedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(level) = self.lock.level() {
            rank::count(level, -1);
        }
        match self.holder {
            Some(holder) => holder.inside.store(false, Release),
            None => self.lock.unlock_by_mutex(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owned_by_this_thread() -> BiasedLock<u64> {
        let lock = BiasedLock::new(0);
        (0..=FIRST_STREAK).for_each(|_| drop(lock.lock()));
        lock
    }

    #[test]
    fn the_owner_and_other_threads_exclude_each_other() {
        let lock = owned_by_this_thread();
        let step = |mut guard: BiasedGuard<'_, u64>| *guard = std::hint::black_box(*guard) + 1;
        std::thread::scope(|scope| {
            scope.spawn(|| (0..2_000).for_each(|_| step(lock.lock_unbiased())));
            scope.spawn(|| (0..500_000).for_each(|_| step(lock.lock())));
            (0..3_000_000).for_each(|_| step(lock.lock()));
        });
        assert_eq!(*lock.lock(), 3_502_000);
    }

    #[test]
    fn an_unbiased_lock_leaves_the_owner_in_place() {
        let lock = owned_by_this_thread();
        std::thread::scope(|scope| scope.spawn(|| drop(lock.lock_unbiased())).join().unwrap());
        assert_eq!(lock.lock().holder.is_some(), thread::can_fence_all());
    }

    #[test]
    fn trying_fails_while_anyone_is_inside() {
        for lock in [BiasedLock::new(0), owned_by_this_thread()] {
            let guard = lock.lock();
            assert!(lock.try_lock_unbiased().is_none());
            drop(guard);
            assert!(lock.try_lock_unbiased().is_some());
        }
    }

    #[test]
    #[should_panic(expected = "re-entered")]
    fn entering_twice_panics_instead_of_aliasing() {
        let lock = owned_by_this_thread();
        let _outer = lock.lock();
        let _inner = lock.lock();
    }
}
