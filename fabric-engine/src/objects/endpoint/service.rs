//! An endpoint's extensions for a service.

use fabric_core::provider::{self, PeerReporter, Service};
use fabric_core::{Addr, Address, Context, Result};

use super::Endpoint;
use crate::objects::triggers::Pending;

impl Service for Endpoint {
    fn start(&self) -> Result<()> {
        self.worker().manage(|engine| engine.start_service(self.ctx()))
    }

    fn commit(&self, context: Context) {
        self.worker().commit(self.ctx(), context);
    }

    unsafe fn withdraw(&self, context: Context) -> Result<()> {
        // SAFETY: the caller's promise is the one that is needed.
        let was_posted = unsafe { self.worker().withdraw(self.ctx(), context) }?;
        // It may wait for a counter, and then start at any moment.
        if !was_posted {
            provider::Endpoint::cancel(self, context)?;
            // SAFETY: as above.
            unsafe { self.worker().withdraw(self.ctx(), context) }?;
        }
        Ok(())
    }

    fn evict(&self, peer: Addr) -> Result<()> {
        let is_its = |other| self.worker().manage(|engine| engine.is_same_peer(peer, other)).unwrap_or(false);
        self.withdraw(|_, kept| is_its(kept.peer())).into_iter().for_each(Pending::cancel);
        self.worker().manage(|engine| engine.evict(self.ctx(), peer))?
    }

    fn caller_address(&self, caller: Addr) -> Result<Address> {
        self.worker().manage(|engine| engine.caller_address(caller))?
    }

    fn follow(&self, reporter: PeerReporter) -> Result<()> {
        self.worker().manage(|engine| engine.follow(reporter))
    }

    fn closes_at_once(&self) -> bool {
        self.seat().local.is_inherited()
            || self.worker().manage(|engine| engine.closes_at_once(self.ctx())).unwrap_or(true)
    }
}
