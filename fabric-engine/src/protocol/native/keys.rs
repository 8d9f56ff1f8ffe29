//! Finding out what a peer's key stands for to its device, and telling peers the same.

use fabric_core::{Access, RemoteSpan};
use hashbrown::HashMap;
use smallvec::SmallVec;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use crate::carrier::{DeviceHandle, Full, Payload};
use crate::peer::PeerId;
use crate::protocol::transmit::{Answer, put};
use crate::protocol::{ContextId, Engine, State};
use crate::wire::{Frame, Header, kind};

/// The most keys of one peer that are remembered. Beyond that, all are resolved afresh.
const MAX_KEYS: usize = 4096;

/// Who has resolved each of this side's keys, and must hear when its region closes.
#[derive(Default)]
pub(in crate::protocol) struct Holders(HashMap<u64, SmallVec<[PeerId; 4]>>);

impl Holders {
    pub(in crate::protocol) fn forget(&mut self, peer: PeerId) {
        for holders in self.0.values_mut() {
            holders.retain(|holder| *holder != peer);
        }
    }
}

/// What a key stands for.
#[derive(Clone, Copy)]
pub(in crate::protocol) struct Grant {
    pub(in crate::protocol) rights: Access,
    /// What the application calls the first byte.
    pub(in crate::protocol) base: u64,
    pub(in crate::protocol) len: u64,
    pub(in crate::protocol) handle: DeviceHandle,
}

impl Grant {
    #[inline(always)]
    pub(super) fn locate(&self, span: &RemoteSpan, rights: Access) -> Option<DeviceHandle> {
        let offset = span.address.checked_sub(self.base)?;
        let allowed = self.rights.contains(rights) && offset.checked_add(span.len as u64)? <= self.len;
        Some(DeviceHandle { address: self.handle.address.checked_add(offset)?, ..self.handle }).filter(|_| allowed)
    }
}

#[derive(Clone, Copy)]
pub(super) enum Resolution {
    Asked,
    /// It named no region when the peer was asked.
    Unknown,
    Granted(Grant),
}

/// What is known of one peer's keys.
#[derive(Default)]
pub(super) struct Keys {
    all: HashMap<u64, Resolution>,
    /// The last one that was looked up, if it was granted.
    pub(super) recent: Option<(u64, Grant)>,
}

impl Keys {
    pub(super) fn get(&mut self, key: u64) -> Option<Resolution> {
        let resolution = self.all.get(&key).copied();
        if let Some(Resolution::Granted(grant)) = resolution {
            self.recent = Some((key, grant));
        }
        resolution
    }

    pub(super) fn set(&mut self, key: u64, resolution: Resolution) {
        if self.all.len() == MAX_KEYS {
            self.all.clear();
        }
        self.all.insert(key, resolution);
        self.recent = None;
    }

    pub(super) fn forget(&mut self, key: u64) {
        self.all.remove(&key);
        self.recent = None;
    }
}

impl Engine {
    /// Tells `id` what `key` stands for now.
    pub(in crate::protocol) fn send_grant(&mut self, id: PeerId, key: u64) -> Result<(), Full> {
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
        let header = Header::new(kind::GRANT, 0, state.peers[id].term, key, rights);
        // SAFETY: there is no payload.
        unsafe { put(transport, (id, &mut state.peers[id]), header, extend, Payload::default(), None) }?;
        if grant.is_some() {
            let holders = state.holders.0.entry(key).or_default();
            holders.extend((!holders.contains(&id)).then_some(id));
        }
        Ok(())
    }
}

impl State {
    pub(in crate::protocol) fn granted(
        &mut self,
        id: PeerId,
        header: &Header,
        rest: &[u8],
    ) -> Result<(), &'static str> {
        let (key, rights, peer) = (header.a.get(), Access::from_bits_truncate(header.b.get()), &mut self.peers[id]);
        // One that an earlier connection should have carried may name a registration from before a suspension.
        let Some(remote) = peer.remote.as_mut().filter(|_| header.op.get() == peer.term) else { return Ok(()) };
        match remote.keys.get(key) {
            None => {}
            Some(Resolution::Asked) if rest.is_empty() => remote.keys.set(key, Resolution::Unknown),
            Some(_) if rest.is_empty() => remote.keys.forget(key),
            Some(_) => {
                let words = <[U64; 4]>::read_from_bytes(rest).map_err(|_| "sent a malformed grant")?;
                let [base, len, address, registration] = words.map(U64::get);
                let handle = DeviceHandle { address, registration };
                remote.keys.set(key, Resolution::Granted(Grant { rights, base, len, handle }));
            }
        }
        Ok(())
    }

    /// Tells those who resolved `key` that its region has closed.
    pub(in crate::protocol) fn revoke_grants(&mut self, key: u64) {
        for holder in self.holders.0.remove(&key).unwrap_or_default() {
            self.answer(holder, Answer::Grant(key));
        }
    }
}
