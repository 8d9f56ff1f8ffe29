//! Waking a peer whose program makes no call, and being woken.
//!
//! While nobody sleeps on the completion channel, the progress thread watches it for solicited events alone.
//! So ordinary traffic wakes nobody.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use fabric_engine::carrier::ConnectionId;

use super::connection::{AccessLane, Connection, Stage};
use super::wire::{self, COUNT_MASK};
use super::worker::Worker;

/// How long a peer has to answer by itself. One that polls needs microseconds.
const WAKE_DELAY: Duration = Duration::from_millis(2);
/// For how long sleepers have the channel to themselves. They are not told apart from those that have gone to compute.
const LOAN: Duration = Duration::from_millis(10);

/// Which completions of a queue raise its next event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Armed {
    No,
    Solicited,
    All,
}

/// Whom the completion channel wakes.
#[derive(Clone, Copy)]
pub(super) enum Listener {
    Thread,
    /// Until this time.
    Sleeper(Instant),
    /// Until the next poll.
    Both,
}

pub(super) struct Waking {
    pub listener: Listener,
    /// The channel again, because the thread may also sleep on the first descriptor.
    pub descriptor: OwnedFd,
    /// In the order of their times.
    waits: Vec<Wait>,
}

/// A connection that waits for its peer, with how things stood.
struct Wait {
    id: ConnectionId,
    until: Instant,
    limit: u8,
}

impl Waking {
    pub fn new(descriptor: OwnedFd) -> Self {
        Self { listener: Listener::Both, descriptor, waits: Vec::new() }
    }

    pub fn next_time(&self) -> Option<Instant> {
        let watch = if let Listener::Sleeper(at) = self.listener { Some(at) } else { None };
        self.waits.first().map(|wait| wait.until).into_iter().chain(watch).min()
    }

    pub fn forget(&mut self, id: ConnectionId) {
        self.waits.retain(|wait| wait.id != id);
    }
}

impl Connection {
    fn waits_for_peer(&self) -> bool {
        let lacks = |frame: u32| (1..COUNT_MASK / 2).contains(&(frame.wrapping_sub(self.confirmed) & COUNT_MASK));
        !self.credit.can_send()
            || self.awaited_frame.is_some_and(lacks)
            || matches!(self.access, AccessLane::Requested(_))
            || self.access.lacks_receives()
    }
}

impl Worker {
    /// Wakes the peer, unless it takes something soon.
    #[cold]
    pub(super) fn await_peer(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        if connection.stage == Stage::Ready
            && connection.credit.can_wake()
            && !std::mem::replace(&mut connection.is_waking, true)
        {
            self.waking.waits.push(Wait { id, until: Instant::now() + WAKE_DELAY, limit: connection.credit.limit });
            if self.waking.waits.len() == 1 {
                self.set_timer();
            }
        }
    }

    pub(super) fn wake_peers(&mut self, now: Instant) {
        let due = self.waking.waits.partition_point(|wait| wait.until <= now);
        for Wait { id, limit, .. } in self.waking.waits.drain(..due).collect::<Vec<_>>() {
            let connection = &mut self.connections[id];
            connection.is_waking = false;
            if !connection.waits_for_peer() {
                connection.awaited_frame = None;
            } else if connection.credit.limit == limit
                && let Connection { stage: Stage::Ready, main: Some(lane), credit, awaited_frame, .. } = connection
                && credit.can_wake()
                && self.outbox.has_room(lane)
            {
                *awaited_frame = None;
                self.outbox.add_empty_send(lane, credit.stamp(wire::WAKE, 0), true);
                self.post_chain(id);
            } else {
                self.await_peer(id);
            }
        }
    }

    /// Has the progress thread hear the next peer that wakes it.
    pub(super) fn watch_channel(&mut self, now: Instant) {
        match self.waking.listener {
            Listener::Thread => self.listen(),
            Listener::Sleeper(until) if until <= now => {
                self.watcher.watch_input(self.waking.descriptor.as_fd());
                self.waking.listener = Listener::Both;
            }
            _ => {}
        }
    }

    /// Leaves the channel to solicited events.
    #[cold]
    pub(super) fn listen(&mut self) {
        self.take_events();
        self.waking.listener = Listener::Thread;
        // irdma would answer a second arming by arming for everything after the next event.
        if self.receives_armed == Armed::No {
            // Only a dead device refuses, which an event of its own tells of.
            _ = self.shape.receives.arm_for_solicited();
            self.receives_armed = Armed::Solicited;
            // What has come before the arming raises no event.
            while self.set_arrivals_aside() {}
        }
    }

    fn take_events(&mut self) {
        self.channel.clear(|queue| {
            if queue == self.shape.receives.identity() {
                self.receives_armed = Armed::No;
            } else {
                self.are_sends_armed = false;
            }
        });
    }

    /// Has every completion raise an event.
    pub(super) fn arm_queues(&mut self) -> std::io::Result<()> {
        self.take_events();
        if self.receives_armed != Armed::All {
            self.shape.receives.arm()?;
            self.receives_armed = Armed::All;
        }
        if !self.are_sends_armed {
            self.shape.sends.arm()?;
            self.are_sends_armed = true;
        }
        Ok(())
    }

    /// Before a sleep, in which every event would wake the thread too.
    pub(super) fn lend_channel(&mut self) {
        if matches!(self.waking.listener, Listener::Thread) {
            self.watcher.forget(self.waking.descriptor.as_fd());
            self.waking.listener = Listener::Sleeper(Instant::now() + LOAN);
            self.set_timer();
        }
    }
}
