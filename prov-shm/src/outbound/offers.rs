//! Loans that the receiver may read from this process with a single copy, and the timing that decides which are.
//!
//! Loans that closely follow each other are a *burst*, which goes one way and is timed as one message. Its offers are
//! open together, and bare frames such as acknowledgements may follow them. If an offer is not read whole, its rest goes
//! through the ring, and the records behind it are *void*: the receiver skips them, and they are written again afterwards.
//!
//! A burst costs the time until it has arrived. In an *exchange*, where this side receives large frames meanwhile, that
//! time is set by the peer's own sending. Neither CPU is idle then, so the cost is the time that both spend on copies.

use std::time::{Duration, Instant};

use fabric_engine::carrier::{Payload, Rkey};

use super::{Loan, Mark, Outbound};
use crate::chooser::{Chooser, Way};
use crate::direct::Seal;
use crate::lane::LARGE_LEN;
use crate::offer::{MAX_OFFERS, OfferState};
use crate::ring::Corrupt;

/// Below the least, the system call costs more than it can save. The most bounds the work of one poll.
const MIN_LEN: usize = 16 << 10;
pub(crate) const MAX_LEN: usize = 4 << 20;

/// Each power of two has its own choice.
const CLASSES: usize = (MAX_LEN / MIN_LEN).ilog2() as usize + 1;

/// A receiver that is further behind than this would be late for an offer.
const MAX_UNREAD_LINES: usize = 8;

/// In an exchange, an offer waits so many times as long, since its receiver first copies what it sends itself.
const EXCHANGE_PATIENCE: u32 = 2 * MAX_OFFERS as u32;

#[derive(Default)]
pub(super) struct Offers {
    choosers: [Chooser; CLASSES],
    /// That of the latest burst's first loan.
    class: usize,
    /// One for each of the lane's offer states.
    seals: [Seal; MAX_OFFERS],
    is_exchange: bool,
    /// Since when the oldest offer has waited for the receiver.
    waiting_since: Option<Instant>,
    timing: Option<Timing>,
    /// The ends of the void records that the receiver may not have skipped yet.
    void: Vec<Mark>,
    /// The receiver cannot read this process.
    are_refused: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Offer {
    seal: u64,
    /// Which state and seal it has, until it is settled or withdrawn.
    slot: Option<usize>,
}

struct Timing {
    began: Instant,
    /// Spent by both sides.
    copying: Duration,
    loans: usize,
    len: usize,
    /// Where the burst ends in the ring, once it has been written there.
    end: Option<Mark>,
}

fn class(len: usize) -> usize {
    (len / MIN_LEN).ilog2() as usize
}

fn can_offer(payload: Payload<'_>) -> bool {
    (MIN_LEN..=MAX_LEN).contains(&payload.len) && Seal::covers(payload)
}

/// About as long as copying takes.
fn patience(len: usize) -> Duration {
    Duration::from_nanos(5_000 + len as u64 / 8)
}

impl Offers {
    /// Counts a further loan into the burst that is being timed. A stream is not timed.
    fn extend_timing(&mut self, len: usize) {
        self.timing.take_if(|timing| timing.loans == MAX_OFFERS);
        if let Some(timing) = &mut self.timing {
            (timing.loans, timing.len, timing.end) = (timing.loans + 1, timing.len + len, None);
        }
    }

    fn finish_timing(&mut self, way: Way) {
        if let Some(Timing { began, copying, len, .. }) = self.timing.take() {
            let cost = if self.is_exchange { copying } else { began.elapsed() };
            self.choosers[self.class].record(way, cost.as_nanos() as f32 / len as f32);
        }
    }
}

impl Loan {
    fn slot(&self) -> Option<usize> {
        self.offer?.slot
    }
}

impl Outbound {
    fn offer_state(&self, slot: usize) -> &OfferState {
        &self.lane.controls().sender.0.offers[slot]
    }

    /// Whether `payload` can be offered behind the loans that are.
    pub fn takes_further_offer(&self, payload: Payload<'_>) -> bool {
        self.takes_follower() && self.loans.len() - self.held_frames() < MAX_OFFERS && can_offer(payload)
    }

    /// That of the newest loan with a payload.
    pub(super) fn last_slot(&self) -> Option<usize> {
        self.loans.iter().rfind(|loan| loan.token.is_some())?.slot()
    }

    /// Decides how a loan goes, and opens its offer if it gets one. Its record must be the next.
    pub(super) fn choose_way(&mut self, payload: Payload<'_>, seal: Option<u64>) -> Option<(Offer, Rkey)> {
        let Some(seal) = seal.filter(|_| can_offer(payload)) else {
            self.offers.as_mut()?.timing = None;
            return None;
        };
        let slot = match self.last_slot() {
            Some(last) => {
                self.offers.as_mut()?.extend_timing(payload.len);
                (last + 1) % MAX_OFFERS
            }
            None if self.begin_burst(payload.len) == Way::Single => 0,
            None => return None,
        };
        let rkey = self.offers.as_mut()?.seals[slot].issue(payload, seal)?;
        self.offer_state(slot).open(seal);
        Some((Offer { seal, slot: Some(slot) }, rkey))
    }

    /// The way of a loan that follows no offer. While the receiver is behind, it belongs to the last burst.
    fn begin_burst(&mut self, len: usize) -> Way {
        if self.offers.get_or_insert_default().are_refused {
            return Way::Ring;
        }
        let (is_timing, unread) = (self.is_timing(), self.unread_lines());
        let rings = [&self.ring, &self.other_ring];
        let offers = self.offers.get_or_insert_default();
        offers.void.retain(|end| end.is_unread(rings));
        if is_timing || unread > MAX_UNREAD_LINES {
            offers.extend_timing(len);
            return Way::Ring;
        }
        (offers.class, offers.waiting_since, offers.is_exchange) = (class(len), None, false);
        let (way, is_timed) = offers.choosers[offers.class].plan();
        offers.timing =
            is_timed.then(|| Timing { began: Instant::now(), copying: Duration::ZERO, loans: 1, len, end: None });
        way
    }

    /// Takes off the oldest loan what the receiver has read by itself. Returns `false` while that is open.
    pub(super) fn settle_offer(&mut self) -> bool {
        let Some((slot, len)) = self.loans.front().and_then(|loan| Some((loan.slot()?, loan.len))) else { return true };
        let state = &self.lane.controls().sender.0.offers[slot];
        let offers = self.offers.get_or_insert_default();
        let Some(taken) = state.taken() else {
            if state.is_open() {
                let (now, factor) = (Instant::now(), if offers.is_exchange { EXCHANGE_PATIENCE } else { 1 });
                if *offers.waiting_since.get_or_insert(now) + factor * patience(len) <= now {
                    self.withdraw();
                }
            }
            return !self.has_offer();
        };
        if taken > len as u64 {
            self.corrupt = Some(Corrupt("it had read more than was offered"));
            return false;
        }
        offers.seals[slot].revoke();
        offers.choosers[offers.class].offered(taken > 0);
        (offers.are_refused, offers.waiting_since) = (state.is_refused(), None);
        if let Some(timing) = &mut offers.timing {
            timing.copying += state.time_taken();
        }
        if taken < len as u64 {
            offers.timing = None;
        } else if self.loans.iter().skip(1).all(|loan| loan.token.is_none()) {
            offers.finish_timing(Way::Single);
        }
        self.loans[0].offer = None;
        self.loans[0].skip(taken as usize);
        true
    }

    /// Takes back the offers that the receiver has not begun to read.
    fn withdraw(&mut self) {
        let Some(offers) = &mut self.offers else { return };
        let (states, mut was_any) = (&self.lane.controls().sender.0.offers, false);
        // The receiver takes them from the other end.
        for offer in self.loans.iter_mut().rev().filter_map(|loan| loan.offer.as_mut()) {
            let Some(slot) = offer.slot else { continue };
            if !states[slot].withdraw(offer.seal) {
                break;
            }
            offers.seals[slot].revoke();
            (offer.slot, was_any) = (None, true);
        }
        if was_any {
            offers.timing = None;
            offers.choosers[offers.class].offered(false);
        }
    }

    /// The oldest loan needs the ring, so the records of the others no longer count.
    pub(super) fn void_followers(&mut self) {
        let Some(offers) = &mut self.offers else { return };
        for loan in self.loans.iter_mut().skip(1) {
            if let Some(Offer { seal, slot: Some(slot) }) = loan.offer.take() {
                self.lane.controls().sender.0.offers[slot].withdraw(seal);
                offers.seals[slot].revoke();
            }
            offers.void.extend(loan.end.take());
        }
    }

    /// Whether the record that ends at `end` is void, or follows a loan that is unfinished.
    pub(super) fn is_out_of_turn(&self, end: Mark) -> bool {
        self.offers.as_ref().is_some_and(|offers| offers.void.contains(&end))
            || self.loans.iter().skip(1).any(|loan| loan.end == Some(end))
    }

    /// The memory of the loan at `index` is about to go.
    pub(super) fn revoke_offer(&mut self, index: usize) {
        self.withdraw();
        if let Some((offers, slot)) = self.offers.as_mut().zip(self.loans[index].slot()) {
            offers.seals[slot].revoke();
        }
    }

    pub fn has_offer(&self) -> bool {
        self.loans.front().is_some_and(|loan| loan.slot().is_some())
    }

    /// Another frame is to follow the offers. If the ring would have had room for it, it may not wait for a further call.
    pub fn hurry_offers(&mut self) {
        self.withdraw();
        let Some((slot, len)) = self.loans.iter().rev().find_map(|loan| Some((loan.slot()?, loan.len))) else { return };
        let state = self.offer_state(slot);
        // Later frames do not wait again.
        if len > LARGE_LEN || state.is_awaited() {
            return;
        }
        let give_up = Instant::now() + 2 * patience(len);
        while state.taken().is_none() && !(give_up <= Instant::now() && state.await_end()) {
            std::hint::spin_loop();
        }
    }

    /// Whether the receiver is reading the oldest loan, and will ring the doorbell afterwards.
    pub(super) fn is_being_read(&self) -> bool {
        let state = self.loans.front().and_then(Loan::slot).map(|slot| self.offer_state(slot));
        state.is_some_and(|state| !state.is_open() && state.taken().is_none())
    }

    /// A large frame has come from some peer.
    pub fn note_exchange(&mut self) {
        if let Some(offers) = &mut self.offers {
            offers.is_exchange = true;
        }
    }

    /// Whether a payload that is exposed now would be offered once its receiver had asked for it. If so it counts as sent.
    pub fn skips_offer(&mut self, payload: Payload<'_>) -> bool {
        let offers = self.offers.as_mut().filter(|offers| !offers.are_refused && can_offer(payload));
        offers.is_some_and(|offers| offers.choosers[class(payload.len)].plan_untimed_single())
    }

    /// Runs `copy`, which writes to the ring.
    pub(super) fn time_copy(&mut self, copy: impl FnOnce(&mut Self)) {
        let began = self.offers.as_ref().and_then(|offers| offers.timing.as_ref()).map(|_| Instant::now());
        copy(self);
        if let Some((began, timing)) = began.zip(self.offers.as_mut().and_then(|offers| offers.timing.as_mut())) {
            // The receiver's copy moves the same lines between the same caches.
            timing.copying += 2 * began.elapsed();
        }
    }

    /// The last loan has gone, and ends at `end`.
    pub(super) fn note_finished(&mut self, end: Mark) {
        if let Some(timing) = self.offers.as_mut().and_then(|offers| offers.timing.as_mut()) {
            timing.end = Some(end);
        }
    }

    /// Whether a burst that is timed is still in the ring.
    pub fn is_timing(&mut self) -> bool {
        let Some(end) = self.offers.as_ref().and_then(|offers| offers.timing.as_ref()?.end) else { return false };
        self.refresh();
        let is_unread = end.is_unread([&self.ring, &self.other_ring]);
        if let Some(offers) = self.offers.as_mut().filter(|_| !is_unread) {
            offers.finish_timing(Way::Ring);
        }
        is_unread
    }
}
