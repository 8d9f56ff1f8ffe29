//! What has arrived, and what else the engine has yet to hear.

use fabric_core::{ErrorKind, Fault};
use fabric_engine::carrier::{Cause, ConnectionId, DeviceOutcome, Sink};

use super::connection::Stage;
use super::immediate::RECEIVE_ID;
use super::wire::{LaneEnd, Part, Stamp};
use super::worker::{Report, Worker};
use crate::device::Completions;
use crate::sys::*;

impl Worker {
    #[inline(always)]
    pub(super) fn receive(&mut self, sink: &mut impl Sink) {
        let mut room = Completions::new();
        let arrivals = self.shape.receives.poll(&mut room);
        if !arrivals.is_empty() {
            for arrival in arrivals {
                match self.sender_of(arrival) {
                    Some(id) => self.arrive(id, arrival, sink),
                    None => {
                        if let Some((id, len, data)) = self.take_other(arrival) {
                            sink.written(id, len, data);
                        }
                    }
                }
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
                None => {
                    if let Some((id, len, data)) = self.take_other(arrival) {
                        self.reports.push_back((id, Report::Written(len, data)));
                    }
                }
            }
        }
        self.refill();
        !arrivals.is_empty()
    }

    #[inline(always)]
    pub(super) fn refill(&mut self) {
        if let Err(error) = self.inbox.refill() {
            self.break_down(Fault::system(format!("{} takes no receive buffers", self.port), error));
        }
    }

    /// Takes a completion that has brought no message. It may be that of a write with CQ data.
    #[inline(never)]
    fn take_other(&mut self, arrival: &ibv_wc) -> Option<(ConnectionId, usize, u64)> {
        if arrival.wr_id == RECEIVE_ID {
            return self.take_immediate(arrival);
        }
        // The buffers of a pair's own queue come back together, once the pair has gone.
        if self.inbox.shared.is_some() {
            self.inbox.ring.give_back(arrival.wr_id as u32);
        }
        None
    }

    /// The connection that a message has come by, if it has come whole.
    #[inline(always)]
    fn sender_of(&mut self, arrival: &ibv_wc) -> Option<ConnectionId> {
        let id = *self.by_pair.get(&arrival.qp_num)?;
        if arrival.status != IBV_WC_SUCCESS {
            self.lose_to_status(id, arrival);
            return None;
        }
        // The first message may pass the connection manager's.
        if self.connections[id].stage == Stage::Accepting {
            self.establish(id);
        }
        Some(id)
    }

    #[inline(always)]
    fn arrive(&mut self, id: ConnectionId, arrival: &ibv_wc, sink: &mut impl Sink) {
        self.read(id, arrival, sink);
        if self.inbox.shared.is_some() {
            self.inbox.ring.give_back(arrival.wr_id as u32);
        } else if let Some(lane) = self.connections[id].ready_lane()
            && let Err(error) = self.inbox.post_own(&lane.pair, &[arrival.wr_id as u32])
        {
            self.lose_to_post(id, error);
        }
    }

    #[inline(always)]
    fn read(&mut self, id: ConnectionId, arrival: &ibv_wc, sink: &mut impl Sink) {
        let (connection, stamp) = (&mut self.connections[id], Stamp::unpack(arrival.imm_data));
        if arrival.wc_flags & IBV_WC_WITH_IMM == 0 || connection.is_ignored {
            return self.violation(id);
        }
        connection.confirmed = stamp.delivered;
        if connection.credit.take(stamp) {
            self.inbox.widen(&mut connection.allotment, &mut connection.credit);
            if !std::mem::replace(&mut connection.is_listed, true) {
                self.waiting.push_back(id);
            }
        }
        // SAFETY: the slot has completed, and is not posted again until this has returned.
        let bytes = unsafe { self.inbox.ring.bytes(arrival.wr_id as u32, arrival.byte_len as usize) };
        match Part::read(stamp, bytes, connection.due) {
            Some(Part::Whole { header, payload }) => sink.deliver(id, header, payload),
            Some(Part::Begin { header, total, first }) => {
                sink.begin(id, header, total);
                sink.absorb(id, first);
                connection.due = total - first.len();
            }
            Some(Part::More(next)) => {
                sink.absorb(id, next);
                connection.due -= next.len();
            }
            Some(Part::LaneRequest(far)) => return self.take_lane_request(id, far),
            Some(Part::LaneAnswer(far)) => return self.take_lane_answer(id, far),
            Some(Part::Receives(count)) => return self.take_receives(id, count),
            Some(Part::Nothing) => return,
            None => return self.violation(id),
        }
        connection.credit.delivered = connection.credit.delivered.wrapping_add((connection.due == 0).into());
    }

    /// An honest peer has one request under way.
    #[cold]
    fn take_lane_request(&mut self, id: ConnectionId, far: LaneEnd) {
        match self.connections[id].lane_answer {
            Some(_) => self.violation(id),
            None => self.answer_lane(id, far),
        }
    }

    #[cold]
    fn take_lane_answer(&mut self, id: ConnectionId, far: LaneEnd) {
        if self.connections[id].stage == Stage::Ready && self.open_lane(id, far).is_none() {
            self.violation(id);
        }
    }

    #[cold]
    fn violation(&mut self, id: ConnectionId) {
        self.connections[id].is_ignored = true;
        self.lose(id, Cause::Fatal, Fault::new(ErrorKind::Protocol, "sent a malformed message, and was dropped"));
    }

    #[inline(never)]
    pub(super) fn report(&mut self, sink: &mut impl Sink) {
        while let Some((id, report)) = self.reports.pop_front() {
            match report {
                Report::Accepted(sockets) => sink.accepted(id, sockets.map(|sockets| *sockets)),
                Report::Opened => sink.opened(id),
                Report::Arrival(arrival) => self.arrive(id, &arrival, sink),
                Report::Concealed(token, window) => {
                    self.keep_window(window);
                    sink.transacted(token, DeviceOutcome::Done);
                }
                Report::Written(len, data) => sink.written(id, len, data),
                Report::Released(token) => sink.released(id, token),
                Report::Pulled(token, has_succeeded) => sink.pulled(token, has_succeeded),
                Report::Transacted(token, outcome) => sink.transacted(token, outcome),
                Report::Ended(end) => sink.ended(id, end),
            }
        }
        self.refill();
    }
}
