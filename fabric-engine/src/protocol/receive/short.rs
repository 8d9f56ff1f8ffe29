//! Shortcuts for the usual receive and the usual message. Each declines whatever else it meets.

use fabric_core::{Addr, Completion, CompletionFlags, OpFlags, Receive};

use super::posted::Entry;
use super::{Inbox, UNUSUAL, receive_flags, selector_of};
use crate::carrier::MAX_EAGER_LEN;
use crate::matching::{Envelope, Receives};
use crate::memory;
use crate::peer::{HEADER_UNITS, PeerId};
use crate::protocol::connection::Standing;
use crate::protocol::cq_buffer::Queued;
use crate::protocol::peers::Peers;
use crate::protocol::transmit::Answer;
use crate::protocol::{ContextId, CqBuffer, Engine, State};
use crate::wire::{ShortHeader, flag};

impl Engine {
    /// The usual [`receive`](Self::receive), with no call: one segment, and no message waiting. `false` declines with
    /// no effect.
    ///
    /// # Safety
    ///
    /// As for `receive`.
    #[inline(always)]
    pub(crate) unsafe fn receive_short(&mut self, ctx: ContextId, receive: &Receive<'_>) -> bool {
        let State { contexts, peers, .. } = &mut self.state;
        let Some(context) = contexts.get_mut(ctx) else { return false };
        // Each has its own code, in which the queue's place is a constant.
        match receive.tag {
            Some(_) => context.inbox.post_short::<1>(peers, receive),
            None => context.inbox.post_short::<0>(peers, receive),
        }
    }
}

impl Inbox {
    #[inline(always)]
    fn post_short<const QUEUE: usize>(&mut self, peers: &mut Peers, receive: &Receive<'_>) -> bool {
        let (&[room], flags) = (receive.buffers.segments(), receive.flags) else { return false };
        let is_usual = flags & (UNUSUAL | OpFlags::COMPLETION) == OpFlags::COMPLETION;
        if !is_usual || self.reports_strangers | self.has_ended || !self.arrivals[QUEUE].is_empty() {
            return false;
        }
        let mut source = None;
        if receive.peer != Addr::UNSPEC && self.directed[QUEUE] {
            let Some((id, peer)) = peers.known(receive.peer) else { return false };
            source = Some(peer.principal.unwrap_or(id));
        }
        let Some(vacancy) = self.posted.receives[QUEUE].vacancy(self.posted.limit) else { return false };
        let entry = Entry { room, descriptor: receive.buffers.descriptor(0), context: receive.context, claim: None };
        vacancy.fill((selector_of(receive, source), entry));
        true
    }
}

type Frame<'a> = (&'a [u8], &'a [u8]);

/// What one peer's messages go through. It is looked up once for all that come together.
struct Run<'a> {
    receives: &'a mut [Receives<Entry>; 2],
    cq_buffer: &'a mut CqBuffer,
    sender: PeerId,
    source: PeerId,
    /// How many messages it has taken, their bytes, and the KiB of credit that they have brought.
    count: usize,
    len: usize,
    credit: usize,
}

impl Entry {
    #[inline(always)]
    fn holds(&self, bytes: &[u8]) -> bool {
        self.claim.is_none() && bytes.len() <= self.room.len
    }

    /// Copies a message that it [holds](Self::holds), and gives the completion.
    #[inline(always)]
    fn fill(&self, header: ShortHeader, bytes: &[u8], mut flags: CompletionFlags) -> Completion {
        flags.set(CompletionFlags::REMOTE_CQ_DATA, header.flags & flag::CQ_DATA != 0);
        // SAFETY: a receive's room is the engine's until it is reported.
        unsafe { memory::copy(bytes.as_ptr(), self.room.base, bytes.len()) };
        let (context, len, buffer) = (self.context, bytes.len(), self.room.base.expose_provenance());
        Completion { context, flags, len, buffer, data: header.data, tag: header.tag }
    }
}

/// The header of a message that asks for no answer, and its queue.
#[inline(always)]
fn parse((header, bytes): Frame<'_>) -> Option<(ShortHeader, usize)> {
    let header = ShortHeader::read(header).filter(|_| bytes.len() <= MAX_EAGER_LEN)?;
    Some((header, usize::from(header.flags & flag::TAGGED != 0)))
}

impl Run<'_> {
    /// Takes `frame` and those after it for as long as each fits the oldest receive of `queue`. Gives the first that does not.
    #[inline(always)]
    fn take_in_order<'a>(
        &mut self,
        queue: usize,
        mut frame: Frame<'a>,
        frames: &mut impl Iterator<Item = Frame<'a>>,
    ) -> Option<Frame<'a>> {
        let (receives, flags) = (&mut self.receives[queue], receive_flags(queue));
        let (mut left, mut count) = (Some(frame), 0);
        for ((selector, entry), place) in receives.in_order().iter().zip(self.cq_buffer.places()) {
            let Some((header, _)) = parse(frame).filter(|&(_, its_queue)| its_queue == queue) else { break };
            if !selector.takes(Envelope { source: self.source, tag: header.tag }) || !entry.holds(frame.1) {
                break;
            }
            place.write(Queued::new(entry.fill(header, frame.1, flags), self.sender));
            (count, self.len, self.credit) =
                (count + 1, self.len + frame.1.len(), self.credit + usize::from(header.credit));
            left = frames.next();
            let Some(next) = left else { break };
            frame = next;
        }
        // SAFETY: so many places have been written, from the first on.
        unsafe { self.cq_buffer.commit(count) };
        receives.remove_first(count);
        self.count += count;
        left
    }

    /// Takes a message if the oldest receive that takes it holds it, wherever that is.
    #[inline(always)]
    fn take(&mut self, frame @ (_, bytes): Frame<'_>) -> bool {
        let Some((header, queue)) = parse(frame) else { return false };
        let envelope = Envelope { source: self.source, tag: header.tag };
        let Some(entry) = self.receives[queue].take_if(envelope, |entry| entry.holds(bytes)) else { return false };
        self.cq_buffer.push(entry.fill(header, bytes, receive_flags(queue)), self.sender);
        (self.count, self.len) = (self.count + 1, self.len + bytes.len());
        self.credit += usize::from(header.credit);
        true
    }
}

impl State {
    /// The usual [`arrive`](Self::arrive), with nothing moved through memory. It takes frames of `id`'s stream for as
    /// long as they are messages that ask for no answer and fit a simple receive, and counts those into the stream.
    /// Gives how many it took, and the first that it has left.
    #[inline(always)]
    pub(in crate::protocol) fn arrive_short<'a>(
        &mut self,
        id: PeerId,
        frames: &mut impl Iterator<Item = Frame<'a>>,
    ) -> (usize, Option<Frame<'a>>) {
        let mut left = frames.next();
        let Some((frame, (_, queue))) = left.and_then(|frame| Some((frame, parse(frame)?))) else { return (0, left) };
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.diversions == 0) else { return (0, left) };
        let ctx = if let Standing::Connected(ctx) = peer.standing { ctx } else { ContextId::HOME };
        let Some(context) = self.contexts.get_mut(ctx) else { return (0, left) };
        let Some(cq_buffer) = context.reports.only_queue_of_receives(&mut self.cq_buffers) else { return (0, left) };
        let (receives, source) = (&mut context.inbox.posted.receives, peer.principal.unwrap_or(id));
        let mut run = Run { receives, cq_buffer, sender: id, source, count: 0, len: 0, credit: 0 };
        left = run.take_in_order(queue, frame, frames);
        let Run { mut count, mut len, mut credit, receives, cq_buffer, .. } = run;
        // The receive that was next is left to the general path, so that the rest stay in their array.
        let is_next = |frame| {
            let next = parse(frame).and_then(|(header, queue)| Some((header, receives[queue].in_order().first()?)));
            next.is_some_and(|(header, (selector, _))| selector.takes(Envelope { source, tag: header.tag }))
        };
        if left.is_some_and(|frame| !is_next(frame)) {
            let mut run = Run { receives, cq_buffer, sender: id, source, count, len, credit };
            while left.is_some_and(|frame| run.take(frame)) {
                left = frames.next();
            }
            Run { count, len, credit, .. } = run;
        }
        self.received += count as u64;
        peer.stream.received += count as u64 * HEADER_UNITS + len as u64;
        peer.credit.gain(credit);
        if peer.credit.owe_for(count, len) {
            self.answer(id, Answer::Credit);
        }
        (count, left)
    }
}
