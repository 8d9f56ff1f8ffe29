//! A connection's queue pair for one-sided accesses, and the one that answers its peer's.

use fabric_core::log::{self, Level, Subsystem};
use fabric_core::{Error, Result};
use fabric_engine::carrier::{ConnectionId, DeviceOutcome, MAX_SEGMENTS};

use super::connection::{AccessLane, Stage, remote_rights};
use super::immediate::{RECEIVES, Responder};
use super::lane::Lane;
use super::opening::random_psn;
use super::wire::LaneEnd;
use super::worker::{Report, Worker};
use crate::device::{QueuePair, Shape, Slots};
use crate::sys::*;

impl Worker {
    /// The lane that takes an access, which is asked for at the first. Its jobs wait until it is open.
    pub(super) fn access_lane(&mut self, id: ConnectionId) -> Option<&mut Lane> {
        let connection = &self.connections[id];
        connection.terms.filter(|terms| connection.stage == Stage::Ready && terms.initiator_depth > 0)?;
        // The engine may have yet to hear of revoked accesses, which a new lane's must not pass.
        if matches!(connection.access, AccessLane::Absent) && self.reports.is_empty() {
            let lane = self.request_lane(id).inspect_err(note_frames);
            self.connections[id].access = lane.map_or(AccessLane::Refused, AccessLane::Requested);
            self.advance(id);
            self.await_peer(id);
        }
        self.connections[id].access.any()
    }

    fn access_shape(&self, max_send_wr: u32, max_recv_wr: u32) -> Shape {
        let max_send_sge = self.shape.adapter.segments.min(MAX_SEGMENTS as u32);
        let cap = ibv_qp_cap { max_send_wr, max_send_sge, max_recv_wr, max_recv_sge: 1, ..self.shape.cap };
        Shape { shared: None, cap, ..self.shape.clone() }
    }

    /// The byte that a flush reads at a responder, and that it lands in at an initiator.
    fn flush_byte(&mut self) -> Result<&Slots> {
        let byte = self.outbox.flush_byte.take().map_or_else(|| Slots::exposed(&self.open_port.protection, 1), Ok)?;
        Ok(self.outbox.flush_byte.insert(byte))
    }

    fn request_lane(&mut self, id: ConnectionId) -> Result<Box<Lane>> {
        self.flush_byte()?;
        let lane = self.new_lane(self.access_shape(self.shape.cap.max_send_wr, 1))?;
        self.by_pair.insert(lane.pair.number, id);
        self.connections[id].lane_request = Some(Box::new(lane.end()));
        Ok(Box::new(lane))
    }

    /// Gives the peer's new access lane a responder, in place of the one that it has given up.
    pub(super) fn answer_lane(&mut self, id: ConnectionId, far: LaneEnd) {
        let Some(terms) = self.connections[id].terms.filter(|_| self.connections[id].stage == Stage::Ready) else {
            return;
        };
        self.drop_responder(id);
        let (has_regions, receives) =
            (self.role.has_regions && self.connections[id].is_trusted, RECEIVES.min(self.port.limits.queue_len));
        let mut connected = || {
            let (mut pair, psn) = (QueuePair::new(self.access_shape(1, receives))?, random_psn()?);
            terms.connect(&mut pair, psn, (far, remote_rights(&self.port)), &self.port, &self.open_port.config)?;
            let byte = self.flush_byte()?;
            let (flush_address, flush_rkey) = (byte.entry(0, 1).addr.into(), byte.rkey().into());
            Result::Ok((
                LaneEnd { qp_num: pair.number.into(), psn: psn.into(), flush_address, flush_rkey },
                Box::new(Responder::new(pair)),
            ))
        };
        let (near, responder) = has_regions.then(|| connected().inspect_err(note_frames).ok()).flatten().unzip();
        self.connections[id].responder = responder;
        self.connections[id].lane_answer = Some(Box::new(near.unwrap_or_default()));
        self.advance(id);
    }

    /// `None` if no lane was asked for.
    pub(super) fn open_lane(&mut self, id: ConnectionId, far: LaneEnd) -> Option<()> {
        let connection = &mut self.connections[id];
        let (AccessLane::Requested(lane), Some(terms)) = (&mut connection.access, connection.terms) else {
            return None;
        };
        lane.flush_target = ibv_rdma_target { remote_addr: far.flush_address.get(), rkey: far.flush_rkey.get() };
        let mut connect = || terms.connect(&mut lane.pair, lane.psn, (far, 0), &self.port, &self.open_port.config);
        if far.qp_num != 0 && connect().inspect_err(note_frames).is_ok() {
            connection.access = AccessLane::Open(Box::new(connection.access.take()?));
            self.advance(id);
        } else {
            self.drop_access_lane(id);
            self.connections[id].access = AccessLane::Refused;
        }
        Some(())
    }

    /// Destroys a lane that has nothing under way. The engine repeats the jobs that it has left as frames.
    #[cold]
    pub(super) fn drop_access_lane(&mut self, id: ConnectionId) {
        let Some(lane) = self.connections[id].access.take() else { return };
        self.by_pair.remove(&lane.pair.number);
        let tokens = self.outbox.dismantle(lane).into_iter();
        self.reports.extend(tokens.map(|token| (id, Report::Transacted(token, DeviceOutcome::Revoked))));
    }
}

fn note_frames(error: &Error) {
    log::write(crate::NAME, Level::Warn, Subsystem::EndpointControl, format_args!("RMA goes as messages: {error}"));
}
