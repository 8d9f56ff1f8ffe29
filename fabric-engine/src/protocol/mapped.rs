//! Accesses to a region that the initiator has mapped. They are its own loads, stores and atomic instructions.
//!
//! They need no order of their own, because one is made only when all earlier operations to its peer have finished.

use fabric_core::Access;

use super::operation::Operation;
use super::transmit::Snapshot;
use super::{ContextId, Engine, State};
use crate::atomic::Arithmetic;
use crate::carrier::{MappableRegion, Payload};
use crate::memory;
use crate::peer::PeerId;
use crate::wire::{AtomicRequest, OPERATION_BITS, flag, kind};

/// Closing a region waits for an access, so a longer one goes as frames.
const MAX_LEN: usize = 1 << 20;

/// The widest element that the processor changes atomically for every process.
const MAX_ELEMENT_LEN: usize = 8;

impl State {
    pub(super) fn mappable(&mut self, id: PeerId, key: u64) -> Option<MappableRegion> {
        let is_served = self.peers.get(id).is_some_and(|peer| !peer.is_muted) && !self.is_closing;
        let ctx = is_served.then(|| self.context_for(id, 0).ok()?).flatten()?;
        // Any other context can close, or get a counter, while its peers stay connected.
        let is_whole_endpoint = ctx == ContextId::HOME && self.contexts.ids().len() == 1;
        let context = &mut self.contexts[ctx];
        context.target.mappable(key).filter(|_| is_whole_endpoint && !context.reports.counts_remote_accesses())
    }
}

impl Engine {
    /// Returns once no peer touches the region of `key`, or with `None` any, through a mapping of its own.
    pub(crate) fn revoke_mappings(&mut self, key: Option<u64>) {
        for memory in self.transport.routes.list.iter_mut().filter_map(|route| route.carrier.remote_memory()) {
            memory.revoke_mappings(key);
        }
    }

    /// Before an exit, which a peer that is stopped in an access must not delay.
    pub(crate) fn abandon_mappings(&mut self) {
        for memory in self.transport.routes.list.iter_mut().filter_map(|route| route.carrier.remote_memory()) {
            memory.abandon_mappings();
        }
    }

    /// Does and finishes an operation that is next for its peer. `false` declines with no effect.
    pub(super) fn access_mapped(&mut self, id: u32) -> bool {
        let operation = &self.state.operations[id as usize];
        let (peer, header) = (&mut self.state.peers[operation.peer], operation.header);
        let &[span] = &operation.spans[..] else { return false };
        let is_plain =
            !header.has(flag::CQ_DATA) && header.op.get() >> OPERATION_BITS == 0 && !operation.is_first_inject;
        if !is_plain || peer.under_way > 0 || span.len != operation.len || span.len > MAX_LEN {
            return false;
        }
        let request = AtomicRequest::unpack(header.a.get()).filter(|_| header.kind == kind::ATOMIC);
        let rights = match (header.kind, request) {
            (kind::READ, _) => Access::REMOTE_READ,
            (kind::WRITE, _) if operation.source_len == span.len => Access::REMOTE_WRITE,
            (_, Some(request)) => request.rights(),
            _ => return false,
        };
        // SAFETY: the carrier has mapped the span with those rights, and the buffers are the engine's.
        let mut work = |target: *mut u8| unsafe {
            match request {
                Some(request) => return apply(request, operation, target),
                None if header.kind == kind::READ => {
                    memory::scatter(std::slice::from_raw_parts(target, span.len), &operation.result)
                }
                None => {
                    let mut to = target;
                    for segment in &operation.source {
                        memory::publish(segment.base, to, segment.len);
                        to = to.add(segment.len);
                    }
                }
            }
            true
        };
        let memory = self.transport.remote_memory(peer.path);
        if !memory.is_some_and(|(memory, connection)| memory.access_mapped(connection, span, rights, &mut work)) {
            return false;
        }
        peer.traffic.count(span.len);
        self.state.by_device += 1;
        self.state.finish(id);
        true
    }
}

/// Declines elements that the target would change under a lock of its own.
///
/// # Safety
///
/// `target` has the operation's length and the rights that it needs, and its buffers can be used.
unsafe fn apply(request: AtomicRequest, operation: &Operation, target: *mut u8) -> bool {
    let Ok(arithmetic) = Arithmetic::new(request.datatype, request.op) else { return false };
    let (size, len) = (arithmetic.size, operation.len);
    if size > MAX_ELEMENT_LEN
        || !(target.addr() | len).is_multiple_of(size)
        || operation.source_len != request.lists() * len
    {
        return false;
    }
    let (mut values, mut old) = (Snapshot::from_elem(0, operation.source_len), Snapshot::from_elem(0, len));
    // SAFETY: the caller vouches for the buffers and the target, in which each element lies.
    unsafe {
        Payload { segments: &operation.source, len: values.len() }.copy_to(values.as_mut_ptr());
        for (old, at) in old.chunks_exact_mut(size).zip((0..).step_by(size)) {
            let [operand, compare] = [at, len + at].map(|at| values.get(at..at + size).unwrap_or_default());
            arithmetic.apply(target.add(at), operand, compare, old);
        }
        memory::scatter(&old, &operation.result);
    }
    true
}
