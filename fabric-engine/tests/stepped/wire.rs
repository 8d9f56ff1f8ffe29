//! A transport with no socket, clock or thread. A seed decides when it is full, how far each poll
//! gets, and in what pieces a payload arrives.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use fabric_core::provider::{Fabric, Provider};
use fabric_core::sync::{Bell, Deadline};
use fabric_core::{Address, AddressFormat, Descriptor, ErrorKind, FabricAttr, Fault, Info, Query, Result};
use fabric_engine::checkpoint::{Departure, Parking};
use fabric_engine::transport::{Full, Payload, PeerId, Route, SMALL_PAYLOAD_LEN, Sink, Ticket, Token};
use fabric_engine::{Alarm, Network, Transport};

use crate::world::{Body, Connection, Ending, Frame, Notice, Random, World, gather};

pub const COPY_MAX: usize = SMALL_PAYLOAD_LEN + 100;
pub const EAGER_MAX: usize = 20_000;

/// A provider whose transports keep their connections through a suspension.
#[derive(Clone)]
pub struct Wire(Arc<Mutex<World>>);

/// One whose transports are dropped for it.
#[derive(Clone)]
pub struct Parked(pub Wire);

impl Wire {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(World { random: Random(seed), connections: Vec::new(), is_present: Vec::new() })))
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Slips a frame into the stream from one node to another.
    pub fn forge(&self, from: usize, to: usize, header: Vec<u8>, payload: Vec<u8>) {
        let frame = Frame { header, len: payload.len(), body: Body::Copied(payload), delivered: None };
        self.world().connect(to, from).ends(to)[0].inbound.push_back(frame);
    }

    /// At the node that `address` names, or else at a new one.
    fn port(&self, address: Option<&Address>) -> Port {
        let is_present = &mut self.world().is_present;
        let node = address.map_or(is_present.len(), node_of);
        is_present.resize(is_present.len().max(node + 1), false);
        assert!(!std::mem::replace(&mut is_present[node], true));
        Port { wire: self.clone(), node, nodes: Vec::new(), fresh: false, ending: Ending::Dropped }
    }
}

pub fn address_of(node: usize) -> Address {
    Address::from_text(&format!("step://{node}"))
}

fn node_of(address: &Address) -> usize {
    address.as_text().unwrap()["step://".len()..].parse().unwrap()
}

macro_rules! provide {
    ($provider:ty, $transport:ty, $open:expr) => {
        impl Provider for $provider {
            fn name(&self) -> &str {
                "stepped"
            }

            fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
                let source = query.hints.and_then(|hints| hints.source.clone());
                Ok(vec![Info { addr_format: AddressFormat::STR, source, ..fabric_engine::offer(query) }])
            }

            unsafe fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
                let network = self.clone();
                Ok(fabric_engine::fabric(move |_| Ok(network.clone())))
            }
        }

        impl Network for $provider {
            type Transport = $transport;

            fn open(&self, info: &Info, _alarm: Alarm) -> Result<$transport> {
                $open(self.clone(), info.source.as_ref())
            }

            fn canonical(&self, address: &Address) -> Result<Address> {
                Ok(address.clone())
            }
        }
    };
}

provide!(Wire, Port, |wire: Wire, address| Ok(wire.port(address)));
provide!(Parked, Parking<Port>, |Parked(wire), address| {
    Parking::new(wire.port(address), move |address| Ok(wire.port(Some(address))))
});

pub struct Port {
    wire: Wire,
    node: usize,
    /// By the engine's number. The numbers are kept, as a real transport would keep them.
    nodes: Vec<Option<usize>>,
    /// The frame after an introduction must be accepted.
    fresh: bool,
    ending: Ending,
}

impl Drop for Port {
    fn drop(&mut self) {
        let mut world = self.wire.world();
        let was_killed = !world.is_present[self.node];
        world.remove(self.node, if was_killed { Ending::Drained } else { self.ending });
    }
}

impl Port {
    fn learn(&mut self, peer: PeerId, node: usize) {
        self.nodes.resize(self.nodes.len().max(peer.index() + 1), None);
        let former = self.nodes[peer.index()].replace(node);
        assert!(former.is_none_or(|former| former == node), "a number passed on that was not released");
    }

    fn with<R>(&self, peer: PeerId, work: impl FnOnce(&mut Connection) -> R) -> Option<R> {
        self.wire.world().find(self.node, (*self.nodes.get(peer.index())?)?).map(work)
    }

    fn put(&mut self, peer: PeerId, header: &[u8], len: usize, body: Body) -> Result<(), Full> {
        if !std::mem::take(&mut self.fresh) && self.wire.world().random.below(5) == 0 {
            return Err(Full);
        }
        let sent = self.with(peer, |connection| {
            if !connection.is_broken {
                connection.ends(self.node)[1].inbound.push_back(Frame {
                    header: header.into(),
                    body,
                    len,
                    delivered: None,
                });
            }
        });
        sent.expect("the peer has been introduced");
        Ok(())
    }

    fn serve(&self, connection: &mut Connection, peer: PeerId, random: &mut Random, sink: &mut impl Sink) {
        let is_broken = connection.is_broken;
        let [own, other] = connection.ends(self.node);
        for notice in std::mem::take(&mut own.notices) {
            match notice {
                Notice::Connected => sink.connected(peer),
                Notice::Released(token) => sink.released(token),
                Notice::Pull(token, exposure, room) => {
                    let source = other.exposed.iter().find(|(of, _)| of.0 == exposure).filter(|_| random.below(3) > 0);
                    let mut from = 0;
                    for (segment, (_, source)) in room.iter().filter_map(|segment| Some((segment, source?))) {
                        // SAFETY: the engine vouches for the room of a pull.
                        unsafe { segment.base.copy_from(gather(source, from, segment.len).as_ptr(), segment.len) };
                        from += segment.len;
                    }
                    sink.pulled(token, source.is_some());
                }
            }
        }
        for _ in 0..random.below(6) {
            if own.inbound.front_mut().is_some_and(|frame| step(frame, peer, random, sink))
                && let Some(Frame { body: Body::Lent(_, token), .. }) = own.inbound.pop_front()
            {
                other.notices.push(Notice::Released(token));
            }
        }
        if is_broken && own.inbound.is_empty() {
            own.has_left = true;
            sink.failed(peer, Fault::new(ErrorKind::ConnectionReset, "the wire was cut"));
        }
    }
}

/// Delivers the whole frame or a piece of it, and says whether that was its end.
fn step(frame: &mut Frame, peer: PeerId, random: &mut Random, sink: &mut impl Sink) -> bool {
    let Some(done) = frame.delivered else {
        if frame.len <= SMALL_PAYLOAD_LEN || random.below(3) == 0 {
            sink.deliver(peer, &frame.header, &frame.bytes(0, frame.len));
            return true;
        }
        sink.begin(peer, &frame.header, frame.len);
        frame.delivered = Some(0);
        return false;
    };
    let mut len = (1 + random.below(frame.len.min(30_000))).min(frame.len - done);
    if random.below(2) == 0 {
        sink.absorb(peer, &frame.bytes(done, len));
    } else {
        let room = sink.landing(peer);
        len = len.min(room.len);
        // SAFETY: a landing can be written.
        unsafe { room.base.copy_from(frame.bytes(done, len).as_ptr(), len) };
        sink.landed(peer, len);
    }
    frame.delivered = Some(done + len);
    done + len == frame.len
}

// SAFETY: it touches memory only where and while the engine has said that it may.
unsafe impl Transport for Port {
    fn address(&self) -> Address {
        address_of(self.node)
    }

    fn introduce(&mut self, peer: PeerId, address: &Address) -> Result<Route> {
        self.learn(peer, node_of(address));
        let mut world = self.wire.world();
        let connection = world.connect(self.node, node_of(address));
        if !connection.is_broken {
            connection.ends(self.node)[0].notices.push(Notice::Connected);
        }
        self.fresh = true;
        Ok(Route { name: "stepped", copy_max: COPY_MAX, eager_max: EAGER_MAX, connected: false })
    }

    unsafe fn send(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        assert!(payload.len <= COPY_MAX);
        self.put(peer, header, payload.len, Body::Copied(gather(payload.segments, 0, payload.len)))
    }

    unsafe fn lend(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>, token: Token) -> Result<(), Full> {
        self.put(peer, header, payload.len, Body::Lent(payload.segments.to_vec(), token))
    }

    fn reclaim(&mut self, peer: PeerId, token: Token) {
        self.with(peer, |connection| {
            let [own, other] = connection.ends(self.node);
            own.notices.retain(|notice| !matches!(notice, Notice::Released(released) if *released == token));
            let is_lent = |frame: &&mut Frame| matches!(frame.body, Body::Lent(_, lent) if lent == token);
            other.inbound.iter_mut().filter(is_lent).for_each(Frame::take_copy);
        });
    }

    unsafe fn expose(&mut self, peer: PeerId, payload: Payload<'_>, _: Descriptor, token: Token) -> Option<Ticket> {
        let is_willing = self.wire.world().random.below(2) == 0;
        let expose = |connection: &mut Connection| {
            (is_willing && !connection.is_broken).then(|| {
                let exposed = &mut connection.ends(self.node)[0].exposed;
                assert!(exposed.iter().all(|(other, _)| *other != token));
                exposed.push((token, payload.segments.to_vec()));
                Ticket::from_slice(&token.0.to_le_bytes())
            })
        };
        self.with(peer, expose).flatten()
    }

    fn conceal(&mut self, peer: PeerId, token: Token) {
        self.with(peer, |connection| connection.ends(self.node)[0].exposed.retain(|(other, _)| *other != token));
    }

    unsafe fn pull(&mut self, peer: PeerId, ticket: &[u8], room: Payload<'_>, _: Descriptor, token: Token) -> bool {
        let Ok(exposure) = ticket.try_into().map(u64::from_le_bytes) else { return false };
        let pull = Notice::Pull(token, exposure, room.segments.to_vec());
        self.with(peer, |connection| connection.ends(self.node)[0].notices.push(pull)).is_some()
    }

    fn poll(&mut self, sink: &mut impl Sink) {
        let wire = self.wire.clone();
        let mut world = wire.world();
        let World { random, connections, .. } = &mut *world;
        // A later connection with the same node waits for the end of the earlier.
        let mut served = Vec::new();
        for connection in connections {
            let Some(other) = connection.partner_of(self.node).filter(|other| !served.contains(other)) else {
                continue;
            };
            served.push(other);
            let known = self.nodes.iter().position(|&node| node == Some(other));
            let peer = known.map_or_else(|| sink.identify(&address_of(other)), |index| PeerId(index as u32));
            self.learn(peer, other);
            self.serve(connection, peer, random, sink);
        }
        world.prune();
    }

    fn flush(&mut self) {}

    fn disconnect(&mut self, peer: PeerId) {
        self.with(peer, |connection| {
            connection.cut(|_| 0);
            connection.ends(self.node)[0].has_left = true;
        });
    }

    fn release(&mut self, peer: PeerId) -> bool {
        let is_free = self.with(peer, |_| ()).is_none();
        self.nodes.get_mut(peer.index()).filter(|_| is_free).map(Option::take);
        is_free
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        static NEVER_RUNG: LazyLock<Bell> = LazyLock::new(|| Bell::new().unwrap());
        NEVER_RUNG.as_fd()
    }

    fn arm(&mut self) -> bool {
        false
    }

    fn await_room(&mut self, deadline: Deadline) -> bool {
        // Not every transport can wait.
        self.node.is_multiple_of(2) && self.wire.world().is_present[self.node] && !deadline.has_passed()
    }

    fn drain(&mut self, _deadline: Deadline) {
        self.ending = Ending::Drained;
    }

    fn suspend(&mut self, sink: &mut impl Sink) -> Result<Departure> {
        self.poll(sink);
        Ok(self.wire.world().random.pick(&[Departure::Done, Departure::Unfinished]))
    }
}
