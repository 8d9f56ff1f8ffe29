//! Flow control for eager messages, which bounds what a receiver must keep.
//!
//! A sender spends credit on each eager message and waits when it has none. A receiver gives credit
//! back on arrival, until it holds too much that nobody has asked for. Then it withholds credit and
//! says so, and the sender sends an RTS for each message instead, so that a wanted one still gets through.
//!
//! A sender that has run out asks for credit. On some carriers that is the only time that it gets a frame for it.
//!
//! An inject cannot go by rendezvous, because it would have to wait in its process. So a sender whose injects
//! are refused asks for an *advance*, which a receiver gives only while it waits for some message.

use fabric_core::Reserve;

use super::Thresholds;
use crate::offer::{DEFAULT_QUEUE_SIZE, INJECT_LEN};
use crate::peer::HEADER_UNITS;

/// The credit that a sender starts with, in bytes.
const WINDOW: usize = 2 << 20;

/// The part of the window that is kept for injects, which do not wait for credit.
const INJECT_RESERVE: usize = 512 << 10;

/// What is advanced at a time. It is less than the reserve, so only injects can use it.
const ADVANCE: usize = INJECT_RESERVE / 2;
/// The most that is advanced to one peer: a queue's default size of the longest injects.
const MAX_ADVANCED: usize = DEFAULT_QUEUE_SIZE * (INJECT_LEN + Thresholds::USUAL.overhead);
/// Credit that has found no frame to ride on by this amount gets a frame of its own.
const RETURN_BATCH: usize = WINDOW / 4;

#[inline(always)]
pub(super) fn cost(len: usize) -> usize {
    len + Thresholds::get().overhead
}

/// The accounts with one peer, in both directions.
pub(super) struct Credit {
    available: usize,
    /// The peer has said that it withholds credit.
    pub(super) starved: bool,
    /// It has been asked for credit, and has not answered.
    pub(super) has_asked: bool,
    /// It gets no credit frame that it has not asked for.
    pub(super) is_on_request: bool,
    owed: usize,
    withheld: usize,
    advanced: usize,
    /// A credit frame is queued.
    frame_queued: bool,
}

impl Default for Credit {
    fn default() -> Self {
        Self {
            available: WINDOW,
            starved: false,
            has_asked: false,
            is_on_request: false,
            owed: 0,
            withheld: 0,
            advanced: 0,
            frame_queued: false,
        }
    }
}

impl Credit {
    #[inline(always)]
    pub(super) fn covers(&self, len: usize, inject: bool) -> bool {
        self.available >= cost(len) + if inject { 0 } else { INJECT_RESERVE }
    }

    #[inline(always)]
    pub(super) fn spend(&mut self, len: usize) {
        self.available -= cost(len);
    }

    /// Spends what there is, for a message that goes whatever the credit.
    pub(super) fn overspend(&mut self, len: usize) {
        self.available = self.available.saturating_sub(cost(len));
    }

    #[inline(always)]
    pub(super) fn gain(&mut self, kib: usize) {
        if kib != 0 {
            // Whether it still withholds the rest is found out by asking.
            (self.available, self.starved) = ((self.available + (kib << 10)).min(WINDOW), false);
        }
    }

    /// Whether enough is owed to be worth a ride on the next frame.
    #[inline(always)]
    pub(super) fn is_due(&self) -> bool {
        self.owed >= RETURN_BATCH / 8
    }

    /// What the next frame can give back.
    #[inline(always)]
    pub(super) fn returnable_kib(&self) -> u16 {
        (self.owed >> 10).min(u16::MAX.into()) as u16
    }

    #[inline(always)]
    pub(super) fn returned(&mut self, kib: u16) {
        self.owed -= usize::from(kib) << 10;
    }

    /// A message costs nothing any more. Returns whether to queue a credit frame.
    #[inline(always)]
    pub(super) fn owe(&mut self, len: usize) -> bool {
        self.owe_for(1, len)
    }

    /// The same for `count` messages of `len` bytes in all.
    #[inline(always)]
    pub(super) fn owe_for(&mut self, count: usize, len: usize) -> bool {
        self.owed += count * cost(0) + len;
        self.owed >= RETURN_BATCH && count > 0 && self.volunteer()
    }

    /// A message was dropped. Its credit rides on a later frame.
    pub(super) fn forgo(&mut self, len: usize) {
        self.owed += cost(len);
    }

    /// A message is being kept beyond the limit. Returns whether to queue a credit frame.
    pub(super) fn withhold(&mut self, len: usize) -> bool {
        let first = self.withheld == 0;
        self.withheld += cost(len);
        first && self.volunteer()
    }

    /// A message whose credit was withheld has been taken. Returns whether to queue a credit frame.
    pub(super) fn release(&mut self, len: usize) -> bool {
        self.withheld -= cost(len);
        let repaid = self.advanced.min(cost(len));
        (self.advanced, self.owed) = (self.advanced - repaid, self.owed + cost(len) - repaid);
        // A starved sender's injects need every byte as it comes.
        (self.withheld == 0 || self.owed >= RETURN_BATCH / 16) && self.volunteer()
    }

    /// The peer has asked for credit, and gets an advance if this side `is_waiting`. Returns whether to queue a credit frame, which answers that either way.
    pub(super) fn advance(&mut self, is_waiting: bool) -> bool {
        let amount = ADVANCE.min(self.withheld - self.advanced);
        if is_waiting && self.advanced + amount <= MAX_ADVANCED && Reserve::can_spare() {
            (self.advanced, self.owed) = (self.advanced + amount, self.owed + amount);
        }
        self.queue_frame()
    }

    /// Whether the peer has sent more than its credit allowed. Its first injects may come on top of that.
    pub(super) fn is_overdrawn(&self) -> bool {
        self.withheld > WINDOW + self.advanced + Thresholds::get().first_injects / HEADER_UNITS as usize * cost(0)
    }

    pub(super) fn is_withholding(&self) -> bool {
        self.withheld > 0
    }

    pub(super) fn frame_sent(&mut self) {
        self.frame_queued = false;
    }

    fn volunteer(&mut self) -> bool {
        !self.is_on_request && self.queue_frame()
    }

    fn queue_frame(&mut self) -> bool {
        !std::mem::replace(&mut self.frame_queued, true)
    }
}
