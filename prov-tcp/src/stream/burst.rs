//! Which frames are worth holding back so that they share a write.
//!
//! A write costs microseconds whatever it holds, but a frame that waits for a successor which never
//! comes is late. Applications repeat themselves, so the last bursts predict this one.

use std::time::{Duration, Instant};

/// Bursts up to this length are written frame by frame.
const SHORT: u32 = 3;

/// Frames that take longer than this to make a short burst are a trickle.
const BRISK: Duration = Duration::from_micros(60);

/// The frames to one peer between two polls or flushes.
#[derive(Default)]
pub(crate) struct Burst {
    round: u64,
    len: u32,
    last_len: u32,
    /// Whether the last two bursts were long.
    is_habit: bool,
    second_frame_at: Option<Instant>,
}

impl Burst {
    /// Counts a frame, and says whether more are likely to follow at once.
    #[inline(always)]
    pub fn continues(&mut self, round: u64, now: impl FnOnce() -> Instant) -> bool {
        if round != self.round {
            self.round = round;
            self.is_habit = self.len > SHORT && self.last_len > SHORT;
            self.last_len = std::mem::take(&mut self.len);
        }
        self.len = self.len.saturating_add(1);
        if self.is_habit || self.len > SHORT + 1 {
            return self.len != self.last_len;
        }
        if self.len == 2 {
            self.second_frame_at = Some(now());
        } else if self.len > SHORT {
            if self.second_frame_at.is_some_and(|then| now() - then < BRISK) {
                return self.len != self.last_len;
            }
            (self.len, self.last_len) = (1, 1);
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each burst, the numbers of the frames that cause a write.
    fn writes(lens: &[u32], gap: Duration) -> Vec<Vec<u32>> {
        let (mut burst, mut now) = (Burst::default(), Instant::now());
        let mut writes_now = |round| {
            now += gap;
            !burst.continues(round, || now)
        };
        (1..).zip(lens).map(|(round, &len)| (1..=len).filter(|_| writes_now(round)).collect()).collect()
    }

    #[test]
    fn short_bursts_are_written_at_once() {
        assert_eq!(writes(&[2, 2, 2, 1], Duration::ZERO), [&[1, 2][..], &[1, 2], &[1, 2], &[1]]);
    }

    #[test]
    fn a_habit_of_long_bursts_is_written_once_at_the_predicted_end() {
        assert_eq!(writes(&[64, 64, 64], Duration::ZERO), [&[1, 2, 3][..], &[1, 2, 3, 64], &[64]]);
    }

    #[test]
    fn one_short_burst_ends_the_habit() {
        assert_eq!(writes(&[64, 64, 1, 1, 64, 1], Duration::ZERO)[3..], [&[1][..], &[1, 2, 3], &[1]]);
    }

    #[test]
    fn a_trickle_without_polls_is_never_held() {
        assert_eq!(writes(&[100], BRISK)[0].len(), 100);
    }
}
