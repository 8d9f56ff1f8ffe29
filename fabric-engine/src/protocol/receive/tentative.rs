//! Matches that can be undone, so that a service loses no message with a receive that it drops.
//!
//! A message that is given back takes its old place in the order of arrival. If it is not whole yet, its sender's
//! later messages are *held back* until it is, and the other senders' pass.

use std::collections::BTreeMap;

use fabric_core::{Completion, Context, Error, ErrorKind, Fault, Result};
use hashbrown::HashMap;

use super::unexpected::{Content, Returned};
use super::{Claim, Label, Unexpected};
use crate::matching::Selector;
use crate::memory::{self, Segments};
use crate::peer::PeerId;
use crate::protocol::{ContextId, Engine, State};

/// A sender and a queue: the messages whose order is kept.
type Stream = (PeerId, usize);

impl Label {
    pub(super) fn stream(&self) -> Stream {
        (self.source, self.queue())
    }
}

#[derive(Default)]
pub(super) struct Matches {
    /// The messages that are on their way into a receive, by its context.
    pub(super) arriving: HashMap<Context, Match>,
    /// Those of them whose receives could go to another sender's message, by stream and age.
    pub(super) displaceable: BTreeMap<(Stream, u64), Context>,
    /// Those of tentative receives that have been reported, each with why it failed if it did.
    reported: HashMap<Context, (Match, Option<Error>)>,
    /// By age. A gap is a message that was given back before it was whole.
    backlogs: HashMap<Stream, BTreeMap<u64, Option<Unexpected>>>,
}

/// A message and the receive that has taken it.
pub(super) struct Match {
    pub(super) label: Label,
    pub(super) selector: Selector,
    /// All of the receive's, and once it is reported the part that has the message.
    pub(super) room: Segments,
    pub(super) age: u64,
    epoch: u32,
    is_counted: bool,
    /// Whether it was on its way at the last look for slow senders.
    pub(super) is_slow: bool,
    pub(super) fate: Fate,
}

pub(super) enum Fate {
    Stands,
    /// It could not be withdrawn for want of memory, and will not be committed either.
    Final,
    /// The application has let go of the receive, which a device is filling. The message will be copied to this room.
    Withdrawn(Vec<u8>),
    /// The receive has gone to another message or back to the application, and this one arrives in this room.
    Displaced(Vec<u8>),
}

impl Matches {
    pub(super) fn senders(&self) -> impl Iterator<Item = PeerId> {
        let matches = self.arriving.values().chain(self.reported.values().map(|(found, _)| found));
        matches.map(|found| found.label.peer).chain(self.backlogs.keys().map(|&(sender, _)| sender))
    }

    pub(super) fn held_back(&self) -> usize {
        self.backlogs.values().map(BTreeMap::len).sum()
    }

    /// Takes out the messages that are held back from the senders that are `unwanted`, and forgets the gaps.
    pub(super) fn extract(&mut self, unwanted: impl Fn(PeerId) -> bool) -> Vec<Unexpected> {
        let backlogs = self.backlogs.extract_if(|&(sender, _), _| unwanted(sender));
        backlogs.flat_map(|(_, backlog)| backlog.into_values().flatten()).collect()
    }
}

impl Match {
    fn new(label: Label, epoch: u32, age: u64, selector: Selector) -> Self {
        Self {
            label,
            selector,
            room: Segments::new(),
            age,
            epoch,
            is_counted: false,
            is_slow: false,
            fate: Fate::Stands,
        }
    }

    /// Room for as much of the message as the receive takes.
    pub(super) fn allocate(&self) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(self.len()).ok().map(|()| bytes)
    }

    pub(super) fn len(&self) -> usize {
        self.label.len.min(self.room.iter().map(|segment| segment.len).sum())
    }

    fn into_message(self, bytes: Vec<u8>, error: Option<Error>) -> Unexpected {
        let Self { label, epoch, age, is_counted, .. } = self;
        Unexpected { label, epoch, age, content: Content::Returned(Box::new(Returned { bytes, error, is_counted })) }
    }
}

impl State {
    pub(super) fn matches(&mut self, ctx: ContextId) -> &mut Matches {
        self.contexts[ctx].inbox.matches.get_or_insert_default()
    }

    /// As [`claim`](Self::claim).
    #[inline(never)]
    pub(super) fn claim_in_service(&mut self, label: &Label, is_whole: bool) -> Option<Claim> {
        if self.matches(label.ctx).backlogs.contains_key(&label.stream()) {
            return None;
        }
        let (selector, mut claim) = self.take_receive(label)?;
        let age = self.contexts[label.ctx].inbox.arrivals[label.queue()].reserve_age();
        self.track(Match::new(*label, self.peers[label.peer].epoch, age, selector), &mut claim, is_whole);
        Some(claim)
    }

    #[inline(never)]
    pub(super) fn track_unexpected(&mut self, message: &Unexpected, selector: Selector, claim: &mut Claim) {
        let Unexpected { label, epoch, age, ref content } = *message;
        let is_counted = matches!(content, Content::Returned(returned) if returned.is_counted);
        let is_whole = !matches!(content, Content::Rts { .. });
        self.track(Match { is_counted, ..Match::new(label, epoch, age, selector) }, claim, is_whole);
    }

    /// Keeps a match, if there is a use for that.
    fn track(&mut self, found: Match, claim: &mut Claim, is_whole: bool) {
        let Match { label, age, .. } = found;
        // The report of a message from an earlier life must not name the present one.
        let is_plain = is_whole && !claim.is_tentative && found.epoch == self.peers[label.peer].epoch;
        if is_plain || claim.multi_buffer.is_some() {
            return self.note_passing(&label, age);
        }
        (claim.is_simple, claim.is_tracked) = (false, true);
        // Its sender's next messages must be seen here, which the short path would skip.
        self.peers[label.peer].diversions += 1;
        let is_displaceable = !is_whole && found.selector.source.is_none();
        let matches = self.matches(label.ctx);
        matches.arriving.insert(claim.context, Match { room: claim.room.clone(), ..found });
        if is_displaceable {
            matches.displaceable.insert((label.stream(), age), claim.context);
            self.watch_for_slow_senders(label.ctx);
        }
    }

    /// As [`keep`](Self::keep), once the message has its age.
    #[inline(never)]
    pub(super) fn keep_in_service(&mut self, message: Unexpected) {
        let label = message.label;
        if let Some(message) = self.hold_back(message) {
            let inbox = &mut self.contexts[label.ctx].inbox;
            match inbox.pool {
                None => inbox.arrivals[label.queue()].push(label.envelope(), message),
                Some(_) => self.match_pool(label.ctx, Some(message)),
            }
            self.watch_for_slow_senders(label.ctx);
        }
        // Wherever the message has gone, no other may get its age.
        self.contexts[label.ctx].inbox.arrivals[label.queue()].reserve_age();
    }

    /// Keeps a message that follows a gap, and gives any other back.
    fn hold_back(&mut self, message: Unexpected) -> Option<Unexpected> {
        let (label, age) = (message.label, message.age);
        match self.matches(label.ctx).backlogs.get_mut(&label.stream()) {
            Some(backlog) if backlog.first_key_value().is_some_and(|(&first, _)| first <= age) => {
                backlog.insert(age, Some(message));
                None
            }
            _ => Some(message),
        }
    }

    /// Holds back what has come after a message that is given back before it is whole.
    pub(super) fn leave_gap(&mut self, label: &Label, age: u64) {
        let arrivals = &mut self.contexts[label.ctx].inbox.arrivals[label.queue()];
        let later = arrivals.extract(age, |envelope| envelope.source == label.source);
        let Matches { backlogs, displaceable, .. } = self.matches(label.ctx);
        displaceable.remove(&(label.stream(), age));
        let backlog = backlogs.entry(label.stream()).or_default();
        backlog.extend(later.into_iter().map(|message| (message.age, Some(message))));
        backlog.insert(age, None);
    }

    /// Lets the messages go that no gap holds back any more.
    fn release_backlog(&mut self, label: &Label) {
        let (key, mut released) = (label.stream(), Vec::new());
        let backlogs = &mut self.matches(label.ctx).backlogs;
        let Some(backlog) = backlogs.get_mut(&key) else { return };
        while let Some(first) = backlog.first_entry().filter(|first| first.get().is_some()) {
            released.extend(first.remove());
        }
        if backlog.is_empty() {
            backlogs.remove(&key);
        }
        for message in released {
            self.requeue(message);
        }
    }

    /// Gives an old message to the oldest receive that takes it, or else its place among those that wait.
    fn requeue(&mut self, message: Unexpected) {
        let label = message.label;
        if self.contexts[label.ctx].inbox.pool.is_none()
            && let Some((selector, claim)) = self.take_receive(&label)
        {
            return self.hand_to(message, selector, claim);
        }
        let inbox = &mut self.contexts[label.ctx].inbox;
        inbox.arrivals[label.queue()].insert(message.age, label.envelope(), message);
        if let Some(membership) = &mut inbox.pool {
            membership.seen = [0; 2];
            self.match_pool(label.ctx, None);
        }
        self.watch_for_slow_senders(label.ctx);
    }

    /// Gives a withdrawn receive's memory back ahead of its message, since the application may use that at once.
    /// Returns whether a device is filling it, and so it has to stay.
    fn release_withdrawn(&mut self, ctx: ContextId, context: Context) -> bool {
        let Some(Match { label, fate: Fate::Withdrawn(bytes), .. }) = self.matches(ctx).arriving.get_mut(&context)
        else {
            return false;
        };
        let (queue, mut bytes) = (label.queue(), std::mem::take(bytes));
        if let Some(claim) = self.vacate(ctx, context, &mut bytes) {
            self.report_releases(ctx, [claim.release(queue, true, None)]);
            return false;
        }
        self.matches(ctx).arriving.entry(context).and_modify(|found| found.fate = Fate::Withdrawn(bytes));
        self.rndvs.iter().any(|(_, rndv)| rndv.is_pulling && rndv.claim.context == context)
    }

    /// Ends a receive that has a [`Match`].
    #[inline(never)]
    pub(super) fn report_tracked(&mut self, label: &Label, completion: Completion, claim: Claim, error: Option<Error>) {
        let diversions = &mut self.peers[label.peer].diversions;
        *diversions = diversions.saturating_sub(1);
        let Matches { arriving, displaceable, .. } = self.matches(label.ctx);
        let Some(mut found) = arriving.remove(&claim.context) else {
            return self.report_unusual((label, self.peers[label.peer].epoch), completion, claim, error);
        };
        displaceable.remove(&(label.stream(), found.age));
        // A closing endpoint has cleared the room.
        found.room = memory::prefix(&claim.room, if error.is_some() { 0 } else { label.len.min(claim.capacity) });
        let bytes = match std::mem::replace(&mut found.fate, Fate::Stands) {
            fate @ (Fate::Stands | Fate::Final) => {
                self.note_passing(label, found.age);
                let epoch = found.epoch;
                if claim.is_tentative && matches!(fate, Fate::Stands) {
                    found.is_counted = true;
                    self.matches(label.ctx).reported.insert(claim.context, (found, error.clone()));
                }
                return self.report_unusual((label, epoch), completion, claim, error);
            }
            Fate::Withdrawn(mut bytes) => {
                // SAFETY: a claim's room is the engine's until it is reported, and this much of it has been written.
                unsafe { memory::gather(&found.room, &mut bytes) };
                self.report_releases(label.ctx, [claim.release(label.queue(), true, None)]);
                bytes
            }
            Fate::Displaced(mut bytes) => {
                // SAFETY: the claim's room is the vector's capacity, and this much of it has been written.
                unsafe { bytes.set_len(found.len()) };
                bytes
            }
        };
        let message = found.into_message(bytes, error);
        let cost = message.cost();
        // The message of a peer that has been evicted has no gap to fill.
        if self.hold_back(message).is_none() {
            self.kept += cost;
            self.release_backlog(label);
        }
    }
}

impl Engine {
    pub(crate) fn allow_tentative_receives(&mut self, ctx: ContextId) {
        self.state.matches(ctx);
    }

    /// As [`Service::commit`](fabric_core::provider::Service::commit). Returns whether the receive was here.
    pub(crate) fn commit(&mut self, ctx: ContextId, context: Context) -> bool {
        self.state.matches(ctx).reported.remove(&context).is_some()
    }

    /// Returns whether the receive was here.
    ///
    /// # Safety
    ///
    /// As for [`Service::withdraw`](fabric_core::provider::Service::withdraw).
    pub(crate) unsafe fn withdraw(&mut self, ctx: ContextId, context: Context) -> Result<bool> {
        let no_memory = || Fault::new(ErrorKind::NoMemory, "there is no memory to keep the receive's message");
        let (state, mut is_filling) = (&mut self.state, false);
        let Matches { arriving, displaceable, reported, .. } = state.matches(ctx);
        if let Some(found) = arriving.get_mut(&context) {
            if let Fate::Stands = found.fate {
                let (label, age) = (found.label, found.age);
                found.fate = Fate::Final;
                displaceable.remove(&(label.stream(), age));
                found.fate = Fate::Withdrawn(found.allocate().ok_or_else(no_memory)?);
                state.leave_gap(&label, age);
            }
            is_filling = state.release_withdrawn(ctx, context);
        } else if let Some((found, error)) = reported.remove(&context) {
            let mut bytes = found.allocate().ok_or_else(no_memory)?;
            // SAFETY: the caller vouches for the buffer, of which this much has been written.
            unsafe { memory::gather(&found.room, &mut bytes) };
            let message = found.into_message(bytes, error);
            state.kept += message.cost();
            if let Some(message) = state.hold_back(message) {
                state.requeue(message);
            }
        } else if !state.cancel_receive(ctx, context) {
            return Ok(false);
        }
        self.answer();
        if is_filling { Err(ErrorKind::Again.into()) } else { Ok(true) }
    }
}
