//! The short path of a message that fits an inline frame. Each kind of carrier has it compiled for itself, from the
//! address to the last store, so that nothing is saved for a call on the way.

use std::any::TypeId;

use fabric_core::{Addr, CompletionFlags, InjectShape, IoVec, Message, OpFlags, Result};

use super::initiate::{account, describe, is_confirmed, takes_short_path};
use super::operation::{Awaits, Lender, Operation};
use super::peers::{Path, Peer};
use super::{ContextId, Engine, State};
use crate::carrier::{Carrier, ConnectionId, Inline};
use crate::peer::{HEADER_UNITS, PeerId};
use crate::wire::{Header, OPERATION_BITS, ShortHeader, kind};

/// The sends of one kind of carrier. They take any other message too, by the general path.
#[derive(Clone, Copy)]
pub(super) struct ShortSends {
    pub(super) carrier_type: TypeId,
    send: unsafe fn(&mut Engine, ContextId, &Message<'_>) -> Result<()>,
    /// The shape's number is the context.
    inject: unsafe fn(&mut Engine, *mut u8, InjectShape, Addr, u64, u64) -> Result<()>,
}

impl ShortSends {
    pub(super) fn of<C: Carrier>() -> Self {
        Self { carrier_type: TypeId::of::<C>(), send: Engine::send_by::<C>, inject: Engine::inject_by::<C> }
    }

    /// For an engine that has not sent anything yet.
    pub(super) fn none() -> Self {
        Self { carrier_type: TypeId::of::<()>(), send: Engine::send_otherwise, inject: Engine::inject_otherwise }
    }
}

/// Each method has the contract of a send in [`fabric_core::provider::Endpoint`].
impl Engine {
    #[inline(always)]
    pub(crate) unsafe fn send_short(&mut self, ctx: ContextId, message: &Message<'_>) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { (self.short_sends.send)(self, ctx, message) }
    }

    /// The shape's number is the context.
    #[inline(always)]
    pub(crate) unsafe fn inject_short(
        &mut self,
        base: *mut u8,
        shape: InjectShape,
        peer: Addr,
        tag: u64,
        data: u64,
    ) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { (self.short_sends.inject)(self, base, shape, peer, tag, data) }
    }

    unsafe fn send_by<C: Carrier>(&mut self, ctx: ContextId, message: &Message<'_>) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { if self.send_inline::<C>(ctx, message) { Ok(()) } else { self.send_otherwise(ctx, message) } }
    }

    unsafe fn inject_by<C: Carrier>(
        &mut self,
        base: *mut u8,
        shape: InjectShape,
        peer: Addr,
        tag: u64,
        data: u64,
    ) -> Result<()> {
        let ctx = ContextId(shape.number());
        let is_counted = self.state.contexts.get_mut(ctx).is_none_or(|it| it.reports.counts(CompletionFlags::SEND));
        // SAFETY: the contract is the same.
        unsafe {
            let is_sent = !is_counted
                && shape.message(
                    base,
                    peer,
                    tag,
                    data,
                    #[inline(always)]
                    |message| {
                        let Some((_, peer)) = self.state.short_destination(ctx, peer) else { return false };
                        let Path::Open(connection) = peer.path else { return false };
                        let carrier =
                            self.transport.routes.in_use(connection).and_then(|route| route.carrier_as::<C>());
                        carrier.is_some_and(|carrier| peer.send_inline(carrier, connection.id(), message))
                    },
                );
            if is_sent { Ok(()) } else { self.inject_otherwise(base, shape, peer, tag, data) }
        }
    }

    /// `false` declines with no effect.
    #[inline(always)]
    unsafe fn send_inline<C: Carrier>(&mut self, ctx: ContextId, message: &Message<'_>) -> bool {
        let Some((id, peer)) = self.state.short_destination(ctx, message.peer) else { return false };
        let Path::Open(connection) = peer.path else { return false };
        let Some(route) = self.transport.routes.in_use(connection) else { return false };
        let is_lent = route.properties.needs_confirmation && is_confirmed(message.flags);
        let Some(carrier) = route.carrier_as::<C>() else { return false };
        if is_lent {
            // SAFETY: the caller vouches for the buffers.
            return carrier.posts_inline()
                && unsafe { self.state.lend_inline((carrier, connection.id()), id, ctx, message) };
        }
        // SAFETY: as above.
        if !unsafe { peer.send_inline(carrier, connection.id(), message) } {
            return false;
        }
        if message.flags.contains(OpFlags::COMPLETION) || self.state.contexts[ctx].reports.counts(CompletionFlags::SEND)
        {
            self.report_sent(ctx.into(), message);
        }
        true
    }

    #[inline(never)]
    unsafe fn inject_otherwise(
        &mut self,
        base: *mut u8,
        shape: InjectShape,
        peer: Addr,
        tag: u64,
        data: u64,
    ) -> Result<()> {
        let ctx = ContextId(shape.number());
        // SAFETY: the contract is the same.
        shape.message(base, peer, tag, data, |message| unsafe { self.send_short(ctx, message) })
    }

    /// Changes to the sends of the peer's carrier, if those are others, or else takes the general path.
    #[inline(never)]
    unsafe fn send_otherwise(&mut self, ctx: ContextId, message: &Message<'_>) -> Result<()> {
        let path = self.state.short_destination(ctx, message.peer).map(|(_, peer)| peer.path);
        if let Some(Path::Open(connection)) = path
            && let route = &self.transport.routes.list[connection.route()]
            && route.carrier_type != self.short_sends.carrier_type
        {
            self.short_sends = route.carrier.short_sends();
            // SAFETY: the contract is the same.
            return unsafe { self.send_short(ctx, message) };
        }
        // SAFETY: as above.
        let outcome = unsafe { self.send(ctx.into(), message) };
        self.make_room_after(outcome)
    }
}

impl Peer {
    /// A message as an inline frame, if it fits one and can skip every queue.
    ///
    /// # Safety
    ///
    /// The message's buffers can be read while the frame lasts.
    #[inline(always)]
    unsafe fn inline<'a>(&self, message: &Message<'a>) -> Option<(Inline<'a>, ShortHeader)> {
        let &[IoVec { base, len }] = message.buffers.segments() else { return None };
        if base.is_null() || !takes_short_path(self, message.flags, len) || self.credit.is_due() {
            return None;
        }
        let (header, _) = describe(message, 0);
        // SAFETY: the caller vouches for the buffer.
        Some((Inline::new(header.words(), unsafe { std::slice::from_raw_parts(base, len) })?, header))
    }

    /// Gives the carrier a message that fits an inline frame. `false` declines with no effect.
    ///
    /// # Safety
    ///
    /// The message's buffers can be read during the call.
    #[inline(always)]
    unsafe fn send_inline(&mut self, carrier: &mut impl Carrier, id: ConnectionId, message: &Message<'_>) -> bool {
        // SAFETY: the caller vouches for the buffer.
        let Some((frame, header)) = (unsafe { self.inline(message) }) else { return false };
        if carrier.send_inline(id, frame) {
            self.stream.sent += HEADER_UNITS + frame.payload_len() as u64;
        } else if !self.stream.post_inline(carrier, id, frame, None) {
            return false;
        }
        account(self, header, frame.payload_len());
        true
    }
}

impl State {
    /// As [`Peer::send_inline`], for a message that completes when the carrier has confirmed it.
    ///
    /// # Safety
    ///
    /// The message's buffers can be read during the call.
    #[inline(always)]
    unsafe fn lend_inline(
        &mut self,
        (carrier, id): (&mut impl Carrier, ConnectionId),
        to: PeerId,
        ctx: ContextId,
        message: &Message<'_>,
    ) -> bool {
        let (peer, context) = (&mut self.peers[to], &mut self.contexts[ctx]);
        // SAFETY: the caller vouches for the buffer.
        let Some((frame, short)) = (unsafe { peer.inline(message) }) else { return false };
        let (entry, len) = (self.operations.vacant_entry(), frame.payload_len());
        let token = Lender::Operation(entry.key() as u32).into();
        if context.room == 0
            || entry.key() >> OPERATION_BITS > 0
            || !peer.stream.post_inline(carrier, id, frame, Some(token))
        {
            return false;
        }
        let (header, what) = (Header::new(kind::MESSAGE, 0, 0, 0, 0), describe(message, 0).1);
        let operation = entry.fill(
            #[inline(always)]
            || Operation::new(ctx.into(), to, header, what, message.context, message.flags),
        );
        (operation.awaits, operation.len) = (Awaits::RELEASE, len);
        (context.room, peer.under_way) = (context.room - 1, peer.under_way + 1);
        account(peer, short, len);
        true
    }
}
