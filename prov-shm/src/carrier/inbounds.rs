//! The lanes that an endpoint reads, in the order of how often it looks at them.
//!
//! Every poll looks at the *hot* lanes, and at a few more in turn. A lane that stays quiet *dozes*:
//! to its sender the endpoint seems asleep, and no poll looks at it until the sender's wake-up.

use std::ops::{Deref, DerefMut};

use fabric_engine::carrier::ConnectionId;

use crate::doorbell::Drowse;
use crate::inbound::Inbound;

/// A poll looks at this many lanes that were lately in use, and at as many of the rest in turn.
pub(super) const HOT_LANES: usize = 8;

const NOWHERE: u32 = u32::MAX;

/// The hot lanes come first, and those that doze last.
#[derive(Default)]
pub(super) struct Inbounds {
    lanes: Vec<Inbound>,
    /// How many do not doze.
    alert: usize,
    next_hot: usize,
    next_cold: usize,
    /// By connection.
    places: Vec<u32>,
}

impl Inbounds {
    #[inline(always)]
    pub fn alert_len(&self) -> usize {
        self.alert
    }

    pub fn alert(&mut self) -> &mut [Inbound] {
        &mut self.lanes[..self.alert]
    }

    pub fn of(&self, id: ConnectionId) -> Option<&Inbound> {
        self.place(id).map(|place| &self.lanes[place])
    }

    pub fn of_mut(&mut self, id: ConnectionId) -> Option<&mut Inbound> {
        self.place(id).map(|place| &mut self.lanes[place])
    }

    /// Its connection has no lane here.
    pub fn insert(&mut self, inbound: Inbound) {
        let id = inbound.connection;
        self.places.resize(self.places.len().max(id.index() + 1), NOWHERE);
        self.places[id.index()] = self.lanes.len() as u32;
        self.lanes.push(inbound);
        self.rouse(id);
    }

    pub fn remove(&mut self, id: ConnectionId) -> Option<Inbound> {
        let place = self.place(id)?;
        if place < self.alert {
            self.demote(place);
        }
        self.swap(self.place(id)?, self.lanes.len() - 1);
        self.places[id.index()] = NOWHERE;
        self.lanes.pop()
    }

    /// The place of the next lane that is alert but not hot. There is one.
    pub fn next_cold(&mut self) -> usize {
        self.next_cold = if self.next_cold + 1 < self.alert { self.next_cold + 1 } else { 0 }.max(HOT_LANES);
        self.next_cold
    }

    /// Makes a lane that is alert hot.
    pub fn heat(&mut self, place: usize) {
        self.next_hot = (self.next_hot + 1) % HOT_LANES;
        self.swap(self.next_hot, place);
    }

    /// Has polls look at the connection's lane again.
    pub fn rouse(&mut self, id: ConnectionId) {
        if let Some(place) = self.place(id).filter(|&place| place >= self.alert) {
            self.lanes[place].wake();
            self.lanes[place].was_heard = true;
            self.swap(place, self.alert);
            self.alert += 1;
        }
    }

    pub fn rouse_all(&mut self) {
        while let Some(inbound) = self.lanes.get(self.alert) {
            self.rouse(inbound.connection);
        }
    }

    /// Lets the lanes doze that have not been heard since the last call. Returns whether they need a second look.
    pub fn doze(&mut self) -> bool {
        // So few cost a poll less than a wake-up costs their senders.
        if self.lanes.len() <= HOT_LANES {
            self.rouse_all();
            return false;
        }
        let mut drowse = Drowse::default();
        for place in (0..self.alert).rev() {
            if !std::mem::take(&mut self.lanes[place].was_heard) {
                self.lanes[place].sleep(&mut drowse);
                self.demote(place);
            }
        }
        drowse.finish()
    }

    /// Looks at every lane that dozes, also in case the kernel had no memory for a wake-up.
    pub fn rouse_ready(&mut self) {
        for place in self.alert..self.lanes.len() {
            if self.lanes[place].is_ready() {
                self.rouse(self.lanes[place].connection);
            }
        }
    }

    fn place(&self, id: ConnectionId) -> Option<usize> {
        self.places.get(id.index()).filter(|&&place| place != NOWHERE).map(|&place| place as usize)
    }

    fn demote(&mut self, place: usize) {
        self.alert -= 1;
        self.swap(place, self.alert);
    }

    fn swap(&mut self, one: usize, other: usize) {
        self.lanes.swap(one, other);
        for place in [one, other] {
            self.places[self.lanes[place].connection.index()] = place as u32;
        }
    }
}

impl Deref for Inbounds {
    type Target = [Inbound];

    #[inline(always)]
    fn deref(&self) -> &[Inbound] {
        &self.lanes
    }
}

impl DerefMut for Inbounds {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Inbound] {
        &mut self.lanes
    }
}
