//! A carrier with no socket, clock or thread. A seed decides when it is full, how far each poll gets,
//! and in what pieces a payload arrives.

use std::cell::RefCell;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use fabric_core::provider::{Fabric, Provider};
use fabric_core::sync::Bell;
use fabric_core::{
    Address, AddressFormat, CompletionQueue, Descriptor, Entries, ErrorKind, FabricAttr, Fault, Info, Query, Result,
};
use fabric_engine::carrier::{
    self, Calls, Cause, ConnectionId, Full, Payload, Properties, RemoteMemory, Rkey, SMALL_PAYLOAD_LEN, Salvage, Sink,
    Token,
};
use fabric_engine::{Carrier, Network, Rail, Routes, Simulation, Timer};
use slab::Slab;

use crate::world::{Body, End, Frame, Piece, Random, World, gather, node_of, rail_address};

pub const COPY_MAX: usize = SMALL_PAYLOAD_LEN + 100;
pub const EAGER_MAX: usize = 20_000;

#[derive(Clone)]
pub struct Wire {
    world: Arc<Mutex<World>>,
    /// Like tcp and shm, or else like a device.
    pub retains: bool,
}

thread_local!(static QUEUES: RefCell<Vec<Weak<CompletionQueue>>> = Default::default());

/// The endpoint of this queue polls while another one closes.
pub fn keep_running(queue: &Arc<CompletionQueue>) {
    QUEUES.with_borrow_mut(|queues| {
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Arc::downgrade(queue));
    });
}

/// The engine's view of the world. Its own lock is held while a carrier calls the sink.
struct Clock(Wire, RefCell<Random>, bool);

thread_local!(static NOW: std::cell::Cell<(Instant, Duration)> = std::cell::Cell::new((Instant::now(), Duration::ZERO)));

impl Simulation for Clock {
    fn now(&self) -> Instant {
        NOW.get().0
    }

    fn nonce(&self) -> u64 {
        self.1.borrow_mut().next().max(1)
    }

    fn has_default_keys(&self) -> bool {
        self.2
    }

    /// Each wait is a little longer than the last, so that a timeout comes in a few hundred.
    fn wait(&self) {
        let (now, stride) = NOW.get();
        if stride == Duration::MAX {
            return NOW.set((now + Duration::from_secs(1000), stride));
        }
        self.0.pass(stride);
        NOW.set((NOW.get().0, (stride + stride / 32 + Duration::from_micros(10)).min(Duration::from_secs(5))));
        for queue in QUEUES.with_borrow(Clone::clone).iter().filter_map(Weak::upgrade) {
            _ = queue.read(&mut Entries::new(&mut []));
        }
    }
}

impl Wire {
    /// This thread's endpoints live by the wire's clock from now on.
    pub fn new(seed: u64) -> Self {
        Self::with_keys(seed, true)
    }

    /// Without the default keys anyone is admitted, as on a carrier that checks its callers' user.
    pub fn with_keys(seed: u64, has_default_keys: bool) -> Self {
        let wire = Self { world: Arc::new(Mutex::new(World::new(seed))), retains: seed.is_multiple_of(2) };
        NOW.set((wire.world().now, Duration::ZERO));
        fabric_engine::simulate(Some(Rc::new(Clock(wire.clone(), RefCell::new(Random(seed << 1)), has_default_keys))));
        wire
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn pass(&self, time: Duration) {
        self.world().now += time;
        NOW.set((self.world().now, Duration::ZERO));
    }

    /// Ends a node's process, and then has `close` drop what it had while the world stands still.
    pub fn kill(&self, node: usize, close: impl FnOnce()) {
        self.world().kill(node);
        NOW.set((NOW.get().0, Duration::MAX));
        close();
        self.pass(Duration::ZERO);
    }

    /// Slips a frame into what one node sends to another. Returns whether they have a connection.
    pub fn forge(&self, from: usize, to: usize, header: Vec<u8>, payload: Vec<u8>) -> bool {
        let mut world = self.world();
        let Some((number, side)) = world.between(from, to).pop() else { return false };
        world.get(number).ends[side].frames.push(Frame { header, len: payload.len(), body: Body::Copied(payload) });
        true
    }
}

/// Lets time pass on this thread's wire, if it has one.
pub fn tick() {
    let (now, stride) = NOW.get();
    NOW.set((now + Duration::from_micros(200), stride));
}

impl Provider for Wire {
    fn name(&self) -> &str {
        "stepped"
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        let source = query.hints.and_then(|hints| hints.source.clone());
        Ok(vec![Info { addr_format: AddressFormat::SOCKADDR_IN, source, ..fabric_engine::offer(query) }])
    }

    unsafe fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
        let network = self.clone();
        Ok(fabric_engine::fabric(move |_| Ok(network.clone())))
    }
}

impl Network for Wire {
    /// At the node that the source names, or else at a new one.
    fn open(&self, info: &Info, _timer: Timer) -> Result<Routes> {
        let mut world = self.world();
        let node = info.source.as_ref().map_or(world.hosts.len(), node_of);
        assert!(world.host(node).calls.replace(Calls::Accept).is_none());
        let (life, rails) = (world.host(node).life, world.rails);
        drop(world);
        let port = |rail| Port { wire: self.clone(), node, rail, life, connections: Slab::new() };
        let describe = |number: usize| {
            let mut rail = Rail::new(format!("rail{number}"));
            // The last is much faster on some nodes.
            let speed = if number + 1 == rails && !node.is_multiple_of(3) { 100 } else { 10 };
            (rail.prefix_len, rail.speed, rail.is_chosen) = (16, speed, true);
            rail
        };
        let mut routes = Routes::new(port(0));
        (1..rails).for_each(|rail| routes.add_rail(port(rail), describe(rail)));
        Ok(if rails > 1 { routes.on_rail(describe(0)) } else { routes })
    }

    fn canonical(&self, address: &Address) -> Result<Address> {
        let fault = || Fault::value(ErrorKind::Invalid, "address", address, "is not on the wire").into();
        address.as_socket().filter(|socket| socket.is_ipv4()).map(Address::from).ok_or_else(fault)
    }
}

pub struct Port {
    wire: Wire,
    node: usize,
    rail: usize,
    life: usize,
    connections: Slab<Handle>,
}

#[derive(Clone, Copy)]
struct Handle {
    number: usize,
    side: usize,
    is_open: bool,
}

impl Drop for Port {
    fn drop(&mut self) {
        if let Some(mut world) = self.world() {
            world.kill(self.node);
        }
    }
}

impl Port {
    /// `None` once its process has been killed.
    fn world(&self) -> Option<MutexGuard<'_, World>> {
        let mut world = self.wire.world();
        world.now = world.now.max(if NOW.get().1 == Duration::MAX { world.now } else { NOW.get().0 });
        (world.host(self.node).life == self.life).then_some(world)
    }

    /// Works on this end of a connection, and the other.
    fn with<R>(&self, id: ConnectionId, work: impl FnOnce([&mut End; 2]) -> R) -> Option<R> {
        let Handle { number, side, .. } = self.connections[id.index()];
        Some(work(self.world()?.get(number).ends.get_disjoint_mut([side, 1 - side]).unwrap()))
    }

    fn put(&mut self, id: ConnectionId, header: &[u8], len: usize, body: Body) -> Result<(), Full> {
        let mut world = self.world().ok_or(Full)?;
        let Handle { number, side, .. } = self.connections[id.index()];
        world.run(number);
        let is_full = world.random.below(5) == 0;
        let connection = world.get(number);
        let end = &mut connection.ends[side];
        let is_lending = end.frames.iter().skip(end.moved.0).any(|frame| matches!(frame.body, Body::Lent(..)));
        if is_full || !connection.is_open || end.cause.is_some() || is_lending && matches!(body, Body::Copied(_)) {
            return Err(Full);
        }
        end.frames.push(Frame { header: header.into(), body, len });
        Ok(())
    }
}

/// Reports some of what has come by a connection.
fn serve(world: &mut World, id: ConnectionId, Handle { number, side, .. }: Handle, sink: &mut impl Sink) {
    let World { random, connections, arrived, .. } = world;
    let [own, other] = connections[number].as_mut().unwrap().ends.get_disjoint_mut([side, 1 - side]).unwrap();
    // A loan ends when it has left, or for every other frame when it has been read.
    for (index, frame) in own.frames.iter_mut().enumerate().take(own.moved.0) {
        if let Body::Lent(_, token) = frame.body
            && (index % 2 == 0 || index < other.read.0)
        {
            frame.body = Body::Copied(frame.bytes(0, frame.len));
            sink.released(id, token);
        }
    }
    for (token, exposure, room) in std::mem::take(&mut own.pulls) {
        let source = other.exposed.iter().find(|(of, _)| of.0 == exposure).filter(|_| random.below(3) > 0);
        let mut from = 0;
        for (segment, (_, source)) in room.iter().filter_map(|segment| Some((segment, source?))) {
            // SAFETY: the engine vouches for the room of a pull.
            unsafe { segment.base.copy_from(gather(source, from, segment.len).as_ptr(), segment.len) };
            from += segment.len;
        }
        sink.pulled(token, source.is_some());
    }
    // tcp asks for a landing before it knows whether anything has come.
    if own.read.1.is_some() && own.inbound.is_empty() {
        sink.landing(id);
    }
    for _ in 0..random.below(8) {
        let Some(piece) = own.inbound.pop_front() else { break };
        let done = match piece {
            Piece::Whole(header, payload) => {
                sink.deliver(id, &header, &payload);
                None
            }
            Piece::Begin(header, len) => {
                sink.begin(id, &header, len);
                Some(0)
            }
            Piece::More(bytes) => {
                if random.below(2) == 0 {
                    sink.absorb(id, &bytes)
                } else {
                    land(id, &bytes, sink)
                }
                let len = other.frames.get(own.read.0).map(|frame| frame.len);
                own.read.1.map(|done| done + bytes.len()).filter(|&done| Some(done) != len)
            }
        };
        // The last word of a message's header is its CQ data.
        if let (None, Some(data)) = (done, other.frames.get(own.read.0).and_then(|frame| frame.header.last_chunk())) {
            arrived.insert(u64::from_le_bytes(*data));
        }
        own.read = (own.read.0 + usize::from(done.is_none()), done);
    }
    if let Some(cause) = own.cause.filter(|_| own.inbound.is_empty()) {
        let kind = match cause {
            Cause::Refused => ErrorKind::ConnectionRefused,
            Cause::Silent | Cause::Unreachable => ErrorKind::TimedOut,
            _ => ErrorKind::ConnectionReset,
        };
        own.is_reported = true;
        sink.ended(id, carrier::End::new(cause, Fault::new(kind, "the wire was cut")));
    }
}

fn land(id: ConnectionId, mut bytes: &[u8], sink: &mut impl Sink) {
    while !bytes.is_empty() {
        let room = sink.landing(id);
        let len = room.len.min(bytes.len());
        // SAFETY: a landing can be written.
        unsafe { room.base.copy_from(bytes.as_ptr(), len) };
        sink.landed(id, len);
        bytes = &bytes[len..];
    }
}

// SAFETY: it touches memory only where and while the engine has said that it may.
unsafe impl Carrier for Port {
    fn address(&self) -> Address {
        if self.rail > 0 { rail_address(self.rail, self.node).into() } else { self.wire.world().name(self.node) }
    }

    fn properties(&self) -> Properties {
        let (retains, needs_confirmation) = (self.wire.retains, !self.wire.retains && self.node.is_multiple_of(2));
        Properties {
            copy_max: COPY_MAX,
            eager_max: EAGER_MAX,
            retains,
            needs_confirmation,
            resets_on_input: retains && self.node.is_multiple_of(2),

            ..Properties::new("stepped")
        }
    }

    fn dial(&mut self, to: &Address, _from: Option<&Address>) -> Result<ConnectionId, Box<carrier::End>> {
        let killed =
            || carrier::End::new(Cause::Refused, Fault::new(ErrorKind::ConnectionRefused, "this side was killed"));
        let number = self.world().ok_or_else(killed)?.dial((self.node, self.rail), to);
        Ok(ConnectionId(self.connections.insert(Handle { number, side: 0, is_open: false }) as u32))
    }

    unsafe fn send(&mut self, id: ConnectionId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        assert!(payload.len <= COPY_MAX);
        self.put(id, header, payload.len, Body::Copied(gather(payload.segments, 0, payload.len)))
    }

    unsafe fn lend(&mut self, id: ConnectionId, header: &[u8], payload: Payload<'_>, token: Token) -> Result<(), Full> {
        self.put(id, header, payload.len, Body::Lent(payload.segments.to_vec(), token))
    }

    unsafe fn lend_lazily(
        &mut self,
        id: ConnectionId,
        header: &[u8],
        payload: Payload<'_>,
        token: Token,
    ) -> Result<(), Full> {
        // SAFETY: the contract is the same.
        if payload.len.is_multiple_of(2) { unsafe { self.lend(id, header, payload, token) } } else { Err(Full) }
    }

    fn reclaim(&mut self, id: ConnectionId, token: Token, copy: Payload<'_>) {
        self.with(id, |[own, _]| {
            let frame = own.frames.iter_mut().find(|frame| matches!(frame.body, Body::Lent(_, lent) if lent == token));
            frame.expect("it is lent").body = Body::Lent(copy.segments.to_vec(), token);
        });
    }

    fn poll(&mut self, sink: &mut impl Sink) {
        let mut connections = std::mem::take(&mut self.connections);
        if let Some(mut world) = self.world() {
            for number in 0..world.connections.len() {
                let is_its = |it: &crate::world::Connection| {
                    it.rail == self.rail && it.ends.iter().any(|end| end.node == self.node)
                };
                if world.connections[number].as_ref().is_some_and(is_its) {
                    world.run(number);
                    let connection = world.get(number);
                    let end = &mut connection.ends[1];
                    if connection.is_open
                        && end.node == self.node
                        && !end.is_closed
                        && !std::mem::replace(&mut end.is_known, true)
                    {
                        let id = connections.insert(Handle { number, side: 1, is_open: true });
                        sink.accepted(ConnectionId(id as u32), Some(connection.sockets));
                    }
                }
            }
            for (id, handle) in &mut connections {
                let (id, connection) = (ConnectionId(id as u32), world.get(handle.number));
                if connection.is_open && !std::mem::replace(&mut handle.is_open, true) {
                    sink.opened(id);
                }
                if !connection.ends[handle.side].is_reported {
                    serve(&mut world, id, *handle, sink);
                }
            }
        }
        self.connections = connections;
    }

    fn undelivered(&mut self, id: ConnectionId) -> usize {
        let is_owed = |frame: &&Frame| matches!(frame.body, Body::Copied(_));
        self.with(id, |[own, _]| own.frames.iter().skip(own.moved.0).filter(is_owed).count()).unwrap_or(0)
    }

    fn set_patience(&mut self, id: ConnectionId, patience: Duration) {
        self.with(id, |[own, _]| own.patience = Some(patience));
    }

    fn shutdown(&mut self, id: ConnectionId) {
        self.with(id, |[own, _]| {
            own.is_shut = own.cause.is_none();
            own.cause.get_or_insert(Cause::Closed);
        });
    }

    fn close(&mut self, id: ConnectionId, salvage: &mut dyn Salvage) {
        let retains = self.wire.retains;
        self.with(id, |[own, other]| {
            // From as far as the peer has read, or from a little earlier.
            let (first, skip) =
                if own.frames.len() % 2 == 0 { other.read } else { (other.read.0.saturating_sub(2), None) };
            for (index, frame) in own.frames.iter().enumerate().skip(first).filter(|_| retains) {
                let skip = skip.filter(|_| index == first);
                match (&frame.body, skip) {
                    (Body::Lent(_, token), _) => {
                        salvage.begin(&frame.header, frame.len + 1);
                        salvage.lent(*token);
                    }
                    (Body::Copied(bytes), Some(skip)) => salvage.absorb(&bytes[skip..]),
                    (Body::Copied(bytes), None) => {
                        salvage.begin(&frame.header, frame.len);
                        salvage.absorb(bytes);
                    }
                }
            }
        });
        let Handle { number, side, .. } = self.connections.remove(id.index());
        if let Some(mut world) = self.world() {
            world.close(number, side);
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        static NEVER_RUNG: LazyLock<Bell> = LazyLock::new(|| Bell::new().unwrap());
        NEVER_RUNG.as_fd()
    }

    fn arm(&mut self) -> bool {
        false
    }

    fn admit(&mut self, calls: Calls) -> Result<()> {
        if let Some(mut world) = self.world() {
            world.host(self.node).calls = Some(calls);
        }
        Ok(())
    }

    fn check_suspension(&self) -> Result<()> {
        Ok(())
    }

    fn suspend(&mut self) -> Result<()> {
        assert!(self.connections.is_empty());
        Ok(())
    }

    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        Some(self)
    }
}

impl RemoteMemory for Port {
    unsafe fn expose(&mut self, id: ConnectionId, payload: Payload<'_>, _: Descriptor, token: Token) -> Option<Rkey> {
        (self.world()?.random.below(2) == 0).then_some(())?;
        self.with(id, |[own, _]| {
            assert!(own.exposed.iter().all(|(other, _)| *other != token));
            own.exposed.push((token, payload.segments.to_vec()));
            Rkey::from_slice(&token.0.to_le_bytes())
        })
    }

    fn conceal(&mut self, id: ConnectionId, token: Token) {
        self.with(id, |[own, _]| own.exposed.retain(|(other, _)| *other != token));
    }

    unsafe fn pull(&mut self, id: ConnectionId, rkey: &[u8], room: Payload<'_>, _: Descriptor, token: Token) -> bool {
        let Ok(exposure) = rkey.try_into().map(u64::from_le_bytes) else { return false };
        self.with(id, |[own, _]| own.pulls.push((token, exposure, room.segments.to_vec()))).is_some()
    }

    fn abandon_pulls(&mut self) {
        for (id, _) in &self.connections {
            self.with(ConnectionId(id as u32), |[own, _]| own.pulls.clear());
        }
    }
}
