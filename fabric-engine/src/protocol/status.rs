//! An engine's entry in the status of its process.

use serde_json::{Value, json};

use super::peers::SELF;
use super::{Engine, Lane};
use crate::checkpoint::Condition;
use crate::transport::Transport;

impl<T: Transport> Engine<T> {
    pub(crate) fn describe(&mut self, provider: &str) -> (Value, Vec<String>) {
        let (mut condition, state) = (Condition::default(), &mut self.state);
        self.link.transport.describe(&mut condition);
        let mut is_absent = vec![false; state.peers.iter().len()];
        condition.absent.iter().for_each(|peer| is_absent[peer.index()] = true);
        let describe_peer = |id| {
            let peer = &state.peers[id];
            let standing = match peer.route {
                _ if is_absent[id.index()] => "suspended",
                Some(route) if route.connected => "connected",
                Some(_) => "connecting",
                None if peer.last_fault.is_some() => "failed",
                None => "heard from",
            };
            json!({
                "address": peer.address.to_string(),
                "fi_addr": state.peers.number_of(id).map(|addr| addr.0),
                "state": standing,
                "route": peer.route.map(|route| route.name),
                "under_way": peer.under_way,
                "queued": peer.requests.len() + peer.answers.len(),
                "last_fault": peer.last_fault.as_ref().map(|fault| &fault.reason),
            })
        };
        let peers: Vec<_> = state.peers.ids().filter(|&id| id != SELF).map(describe_peer).collect();
        let depths = state.stations.iter_mut().map(|(_, station)| station.inbox.depths());
        let (posted, unexpected) = depths.fold((0, 0), |sum, depths| (sum.0 + depths.0, sum.1 + depths.1));
        let entry = json!({
            "provider": provider,
            "address": state.peers[SELF].address.to_string(),
            "outdated": state.outdated.is_some(),
            "posted_receives": posted,
            "unexpected_messages": unexpected,
            "operations": state.operations.len(),
            "unread_completions": state.lanes.iter().map(Lane::unread).sum::<usize>(),
            "peers": peers,
        });
        (entry, condition.blockers)
    }
}
