//! The passive endpoint. The endpoints that accept its callers are contexts of its local endpoint.

use std::sync::{Arc, Weak};

use fabric_core::provider::{self, Reporter};
use fabric_core::{Address, Info, Result, suspension};

use super::local_endpoint::LocalEndpoint;
use crate::offer::CONNECTION_DATA_LEN;
use crate::protocol::{Announcer, Caller};

pub(super) struct Listener(pub(super) Arc<LocalEndpoint>);

impl provider::Listener for Listener {
    fn address(&self) -> Result<Address> {
        self.0.address()
    }

    fn rename(&self, address: &Address) -> Result<()> {
        self.0.rename(address)
    }

    fn data_limit(&self) -> Result<usize> {
        Ok(CONNECTION_DATA_LEN)
    }

    fn set_backlog(&self, backlog: usize) -> Result<()> {
        self.0.worker.manage(|engine| engine.set_backlog(backlog))
    }

    fn listen(&self, events: Reporter) -> Result<()> {
        let (local, info) = (Arc::downgrade(&self.0), self.0.info());
        let announce: Announcer = Box::new(move |caller, data| {
            let info = Info { destination: Some(caller.address.clone()), ..info.clone() };
            events.requested(Box::new(Request { local: local.clone(), caller }), info, data, CONNECTION_DATA_LEN);
        });
        self.0.prepare()?;
        self.0.worker.manage(|engine| engine.listen(Some(announce)))?;
        self.0.enable()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            let _admission = suspension::admit_closing();
            self.0
                .worker
                .manage(|engine| {
                    engine.listen(None);
                    engine.stop_listening();
                })
                .ok();
        }
    }
}

pub(super) struct Request {
    pub(super) local: Weak<LocalEndpoint>,
    pub(super) caller: Caller,
}

impl Request {
    /// A listener that has closed has refused its callers.
    fn deny(&self, data: &[u8], insisting: bool) -> Result<()> {
        let local = self.local.upgrade().filter(|local| !local.is_inherited());
        local.map_or(Ok(()), |local| local.worker.manage(|engine| engine.reject(&self.caller, data, insisting))?)
    }
}

impl provider::Request for Request {
    fn reject(&self, data: &[u8]) -> Result<()> {
        self.deny(data, true)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // It fails for a caller that needs no answer any more.
        let _ = self.deny(&[], false);
    }
}
