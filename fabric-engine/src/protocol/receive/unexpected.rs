//! Messages that no receive has taken yet: keeping them within bounds, and handing them over.

use fabric_core::{Error, ErrorKind, Reserve};

use super::{Bytes, Claim, Label, Rendezvous};
use crate::carrier::SMALL_PAYLOAD_LEN;
use crate::matching::{Envelope, Selector};
use crate::memory;
use crate::peer::PeerId;
use crate::protocol::transmit::Answer;
use crate::protocol::{ContextId, State, Tally, Thresholds, credit};
use crate::wire::flag;

pub(super) struct Unexpected {
    pub(super) label: Label,
    pub(super) epoch: u32,
    /// Its place in the order of arrival.
    pub(super) age: u64,
    pub(super) content: Content,
}

pub(super) enum Content {
    Here { bytes: Bytes, withheld: bool },
    Rts { rkey: Bytes },
    Returned(Box<Returned>),
}

/// What a receive had got when it gave its message back. The sender has had its credit and its answer.
pub(super) struct Returned {
    /// As much of the message as fitted.
    pub(super) bytes: Vec<u8>,
    pub(super) error: Option<Error>,
    pub(super) is_counted: bool,
}

/// The memory of the last large messages that were kept. `malloc` may give such blocks back to the kernel each time.
#[derive(Default)]
pub(in crate::protocol) struct SpareRooms([Vec<u8>; 2]);

impl SpareRooms {
    /// An empty one for `len` bytes. A larger would hold more than its message is charged for.
    pub(in crate::protocol) fn take(&mut self, len: usize) -> Vec<u8> {
        self.0.iter_mut().find(|spare| spare.capacity() == len).map_or_else(|| Vec::with_capacity(len), std::mem::take)
    }

    pub(in crate::protocol) fn put(&mut self, mut bytes: Vec<u8>) {
        if bytes.capacity() > SMALL_PAYLOAD_LEN {
            bytes.clear();
            if self.0[0].capacity() > 0 {
                self.0.swap(0, 1);
            }
            self.0[0] = bytes;
        }
    }
}

impl Unexpected {
    /// Its part of what the endpoint keeps.
    pub(super) fn cost(&self) -> usize {
        match &self.content {
            Content::Here { .. } => credit::cost(self.label.len),
            Content::Rts { .. } => 0,
            Content::Returned(returned) => credit::cost(returned.bytes.len()),
        }
    }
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
        match self.claim(&label, false) {
            Some(claim) => self.rndv(label, claim, rkey),
            None => self.keep(label, Content::Rts { rkey }),
        }
    }

    fn keep(&mut self, label: Label, content: Content) {
        self.unexpected += 1;
        let inbox = &mut self.contexts[label.ctx].inbox;
        let (epoch, age) = (self.peers[label.peer].epoch, inbox.arrivals[label.queue()].next_age());
        let message = Unexpected { label, epoch, age, content };
        match inbox.pool {
            _ if inbox.matches.is_some() => self.keep_in_service(message),
            None => inbox.arrivals[label.queue()].push(label.envelope(), message),
            Some(_) => self.match_pool(label.ctx, Some(message)),
        }
        if self.has_aliases {
            self.probe_senders(label.ctx);
        }
    }

    /// Gives an unexpected message to the receive that has this selector.
    #[inline(always)]
    pub(super) fn hand_to(&mut self, message: Unexpected, selector: Selector, mut claim: Claim) {
        if self.contexts[message.label.ctx].inbox.matches.is_some() {
            self.track_unexpected(&message, selector, &mut claim);
        }
        self.hand_over(message, Some(claim));
    }

    /// Gives an unexpected message to a receive, or without one discards it.
    #[inline(never)]
    pub(super) fn hand_over(&mut self, Unexpected { label, epoch, content, .. }: Unexpected, claim: Option<Claim>) {
        let sender_lives = self.peers[label.peer].epoch == epoch;
        let is_awaited = match content {
            Content::Here { bytes, withheld } => {
                self.kept -= credit::cost(label.len);
                if let Some(claim) = claim {
                    self.fill(&label, claim, &bytes);
                }
                if bytes.spilled() {
                    self.spare_rooms.put(bytes.into_vec());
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
            Content::Returned(returned) => return self.hand_over_again(&label, *returned, claim),
        };
        if sender_lives && is_awaited {
            self.acknowledge(&label);
        }
    }

    #[cold]
    fn hand_over_again(&mut self, label: &Label, returned: Returned, claim: Option<Claim>) {
        let Returned { bytes, error, is_counted } = returned;
        self.kept -= credit::cost(bytes.len());
        let Some(mut claim) = claim else { return };
        if bytes.len() < label.len {
            claim.capacity = claim.capacity.min(bytes.len());
        }
        if is_counted && claim.tally.is_none() {
            (claim.tally, claim.is_simple) = (self.add_tally(Tally { counter: None, is_shared: false }), false);
        }
        // SAFETY: a claim's room is the engine's until it is reported.
        unsafe { memory::scatter(&bytes, &claim.room) };
        self.report(label, claim, error);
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
        let inbox = &mut self.contexts[ctx].inbox;
        let mut messages: Vec<_> = inbox.reserved.drain().map(|(_, message)| message).collect();
        messages.extend(inbox.extract(|_| true));
        // No answer goes back, which would tell the sender that its message was taken.
        self.kept -= messages.iter().map(Unexpected::cost).sum::<usize>();
    }

    /// Drops the messages that wait from a life of `peer` that has ended. Nothing holds those back.
    pub(in crate::protocol) fn discard_arrivals_of_life(&mut self, (peer, epoch): (PeerId, u32)) {
        for arrivals in self.contexts.iter_mut().flat_map(|(_, ctx)| &mut ctx.inbox.arrivals) {
            for message in arrivals.extract(0, |envelope| envelope.source == peer) {
                if message.epoch == epoch || message.label.peer != peer {
                    self.kept -= message.cost();
                } else {
                    arrivals.insert(message.age, Envelope { source: peer, ..message.label.envelope() }, message);
                }
            }
        }
    }

    /// Drops the messages that wait from a principal's workers, and counts those that each has reported as sent.
    pub(in crate::protocol) fn discard_arrivals_from(&mut self, principal: PeerId) {
        for ctx in self.contexts.ids() {
            for message in self.contexts[ctx].inbox.extract(|sender| sender == principal) {
                self.kept -= message.cost();
                let sender = &mut self.peers[message.label.peer];
                sender.discarded +=
                    u64::from(message.epoch == sender.epoch && !matches!(message.content, Content::Rts { .. }));
            }
        }
    }
}
