//! The scalable endpoint: a site whose stations are its contexts.

use std::sync::Arc;

use fabric_core::provider::{self, Bindings};
use fabric_core::{Address, Context, Direction, EndpointOption, ErrorKind, Fault, Info, Message, Receive, Result};
use parking_lot::Mutex;

use super::domain::Common;
use super::endpoint::{Endpoint, table_of};
use super::site::Site;
use crate::protocol::StationId;

pub(super) struct Scalable {
    site: Arc<Site>,
    common: Arc<Common>,
    receive_contexts: u32,
    open: Arc<Mutex<Vec<(Direction, usize)>>>,
}

/// Marks a context as open, for as long as it lasts.
pub(super) struct Lease {
    context: (Direction, usize),
    open: Arc<Mutex<Vec<(Direction, usize)>>>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.open.lock().retain(|&context| context != self.context);
    }
}

impl Scalable {
    /// The receive contexts are there from the start, to keep what comes before they are opened.
    pub(super) fn new(site: Arc<Site>, common: Arc<Common>, info: &Info) -> Result<Self> {
        let receive_contexts = info.endpoint.rx_ctx_cnt as u32;
        site.hub.manage(|engine| {
            (1..receive_contexts).for_each(|_| engine.add_receive_context(common.station(&site, info)))
        })?;
        Ok(Self { site, common, receive_contexts, open: Arc::default() })
    }
}

// SAFETY: it takes no buffer.
unsafe impl provider::Endpoint for Scalable {
    fn address(&self) -> Result<Address> {
        self.site.address()
    }

    fn rename(&self, address: &Address) -> Result<()> {
        self.site.rename(address)
    }

    fn enable(&self, bindings: &Bindings) -> Result<()> {
        let table = table_of(bindings)?.ok_or(ErrorKind::NoAddressVector)?;
        self.site.prepare()?;
        self.site.hub.manage(|engine| engine.bind_table(table))??;
        self.site.enable()
    }

    fn option(&self, option: EndpointOption) -> Result<Option<usize>> {
        let read = || self.site.hub.manage(|engine| engine.min_multi_receive(StationId::HOME, None));
        (option == EndpointOption::MIN_MULTI_RECV).then(read).transpose()
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<bool> {
        let stations = (0..self.receive_contexts).map(StationId).filter(|_| option == EndpointOption::MIN_MULTI_RECV);
        self.site
            .hub
            .manage(|engine| stations.map(|station| engine.min_multi_receive(station, Some(value))).count() > 0)
    }

    fn open_context(&self, direction: Direction, index: usize, info: &Info) -> Result<Box<dyn provider::Endpoint>> {
        let (context, mut open) = ((direction, index), self.open.lock());
        if open.contains(&context) {
            return Err(Fault::value(ErrorKind::Busy, "index", index, "names a context that is open").into());
        }
        let station = match direction {
            Direction::Receive => StationId(index as u32),
            Direction::Transmit => {
                self.site.hub.manage(|engine| engine.add_station(self.common.station(&self.site, info)))?
            }
        };
        open.push(context);
        let lease = Lease { context, open: self.open.clone() };
        Ok(Box::new(Endpoint::new(self.site.clone(), station, self.common.clone(), Some(lease))))
    }

    unsafe fn send(&self, _message: &Message<'_>) -> Result<()> {
        Err(provider::lacks("sends on a scalable endpoint"))
    }

    unsafe fn receive(&self, _receive: &Receive<'_>) -> Result<()> {
        Err(provider::lacks("receives on a scalable endpoint"))
    }

    fn cancel(&self, _context: Context) -> Result<()> {
        Ok(())
    }
}
