//! A domain's interface, and the listening socket of each endpoint on it.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;

use fabric_core::sync::Unshared;
use fabric_core::{Address, ErrorKind, Fault, Info, Rails, Result, log};
use fabric_engine::{DatagramSocket, Encrypted, Network, Routes, Timer};
use rustix::io::Errno;

use crate::discovery::interfaces;
use crate::discovery::resolve::socket_address;
use crate::settings::Family;
use crate::udp::UdpSocket;
use crate::{TcpCarrier, rails, settings, socket};

type Bind = fn(SocketAddr) -> Result<OwnedFd, Errno>;

/// One interface address, as the source of a domain's carriers.
#[derive(Debug)]
pub struct TcpNetwork {
    /// Its port is 0.
    interface: SocketAddr,
    ports: Option<RangeInclusive<u16>>,
}

impl TcpNetwork {
    /// The network of `info`, which is one of the [`offers`](crate::offers).
    pub fn new(info: &Info) -> Result<Self> {
        let source = source(info)?.filter(|source| !source.ip().is_unspecified());
        let mut interface = source.map_or_else(|| interface_named_in(info), Ok)?;
        interface.set_port(0);
        Ok(Self { interface, ports: family_of(info).port_range()? })
    }

    /// Opens an endpoint's carrier, which listens from now on.
    pub fn carrier(&self, info: &Info, timer: Timer) -> Result<TcpCarrier> {
        let (listener, name) = self.open_socket(info, socket::listen)?;
        TcpCarrier::new(listener, name, timer)
    }

    /// An endpoint's socket from `bind`, and the name that peers reach it by.
    fn open_socket(&self, info: &Info, bind: Bind) -> Result<(Unshared, SocketAddr)> {
        let source = source(info)?.unwrap_or(self.interface);
        let socket = Unshared::new(self.listen(source, bind)?);
        let bound = socket::local_address(&socket).map_err(|errno| Fault::system("cannot find the port", errno))?;
        let mut name = if source.ip().is_unspecified() { interface_named_in(info)? } else { source };
        name.set_port(bound.port());
        Ok((socket, name))
    }

    fn listen(&self, mut address: SocketAddr, bind: Bind) -> Result<OwnedFd> {
        let refusal = |address, errno| Fault::system(format!("cannot listen on {address}"), errno);
        let Some(ports) = self.ports.clone().filter(|_| address.port() == 0) else {
            return Ok(bind(address).map_err(|errno| refusal(address, errno))?);
        };
        // Processes that start together would otherwise all try the same ports in turn.
        let first = fabric_core::system::nonce() as usize % ports.len();
        let mut last_error = Errno::ADDRINUSE;
        for port in ports.clone().skip(first).chain(ports.clone().take(first)) {
            address.set_port(port);
            match bind(address) {
                Ok(listener) => return Ok(listener),
                Err(errno @ (Errno::ADDRINUSE | Errno::ACCESS)) => last_error = errno,
                Err(errno) => return Err(refusal(address, errno).into()),
            }
        }
        let (low, high) = (settings::LOWEST_PORT.name, settings::HIGHEST_PORT.name);
        let reason = format!("no port from {} to {} is free on {}", ports.start(), ports.end(), address.ip());
        Err(Fault::system(reason, last_error).remedy(format!("widen the range from {low} to {high}")).into())
    }
}

impl Network for TcpNetwork {
    fn open(&self, info: &Info, timer: Timer) -> Result<Routes> {
        let (encrypts, carrier) = (info.protection.with_settings()?.encrypts, self.carrier(info, timer.sibling())?);
        let mut routes = if encrypts { Routes::new(Encrypted::new(carrier)) } else { Routes::new(carrier) };
        let (family, own) = (family_of(info), routes.address().as_socket().unwrap_or(self.interface));
        let Some(choice) = Rails::of(Some(info))?.map(|it| rails::choose(&it, family, own)).transpose()?.flatten()
        else {
            return Ok(routes);
        };
        for (address, rail) in choice.others {
            match self.carrier(&Info { source: Some(address.into()), ..info.clone() }, timer.sibling()) {
                Ok(carrier) if encrypts => routes.add_rail(Encrypted::new(carrier), rail),
                Ok(carrier) => routes.add_rail(carrier, rail),
                Err(error) if error.kind() == ErrorKind::TooManyFiles => return Err(error),
                Err(error) => log::announce(format_args!("{own} goes without the rail {}: {error}", rail.name)),
            }
        }
        Ok(routes.on_rail(choice.own))
    }

    fn open_datagram(&self, info: &Info) -> Result<Option<Box<dyn DatagramSocket>>> {
        let (socket, name) = self.open_socket(info, socket::bind_datagram)?;
        Ok(Some(Box::new(UdpSocket::new(socket, name))))
    }

    fn canonical(&self, address: &Address) -> Result<Address> {
        let socket = socket_address(ErrorKind::Invalid, "address", address)?;
        if socket.port() == 0 || socket.ip().is_unspecified() || socket.ip().is_multicast() {
            let fault = Fault::value(ErrorKind::Invalid, "address", address, "names no single endpoint");
            return Err(fault.accepted("one host's address with a port, as fi_getname gives it").into());
        }
        Ok(seen_from(self.interface, socket).into())
    }
}

/// The scope of a link-local address is an interface's number, and only ours means anything here.
pub(crate) fn seen_from(ours: SocketAddr, mut theirs: SocketAddr) -> SocketAddr {
    if let (SocketAddr::V6(ours), SocketAddr::V6(theirs)) = (ours, &mut theirs)
        && ours.scope_id() != 0
        && theirs.ip().is_unicast_link_local()
    {
        theirs.set_scope_id(ours.scope_id());
    }
    theirs
}

fn family_of(info: &Info) -> Family {
    Family::of(info.fabric.prov_name.as_deref().unwrap_or_default())
}

fn source(info: &Info) -> Result<Option<SocketAddr>> {
    info.source.as_ref().map(|source| socket_address(ErrorKind::Invalid, "src_addr", source)).transpose()
}

/// The address that stands for an endpoint which listens on all of them.
fn interface_named_in(info: &Info) -> Result<SocketAddr> {
    let host = interfaces::all(None)?;
    let named = host.iter().find(|interface| {
        info.domain.name.as_ref() == Some(&interface.name) && info.fabric.name == Some(interface.network())
    });
    named.map(|interface| interface.address).ok_or_else(|| {
        let [domain, fabric] = [&info.domain.name, &info.fabric.name].map(|name| name.as_deref().unwrap_or_default());
        let reason = format!("is no interface on the network \"{fabric}\"");
        Fault::value(ErrorKind::NoDevice, "domain_attr.name", format!("\"{domain}\""), reason)
            .one_of(host.iter().map(|interface| format!("{} on {}", interface.name, interface.network())))
            .into()
    })
}
