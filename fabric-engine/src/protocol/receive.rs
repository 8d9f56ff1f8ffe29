//! The application's receives, and the messages that meet them.

mod plain;

use fabric_core::{
    Addr, Caps, Completion, CompletionFlags, Context, Descriptor, Error, ErrorKind, Fault, IoVec, OpFlags, Receive,
    Result,
};
use hashbrown::HashMap;
use slab::Slab;
use smallvec::SmallVec;

use super::transmit::Answer;
use super::{Engine, State, credit};
use crate::matching::{Arrivals, Envelope, Receives, Selector, Slot};
use crate::memory::{self, Segments};
use crate::transport::{PeerId, Transport};
use crate::wire::{Header, flag};

/// A multi-receive buffer is released when less than this is left, unless the application says.
const MIN_MULTI_RECEIVE: usize = 64;

const SPECIAL: OpFlags = OpFlags::PEEK.union(OpFlags::CLAIM).union(OpFlags::MULTI_RECV);

/// The receive side of an endpoint. The pairs are indexed by whether the message is tagged.
pub(super) struct Inbox {
    receives: [Receives<Claim>; 2],
    arrivals: [Arrivals<Unexpected>; 2],
    /// Messages that a peek has reserved, by its context.
    reserved: HashMap<Context, Unexpected>,
    shared_buffers: Slab<SharedBuffer>,
    /// Offers that were matched, by the number that goes on the wire.
    pub(super) fetches: Slab<Fetch>,
    /// The cost of the unexpected messages.
    kept: usize,
    max_receives: usize,
    directed: [bool; 2],
    pub(super) min_multi_receive: usize,
    pub(super) received: u64,
    pub(super) unexpected: u64,
}

/// The right to fill a receive's buffer, or one message's part of a multi-receive buffer.
pub(super) struct Claim {
    pub(super) room: Segments,
    pub(super) capacity: usize,
    pub(super) descriptor: Descriptor,
    context: Context,
    wants_completion: bool,
    shared_buffer: Option<u32>,
}

/// A multi-receive buffer goes back to the application with the last message that is placed in it.
#[derive(Default)]
struct SharedBuffer {
    used: bool,
    filling: usize,
    retired: bool,
    canceled: bool,
}

/// What is known of a message apart from its bytes.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub(super) peer: PeerId,
    pub(super) header: Header,
    pub(super) len: usize,
}

pub(super) type Bytes = SmallVec<[u8; 24]>;

/// A message that no receive has taken yet.
pub(super) struct Unexpected {
    label: Label,
    epoch: u32,
    content: Content,
}

pub(super) enum Content {
    Here { bytes: Bytes, withheld: bool },
    Offered { ticket: Vec<u8> },
}

/// An offer whose bytes are on their way.
pub(super) struct Fetch {
    pub(super) label: Label,
    pub(super) claim: Claim,
    /// The sender's number for it.
    pub(super) op: u32,
    /// The bytes that fit.
    pub(super) len: usize,
    pub(super) ticket: Vec<u8>,
    pub(super) pulling: bool,
    pub(super) accepted: bool,
}

impl Label {
    #[inline(always)]
    fn queue(&self) -> usize {
        usize::from(self.header.has(flag::TAGGED))
    }

    #[inline(always)]
    fn envelope(&self) -> Envelope {
        Envelope { source: self.peer, tag: self.header.a.get() }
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
            receives: Default::default(),
            arrivals: Default::default(),
            reserved: HashMap::new(),
            shared_buffers: Slab::new(),
            fetches: Slab::new(),
            kept: 0,
            max_receives,
            directed: [Caps::DIRECTED_RECV, Caps::DIRECTED_RECV | Caps::TAGGED_DIRECTED_RECV]
                .map(|cap| caps.intersects(cap)),
            min_multi_receive: MIN_MULTI_RECEIVE,
            received: 0,
            unexpected: 0,
        }
    }
}

impl<T: Transport> Engine<T> {
    /// # Safety
    ///
    /// As for [`fabric_core::provider::Endpoint::receive`].
    #[inline(always)]
    pub(crate) unsafe fn receive(&mut self, receive: &Receive<'_>) -> Result<()> {
        if receive.flags.intersects(SPECIAL) {
            return self.receive_special(receive);
        }
        let (queue, selector) = self.state.selector(receive)?;
        let inbox = &mut self.state.inbox;
        if let Some(slot) = inbox.arrivals[queue].find(&selector) {
            let message = inbox.arrivals[queue].remove(slot);
            self.state.hand_over(message, Some(claim_of(receive)));
            self.answer();
        } else if inbox.receives[queue].len() < inbox.max_receives {
            inbox.receives[queue].push(selector, claim_of(receive));
        } else {
            return Err(ErrorKind::Again.into());
        }
        Ok(())
    }

    #[inline(never)]
    fn receive_special(&mut self, receive: &Receive<'_>) -> Result<()> {
        if receive.flags.contains(OpFlags::PEEK) {
            self.state.peek(receive)?;
            // A program may wait for a message by peeking alone. Polling first would be as correct,
            // but would lose the race in MPICH's MPI_Dist_graph_create nearly every time.
            self.progress();
        } else if receive.flags.contains(OpFlags::CLAIM) {
            self.state.take_reserved(receive)?;
        } else {
            self.state.post_shared_buffer(receive)?;
        }
        self.answer();
        Ok(())
    }
}

#[inline(always)]
fn selector_of(receive: &Receive<'_>, source: Option<PeerId>) -> Selector {
    let (tag, ignore) = receive.tag.map_or((0, u64::MAX), |tag| (tag, receive.ignore));
    Selector { source, tag, ignore }
}

#[inline(always)]
fn claim_of(receive: &Receive<'_>) -> Claim {
    claim_with(receive, memory::keep(receive.buffers.segments()))
}

#[inline(always)]
fn claim_with(receive: &Receive<'_>, room: Segments) -> Claim {
    Claim {
        room,
        capacity: receive.buffers.len(),
        descriptor: receive.buffers.descriptor(0),
        context: receive.context,
        wants_completion: receive.flags.contains(OpFlags::COMPLETION),
        shared_buffer: None,
    }
}

impl State {
    #[inline(always)]
    fn selector(&mut self, receive: &Receive<'_>) -> Result<(usize, Selector)> {
        let queue = usize::from(receive.tag.is_some());
        let directed = receive.peer != Addr::UNSPEC && self.inbox.directed[queue];
        let source = if directed { Some(self.peers.resolve(receive.peer)?) } else { None };
        Ok((queue, selector_of(receive, source)))
    }

    fn peek(&mut self, receive: &Receive<'_>) -> Result<()> {
        let (queue, selector) = self.selector(receive)?;
        let reserving = receive.flags.contains(OpFlags::CLAIM);
        if reserving && self.inbox.reserved.contains_key(&receive.context) {
            let fault = refuse_context(receive.context, "already holds a claimed message");
            return Err(fault.remedy("receive or discard that message first, or use another context").into());
        }
        let Some(slot) = self.inbox.arrivals[queue].find(&selector) else {
            let completion = Completion {
                context: receive.context,
                flags: receive_flags(queue),
                tag: selector.tag,
                ..Completion::default()
            };
            self.reports.queue_failure(completion, None, ErrorKind::NoMessage.into(), 0);
            return Ok(());
        };
        let label = self.inbox.arrivals[queue].get_mut(slot).label;
        self.reports.queue(label.completion(receive.context), Some(label.peer));
        if reserving {
            let message = self.inbox.arrivals[queue].remove(slot);
            self.inbox.reserved.insert(receive.context, message);
        } else if receive.flags.contains(OpFlags::DISCARD) {
            let message = self.inbox.arrivals[queue].remove(slot);
            self.hand_over(message, None);
        }
        Ok(())
    }

    /// The context alone finds the message: Open MPI 4 names no valid source here.
    fn take_reserved(&mut self, receive: &Receive<'_>) -> Result<()> {
        let message = self.inbox.reserved.remove(&receive.context).ok_or_else(|| {
            refuse_context(receive.context, "holds no claimed message")
                .accepted("the context of a successful FI_PEEK | FI_CLAIM")
        })?;
        let discarding = receive.flags.contains(OpFlags::DISCARD);
        if discarding && receive.flags.contains(OpFlags::COMPLETION) {
            self.reports.queue(message.label.completion(receive.context), Some(message.label.peer));
        }
        self.hand_over(message, (!discarding).then(|| claim_of(receive)));
        Ok(())
    }

    fn post_shared_buffer(&mut self, receive: &Receive<'_>) -> Result<()> {
        let (queue, selector) = self.selector(receive)?;
        if self.inbox.receives[queue].len() >= self.inbox.max_receives {
            return Err(ErrorKind::Again.into());
        }
        let buffer = self.inbox.shared_buffers.insert(SharedBuffer::default());
        let (slot, _) = self.inbox.receives[queue]
            .push(selector, Claim { shared_buffer: Some(buffer as u32), ..claim_of(receive) });
        while self.inbox.shared_buffers.get(buffer).is_some_and(|buffer| !buffer.retired) {
            let Some(waiting) = self.inbox.arrivals[queue].find(&selector) else { break };
            let len = self.inbox.arrivals[queue].get_mut(waiting).label.len;
            if let Some(claim) = self.carve(queue, slot, len) {
                let message = self.inbox.arrivals[queue].remove(waiting);
                self.hand_over(message, Some(claim));
            }
        }
        Ok(())
    }

    /// The buffer of the oldest receive that takes this message.
    #[inline(always)]
    pub(super) fn claim(&mut self, label: &Label) -> Option<Claim> {
        let queue = label.queue();
        loop {
            let receives = &mut self.inbox.receives[queue];
            let slot = receives.find(label.envelope())?;
            if receives.get_mut(slot).shared_buffer.is_none() {
                return Some(receives.remove(slot));
            }
            if let Some(claim) = self.carve(queue, slot, label.len) {
                return Some(claim);
            }
        }
    }

    /// Cuts room for `len` bytes from a multi-receive buffer. A used buffer that is too short is
    /// released instead, so that the message can go whole into the next one.
    #[inline(never)]
    fn carve(&mut self, queue: usize, slot: Slot, len: usize) -> Option<Claim> {
        let rest = self.inbox.receives[queue].get_mut(slot);
        let buffer = &mut self.inbox.shared_buffers[rest.shared_buffer? as usize];
        if len > rest.capacity && buffer.used {
            let rest = self.inbox.receives[queue].remove(slot);
            self.retire(&rest, queue, false);
            return None;
        }
        let part = IoVec { base: rest.room[0].base, len: len.min(rest.capacity) };
        rest.capacity -= part.len;
        rest.room[0] = IoVec { base: part.base.wrapping_add(part.len), len: rest.capacity };
        let claim = Claim { room: memory::keep(&[part]), capacity: part.len, ..*rest };
        buffer.used = true;
        buffer.filling += 1;
        if rest.capacity < self.inbox.min_multi_receive.max(1) {
            buffer.retired = true;
            self.inbox.receives[queue].remove(slot);
        }
        Some(claim)
    }

    /// Takes a multi-receive buffer out of use, and releases it now unless a message is filling it.
    fn retire(&mut self, rest: &Claim, queue: usize, canceled: bool) {
        let Some(number) = rest.shared_buffer else { return };
        let buffer = &mut self.inbox.shared_buffers[number as usize];
        (buffer.retired, buffer.canceled) = (true, canceled);
        if buffer.filling == 0 {
            self.inbox.shared_buffers.remove(number as usize);
            self.report_release(rest.context, queue, canceled);
        }
    }

    fn report_release(&mut self, context: Context, queue: usize, canceled: bool) {
        let completion = Completion { context, flags: CompletionFlags::MULTI_RECV, ..Completion::default() };
        if canceled {
            let completion = Completion { flags: completion.flags | receive_flags(queue), ..completion };
            self.reports.fail(completion, None, ErrorKind::Canceled.into(), 0);
        } else {
            self.reports.queue(completion, None);
        }
    }

    pub(super) fn cancel_receive(&mut self, context: Context) -> bool {
        let found = [1, 0]
            .into_iter()
            .find_map(|queue| Some((queue, self.inbox.receives[queue].scan(|claim| claim.context == context)?)));
        let Some((queue, slot)) = found else { return false };
        let claim = self.inbox.receives[queue].remove(slot);
        if claim.shared_buffer.is_some() {
            self.retire(&claim, queue, true);
        } else {
            let completion = Completion { context, flags: receive_flags(queue), ..Completion::default() };
            self.reports.fail(completion, None, ErrorKind::Canceled.into(), 0);
        }
        true
    }

    /// An eager message, whole.
    pub(super) fn arrive(&mut self, label: Label, bytes: &[u8]) {
        match self.claim(&label) {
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
        self.answer(label.peer, Answer::Plain(Header::ack(label.header.op.get())));
    }

    #[inline(never)]
    pub(super) fn keep_eager(&mut self, label: Label, bytes: Bytes) {
        self.inbox.kept += credit::cost(label.len);
        let withheld = self.inbox.kept > credit::UNEXPECTED_LIMIT;
        let credit = &mut self.peers[label.peer].credit;
        if if withheld { credit.withhold(label.len) } else { credit.owe(label.len) } {
            self.answer(label.peer, Answer::Credit);
        }
        if self.peers[label.peer].credit.is_overdrawn() {
            self.violation(label.peer, "sent more than its credit allows");
        }
        if label.header.has(flag::ACK_ON_ARRIVAL) {
            self.acknowledge(&label);
        }
        self.keep(label, Content::Here { bytes, withheld });
    }

    /// A message that waits at its sender.
    pub(super) fn offered(&mut self, label: Label, ticket: Vec<u8>) {
        match self.claim(&label) {
            Some(claim) => self.fetch(label, claim, ticket),
            None => self.keep(label, Content::Offered { ticket }),
        }
    }

    fn keep(&mut self, label: Label, content: Content) {
        self.inbox.unexpected += 1;
        let message = Unexpected { label, epoch: self.peers[label.peer].epoch, content };
        self.inbox.arrivals[label.queue()].push(label.envelope(), message);
    }

    /// Gives an unexpected message to a receive, or without one discards it.
    #[inline(never)]
    fn hand_over(&mut self, Unexpected { label, epoch, content }: Unexpected, claim: Option<Claim>) {
        let sender_lives = self.peers[label.peer].epoch == epoch;
        match (content, claim) {
            (Content::Here { bytes, withheld }, claim) => {
                self.inbox.kept -= credit::cost(label.len);
                if let Some(claim) = claim {
                    // SAFETY: a claim's room is the engine's until it is reported.
                    unsafe { memory::scatter(&bytes, &claim.room) };
                    self.report(&label, claim, None);
                }
                if sender_lives && withheld && self.peers[label.peer].credit.release(label.len) {
                    self.answer(label.peer, Answer::Credit);
                }
                if sender_lives && label.header.has(flag::ACK_ON_MATCH) {
                    self.acknowledge(&label);
                }
            }
            (Content::Offered { ticket }, Some(claim)) if sender_lives => self.fetch(label, claim, ticket),
            (Content::Offered { .. }, Some(claim)) => {
                let fault = self.peers[label.peer].last_fault.as_deref().cloned();
                self.report(&label, claim, Some(fault.map_or(ErrorKind::ConnectionReset.into(), Error::from)));
            }
            (Content::Offered { .. }, None) if sender_lives => self.acknowledge(&label),
            (Content::Offered { .. }, None) => {}
        }
    }

    fn fetch(&mut self, label: Label, mut claim: Claim, ticket: Vec<u8>) {
        let len = label.len.min(claim.capacity);
        if len == 0 {
            self.report(&label, claim, None);
            return self.acknowledge(&label);
        }
        claim.room = memory::prefix(&claim.room, len);
        let fetch = Fetch { label, claim, op: label.header.op.get(), len, ticket, pulling: false, accepted: false };
        let number = self.inbox.fetches.insert(fetch);
        self.answer(label.peer, Answer::Fetch(number as u32));
    }

    /// Ends a receive, whose buffer holds as much of the message as fits unless there is an `error`.
    #[inline(always)]
    pub(super) fn report(&mut self, label: &Label, claim: Claim, error: Option<Error>) {
        self.inbox.received += 1;
        let buffer = claim.room.first().map_or(0, |first| first.base.expose_provenance());
        let completion = Completion { buffer, ..label.completion(claim.context) };
        if error.is_none() & claim.shared_buffer.is_none() & (label.len <= claim.capacity) {
            self.reports.succeed(completion, Some(label.peer), claim.wants_completion, label.len);
        } else {
            self.report_unusual(label, completion, claim, error);
        }
    }

    #[inline(never)]
    fn report_unusual(&mut self, label: &Label, mut completion: Completion, claim: Claim, error: Option<Error>) {
        let released = claim.shared_buffer.and_then(|number| {
            let buffer = &mut self.inbox.shared_buffers[number as usize];
            buffer.filling -= 1;
            (buffer.retired && buffer.filling == 0).then(|| self.inbox.shared_buffers.remove(number as usize))
        });
        let canceled = released.as_ref().is_some_and(|buffer| buffer.canceled);
        let releases = released.is_some() && !canceled;
        completion.flags.set(CompletionFlags::MULTI_RECV, releases);

        let overflow = label.len.saturating_sub(claim.capacity);
        completion.len = if error.is_some() { 0 } else { label.len - overflow };
        let truncation = || {
            let reason = format!("is too small for the message of {} bytes", label.len);
            Fault::value(ErrorKind::Truncated, "len", claim.capacity, reason)
                .accepted(format!("at least {}", label.len))
                .into()
        };
        match error.or_else(|| (overflow > 0).then(truncation)) {
            None => self.reports.succeed(completion, Some(label.peer), claim.wants_completion || releases, label.len),
            Some(error) => {
                let call = ["fi_recv", "fi_trecv"][label.queue()];
                let error = error.during(call, format_args!("from {}", self.peers[label.peer].address));
                self.reports.fail(completion, Some(label.peer), error, overflow);
            }
        }
        if canceled {
            self.report_release(claim.context, label.queue(), true);
        }
    }
}

fn refuse_context(context: Context, reason: &str) -> Fault {
    Fault::value(ErrorKind::Invalid, "context", format!("{:#x}", context.0), reason)
}
