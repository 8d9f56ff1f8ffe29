//! What happens now and then: looking at the sockets, freeing idle rings and sleeping.

use std::time::{Duration, Instant};

use fabric_core::sync::Deadline;
use fabric_core::system::tick;
use fabric_engine::Alarm;
use fabric_engine::transport::{PeerId, Sink};

use super::delivery::CALL_PERIOD;
use super::{Link, ShmTransport, announce};
use crate::doorbell::Drowse;
use crate::outbound::Outbound;

/// The sockets are looked at after this many polls in a row that find nothing.
const IDLE_POLLS: u32 = 512;

/// Polls that find something read the clock only once in this many.
const BUSY_POLLS: u32 = 16;

const SWEEP_PERIOD: Duration = Duration::from_millis(200);

/// How soon a lane that could not be handed over or taken is tried again.
pub(super) const RETRY_PERIOD: Duration = Duration::from_millis(10);

pub(super) struct Upkeep {
    idle_polls: u32,
    busy_polls: u32,
    tick: i64,
    awaits_alarm: bool,
    alarm: Alarm,
    /// Whether there has been a sleep since the last tick.
    slept: bool,
    pub has_undelivered: bool,
    /// Whether a lane waits for a peer that may be suspended.
    pub awaits_absent: bool,
    /// Whether a peer has said that it is being suspended, and has not hung up yet.
    pub awaits_hang_up: bool,
    /// The time that closing has, once it has waited for a suspended peer.
    pub extension: Option<Deadline>,
    /// Whether each link has told its receiver that this side polls.
    pub excuses_receivers: bool,
    has_grown: bool,
    next_doze: Instant,
    next_sweep: Instant,
}

impl Upkeep {
    pub fn new(alarm: Alarm) -> Self {
        Self {
            idle_polls: IDLE_POLLS,
            busy_polls: 0,
            tick: 0,
            awaits_alarm: false,
            alarm,
            slept: false,
            has_undelivered: false,
            awaits_absent: false,
            awaits_hang_up: false,
            extension: None,
            excuses_receivers: false,
            has_grown: false,
            next_doze: Instant::now(),
            next_sweep: Instant::now(),
        }
    }

    /// After a poll that `found` something or not: whether to look at the sockets.
    #[inline(always)]
    pub fn is_due(&mut self, found: bool) -> bool {
        if found {
            self.idle_polls = 0;
            self.busy_polls += 1;
            if self.busy_polls < BUSY_POLLS {
                return false;
            }
        }
        self.busy_polls = 0;
        self.idle_polls += 1;
        self.idle_polls > IDLE_POLLS || tick() != self.tick
    }

    /// Makes the next poll due.
    pub fn hasten(&mut self) {
        (self.busy_polls, self.tick) = (BUSY_POLLS, -1);
    }

    #[inline(always)]
    pub fn alarm_has_gone_off(&self) -> bool {
        self.awaits_alarm && !self.alarm.is_set()
    }
}

pub(super) fn each(links: &mut [Option<Box<Link>>]) -> impl Iterator<Item = &mut Link> {
    links.iter_mut().flatten().map(Box::as_mut)
}

impl ShmTransport {
    #[inline(never)]
    pub(super) fn keep_up(&mut self, sink: &mut impl Sink) {
        let woke = std::mem::take(&mut self.armed);
        if woke {
            self.inbound.alert().iter_mut().for_each(|inbound| inbound.wake());
            for peer in &self.attended {
                self.links[peer.index()].iter_mut().for_each(|link| link.outbound.wake());
            }
        }
        self.upkeep.idle_polls = 0;
        let lanes = self.inbound.alert_len();
        self.switchboard.service();
        self.heed_wakers();
        let has_more = self.inbound.alert_len() != lanes || self.switchboard.has_news();
        self.settle(sink);
        let ticked = std::mem::replace(&mut self.upkeep.tick, tick()) != self.upkeep.tick;
        if ticked {
            self.set_doorbells();
            self.do_chores();
        } else {
            self.schedule_chores();
        }
        // Whoever sleeps or polls seldom must not need many polls to get round to a lane.
        if woke || ticked || has_more {
            self.poll_lanes(sink);
            self.poll_cold_lanes(usize::MAX, sink);
        }
        self.tell(sink);
    }

    fn heed_wakers(&mut self) {
        self.switchboard.wakers.drain(..).for_each(|peer| self.inbound.rouse(peer));
    }

    /// At a tick: spares the peers that are in use their fences, and this side a look at the others.
    fn set_doorbells(&mut self) {
        let now = Instant::now();
        if now >= self.upkeep.next_doze {
            self.upkeep.next_doze = now + SWEEP_PERIOD;
            self.inbound.doze();
        }
        if !std::mem::take(&mut self.upkeep.slept) && self.light_fences {
            self.inbound.alert().iter_mut().for_each(|inbound| inbound.stay_awake());
            if !std::mem::replace(&mut self.upkeep.excuses_receivers, true) {
                each(&mut self.links).for_each(|link| link.outbound.stay_awake());
            }
        }
    }

    pub(super) fn note_growth(&mut self) {
        if !self.upkeep.has_grown {
            self.upkeep.next_sweep = Instant::now() + SWEEP_PERIOD;
        }
        self.share_budget();
        self.schedule_chores();
    }

    fn share_budget(&mut self) {
        let grown = each(&mut self.links).filter(|link| link.outbound.is_grown()).count();
        each(&mut self.links).for_each(|link| link.outbound.share_budget(grown));
        self.upkeep.has_grown = grown > 0;
    }

    /// Does what must happen even if the application makes no call.
    #[inline(never)]
    pub(super) fn do_chores(&mut self) {
        if self.switchboard.has_parked() {
            self.switchboard.retry();
            self.service_between_polls();
        }
        if self.switchboard.dismiss_the_silent() {
            self.service_between_polls();
        }
        if self.switchboard.take_missed() | self.upkeep.awaits_hang_up {
            self.note_departures();
        }
        self.deliver_lanes();
        let now = Instant::now();
        if now >= self.upkeep.next_sweep {
            self.upkeep.next_sweep = now + SWEEP_PERIOD;
            for link in each(&mut self.links) {
                if link.outbound.sweep() {
                    announce(link.outbound.lane(), link.line, &self.switchboard, self.light_fences);
                }
            }
            self.share_budget();
        }
        self.schedule_chores();
    }

    fn must_retry(&self) -> bool {
        self.upkeep.has_undelivered || self.upkeep.awaits_hang_up || self.switchboard.has_parked()
    }

    pub(super) fn schedule_chores(&mut self) {
        let sweep = || self.upkeep.next_sweep.saturating_duration_since(Instant::now());
        let retry =
            if self.must_retry() { Some(RETRY_PERIOD) } else { self.upkeep.awaits_absent.then_some(CALL_PERIOD) };
        let delay = retry.or_else(|| self.upkeep.has_grown.then(sweep));
        // Any caller may be silent for an instant, which is no reason to start a thread while polls go on.
        let dismissal = self.switchboard.next_dismissal().filter(|_| self.armed);
        let delay = delay.or_else(|| dismissal.map(|at| at.saturating_duration_since(Instant::now())));
        self.upkeep.awaits_alarm = delay.is_some_and(|delay| self.upkeep.alarm.set(delay));
    }

    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        let needs_polls = (self.must_retry() || self.upkeep.awaits_absent) && !self.upkeep.awaits_alarm;
        if needs_polls || !self.reports.is_empty() || !self.pulls.is_empty() || self.switchboard.has_news() {
            return false;
        }
        (self.armed, self.upkeep.slept) = (true, true);
        self.upkeep.excuses_receivers &= self.attended.is_empty();
        if self.switchboard.next_dismissal().is_some() {
            self.schedule_chores();
        }
        self.heed_wakers();
        let (mut drowse, attended) = (Drowse::default(), std::mem::take(&mut self.attended));
        self.inbound.alert().iter_mut().for_each(|inbound| inbound.sleep(&mut drowse));
        let lacks_room = self.watch_for(drowse, attended.iter().copied(), Outbound::is_held_up);
        self.attended = attended;
        lacks_room && !self.inbound.alert().iter().any(|inbound| inbound.is_ready())
    }

    /// Finishes `drowse`, having asked to be woken for room in those lanes to `peers` that `waits`
    /// picks. Returns `false` if one has room.
    pub(super) fn watch_for(
        &mut self,
        mut drowse: Drowse,
        mut peers: impl Iterator<Item = PeerId> + Clone,
        waits: fn(&Outbound) -> bool,
    ) -> bool {
        for peer in peers.clone() {
            if let Some(link) = self.link(peer).filter(|link| waits(&link.outbound)) {
                link.outbound.sleep(&mut drowse);
            }
        }
        drowse.finish();
        peers.all(|peer| self.link(peer).is_none_or(|link| !waits(&link.outbound) || link.outbound.still_lacks_room()))
    }
}
