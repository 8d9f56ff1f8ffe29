//! An endpoint of the provider, with all that it needs.

use std::collections::VecDeque;
use std::sync::Arc;

use fabric_core::provider::Provider;
use fabric_core::*;
use prov_gni_sim::{Config, DomainOps, GniSim, Statistics};

use super::until;

pub const EVERYTHING: Access = Access::SEND.union(Access::RECV).union(Access::REMOTE_READ).union(Access::REMOTE_WRITE);

pub fn config() -> Config {
    Config { node: super::fresh_node(), ..Config::default() }
}

pub fn registry(provider: GniSim) -> Registry {
    [Arc::new(provider) as Arc<dyn Provider>].into_iter().collect()
}

pub fn hints() -> Info {
    let mut hints = Info::default();
    hints.fabric.prov_name = Some("gni-sim".to_owned());
    hints.domain.mr_mode = MrMode::ALLOCATED;
    hints
}

pub fn open_domain(provider: GniSim, query: &Query<'_>) -> Domain {
    let registry = registry(provider);
    let info = registry.discover(query).unwrap().swap_remove(0);
    registry.open_fabric(&info.fabric).unwrap().open_domain(&info).unwrap()
}

/// The tests keep every buffer until its operation has finished, and every region's memory until it has closed.
pub struct Side {
    pub endpoint: Endpoint,
    pub queue: CompletionQueue,
    pub vector: AddressVector,
    pub domain: Domain,
    /// The last that it has met.
    pub peer: Addr,
    outcomes: VecDeque<Result<()>>,
}

impl Side {
    /// One that is not enabled yet.
    pub fn bound(domain: Domain) -> Result<Self> {
        let endpoint = domain.open_endpoint(domain.info())?;
        let queue = domain.open_completion_queue(&CqAttr::default())?;
        let vector = domain.open_address_vector(&AvAttr::default())?;
        endpoint.bind_address_vector(&vector, BindFlags::empty())?;
        endpoint.bind_completion_queue(&queue, BindFlags::TRANSMIT | BindFlags::RECV)?;
        Ok(Self { endpoint, queue, vector, domain, peer: Addr::UNSPEC, outcomes: VecDeque::new() })
    }

    pub fn of(provider: GniSim) -> Self {
        Self::bound(open_domain(provider, &Query::from_hints(&hints()))).unwrap()
    }

    pub fn enabled(config: Config) -> Self {
        let side = Self::of(GniSim::new(config));
        side.endpoint.enable().unwrap();
        side
    }

    pub fn meet(&mut self, address: &Address) {
        self.peer = self.vector.insert(address).unwrap();
    }

    pub fn ops(&self) -> &DomainOps {
        self.domain.extension().unwrap()
    }

    pub fn statistics(&self) -> Statistics {
        self.ops().statistics()
    }

    pub fn register(&self, memory: IoVec, access: Access, requested_key: u64) -> Result<Region> {
        // SAFETY: see the type.
        unsafe {
            self.domain.register(&RegionAttr { segments: &[memory], access, requested_key, ..RegionAttr::default() })
        }
    }

    pub fn send(&self, memory: IoVec) {
        let (buffers, context, flags) = (Buffers::new(std::slice::from_ref(&memory)), Context(0), OpFlags::empty());
        // SAFETY: see the type.
        unsafe { self.endpoint.send(Message { buffers, peer: self.peer, tag: None, data: 0, context, flags }) }
            .unwrap();
    }

    pub fn receive(&self, memory: IoVec) {
        let (buffers, context, flags) = (Buffers::new(std::slice::from_ref(&memory)), Context(0), OpFlags::empty());
        let receive = Receive { buffers, peer: Addr::UNSPEC, tag: None, ignore: 0, context, flags };
        // SAFETY: see the type.
        unsafe { self.endpoint.receive(receive) }.unwrap();
    }

    pub fn read(&self, memory: IoVec, address: u64, key: u64) {
        // SAFETY: see the type.
        self.access(memory, address, key, |rma| unsafe { self.endpoint.read(rma) });
    }

    pub fn write(&self, memory: IoVec, address: u64, key: u64) {
        // SAFETY: see the type.
        self.access(memory, address, key, |rma| unsafe { self.endpoint.write(rma) });
    }

    fn access(&self, memory: IoVec, address: u64, key: u64, call: impl FnOnce(Rma<'_>) -> Result<()>) {
        let (buffers, remote) =
            (Buffers::new(std::slice::from_ref(&memory)), &[RemoteSpan { address, len: memory.len, key }]);
        call(Rma { buffers, peer: self.peer, remote, data: 0, context: Context(0), flags: OpFlags::empty() }).unwrap();
    }

    /// Works on the start of the region with key 0. An empty `compare` makes it a fetch.
    pub fn atomic(&self, datatype: Datatype, op: AtomicOp, operand: &[u8], compare: &[u8], result: &mut [u8]) {
        let class = if compare.is_empty() { AtomicClass::Fetch } else { AtomicClass::Compare };
        let remote = &[RemoteSpan { address: 0, len: result.len(), key: 0 }];
        let segments = [IoVec::from(operand), compare.into(), result.into()];
        let [operands, compare, result] = [0, 1, 2].map(|at| Buffers::new(&segments[at..at + segments[at].len.min(1)]));
        let (peer, context, flags) = (self.peer, Context(0), OpFlags::empty());
        let atomic = Atomic { class, datatype, op, operands, compare, result, peer, remote, data: 0, context, flags };
        // SAFETY: see the type.
        unsafe { self.endpoint.atomic(atomic) }.unwrap();
    }

    pub fn poll(&mut self) {
        match self.queue.read(&mut Entries::new(&mut [Completion::default()])).map_err(|error| error.kind()) {
            Ok(()) => self.outcomes.push_back(Ok(())),
            Err(ErrorKind::FailureAvailable) => self.outcomes.push_back(Err(self.queue.read_failure().unwrap().error)),
            Err(kind) => assert_eq!(kind, ErrorKind::Again),
        }
    }

    /// The next outcome, while nobody else polls.
    pub fn finish_alone(&mut self) -> Result<()> {
        until(|| {
            self.poll();
            self.outcomes.pop_front()
        })
    }

    /// The next outcome, while `other` polls too.
    pub fn finish(&mut self, other: &mut Self) -> Result<()> {
        until(|| {
            other.poll();
            self.poll();
            self.outcomes.pop_front()
        })
    }

    /// Uses `key` once, after which the device does the accesses through it.
    pub fn resolve(&mut self, target: &mut Self, key: u64) {
        let mut byte = [0];
        self.read(byte[..].as_mut().into(), 0, key);
        self.finish(target).unwrap();
    }
}

pub fn pair(config: Config) -> (Side, Side) {
    let (mut one, mut other) = (Side::enabled(config), Side::enabled(config));
    one.meet(&other.endpoint.address().unwrap());
    other.meet(&one.endpoint.address().unwrap());
    (one, other)
}

/// Sends `memory`, and returns what arrives.
pub fn carry(sender: &mut Side, receiver: &mut Side, memory: IoVec) -> Vec<u8> {
    let mut room = vec![0; memory.len];
    receiver.receive(room.as_mut_slice().into());
    sender.send(memory);
    receiver.finish(sender).unwrap();
    sender.finish(receiver).unwrap();
    room
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 + 1).collect()
}
