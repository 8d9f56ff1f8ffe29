//! The endpoint that the application holds: it ties an engine to its queues, and unties it.

use std::sync::{Arc, Weak};

use fabric_core::provider::{self, Bindings, QueueBinding};
use fabric_core::sync::Deadline;
use fabric_core::{
    Address, Atomic, Context, EndpointOption, ErrorKind, Fault, Info, Message, Progress, Receive, Result, Rma,
};
use parking_lot::Mutex;

use super::address_vector::AddressVector;
use super::counter::Counter;
use super::domain::{Roster, ours};
use super::hub::{Hub, Source};
use super::queue::Queue;
use super::region::{RegionSource, RegionTable};
use crate::protocol::{Engine, Reports};
use crate::{Alarm, LINGER, Network, Transport, attendant};

pub(super) struct Endpoint<T: Transport> {
    hub: Arc<Hub<T>>,
    address: Address,
    roster: Arc<Roster>,
    attached: Mutex<Attached>,
    /// A forked child has the endpoint's memory, but its connections are the parent's.
    process: u32,
}

#[derive(Default)]
struct Attached {
    queues: Vec<Arc<Queue>>,
    counters: Vec<Arc<Counter>>,
}

impl<T: Transport> Endpoint<T> {
    pub(super) fn open(
        network: &impl Network<Transport = T>,
        info: &Info,
        regions: &Arc<RegionTable>,
        roster: &Arc<Roster>,
    ) -> Result<Self> {
        let alarm = Alarm::default();
        let transport = network.open(info, alarm.sibling())?;
        let address = transport.address();
        let hub = Arc::new_cyclic(|hub: &Weak<Hub<T>>| {
            alarm.assign(hub.clone());
            let engine = Engine::new(transport, info, RegionSource { table: regions.clone(), user: hub.clone() });
            let automatic = (info.domain.data_progress == Progress::AUTO).then_some(alarm);
            Hub::new(engine, automatic, info.fabric.prov_name.clone().unwrap_or_default())
        });
        attendant::drain_at_exit(Arc::<Hub<T>>::downgrade(&hub));
        Ok(Self { hub, address, roster: roster.clone(), attached: Mutex::default(), process: std::process::id() })
    }

    fn attach(&self, bindings: &Bindings, attached: &mut Attached) -> Result<()> {
        let source: Arc<dyn Source> = self.hub.clone();
        let vector = bindings.address_vector.clone().ok_or(ErrorKind::NoAddressVector)?;
        let table = ours::<AddressVector>(vector)?.table.clone();
        let mut lane_of = |binding: &Option<QueueBinding>| -> Result<Option<u8>> {
            let Some(binding) = binding else { return Ok(None) };
            let queue = ours::<Queue>(binding.queue.clone())?;
            let lane = attached.queues.iter().position(|known| Arc::ptr_eq(known, &queue)).unwrap_or_else(|| {
                attached.queues.push(queue);
                attached.queues.len() - 1
            });
            Ok(Some(lane as u8))
        };
        let (outbound, inbound) = (lane_of(&bindings.transmit)?, lane_of(&bindings.receive)?);
        let counters = bindings.counters.iter().map(|(counter, flags)| Ok((ours::<Counter>(counter.clone())?, *flags)));
        let counters: Vec<_> = counters.collect::<Result<_>>()?;
        attached.counters = counters.iter().map(|(counter, _)| counter.clone()).collect();
        self.hub.visit(|inside| inside.engine.bind(table, Reports::new(outbound, inbound, counters)));

        attached.queues.iter().zip(0..).try_for_each(|(queue, lane)| queue.attach(&source, lane))?;
        attached.counters.iter().try_for_each(|counter| counter.attach(&source))?;
        self.roster.add_endpoint(&source)?;
        if !self.hub.enable() {
            let fault = Fault::value(
                ErrorKind::NoSpace,
                "data_progress",
                Progress::AUTO,
                "needs a thread and a timer, and the system has none left",
            );
            return Err(fault.accepted(Progress::MANUAL).into());
        }
        Ok(())
    }

    fn detach(&self, attached: &mut Attached) {
        let source: Arc<dyn Source> = self.hub.clone();
        self.roster.remove_endpoint(&source);
        attached.queues.drain(..).for_each(|queue| queue.detach(&source));
        attached.counters.drain(..).for_each(|counter| counter.detach(&source));
    }
}

impl<T: Transport> Drop for Endpoint<T> {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            // Saying goodbye would end the parent's connections.
            return std::mem::forget(self.hub.clone());
        }
        self.detach(&mut self.attached.lock());
        self.hub.close(Deadline::after(Some(LINGER)));
    }
}

// SAFETY: the engine keeps to the contract, and the drop closes it whoever else holds the hub.
unsafe impl<T: Transport> provider::Endpoint for Endpoint<T> {
    fn address(&self) -> Result<Address> {
        Ok(self.address.clone())
    }

    fn enable(&self, bindings: &Bindings) -> Result<()> {
        let mut attached = self.attached.lock();
        self.hub.visit(|inside| inside.engine.transport().enable()).transpose()?;
        self.attach(bindings, &mut attached).inspect_err(|_| self.detach(&mut attached))
    }

    fn option(&self, option: EndpointOption) -> Result<Option<usize>> {
        Ok(match option {
            EndpointOption::MIN_MULTI_RECV => self.hub.visit(|inside| *inside.engine.min_multi_receive()),
            _ => None,
        })
    }

    fn set_option(&self, option: EndpointOption, value: usize) -> Result<bool> {
        Ok(option == EndpointOption::MIN_MULTI_RECV
            && self.hub.visit(|inside| *inside.engine.min_multi_receive() = value).is_some())
    }

    unsafe fn send(&self, message: &Message<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe {
            let done = self.hub.shortcut(
                #[inline(always)]
                |engine| engine.send_brief(message),
            );
            if done { Ok(()) } else { self.hub.call(|engine| engine.send(message)) }
        }
    }

    unsafe fn receive(&self, receive: &Receive<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe {
            let done = self.hub.shortcut(
                #[inline(always)]
                |engine| engine.receive_plainly(receive),
            );
            if done { Ok(()) } else { self.hub.call(|engine| engine.receive(receive)) }
        }
    }

    unsafe fn read(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: as for a send.
        self.hub.call(|engine| unsafe { engine.read(rma) })
    }

    unsafe fn write(&self, rma: &Rma<'_>) -> Result<()> {
        // SAFETY: as for a send.
        self.hub.call(|engine| unsafe { engine.write(rma) })
    }

    unsafe fn atomic(&self, atomic: &Atomic<'_>) -> Result<()> {
        // SAFETY: as for a send.
        self.hub.call(|engine| unsafe { engine.atomic(atomic) })
    }

    fn cancel(&self, context: Context) -> Result<()> {
        self.hub.call(|engine| {
            engine.cancel(context);
            Ok(())
        })
    }
}
