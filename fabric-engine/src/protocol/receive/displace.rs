//! Taking a receive away from a slow sender, when another's message waits for it.
//!
//! The slow message goes on into the engine's memory, and is then [given back](super::tentative). A sender loses
//! only the newest of the receives that it holds, so that its messages are still matched in order.

use std::time::{Duration, Instant};

use fabric_core::{Context, Descriptor, IoVec};
use hashbrown::HashSet;

use super::tentative::{Fate, Match, Matches};
use super::{Claim, Label};
use crate::host;
use crate::matching::{Envelope, Selector};
use crate::memory;
use crate::protocol::inbound::{Inflow, Purpose};
use crate::protocol::{ContextId, State};

/// How long a message may be on its way into a receive that another waits for. It is looked at this often.
const GRACE: Duration = Duration::from_millis(50);

impl State {
    /// A message is whole in its receive, ahead of any of its sender's that are still on their way.
    pub(super) fn note_passing(&mut self, label: &Label, age: u64) {
        let Matches { arriving, displaceable, .. } = self.matches(label.ctx);
        let older = displaceable.range((label.stream(), 0)..(label.stream(), age));
        let takes_it = |found: &Match| found.selector.takes(label.envelope());
        let passed = older.filter(|(_, context)| arriving.get(*context).is_none_or(takes_it));
        for key in passed.map(|(&key, _)| key).collect::<Vec<_>>() {
            displaceable.remove(&key);
        }
    }

    /// Has the slow senders looked at, if a message waits while another is on its way.
    pub(super) fn watch_for_slow_senders(&mut self, ctx: ContextId) {
        if self.displacement_due.is_none() && self.is_contended(ctx) {
            (self.displacement_due, self.needs_driving) = (Some(host::now() + GRACE), true);
            self.mark_slow(ctx);
        }
    }

    fn is_contended(&self, ctx: ContextId) -> bool {
        let inbox = &self.contexts[ctx].inbox;
        inbox.matches.as_ref().is_some_and(|matches| !matches.displaceable.is_empty())
            && inbox.arrivals.iter().any(|arrivals| !arrivals.is_empty())
    }

    fn mark_slow(&mut self, ctx: ContextId) {
        for found in self.matches(ctx).arriving.values_mut() {
            found.is_slow = true;
        }
    }

    #[cold]
    pub(in crate::protocol) fn displace_slow_senders(&mut self, now: Instant) {
        if self.displacement_due.take_if(|due| *due <= now).is_none() || self.is_closing {
            return;
        }
        for ctx in self.contexts.ids() {
            if !self.is_contended(ctx) {
                continue;
            }
            let newest_first: Vec<_> = self.matches(ctx).displaceable.values().rev().copied().collect();
            // A receive that stays keeps the older ones like it.
            let mut staying = HashSet::new();
            for context in newest_first {
                let Some(&Match { label, selector, .. }) = self.matches(ctx).arriving.get(&context) else { continue };
                let kind = (label.stream(), selector.tag, selector.ignore);
                if !staying.contains(&kind) && self.displace(ctx, context).is_none() {
                    staying.insert(kind);
                }
            }
            self.mark_slow(ctx);
            self.watch_for_slow_senders(ctx);
        }
    }

    /// Does nothing if no other sender's message wants the receive, or if the transfer cannot be moved.
    fn displace(&mut self, ctx: ContextId, context: Context) -> Option<()> {
        let inbox = &mut self.contexts[ctx].inbox;
        let Matches { arriving, displaceable, .. } = inbox.matches.as_deref()?;
        let found = arriving.get(&context).filter(|found| found.is_slow)?;
        let Match { label, selector, age, .. } = *found;
        displaceable.get(&(label.stream(), age))?;
        let arrivals = &mut inbox.arrivals[label.queue()];
        arrivals.find(&selector)?;
        let is_rival = |envelope: &Envelope| envelope.source != label.source && selector.takes(*envelope);
        let rival = arrivals.iter().map(|(envelope, _)| *envelope).find(is_rival)?.source;
        let is_ahead = |other: &Match| {
            (other.label.stream() == label.stream() && other.age > age && matches!(other.fate, Fate::Stands))
                && selector.takes(other.label.envelope())
        };
        if arriving.values().any(is_ahead) {
            return None;
        }
        let (room, mut bytes) = (found.room.clone(), found.allocate()?);
        let claim = self.vacate(ctx, context, &mut bytes)?;
        self.leave_gap(&label, age);

        let arrivals = &mut self.contexts[ctx].inbox.arrivals[label.queue()];
        let slot = arrivals.find(&Selector { source: Some(rival), ..selector }).expect("the rival's message waits");
        let message = arrivals.remove(slot);
        self.hand_to(message, selector, Claim { room, is_tracked: false, ..claim });
        Some(())
    }

    /// Frees the receive `context` of the message that is on its way, and gives that receive. The message takes
    /// `bytes`, which is [allocated](Match::allocate) for it, unless it cannot be moved.
    pub(super) fn vacate(&mut self, ctx: ContextId, context: Context, bytes: &mut Vec<u8>) -> Option<Claim> {
        let (label, len) = self.matches(ctx).arriving.get(&context).map(|found| (found.label, found.len()))?;
        // The address of its room is unlike any other receive's context.
        let substitute = Context::from(Some(bytes.as_mut_ptr()).filter(|_| len > 0)?);
        let claim = self.redirect(&label, context, substitute, (bytes, len))?;
        let arriving = &mut self.matches(ctx).arriving;
        let found = arriving.remove(&context).expect("it was found above");
        arriving.entry(substitute).or_insert(found).fate = Fate::Displaced(std::mem::take(bytes));
        Some(claim)
    }

    /// Has the transfer into the receive `context` go on into the first `len` bytes of the capacity of `bytes`, and
    /// gives that receive.
    fn redirect(
        &mut self,
        label: &Label,
        context: Context,
        substitute: Context,
        (bytes, len): (&mut Vec<u8>, usize),
    ) -> Option<Claim> {
        let is_its = |claim: &Claim| claim.is_tracked && claim.context == context;
        let number = self.rndvs.iter().find(|(_, rndv)| !rndv.is_abandoned && is_its(&rndv.claim)).map(|(it, _)| it);
        let is_striped = number.is_some_and(|number| self.is_fetching(label.peer, number as u32));
        let rndv = number.map(|number| (number, &mut self.rndvs[number]));
        let inflow = self.peers[label.peer].inflow.as_deref_mut();
        let due = inflow.as_deref().map_or(0, Inflow::due);
        let (claim, arrived, landing) = match (rndv, inflow) {
            // This side reads it, however slow the sender is.
            (Some((_, rndv)), _) if rndv.is_pulling => return None,
            (Some((its, rndv)), inflow) => {
                // A device could read only into registered memory.
                rndv.rkey.clear();
                match inflow {
                    Some(Inflow { purpose: Purpose::Rendezvous { number, .. }, room, .. })
                        if *number as usize == its =>
                    {
                        (&mut rndv.claim, rndv.len - due, Some(room))
                    }
                    // Parts land anywhere in the room, so all of it moves.
                    _ => (&mut rndv.claim, if is_striped { rndv.len } else { 0 }, None),
                }
            }
            (None, Some(Inflow { purpose: Purpose::Receive(_, claim), room, .. })) if is_its(claim) => {
                (claim, len.min(label.len - due), Some(room))
            }
            (None, _) => return None,
        };
        // SAFETY: a claim's room is the engine's until it is reported, and nothing writes to it now. This much
        // fits the capacity, so the vector does not move.
        unsafe { memory::gather(&memory::prefix(&claim.room, arrived), bytes) };
        let receive = claim.take();
        claim.room = memory::keep(&[IoVec { base: bytes.as_mut_ptr(), len }]);
        (claim.context, claim.tally, claim.descriptor) = (substitute, None, Descriptor::default());
        if let Some(landing) = landing {
            landing.clone_from(&claim.room);
        }
        Some(receive)
    }
}
