//! Several addresses for one peer. Only calling an address tells whom it leads to, so a receive that
//! names one is matched with a caller that gave another by a *probe*.

use std::time::Duration;

use super::{ContextId, State};
use crate::host;
use crate::peer::PeerId;

/// While every caller has a name that the application knows, an address is most likely that of a peer which is
/// about to call, and a probe would only cross that.
const PROBE_DELAY: Duration = Duration::from_millis(250);

impl State {
    /// `from` has turned out to be another address of `into`.
    pub(super) fn merge(&mut self, from: PeerId, into: PeerId) {
        let peer = &mut self.peers[from];
        let (requests, first_injects, refusal) =
            (std::mem::take(&mut peer.requests), peer.first_injects.take(), peer.refusal.take());
        peer.answers.clear();
        for &request in &requests {
            self.operations[request as usize].peer = into;
        }
        let peer = &mut self.peers[into];
        peer.requests.extend(requests);
        if first_injects.is_some() {
            peer.first_injects.get_or_insert_default();
        }
        if let Some(refusal) = refusal.filter(|refusal| refusal.is_loss) {
            (peer.refusal, peer.short_below) = (Some(refusal), 0);
        }
        self.list(into);
        self.peers.awaited_anew.extend(self.is_closing.then_some(into));
        for ctx in self.contexts.ids() {
            self.rename_sender(ctx, from, self.peers.principal(into));
        }
    }

    /// A peer has been met, perhaps under another name than a receive knows it by.
    pub(super) fn note_meeting(&mut self, id: PeerId) {
        let (directory, table) = (&self.peers.sessions.directory, self.peers.table());
        let is_stranger = self.has_aliases
            && directory.addresses(self.peers.principal(id)).all(|address| table.find(address).is_none());
        if is_stranger || self.peers.sessions.take_failed_probes() {
            self.renew_probes(is_stranger);
        }
    }

    /// Makes every address that a receive names worth probing again.
    pub(super) fn renew_probes(&mut self, is_urgent: bool) {
        self.probe_round = self.probe_round.wrapping_add(1);
        self.has_strangers |= is_urgent;
        for ctx in self.contexts.ids() {
            self.contexts[ctx].inbox.probed = [0; 2];
            self.probe_senders(ctx);
        }
    }

    /// Probes the addresses that a context's new receives name, if messages wait that may be theirs.
    #[inline(never)]
    pub(super) fn probe_senders(&mut self, ctx: ContextId) {
        for sender in self.contexts[ctx].inbox.take_unprobed() {
            self.probe_sender(sender);
        }
    }

    pub(super) fn probe_sender(&mut self, sender: PeerId) {
        let is_new = std::mem::replace(&mut self.peers[sender].probe_round, self.probe_round) != self.probe_round;
        if is_new && self.has_aliases && !self.is_closing && !self.peers.sessions.directory.has_session(sender) {
            let delay = if self.has_strangers { Duration::ZERO } else { PROBE_DELAY };
            self.sessions().probe(sender, host::now(), delay);
        }
    }
}
