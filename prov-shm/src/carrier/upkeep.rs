//! What happens now and then: looking at the sockets, freeing idle rings and sleeping.

use std::time::{Duration, Instant};

use fabric_core::system::tick;
use fabric_engine::Timer;
use fabric_engine::carrier::{ConnectionId, Sink};

use super::{Sender, ShmCarrier, announce};
use crate::doorbell::Drowse;

/// The sockets are looked at after this many polls in a row that find nothing.
const IDLE_POLLS: u32 = 512;

/// Polls that find something read the clock only once in this many.
const BUSY_POLLS: u32 = 16;

const SWEEP_PERIOD: Duration = Duration::from_millis(200);

/// How soon memory that could not be handed over or taken is tried again.
const RETRY_PERIOD: Duration = Duration::from_millis(10);

/// No processor holds a store back for anywhere near half this long.
const SECOND_LOOK: Duration = Duration::from_millis(1);

/// How long the timer leaves a sweep to the application's polls, which thereby keep it from firing.
const GRACE: Duration = Duration::from_millis(30);

/// How long the timer leaves the search for stalled accesses to the application's polls. It is longer than a tick.
const STALL_GRACE: Duration = Duration::from_millis(15);

/// The room for events that outlasts a burst of them.
const KEPT_EVENTS: usize = 64;

/// Why the next poll must leave nothing out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Attention {
    /// It need not.
    Usual,
    Roused,
    /// Someone may be asleep on the descriptor.
    Armed,
}

pub(super) struct Upkeep {
    idle_polls: u32,
    busy_polls: u32,
    tick: i64,
    awaits_timer: bool,
    pub timer: Timer,
    /// Whether there has been a sleep since the last tick.
    slept: bool,
    /// Whether each sender has told its receiver that this side polls.
    pub excuses_receivers: bool,
    has_grown: bool,
    next_doze: Instant,
    next_sweep: Instant,
    /// When to look for what was published with no fence just as this side fell asleep.
    pub second_look: Option<Instant>,
}

impl Upkeep {
    pub fn new(timer: Timer) -> Self {
        Self {
            idle_polls: IDLE_POLLS,
            busy_polls: 0,
            tick: 0,
            awaits_timer: false,
            timer,
            slept: false,
            excuses_receivers: false,
            has_grown: false,
            next_doze: Instant::now(),
            next_sweep: Instant::now(),
            second_look: None,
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

    /// There are no chores left.
    pub fn cancel(&mut self) {
        self.timer.cancel();
        (self.awaits_timer, self.has_grown, self.second_look) = (false, false, None);
    }

    #[inline(always)]
    pub fn timer_has_expired(&self) -> bool {
        self.awaits_timer && !self.timer.is_set()
    }
}

fn each(senders: &mut [Option<Box<Sender>>]) -> impl Iterator<Item = &mut Sender> {
    senders.iter_mut().flatten().map(Box::as_mut)
}

impl ShmCarrier {
    #[inline(never)]
    pub(super) fn keep_up(&mut self, sink: &mut impl Sink) {
        let attention = std::mem::replace(&mut self.attention, Attention::Usual);
        if attention == Attention::Armed {
            for inbound in self.inbounds.alert() {
                inbound.wake();
            }
            for id in &self.attended {
                if let Some(sender) = &mut self.senders[id.index()] {
                    sender.outbound.wake();
                }
            }
        }
        self.upkeep.idle_polls = 0;
        self.manager.service();
        let was_interrupted = self.manager.was_interrupted();
        if was_interrupted {
            sink.interrupted();
            each(&mut self.senders).for_each(Sender::drop_void_windows);
            // It may be about an offer that has ended since this poll looked.
            self.look_after_senders();
        }
        let has_news = was_interrupted || !self.manager.events.is_empty();
        self.tell(sink);
        if !self.awaited.is_empty() {
            self.interrupt_stalled(sink);
            self.upkeep.timer.cancel();
        }
        let ticked = std::mem::replace(&mut self.upkeep.tick, tick()) != self.upkeep.tick;
        if ticked {
            self.set_doorbells();
            self.do_chores();
        } else {
            self.schedule_chores();
        }
        // Whoever sleeps or polls seldom must not need many polls to get round to a lane.
        if attention != Attention::Usual || ticked || has_news {
            self.poll_lanes(sink);
            self.poll_cold_lanes(usize::MAX, sink);
        }
        self.tell(sink);
    }

    /// At a tick: spares the peers that are in use their fences, and this side a look at the others.
    fn set_doorbells(&mut self) {
        let now = Instant::now();
        if now >= self.upkeep.next_doze {
            self.upkeep.next_doze = now + SWEEP_PERIOD;
            if self.inbounds.doze() {
                self.look_again();
            }
            self.inbounds.rouse_ready();
        }
        if !std::mem::take(&mut self.upkeep.slept) {
            self.inbounds.alert().iter_mut().for_each(|inbound| inbound.stay_awake());
            if !std::mem::replace(&mut self.upkeep.excuses_receivers, true) {
                each(&mut self.senders).for_each(|sender| sender.outbound.stay_awake());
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
        let grown = each(&mut self.senders).filter(|sender| sender.outbound.is_grown()).count();
        each(&mut self.senders).for_each(|sender| sender.outbound.share_budget(grown));
        self.upkeep.has_grown = grown > 0;
    }

    /// Does what must happen even if the application makes no call.
    #[inline(never)]
    pub(super) fn do_chores(&mut self) {
        self.manager.retry();
        self.sweep();
        self.schedule_chores();
        if !self.manager.events.is_empty() {
            self.stir();
        }
    }

    /// Has the progress thread bring a second look, or else waits until the first is as good. The watcher's timer serves,
    /// because that has its file descriptor already.
    fn look_again(&mut self) {
        let is_planned = self.upkeep.timer.watcher().set(SECOND_LOOK);
        self.upkeep.second_look = is_planned.then(|| Instant::now() + SECOND_LOOK / 2);
        if !is_planned {
            std::thread::sleep(SECOND_LOOK);
        }
    }

    #[cold]
    pub(super) fn take_second_look(&mut self) {
        if self.upkeep.second_look.take_if(|at| *at <= Instant::now()).is_some() {
            self.inbounds.rouse_ready();
            if self.has_traffic() {
                self.stir();
            }
        } else {
            // The watcher may have been woken early, for something else.
            _ = self.upkeep.timer.watcher().set(SECOND_LOOK);
        }
    }

    /// Frees the large rings that have fallen idle, if it is time to.
    fn sweep(&mut self) {
        let now = Instant::now();
        if now < self.upkeep.next_sweep {
            return;
        }
        self.upkeep.next_sweep = now + SWEEP_PERIOD;
        self.upkeep.timer.cancel();
        for (id, sender) in (0..).map(ConnectionId).zip(&mut self.senders) {
            if let Some(sender) = sender
                && sender.outbound.sweep()
            {
                announce(sender.outbound.lane(), id, &self.manager);
            }
        }
        self.share_budget();
        self.manager.events.shrink_to(KEPT_EVENTS);
    }

    pub(super) fn schedule_chores(&mut self) {
        let sweep = || (self.upkeep.next_sweep + GRACE).saturating_duration_since(Instant::now());
        let delay = if self.manager.must_retry() { Some(RETRY_PERIOD) } else { self.upkeep.has_grown.then(sweep) };
        let delay = delay.into_iter().chain(self.next_stall().map(|it| it.max(STALL_GRACE))).min();
        self.upkeep.awaits_timer = delay.is_some_and(|delay| self.upkeep.timer.set(delay));
    }

    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        let needs_polls = self.manager.must_retry() && !self.upkeep.awaits_timer;
        if needs_polls || !self.manager.events.is_empty() || !self.pulls.is_empty() {
            return false;
        }
        (self.attention, self.upkeep.slept) = (Attention::Armed, true);
        self.upkeep.excuses_receivers &= self.attended.is_empty();
        let mut drowse = Drowse::default();
        for inbound in self.inbounds.alert() {
            inbound.sleep(&mut drowse);
        }
        for id in &self.attended {
            if let Some(sender) = self.senders[id.index()].as_mut().filter(|sender| sender.outbound.is_held_up()) {
                sender.outbound.sleep(&mut drowse);
            }
        }
        if drowse.finish() {
            self.look_again();
        }
        !self.has_traffic()
    }

    /// Whether a lane has something to read, or room for what waits.
    fn has_traffic(&mut self) -> bool {
        let has_room = |sender: &mut Box<Sender>| sender.outbound.is_held_up() && !sender.outbound.still_lacks_room();
        self.attended.iter().any(|id| self.senders[id.index()].as_mut().is_some_and(has_room))
            || self.inbounds.alert().iter().any(|inbound| inbound.is_ready())
    }
}
