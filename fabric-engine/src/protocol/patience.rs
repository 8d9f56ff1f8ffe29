//! How long a closing endpoint waits for a peer that takes nothing.

use std::time::{Duration, Instant};

/// A connection that ends or begins changes what the peer lacks for this long, whether or not bytes get through.
const SETTLING: Duration = Duration::from_secs(1);
/// What a connection gets to prove itself, if it is settling when the time is up.
const GRACE: Duration = Duration::from_secs(2);

/// One look at a peer.
#[derive(Clone, Copy, Default)]
pub(super) struct Look {
    pub(super) lacks: [usize; 3],
    /// How much of the stream its host is known to have taken.
    pub(super) delivered: u64,
    /// That of its connection, if it has one.
    pub(super) term: Option<u32>,
}

pub(super) struct Patience {
    pub(super) last: Look,
    /// When the peer last took something.
    pub(super) since: Instant,
    settles_at: Instant,
    grace_ends: Option<Instant>,
}

impl Patience {
    pub(super) fn new(term: Option<u32>, now: Instant) -> Self {
        Self { last: Look { term, ..Look::default() }, since: now, settles_at: now, grace_ends: None }
    }

    /// Whether the peer has taken something since the last look, or has only now come to lack something.
    pub(super) fn has_moved(&mut self, look: Look, now: Instant) -> bool {
        // A handshake winds `delivered` back and then forward again.
        let delivered = look.delivered.max(self.last.delivered);
        let last = std::mem::replace(&mut self.last, Look { delivered, ..look });
        if look.term != last.term {
            self.settles_at = now + SETTLING;
        }
        look.delivered > last.delivered || look.lacks != last.lacks && (now >= self.settles_at || last.lacks == [0; 3])
    }

    pub(super) fn renew(&mut self, now: Instant) {
        (self.since, self.grace_ends) = (now, None);
    }

    pub(super) fn has_run_out(&mut self, timeout: Duration, now: Instant) -> bool {
        let grace = if now < self.settles_at { GRACE } else { Duration::ZERO };
        now >= self.since + timeout && now >= *self.grace_ends.get_or_insert(now + grace)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many tenths of a second a timeout of 10 s runs out, given the look at each tenth.
    fn wait(look: impl Fn(u32) -> Look) -> u32 {
        let start = Instant::now();
        let mut patience = Patience::new(look(0).term, start);
        let has_run_out = |&tenth: &u32| {
            let now = start + Duration::from_millis(100) * tenth;
            if patience.has_moved(look(tenth), now) {
                patience.renew(now);
            }
            patience.has_run_out(Duration::from_secs(10), now)
        };
        (0..10_000).find(has_run_out).expect("it waits for ever")
    }

    fn connected(term: u32, undelivered: u32) -> Look {
        Look { lacks: [0, 0, undelivered as usize], delivered: 0, term: Some(term) }
    }

    const CUT_OFF: Look = Look { lacks: [3, 0, 0], delivered: 0, term: None };

    fn flapping(tenth: u32) -> Look {
        if tenth.is_multiple_of(5) { CUT_OFF } else { Look { delivered: 1, ..connected(tenth / 5, 9000 - tenth % 5) } }
    }

    #[test]
    fn the_timeout_counts_from_the_last_bytes_that_moved() {
        assert_eq!(wait(|tenth| connected(0, 9000 - tenth.min(300))), 400);
    }

    #[test]
    fn a_connection_that_ends_or_begins_is_no_progress() {
        assert_eq!(wait(|tenth| if tenth < 50 { connected(0, 9000) } else { CUT_OFF }), 100);
        assert_eq!(wait(|tenth| if tenth < 50 { CUT_OFF } else { connected(1, 9000) }), 100);
        assert_eq!(wait(flapping), 121);
    }

    #[test]
    fn acknowledgements_count_however_often_the_connection_changes() {
        assert_eq!(wait(|tenth| Look { delivered: tenth.min(300).into(), ..flapping(tenth) }), 420);
    }

    #[test]
    fn a_connection_of_the_last_moment_may_prove_itself() {
        assert_eq!(wait(|tenth| if tenth < 99 { CUT_OFF } else { connected(1, 9000 - tenth.min(300)) }), 400);
    }
}
