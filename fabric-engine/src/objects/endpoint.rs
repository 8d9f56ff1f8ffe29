//! The endpoint or context that the application holds: it ties a context to its queues, and unties it.

mod seat;
mod service;
mod transfers;

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use fabric_core::provider::{self, Bindings, QueueBinding, Service, Trigger};
use fabric_core::sync::rank::{self, Mutex};

use fabric_core::{
    Addr, Address, Atomic, Context, EndpointOption, ErrorKind, Fault, Info, InjectShape, Message, OpFlags, Receive,
    Result, Rma, Transfer, suspension,
};

use self::seat::Seat;
use self::transfers::Access;
use super::address_vector::AddressVector;
use super::counter::Counter;
use super::domain::{Common, ours};
use super::local_endpoint::LocalEndpoint;
use super::queue::Queue;
use super::scalable::Lease;
use super::shared::{SharedContext, Sharing};
use super::triggers::{Action, Kept, Launcher, Pending};
use super::worker::Worker;
use crate::address_table::AddressTable;
use crate::host;
use crate::offer::CONNECTION_DATA_LEN;
use crate::protocol::{COURTESY, ContextId, Reports, Tally};

pub(super) struct Endpoint {
    /// Where a connected endpoint has gone when it was enabled, and where any was opened.
    moved: OnceLock<Seat>,
    opened: Seat,
    /// It is the home context, and so never moves.
    is_home: bool,
    /// What a connected endpoint that may move was opened with.
    movable: Option<Box<Info>>,
    common: Arc<Common>,
    attached: Mutex<rank::Attached, Attached>,
    /// The source address of a client that shares its local endpoint with other clients.
    name: Mutex<rank::Name, Option<Address>>,
    /// The application has chosen a client's port.
    is_pinned: AtomicBool,
    lease: Option<Lease>,
}

#[derive(Default)]
struct Attached {
    queues: Vec<Arc<Queue>>,
    counters: Vec<Arc<Counter>>,
    sharing: Option<(Arc<Sharing>, usize)>,
    is_on_roster: bool,
    has_chosen_worker: bool,
    /// The counters of its deferred work. Closing one locks the worker, so the engine must not be the last to have it.
    tallied: Vec<Arc<Counter>>,
}

pub(super) fn table_of(bindings: &Bindings) -> Result<Option<Arc<AddressTable>>> {
    bindings.address_vector.clone().map(|vector| Ok(ours::<AddressVector>(vector)?.table.clone())).transpose()
}

impl Endpoint {
    pub(super) fn new(local: Arc<LocalEndpoint>, ctx: ContextId, common: Arc<Common>, lease: Option<Lease>) -> Self {
        Self {
            moved: OnceLock::new(),
            opened: Seat::new(local, ctx),
            is_home: ctx == ContextId::HOME,
            movable: None,
            common,
            attached: Mutex::default(),
            name: Mutex::default(),
            is_pinned: false.into(),
            lease,
        }
    }

    pub(super) fn named(self, name: Address) -> Self {
        *self.name.lock() = Some(name);
        self
    }

    pub(super) fn pin(&self, source: Option<&Address>) {
        self.is_pinned.store(source.and_then(Address::as_socket).is_some_and(|it| it.port() != 0), Relaxed);
    }

    fn attach(&self, bindings: &Bindings, attached: &mut Attached) -> Result<()> {
        let (source, table): (Arc<Worker>, _) = (self.worker().clone(), table_of(bindings)?);
        let mut open_buffer = |binding: &Option<QueueBinding>| -> Result<_> {
            let Some(binding) = binding else { return Ok(None) };
            let queue = ours::<Queue>(binding.queue.clone())?;
            let cq_buffer = queue.attach(&source)?;
            attached.queues.push(queue);
            Ok(Some(cq_buffer))
        };
        let (outbound, inbound) = (open_buffer(&bindings.transmit)?, open_buffer(&bindings.receive)?);
        let mut counters = Vec::new();
        for (counter, flags) in &bindings.counters {
            let counter = ours::<Counter>(counter.clone())?;
            counter.attach(&source)?;
            attached.counters.push(counter.clone());
            counters.push((counter as _, *flags));
        }
        if !attached.is_on_roster {
            self.common.roster.add_worker(&source)?;
            attached.is_on_roster = true;
        }
        let mut membership = None;
        if let Some(context) = &bindings.shared_receive {
            let context: &SharedContext =
                (context.object() as &dyn Any).downcast_ref().ok_or(ErrorKind::WrongDomain)?;
            let reports_all = bindings.receive.as_ref().is_some_and(|queue| !queue.selective);
            let number = match attached.sharing {
                Some((_, number)) => number,
                None => {
                    self.worker().manage(|engine| engine.check_no_receives(self.ctx()))??;
                    context.0.join((&source, self.ctx()), table.clone())?
                }
            };
            (attached.sharing, membership) =
                (Some((context.0.clone(), number)), Some(context.0.membership(number, reports_all)));
        }
        self.worker().manage(|engine| {
            // A connected endpoint has no use for a table, and those that share its worker may have another.
            table.filter(|_| !engine.is_for_connections()).map_or(Ok(()), |table| engine.bind_table(table))?;
            engine.bind(self.ctx(), Reports::new(outbound, inbound, counters), bindings.events.clone());
            // A new counter would not see what peers do through them.
            engine.revoke_mappings(None);
            engine.join_pool(self.ctx(), membership);
            Ok::<_, fabric_core::Error>(())
        })??;
        self.lease.as_ref().map_or_else(|| self.seat().local.enable(), |lease| lease.enable(bindings))
    }

    fn detach(&self, attached: &mut Attached) {
        let source: Arc<Worker> = self.worker().clone();
        if let Some((sharing, number)) = attached.sharing.take() {
            sharing.leave(number);
        }
        self.worker().manage(|engine| engine.bind(self.ctx(), Reports::default(), None)).ok();
        if std::mem::take(&mut attached.is_on_roster) {
            self.common.roster.remove_worker(&source);
        }
        attached.queues.drain(..).for_each(|queue| queue.detach(&source));
        attached.counters.drain(..).for_each(|counter| counter.detach(&source));
    }

    /// Takes back the transfers that wait for a counter and are `unwanted`.
    fn withdraw(&self, mut unwanted: impl FnMut(&Pending, &Kept) -> bool) -> Vec<Pending> {
        let launcher = Launcher(self.worker().clone(), self.ctx());
        let mut is_unwanted =
            |pending: &Pending| pending.transfer_of(&launcher).is_some_and(|kept| unwanted(pending, kept));
        self.common.roster.triggering().iter().flat_map(|triggers| triggers.withdraw(&mut is_unwanted)).collect()
    }

    /// Ends all that the context has under way, while its local endpoint goes on.
    fn wind_down(&self) -> Result<()> {
        let deadline = host::now() + COURTESY;
        self.worker().manage(|engine| engine.halt(self.ctx()))?;
        while self.worker().manage(|engine| engine.is_busy(self.ctx()))? && host::now() < deadline {
            host::nap(None);
            self.worker().progress();
        }
        self.worker().manage(|engine| engine.cut_off(self.ctx()))
    }

    fn close(&self) -> Result<()> {
        let _admission = suspension::admit_closing();
        let mut attached = self.attached.lock();
        self.withdraw(|_, _| true);
        if attached.has_chosen_worker {
            self.seat().local.leave();
        }
        if attached.sharing.is_some() {
            self.worker().manage(|engine| engine.leave_pool(self.ctx()))?;
            // The receives that it has taken are not its own, and must go back with a report.
            self.wind_down()?;
        }
        self.detach(&mut attached);
        let name = self.name.lock().take();
        if self.seat().local.is_alone() && name.is_none() {
            self.worker().manage(|engine| engine.hang_up(self.ctx()))?;
            // Not left to `LocalEndpoint::drop`, which a request that is being answered may delay.
            self.worker().close();
            return Ok(());
        }
        self.worker().manage(|engine| engine.orphan(self.ctx()))?;
        self.wind_down()?;
        if let Some(moved) = self.moved.get() {
            moved.vacate()?;
            self.opened.worker.manage(|engine| engine.halt(self.opened.ctx))?;
        }
        self.opened.vacate()?;
        name.map_or(Ok(()), |name| self.opened.worker.manage(|engine| engine.unreserve(&name)))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if self.seat().local.is_inherited() {
            self.worker().forfeit();
        } else if self.close().is_err() {
            // The process is exiting, and the engine has gone already.
            self.detach(&mut self.attached.lock());
        }
    }
}

// SAFETY: the engine keeps to the contract, and the drop ends the context's operations or the engine.
unsafe impl provider::Endpoint for Endpoint {
    fn address(&self) -> Result<Address> {
        self.name.lock().clone().map_or_else(|| self.seat().local.address(), Ok)
    }

    fn rename(&self, address: &Address) -> Result<()> {
        let (_admission, mut name) = (suspension::admit()?, self.name.lock());
        self.pin(Some(address));
        let Some(name) = name.as_mut() else { return self.seat().local.rename(address) };
        if name != address {
            let reserved = if self.peer().is_ok() {
                None
            } else {
                self.worker().manage(|engine| engine.reserve(Some(address)))??
            };
            let fault = || Fault::value(ErrorKind::BadState, "addr", address, "cannot replace the endpoint's address");
            let former = std::mem::replace(
                name,
                reserved.ok_or_else(|| fault().remedy("give it as src_addr when the endpoint is opened"))?,
            );
            self.worker().manage(|engine| engine.unreserve(&former))?;
        }
        Ok(())
    }

    fn enable(&self, bindings: &Bindings) -> Result<()> {
        let _admission = suspension::admit()?;
        let mut attached = self.attached.lock();
        self.choose_worker(bindings, &mut attached)?;
        self.seat().local.prepare()?;
        self.attach(bindings, &mut attached).inspect_err(|_| self.detach(&mut attached))
    }

    fn rebind(&self, bindings: &Bindings) -> Result<()> {
        let _admission = suspension::admit()?;
        let mut attached = self.attached.lock();
        let (queues, counters) = (attached.queues.len(), attached.counters.len());
        // Each is attached once more first, so that a queue keeps what it has not read.
        self.attach(bindings, &mut attached)?;
        for queue in attached.queues.drain(..queues) {
            queue.detach(self.worker());
        }
        for counter in attached.counters.drain(..counters) {
            counter.detach(self.worker());
        }
        Ok(())
    }

    fn option(&self, option: EndpointOption) -> Result<Option<usize>> {
        self.worker().manage(|engine| match option {
            EndpointOption::MIN_MULTI_RECV => Some(engine.min_multi_receive(self.ctx(), None)),
            EndpointOption::CM_DATA_SIZE => Some(if engine.is_for_connections() { CONNECTION_DATA_LEN } else { 0 }),
            // A peer that cannot be called is reached by the connection that it makes.
            EndpointOption::FIREWALL_ADDR => Some(1),
            _ => None,
        })
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<bool> {
        let set = || self.worker().manage(|engine| engine.min_multi_receive(self.ctx(), Some(value)));
        Ok(option == EndpointOption::MIN_MULTI_RECV && set().is_ok())
    }

    fn connect(&self, address: &Address, data: &[u8]) -> Result<()> {
        let (address, _admission) = (self.common.peer_address(address)?, suspension::admit()?);
        let own = self.address()?;
        let source = (own.clone(), self.is_pinned.load(Relaxed));
        self.worker().manage(|engine| engine.connect(self.ctx(), source, &address, data))??;
        if self.moved.get().is_some() {
            self.opened.worker.manage(|engine| engine.unreserve(&own))?;
        }
        Ok(())
    }

    fn accept(&self, data: &[u8]) -> Result<()> {
        if self.moved.get().is_some() {
            self.opened.worker.manage(|engine| engine.release(self.opened.ctx))??;
        }
        self.worker().manage(|engine| engine.accept(self.ctx(), data))?
    }

    fn shutdown(&self) -> Result<()> {
        let _admission = suspension::admit()?;
        self.peer()?;
        self.withdraw(|_, _| true).into_iter().for_each(Pending::cancel);
        self.wind_down()?;
        if self.moved.get().is_some() {
            self.opened.worker.manage(|engine| engine.hang_up(self.opened.ctx))?;
        }
        Ok(())
    }

    fn peer(&self) -> Result<Address> {
        self.worker().manage(|engine| engine.peer_of(self.ctx()))?
    }

    fn service(&self) -> Option<&dyn Service> {
        Some(self)
    }

    unsafe fn defer(&self, transfer: &Transfer<'_>, Trigger { counter, threshold, work, .. }: Trigger) -> Result<()> {
        let counter = ours::<Counter>(counter)?;
        let completion = work.as_ref().and_then(|work| work.completion.clone()).map(|counter| ours::<Counter>(counter));
        let completion = completion.transpose()?;
        completion.iter().try_for_each(|counter| self.common.roster.add_counter(counter))?;
        if let Some(counter) = &completion {
            let tallied = &mut self.attached.lock().tallied;
            tallied.retain(|known| Arc::strong_count(known) > 1 && !Arc::ptr_eq(known, counter));
            tallied.push(counter.clone());
        }
        let is_shared = transfer.flags().contains(OpFlags::COMPLETION);
        let tally = work.is_some().then_some(Tally { counter: completion.map(|counter| counter as _), is_shared });
        // SAFETY: the caller's promise is the one that is needed, and closing withdraws the transfer.
        let kept = Box::new(unsafe { Kept::new(transfer) });
        let action = Action::Transfer(Launcher(self.worker().clone(), self.ctx()), kept, tally);
        self.common.roster.add_triggering(&counter);
        counter.enqueue(threshold, Pending { id: work.map(|work| work.id), action })
    }

    unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.transfer(message) }
    }

    unsafe fn inject(&self, base: *mut u8, shape: InjectShape, peer: Addr, tag: u64, data: u64) -> Result<()> {
        // SAFETY: as for a send.
        unsafe { self.inject_at(base, shape, peer, tag, data) }
    }

    unsafe fn receive(&self, receive: &Receive<'_>) -> Result<()> {
        // SAFETY: as for a send.
        unsafe { self.transfer(receive) }
    }

    unsafe fn read(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: as for a send.
        unsafe { self.transfer(Access::<true>(rma)) }
    }

    unsafe fn write(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: as for a send.
        unsafe { self.transfer(Access::<false>(rma)) }
    }

    unsafe fn atomic(&self, atomic: &Atomic<'_>) -> Result<()> {
        let &Seat { ref worker, ctx, .. } = self.seat();
        // SAFETY: as for a send.
        worker.call(|engine| unsafe { engine.atomic(ctx.into(), atomic) })
    }

    fn cancel(&self, context: Context) -> Result<()> {
        let mut found = false;
        self.worker().call(|engine| {
            found = engine.cancel(self.ctx(), context);
            Ok(())
        })?;
        let is_first = |pending: &Pending, kept: &Kept| {
            pending.id.is_none() && kept.context() == context && !std::mem::replace(&mut found, true)
        };
        self.withdraw(is_first).into_iter().for_each(Pending::cancel);
        Ok(())
    }
}
