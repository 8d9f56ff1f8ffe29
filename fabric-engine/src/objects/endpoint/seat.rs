//! Which worker an endpoint has. A connected one may move to another when it is enabled, since only its queues tell
//! which endpoints are meant to run side by side.

use std::sync::Arc;
use std::time::Duration;

use fabric_core::provider::Bindings;
use fabric_core::{Address, Info, Result};

use super::{Attached, Endpoint};
use crate::host;
use crate::objects::domain::ours;
use crate::objects::local_endpoint::LocalEndpoint;
use crate::objects::queue::Queue;
use crate::objects::worker::Worker;
use crate::protocol::referral::Mobility;
use crate::protocol::{Caller, ContextId};

/// How long a caller has to follow a referral. After that it stays with the first worker.
const REFERRAL_PATIENCE: Duration = Duration::from_millis(500);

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
        let (queues, first) = (queues.collect::<Result<Vec<_>>>()?, &self.opened.local);
        let mobility = first.worker.manage(|engine| engine.mobility(self.opened.ctx))?;
        let local = match mobility {
            Mobility::Called(_) if !first.may_refer() => first.join(),
            Mobility::Fixed => first.join(),
            _ => first.choose_worker(&queues, self.common.regions.clone())?,
        };
        attached.has_chosen_worker = true;
        if Arc::ptr_eq(&local, first) {
            return Ok(());
        }
        let caller = match mobility {
            Mobility::Called(address) => match self.refer(address, &local) {
                Ok(Some(caller)) => Some(caller),
                outcome => {
                    local.leave();
                    first.join();
                    return outcome.map(drop);
                }
            },
            _ => None,
        };
        let mut context = self.common.ctx(&local, info);
        first.worker.manage(|engine| engine.swap_inbox(self.opened.ctx, &mut context))?;
        let ctx = local.worker.manage(|engine| engine.add_context(context))?;
        let seat = self.moved.get_or_init(|| Seat::new(local, ctx));
        caller.map_or(Ok(()), |caller| seat.worker.manage(|engine| engine.take_call(ctx, &caller))?)
    }

    /// The caller as `local` knows it, if it comes there in time. Waiting here, and not in the accept, means that a
    /// connection which has been accepted depends on neither the listener nor the caller.
    fn refer(&self, address: Address, local: &LocalEndpoint) -> Result<Option<Caller>> {
        if local.prepare().and_then(|()| local.enable()).is_err() {
            return Ok(None);
        }
        let (Seat { worker: first, ctx, .. }, start) = (&self.opened, host::now());
        let (caller, referral) = local.worker.manage(|engine| engine.expect(address))?;
        first.manage(|engine| engine.refer(*ctx, referral))?;
        let has_come = loop {
            let has_come = local.worker.manage(|engine| engine.has_come(&caller))?;
            let may_come = matches!(first.manage(|engine| engine.mobility(*ctx))?, Mobility::Called(_));
            if has_come || !may_come || host::now() >= start + REFERRAL_PATIENCE {
                break has_come;
            }
            host::nap(None);
        };
        self.opened.local.charge_referral(start);
        if !has_come {
            local.worker.manage(|engine| engine.stop_expecting(&caller))?;
        }
        Ok(has_come.then_some(caller))
    }
}
