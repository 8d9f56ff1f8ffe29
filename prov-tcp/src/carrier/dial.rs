//! Connecting, and the addresses that connections come from.

use std::net::SocketAddr;

use fabric_core::suspension::job;
use fabric_core::sync::Unshared;
use fabric_core::{Address, ErrorKind, Fault, Result};
use fabric_engine::carrier::{Cause, End};
use rustix::io::Errno;

use super::TcpCarrier;
use super::connection::{Connection, State};
use crate::discovery::resolve::socket_address;
use crate::socket;

impl TcpCarrier {
    pub(super) fn reserve_name(&mut self, source: Option<&Address>) -> Result<SocketAddr> {
        let source = source.map(|source| socket_address(ErrorKind::Invalid, "src_addr", source)).transpose()?;
        let mut wanted = source.filter(|source| !source.ip().is_unspecified()).unwrap_or(self.name);
        wanted.set_port(source.map_or(0, |source| source.port()));
        let refusal = |errno| Fault::system(format!("cannot bind to {wanted}"), errno);
        // The kernel lets sockets that do not listen share a port.
        if self.reserved.contains_key(&wanted) {
            return Err(refusal(Errno::ADDRINUSE).into());
        }
        let socket = socket::bind_source(wanted).map_err(refusal)?;
        let name = socket::local_address(&socket).map_err(refusal)?;
        self.reserved.insert(name, socket);
        Ok(name)
    }

    pub(super) fn start_connecting(
        &mut self,
        to: &Address,
        from: Option<SocketAddr>,
        worker: u8,
    ) -> Result<usize, Box<End>> {
        let Some(to) = to.as_socket() else {
            return Err(End::new(Cause::Refused, Fault::value(ErrorKind::Invalid, "address", to, "is no IP address")));
        };
        let socket = self.connect(to, from).map_err(|errno| cannot_connect(to, errno))?;
        let key = self.insert(Connection::dialled(socket, to)).map_err(|errno| cannot_connect(to, errno))?;
        self.connections[key].outbound.call_worker(worker);
        // Within a host it has mostly finished already.
        self.finish_connecting(key);
        Ok(key)
    }

    fn connect(&mut self, to: SocketAddr, from: Option<SocketAddr>) -> Result<Unshared, Errno> {
        let (to, from) = (job::present_address(to), from.map(job::present_address));
        let (source, timeout) = (from.unwrap_or(job::present_address(self.name)), self.peer_timeout);
        let connect = |socket| socket::connect(socket, source, to, timeout);
        if from.is_some() && source.is_ipv4() == to.is_ipv4() {
            let bound = self.reserved.remove(&source).map_or_else(|| socket::bind_source(source), Ok);
            // Someone may have taken the port, or an earlier connection may linger on it.
            match bound.and_then(connect).or_else(|_| socket::open_toward(to, from).and_then(connect)) {
                // A loopback address leads to no other host.
                Err(Errno::INVAL) => {}
                outcome => return outcome,
            }
        }
        // Rules that route by source then choose the endpoint's interface. Without them nothing is lost.
        let interface = Some(source).filter(|source| !source.ip().is_loopback() && !to.ip().is_loopback());
        socket::open_toward(to, interface).and_then(connect)
    }

    /// Finds out how far a connection that was dialled has come.
    #[cold]
    pub(super) fn finish_connecting(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        let (outcome, remote) = (socket::write(&connection.socket, &[]), connection.remote);
        match outcome {
            Err(Errno::AGAIN) => self.watch_for_room(key),
            // TCP can connect a socket to itself when nobody listens on a local port.
            Ok(_) if socket::local_address(&connection.socket) == Ok(job::present_address(remote)) => {
                let _ = rustix::net::connect_unspec(&connection.socket);
                self.stop(key, cannot_connect(remote, Errno::CONNREFUSED));
            }
            // Only a connection that was taken can be reset.
            Ok(_) | Err(Errno::CONNRESET | Errno::PIPE) => {
                (connection.state, connection.is_new) = (State::Open, true);
                self.note_news(key);
                if let Err(errno) = outcome {
                    self.stop(key, self.end_of(key, Some(errno)));
                }
            }
            Err(errno) => self.stop(key, cannot_connect(remote, errno)),
        }
    }
}

fn cannot_connect(address: SocketAddr, errno: Errno) -> Box<End> {
    let fault = Fault::system(format!("cannot connect to the peer at {address}"), errno);
    match errno {
        Errno::CONNREFUSED => {
            End::new(Cause::Refused, fault.remedy("check that the peer has started and has not exited"))
        }
        // The last is epoll's limit on watches.
        Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC => End::new(Cause::Shortage, fault),
        Errno::INVAL | Errno::AFNOSUPPORT => End::new(Cause::Fatal, fault),
        _ => {
            let remedy = "check routes and firewalls, or set FI_TCP_IFACE to an interface that both hosts share";
            End::new(Cause::Unreachable, fault.remedy(remedy))
        }
    }
}
