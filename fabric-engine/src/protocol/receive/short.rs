//! Shortcuts for the usual receive and the usual message. Each declines whatever else it meets.

use fabric_core::{Addr, Completion, CompletionFlags, IoVec, Receive};

use super::{Claim, UNUSUAL, receive_flags, selector_of};
use crate::matching::Envelope;
use crate::memory::{self, Segments};
use crate::peer::PeerId;
use crate::protocol::transmit::Answer;
use crate::protocol::{ContextId, Engine, State};
use crate::wire::{ShortHeader, flag};

impl Engine {
    /// The home context's usual [`receive`](Self::receive), with no call: one segment, and no message waiting.
    /// `false` declines with no effect.
    ///
    /// # Safety
    ///
    /// As for `receive`.
    #[inline(always)]
    pub(crate) unsafe fn receive_short(&mut self, receive: &Receive<'_>) -> bool {
        let (inbox, peers) = (&mut self.state.contexts.home.inbox, &mut self.state.peers);
        let queue = usize::from(receive.tag.is_some());
        let receives = &mut inbox.posted.receives[queue];
        let [only] = receive.buffers.segments() else { return false };
        if receive.flags.intersects(UNUSUAL)
            || !inbox.arrivals[queue].is_empty()
            || receives.len() >= inbox.posted.limit
            || !receives.has_spare_slot()
        {
            return false;
        }
        let mut source = None;
        if receive.peer != Addr::UNSPEC && inbox.directed[queue] {
            let Some((id, peer)) = peers.known(receive.peer) else { return false };
            source = Some(peer.principal.unwrap_or(id));
        }
        // The segment is written in place: a list that is built first and then moved stalls.
        let (_, claim) = receives
            .push(selector_of(receive, source), Claim::with_room(receive, Segments::new(), !inbox.reports_strangers));
        // SAFETY: a new list has room for one segment, which is written before it is counted.
        unsafe {
            claim.room.as_mut_ptr().write(IoVec { base: only.base, len: receive.buffers.len() });
            claim.room.set_len(1);
        }
        true
    }
}

impl State {
    /// The usual [`arrive`](Self::arrive), with nothing moved through memory: a message that asks
    /// for no answer and fits the first segment of a simple receive. `false` if it is any other.
    #[inline(always)]
    pub(in crate::protocol) fn arrive_short(&mut self, peer: PeerId, header: ShortHeader, bytes: &[u8]) -> bool {
        let queue = usize::from(header.flags & flag::TAGGED != 0);
        let receives = &mut self.contexts.home.inbox.posted.receives[queue];
        let Some(slot) = receives.find(Envelope { source: self.peers.principal(peer), tag: header.tag }) else {
            return false;
        };
        let claim = receives.get_mut(slot);
        let fits = |room: &&IoVec| (bytes.len() <= room.len) & claim.is_simple;
        let Some(&IoVec { base, .. }) = claim.room.first().filter(fits) else { return false };
        let (context, wanted) = (claim.context, claim.wants_completion);
        receives.discard(slot);
        // SAFETY: a claim's room is the engine's until it is reported.
        unsafe { memory::copy(bytes.as_ptr(), base, bytes.len()) };
        let mut flags = receive_flags(queue);
        flags.set(CompletionFlags::REMOTE_CQ_DATA, header.flags & flag::CQ_DATA != 0);
        let (len, buffer) = (bytes.len(), base.expose_provenance());
        let completion = Completion { context, flags, len, buffer, data: header.data, tag: header.tag };
        self.received += 1;
        self.succeed(ContextId::HOME.into(), completion, Some(peer), wanted, len);
        let credit = &mut self.peers[peer].credit;
        credit.gain(header.credit);
        if credit.owe(len) {
            self.answer(peer, Answer::Credit);
        }
        true
    }
}
