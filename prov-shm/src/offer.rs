//! The word by which a sender and a receiver settle who copies a payload that was offered.
//!
//! ```text
//!   open ──sender──▶ withdrawn
//!     └──receiver──▶ taking ──sender──▶ awaited
//!                      └──────receiver─────┴──▶ done, with the bytes that were read and the time that took
//! ```
//!
//! An open offer has its seal's value in the word, so the record of one that was withdrawn cannot take a later one.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::time::Duration;

use crate::sync::AtomicU64;

/// How many offers a lane can have open. With a sender's other words, their states fill a cache line.
pub(crate) const MAX_OFFERS: usize = 4;

const WITHDRAWN: u64 = 0;
const TAKING: u64 = 1;
const AWAITED: u64 = 2;
/// Done with nothing read, by a receiver that will never be able to.
const REFUSED: u64 = 3;
const DONE: u64 = 4;
const OPEN: u64 = 1 << 63;
/// Above the bytes, a word that is done has the nanoseconds.
const TIME_SHIFT: u32 = 32;

/// A word in shared memory. Whatever a peer writes there only spoils its own connection.
#[repr(transparent)]
pub(crate) struct OfferState(AtomicU64);

/// The sender's side.
impl OfferState {
    /// Comes before the record, which publishes it.
    pub fn open(&self, seal: u64) {
        self.0.store(OPEN | seal, Relaxed);
    }

    pub fn is_open(&self) -> bool {
        self.0.load(Relaxed) & OPEN != 0
    }

    /// Returns `false` if the receiver was first.
    pub fn withdraw(&self, seal: u64) -> bool {
        self.change(OPEN | seal, WITHDRAWN)
    }

    /// How many bytes the receiver says that it has read, once it has finished with the record.
    pub fn taken(&self) -> Option<u64> {
        let word = Some(self.0.load(Acquire)).filter(|word| (REFUSED..OPEN).contains(word))?;
        Some((word % (1 << TIME_SHIFT)).saturating_sub(DONE))
    }

    /// How long it says that this took.
    pub fn time_taken(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed) >> TIME_SHIFT)
    }

    pub fn is_refused(&self) -> bool {
        self.0.load(Relaxed) == REFUSED
    }

    pub fn is_awaited(&self) -> bool {
        self.0.load(Relaxed) == AWAITED
    }

    /// Asks to be interrupted when the receiver has finished. Returns `false` if it has.
    pub fn await_end(&self) -> bool {
        self.change(TAKING, AWAITED) || self.taken().is_none()
    }

    fn change(&self, from: u64, to: u64) -> bool {
        self.0.compare_exchange(from, to, AcqRel, Acquire).is_ok()
    }
}

/// The receiver's side.
impl OfferState {
    /// Returns `false` if the offer was withdrawn.
    pub fn take(&self, seal: u64) -> bool {
        self.change(OPEN | seal, TAKING)
    }

    /// `None` refuses this offer and all later ones. Returns whether the sender has asked to be interrupted.
    pub fn finish(&self, taken: Option<usize>, time: Duration) -> bool {
        let time = (time.min(Duration::from_secs(1)).as_nanos() as u64) << TIME_SHIFT;
        self.0.swap(taken.map_or(REFUSED, |taken| time + DONE + taken as u64), AcqRel) == AWAITED
    }
}
