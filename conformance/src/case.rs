//! What a case is: a rule, what it needs, and the code that checks it.

use std::sync::Arc;

use fabric_core::{BindFlags, Caps, CounterEvents, EndpointType, Info, Order, WaitObject};

use crate::rig::{Side, Target};

/// Whose rule a case checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Group {
    /// The manual's, for every provider.
    Manual,
    /// The manual's, but rfabric's core answers before the provider is asked. It says nothing about
    /// another library, and is skipped there.
    Core,
    /// rfabric's own, beyond the manual.
    Promise,
}

/// One rule and its check.
#[derive(Clone)]
pub struct Case {
    /// Its name, such as `tagged.peek_miss`.
    pub name: String,
    /// The manual page, such as `fi_tagged(3)`.
    pub page: &'static str,
    /// The rule, in a sentence.
    pub rule: String,
    /// Whose rule it is.
    pub group: Group,
    pub(crate) needs: Needs,
    pub(crate) body: Body,
}

#[derive(Clone)]
pub(crate) enum Body {
    /// Opens what it needs by itself.
    Bare(fn(&Target)),
    /// Gets one enabled endpoint.
    Solo(Arc<dyn Fn(&Side) + Send + Sync>),
    /// Runs in two processes, each with an endpoint that knows the other.
    Pair(Arc<dyn Fn(&Side) + Send + Sync>),
}

/// What a case asks of the provider. It is skipped if that is not offered.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    pub(crate) kind: EndpointType,
    pub(crate) caps: Caps,
    pub(crate) order: Order,
    pub(crate) hints: fn(&mut Info),
    pub(crate) wait: WaitObject,
    pub(crate) selective: bool,
    pub(crate) counted: BindFlags,
    pub(crate) counter_events: CounterEvents,
    pub(crate) min_multi_receive: Option<usize>,
}

pub(crate) fn needs(caps: Caps) -> Needs {
    Needs {
        kind: EndpointType::RDM,
        caps,
        order: Order::empty(),
        hints: |_| {},
        wait: WaitObject::NONE,
        selective: false,
        counted: BindFlags::empty(),
        counter_events: CounterEvents::COMP,
        min_multi_receive: None,
    }
}

impl Needs {
    pub(crate) fn and(self, caps: Caps) -> Self {
        Self { caps: self.caps | caps, ..self }
    }

    pub(crate) fn kind(self, kind: EndpointType) -> Self {
        Self { kind, ..self }
    }

    pub(crate) fn order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    pub(crate) fn ordered(self) -> Self {
        self.order(Order::SAS)
    }

    pub(crate) fn hints(self, hints: fn(&mut Info)) -> Self {
        Self { hints, ..self }
    }

    pub(crate) fn cq_data(self) -> Self {
        self.hints(|hints| hints.domain.cq_data_size = 4)
    }

    pub(crate) fn wait(self, wait: WaitObject) -> Self {
        Self { wait, ..self }
    }

    pub(crate) fn selective(self) -> Self {
        Self { selective: true, ..self }
    }

    pub(crate) fn counting(self, counted: BindFlags) -> Self {
        Self { counted, ..self }
    }
}

/// Collects the cases of one topic.
pub(crate) struct Topic<'a> {
    pub(crate) cases: &'a mut Vec<Case>,
    pub(crate) prefix: &'static str,
    pub(crate) page: &'static str,
    pub(crate) group: Group,
}

impl Topic<'_> {
    pub(crate) fn bare(&mut self, name: &str, rule: &str, body: fn(&Target)) {
        self.add(name, rule, needs(Caps::empty()), Body::Bare(body));
    }

    pub(crate) fn solo(&mut self, name: &str, rule: &str, needs: Needs, body: impl Fn(&Side) + Send + Sync + 'static) {
        self.add(name, rule, needs, Body::Solo(Arc::new(body)));
    }

    /// A case in which both processes do the same.
    pub(crate) fn both(&mut self, name: &str, rule: &str, needs: Needs, body: impl Fn(&Side) + Send + Sync + 'static) {
        self.add(name, rule, needs, Body::Pair(Arc::new(body)));
    }

    /// A case with an initiator and a target.
    pub(crate) fn pair(
        &mut self,
        name: &str,
        rule: &str,
        needs: Needs,
        initiator: impl Fn(&Side) + Send + Sync + 'static,
        target: impl Fn(&Side) + Send + Sync + 'static,
    ) {
        self.both(name, rule, needs, move |side| if side.is_initiator { initiator(side) } else { target(side) });
    }

    fn add(&mut self, name: &str, rule: &str, needs: Needs, body: Body) {
        let name = format!("{}.{name}", self.prefix);
        self.cases.push(Case { name, page: self.page, rule: rule.to_owned(), group: self.group, needs, body });
    }
}
