//! What has arrived, and what else the engine has yet to hear.

use fabric_core::{ErrorKind, Fault};
use fabric_engine::transport::{PeerId, Sink};

use super::link::{LinkId, Stage};
use super::wire::{LaneEnd, Part, Stamp};
use super::{Report, VerbsTransport};
use crate::device::Completions;
use crate::sys::*;
use crate::{announce, name};

impl VerbsTransport {
    #[inline(always)]
    pub(super) fn receive(&mut self, sink: &mut impl Sink) {
        let mut room = Completions::new();
        let arrivals = self.shape.receives.poll(&mut room);
        if !arrivals.is_empty() {
            for arrival in arrivals {
                if let Some(id) = self.sender_of(arrival) {
                    self.arrive(id, arrival, sink);
                }
                self.inbox.give_back(arrival.wr_id as u32);
            }
            self.refill();
        }
    }

    /// Keeps some arrivals for the next poll, and says whether there were any.
    pub(super) fn set_arrivals_aside(&mut self) -> bool {
        let mut room = Completions::new();
        let arrivals = self.shape.receives.poll(&mut room);
        for arrival in &*arrivals {
            match self.sender_of(arrival) {
                Some(id) => self.reports.push_back((id, Report::Arrival(*arrival))),
                None => self.inbox.give_back(arrival.wr_id as u32),
            }
        }
        self.refill();
        !arrivals.is_empty()
    }

    #[inline(always)]
    pub(super) fn refill(&mut self) {
        // SAFETY: the ring's buffers outlive the queue.
        if let Err(error) = self.inbox.refill(|first| unsafe { self.shared.post(first) }) {
            self.break_down(Fault::system(format!("{} takes no receive buffers", self.port), error));
        }
    }

    /// The link that a message has come by, if it has come whole.
    #[inline(always)]
    fn sender_of(&mut self, arrival: &ibv_wc) -> Option<LinkId> {
        let id = *self.by_pair.get(&arrival.qp_num)?;
        if arrival.status != IBV_WC_SUCCESS {
            self.lose_to_status(id, arrival);
            return None;
        }
        // The first message may pass the confirmation.
        if self.links[id].stage == Stage::Accepting {
            self.establish(id);
        }
        Some(id)
    }

    #[inline(always)]
    fn arrive(&mut self, id: LinkId, arrival: &ibv_wc, sink: &mut impl Sink) {
        let Some(peer) = self.links[id].peer.or_else(|| self.identify(id, sink)) else { return };
        let (link, stamp) = (&mut self.links[id], Stamp::unpack(arrival.imm_data));
        // SAFETY: the slot has completed, and is not posted again until this has returned.
        let bytes = unsafe { self.inbox.slots.bytes(arrival.wr_id as u32, arrival.byte_len as usize) };
        if arrival.wc_flags & IBV_WC_WITH_IMM == 0 || link.is_ignored {
            return self.violation(id);
        }
        link.confirmed = stamp.delivered;
        match Part::read(stamp, bytes, link.due) {
            Some(Part::Whole { header, payload }) => sink.deliver(peer, header, payload),
            Some(Part::Begin { header, total, first }) => {
                sink.begin(peer, header, total);
                sink.absorb(peer, first);
                link.due = total - first.len();
            }
            Some(Part::More(next)) => {
                sink.absorb(peer, next);
                link.due -= next.len();
            }
            Some(Part::LaneRequest(far)) => return self.take_lane_request(id, far),
            Some(Part::LaneAnswer(far)) => return self.take_lane_answer(id, far),
            None => return self.violation(id),
        }
        link.delivered = link.delivered.wrapping_add((link.due == 0).into());
    }

    /// An honest peer has one request under way, so its answers cannot pile up.
    #[cold]
    fn take_lane_request(&mut self, id: LinkId, far: LaneEnd) {
        match self.links[id].backlog.iter().any(|it| it.is_lane_answer()) {
            true => self.violation(id),
            false => self.answer_lane(id, far),
        }
    }

    #[cold]
    fn take_lane_answer(&mut self, id: LinkId, far: LaneEnd) {
        if self.open_lane(id, far).is_none() && self.links[id].is_alive() {
            self.violation(id);
        }
    }

    #[cold]
    fn violation(&mut self, id: LinkId) {
        if !std::mem::replace(&mut self.links[id].is_ignored, true) {
            announce(format_args!("drops {}: it sent a malformed message", name::describe(&self.links[id].address)));
        }
        self.lose(id, Fault::new(ErrorKind::Protocol, "sent a malformed message, and was dropped"));
    }

    #[cold]
    fn identify(&mut self, id: LinkId, sink: &mut impl Sink) -> Option<PeerId> {
        let peer = (!self.links[id].is_disowned).then(|| sink.identify(&self.links[id].address))?;
        self.bind(id, peer);
        Some(peer)
    }

    pub(super) fn bind(&mut self, id: LinkId, peer: PeerId) {
        self.by_peer.resize(self.by_peer.len().max(peer.index() + 1), None);
        (self.by_peer[peer.index()], self.links[id].peer) = (Some(id), Some(peer));
    }

    #[inline(never)]
    pub(super) fn report(&mut self, sink: &mut impl Sink) {
        while let Some((id, report)) = self.reports.pop_front() {
            match (report, self.links[id].peer) {
                (Report::Arrival(arrival), _) => {
                    self.arrive(id, &arrival, sink);
                    self.inbox.give_back(arrival.wr_id as u32);
                }
                (Report::Failed, _) => {
                    if let (Some(peer), Some(fault)) = (self.unbind(id), self.links.remove(id).fault) {
                        sink.failed(peer, *fault);
                    }
                }
                (_, None) => {}
                (Report::Connected, Some(peer)) => sink.connected(peer),
                (Report::Released(token), _) => sink.released(token),
                (Report::Pulled(token), _) => sink.pulled(token, true),
                (Report::Transacted(token, outcome), _) => sink.transacted(token, outcome),
            }
        }
        self.refill();
    }
}
