//! The application's outbound calls.

use fabric_core::{
    Addr, Atomic, AtomicClass, Completion, CompletionFlags, Context, ErrorKind, Fault, Message, OpFlags, RemoteSpan,
    Reserve, Result, Rma,
};
use zerocopy::IntoBytes;

use super::operation::Operation;
use super::peers::{Path, Peer};
use super::{ContextId, Engine, Origin, State};
use crate::carrier::{MAX_SEGMENTS, Payload, SMALL_PAYLOAD_LEN};
use crate::memory;
use crate::offer::INJECT_LEN;
use crate::peer::PeerId;
use crate::wire::{AtomicRequest, Header, OPERATION_BITS, ShortHeader, Spans, flag, kind};

/// The completion levels that only the peer can vouch for.
const ARRIVAL: OpFlags = OpFlags::TRANSMIT_COMPLETE.union(OpFlags::DELIVERY_COMPLETE);

/// The flags that make a send more than a copy into a carrier.
const TRACKED: OpFlags = ARRIVAL.union(OpFlags::MATCH_COMPLETE).union(OpFlags::FENCE);

#[inline(always)]
fn cq_data(flags: OpFlags, data: u64) -> (u8, u64) {
    if flags.contains(OpFlags::REMOTE_CQ_DATA) { (flag::CQ_DATA, data) } else { (0, 0) }
}

#[inline(always)]
pub(super) fn describe(message: &Message<'_>, credit: u16) -> (ShortHeader, CompletionFlags) {
    let (data_flag, data) = cq_data(message.flags, message.data);
    let (tag_flag, what) = match message.tag {
        Some(_) => (flag::TAGGED, CompletionFlags::TAGGED),
        None => (0, CompletionFlags::MSG),
    };
    (
        ShortHeader { flags: tag_flag | data_flag, credit, tag: message.tag.unwrap_or(0), data },
        what | CompletionFlags::SEND,
    )
}

/// Whether a message can skip every queue.
#[inline(always)]
pub(super) fn takes_short_path(peer: &Peer, flags: OpFlags, len: usize) -> bool {
    len < peer.short_below
        && !flags.intersects(TRACKED)
        && peer.requests.is_empty()
        && peer.credit.covers(len, false)
        && !Reserve::is_short()
}

#[inline(always)]
pub(super) fn account(peer: &mut Peer, sent: ShortHeader, len: usize) {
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

/// Whether a carrier that [needs confirmation](crate::carrier::Properties::needs_confirmation) must give it.
#[inline(always)]
pub(super) fn is_confirmed(flags: OpFlags) -> bool {
    flags & (OpFlags::INJECT | OpFlags::COMPLETION) != OpFlags::INJECT
}

impl State {
    /// As [`destination`](Self::destination), if that is at hand and frames need not name a context.
    #[inline(always)]
    pub(super) fn short_destination(&mut self, ctx: ContextId, addr: Addr) -> Option<(PeerId, &mut Peer)> {
        if ctx == ContextId::HOME || !self.peers.sessions.config().is_for_connections {
            return self.peers.known(addr);
        }
        let id = self.contexts.get_mut(ctx)?.connection.as_ref()?.open_to()?;
        Some((id, self.peers.get_mut(id)?))
    }

    /// The peer and its receive context. A connection has only one, whatever `addr` is.
    #[inline(always)]
    pub(super) fn destination(&mut self, ctx: ContextId, addr: Addr) -> Result<(PeerId, u8)> {
        match &self.contexts[ctx].connection {
            Some(connection) => Ok((connection.destination()?, 0)),
            None => self.peers.resolve(addr),
        }
    }
}

/// Each method has the contract of its namesake in [`fabric_core::provider::Endpoint`].
impl Engine {
    #[inline(never)]
    pub(super) fn report_sent(&mut self, origin: Origin, message: &Message<'_>) {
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
        let (id, context) = self.state.destination(origin.ctx, message.peer)?;
        let peer = &mut self.state.peers[id];
        let len = message.buffers.len();
        if let Path::Open(connection) = peer.path
            && context == 0
            && takes_short_path(peer, message.flags, len)
        {
            let (header, _) = describe(message, peer.credit.returnable_kib());
            let (payload, outlet) =
                (Payload { segments: message.buffers.segments(), len }, self.transport.routes.outlet(connection));
            let is_done_at_once = !(outlet.properties.needs_confirmation && is_confirmed(message.flags));
            // SAFETY: the caller vouches for the buffers.
            if is_done_at_once && unsafe { peer.stream.send(outlet, header.words().as_bytes(), payload, false) }.is_ok()
            {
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
        let (ShortHeader { flags, tag, data, .. }, what) = describe(message, 0);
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
        let (peer, receive_context) = self.state.destination(origin.ctx, addr)?;
        header.op = (u32::from(receive_context) << OPERATION_BITS).into();
        let (ctx, to) = (&self.state.contexts[origin.ctx], &self.state.peers[peer]);
        let is_full = ctx.room == 0 || to.requests.len() + to.under_way >= ctx.peer_limit;
        if is_full || self.state.operations.len() >> OPERATION_BITS > 0 {
            return Err(ErrorKind::Again.into());
        }

        Ok(Operation::new(origin, peer, header, what, context, flags))
    }

    /// Starts an operation now or queues it. An inject does not wait, because its source is going.
    fn submit(&mut self, mut operation: Operation) -> Result<()> {
        // A provider may offer more than the engine can copy during a call.
        if operation.flags.contains(OpFlags::INJECT) && operation.source_len > SMALL_PAYLOAD_LEN {
            let fault = Fault::value(ErrorKind::MessageSize, "len", operation.source_len, "is too large for an inject");
            return Err(fault.accepted(format!("at most {INJECT_LEN}")).into());
        }
        let (peer, ctx, inject) = (operation.peer, operation.origin.ctx, operation.flags.contains(OpFlags::INJECT));
        let mut refusal = None;
        if self.state.peers[peer].refusal.is_some() {
            refusal = self.state.take_refusal(peer, inject);
        }
        if let Some(refusal) = refusal.take_if(|_| inject) {
            return Err(refusal.fault.into());
        }
        if matches!(self.state.peers[peer].path, Path::None | Path::Draining(_))
            && !self.open_datagram_path(peer)
            && inject
        {
            self.hold_inject(&mut operation)?;
        }
        let needs_confirmation =
            || self.transport.properties(self.state.peers[peer].path).is_some_and(|it| it.needs_confirmation);
        let is_confirmed = inject && operation.flags.contains(OpFlags::COMPLETION) && needs_confirmation();
        if is_confirmed {
            // SAFETY: the caller of the inject vouches for its source during the call.
            unsafe { operation.take_copy() };
        }
        let inject = inject && !operation.is_first_inject;
        let context = operation.context;
        let id = self.state.operations.insert(operation) as u32;
        self.state.cancel_index.note(context, id, self.state.operations.len());
        self.state.contexts[ctx].room -= 1;
        if let Some(refusal) = refusal {
            self.state.fail_unstarted(id, refusal.fault.into());
        } else if self.is_next(peer) && self.start(id).is_ok() {
            if self.transport.has_loopback() {
                self.pump();
            }
        } else if inject {
            self.state.operations.remove(id as usize);
            self.state.contexts[ctx].room += 1;
            return Err(ErrorKind::Again.into());
        } else {
            self.state.peers[peer].requests.push_back(id);
            self.state.list(peer);
            if self.state.peers[peer].path == Path::None {
                self.answer();
            } else if self.state.peers[peer].waits_for_device() {
                self.call_thread();
            } else {
                self.expect_answer(id);
            }
        }
        Ok(())
    }

    /// Whether nothing that is queued for the peer must go before a new operation.
    #[inline]
    fn is_next(&self, id: PeerId) -> bool {
        let peer = &self.state.peers[id];
        peer.requests.is_empty()
            && (peer.short_below > 0
                || !peer.stream.has_unsent() && peer.path.connection().is_none_or(|it| !self.transport.has_unsent(it)))
    }
}
