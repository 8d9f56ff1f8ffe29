//! An endpoint with all that it needs.

use std::collections::VecDeque;

use fabric_core::*;

use super::{Place, until};

pub const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// The tests keep every buffer until its operation has finished, and every region's memory until it has closed.
pub struct Side {
    pub endpoint: Endpoint,
    pub queue: CompletionQueue,
    pub vector: AddressVector,
    pub domain: Domain,
    /// The last that it has met.
    pub peer: Addr,
    /// The sender of the last message.
    pub source: Addr,
    outcomes: VecDeque<Result<Completion>>,
}

impl Side {
    pub fn at(place: &Place) -> Self {
        let info = place.best();
        let domain = place.registry.open_fabric(&info.fabric).unwrap().open_domain(&info).unwrap();
        let side = Self::around(domain.open_endpoint(&info).unwrap());
        side.endpoint.bind_address_vector(&side.vector, BindFlags::empty()).unwrap();
        side.endpoint.enable().unwrap();
        side
    }

    /// Gives an endpoint its completion queue.
    pub fn around(endpoint: Endpoint) -> Self {
        let domain = endpoint.domain().clone();
        let queue = domain.open_completion_queue(&CqAttr { wait: WaitObject::FD, ..CqAttr::default() }).unwrap();
        let vector = domain.open_address_vector(&AvAttr::default()).unwrap();
        endpoint.bind_completion_queue(&queue, BindFlags::TRANSMIT | BindFlags::RECV).unwrap();
        let (peer, source, outcomes) = (Addr::UNSPEC, Addr::UNSPEC, VecDeque::with_capacity(4096));
        Self { endpoint, queue, vector, domain, peer, source, outcomes }
    }

    pub fn address(&self) -> Address {
        self.endpoint.address().unwrap()
    }

    pub fn meet(&mut self, address: &Address) {
        self.peer = self.vector.insert(address).unwrap();
    }

    /// A new endpoint at `place`, which has sent this one a message.
    pub fn greeted_from(&mut self, place: &Place) -> Self {
        let mut client = Self::at(place);
        client.meet(&self.address());
        assert_carries(&mut client, self, b"hello");
        client
    }

    pub fn register(&self, memory: &mut [u8], requested_key: u64) -> Result<Region> {
        let attr = RegionAttr { segments: &[memory.into()], access: REMOTE, requested_key, ..RegionAttr::default() };
        // SAFETY: see the type.
        unsafe { self.domain.register(&attr) }
    }

    pub fn try_send(&self, memory: &[u8], flags: OpFlags) -> Result<()> {
        let (segments, context) = ([memory.into()], Context(0));
        let message = Message { buffers: Buffers::new(&segments), peer: self.peer, tag: None, data: 0, context, flags };
        // SAFETY: see the type.
        unsafe { self.endpoint.send(message) }
    }

    pub fn send(&self, memory: &[u8]) {
        self.try_send(memory, OpFlags::empty()).unwrap();
    }

    /// It counts as sent at once, and has no completion.
    pub fn inject(&self, memory: &[u8]) {
        let (segments, context, flags) = ([memory.into()], Context(0), OpFlags::empty());
        let message = Message { buffers: Buffers::new(&segments), peer: self.peer, tag: None, data: 0, context, flags };
        // SAFETY: the memory is borrowed for the call.
        until(|| match unsafe { self.endpoint.inject(message) } {
            Err(error) if error.kind() == ErrorKind::Again => None,
            outcome => Some(outcome),
        })
        .unwrap();
    }

    pub fn receive(&self, memory: &mut [u8]) {
        let (segments, context, flags) = ([memory.into()], Context(0), OpFlags::empty());
        let receive =
            Receive { buffers: Buffers::new(&segments), peer: Addr::UNSPEC, tag: None, ignore: 0, context, flags };
        // SAFETY: see the type.
        unsafe { self.endpoint.receive(receive) }.unwrap();
    }

    pub fn read(&self, memory: &mut [u8], key: u64) {
        // SAFETY: see the type.
        self.access(memory.into(), key, |rma| unsafe { self.endpoint.read(rma) });
    }

    pub fn write(&self, memory: &[u8], key: u64) {
        // SAFETY: see the type.
        self.access(memory.into(), key, |rma| unsafe { self.endpoint.write(rma) });
    }

    /// Writes to the start of a region.
    pub fn try_write(&self, segments: &[IoVec], key: u64, flags: OpFlags) -> Result<()> {
        let buffers = Buffers::new(segments);
        let remote = &[RemoteSpan { address: 0, len: buffers.len(), key }];
        // SAFETY: see the type.
        unsafe { self.endpoint.write(Rma { buffers, peer: self.peer, remote, data: 0, context: Context(0), flags }) }
    }

    /// Writes to the start of a region with CQ data.
    pub fn try_write_data(&self, memory: &[u8], key: u64, data: u64, flags: OpFlags) -> Result<()> {
        let (segments, flags) = ([memory.into()], flags | OpFlags::REMOTE_CQ_DATA);
        let (buffers, remote) = (Buffers::new(&segments), &[RemoteSpan { address: 0, len: memory.len(), key }]);
        // SAFETY: see the type.
        unsafe { self.endpoint.write(Rma { buffers, peer: self.peer, remote, data, context: Context(0), flags }) }
    }

    /// Writes with CQ data until the device does that.
    pub fn resolve_for_data(&mut self, target: &mut Self, key: u64) {
        self.resolve(target, key);
        for _ in 0..2 {
            self.try_write_data(&[0], key, 0, OpFlags::empty()).unwrap();
            self.finish(target).and(target.finish(self)).unwrap();
        }
    }

    fn access(&self, memory: IoVec, key: u64, call: impl FnOnce(Rma<'_>) -> Result<()>) {
        let (buffers, remote) =
            (Buffers::new(std::slice::from_ref(&memory)), &[RemoteSpan { address: 0, len: memory.len, key }]);
        call(Rma { buffers, peer: self.peer, remote, data: 0, context: Context(0), flags: OpFlags::empty() }).unwrap();
    }

    /// Adds to the first word of a region, or with `compare` swaps it, and gives its former value.
    pub fn atomic(&mut self, target: &mut Self, key: u64, operand: u64, compare: Option<u64>) -> u64 {
        let (class, op) =
            compare.map_or((AtomicClass::Fetch, AtomicOp::SUM), |_| (AtomicClass::Compare, AtomicOp::CSWAP));
        let mut words = [operand, compare.unwrap_or(0), 0].map(u64::to_ne_bytes);
        let segments = words.each_mut().map(|word| IoVec::from(&mut word[..]));
        let [operands, compare, result] =
            [0..1, 1..1 + usize::from(compare.is_some()), 2..3].map(|at| Buffers::new(&segments[at]));
        let (remote, datatype) = (&[RemoteSpan { address: 0, len: 8, key }], Datatype::UINT64);
        let (peer, context, flags) = (self.peer, Context(0), OpFlags::empty());
        let atomic = Atomic { class, datatype, op, operands, compare, result, peer, remote, data: 0, context, flags };
        // SAFETY: see the type.
        unsafe { self.endpoint.atomic(atomic) }.unwrap();
        self.finish(target).unwrap();
        u64::from_ne_bytes(words[2])
    }

    pub fn poll(&mut self) {
        let (mut room, mut sources) = ([Completion::default()], [Addr::UNSPEC]);
        match self.queue.read(&mut Entries::with_sources(&mut room, &mut sources)).map_err(|error| error.kind()) {
            Ok(()) => {
                self.source = sources[0];
                self.outcomes.push_back(Ok(room[0]));
            }
            Err(ErrorKind::FailureAvailable) => self.outcomes.push_back(Err(self.queue.read_failure().unwrap().error)),
            Err(kind) => assert_eq!(kind, ErrorKind::Again),
        }
    }

    /// The next outcome, if one poll brings it.
    pub fn try_finish(&mut self) -> Option<Result<Completion>> {
        self.poll();
        self.outcomes.pop_front()
    }

    /// The next outcome, while nobody else polls.
    #[track_caller]
    pub fn finish_alone(&mut self) -> Result<Completion> {
        until(|| self.try_finish())
    }

    /// The next outcome, while `other` polls too.
    #[track_caller]
    pub fn finish(&mut self, other: &mut Self) -> Result<Completion> {
        until(|| {
            other.poll();
            self.poll();
            self.outcomes.pop_front()
        })
    }

    /// Why a message does not reach the peer, while nobody else polls.
    #[track_caller]
    pub fn failure_of_a_send(&mut self) -> Error {
        self.try_send(b"more", OpFlags::DELIVERY_COMPLETE).and_then(|()| self.finish_alone()).unwrap_err()
    }

    /// Uses `key` until it is resolved and has its queue pair, after which the device does the accesses.
    pub fn resolve(&mut self, target: &mut Self, key: u64) {
        for _ in 0..3 {
            let mut byte = [0];
            self.read(&mut byte, key);
            self.finish(target).unwrap();
        }
    }
}

/// Two that know each other, and have not connected.
pub fn pair(near: &Place, far: &Place) -> (Side, Side) {
    let (mut one, mut other) = (Side::at(near), Side::at(far));
    one.meet(&other.address());
    other.meet(&one.address());
    (one, other)
}

/// Two that have exchanged a message.
pub fn linked(near: &Place, far: &Place) -> (Side, Side) {
    let (mut one, mut other) = pair(near, far);
    assert_carries(&mut one, &mut other, b"hello");
    (one, other)
}

#[track_caller]
pub fn carry(sender: &mut Side, receiver: &mut Side, message: &[u8], room: &mut [u8]) {
    receiver.receive(room);
    sender.send(message);
    assert_eq!(receiver.finish(sender).unwrap().len, message.len());
    sender.finish(receiver).unwrap();
}

#[track_caller]
pub fn assert_carries(sender: &mut Side, receiver: &mut Side, message: &[u8]) {
    let mut room = vec![0; message.len()];
    carry(sender, receiver, message, &mut room);
    assert!(room == message, "{} bytes arrived changed", message.len());
}
