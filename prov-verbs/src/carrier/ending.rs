//! The end of a connection.

use std::time::{Duration, Instant};

use fabric_core::sync::Deadline;
use fabric_core::{ErrorKind, Fault};
use fabric_engine::carrier::{Cause, ConnectionId, End, Salvage};

use super::connection::{Connection, Stage};
use super::lane::Lane;
use super::worker::{Report, Worker};
use crate::name;
use crate::sys::*;

/// How long a failed queue pair is given to hand its requests back. It needs microseconds.
pub(super) const FLUSH_PATIENCE: Duration = Duration::from_millis(20);

/// How long the last frames, such as a goodbye, are given to leave before their queue pair is stopped.
/// They need a round trip. For a while after a wait in vain, the next are short, so that they do not add up.
const LAST_FRAMES_PATIENCE: Duration = Duration::from_millis(100);
const SHORT_PATIENCE: Duration = Duration::from_millis(1);
const SHORT_PATIENCE_LASTS: Duration = Duration::from_secs(1);

impl Worker {
    /// Notes a connection's first fault. It is ended later, where no completion is being handled.
    #[cold]
    pub(super) fn fail(&mut self, id: ConnectionId, end: Box<End>) {
        let connection = &mut self.connections[id];
        if connection.stage != Stage::Ended {
            connection.stage = Stage::Ended;
            self.failing.push((id, end));
            self.watcher.wake();
        }
    }

    /// As [`fail`](Self::fail), where the reason is the rest of a sentence that starts with the peer.
    #[cold]
    pub(super) fn lose(&mut self, id: ConnectionId, cause: Cause, mut fault: Fault) {
        fault.reason = format!("{} {}", name::describe(&self.connections[id].peer), fault.reason);
        self.fail(id, End::new(cause, fault));
    }

    #[cold]
    pub(super) fn lose_to_status(&mut self, id: ConnectionId, completion: &ibv_wc) {
        let (port, config) = (&self.port, &self.open_port.config);
        let fault = match completion.status {
            IBV_WC_RETRY_EXC_ERR => {
                let tries = format!("retry_cnt {} and timeout {}", config.retry_cnt, config.timeout);
                let reason = format!("has died or cannot be reached from {port}: the retries ran out, with {tries}");
                Fault::new(ErrorKind::TimedOut, reason)
            }
            IBV_WC_RNR_RETRY_EXC_ERR => {
                let reason =
                    format!("has no receive buffer, and the retries ran out, with rnr_retry {}", config.rnr_retry);
                Fault::new(ErrorKind::NoReceiver, reason).remedy("set FI_VERBS_RNR_RETRY to 7, which waits for ever")
            }
            IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_OP_ERR => {
                Fault::new(ErrorKind::RemoteIo, "has a device that refused a request")
            }
            _ => Fault::new(ErrorKind::Io, format!("is lost: a request to it failed on {port}")),
        };
        // A message or a buffer that this device refuses would be refused on the next connection too.
        let is_fatal = matches!(completion.status, IBV_WC_LOC_LEN_ERR | IBV_WC_LOC_QP_OP_ERR | IBV_WC_LOC_PROT_ERR);
        let status = self.open_port.adapter().context.status_text(completion.status);
        let status = format!("{status} (status {}, vendor error {:#x})", completion.status, completion.vendor_err);
        self.lose(id, if is_fatal { Cause::Fatal } else { Cause::Unreachable }, fault.cause(status));
    }

    /// Counts the requests up to the last frame that was sent, and sees to it that a completion covers them.
    pub(super) fn undelivered(&mut self, id: ConnectionId) -> usize {
        self.post_gathered();
        let connection = &mut self.connections[id];
        let (last_sent, count) = (connection.last_sent, connection.last_sent.saturating_sub(connection.acknowledged));
        if count > 0
            && let Some(lane) = connection.ready_lane()
        {
            self.is_awaited = true;
            // A lane without room has a completion to come.
            if lane.signalled < last_sent && self.outbox.has_room(lane) {
                connection.add_probe(&mut self.outbox, true);
                self.post_chain(id);
            }
        }
        count as usize
    }

    pub(super) fn shutdown(&mut self, id: ConnectionId) {
        self.await_last_frames(id);
        self.lose(id, Cause::Closed, Fault::new(ErrorKind::ConnectionAborted, "was disconnected by this endpoint"));
        self.end_failing();
    }

    pub(super) fn close(&mut self, id: ConnectionId, salvage: &mut dyn Salvage) {
        self.await_last_frames(id);
        self.failing.retain(|(other, _)| *other != id);
        self.connections[id].stage = Stage::Ended;
        self.dismantle(id);
        self.reports.retain(|(of, report)| {
            match *report {
                _ if *of != id => {}
                Report::Arrival(arrival) if self.inbox.shared.is_some() => {
                    self.inbox.ring.give_back(arrival.wr_id as u32);
                }
                Report::Written(len, data) => salvage.written(len, data),
                _ => {}
            }
            *of != id
        });
        self.inbox.release(self.connections.remove(id).allotment);
        self.refill();
    }

    fn await_last_frames(&mut self, id: ConnectionId) {
        let is_hurried = self.last_vain_wait.is_some_and(|then| then.elapsed() < SHORT_PATIENCE_LASTS);
        let deadline = Deadline::after(Some(if is_hurried { SHORT_PATIENCE } else { LAST_FRAMES_PATIENCE }));
        while self.connections[id].stage == Stage::Ready && self.undelivered(id) > 0 {
            if deadline.has_passed() {
                self.last_vain_wait = Some(Instant::now());
                return;
            }
            self.reap_or_yield();
        }
    }

    fn reap_or_yield(&mut self) {
        if !self.reap() {
            std::thread::yield_now();
        }
    }

    #[inline(always)]
    pub(super) fn end_failing(&mut self) {
        while let Some((id, end)) = self.failing.pop() {
            self.dismantle(id);
            self.reports.push_back((id, Report::Ended(end)));
        }
    }

    /// Gives up all that an ended connection has of the device and the connection manager.
    #[cold]
    fn dismantle(&mut self, id: ConnectionId) {
        if self.connections[id].main.is_none() {
            return;
        }
        self.post_gathered();
        self.stop(id, |connection| connection.main.as_mut());
        self.stop(id, |connection| connection.access.open());
        self.drop_responder(id);
        // What did arrive is delivered before the end, and destroying the pair may discard it.
        while self.set_arrivals_aside() {}
        self.disconnect(id);
        self.waiting.retain(|&other| other != id);
        self.waking.forget(id);
        let connection = &mut self.connections[id];
        connection.free_windows();
        for lane in [connection.main.take(), connection.access.take()].into_iter().flatten() {
            self.by_pair.remove(&lane.pair.number);
            self.outbox.dismantle(lane);
        }
        connection.loan = None;
        connection.exposures.clear();
        self.has_news |= self.is_awaited;
    }

    /// Has the device hand back every request of a lane, and the shared receive buffer that it may be filling.
    fn stop(&mut self, id: ConnectionId, lane_of: fn(&mut Connection) -> Option<&mut Lane>) {
        let Some(lane) = lane_of(&mut self.connections[id]).filter(|lane| lane.pair.state == IBV_QPS_RTS) else {
            return;
        };
        if lane.pair.modify(&self.port, ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, 0).is_err() {
            return;
        }
        let sharer = lane.pair.shape.shared.is_some().then_some(lane.pair.number);
        self.outbox.add_probe(lane, true);
        let deadline =
            Deadline::after(Some(if self.outbox.post(lane).is_ok() { FLUSH_PATIENCE } else { Duration::ZERO }));
        // It looks once even if it has lost its processor until after the deadline.
        while self.reap() {}
        while lane_of(&mut self.connections[id]).is_some_and(|lane| lane.outstanding() > 0) && !deadline.has_passed() {
            self.reap_or_yield();
        }
        if let Some(number) = sharer {
            self.shape.adapter.await_last_receive(number);
        }
    }
}
