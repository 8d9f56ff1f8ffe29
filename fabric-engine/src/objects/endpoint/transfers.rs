//! From an endpoint to its engine: by a shortcut if that takes the transfer, and otherwise by the general call.

use fabric_core::{Addr, InjectShape, Message, Receive, Result, Rma};

use super::Endpoint;
use super::seat::Seat;
use crate::protocol::{ContextId, Engine};

/// Each method has the contract of the transfer's in [`fabric_core::provider::Endpoint`].
pub(super) trait Transfer: Copy {
    /// `None` declines with no effect.
    unsafe fn take_shortcut(self, engine: &mut Engine, ctx: ContextId) -> Option<Result<()>>;
    unsafe fn start(self, engine: &mut Engine, ctx: ContextId) -> Result<()>;
}

#[derive(Clone, Copy)]
pub(super) struct Access<'a, const IS_READ: bool>(pub(super) &'a Rma<'a>);

impl Transfer for &Message<'_> {
    #[inline(always)]
    unsafe fn take_shortcut(self, engine: &mut Engine, ctx: ContextId) -> Option<Result<()>> {
        // SAFETY: the contract is the same.
        Some(unsafe { engine.send_short(ctx, self) })
    }

    #[inline(always)]
    unsafe fn start(self, engine: &mut Engine, ctx: ContextId) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { engine.send(ctx.into(), self) }
    }
}

impl Transfer for &Receive<'_> {
    #[inline(always)]
    unsafe fn take_shortcut(self, engine: &mut Engine, ctx: ContextId) -> Option<Result<()>> {
        // SAFETY: the contract is the same.
        unsafe { engine.receive_short(ctx, self) }.then_some(Ok(()))
    }

    #[inline(always)]
    unsafe fn start(self, engine: &mut Engine, ctx: ContextId) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { engine.receive(ctx.into(), self) }
    }
}

impl<const IS_READ: bool> Transfer for Access<'_, IS_READ> {
    #[inline(always)]
    unsafe fn take_shortcut(self, engine: &mut Engine, ctx: ContextId) -> Option<Result<()>> {
        // SAFETY: the contract is the same.
        unsafe { engine.access_short::<IS_READ>(ctx, self.0) }.then_some(Ok(()))
    }

    #[inline(always)]
    unsafe fn start(self, engine: &mut Engine, ctx: ContextId) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { if IS_READ { engine.read(ctx.into(), self.0) } else { engine.write(ctx.into(), self.0) } }
    }
}

/// The home context has code of its own, in which it takes no looking up. The rest is reached by jumps, so that
/// nothing is saved for it. Each method has the contract of a [`Transfer`]'s.
impl Endpoint {
    #[inline(always)]
    pub(super) unsafe fn transfer(&self, transfer: impl Transfer) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe {
            if !self.is_home {
                return self.transfer_elsewhere(transfer);
            }
            let outcome = self.opened.worker.shortcut(
                #[inline(always)]
                |engine| transfer.take_shortcut(engine, ContextId::HOME),
            );
            outcome.unwrap_or_else(|| self.transfer_in_general(transfer))
        }
    }

    #[inline(always)]
    pub(super) unsafe fn inject_at<'a>(
        &'a self,
        base: *mut u8,
        shape: InjectShape,
        peer: Addr,
        tag: u64,
        data: u64,
    ) -> Result<()> {
        let placed = |seat: &'a Seat| (&seat.worker, shape.with_number(seat.ctx.0));
        let (worker, shape) = if self.is_home { (&self.opened.worker, shape) } else { placed(self.seat()) };
        // SAFETY: the contract is the same.
        unsafe {
            let outcome = worker.shortcut(
                #[inline(always)]
                |engine| Some(engine.inject_short(base, shape, peer, tag, data)),
            );
            outcome.unwrap_or_else(|| self.inject_in_general(base, shape, peer, tag, data))
        }
    }

    #[inline(never)]
    unsafe fn inject_in_general(
        &self,
        base: *mut u8,
        shape: InjectShape,
        peer: Addr,
        tag: u64,
        data: u64,
    ) -> Result<()> {
        // SAFETY: the contract is the same.
        shape.message(base, peer, tag, data, |message| unsafe { self.transfer_in_general(message) })
    }

    #[inline(never)]
    unsafe fn transfer_elsewhere(&self, transfer: impl Transfer) -> Result<()> {
        let seat = self.seat();
        // SAFETY: the contract is the same.
        unsafe {
            let outcome = seat.worker.shortcut(
                #[inline(always)]
                |engine| transfer.take_shortcut(engine, seat.ctx),
            );
            outcome.unwrap_or_else(|| self.transfer_in_general(transfer))
        }
    }

    #[inline(never)]
    unsafe fn transfer_in_general(&self, transfer: impl Transfer) -> Result<()> {
        let seat = self.seat();
        // SAFETY: the contract is the same.
        seat.worker.call(|engine| unsafe { transfer.start(engine, seat.ctx) })
    }
}
