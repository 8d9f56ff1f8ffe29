//! What is known about one port of a device. The ports of one card may differ in all of it.

use std::fmt;
use std::net::Ipv6Addr;

use crate::sys::*;

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    /// Peers are addressed by LID.
    InfiniBand,
    /// RoCE: peers are addressed by GID.
    Ethernet,
}

impl LinkLayer {
    /// Old drivers leave it unspecified, which means InfiniBand.
    pub(crate) fn from_code(code: u8) -> Self {
        if code == IBV_LINK_LAYER_ETHERNET { Self::Ethernet } else { Self::InfiniBand }
    }

    pub(crate) fn code(self) -> u8 {
        match self {
            Self::InfiniBand => IBV_LINK_LAYER_INFINIBAND,
            Self::Ethernet => IBV_LINK_LAYER_ETHERNET,
        }
    }
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// One of the five MTUs that verbs has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(u8);

impl Mtu {
    /// 256 bytes.
    pub const MIN: Self = Self(1);
    /// 4,096 bytes.
    pub const MAX: Self = Self(5);

    /// The MTU that is this value of `enum ibv_mtu`.
    pub fn from_code(code: u32) -> Option<Self> {
        (1..=5).contains(&code).then_some(Self(code as u8))
    }

    /// The MTU of exactly this many bytes.
    pub fn from_bytes(bytes: u64) -> Option<Self> {
        (1..=5).map(Self).find(|mtu| mtu.bytes() as u64 == bytes)
    }

    /// Its value in `enum ibv_mtu`.
    pub fn code(self) -> u32 {
        self.0.into()
    }

    /// Its size.
    pub fn bytes(self) -> usize {
        128 << self.0
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "IBV_MTU_{}", self.bytes())
    }
}

/// How packets from a GID are framed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    /// As InfiniBand's.
    InfiniBand,
    /// As bare Ethernet, which no router passes.
    RoceV1,
    /// As UDP.
    RoceV2,
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    /// Its place in the table.
    pub index: u32,
    /// Its value. An IPv4 address is mapped.
    pub value: Ipv6Addr,
    /// Its kind.
    pub kind: GidKind,
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            GidKind::InfiniBand => "InfiniBand",
            GidKind::RoceV1 => "RoCE v1",
            GidKind::RoceV2 => "RoCE v2",
        };
        write!(f, "{} ({}, {kind})", self.index, self.value)
    }
}

/// The limits of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// How many ports it has.
    pub ports: u8,
    /// The most requests in one queue of a pair.
    pub queue_len: u32,
    /// The most requests in a shared receive queue; 0 if it has none.
    pub shared_queue_len: u32,
    /// The most entries in a completion queue.
    pub completions: u32,
    /// The most segments in a request.
    pub segments: u32,
    /// The most reads and atomics that a pair may have outstanding.
    pub initiator_depth: u8,
    /// The most that it may serve at once.
    pub responder_depth: u8,
    /// The most memory regions.
    pub regions: u32,
    /// Whether its atomics also hold against the processor's.
    pub has_global_atomics: bool,
}

/// A port, as it was when it was asked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// The device's GUID.
    pub guid: u64,
    /// The device's limits.
    pub limits: Limits,
    /// The port's number, from 1.
    pub number: u8,
    /// Its value of `enum ibv_port_state`.
    pub state: u32,
    /// What it is plugged into.
    pub link_layer: LinkLayer,
    /// The MTU that is in force.
    pub mtu: Mtu,
    /// Its LID, on InfiniBand.
    pub lid: u16,
    /// Whether every address needs a global route. On Ethernet that is always so.
    pub needs_global_route: bool,
    /// The entries of its GID table that are in use.
    pub gids: Vec<Gid>,
    /// The length of its table of partition keys.
    pub pkeys: u16,
    /// The most bytes in one request.
    pub max_message: u32,
}

impl Port {
    /// Whether it can carry traffic.
    pub fn is_active(&self) -> bool {
        self.state == IBV_PORT_ACTIVE
    }

    /// Its state in a word.
    pub fn state_name(&self) -> &'static str {
        match self.state {
            IBV_PORT_ACTIVE => "active",
            IBV_PORT_ARMED => "armed",
            IBV_PORT_INIT => "initializing",
            _ => "down",
        }
    }

    /// The name of its domain: the device's, with the port's number if the device has several.
    pub fn domain_name(&self) -> String {
        if self.limits.ports > 1 { format!("{}:{}", self.device, self.number) } else { self.device.clone() }
    }

    /// The GID at `index`.
    pub fn gid(&self, index: u32) -> Option<&Gid> {
        self.gids.iter().find(|gid| gid.index == index)
    }

    /// The GID that reaches furthest. On Ethernet index 0 is link-local, and is the last resort.
    pub fn best_gid(&self) -> Option<&Gid> {
        // An address holds its index in a byte.
        self.gids.iter().filter(|gid| gid.index <= u8::MAX.into()).min_by_key(|gid| {
            let (value, is_ipv4) = (gid.value, gid.value.to_ipv4_mapped());
            let is_link_local = value.is_unicast_link_local() || is_ipv4.is_some_and(|ip| ip.is_link_local());
            let rank = (gid.kind != GidKind::RoceV2, is_link_local, is_ipv4.is_none());
            ((self.link_layer == LinkLayer::Ethernet).then_some(rank), gid.index)
        })
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.device, self.number)
    }
}
