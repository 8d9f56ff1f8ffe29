//! The receives that wait for a message, multi-receive buffers among them.

use std::num::NonZeroU32;

use fabric_core::{CompletionFlags, Context, Descriptor, ErrorKind, IoVec, OpFlags, Receive, Reserve, Result};
use slab::Slab;

use super::{Unexpected, receive_flags};
use crate::matching::{Arrivals, Envelope, Receives, Selector, Slot};
use crate::memory::{self, Segments};
use crate::peer::PeerId;
use crate::protocol::cq_buffer::{Share, Unread};

/// A multi-receive buffer is released when less than this is left, unless the application says.
const MIN_MULTI_RECEIVE: usize = 64;

pub(super) struct Posted {
    /// Untagged, then tagged.
    pub(super) receives: [Receives<Claim>; 2],
    pub(super) limit: usize,
    multi_buffers: Slab<MultiBuffer>,
    min_multi_receive: usize,
}

/// The right to fill a receive's buffer, or one message's part of a multi-receive buffer.
pub(in crate::protocol) struct Claim {
    pub(in crate::protocol) room: Segments,
    pub(in crate::protocol) descriptor: Descriptor,
    pub(in crate::protocol) capacity: usize,
    pub(super) context: Context,
    pub(super) wants_completion: bool,
    /// A message that fits needs only its completion.
    pub(super) is_simple: bool,
    /// It was posted with [`OpFlags::TENTATIVE`].
    pub(super) is_tentative: bool,
    /// Its inbox has a [`Match`](super::tentative::Match) for it.
    pub(super) is_tracked: bool,
    pub(super) tally: Option<NonZeroU32>,
    pub(super) multi_buffer: Option<u32>,
}

/// A multi-receive buffer goes back to the application with the last message that is placed in it.
#[derive(Default)]
struct MultiBuffer {
    used: bool,
    filling: usize,
    retired: bool,
    canceled: bool,
    /// A shared context's buffer is reported in several CQ buffers.
    unread: Option<Unread>,
}

/// A buffer that goes back to the application with no message.
pub(super) struct Release {
    pub(super) context: Context,
    pub(super) tally: Option<NonZeroU32>,
    pub(super) flags: CompletionFlags,
    pub(super) canceled: bool,
    pub(super) is_tentative: bool,
    pub(super) unread: Option<Unread>,
}

impl Claim {
    /// Takes the receive out, and leaves one with no room that must not be reported.
    pub(in crate::protocol) fn take(&mut self) -> Self {
        Self { room: std::mem::take(&mut self.room), ..*self }
    }

    #[inline(always)]
    pub(super) fn new(receive: &Receive<'_>, tally: Option<NonZeroU32>, is_simple: bool) -> Self {
        let room = memory::keep(receive.buffers.segments());
        let is_tentative = receive.flags.contains(OpFlags::TENTATIVE);
        Self { tally, is_tentative, ..Self::with_room(receive, room, is_simple & tally.is_none() & !is_tentative) }
    }

    #[inline(always)]
    pub(super) fn with_room(receive: &Receive<'_>, room: Segments, is_simple: bool) -> Self {
        Self {
            room,
            capacity: receive.buffers.len(),
            descriptor: receive.buffers.descriptor(0),
            context: receive.context,
            wants_completion: receive.flags.contains(OpFlags::COMPLETION),
            is_simple,
            is_tentative: false,
            is_tracked: false,
            tally: None,
            multi_buffer: None,
        }
    }

    pub(super) fn release(&self, queue: usize, canceled: bool, unread: Option<Unread>) -> Release {
        let mut flags = if canceled { receive_flags(queue) } else { CompletionFlags::empty() };
        flags.set(CompletionFlags::MULTI_RECV, self.multi_buffer.is_some());
        Release { context: self.context, tally: self.tally, flags, canceled, is_tentative: self.is_tentative, unread }
    }
}

impl Posted {
    pub(super) fn new(limit: usize) -> Self {
        Self { receives: Default::default(), limit, multi_buffers: Slab::new(), min_multi_receive: MIN_MULTI_RECEIVE }
    }

    /// Reads the setting, after replacing it if there is a `new` one.
    pub(super) fn min_multi_receive(&mut self, new: Option<usize>) -> usize {
        self.min_multi_receive = new.unwrap_or(self.min_multi_receive);
        self.min_multi_receive
    }

    #[inline(always)]
    pub(super) fn push(&mut self, queue: usize, selector: Selector, claim: Claim) -> Result<Slot> {
        let receives = &mut self.receives[queue];
        if !receives.has_spare_slot() {
            Reserve::check()?;
        }
        if receives.len() < self.limit { Ok(receives.push(selector, claim).0) } else { Err(ErrorKind::Again.into()) }
    }

    pub(super) fn push_multi(
        &mut self,
        queue: usize,
        selector: Selector,
        receive: &Receive<'_>,
        unread: Option<Unread>,
    ) -> Result<Slot> {
        let multi_buffer = Some(self.multi_buffers.vacant_key() as u32);
        let slot = self.push(queue, selector, Claim { multi_buffer, ..Claim::new(receive, None, false) })?;
        self.multi_buffers.insert(MultiBuffer { unread, ..MultiBuffer::default() });
        Ok(slot)
    }

    /// Room for a message of `len` bytes, from the oldest receive that takes it.
    #[inline(always)]
    pub(super) fn take(
        &mut self,
        queue: usize,
        envelope: Envelope,
        len: usize,
        releases: &mut Vec<Release>,
    ) -> Option<(Selector, Claim)> {
        loop {
            let receives = &mut self.receives[queue];
            let slot = receives.find(envelope)?;
            let selector = receives.selector(slot);
            if receives.get_mut(slot).multi_buffer.is_none() {
                return Some((selector, receives.remove(slot)));
            }
            match self.carve(queue, slot, len) {
                Ok(claim) => return Some((selector, claim)),
                Err(release) => releases.extend(release),
            }
        }
    }

    /// Pairs the receive in `slot` with as many of the waiting messages as it takes.
    pub(super) fn serve(
        &mut self,
        queue: usize,
        slot: Slot,
        selector: &Selector,
        arrivals: &mut Arrivals<Unexpected>,
        matches: &mut Vec<(Unexpected, Selector, Claim)>,
    ) -> Option<Release> {
        let Some(buffer) = self.receives[queue].get_mut(slot).multi_buffer else {
            let waiting = arrivals.find(selector)?;
            matches.push((arrivals.remove(waiting), *selector, self.receives[queue].remove(slot)));
            return None;
        };
        while !self.multi_buffers[buffer as usize].retired {
            let waiting = arrivals.find(selector)?;
            match self.carve(queue, slot, arrivals.get_mut(waiting).label.len) {
                Ok(claim) => matches.push((arrivals.remove(waiting), *selector, claim)),
                Err(release) => return release,
            }
        }
        None
    }

    /// Cuts room for `len` bytes from a multi-receive buffer. A used buffer that is too short is
    /// retired instead, so that the message can go whole into the next one.
    #[inline(never)]
    fn carve(&mut self, queue: usize, slot: Slot, len: usize) -> Result<Claim, Option<Release>> {
        let rest = self.receives[queue].get_mut(slot);
        let buffer = &mut self.multi_buffers[rest.multi_buffer.expect("it is a multi-receive buffer") as usize];
        if len > rest.capacity && buffer.used {
            return Err(self.withdraw(queue, slot, false));
        }
        let part = IoVec { base: rest.room[0].base, len: len.min(rest.capacity) };
        rest.capacity -= part.len;
        rest.room[0] = IoVec { base: part.base.wrapping_add(part.len), len: rest.capacity };
        let claim = Claim { room: memory::keep(&[part]), capacity: part.len, ..*rest };
        buffer.used = true;
        buffer.filling += 1;
        if rest.capacity < self.min_multi_receive.max(1) {
            buffer.retired = true;
            self.receives[queue].remove(slot);
        }
        Ok(claim)
    }

    /// Takes a receive out of use, and releases it now unless a message is filling it.
    fn withdraw(&mut self, queue: usize, slot: Slot, canceled: bool) -> Option<Release> {
        let (claim, mut unread) = (self.receives[queue].remove(slot), None);
        if let Some(number) = claim.multi_buffer {
            let buffer = &mut self.multi_buffers[number as usize];
            (buffer.retired, buffer.canceled) = (true, canceled);
            if buffer.filling > 0 {
                return None;
            }
            unread = self.multi_buffers.remove(number as usize).unread;
        }
        Some(claim.release(queue, canceled, unread))
    }

    /// A part of a multi-receive buffer has its message, which may be the buffer's last.
    pub(super) fn filled(&mut self, queue: usize, part: &Claim) -> (Option<Release>, Option<Share>) {
        let number = part.multi_buffer.expect("it is a part of a multi-receive buffer") as usize;
        let buffer = &mut self.multi_buffers[number];
        buffer.filling -= 1;
        let is_last = buffer.retired && buffer.filling == 0;
        let share =
            buffer.unread.as_ref().filter(|_| part.wants_completion || is_last && !buffer.canceled).map(Unread::share);
        let finished = is_last.then(|| self.multi_buffers.remove(number));
        (finished.map(|buffer| part.release(queue, buffer.canceled, buffer.unread)), share)
    }

    /// Cancels the receives that name `sender`.
    pub(super) fn cancel_from(&mut self, sender: PeerId) -> Vec<Release> {
        let mut releases = Vec::new();
        for queue in 0..2 {
            for (slot, selector) in self.receives[queue].since(0) {
                if selector.source == Some(sender) {
                    releases.extend(self.withdraw(queue, slot, true));
                }
            }
        }
        releases
    }

    /// Withdraws the oldest receive that has this context, or with `None` any, if there is one.
    pub(super) fn cancel(&mut self, context: Option<Context>) -> Option<Option<Release>> {
        let find = |queue: usize| {
            let receives = &mut self.receives[queue];
            let slot = match context {
                Some(context) => receives.named(context.0 as u64, |claim| claim.context.0 as u64),
                None => receives.oldest(),
            };
            Some((queue, slot?))
        };
        [1, 0].into_iter().find_map(find).map(|(queue, slot)| self.withdraw(queue, slot, true))
    }
}
