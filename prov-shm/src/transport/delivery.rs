//! Handing a lane to its receiver, as soon as that can take it.

use std::time::{Duration, Instant};

use fabric_core::ErrorKind;
use fabric_engine::checkpoint::Absence;
use fabric_engine::transport::PeerId;

use super::{Report, ShmTransport, Undelivered};
use crate::greeting::Terms;
use crate::switchboard::{Line, Unsent};

/// How often a peer that is suspended is called. One that knows this side calls by itself when it resumes.
pub(super) const CALL_PERIOD: Duration = Duration::from_millis(50);

impl ShmTransport {
    pub(super) fn deliver_lanes(&mut self) {
        if std::mem::take(&mut self.upkeep.has_undelivered) | std::mem::take(&mut self.upkeep.awaits_absent) {
            for peer in (0..self.links.len() as u32).map(PeerId) {
                let Some(delivered) = self.deliver_lane(peer) else { break };
                if delivered {
                    self.report(Report::Connected(peer));
                }
            }
        }
    }

    /// The peer has come back, and need not wait for the next call.
    pub(super) fn hail(&mut self, peer: PeerId) {
        let undelivered = self.link(peer).and_then(|link| link.undelivered.as_deref_mut());
        undelivered.and_then(|it| it.absence.as_mut()).into_iter().for_each(|(_, call_at)| *call_at = Instant::now());
        if !self.is_leaving && self.deliver_lane(peer) == Some(true) {
            self.report(Report::Connected(peer));
        }
    }

    /// Tries to hand the peer its lane. Returns whether that has just succeeded, or `None` if no
    /// peer can be handed one now.
    pub(super) fn deliver_lane(&mut self, peer: PeerId) -> Option<bool> {
        let Some(mut undelivered) = self.link(peer).and_then(|link| link.undelivered.take()) else {
            return Some(false);
        };
        let (now, absence) = (Instant::now(), undelivered.absence.map(|(absence, _)| absence));
        let is_due = undelivered.absence.is_none_or(|(_, call_at)| now >= call_at);
        let unsent = match is_due.then(|| self.greet(peer, &mut undelivered)) {
            Some(Ok(line)) => {
                self.link(peer)?.line = Some(line);
                return Some(true);
            }
            Some(Err(unsent)) => Some(unsent),
            None => None,
        };
        let waits_for = match &unsent {
            None => None,
            Some(Unsent::Suspended) => {
                absence.filter(Absence::is_announced).or(Some(Absence::announced(self.history.limit)))
            }
            Some(Unsent::Failed(error)) => {
                // Running short of something is no reason to give up a peer that has been waited for.
                let is_passing = matches!(
                    error.kind(),
                    ErrorKind::ConnectionRefused | ErrorKind::TooManyFiles | ErrorKind::NoMemory
                );
                let excuse =
                    absence.filter(|absence| is_passing && (absence.is_announced() || absence.excuses(error.kind())));
                if excuse.is_none() {
                    self.condemn(peer, error.clone());
                    return Some(false);
                }
                excuse
            }
            Some(Unsent::NotYet | Unsent::NoneYet) => {
                self.upkeep.has_undelivered = true;
                None
            }
        };
        if let Some(fault) = waits_for.and_then(|absence| absence.expiry(&undelivered.address)) {
            self.condemn(peer, fault.into());
            return Some(false);
        }
        undelivered.absence = waits_for.map(|absence| (absence, now + CALL_PERIOD)).or(undelivered.absence);
        self.upkeep.awaits_absent |= undelivered.absence.is_some();
        self.link(peer)?.undelivered = Some(undelivered);
        (!matches!(unsent, Some(Unsent::NoneYet))).then_some(false)
    }

    fn greet(&mut self, peer: PeerId, undelivered: &mut Undelivered) -> Result<Line, Unsent> {
        let line = self.switchboard.find_or_dial(&undelivered.address)?;
        self.past(peer);
        let (Some(link), acquaintance) = (&mut self.links[peer.index()], &mut self.pasts[peer.index()].acquaintance)
        else {
            return Err(Unsent::NotYet);
        };
        let deed = match &mut undelivered.deed {
            Some(deed) => deed,
            vacant => {
                let (lane, deed) = self.lanes.allocate().map_err(Unsent::Failed)?;
                link.outbound.transplant(lane);
                self.upkeep.excuses_receivers = false;
                vacant.insert(deed)
            }
        };
        let mut terms = Terms { stream: link.stream, lineage: acquaintance.present(&self.history), ..Terms::default() };
        if undelivered.is_reunion {
            terms.expects = self.inbound.of(peer).map_or(0, |inbound| inbound.stream);
        }
        self.switchboard.greet(line, (peer, &undelivered.address), deed, terms).map(|()| line)
    }
}
