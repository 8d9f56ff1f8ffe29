//! The target's side of RMA and atomics.

use std::sync::{Arc, Mutex};

use fabric_core::{
    Access, AtomicClass, Caps, Completion, CompletionFlags, ErrorKind, Fault, IoVec, RemoteSpan, tolerance,
};
use hashbrown::HashMap;

use super::detach::out_of_memory;
use super::native::Grant;
use super::operation::Lender;
use super::peers::Peer;
use super::receive::Label;
use super::region::{RegionEntry, RegionSource};
use super::transmit::{Answer, Snapshot};
use super::{ContextId, Engine, State};
use crate::atomic::Arithmetic;
use crate::carrier::{DeviceHandle, MAX_SEGMENTS, MappableRegion, SMALL_PAYLOAD_LEN};
use crate::memory::{self, Segments};
use crate::peer::PeerId;
use crate::wire::{AtomicRequest, Header, Reason, Refusal, Spans, read_only_span, read_spans};

/// The longest payload of an acknowledgement.
const MAX_ACKS_LEN: usize = 1024;

pub(super) struct Target {
    rights: Access,
    /// A datagram endpoint never becomes a target.
    may_gain: bool,
    source: RegionSource,
    /// The regions that peers have used here. One that closes is revoked from this table.
    regions: HashMap<u64, Arc<RegionEntry>>,
}

/// A large read, which is answered straight from its regions.
pub(super) struct Loan {
    pub(super) ctx: ContextId,
    pub(super) peer: PeerId,
    pub(super) op: u32,
    pub(super) segments: Segments,
    pub(super) len: usize,
    /// Whether the stream has it; otherwise it is among the peer's answers.
    pub(super) lent: bool,
    spans: Spans,
    /// What `segments` points to, where the regions had too many.
    _gathered: Vec<u8>,
}

/// A write whose bytes are arriving.
pub(super) struct Write {
    pub(super) ctx: ContextId,
    header: Header,
    spans: Spans,
    len: usize,
    pub(super) refusal: Option<Refusal>,
}

/// The room of replies that have left, so that a stream of small reads allocates nothing.
#[derive(Default)]
pub(super) struct SpareSnapshots(Vec<Snapshot>);

impl SpareSnapshots {
    const MOST: usize = 512;

    /// An empty one with room for `len` bytes.
    #[inline(always)]
    fn take(&mut self, len: usize) -> Snapshot {
        let mut bytes = Snapshot::new();
        if len > bytes.capacity() {
            bytes = self.0.pop().unwrap_or(bytes);
            bytes.reserve_exact(len);
        }
        bytes
    }

    #[inline(always)]
    pub(super) fn put(&mut self, mut bytes: Snapshot) {
        if bytes.spilled() && self.0.len() < Self::MOST {
            bytes.clear();
            self.0.push(bytes);
        }
    }
}

impl Write {
    /// Its region or its endpoint is closing.
    pub(super) fn refuse(&mut self) {
        self.refusal = Some(Refusal { reason: Reason::Closed, key: self.spans.first().map_or(0, |span| span.key) });
    }
}

impl Target {
    pub(super) fn new(caps: Caps, may_gain: bool, source: RegionSource) -> Self {
        let rights = Access::from_bits_truncate(caps.bits());
        Self { rights, may_gain, source, regions: HashMap::new() }
    }

    pub(super) fn keys(&self) -> Vec<u64> {
        self.regions.keys().copied().collect()
    }

    /// Whether the endpoint's lack of these rights is tolerated. Its regions' own still hold.
    #[cold]
    fn gains(&mut self, rights: Access) -> bool {
        let fault =
            Fault::flags(ErrorKind::AccessDenied, "capability", rights - self.rights, "is missing from the endpoint");
        let gains =
            self.may_gain && tolerance::excuse("a peer's access", fault, "each region's rights decide").is_none();
        self.rights |= if gains { rights } else { Access::empty() };
        gains
    }

    fn region(&mut self, key: u64) -> Option<&RegionEntry> {
        Some(match self.regions.entry(key) {
            hashbrown::hash_map::Entry::Occupied(known) => known.into_mut(),
            hashbrown::hash_map::Entry::Vacant(new) => new.insert((self.source)(key)?),
        })
    }

    /// What a peer may do to the region of `key` through a rail's `device`, if there is such a region.
    pub(super) fn grant(&mut self, key: u64, device: usize) -> Option<Grant> {
        let (rights, region) = (self.rights, self.region(key)?);
        let (rights, handle) = match region.device_handle(device) {
            Some(handle) => (rights & region.access, handle),
            None => (Access::empty(), DeviceHandle { address: 0, registration: 0 }),
        };
        Some(Grant { rights, base: region.base, len: region.len, handle })
    }

    pub(super) fn mappable(&mut self, key: u64) -> Option<MappableRegion> {
        let (rights, region) = (self.rights, self.region(key)?);
        Some(MappableRegion { memory: region.mappable()?, base: region.base, rights: rights & region.access })
    }

    /// The local memory of `spans`, if the peer may use all of it with these `rights`.
    fn locate(&mut self, spans: &[RemoteSpan], rights: Access) -> Result<Segments, Refusal> {
        let lacking = |granted: Access, [read, write]: [Reason; 2]| match rights - granted {
            lacks if lacks.contains(Access::REMOTE_WRITE) => Err(write),
            lacks if lacks.contains(Access::REMOTE_READ) => Err(read),
            _ => Ok(()),
        };
        let mut segments = Segments::new();
        for span in spans {
            let mut locate = || {
                if !self.rights.contains(rights) && !self.gains(rights) {
                    lacking(self.rights, [Reason::EndpointNotReadable, Reason::EndpointNotWritable])?;
                }
                let region = self.region(span.key).ok_or(Reason::UnknownKey)?;
                lacking(region.access, [Reason::NotReadable, Reason::NotWritable])?;
                region.locate(span.address, span.len, &mut segments).ok_or(Reason::OutOfBounds)
            };
            locate().map_err(|reason| Refusal { reason, key: span.key })?;
        }
        Ok(segments)
    }

    /// The usual [`locate`](Self::locate): one span, in a region that peers have used. `None` declines.
    #[inline(always)]
    fn locate_short(&self, spans: &[u8], rights: Access) -> Option<(&RegionEntry, IoVec)> {
        let span = read_only_span(spans).filter(|span| span.len > 0)?;
        let region = self.regions.get(&span.key).filter(|region| (self.rights & region.access).contains(rights))?;
        Some((region, region.locate_in_first(span.address, span.len)?))
    }

    fn count_writes(&self, spans: &[RemoteSpan]) {
        for (index, span) in spans.iter().enumerate() {
            let same_region = |other: &&RemoteSpan| other.key == span.key;
            if let Some(region) =
                self.regions.get(&span.key).filter(|_| !spans[..index].iter().any(|other| same_region(&other)))
            {
                region.count_write(|| spans.iter().filter(same_region).map(|span| span.len).sum());
            }
        }
    }
}

const MALFORMED: &str = "sent a malformed access to memory";

impl State {
    pub(super) fn write_requested(
        &mut self,
        &Label { ctx, header, len, .. }: &Label,
        spans: &[u8],
    ) -> Result<(Segments, Write), &'static str> {
        let (spans, _) = read_spans(spans).filter(|(_, total)| *total == len).ok_or(MALFORMED)?;
        let room = self.contexts[ctx].target.locate(&spans, Access::REMOTE_WRITE);
        let write = Write { ctx, header, spans, len, refusal: room.as_ref().err().copied() };
        Ok((room.unwrap_or_default(), write))
    }

    /// Does the usual write, which has come whole. `false` declines with no effect.
    #[inline(always)]
    pub(super) fn write_short(
        &mut self,
        &Label { peer, ctx, header, len, .. }: &Label,
        spans: &[u8],
        bytes: &[u8],
    ) -> bool {
        let found = self.contexts[ctx].target.locate_short(spans, Access::REMOTE_WRITE);
        let Some((region, room)) = found.filter(|(_, room)| room.len == bytes.len()) else { return false };
        // SAFETY: a region in the table is open, and this one may be written.
        unsafe { memory::publish(bytes.as_ptr(), room.base, room.len) };
        region.count_write(|| len);
        self.accessed((ctx, peer), CompletionFlags::RMA | CompletionFlags::REMOTE_WRITE, header.cq_data(), len);
        self.acknowledge_access(peer, header.op.get());
        true
    }

    /// Accesses that follow each other share one acknowledgement.
    #[inline(always)]
    fn acknowledge_access(&mut self, peer: PeerId, op: u32) {
        let number = op.to_le_bytes();
        match self.peers[peer].answers.back_mut() {
            Some(Answer::Acks { bytes, .. }) if bytes.len() < MAX_ACKS_LEN => {
                if bytes.capacity() - bytes.len() < number.len() {
                    let few = std::mem::replace(bytes, self.spare_snapshots.take(MAX_ACKS_LEN));
                    bytes.extend_from_slice(&few);
                }
                let len = bytes.len();
                // SAFETY: there is room for the number, which is written before it is counted.
                unsafe {
                    bytes.as_mut_ptr().add(len).cast::<[u8; 4]>().write(number);
                    bytes.set_len(len + number.len());
                }
            }
            _ => self.peers[peer].answers.push_back(Answer::Acks { op, bytes: Snapshot::new() }),
        }
        self.list(peer);
    }

    pub(super) fn written(&mut self, peer: PeerId, write: Write) {
        let op = write.header.op.get();
        if let Some(refusal) = write.refusal {
            return self.answer(peer, Answer::Bare(refusal.to_ack(op)));
        }
        self.contexts[write.ctx].target.count_writes(&write.spans);
        self.accessed(
            (write.ctx, peer),
            CompletionFlags::RMA | CompletionFlags::REMOTE_WRITE,
            write.header.cq_data(),
            write.len,
        );
        self.acknowledge_access(peer, op);
    }

    /// Reports the CQ data of a write that the peer's device has done.
    pub(super) fn written_by_device(&mut self, peer: PeerId, len: usize, data: u64) {
        self.peers[peer].writes_taken = self.peers[peer].writes_taken.wrapping_add(1);
        if !(self.peers[peer].is_muted || self.is_closing)
            && let Ok(Some(ctx)) = self.context_for(peer, 0)
        {
            self.accessed((ctx, peer), CompletionFlags::RMA | CompletionFlags::REMOTE_WRITE, Some(data), len);
        }
    }

    pub(super) fn read_requested(&mut self, label: &Label, spans: &[u8]) -> Result<(), &'static str> {
        let Label { peer, ctx, header, .. } = *label;
        let (op, short) = (header.op.get(), self.contexts[ctx].target.locate_short(spans, Access::REMOTE_READ));
        if let Some((_, IoVec { base, len: len @ ..=SMALL_PAYLOAD_LEN })) = short {
            let mut bytes = self.spare_snapshots.take(len);
            // SAFETY: a region in the table is open, and the copy fills the room that was reserved.
            unsafe {
                memory::copy(base, bytes.as_mut_ptr(), len);
                bytes.set_len(len);
            }
            self.accessed((ctx, peer), CompletionFlags::RMA | CompletionFlags::REMOTE_READ, None, len);
            self.answer(peer, Answer::Reply { op, bytes });
            return Ok(());
        }
        let (spans, len) = read_spans(spans).ok_or(MALFORMED)?;

        let answer = match self.contexts[ctx].target.locate(&spans, Access::REMOTE_READ) {
            Err(refusal) => Answer::Bare(refusal.to_ack(op)),
            Ok(segments) if len <= SMALL_PAYLOAD_LEN => {
                let mut bytes = Snapshot::from_elem(0, len);
                let payload = crate::carrier::Payload { segments: &segments, len };
                // SAFETY: a region in the table is open, and the snapshot has room.
                unsafe { payload.copy_to(bytes.as_mut_ptr()) };
                self.accessed((ctx, peer), CompletionFlags::RMA | CompletionFlags::REMOTE_READ, None, len);
                Answer::Reply { op, bytes }
            }
            Ok(mut segments) => {
                let mut gathered = Vec::new();
                if segments.len() > MAX_SEGMENTS {
                    // SAFETY: a region in the table is open.
                    unsafe { memory::gather(&segments, &mut gathered) };
                    segments = memory::keep(&[IoVec::from(&gathered[..])]);
                }
                let loan = Loan { ctx, peer, op, segments, len, lent: false, spans, _gathered: gathered };
                Answer::Region(self.loans.insert(loan) as u32)
            }
        };
        self.answer(peer, answer);
        Ok(())
    }

    /// The regions of a large read are free again.
    pub(super) fn end_loan(&mut self, number: u32) {
        let loan = self.loans.remove(number as usize);
        self.accessed((loan.ctx, loan.peer), CompletionFlags::RMA | CompletionFlags::REMOTE_READ, None, loan.len);
    }

    pub(super) fn atomic_requested(
        &mut self,
        &Label { peer, ctx, header, .. }: &Label,
        spans: &[u8],
        payload: &[u8],
    ) -> Result<(), &'static str> {
        let (spans, len) = read_spans(spans).ok_or(MALFORMED)?;
        let request =
            AtomicRequest::unpack(header.a.get()).filter(|request| request.class.has(request.op)).ok_or(MALFORMED)?;
        let arithmetic = Arithmetic::new(request.datatype, request.op).map_err(|_| MALFORMED)?;
        let size = arithmetic.size;
        let rights = request.rights();
        if len > arithmetic.max_count() * size || payload.len() != request.lists() * len {
            return Err(MALFORMED);
        }
        let op = header.op.get();
        let whole = |segments: Segments| match segments.iter().all(|segment| segment.len % size == 0) {
            true => Ok(segments),
            false => Err(Refusal { reason: Reason::SplitElement, key: spans[0].key }),
        };
        let segments = match self.contexts[ctx].target.locate(&spans, rights).and_then(whole) {
            Ok(segments) => segments,
            Err(refusal) => {
                self.answer(peer, Answer::Bare(refusal.to_ack(op)));
                return Ok(());
            }
        };

        let device_held_off = self.atomic_unit.map(Mutex::lock);
        let mut old = Snapshot::from_elem(0, len);
        let elements =
            segments.iter().flat_map(|segment| (0..segment.len).step_by(size).map(|at| segment.base.wrapping_add(at)));
        for ((element, old), at) in elements.zip(old.chunks_exact_mut(size)).zip((0..).step_by(size)) {
            let [operand, compare] = [at, len + at].map(|at| payload.get(at..at + size).unwrap_or_default());
            // SAFETY: the element lies in an open region with the rights that the operation needs.
            unsafe { arithmetic.apply(element, operand, compare, old) };
        }
        drop(device_held_off);

        if rights.contains(Access::REMOTE_WRITE) {
            self.contexts[ctx].target.count_writes(&spans);
        }
        let is_update = request.class == AtomicClass::Update;
        let direction = if is_update { CompletionFlags::REMOTE_WRITE } else { CompletionFlags::REMOTE_READ };
        self.accessed((ctx, peer), CompletionFlags::ATOMIC | direction, header.cq_data(), len);
        if is_update {
            self.acknowledge_access(peer, op);
        } else {
            self.answer(peer, Answer::Reply { op, bytes: old });
        }
        Ok(())
    }

    /// Counts a peer's access, and reports it if it carries CQ data.
    #[inline(always)]
    fn accessed(&mut self, (ctx, peer): (ContextId, PeerId), flags: CompletionFlags, data: Option<u64>, len: usize) {
        let flags = flags | CompletionFlags::REMOTE_CQ_DATA;
        let completion = Completion { flags, len, data: data.unwrap_or(0), ..Completion::default() };
        self.succeed(ctx.into(), completion, Some(peer), data.is_some(), len);
    }
}

impl Engine {
    /// Stops every use of a region that is closing. Accesses that it cuts short fail at their peers.
    pub(crate) fn revoke(&mut self, key: u64, region: &RegionEntry) {
        self.revoke_mappings(Some(key));
        let state = &mut self.state;
        // Stations of other domains may have the same key for another region.
        let mut users = Vec::new();
        for (id, ctx) in state.contexts.iter_mut() {
            if ctx.target.regions.get(&key).is_some_and(|known| std::ptr::eq(&**known, region)) {
                ctx.target.regions.remove(&key);
                users.push(id);
            }
        }
        state.revoke_grants(key);
        let uses_region = |ctx, spans: &Spans| users.contains(&ctx) && spans.iter().any(|span| span.key == key);
        let refusal = Refusal { reason: Reason::Closed, key };

        for (write, room) in state.peers.iter_mut().flat_map(Peer::arriving_writes) {
            if uses_region(write.ctx, &write.spans) {
                write.refusal = Some(refusal);
                room.clear();
            }
        }
        self.take_back_loans(|loan| uses_region(loan.ctx, &loan.spans));
        self.answer();
    }

    /// Stops answering the reads that are `unwanted` from their regions.
    pub(super) fn take_back_loans(&mut self, unwanted: impl Fn(&Loan) -> bool) {
        let (loans, mut dropped) = (self.state.loans.iter().filter(|(_, loan)| unwanted(loan)), Vec::new());
        for (number, id, is_lent) in Vec::from_iter(loans.map(|(number, loan)| (number, loan.peer, loan.lent))) {
            if is_lent && !self.reclaim(id, Lender::Region(number as u32).into()) {
                dropped.push(id);
                continue;
            }
            let loan = self.state.loans.remove(number);
            let refusal = Refusal { reason: Reason::Closed, key: loan.spans[0].key };
            for answer in &mut self.state.peers[id].answers {
                if matches!(*answer, Answer::Region(queued) if queued as usize == number) {
                    *answer = Answer::Bare(refusal.to_ack(loan.op));
                }
            }
        }
        for peer in dropped {
            self.state.sessions().disconnect(peer, out_of_memory());
            self.do_chores();
        }
    }
}
