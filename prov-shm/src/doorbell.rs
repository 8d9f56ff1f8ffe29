//! How one side of a ring learns that the other is asleep.
//!
//! The ringer publishes and then reads the doorbell. The sleeper sets the doorbell and then looks
//! for what was published. With a fence in the middle of each, one of them sees the other. A side
//! that has not slept lately excuses the ringer from its fence, and makes up for that by looking a second time
//! when it next sleeps.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::sync::{AtomicU64, fence, light_fence};

const AWAKE: u64 = 0;
const POLLING: u64 = 1;
const ASLEEP: u64 = 2;

/// A word in shared memory. Whatever a peer writes there costs at most a wake-up.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Doorbell(AtomicU64);

impl Doorbell {
    /// After publishing: whether the other side must be woken, which is so once for each sleep.
    #[inline(always)]
    pub fn ring(&self) -> bool {
        light_fence();
        if self.0.load(Relaxed) == POLLING {
            return false;
        }
        fence(SeqCst);
        self.0.load(Relaxed) == ASLEEP && self.0.compare_exchange(ASLEEP, AWAKE, Relaxed, Relaxed).is_ok()
    }
}

/// The sleeper's own record of what it has told the ringer.
#[derive(Default)]
pub(crate) struct Watch(u64);

impl Watch {
    /// Excuses the ringer from its fence.
    pub fn poll(&mut self, doorbell: &Doorbell) {
        if self.0 != POLLING {
            self.tell(doorbell, POLLING);
        }
    }

    /// Asks to be woken, once until the next [`wake`](Self::wake). This holds only once `drowse` is over.
    pub fn sleep(&mut self, doorbell: &Doorbell, drowse: &mut Drowse) {
        drowse.excused_a_ringer |= self.0 == POLLING;
        if self.0 != ASLEEP {
            self.tell(doorbell, ASLEEP);
        }
    }

    /// Takes back a [`sleep`](Self::sleep), if there was one.
    pub fn wake(&mut self, doorbell: &Doorbell) {
        if self.0 == ASLEEP {
            self.tell(doorbell, AWAKE);
        }
    }

    fn tell(&mut self, doorbell: &Doorbell, state: u64) {
        self.0 = state;
        doorbell.0.swap(state, Relaxed);
    }
}

/// One fence for all the doorbells of a sleep.
#[derive(Default)]
#[must_use]
pub(crate) struct Drowse {
    excused_a_ringer: bool,
}

impl Drowse {
    /// From now on, whatever is published either can be seen or brings a wake-up. After `true`, what was published just
    /// now may take a moment to be seen, so the sleeper must look again.
    #[must_use]
    pub fn finish(self) -> bool {
        fence(SeqCst);
        self.excused_a_ringer
    }
}
