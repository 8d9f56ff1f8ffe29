//! The application's outbound calls.

use fabric_core::{
    Addr, Atomic, AtomicClass, Completion, CompletionFlags, Context, ErrorKind, Fault, IoVec, Message, OpFlags,
    RemoteSpan, Reserve, Result, Rma,
};
use zerocopy::IntoBytes;

use super::operation::{Awaits, Operation};
use super::peers::Peer;
use super::{Engine, Origin, State, StationId};
use crate::memory;
use crate::offer::INJECT_LEN;
use crate::transport::{BRIEF_PAYLOAD_LEN, Brief, MAX_SEGMENTS, Payload, PeerId, SMALL_PAYLOAD_LEN, Transport};
use crate::wire::{AtomicRequest, Header, OPERATION_BITS, Plain, Spans, flag, kind};

/// The completion levels that only the peer can vouch for.
const ARRIVAL: OpFlags = OpFlags::TRANSMIT_COMPLETE.union(OpFlags::DELIVERY_COMPLETE);

/// The flags that make a send more than a copy into the transport.
const TRACKED: OpFlags = ARRIVAL.union(OpFlags::MATCH_COMPLETE).union(OpFlags::FENCE);

#[inline(always)]
fn cq_data(flags: OpFlags, data: u64) -> (u8, u64) {
    if flags.contains(OpFlags::REMOTE_CQ_DATA) { (flag::CQ_DATA, data) } else { (0, 0) }
}

#[inline(always)]
fn describe(message: &Message<'_>, credit: u16) -> (Plain, CompletionFlags) {
    let (data_flag, data) = cq_data(message.flags, message.data);
    let (tag_flag, what) = match message.tag {
        Some(_) => (flag::TAGGED, CompletionFlags::TAGGED),
        None => (0, CompletionFlags::MSG),
    };
    (Plain { flags: tag_flag | data_flag, credit, tag: message.tag.unwrap_or(0), data }, what | CompletionFlags::SEND)
}

/// Whether a message can skip every queue.
#[inline(always)]
fn goes_directly(peer: &Peer, flags: OpFlags, len: usize) -> bool {
    len < peer.direct_below
        && !flags.intersects(TRACKED)
        && peer.requests.is_empty()
        && peer.credit.covers(len, false)
        && !Reserve::is_short()
}

#[inline(always)]
fn account(peer: &mut Peer, sent: Plain, len: usize) {
    peer.credit.returned(sent.credit);
    peer.credit.spend(len);
    peer.traffic.count(len);
}

/// The first `len` bytes of `spans`. An access of no bytes needs no region, as in verbs.
fn trimmed(spans: &[RemoteSpan], mut len: usize) -> Spans {
    let cut = |span: &RemoteSpan| {
        let taken = span.len.min(len);
        len -= taken;
        RemoteSpan { len: taken, ..*span }
    };
    spans.iter().map(cut).filter(|span| span.len > 0).collect()
}

impl State {
    /// The peer and its receive context. A connection has only one, whatever `addr` is.
    #[inline(always)]
    fn destination(&mut self, station: StationId, addr: Addr) -> Result<(PeerId, u8)> {
        match &self.stations[station].connection {
            Some(connection) => Ok((connection.destination()?, 0)),
            None => self.peers.resolve(addr),
        }
    }
}

/// Each method has the contract of its namesake in [`fabric_core::provider::Endpoint`].
impl<T: Transport> Engine<T> {
    /// The usual short [`send`](Self::send), in as few instructions as can be. `false` declines with no effect.
    #[inline(always)]
    pub(crate) unsafe fn send_brief(&mut self, station: StationId, message: &Message<'_>) -> bool {
        let (&[IoVec { base, len }], Some((id, peer))) =
            (message.buffers.segments(), self.state.peers.known(message.peer))
        else {
            return false;
        };
        if len > BRIEF_PAYLOAD_LEN || base.is_null() || !goes_directly(peer, message.flags, len) {
            return false;
        }
        let (header, _) = describe(message, peer.credit.returnable_kib());
        // SAFETY: the caller vouches for the buffer.
        let frame = Brief::new(header.words(), unsafe { std::slice::from_raw_parts(base, len) });
        let Some(frame) = frame else { return false };
        if !self.link.transport.send_brief(id, frame) {
            return false;
        }
        account(peer, header, len);
        if message.flags.contains(OpFlags::COMPLETION) || self.state.stations[station].reports.has_counters() {
            self.report_sent(station.into(), message);
        }
        true
    }

    #[inline(never)]
    fn report_sent(&mut self, origin: Origin, message: &Message<'_>) {
        let completion =
            Completion { context: message.context, flags: describe(message, 0).1, ..Completion::default() };
        self.state.succeed(
            origin,
            completion,
            None,
            message.flags.contains(OpFlags::COMPLETION),
            message.buffers.len(),
        );
    }

    #[inline(always)]
    pub(crate) unsafe fn send(&mut self, origin: Origin, message: &Message<'_>) -> Result<()> {
        let (id, context) = self.state.destination(origin.station, message.peer)?;
        let peer = &mut self.state.peers[id];
        let len = message.buffers.len();
        if context == 0 && goes_directly(peer, message.flags, len) {
            let (header, _) = describe(message, peer.credit.returnable_kib());
            let payload = Payload { segments: message.buffers.segments(), len };
            // SAFETY: the caller vouches for the buffers.
            if unsafe { self.link.transport.send(id, header.words().as_bytes(), payload) }.is_ok() {
                account(peer, header, len);
                self.report_sent(origin, message);
                return Ok(());
            }
        }
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.send_tracked(origin, message) }
    }

    #[inline(never)]
    unsafe fn send_tracked(&mut self, origin: Origin, message: &Message<'_>) -> Result<()> {
        let (Plain { flags, tag, data, .. }, what) = describe(message, 0);
        let mut header = Header::new(kind::MESSAGE, flags, 0, tag, data);
        if message.flags.contains(OpFlags::MATCH_COMPLETE) {
            header.flags |= flag::ACK_ON_MATCH;
        } else if message.flags.intersects(ARRIVAL) {
            header.flags |= flag::ACK_ON_ARRIVAL;
        }
        let mut operation = self.prepare(origin, message.peer, header, what, message.context, message.flags)?;
        (operation.source, operation.descriptor) =
            (memory::keep(message.buffers.segments()), message.buffers.descriptor(0));
        (operation.source_len, operation.len) = (message.buffers.len(), message.buffers.len());
        self.submit(operation)
    }

    pub(crate) unsafe fn write(&mut self, origin: Origin, rma: &Rma<'_>) -> Result<()> {
        let (data_flag, data) = cq_data(rma.flags, rma.data);
        let header = Header::new(kind::WRITE, data_flag, 0, 0, data);
        let what = CompletionFlags::RMA | CompletionFlags::WRITE;
        let mut operation = self.prepare(origin, rma.peer, header, what, rma.context, rma.flags)?;
        operation.source = memory::keep(rma.buffers.segments());
        (operation.source_len, operation.len) = (rma.buffers.len(), rma.buffers.len());
        (operation.spans, operation.descriptor) = (trimmed(rma.remote, operation.len), rma.buffers.descriptor(0));
        self.submit(operation)
    }

    pub(crate) unsafe fn read(&mut self, origin: Origin, rma: &Rma<'_>) -> Result<()> {
        let what = CompletionFlags::RMA | CompletionFlags::READ;
        let mut operation =
            self.prepare(origin, rma.peer, Header::new(kind::READ, 0, 0, 0, 0), what, rma.context, rma.flags)?;
        (operation.result, operation.len) = (memory::keep(rma.buffers.segments()), rma.buffers.len());
        (operation.spans, operation.descriptor) = (trimmed(rma.remote, operation.len), rma.buffers.descriptor(0));
        self.submit(operation)
    }

    pub(crate) unsafe fn atomic(&mut self, origin: Origin, atomic: &Atomic<'_>) -> Result<()> {
        let (data_flag, data) = cq_data(atomic.flags, atomic.data);
        let request = AtomicRequest { class: atomic.class, datatype: atomic.datatype, op: atomic.op };
        let header = Header::new(kind::ATOMIC, data_flag, 0, request.pack(), data);
        let direction =
            if atomic.class == AtomicClass::Update { CompletionFlags::WRITE } else { CompletionFlags::READ };
        let mut operation = self.prepare(
            origin,
            atomic.peer,
            header,
            CompletionFlags::ATOMIC | direction,
            atomic.context,
            atomic.flags,
        )?;
        operation.len = atomic.target_len();
        operation.spans = trimmed(atomic.remote, operation.len);
        operation.result = memory::prefix(atomic.result.segments(), operation.len);
        operation.source = memory::keep(atomic.operands.segments());
        operation.source.extend(memory::prefix(atomic.compare.segments(), operation.len));
        operation.source_len = operation.source.iter().map(|segment| segment.len).sum();
        if operation.source.len() > MAX_SEGMENTS {
            // SAFETY: the caller vouches for the buffers.
            unsafe { operation.take_copy() };
        }
        self.submit(operation)
    }

    /// Cancels one receive, or one operation that has not started.
    pub(crate) fn cancel(&mut self, station: StationId, context: Context) -> bool {
        if self.state.cancel_receive(station, context) {
            return true;
        }
        let is_waiting = |operation: &Operation| {
            (operation.origin.station, operation.context) == (station, context)
                && operation.awaits.contains(Awaits::START)
        };
        let found = self.state.operations.iter().find(|(_, operation)| is_waiting(operation)).map(|(id, _)| id as u32);
        found.inspect(|&id| self.state.cancel_operation(id));
        self.answer();
        found.is_some()
    }

    #[inline]
    fn prepare(
        &mut self,
        origin: Origin,
        addr: Addr,
        mut header: Header,
        what: CompletionFlags,
        context: Context,
        flags: OpFlags,
    ) -> Result<Operation> {
        self.state.check_running()?;
        Reserve::check()?;
        let (peer, receive_context) = self.state.destination(origin.station, addr)?;
        header.op = (u32::from(receive_context) << OPERATION_BITS).into();
        if self.state.stations[origin.station].room == 0 || self.state.operations.len() >> OPERATION_BITS > 0 {
            return Err(ErrorKind::Again.into());
        }
        self.route(peer)?;
        Ok(Operation::new(origin, peer, header, what, context, flags))
    }

    /// Starts an operation now or queues it. An inject does not wait, because its source is going.
    fn submit(&mut self, mut operation: Operation) -> Result<()> {
        // A provider may offer more than the engine can copy during a call.
        if operation.flags.contains(OpFlags::INJECT) && operation.source_len > SMALL_PAYLOAD_LEN {
            let fault = Fault::value(ErrorKind::MessageSize, "len", operation.source_len, "is too large for an inject");
            return Err(fault.accepted(format!("at most {INJECT_LEN}")).into());
        }
        // Behind a flood, room may come only once this very message has got through. A trial needs the peer's polling.
        let Peer { credit, trial, .. } = &self.state.peers[operation.peer];
        if operation.flags.contains(OpFlags::INJECT) && (credit.starved || trial.is_some()) {
            operation.flags -= OpFlags::INJECT;
            operation.is_held_inject = true;
            // SAFETY: the caller of the inject vouches for its source during the call.
            unsafe { operation.take_copy() };
        }
        let (peer, inject) = (operation.peer, operation.flags.contains(OpFlags::INJECT));
        let station = operation.origin.station;
        let id = self.state.operations.insert(operation) as u32;
        self.state.stations[station].room -= 1;
        if self.state.peers[peer].requests.is_empty() && self.start(id).is_ok() {
            if self.link.has_loopback() {
                self.pump();
            }
        } else if inject {
            self.state.operations.remove(id as usize);
            self.state.stations[station].room += 1;
            return Err(ErrorKind::Again.into());
        } else {
            self.state.peers[peer].requests.push_back(id);
            self.state.list(peer);
        }
        Ok(())
    }
}
