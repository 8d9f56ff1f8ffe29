//! Rare events: the device's, the switchboard's, and timers.

use std::time::{Duration, Instant};

use fabric_core::{ErrorKind, Fault};

use super::VerbsTransport;
use super::link::{LinkId, Stage};
use crate::attention::Notice;
use crate::{announce, name};

/// How soon a copied frame that found no room is tried again, if the application makes no call.
const STALL_RETRY: Duration = Duration::from_millis(5);

/// A round of probes takes so many links at a time, so that it holds no poll up and leaves room for traffic.
const PROBE_BATCH: usize = 32;
const PROBE_PAUSE: Duration = Duration::from_micros(500);

impl VerbsTransport {
    #[inline(always)]
    pub(super) fn needs_tending(&self) -> bool {
        self.attention.is_raised() | (self.is_timed & !self.attention.alarm.is_set())
    }

    #[cold]
    pub(super) fn tend(&mut self) {
        self.post_gathered();
        self.attention.take().into_iter().for_each(|notice| self.take_notice(notice));
        self.reap();
        while let Some((call, event)) = self.switchboard.next(&self.port) {
            self.take_event(call, event);
        }
        let now = Instant::now();
        if self.next_review.is_some_and(|review| review <= now) {
            self.review_deadlines(now);
        }
        if self.site.config.keepalive.is_some_and(|interval| self.last_probes + interval <= now) {
            self.last_probes = now;
            self.next_probe.get_or_insert(0);
        }
        self.next_probe = self.next_probe.and_then(|first| self.probe(first));
        self.advance_waiting();
        self.close_failed();
        self.set_timer();
    }

    pub(super) fn set_timer(&mut self) {
        let probes = self.site.config.keepalive.filter(|_| !self.links.is_empty()).map(|wait| self.last_probes + wait);
        let until = |moment: Instant| moment.saturating_duration_since(Instant::now());
        let owes_a_copy = |&id: &usize| self.links[id].backlog.iter().any(|outgoing| !outgoing.is_lent());
        let stall = self.waiting.iter().any(owes_a_copy).then_some(STALL_RETRY);
        let round = self.next_probe.map(|_| PROBE_PAUSE);
        let waits = [self.next_review.map(until), probes.map(until), round, stall, self.switchboard.repeat()];
        // If the alarm cannot be set, every poll looks at the time instead.
        self.is_timed = waits.into_iter().flatten().min().map(|wait| self.attention.alarm.set(wait)).is_some();
    }

    fn take_notice(&mut self, notice: Notice) {
        let fatal = |what: &str, event| {
            Fault::new(ErrorKind::NoDevice, format!("{} has had a fatal error{what}", self.port.device)).cause(event)
        };
        let queues = [self.shape.sends.identity(), self.shape.receives.identity(), self.shared.identity()];
        match notice {
            Notice::Fatal(event) => self.break_down(fatal("", event)),
            Notice::QueueBroken(queue, event) if queues.contains(&queue) => {
                self.break_down(fatal(" in a queue of this endpoint", event));
            }
            Notice::PortDown(port) if port == self.port.number && !self.is_broken => {
                self.fail_all(Fault::new(ErrorKind::NetworkDown, format!("{} has gone down", self.port)));
            }
            Notice::PortChanged(port) if port == self.port.number && !self.is_broken => match self.site.port() {
                Ok(port) => (self.port, self.outage) = (port, None),
                Err(error) => self.fail_all(error.into_fault()),
            },
            Notice::PairBroken(number, event) => {
                let is_main = |&&id: &&usize| self.links[id].main.as_ref().is_some_and(|it| it.pair.number == number);
                if let Some(&id) = self.by_pair.get(&number).filter(is_main) {
                    self.lose(id, Fault::new(ErrorKind::Io, "is lost: the queue pair to it has failed").cause(event));
                }
            }
            _ => {}
        }
    }

    /// Nothing will work on this endpoint again.
    #[cold]
    pub(super) fn break_down(&mut self, fault: Fault) {
        if !std::mem::replace(&mut self.is_broken, true) {
            self.fail_all(fault);
        }
    }

    fn fail_all(&mut self, fault: Fault) {
        let mut lost = fault.clone();
        lost.reason = format!("is lost: {}", fault.reason);
        self.link_ids().into_iter().for_each(|id| self.lose(id, lost.clone()));
        self.outage = Some(fault.into());
    }

    fn review_deadlines(&mut self, now: Instant) {
        for id in self.link_ids() {
            if self.links[id].deadline.is_some_and(|deadline| deadline <= now) {
                let is_caller = self.links[id].stage == Stage::Accepting;
                let patience = self.patience.filter(|_| !is_caller).unwrap_or(self.longest_call);
                let reason = format!("has not answered {} within {patience:?}", self.port);
                if is_caller {
                    announce(format_args!("drops a caller: {} {reason}", name::describe(&self.links[id].address)));
                }
                self.lose(id, Fault::new(ErrorKind::TimedOut, reason));
            }
        }
        self.next_review = self.links.iter().filter(|(_, it)| it.is_alive()).filter_map(|(_, it)| it.deadline).min();
    }

    /// A host that dies says no goodbye, and only a request to it finds that out. Gives the link to go on with.
    fn probe(&mut self, first: LinkId) -> Option<LinkId> {
        let end = first + PROBE_BATCH;
        for id in first..end {
            let Some(link) = self.links.get_mut(id).filter(|link| link.stage == Stage::Ready) else { continue };
            let Some(lane) = &mut link.main else { continue };
            let is_idle = lane.posted == link.last_seen;
            if is_idle && self.outbox.has_room(lane) {
                self.outbox.add_probe(lane, false);
            }
            link.last_seen = lane.posted;
            if is_idle {
                link.slim();
            }
            self.post_chain(id);
        }
        (end < self.links.capacity()).then_some(end)
    }

    pub(super) fn link_ids(&self) -> Vec<usize> {
        self.links.iter().map(|(id, _)| id).collect()
    }
}
