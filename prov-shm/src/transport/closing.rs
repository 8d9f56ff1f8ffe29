//! Closing: a wait for what has not yet been put where it outlasts this process.

use fabric_core::log;
use fabric_core::sync::{Deadline, wait_readable};
use fabric_engine::LINGER;
use fabric_engine::transport::PeerId;

use super::ShmTransport;
use super::upkeep::{RETRY_PERIOD, each};
use crate::doorbell::Drowse;
use crate::inbound::Inbound;
use crate::lane::Farewell;
use crate::outbound::Outbound;
use crate::switchboard::Line;

impl ShmTransport {
    /// What is in a lane that was handed over is safe already. This waits for the rest.
    pub(super) fn finish_sending(&mut self, deadline: Deadline) {
        while self.linger(Outbound::has_loan, deadline) {}
        for link in each(&mut self.links) {
            if let Some(undelivered) = link.undelivered.as_ref().filter(|it| it.absence.is_none())
                && link.outbound.is_unread()
            {
                log::announce(format_args!(
                    "{} closes, and what it held for {} is lost: too many first sends await receivers that do not poll\n  \
                     remedy: raise ulimit -n and net.core.somaxconn, or wait for a send's completion before closing",
                    self.switchboard.address(),
                    undelivered.address
                ));
            }
        }
        self.hang_up();
    }

    /// Sleeps a little if a lane that `waits` picks, or one that has not been handed over, has a peer
    /// that may still read. Returns `false` if none has, or time is up.
    pub(super) fn linger(&mut self, waits: fn(&Outbound) -> bool, deadline: Deadline) -> bool {
        self.armed = false;
        self.switchboard.service();
        // A peer that is closing too must not wait for this one to read.
        let lines = &self.switchboard.lines;
        let unadopted =
            lines.offering(|_| true).into_iter().filter_map(|line| Some(&lines.get(line)?.lane.as_ref()?.0));
        self.inbound.iter().map(Inbound::lane).chain(unadopted).for_each(|lane| lane.controls().close());
        for line in self.switchboard.lines.ended() {
            self.note_last_visit(line);
            self.note_departure(line);
            self.close_if_unused(line);
        }
        self.deliver_lanes();
        let mut unfinished = false;
        for link in each(&mut self.links) {
            let gone = link.line.map_or(link.undelivered.is_none(), |line| self.switchboard.lines.has_ended(line));
            let is_leaving = link.outbound.lane().controls().farewell() == Some(Farewell::Suspended);
            if gone || link.outbound.corrupt().is_some() || link.outbound.lane().controls().is_closed() {
                link.outbound.give_up();
            } else if is_leaving || link.undelivered.is_some() {
                // A suspended peer keeps no lane, so what it has not read exists only here.
                let is_owed = link.outbound.is_unread();
                unfinished |= is_owed;
                if is_owed && link.undelivered.as_ref().is_some_and(|undelivered| undelivered.absence.is_some()) {
                    self.upkeep.extension = Some(Deadline::after(Some(LINGER)));
                }
            } else {
                unfinished |= waits(&link.outbound);
            }
            link.outbound.wake();
        }
        let deadline = self.upkeep.extension.unwrap_or(deadline);
        if !unfinished || deadline.has_passed() {
            return false;
        }
        if self.watch_for(Drowse::default(), (0..self.links.len() as u32).map(PeerId), waits) {
            let nap = deadline.remaining().map_or(RETRY_PERIOD, |left| left.min(RETRY_PERIOD));
            wait_readable(self.switchboard.descriptor(), Deadline::after(Some(nap)));
        }
        self.push_loans();
        true
    }

    /// A peer that was suspended may have come back and closed. It is waited for no more.
    fn note_last_visit(&mut self, line: Line) {
        let Some(connection) = self.switchboard.lines.get(line) else { return };
        let adopted = self.inbound.iter().find(|inbound| inbound.line == Some(line)).map(Inbound::lane);
        let lane = connection.lane.as_ref().map(|offer| &offer.0).or(adopted);
        if lane.is_some_and(|lane| lane.controls().farewell().is_none()) {
            for link in each(&mut self.links) {
                link.undelivered.take_if(|it| it.absence.is_some() && Some(&it.address) == connection.address());
            }
        }
    }

    /// A line that has ended would keep a lane from being handed over on a new one.
    fn close_if_unused(&mut self, line: Line) {
        if !self.links.iter().flatten().any(|link| link.line == Some(line)) {
            self.inbound.iter_mut().for_each(|inbound| _ = inbound.line.take_if(|carrier| *carrier == line));
            self.switchboard.close(line);
        }
    }
}
