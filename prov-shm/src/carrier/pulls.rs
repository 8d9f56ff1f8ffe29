//! The way into peers' memory, and large messages that their receiver reads from the sender's.

use std::time::Instant;

use fabric_core::{Access, Descriptor, RemoteSpan};
use fabric_engine::carrier::{ConnectionId, Payload, RemoteMemory, Rkey, Sink, Token};

use super::ShmCarrier;
use crate::direct::{Pull, READ_AT_ONCE, Seal, Step, note_failure};

impl RemoteMemory for ShmCarrier {
    unsafe fn expose(&mut self, id: ConnectionId, payload: Payload<'_>, _: Descriptor, token: Token) -> Option<Rkey> {
        let (mut seal, value, sender) = (Seal::default(), self.next_seal()?, self.sender(id)?);
        // The choice was not timed on streams.
        let is_single = sender.exposed.is_empty() && sender.outbound.skips_offer(payload);
        let rkey = seal.issue(payload, if is_single { value | READ_AT_ONCE } else { value })?;
        sender.exposed.insert(token, seal);
        self.attend(id);
        Some(rkey)
    }

    fn conceal(&mut self, id: ConnectionId, token: Token) {
        if let Some(sender) = self.sender(id) {
            sender.exposed.remove(&token);
        }
    }

    unsafe fn pull(&mut self, id: ConnectionId, rkey: &[u8], room: Payload<'_>, _: Descriptor, token: Token) -> bool {
        let inbound = self.inbounds.of(id).filter(|inbound| inbound.process.is_some());
        // SAFETY: a pull is dropped when it is reported or its connection ends.
        let pull = inbound.and_then(|inbound| unsafe { Pull::new(id, token, inbound.pulse(), rkey, room) });
        let Some(pull) = pull else { return false };
        self.pulls.push_back(pull);
        self.stir();
        true
    }

    #[inline(always)]
    fn expect_answer(&mut self, id: ConnectionId) {
        if self.sender(id).is_some_and(|sender| !sender.is_awaited) {
            self.await_answer(id);
        }
    }

    #[inline(always)]
    fn access_mapped(
        &mut self,
        id: ConnectionId,
        span: RemoteSpan,
        rights: Access,
        work: &mut dyn FnMut(*mut u8) -> bool,
    ) -> bool {
        self.access_window(id, span, rights, work)
    }

    fn revoke_mappings(&mut self, key: Option<u64>) {
        self.revoke_all_windows(key);
    }

    fn abandon_mappings(&mut self) {
        for sender in self.senders.iter_mut().flatten() {
            sender.void_grants(None);
        }
    }

    fn abandon_pulls(&mut self) {
        self.pulls.clear();
    }
}

impl ShmCarrier {
    /// A value for a seal, unless peers are not to read this process.
    pub(super) fn next_seal(&mut self) -> Option<u64> {
        self.last_seal += 1;
        self.reads_directly.then_some(self.last_seal)
    }

    fn sends_in_bulk(&self) -> bool {
        let mut senders = self.attended.iter().filter_map(|id| self.senders.get(id.index())?.as_deref());
        senders.any(|sender| !sender.exposed.is_empty() || sender.outbound.has_loan())
    }

    /// Hands a pull back if its sender is polling, because two cores copy faster than the kernel
    /// does on one. Otherwise reads, a step at each poll. In an exchange no core is idle, and one copy is less work.
    pub(super) fn advance_pulls(&mut self, sink: &mut impl Sink) {
        let is_exchange = !self.pulls.is_empty() && self.sends_in_bulk();
        while let Some(pull) = self.pulls.front_mut() {
            let inbound = self.inbounds.of_mut(pull.connection);
            let silent = inbound.filter(|inbound| is_exchange || pull.is_decided() || inbound.pulse() == pull.pulse);
            let Some((process, inbound)) = silent.and_then(|inbound| Some((inbound.process?, inbound))) else {
                sink.pulled(pull.token, false);
                self.pulls.pop_front();
                continue;
            };
            if !is_exchange && !pull.is_decided() && Instant::now() < pull.patience {
                return;
            }
            match pull.step(process) {
                Step::Partway => return,
                Step::Finished => sink.pulled(pull.token, true),
                Step::Failed(error) => {
                    note_failure(&mut inbound.process, &error);
                    sink.pulled(pull.token, false);
                }
            }
            self.pulls.pop_front();
            return;
        }
    }
}
