//! A datagram endpoint. Nothing but the payload goes on the wire.

use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use fabric_core::log::Throttle;
use fabric_core::{Address, ErrorKind, Result};
use fabric_engine::DatagramSocket;
use fabric_engine::carrier::{Full, Payload};

use super::{Datagram, Datagrams, Purpose};
use crate::class::Class;
use crate::name::PairName;
use crate::obstacle::Obstacle;
use crate::open_port::OpenPort;
use crate::sys::IBV_WC_GRH;
use crate::{LinkLayer, NAME};

pub(crate) struct Socket {
    datagrams: Datagrams,
    _obstacle: Arc<Obstacle>,
}

impl Socket {
    pub fn open(open_port: &Arc<OpenPort>, class: Class) -> Result<Self> {
        let port = open_port.port()?;
        let purpose = Purpose { qkey: 0x7266_6302, max_len: port.mtu.bytes(), nonce: 0, always_routes: true, class };
        let datagrams = Datagrams::open(open_port, &port, purpose)?;
        Ok(Self { _obstacle: Obstacle::raise(datagrams.name, false)?, datagrams })
    }
}

/// The name that the sender of `datagram` has for itself.
fn sender(own: PairName, Datagram { completion, route, .. }: &Datagram<'_>) -> PairName {
    let is_ethernet = own.link_layer() == LinkLayer::Ethernet;
    let gid = match completion.wc_flags & IBV_WC_GRH {
        0 => [0; 16],
        // RoCE v2 over IPv4 leaves its own header in the second half, where the receiver's GID would be.
        _ if is_ethernet && route[24..] != own.gid => {
            Ipv4Addr::new(route[32], route[33], route[34], route[35]).to_ipv6_mapped().octets()
        }
        _ => std::array::from_fn(|index| route[8 + index]),
    };
    let lid = if is_ethernet { 0 } else { completion.slid };
    PairName { gid, qp_num: (completion.src_qp & 0xff_ffff).into(), lid: lid.into(), ..own }
}

impl DatagramSocket for Socket {
    fn name(&self) -> &'static str {
        NAME
    }

    fn address(&self) -> Address {
        self.datagrams.name.address()
    }

    fn send_to(&mut self, to: &Address, bytes: &[u8]) -> Result<(), Full> {
        static LINES: Throttle = Throttle::new();
        let payload = Payload { segments: &[bytes.into()], len: bytes.len() };
        // SAFETY: the bytes are borrowed for the call.
        let send = |name| unsafe { self.datagrams.send(&name, payload) };
        match PairName::read(ErrorKind::Invalid, "address", to).and_then(send) {
            Ok(true) => {}
            Ok(false) => return Err(Full),
            Err(error) => LINES.announce(format_args!("a datagram to {to} was lost: {error}")),
        }
        Ok(())
    }

    fn receive(&mut self) -> Option<(Address, &[u8])> {
        let own = self.datagrams.name;
        self.datagrams.receive().map(|datagram| (sender(own, &datagram).address(), datagram.payload))
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.datagrams.as_fd()
    }

    fn arm(&mut self) -> bool {
        self.datagrams.arm()
    }
}
