//! Datagram endpoints, which are plain UDP sockets.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use crate::TcpNetwork;
use fabric_core::log::Throttle;
use fabric_core::provider::{Fabric, Provider};
use fabric_core::settings::Setting;
use fabric_core::sync::Unshared;
use fabric_core::{Address, EndpointType, FabricAttr, Info, Progress, Protocol, Query, Result};
use fabric_engine::DatagramSocket;
use fabric_engine::carrier::Full;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, RecvFlags, SendFlags};

use crate::network::seen_from;
use crate::settings::Family;
use crate::{Tcp, discovery};

const NAME: &str = "udp";
/// Upstream layers reliable endpoints over its datagrams. These go over TCP.
const RELIABLE: &str = "udp;ofi_rxd";

/// What IPv4 can carry. Above the path's MTU it is fragmented.
const MAX_DATAGRAM_LEN: usize = 65_507;

/// The datagram endpoints of [`Tcp`], under libfabric's name for them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Udp;

impl Provider for Udp {
    fn name(&self) -> &str {
        NAME
    }

    fn aliases(&self) -> &[&str] {
        &[RELIABLE]
    }

    fn is_listed_as(&self, alias: &str) -> bool {
        alias == RELIABLE
    }

    fn adapt(&self, name: &str, offer: &mut Info) -> bool {
        if name.eq_ignore_ascii_case(RELIABLE) {
            offer.endpoint.protocol = Protocol::RXD;
            return offer.endpoint.kind == EndpointType::RDM;
        }
        offer.domain.data_progress = Progress::AUTO;
        offer.endpoint.kind == EndpointType::DGRAM
    }

    fn settings(&self) -> Vec<&'static Setting> {
        Tcp.settings()
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        discovery::offers_of(Family::Udp, query)
    }

    unsafe fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
        Ok(fabric_engine::fabric(TcpNetwork::new))
    }
}

/// States the limits of UDP in a datagram endpoint's offer.
pub(crate) fn describe(offer: &mut Info) {
    (offer.endpoint.protocol, offer.endpoint.protocol_version) = (Protocol::UDP, 0);
    (offer.endpoint.max_msg_size, offer.domain.cq_data_size) = (MAX_DATAGRAM_LEN, 0);
}

pub(crate) struct UdpSocket {
    socket: Unshared,
    name: SocketAddr,
    room: Vec<u8>,
}

impl UdpSocket {
    pub(crate) fn new(socket: Unshared, name: SocketAddr) -> Self {
        Self { socket, name, room: vec![0; u16::MAX.into()] }
    }
}

impl DatagramSocket for UdpSocket {
    fn name(&self) -> &'static str {
        NAME
    }

    fn address(&self) -> Address {
        self.name.into()
    }

    fn send_to(&mut self, to: &Address, bytes: &[u8]) -> Result<(), Full> {
        static LINES: Throttle = Throttle::new();
        let send = |to| retry_on_intr(|| net::sendto(&self.socket, bytes, SendFlags::NOSIGNAL, &to));
        match to.as_socket().ok_or(Errno::AFNOSUPPORT).and_then(send) {
            Ok(_) => {}
            Err(Errno::AGAIN | Errno::NOBUFS) => return Err(Full),
            Err(errno) => LINES.announce(format_args!("a datagram to {to} was lost: {errno}")),
        }
        Ok(())
    }

    fn receive(&mut self) -> Option<(Address, &[u8])> {
        let (len, _, from) =
            retry_on_intr(|| net::recvfrom(&self.socket, &mut self.room[..], RecvFlags::empty())).ok()?;
        Some((seen_from(self.name, from?.try_into().ok()?).into(), &self.room[..len]))
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// A checkpointer can save the socket as it is.
    fn suspend(&mut self) -> Result<()> {
        Ok(())
    }
}
