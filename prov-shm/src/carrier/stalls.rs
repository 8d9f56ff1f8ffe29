//! Accesses whose target makes no call. It is interrupted, and its progress thread answers them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fabric_engine::carrier::{ConnectionId, Sink};

use super::ShmCarrier;

/// A target that has neither read nor written for this long is taken to be computing.
const PATIENCE: Duration = Duration::from_micros(200);

/// The application's last poll may take an interrupt, so it is repeated, at intervals that double up to this one.
const MAX_PATIENCE: Duration = Duration::from_millis(200);

/// How often the engine is asked whether a connection that moves has an access left.
const REVIEW_PERIOD: Duration = Duration::from_millis(10);

/// A connection on which an access waits for its answer.
pub(super) struct Awaited {
    connection: ConnectionId,
    /// How many lines had moved either way at the last look.
    lines: u64,
    /// When to interrupt, unless that changes.
    deadline: Instant,
    patience: Duration,
    next_review: Instant,
}

impl ShmCarrier {
    /// Starts to watch for a stall.
    #[cold]
    pub(super) fn await_answer(&mut self, connection: ConnectionId) {
        let Some(lines) = self.lines_moved(connection) else { return };
        self.set_awaited(connection, true);
        let now = Instant::now();
        let (deadline, next_review) = (now + PATIENCE, now + REVIEW_PERIOD);
        self.awaited.push(Awaited { connection, lines, deadline, patience: PATIENCE, next_review });
        self.schedule_chores();
    }

    pub(super) fn interrupt_stalled(&mut self, sink: &impl Sink) {
        let (now, mut awaited) = (Instant::now(), std::mem::take(&mut self.awaited));
        awaited.retain_mut(|it| {
            let is_awaited = self.look_at(it, now, sink);
            self.set_awaited(it.connection, is_awaited);
            is_awaited
        });
        self.awaited = awaited;
    }

    pub(super) fn forget_stall(&mut self, connection: ConnectionId) {
        self.awaited.retain(|it| it.connection != connection);
    }

    /// Returns whether it needs another look.
    fn look_at(&mut self, it: &mut Awaited, now: Instant, sink: &impl Sink) -> bool {
        let Some(lines) = self.lines_moved(it.connection) else { return false };
        if lines != it.lines {
            (it.lines, it.patience, it.deadline) = (lines, PATIENCE, now + PATIENCE);
        }
        if now < it.deadline.min(it.next_review) {
            return true;
        }
        it.next_review = now + REVIEW_PERIOD;
        let is_awaited = sink.awaits_answer(it.connection);
        if is_awaited && it.deadline <= now {
            self.interrupt(it.connection);
            it.patience = MAX_PATIENCE.min(it.patience * 2);
            it.deadline = now + it.patience;
        }
        is_awaited
    }

    /// How long it is until the next interrupt is due.
    pub(super) fn next_stall(&self) -> Option<Duration> {
        Some(self.awaited.iter().map(|it| it.deadline).min()?.saturating_duration_since(Instant::now()))
    }

    /// Wakes the peer's progress thread.
    #[cold]
    pub(super) fn interrupt(&self, connection: ConnectionId) {
        if let Some(Some(sender)) = self.senders.get(connection.index()) {
            self.manager.interrupt(sender.outbound.lane().opposite_controls().sender.0.interrupt_number.load(Relaxed));
        }
    }

    fn lines_moved(&mut self, connection: ConnectionId) -> Option<u64> {
        Some(self.inbounds.of(connection)?.lines_read() + self.sender(connection)?.outbound.lines_read())
    }

    fn set_awaited(&mut self, connection: ConnectionId, is_awaited: bool) {
        if let Some(sender) = self.sender(connection) {
            sender.is_awaited = is_awaited;
        }
    }
}
