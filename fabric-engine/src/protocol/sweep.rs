//! Forgetting the peers that have gone, so that clients which come and go leave nothing behind.
//!
//! Queues name peers by number, and counting those uses would cost every message. So they are found
//! by a look through the queues, which the comings and goings since the last one have paid for.

use super::connection::Standing;

use super::{Chore, Engine, State, Thresholds};
use crate::peer::PeerId;

impl State {
    /// Asks for a sweep if one is due.
    pub(super) fn consider_sweep(&mut self) {
        if self.peers.sessions.directory.turnover >= self.sweep_after.max(Thresholds::get().sweep_interval) {
            self.peers.sessions.directory.turnover = 0;
            self.chores.push(Chore::Sweep);
        }
    }

    fn is_idle(&self, id: PeerId) -> bool {
        let peer = &self.peers[id];
        let is_recent = peer.last_fault.is_some() && self.peers.epochs_since(peer.epoch) < Thresholds::get().remembered;
        let has_work = peer.listed
            || peer.is_owed_ack
            || peer.under_way > 0
            || peer.inflow.is_some()
            || !peer.requests.is_empty()
            || !peer.answers.is_empty();
        let owes_news = self.peers.untold_loss(id).is_some();
        // The application may be about to answer a datagram, or a first inject whose handshake is not over.
        let may_be_caller = peer.is_reached || self.peers.sessions.owes_receipt(id);
        !is_recent && !has_work && !owes_news && !may_be_caller && peer.standing == Standing::Stranger
    }
}

impl Engine {
    #[cold]
    pub(super) fn sweep(&mut self) {
        let state = &mut self.state;
        if state.is_suspended {
            return;
        }
        let (mut is_named, mut entries) = (vec![false; state.peers.iter().len()], 0);
        let mut note = |peer: Option<PeerId>| {
            entries += 1;
            if let Some(peer) = peer {
                is_named[peer.index()] = true;
            }
        };
        note(Some(PeerId::SELF));
        state.contexts.iter_mut().for_each(|(_, ctx)| ctx.inbox.peers().for_each(&mut note));
        state
            .cq_buffers
            .iter()
            .for_each(|cq_buffer| cq_buffer.sources().for_each(|it| note(Some(it).filter(|&it| it != PeerId::NOBODY))));
        state.rndvs.iter().for_each(|(_, rndv)| note(Some(rndv.label.peer)));
        state.chores.iter().for_each(|chore| note(chore.peer()));

        let mut idle = state.peers.sessions.directory.ids();
        idle.retain(|&id| !is_named[id.index()] && state.is_idle(id));
        let gone = state.peers.sessions.release(idle);
        for &id in &gone {
            state.past_traffic.add(&state.peers[id].traffic);
            if let Some(datagrams) = &mut self.transport.datagrams {
                datagrams.forget(id);
            }
        }
        state.peers.vacate(&gone);
        state.peers.sessions.shrink();
        state.sweep_after = state.peers.sessions.directory.ids().len() / 4 + entries / 64;
    }
}
