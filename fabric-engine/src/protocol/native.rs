//! Accesses that a carrier's device does itself: resolving keys, and keeping order with frames.
//!
//! To one peer, either frames or the device's accesses are under way, never both. An access goes to
//! the device only when the peer has taken every frame, and no operation follows as a frame until
//! the device has finished.

use fabric_core::{Access, AtomicClass, AtomicOp, ErrorKind, Fault, OpFlags, RemoteSpan};
use hashbrown::HashMap;
use smallvec::SmallVec;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::operation::{Awaits, Lender, Operation};
use super::transmit::{Answer, put, put_bytes};
use super::{ContextId, Engine, State};
use crate::carrier::{DeviceAccess, DeviceAtomic, DeviceHandle, DeviceOutcome};
use crate::carrier::{Full, Payload};
use crate::memory;
use crate::peer::PeerId;
use crate::wire::{AtomicRequest, Frame, Header, flag, kind};

/// The most keys of one peer that are remembered. Beyond that, all are resolved afresh.
const MAX_KEYS: usize = 4096;

#[derive(Default)]
pub(super) struct Native {
    targets: HashMap<PeerId, Remote>,
    /// Who has resolved each of this side's keys, and must hear when its region closes.
    holders: HashMap<u64, SmallVec<[PeerId; 4]>>,
}

/// A peer as the target of the device's accesses.
#[derive(Default)]
struct Remote {
    /// `None` while the peer has not answered, and if its region is closed to the device.
    grants: HashMap<u64, Option<Grant>>,
    /// The device's accesses all use one registration, so that those after a revoked one fail too.
    registration: u64,
    under_way: usize,
    /// Those that found the registration gone, in order.
    revoked: Vec<u32>,
}

/// What a key stands for.
#[derive(Clone, Copy)]
pub(super) struct Grant {
    pub(super) rights: Access,
    /// What the application calls the first byte.
    pub(super) base: u64,
    pub(super) len: u64,
    pub(super) handle: DeviceHandle,
}

impl Grant {
    fn locate(&self, span: &RemoteSpan, rights: Access) -> Option<DeviceHandle> {
        let offset = span.address.checked_sub(self.base)?;
        let allowed = self.rights.contains(rights) && offset.checked_add(span.len as u64)? <= self.len;
        Some(DeviceHandle { address: self.handle.address.checked_add(offset)?, ..self.handle }).filter(|_| allowed)
    }
}

impl Native {
    pub(super) fn is_busy(&self, peer: PeerId) -> bool {
        self.targets.get(&peer).is_some_and(|remote| remote.under_way > 0)
    }

    pub(super) fn busy_peer(&self) -> Option<PeerId> {
        self.targets.iter().filter(|(_, remote)| remote.under_way > 0).map(|(&peer, _)| peer).min()
    }

    pub(super) fn forget(&mut self, peer: PeerId) {
        self.targets.remove(&peer);
        for holders in self.holders.values_mut() {
            holders.retain(|holder| *holder != peer);
        }
    }
}

/// The one span of an operation that a device could do, and the rights that it needs. An inject
/// could not be repeated as frames, and CQ data needs the target's attention anyway.
fn simple_access(operation: &Operation) -> Option<(RemoteSpan, Access)> {
    let &[span] = &operation.spans[..] else { return None };
    let rights = match operation.header.kind {
        kind::READ if operation.result.len() == 1 => Access::REMOTE_READ,
        kind::WRITE if operation.source.len() == 1 => Access::REMOTE_WRITE,
        kind::ATOMIC if operation.result.len() <= 1 => {
            let request = AtomicRequest::unpack(operation.header.a.get());
            match request.filter(|request| request.datatype.size() == Some(span.len))? {
                AtomicRequest { class: AtomicClass::Update, .. } => Access::REMOTE_WRITE,
                AtomicRequest { op: AtomicOp::READ, .. } => Access::REMOTE_READ,
                _ => Access::REMOTE_READ | Access::REMOTE_WRITE,
            }
        }
        _ => return None,
    };
    let is_ordinary = !operation.flags.contains(OpFlags::INJECT)
        && !operation.is_first_inject
        && !operation.header.has(flag::CQ_DATA);
    (is_ordinary && operation.peer != PeerId::SELF && span.len == operation.len).then_some((span, rights))
}

impl Engine {
    /// Gives an operation to the device. `false` leaves it to go as frames now.
    pub(super) fn start_natively(&mut self, id: u32) -> Result<bool, Full> {
        let peer = self.state.operations[id as usize].peer;
        if let Some(handle) = self.resolve(id)?
            && self.hand_to_device(id, handle)
        {
            let remote = self.state.native.targets.entry(peer).or_default();
            (remote.registration, remote.under_way) = (handle.registration, remote.under_way + 1);
            let (operation, peer) = (&mut self.state.operations[id as usize], &mut self.state.peers[peer]);
            operation.awaits = Awaits::DEVICE;
            (peer.short_below, peer.under_way) = (0, peer.under_way + 1);
            peer.traffic.count(operation.len);
            return Ok(true);
        }
        if self.state.native.is_busy(peer) { Err(Full) } else { Ok(false) }
    }

    /// Where the device would do an operation, if it may do it now. A new key is asked about.
    fn resolve(&mut self, id: u32) -> Result<Option<DeviceHandle>, Full> {
        let Self { transport, state, .. } = self;
        let operation = &state.operations[id as usize];
        let Some((span, rights)) = simple_access(operation) else { return Ok(None) };
        let (remote, peer) =
            (state.native.targets.entry(operation.peer).or_default(), &mut state.peers[operation.peer]);
        let Some(grant) = remote.grants.get(&span.key) else {
            put_bytes(transport, (operation.peer, peer), Header::new(kind::RESOLVE, 0, 0, span.key, 0), &[])?;
            if remote.grants.len() == MAX_KEYS {
                remote.grants.clear();
            }
            remote.grants.insert(span.key, None);
            return Ok(None);
        };
        let fenced = operation.flags.contains(OpFlags::FENCE) && peer.under_way > 0;
        let has_delivered_all = transport.unread(peer) == Some(0);
        let in_order = |handle: &DeviceHandle| match remote.under_way {
            0 => has_delivered_all || peer.stream.delivered == peer.stream.sent,
            _ => remote.registration == handle.registration && remote.revoked.is_empty(),
        };
        Ok(grant.and_then(|grant| grant.locate(&span, rights)).filter(|handle| !fenced && in_order(handle)))
    }

    fn hand_to_device(&mut self, id: u32, handle: DeviceHandle) -> bool {
        let operation = &self.state.operations[id as usize];
        let mut values = Vec::new();
        let access = match (operation.header.kind, AtomicRequest::unpack(operation.header.a.get())) {
            (kind::READ, _) => DeviceAccess::Read(operation.result[0]),
            (kind::ATOMIC, Some(AtomicRequest { datatype, op, .. })) => {
                // SAFETY: the source is the engine's until the operation finishes.
                unsafe { memory::gather(&operation.source, &mut values) };
                let (operand, compare) = values.split_at(operation.len.min(values.len()));
                let result = operation.result.first().copied();
                DeviceAccess::Atomic(DeviceAtomic { datatype, op, operand, compare, result })
            }
            _ => DeviceAccess::Write(operation.source[0]),
        };
        let Some((memory, connection)) = self.transport.remote_memory(self.state.peers[operation.peer].path) else {
            return false;
        };
        // SAFETY: the buffers are the engine's until the operation finishes, which waits for the device.
        unsafe { memory.access(connection, access, operation.descriptor, handle, Lender::Operation(id).into()) }
    }

    /// Tells `id` what `key` stands for now.
    pub(super) fn send_grant(&mut self, id: PeerId, key: u64) -> Result<(), Full> {
        let Self { transport, state, .. } = self;
        let ctx = state.context_for(id, 0).ok().flatten();
        let grant = ctx.and_then(|ctx| state.contexts[ctx].target.grant(key));
        // What the device does, no counter would see.
        let mut reachable = (0..state.receive_contexts).map(ContextId).chain(ctx);
        let counted = reachable.any(|ctx| state.contexts[ctx].reports.counts_remote_accesses());
        let rights = grant.filter(|_| !counted).map_or(0, |grant| grant.rights.bits());
        let extend = |frame: &mut Frame| {
            if let Some(Grant { base, len, handle, .. }) = grant {
                frame.append([base, len, handle.address, handle.registration].map(U64::new).as_bytes());
            }
        };
        let header = Header::new(kind::GRANT, 0, 0, key, rights);
        // SAFETY: there is no payload.
        unsafe { put(transport, (id, &mut state.peers[id]), header, extend, Payload::default(), None) }?;
        if grant.is_some() {
            let holders = state.native.holders.entry(key).or_default();
            holders.extend((!holders.contains(&id)).then_some(id));
        }
        Ok(())
    }
}

impl State {
    pub(super) fn granted(&mut self, peer: PeerId, header: &Header, rest: &[u8]) -> Result<(), &'static str> {
        let (key, rights) = (header.a.get(), Access::from_bits_truncate(header.b.get()));
        let Some(remote) = self.native.targets.get_mut(&peer) else { return Ok(()) };
        if rest.is_empty() {
            remote.grants.remove(&key);
        } else if let Some(known) = remote.grants.get_mut(&key) {
            let words = <[U64; 4]>::read_from_bytes(rest).map_err(|_| "sent a malformed grant")?;
            let [base, len, address, registration] = words.map(U64::get);
            *known = Some(Grant { rights, base, len, handle: DeviceHandle { address, registration } });
        }
        Ok(())
    }

    /// Tells those who resolved `key` that its region has closed.
    pub(super) fn revoke_grants(&mut self, key: u64) {
        for holder in self.native.holders.remove(&key).unwrap_or_default() {
            self.answer(holder, Answer::Grant(key));
        }
    }

    pub(super) fn device_finished(&mut self, id: u32, outcome: DeviceOutcome) {
        let operation = &mut self.operations[id as usize];
        let peer = operation.peer;
        let remote = self.native.targets.entry(peer).or_default();
        remote.under_way -= 1;
        let ends = !matches!(outcome, DeviceOutcome::Revoked);
        match outcome {
            DeviceOutcome::Done => {}
            DeviceOutcome::Failed(fault) => operation.error = Some((*fault).into()),
            DeviceOutcome::Revoked => {
                remote.grants.remove(&operation.spans[0].key);
                remote.revoked.push(id);
            }
        }
        let again = (remote.under_way == 0).then(|| std::mem::take(&mut remote.revoked));
        if ends {
            self.advance(id, Awaits::DEVICE);
        }
        let Some(again) = again else { return };
        for id in again.into_iter().rev() {
            self.operations[id as usize].awaits = Awaits::START;
            self.peers[peer].under_way -= 1;
            self.peers[peer].requests.push_front(id);
            self.list(peer);
        }
        // That opens its short path again.
        self.list(peer);
    }

    /// The peer's connection has closed, and with it all that its device was doing.
    pub(super) fn end_device_work(&mut self, peer: PeerId) {
        for number in self.rndvs_from(peer) {
            if std::mem::take(&mut self.rndvs[number as usize].is_pulling) {
                self.answer(peer, Answer::Rendezvous(number));
            }
        }
        if self.native.is_busy(peer) {
            let fault = Fault::new(
                ErrorKind::ConnectionReset,
                "the connection ended during the access, which may have taken effect",
            );
            for id in self.operations_of(peer) {
                if let Some(operation) = self.awaiting(peer, id, Awaits::DEVICE) {
                    operation.error = Some(fault.clone().into());
                    self.advance(id, Awaits::DEVICE);
                }
            }
        }
        self.native.forget(peer);
    }
}
