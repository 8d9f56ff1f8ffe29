//! Injects that still wait when their endpoint closes. They were reported as sent, so they must leave.
//!
//! One that has not started goes whatever the credit. The bytes of one that was offered follow it
//! as a *legacy*, which the receiver keeps until a receive takes the offer.

use super::inbound::Violation;
use super::operation::Awaits;
use super::receive::{Bytes, Label};
use super::transmit::Answer;
use super::{State, StationId, credit};
use crate::offer::INJECT_LEN;
use crate::transport::PeerId;
use crate::wire::{Header, kind};

/// An offer: its sender, the sender's life, and the sender's number for it.
pub(super) type LegacyKey = (PeerId, u32, u32);

impl State {
    /// Queues the waiting injects of one station, or of all, ahead of whatever ends it.
    pub(super) fn bequeath(&mut self, station: Option<StationId>) {
        let is_closing = |of| station.is_none_or(|station| station == of);
        let mut heirs = Vec::new();
        for (id, operation) in &mut self.operations {
            if !operation.is_held_inject || !is_closing(operation.origin.station) || operation.is_bequeathed {
                continue;
            }
            if operation.awaits == Awaits::ACCEPT {
                let header = Header::new(kind::LEGACY, 0, id as u32, 0, 0);
                self.peers[operation.peer].answers.push_back(Answer::Legacy(header, operation.gathered[..].into()));
            } else if operation.awaits != Awaits::START {
                continue;
            }
            operation.is_bequeathed = true;
            heirs.push(operation.peer);
        }
        heirs.sort_by_key(|peer| peer.0);
        heirs.dedup();
        for peer in heirs {
            for id in std::mem::take(&mut self.peers[peer].requests) {
                let operation = &mut self.operations[id as usize];
                if operation.is_bequeathed {
                    operation.awaits = Awaits::DATA;
                    self.peers[peer].under_way += 1;
                    self.peers[peer].answers.push_back(Answer::Inject(id));
                } else if is_closing(operation.origin.station) {
                    // It would arrive after injects that were called later.
                    self.fail_unstarted(id);
                } else {
                    self.peers[peer].requests.push_back(id);
                }
            }
            self.list(peer);
        }
    }

    pub(super) fn legacy_arrived(&mut self, Label { peer, header, .. }: Label, bytes: &[u8]) -> Result<(), Violation> {
        let key = (peer, self.peers[peer].epoch, header.op.get());
        if bytes.len() > INJECT_LEN || self.legacies.try_insert(key, Bytes::from_slice(bytes)).is_err() {
            return Err("sent the bytes of an offer twice, or too many");
        }
        self.kept += credit::cost(bytes.len());
        self.withhold(peer, bytes.len());
        Ok(())
    }

    /// Takes out the legacy of the offer `label`, which was made in `epoch`, if one has come.
    #[inline]
    pub(super) fn take_legacy(&mut self, label: &Label, epoch: u32) -> Option<Bytes> {
        let key = (label.peer, epoch, label.header.op.get());
        let bytes = if self.legacies.is_empty() { None } else { self.legacies.remove(&key) }?;
        self.kept -= credit::cost(bytes.len());
        if self.peers[label.peer].epoch == epoch && self.peers[label.peer].credit.release(bytes.len()) {
            self.answer(label.peer, Answer::Credit);
        }
        Some(bytes).filter(|bytes| bytes.len() == label.len)
    }

    /// A legacy outlasts its offer if the two crossed the receiver's answer.
    pub(super) fn drop_legacies_of_vacated(&mut self) {
        let stale = self.legacies.extract_if(|(peer, ..), _| !self.peers.has(*peer));
        self.kept -= stale.map(|(_, bytes)| credit::cost(bytes.len())).sum::<usize>();
        self.legacies.shrink_to_fit();
    }
}
