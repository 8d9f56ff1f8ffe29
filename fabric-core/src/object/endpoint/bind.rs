//! Binding an endpoint to its address vector, queues and counters.

use super::{Endpoint, Role};
use crate::lifecycle::{Hold, Node, Object};
use crate::object::event_queue::Subscription;
use crate::provider::{Bindings, QueueBinding, SharedContext};
use crate::{
    AddressVector, BindFlags, Caps, CompletionQueue, Context, Counter, EndpointType, ErrorKind, EventQueue, Fault,
    Faults, Result,
};

const DIRECTIONS: BindFlags = BindFlags::TRANSMIT.union(BindFlags::RECV);

/// What an endpoint holds.
#[derive(Default)]
pub(super) struct Bound {
    address_vector: Option<Hold<AddressVector>>,
    queues: Vec<(Hold<CompletionQueue>, BindFlags)>,
    counters: Vec<(Hold<Counter>, BindFlags)>,
    events: Option<Subscription>,
    shared_transmit: Option<Hold<Endpoint>>,
    shared_receive: Option<Hold<Endpoint>>,
}

impl Endpoint {
    /// The bindings for the provider, or everything that is missing from them.
    pub(super) fn bindings(&self, bound: &Bound) -> Result<Bindings> {
        let queue = |direction| {
            let (queue, flags) = bound.queues.iter().find(|(_, flags)| flags.contains(direction))?;
            Some(QueueBinding {
                queue: queue.inner().clone(),
                selective: flags.contains(BindFlags::SELECTIVE_COMPLETION),
            })
        };
        let vector_of = |bound: &Bound| bound.address_vector.as_ref().map(|vector| vector.inner().clone());
        let shared = |context: &Option<Hold<Self>>| context.as_deref().cloned().map(SharedContext);
        let inherited = self.0.parent.as_ref().and_then(|parent| vector_of(&parent.0.setup.lock().bound));
        let bindings = Bindings {
            address_vector: inherited.or_else(|| vector_of(bound)),
            transmit: queue(BindFlags::TRANSMIT),
            receive: queue(BindFlags::RECV),
            counters: bound.counters.iter().map(|(counter, flags)| (counter.inner().clone(), *flags)).collect(),
            events: bound.events.as_ref().map(|events| events.reporter.clone()),
            shared_transmit: shared(&bound.shared_transmit),
            shared_receive: shared(&bound.shared_receive),
        };
        let info = &self.0.info;
        let caps = info.caps.with_implied_directions() - self.0.role.excludes().0;
        let mut faults = Faults::new();
        for (direction, queue, needed_by) in [
            (BindFlags::TRANSMIT, &bindings.transmit, caps & (Caps::SEND | Caps::READ | Caps::WRITE)),
            (BindFlags::RECV, &bindings.receive, caps & Caps::RECV),
        ] {
            if queue.is_none() && !needed_by.is_empty() {
                let fault =
                    Fault::new(ErrorKind::NoCompletionQueue, format!("no completion queue is bound for {direction}"));
                faults
                    .add(fault.remedy(format!("bind one with {direction}, or open the endpoint without {needed_by}")));
            }
        }
        if bindings.address_vector.is_none() && info.endpoint.kind != EndpointType::MSG {
            faults.add(
                Fault::new(ErrorKind::NoAddressVector, "no address vector is bound").remedy("bind one with fi_ep_bind"),
            );
        }
        if bindings.events.is_none() && info.endpoint.kind == EndpointType::MSG {
            faults
                .add(Fault::new(ErrorKind::NoEventQueue, "no event queue is bound").remedy("bind one with fi_ep_bind"));
        }
        faults.into_result().map(|()| bindings)
    }

    /// Binds the table of its peers.
    pub fn bind_address_vector(&self, vector: &AddressVector, flags: BindFlags) -> Result<()> {
        let check = |bound: &Bound, faults: &mut Faults| {
            // The flags mean nothing here, and programs pass the directions all the same.
            faults.add(Fault::stray_flags("flag", flags, DIRECTIONS));
            faults.add(self.domain().foreign(vector.node(), vector.domain()));
            faults.add(bound.address_vector.as_ref().map(|held| already_bound(held.node())));
        };
        self.bind("address vector", check, |bound| bound.address_vector = Some(Hold::new(vector, self.node())))
    }

    /// Binds the queue for one direction or both.
    pub fn bind_completion_queue(&self, queue: &CompletionQueue, flags: BindFlags) -> Result<()> {
        let check = |bound: &Bound, faults: &mut Faults| {
            let stray = Fault::stray_flags("flag", flags, DIRECTIONS | BindFlags::SELECTIVE_COMPLETION);
            faults.add(stray.or_else(|| names_nothing(flags, DIRECTIONS)));
            faults.add(self.domain().foreign(queue.node(), queue.domain()));
            faults.add(self.reports_nothing());
            overlaps(&bound.queues, flags & DIRECTIONS, faults);
        };
        self.bind("completion queue", check, |bound| bound.queues.push((Hold::new(queue, self.node()), flags)))
    }

    /// Binds the counter for some kinds of operation.
    pub fn bind_counter(&self, counter: &Counter, flags: BindFlags) -> Result<()> {
        let check = |bound: &Bound, faults: &mut Faults| {
            faults.add(Fault::stray_flags("flag", flags, BindFlags::all() - BindFlags::SELECTIVE_COMPLETION));
            faults.add(self.domain().foreign(counter.node(), counter.domain()));
            faults.add(self.reports_nothing());
            overlaps(&bound.counters, flags, faults);
        };
        self.bind("counter", check, |bound| bound.counters.push((Hold::new(counter, self.node()), flags)))
    }

    /// Binds the queue for its events, which will name it by `subject`. Those that are unread when it
    /// closes are withdrawn.
    pub fn bind_event_queue(&self, queue: &EventQueue, flags: BindFlags, subject: Context) -> Result<()> {
        let check = |bound: &Bound, faults: &mut Faults| {
            faults.add(Fault::stray_flags("flag", flags, DIRECTIONS));
            faults.add(bound.events.as_ref().map(|events| already_bound(events.queue.node())));
        };
        self.bind("event queue", check, |bound| bound.events = Some(Subscription::new(queue, self.node(), subject)))
    }

    /// Binds a shared transmit or receive context.
    pub fn bind_shared_context(&self, context: &Self, flags: BindFlags) -> Result<()> {
        let receives = context.0.role == Role::SharedReceive;
        let check = |bound: &Bound, faults: &mut Faults| {
            faults.add(Fault::stray_flags("flag", flags, DIRECTIONS));
            faults.absorb(self.check_role("cannot share a context", &[Role::Plain]));
            faults.absorb(context.check_role("cannot be shared", &[Role::SharedTransmit, Role::SharedReceive]));
            faults.add(self.domain().foreign(context.node(), context.domain()));
            let held = if receives { &bound.shared_receive } else { &bound.shared_transmit };
            faults.add(held.as_ref().map(|held| already_bound(held.node())));
        };
        self.bind(context.0.role.name(), check, |bound| {
            let place = if receives { &mut bound.shared_receive } else { &mut bound.shared_transmit };
            *place = Some(Hold::new(context, self.node()));
        })
    }

    /// The fault of giving a queue or a counter to a scalable endpoint.
    fn reports_nothing(&self) -> Option<Fault> {
        let fault = || Fault::new(ErrorKind::Invalid, "a scalable endpoint has no completions of its own");
        (self.0.role == Role::Scalable).then(|| fault().remedy("bind it to a transmit or receive context"))
    }

    fn bind(&self, what: &str, check: impl FnOnce(&Bound, &mut Faults), keep: impl FnOnce(&mut Bound)) -> Result<()> {
        let mut setup = self.0.setup.lock();
        let mut faults = Faults::new();
        // Programs for upstream's tcp bind queues to a shared context too. Its endpoints' are used.
        faults.add(self.too_late("bind").filter(|_| self.0.role != Role::SharedReceive));
        check(&setup.bound, &mut faults);
        faults.into_result().map_err(|error| error.during("fi_ep_bind", format_args!("{self}, {what}")))?;
        keep(&mut setup.bound);
        Ok(())
    }
}

pub(in crate::object) fn already_bound(holder: &Node) -> Fault {
    Fault::new(ErrorKind::Invalid, format!("{} is already bound", holder.label())).accepted("one for each endpoint")
}

fn names_nothing(flags: BindFlags, needed: BindFlags) -> Option<Fault> {
    let fault = || Fault::flags(ErrorKind::BadFlags, "flags", flags, "names no direction");
    (!flags.intersects(needed)).then(|| fault().accepted(format!("at least one of {needed}")))
}

fn overlaps<T: Object>(bound: &[(Hold<T>, BindFlags)], wanted: BindFlags, faults: &mut Faults) {
    for (held, flags) in bound.iter().filter(|(_, flags)| flags.intersects(wanted)) {
        let reason = format!("is already bound to {}", held.node().label());
        faults.add(
            Fault::flags(ErrorKind::Invalid, "flag", *flags & wanted, reason).accepted("one binding for each flag"),
        );
    }
}
