use std::sync::Arc;

use crate::lifecycle::{Hold, Node, Object, object};
use crate::{Addr, Address, AvFlags, AvType, Code, Domain, ErrorKind, Fault, Faults, Info, Query, Result, provider};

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
}

/// A table of peers, which gives each a number for transfers to use.
#[derive(Clone)]
pub struct AddressVector(Arc<Shared>);

struct Shared {
    inner: Arc<dyn provider::AddressVector>,
    kind: AvType,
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
        faults.add(Fault::stray_flags("flag", attr.flags, AvFlags::SYMMETRIC));
        faults.add(Fault::above_limit(ErrorKind::Invalid, "rx_ctx_bits", attr.rx_ctx_bits, 16));
        if let Some(name) = &attr.name {
            let fault = Fault::value(
                ErrorKind::NotImplemented,
                "name",
                format!("\"{name}\""),
                "asks for a shared address vector",
            );
            faults.add(fault.accepted("no name"));
        }
        faults.into_result()?;
        let kind = [attr.kind, domain.info().domain.av_type].into_iter().find(|&kind| kind != AvType::UNSPEC);
        let attr = AvAttr { kind: kind.unwrap_or(AvType::TABLE), ..attr.clone() };
        let inner = domain.inner().open_address_vector(&attr)?;
        let node = domain.node().child("address vector");
        Ok(Self(Arc::new(Shared { inner, kind: attr.kind, domain: Hold::new(domain, &node), node })))
    }

    /// The domain that it was opened from.
    pub fn domain(&self) -> &Domain {
        &self.0.domain
    }

    /// How it numbers its entries.
    pub fn kind(&self) -> AvType {
        self.0.kind
    }

    /// The length of each address, in a format that does not tell.
    pub fn address_len(&self) -> Option<usize> {
        let described = || Some(self.domain().info().source.as_ref()?.as_bytes().len());
        self.0.inner.address_len().or_else(described)
    }

    /// Adds a peer.
    pub fn insert(&self, address: &Address) -> Result<Addr> {
        self.0.inner.insert(address).map_err(self.0.node.in_call("fi_av_insert"))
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
        self.0.inner.remove(addr).map_err(self.0.node.in_call("fi_av_remove"))
    }

    /// The address of a peer.
    pub fn lookup(&self, addr: Addr) -> Result<Address> {
        self.0.inner.lookup(addr).map_err(self.0.node.in_call("fi_av_lookup"))
    }

    pub(super) fn inner(&self) -> &Arc<dyn provider::AddressVector> {
        &self.0.inner
    }
}
