//! The word by which a sender and a receiver settle who copies a payload that was offered.
//!
//! ```text
//!   open ──sender──▶ withdrawn
//!     └──receiver──▶ taking ──sender──▶ awaited
//!                      └──────receiver─────┴──▶ done, with the bytes that were read
//! ```
//!
//! An open offer has its seal's value in the word, so the record of one that was withdrawn cannot take a later one.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crate::sync::AtomicU64;

const WITHDRAWN: u64 = 0;
const TAKING: u64 = 1;
const AWAITED: u64 = 2;
/// Done with nothing read, by a receiver that will never be able to.
const REFUSED: u64 = 3;
const DONE: u64 = 4;
const OPEN: u64 = 1 << 63;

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
        Some(self.0.load(Acquire)).filter(|word| (REFUSED..OPEN).contains(word)).map(|word| word.saturating_sub(DONE))
    }

    pub fn is_refused(&self) -> bool {
        self.0.load(Relaxed) == REFUSED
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
    pub fn finish(&self, taken: Option<usize>) -> bool {
        self.0.swap(taken.map_or(REFUSED, |taken| DONE + taken as u64), AcqRel) == AWAITED
    }
}
