//! Rare events: the device's, the connection manager's, and timers.

use std::time::{Duration, Instant};

use fabric_core::{ErrorKind, Fault};
use fabric_engine::carrier::{Cause, ConnectionId, End};

use super::connection::Stage;
use super::worker::Worker;
use crate::device::Notice;

/// A round of probes takes so many connections at a time, so that it holds no poll up and leaves room for traffic.
const PROBE_BATCH: usize = 32;
const PROBE_PAUSE: Duration = Duration::from_micros(500);

impl Worker {
    /// Gets the timer's file descriptor now, since a process that has run out must still time its requests.
    pub(super) fn start_timer(&mut self) {
        self.has_progress_thread = self.timer.set(Duration::ZERO);
        self.is_timed = true;
    }

    #[inline(always)]
    pub(super) fn needs_tending(&self) -> bool {
        self.is_roused | (self.is_timed & !self.timer.is_set())
    }

    #[cold]
    pub(super) fn tend(&mut self) {
        self.is_roused = false;
        self.post_gathered();
        for notice in self.device_events.take() {
            self.take_notice(notice);
        }
        // Before the completions, because a disconnection says more than the failures that it causes.
        while let Some((cm_id, event)) = self.manager.next(&self.port) {
            self.take_event(cm_id, event);
        }
        while self.reap() {}
        let now = Instant::now();
        if self.next_review.is_some_and(|review| review <= now) {
            self.review_deadlines(now);
        }
        if self.open_port.config.keepalive.is_some_and(|interval| self.last_probes + interval <= now) {
            self.last_probes = now;
            self.next_probe.get_or_insert(0);
        }
        self.wake_peers(now);
        self.watch_channel(now);
        self.next_probe = self.next_probe.and_then(|first| self.probe(first));
        self.advance_waiting();
        self.end_failing();
        self.set_timer();
    }

    pub(super) fn set_timer(&mut self) {
        let keepalive = self.open_port.config.keepalive.filter(|_| !self.by_pair.is_empty());
        let probes = keepalive.map(|interval| self.last_probes + interval);
        let until = |moment: Instant| moment.saturating_duration_since(Instant::now());
        let round = self.next_probe.map(|_| PROBE_PAUSE);
        let waking = self.waking.next_time().map(until);
        let waits = [self.next_review.map(until), probes.map(until), waking, round, self.manager.repeat()];
        let wait = waits.into_iter().flatten().min();
        // Without a timer or a thread, every poll looks at the time and the events instead.
        self.is_timed = wait.is_some() || !self.has_progress_thread;
        if let Some(wait) = wait {
            _ = self.timer.set(wait);
        }
    }

    fn take_notice(&mut self, notice: Notice) {
        let fatal = |what: &str, event| {
            Fault::new(ErrorKind::NoDevice, format!("{} has had a fatal error{what}", self.port.device)).cause(event)
        };
        let shared = self.shape.shared.as_ref().map_or(0, |shared| shared.identity());
        let queues = [self.shape.sends.identity(), self.shape.receives.identity(), shared];
        match notice {
            _ if self.is_broken() => {}
            Notice::Fatal(event) => self.break_down(fatal("", event)),
            Notice::QueueBroken(queue, event) if queues.contains(&queue) => {
                self.break_down(fatal(" in a queue of this endpoint", event));
            }
            // The connections are left to their retries, which outlast a flap.
            Notice::PortDown(port) if port == self.port.number => {
                let fault = Fault::new(ErrorKind::NetworkDown, format!("{} has gone down", self.port));
                self.outage = Some(End::new(Cause::Unreachable, fault));
            }
            Notice::PortChanged(port) if port == self.port.number => match self.open_port.port() {
                Ok(port) => (self.port, self.outage) = (port, None),
                Err(error) => self.outage = Some(End::new(Cause::Unreachable, error.into_fault())),
            },
            Notice::PairBroken(number, event) => {
                if let Some(&id) = self.by_pair.get(&number)
                    && self.connections[id].main.as_ref().is_some_and(|lane| lane.pair.number == number)
                {
                    let fault = Fault::new(ErrorKind::Io, "is lost: the queue pair to it has failed").cause(event);
                    self.lose(id, Cause::Unreachable, fault);
                }
            }
            _ => {}
        }
    }

    fn is_broken(&self) -> bool {
        self.outage.as_ref().is_some_and(|end| end.cause == Cause::Fatal)
    }

    /// Nothing will work on this endpoint again.
    #[cold]
    pub(super) fn break_down(&mut self, fault: Fault) {
        if self.is_broken() {
            return;
        }
        let mut lost = fault.clone();
        lost.reason = format!("is lost: {}", fault.reason);
        for id in self.connections.ids() {
            self.lose(id, Cause::Fatal, lost.clone());
        }
        self.outage = Some(End::new(Cause::Fatal, fault));
    }

    fn review_deadlines(&mut self, now: Instant) {
        self.next_review = None;
        for id in self.connections.ids() {
            let connection = &self.connections[id];
            match connection.deadline.filter(|_| connection.stage == Stage::Connecting) {
                Some(deadline) if deadline <= now => {
                    let reason = format!("has not answered {} within {:?}", self.port, self.patience);
                    self.lose(id, Cause::Unreachable, Fault::new(ErrorKind::TimedOut, reason));
                }
                Some(deadline) => self.next_review = Some(self.next_review.map_or(deadline, |next| next.min(deadline))),
                None => {}
            }
        }
    }

    /// A host that dies does not disconnect, and only a request to it finds that out. Says where to go on.
    fn probe(&mut self, first: usize) -> Option<usize> {
        let end = first + PROBE_BATCH;
        for id in (first..end).map(|index| ConnectionId(index as u32)) {
            let Some(connection) = self.connections.get_mut(id).filter(|it| it.stage == Stage::Ready) else { continue };
            let Some(lane) = &connection.main else { continue };
            let is_idle = lane.posted == connection.last_seen;
            if is_idle && self.outbox.has_room(lane) {
                connection.add_probe(&mut self.outbox, false);
            }
            connection.last_seen = connection.main.as_ref().map_or(0, |lane| lane.posted);
            if is_idle {
                connection.slim();
            }
            self.inbox.review(&mut connection.allotment, &mut connection.credit);
            self.post_chain(id);
            self.advance(id);
        }
        (end < self.connections.capacity()).then_some(end)
    }
}
