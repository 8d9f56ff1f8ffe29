//! The peers by number, address and identity.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use fabric_core::{Address, Secret};
use hashbrown::HashMap;

use super::PeerId;
use super::hello::EarlyCount;
use super::kin::Rank;
use super::lineage::Acquaintance;
use super::session::Session;
use super::suspension::Belief;

/// How many callers' first injects, and how many identities, are remembered once nothing else of them is.
const MAX_STRAGGLERS: usize = 512;

/// What leads to one of the workers at an address. Most addresses have only the first, whose number is 0.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Name {
    pub(crate) address: Address,
    pub(crate) worker: u8,
}

impl From<Address> for Name {
    fn from(address: Address) -> Self {
        Self { address, worker: 0 }
    }
}

/// A name, an identity, or both.
pub(crate) struct Entry {
    pub(super) address: Address,
    pub(super) worker: u8,
    /// The one that the application's address has, and whether a call under it has been refused in this session.
    pub(super) given_secret: Option<Secret>,
    pub(super) is_secret_refused: bool,
    pub(super) other_names: Option<Box<OtherNames>>,
    pub(super) past: Past,
    pub(super) session: Option<Session>,
}

#[derive(Default)]
pub(super) struct OtherNames {
    /// Further names that are known to lead here.
    aliases: Vec<Name>,
    /// The name that a caller gave, where that may lead elsewhere.
    pub(super) claim: Option<Name>,
    /// What a connected endpoint calls from.
    pub(super) own: Option<Address>,
    /// The [principal](super::kin), if that is another peer, or else the peers whose principal this is.
    principal: Option<PeerId>,
    dependants: Vec<PeerId>,
}

/// What is known of an identity. It outlasts the sessions with it.
#[derive(Clone, Copy, Default)]
pub(super) struct Past {
    /// 0 until the peer has spoken.
    pub(super) identity: u64,
    pub(super) rank: Rank,
    pub(super) acquaintance: Acquaintance,
    /// The era and the serial of the last resume or pause that was taken.
    pub(super) heard: (u32, u64),
    pub(super) early: EarlyCount,
    /// It was met and then forgotten, and one of its calls may be yet to be read.
    pub(super) was_met: bool,
    /// What its last resume has told.
    pub(super) secret: Option<Secret>,
    pub(super) is_public: bool,
    /// It has been taken without a proof.
    pub(super) is_unproved: bool,
}

#[derive(Default)]
pub(crate) struct Directory {
    entries: Vec<Option<Entry>>,
    /// The vacant numbers, the lowest last.
    vacant: Vec<PeerId>,
    by_name: HashMap<Name, PeerId>,
    by_identity: HashMap<u64, PeerId>,
    /// The peers that have a claim.
    claimants: Vec<PeerId>,
    /// A caller that never heard an answer sends its first injects again, however late.
    stragglers: VecDeque<(u64, EarlyCount)>,
    departed: VecDeque<u64>,
    /// When one of those two lists last overflowed.
    forgot_at: Option<u64>,
    /// How many peers have come or gone since the last sweep.
    pub(crate) turnover: usize,
    /// Changes when an address passes from one peer to another.
    pub(crate) renamings: u32,
    /// The peers whose principal has changed since the engine last looked.
    pub(crate) affiliated: Vec<PeerId>,
}

impl Entry {
    pub(super) fn names(&mut self) -> &mut OtherNames {
        self.other_names.get_or_insert_default()
    }
}

impl Directory {
    pub(super) fn new(own: Name) -> Self {
        let mut directory = Self::default();
        directory.at(own);
        directory
    }

    /// One more than the highest number.
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether the number is anybody's.
    pub(crate) fn has(&self, peer: PeerId) -> bool {
        self.entries.get(peer.index()).is_some_and(Option::is_some)
    }

    pub(crate) fn ids(&self) -> Vec<PeerId> {
        (0..self.entries.len() as u32).map(PeerId).filter(|&peer| self.has(peer)).collect()
    }

    /// What errors call the peer.
    pub(crate) fn address(&self, peer: PeerId) -> &Address {
        &self[peer].address
    }

    /// What a call to the peer names.
    pub(super) fn name(&self, peer: PeerId) -> Name {
        Name { address: self[peer].address.clone(), worker: self[peer].worker }
    }

    /// The peer by which the application knows this one: the first worker of its endpoint.
    pub(crate) fn principal(&self, peer: PeerId) -> PeerId {
        self[peer].other_names.as_ref().and_then(|names| names.principal).unwrap_or(peer)
    }

    /// A principal, and the peers whose principal it is.
    pub(crate) fn family(&self, principal: PeerId) -> impl Iterator<Item = PeerId> {
        [principal].into_iter().chain(self[principal].other_names.iter().flat_map(|it| it.dependants.iter().copied()))
    }

    pub(super) fn set_principal(&mut self, peer: PeerId, principal: PeerId) {
        let former = self.principal(peer);
        if former != peer {
            self[former].names().dependants.retain(|&other| other != peer);
        }
        if principal != peer {
            self[principal].names().dependants.push(peer);
        }
        if principal != former {
            self[peer].names().principal = Some(principal).filter(|&it| it != peer);
            self.affiliated.push(peer);
        }
    }

    /// Who the peer is, or 0 until it has spoken.
    pub(crate) fn identity(&self, peer: PeerId) -> u64 {
        self[peer].past.identity
    }

    /// Every address that is known to lead to the peer.
    pub(crate) fn addresses(&self, peer: PeerId) -> impl Iterator<Item = &Address> {
        let entry = &self[peer];
        [&entry.address]
            .into_iter()
            .chain(entry.other_names.iter().flat_map(|names| &names.aliases).map(|it| &it.address))
    }

    /// The name that the peer gave, unless another identity is known to have that.
    pub(crate) fn claim(&self, peer: PeerId) -> Option<&Address> {
        let claim = self[peer].other_names.as_ref()?.claim.as_ref()?;
        self.find(claim).is_none_or(|holder| holder != PeerId::SELF && !self.is_met(holder)).then_some(&claim.address)
    }

    /// The peer of a name with a canonical address, which may be new.
    pub(crate) fn at(&mut self, name: Name) -> PeerId {
        self.find(&name).unwrap_or_else(|| {
            let peer = self.add(name.clone());
            self.by_name.insert(Name { address: name.address.without_secret(), ..name }, peer);
            if name.worker > 0 {
                let first = self.at(name.address.into());
                self.set_principal(peer, self.principal(first));
            }
            peer
        })
    }

    /// The application's address for the peer has this secret now.
    pub(crate) fn give_secret(&mut self, peer: PeerId, secret: Option<Secret>) {
        let entry = &mut self[peer];
        entry.is_secret_refused &= std::mem::replace(&mut entry.given_secret, secret) == secret;
    }

    /// Whether a session has begun with the peer, or is being tried.
    pub(crate) fn has_session(&self, peer: PeerId) -> bool {
        self[peer].session.is_some()
    }

    /// Whether both sides know of their session.
    pub(crate) fn is_met(&self, peer: PeerId) -> bool {
        self[peer].session.as_ref().is_some_and(|session| session.theirs != 0)
    }

    /// Whether the peer may hold a session that this side has offered or agreed to.
    pub(crate) fn is_committed(&self, peer: PeerId) -> bool {
        self[peer].session.as_ref().is_some_and(|session| session.belief != Belief::None)
    }

    /// Frees a peer's other addresses, which may lead elsewhere now.
    pub(crate) fn drop_aliases(&mut self, peer: PeerId) {
        let aliases = self[peer].other_names.as_mut().map(|names| std::mem::take(&mut names.aliases));
        let aliases = aliases.unwrap_or_default();
        for alias in &aliases {
            self.by_name.remove(alias);
            self.renamings = self.renamings.wrapping_add(1);
        }
    }

    pub(super) fn find(&self, name: &Name) -> Option<PeerId> {
        self.by_name.get(name).copied()
    }

    pub(crate) fn with_identity(&self, identity: u64) -> Option<PeerId> {
        self.by_identity.get(&identity).copied()
    }

    /// Whether a call by this identity may be a recording of one that is over.
    pub(super) fn may_have_left(&self, identity: u64, called_at: u64) -> bool {
        self.forgot_at >= Some(called_at) || self.departed.contains(&identity)
    }

    /// The oldest of the callers that gave this name, and a connected one if there is any.
    pub(super) fn claimant(&self, name: &Name) -> Option<PeerId> {
        let claims = |entry: &Entry| entry.other_names.as_ref().is_some_and(|it| it.claim.as_ref() == Some(name));
        let claimants = self.claimants.iter().copied().filter(|&peer| self.is_met(peer) && claims(&self[peer]));
        claimants.min_by_key(|&peer| self[peer].session.as_ref().is_some_and(|it| it.connection.is_none()))
    }

    /// A peer that no name leads to.
    pub(super) fn add(&mut self, Name { address, worker }: Name) -> PeerId {
        let peer = self.vacant.pop().unwrap_or(PeerId(self.entries.len() as u32));
        self.entries.resize_with(self.entries.len().max(peer.index() + 1), || None);
        let (given_secret, address, past) = (address.secret(), address.with_secret(None), Past::default());
        self.entries[peer.index()] = Some(Entry {
            address,
            worker,
            given_secret,
            is_secret_refused: false,
            other_names: None,
            past,
            session: None,
        });
        self.turnover += 1;
        peer
    }

    /// Has the peer go by one of its names.
    pub(super) fn prefer_name(&mut self, peer: PeerId, name: Name) {
        let former = self.name(peer);
        let Entry { address, worker, other_names, .. } = &mut self[peer];
        if let Some(alias) = other_names.iter_mut().flat_map(|names| &mut names.aliases).find(|alias| **alias == name) {
            (*alias, *address, *worker) = (former, name.address.with_secret(None), name.worker);
        }
    }

    pub(super) fn note_claim(&mut self, peer: PeerId, claim: Name) {
        if self[peer].names().claim.replace(claim).is_none() {
            self.claimants.push(peer);
        }
    }

    /// The peer is this identity from now on. No other is.
    pub(super) fn identify(&mut self, peer: PeerId, identity: u64) {
        if self[peer].past.identity != identity {
            self.forget_identity(peer);
            let straggler = self.stragglers.iter().position(|&(known, _)| known == identity);
            let early = straggler.and_then(|index| self.stragglers.remove(index)).unwrap_or_default().1;
            self[peer].past = Past { identity, early, was_met: self.departed.contains(&identity), ..Past::default() };
            self.by_identity.insert(identity, peer);
        }
    }

    /// Has the names of `from` lead to `into`, which with `renames` goes by the first of them.
    pub(super) fn redirect(&mut self, from: PeerId, into: PeerId, renames: bool) {
        let mut moved = vec![self.name(from)];
        moved.append(&mut self[from].names().aliases);
        for name in &moved {
            self.by_name.insert(name.clone(), into);
        }
        if renames {
            let Name { address, worker } = std::mem::replace(&mut moved[0], self.name(into));
            (self[into].address, self[into].worker) = (address, worker);
            moved.retain(|name| self.by_name.get(name) == Some(&into));
        }
        self[into].names().aliases.append(&mut moved);
        let heir = Some(self.principal(into)).filter(|&it| it != from).unwrap_or(into);
        for dependant in self[from].names().dependants.clone() {
            self.set_principal(dependant, heir);
        }
        self.forget_identity(from);
        self.renamings = self.renamings.wrapping_add(1);
        self.turnover += 1;
    }

    /// Frees the numbers of peers that have no session, and are nobody's principal.
    pub(super) fn vacate(&mut self, peers: &[PeerId]) {
        for &peer in peers {
            self.drop_aliases(peer);
            self.forget_identity(peer);
            self.set_principal(peer, peer);
            let name = self.name(peer);
            if self.find(&name) == Some(peer) {
                self.by_name.remove(&name);
            }
            self.entries[peer.index()] = None;
        }
        while self.entries.pop_if(|entry| entry.is_none()).is_some() {}
        self.vacant = (0..self.entries.len() as u32).rev().map(PeerId).filter(|&peer| !self.has(peer)).collect();
        self.claimants.retain(|peer| self.entries.get(peer.index()).is_some_and(Option::is_some));
        self.entries.shrink_to(2 * self.entries.len());
        self.by_name.shrink_to(2 * self.by_name.len());
        self.by_identity.shrink_to(2 * self.by_identity.len());
    }

    fn forget_identity(&mut self, peer: PeerId) {
        let Past { identity, early, heard, .. } = std::mem::take(&mut self[peer].past);
        if self.with_identity(identity) == Some(peer) {
            self.by_identity.remove(&identity);
        }
        if heard != (0, 0) && self.departed.len() == MAX_STRAGGLERS
            || early.count > 0 && self.stragglers.len() == MAX_STRAGGLERS
        {
            self.forgot_at = Some(crate::host::wall_time());
        }
        if heard != (0, 0) {
            self.departed.truncate(MAX_STRAGGLERS - 1);
            self.departed.push_front(identity);
        }
        if early.count > 0 {
            self.stragglers.truncate(MAX_STRAGGLERS - 1);
            self.stragglers.push_front((identity, early));
        }
    }
}

impl Index<PeerId> for Directory {
    type Output = Entry;

    fn index(&self, peer: PeerId) -> &Entry {
        self.entries[peer.index()].as_ref().expect("a number that is named is not vacated")
    }
}

impl IndexMut<PeerId> for Directory {
    fn index_mut(&mut self, peer: PeerId) -> &mut Entry {
        self.entries[peer.index()].as_mut().expect("a number that is named is not vacated")
    }
}
