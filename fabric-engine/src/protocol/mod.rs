//! The protocol of one endpoint. It has no lock, clock or socket: it is stepped from outside.

mod credit;
mod failure;
mod inbound;
mod initiate;
mod link;
mod native;
mod operation;
mod peers;
mod receive;
mod reports;
mod statistics;
mod target;
mod transmit;

use std::sync::Arc;

use fabric_core::sync::Deadline;
use fabric_core::{Address, Caps, Fault, Info};
use slab::Slab;

use link::Link;
use native::Native;
use operation::Operation;
use peers::Peers;
use receive::Inbox;
pub(crate) use reports::{Lane, LaneState, Reports};
use target::Target;

use crate::objects::{AddressTable, RegionSource};
use crate::transport::{PeerId, Transport};

/// One endpoint's protocol over its transport.
pub(crate) struct Engine<T> {
    link: Link<T>,
    state: State,
}

/// All that is not the transport, and so can be its sink.
struct State {
    peers: Peers,
    /// What this side has initiated, by the number that goes on the wire.
    operations: Slab<Operation>,
    max_operations: usize,
    inbox: Inbox,
    target: Target,
    native: Native,
    reports: Reports,
    /// The peers that have frames waiting to go.
    ready: Vec<PeerId>,
    chores: Vec<Chore>,
    /// Where the bytes go that nobody wants.
    waste: Vec<u8>,
}

/// What the sink needs from the transport, and cannot ask for while the transport is calling it.
enum Chore {
    Conceal(PeerId, u32),
    Disconnect(PeerId, Box<Fault>),
}

impl<T: Transport> Engine<T> {
    pub(crate) fn new(transport: T, info: &Info, regions: RegionSource) -> Self {
        let caps: Caps = info.caps.with_implied_directions();
        let state = State {
            peers: Peers::new(transport.address()),
            operations: Slab::new(),
            max_operations: info.tx.size,
            inbox: Inbox::new(caps, info.rx.size),
            target: Target::new(caps, regions, transport.atomic_unit()),
            native: Native::default(),
            reports: Reports::default(),
            ready: Vec::new(),
            chores: Vec::new(),
            waste: Vec::new(),
        };
        Self { link: Link::new(transport), state }
    }

    pub(crate) fn bind(&mut self, table: Arc<AddressTable>, reports: Reports) {
        self.state.peers.bind(table);
        self.state.reports = reports;
    }

    pub(crate) fn address(&self) -> Address {
        self.link.transport.address()
    }

    #[inline(always)]
    pub(crate) fn transport(&mut self) -> &mut T {
        &mut self.link.transport
    }

    pub(crate) fn min_multi_receive(&mut self) -> &mut usize {
        &mut self.state.inbox.min_multi_receive
    }

    /// Takes in what has arrived, and answers it.
    #[inline(always)]
    pub(crate) fn progress(&mut self) {
        self.link.transport.poll(&mut self.state);
        self.answer();
    }

    /// Sends at once whatever the last step has queued.
    #[inline(always)]
    fn answer(&mut self) {
        if !(self.state.ready.is_empty() & self.state.chores.is_empty()) {
            self.pump();
            self.link.transport.flush();
        }
    }

    /// Gets everything that was reported as sent out of the process.
    pub(crate) fn drain(&mut self, deadline: Deadline) {
        self.pump();
        let owes_answers = |state: &State| state.ready.iter().any(|&peer| !state.peers[peer].answers.is_empty());
        while owes_answers(&self.state) && self.link.transport.await_room(deadline) {
            self.pump();
        }
        self.link.transport.drain(deadline);
    }
}
