//! A hardware completion queue, whose events name a connection that has something to fetch.

use std::collections::VecDeque;

use super::{Connection, Injector, Return};

pub(super) struct Queue {
    events: VecDeque<Connection>,
    capacity: usize,
    overrun: bool,
}

impl Queue {
    pub fn new(capacity: u32) -> Self {
        Self { events: VecDeque::new(), capacity: capacity as usize, overrun: false }
    }

    pub fn push(&mut self, connection: Connection, injector: &Injector) {
        if injector.overruns_queue() || self.events.len() == self.capacity {
            self.overrun = true;
        } else {
            self.events.push_back(connection);
        }
    }

    pub fn pop(&mut self) -> Result<Connection, Return> {
        if std::mem::take(&mut self.overrun) {
            return Err(Return::ErrorResource);
        }
        self.events.pop_front().ok_or(Return::NotDone)
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && !self.overrun
    }
}
