//! The source and the destination that a search names.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};

use fabric_core::{Address, AddressFormat, ErrorKind, Fault, InfoFlags, Query, Result};

use crate::name::{self, PairName};

/// One end. An unspecified IP address stands for that of the port that is offered.
#[derive(Clone, Debug)]
pub(super) enum End {
    Any,
    Sockets(Vec<SocketAddr>),
    Pair(PairName),
}

pub(super) struct Ends {
    pub source: End,
    pub destination: End,
}

impl Ends {
    pub fn of(query: &Query<'_>) -> Result<Self> {
        let (source, destination) = query.ends(
            |node, service| resolve(node, service, query.flags),
            |field, address| if field == "src_addr" { hinted_source(field, address) } else { hinted(field, address) },
        )?;
        Ok(Self { source, destination })
    }
}

impl End {
    /// What it is for an endpoint at `own`: `Some(None)` if it is open, and `None` if it does not fit.
    pub fn seen_from(&self, own: IpAddr, fits: impl Fn(IpAddr) -> bool) -> Option<Option<SocketAddr>> {
        match self {
            Self::Any => Some(None),
            Self::Pair(_) => None,
            Self::Sockets(sockets) => {
                let filled =
                    |it: &SocketAddr| if it.ip().is_unspecified() { SocketAddr::new(own, it.port()) } else { *it };
                sockets.iter().map(filled).find(|it| it.is_ipv4() == own.is_ipv4() && fits(it.ip())).map(Some)
            }
        }
    }
}

fn hinted(field: &str, address: Option<&Address>) -> Result<End> {
    Ok(match address {
        None => End::Any,
        Some(address) if address.format() == AddressFormat::IB_UD => {
            End::Pair(PairName::read(ErrorKind::NoData, field, address)?)
        }
        Some(address) => End::Sockets(vec![name::socket(ErrorKind::NoData, field, address)?]),
    })
}

/// A source may also name a port alone.
fn hinted_source(field: &str, address: Option<&Address>) -> Result<End> {
    address.and_then(PairName::read_port).map_or_else(|| hinted(field, address), |port| Ok(End::Pair(port)))
}

fn resolve(node: Option<&str>, service: Option<&str>, flags: InfoFlags) -> Result<End> {
    let refuse = |field, text: &str, reason| Fault::value(ErrorKind::NoData, field, format!("\"{text}\""), reason);
    let no_port = |_| refuse("service", service.unwrap_or_default(), "is no port").accepted("0 to 65535");
    let port: u16 = service.map_or(Ok(0), str::parse).map_err(no_port)?;
    let Some(node) = node else { return Ok(End::Sockets(vec![(Ipv4Addr::UNSPECIFIED, port).into()])) };
    if node.contains("://") {
        return match service {
            Some(service) => Err(refuse("service", service, "cannot go with a node that is a whole address").into()),
            None if flags.contains(InfoFlags::SOURCE) => hinted_source("node", Some(&node.parse()?)),
            None => hinted("node", Some(&node.parse()?)),
        };
    }
    match node.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => Ok(End::Sockets(vec![(ip.to_canonical(), port).into()])),
        Err(_) if flags.contains(InfoFlags::NUMERICHOST) => {
            Err(refuse("node", node, "is not the numeric address that FI_NUMERICHOST promises").into())
        }
        Err(_) => match (node, port).to_socket_addrs() {
            Ok(found) => Ok(End::Sockets(found.collect())),
            Err(error) => Err(refuse("node", node, "cannot be resolved").cause(error).into()),
        },
    }
}
