//! An engine's entry in the status of its process.

use fabric_core::suspension::job;
use serde_json::{Value, json};

use super::{CqBuffer, Engine};
use crate::carrier::Blockers;
use crate::peer::{Pair, PairId, PeerId};

impl Engine {
    pub(crate) fn describe(&mut self, provider: &str) -> (Value, Vec<String>) {
        let rails = self.describe_rails();
        let (mut blockers, transport, state) = (Blockers::default(), &self.transport, &mut self.state);
        for route in &transport.routes.list {
            route.carrier.describe(&mut blockers);
        }
        if let Some(datagrams) = &transport.datagrams {
            datagrams.socket.describe(&mut blockers);
        }
        let sessions = &state.peers.sessions;
        let describe_peer = |id| {
            let peer = &state.peers[id];
            let is_reached = transport.properties(peer.path).is_some();
            let standing = match sessions.directory.has_session(id) {
                _ if sessions.is_suspended(id) => "suspended",
                _ if is_reached => "connected",
                true if sessions.is_stalled(id) => "unreachable",
                true => "connecting",
                false if peer.last_fault.is_some() => "failed",
                false => "heard from",
            };
            let route = (is_reached || sessions.directory.is_met(id)).then_some(peer.traffic.route);
            let describe_pair = |(pair, main): (&Pair, PairId)| {
                json!({
                    "name": sessions.config().routes[usize::from(pair.id.ours)].rail.as_ref().map(|rail| &rail.name),
                    "to": pair.address.to_string(),
                    "state": pair.state.name(),
                    "carries_messages": is_reached && pair.id == main,
                    "bytes_per_second": pair.meter.rate().map(|rate| rate as u64),
                })
            };
            let pairs = sessions.rails(id).into_iter().flat_map(|it| it.pairs.iter().map(|pair| (pair, it.main)));
            json!({
                "rails": pairs.map(describe_pair).collect::<Value>(),
                "address": state.peers.address(id).to_string(),
                "fi_addr": state.peers.number_of(id).map(|addr| addr.0),
                "state": standing,
                "route": route,
                "under_way": peer.under_way,
                "queued": peer.requests.len() + peer.answers.len(),
                "last_fault": peer.last_fault.as_ref().map(|fault| &fault.reason),
            })
        };
        let peers: Vec<_> =
            sessions.directory.ids().into_iter().filter(|&id| id != PeerId::SELF).map(describe_peer).collect();
        let depths = state.contexts.iter_mut().map(|(_, ctx)| ctx.inbox.depths());
        let (posted, unexpected) = depths.fold((0, 0), |sum, depths| (sum.0 + depths.0, sum.1 + depths.1));
        let entry = json!({
            "provider": provider,
            "address": state.peers.address(PeerId::SELF).to_string(),
            "present_address": state.peers.address(PeerId::SELF).as_socket().map(job::present_address),
            "outdated": state.outdated.is_some(),
            "posted_receives": posted,
            "unexpected_messages": unexpected,
            "operations": state.operations.len(),
            "unread_completions": state.cq_buffers.iter().map(CqBuffer::unread).sum::<usize>(),
            "rails": rails,
            "peers": peers,
        });
        (entry, blockers.0)
    }
}
