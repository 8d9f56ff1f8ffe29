//! The transports that reach only some peers, and are used for those.

use fabric_core::{Address, ErrorKind, Fault, Result};
use fabric_engine::Transport;
use fabric_engine::checkpoint::Parking;
use fabric_engine::transport::{PeerId, Route, Sink};
use prov_shm::ShmTransport;
use prov_verbs::{Unreached, VerbsTransport};

/// A transport that is tried first for each peer.
pub trait Preferred: Transport {
    /// What a log calls it.
    const NAME: &str;

    /// Whether it may find out only later that it does not reach a peer.
    const MAY_GIVE_UP: bool = false;

    /// As [`Transport::introduce`], where an error sends the peer the other way.
    fn reach(&mut self, peer: PeerId, address: &Address) -> Result<Route>;

    /// Polls, and says whether a transport with no peers should look for its first. That is so at
    /// least once in each tick of the kernel's clock, for which `last_look` may be used.
    fn poll_and_tell(&mut self, sink: &mut impl Sink, last_look: &mut i64) -> bool;

    /// Polls, leaving nothing out.
    fn poll_thoroughly(&mut self, sink: &mut impl Sink);

    /// The next peer that it has given up.
    #[inline(always)]
    fn take_unreached(&mut self) -> Option<Unreached> {
        None
    }
}

impl Preferred for ShmTransport {
    const NAME: &str = "shared memory";

    fn reach(&mut self, peer: PeerId, address: &Address) -> Result<Route> {
        Self::reach(self, peer, address)
    }

    #[inline(always)]
    fn poll_and_tell(&mut self, sink: &mut impl Sink, _last_look: &mut i64) -> bool {
        Self::poll_and_tell(self, sink)
    }

    fn poll_thoroughly(&mut self, sink: &mut impl Sink) {
        Self::poll_thoroughly(self, sink);
    }
}

impl Preferred for Parking<VerbsTransport> {
    const NAME: &str = "verbs";
    const MAY_GIVE_UP: bool = true;

    fn reach(&mut self, peer: PeerId, address: &Address) -> Result<Route> {
        if address.as_socket().is_some_and(|socket| socket.ip().is_loopback()) {
            return Err(Fault::new(ErrorKind::NetworkUnreachable, "loopback has no RDMA port").into());
        }
        self.introduce(peer, address)
    }

    #[inline(always)]
    fn poll_and_tell(&mut self, sink: &mut impl Sink, last_look: &mut i64) -> bool {
        self.poll(sink);
        let tick = fabric_core::system::tick();
        std::mem::replace(last_look, tick) != tick
    }

    fn poll_thoroughly(&mut self, sink: &mut impl Sink) {
        self.poll(sink);
    }

    #[inline(always)]
    fn take_unreached(&mut self) -> Option<Unreached> {
        self.take_dropped(|verbs| verbs.take_unreached().map(|unreached| (unreached.peer, unreached)))
    }
}
