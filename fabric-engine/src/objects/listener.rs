//! The passive endpoint. The endpoints that accept its callers are stations of its site.

use std::sync::{Arc, Weak};

use fabric_core::provider::{self, Reporter};
use fabric_core::{Address, Info, Result};

use super::site::Site;
use crate::Transport;
use crate::offer::CONNECTION_DATA_LEN;
use crate::protocol::{Announcer, Caller};

pub(super) struct Listener<T: Transport>(pub(super) Arc<Site<T>>);

impl<T: Transport> provider::Listener for Listener<T> {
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
        self.0.hub.manage(|engine| engine.set_backlog(backlog))
    }

    fn listen(&self, events: Reporter) -> Result<()> {
        let (site, info) = (Arc::downgrade(&self.0), self.0.info());
        let announce: Announcer = Box::new(move |caller, data| {
            let info = Info { destination: Some(caller.address.clone()), ..info.clone() };
            events.requested(Box::new(Request { site: site.clone(), caller }), info, data, CONNECTION_DATA_LEN);
        });
        self.0.prepare()?;
        self.0.hub.manage(|engine| engine.listen(Some(announce)))?;
        self.0.enable()
    }
}

impl<T: Transport> Drop for Listener<T> {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            self.0.hub.manage(|engine| engine.listen(None)).ok();
        }
    }
}

pub(super) struct Request<T: Transport> {
    pub(super) site: Weak<Site<T>>,
    pub(super) caller: Caller,
}

impl<T: Transport> Request<T> {
    /// A listener that has closed has refused its callers.
    fn deny(&self, data: &[u8], insisting: bool) -> Result<()> {
        let site = self.site.upgrade().filter(|site| !site.is_inherited());
        site.map_or(Ok(()), |site| site.hub.manage(|engine| engine.reject(&self.caller, data, insisting))?)
    }
}

impl<T: Transport> provider::Request for Request<T> {
    fn reject(&self, data: &[u8]) -> Result<()> {
        self.deny(data, true)
    }
}

impl<T: Transport> Drop for Request<T> {
    fn drop(&mut self) {
        // It fails for a caller that needs no answer any more.
        let _ = self.deny(&[], false);
    }
}
