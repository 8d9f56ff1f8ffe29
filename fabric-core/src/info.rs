//! The description of an endpoint: `fi_info` and its attributes.

use std::fmt;

use crate::{
    Address, AddressFormat, AvType, Caps, EndpointType, InfoFlags, Mode, MrMode, Nic, OpFlags, Order, Progress,
    Protocol, ResourceManagement, Threading,
};
use crate::{ErrorKind, Fault, Result};

/// A version of the API or of a provider, packed as `FI_VERSION` packs it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Version(pub u32);

impl Version {
    /// The version of libfabric's API that rfabric implements.
    pub const CURRENT: Self = Self::new(2, 6);

    /// The version `major.minor`.
    pub const fn new(major: u16, minor: u16) -> Self {
        Self((major as u32) << 16 | minor as u32)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 >> 16, self.0 & 0xffff)
    }
}

impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The arguments of a search for providers: those of `fi_getinfo`.
#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    /// The version of the API that the application was written for.
    pub version: Version,
    /// A host name or an address as text: the peer's, or with [`InfoFlags::SOURCE`] our own.
    pub node: Option<&'a str>,
    /// A port or a service name to go with the node.
    pub service: Option<&'a str>,
    /// Modifies the search.
    pub flags: InfoFlags,
    /// What the application needs. Without hints, it is taken to accept every mode.
    pub hints: Option<&'a Info>,
    /// When the application asked. What a provider has learnt of the host before that may be out of date.
    #[doc(hidden)]
    pub asked_at: Option<std::time::Instant>,
    #[doc(hidden)]
    pub _non_exhaustive: crate::NonExhaustive,
}

impl Default for Query<'_> {
    fn default() -> Self {
        Self {
            version: Version::CURRENT,
            node: None,
            service: None,
            flags: InfoFlags::empty(),
            hints: None,
            asked_at: None,
            _non_exhaustive: crate::NonExhaustive,
        }
    }
}

impl<'a> Query<'a> {
    /// A search by hints alone.
    pub fn from_hints(hints: &'a Info) -> Self {
        let version = Some(hints.fabric.api_version).filter(|version| version.0 != 0).unwrap_or(Version::CURRENT);
        Self { version, hints: Some(hints), ..Self::default() }
    }

    /// The source and the destination, as fi_getinfo(3) assigns them. One is what `named` makes of the node and the
    /// service, if either is given. Any other is what `hinted` makes of the hints' field of that name.
    pub fn ends<T>(
        &self,
        named: impl FnOnce(Option<&str>, Option<&str>) -> Result<T>,
        hinted: impl Fn(&str, Option<&Address>) -> Result<T>,
    ) -> Result<(T, T)> {
        let [node, service] = [self.node, self.service].map(|text| text.map(str::trim).filter(|text| !text.is_empty()));
        let source = || hinted("src_addr", self.hints.and_then(|hints| hints.source.as_ref()));
        let destination = || hinted("dest_addr", self.hints.and_then(|hints| hints.destination.as_ref()));
        match (self.flags.contains(InfoFlags::SOURCE), node.or(service)) {
            (true, Some(_)) => Ok((named(node, service)?, destination()?)),
            (false, Some(_)) => Ok((source()?, named(node, service)?)),
            (false, None) => Ok((source()?, destination()?)),
            (true, None) => {
                Err(Fault::flags(ErrorKind::NoData, "flag", InfoFlags::SOURCE, "needs a node or a service").into())
            }
        }
    }
}

/// Describes an endpoint with its domain and fabric. In hints, zero and `None` mean "any".
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Info {
    /// What the endpoint can do.
    pub caps: Caps,
    /// In hints, the duties that the application accepts; otherwise those that it has.
    pub mode: Mode,
    /// The format of addresses.
    pub addr_format: AddressFormat,
    /// The local address.
    pub source: Option<Address>,
    /// The peer's address.
    pub destination: Option<Address>,
    /// The transmit context.
    pub tx: TxAttr,
    /// The receive context.
    pub rx: RxAttr,
    /// The endpoint.
    pub endpoint: EndpointAttr,
    /// The domain.
    pub domain: DomainAttr,
    /// The fabric and its provider.
    pub fabric: FabricAttr,
    /// The network card, if the provider has one. It is ignored in hints.
    pub nic: Option<Nic>,
    /// Whom the endpoint admits, and whether it encrypts, beyond what the environment asks for.
    pub protection: crate::Protection,
    /// The endpoint's rails, in place of `FI_RFABRIC_RAILS` and in its form.
    pub rails: Option<String>,
    #[doc(hidden)]
    pub _non_exhaustive: crate::NonExhaustive,
}

/// The attributes of a transmit context: `fi_tx_attr`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TxAttr {
    /// The context's share of the capabilities.
    pub caps: Caps,
    /// The context's share of the modes.
    pub mode: Mode,
    /// The flags of calls that take none.
    pub op_flags: OpFlags,
    /// Which operations are processed in the order of their calls.
    pub msg_order: Order,
    /// Which completions are reported in order.
    pub comp_order: Order,
    /// The most bytes that can be injected.
    pub inject_size: usize,
    /// How many operations can be outstanding.
    pub size: usize,
    /// The most local segments in one operation.
    pub iov_limit: usize,
    /// The most remote spans in one operation.
    pub rma_iov_limit: usize,
    /// The traffic class.
    pub tclass: u32,
    #[doc(hidden)]
    pub _non_exhaustive: crate::NonExhaustive,
}

/// The attributes of a receive context: `fi_rx_attr`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RxAttr {
    /// The context's share of the capabilities.
    pub caps: Caps,
    /// The context's share of the modes.
    pub mode: Mode,
    /// The flags of calls that take none.
    pub op_flags: OpFlags,
    /// Which operations are processed in the order of their calls.
    pub msg_order: Order,
    /// Which completions are reported in order.
    pub comp_order: Order,
    /// A hint, unused since libfabric 2.0.
    pub total_buffered_recv: usize,
    /// How many receives can be posted.
    pub size: usize,
    /// The most segments in one receive.
    pub iov_limit: usize,
    #[doc(hidden)]
    pub _non_exhaustive: crate::NonExhaustive,
}

/// The attributes of an endpoint: `fi_ep_attr`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct EndpointAttr {
    /// The kind of endpoint.
    pub kind: EndpointType,
    /// The wire protocol.
    pub protocol: Protocol,
    /// The version of the wire protocol.
    pub protocol_version: u32,
    /// The most bytes in one transfer.
    pub max_msg_size: usize,
    /// The room that [`Mode::MSG_PREFIX`] needs before each buffer.
    pub msg_prefix_size: usize,
    /// Up to this size, a read sees the data of an earlier write.
    pub max_order_raw_size: usize,
    /// Up to this size, a read does not see the data of a later write.
    pub max_order_war_size: usize,
    /// Up to this size, the later of two writes prevails.
    pub max_order_waw_size: usize,
    /// The usable bits of a tag, and their division into fields.
    pub mem_tag_format: u64,
    /// The number of transmit contexts.
    pub tx_ctx_cnt: usize,
    /// The number of receive contexts.
    pub rx_ctx_cnt: usize,
    /// The size of an authorization key.
    pub auth_key_size: usize,
    /// The authorization key, or nothing.
    pub auth_key: Vec<u8>,
    #[doc(hidden)]
    pub _non_exhaustive: crate::NonExhaustive,
}

/// The attributes of a domain: `fi_domain_attr`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct DomainAttr {
    /// The interface or device.
    pub name: Option<String>,
    /// Which calls the application keeps apart.
    pub threading: Threading,
    /// Who moves connection set-up and the like along.
    pub control_progress: Progress,
    /// Who moves transfers along.
    pub data_progress: Progress,
    /// Whether queues are kept from overrunning.
    pub resource_mgmt: ResourceManagement,
    /// How address vectors number their entries.
    pub av_type: AvType,
    /// In hints, the ways of registering that the application accepts; otherwise those in force.
    pub mr_mode: MrMode,
    /// The size of a region's key.
    pub mr_key_size: usize,
    /// The size of the word that a transfer can carry to the target's completion.
    pub cq_data_size: usize,
    /// The most completion queues.
    pub cq_cnt: usize,
    /// The most endpoints.
    pub ep_cnt: usize,
    /// The most transmit contexts.
    pub tx_ctx_cnt: usize,
    /// The most receive contexts.
    pub rx_ctx_cnt: usize,
    /// The most transmit contexts of one endpoint.
    pub max_ep_tx_ctx: usize,
    /// The most receive contexts of one endpoint.
    pub max_ep_rx_ctx: usize,
    /// The most endpoints that share a transmit context.
    pub max_ep_stx_ctx: usize,
    /// The most endpoints that share a receive context.
    pub max_ep_srx_ctx: usize,
    /// The most counters.
    pub cntr_cnt: usize,
    /// The most segments in one region.
    pub mr_iov_limit: usize,
    /// The domain's share of the capabilities.
    pub caps: Caps,
    /// The domain's share of the modes.
    pub mode: Mode,
    /// The default authorization key, or nothing.
    pub auth_key: Vec<u8>,
    /// The size of an authorization key.
    pub auth_key_size: usize,
    /// The most bytes of provider data in an error entry.
    pub max_err_data: usize,
    /// The most regions.
    pub mr_cnt: usize,
    /// The default traffic class.
    pub tclass: u32,
    /// The most authorization keys of one endpoint.
    pub max_ep_auth_key: usize,
    /// The highest peer group.
    pub max_group_id: u32,
    /// The highest value of a counter.
    pub max_cntr_value: u64,
    /// The highest number of errors that a counter holds.
    pub max_err_cntr_value: u64,
    #[doc(hidden)]
    pub _non_exhaustive: crate::NonExhaustive,
}

/// The attributes of a fabric: `fi_fabric_attr`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FabricAttr {
    /// The network.
    pub name: Option<String>,
    /// The provider.
    pub prov_name: Option<String>,
    /// The provider's version.
    pub prov_version: Version,
    /// The version of the API that the application asked for.
    pub api_version: Version,
    #[doc(hidden)]
    pub _non_exhaustive: crate::NonExhaustive,
}

/// `Debug` that says only whether there is an `auth_key`. A field that is missing from the list does not compile.
macro_rules! debug_without_key {
    ($attr:ident: $($field:ident),*) => {
        impl fmt::Debug for $attr {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let Self { $($field,)* auth_key, _non_exhaustive: _ } = self;
                f.debug_struct(stringify!($attr))
                    $(.field(stringify!($field), $field))*
                    .field("auth_key", &format_args!("{}", if auth_key.is_empty() { "none" } else { "hidden" }))
                    .finish()
            }
        }
    };
}

debug_without_key!(EndpointAttr:
    kind, protocol, protocol_version, max_msg_size, msg_prefix_size, max_order_raw_size, max_order_war_size,
    max_order_waw_size, mem_tag_format, tx_ctx_cnt, rx_ctx_cnt, auth_key_size
);

debug_without_key!(DomainAttr:
    name, threading, control_progress, data_progress, resource_mgmt, av_type, mr_mode, mr_key_size, cq_data_size,
    cq_cnt, ep_cnt, tx_ctx_cnt, rx_ctx_cnt, max_ep_tx_ctx, max_ep_rx_ctx, max_ep_stx_ctx, max_ep_srx_ctx, cntr_cnt,
    mr_iov_limit, caps, mode, auth_key_size, max_err_data, mr_cnt, tclass, max_ep_auth_key, max_group_id,
    max_cntr_value, max_err_cntr_value
);
