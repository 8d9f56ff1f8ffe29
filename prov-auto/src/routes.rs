//! Which transport each peer uses, and the sink that finds out.

use fabric_core::{Address, Fault, IoVec};
use fabric_engine::native::DeviceOutcome;
use fabric_engine::transport::{PeerId, Route, Sink, Token};

/// One of the two transports. The local one is the one that is preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Local,
    Remote,
}

/// The transports that know a peer.
///
/// Two peers choose alike, unless one was short of something that shared memory needs, or called
/// while the other was opening. Each direction then keeps to its own transport.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ways {
    pub sends_remotely: bool,
    pub local: bool,
    pub remote: bool,
}

#[derive(Default)]
pub(crate) struct Routes {
    ways: Vec<Ways>,
    /// How many peers the remote transport knows.
    pub remote_peers: usize,
    /// Peers that both transports know and one has reported. The engine has not been told yet.
    pub half_failed: Vec<(PeerId, Fault)>,
}

impl Routes {
    #[inline(always)]
    pub fn of(&self, peer: PeerId) -> Ways {
        self.ways.get(peer.index()).copied().unwrap_or_default()
    }

    pub fn note(&mut self, peer: PeerId, side: Side) {
        self.ways.resize(self.ways.len().max(peer.index() + 1), Ways::default());
        let ways = &mut self.ways[peer.index()];
        match side {
            Side::Local => ways.local = true,
            Side::Remote => self.remote_peers += usize::from(!std::mem::replace(&mut ways.remote, true)),
        }
    }

    pub fn choose(&mut self, peer: PeerId, side: Side) {
        self.note(peer, side);
        self.ways[peer.index()].sends_remotely = side == Side::Remote;
    }

    /// The local transport has given the peer up without ever reaching it, or has released it.
    pub fn forget_locally(&mut self, peer: PeerId) {
        self.ways.get_mut(peer.index()).into_iter().for_each(|ways| ways.local = false);
    }

    pub fn forget(&mut self, peer: PeerId) -> Ways {
        let ways = self.ways.get_mut(peer.index()).map(std::mem::take).unwrap_or_default();
        self.remote_peers -= usize::from(ways.remote);
        ways
    }
}

/// Passes everything on to the engine's sink, and notes which peers come and go by one side.
pub(crate) struct Witness<'a, S, const REMOTE: bool> {
    sink: &'a mut S,
    routes: &'a mut Routes,
    /// Whether anything was reported.
    pub heard: bool,
}

impl<'a, S: Sink, const REMOTE: bool> Witness<'a, S, REMOTE> {
    const SIDE: Side = if REMOTE { Side::Remote } else { Side::Local };

    #[inline(always)]
    pub fn new(sink: &'a mut S, routes: &'a mut Routes) -> Self {
        Self { sink, routes, heard: false }
    }

    #[inline(always)]
    fn sink(&mut self) -> &mut S {
        self.heard = true;
        self.sink
    }

    /// A successor's frames may follow a failure without another `identify`.
    #[inline(always)]
    fn sink_for(&mut self, peer: PeerId) -> &mut S {
        if REMOTE && !self.routes.of(peer).remote {
            self.routes.note(peer, Side::Remote);
        }
        self.sink()
    }
}

// SAFETY: a landing is the inner sink's.
#[warn(clippy::missing_trait_methods)]
unsafe impl<S: Sink, const REMOTE: bool> Sink for Witness<'_, S, REMOTE> {
    fn identify(&mut self, address: &Address) -> PeerId {
        let peer = self.sink().identify(address);
        self.routes.note(peer, Self::SIDE);
        peer
    }

    #[inline(always)]
    fn deliver(&mut self, peer: PeerId, header: &[u8], payload: &[u8]) {
        self.sink_for(peer).deliver(peer, header, payload);
    }

    fn begin(&mut self, peer: PeerId, header: &[u8], len: usize) {
        self.sink_for(peer).begin(peer, header, len);
    }

    fn absorb(&mut self, peer: PeerId, bytes: &[u8]) {
        self.sink().absorb(peer, bytes);
    }

    fn landing(&mut self, peer: PeerId) -> IoVec {
        self.sink().landing(peer)
    }

    fn landed(&mut self, peer: PeerId, len: usize) {
        self.sink().landed(peer, len);
    }

    fn released(&mut self, token: Token) {
        self.sink().released(token);
    }

    fn pulled(&mut self, token: Token, succeeded: bool) {
        self.sink().pulled(token, succeeded);
    }

    fn transacted(&mut self, token: Token, outcome: DeviceOutcome) {
        self.sink().transacted(token, outcome);
    }

    fn rerouted(&mut self, peer: PeerId, route: Route) {
        self.sink().rerouted(peer, route);
    }

    fn connected(&mut self, peer: PeerId) {
        self.sink().connected(peer);
    }

    fn parted(&mut self, peer: PeerId) {
        self.sink().parted(peer);
    }

    fn outdated(&mut self, peer: PeerId) {
        self.sink().outdated(peer);
    }

    fn failed(&mut self, peer: PeerId, fault: Fault) {
        let ways = self.routes.of(peer);
        let other_side_knows_it = if REMOTE { ways.local } else { ways.remote };
        if self.routes.half_failed.iter().any(|(other, _)| *other == peer) {
            return;
        }
        if other_side_knows_it {
            self.routes.half_failed.push((peer, fault));
        } else {
            self.routes.forget(peer);
            self.sink().failed(peer, fault);
        }
    }
}
