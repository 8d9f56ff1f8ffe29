//! An endpoint's receive buffers, and how many of them each connection may count on.
//!
//! They are in one shared receive queue, or on a card that has none in each pair's own. Either way more are
//! registered as peers come, so that every credit has a buffer behind it.

use std::io;
use std::sync::Arc;

use fabric_core::{ErrorKind, Fault, Result};

use super::credit::{Credit, LEAST_WINDOW, MOST_WINDOW};
use super::wire::SLOT_LEN;
use crate::Limits;
use crate::device::{QueuePair, ReceiveRing, SharedQueue, Slots};
use crate::open_port::OpenPort;

pub(super) const FEWEST_BUFFERS: u32 = 4;

/// The window with which a connection starts on a shared queue, and the most with a queue of its own.
const FIRST_WINDOW: u8 = 4;
const OWN_WINDOW: u8 = 15;

/// A shared queue grows to this many times its first size. With more peers than that serves, some sends wait for a buffer.
const GROWTH: u32 = 16;
/// The most buffers in the pairs' own queues together.
const MOST_OWN: u32 = 1 << 16;
/// A new connection gets at most this part of what is left.
const NEWCOMERS_SHARE: u32 = 64;

pub(super) struct Inbox {
    pub shared: Option<Arc<SharedQueue>>,
    pub ring: ReceiveRing,
    /// The most buffers that there can be.
    pub capacity: u32,
    chunk_len: u32,
    /// The buffers behind all credits.
    promised: u32,
    /// What busy connections have beyond their first windows, and how many share that.
    lent: u32,
    busy: u32,
    open_port: Arc<OpenPort>,
}

/// One connection's part.
#[derive(Default)]
pub(super) struct Allotment {
    first_window: u8,
    /// How much more its window is now. `None` unless it has lately needed a `CREDIT`.
    extra: Option<u8>,
    /// The buffers in its pair's own queue.
    pub own: Box<[u32]>,
    /// How many frames it had brought at the last review.
    seen: u32,
}

impl Allotment {
    pub fn window(&self) -> u8 {
        self.first_window + self.extra.unwrap_or(0)
    }
}

impl Inbox {
    /// `affordable` is how many buffers the memlock limit allows.
    pub fn new(open_port: &Arc<OpenPort>, limits: &Limits, affordable: u32) -> Result<Self> {
        let wanted = open_port.config.rx_size;
        let most = if limits.shared_queue_len > 0 {
            limits.shared_queue_len.min(wanted.saturating_mul(GROWTH))
        } else {
            MOST_OWN
        };
        let capacity = most.min(limits.completions).min(affordable).min(ReceiveRing::MAX_CHUNK);
        let slots = Slots::new(&open_port.protection, SLOT_LEN, wanted.min(capacity), FEWEST_BUFFERS)?;
        let shared =
            (limits.shared_queue_len > 0).then(|| SharedQueue::new(open_port.adapter(), capacity)).transpose()?;
        let (chunk_len, ring) = (slots.count, ReceiveRing::new(slots));
        Ok(Self { shared, ring, capacity, chunk_len, promised: 0, lent: 0, busy: 0, open_port: open_port.clone() })
    }

    /// Buffers that have arrived are not back with the device until a whole batch has.
    fn slack(&self) -> u32 {
        if self.shared.is_some() { 2 * self.ring.batch as u32 } else { 0 }
    }

    /// Registers buffers until there is one for each that is promised.
    fn grow(&mut self) -> Result<()> {
        while self.ring.count < self.promised + self.slack() {
            let count = self.chunk_len.min(self.capacity - self.ring.count);
            if count == 0 {
                let reason = format!("the endpoint's {} receive buffers are all in use", self.capacity);
                return Err(Fault::new(ErrorKind::NoMemory, reason)
                    .remedy("raise the memlock limit (ulimit -l)")
                    .into());
            }
            self.ring.add(Slots::new(&self.open_port.protection, SLOT_LEN, count, 1)?);
        }
        Ok(())
    }

    /// Makes room for a new connection. Only one with a queue of its own can be refused.
    pub fn admit(&mut self, queue_len: u32) -> Result<Allotment> {
        let share = self.capacity.saturating_sub(self.promised + self.slack());
        let window = match self.shared {
            Some(_) if share > 2 * u32::from(FIRST_WINDOW) => FIRST_WINDOW,
            Some(_) => LEAST_WINDOW,
            None => (share / NEWCOMERS_SHARE).min(queue_len - 1).clamp(LEAST_WINDOW.into(), OWN_WINDOW.into()) as u8,
        };
        let mut allotment = Allotment { first_window: window, ..Allotment::default() };
        self.promised += u32::from(window) + 1;
        match (self.grow(), &self.shared) {
            (_, Some(_)) => {}
            (Ok(()), None) => allotment.own = self.ring.take(usize::from(window) + 1).unwrap_or_default().into(),
            (Err(error), None) => {
                self.release(allotment);
                return Err(error);
            }
        }
        Ok(allotment)
    }

    /// Takes back the part of a connection whose pair has been destroyed.
    pub fn release(&mut self, mut allotment: Allotment) {
        self.set_extra(&mut allotment, None);
        self.promised -= u32::from(allotment.first_window) + 1;
        for slot in allotment.own {
            self.ring.give_back(slot);
        }
    }

    fn set_extra(&mut self, allotment: &mut Allotment, extra: Option<u8>) {
        let former = std::mem::replace(&mut allotment.extra, extra);
        let [former_len, len] = [former, extra].map(|extra| u32::from(extra.unwrap_or(0)));
        (self.lent, self.promised) = (self.lent + len - former_len, self.promised + len - former_len);
        self.busy = self.busy + u32::from(extra.is_some()) - u32::from(former.is_some());
    }

    /// Moves the window of a connection that needs a `CREDIT` towards its share of what can be lent.
    #[inline(never)]
    pub fn widen(&mut self, allotment: &mut Allotment, credit: &mut Credit) {
        if self.shared.is_none() {
            return;
        }
        let (budget, extra) = (self.chunk_len / 2, u32::from(allotment.extra.unwrap_or(0)));
        let fair = budget / (self.busy + u32::from(allotment.extra.is_none()));
        let free = (budget - self.lent).min(self.capacity.saturating_sub(self.promised + self.slack()));
        // What the peer has been granted stays.
        let least = (credit.outstanding() + 1).saturating_sub(allotment.first_window);
        let most = u32::from(MOST_WINDOW - allotment.first_window).min(extra + free);
        let wanted = fair.min(extra + u32::from(allotment.window())).max(least.into()).min(most);
        self.set_extra(allotment, Some(wanted as u8));
        // Without the memory, a send may wait for a buffer.
        _ = self.grow();
        credit.window = allotment.window();
    }

    /// Takes back what a connection has been lent, if it has been idle since the last review. That makes a `CREDIT` due.
    pub fn review(&mut self, allotment: &mut Allotment, credit: &mut Credit) {
        if std::mem::replace(&mut allotment.seen, credit.delivered) == credit.delivered && allotment.extra.is_some() {
            self.set_extra(allotment, None);
            (credit.window, credit.is_owed) = (allotment.window(), true);
        }
    }

    /// Gives the shared queue the buffers that have been read.
    #[inline(always)]
    pub fn refill(&mut self) -> io::Result<()> {
        let Some(shared) = &self.shared else { return Ok(()) };
        // SAFETY: the ring's buffers outlive the queue.
        self.ring.refill(|first| unsafe { shared.post(first) })
    }

    /// Gives a pair's own queue some of its buffers.
    pub fn post_own(&self, pair: &QueuePair, slots: &[u32]) -> io::Result<()> {
        // SAFETY: the ring's buffers outlive every pair.
        self.ring.post(slots, &mut |first| unsafe { pair.post_receive(first) })
    }
}
