//! Accesses that were under way when their connection ended, in a session that can fail over.
//!
//! They go again as frames, after the next handshake. By then the target has closed every queue pair that the first
//! attempt could still arrive on, and has said how many writes with CQ data it has had. Those are not repeated.

use crate::peer::PeerId;
use crate::protocol::State;
use crate::protocol::operation::{Awaits, Operation};
use crate::wire::{flag, kind};

impl State {
    pub(super) fn repeat_lost_accesses(&mut self, id: PeerId) {
        let mut lost = self.operations_of(id);
        let (peer, operations) = (&mut self.peers[id], &mut self.operations);
        lost.retain(|&it| operations[it as usize].awaits.contains(Awaits::DEVICE));
        // Each has a smaller count than the peer has now.
        lost.sort_by_key(|&it| operations[it as usize].turn.wrapping_sub(peer.traffic.operations as u32));
        let mut written = peer.writes_made.wrapping_add(1);
        for &number in &lost {
            let operation = &mut operations[number as usize];
            (operation.awaits, operation.turn) = (Awaits::START, written);
            written = written.wrapping_add(operation.header.has(flag::CQ_DATA).into());
            (operation.was_revoked, operation.was_cut_off) = (true, true);
        }
        peer.under_way -= lost.len();
        for number in lost.into_iter().rev() {
            peer.requests.push_front(number);
        }
        self.list(id);
    }

    /// The peer has had `written` writes with CQ data, and so all the writes before them.
    pub(in crate::protocol) fn settle_lost_writes(&mut self, id: PeerId, written: u32) {
        let (peer, operations) = (&mut self.peers[id], &mut self.operations);
        let mut landed = Vec::new();
        let has_landed = |it: &Operation| it.header.kind == kind::WRITE && written.wrapping_sub(it.turn) as i32 >= 0;
        peer.requests.retain(|&number| {
            let operation = &mut operations[number as usize];
            let is_done = std::mem::take(&mut operation.was_cut_off) && has_landed(operation);
            landed.extend(is_done.then_some(number));
            !is_done
        });
        peer.writes_made = written;
        for number in landed {
            self.finish(number);
        }
    }
}
