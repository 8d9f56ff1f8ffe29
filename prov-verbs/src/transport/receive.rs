//! What has arrived, and what else the engine has yet to hear.

use fabric_core::{ErrorKind, Fault};
use fabric_engine::transport::{MAX_HEADER_LEN, PeerId, SMALL_PAYLOAD_LEN, Sink};
use zerocopy::FromBytes;

use super::link::{LinkId, Stage};
use super::wire::{self, LaneEnd, Stamp};
use super::{Report, VerbsTransport};
use crate::device::Completions;
use crate::sys::*;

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
        let is_stamped = arrival.wc_flags & IBV_WC_WITH_IMM != 0 && stamp.header_len <= MAX_HEADER_LEN;
        let Some((header, rest)) = bytes.split_at_checked(stamp.header_len).filter(|_| is_stamped && !link.is_ignored)
        else {
            return self.violation(id);
        };
        link.confirmed = stamp.delivered;
        match (stamp.kind, link.due) {
            (wire::WHOLE, 0) => sink.deliver(peer, header, rest),
            (wire::BEGIN, 0) => {
                let total = rest.split_first_chunk().map(|(total, part)| (u64::from_le_bytes(*total) as usize, part));
                let Some((total, part)) =
                    total.filter(|&(total, part)| total > SMALL_PAYLOAD_LEN && total >= part.len())
                else {
                    return self.violation(id);
                };
                sink.begin(peer, header, total);
                sink.absorb(peer, part);
                link.due = total - part.len();
            }
            (wire::MORE, due @ 1..) if rest.len() <= due => {
                sink.absorb(peer, rest);
                link.due -= rest.len();
            }
            (kind, _) => {
                let far = LaneEnd::read_from_bytes(header).ok();
                return self.take_control(id, kind, far);
            }
        }
        link.delivered = link.delivered.wrapping_add((link.due == 0).into());
    }

    #[cold]
    fn take_control(&mut self, id: LinkId, kind: u8, far: Option<LaneEnd>) {
        match (kind, far) {
            // An honest peer has one request under way, so its answers cannot pile up.
            (wire::LANE_REQUEST, Some(far)) if !self.links[id].backlog.iter().any(|it| it.is_lane_answer()) => {
                self.answer_lane(id, far);
            }
            (wire::LANE_ANSWER, Some(far)) if self.open_lane(id, far).is_some() || !self.links[id].is_alive() => {}
            _ => self.violation(id),
        }
    }

    #[cold]
    fn violation(&mut self, id: LinkId) {
        self.links[id].is_ignored = true;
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
