//! One operation, built up and then posted.

use fabric_core::{
    Addr, Atomic, AtomicClass, AtomicOp, Buffers, Completion, Context, Counter, Datatype, Descriptor, Endpoint, Error,
    ErrorKind, Failure, IoVec, Message, OpFlags, Receive, RemoteSpan, Result, Rma, Threshold, Transfer,
};

use super::{Memory, Must, Side, refusal};

#[derive(Clone, Copy)]
enum Verb {
    Send,
    Receive,
    Read,
    Write,
    Atomic(Datatype, AtomicOp),
}

#[derive(Clone, Copy)]
enum Start<'a> {
    Now,
    Triggered(Threshold<'a>),
    /// With its completion counter. Its context is its id.
    Deferred(Threshold<'a>, Option<&'a Counter>),
}

#[must_use]
pub(crate) struct Op<'a> {
    side: &'a Side,
    endpoint: &'a Endpoint,
    start: Start<'a>,
    verb: Verb,
    memory: Vec<Memory>,
    compare: Vec<Memory>,
    result: Vec<Memory>,
    remote: Vec<RemoteSpan>,
    peer: Addr,
    tag: Option<u64>,
    ignore: u64,
    data: u64,
    flags: OpFlags,
    context: Context,
    inject: bool,
}

impl From<Memory> for Vec<Memory> {
    fn from(memory: Memory) -> Self {
        vec![memory]
    }
}

impl Side {
    fn op(&self, verb: Verb, memory: Vec<Memory>, remote: Option<RemoteSpan>) -> Op<'_> {
        let len = memory.iter().map(|part| part.len()).sum();
        Op {
            side: self,
            endpoint: &self.endpoint,
            start: Start::Now,
            verb,
            memory,
            compare: Vec::new(),
            result: Vec::new(),
            remote: remote.map(|span| RemoteSpan { len, ..span }).into_iter().collect(),
            peer: if matches!(verb, Verb::Receive) { Addr::UNSPEC } else { self.peer },
            tag: None,
            ignore: 0,
            data: 0,
            flags: OpFlags::empty(),
            // Room for a `struct fi_context2`.
            context: Box::into_raw(Box::new([0usize; 8])).into(),
            inject: false,
        }
    }

    pub(crate) fn send(&self, memory: impl Into<Vec<Memory>>) -> Op<'_> {
        self.op(Verb::Send, memory.into(), None)
    }

    pub(crate) fn receive(&self, memory: impl Into<Vec<Memory>>) -> Op<'_> {
        self.op(Verb::Receive, memory.into(), None)
    }

    pub(crate) fn peek(&self, tag: u64, flags: OpFlags) -> Op<'_> {
        self.receive(Vec::new()).tag(tag).flags(OpFlags::PEEK | flags)
    }

    pub(crate) fn read(&self, memory: impl Into<Vec<Memory>>, remote: RemoteSpan) -> Op<'_> {
        self.op(Verb::Read, memory.into(), Some(remote))
    }

    pub(crate) fn write(&self, memory: impl Into<Vec<Memory>>, remote: RemoteSpan) -> Op<'_> {
        self.op(Verb::Write, memory.into(), Some(remote))
    }

    pub(crate) fn atomic(
        &self,
        datatype: Datatype,
        op: AtomicOp,
        operands: impl Into<Vec<Memory>>,
        remote: RemoteSpan,
    ) -> Op<'_> {
        self.op(Verb::Atomic(datatype, op), operands.into(), Some(remote))
    }
}

impl<'a> Op<'a> {
    /// Posts it to a context or another endpoint.
    pub(crate) fn on(self, endpoint: &'a Endpoint) -> Self {
        Self { endpoint, ..self }
    }

    pub(crate) fn after(self, counter: &'a Counter, value: u64) -> Self {
        Self { start: Start::Triggered(Threshold { counter, value }), ..self }
    }

    pub(crate) fn deferred(self, counter: &'a Counter, value: u64, completion: Option<&'a Counter>) -> Self {
        Self { start: Start::Deferred(Threshold { counter, value }, completion), ..self }
    }

    pub(crate) fn tag(self, tag: impl Into<Option<u64>>) -> Self {
        Self { tag: tag.into(), ..self }
    }

    pub(crate) fn ignore(self, ignore: u64) -> Self {
        Self { ignore, ..self }
    }

    pub(crate) fn peer(self, peer: Addr) -> Self {
        Self { peer, ..self }
    }

    pub(crate) fn flags(self, flags: OpFlags) -> Self {
        Self { flags: self.flags | flags, ..self }
    }

    pub(crate) fn delivered(self) -> Self {
        self.flags(OpFlags::DELIVERY_COMPLETE)
    }

    pub(crate) fn data(self, data: u64) -> Self {
        Self { data, ..self }.flags(OpFlags::REMOTE_CQ_DATA)
    }

    pub(crate) fn context(self, context: Context) -> Self {
        Self { context, ..self }
    }

    /// Moves the remote span on by `offset` bytes.
    pub(crate) fn at(mut self, offset: usize) -> Self {
        self.remote[0].address += offset as u64;
        self
    }

    pub(crate) fn spans(self, remote: Vec<RemoteSpan>) -> Self {
        Self { remote, ..self }
    }

    pub(crate) fn result(self, result: impl Into<Vec<Memory>>) -> Self {
        Self { result: result.into(), ..self }
    }

    pub(crate) fn compare(self, compare: Memory) -> Self {
        Self { compare: compare.into(), ..self }
    }

    /// Posts it with the inject call.
    #[track_caller]
    pub(crate) fn inject(self) {
        Self { inject: true, context: Context::default(), ..self }.post();
    }

    #[track_caller]
    pub(crate) fn post(self) -> Context {
        self.try_post().must()
    }

    /// Posts it and waits for its success.
    #[track_caller]
    pub(crate) fn run(self) -> Completion {
        self.side.done(self.post())
    }

    /// Posts it and waits for its failure.
    #[track_caller]
    pub(crate) fn fail(self) -> Failure {
        self.side.failed(self.post())
    }

    /// The error of the call itself.
    #[track_caller]
    pub(crate) fn refused(self) -> Error {
        refusal(self.try_post())
    }

    /// Its error, whether from the call or from the queue: the manual allows either.
    #[track_caller]
    pub(crate) fn error(self) -> Error {
        match self.try_post() {
            Ok(context) => self.side.failed(context).error,
            Err(error) => error,
        }
    }

    #[track_caller]
    pub(crate) fn try_post(&self) -> Result<Context> {
        let attempt = || {
            Some(self.post_once())
                .filter(|posted| !posted.as_ref().is_err_and(|error| error.kind() == ErrorKind::Again))
        };
        self.side.until("room to post", attempt)
    }

    /// One call, which may find no room.
    pub(crate) fn post_once(&self) -> Result<Context> {
        let lists = [&self.memory, &self.compare, &self.result].map(|parts| {
            parts.iter().map(|part| (part.span, part.descriptor)).unzip::<_, _, Vec<IoVec>, Vec<Descriptor>>()
        });
        let [buffers, compare, result] =
            lists.each_ref().map(|(segments, descriptors)| Buffers::registered(segments, descriptors));
        let Self { peer, tag, ignore, data, flags, context, inject, .. } = *self;
        let (endpoint, remote) = (self.endpoint, &self.remote[..]);
        let (message, rma) =
            (Message { buffers, peer, tag, data, context, flags }, Rma { buffers, peer, remote, data, context, flags });
        let transfer = match self.verb {
            Verb::Send => Transfer::Send(message),
            Verb::Receive => Transfer::Receive(Receive { buffers, peer, tag, ignore, context, flags }),
            Verb::Read => Transfer::Read(rma),
            Verb::Write => Transfer::Write(rma),
            Verb::Atomic(datatype, op) => {
                let class = match (self.result.is_empty(), self.compare.is_empty()) {
                    (true, _) => AtomicClass::Update,
                    (false, true) => AtomicClass::Fetch,
                    (false, false) => AtomicClass::Compare,
                };
                let operands = buffers;
                Transfer::Atomic(Atomic {
                    class,
                    datatype,
                    op,
                    operands,
                    compare,
                    result,
                    peer,
                    remote,
                    data,
                    context,
                    flags,
                })
            }
        };
        // SAFETY: the rig's memory is never freed, and is only reached through raw pointers. No context is used twice.
        let posted = unsafe {
            match (self.start, transfer) {
                (Start::Triggered(threshold), _) => endpoint.trigger(transfer, threshold),
                (Start::Deferred(threshold, completion), _) => endpoint.defer(transfer, threshold, completion, context),
                (_, Transfer::Send(message)) if inject => endpoint.inject(message),
                (_, Transfer::Send(message)) => endpoint.send(message),
                (_, Transfer::Receive(receive)) => endpoint.receive(receive),
                (_, Transfer::Read(rma)) => endpoint.read(rma),
                (_, Transfer::Write(rma)) if inject => endpoint.inject_write(rma),
                (_, Transfer::Write(rma)) => endpoint.write(rma),
                (_, Transfer::Atomic(atomic)) if inject => endpoint.inject_atomic(atomic),
                (_, Transfer::Atomic(atomic)) => endpoint.atomic(atomic),
            }
        };
        posted.map(|()| context)
    }
}
