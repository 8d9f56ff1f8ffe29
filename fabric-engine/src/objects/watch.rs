//! Sleeping until a queue or a counter may have news.
//!
//! A sleeper waits on one epoll descriptor, which holds its endpoints' carriers and a bell. The
//! carriers wake it for what comes from peers, and the bell for what other threads do.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;

use fabric_core::sync::{Bell, Deadline, rank, spin_for, wait_readable};
use fabric_core::{Fault, Result};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix_futex_sync::{Condvar, Mutex};

/// A thread sleeps in a blocking call.
const INSIDE: u8 = 1;
/// The application may be sleeping on the descriptor.
const OUTSIDE: u8 = 2;

pub(super) struct Watch {
    armed: AtomicU8,
    bell: Bell,
    /// Whether the bell may be ringing. Its lock keeps a ring and a clear from crossing.
    rung: rank::Mutex<rank::Bell, bool>,
    epoll: OwnedFd,
    turns: Mutex<Turns>,
    next_round: Condvar,
}

/// Of the threads in blocking calls one sleeps on the descriptor and the rest behind it, so that
/// none can clear a ring that was meant for another.
#[derive(Default)]
struct Turns {
    round: u64,
    leader: bool,
    has_followers: bool,
}

impl Watch {
    pub(super) fn new() -> Result<Self> {
        let epoll =
            fabric_core::system::epoll().map_err(|error| Fault::system("cannot create an epoll descriptor", error))?;
        let watch = Self {
            armed: 0.into(),
            bell: Bell::new()?,
            rung: false.into(),
            epoll,
            turns: Mutex::default(),
            next_round: Condvar::new(),
        };
        watch.add(watch.bell.as_fd())?;
        Ok(watch)
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    pub(super) fn add(&self, descriptor: BorrowedFd<'_>) -> Result<()> {
        let added = epoll::add(&self.epoll, descriptor, EventData::new_u64(0), EventFlags::IN);
        Ok(added.map_err(|error| Fault::system("cannot watch a descriptor", error))?)
    }

    pub(super) fn remove(&self, descriptor: BorrowedFd<'_>) {
        // It can fail only for a descriptor that is not there.
        let _ = epoll::delete(&self.epoll, descriptor);
    }

    pub(super) fn is_armed(&self) -> bool {
        self.armed.load(SeqCst) != 0
    }

    /// Wakes whoever is asleep. It costs one load when nobody is.
    #[inline]
    pub(super) fn wake(&self) {
        if self.is_armed() {
            let mut rung = self.rung.lock();
            if self.armed.swap(0, SeqCst) != 0 && !std::mem::replace(&mut *rung, true) {
                self.bell.ring();
            }
        }
    }

    /// Returns `false` if that would take a ring from a thread that has not woken to it yet.
    fn arm(&self, who: u8) -> bool {
        let mut rung = self.rung.lock();
        if who == OUTSIDE && *rung && self.turns.lock().leader {
            return false;
        }
        if std::mem::take(&mut *rung) {
            self.bell.clear();
        }
        self.armed.fetch_or(who, SeqCst);
        true
    }

    /// `fi_trywait`: arms for a sleep on the descriptor, if `is_idle` says so before and after.
    pub(super) fn prepare(&self, mut is_idle: impl FnMut() -> bool) -> bool {
        // Asking first leaves a ring in place for other threads that sleep on the descriptor.
        if !is_idle() || !self.arm(OUTSIDE) {
            return false;
        }
        let idle = is_idle();
        if !idle {
            self.wake();
        }
        idle
    }

    /// Repeats `check` until it gives a value. `is_idle` arms the endpoints, and says whether there
    /// is nothing to do. Gives `None` at the deadline, and on a signal if `interruptible`.
    pub(super) fn wait_for<T>(
        &self,
        deadline: Deadline,
        interruptible: bool,
        mut check: impl FnMut() -> Option<T>,
        mut is_idle: impl FnMut() -> bool,
    ) -> Option<T> {
        if let Some(value) = spin_for(deadline, &mut check) {
            return Some(value);
        }
        loop {
            let round = self.turns.lock().round;
            if let Some(value) = check() {
                return Some(value);
            }
            if deadline.has_passed() {
                return None;
            }
            let mut turns = self.turns.lock();
            if turns.round != round {
                continue;
            }
            if turns.leader {
                turns.has_followers = true;
                match deadline.remaining() {
                    Some(left) => drop(self.next_round.wait_timeout(turns, left)),
                    None => drop(self.next_round.wait(turns)),
                }
                continue;
            }
            turns.leader = true;
            drop(turns);

            self.arm(INSIDE);
            // What happened before the arming rang no bell, so the others must look once more.
            self.start_round(true);
            let woken = !is_idle() || wait_readable(self.epoll.as_fd(), deadline);
            self.armed.fetch_and(!INSIDE, SeqCst);
            self.start_round(false);
            if !woken && interruptible {
                return check();
            }
        }
    }

    fn start_round(&self, leader: bool) {
        let mut turns = self.turns.lock();
        (turns.round, turns.leader) = (turns.round + 1, leader);
        if std::mem::take(&mut turns.has_followers) {
            self.next_round.notify_all();
        }
    }
}
