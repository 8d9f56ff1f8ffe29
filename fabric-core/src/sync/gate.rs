//! A lock that costs its usual thread two plain stores, and makes every other thread pay.
//!
//! The owner marks its seat and then checks that it is still the owner. A visitor takes the
//! ownership away, fences every thread, and then checks the seat. The fence stands in for the one
//! that the owner leaves out, so at least one of them sees the other.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, compiler_fence};
use std::time::Duration;

use parking_lot::RawMutex;
use parking_lot::lock_api::RawMutex as _;

use super::thread;

/// How many entries in a row make a thread the owner, at first and at most. Each owner that is
/// displaced raises the bar, so that threads which take turns settle on the plain lock.
const FIRST_STREAK: u32 = 16;
const LONGEST_STREAK: u32 = 1 << 16;

/// Each thread has its own, so that a former owner's late store cannot mark the present one's.
struct Seat {
    thread: usize,
    inside: AtomicBool,
}

static NOBODY: Seat = Seat { thread: 0, inside: AtomicBool::new(false) };

/// Guarded by the mutex.
struct Ledger {
    seats: Vec<Arc<Seat>>,
    last_thread: usize,
    streak: u32,
    needed_streak: u32,
    /// The owner to put back when the mutex is released.
    next_owner: *const Seat,
}

/// Mutual exclusion that is biased towards the thread that keeps coming.
pub struct Gate<T: ?Sized> {
    owner: AtomicPtr<Seat>,
    mutex: RawMutex,
    mutex_holder: AtomicUsize,
    ledger: UnsafeCell<Ledger>,
    value: UnsafeCell<T>,
}

// SAFETY: the ledger's pointer is to a seat that the gate keeps alive, and seats are `Sync`.
unsafe impl<T: ?Sized + Send> Send for Gate<T> {}
// SAFETY: one thread at a time reaches the value, through a guard, and the ledger, under the mutex.
unsafe impl<T: ?Sized + Send> Sync for Gate<T> {}

impl<T> Gate<T> {
    /// A gate around `value`.
    pub fn new(value: T) -> Self {
        let needed_streak = if thread::can_fence_all() { FIRST_STREAK } else { u32::MAX };
        let ledger = Ledger { seats: Vec::new(), last_thread: 0, streak: 0, needed_streak, next_owner: &NOBODY };
        Self {
            owner: AtomicPtr::new(ptr::from_ref(&NOBODY).cast_mut()),
            mutex: RawMutex::INIT,
            mutex_holder: AtomicUsize::new(0),
            ledger: UnsafeCell::new(ledger),
            value: UnsafeCell::new(value),
        }
    }
}

impl<T: Default> Default for Gate<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: ?Sized> Gate<T> {
    /// Enters on the data path. A thread that keeps doing so becomes the owner.
    ///
    /// # Panics
    ///
    /// If this thread is already inside.
    #[inline(always)]
    pub fn enter(&self) -> GateGuard<'_, T> {
        match self.take_seat() {
            Some(guard) => guard,
            None => self.enter_by_mutex(),
        }
    }

    /// Enters for a rare errand, and leaves the owner in place.
    ///
    /// # Panics
    ///
    /// If this thread is already inside.
    pub fn visit(&self) -> GateGuard<'_, T> {
        self.take_seat().unwrap_or_else(|| {
            self.lock_mutex();
            self.clear_the_way()
        })
    }

    /// As [`visit`](Self::visit), unless some thread, this one included, seems to be inside.
    pub fn try_visit(&self) -> Option<GateGuard<'_, T>> {
        if self.owner().inside.load(Relaxed) || !self.mutex.try_lock() {
            return None;
        }
        self.mutex_holder.store(thread::token(), Relaxed);
        Some(self.clear_the_way())
    }

    /// The value, to one who has the gate to itself.
    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }

    #[inline(always)]
    fn owner(&self) -> &Seat {
        // SAFETY: it points to `NOBODY` or to a seat that the ledger keeps until the gate is dropped.
        unsafe { &*self.owner.load(Acquire) }
    }

    /// Enters if this thread is the owner, which takes no call.
    #[inline(always)]
    #[doc(hidden)]
    pub fn take_seat(&self) -> Option<GateGuard<'_, T>> {
        let seat = self.owner();
        if seat.thread != thread::token() || seat.inside.load(Relaxed) {
            return None;
        }
        seat.inside.store(true, Relaxed);
        compiler_fence(SeqCst);
        if ptr::eq(self.owner(), seat) {
            return Some(GateGuard { gate: self, seat: Some(seat), not_send: std::marker::PhantomData });
        }
        seat.inside.store(false, Release);
        None
    }

    fn lock_mutex(&self) {
        let me = thread::token();
        let owner = self.owner();
        let seated = owner.thread == me && owner.inside.load(Relaxed);
        assert!(!seated && self.mutex_holder.load(Relaxed) != me, "a call re-entered the object that it came from");
        self.mutex.lock();
        self.mutex_holder.store(me, Relaxed);
    }

    /// With the mutex held: suspends the ownership and waits for the owner to leave.
    fn clear_the_way(&self) -> GateGuard<'_, T> {
        let owner = self.owner();
        // SAFETY: the mutex is held.
        unsafe { (*self.ledger.get()).next_owner = owner };
        if !ptr::eq(owner, &NOBODY) {
            self.owner.store(ptr::from_ref(&NOBODY).cast_mut(), SeqCst);
            if owner.thread != thread::token() {
                thread::fence_all();
                wait_until_empty(owner);
            }
        }
        GateGuard { gate: self, seat: None, not_send: std::marker::PhantomData }
    }

    #[cold]
    fn enter_by_mutex(&self) -> GateGuard<'_, T> {
        self.lock_mutex();
        let me = thread::token();
        let previous_owner = self.owner().thread;
        let guard = self.clear_the_way();
        // SAFETY: the guard holds the mutex.
        let ledger = unsafe { &mut *self.ledger.get() };
        if previous_owner == me {
            return guard;
        }
        if previous_owner != 0 {
            ledger.next_owner = &NOBODY;
            ledger.needed_streak = (ledger.needed_streak * 4).min(LONGEST_STREAK);
            ledger.last_thread = 0;
        }
        ledger.streak = if ledger.last_thread == me { (ledger.streak + 1).min(LONGEST_STREAK) } else { 1 };
        ledger.last_thread = me;
        if ledger.streak >= ledger.needed_streak {
            let index = ledger.seats.iter().position(|seat| seat.thread == me).unwrap_or_else(|| {
                ledger.seats.push(Arc::new(Seat { thread: me, inside: AtomicBool::new(false) }));
                ledger.seats.len() - 1
            });
            ledger.next_owner = Arc::as_ptr(&ledger.seats[index]);
        }
        guard
    }

    #[cold]
    fn leave_by_mutex(&self) {
        // SAFETY: only a guard that holds the mutex comes here, once.
        unsafe {
            self.owner.store((*self.ledger.get()).next_owner.cast_mut(), Release);
            self.mutex_holder.store(0, Relaxed);
            self.mutex.unlock();
        }
    }
}

fn wait_until_empty(seat: &Seat) {
    let mut tries = 0u32;
    while seat.inside.load(Acquire) {
        tries = tries.saturating_add(1);
        // The owner may be waiting for this very processor.
        match tries {
            ..200 => std::hint::spin_loop(),
            200..210 => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(20)),
        }
    }
}

/// Access to what a [`Gate`] guards.
#[must_use]
pub struct GateGuard<'a, T: ?Sized> {
    gate: &'a Gate<T>,
    /// The owner's seat; a guard without one holds the mutex.
    seat: Option<&'a Seat>,
    not_send: std::marker::PhantomData<*mut T>,
}

impl<T: ?Sized> Deref for GateGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: no other guard exists while this one does.
        unsafe { &*self.gate.value.get() }
    }
}

impl<T: ?Sized> DerefMut for GateGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: no other guard exists while this one does.
        unsafe { &mut *self.gate.value.get() }
    }
}

impl<T: ?Sized> Drop for GateGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.seat {
            Some(seat) => seat.inside.store(false, Release),
            None => self.gate.leave_by_mutex(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owned_by_this_thread() -> Gate<u64> {
        let gate = Gate::new(0);
        (0..=FIRST_STREAK).for_each(|_| drop(gate.enter()));
        gate
    }

    #[test]
    fn the_owner_visitors_and_rivals_exclude_each_other() {
        let gate = owned_by_this_thread();
        let step = |mut guard: GateGuard<'_, u64>| *guard = std::hint::black_box(*guard) + 1;
        std::thread::scope(|scope| {
            scope.spawn(|| (0..2_000).for_each(|_| step(gate.visit())));
            scope.spawn(|| (0..500_000).for_each(|_| step(gate.enter())));
            (0..3_000_000).for_each(|_| step(gate.enter()));
        });
        assert_eq!(*gate.enter(), 3_502_000);
    }

    #[test]
    fn a_visit_leaves_the_owner_in_place() {
        let gate = owned_by_this_thread();
        std::thread::scope(|scope| scope.spawn(|| drop(gate.visit())).join().unwrap());
        assert_eq!(gate.enter().seat.is_some(), thread::can_fence_all());
    }

    #[test]
    fn trying_fails_while_anyone_is_inside() {
        for gate in [Gate::new(0), owned_by_this_thread()] {
            let guard = gate.enter();
            assert!(gate.try_visit().is_none());
            drop(guard);
            assert!(gate.try_visit().is_some());
        }
    }

    #[test]
    #[should_panic(expected = "re-entered")]
    fn entering_twice_panics_instead_of_aliasing() {
        let gate = owned_by_this_thread();
        let _outer = gate.enter();
        let _inner = gate.enter();
    }
}
