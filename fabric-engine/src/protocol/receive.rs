//! The application's receives, and the messages that meet them.

mod displace;
mod pool;
mod posted;
mod short;
mod tentative;
mod unexpected;

use fabric_core::{
    Addr, Caps, Completion, CompletionFlags, Context, Error, ErrorKind, Fault, OpFlags, Receive, Result,
};
use hashbrown::HashMap;
use smallvec::SmallVec;

pub(crate) use pool::{Membership, Pool};
pub(super) use posted::Claim;
use posted::{Posted, Release};
use tentative::Matches;
pub(super) use unexpected::SpareRooms;
use unexpected::Unexpected;

use super::callers::as_caller;
use super::cq_buffer::{Detail, Unread};
use super::transmit::Answer;
use super::{ContextId, Engine, Origin, State};
use crate::matching::{Arrivals, Envelope, Receives, Selector};
use crate::memory;
use crate::peer::PeerId;
use crate::wire::{Header, flag};

const PROBING: OpFlags = OpFlags::PEEK.union(OpFlags::CLAIM);
const SPECIAL: OpFlags = PROBING.union(OpFlags::MULTI_RECV);
/// What keeps a receive off the short path.
const UNUSUAL: OpFlags = SPECIAL.union(OpFlags::TENTATIVE);

/// The receive side of a context. The pairs are indexed by whether the message is tagged.
pub(super) struct Inbox {
    posted: Posted,
    arrivals: [Arrivals<Unexpected>; 2],
    /// Messages that a peek has reserved, by its context.
    reserved: HashMap<Context, Unexpected>,
    directed: [bool; 2],
    /// `FI_SOURCE_ERR`.
    pub(super) reports_strangers: bool,
    /// The connection has ended, so no further message will come.
    has_ended: bool,
    /// The shared context that has the receives, in place of `posted`.
    pool: Option<Membership>,
    /// The senders that older receives name have been probed.
    pub(super) probed: [u64; 2],
    /// Only a service's inbox can undo a match.
    matches: Option<Box<Matches>>,
}

/// What is known of a message apart from its bytes.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub(super) peer: PeerId,
    /// What receives call the peer.
    pub(super) source: PeerId,
    pub(super) ctx: ContextId,
    pub(super) header: Header,
    pub(super) len: usize,
}

pub(super) type Bytes = SmallVec<[u8; 24]>;

/// An RTS whose bytes are on their way.
pub(super) struct Rendezvous {
    pub(super) label: Label,
    pub(super) claim: Claim,
    /// The sender's number for it.
    pub(super) op: u32,
    /// The bytes that fit.
    pub(super) len: usize,
    pub(super) rkey: Bytes,
    pub(super) accepted: bool,
    pub(super) is_pulling: bool,
    /// Its receive has been reported as failed.
    pub(super) is_abandoned: bool,
    /// Where the message goes instead, until it is whole and another receive can take it.
    pub(super) kept: Option<Vec<u8>>,
}

impl Label {
    #[inline(always)]
    fn queue(&self) -> usize {
        usize::from(self.header.has(flag::TAGGED))
    }

    #[inline(always)]
    fn envelope(&self) -> Envelope {
        Envelope { source: self.source, tag: self.header.a.get() }
    }

    #[inline(always)]
    fn completion(&self, context: Context) -> Completion {
        let mut flags = receive_flags(self.queue());
        flags.set(CompletionFlags::REMOTE_CQ_DATA, self.header.has(flag::CQ_DATA));
        Completion { context, flags, len: self.len, buffer: 0, data: self.header.b.get(), tag: self.header.a.get() }
    }
}

#[inline(always)]
fn receive_flags(queue: usize) -> CompletionFlags {
    CompletionFlags::RECV | if queue == 1 { CompletionFlags::TAGGED } else { CompletionFlags::MSG }
}

impl Inbox {
    pub(super) fn new(caps: Caps, max_receives: usize) -> Self {
        Self {
            posted: Posted::new(max_receives),
            arrivals: Default::default(),
            reserved: HashMap::new(),
            directed: directed(caps),
            reports_strangers: caps.contains(Caps::SOURCE_ERR),
            has_ended: false,
            pool: None,
            probed: [0; 2],
            matches: None,
        }
    }

    /// How many receives are posted, and how many messages are unexpected.
    pub(super) fn depths(&mut self) -> (usize, usize) {
        let posted = self.with_posted(|posted| posted.receives.iter().map(|receives| receives.len()).sum());
        let held_back = self.matches.as_ref().map_or(0, |matches| matches.held_back());
        (posted, held_back + self.reserved.len() + self.arrivals.iter().map(Arrivals::len).sum::<usize>())
    }

    /// The peer, if any, that each of its own receives and each message names.
    pub(super) fn peers(&self) -> impl Iterator<Item = Option<PeerId>> {
        let waiting =
            self.arrivals.iter().flat_map(Arrivals::iter).flat_map(|(envelope, it)| [envelope.source, it.label.peer]);
        let senders = waiting.chain(self.reserved.values().map(|message| message.label.peer));
        let senders = senders.chain(self.matches.iter().flat_map(|matches| matches.senders()));
        self.posted.receives.iter().flat_map(Receives::sources).chain(senders.map(Some))
    }

    /// The senders that receives name which have not been asked for yet, where messages wait.
    pub(super) fn take_unprobed(&mut self) -> Vec<PeerId> {
        let mut senders = Vec::new();
        for queue in (0..2).filter(|&queue| self.directed[queue] && !self.arrivals[queue].is_empty()) {
            let receives = &mut self.posted.receives[queue];
            let since = std::mem::replace(&mut self.probed[queue], receives.next_age());
            senders.extend(receives.since(since).into_iter().filter_map(|(_, selector)| selector.source));
        }
        senders
    }

    /// Drops its own receives with no report.
    pub(super) fn forget_receives(&mut self) {
        self.posted.receives = Default::default();
    }

    /// Takes out the messages that wait from the senders that are `unwanted`.
    fn extract(&mut self, unwanted: impl Fn(PeerId) -> bool) -> Vec<Unexpected> {
        let mut messages = self.matches.as_mut().map_or(Vec::new(), |matches| matches.extract(&unwanted));
        for arrivals in &mut self.arrivals {
            messages.extend(arrivals.extract(0, |envelope| unwanted(envelope.source)));
        }
        messages
    }

    /// Works on its receives, wherever they are.
    fn with_posted<R>(&mut self, work: impl FnOnce(&mut Posted) -> R) -> R {
        match &self.pool {
            Some(membership) => membership.pool.with_posted(work),
            None => work(&mut self.posted),
        }
    }
}

/// Whether untagged and tagged receives can name their sender.
fn directed(caps: Caps) -> [bool; 2] {
    [Caps::DIRECTED_RECV, Caps::DIRECTED_RECV | Caps::TAGGED_DIRECTED_RECV].map(|cap| caps.intersects(cap))
}

impl Engine {
    /// # Safety
    ///
    /// As for [`fabric_core::provider::Endpoint::receive`].
    #[inline(always)]
    pub(crate) unsafe fn receive(&mut self, origin: Origin, receive: &Receive<'_>) -> Result<()> {
        self.state.check_current()?;
        let ctx = origin.ctx;
        if receive.flags.intersects(SPECIAL) {
            // SAFETY: the caller's promise is the one that is needed.
            return unsafe { self.receive_special(ctx, receive) };
        }
        let (queue, selector) = self.state.selector(ctx, receive)?;
        let inbox = &mut self.state.contexts[ctx].inbox;
        let claim = Claim::new(receive, origin.tally, !inbox.reports_strangers);
        if let Some(slot) = inbox.arrivals[queue].find(&selector) {
            let message = inbox.arrivals[queue].remove(slot);
            self.state.hand_to(message, selector, claim);
            self.answer();
        } else {
            inbox.posted.push(queue, selector, claim)?;
            if inbox.has_ended {
                self.state.cancel_receives(ctx);
            } else if selector.source.is_some() && !inbox.arrivals[queue].is_empty() && self.state.has_aliases {
                self.state.probe_senders(ctx);
                self.answer();
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`receive`](Self::receive).
    #[inline(never)]
    unsafe fn receive_special(&mut self, ctx: ContextId, receive: &Receive<'_>) -> Result<()> {
        if receive.flags.intersects(PROBING) {
            // SAFETY: the caller's promise is the one that is needed.
            return unsafe { self.probe(ctx, receive, true) }.map(drop);
        }
        let (queue, selector) = self.state.selector(ctx, receive)?;
        let inbox = &mut self.state.contexts[ctx].inbox;
        let (mut matches, has_ended) = (Vec::new(), inbox.has_ended);
        let slot = inbox.posted.push_multi(queue, selector, receive, None)?;
        let release = inbox.posted.serve(queue, slot, &selector, &mut inbox.arrivals[queue], &mut matches);
        for (message, selector, claim) in matches {
            self.state.hand_to(message, selector, claim);
        }
        self.state.report_releases(ctx, release);
        if has_ended {
            self.state.cancel_receives(ctx);
        } else if self.state.has_aliases {
            self.state.probe_senders(ctx);
        }
        self.answer();
        Ok(())
    }

    /// A peek or a claim. Returns whether the message was here; if not, only the `last` context to
    /// be asked says so to the application.
    ///
    /// # Safety
    ///
    /// As for [`receive`](Self::receive).
    pub(crate) unsafe fn probe(&mut self, ctx: ContextId, receive: &Receive<'_>, last: bool) -> Result<bool> {
        let found;
        if receive.flags.contains(OpFlags::PEEK) {
            found = self.state.peek(ctx, receive, last)?;
            // A program may wait for a message by peeking alone. Polling first would be as correct,
            // but would lose the race in MPICH's MPI_Dist_graph_create nearly every time.
            self.progress();
        } else {
            found = self.state.take_reserved(ctx, receive);
            if last && !found {
                let fault = refuse_context(receive.context, "holds no claimed message");
                return Err(fault.accepted("the context of a successful FI_PEEK | FI_CLAIM").into());
            }
        }
        self.answer();
        Ok(found)
    }

    pub(crate) fn min_multi_receive(&mut self, ctx: ContextId, new: Option<usize>) -> usize {
        self.state.contexts[ctx].inbox.with_posted(|posted| posted.min_multi_receive(new))
    }
}

#[inline(always)]
fn selector_of(receive: &Receive<'_>, source: Option<PeerId>) -> Selector {
    let (tag, ignore) = receive.tag.map_or((0, u64::MAX), |tag| (tag, receive.ignore));
    Selector { source, tag, ignore }
}

impl State {
    #[inline(always)]
    fn selector(&mut self, ctx: ContextId, receive: &Receive<'_>) -> Result<(usize, Selector)> {
        let queue = usize::from(receive.tag.is_some());
        let directed = receive.peer != Addr::UNSPEC && self.contexts[ctx].inbox.directed[queue];
        let source = if directed { Some(self.peers.sender(receive.peer)?) } else { None };
        Ok((queue, selector_of(receive, source)))
    }

    fn peek(&mut self, ctx: ContextId, receive: &Receive<'_>, last: bool) -> Result<bool> {
        let (queue, selector) = self.selector(ctx, receive)?;
        let (inbox, reserving) = (&mut self.contexts[ctx].inbox, receive.flags.contains(OpFlags::CLAIM));
        if reserving && inbox.reserved.contains_key(&receive.context) {
            let fault = refuse_context(receive.context, "already holds a claimed message");
            return Err(fault.remedy("receive or discard that message first, or use another context").into());
        }
        let Some(slot) = inbox.arrivals[queue].find(&selector) else {
            if let Some(sender) = selector.source.filter(|_| !inbox.arrivals[queue].is_empty() && self.has_aliases) {
                self.probe_sender(sender);
            }
            self.has_peeked_in_vain = true;
            let (context, flags) = (receive.context, receive_flags(queue));
            let completion = Completion { context, flags, tag: selector.tag, ..Completion::default() };
            if last {
                self.queue_failure(ctx, completion, None, Error::from(ErrorKind::NoMessage).into());
            }
            return Ok(false);
        };
        let label = inbox.arrivals[queue].get_mut(slot).label;
        if reserving {
            inbox.reserved.insert(receive.context, inbox.arrivals[queue].remove(slot));
        } else if receive.flags.contains(OpFlags::DISCARD) {
            let message = inbox.arrivals[queue].remove(slot);
            self.hand_over(message, None);
        }
        self.queue(ctx, label.completion(receive.context), Some(label.peer));
        Ok(true)
    }

    /// Has a context's receives and messages that name `from` name `into`, and pairs those that now match.
    pub(super) fn rename_sender(&mut self, ctx: ContextId, from: PeerId, into: PeerId) {
        let (inbox, mut matches, mut releases) = (&mut self.contexts[ctx].inbox, Vec::new(), Vec::new());
        for (queue, arrivals) in inbox.arrivals.iter_mut().enumerate() {
            arrivals.rename(from, into);
            inbox.posted.receives[queue].rename(from, into);
            for (slot, selector) in if arrivals.is_empty() { Vec::new() } else { inbox.posted.receives[queue].since(0) }
            {
                releases.extend(inbox.posted.serve(queue, slot, &selector, arrivals, &mut matches));
            }
        }
        if let Some(membership) = &mut inbox.pool {
            membership.seen = [0; 2];
        }
        for (message, selector, claim) in matches {
            self.hand_to(message, selector, claim);
        }
        self.report_releases(ctx, releases);
        self.match_pool(ctx, None);
    }

    /// The context alone finds the message: Open MPI 4 names no valid source here.
    fn take_reserved(&mut self, ctx: ContextId, receive: &Receive<'_>) -> bool {
        let inbox = &mut self.contexts[ctx].inbox;
        let Some(message) = inbox.reserved.remove(&receive.context) else { return false };
        let claim = inbox.adopt(Claim::new(receive, None, false));
        let discarding = receive.flags.contains(OpFlags::DISCARD);
        if discarding && claim.wants_completion {
            self.queue(ctx, message.label.completion(receive.context), Some(message.label.peer));
        }
        self.hand_over(message, (!discarding).then_some(claim));
        true
    }

    /// The buffer of the oldest receive that takes this message, which has just come or begun to.
    #[inline(always)]
    pub(super) fn claim(&mut self, label: &Label, is_whole: bool) -> Option<Claim> {
        match self.contexts[label.ctx].inbox.matches {
            None => Some(self.take_receive(label)?.1),
            Some(_) => self.claim_in_service(label, is_whole),
        }
    }

    /// The same for a message that began with no receive. A service's may have been displaced, and waits until it is whole.
    pub(super) fn claim_midway(&mut self, label: &Label) -> Option<Claim> {
        if self.contexts[label.ctx].inbox.matches.is_some() { None } else { self.claim(label, false) }
    }

    #[inline(always)]
    fn take_receive(&mut self, label: &Label) -> Option<(Selector, Claim)> {
        let (inbox, mut releases) = (&mut self.contexts[label.ctx].inbox, Vec::new());
        let claim = match inbox.pool {
            None => inbox.posted.take(label.queue(), label.envelope(), label.len, &mut releases),
            Some(_) => inbox.claim_from_pool(label, &self.peers, &mut releases),
        };
        if !releases.is_empty() {
            self.report_releases(label.ctx, releases);
        }
        claim
    }

    #[inline(never)]
    fn report_releases(&mut self, ctx: ContextId, releases: impl IntoIterator<Item = Release>) {
        for Release { context, tally, flags, canceled, is_tentative, unread } in releases {
            let completion = Completion { context, flags, ..Completion::default() };
            let before = self.inbound_mark(ctx);
            if canceled {
                let error = self.check_current().err().unwrap_or_else(|| ErrorKind::Canceled.into());
                // A `select!` gives such receives up all the time, which must not fail whoever awaits their counter.
                if is_tentative && tally.is_none() && error.kind() == ErrorKind::Canceled {
                    self.queue_failure(ctx, completion, None, error.into());
                } else {
                    self.fail(Origin { ctx, tally }, completion, None, error.into());
                }
            } else {
                self.queue(ctx, completion, None);
            }
            self.share_entry(ctx, before, unread.map(Unread::into_last));
        }
    }

    pub(super) fn cancel_receive(&mut self, ctx: ContextId, context: Context) -> bool {
        let canceled = self.contexts[ctx].inbox.with_posted(|posted| posted.cancel(Some(context)));
        canceled.map(|release| self.report_releases(ctx, release)).is_some()
    }

    /// Cancels all of a context's own receives.
    #[cold]
    pub(super) fn cancel_receives(&mut self, ctx: ContextId) {
        while let Some(release) = self.contexts[ctx].inbox.posted.cancel(None) {
            self.report_releases(ctx, release);
        }
    }

    /// Cancels the receives that name `sender`.
    pub(super) fn cancel_receives_from(&mut self, sender: PeerId) {
        let number = self.peers.number_of(sender).map(|number| PeerId(number.0 as u32));
        for ctx in self.contexts.ids() {
            let inbox = &mut self.contexts[ctx].inbox;
            let name = if inbox.pool.is_some() { number } else { Some(sender) };
            if let Some(name) = name.filter(|_| inbox.pool.is_some() || inbox.directed != [false; 2]) {
                let releases = inbox.with_posted(|posted| posted.cancel_from(name));
                self.report_releases(ctx, releases);
            }
        }
    }

    /// No further message will come, so every receive that none is waiting for is cancelled.
    pub(super) fn end_receiving(&mut self, ctx: ContextId) {
        self.contexts[ctx].inbox.has_ended = true;
        self.cancel_receives(ctx);
    }

    /// Ends the posted receives, and closes the shortcut by which more could come.
    pub(super) fn refuse_receives(&mut self, ctx: ContextId) {
        self.contexts[ctx].inbox.posted.limit = 0;
        self.cancel_receives(ctx);
    }

    /// An eager message, whole.
    pub(super) fn arrive(&mut self, label: Label, bytes: &[u8]) {
        match self.claim(&label, true) {
            Some(claim) => {
                // SAFETY: a claim's room is the engine's until it is reported.
                unsafe { memory::scatter(bytes, &claim.room) };
                self.placed(&label, claim);
            }
            None => self.keep_eager(label, Bytes::from_slice(bytes)),
        }
    }

    /// An eager message has gone straight into a receive.
    #[inline(always)]
    pub(super) fn placed(&mut self, label: &Label, claim: Claim) {
        self.report(label, claim, None);
        if self.peers[label.peer].credit.owe(label.len) {
            self.answer(label.peer, Answer::Credit);
        }
        if label.header.has(flag::ACK_ON_ARRIVAL | flag::ACK_ON_MATCH) {
            self.acknowledge(label);
        }
    }

    pub(super) fn acknowledge(&mut self, label: &Label) {
        self.answer(label.peer, Answer::Bare(Header::ack(label.header.op.get())));
    }

    /// Ends a receive, whose buffer holds as much of the message as fits unless there is an `error`.
    #[inline(always)]
    pub(super) fn report(&mut self, label: &Label, claim: Claim, error: Option<Error>) {
        self.received += 1;
        let buffer = claim.room.first().map_or(0, |first| first.base.expose_provenance());
        let completion = Completion { buffer, ..label.completion(claim.context) };
        if error.is_none() & claim.is_simple & (label.len <= claim.capacity) {
            self.succeed(label.ctx.into(), completion, Some(label.peer), claim.wants_completion, label.len);
        } else if claim.is_tracked {
            self.report_tracked(label, completion, claim, error);
        } else {
            self.report_unusual((label, self.peers[label.peer].epoch), completion, claim, error);
        }
    }

    /// The epoch is that of the life that sent the message.
    #[inline(never)]
    fn report_unusual(
        &mut self,
        (label, epoch): (&Label, u32),
        mut completion: Completion,
        claim: Claim,
        error: Option<Error>,
    ) {
        let (origin, source) = (Origin { ctx: label.ctx, tally: claim.tally }, Some(label.peer));
        let inbox = &mut self.contexts[label.ctx].inbox;
        let filled = claim.multi_buffer.map(|_| inbox.with_posted(|posted| posted.filled(label.queue(), &claim)));
        let (mut release, share) = filled.unwrap_or_default();
        let is_service = inbox.matches.is_some();
        let is_stranger = inbox.reports_strangers && self.peers.number_of(label.peer).is_none();
        let principal = self.peers.principal(label.peer);
        let epoch = if principal == label.peer { epoch } else { self.peers[principal].epoch };
        let caller = (is_stranger && is_service).then(|| as_caller(principal, epoch));
        let before = self.inbound_mark(label.ctx);
        let releases = release.as_ref().is_some_and(|release| !release.canceled);
        completion.flags.set(CompletionFlags::MULTI_RECV, releases);

        let overflow = label.len.saturating_sub(claim.capacity);
        completion.len = if error.is_some() { 0 } else { label.len - overflow };
        // A service is told the length of a message that has failed to come, too.
        let overflow = if is_service { label.len - completion.len } else { overflow };
        let truncation = || {
            let reason = format!("is too small for the message of {} bytes", label.len);
            Fault::value(ErrorKind::Truncated, "len", claim.capacity, reason)
                .accepted(format!("at least {}", label.len))
                .into()
        };
        let sender = self.peers.address(principal);
        match error.or_else(|| (overflow > 0).then(truncation)) {
            Some(error) => {
                let error = error.during(["fi_recv", "fi_trecv"][label.queue()], format_args!("from {sender}"));
                let stranger = caller.map(|_| sender.clone().into());
                self.fail(origin, completion, source, Detail { error, overflow, stranger, caller });
            }
            None if is_stranger => {
                let detail = Detail {
                    error: ErrorKind::AddressUnavailable.into(),
                    overflow,
                    stranger: Some(sender.clone().into()),
                    caller,
                };
                self.queue_failure(label.ctx, completion, None, detail);
                self.count(origin, completion.flags, Some(label.len));
            }
            None => self.succeed(origin, completion, source, claim.wants_completion || releases, label.len),
        }
        // This part's entry stands for the release too.
        drop(release.take_if(|release| !release.canceled).and_then(|release| release.unread).map(Unread::into_last));
        self.share_entry(label.ctx, before, share);
        self.report_releases(label.ctx, release);
    }
}

fn refuse_context(context: Context, reason: &str) -> Fault {
    Fault::value(ErrorKind::Invalid, "context", format!("{:#x}", context.0), reason)
}
