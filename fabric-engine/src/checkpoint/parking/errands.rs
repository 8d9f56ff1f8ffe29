//! What a parking does of its own accord: sending signals, calling again, leaving and returning.

use std::time::{Duration, Instant};

use fabric_core::sync::{Deadline, wait_readable};
use fabric_core::{ErrorKind, Result};
use rustix::event::epoll;
use rustix::time::{Itimerspec, TimerfdTimerFlags, Timespec};
use zerocopy::IntoBytes;

use super::Parking;
use super::berth::{Berth, Phase};
use super::lookout::Lookout;
use super::signal::{Kinds, Signal};
use crate::checkpoint::{Absence, Departure};
use crate::protocol::State;
use crate::transport::{Payload, PeerId, Route, Sink};
use crate::{LINGER, Transport};

/// The longest that a closing endpoint sleeps between two looks at a peer that it waits for.
const NAP: Duration = Duration::from_millis(10);

impl<T: Transport> Parking<T> {
    /// Introduces `peer` to the inner transport, unless that knows it.
    pub(super) fn connect(&mut self, peer: PeerId) -> Result<Route> {
        let berth = self.harbour.berth(peer);
        if let Some(route) = berth.route.filter(|_| berth.is_introduced) {
            return Ok(route);
        }
        let (inner, address) = self.inner.as_mut().zip(berth.address.as_ref()).ok_or(ErrorKind::NotConnected)?;
        let route = inner.introduce(peer, address)?;
        (berth.route, berth.is_introduced) = (Some(route), true);
        Ok(route)
    }

    /// After a poll.
    #[cold]
    pub(super) fn tend<S: Sink>(&mut self, mut sink: Option<&mut S>) {
        let now = Instant::now();
        let awaited = if self.harbour.is_leaving { 0 } else { self.harbour.listed.len() };
        for index in 0..awaited {
            let peer = self.harbour.listed[index];
            let berth = self.harbour.berth(peer);
            let Phase::Parted { absence, call_at, said, heard: false } = berth.phase else { continue };
            if now >= absence.end()
                && let Some(fault) = absence.expiry(berth.name())
            {
                self.harbour.condemn(peer, fault);
            } else if !said && now >= call_at {
                berth.owed |= Kinds::RESUME;
            }
        }
        self.run_errands();
        while let Some((peer, fault)) = self.harbour.doomed.pop() {
            self.inner.iter_mut().for_each(|inner| inner.disconnect(peer));
            Lookout { harbour: &mut self.harbour, sink: sink.as_deref_mut() }.failed(peer, fault);
        }
    }

    /// Sends the signals that can go.
    pub(super) fn run_errands(&mut self) {
        for index in 0..self.harbour.listed.len() {
            self.signal(self.harbour.listed[index]);
        }
        self.harbour.prune();
        if let Some(inner) = &mut self.inner {
            self.harbour.void.drain(..).for_each(|(peer, token)| inner.conceal(peer, token));
            inner.flush();
        }
    }

    fn signal(&mut self, peer: PeerId) {
        for kind in self.harbour.berth(peer).owed {
            if kind == Kinds::PAUSE && self.harbour.berth(peer).busy > 0 {
                return;
            }
            let connected = self.connect(peer);
            let berth = &mut self.harbour.berths[peer.index()];
            let is_leaving = matches!(berth.phase, Phase::Pausing { we_leave: true, .. });
            let lineage = berth.acquaintance.present(&self.harbour.history);
            let signal = Signal::new(kind, is_leaving, berth.term, berth.acquaintance.life(), lineage);
            if let Err(error) = connected {
                // It stands for a call that has failed.
                if let Phase::Parted { said, .. } = &mut berth.phase {
                    *said = true;
                }
                return self.harbour.doomed.push((peer, error.into_fault()));
            }
            let Some(inner) = &mut self.inner else { return };
            // SAFETY: there is no payload.
            if unsafe { inner.send(peer, signal.as_bytes(), Payload::default()) }.is_err() {
                return;
            }
            berth.owed -= kind;
            if let (Kinds::RESUME, Phase::Parted { said, .. }) = (kind, &mut berth.phase) {
                *said = true;
            }
            self.harbour.try_to_part(peer, false);
            self.harbour.try_to_meet_again(peer);
        }
    }

    /// Makes the descriptor readable when the next call or the end of a wait is due.
    pub(super) fn set_timer(&mut self) {
        let due = |peer: &PeerId| match self.harbour.berths[peer.index()] {
            Berth { phase: Phase::Parted { call_at, said: false, .. }, owed, .. } if owed.is_empty() => Some(call_at),
            Berth { phase: Phase::Parted { absence, heard: false, .. }, .. } => {
                Some(absence.end()).filter(|_| absence.is_announced())
            }
            _ => None,
        };
        let first = self.harbour.listed.iter().filter_map(due).min();
        if std::mem::replace(&mut self.is_timer_set, first.is_some()) || first.is_some() {
            // Zero stops the timer.
            let delay = first.map(|first| first.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1)));
            let it_value = delay.and_then(|delay| delay.try_into().ok()).unwrap_or_default();
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            let _ = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
        }
    }

    pub(super) fn step_back(&mut self, sink: &mut impl Sink) -> Departure {
        self.harbour.is_leaving = true;
        self.catch_up();
        self.poll(sink);
        for peer in (0..self.harbour.berths.len() as u32).map(PeerId) {
            match &mut self.harbour.berth(peer).phase {
                Phase::Open => {
                    self.harbour.enter(
                        peer,
                        Phase::Pausing { we_leave: true, they_leave: false, heard_pause: false, were_heard: false },
                    );
                    self.harbour.owe(peer, Kinds::PAUSE);
                }
                Phase::Pausing { we_leave, .. } => *we_leave = true,
                _ => {}
            }
        }
        self.run_errands();
        if let Some((peer, _)) = self.harbour.peers().find(|(_, berth)| !berth.is_at_rest()) {
            return Departure::Awaits(peer);
        }
        if let Some(inner) = self.inner.take() {
            let _ = epoll::delete(&self.epoll, inner.descriptor());
            self.harbour.berths.iter_mut().for_each(Berth::lose_connection);
        }
        Departure::Done
    }

    pub(super) fn call_everyone(&mut self) -> Result<()> {
        self.harbour.history.advance()?;
        self.harbour.is_leaving = false;
        for berth in &mut self.harbour.berths {
            if let Phase::Parted { absence, said, .. } = &mut berth.phase {
                *absence = Absence::after_resuming(Some(*absence), self.harbour.history.limit);
                berth.owed.set(Kinds::RESUME, !*said);
            }
        }
        self.run_errands();
        Ok(())
    }

    /// While closing: waits for the peers that frames were refused for. Returns whether there was one
    /// that is open now.
    pub(super) fn await_return(&mut self, deadline: Deadline) -> bool {
        let awaited: Vec<_> =
            self.harbour.peers().filter(|(_, berth)| berth.has_refused).map(|(peer, _)| peer).collect();
        loop {
            let mut waits = awaited.iter().map(|peer| &self.harbour.berths[peer.index()]);
            if waits.clone().any(|berth| berth.is_clear) {
                return true;
            }
            if waits.clone().any(
                |berth| matches!(berth.phase, Phase::Parted { absence, said, .. } if absence.is_announced() || !said),
            ) {
                self.extension = Some(Deadline::after(Some(LINGER)));
            }
            if !waits.any(|berth| berth.has_refused) || self.extension.unwrap_or(deadline).has_passed() {
                return false;
            }
            if self.arm() {
                wait_readable(self.descriptor(), Deadline::after(Some(NAP)));
            }
            self.look_around(None::<&mut State>);
        }
    }
}
