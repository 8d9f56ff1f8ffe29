//! Finding out what a peer's key stands for to its device, and telling peers the same.

use fabric_core::{Access, RemoteSpan};
use hashbrown::HashMap;
use smallvec::SmallVec;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use crate::carrier::{DeviceHandle, Full, Payload};
use crate::peer::{MAX_ROUTES, PeerId};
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
    /// What a key that is granted stands for on the peer's other routes.
    on_rails: HashMap<u64, Vec<(u8, DeviceHandle)>>,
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
            self.on_rails.clear();
        }
        self.on_rails.remove(&key);
        self.all.insert(key, resolution);
        self.recent = None;
    }

    pub(super) fn forget(&mut self, key: u64) {
        self.all.remove(&key);
        self.on_rails.remove(&key);
        self.recent = None;
    }

    /// Where a span that is known to be allowed starts, for the device of the peer's `route`.
    pub(super) fn locate_on(&self, route: u8, span: &RemoteSpan) -> Option<DeviceHandle> {
        let (Resolution::Granted(grant), others) = (self.all.get(&span.key)?, self.on_rails.get(&span.key)?) else {
            return None;
        };
        let &(_, handle) = others.iter().find(|(of, _)| *of == route)?;
        Grant { handle, ..*grant }.locate(span, Access::empty())
    }
}

impl Engine {
    /// Tells `id` what `key` stands for now.
    pub(in crate::protocol) fn send_grant(&mut self, id: PeerId, key: u64) -> Result<(), Full> {
        let Self { transport, state, .. } = self;
        let ctx = state.context_for(id, 0).ok().flatten();
        let main = state.peers[id].path.connection().map_or(0, |connection| connection.route());
        let device =
            |route: usize| transport.routes.list.get(route).and_then(|it| it.rail.as_ref()).map_or(0, |it| it.device);
        let mut grant_on = |route| state.contexts[ctx?].target.grant(key, device(route));
        let (grant, mut others) = (grant_on(main), Vec::new());
        let routes = &state.peers.sessions.config().routes;
        for pair in state.peers.sessions.rails(id).iter().filter(|it| it.stripes()).flat_map(|it| &it.pairs) {
            let route = usize::from(pair.id.ours);
            let other = (route != main && routes[route].rank == routes[main].rank).then(|| grant_on(route)).flatten();
            if let Some(Grant { handle, .. }) = other.filter(|other| !other.rights.is_empty()) {
                others.push([route as u64, handle.address, handle.registration].map(U64::new));
            }
        }
        others.truncate(MAX_ROUTES);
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
        let payload = Payload { segments: &[others.as_bytes().into()], len: others.as_bytes().len() };
        // SAFETY: the payload is borrowed for the call, and is not lent.
        unsafe { put(transport, (id, &mut state.peers[id]), header, extend, payload, None) }?;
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
        others: &[u8],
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
                let others = <[[U64; 3]]>::ref_from_bytes(others).ok().filter(|it| it.len() <= MAX_ROUTES);
                for &other in others.ok_or("sent a malformed grant")? {
                    let [route, address, registration] = other.map(U64::get);
                    remote
                        .keys
                        .on_rails
                        .entry(key)
                        .or_default()
                        .push((route as u8, DeviceHandle { address, registration }));
                }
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
