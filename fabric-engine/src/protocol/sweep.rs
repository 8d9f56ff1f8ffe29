//! Forgetting the peers that have gone, so that clients which come and go leave nothing behind.
//!
//! Queues name peers by number, and counting those uses would cost every message. So they are found
//! by a look through the queues, which the comings and goings since the last one have paid for.

use super::connection::Standing;
use super::peers::{Peer, SELF};
use super::{Chore, Engine, State, Thresholds};
use crate::transport::{PeerId, Transport};

impl State {
    /// Asks for a sweep if one is due.
    pub(super) fn consider_sweep(&mut self) {
        if self.peers.turnover >= self.sweep_after.max(Thresholds::get().sweep_interval) {
            self.peers.turnover = 0;
            self.chores.push(Chore::Sweep);
        }
    }

    fn is_idle(&self, peer: &Peer) -> bool {
        let is_recent = peer.last_fault.is_some() && self.peers.epochs_since(peer.epoch) < Thresholds::get().remembered;
        let has_work = peer.listed
            || peer.under_way > 0
            || peer.inflow.is_some()
            || !peer.requests.is_empty()
            || !peer.answers.is_empty()
            || peer.trial.is_some();
        // Nothing ever tells that the receiver of datagrams has gone.
        (peer.route.is_none() || self.is_lossy) && !is_recent && !has_work && peer.standing == Standing::Stranger
    }
}

impl<T: Transport> Engine<T> {
    #[cold]
    pub(super) fn sweep(&mut self) {
        let state = &mut self.state;
        if state.is_suspended {
            return;
        }
        let (mut is_named, mut entries) = (vec![false; state.peers.iter().len()], 0);
        let mut note = |peer: Option<PeerId>| {
            entries += 1;
            peer.into_iter().for_each(|peer| is_named[peer.index()] = true);
        };
        note(Some(SELF));
        state.stations.iter_mut().for_each(|(_, station)| station.inbox.peers().for_each(&mut note));
        state.lanes.iter().for_each(|lane| lane.sources().for_each(&mut note));
        state.fetches.iter().for_each(|(_, fetch)| note(Some(fetch.label.peer)));
        state.chores.iter().for_each(|chore| note(chore.peer()));

        let mut gone: Vec<_> = state.peers.ids().collect();
        gone.retain(|&id| !is_named[id.index()] && state.is_idle(&state.peers[id]) && self.link.transport.release(id));
        for &id in &gone {
            state.past_traffic.add(&state.peers[id].traffic);
        }
        state.peers.vacate(&gone);
        state.drop_legacies_of_vacated();
        state.sweep_after = state.peers.ids().count() / 4 + entries / 64;
    }
}
