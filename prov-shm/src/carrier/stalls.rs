//! Accesses whose target makes no call. It is interrupted, and its progress thread answers them.

use std::time::{Duration, Instant};

use fabric_engine::carrier::{ConnectionId, Sink};

use super::ShmCarrier;

/// A target that has neither read nor written for this long is taken to be computing.
const PATIENCE: Duration = Duration::from_micros(200);

/// The application's last poll may take an interrupt, so it is repeated, at intervals that double. A target that
/// does nothing after so many is stopped, and finds them when it runs again.
const MAX_INTERRUPTS: u32 = 8;

/// A connection on which an access waits for its answer.
pub(super) struct Awaited {
    connection: ConnectionId,
    /// How many lines had moved either way at the last look.
    lines: u64,
    /// How many have been sent since that changed, and when the next is due.
    interrupts: u32,
    deadline: Instant,
}

impl Awaited {
    fn new(connection: ConnectionId, lines: u64, now: Instant) -> Self {
        Self { connection, lines, interrupts: 0, deadline: now + PATIENCE }
    }
}

impl ShmCarrier {
    /// Starts to watch for a stall.
    #[cold]
    pub(super) fn await_answer(&mut self, connection: ConnectionId) {
        let Some(lines) = self.lines_moved(connection) else { return };
        self.set_awaited(connection, true);
        self.awaited.push(Awaited::new(connection, lines, Instant::now()));
        self.schedule_chores();
    }

    pub(super) fn interrupt_stalled(&mut self, sink: &impl Sink) {
        let (now, mut awaited) = (Instant::now(), std::mem::take(&mut self.awaited));
        awaited.retain_mut(|it| {
            let is_awaited = sink.awaits_answer(it.connection) && self.look_at(it, now);
            self.set_awaited(it.connection, is_awaited);
            is_awaited
        });
        self.awaited = awaited;
    }

    pub(super) fn forget_stall(&mut self, connection: ConnectionId) {
        self.awaited.retain(|it| it.connection != connection);
    }

    /// Returns whether it needs another look.
    fn look_at(&mut self, it: &mut Awaited, now: Instant) -> bool {
        let Some(lines) = self.lines_moved(it.connection) else { return false };
        if lines != it.lines {
            *it = Awaited::new(it.connection, lines, now);
        } else if let Some(inbound) = self.inbounds.of(it.connection).filter(|_| it.deadline <= now) {
            inbound.lane().controls().interrupt_sender();
            it.interrupts += 1;
            it.deadline = now + PATIENCE * (1 << it.interrupts);
        }
        it.interrupts < MAX_INTERRUPTS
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
