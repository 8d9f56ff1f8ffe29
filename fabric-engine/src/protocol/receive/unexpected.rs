//! Messages that no receive has taken yet: keeping them within bounds, and handing them over.

use fabric_core::{Error, ErrorKind, Reserve};

use super::{Bytes, Claim, Label, Rendezvous};
use crate::matching::Selector;
use crate::memory;
use crate::peer::PeerId;
use crate::protocol::transmit::Answer;
use crate::protocol::{ContextId, State, Thresholds, credit};
use crate::wire::flag;

pub(super) struct Unexpected {
    pub(super) label: Label,
    epoch: u32,
    content: Content,
}

enum Content {
    Here { bytes: Bytes, withheld: bool },
    Rts { rkey: Bytes },
}

impl State {
    #[inline(never)]
    pub(in crate::protocol) fn keep_eager(&mut self, label: Label, bytes: Bytes) {
        let is_full = self.kept + credit::cost(label.len) > Thresholds::get().unexpected || Reserve::check().is_err();
        let withheld = is_full && !self.is_lossy;
        if withheld {
            self.withhold(label.peer, label.len);
        } else if self.peers[label.peer].credit.owe(label.len) {
            self.answer(label.peer, Answer::Credit);
        }
        if label.header.has(flag::ACK_ON_ARRIVAL) {
            self.acknowledge(&label);
        }
        if withheld || !is_full {
            self.kept += credit::cost(label.len);
            self.keep(label, Content::Here { bytes, withheld });
        }
    }

    /// Gives no credit for `len` bytes that are kept beyond the limit.
    fn withhold(&mut self, peer: PeerId, len: usize) {
        if self.peers[peer].credit.withhold(len) {
            self.answer(peer, Answer::Credit);
        }
        if self.peers[peer].credit.is_overdrawn() {
            self.violation(peer, "sent more than its credit allows");
        }
    }

    /// A message that waits at its sender.
    pub(in crate::protocol) fn take_rts(&mut self, label: Label, rkey: Bytes) {
        match self.claim(&label) {
            Some(claim) => self.rndv(label, claim, rkey),
            None => self.keep(label, Content::Rts { rkey }),
        }
    }

    fn keep(&mut self, label: Label, content: Content) {
        self.unexpected += 1;
        let message = Unexpected { label, epoch: self.peers[label.peer].epoch, content };
        let inbox = &mut self.contexts[label.ctx].inbox;
        match inbox.pool {
            None => inbox.arrivals[label.queue()].push(label.envelope(), message),
            Some(_) => self.match_pool(label.ctx, Some(message)),
        }
        if self.has_aliases {
            self.probe_senders(label.ctx);
        }
    }

    /// Gives an unexpected message to a receive, or without one discards it.
    #[inline(never)]
    pub(super) fn hand_over(&mut self, Unexpected { label, epoch, content }: Unexpected, claim: Option<Claim>) {
        let sender_lives = self.peers[label.peer].epoch == epoch;
        let is_awaited = match content {
            Content::Here { bytes, withheld } => {
                self.kept -= credit::cost(label.len);
                if let Some(claim) = claim {
                    self.fill(&label, claim, &bytes);
                }
                if sender_lives && withheld && self.peers[label.peer].credit.release(label.len) {
                    self.answer(label.peer, Answer::Credit);
                }
                label.header.has(flag::ACK_ON_MATCH)
            }
            Content::Rts { rkey } => {
                match claim {
                    None => {}
                    Some(claim) if sender_lives => return self.rndv(label, claim, rkey),
                    Some(claim) => {
                        let fault = self.peers[label.peer].last_fault.as_deref().cloned();
                        self.report(&label, claim, Some(fault.map_or(ErrorKind::ConnectionReset.into(), Error::from)));
                    }
                }
                true
            }
        };
        if sender_lives && is_awaited {
            self.acknowledge(&label);
        }
    }

    /// Ends a receive with bytes that were kept for it.
    #[inline(always)]
    fn fill(&mut self, label: &Label, claim: Claim, bytes: &[u8]) {
        // SAFETY: a claim's room is the engine's until it is reported.
        unsafe { memory::scatter(bytes, &claim.room) };
        self.report(label, claim, None);
    }

    fn rndv(&mut self, label: Label, mut claim: Claim, rkey: Bytes) {
        let len = label.len.min(claim.capacity);
        if len == 0 {
            self.report(&label, claim, None);
            return self.acknowledge(&label);
        }
        claim.room = memory::prefix(&claim.room, len);
        let rndv = Rendezvous {
            label,
            claim,
            op: label.header.op.get(),
            len,
            rkey,
            accepted: false,
            is_pulling: false,
            is_abandoned: false,
            kept: None,
        };
        let number = self.rndvs.insert(rndv);
        self.answer(label.peer, Answer::Rendezvous(number as u32));
    }

    pub(in crate::protocol) fn discard_arrivals(&mut self, ctx: ContextId) {
        let (inbox, any) = (&mut self.contexts[ctx].inbox, Selector { source: None, tag: 0, ignore: u64::MAX });
        let mut messages: Vec<_> = inbox.reserved.drain().map(|(_, message)| message).collect();
        for arrivals in &mut inbox.arrivals {
            messages.extend(std::iter::from_fn(|| arrivals.find(&any).map(|slot| arrivals.remove(slot))));
        }
        // No answer goes back, which would tell the sender that its message was taken.
        for Unexpected { label, content, .. } in messages {
            if let Content::Here { .. } = content {
                self.kept -= credit::cost(label.len);
            }
        }
    }
}
