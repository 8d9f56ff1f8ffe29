//! What is due at a time rather than on an event. Polls do it, and the timer's flush when there are none.

use std::time::{Duration, Instant};

use fabric_core::{ErrorKind, Fault};
use fabric_engine::Timer;
use fabric_engine::carrier::{Cause, End};
use rustix::net::sockopt;

use super::TcpCarrier;
use super::connection::State;
use crate::socket;

/// A connection that has had no input for this long is at rest, and acknowledges what it has.
const REST: Duration = Duration::from_millis(1);

/// How long the timer leaves a chore to the application's polls, which thereby keep it from ever firing.
const GRACE: Duration = Duration::from_millis(4);

/// How often a connection that is in use is checked for silence, and for memory to give back.
const REVIEW_INTERVAL: Duration = Duration::from_millis(200);

/// How soon a blocked socket is tried again while nobody polls. The delay doubles without progress.
const FIRST_RETRY: Duration = Duration::from_micros(500);
const LAST_RETRY: Duration = Duration::from_millis(16);

/// How long the listener pauses when there is no descriptor to accept with.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A connection's part in the chores.
#[derive(Default)]
pub(super) struct Upkeep {
    /// Whether it is in the list of that name.
    is_receiving: bool,
    is_in_use: bool,
    /// Whether the kernel has been asked to send its own acknowledgement since the last input.
    is_prompted: bool,
    /// How much had been received at the last look for rest, and received and written at the last review.
    received_at_look: u64,
    received_at_review: u64,
    written_at_review: u64,
    /// After how many reviews in a row with no word from the other host its rail is given up, or 0, and how many there were.
    patience: u8,
    silent_reviews: u8,
}

impl Upkeep {
    /// Returns whether it had none.
    pub fn set_patience(&mut self, patience: Duration) -> bool {
        std::mem::replace(&mut self.patience, patience.div_duration_f32(REVIEW_INTERVAL).round().max(1.0) as u8) == 0
    }
}

/// `receiving` and `in_use` may still hold connections that have been closed.
pub(super) struct Chores {
    timer: Timer,
    receiving: Vec<usize>,
    rest_at: Option<Instant>,
    in_use: Vec<usize>,
    review_at: Option<Instant>,
    blocked: Vec<usize>,
    retry_at: Option<Instant>,
    retry_delay: Duration,
    listen_at: Option<Instant>,
    /// The first of those times.
    due: Option<Instant>,
}

impl Chores {
    pub fn new(timer: Timer) -> Self {
        let (receiving, in_use, blocked, [rest_at, review_at, retry_at, listen_at, due]) = Default::default();
        Self {
            timer,
            receiving,
            rest_at,
            in_use,
            review_at,
            blocked,
            retry_at,
            retry_delay: FIRST_RETRY,
            listen_at,
            due,
        }
    }

    #[inline(always)]
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Where there is no timer to be had, every flush looks at the clock.
    #[inline(always)]
    pub fn have_expired(&self) -> bool {
        self.due.is_some() && !self.timer.is_set()
    }

    /// A connection has been written or read.
    #[inline(always)]
    pub fn note_use(&mut self, key: usize, upkeep: &mut Upkeep) {
        if !upkeep.is_in_use {
            upkeep.is_in_use = true;
            self.in_use.push(key);
            if self.review_at.is_none() {
                self.review_at = Some(Instant::now() + REVIEW_INTERVAL);
                self.plan(GRACE);
            }
        }
    }

    /// A connection has a frame to acknowledge.
    #[inline(always)]
    pub fn note_frame(&mut self, key: usize, upkeep: &mut Upkeep) {
        if !upkeep.is_receiving {
            (upkeep.is_receiving, upkeep.is_prompted) = (true, false);
            self.receiving.push(key);
            if self.rest_at.is_none() {
                let at = *self.rest_at.insert(Instant::now() + REST);
                // Moving the timer would delay this very frame. Without polls, the next review does this too.
                if self.review_at.is_some() && self.timer.is_set() {
                    self.due = self.due.min(Some(at));
                } else {
                    self.plan(GRACE);
                }
            }
        }
    }

    pub fn note_blocked(&mut self, key: usize) {
        self.blocked.push(key);
        self.note_progress();
        self.postpone_retry(Instant::now());
    }

    pub fn note_unblocked(&mut self, key: usize) {
        self.blocked.retain(|&blocked| blocked != key);
        if self.blocked.is_empty() {
            self.retry_at = None;
            self.plan(GRACE);
        }
    }

    /// A socket has taken bytes.
    #[inline(always)]
    pub fn note_progress(&mut self) {
        self.retry_delay = FIRST_RETRY;
    }

    /// Returns whether any connection is blocked. While the application polls, the timer need not fire for it.
    #[inline]
    pub fn postpone_retry(&mut self, now: Instant) -> bool {
        if !self.blocked.is_empty() {
            self.retry_at = Some(now + self.retry_delay);
            self.plan(GRACE);
        }
        !self.blocked.is_empty()
    }

    pub fn plan_listening(&mut self) {
        self.listen_at = Some(Instant::now() + ACCEPT_PAUSE);
        self.plan(GRACE);
    }

    #[cold]
    fn plan(&mut self, grace: Duration) {
        let first = |times: &[Option<Instant>]| times.iter().flatten().min().copied();
        let patient = first(&[self.rest_at, self.review_at, self.listen_at]);
        self.due = first(&[patient, self.retry_at]);
        self.timer.cancel();
        if let Some(at) = first(&[patient.map(|at| at + grace), self.retry_at]) {
            let _ = self.timer.set(at.saturating_duration_since(Instant::now()));
        }
    }
}

impl TcpCarrier {
    #[cold]
    pub(super) fn do_chores_unpolled(&mut self) {
        self.do_chores(Instant::now(), false);
    }

    #[cold]
    pub(super) fn do_chores(&mut self, now: Instant, is_polled: bool) {
        let has_come = |at: &mut Instant| *at <= now;
        if self.chores.retry_at.take_if(has_come).is_some() {
            self.chores.retry_delay = (self.chores.retry_delay * 2).min(LAST_RETRY);
            // A push removes its own entry at most.
            for index in (0..self.chores.blocked.len()).rev() {
                self.push(self.chores.blocked[index]);
            }
            self.chores.postpone_retry(now);
        }
        if self.chores.rest_at.take_if(has_come).is_some() {
            let mut receiving = std::mem::take(&mut self.chores.receiving);
            receiving.retain(|&key| !self.acknowledge_at_rest(key, is_polled));
            self.chores.rest_at = (!receiving.is_empty()).then(|| now + REST);
            self.chores.receiving = receiving;
        }
        if self.chores.review_at.take_if(has_come).is_some() {
            let mut in_use = std::mem::take(&mut self.chores.in_use);
            in_use.retain(|&key| !self.review(key));
            self.chores.review_at = (!in_use.is_empty()).then(|| now + REVIEW_INTERVAL);
            self.chores.in_use = in_use;
        }
        if self.chores.listen_at.take_if(has_come).is_some() {
            self.unpause_listener();
        }
        self.chores.plan(if is_polled { GRACE } else { Duration::ZERO });
    }

    /// Returns `false` if the connection must be looked at again.
    fn acknowledge_at_rest(&mut self, key: usize, is_polled: bool) -> bool {
        let Some(connection) = self.connections.get_mut(key).filter(|it| it.upkeep.is_receiving) else { return true };
        let (upkeep, received) = (&mut connection.upkeep, connection.inbound.received());
        if std::mem::replace(&mut upkeep.received_at_look, received) != received {
            upkeep.is_prompted = false;
            if is_polled {
                return false;
            }
        }
        // A stream that stops within a frame has only paused, and a later frame will bring this back.
        let is_needed = connection.inbound.has_untold_frame() && connection.inbound.is_between_frames();
        if is_needed && !std::mem::replace(&mut upkeep.is_prompted, true) {
            // If the sender has died, any data makes its host drop what it still holds. That may only be waiting
            // for TCP's acknowledgement, which therefore goes first.
            let _ = sockopt::set_tcp_quickack(&connection.socket, true);
            return false;
        }
        upkeep.is_receiving = false;
        if is_needed {
            self.send_ack(key);
        }
        true
    }

    /// Returns `false` if the connection is still in use.
    ///
    /// Keepalive finds a silent host only while nothing is on the way, and `TCP_USER_TIMEOUT` would also give up a
    /// peer that merely does not read. The host of such a peer answers probes.
    fn review(&mut self, key: usize) -> bool {
        let Some(connection) = self.connections.get_mut(key).filter(|it| it.upkeep.is_in_use && it.is_open()) else {
            return true;
        };
        let (received, written) = (connection.inbound.received(), connection.outbound.written());
        let has_received = std::mem::replace(&mut connection.upkeep.received_at_review, received) != received;
        let has_written = std::mem::replace(&mut connection.upkeep.written_at_review, written) != written;
        if has_received {
            connection.upkeep.silent_reviews = 0;
            return false;
        }
        // The rest of a frame may be waiting for this side's window, and then only a write here finds a dead rail soon.
        let is_starved = connection.upkeep.patience > 0
            && !connection.inbound.is_between_frames()
            && socket::events(&connection.socket).is_empty();
        if !has_written && !is_starved {
            connection.inbound.tidy();
            connection.outbound.tidy(&mut self.pool);
            if connection.state == State::Open && socket::undelivered(&connection.socket) == Ok(0) {
                (connection.upkeep.is_in_use, connection.upkeep.silent_reviews) = (false, 0);
                return true;
            }
        }
        let (silence, is_unanswered) = socket::silence(&connection.socket);
        let Upkeep { patience, silent_reviews, .. } = &mut connection.upkeep;
        *silent_reviews = if silence < REVIEW_INTERVAL / 2 { 0 } else { silent_reviews.saturating_add(1) };
        if is_unanswered && silence >= self.peer_timeout {
            self.stop(key, self.silent(key));
        } else if is_unanswered && *patience > 0 && silent_reviews >= patience {
            let reason = format!("{} has not answered for {} ms", connection.remote, silence.as_millis());
            self.stop(key, End::new(Cause::Unreachable, Fault::new(ErrorKind::TimedOut, reason)));
        } else if is_starved && socket::undelivered(&connection.socket) == Ok(0) {
            self.send_ack(key);
        }
        false
    }
}
