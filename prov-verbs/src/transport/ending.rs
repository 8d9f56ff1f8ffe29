//! The end of a link, and of the endpoint.

use std::time::Duration;

use fabric_core::sync::Deadline;
use fabric_core::{Address, ErrorKind, Fault};
use fabric_engine::transport::PeerId;

use super::link::{LinkId, Stage};
use super::transmit::Outgoing;
use super::{Report, VerbsTransport, Wrapper};
use crate::sys::*;
use crate::{announce, name};

/// How long a failed queue pair is given to hand its requests back. It needs microseconds.
const FLUSH_PATIENCE: Duration = Duration::from_millis(20);

const CLOSING_PAUSE: Duration = Duration::from_micros(100);

/// A peer that was never reached, for another transport to try.
pub struct Unreached {
    /// Its number.
    pub peer: PeerId,
    /// Its address.
    pub address: Address,
    /// Why it was not reached.
    pub fault: Fault,
    /// The one frame of the engine's that was accepted for it.
    pub frame: Option<Outgoing>,
}

impl VerbsTransport {
    /// Notes a link's first fault. It is closed later, where no completion is being handled.
    #[cold]
    pub(super) fn fail(&mut self, id: LinkId, fault: Fault) {
        let link = &mut self.links[id];
        if link.is_alive() {
            (link.stage, link.fault) = (Stage::Failing, Some(Box::new(fault)));
            self.failing.push(id);
        }
    }

    /// As [`fail`](Self::fail), where the reason is the rest of a sentence that starts with the peer.
    #[cold]
    pub(super) fn lose(&mut self, id: LinkId, mut fault: Fault) {
        fault.reason = format!("{} {}", name::describe(&self.links[id].address), fault.reason);
        self.fail(id, fault);
    }

    #[cold]
    pub(super) fn lose_to_status(&mut self, id: LinkId, completion: &ibv_wc) {
        let (port, config) = (&self.port, &self.site.config);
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
        let status = self.site.adapter().context.status_text(completion.status);
        self.lose(
            id,
            fault.cause(format!("{status} (status {}, vendor error {:#x})", completion.status, completion.vendor_err)),
        );
    }

    /// Closes a link at once, and tells the engine nothing more of it.
    pub(super) fn abandon(&mut self, id: LinkId) {
        self.links[id].is_disowned = true;
        self.unbind(id);
        self.fail(id, Fault::new(ErrorKind::Canceled, "the link was given up"));
        self.close_failed();
    }

    pub(super) fn unbind(&mut self, id: LinkId) -> Option<PeerId> {
        self.links[id].peer.take().inspect(|peer| self.by_peer[peer.index()] = None)
    }

    #[inline(always)]
    pub(super) fn close_failed(&mut self) {
        while let Some(id) = self.failing.pop() {
            self.close(id);
        }
    }

    #[cold]
    fn close(&mut self, id: LinkId) {
        self.post_gathered();
        self.stop(id);
        // What did arrive is delivered before the failure, and destroying the pair may discard it.
        while self.set_arrivals_aside() {}
        self.hang_up(id);
        self.waiting.retain(|&other| other != id);
        let link = &mut self.links[id];
        for lane in [link.main.take(), link.access.take()].into_iter().flatten() {
            self.by_pair.remove(&lane.pair.number);
            self.outbox.dismantle(lane);
        }
        (link.stage, link.responder) = (Stage::Closed, None);
        link.exposures.clear();
        self.by_address.remove(&link.address);

        let backlog = std::mem::take(&mut link.backlog);
        let is_recall = backlog.iter().any(|frame| Wrapper::is_recall(frame.header()));
        let frame = backlog.into_iter().find(|frame| !Wrapper::is_signal(frame.header()));
        let has_spoken = self.reports.iter().any(|(of, report)| *of == id && matches!(report, Report::Arrival(_)));
        let is_unreached = self.patience.is_some() && link.deadline.is_some() && !has_spoken && !is_recall;
        link.is_disowned |= is_unreached;
        if is_unreached && let (address, Some(fault)) = (link.address.clone(), link.fault.take()) {
            let peer = self.unbind(id);
            self.unreached.extend(peer.map(|peer| Unreached { peer, address, fault: *fault, frame }));
        }
        // Otherwise callers that come to nothing would pile up while the application does not poll.
        if self.links[id].peer.is_none() && !has_spoken {
            self.reports.retain(|(of, _)| *of != id);
            self.links.remove(id);
        } else {
            self.reports.push_back((id, Report::Failed));
        }
    }

    /// Has the device give back the shared receive buffer that the pair may be filling.
    fn stop(&mut self, id: LinkId) {
        let Some(lane) = self.links[id].main.as_mut().filter(|lane| lane.pair.state == IBV_QPS_RTS) else { return };
        if lane.pair.modify(&self.port, ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, 0).is_err() {
            return;
        }
        self.outbox.add_probe(lane, true);
        let deadline =
            Deadline::after(Some(if self.outbox.post(lane).is_ok() { FLUSH_PATIENCE } else { Duration::ZERO }));
        while self.links[id].main.as_ref().is_some_and(|lane| lane.outstanding() > 0) && !deadline.has_passed() {
            if !self.reap() {
                std::thread::yield_now();
            }
        }
    }

    /// The next peer that was not reached, if this transport was [opened beside](crate::VerbsNetwork::open_beside)
    /// another. It is not reported as failed. Ask after every call but those that send.
    #[inline(always)]
    pub fn take_unreached(&mut self) -> Option<Unreached> {
        self.unreached.pop()
    }

    /// One step of an endpoint that is closing. It drops what arrives, or two that close would wait for each other.
    pub(super) fn step_closing(&mut self) {
        self.tend();
        self.set_arrivals_aside();
        self.reports.retain(|(_, report)| {
            let Report::Arrival(arrival) = report else { return true };
            self.inbox.give_back(arrival.wr_id as u32);
            false
        });
        self.refill();
    }

    pub(super) fn pause() {
        std::thread::sleep(CLOSING_PAUSE);
    }

    /// Waits until peers' devices have acknowledged every frame, and hangs up.
    pub(super) fn finish(&mut self, deadline: Deadline) {
        self.post_gathered();
        while !self.ask_for_acknowledgements() && !deadline.has_passed() {
            Self::pause();
            self.step_closing();
        }
        for id in self.link_ids() {
            let link = &self.links[id];
            let is_unacknowledged = link.main.as_ref().is_some_and(|lane| lane.completed < link.last_frame);
            if link.stage == Stage::Ready && (is_unacknowledged || !link.backlog.is_empty()) {
                announce(format_args!(
                    "closes before {} has taken all that was sent to it",
                    name::describe(&link.address)
                ));
            }
            self.hang_up(id);
        }
        self.switchboard.linger();
    }

    /// Says whether all have come.
    fn ask_for_acknowledgements(&mut self) -> bool {
        let mut is_settled = true;
        for id in self.link_ids() {
            let link = &mut self.links[id];
            let last_frame = link.last_frame;
            is_settled &= link.stage == Stage::Closed || link.backlog.is_empty();
            let Some(lane) = link.ready_lane().filter(|lane| lane.completed < last_frame) else { continue };
            is_settled = false;
            if lane.signalled < last_frame && self.outbox.has_room(lane) {
                self.outbox.add_probe(lane, true);
                self.post_chain(id);
            }
        }
        is_settled
    }
}
