//! Telling a peer that has no connection what has come from it, before this side closes.
//!
//! An outage may swallow the acknowledgement of a message that has arrived. A peer that never hears of it
//! waits for the peer timeout when it closes, and then reports a loss.

use std::time::Instant;

use super::handshake::Stage;
use super::outage::RECALL_GRACE;
use super::session::Reach;
use super::{PeerId, Sessions};

impl Sessions {
    /// Whether the peer is calling, and has not heard that its first injects were taken.
    pub(crate) fn owes_receipt(&self, peer: PeerId) -> bool {
        let past = &self.directory[peer].past;
        past.early.count > 0 && self.is_calling(past.identity) && self.connection_of(peer).is_none()
    }

    /// Whether the peer may not know that something of its has come, and a call could tell it.
    pub(crate) fn may_lack_receipt(&self, peer: PeerId, received: u64) -> bool {
        let entry = &self.directory[peer];
        let has_early = entry.past.early.count > 0;
        match &entry.session {
            Some(session) => {
                let is_callable = session.reach != Reach::None && !self.is_suspended(peer);
                (has_early || received > 0) && session.connection.is_none() && is_callable
            }
            // Its first call has broken off.
            None => {
                has_early
                    && entry.past.heard == (0, 0)
                    && entry.other_names.as_ref().is_none_or(|it| it.claim.is_none())
            }
        }
    }

    /// Calls the peer now, since the path may have healed after the last call. The resume is the receipt.
    pub(crate) fn call_with_receipt(&mut self, peer: PeerId, now: Instant) {
        if self.owes_receipt(peer) {
            return;
        }
        self.want(peer, now);
        self.outages.entry(peer).and_modify(|outage| outage.receipt_by = Some(now + RECALL_GRACE));
        self.call_afresh(peer, now);
    }

    /// Whether a handshake is under way that will tell the peer what has come.
    pub(crate) fn is_giving_receipt(&self, peer: PeerId, now: Instant) -> bool {
        let is_under_way = self.outages.get(&peer).is_some_and(|outage| {
            let is_taken = outage.call.is_some_and(|call| self.stage_of(call) != Some(Stage::Dialling));
            outage.receipt_by.is_some_and(|at| now < at || is_taken || self.is_calling(self.directory.identity(peer)))
        });
        is_under_way || self.owes_receipt(peer)
    }
}
