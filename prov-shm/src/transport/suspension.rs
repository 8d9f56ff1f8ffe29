//! Leaving for a checkpoint and coming back, and waiting for a peer that does.
//!
//! Neither needs the peer to poll. The one that leaves says so in each lane and hangs up. Receivers
//! keep their place, senders keep their records, and each sender later copies those into a new lane.

use std::time::Instant;

use fabric_core::{Address, Fault, Result};
use fabric_engine::checkpoint::{Absence, Condition};
use fabric_engine::transport::{PeerId, Sink};

use super::{Link, Report, ShmTransport, Undelivered, peers};
use crate::doorbell::Drowse;
use crate::greeting::Terms;
use crate::lane::{Farewell, Lane, Lanes};
use crate::switchboard::Line;
use crate::sync;

impl Link {
    /// Whether the peer has said that it is suspended.
    pub(super) fn is_absent(&self) -> bool {
        let absence = self.undelivered.as_ref().and_then(|undelivered| undelivered.absence);
        absence.is_some_and(|(absence, _)| absence.is_announced())
    }
}

impl ShmTransport {
    /// The lanes that came or went by `line`.
    fn lanes_on(&self, line: Line, peer: PeerId) -> impl Iterator<Item = &Lane> {
        let link = self.links.get(peer.index()).and_then(Option::as_deref).filter(|link| link.line == Some(line));
        let inbound = self.inbound.of(peer).filter(|inbound| inbound.line == Some(line));
        inbound.into_iter().map(|inbound| inbound.lane()).chain(link.map(|link| link.outbound.lane()))
    }

    /// Closes a line that has ended, if that is because its peer is being suspended.
    pub(super) fn note_departure(&mut self, line: Line) {
        let Some((peer, address)) = self.switchboard.lines.party(line) else {
            return;
        };
        let said = self.lanes_on(line, peer).map(|lane| lane.controls().farewell()).collect::<Vec<_>>();
        let absence = Absence::announced(self.history.limit);
        if said.iter().all(|&said| said == Some(Farewell::Suspended))
            && let Err(error) = self.part((peer, &address), line, Some(absence))
        {
            self.switchboard.close(line);
            self.condemn(peer, error);
        }
    }

    /// Between polls: notes the peers that have left, so that their lanes go to them again.
    pub(super) fn note_departures(&mut self) {
        self.service_between_polls();
        for line in self.switchboard.lines.ended() {
            self.note_departure(line);
        }
        let is_leaving = |link: &Link| {
            link.line.is_some() && link.outbound.lane().controls().farewell() == Some(Farewell::Suspended)
        };
        self.upkeep.awaits_hang_up = self.links.iter().flatten().any(|link| is_leaving(link));
    }

    /// Closes `line`, and keeps what it carried for the next. The peer gets a link if it has none:
    /// handing that over is how this side learns that it is back, or gone.
    fn part(&mut self, (peer, address): (PeerId, &Address), line: Line, absence: Option<Absence>) -> Result<()> {
        if self.link(peer).is_none() {
            self.add_link(peer, Lane::private()?).line = Some(line);
        }
        if let Some(inbound) = self.inbound.of_mut(peer).filter(|inbound| inbound.line == Some(line)) {
            (inbound.line, inbound.process) = (None, None);
        }
        if let Some(link) = self.link(peer).filter(|link| link.line.is_none_or(|carrier| carrier == line)) {
            let absence = absence.map(|absence| (absence, Instant::now()));
            let absence = absence.or(link.undelivered.as_ref().and_then(|undelivered| undelivered.absence));
            link.line = None;
            link.undelivered =
                Some(Box::new(Undelivered { address: address.clone(), deed: None, absence, is_reunion: true }));
            self.upkeep.awaits_absent = true;
        }
        self.switchboard.close(line);
        Ok(())
    }

    /// Whether this side has all that a greeting takes for granted.
    pub(super) fn can_continue(&mut self, peer: PeerId, lane: &Lane, terms: &Terms) -> bool {
        let is_known = self.inbound.of(peer).is_some();
        let has_ended = terms.stream != 0 && terms.stream == self.past(peer).ended_stream;
        (terms.expects == 0 || self.link(peer).is_some_and(|link| link.stream == terms.expects))
            && (is_known || !has_ended && !lane.controls().has_been_read())
    }

    /// Tells the sender of `lane` why it is not taken. With a `fault`, that is the end of the peer.
    pub(super) fn turn_down(
        &mut self,
        (peer, line): (PeerId, Line),
        lane: &Lane,
        why: Farewell,
        fault: Option<Fault>,
        sink: &mut impl Sink,
    ) {
        lane.controls().bid(why);
        self.switchboard.lines.assign(line, Some(peer));
        match fault {
            Some(fault) => self.fail(peer, fault.into(), sink),
            None => self.note_departure(line),
        }
    }

    pub(super) fn step_back(&mut self, sink: &mut impl Sink) -> Result<()> {
        if !self.is_leaving {
            self.poll_thoroughly(sink);
        }
        self.switchboard.turn_callers_away()?;
        self.is_leaving = true;
        self.pulls.drain(..).for_each(|pull| sink.pulled(pull.token, false));
        // One by one, so that no more descriptors are needed than there were.
        while let Some(line) = self
            .switchboard
            .lines
            .all()
            .first()
            .copied()
            .map_or_else(|| self.switchboard.take_last_call(), |line| Ok(Some(line)))?
        {
            self.leave(line, sink)?;
        }
        self.tell(sink);
        // A sender that is not polling learns of the end when it tries to wake this side.
        self.inbound.rouse_all();
        let mut drowse = Drowse::default();
        self.inbound.iter_mut().for_each(|inbound| inbound.sleep(&mut drowse));
        drowse.finish();
        for inbound in self.inbound.iter_mut() {
            // What its sender wrote before it saw this side leave may have been its last.
            if let Err(corrupt) = inbound.receive_remains(sink) {
                self.reports.push_back(Report::Failed(inbound.peer, peers::corruption(corrupt)));
            }
            if inbound.lane().is_shared() {
                inbound.rehome(Lane::private()?, None, None);
            }
        }
        for link in self.links.iter_mut().flatten().filter(|link| link.outbound.lane().is_shared()) {
            link.outbound.transplant(Lane::private()?);
            link.undelivered.iter_mut().for_each(|undelivered| undelivered.deed = None);
        }
        (self.lanes, self.armed) = (Lanes::default(), false);
        self.switchboard.fall_silent();
        Ok(())
    }

    fn leave(&mut self, line: Line, sink: &mut impl Sink) -> Result<()> {
        self.switchboard.hear_out(line)?;
        self.admit(line, sink);
        let Some((peer, address)) = self.switchboard.lines.party(line) else {
            self.switchboard.close(line);
            return Ok(());
        };
        let said: Vec<_> = self.lanes_on(line, peer).filter_map(|lane| lane.controls().farewell()).collect();
        if said.iter().any(|&said| said != Farewell::Suspended) {
            self.fail(peer, peers::restarted().into(), sink);
            return Ok(());
        }
        self.lanes_on(line, peer).for_each(|lane| lane.controls().bid(Farewell::Suspended));
        self.part((peer, &address), line, (!said.is_empty()).then(|| Absence::announced(self.history.limit)))
    }

    pub(super) fn come_back(&mut self) -> Result<()> {
        self.history.advance()?;
        self.switchboard.listen_again()?;
        // A process that was restored has lost its registration.
        (self.is_leaving, self.light_fences) = (false, sync::enable_light_fences());
        for undelivered in self.links.iter_mut().flatten().filter_map(|link| link.undelivered.as_deref_mut()) {
            let before = undelivered.absence.map(|(absence, _)| absence);
            if before.is_some() || undelivered.is_reunion {
                undelivered.absence = Some((Absence::after_resuming(before, self.history.limit), Instant::now()));
            }
        }
        self.upkeep.has_undelivered = true;
        self.service_between_polls();
        self.do_chores();
        Ok(())
    }

    pub(super) fn state_condition(&self, condition: &mut Condition) {
        let links = || (0..).map(PeerId).zip(&self.links).filter_map(|(peer, link)| Some((peer, link.as_deref()?)));
        let lanes =
            links().map(|(_, link)| link.outbound.lane()).chain(self.inbound.iter().map(|inbound| inbound.lane()));
        condition.holds(self.switchboard.lines.len(), "Unix connection");
        condition.holds(lanes.filter(|lane| lane.is_shared()).count(), "shared memory lane");
        condition.absent.extend(links().filter(|(_, link)| link.is_absent()).map(|(peer, _)| peer));
    }
}
