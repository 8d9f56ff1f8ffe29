use std::sync::{Arc, OnceLock};

use crate::lifecycle::{Hold, Node, Object, object};
use crate::{
    Addr, Address, AvFlags, AvType, Code, Context, Domain, Error, ErrorKind, Event, EventFailure, EventQueue, Fault,
    Faults, Info, Query, Result, provider, tolerance,
};

/// How to open an address vector: `fi_av_attr`.
#[derive(Clone, Debug, Default)]
pub struct AvAttr {
    /// How it numbers its entries.
    pub kind: AvType,
    /// The bits of an [`Addr`] that are kept for naming a receive context.
    pub rx_ctx_bits: u32,
    /// How many peers are expected. More can be added.
    pub count: usize,
    /// The name under which processes share it.
    pub name: Option<String>,
    /// Modifies it.
    pub flags: AvFlags,
    #[doc(hidden)]
    pub _non_exhaustive: crate::NonExhaustive,
}

/// A table of peers, which gives each a number for transfers to use.
#[derive(Clone)]
pub struct AddressVector(Arc<Shared>);

struct Shared {
    inner: Arc<dyn provider::AddressVector>,
    attr: AvAttr,
    events: OnceLock<(Hold<EventQueue>, Context)>,
    node: Node,
    domain: Hold<Domain>,
}

object!(AddressVector);

impl AddressVector {
    pub(super) fn open(domain: &Domain, attr: &AvAttr) -> Result<Self> {
        let mut faults = Faults::new();
        if attr.kind.name().is_none() {
            faults.add(Fault::value(ErrorKind::Invalid, "type", attr.kind, "is unknown").one_of(AvType::all()));
        }
        let mut accepted = AvFlags::SYMMETRIC | AvFlags::READ | AvFlags::EVENT | AvFlags::AV_USER_ID;
        faults.add(tolerance::stray_flags(
            "fi_av_open",
            "flag",
            attr.flags,
            accepted,
            AvFlags::PEER | AvFlags::AUTH_KEY,
        ));
        faults.add(Fault::above_limit(ErrorKind::Invalid, "rx_ctx_bits", attr.rx_ctx_bits, 16));
        if attr.flags.contains(AvFlags::READ) && attr.name.is_none() {
            let fault = Fault::flags(ErrorKind::Invalid, "flag", AvFlags::READ, "needs a name");
            let fault = fault.accepted("the name of an address vector that is open");
            faults.add(tolerance::excuse("fi_av_open", fault, "it is ignored"));
            accepted -= AvFlags::READ;
        }
        faults.into_result()?;
        let kind = [attr.kind, domain.info().domain.av_type].into_iter().find(|&kind| kind != AvType::UNSPEC);
        let attr = AvAttr { kind: kind.unwrap_or(AvType::TABLE), flags: attr.flags & accepted, ..attr.clone() };
        let inner =
            domain.inner().open_address_vector(&AvAttr { flags: attr.flags - AvFlags::EVENT, ..attr.clone() })?;
        let node = domain.node().child("address vector");
        Ok(Self(Arc::new(Shared { inner, attr, events: OnceLock::new(), domain: Hold::new(domain, &node), node })))
    }

    /// The domain that it was opened from.
    pub fn domain(&self) -> &Domain {
        &self.0.domain
    }

    /// What it was opened with, with its kind decided.
    pub fn attr(&self) -> &AvAttr {
        &self.0.attr
    }

    /// The length of each address, in a format that does not tell.
    pub fn address_len(&self) -> Option<usize> {
        let described = || Some(self.domain().info().source.as_ref()?.as_bytes().len());
        self.0.inner.address_len().or_else(described)
    }

    /// Adds a peer.
    pub fn insert(&self, address: &Address) -> Result<Addr> {
        self.check_writable().and_then(|()| self.0.inner.insert(address)).map_err(self.0.node.in_call("fi_av_insert"))
    }

    /// Adds a peer that completions name by `id`. The vector must not have [`AvFlags::AV_USER_ID`].
    pub fn insert_with_id(&self, address: &Address, id: Addr) -> Result<Addr> {
        let insert = || {
            if self.0.attr.flags.contains(AvFlags::AV_USER_ID) {
                let reason = "is not valid for a vector that was opened with it";
                let fault = Fault::flags(ErrorKind::BadFlags, "flag", AvFlags::AV_USER_ID, reason);
                return Err(fault.remedy("call fi_av_set_user_id").into());
            }
            self.check_writable()?;
            self.0.inner.insert_with_id(address, id)
        };
        insert().map_err(self.0.node.in_call("fi_av_insert"))
    }

    /// Makes completions name the peer `addr` by `id`. In a vector with [`AvFlags::AV_USER_ID`], they
    /// name no peer until then.
    pub fn set_user_id(&self, addr: Addr, id: Addr) -> Result<()> {
        self.0.inner.set_user_id(addr, id).map_err(self.0.node.in_call("fi_av_set_user_id"))
    }

    /// Binds the queue for insertions under [`AvFlags::EVENT`], which will name it by `subject`.
    pub fn bind_event_queue(&self, queue: &EventQueue, subject: Context) -> Result<()> {
        let mut new = Some((Hold::new(queue, &self.0.node), subject));
        let (bound, _) = self.0.events.get_or_init(|| new.take().expect("it is taken once"));
        new.map_or(
            Ok(()),
            |_| Err(Error::from(super::endpoint::already_bound(bound.node())).during("fi_av_bind", self)),
        )
    }

    /// Whether insertions go by [`insert_with_events`](Self::insert_with_events). Upstream's tcp pays no heed to the
    /// flag, so a tolerant process may give it and bind no queue.
    #[doc(hidden)]
    pub fn reports_insertions(&self) -> bool {
        let is_excused = || tolerance::excuse("fi_av_insert", no_event_queue(), "the call gives the count").is_none();
        self.0.attr.flags.contains(AvFlags::EVENT) && (self.0.events.get().is_some() || !is_excused())
    }

    /// Runs `insertions` and reports them to the event queue: each failure, and then the count.
    pub fn insert_with_events(&self, insertions: impl Iterator<Item = Result<Addr>>, context: Context) -> Result<()> {
        let Some(&(ref queue, subject)) = self.0.events.get() else {
            return Err(Error::from(no_event_queue()).during("fi_av_insert", self));
        };
        let mut count = 0;
        for (index, outcome) in insertions.enumerate() {
            match outcome {
                Ok(_) => count += 1,
                Err(error) => {
                    queue.add(Err(EventFailure {
                        subject,
                        insertion: Some((context, index)),
                        data: Vec::new(),
                        error,
                    }));
                }
            }
        }
        queue.add(Ok(Event::Inserted { subject, context, count }));
        Ok(())
    }

    fn check_writable(&self) -> Result<()> {
        let fault = || Fault::new(ErrorKind::NotPermitted, "the address vector was opened with FI_READ");
        if self.0.attr.flags.contains(AvFlags::READ) { Err(fault().into()) } else { Ok(()) }
    }

    /// The address of the peer at `node` and `service`, as this domain would reach it.
    pub fn resolve(&self, node: Option<&str>, service: Option<&str>) -> Result<Address> {
        let mut hints = Info { source: None, destination: None, ..self.domain().info().clone() };
        (hints.domain.name, hints.fabric.name) = (None, None);
        let answers = self.domain().fabric().discover(&Query { node, service, ..Query::from_hints(&hints) });
        let unresolved = || Fault::new(ErrorKind::AddressUnavailable, "the node and service name no peer").into();
        let found =
            answers.and_then(|answers| answers.into_iter().find_map(|info| info.destination).ok_or_else(unresolved));
        found.map_err(self.0.node.in_call("fi_av_insertsvc"))
    }

    /// Removes a peer.
    pub fn remove(&self, addr: Addr) -> Result<()> {
        self.check_writable().and_then(|()| self.0.inner.remove(addr)).map_err(self.0.node.in_call("fi_av_remove"))
    }

    /// The address of a peer.
    pub fn lookup(&self, addr: Addr) -> Result<Address> {
        self.0.inner.lookup(addr).map_err(self.0.node.in_call("fi_av_lookup"))
    }

    pub(super) fn inner(&self) -> &Arc<dyn provider::AddressVector> {
        &self.0.inner
    }
}

fn no_event_queue() -> Fault {
    Fault::new(ErrorKind::NoEventQueue, "no event queue is bound, and the vector has FI_EVENT")
        .remedy("bind one with fi_av_bind")
}
