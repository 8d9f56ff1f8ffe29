//! Binding an endpoint to its address vector, queues and counters.

use std::sync::Arc;

use super::{Endpoint, Role};
use crate::lifecycle::{Hold, Node, Object};
use crate::object::event_queue::Subscription;
use crate::provider::{Bindings, QueueBinding, SharedContext};
use crate::{
    AddressVector, BindFlags, Caps, CompletionQueue, Context, Counter, EndpointType, ErrorKind, EventQueue, Fault,
    Faults, Result, tolerance,
};

const CALL: &str = "fi_ep_bind";
const REPEATED: &str = "nothing changes";
const DIRECTIONS: BindFlags = BindFlags::TRANSMIT.union(BindFlags::RECV);

/// What an endpoint holds.
#[derive(Clone, Default)]
pub(super) struct Bound {
    address_vector: Option<Hold<AddressVector>>,
    queues: Vec<(Hold<CompletionQueue>, BindFlags)>,
    counters: Vec<(Hold<Counter>, BindFlags)>,
    events: Option<Arc<Subscription>>,
    shared_transmit: Option<Hold<Endpoint>>,
    shared_receive: Option<Hold<Endpoint>>,
}

impl Endpoint {
    /// The bindings for the provider.
    pub(super) fn bindings(&self, bound: &Bound) -> Bindings {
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
        Bindings {
            address_vector: inherited.or_else(|| vector_of(bound)),
            transmit: queue(BindFlags::TRANSMIT),
            receive: queue(BindFlags::RECV),
            counters: bound.counters.iter().map(|(counter, flags)| (counter.inner().clone(), *flags)).collect(),
            events: bound.events.as_ref().map(|events| events.reporter.clone()),
            shared_transmit: shared(&bound.shared_transmit),
            shared_receive: shared(&bound.shared_receive),
        }
    }

    /// Lists everything that is missing from the bindings. One that `connects` now cannot wait for its event queue.
    pub(super) fn check_bound(&self, bindings: &Bindings, connects: bool) -> Result<()> {
        let may_follow = self.domain().fabric().binds_late();
        let unless_it_may_follow =
            |fault| if may_follow { tolerance::excuse("fi_enable", fault, "it may follow") } else { Some(fault) };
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
                let fault =
                    fault.remedy(format!("bind one with {direction}, or open the endpoint without {needed_by}"));
                let counted = BindFlags::from_bits_truncate(needed_by.bits());
                faults.add(match bindings.counters.iter().any(|(_, flags)| flags.intersects(counted)) {
                    true => tolerance::excuse("fi_enable", fault, "only counters tell of such transfers"),
                    false => unless_it_may_follow(fault),
                });
            }
        }
        if bindings.address_vector.is_none() && info.endpoint.kind != EndpointType::MSG {
            let fault = Fault::new(ErrorKind::NoAddressVector, "no address vector is bound");
            faults.add(unless_it_may_follow(fault.remedy("bind one with fi_ep_bind")));
        }
        if bindings.events.is_none() && info.endpoint.kind == EndpointType::MSG {
            let fault =
                Fault::new(ErrorKind::NoEventQueue, "no event queue is bound").remedy("bind one with fi_ep_bind");
            faults.add(if connects { Some(fault) } else { tolerance::excuse("fi_enable", fault, "it may follow") });
        }
        faults.into_result()
    }

    /// Binds the table of its peers.
    pub fn bind_address_vector(&self, vector: &AddressVector, flags: BindFlags) -> Result<()> {
        self.bind("address vector", |bound, faults| {
            faults.add(meaningless(flags));
            faults.add(self.domain().foreign(vector.node(), vector.domain()));
            if is_vacant(bound.address_vector.as_deref(), vector, faults) {
                bound.address_vector = Some(Hold::new(vector, self.node()));
            }
        })
    }

    /// Binds the queue for one direction or both.
    pub fn bind_completion_queue(&self, queue: &CompletionQueue, flags: BindFlags) -> Result<()> {
        self.bind("completion queue", |bound, faults| {
            let stray = Fault::stray_flags("flag", flags, DIRECTIONS | BindFlags::SELECTIVE_COMPLETION);
            faults
                .add(stray.or_else(|| tolerance::excuse(CALL, names_nothing(flags, DIRECTIONS), "it gets no entries")));
            faults.add(self.domain().foreign(queue.node(), queue.domain()));
            faults.add(self.reports_nothing());
            for (held, its_flags, fault) in overlaps(&bound.queues, flags & DIRECTIONS) {
                let is_repeated = held.is(queue) && !(its_flags ^ flags).contains(BindFlags::SELECTIVE_COMPLETION);
                faults.add(if is_repeated { tolerance::excuse(CALL, fault, REPEATED) } else { Some(fault) });
            }
            bound.queues.extend(flags.intersects(DIRECTIONS).then(|| (Hold::new(queue, self.node()), flags)));
        })
    }

    /// Binds the counter for some kinds of operation.
    pub fn bind_counter(&self, counter: &Counter, flags: BindFlags) -> Result<()> {
        self.bind("counter", |bound, faults| {
            faults.add(Fault::stray_flags("flag", flags, BindFlags::all() - BindFlags::SELECTIVE_COMPLETION));
            faults.add(self.domain().foreign(counter.node(), counter.domain()));
            faults.add(self.reports_nothing());
            let mut new = flags;
            for (held, its_flags, fault) in overlaps(&bound.counters, flags) {
                faults.add(tolerance::excuse(CALL, fault, "each counter counts each operation once"));
                new -= if held.is(counter) { its_flags } else { BindFlags::empty() };
            }
            bound.counters.push((Hold::new(counter, self.node()), new));
        })
    }

    /// Binds the queue for its events, which will name it by `subject`. Those that are unread when it
    /// closes are withdrawn.
    pub fn bind_event_queue(&self, queue: &EventQueue, flags: BindFlags, subject: Context) -> Result<()> {
        self.bind("event queue", |bound, faults| {
            faults.add(meaningless(flags));
            if is_vacant(bound.events.as_ref().map(|events| &*events.queue), queue, faults) {
                bound.events = Some(Arc::new(Subscription::new(queue, self.node(), subject)));
            }
        })
    }

    /// Binds a shared transmit or receive context.
    pub fn bind_shared_context(&self, context: &Self, flags: BindFlags) -> Result<()> {
        self.bind(context.0.role.name(), |bound, faults| {
            faults.add(meaningless(flags));
            faults.absorb(self.check_role("cannot share a context", &[Role::Plain]));
            faults.absorb(context.check_role("cannot be shared", &[Role::SharedTransmit, Role::SharedReceive]));
            faults.add(self.domain().foreign(context.node(), context.domain()));
            let receives = context.0.role == Role::SharedReceive;
            let place = if receives { &mut bound.shared_receive } else { &mut bound.shared_transmit };
            if is_vacant(place.as_deref(), context, faults) {
                *place = Some(Hold::new(context, self.node()));
            }
        })
    }

    /// The fault of giving a queue or a counter to a scalable endpoint.
    fn reports_nothing(&self) -> Option<Fault> {
        let fault = || Fault::new(ErrorKind::Invalid, "a scalable endpoint has no completions of its own");
        (self.0.role == Role::Scalable).then(|| fault().remedy("bind it to a transmit or receive context"))
    }

    /// `change` works on a copy, which takes effect only if it finds no fault.
    fn bind(&self, what: &str, change: impl FnOnce(&mut Bound, &mut Faults)) -> Result<()> {
        let mut setup = self.0.setup.lock();
        let (mut bound, mut faults) = (setup.bound.clone(), Faults::new());
        // A shared context is enabled from the start. The queues of its endpoints are used, and not its own.
        let is_shared = matches!(self.0.role, Role::SharedTransmit | Role::SharedReceive);
        faults.add(tolerance::excuse(
            CALL,
            self.too_late("bind").filter(|_| !is_shared),
            "it takes effect from now on",
        ));
        change(&mut bound, &mut faults);
        let late = (self.is_enabled() && !is_shared).then(|| self.bindings(&bound));
        let bound_late = || late.iter().try_for_each(|bindings| self.0.inner.rebind(bindings));
        faults
            .into_result()
            .and_then(|()| bound_late())
            .map_err(|error| error.during(CALL, format_args!("{self}, {what}")))?;
        setup.bound = bound;
        if let Some(bindings) = late {
            self.set_rules(&mut setup, &bindings);
        }
        Ok(())
    }
}

/// The fault of giving flags to a binding that has none. Programs pass the directions all the same.
fn meaningless(flags: BindFlags) -> Option<Fault> {
    tolerance::stray_flags(CALL, "flag", flags, BindFlags::empty(), BindFlags::empty())
}

/// Whether nothing is `held` in the place that `new` is meant for.
fn is_vacant<T: Object>(held: Option<&T>, new: &T, faults: &mut Faults) -> bool {
    let Some(held) = held else { return true };
    let fault = already_bound(held.node());
    faults.add(if held.is(new) { tolerance::excuse(CALL, fault, REPEATED) } else { Some(fault) });
    false
}

pub(in crate::object) fn already_bound(holder: &Node) -> Fault {
    Fault::new(ErrorKind::Invalid, format!("{} is already bound", holder.label())).accepted("one for each endpoint")
}

fn names_nothing(flags: BindFlags, needed: BindFlags) -> Option<Fault> {
    let fault = || Fault::flags(ErrorKind::BadFlags, "flags", flags, "names no direction");
    (!flags.intersects(needed)).then(|| fault().accepted(format!("at least one of {needed}")))
}

/// The bindings that have some of the `wanted` flags, each with the fault of that.
fn overlaps<T: Object>(
    bound: &[(Hold<T>, BindFlags)],
    wanted: BindFlags,
) -> impl Iterator<Item = (&T, BindFlags, Fault)> {
    bound.iter().filter(move |(_, flags)| flags.intersects(wanted)).map(move |(held, flags)| {
        let reason = format!("is already bound to {}", held.node().label());
        let fault = Fault::flags(ErrorKind::Invalid, "flag", *flags & wanted, reason);
        (&**held, *flags, fault.accepted("one binding for each flag"))
    })
}
