//! Which worker an endpoint has. A connected one may move to another when it is enabled, since only its queues tell
//! which endpoints are meant to run side by side.

use std::sync::Arc;

use fabric_core::provider::Bindings;
use fabric_core::{Info, Result};

use super::{Attached, Endpoint};
use crate::host;
use crate::objects::domain::ours;
use crate::objects::local_endpoint::LocalEndpoint;
use crate::objects::queue::Queue;
use crate::objects::worker::Worker;
use crate::protocol::{COURTESY, ContextId};

/// A context and its worker.
pub(super) struct Seat {
    pub(super) worker: Arc<Worker>,
    pub(super) ctx: ContextId,
    pub(super) local: Arc<LocalEndpoint>,
}

impl Seat {
    pub(super) fn new(local: Arc<LocalEndpoint>, ctx: ContextId) -> Self {
        Self { worker: local.worker.clone(), ctx, local }
    }

    /// Removes a context that has been halted, once its connection's last frames have left.
    pub(super) fn vacate(&self) -> Result<()> {
        let mut linger = self.worker.manage(|engine| engine.linger_at(self.ctx))?;
        while self.worker.manage(|engine| engine.linger(&mut linger))? {
            host::nap(None);
        }
        self.worker.manage(|engine| {
            engine.disconnect(self.ctx);
            engine.remove_context(self.ctx);
        })
    }
}

impl Endpoint {
    pub(in crate::objects) fn movable(mut self, info: &Info) -> Self {
        self.movable = Some(Box::new(info.clone()));
        self
    }

    #[inline(always)]
    pub(super) fn seat(&self) -> &Seat {
        self.moved.get().unwrap_or(&self.opened)
    }

    pub(super) fn worker(&self) -> &Arc<Worker> {
        &self.seat().worker
    }

    pub(super) fn ctx(&self) -> ContextId {
        self.seat().ctx
    }

    pub(super) fn choose_worker(&self, bindings: &Bindings, attached: &mut Attached) -> Result<()> {
        // The endpoints of a shared context have its lock in common.
        let is_free = !attached.has_chosen_worker && bindings.shared_receive.is_none();
        let Some(info) = self.movable.as_deref().filter(|_| is_free) else { return Ok(()) };
        let queues = bindings.receive.iter().chain(&bindings.transmit).map(|it| ours::<Queue>(it.queue.clone()));
        let local =
            self.opened.local.choose_worker(&queues.collect::<Result<Vec<_>>>()?, self.common.regions.clone())?;
        attached.has_chosen_worker = true;
        if !Arc::ptr_eq(&local, &self.opened.local) {
            let mut context = self.common.ctx(&local, info);
            self.opened.worker.manage(|engine| engine.swap_inbox(self.opened.ctx, &mut context))?;
            let ctx = local.worker.manage(|engine| engine.add_context(context))?;
            self.moved.get_or_init(|| Seat::new(local, ctx));
        }
        Ok(())
    }

    pub(super) fn accept_by_referral(&self, moved: &Seat, data: &[u8]) -> Result<()> {
        let Seat { worker: first, ctx, .. } = &self.opened;
        let referral = first.manage(|engine| engine.begin_referral(*ctx))?;
        let place = moved.worker.manage(|engine| engine.expect(moved.ctx, referral, data))??;
        place.map_or(Ok(()), |place| first.manage(|engine| engine.refer(*ctx, place)))
    }

    /// Turns away a caller that an endpoint which has moved has not accepted.
    pub(super) fn shut_down_opened(&self) -> Result<()> {
        let Some(moved) = self.moved.get() else { return Ok(()) };
        if let Ok(address) = self.opened.worker.manage(|engine| engine.peer_of(self.opened.ctx))? {
            self.opened.worker.manage(|engine| engine.hang_up(self.opened.ctx))?;
            moved.worker.manage(|engine| engine.forgo(moved.ctx, address))?;
        }
        Ok(())
    }

    /// A caller that has been accepted is owed its connection, and what was injected into that.
    pub(super) fn await_referred_caller(&self) -> Result<()> {
        let (Some(moved), mut deadline) = (self.moved.get(), host::now() + COURTESY) else { return Ok(()) };
        if moved.worker.manage(|engine| engine.holds_injects(moved.ctx))? {
            deadline += fabric_core::settings::peer_timeout()?;
        }
        while moved.worker.manage(|engine| engine.is_accepting(moved.ctx))? && host::now() < deadline {
            host::nap(None);
            moved.worker.progress();
        }
        Ok(())
    }
}
