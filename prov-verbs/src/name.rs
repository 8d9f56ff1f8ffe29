//! The two kinds of address: an IP address and port for rdma_cm, and a queue pair's number.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};

use fabric_core::{Address, AddressFormat, ErrorKind, Fault, Result};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::sys::*;
use crate::{Gid, LinkLayer, Port};

const HOP_LIMIT: u8 = 64;

/// A datagram queue pair, in `FI_ADDR_IB_UD`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub(crate) struct PairName {
    pub gid: [u8; 16],
    pub qp_num: U32,
    pub lid: U16,
    pub link_layer: u8,
    pub reserved: u8,
    /// Tells an endpoint from an earlier one that had its number.
    pub nonce: U64,
}

impl PairName {
    pub const LEN: usize = size_of::<Self>();

    /// The port alone, as a source address that leaves the number to the device.
    pub fn of_port(port: &Port, gid: Gid) -> Self {
        let (lid, link_layer) = (port.lid.into(), port.link_layer.code());
        Self { gid: gid.value.octets(), qp_num: U32::ZERO, lid, link_layer, reserved: 0, nonce: U64::ZERO }
    }

    /// Reads what [`of_port`](Self::of_port) gives.
    pub fn read_port(address: &Address) -> Option<Self> {
        Self::parse(address).filter(|name| name.qp_num == 0)
    }

    fn parse(address: &Address) -> Option<Self> {
        Self::read_from_bytes(address.as_bytes()).ok().filter(|name| {
            let has_link_layer = matches!(name.link_layer, IBV_LINK_LAYER_INFINIBAND | IBV_LINK_LAYER_ETHERNET);
            address.format() == AddressFormat::IB_UD && has_link_layer
        })
    }

    pub fn read(kind: ErrorKind, field: &str, address: &Address) -> Result<Self> {
        let name = Self::parse(address).filter(|name| (1..1 << 24).contains(&name.qp_num.get()));
        let fault = || Fault::value(kind, field, address, "names no queue pair");
        Ok(name.ok_or_else(|| fault().accepted("the 32 bytes that fi_getname gives in FI_ADDR_IB_UD"))?)
    }

    pub fn address(&self) -> Address {
        Address::new(AddressFormat::IB_UD, self.as_bytes())
    }

    pub fn link_layer(&self) -> LinkLayer {
        LinkLayer::from_code(self.link_layer)
    }

    pub fn is_on(&self, port: &Port) -> bool {
        port.gids.iter().any(|gid| gid.value.octets() == self.gid)
    }

    /// The way to it from `source` on `port`.
    pub fn route(&self, port: &Port, source: Gid) -> ibv_ah_attr {
        let in_another_subnet = self.gid[..8] != source.value.octets()[..8];
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: self.gid },
            sgid_index: source.index as u8,
            hop_limit: HOP_LIMIT,
            ..Default::default()
        };
        let is_global = (port.needs_global_route || in_another_subnet).into();
        ibv_ah_attr { grh, dlid: self.lid.get(), is_global, port_num: port.number, ..Default::default() }
    }
}

impl fmt::Display for PairName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GID {}", Ipv6Addr::from(self.gid))?;
        if self.link_layer() == LinkLayer::InfiniBand {
            write!(f, ", LID {}", self.lid)?;
        }
        write!(f, ", queue pair {}", self.qp_num)
    }
}

/// The one spelling of an IP address and port.
pub(crate) fn socket(kind: ErrorKind, field: &str, address: &Address) -> Result<SocketAddr> {
    let socket = address.as_socket().or_else(|| Address::parse_without_lookup(address.as_text()?).ok()?.as_socket());
    let fault = || Fault::value(kind, field, address, "is no IP address");
    let socket = socket.ok_or_else(|| fault().one_of([AddressFormat::SOCKADDR_IN, AddressFormat::SOCKADDR_IN6]))?;
    Ok(SocketAddr::new(socket.ip().to_canonical(), socket.port()))
}

/// A peer, for an error.
pub(crate) fn describe(address: &Address) -> String {
    match PairName::read(ErrorKind::Invalid, "", address) {
        Ok(name) => format!("the peer at {name}"),
        Err(_) => match address.as_socket() {
            Some(socket) if socket.port() == 0 => format!("the peer at {}", socket.ip()),
            _ => address.to_string(),
        },
    }
}
