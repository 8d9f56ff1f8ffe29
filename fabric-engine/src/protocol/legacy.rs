//! Injects that still wait when their endpoint closes. They were reported as sent, so they must leave.
//!
//! One that has not started goes whatever the credit. The bytes of one that was offered follow it
//! as a *legacy*, which the receiver keeps until a receive takes the offer.

use std::time::Duration;

use fabric_core::log;
use fabric_core::sync::{Deadline, wait_readable};

use super::inbound::{Purpose, Violation};
use super::operation::Awaits;
use super::receive::{Bytes, Label};
use super::transmit::Answer;
use super::{Engine, State, StationId, credit};
use crate::LINGER;
use crate::checkpoint::Condition;
use crate::offer::INJECT_LEN;
use crate::transport::{PeerId, Transport};
use crate::wire::{Header, kind};

/// The longest that a closing endpoint sleeps between two looks at its peers.
const NAP: Duration = Duration::from_millis(10);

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

    /// From now on no frame touches the application's memory, which a process that exits may have freed.
    fn stop_receiving(&mut self) {
        self.is_closing = true;
        self.stations.home.inbox.forget_receives();
        for inflow in self.peers.iter_mut().filter_map(|peer| peer.inflow.as_mut()) {
            inflow.room.clear();
            inflow.purpose = Purpose::Nothing;
        }
        for (_, fetch) in &mut self.fetches {
            fetch.claim.room.clear();
            fetch.ticket.clear();
        }
    }

    /// How many of the answers that wait for `peer` carry an inject.
    fn bequests(&self, peer: PeerId) -> usize {
        let is_bequest = |answer: &&Answer| match answer {
            Answer::Inject(_) | Answer::Legacy(..) => true,
            Answer::Data { op, .. } => {
                let operation = &self.operations[*op as usize];
                operation.is_held_inject && !operation.is_bequeathed
            }
            _ => false,
        };
        self.peers[peer].answers.iter().filter(is_bequest).count()
    }
}

impl<T: Transport> Engine<T> {
    /// Gives the transport every waiting inject, for as long as their peers take them. Returns the
    /// deadline for the rest of the closing.
    pub(super) fn execute_will(&mut self, mut deadline: Deadline) -> Deadline {
        self.state.bequeath(None);
        let mut heirs: Vec<_> = self.state.peers.ids().collect();
        let mut owed = usize::MAX;
        loop {
            self.pump();
            self.link.transport.flush();
            heirs.retain(|&peer| self.state.peers.has(peer) && self.state.bequests(peer) > 0);
            let left = heirs.iter().map(|&peer| self.state.peers[peer].answers.len()).sum();
            if owed != usize::MAX && (left < owed || self.is_any_suspended(&heirs)) {
                deadline = Deadline::after(Some(LINGER));
            }
            if heirs.is_empty() || deadline.has_passed() {
                break;
            }
            if std::mem::replace(&mut owed, left) == usize::MAX {
                self.state.stop_receiving();
            }
            if self.link.transport.arm() {
                let nap = deadline.remaining().map_or(NAP, |left| left.min(NAP));
                wait_readable(self.link.transport.descriptor(), Deadline::after(Some(nap)));
            }
            self.link.transport.poll(&mut self.state);
        }
        for peer in heirs {
            let (own, heir, count) = (self.address(), &self.state.peers[peer].address, self.state.bequests(peer));
            log::announce(format_args!("{own} closed before {heir} had taken {count} of its injects"));
        }
        deadline
    }

    fn is_any_suspended(&self, peers: &[PeerId]) -> bool {
        let mut condition = Condition::default();
        self.link.transport.describe(&mut condition);
        peers.iter().any(|peer| condition.absent.contains(peer))
    }
}
