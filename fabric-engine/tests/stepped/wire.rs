//! A transport with no socket, clock or thread. A seed decides when it is full, how far each poll
//! gets, and in what pieces a payload arrives.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard};

use fabric_core::provider::{Fabric, Provider};
use fabric_core::sync::{Bell, Deadline};
use fabric_core::{Address, AddressFormat, Descriptor, ErrorKind, FabricAttr, Fault, Info, IoVec, Query, Result};
use fabric_engine::checkpoint::Parking;
use fabric_engine::transport::{Full, Payload, PeerId, Route, SMALL_PAYLOAD_LEN, Sink, Ticket, Token};
use fabric_engine::{Alarm, Network, Transport};

pub const COPY_MAX: usize = SMALL_PAYLOAD_LEN + 100;
pub const EAGER_MAX: usize = 20_000;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        ((mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb) >> 32) as usize % bound
    }
}

struct Frame {
    header: Vec<u8>,
    /// A lent payload is read only as it is delivered, so that an early completion shows.
    source: Vec<IoVec>,
    copy: Vec<u8>,
    len: usize,
    delivered: Option<usize>,
    loan: Option<Token>,
}

impl Frame {
    fn bytes(&self, from: usize, len: usize) -> Vec<u8> {
        if self.loan.is_none() {
            self.copy[from..][..len].to_vec()
        } else {
            gather(&self.source)[from..][..len].to_vec()
        }
    }
}

fn gather(segments: &[IoVec]) -> Vec<u8> {
    // SAFETY: the engine vouches for what it sends, lends or exposes.
    let bytes = |segment: &IoVec| unsafe { std::slice::from_raw_parts(segment.base, segment.len) };
    segments.iter().filter(|segment| segment.len > 0).map(bytes).collect::<Vec<_>>().concat()
}

enum Notice {
    Released(usize, Token),
    Connected(usize, PeerId),
    Pull(usize, Token, u64, Vec<IoVec>),
    Failed(usize),
}

impl Notice {
    /// The other node that it concerns.
    fn node(&self) -> usize {
        let (Self::Released(node, _) | Self::Connected(node, _) | Self::Pull(node, ..) | Self::Failed(node)) = self;
        *node
    }
}

pub struct World {
    random: Random,
    /// By sender and receiver.
    lanes: std::collections::BTreeMap<(usize, usize), VecDeque<Frame>>,
    notices: Vec<Vec<Notice>>,
    /// The nodes whose port has been dropped.
    absent: HashSet<usize>,
    /// By owner and token: the node that may pull it, and the memory.
    exposed: HashMap<(usize, u64), (usize, Vec<IoVec>)>,
}

#[derive(Clone)]
pub struct Wire(Arc<Mutex<World>>);

impl Wire {
    pub fn new(seed: u64) -> Self {
        let world = World {
            random: Random(seed),
            lanes: Default::default(),
            notices: Vec::new(),
            absent: HashSet::new(),
            exposed: HashMap::new(),
        };
        Self(Arc::new(Mutex::new(world)))
    }

    fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap()
    }

    /// Cuts two nodes apart: what was on its way is lost, and each hears that the other has failed.
    pub fn sever(&self, a: usize, b: usize) {
        self.world().sever(a, b, &[a, b]);
    }

    /// Slips a frame into the stream from one node to another.
    pub fn forge(&self, from: usize, to: usize, header: Vec<u8>, copy: Vec<u8>) {
        let frame = Frame { header, source: Vec::new(), len: copy.len(), copy, delivered: None, loan: None };
        self.world().lanes.entry((from, to)).or_default().push_back(frame);
    }

    pub fn exposures(&self) -> usize {
        self.world().exposed.len()
    }
}

impl World {
    fn sever(&mut self, a: usize, b: usize, told: &[usize]) {
        for (node, other) in [(a, b), (b, a)] {
            self.lanes.remove(&(node, other));
            self.exposed.retain(|key, exposure| (key.0, exposure.0) != (node, other));
            self.notices[node].retain(|notice| notice.node() != other);
            self.notices[node].extend(told.contains(&node).then_some(Notice::Failed(other)));
        }
    }
}

fn address_of(node: usize) -> Address {
    Address::from_text(&format!("step://{node}"))
}

impl Provider for Wire {
    fn name(&self) -> &str {
        "stepped"
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        Ok(vec![Info { addr_format: AddressFormat::STR, ..fabric_engine::offer(query) }])
    }

    fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
        let wire = self.clone();
        Ok(fabric_engine::fabric(move |_| Ok(wire.clone())))
    }
}

impl Network for Wire {
    type Transport = Parking<Port>;

    fn open(&self, _info: &Info, _alarm: Alarm) -> Result<Parking<Port>> {
        self.world().notices.push(Vec::new());
        let (wire, node) = (self.clone(), self.world().notices.len() - 1);
        let open = move || {
            wire.world().absent.remove(&node);
            Ok(Port { wire: wire.clone(), node, nodes: HashMap::new(), fresh: false, bell: Bell::new()? })
        };
        Parking::new(open()?, move |_| open())
    }

    fn canonical(&self, address: &Address) -> Result<Address> {
        Ok(address.clone())
    }
}

pub struct Port {
    wire: Wire,
    node: usize,
    nodes: HashMap<PeerId, usize>,
    /// The frame after an introduction must be accepted.
    fresh: bool,
    bell: Bell,
}

/// What was on its way is lost, in both directions.
impl Drop for Port {
    fn drop(&mut self) {
        let Ok(mut world) = self.wire.0.lock() else { return };
        world.absent.insert(self.node);
        for other in (0..world.notices.len()).filter(|&other| other != self.node) {
            let is_told = !world.absent.contains(&other);
            world.sever(self.node, other, is_told.then_some(other).as_slice());
        }
    }
}

impl Port {
    fn put(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>, loan: Option<Token>) -> Result<(), Full> {
        let (mut world, to) = (self.wire.world(), self.nodes[&peer]);
        let is_cut =
            world.notices[self.node].iter().any(|notice| matches!(notice, Notice::Failed(other) if *other == to));
        if is_cut || !std::mem::take(&mut self.fresh) && world.random.below(5) == 0 {
            return Err(Full);
        }
        let copy = if loan.is_none() { gather(payload.segments) } else { Vec::new() };
        let frame = Frame {
            header: header.to_vec(),
            source: payload.segments.to_vec(),
            copy,
            len: payload.len,
            delivered: None,
            loan,
        };
        world.lanes.entry((self.node, to)).or_default().push_back(frame);
        Ok(())
    }

    fn heed(&self, notice: Notice, world: &mut World, sink: &mut impl Sink) {
        match notice {
            Notice::Released(_, token) => sink.released(token),
            Notice::Connected(_, peer) => sink.connected(peer),
            Notice::Failed(other) => {
                let peer = sink.identify(&address_of(other));
                sink.failed(peer, Fault::new(ErrorKind::ConnectionReset, "the wire was cut"));
            }
            Notice::Pull(_, token, ..) if world.random.below(3) == 0 => sink.pulled(token, false),
            Notice::Pull(owner, token, exposure, room) => {
                let mut bytes = &gather(&world.exposed[&(owner, exposure)].1)[..];
                for segment in room {
                    // SAFETY: the engine vouches for the room of a pull.
                    unsafe { segment.base.copy_from(bytes[..segment.len].as_ptr(), segment.len) };
                    bytes = &bytes[segment.len..];
                }
                sink.pulled(token, true);
            }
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
    let mut len = (1 + random.below(30_000)).min(frame.len - done);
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
        self.nodes.insert(peer, address.as_text().unwrap()["step://".len()..].parse().unwrap());
        let (mut world, other) = (self.wire.world(), self.nodes[&peer]);
        let notice = if world.absent.contains(&other) { Notice::Failed(other) } else { Notice::Connected(other, peer) };
        world.notices[self.node].push(notice);
        self.fresh = true;
        Ok(Route { name: "stepped", copy_max: COPY_MAX, eager_max: EAGER_MAX, connected: false })
    }

    unsafe fn send(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        assert!(payload.len <= COPY_MAX);
        self.put(peer, header, payload, None)
    }

    unsafe fn lend(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>, token: Token) -> Result<(), Full> {
        self.put(peer, header, payload, Some(token))
    }

    fn reclaim(&mut self, peer: PeerId, token: Token) {
        let mut world = self.wire.world();
        world.notices[self.node]
            .retain(|notice| !matches!(notice, Notice::Released(_, released) if *released == token));
        for frame in world
            .lanes
            .entry((self.node, self.nodes[&peer]))
            .or_default()
            .iter_mut()
            .filter(|frame| frame.loan == Some(token))
        {
            (frame.copy, frame.loan) = (gather(&frame.source), None);
        }
    }

    unsafe fn expose(
        &mut self,
        peer: PeerId,
        payload: Payload<'_>,
        _descriptor: Descriptor,
        token: Token,
    ) -> Option<Ticket> {
        let mut world = self.wire.world();
        (world.random.below(2) == 0).then(|| {
            assert!(
                world.exposed.insert((self.node, token.0), (self.nodes[&peer], payload.segments.to_vec())).is_none()
            );
            Ticket::from_slice(&token.0.to_le_bytes())
        })
    }

    fn conceal(&mut self, _peer: PeerId, token: Token) {
        self.wire.world().exposed.remove(&(self.node, token.0));
    }

    unsafe fn pull(
        &mut self,
        peer: PeerId,
        ticket: &[u8],
        room: Payload<'_>,
        _descriptor: Descriptor,
        token: Token,
    ) -> bool {
        let (mut world, owner) = (self.wire.world(), self.nodes[&peer]);
        let exposure = ticket
            .try_into()
            .map(u64::from_le_bytes)
            .ok()
            .filter(|&exposure| world.exposed.contains_key(&(owner, exposure)));
        exposure
            .map(|exposure| world.notices[self.node].push(Notice::Pull(owner, token, exposure, room.segments.to_vec())))
            .is_some()
    }

    fn poll(&mut self, sink: &mut impl Sink) {
        let world = &mut *self.wire.world();
        for notice in std::mem::take(&mut world.notices[self.node]) {
            self.heed(notice, world, sink);
        }
        for (&(from, _), lane) in world.lanes.iter_mut().filter(|(ends, _)| ends.1 == self.node) {
            let peer = sink.identify(&address_of(from));
            for _ in 0..world.random.below(6) {
                if lane.front_mut().is_some_and(|frame| step(frame, peer, &mut world.random, sink)) {
                    world.notices[from].extend(
                        lane.pop_front().and_then(|frame| frame.loan).map(|token| Notice::Released(self.node, token)),
                    );
                }
            }
        }
    }

    fn flush(&mut self) {}

    fn disconnect(&mut self, peer: PeerId) {
        // In these tests only node 0 forges frames, and it may never have been introduced.
        let other = self.nodes.get(&peer).copied().unwrap_or(0);
        self.wire.world().sever(self.node, other, &[other]);
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    fn arm(&mut self) -> bool {
        false
    }

    fn drain(&mut self, _deadline: Deadline) {}
}
