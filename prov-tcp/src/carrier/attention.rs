//! Where a poll looks first. Reading a connection that keeps having input saves asking epoll about it.

use std::time::{Duration, Instant};

use super::TcpCarrier;

/// How many turns in a row make a connection the favourite.
const FAVOURITE_STREAK: u32 = 8;

/// After this many with no sleep between them, epoll stops watching it, which spares each of its packets a call-back.
const UNWATCHED_STREAK: u32 = 64;

/// How often the other connections are looked at while there is a favourite, and the listener when
/// there are no others.
const SWEEP_INTERVAL: Duration = Duration::from_micros(3);
const LISTENER_INTERVAL: Duration = Duration::from_micros(50);

#[derive(Default)]
pub(super) struct Attention {
    latest: usize,
    streak: u32,
    /// Whether the favourite has been taken out of epoll.
    is_unwatched: bool,
    /// `None` is at once.
    sweep_at: Option<Instant>,
}

impl Attention {
    #[inline]
    pub fn favourite(&self) -> Option<usize> {
        (self.streak >= FAVOURITE_STREAK).then_some(self.latest)
    }

    /// While the application is waiting for the favourite's input the rest waits too, but not for ever.
    #[inline]
    pub fn is_sweep_due(&self, now: Instant, favourite_had_input: bool) -> bool {
        self.sweep_at.is_none_or(|at| now >= if favourite_had_input { at + LISTENER_INTERVAL } else { at })
    }

    pub fn sweep_next(&mut self) {
        self.sweep_at = None;
    }

    pub fn plan_sweep(&mut self, now: Instant, connections: usize) {
        self.sweep_at = match (self.favourite(), connections) {
            (None, 0) | (Some(_), 1) => Some(now + LISTENER_INTERVAL),
            (Some(_), _) => Some(now + SWEEP_INTERVAL),
            (None, _) => None,
        };
    }

    /// The connection has ended.
    pub fn forget(&mut self, key: usize) {
        if self.latest == key {
            *self = Self::default();
        }
    }
}

impl TcpCarrier {
    #[inline]
    pub(super) fn note_input(&mut self, key: usize) {
        if self.attention.latest != key && self.watch_all() {
            self.attention = Attention { latest: key, ..Attention::default() };
        }
        let (attention, connection) = (&mut self.attention, &self.connections[key]);
        if attention.latest == key && !attention.is_unwatched {
            attention.streak = attention.streak.saturating_add(1);
            if attention.streak >= UNWATCHED_STREAK && !connection.watches_for_room {
                self.poller.remove(&connection.socket);
                attention.is_unwatched = true;
            }
        }
    }

    /// Puts the favourite back into epoll. After `false` the kernel had no memory for that, and it
    /// is still read by every poll.
    pub(super) fn watch_all(&mut self) -> bool {
        let attention = &mut self.attention;
        if attention.is_unwatched {
            let connection = &self.connections[attention.latest];
            attention.is_unwatched =
                self.poller.add(&connection.socket, attention.latest, connection.watches_for_room).is_err();
        }
        if !attention.is_unwatched {
            attention.streak = attention.streak.min(FAVOURITE_STREAK);
        }
        !attention.is_unwatched
    }
}
