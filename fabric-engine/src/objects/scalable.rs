//! The scalable endpoint: transmit and receive contexts that share one local endpoint.

use std::sync::Arc;

use fabric_core::provider::{self, Bindings};
use fabric_core::sync::rank::{self, Mutex};
use fabric_core::{Address, Context, Direction, EndpointOption, ErrorKind, Fault, Info, Message, Receive, Result};

use super::domain::Common;
use super::endpoint::{Endpoint, table_of};
use super::local_endpoint::LocalEndpoint;
use crate::protocol::ContextId;

type OpenContexts = Arc<Mutex<rank::OpenContexts, Vec<(Direction, usize)>>>;

pub(super) struct Scalable {
    local: Arc<LocalEndpoint>,
    common: Arc<Common>,
    receive_contexts: u32,
    open: OpenContexts,
}

/// Marks a context as open, for as long as it lasts.
pub(super) struct Lease {
    context: (Direction, usize),
    open: OpenContexts,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.open.lock().retain(|&context| context != self.context);
    }
}

impl Scalable {
    /// The receive contexts are there from the start, to keep what comes before they are opened.
    pub(super) fn new(local: Arc<LocalEndpoint>, common: Arc<Common>, info: &Info) -> Result<Self> {
        let receive_contexts = info.endpoint.rx_ctx_cnt as u32;
        local.worker.manage(|engine| {
            (1..receive_contexts).for_each(|_| engine.add_receive_context(common.ctx(&local, info)))
        })?;
        Ok(Self { local, common, receive_contexts, open: Arc::default() })
    }
}

// SAFETY: it takes no buffer.
unsafe impl provider::Endpoint for Scalable {
    fn address(&self) -> Result<Address> {
        self.local.address()
    }

    fn rename(&self, address: &Address) -> Result<()> {
        self.local.rename(address)
    }

    fn enable(&self, bindings: &Bindings) -> Result<()> {
        self.local.prepare()?;
        self.rebind(bindings)?;
        self.local.enable()
    }

    fn rebind(&self, bindings: &Bindings) -> Result<()> {
        table_of(bindings)?.map_or(Ok(()), |table| self.local.worker.manage(|engine| engine.bind_table(table))?)
    }

    fn option(&self, option: EndpointOption) -> Result<Option<usize>> {
        let read = || self.local.worker.manage(|engine| engine.min_multi_receive(ContextId::HOME, None));
        (option == EndpointOption::MIN_MULTI_RECV).then(read).transpose()
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<bool> {
        let contexts = (0..self.receive_contexts).map(ContextId).filter(|_| option == EndpointOption::MIN_MULTI_RECV);
        self.local.worker.manage(|engine| contexts.map(|ctx| engine.min_multi_receive(ctx, Some(value))).count() > 0)
    }

    fn open_context(&self, direction: Direction, index: usize, info: &Info) -> Result<Box<dyn provider::Endpoint>> {
        let (context, mut open) = ((direction, index), self.open.lock());
        if open.contains(&context) {
            return Err(Fault::value(ErrorKind::Busy, "index", index, "names a context that is open").into());
        }
        let ctx = match direction {
            Direction::Receive => ContextId(index as u32),
            Direction::Transmit => {
                self.local.worker.manage(|engine| engine.add_context(self.common.ctx(&self.local, info)))?
            }
        };
        open.push(context);
        let lease = Lease { context, open: self.open.clone() };
        Ok(Box::new(Endpoint::new(self.local.clone(), ctx, self.common.clone(), Some(lease))))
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
