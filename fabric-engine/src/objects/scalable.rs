//! The scalable endpoint: transmit and receive contexts that share an address.
//!
//! The two contexts of one index share a worker, and have that to themselves as far as there are workers.

use std::sync::Arc;

use fabric_core::provider::{self, Bindings};
use fabric_core::sync::rank::{self, Mutex};
use fabric_core::{
    Address, Context, Direction, EndpointOption, ErrorKind, Fault, Info, Message, Receive, Result, settings, suspension,
};

use super::domain::Common;
use super::endpoint::{Endpoint, table_of};
use super::local_endpoint::LocalEndpoint;
use crate::carrier::MAX_WORKERS;
use crate::host;
use crate::protocol::{ContextId, Engine};

pub(super) struct Scalable {
    /// These come first, so that they close while the first worker still takes calls for them.
    contexts: Arc<Mutex<rank::OpenContexts, Contexts>>,
    local: Arc<LocalEndpoint>,
    common: Arc<Common>,
    info: Info,
    most_workers: u8,
}

#[derive(Default)]
struct Contexts {
    /// Empty until a context needs one, so that the endpoint can still be renamed.
    workers: Arc<Workers>,
    open: Vec<(Direction, usize)>,
}

/// The workers close together, once the endpoint and all its contexts have.
#[derive(Default)]
struct Workers(Vec<Arc<LocalEndpoint>>);

impl Drop for Workers {
    fn drop(&mut self) {
        if self.0.len() > 1 && !self.0.iter().any(|local| local.is_inherited()) {
            let _admission = suspension::admit_closing();
            while self.0.iter().filter(|local| local.worker.linger()).count() > 0 {
                host::nap(None);
            }
            self.0.iter().rev().for_each(|local| local.worker.close());
        }
    }
}

/// Marks a context as open, for as long as it lasts.
pub(super) struct Lease {
    context: (Direction, usize),
    contexts: Arc<Mutex<rank::OpenContexts, Contexts>>,
    workers: Arc<Workers>,
}

impl Lease {
    /// Whatever enables a context, or gives it an address vector, does so for the whole endpoint.
    pub(super) fn enable(&self, bindings: &Bindings) -> Result<()> {
        self.workers.enable(bindings)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.contexts.lock().open.retain(|&context| context != self.context);
    }
}

/// Which of so many workers has the contexts of this index. A caller names that of [`MAX_WORKERS`].
fn worker_of(index: usize, workers: usize) -> usize {
    index % usize::from(MAX_WORKERS) % workers
}

impl Workers {
    /// The first comes last, since it passes callers to the others.
    fn enable(&self, bindings: &Bindings) -> Result<()> {
        let table = table_of(bindings)?;
        for local in self.0.iter().rev() {
            local.prepare()?;
            if let Some(table) = &table {
                local.worker.manage(|engine| engine.bind_table(table.clone()))??;
            }
            local.enable()?;
        }
        Ok(())
    }
}

impl Scalable {
    pub(super) fn new(local: Arc<LocalEndpoint>, common: Arc<Common>, info: &Info) -> Result<Self> {
        let most_workers =
            usize::from(settings::workers()?).min(info.endpoint.tx_ctx_cnt.max(info.endpoint.rx_ctx_cnt));
        Ok(Self { contexts: Arc::default(), local, common, info: info.clone(), most_workers: most_workers as u8 })
    }

    /// The receive contexts are there from the start, to keep what comes before they are opened.
    fn workers(&self, contexts: &mut Contexts) -> Result<Arc<Workers>> {
        if !contexts.workers.0.is_empty() {
            return Ok(contexts.workers.clone());
        }
        let (first, mut workers) = (&self.local.worker, vec![self.local.clone()]);
        if first.manage(|engine| engine.expect_siblings(self.most_workers))? {
            first.make_automatic();
            for _ in 1..self.most_workers {
                workers.push(self.local.open_sibling(self.common.regions.clone())?.ok_or(ErrorKind::NoSpace)?);
            }
        }
        let least = first.manage(|engine| engine.min_multi_receive(ContextId::HOME, None))?;
        for (number, local) in workers.iter().enumerate() {
            let own = (0..self.info.endpoint.rx_ctx_cnt.max(1)).filter(|&it| worker_of(it, workers.len()) == number);
            local.worker.manage(|engine| {
                engine.set_receive_contexts(own, || self.common.ctx(local, &self.info));
                self.set_min_multi_receive(engine, least);
            })?;
        }
        contexts.workers = Arc::new(Workers(workers));
        Ok(contexts.workers.clone())
    }

    fn set_min_multi_receive(&self, engine: &mut Engine, least: usize) {
        for number in 0..self.info.endpoint.rx_ctx_cnt.max(1) {
            if let Some(ctx) = engine.receive_context(number) {
                engine.min_multi_receive(ctx, Some(least));
            }
        }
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
        self.workers(&mut self.contexts.lock())?.enable(bindings)
    }

    fn rebind(&self, bindings: &Bindings) -> Result<()> {
        self.enable(bindings)
    }

    fn option(&self, option: EndpointOption) -> Result<Option<usize>> {
        let read = || self.local.worker.manage(|engine| engine.min_multi_receive(ContextId::HOME, None));
        (option == EndpointOption::MIN_MULTI_RECV).then(read).transpose()
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<bool> {
        if option != EndpointOption::MIN_MULTI_RECV {
            return Ok(false);
        }
        for local in [&self.local].into_iter().chain(self.contexts.lock().workers.0.iter().skip(1)) {
            local.worker.manage(|engine| self.set_min_multi_receive(engine, value))?;
        }
        Ok(true)
    }

    fn open_context(&self, direction: Direction, index: usize, info: &Info) -> Result<Box<dyn provider::Endpoint>> {
        let (context, mut contexts) = ((direction, index), self.contexts.lock());
        if contexts.open.contains(&context) {
            return Err(Fault::value(ErrorKind::Busy, "index", index, "names a context that is open").into());
        }
        let workers = self.workers(&mut contexts)?;
        let local = workers.0[worker_of(index, workers.0.len())].clone();
        let ctx = local.worker.manage(|engine| match direction {
            Direction::Receive => engine.receive_context(index),
            Direction::Transmit => Some(engine.add_context(self.common.ctx(&local, info))),
        })?;
        let ctx = ctx.ok_or(ErrorKind::Invalid)?;
        contexts.open.push(context);
        let lease = Lease { context, contexts: self.contexts.clone(), workers };
        Ok(Box::new(Endpoint::new(local, ctx, self.common.clone(), Some(lease))))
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
