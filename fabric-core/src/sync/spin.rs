//! Polling for a moment before a sleep, for as long as that pays.

use std::cell::Cell;
use std::time::Duration;

use super::Deadline;

/// It must outlast the peer's waking up, or two that have both slept would never find each other awake.
const SPIN: Duration = Duration::from_micros(200);

/// A thread whose news is always late wastes one spin in this many waits.
const MAX_ABSTENTIONS: u32 = 255;

/// What a thread has learnt from its waits.
#[derive(Clone, Copy, Default)]
struct Habit {
    /// How many waits are still to sleep at once.
    abstentions: u32,
    /// How many the last wasted spin was followed by.
    penalty: u32,
}

thread_local!(static HABIT: Cell<Habit> = const { Cell::new(Habit { abstentions: 0, penalty: 0 }) });

/// Repeats `check` until it gives a value, or `None` says that it is time to sleep. A spin is wasted
/// where news is rare or the peer needs this very core, so each that finds nothing doubles the gap to the next.
pub fn spin_for<T>(deadline: Deadline, mut check: impl FnMut() -> Option<T>) -> Option<T> {
    if let Some(value) = check() {
        return Some(value);
    }
    let habit = HABIT.get();
    if habit.abstentions > 0 {
        HABIT.set(Habit { abstentions: habit.abstentions - 1, ..habit });
        return None;
    }
    let end = Deadline::after(Some(deadline.remaining().map_or(SPIN, |left| left.min(SPIN))));
    while !end.has_passed() {
        if let Some(value) = check() {
            HABIT.set(Habit::default());
            return Some(value);
        }
    }
    if !deadline.has_passed() {
        let penalty = (2 * habit.penalty + 1).min(MAX_ABSTENTIONS);
        HABIT.set(Habit { abstentions: penalty, penalty });
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn abstentions_after(timeout: Option<Duration>) -> u32 {
        assert_eq!(spin_for(Deadline::after(timeout), || None::<()>), None);
        HABIT.get().abstentions
    }

    #[test]
    fn wasted_spins_become_rare() {
        let abstentions: Vec<_> = (0..2000).map(|_| abstentions_after(None)).collect();
        assert_eq!(abstentions[..7], [1, 0, 3, 2, 1, 0, 7]);
        assert_eq!(abstentions.iter().max(), Some(&MAX_ABSTENTIONS));
    }

    #[test]
    fn a_wait_that_may_not_last_teaches_nothing() {
        assert_eq!(abstentions_after(Some(Duration::ZERO)), 0);
    }

    #[test]
    fn news_that_is_there_is_taken_by_a_thread_that_abstains() {
        assert_eq!(abstentions_after(None), 1);
        assert_eq!(spin_for(Deadline::after(None), || Some(7)), Some(7));
    }
}
