//! Chooses how payloads of one size cross a lane, by timing both ways now and then.
//!
//! Through the ring, two cores copy at once, which is faster for data that was just written. A single copy by the
//! receiver is faster for a buffer that is sent again unchanged, because that is still in its cache. Which wins, and by
//! how much, also depends on the processor.

/// The messages between two trials: at first, and after the other way has lost often.
const MIN_PERIOD: u16 = 8;
const MAX_PERIOD: u16 = 512;

/// A trial sends this many messages the other way, and times the last. The others warm the caches.
const TRIAL_LEN: u16 = 3;

/// The other way takes over when it has needed less than this share of the time in so many trials in a row.
const MARGIN: f32 = 0.9;
const WINS_TO_TAKE_OVER: u8 = 2;

/// The ring takes over when so many offers in a row have found no receiver.
const MAX_MISSES: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    Ring,
    Single,
}

#[derive(Clone, Copy)]
pub(crate) struct Chooser {
    way: Way,
    period: u16,
    sent: u16,
    wins: u8,
    misses: u8,
    usual_cost: Option<f32>,
}

impl Default for Chooser {
    fn default() -> Self {
        Self::starting_with(Way::Ring)
    }
}

impl Chooser {
    fn starting_with(way: Way) -> Self {
        Self { way, period: MIN_PERIOD, sent: 0, wins: 0, misses: 0, usual_cost: None }
    }

    fn other(&self) -> Way {
        if self.way == Way::Ring { Way::Single } else { Way::Ring }
    }

    /// The way of the next message, and whether to time it.
    pub fn plan(&mut self) -> (Way, bool) {
        self.sent += 1;
        match self.sent.checked_sub(self.period) {
            None => (self.way, false),
            Some(0) => {
                self.usual_cost = None;
                (self.way, true)
            }
            Some(TRIAL_LEN) => {
                self.end_trial();
                (self.other(), true)
            }
            Some(_) => (self.other(), false),
        }
    }

    /// As [`plan`](Self::plan), but only if that gives a single copy outside a trial.
    pub fn plan_untimed_single(&mut self) -> bool {
        let is_so = self.way == Way::Single && self.sent + 1 < self.period;
        self.sent += u16::from(is_so);
        is_so
    }

    /// A message that was timed took this long for each byte.
    pub fn record(&mut self, way: Way, cost: f32) {
        if way == self.way {
            self.usual_cost = Some(cost);
        } else if self.usual_cost.take().is_some_and(|usual| cost < usual * MARGIN) {
            (self.wins, self.period) = (self.wins + 1, MIN_PERIOD);
            if self.wins == WINS_TO_TAKE_OVER {
                *self = Self::starting_with(way);
            }
        } else {
            self.wins = 0;
        }
    }

    /// An offer has been taken, or it was withdrawn because the receiver was late or another frame had to follow.
    pub fn offered(&mut self, was_taken: bool) {
        self.misses = if was_taken { 0 } else { self.misses.saturating_add(1) };
        if self.way == Way::Single && self.misses >= MAX_MISSES {
            *self = Self { period: MAX_PERIOD, ..Self::default() };
        } else if self.way == Way::Ring && !was_taken {
            self.wins = 0;
            self.end_trial();
        }
    }

    fn end_trial(&mut self) {
        (self.sent, self.period) = (0, MAX_PERIOD.min(self.period * 4));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends messages at these costs, and returns how many went as a single copy. One with no cost is withdrawn.
    fn singles(chooser: &mut Chooser, messages: usize, ring: f32, single: Option<f32>) -> usize {
        let mut send = || {
            let (way, is_timed) = chooser.plan();
            let cost = if way == Way::Ring { Some(ring) } else { single };
            if way == Way::Single {
                chooser.offered(cost.is_some());
            }
            if let Some(cost) = cost.filter(|_| is_timed) {
                chooser.record(way, cost);
            }
            way
        };
        (0..messages).filter(|_| send() == Way::Single).count()
    }

    #[test]
    fn follows_the_faster_way_as_that_changes_and_seldom_tries_the_other() {
        let chooser = &mut Chooser::default();
        singles(chooser, 22, 2.0, Some(1.0));
        assert_eq!(chooser.way, Way::Single);
        assert!(singles(chooser, 10_000, 2.0, Some(1.0)) > 9_900);
        singles(chooser, 530, 1.0, Some(2.0));
        assert_eq!(chooser.way, Way::Ring);
        assert!((1..100).contains(&singles(chooser, 10_000, 1.0, Some(2.0))));
    }

    #[test]
    fn neither_a_tie_nor_one_stray_timing_changes_the_way() {
        let chooser = &mut Chooser::default();
        singles(chooser, 11, 9.0, Some(1.0));
        assert!(singles(chooser, 10_000, 1.0, Some(0.95)) < 100);
    }

    #[test]
    fn messages_that_skip_their_offer_leave_the_trials_to_those_that_do_not() {
        assert!(!Chooser::default().plan_untimed_single());
        let chooser = &mut Chooser::starting_with(Way::Single);
        assert_eq!((0..100).filter(|_| chooser.plan_untimed_single()).count(), usize::from(MIN_PERIOD) - 1);
        assert_eq!(chooser.plan(), (Way::Single, true));
    }

    #[test]
    fn offers_that_nobody_takes_are_given_up() {
        let chooser = &mut Chooser::starting_with(Way::Single);
        assert_eq!(singles(chooser, 500, 2.0, None), usize::from(MAX_MISSES));
        assert!(singles(chooser, 10_000, 2.0, None) < 25);
    }
}
