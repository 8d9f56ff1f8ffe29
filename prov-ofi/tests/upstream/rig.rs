//! Two endpoints in one process, each with its own domain and one registered buffer.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;

use fabric_core::*;

pub const MEMORY: usize = 4 << 20;

/// A provider of a library.
pub struct Target {
    pub registry: Registry,
    pub provider: &'static str,
}

/// What a test wants of its endpoints.
#[derive(Clone, Copy, Default)]
pub struct Wants {
    pub caps: Caps,
    pub threading: Threading,
    pub wait: WaitObject,
    pub selective: bool,
    pub counted: BindFlags,
}

pub struct Node {
    pub region: Region,
    pub endpoint: Endpoint,
    pub queue: CompletionQueue,
    pub counter: Option<Counter>,
    pub vector: AddressVector,
    pub peer: Addr,
    memory: IoVec,
    reported: Mutex<VecDeque<Result<(Completion, Addr), Failure>>>,
}

pub struct Pair {
    pub a: Node,
    pub b: Node,
}

impl Target {
    pub fn hints(&self, caps: Caps) -> Info {
        let mut hints = Info { caps, ..Info::default() };
        hints.endpoint.kind = if self.provider == "udp" { EndpointType::DGRAM } else { EndpointType::RDM };
        hints.domain.mr_mode = MrMode::BASIC.expanded() | MrMode::LOCAL | MrMode::ENDPOINT;
        hints.fabric.prov_name = Some(self.provider.into());
        hints
    }

    pub fn pair(&self, caps: Caps) -> Pair {
        self.pair_with(Wants { caps, ..Wants::default() })
    }

    pub fn pair_with(&self, wants: Wants) -> Pair {
        let (mut a, mut b) = (self.node(wants), self.node(wants));
        a.peer = a.vector.insert(&b.endpoint.address().unwrap()).unwrap();
        b.peer = b.vector.insert(&a.endpoint.address().unwrap()).unwrap();
        Pair { a, b }
    }

    fn node(&self, wants: Wants) -> Node {
        let mut hints = self.hints(wants.caps);
        hints.domain.threading = wants.threading;
        let info = self.registry.discover(&Query::from_hints(&hints)).unwrap().remove(0);
        let domain = self.registry.open_fabric(&info.fabric).unwrap().open_domain(&info).unwrap();
        let endpoint = domain.open_endpoint(&info).unwrap();

        let vector = domain.open_address_vector(&AvAttr::default()).unwrap();
        endpoint.bind_address_vector(&vector, BindFlags::empty()).unwrap();
        let queue = domain.open_completion_queue(&CqAttr { wait: wants.wait, ..CqAttr::default() }).unwrap();
        let mut flags = BindFlags::TRANSMIT | BindFlags::RECV;
        flags.set(BindFlags::SELECTIVE_COMPLETION, wants.selective);
        endpoint.bind_completion_queue(&queue, flags).unwrap();
        let counter = (!wants.counted.is_empty()).then(|| {
            let counter = domain.open_counter(&CounterAttr { wait: wants.wait, ..CounterAttr::default() }).unwrap();
            endpoint.bind_counter(&counter, wants.counted).unwrap();
            counter
        });
        endpoint.enable().unwrap();

        let memory = IoVec::from(vec![0_u8; MEMORY].leak());
        let access = Access::all() - Access::COLLECTIVE;
        let attr = RegionAttr { segments: &[memory], access, requested_key: 42, ..RegionAttr::default() };
        // SAFETY: the memory is never freed.
        let region = unsafe { domain.register(&attr) }.unwrap();
        region.bind_endpoint(&endpoint, BindFlags::empty()).unwrap();
        region.enable().unwrap();
        Node { region, endpoint, queue, counter, vector, peer: Addr::UNSPEC, memory, reported: Mutex::default() }
    }
}

/// One operation. Its local memory is given as ranges of the node's buffer.
#[derive(Clone, Default)]
pub struct Op {
    pub ranges: Vec<Range<usize>>,
    pub context: usize,
    pub tag: Option<u64>,
    pub ignore: u64,
    pub data: u64,
    pub flags: OpFlags,
}

pub fn op(range: Range<usize>, context: usize) -> Op {
    Op { ranges: vec![range], context, ..Op::default() }
}

/// Bytes that differ with their place and with `seed`.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| ((index + seed * 7) % 251) as u8 + 1).collect()
}

impl Node {
    fn segment(&self, range: &Range<usize>) -> IoVec {
        assert!(range.end <= MEMORY);
        IoVec { base: self.memory.base.wrapping_add(range.start), len: range.len() }
    }

    pub fn fill(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the range is within the buffer, and the tests fill none that is in use.
        unsafe { self.segment(&(offset..offset + bytes.len())).base.copy_from(bytes.as_ptr(), bytes.len()) }
    }

    pub fn bytes(&self, range: Range<usize>) -> Vec<u8> {
        // SAFETY: the range is within the buffer, and the tests read none that is being written.
        unsafe { std::slice::from_raw_parts(self.segment(&range).base, range.len()) }.to_vec()
    }

    /// A range of this node's buffer, as its peer names it.
    pub fn span(&self, range: Range<usize>) -> RemoteSpan {
        RemoteSpan { address: self.region.base() + range.start as u64, len: range.len(), key: self.region.key() }
    }

    pub fn with_buffers<R>(&self, ranges: &[Range<usize>], work: impl FnOnce(Buffers<'_>) -> R) -> R {
        let segments: Vec<_> = ranges.iter().map(|range| self.segment(range)).collect();
        work(Buffers::registered(&segments, &vec![self.region.descriptor(); ranges.len()]))
    }

    fn message<'a>(&self, op: &Op, buffers: Buffers<'a>) -> Message<'a> {
        Message { buffers, peer: self.peer, tag: op.tag, data: op.data, context: Context(op.context), flags: op.flags }
    }

    pub fn send(&self, op: &Op) -> Result<()> {
        // SAFETY: the buffer is never freed.
        self.with_buffers(&op.ranges, |buffers| unsafe { self.endpoint.send(self.message(op, buffers)) })
    }

    pub fn inject(&self, op: &Op) -> Result<()> {
        // SAFETY: the buffer is never freed.
        self.with_buffers(&op.ranges, |buffers| unsafe { self.endpoint.inject(self.message(op, buffers)) })
    }

    pub fn receive(&self, op: &Op) -> Result<()> {
        let (tag, ignore, context, flags) = (op.tag, op.ignore, Context(op.context), op.flags);
        // SAFETY: the buffer is never freed.
        self.with_buffers(&op.ranges, |buffers| unsafe {
            self.endpoint.receive(Receive { buffers, peer: Addr::UNSPEC, tag, ignore, context, flags })
        })
    }

    /// `post` is one of the endpoint's calls for RMA.
    pub fn rma(&self, post: unsafe fn(&Endpoint, Rma<'_>) -> Result<()>, op: &Op, remote: RemoteSpan) -> Result<()> {
        let (peer, data, context, flags) = (self.peer, op.data, Context(op.context), op.flags);
        // SAFETY: the buffer is never freed.
        self.with_buffers(&op.ranges, |buffers| unsafe {
            post(&self.endpoint, Rma { buffers, peer, remote: &[remote], data, context, flags })
        })
    }

    /// Makes progress, and keeps what is reported.
    pub fn poll(&self) {
        let mut reported = self.reported.lock().unwrap();
        let (mut room, mut sources) = ([Completion::default(); 8], [Addr::UNSPEC; 8]);
        let mut entries = Entries::with_sources(&mut room, &mut sources);
        let (outcome, count) = (self.queue.read(&mut entries), entries.len());
        reported.extend(room.into_iter().zip(sources).take(count).map(Ok));
        match outcome {
            Err(error) if error.kind() == ErrorKind::FailureAvailable => {
                reported.push_back(Err(self.queue.read_failure().unwrap()));
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::Again, "{error}"),
            Ok(()) => assert!(count > 0),
        }
    }

    pub fn take(&self) -> Option<Result<(Completion, Addr), Failure>> {
        self.reported.lock().unwrap().pop_front()
    }
}

/// No loop here has a limit: the isolation's ends a test that hangs.
impl Pair {
    pub fn until<T>(&self, mut ready: impl FnMut() -> Option<T>) -> T {
        loop {
            if let Some(value) = ready() {
                return value;
            }
            self.a.poll();
            self.b.poll();
            std::thread::yield_now();
        }
    }

    /// Repeats a call until there is room for it.
    pub fn post(&self, call: impl Fn() -> Result<()>) {
        self.until(|| Some(call()).filter(|outcome| *outcome != Err(ErrorKind::Again.into()))).unwrap();
    }

    pub fn completion(&self, node: &Node, context: usize) -> Completion {
        let (completion, _) = self.until(|| node.take()).unwrap();
        assert_eq!(completion.context, Context(context), "{completion:?}");
        completion
    }

    pub fn failure(&self, node: &Node, context: usize) -> Failure {
        let failure = self.until(|| node.take()).unwrap_err();
        assert_eq!(failure.completion.context, Context(context), "{failure:?}");
        failure
    }
}
