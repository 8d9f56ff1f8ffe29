//! A domain's hold on its device, which it gives up for a suspension.

use std::sync::{Arc, Mutex};

use fabric_core::Result;

use crate::device::{Adapter, Pinner, Protection};
use crate::discovery::check_usable;
use crate::region::Descriptors;
use crate::sys::VerbsTable;
use crate::{Config, Port, lock};

/// What a domain keeps while its device is closed.
pub(crate) struct Tenancy {
    table: &'static VerbsTable,
    /// As it was when the domain was opened.
    pub port: Port,
    pub config: Config,
    pub descriptors: Arc<Descriptors>,
    held: Mutex<Option<Arc<OpenPort>>>,
}

/// What the endpoints and regions of a domain share. The device is open while there is one.
pub(crate) struct OpenPort {
    pub descriptors: Arc<Descriptors>,
    pub protection: Arc<Protection>,
    pub config: Config,
    port: u8,
}

impl Tenancy {
    pub fn new(table: &'static VerbsTable, port: Port, config: Config) -> Self {
        Self { table, port, config, descriptors: Arc::default(), held: Mutex::default() }
    }

    /// The one that is held, or else one that lasts as long as its users.
    pub fn open_port(&self) -> Result<Arc<OpenPort>> {
        if let Some(open_port) = lock(&self.held).clone() {
            return Ok(open_port);
        }
        let (descriptors, protection) = (self.descriptors.clone(), Pinner::shared(self.table, &self.port)?);
        Ok(Arc::new(OpenPort { descriptors, protection, config: self.config.clone(), port: self.port.number }))
    }

    /// Keeps the device open, and so the cache's registrations on it.
    pub fn hold(&self) -> Result<()> {
        self.open_port().map(|open_port| *lock(&self.held) = Some(open_port))
    }

    pub fn let_go(&self) {
        let _closed_once_unlocked = lock(&self.held).take();
    }

    pub fn is_held(&self) -> bool {
        lock(&self.held).is_some()
    }
}

impl OpenPort {
    pub fn adapter(&self) -> &Arc<Adapter> {
        &self.protection.device().adapter
    }

    /// The port as it is now, if it can be used.
    pub fn port(&self) -> Result<Port> {
        let port = self.adapter().context.port(self.port)?;
        check_usable(&port, &self.config).map(|()| port)
    }
}
