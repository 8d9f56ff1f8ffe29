//! The short path of a small read or write that goes as a frame, or through a mapping.

use fabric_core::{Access, Completion, CompletionFlags, IoVec, OpFlags, RemoteSpan, Reserve, Rma};
use zerocopy::IntoBytes;

use super::operation::{Awaits, Operation};
use super::peers::Path;
use super::{ContextId, Engine, State};
use crate::carrier::{Carrier, ConnectionId, Payload, SMALL_PAYLOAD_LEN};
use crate::memory;
use crate::peer::{HEADER_UNITS, PeerId};
use crate::wire::{Header, OPERATION_BITS, access_words, flag, kind};

impl Engine {
    /// The usual [`write`](Self::write), or with `IS_READ` the usual [`read`](Self::read). `false` declines with no effect.
    ///
    /// # Safety
    ///
    /// As for those.
    #[inline(always)]
    pub(crate) unsafe fn access_short<const IS_READ: bool>(&mut self, ctx: ContextId, rma: &Rma<'_>) -> bool {
        let Some((id, peer)) = self.state.short_destination(ctx, rma.peer) else { return false };
        let Path::Open(connection) = peer.path else { return false };
        let Some(route) = self.transport.routes.in_use(connection) else { return false };
        // SAFETY: the contract is the same.
        unsafe {
            if route.properties.has_accesses {
                !IS_READ && self.write_by_device(ctx, rma)
            } else if !route.properties.retains || route.properties.needs_confirmation {
                false
            } else if IS_READ {
                route.carrier.read_short(connection.id(), &mut self.state, id, ctx, rma)
            } else {
                route.carrier.write_short(connection.id(), &mut self.state, id, ctx, rma)
            }
        }
    }
}

impl State {
    /// Gives a carrier that retains its frames an access of one small stretch, if that can skip every queue.
    ///
    /// # Safety
    ///
    /// As for [`Engine::access_short`].
    #[inline(always)]
    pub(super) unsafe fn send_access<const IS_READ: bool>(
        &mut self,
        (carrier, id): (&mut impl Carrier, ConnectionId),
        to: PeerId,
        ctx: ContextId,
        rma: &Rma<'_>,
    ) -> bool {
        let (&[local @ IoVec { len, .. }], &[span]) = (rma.buffers.segments(), rma.remote) else { return false };
        let (peer, context, entry) = (&mut self.peers[to], &mut self.contexts[ctx], self.operations.vacant_entry());
        let is_usual = (1..=SMALL_PAYLOAD_LEN).contains(&len)
            && (len < peer.short_below) & peer.requests.is_empty() & !rma.flags.contains(OpFlags::FENCE)
            && (context.room > 0) & (peer.under_way < context.peer_limit) & (entry.key() >> OPERATION_BITS == 0)
            && !Reserve::is_short();
        if !is_usual {
            return false;
        }
        let (flags, data) =
            if !IS_READ && rma.flags.contains(OpFlags::REMOTE_CQ_DATA) { (flag::CQ_DATA, rma.data) } else { (0, 0) };
        let (kind, direction, awaits) = match IS_READ {
            true => (kind::READ, CompletionFlags::READ, Awaits::REPLY),
            false => (kind::WRITE, CompletionFlags::WRITE, Awaits::ACK),
        };
        let (span, credit) = (RemoteSpan { len, ..span }, peer.credit.returnable_kib());
        if peer.under_way == 0
            && flags == 0
            && let Some(remote) = carrier.remote_memory()
        {
            // SAFETY: the carrier has mapped the span with those rights, and the caller vouches for the buffer.
            let mut copy = |target: *mut u8| unsafe {
                if IS_READ {
                    memory::copy(target, local.base, len)
                } else {
                    memory::publish(local.base, target, len)
                };
                true
            };
            if remote.access_mapped(
                id,
                span,
                if IS_READ { Access::REMOTE_READ } else { Access::REMOTE_WRITE },
                &mut copy,
            ) {
                peer.traffic.count(len);
                self.by_device += 1;
                let completion = Completion {
                    context: rma.context,
                    flags: CompletionFlags::RMA | direction,
                    ..Completion::default()
                };
                self.succeed(ctx.into(), completion, None, rma.flags.contains(OpFlags::COMPLETION), len);
                return true;
            }
        }
        let words = access_words((kind, flags), credit, entry.key() as u32, data, span);
        let payload = if IS_READ { Payload::default() } else { Payload { segments: &[local], len } };
        // SAFETY: the caller vouches for the source during the call. An inject counts as sent once that returns.
        let sent = unsafe {
            if rma.flags.contains(OpFlags::INJECT) {
                carrier.send(id, words.as_bytes(), payload)
            } else {
                carrier.send_lazily(id, words.as_bytes(), payload)
            }
        };
        if sent.is_err() {
            return false;
        }
        if let Some(memory) = carrier.remote_memory() {
            memory.expect_answer(id);
        }
        peer.stream.sent += HEADER_UNITS + payload.len as u64;
        peer.credit.returned(credit);
        peer.traffic.count(len);
        (context.room, peer.under_way) = (context.room - 1, peer.under_way + 1);
        let (header, what) = (Header::new(kind, flags, 0, 0, data), CompletionFlags::RMA | direction);
        let operation = entry.fill(
            #[inline(always)]
            || Operation::new(ctx.into(), to, header, what, rma.context, rma.flags),
        );
        (operation.awaits, operation.len) = (awaits, len);
        operation.spans.push(span);
        if IS_READ {
            operation.result.push(local);
        }
        true
    }
}
