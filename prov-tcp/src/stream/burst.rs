//! Which frames are worth holding back so that they share a write.
//!
//! A write costs microseconds whatever it holds, but a frame that waits for a successor which never
//! comes is late. Applications repeat themselves, so the last bursts predict this one.

use std::time::{Duration, Instant};

/// Bursts up to this length are written frame by frame, so that they outlast a process that ends abruptly.
const SHORT: u32 = 16;
/// The same for frames that nobody counts as sent yet.
const SHORT_IF_LAZY: u32 = 3;

/// If the last two steps past a short burst take longer than this, the frames are a trickle.
const BRISK: Duration = Duration::from_micros(60);

/// The frames on one connection between two polls or flushes.
#[derive(Default)]
pub(crate) struct Burst {
    round: u64,
    len: u32,
    /// Whether it began with a lazy frame. Each kind has its own habit, since programs follow their writes with a notice.
    is_lazy: bool,
    habit: Habit,
    other_habit: Habit,
    timed_from: Option<Instant>,
}

#[derive(Default)]
struct Habit {
    last_len: u32,
    /// The shorter of the last two bursts.
    usual_len: u32,
}

impl Burst {
    /// Counts a frame, and says whether more are likely to follow at once.
    #[inline(always)]
    pub fn continues(&mut self, round: u64, is_lazy: bool, now: impl FnOnce() -> Instant) -> bool {
        let short = if is_lazy { SHORT_IF_LAZY } else { SHORT };
        if round != self.round {
            self.round = round;
            self.habit =
                Habit { usual_len: self.len.min(self.habit.last_len), last_len: std::mem::take(&mut self.len) };
            if std::mem::replace(&mut self.is_lazy, is_lazy) != is_lazy {
                std::mem::swap(&mut self.habit, &mut self.other_habit);
            }
        }
        self.len = self.len.saturating_add(1);
        if self.habit.usual_len > short || self.len > short + 1 {
            return self.len != self.habit.last_len;
        }
        if self.len == short - 1 {
            self.timed_from = Some(now());
        } else if self.len > short {
            if self.timed_from.is_some_and(|then| now() - then < BRISK) {
                return self.len != self.habit.last_len;
            }
            (self.len, self.habit.last_len) = (1, 1);
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each burst, the numbers of the frames that cause a write.
    fn writes(lens: &[u32], gap: Duration) -> Vec<Vec<u32>> {
        writes_of(false, lens, gap)
    }

    fn writes_of(is_lazy: bool, lens: &[u32], gap: Duration) -> Vec<Vec<u32>> {
        let (mut burst, mut now) = (Burst::default(), Instant::now());
        let mut writes_now = |round| {
            now += gap;
            !burst.continues(round, is_lazy, || now)
        };
        (1..).zip(lens).map(|(round, &len)| (1..=len).filter(|_| writes_now(round)).collect()).collect()
    }

    fn up_to(last: u32) -> Vec<u32> {
        (1..=last).collect()
    }

    #[test]
    fn short_bursts_are_written_at_once_even_as_a_habit() {
        let lens = [2, 10, 10, 10, 16, 16, 16, 16, 1];
        assert_eq!(writes(&lens, Duration::ZERO), lens.map(up_to));
    }

    #[test]
    fn a_habit_of_long_bursts_is_written_once_at_the_predicted_end() {
        assert_eq!(writes(&[64, 64, 64], Duration::ZERO), [up_to(16), [up_to(16), vec![64]].concat(), vec![64]]);
    }

    #[test]
    fn one_short_burst_ends_the_habit() {
        assert_eq!(writes(&[64, 64, 1, 1, 64, 1], Duration::ZERO)[3..], [vec![1], up_to(16), vec![1]]);
    }

    #[test]
    fn frames_that_await_an_answer_are_gathered_sooner() {
        assert_eq!(writes_of(true, &[64, 1, 10], Duration::ZERO), [up_to(3), up_to(1), up_to(3)]);
    }

    #[test]
    fn a_notice_between_bursts_of_writes_is_not_held_and_spoils_no_habit() {
        let (mut burst, now) = (Burst::default(), Instant::now());
        let bursts = (1..).zip([(true, 64), (false, 1)].repeat(3));
        let writes =
            bursts.map(|(round, (is_lazy, len))| (0..len).filter(|_| !burst.continues(round, is_lazy, || now)).count());
        assert_eq!(Vec::from_iter(writes), [3, 1, 4, 1, 1, 1]);
    }

    #[test]
    fn a_trickle_without_polls_is_never_held() {
        assert_eq!(writes(&[100], BRISK)[0].len(), 100);
    }
}
