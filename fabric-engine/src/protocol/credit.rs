//! Flow control for eager messages, which bounds what a receiver must keep.
//!
//! A sender spends credit on each eager message and waits when it has none. A receiver gives credit
//! back on arrival, until it holds too much that nobody has asked for. Then it withholds credit and
//! says so, and the sender offers its messages instead, so that a wanted one still gets through.

use fabric_core::Reserve;

use super::Thresholds;
use crate::offer::{DEFAULT_QUEUE_SIZE, INJECT_LEN};

/// The credit that a sender starts with, in bytes.
const WINDOW: usize = 2 << 20;

/// The part of the window that is kept for injects, which do not wait for credit.
const INJECT_RESERVE: usize = 512 << 10;

/// How far beyond its credit a sender may go with the injects that wait when it closes: a queue's default size of the longest.
const LEGACY_LIMIT: usize = DEFAULT_QUEUE_SIZE * (INJECT_LEN + Thresholds::USUAL.overhead);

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
    owed: usize,
    withheld: usize,
    /// A credit frame is queued.
    frame_queued: bool,
}

impl Default for Credit {
    fn default() -> Self {
        Self { available: WINDOW, starved: false, owed: 0, withheld: 0, frame_queued: false }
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
    pub(super) fn gain(&mut self, kib: u16) {
        self.available = (self.available + (usize::from(kib) << 10)).min(WINDOW);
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
        self.owed += cost(len);
        self.owed >= RETURN_BATCH && self.queue_frame()
    }

    /// A message is being kept beyond the limit. Returns whether to queue a credit frame.
    pub(super) fn withhold(&mut self, len: usize) -> bool {
        let first = self.withheld == 0;
        self.withheld += cost(len);
        first && self.queue_frame()
    }

    /// A message whose credit was withheld has been taken. Returns whether to queue a credit frame.
    pub(super) fn release(&mut self, len: usize) -> bool {
        self.withheld -= cost(len);
        self.owed += cost(len);
        // A starved sender's injects need every byte as it comes.
        (self.withheld == 0 || self.owed >= RETURN_BATCH / 16) && self.queue_frame()
    }

    /// Whether the peer has sent more than its credit allowed. A process that is out of memory allows no legacies.
    pub(super) fn is_overdrawn(&self) -> bool {
        self.withheld > WINDOW && (self.withheld > WINDOW + LEGACY_LIMIT || Reserve::check().is_err())
    }

    pub(super) fn is_withholding(&self) -> bool {
        self.withheld > 0
    }

    pub(super) fn frame_sent(&mut self) {
        self.frame_queued = false;
    }

    fn queue_frame(&mut self) -> bool {
        !std::mem::replace(&mut self.frame_queued, true)
    }
}
