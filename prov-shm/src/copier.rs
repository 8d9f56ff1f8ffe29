//! Chooses how a lane's larger payloads are written, by timing both ways now and then.
//!
//! Between cores that share a cache, ordinary stores are fastest. Between others, as on two chiplets or
//! sockets, taking each line back from the reader is slower than writing past the caches to memory.
//! Processes move, and a virtual machine hides where they run, so the choice is measured.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::Instant;

use crate::cpu;

/// Below this size, the fence that ends a streamed copy costs more than it can save.
const STREAMED_MIN: usize = 4096;

/// Two copies in this many are timed. It is prime, so that they fall on every part of a message in turn.
const TRIAL_PERIOD: u8 = 61;

/// The other way takes over when it has won this many more trials than it has lost.
const WINS_TO_TAKE_OVER: u8 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Way {
    #[default]
    Cached,
    Streamed,
}

impl Way {
    fn other(self) -> Self {
        if self == Self::Cached { Self::Streamed } else { Self::Cached }
    }

    /// # Safety
    ///
    /// As for [`Copier::copy`].
    #[inline(always)]
    unsafe fn copy(self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller vouches for both.
        unsafe {
            match self {
                Self::Cached => cpu::copy_to_ring(from, to, len),
                Self::Streamed => cpu::stream_to_ring(from, to, len),
            }
        }
    }

    /// Copies, and returns the nanoseconds that each byte took.
    ///
    /// # Safety
    ///
    /// As for [`Copier::copy`].
    #[cold]
    unsafe fn time(self, from: *const u8, to: *mut u8, len: usize) -> f32 {
        let began = Instant::now();
        // SAFETY: the caller vouches for both.
        unsafe { self.copy(from, to, len) };
        // Stores that still wait for their lines are part of the cost.
        fence(SeqCst);
        began.elapsed().as_nanos() as f32 / len as f32
    }
}

#[derive(Default)]
pub(crate) struct Copier {
    way: Way,
    copies_since_trial: u8,
    lead_of_other: u8,
    usual_cost: f32,
}

impl Copier {
    /// # Safety
    ///
    /// `from` can be read and `to` written for `len` bytes, and they do not overlap.
    #[inline(always)]
    pub unsafe fn copy(&mut self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller vouches for both.
        unsafe {
            if len < STREAMED_MIN || !cpu::CAN_STREAM {
                return cpu::copy_to_ring(from, to, len);
            }
            self.copies_since_trial += 1;
            match TRIAL_PERIOD - self.copies_since_trial {
                0 => self.judge(self.way.other().time(from, to, len)),
                1 => self.usual_cost = self.way.time(from, to, len),
                _ => self.way.copy(from, to, len),
            }
        }
    }

    fn judge(&mut self, other_cost: f32) {
        // Streaming must win clearly, because its reader then waits for memory, which the writer does not see.
        let other_won = match self.way {
            Way::Cached => other_cost * 1.5 < self.usual_cost,
            Way::Streamed => other_cost < self.usual_cost * 1.25,
        };
        self.copies_since_trial = 0;
        self.lead_of_other = if other_won { self.lead_of_other + 1 } else { self.lead_of_other.saturating_sub(1) };
        if self.lead_of_other == WINS_TO_TAKE_OVER {
            (self.way, self.lead_of_other) = (self.way.other(), 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The way after trials, each of which found these costs of a cached and of a streamed copy.
    fn way_after(trials: &[(f32, f32)]) -> Way {
        let mut copier = Copier::default();
        for &(cached, streamed) in trials {
            let (usual, other) = if copier.way == Way::Cached { (cached, streamed) } else { (streamed, cached) };
            copier.usual_cost = usual;
            copier.judge(other);
        }
        copier.way
    }

    #[test]
    fn follows_a_peer_that_moves_and_ignores_a_stray_timing() {
        let (near, level, far) = ((1.0, 2.0), (2.2, 2.0), (6.0, 2.0));
        assert_eq!(way_after(&[far; 3]), Way::Streamed);
        assert_eq!(way_after(&[level; 20]), Way::Cached);
        assert_eq!(way_after(&[far, far, near, near].repeat(5)), Way::Cached);
        assert_eq!(way_after(&[far, far, far, near, far, near, near]), Way::Streamed);
        assert_eq!(way_after(&[[far; 3], [near; 3]].concat()), Way::Cached);
    }

    #[test]
    fn copies_exactly_its_bytes_either_way_at_every_alignment() {
        let source: Vec<u8> = (0..STREAMED_MIN + 200).map(|index| (index % 251) as u8 + 1).collect();
        for way in [Way::Cached, Way::Streamed] {
            let mut copier = Copier { way, ..Copier::default() };
            let mut ring = vec![0; source.len() + 64];
            for (offset, extra) in (0..64).flat_map(|offset| [0, 1, 63, 64, 129].map(|extra| (offset, extra))) {
                let message = &source[offset % 7..][..STREAMED_MIN + extra];
                let (mut expected, place) = (vec![0; ring.len()], offset..offset + message.len());
                expected[place.clone()].copy_from_slice(message);
                ring.fill(0);
                // SAFETY: both slices have that length.
                unsafe { copier.copy(message.as_ptr(), ring[place].as_mut_ptr(), message.len()) };
                assert!(ring == expected, "{way:?}, {} bytes at {offset}", message.len());
                copier.way = way;
            }
        }
    }
}
