//! An endpoint on the stepped wire, which keeps every outcome and checks that each comes once.

use std::collections::HashMap;
use std::sync::Arc;

use fabric_core::*;

use crate::wire::{self, Wire};

pub type Outcome = std::result::Result<Completion, Failure>;

pub struct Node {
    pub endpoint: Endpoint,
    queue: Arc<CompletionQueue>,
    pub vector: AddressVector,
    /// Each operation's buffer, by its context.
    pub buffers: Vec<Vec<u8>>,
    pub outcomes: HashMap<usize, Outcome>,
    /// Whether a buffer is one segment, as a device needs it, and not three.
    pub is_contiguous: bool,
}

/// Nodes that know each other, and themselves, by their places in the list.
pub fn network<const N: usize>(seed: u64) -> (Wire, [Node; N]) {
    let wire = Wire::new(seed);
    (wire.clone(), open_nodes(wire))
}

/// The same on a real provider, by the real clock.
pub fn nodes_on<const N: usize>(provider: impl provider::Provider + 'static) -> [Node; N] {
    fabric_engine::simulate(None);
    open_nodes(provider)
}

fn open_nodes<const N: usize>(provider: impl provider::Provider + 'static) -> [Node; N] {
    let (fabric, info) = open_fabric(provider, &[]);
    let nodes = [(); N].map(|()| Node::open(&fabric, &info));
    for (node, other) in nodes.iter().flat_map(|node| nodes.iter().map(move |other| (node, other))) {
        node.vector.insert(&other.endpoint.address().unwrap()).unwrap();
    }
    nodes
}

pub fn open_fabric(provider: impl provider::Provider + 'static, key: &[u8]) -> (Fabric, Info) {
    let name = provider.name().to_owned();
    let registry: Registry = [Arc::new(provider) as _].into_iter().collect();
    let mut hints = Info::default();
    (hints.fabric.prov_name, hints.domain.mr_mode) = (Some(name), MrMode::ALLOCATED);
    (hints.domain.auth_key, hints.domain.auth_key_size) = (key.into(), key.len());
    hints.caps = Caps::MSG | Caps::TAGGED | Caps::RMA | Caps::ATOMIC | Caps::DIRECTED_RECV | Caps::FENCE;
    let info = registry.discover(&Query::from_hints(&hints)).unwrap().remove(0);
    (registry.open_fabric(&info.fabric).unwrap(), info)
}

pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|index| (index * 7 + seed) as u8).collect();
    let mut bytes = period.repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

/// Steps every node until `is_settled`. Each step moves the wire's clock on, so a bound on steps finds a hang.
#[track_caller]
pub fn settle(nodes: &mut [Node], is_settled: impl Fn(&[Node]) -> bool) {
    let mut steps = 0;
    while !is_settled(nodes) {
        nodes.iter_mut().for_each(Node::step);
        steps += 1;
        assert!(steps < 100_000, "the nodes are stuck");
    }
}

pub fn all_ended(nodes: &[Node]) -> bool {
    nodes.iter().all(|node| node.outcomes.len() == node.buffers.len())
}

impl Node {
    pub fn open(fabric: &Fabric, info: &Info) -> Self {
        let domain = fabric.open_domain(info).unwrap();
        let queue = Arc::new(domain.open_completion_queue(&CqAttr::default()).unwrap());
        wire::keep_running(&queue);
        let vector = domain.open_address_vector(&AvAttr::default()).unwrap();
        let endpoint = domain.open_endpoint(info).unwrap();
        endpoint.bind_completion_queue(&queue, BindFlags::TRANSMIT | BindFlags::RECV).unwrap();
        endpoint.bind_address_vector(&vector, BindFlags::empty()).unwrap();
        endpoint.enable().unwrap();
        Node { endpoint, queue, vector, buffers: Vec::new(), outcomes: HashMap::new(), is_contiguous: false }
    }

    /// Its entry in the status of its process.
    pub fn status(&self) -> serde_json::Value {
        let mut status = suspension::Status::default();
        fabric_engine::endpoint_at(&self.endpoint.address().unwrap()).describe(&mut status);
        status.endpoints.remove(0)
    }

    pub fn step(&mut self) {
        wire::tick();
        let mut room = [Completion::default()];
        let outcome = match self.queue.read(&mut Entries::new(&mut room)).map_err(|error| error.kind()) {
            Ok(()) => Ok(room[0]),
            Err(ErrorKind::Again) => return,
            Err(_) => Err(self.queue.read_failure().unwrap()),
        };
        let completion = outcome.as_ref().unwrap_or_else(|failure| &failure.completion);
        // Forged frames can make completions that belong to no operation.
        let Some(index) = completion.context.0.checked_sub(1) else { return };
        if completion.flags.intersects(CompletionFlags::SEND | CompletionFlags::WRITE) {
            self.buffers[index].fill(0xee);
        }
        assert!(self.outcomes.insert(index, outcome).is_none(), "an operation ended twice");
    }

    /// Posts an operation on `buffer`, and gives its number.
    fn post(&mut self, buffer: Vec<u8>, call: impl Fn(&Endpoint, Buffers<'_>, Context) -> Result<()>) -> usize {
        self.try_post(buffer, call).unwrap()
    }

    pub fn try_post(
        &mut self,
        mut buffer: Vec<u8>,
        call: impl Fn(&Endpoint, Buffers<'_>, Context) -> Result<()>,
    ) -> Result<usize> {
        let (len, base) = (buffer.len(), buffer.as_mut_ptr());
        let segments = [(0, len / 3), (len / 3, 0), (len / 3, len - len / 3)]
            .map(|(at, len)| IoVec { base: base.wrapping_add(at), len });
        self.buffers.push(buffer);
        let whole = [IoVec { base, len }];
        call(
            &self.endpoint,
            Buffers::new(if self.is_contiguous { &whole } else { &segments }),
            Context(self.buffers.len()),
        )
        .inspect_err(|_| drop(self.buffers.pop()))?;
        Ok(self.buffers.len() - 1)
    }

    pub fn send(&mut self, to: usize, tag: u64, bytes: Vec<u8>, flags: OpFlags) -> usize {
        // SAFETY: the node keeps the buffer until after its endpoint has closed.
        self.post(bytes, |endpoint, buffers, context| unsafe {
            endpoint.send(Message { buffers, peer: Addr(to as u64), tag: Some(tag), data: 0, context, flags })
        })
    }

    pub fn receive(&mut self, from: usize, tag: u64, len: usize) -> usize {
        // SAFETY: as for a send.
        self.post(vec![0; len], |endpoint, buffers, context| unsafe {
            endpoint.receive(Receive {
                buffers,
                peer: Addr(from as u64),
                tag: Some(tag),
                ignore: 0,
                context,
                flags: OpFlags::empty(),
            })
        })
    }

    /// Writes `bytes` to a peer's region, or with `reads` fills them from it.
    pub fn access(&mut self, to: usize, key: u64, bytes: Vec<u8>, reads: bool, flags: OpFlags) -> usize {
        self.access_at(to, (key, 0), bytes, reads, flags)
    }

    pub fn access_at(
        &mut self,
        to: usize,
        (key, address): (u64, u64),
        bytes: Vec<u8>,
        reads: bool,
        flags: OpFlags,
    ) -> usize {
        self.post(bytes, |endpoint, buffers, context| {
            let remote = &[RemoteSpan { address, len: buffers.len(), key }];
            let rma = Rma { buffers, peer: Addr(to as u64), remote, data: 0, context, flags };
            // SAFETY: as for a send.
            unsafe { if reads { endpoint.read(rma) } else { endpoint.write(rma) } }
        })
    }

    /// Adds 1 to the first word of a peer's region, and fetches what that held.
    pub fn increment(&mut self, to: usize, key: u64) -> usize {
        static ONE: u64 = 1;
        let operands = [IoVec { base: (&raw const ONE).cast_mut().cast(), len: 8 }];
        self.buffers.push(vec![0; 8]);
        let result = [IoVec::from(&mut self.buffers.last_mut().unwrap()[..])];
        let atomic = Atomic {
            class: AtomicClass::Fetch,
            datatype: Datatype::UINT64,
            op: AtomicOp::SUM,
            operands: Buffers::new(&operands),
            compare: Buffers::default(),
            result: Buffers::new(&result),
            peer: Addr(to as u64),
            remote: &[RemoteSpan { address: 0, len: 8, key }],
            data: 0,
            context: Context(self.buffers.len()),
            flags: OpFlags::empty(),
        };
        // SAFETY: as for a send.
        unsafe { self.endpoint.atomic(atomic) }.unwrap();
        self.buffers.len() - 1
    }

    pub fn register(&self, memory: IoVec, requested_key: u64) -> Region {
        let attr = RegionAttr {
            segments: &[memory],
            access: Access::REMOTE_READ | Access::REMOTE_WRITE,
            requested_key,
            ..RegionAttr::default()
        };
        // SAFETY: each test keeps the memory for longer than the region.
        unsafe { self.endpoint.domain().register(&attr) }.unwrap()
    }
}
