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
    pub(super) receives: [Receives<Entry>; 2],
    pub(super) limit: usize,
    /// Those of the receives that are not simple.
    claims: Slab<Claim>,
    multi_buffers: Slab<MultiBuffer>,
    min_multi_receive: usize,
}

/// A receive that waits. The usual one is all here, and has no more than the short paths need to move.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) room: IoVec,
    pub(super) descriptor: Descriptor,
    pub(super) context: Context,
    /// The number of its claim, unless that [is simple](Claim::is_simple), has one segment and wants its completion.
    pub(super) claim: Option<NonZeroU32>,
}

// SAFETY: the room is lent to the engine, on whichever thread that runs.
unsafe impl Send for Entry {}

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
        let is_tentative = receive.flags.contains(OpFlags::TENTATIVE);
        Self {
            room: memory::keep(receive.buffers.segments()),
            capacity: receive.buffers.len(),
            descriptor: receive.buffers.descriptor(0),
            context: receive.context,
            wants_completion: receive.flags.contains(OpFlags::COMPLETION),
            is_simple: is_simple & tally.is_none() & !is_tentative,
            is_tentative,
            is_tracked: false,
            tally,
            multi_buffer: None,
        }
    }

    #[inline(always)]
    fn simple(Entry { room, descriptor, context, .. }: Entry) -> Self {
        Self {
            room: memory::keep(&[room]),
            capacity: room.len,
            descriptor,
            context,
            wants_completion: true,
            is_simple: true,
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
        let (receives, claims, multi_buffers) = Default::default();
        Self { receives, limit, claims, multi_buffers, min_multi_receive: MIN_MULTI_RECEIVE }
    }

    /// The claim of the receive in `slot`, if it is a multi-receive buffer.
    #[inline(always)]
    fn multi_buffer(&mut self, queue: usize, slot: Slot) -> Option<(usize, u32)> {
        let claim = self.receives[queue].get_mut(slot).claim?.get() as usize - 1;
        Some((claim, self.claims[claim].multi_buffer?))
    }

    #[inline(always)]
    fn remove(&mut self, queue: usize, slot: Slot) -> Claim {
        let entry = self.receives[queue].remove(slot);
        self.claim_of(entry)
    }

    #[inline(always)]
    fn claim_of(&mut self, entry: Entry) -> Claim {
        entry.claim.map_or_else(|| Claim::simple(entry), |claim| self.claims.remove(claim.get() as usize - 1))
    }

    /// Reads the setting, after replacing it if there is a `new` one.
    pub(super) fn min_multi_receive(&mut self, new: Option<usize>) -> usize {
        self.min_multi_receive = new.unwrap_or(self.min_multi_receive);
        self.min_multi_receive
    }

    #[inline(always)]
    pub(super) fn push(&mut self, queue: usize, selector: Selector, claim: Claim) -> Result<()> {
        let entry = self.admit(queue, claim)?;
        self.receives[queue].append(selector, entry);
        Ok(())
    }

    #[inline(always)]
    fn admit(&mut self, queue: usize, claim: Claim) -> Result<Entry> {
        let receives = &self.receives[queue];
        if !receives.has_spare_slot() {
            Reserve::check()?;
        }
        if receives.len() >= self.limit {
            return Err(ErrorKind::Again.into());
        }
        let Claim { descriptor, context, .. } = claim;
        let (room, claim) = match claim.room[..] {
            [room] if claim.is_simple & claim.wants_completion => (room, None),
            _ => {
                if self.claims.len() == self.claims.capacity() {
                    Reserve::check()?;
                }
                (IoVec::from(&[][..]), NonZeroU32::new(self.claims.insert(claim) as u32 + 1))
            }
        };
        Ok(Entry { room, descriptor, context, claim })
    }

    pub(super) fn push_multi(
        &mut self,
        queue: usize,
        selector: Selector,
        receive: &Receive<'_>,
        unread: Option<Unread>,
    ) -> Result<Slot> {
        let multi_buffer = Some(self.multi_buffers.vacant_key() as u32);
        let entry = self.admit(queue, Claim { multi_buffer, ..Claim::new(receive, None, false) })?;
        self.multi_buffers.insert(MultiBuffer { unread, ..MultiBuffer::default() });
        Ok(self.receives[queue].push(selector, entry))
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
        // A multi-receive buffer has a slot from the start.
        if let Some(&(selector, entry)) = self.receives[queue].in_order().first().filter(|it| it.0.takes(envelope)) {
            self.receives[queue].remove_first(1);
            return Some((selector, self.claim_of(entry)));
        }
        loop {
            let receives = &mut self.receives[queue];
            let slot = receives.find(envelope)?;
            let selector = receives.selector(slot);
            if self.multi_buffer(queue, slot).is_none() {
                return Some((selector, self.remove(queue, slot)));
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
        let Some((_, buffer)) = self.multi_buffer(queue, slot) else {
            let waiting = arrivals.find(selector)?;
            matches.push((arrivals.remove(waiting), *selector, self.remove(queue, slot)));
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
        let (rest, buffer) = self.multi_buffer(queue, slot).expect("it is a multi-receive buffer");
        let (rest, buffer) = (&mut self.claims[rest], &mut self.multi_buffers[buffer as usize]);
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
            self.remove(queue, slot);
        }
        Ok(claim)
    }

    /// Takes a receive out of use, and releases it now unless a message is filling it.
    fn withdraw(&mut self, queue: usize, slot: Slot, canceled: bool) -> Option<Release> {
        let (claim, mut unread) = (self.remove(queue, slot), None);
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
                Some(context) => receives.named(context.0 as u64, |entry| entry.context.0 as u64),
                None => receives.oldest(),
            };
            Some((queue, slot?))
        };
        [1, 0].into_iter().find_map(find).map(|(queue, slot)| self.withdraw(queue, slot, true))
    }
}
