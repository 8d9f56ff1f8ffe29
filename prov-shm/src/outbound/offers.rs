//! Loans that the receiver may read from this process with a single copy, and the timing that decides which are.

use std::time::{Duration, Instant};

use fabric_engine::carrier::{Payload, Rkey};

use super::{Mark, Outbound};
use crate::chooser::{Chooser, Way};
use crate::direct::Seal;
use crate::lane::LARGE_LEN;
use crate::offer::OfferState;
use crate::ring::Corrupt;

/// Below the least, the system call costs more than it can save. The most bounds the work of one poll.
const MIN_LEN: usize = 16 << 10;
pub(crate) const MAX_LEN: usize = 4 << 20;

/// Each power of two has its own choice.
const CLASSES: usize = (MAX_LEN / MIN_LEN).ilog2() as usize + 1;

/// A receiver that is further behind than this would be late for an offer.
const MAX_UNREAD_LINES: usize = 8;

#[derive(Default)]
pub(super) struct Offers {
    choosers: [Chooser; CLASSES],
    /// The latest loan of a size that has a choice.
    class: usize,
    len: usize,
    seal: Seal,
    unsettled: Option<Unsettled>,
    timing: Option<Timing>,
    /// The receiver cannot read this process.
    are_refused: bool,
}

#[derive(Clone, Copy)]
struct Unsettled {
    seal: u64,
    /// When to stop waiting for the receiver.
    deadline: Instant,
}

struct Timing {
    began: Instant,
    /// Where the loan ends in the ring, once it has been written there.
    end: Option<Mark>,
}

/// About as long as copying takes.
fn patience(len: usize) -> Duration {
    Duration::from_nanos(5_000 + len as u64 / 8)
}

impl Offers {
    fn finish_timing(&mut self, way: Way) {
        if let Some(Timing { began, .. }) = self.timing.take() {
            self.choosers[self.class].record(way, began.elapsed().as_nanos() as f32 / self.len as f32);
        }
    }
}

impl Outbound {
    fn offer_state(&self) -> &OfferState {
        &self.lane.controls().sender.0.offer
    }

    fn unsettled(&self) -> Option<Unsettled> {
        self.offers.as_ref()?.unsettled
    }

    /// Decides how a loan goes, and gives its rkey if it is to be offered. Its record must be the next.
    pub(super) fn choose_way(&mut self, payload: Payload<'_>, seal: Option<u64>) -> Option<Rkey> {
        if let Some(offers) = &mut self.offers {
            offers.timing = None;
        }
        let seal = seal.filter(|_| (MIN_LEN..=MAX_LEN).contains(&payload.len))?;
        let offers = Some(self.offers.get_or_insert_default()).filter(|offers| !offers.are_refused)?;
        (offers.class, offers.len) = ((payload.len / MIN_LEN).ilog2() as usize, payload.len);
        let (way, is_timed) = offers.choosers[offers.class].plan();
        if way == Way::Ring && !is_timed {
            return None;
        }
        let is_behind = self.unread_lines() > MAX_UNREAD_LINES;
        let (offers, now) = (self.offers.as_mut()?, Instant::now());
        let rkey = (way == Way::Single && !is_behind).then(|| offers.seal.issue(payload, seal)).flatten();
        if way == Way::Single && rkey.is_none() {
            offers.choosers[offers.class].offered(false);
            return None;
        }
        offers.timing = (is_timed && !is_behind).then_some(Timing { began: now, end: None });
        if rkey.is_some() {
            offers.unsettled = Some(Unsettled { seal, deadline: now + patience(payload.len) });
            self.offer_state().open(seal);
        }
        rkey
    }

    /// How much of the loan the receiver has read by itself since the last call, or `None` while that is open.
    pub(super) fn settle_offer(&mut self) -> Option<usize> {
        let Some(Unsettled { deadline, .. }) = self.unsettled() else { return Some(0) };
        let Some(taken) = self.offer_state().taken() else {
            return (self.offer_state().is_open() && deadline <= Instant::now() && self.withdraw()).then_some(0);
        };
        let (is_refused, offers) = (self.offer_state().is_refused(), self.offers.as_mut()?);
        if taken > offers.len as u64 {
            self.corrupt = Some(Corrupt("it had read more than was offered"));
            return None;
        }
        offers.seal.revoke();
        offers.unsettled = None;
        offers.choosers[offers.class].offered(taken > 0);
        offers.are_refused = is_refused;
        if taken == offers.len as u64 {
            offers.finish_timing(Way::Single);
        }
        offers.timing = None;
        Some(taken as usize)
    }

    /// Takes an offer back, unless the receiver was first.
    fn withdraw(&mut self) -> bool {
        let is_withdrawn = self.unsettled().is_some_and(|it| self.offer_state().withdraw(it.seal));
        if let Some(offers) = self.offers.as_mut().filter(|_| is_withdrawn) {
            offers.seal.revoke();
            (offers.unsettled, offers.timing) = (None, None);
            offers.choosers[offers.class].offered(false);
        }
        is_withdrawn
    }

    /// The loan's memory is about to go.
    pub(super) fn revoke_offer(&mut self) {
        self.withdraw();
        if let Some(offers) = &mut self.offers {
            offers.seal.revoke();
        }
    }

    pub fn has_offer(&self) -> bool {
        self.unsettled().is_some()
    }

    /// Another frame is to follow an offer. If the ring would have had room for both, neither may wait for a further call.
    pub fn hurry_offer(&mut self) {
        let len = self.offers.as_ref().map_or(0, |offers| offers.len);
        if self.withdraw() || len > LARGE_LEN {
            return;
        }
        // The deadline has no other use once the receiver has begun. Later frames do not wait again.
        let Some(give_up) = self.unsettled().map(|it| it.deadline + patience(len)) else { return };
        while self.offer_state().taken().is_none() && !(give_up <= Instant::now() && self.offer_state().await_end()) {
            std::hint::spin_loop();
        }
    }

    /// Whether the receiver is reading the loan, and will ring the doorbell afterwards.
    pub(super) fn is_being_read(&self) -> bool {
        self.has_offer() && !self.offer_state().is_open() && self.offer_state().taken().is_none()
    }

    /// The loan has been written to its end.
    pub(super) fn note_written(&mut self) {
        let mark = self.mark();
        if let Some(timing) = self.offers.as_mut().and_then(|offers| offers.timing.as_mut()) {
            timing.end = Some(mark);
        }
    }

    /// Whether a loan that is timed is still in the ring.
    pub fn is_timing(&mut self) -> bool {
        let Some(end) = self.offers.as_ref().and_then(|offers| offers.timing.as_ref()?.end) else { return false };
        self.refresh();
        let ring = if self.mark().is_large == end.is_large { &self.ring } else { &self.other_ring };
        let is_unread = ring.position() - (ring.unread_lines() as u64) < end.end;
        if let Some(offers) = self.offers.as_mut().filter(|_| !is_unread) {
            offers.finish_timing(Way::Ring);
        }
        is_unread
    }
}
